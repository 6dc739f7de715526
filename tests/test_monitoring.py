"""The shipped Prometheus configuration, rules and dashboard, on a real Prometheus that scrapes a real fleet."""

import asyncio
import contextlib
import json
import math
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from rig import ONE_TASK, until

from enrich_console.local.daemon import accepts, free_port
from enrich_fleet.actions.lane_status import RULES, LaneStatus
from enrich_fleet.admission import Policy, explain
from enrich_fleet.lanes import BUILT_IN
from enrich_fleet.task import Task
from loadtest.model_server import failure

MONITORING = Path(__file__).parent.parent / "stack/monitoring"
APP = """
fleet.llm_task("facts", source=docs, prompt="{body}", output=Facts, lane="extraction")
@fleet.task("broken", lane="maint")
async def broken(job): raise ValueError("no")
@fleet.task("refused")
async def refused(job): return await job.llm.chat("refuse", model="unknown")
@fleet.task("chore", lane="maint")
async def chore(job):
    while not os.path.exists(os.path.dirname(__file__) + "/enough"): await asyncio.sleep(0.1)
"""
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool"
)


@needs_prometheus
@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules rules.test.yml"])
def test_promtool_accepts_the_configuration_and_passes_the_alert_tests(command):
    ran = subprocess.run(["promtool", *command.split()], cwd=MONITORING, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_every_alert_is_tested_both_firing_and_quiet():
    (group,) = yaml.safe_load((MONITORING / "rules.yml").read_text())["groups"]
    tests = yaml.safe_load((MONITORING / "rules.test.yml").read_text())["tests"]
    tested = {(case["alertname"], "exp_alerts" in case) for test in tests for case in test.get("alert_rule_test", ())}
    assert tested == {(rule["alert"], fires) for rule in group["rules"] if "alert" in rule for fires in (True, False)}


@contextlib.asynccontextmanager
async def prometheus(folder, ports):
    """Yields a query function. Only the targets and the pace differ from the shipped configuration."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    for job in config["scrape_configs"]:
        job.pop("dns_sd_configs", None)
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports[job["job_name"]]]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "rules.yml", folder)
    port = free_port()
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]

    async def query(expression):
        reply = await api.get("query", params={"query": expression})
        found = [] if reply.status_code == 503 else reply.raise_for_status().json()["data"]["result"]  # 503: starting
        return {"/".join(series["metric"].values()): float(series["value"][1]) for series in found}

    with subprocess.Popen(["prometheus", "--log.level=warn", *options], cwd=folder) as server:
        try:
            await until(lambda: accepts(port))
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}/api/v1", timeout=60, trust_env=False
            ) as api:
                yield query
        finally:
            server.kill()


async def scrape(port):
    with contextlib.suppress(httpx.ConnectError):
        async with httpx.AsyncClient(timeout=60, trust_env=False) as client:
            return (await client.get(f"http://127.0.0.1:{port}/metrics")).text
    return ""


async def shows(port, line):
    return line in await scrape(port)


@needs_prometheus
@pytest.mark.xdist_group("monitoring")
async def test_prometheus_shows_true_depth_by_lane_and_answers_every_dashboard_query(breakable):
    rig = breakable
    rig.app(APP)
    await rig.docs(40)
    opened = []

    async def script(call):
        if call.body["model"] == "unknown":
            return failure(400, "Invalid model name")
        if call.prompt.startswith("doc") and int(call.prompt.split()[1]) > 10:
            await until(lambda: opened)

    rig.model.script = script
    rig.set(LEASE_S=30)  # so that the running jobs' messages stay unacked
    schedulers, runners = [free_port(), free_port()], [free_port(), free_port()]
    for port in schedulers:
        rig.start("scheduler", METRICS_PORT=port)
    processes = [rig.start("runner", METRICS_PORT=port, PREFETCH=20, LLM_MAX_IN_FLIGHT=40) for port in runners]
    await rig.runners_up(2)
    await rig.cli("enqueue", "broken", "x", "y")
    await rig.cli("enqueue", "refused", "x")
    broker = [rig.rabbitmq.port("prometheus")]
    ports = {"enrich-scheduler": schedulers, "enrich-runner": runners, "enrich-rabbitmq": broker}

    async with prometheus(rig.folder, ports) as query:

        async def gives(expression, expected):
            return await query(expression) == expected

        async def has_data(expression):
            return any(not math.isnan(value) for value in (await query(expression)).values())

        await until(lambda: gives("count(enrich_ledger_up == 1)", {"": 2}))
        await until(lambda: gives('sum by (task) (enrich:rows{state="done"} > 0)', {"facts": 10}))
        await until(lambda: gives("sum by (lane) (enrich:queue_unacked > 0)", {"extraction": 30}))
        await until(lambda: gives('sum by (lane) (enrich:queue_ready{kind="dlq"} > 0)', {"maint": 2}))
        await until(lambda: gives("sum(enrich_llm_in_flight)", {"": 30}))
        await until(lambda: gives('count by (task) (ALERTS{alertname="EnrichPoolHeld"})', {"refused": 1}))

        await rig.cli("enqueue", "chore", "x", "y")
        await until(lambda: gives("max by (lane, rule) (enrich_lane_held_back) > 0", {"maint/best_effort_cap": 1}))
        await until(lambda: gives('max(enrich_lane_pending{lane="maint"})', {"": 1}))
        await until(lambda: gives("max by (lane) (enrich_lane_running) > 0", {"extraction": 30, "maint": 1}))
        await until(lambda: gives("max by (pool) (enrich_pool_running) > 0", {"memory_gen": 30}))
        assert await query("max by (pool) (enrich_pool_cap or enrich_pool_floor)") == {
            "memory_gen": 39,
            "acquisition": 0,
        }

        opened.append(True)
        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        for target in (target for panel in dashboard["panels"] for target in panel.get("targets", ())):
            expression = target["expr"].replace("$task", ".+").replace("$__rate_interval", "5m")
            await until(lambda expression=expression: has_data(expression))

        (rig.folder / "enough").touch()
        load = rig.start("loadtest")
        await until(lambda: has_data('enrich:queue_ready{lane="loadtest"}'))
        await load.stop()
        await until(lambda: gives('enrich_queue_info{lane="loadtest"} or enrich:queue_ready{lane="loadtest"}', {}))

        for process in processes:
            await process.stop()
        await rig.cli("enqueue", "broken", "z")
        await until(lambda: gives('count(ALERTS{alertname="EnrichNoConsumers",task="broken"})', {"": 1}))


@pytest.mark.xdist_group("monitoring")
async def test_the_scheduler_forgets_a_task_that_has_gone_and_shows_no_old_figures_in_an_outage(breakable):
    rig, port = breakable, free_port()
    await rig.docs(1)
    await rig.cli("migrate")
    await rig.sql("""
        INSERT INTO enrich.tasks (name, lane, lane_rules) SELECT 'brief', 'maint', lane_rules FROM enrich.tasks;
        INSERT INTO enrich.holds (model, task, output, kind, reason, probe_at)
        SELECT 'chat', 'facts', unnest(ARRAY['A', 'B']), 'configuration', 'no', now() + interval '1 hour' """)
    rig.start("scheduler", METRICS_PORT=port)
    await until(lambda: shows(port, 'lane="maint",queue="enrich.brief.dlq",task="brief"'))
    assert (await scrape(port)).count("enrich_held{") == 1

    async def forgotten():
        text = await scrape(port)
        return 'task="facts"' in text and "brief" not in text

    await rig.sql("DELETE FROM enrich.tasks WHERE name = 'brief'")
    await until(forgotten)
    rig.postgres.stop()
    await until(lambda: shows(port, "enrich_ledger_up 0"))
    assert "enrich_rows{" not in await scrape(port)


async def test_rows_that_wait_for_an_earlier_task_are_not_pending_and_stale_and_paused_are_counted(rig):
    rig.app(ONE_TASK + '\nfleet.llm_task("later", after="facts", prompt="{after.summary}")')
    await rig.docs(3)
    await rig.cli("migrate")
    await rig.cli("pause", "facts")
    rig.start("scheduler", METRICS_PORT=(port := free_port()))
    await rig.reaches(queued=3, pending=3)
    await rig.sql("""UPDATE enrich.task_state SET state = 'done', version = 'old', finished_at = now()
                     WHERE task = 'facts' AND target_key = '1'""")
    await until(lambda: shows(port, 'enrich_stale_results{lane="enrichment",task="facts"} 1.0'))
    text = await scrape(port)
    assert {
        'enrich_rows{lane="enrichment",state="awaiting",task="later"} 3.0',
        'enrich_rows{lane="enrichment",state="pending",task="later"} 0.0',
        'enrich_lane_pending{lane="enrichment"} 2.0',
        'enrich_paused{lane="enrichment",task="facts"} 1.0',
        'enrich_paused{lane="enrichment",task="later"} 0.0',
    } <= set(text.splitlines())
    assert "enrich_pool_cap{" not in text  # unknown with no runner, which is not zero


def test_every_rule_of_the_policy_has_one_short_name():
    limits = Policy([Task("codebase", asyncio.sleep, lane) for lane in BUILT_IN]).limits(8, ())
    lane = {"name": "a", "timeout_s": 1, "pool": None, "minimum": 1, "best_effort": False, "interactive": False}
    named = [LaneStatus(**lane, held_back=[explain(budget, limits)]).rules for budget in limits.budgets]
    assert sorted(named) == sorted([name] for name in RULES.values())
