"""The pool fails, and no good row pays for it."""

import asyncio
import json
import random
import time
from pathlib import Path

import pytest
from aiohttp import web
from rig import until

from loadtest.model_server import failure

RECORDS = [json.loads(line) for line in (Path(__file__).parent / "data/llm-replies.jsonl").read_text().splitlines()]


def always(rig, reply):
    async def script(call):
        return reply()

    rig.model.script = script


def held(rig, kind):
    return until(lambda: rig.value("SELECT reason FROM enrich.holds WHERE kind = $1", kind))


async def test_p1_an_outage_longer_than_the_retry_ladder_costs_nothing(rig):
    await rig.docs(200)
    rig.model.crash()
    rig.fleet(3, PREFETCH=4)
    await held(rig, "outage")
    status = await rig.cli("status")
    assert "Cannot connect" in status["holds"][0]["reason"]
    assert any("outage" in reason for reason in status["tasks"][0]["waiting_on"])

    await rig.runners_up(3)
    always(rig, lambda: web.Response(status=502, text="<html><h1>Bad Gateway</h1></html>"))
    await rig.model.start()
    await until(lambda: len(rig.model.calls) >= 8)
    assert rig.prompts() == []
    probes = rig.model.calls
    assert probes[-1].started_at - probes[0].started_at >= (len(probes) - 3) * 6 / 15

    rig.model.script = None
    await rig.reaches(done=200)
    assert await rig.charged() == 0
    assert (await rig.cli("status"))["holds"] == []


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "Invalid API Key"), (400, "Invalid model name passed in"), (429, "crossed budget"), (400, "no such option")],
)
async def test_p2_a_wrong_configuration_holds_the_task_with_the_servers_message(rig, status, message):
    await rig.docs(200)
    always(rig, lambda: failure(status, message))
    rig.fleet()
    assert message in await held(rig, "configuration")
    await until(lambda: sum(call.is_probe for call in rig.model.calls) >= 3)
    assert len(rig.prompts()) <= 16
    assert "response_format" in rig.model.calls[-1].body
    rig.model.script = None
    await rig.reaches(done=200)
    assert await rig.charged() == 0


async def test_p3_the_row_that_crashes_the_server_is_found_and_its_neighbours_go_free(rig):
    await rig.docs(100, {20: "poison"})
    rig.model.latency_s = 0.05
    restarts = []

    async def restart():
        await asyncio.sleep(1.5)
        await rig.model.start()

    async def script(call):
        if call.prompt == "poison":
            await asyncio.sleep(0.02)
            rig.model.crash()
            restarts.append(asyncio.create_task(restart()))

    rig.model.script = script
    rig.fleet(2, PREFETCH=4)
    await rig.reaches(done=99, dead=1)
    await asyncio.gather(*restarts)
    assert await rig.ledger("target_key, cause, attempts", "attempts > 0") == [("20", "crash", 3)]
    assert 5 <= len(restarts) <= 10  # two to become a suspect, three alone, and any that a late probe missed


async def test_p5_the_whole_fleet_honours_retry_after_and_restarts_gradually(rig):
    await rig.docs(200)
    rig.model.latency_s = 0.1
    rig.fleet(2)
    await rig.runners_up(2)
    await rig.cli("pause", "facts")
    await rig.sql("UPDATE docs SET body = body || ' again'; CREATE TABLE limits (allowed int)")
    await rig.sql("""
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO public.limits VALUES (NEW.allowed); RETURN NULL; END';
        CREATE TRIGGER note AFTER UPDATE OF allowed ON enrich.pool FOR EACH ROW EXECUTE FUNCTION note()""")
    always(rig, lambda: failure(429, "slow down", {"retry-after": "4"}))
    await rig.cli("resume", "facts")
    await held(rig, "outage")
    rig.model.script = None
    await until(lambda: rig.value("SELECT count(*) = 200 FROM enrich.facts WHERE summary LIKE '%again'"))
    refused_at = max(call.ended_at for call in rig.model.calls if call.status == 429)
    probe = next(call for call in rig.model.calls if call.is_probe)
    assert probe.started_at >= refused_at + 3.9
    assert sum(refused_at < call.started_at < probe.started_at for call in rig.model.calls) <= 8
    assert await rig.rows("SELECT allowed FROM limits") == [(1,), (2,), (4,), (None,)]
    assert await rig.charged() == 0


async def test_p6_permits_settle_at_what_the_pool_takes_and_grow_back(rig):
    await rig.docs(3000)
    capacity, working = 3, set()

    async def script(call):
        if len(working) >= capacity:
            return failure(429, "Max parallel request limit reached")
        working.add(id(call))
        await asyncio.sleep(0.05)
        working.remove(id(call))

    rig.model.script = script
    rig.fleet(3, PREFETCH=4, LEASE_S=15)
    await until(lambda: rig.value("SELECT allowed <= 3 FROM enrich.pool"))
    settled, since = len(rig.model.calls), time.monotonic()
    await until(lambda: len(rig.model.calls) > settled + 200)
    refusals = sum(call.status == 429 for call in rig.model.calls[settled:])
    assert refusals <= 30 + 2 * (time.monotonic() - since)  # about one for each time that it feels for more
    capacity = 8
    await until(lambda: len(working) == 8)
    assert (rig.model.peak, await rig.charged()) == (8, 0)


async def test_p12_one_dead_backend_of_two_kills_no_row(rig):
    await rig.docs(300)
    coin = random.Random(12)

    async def script(call):
        if coin.random() < 0.5:
            return failure(500, "litellm.InternalServerError: OpenAIException - Connection error.")

    rig.model.script, rig.model.latency_s = script, 0.02
    rig.fleet(2, PREFETCH=4, MAX_ATTEMPTS=5)
    await rig.reaches(done=300)


async def test_a_row_that_always_draws_pool_errors_is_charged_in_the_end(rig):
    await rig.docs(20, {5: "bad"})

    async def script(call):
        return failure(503, "try later") if call.prompt == "bad" else None

    rig.model.script = script
    rig.fleet(MAX_ATTEMPTS=2)
    await rig.reaches(done=19, dead=1)
    assert rig.prompts().count("bad") == 20


async def test_other_models_and_jobs_without_one_keep_running_through_a_hold(rig):
    rig.app("""
        fleet.llm_task("down", source=docs, prompt="{body}", model="down")
        fleet.llm_task("up", source=docs, prompt="{body}", model="up")
        @fleet.task("plain", source=docs)
        async def plain(job): return len(job.row["body"])
        @fleet.task("mixed", source=docs)
        async def mixed(job): return await job.llm.chat("hi", model="down" if job.row["id"] % 10 == 0 else "up")
    """)
    await rig.docs(100)

    async def script(call):
        return failure(503) if call.body["model"] == "down" else None

    rig.model.script = script
    rig.fleet()
    await until(lambda: rig.value("SELECT count(*) = 290 FROM enrich.results"))
    await held(rig, "outage")
    rig.model.script = None
    await rig.reaches(done=400)
    assert await rig.charged() == 0


async def test_a_pool_that_hangs_is_held_and_found_again(rig):
    await rig.docs(30)
    hanging = True

    async def script(call):
        if hanging:
            await asyncio.Event().wait()

    rig.model.script = script
    rig.fleet(LLM_TIMEOUT_S=2)
    await held(rig, "outage")
    hanging = False
    await rig.reaches(done=30)
    assert await rig.charged() == 0


async def test_every_recorded_reply_is_blamed_as_labelled(rig):
    """Each record is a model of its own. A row's fault meets only the row; any other fault meets the probes too."""
    rig.app(f"""
        for n, case in enumerate({[record["case"] for record in RECORDS]}):
            @fleet.task(f"t{{n}}", source=docs)
            async def ask(job, model=str(n), case=case):
                if "embeddings" in case:
                    return await job.llm.embed(["one", "two"], model=model)
                text = "word " * 6000 if "truncated" in case else "short"
                return await job.llm.chat(text, model=model, output=Facts if "schema" in case else None)
    """)
    await rig.docs(1)

    async def script(call):
        record = RECORDS[int(call.body["model"])]
        if record["blame"] != "row" or not call.is_probe:
            return web.Response(status=record["status"], body=record["body"].encode(), headers=_headers(record))

    rig.model.script = script
    rig.fleet(MAX_ATTEMPTS=2, LEASE_S=30)
    expected = {f"t{n}": _expected(record) for n, record in enumerate(RECORDS)}
    query = """SELECT s.task, CASE WHEN state IN ('done', 'dead') THEN state WHEN attempts > 0 THEN 'charged' ELSE
                   (SELECT min(kind) FROM enrich.holds WHERE 't' || model = s.task) END FROM enrich.task_state s"""
    await until(lambda: rig.value("SELECT count(*) = $1 FROM enrich.task_state", len(RECORDS)))

    async def all_settled():
        found = dict(await rig.rows(query))
        return all(found[task] == ending for task, ending in expected.items())

    try:
        await until(all_settled, 60)
    finally:
        assert dict(await rig.rows(query)) == expected


def _headers(record):
    return {name: value for name, value in record["headers"].items() if name != "content-length"}


def _expected(record):
    if record["blame"] == "none":
        # These servers ignored a bad key or model and stopped at max_tokens, which is no whole answer.
        return "dead" if '"finish_reason":"length"' in record["body"] else "done"
    if record["body"] == "Internal Server Error":  # nothing tells this from an outage, and it costs no more
        return "outage"
    return {"row": "dead", "pool": "outage", "config": "configuration"}[record["blame"]]


async def test_a_limit_that_answers_with_retry_after_is_found_and_kept_below(rig):
    await rig.docs(5000)
    working = set()

    async def script(call):
        if len(working) >= 4:
            return failure(429, "Max parallel request limit reached", {"retry-after": "2"})
        working.add(id(call))
        await asyncio.sleep(0.1)
        working.remove(id(call))

    rig.model.script = script
    rig.fleet(2, PREFETCH=4)
    await until(lambda: rig.value("SELECT ceiling <= 4 FROM enrich.pool"))
    await until(lambda: rig.value("SELECT count(*) = 0 FROM enrich.holds WHERE kind IS NOT NULL"))
    await rig.sql("UPDATE enrich.pool SET stay_s = 3600")
    settled = len(rig.model.calls)
    await until(lambda: len(rig.model.calls) > settled + 150)
    assert {call.status for call in rig.model.calls[settled:]} <= {200, None}
    assert ((await rig.cli("status"))["allowed"] <= 4, await rig.charged()) == (True, 0)
    rig.model.script = None
    await rig.cli("cap", "--reset")
    await until(lambda: rig.value("SELECT sum(permits) = 8 FROM enrich.replicas"))


async def test_a_server_that_queues_past_the_deadline_gets_fewer_calls_and_kills_no_row(rig):
    await rig.docs(45)
    slot = asyncio.Lock()

    async def script(call):
        async with slot:
            await asyncio.sleep(0.01 if call.is_probe else 0.4)

    rig.model.script = script
    rig.fleet(2, PREFETCH=4, LLM_TIMEOUT_S=2, MAX_ATTEMPTS=2)
    await rig.reaches(done=45)
    assert await rig.value("SELECT ceiling < 8 FROM enrich.pool")
