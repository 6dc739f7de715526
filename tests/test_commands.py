"""The command line, with good input and bad."""

import asyncio
import json
import os
import signal

import httpx
import msgpack
import psutil
import pytest
from console import address, client, held_port
from rig import until

from enrich_console.local.daemon import free_port
from enrich_console.local.programs import install
from enrich_console.local.services import scratch_folder
from enrich_fleet import EnrichError
from enrich_fleet.settings import load_settings
from loadtest.model_server import completion, failure

FLAKY = """
@fleet.task("facts", source=docs)
async def facts(job):
    if job.row["id"] % 2:
        raise ValueError("[red]odd\\x1b[0m")
    return await job.llm.chat("x" * 4_000_001)
"""


@pytest.mark.parametrize(
    ("code", "env", "message"),
    [
        ('fleet.llm_task("t", source=Table("docs", "id", ["bdy"]), prompt="{bdy}")', {}, 'the closest is "body"'),
        ('fleet.llm_task("t", source=Table("dcos", "id", ["body"]), prompt="{body}")', {}, 'the closest is "docs"'),
        ('fleet.llm_task("t", source=Table("docs", "views", ["body"]), prompt="{body}")', {}, "is not unique"),
        ('fleet.llm_task("t", source=Table("docs", "id", "body", "nope > 1"), prompt="{body}")', {}, '"nope"'),
        ('fleet.llm_task("results", source=docs, prompt="{body}")', {}, "enrich.results, is taken"),
        ("raise RuntimeError('two\\nlines')", {}, "tasks.py, line 9: RuntimeError: two lines"),
        (None, {"PREFETCH": "0"}, "PREFETCH must be a whole number from 1 to 10,000"),
        (None, {"LLM_MODEL": ""}, "LLM_MODEL is not set"),
        (None, {"DATABASE_URL": "postgresql://u:hunter2@127.0.0.1:{closed}/d"}, "is not answering"),
        (None, {"DATABASE_URL": "postgresql://u:hunter2/x@127.0.0.1/d"}, "%-encoded"),
        (None, {"AMQP_URL": "amqp://u:hunter2@127.0.0.1:{closed}/"}, "is not answering"),
        (None, {"AMQP_URL": "amqp://u:hunter2@{broker}/"}, "refused the connection"),
    ],
)
async def test_bad_input_gets_one_line_without_a_password_and_changes_nothing(rig, code, env, message):
    await rig.docs(2)
    if code:
        rig.app(code)
    broker = httpx.URL(rig.env["AMQP_URL"]).netloc.decode()
    ran = await rig.run("up", **{name: value.format(closed=free_port(), broker=broker) for name, value in env.items()})
    assert (ran.code, ran.err.count("\n"), ran.out) == (1, 1, ""), ran.err
    assert message in ran.err
    assert "hunter2" not in ran.err
    assert await rig.value("SELECT to_regnamespace('enrich')") is None


def test_secrets_come_from_files_as_editors_save_them(tmp_path, monkeypatch):
    (tmp_path / "url").write_bytes(b"\xef\xbb\xbfamqp://u:p@one:1,two:2/v\r\n")
    monkeypatch.delenv("AMQP_URL", raising=False)
    monkeypatch.setenv("AMQP_URL_FILE", str(tmp_path / "url"))
    assert load_settings().brokers() == ["amqp://u:p@one:1/v", "amqp://u:p@two:2/v"]
    monkeypatch.setenv("AMQP_URL_FILE", str(tmp_path / "missing"))
    with pytest.raises(EnrichError, match="AMQP_URL_FILE cannot be read"):
        load_settings()


async def test_enqueue_publishes_persistent_envelopes_once(rig):
    await rig.docs(10_000)
    keys = "\ufeff" + "".join(f"{n}\r\n" for n in range(1, 10_002))
    report = await rig.cli("enqueue", "facts", "-", stdin=keys.encode())
    assert (report["enqueued"], report["missing"]) == (10_000, ["10001"])
    assert (await rig.cli("enqueue", "facts", "--all"))["unchanged"] == 10_000
    await rig.depth_reaches("enrich.facts", 10_000)
    async with rig.channel() as channel:
        message = await (await channel.get_queue("enrich.facts")).get()
    fields = {"v": 1, "task": "facts", "target_key": "1", "trigger": "manual", "ledger_id": 1}
    assert msgpack.unpackb(message.body) == fields
    assert (message.delivery_mode, message.headers["x-attempt"]) == (2, 1)


async def test_a_mistyped_task_key_or_setting_is_named(rig):
    await rig.docs(2)
    await rig.cli("migrate")
    assert 'the closest is "facts"' in (await rig.run("enqueue", "fatcs", 1)).err
    assert '"two"' in (await rig.run("enqueue", "facts", 1, "two")).err
    assert 'the closest is "PREFETCH"' in (await rig.run("status", PREFECH=2)).err
    assert await rig.states() == {}


async def test_dead_letters_are_listed_filtered_and_replayed_up_to_the_limit(rig):
    rig.app(FLAKY)
    rig.set(DLQ_MAX_REPLAYS=1)
    await rig.docs(5)
    await rig.cli("up", "--until-idle")
    groups = (await rig.cli("dlq", "list", "facts"))["groups"]
    assert [(group["cause"], group["rows"]) for group in groups] == [("handler_error", 3), ("input_too_long", 2)]
    shown = (await rig.run("dlq", "list")).out
    assert ("[red]odd" in shown, "\x1b" in shown) == (True, False)

    assert (await rig.cli("dlq", "replay", "--dry-run"))["replayed"] == 5
    await rig.depth_reaches("enrich.facts.dlq", 5)
    assert (await rig.cli("dlq", "replay", "facts", "--key", "01"))["replayed"] == 1
    assert (await rig.cli("dlq", "replay", "--cause", "input_too_long"))["replayed"] == 2
    await rig.depth_reaches("enrich.facts.dlq", 2)
    await rig.depth_reaches("enrich.facts", 3)
    assert await rig.ledger("attempts, trigger", "state = 'queued'") == [(0, "replay")] * 3

    rig.fleet()
    watcher = rig.start("dlq", "replay", "--watch")
    await until(lambda: rig.value("SELECT bool_and(state = 'dead' AND replays = 1) FROM enrich.task_state"))
    assert await watcher.stop() == 0
    report = await rig.cli("dlq", "replay")
    assert (report["replayed"], report["exhausted"]) == (0, 5)
    assert (await rig.cli("dlq", "replay", "--force"))["replayed"] == 5


async def test_a_replay_that_is_killed_half_way_loses_and_doubles_nothing(rig):
    await rig.docs(3000)
    await rig.cli("migrate")
    await rig.sql("""INSERT INTO enrich.task_state (task, target_key, state, cause, finished_at)
                     SELECT 'facts', id, 'dead', 'timeout', now() FROM docs ORDER BY id""")
    rig.start("scheduler", SWEEP=0)
    await until(lambda: rig.value("SELECT bool_and(due_at IS NULL) FROM enrich.task_state"))
    await rig.depth_reaches("enrich.facts.dlq", 3000)
    await rig.cli("dlq", "replay", "facts", 3000)
    await rig.depth_reaches("enrich.facts.dlq", 2999)  # a refill so much larger than the replay is the scheduler's
    blocker = await rig.connect()
    await blocker.execute("BEGIN; SELECT FROM enrich.task_state WHERE target_key = '2500' FOR UPDATE")
    replay = rig.start("dlq", "replay")
    await until(lambda: rig.value("SELECT count(*) = 2001 FROM enrich.task_state WHERE replays = 1"))
    replay.kill()
    await blocker.close()
    await rig.cli("dlq", "replay")
    rig.start("runner", LEASE_S=30)
    await rig.reaches(done=3000)
    await rig.depth_reaches("enrich.facts.dlq", 0)
    assert (len(rig.prompts()), await rig.value("SELECT max(replays) FROM enrich.task_state")) == (3000, 1)


async def test_status_metrics_and_logs_show_a_running_fleet(rig):
    await rig.docs(40)
    rig.gate(lambda call: int(call.prompt.split()[1]) > 10)
    ports = free_port(), free_port()
    rig.set(LEASE_S=30)
    rig.start("scheduler", METRICS_PORT=ports[0])
    runner = rig.start("runner", METRICS_PORT=ports[1], PREFETCH=4)
    await until(lambda: len(rig.prompts()) == 14)

    async def complete_status():
        status = await rig.cli("status")
        task = status["tasks"][0]
        return task["per_minute"] and task["unacked"] and task["ready"] + task["unacked"] == 30 and status

    status = await until(complete_status)
    assert status["tasks"][0]["eta_s"] == pytest.approx(30 * 60 / status["tasks"][0]["per_minute"], rel=0.1)
    assert [(r["version"], r["settings"]["prefetch"]) for r in status["replicas"]] == [("0.1.0", 16), ("0.1.0", 4)]
    assert "a free worker: all 4 are busy" in (await rig.run("status")).out

    async def scraped(port, line):
        async with httpx.AsyncClient(trust_env=False) as client:
            return line in (await client.get(f"http://127.0.0.1:{port}/metrics")).text

    await until(lambda: scraped(ports[0], 'enrich_rows{lane="enrichment",state="done",task="facts"} 10'))
    assert await scraped(ports[1], 'enrich_jobs_total{lane="enrichment",outcome="done",task="facts"} 10')
    started = json.loads(runner.log.read_text().splitlines()[0])
    assert (started["fleet_workers"], started["cap"], started["limited_by"]) == (4, 8, "workers")


async def test_services_that_start_together_migrate_once(rig):
    await rig.docs(1)
    reports = await asyncio.gather(*(rig.cli("migrate") for _ in range(4)))
    assert sorted(report["applied"] for report in reports) == [[], [], [], [1]]


async def test_up_runs_on_local_services_whose_data_stays_and_leaves_nothing_running(rig):
    rig.app('@fleet.task("ping")\nasync def ping(job): return job.key')
    with scratch_folder() as home:
        os.symlink(install("servers").parent, home / "programs")
        rig.set(ENRICH_HOME=home, DATABASE_URL="", AMQP_URL="", RABBITMQ_MANAGEMENT_URL="")
        assert "enrich local start" in (await rig.run("status")).err
        try:
            up = rig.start("up", "--replicas", "2")
            await until(lambda: up.log.read_text().count("runner started") == 2)
            await rig.cli("enqueue", "ping", "kept")
            family = psutil.Process(up.pid).children(recursive=True)
            pids = {process.pid for process in family}
            listening = [c for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in listening} - {"::1"} == {"127.0.0.1"}
            up.signal(signal.SIGINT)
            assert await up.exit_code() == 0
            assert psutil.wait_procs(family, timeout=10)[1] == []

            await rig.cli("local", "start")
            assert sum((await rig.cli("status"))["tasks"][0]["states"].values()) == 1
            assert (await rig.run("local", "env")).out.startswith("export DATABASE_URL=postgresql://postgres:")
        finally:
            await rig.cli("local", "stop")


async def test_up_serves_the_panel_on_another_port_when_its_own_is_taken(rig):
    await rig.docs(3)
    opened = rig.gate()
    with held_port(listening=True) as taken:
        up = rig.start("up", "--until-idle", "--port", str(taken))
        url = await address(up)
    assert url.startswith("http://127.0.0.1:")
    assert not url.endswith(f":{taken}")
    async with client(url) as api:
        assert [task["name"] for task in (await api.get("/api/status")).json()["tasks"]] == ["facts"]
        opened.set()
        assert await up.exit_code() == 0


async def test_demo_serves_the_panel_of_its_own_database(rig):
    opened = asyncio.Event()

    async def answer(call):
        await opened.wait()
        return completion(call, '{"summary": "A module.", "topic": "text"}')

    rig.model.script = answer
    with scratch_folder() as home:
        os.symlink(install("servers").parent, home / "programs")
        rig.set(ENRICH_HOME=home, RABBITMQ_MANAGEMENT_URL="")
        demo = rig.start("demo", "--port", "0")
        try:
            async with client(await address(demo)) as api:
                assert [task["name"] for task in (await api.get("/api/status")).json()["tasks"]] == ["describe-module"]
            opened.set()
            assert await demo.exit_code() == 0
            assert "30 of 30 rows were answered" in demo.log.read_text()
        finally:
            await demo.stop()


@pytest.mark.parametrize("obstacle", ["it is paused", "it is on hold: HTTP 401", "invalid input syntax"])
async def test_until_idle_names_what_only_an_operator_can_free(rig, obstacle):
    await rig.docs(2)
    if "paused" in obstacle:
        await rig.cli("migrate")
        await rig.cli("pause", "facts")
    elif "syntax" in obstacle:
        rig.app('fleet.llm_task("facts", source=Table("docs", "id", "body", "body::int > 0"), prompt="{body}")')

    async def refuse(call):
        return failure(401)

    rig.model.script = refuse
    ran = await rig.run("up", "--until-idle")
    assert (ran.code, obstacle in ran.err.splitlines()[-1]) == (1, True), ran.err


async def test_an_authority_file_that_cannot_be_used_is_named(rig):
    await rig.docs(1)
    (rig.folder / "ca.der").write_bytes(b"\x30\x82\x03\xff")
    rig.set(LLM_URL=rig.model.url.replace("http", "https"))
    assert "holds no PEM certificate" in (await rig.run("try", "facts", SSL_CERT_FILE=rig.folder / "ca.der")).err
