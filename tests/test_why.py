"""Each answer of `why`, from a state that the fleet really reached."""

import asyncio
import typing

from rig import until

from enrich_fleet.actions.why import Code, why
from enrich_fleet.database import Database
from enrich_fleet.settings import Settings
from loadtest.model_server import failure

APP = """
    table = Table("docs", key="id", columns=["body"], where="views = 0")
    fleet.llm_task("facts", source=table, prompt="%s{body}", output=Facts)
    fleet.llm_task("ping", prompt="{key}", model="other")
"""


async def test_every_answer(rig):
    seen, answer = set(), asyncio.Event()

    async def expect(key, code, *phrases, task="facts"):
        async def reached():
            settings = Settings(database_url=rig.database_url)
            async with Database(settings) as database:
                found = await why(settings, database, task, key)
            return found.answer == code and found

        found = await until(reached, 30)
        assert all(phrase in f"{found.explanation} {found.next_action}" for phrase in phrases), found
        seen.add(code)
        return found

    async def script(call):
        match call.prompt:
            case "too long":
                return failure(400, "maximum context length")
            case "flaky":
                return failure(500, "out of memory")
            case "doc 5":
                await answer.wait()

    rig.model.script = script
    rig.app(APP % "")
    await rig.docs(20, {2: " ", 3: "too long", 4: "flaky"})
    await rig.sql("UPDATE docs SET views = 1 WHERE id = 20")
    await rig.cli("migrate")
    await expect("99", "no_such_row", "Check the key")
    await expect("x'; --", "no_such_row", "invalid input syntax")
    await expect("20", "filtered_out", "views = 0")
    await expect("01", "not_swept", "no live scheduler", "`enrich enqueue facts 1`")
    await expect("-a b", "not_enqueued", "`enrich enqueue ping -- '-a b'`", task="ping")
    await rig.sql("SELECT enrich.enqueue('facts', 1)")
    await expect("1", "requested", "Start a scheduler")
    await rig.cli("enqueue", "facts", "--all")
    await expect("7", "waiting", "behind 6 rows", "no live runner")
    await rig.cli("pause", "facts")
    await expect("7", "paused", "`enrich resume facts`")
    await rig.cli("resume", "facts")

    (runner,) = rig.fleet(SWEEP=0, LEASE_S=15, BACKOFF_BASE_S=600, BACKOFF_MAX_S=600)
    assert (await expect("1", "done")).result.value == {"summary": "doc 1"}
    await expect("2", "skipped", "blank input")
    dead = await expect("3", "dead", "context_overflow", "`enrich dlq replay facts --key=3`")
    assert [(run.charged, run.cause) for run in dead.history] == [(True, "context_overflow")]
    await expect("4", "backing_off", "out of memory", "s from now")
    await expect("5", "running", f":{runner.pid} since")
    answer.set()
    await rig.reaches(done=16, skipped=1, dead=1, failed=1)
    assert "context_overflow" in (await rig.run("why", "facts", 3)).out

    await rig.sql("UPDATE docs SET body = 'edited' WHERE id = 6; DELETE FROM docs WHERE id = 8")
    await expect("6", "changed", "SWEEP is 0")
    await expect("8", "no_such_row", "result is kept", "prune facts --orphans")
    rig.model.crash()
    await rig.cli("enqueue", "facts", 6)
    await expect("6", "held", "outage")
    assert (await rig.cli("status"))["tasks"][1]["waiting_on"] == []
    await rig.cli("cancel", "facts")
    await expect("6", "cancelled", "`enrich rerun facts 6`")
    rig.app(APP % "New: " + '    fleet.llm_task("later", after="facts", prompt="{after}")')
    await rig.cli("migrate")
    await expect("1", "stale", "--stale")
    rig.start("scheduler")
    await expect("3", "waiting_for_task", "`enrich why facts 3`", task="later")
    assert seen == set(typing.get_args(Code))
