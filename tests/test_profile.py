import json
import math
import time

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from rig import until

from enrich_fleet import EnrichError, Fleet, stage
from enrich_fleet.database import Database
from enrich_fleet.profiling.report import parse_since, profile
from enrich_fleet.profiling.store import Group, columns
from enrich_fleet.profiling.summary import Summary
from enrich_fleet.queries import SQL
from enrich_fleet.settings import Settings
from enrich_scheduler.compactor import Compactor
from loadtest.model_server import completion, failure


async def groups(rig, runs, by="task"):
    async def complete():
        found = (await rig.cli("profile", "--group-by", by))["groups"]
        return sum(group["count"] for group in found) >= runs and {group["name"]: group for group in found}

    return await until(complete)


async def test_p11_invalid_answers_are_wasted_tokens_and_unknown_is_not_zero(rig):
    rig.app("""
        fleet = Fleet(prices={"priced": (1000, 3000)})
        fleet.llm_task("retried", prompt="retried {key}", output=Facts, model="priced")
        fleet.llm_task("silent", prompt="silent {key}", model="priced")
        fleet.llm_task("billed", prompt="billed {key}", model="priced")
        fleet.llm_task("unpriced", prompt="unpriced {key}")
        fleet.llm_task("broken", prompt="broken {key}")
    """)
    answers = iter(["no", "still no", '{"summary": "yes"}'])

    async def script(call):
        match call.prompt.split()[0]:
            case "retried":
                return completion(call, next(answers), prompt_tokens=75, completion_tokens=25)
            case "silent":
                return web.json_response({"choices": [{"message": {"content": "hello"}}]})
            case "billed":
                (reply := completion(call, "hello")).headers["x-litellm-response-cost"] = "0.25"
                return reply
            case "broken":
                return failure(500)

    rig.model.script = script
    for task in ("retried", "silent", "billed", "unpriced", "broken"):
        await rig.cli("enqueue", task, 1)
    rig.fleet()
    await rig.reaches(done=4, dead=1)
    found = await groups(rig, 8)
    retried, silent, broken = found["retried"], found["silent"], found["broken"]
    assert retried["tokens"] == {"total": 300, "useful": 100, "wasted": 200, "unknown_calls": 0}
    assert (retried["outcomes"], retried["calls"], retried["cost"]) == ({"failed": 1, "done": 1}, 3, 0.45)
    assert silent["tokens"] == {"total": None, "useful": None, "wasted": None, "unknown_calls": 1}
    assert [found[task]["cost"] for task in ("silent", "billed", "unpriced")] == [None, 0.25, None]
    assert (broken["dead_letters"], broken["failed_calls"], broken["tokens"]["total"]) == (1, broken["count"], None)
    (lane,) = (await groups(rig, 8, "lane")).values()
    assert (lane["cost"], lane["unknown_cost_calls"]) == (0.7, 2 + broken["count"])
    assert "calls unknown" in (await rig.run("profile")).out


async def test_stages_spans_and_waits_are_timed_apart(rig, monkeypatch):
    rig.app("""
        from enrich_fleet import stage
        async def ask(job):
            with stage("extract"):
                await job.llm.chat("hello")
        @fleet.task("ingest", source=docs)
        async def ingest(job):
            with stage("read"):
                await asyncio.sleep(0.05)
            await asyncio.gather(ask(job), job.llm.embed(["a"]))
            @job.on_commit
            async def write(connection):
                with stage("write"):
                    await connection.execute("SELECT pg_sleep(0.02)")
    """)
    await rig.docs(8)
    rig.model.latency_s = 0.1
    await rig.cli("enqueue", "ingest", 1, 2)
    enqueued_at = time.time()
    monkeypatch.setenv("DATABASE_URL", rig.database_url)
    async with Fleet().profile("import"):
        with stage("parse"):
            time.sleep(0.01)
    with pytest.raises(ZeroDivisionError):
        async with Fleet().profile("import"):
            raise ZeroDivisionError
    waited_s = time.time() - enqueued_at
    rig.fleet(LLM_MAX_IN_FLIGHT=1, EMBED_MODEL="embed")
    found = await groups(rig, 10)
    ingest, span = found["ingest"], found["import"]
    assert {name: times["n"] for name, times in ingest["stages"].items()} == {"read": 8, "extract": 8, "write": 8}
    assert ingest["stages"]["read"]["total"] >= 0.39
    assert 0.26 <= ingest["run_s"]["p50"] <= ingest["run_s"]["p95"] <= ingest["run_s"]["max"]
    assert ingest["queue_wait_s"]["max"] >= waited_s
    assert ingest["permit_wait_s"]["total"] > 0
    assert (ingest["calls"], 0 < ingest["parallelism_factor"] <= 8) == (16, True)
    assert (span["outcomes"], span["queue_wait_s"], span["stages"]["parse"]["n"]) == ({"done": 1, "failed": 1}, None, 1)
    by_trigger = await groups(rig, 10, "trigger")
    assert {name: group["count"] for name, group in by_trigger.items()} == {"manual": 2, "sweep": 6, "span": 2}
    assert (await rig.cli("profile", "--since", "0s"))["groups"] == []


async def test_merging_old_summaries_keeps_every_figure(rig):
    await rig.cli("migrate", ENRICH_APP="")
    now, summaries = time.time(), []
    for place in range(5000):
        summary = Summary(now - place * 100 - 50, now - place * 100)
        summary.run.add(50)
        summary.stage("read").add(place / 8)
        summary.usage.update(calls=1, known_usage=1, tokens=place)
        summaries.append((Group("lane", f"task{place % 2}", "sweep"), summary))
    settings = Settings(database_url=rig.database_url)
    async with Database(settings) as database:
        await database.fetch(SQL["save_summaries"], *columns(summaries))
        before = await profile(database, "task")
        while await Compactor(settings, database).compact():
            pass
        assert await profile(database, "task") == before
        assert [group.parallelism_factor for group in before.groups] == [0.25, 0.25]
        assert (await profile(database, "lane", "950s")).groups[0].count == 10
    assert await rig.value("SELECT count(*) FROM enrich.profiles") < 400


@given(st.lists(st.floats(0, 1e5), min_size=1, max_size=200), st.integers(0, 200), st.sampled_from([50, 95]))
def test_percentiles_are_within_one_percent_however_runs_were_split(times, split, percent):
    first, second = Summary(), Summary()
    for place, seconds in enumerate(times):
        (first if place < split else second).run.add(seconds)
    first.merge(Summary.unpack(second.pack()))
    exact = sorted(times)[math.ceil(len(times) * percent / 100) - 1]
    assert first.run.percentile(percent) == pytest.approx(exact, rel=0.0101, abs=1e-7)


@pytest.mark.parametrize("text", ["yesterday", "-5m", "1e99d", "99999999999w", "5 parsecs"])
def test_a_wrong_since_is_refused(text):
    with pytest.raises(EnrichError, match="such as 90s"):
        parse_since(text)


async def test_run_waits_for_a_result_and_withdraws_a_job_that_nobody_awaits(rig, monkeypatch):
    rig.app("""
        @fleet.task("divide", lane="queries", keep_s=60)
        async def divide(job):
            async with fleet.connection() as outer, fleet.connection() as inner:
                if job.payload == "file":
                    open("/no/such/file")
                if job.payload == "outage" and not os.path.exists(flag := __file__ + ".seen"):
                    open(flag, "w").close()
                    await outer.execute("SELECT pg_terminate_backend(pg_backend_pid())")
                return await inner.fetchval("SELECT 6 / $1::int", 1 if job.payload == "outage" else job.payload)
    """)
    monkeypatch.setenv("DATABASE_URL", rig.database_url)
    await rig.cli("migrate")
    fleet = Fleet()
    async with fleet.connected():
        with pytest.raises(EnrichError, match="no scheduler took it"):
            await fleet.run("divide", 1, timeout_s=0.1)
        rig.fleet(BACKOFF_BASE_S=60, BACKOFF_MAX_S=60)
        assert await fleet.run("divide", 2) == 3
        for payload, message in [(0, "division by zero"), ("file", "FileNotFoundError"), ("outage", "not answering")]:
            with pytest.raises(EnrichError, match=message):
                await fleet.run("divide", payload)
    assert [(json.loads(payload), *rest) for payload, *rest in await rig.ledger("payload, state, attempts")] == [
        (2, "done", 0),
        (0, "cancelled", 1),
        ("file", "cancelled", 1),
        ("outage", "cancelled", 0),
    ]
