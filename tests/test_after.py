"""A task that comes after another."""

import json

import pytest
from pydantic import BaseModel
from rig import until

from enrich_fleet import EnrichError, Fleet, Table
from loadtest.model_server import completion, failure

CHAIN = """
    fleet.llm_task("first", source=docs, prompt="{body}", output=Facts)
    fleet.llm_task("second", after="first", prompt="second {id}: {after.summary}")
    @fleet.task("third", after="second", source=Table("docs", key="id", columns=["views"]))
    async def third(job):
        return await job.llm.chat(f"third {job.row['views']}: {job.after}")
"""


async def test_it_waits_for_the_earlier_result_and_reruns_only_when_that_changes(rig):
    async def script(call):
        if call.prompt == "too long":
            return failure(400, "maximum context length")
        return (
            completion(call, json.dumps({"summary": call.prompt.lower()})) if "response_format" in call.body else None
        )

    rig.model.script = script
    rig.app(CHAIN)
    await rig.docs(3, {2: " ", 3: "too long"})
    await rig.cli("up", "--until-idle")
    assert sorted(rig.prompts()) == ["doc 1", "second 1: doc 1", "third 0: second 1: doc 1", "too long"]
    assert await rig.states() == {"done": 3, "skipped": 3, "dead": 1, "pending": 2}
    why = await rig.cli("why", "second", 3)
    assert (why["answer"], why["next_action"]) == ("waiting_for_task", "`enrich why first 3`.")
    assert (await rig.cli("status"))["tasks"][1]["waiting_on"] == ['results of "first", for 1 row']

    async def calls_after(change):
        rig.model.calls.clear()
        await (rig.sql(change) if isinstance(change, str) else rig.cli(*change))
        await rig.cli("up", "--until-idle")
        return rig.prompts()

    assert await calls_after(["rerun", "first", 1]) == ["doc 1"]
    # Both of the third task's inputs change at once, and it still runs once.
    both = await calls_after("UPDATE docs SET body = 'new', views = 5 WHERE id = 1")
    assert both == ["new", "second 1: new", "third 5: second 1: new"]
    assert len(await calls_after("UPDATE docs SET body = 'mended ' || id WHERE id > 1")) == 6
    assert await rig.states() == {"done": 9}


async def test_a_later_result_stays_readable_while_the_earlier_task_reruns(rig):
    rig.app(CHAIN)
    await rig.docs(1)
    rig.fleet(SWEEP=0)
    await rig.cli("enqueue", "third", 1)
    await rig.reaches(done=3)
    answer = rig.gate()
    await rig.sql("UPDATE docs SET body = 'new'")
    await rig.cli("enqueue", "second", 1)
    await until(lambda: rig.model.in_flight)
    assert await rig.value("SELECT result FROM enrich.second") == "second 1: doc 1"
    answer.set()
    await until(lambda: rig.value("SELECT result #>> '{}' = 'third 0: second 1: new' FROM enrich.third"))
    assert len(rig.prompts()) == 6


async def test_a_backlog_on_several_runners_asks_each_question_once_whatever_is_dead(rig):
    async def script(call):
        return failure(400, "maximum context length") if call.prompt.startswith("bad") else None

    rig.model.script = script
    rig.app(CHAIN)
    await rig.docs(600, {number: f"bad {number}" for number in range(1, 61)})
    rig.fleet(2, SWEEP_LIMIT=50, LEASE_S=30)
    await rig.reaches(done=3 * 540, dead=60, pending=120)
    assert len(rig.prompts()) == len(set(rig.prompts())) == 3 * 540 + 60


async def test_adding_after_to_a_finished_task_only_makes_it_stale(rig):
    rig.app('for name in ("first", "second"): fleet.llm_task(name, source=docs, prompt="{body}", output=Facts)')
    await rig.docs(5)
    rig.fleet()
    await rig.reaches(done=10)
    await rig.cli("migrate", "--app", rig.app(CHAIN, "new_tasks.py"))
    await rig.full_pass("second")
    await rig.cli("enqueue", "second", "--all")
    second = (await rig.cli("status"))["tasks"][1]
    assert (second["stale"], len(rig.prompts())) == (5, 10)


async def test_a_waiting_row_ends_when_it_is_deleted_and_wakes_although_its_task_was_cancelled(rig):
    rig.app(CHAIN)
    await rig.docs(2)
    await rig.cli("migrate")
    await rig.cli("pause", "first")
    rig.fleet()
    await rig.reaches(queued=2, pending=4)
    await rig.sql("DELETE FROM docs WHERE id = 2")
    await rig.reaches(queued=2, pending=2, skipped=2)
    await rig.cli("cancel", "second")
    await rig.cli("enqueue", "second", 1)
    await rig.reaches(queued=2, pending=2, skipped=2)
    await rig.cli("resume", "first")
    await rig.reaches(done=3, skipped=3)


class Facts(BaseModel):
    court: str


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after": "frist"}, 'closest is "first"'),
        ({"after": "loose"}, "same source table and key"),
        ({"after": "first", "source": Table("docs", key="slug", columns="body")}, "same source table and key"),
        ({"after": "first", "prompt": "{after.curt}"}, 'closest is "after.court"'),
    ],
)
def test_a_wrong_after_is_refused(options, message):
    fleet = Fleet()
    fleet.llm_task("first", source=Table("docs", key="id", columns="body"), prompt="{body}", output=Facts)
    fleet.llm_task("loose", prompt="{key}")
    with pytest.raises(EnrichError, match=message):
        fleet.llm_task("second", **{"prompt": "{body}"} | options)


async def test_a_death_on_new_text_hides_what_later_tasks_made_of_the_old(rig):
    rig.app("""
        fleet.llm_task("first", source=docs, prompt="{body}")
        fleet.llm_task("second", source=Table("docs", "id", "views"), after="first", prompt="then {after}")
        fleet.llm_task("third", after="second", prompt="last {after}")
    """)
    await rig.docs(1)

    async def script(call):
        return failure(400, "maximum context length") if call.prompt == "too long" else None

    rig.model.script = script
    rig.fleet()
    await rig.reaches(done=3)
    shown = "SELECT count(*) = $1 FROM (TABLE enrich.first UNION TABLE enrich.second UNION TABLE enrich.third) v"
    await rig.sql("UPDATE docs SET body = 'too long'")
    await until(lambda: rig.value(shown, 0))
    await rig.sql("UPDATE docs SET body = 'doc 1'")
    await until(lambda: rig.value(shown, 3))
