"""`enrich try`, and the scripted model for users' own tests."""

import asyncio
import json

import pytest
from pydantic import BaseModel
from rig import ONE_TASK, until

from enrich_fleet import EnrichError, Fleet, Skip, Table
from enrich_fleet.testing import run_task
from loadtest.model_server import completion, failure

NO_BROKER = {"AMQP_URL": ""}


async def test_it_needs_no_broker_or_schema_and_estimates_the_table(rig):
    rig.app('fleet = Fleet(prices={"chat": (10, 30)}); ' + ONE_TASK.replace("{body}", "On {body}"))
    await rig.docs(1000, {1: "red \x1b[31m"})

    async def script(call):
        return completion(call, '```json\n{"summary": "s"}\n```', prompt_tokens=70, completion_tokens=30)

    rig.model.script = script
    trial = await rig.cli("try", "facts", "--limit", 2, **NO_BROKER)
    row = trial["rows"][1]
    assert (row["key"], row["value"], row["tokens"], row["changes"]) == ("2", {"summary": "s"}, 100, None)
    assert [(call["prompt"], call["reply"][:3]) for call in row["calls"]] == [("On doc 2", "```")]
    estimate, seconds = trial["estimate"], [row["seconds"] for row in trial["rows"]]
    assert (estimate["rows"], estimate["tokens"], estimate["cost"]) == (1000, 100_000, 1.6)
    assert estimate["hours"] == pytest.approx(sum(seconds) / 2 * 1000 / 8 / 3600, abs=1e-6)
    shown = (await rig.run("try", "facts")).out
    assert ("\x1b" in shown, "100,000 tokens" in shown) == (False, True)
    assert not await rig.value("SELECT count(*) FROM pg_namespace WHERE nspname = 'enrich'")
    for arguments, message in [([9999], "No eligible row"), (["x"], "A key of"), (["--limit", 101], "1 to 100 rows")]:
        assert message in (await rig.run("try", "facts", *arguments)).err


async def test_it_shows_the_difference_waits_for_a_permit_and_changes_nothing(rig):
    await rig.docs(2)
    rig.fleet(LLM_MAX_IN_FLIGHT=1)
    await rig.reaches(done=2)
    answer = rig.gate()
    await rig.sql("INSERT INTO docs VALUES (3, 'doc 3')")
    await until(lambda: rig.model.in_flight)
    edited = rig.app(
        """
        @fleet.task("facts", source=docs)
        async def facts(job) -> Facts:
            print("chatter"), os.system("echo more")
            async with fleet.connection() as connection:
                await connection.execute("UPDATE docs SET views = 9 WHERE id = $1", job.row["id"])
            await fleet.enqueue("facts", 1)
            job.on_commit(lambda connection: connection.execute("DELETE FROM docs"))
            return await job.llm.chat(job.row["body"] + "!" * (job.key == "1"), output=Facts)
        """,
        "edited.py",
    )
    trying = asyncio.create_task(rig.cli("try", "facts", 1, 2, "--app", edited, **NO_BROKER))
    await until(lambda: rig.value("SELECT demand ->> 'calls' = '2' FROM enrich.replicas WHERE role = 'caller'"))
    answer.set()
    first, second = (await trying)["rows"]
    assert (first["changes"], second["changes"]) == ([{"field": "summary", "stored": "doc 1", "new": "doc 1!"}], [])
    await rig.reaches(done=3)
    assert (rig.model.peak, await rig.value("SELECT sum(views) FROM docs"), len(rig.prompts())) == (1, 0, 5)
    assert await rig.rows("SELECT summary FROM enrich.facts ORDER BY id") == [("doc 1",), ("doc 2",), ("doc 3",)]


async def test_a_failure_is_shown_with_its_reply_and_holds_nobody(rig):
    rig.app("""
        @fleet.task("facts", source=docs)
        async def facts(job):
            return await job.llm.chat(job.row["body"], output=Facts) if job.key != "3" else 1 / 0
    """)
    await rig.docs(3)
    await rig.cli("migrate")

    async def script(call):
        return completion(call, "prose") if call.prompt == "doc 1" else failure(401, "bad key sk-secret-key")

    rig.model.script = script
    ran = await rig.run("try", "facts", "--json", LLM_API_KEY="sk-secret-key")
    rows = json.loads(ran.out)["rows"]
    assert (ran.code, [row["cause"] for row in rows]) == (1, ["invalid_answer", "configuration", "handler_error"])
    assert ([call["reply"] for call in rows[0]["calls"]], "tasks.py, line" in rows[2]["error"]) == (["prose"] * 2, True)
    assert "sk-secret-key" not in ran.out + ran.err
    assert await rig.rows("SELECT (SELECT count(*) FROM enrich.holds), count(*) FROM enrich.replicas") == [(0, 0)]


class Facts(BaseModel):
    court: str


def app():
    fleet, cases = Fleet(), Table("cases", key=["tenant", "id"], columns=["title", "body"])
    fleet.llm_task("facts", source=cases, prompt="{title}: {body}", output=Facts)

    @fleet.task("vector", after="facts")
    async def vector(job):
        if not job.after["court"]:
            raise Skip("no court")
        return [job.key, len((await job.llm.embed([job.after["court"]]))[0])]

    return fleet


async def test_a_handler_runs_on_a_row_with_a_scripted_model():
    ran = run_task(app(), "facts", {"body": "text"}, replies=["not JSON", Facts(court="High")])
    assert (ran.state, ran.value, ran.calls[0].prompt, len(ran.calls)) == ("done", {"court": "High"}, ": text", 2)
    assert run_task(app(), "facts", {"body": "x"}, replies={"court": "Low"}).value == {"court": "Low"}
    assert run_task(app(), "facts", {"body": "x"}, replies=lambda prompt: "no").cause == "invalid_answer"
    assert run_task(app(), "vector", key=("acme", 7), after={"court": "High"}).value == ['["acme","7"]', 8]
    assert run_task(app(), "vector", after={"court": ""}).error == "no court"


def test_mistakes_in_a_scripted_run_are_raised():
    with pytest.raises(AssertionError, match="no reply left"):
        run_task(app(), "facts", {"body": "x"})
    with pytest.raises(EnrichError, match='closest is "body"'):
        run_task(app(), "facts", {"bdy": "x"})
    with pytest.raises(KeyError):
        run_task(app(), "vector", after={})


def test_a_failed_call_is_no_skip_however_the_handler_wraps_it():
    fleet = Fleet()

    @fleet.task("lenient")
    async def lenient(job):
        try:
            return await job.llm.chat("?", output=Facts)
        except EnrichError as error:
            raise Skip("never mind") from error

    assert run_task(fleet, "lenient", replies=lambda prompt: "prose").cause == "invalid_answer"
