"""Runners that die, freeze or block, and messages that make no sense."""

import asyncio
import json
import signal

import aio_pika
import httpx
import msgpack
from rig import ONE_TASK, until

from enrich_console.local.daemon import free_port


async def test_b2_lost_replicas_rows_and_permits_return_and_a_late_write_is_refused(rig):
    rig.app("""
        @fleet.task("facts", source=docs)
        async def facts(job):
            await job.llm.chat(os.environ["NAME"] + " " + job.key)
            return os.environ["NAME"]
    """)
    rig.set(PREFETCH=2, LLM_MAX_IN_FLIGHT=6)
    await rig.docs(12)
    gates = {name: asyncio.Event() for name in "ABCD"}

    async def script(call):
        await gates[call.prompt[0]].wait()

    def keys_of(name):
        return [prompt[2:] for prompt in rig.prompts() if prompt[0] == name]

    rig.model.script = script
    a, b, _ = (rig.start("runner", NAME=name) for name in "ABC")
    await rig.runners_up(3)
    rig.start("scheduler")
    await until(lambda: rig.model.in_flight == 6)
    a.kill()
    b.signal(signal.SIGSTOP)
    gates["B"].set()
    rig.start("runner", NAME="D", PREFETCH=10)
    await until(lambda: len(keys_of("D")) == 4)
    gates["D"].set()
    await rig.reaches(done=10, running=2)
    assert sorted(key for (key,) in await rig.ledger("target_key", "state = 'running'")) == sorted(keys_of("C"))
    b.signal(signal.SIGCONT)
    await until(lambda: b.log.read_text().count("outcome not saved") == 2)
    gates["C"].set()
    await rig.reaches(done=12)
    assert await rig.rows("SELECT result #>> '{}', count(*) FROM enrich.results GROUP BY 1 ORDER BY 1") == [
        ("C", 2),
        ("D", 10),
    ]
    assert (rig.model.peak, await rig.charged()) == (6, 0)


async def test_b3_the_row_that_kills_runners_is_found_and_up_restarts_them(rig):
    rig.app("""
        @fleet.task("facts", source=docs)
        async def facts(job):
            await asyncio.sleep(0.01)
            if job.key == "77":
                os._exit(1)
            return await job.llm.chat(job.row["body"])
    """)
    await rig.docs(200)
    status = await rig.cli("up", "--replicas", 2, "--until-idle", LEASE_S=4, MAX_ATTEMPTS=2, PREFETCH=8)
    assert status["tasks"][0]["states"]["done"] == 199
    assert await rig.ledger("target_key, state, cause", "attempts > 0") == [("77", "dead", "crash")]
    await rig.depth_reaches("enrich.facts.dlq", 1)


async def test_b8_junk_is_parked_and_an_unknown_task_waits_for_a_capable_runner(rig):
    await rig.docs(3)
    await rig.cli("enqueue", "facts", 1)
    messages = [
        (b"\xc1\xff junk", None),
        (b"", None),
        (b"[]", "application/json"),
        (msgpack.packb({"task": "facts", "target_key": "not a number"}), None),
        (msgpack.packb({"v": 1, "task": "facts", "target_key": "002", "trigger": "manual"}), None),
        (json.dumps({"task": "facts", "target_key": 3}).encode(), "application/json"),
        (msgpack.packb({"task": "newer", "target_key": "1"}), None),
    ]
    async with rig.channel() as channel:
        for body, content_type in messages:
            await channel.default_exchange.publish(aio_pika.Message(body, content_type=content_type), "enrich.facts")
    rig.fleet(SWEEP=0)
    await rig.reaches(done=3)
    await rig.depth_reaches("enrich.facts.dlq", 4)
    groups = (await rig.cli("dlq", "list"))["groups"]
    assert [group["cause"] for group in groups] == ["junk"] * 4
    assert "the body is empty" in [group["example"] for group in groups]
    assert (await rig.cli("status"))["unknown_tasks"] == {"newer": 1}

    newer = rig.app(ONE_TASK + '\nfleet.llm_task("newer", source=docs, prompt="{body}")', "newer.py")
    rig.start("runner", ENRICH_APP=newer)
    await rig.reaches(done=4)


async def test_b11_a_queue_with_other_arguments_is_named_and_left_alone(rig):
    await rig.docs(1)
    async with rig.channel() as channel:
        await channel.declare_queue("enrich.facts", durable=True)
        await channel.default_exchange.publish(aio_pika.Message(b"theirs"), "enrich.facts")
    for service in ("runner", "scheduler", "up"):
        ran = await rig.run(service)
        assert (ran.code, ran.err.count("\n")) == (1, 1)
        assert "inequivalent arg 'x-" in ran.err
        assert "Rename the task" in ran.err
    assert await rig.depth("enrich.facts") == 1


async def test_b12_a_handler_that_blocks_past_the_lease_runs_once_and_is_named(rig):
    rig.app("""
        @fleet.task("blocker", source=docs)
        async def blocker(job):
            await job.llm.chat(job.row["body"])
            time.sleep(10)
    """)
    await rig.docs(1)
    port = free_port()
    rig.start("scheduler")
    runner = rig.start("runner", METRICS_PORT=port)
    await until(lambda: "blocking the event loop" in runner.log.read_text())
    assert '"task": "blocker"' in runner.log.read_text()
    async with httpx.AsyncClient(trust_env=False) as client:
        assert (await client.get(f"http://127.0.0.1:{port}/health")).status_code == 503
    await rig.reaches(done=1)
    assert rig.prompts() == ["doc 1"]


async def test_a_slow_queue_is_not_flooded_but_a_lost_batch_is_published_again(rig):
    await rig.docs(300)
    rig.gate()
    rig.fleet(LEASE_S=9, PREFETCH=4)
    await rig.reaches(running=4, queued=296)
    await asyncio.sleep(8)  # five of the rescuer's passes
    assert "missing from the broker" not in rig.scheduler.log.read_text()

    await rig.sql("""
        INSERT INTO docs VALUES (1000, 'marked, and then its publisher died');
        INSERT INTO enrich.task_state (task, target_key, state, due_at, queued_at)
            VALUES ('facts', '1000', 'queued', NULL, '2020-01-01');
        INSERT INTO enrich.unconfirmed VALUES ('facts', '2020-01-01')""")
    await until(lambda: rig.value("SELECT queued_at > '2021-01-01' FROM enrich.task_state WHERE target_key = '1000'"))


async def test_history_is_pruned_by_age_and_results_and_dead_rows_are_not(rig):
    rig.app("""
        @fleet.task("facts", source=docs)
        async def facts(job): return 1 / (job.row["id"] - 1)
    """)
    await rig.docs(2)
    await rig.cli("up", "--until-idle")
    await rig.sql("""
        UPDATE enrich.attempts SET failed_at = '2020-01-01'
        WHERE failed_at < (SELECT max(failed_at) FROM enrich.attempts);
        UPDATE enrich.results SET enriched_at = '2020-01-01';
        UPDATE enrich.task_state SET finished_at = '2020-01-01'""")
    rig.start("scheduler")
    await until(lambda: rig.value("SELECT count(*) = 1 FROM enrich.attempts"))
    assert await rig.ledger("state, error") == [("dead", "ZeroDivisionError: division by zero"), ("done", None)]
    assert await rig.value("SELECT count(*) FROM enrich.facts") == 1


async def test_an_edit_that_makes_a_done_row_kill_its_runner_ends_dead(rig):
    rig.app("""
        @fleet.task("facts", source=docs)
        async def facts(job):
            if job.row["body"] == "poison":
                os._exit(1)
    """)
    await rig.docs(1)
    await rig.cli("up", "--until-idle")
    await rig.sql("UPDATE docs SET body = 'poison'")
    await rig.cli("up", "--until-idle", LEASE_S=2, MAX_ATTEMPTS=1)
    assert await rig.ledger("state, cause") == [("dead", "crash")]


async def test_a_runner_declared_lost_does_not_run_the_rows_it_had_claimed_ahead(rig):
    await rig.docs(60)
    await rig.cli("enqueue", "facts", "--all")
    rig.gate(lambda call: len(rig.model.calls) in (31, 32))
    runner = rig.start("runner", PREFETCH=2, LEASE_S=30)
    await until(lambda: len(rig.prompts()) == 32 and rig.value("SELECT count(*) = 30 FROM enrich.results"))
    await asyncio.sleep(3)  # for it to claim as far ahead as it will
    # As if it had been frozen while others took its rows over and finished them.
    taken_over = await rig.rows("""WITH expelled AS (DELETE FROM enrich.replicas)
        UPDATE enrich.task_state SET state = 'done', fence = NULL, finished_at = now() WHERE state = 'running'
        RETURNING 'doc ' || target_key""")
    await until(lambda: runner.log.read_text().count("outcome not saved") >= len(taken_over))
    assert not {prompt for (prompt,) in taken_over} & set(rig.prompts()[32:])
