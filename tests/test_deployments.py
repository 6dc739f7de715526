"""Other ways to run the servers: a short ack timeout, a cluster, PgBouncer, a role without privileges."""

import asyncio
import contextlib

import httpx
import psutil
from pooler import behind_pgbouncer, needs_pgbouncer
from rig import THREE_TASKS, open_rig, until

from enrich_console.local.rabbitmq import RabbitMQ
from enrich_console.local.services import scratch_folder, scratch_services
from loadtest.model_server import failure


async def test_b10_long_waits_never_trip_the_brokers_ack_timeout(tmp_path):
    """The timeout is a quarter of its smallest value, and the fleet's timers a fifth of their defaults."""
    with scratch_services("{consumer_timeout, 15000}, {channel_tick_interval, 500}") as (postgres, rabbitmq):
        async with open_rig(postgres.urls() | rabbitmq.urls(), tmp_path) as rig:
            rig.app(THREE_TASKS)
            rig.set(SWEEP=0, PREFETCH=4)
            await rig.docs(20)
            for task in "ab":
                await rig.cli("enqueue", task, "--all")
            await rig.cli("pause", "a")
            await rig.sql("""INSERT INTO enrich.task_state (task, target_key, state, cause, due_at)
                SELECT 'c', n, 'failed', 'timeout', now() + '1 day' FROM generate_series(100, 50099) n""")
            answer = rig.gate()
            (runner,) = rig.fleet()
            await until(lambda: rig.model.in_flight == 4)
            before = psutil.Process(runner.pid).memory_info().rss
            await asyncio.sleep(20)
            assert psutil.Process(runner.pid).memory_info().rss < before * 1.1
            answer.set()
            await rig.sql("""INSERT INTO enrich.task_state (task, target_key, state, cause, due_at)
                VALUES ('c', '1', 'failed', 'timeout', now() + '0.2 s')""")
            await rig.reaches(done=21, queued=20, failed=50_000)
            await rig.cli("resume", "a")
            await rig.reaches(done=41, failed=50_000)
            assert len(rig.prompts()) == 41
            assert "timed out" not in (rabbitmq.daemon.folder / "server.log").read_text()


async def test_a_three_node_cluster_loses_a_node_mid_run(tmp_path):
    with scratch_services() as (postgres, first), scratch_folder() as folder, contextlib.ExitStack() as cleanup:
        nodes = [first, *(RabbitMQ(folder / name, name=name, joins=first) for name in ("second", "third"))]
        for node in nodes[1:]:
            cleanup.callback(node.crash)
            node.start()
        async with open_rig(postgres.urls() | first.urls(), tmp_path) as rig:
            vhost = rig.env["AMQP_URL"].rpartition("/")[2]
            rig.set(AMQP_URL=",".join(node.url(vhost) for node in nodes), SWEEP_LIMIT=200)
            await rig.docs(1000)
            rig.model.latency_s = 0.03
            rig.fleet(2)
            await until(lambda: len(rig.model.calls) > 200)
            await asyncio.to_thread(first.crash)  # the one that everybody is connected to, and the queues' leader
            assert len(rig.model.calls) < 1000
            await rig.reaches(done=1000)
            assert len(rig.prompts()) == 1000


@needs_pgbouncer
async def test_pgbouncer_in_transaction_mode(rig):
    with behind_pgbouncer(rig):
        rig.app(
            THREE_TASKS
            + """
@fleet.task("hooked", source=docs)
async def hooked(job):
    job.on_commit(lambda db: db.execute("UPDATE docs SET views = views + 1 WHERE id = $1", job.row["id"]))
"""
        )
        await rig.docs(100)
        rig.model.latency_s = 0.05
        await rig.cli("up", "--replicas", 3, "--until-idle", LEASE_S=30)
    assert await rig.states() == {"done": 400}
    assert (len(rig.prompts()), rig.model.peak, await rig.value("SELECT sum(views) FROM docs")) == (300, 8, 100)


async def test_the_fleet_needs_only_to_read_the_source_and_own_its_schema(rig):
    url = httpx.URL(rig.database_url)
    role = url.path[1:]
    await rig.docs(5)
    await rig.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'humble-password'; GRANT SELECT ON docs TO {role}")
    rig.set(DATABASE_URL=f"postgresql://{role}:humble-password@{url.host}:{url.port}/{role}")
    assert "Grant this role CREATE" in (await rig.run("migrate")).err
    await rig.sql(f"CREATE SCHEMA enrich AUTHORIZATION {role}")
    await rig.cli("up", "--until-idle")
    assert await rig.states() == {"done": 5}


async def test_a_broker_user_needs_only_the_documented_permissions(rig):
    await rig.docs(3, {3: "bad"})
    admin = httpx.URL(rig.env["AMQP_URL"])
    name, login = admin.path[1:], (admin.username, admin.password)
    async with httpx.AsyncClient(base_url=rig.env["RABBITMQ_MANAGEMENT_URL"], auth=login, timeout=60) as api:
        (await api.put(f"/api/users/{name}", json={"password": "least", "tags": "monitoring"})).raise_for_status()
        rights = {"configure": r"^enrich\.", "read": r"^enrich\.", "write": r"^(enrich\.|amq\.default$)"}
        (await api.put(f"/api/permissions/{name}/{name}", json=rights)).raise_for_status()

    async def script(call):
        return failure(400, "maximum context length") if call.prompt == "bad" else None

    rig.model.script = script
    rig.set(AMQP_URL=admin.copy_with(username=name, password="least"))
    await rig.cli("up", "--until-idle")
    assert await rig.states() == {"done": 2, "dead": 1}
    await rig.depth_reaches("enrich.facts.dlq", 1)
    assert await rig.cli("dlq", "replay") == {"replayed": 1, "exhausted": 0, "dry_run": False, "broker_problem": None}
