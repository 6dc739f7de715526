"""RabbitMQ and Postgres go away, come back empty, or refuse work."""

import asyncio
import shutil
import signal

import httpx
import pytest
from rig import until

from enrich_console.local.daemon import free_port
from loadtest.model_server import completion

pytestmark = pytest.mark.xdist_group("breakable")


async def kill_broker(rig):
    await asyncio.sleep(2)  # a quorum queue that is killed in its first moments comes back without a leader
    await asyncio.to_thread(rig.rabbitmq.crash)


async def health(port):
    async with httpx.AsyncClient(trust_env=False) as client:
        return (await client.get(f"http://127.0.0.1:{port}/health")).status_code


async def test_b4_answers_survive_a_broker_restart_and_health_shows_the_deafness(breakable):
    rig, port = breakable, free_port()
    await rig.docs(60)
    answer = rig.gate()
    rig.start("scheduler")
    runner = rig.start("runner", METRICS_PORT=port)
    await until(lambda: rig.model.in_flight == 8)
    assert await health(port) == 200
    await kill_broker(rig)
    answer.set()
    await until(lambda: rig.value("SELECT count(*) >= 8 FROM enrich.results"))
    assert await health(port) == 503
    await asyncio.to_thread(rig.rabbitmq.start)
    await rig.reaches(done=60)
    assert runner.returncode is None
    assert len(rig.prompts()) == 60


async def test_b5_an_answer_in_hand_outlasts_a_database_outage_longer_than_the_lease(breakable):
    rig = breakable
    await rig.docs(30)
    answer = rig.gate()
    runners = rig.fleet(2)
    await rig.runners_up(2)
    await until(lambda: rig.model.in_flight == 8)
    await asyncio.to_thread(rig.postgres.crash)
    answer.set()
    await asyncio.sleep(7)
    await asyncio.to_thread(rig.postgres.start)
    await rig.reaches(done=30)
    assert len(rig.prompts()) == 30
    assert not any("declared lost" in process.log.read_text() for process in runners)


async def test_b6_rows_survive_a_broker_that_is_down_purged_deleted_or_wiped(breakable):
    rig = breakable
    await rig.docs(100, {1: "bad"})

    async def script(call):
        return completion(call, "prose") if call.prompt == "bad" else None

    rig.model.script = script
    rig.set(SWEEP=0)
    await rig.cli("enqueue", "facts", 1)
    await rig.cli("up", "--until-idle")

    await kill_broker(rig)
    report = await rig.cli("enqueue", "facts", "--all")
    assert (report["enqueued"], "not answering" in report["broker_problem"]) == (99, True)
    assert (await rig.cli("status"))["broker"]["state"] == "unreachable"
    rig.start("scheduler")
    await asyncio.to_thread(rig.rabbitmq.start)
    await rig.depth_reaches("enrich.facts", 99)

    async def is_refilled():
        await until(lambda: rig.value("SELECT count(*) = 99 FROM enrich.task_state WHERE queued_at > $1", since))
        await rig.depth_reaches("enrich.facts", 99)

    for harm in ("queue_purge", "queue_delete"):
        since = await rig.value("SELECT now()")
        async with rig.channel() as channel:
            await getattr(await channel.get_underlay_channel(), harm)("enrich.facts")
        await is_refilled()

    since = await rig.value("SELECT now()")
    await kill_broker(rig)
    shutil.rmtree(rig.rabbitmq.daemon.folder / "data")
    await asyncio.to_thread(rig.rabbitmq.start)
    await asyncio.to_thread(rig.rabbitmq.vhost, rig.env["AMQP_URL"].rpartition("/")[2])
    await is_refilled()
    await rig.depth_reaches("enrich.facts.dlq", 1)

    rig.model.script = None
    assert (await rig.cli("dlq", "list"))["total"] == (await rig.cli("dlq", "replay"))["replayed"] == 1
    rig.start("runner")
    await rig.reaches(done=100)


async def test_a_runner_goes_on_after_its_queue_is_deleted(rig):
    await rig.docs(100)
    answer = rig.gate()
    rig.fleet()
    await until(lambda: rig.model.in_flight == 8)
    async with rig.channel() as channel:
        await channel.queue_delete("enrich.facts")
    answer.set()
    await rig.reaches(done=100)
    assert len(rig.prompts()) == 100


async def test_b7_under_a_memory_alarm_commands_return_and_acks_flow(breakable):
    rig = breakable
    await rig.docs(300)
    await rig.cli("enqueue", "facts", *range(1, 201))
    await asyncio.to_thread(rig.rabbitmq.control, "set_vm_memory_high_watermark", "absolute", "1")
    try:

        async def says_blocked():
            return (await rig.cli("status"))["broker"]["state"] == "blocked"

        await until(says_blocked)
        assert "blocked" in (await rig.cli("enqueue", "facts", "--all"))["broker_problem"]
        rig.fleet()
        await until(lambda: rig.value("SELECT count(*) >= 200 FROM enrich.results"))
        await until(lambda: rig.value("SELECT bool_or((report ->> 'blocked')::boolean) FROM enrich.replicas"))
    finally:
        await asyncio.to_thread(rig.rabbitmq.control, "set_vm_memory_high_watermark", "0.6")
    await rig.reaches(done=300)
    assert len(rig.prompts()) == 300


async def test_b9_sigterm_with_the_broker_down_still_saves_open_calls(breakable):
    rig = breakable
    await rig.docs(40)
    await rig.cli("enqueue", "facts", "--all")
    answer = rig.gate()
    runner = rig.start("runner", LEASE_S=30)
    await until(lambda: rig.model.in_flight == 8)
    await kill_broker(rig)
    runner.signal(signal.SIGTERM)
    await until(lambda: rig.value("SELECT count(*) = 8 FROM enrich.task_state WHERE state = 'running'"))
    answer.set()
    assert await runner.exit_code() == 0
    assert (await rig.states())["done"] == 8
    await asyncio.to_thread(rig.rabbitmq.start)
    rig.fleet()
    await rig.reaches(done=40)
    assert (len(rig.prompts()), await rig.charged()) == (40, 0)
