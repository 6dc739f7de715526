"""The verdict is tested on recorded times, so that no test depends on this machine's speed."""

import json
import signal
from bisect import bisect_right

import pytest
from rig import until

from enrich_console.local.daemon import free_port
from enrich_fleet import EnrichError
from loadtest.load.page import render
from loadtest.load.report import Asked, LoadReport, Production, Sample, make_plan
from loadtest.load.verdict import judge
from loadtest.model_server import failure

QUEUES = ["enrich.__loadtest__", "enrich.__loadtest__.urgent", "enrich.__loadtest__.dlq"]
ON_TIME = {"acks keep up", "no slowing", "depth is bounded", "depth falls steadily", "production's throughput"}


def judged(latency_s=lambda at: 1.5, start_s=0, burst=False, production_rpm=120, backlog_s=999, **found):
    """A run of the default test, in which six slots open at `start_s`."""
    asked, free, acks = Asked(burst=burst), [start_s] * 6, []
    for number in range(1000):
        began = max(free.pop(free.index(min(free))), 0 if burst else number * 0.3)
        free.append(began + latency_s(began))
        acks += [free[-1]] * (free[-1] <= 320)
    acks.sort()
    samples = [
        Sample(
            **dict.fromkeys(("publish_rpm", "ack_rpm", "ready", "unacked", "dead", "production_rpm"), 0),
            at_s=at,
            published=1000 if burst else min(1000, int(at / 0.3)),
            acked=bisect_right(acks, at),
            production_finished=int(min(at, backlog_s) * production_rpm / 60),
            production_waits=at < backlog_s,
        )
        for at in range(0, 321, 5)
    ]
    production = Production(
        **{"watched_s": 30, "finished_before": 160, "running_before": 10} | found.pop("production", {})
    )
    plan = make_plan(asked, 1.5, False, 5, 10, 8)
    facts = {"acked": len(acks), "in_broker_metrics": True, "samples": samples} | found
    judge(report := LoadReport(asked=asked, plan=plan, production=production, **facts), acks)
    failed = {check.name for check in report.checks if not check.passed}
    assert report.passed == (not failed)
    return failed, report


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"burst": True},
        {"start_s": 4},
        {"start_s": 4, "burst": True},
        {"start_s": 40, "production": {"finished_before": 4}, "production_rpm": 3},  # calls of a minute
        {"backlog_s": 60},
        {"production": {"dead_during": 1}},
        {"production": {"dead_per_s_before": 0.1, "dead_during": 35}},
    ],
)
def test_a_healthy_run_passes(run):
    assert judged(**run)[0] == set()


@pytest.mark.parametrize(
    ("run", "check"),
    [
        ({"latency_s": lambda at: 1.95}, "acks keep up"),
        ({"latency_s": lambda at: 1.95}, "depth is bounded"),
        ({"latency_s": lambda at: 1.95, "burst": True}, "acks keep up"),
        ({"latency_s": lambda at: 1.5 if at < 200 else 2.2}, "no slowing"),
        ({"latency_s": lambda at: 1 if at < 100 else 1.7, "burst": True}, "no slowing"),
        ({"latency_s": lambda at: 25 if 100 < at < 102 else 1.5}, "depth is bounded"),
        ({"latency_s": lambda at: 25 if 100 < at < 102 else 1.5, "burst": True}, "depth falls steadily"),
        ({"latency_s": lambda at: 2.1, "production": {"finished_before": 1, "running_before": 1}}, "acks keep up"),
        ({"start_s": 999}, "every envelope ends"),
        ({"start_s": 999, "burst": True}, "depth falls steadily"),
        ({"dead_letters": 1}, "no dead letters"),
        ({"in_broker_metrics": False}, "in the broker's metrics"),
        ({"in_broker_metrics": None}, "in the broker's metrics"),
        ({"production_rpm": 55}, "production's throughput"),
        ({"production": {"dead_during": 2}}, "production's DLQs"),
        ({"production": {"dead_per_s_before": 0.1, "dead_during": 60}}, "production's DLQs"),
    ],
)
def test_an_unhealthy_run_fails(run, check):
    assert check in judged(**run)[0]


def test_the_page_shows_an_error_as_text():
    page = render(judged(dead_letters=1, error="<script>alert(1)</script>")[1])
    assert ("<script" in page, "&lt;script&gt;" in page, page.count("<svg")) == (False, True, 4)


def test_the_plan_borrows_with_a_margin_and_never_more_than_there_is():
    assert [make_plan(Asked(), 1.5, False, 5, 10, cap).borrowed for cap in (8, 5)] == [6, 5]
    with pytest.raises(EnrichError, match=r"needs 5\.0 calls at once, but the cap is 4.*enrich cap 6.*--rpm 133"):
        make_plan(Asked(), 1.5, False, 5, 10, 4)
    with pytest.raises(EnrichError, match="has 3 workers"):
        make_plan(Asked(), 1.5, False, 3, 3, 8)


async def run(rig, *arguments, **env):
    ran = await rig.run("loadtest", "--json", *arguments, **env)
    assert ran.out, ran.err
    report = json.loads(ran.out)
    assert ran.code == (not report["passed"])
    await left_nothing(rig)
    return report, {check["name"] for check in report["checks"] if not check["passed"]}


async def left_nothing(rig):
    for table in ("task_state", "results", "attempts", "profiles"):
        assert await rig.value(f"SELECT count(*) FROM enrich.{table} WHERE task = '__loadtest__'") == 0
    assert await rig.value("SELECT count(*) FROM enrich.tasks WHERE name = '__loadtest__'") == 0
    assert [await rig.depth(queue) for queue in QUEUES] == [None] * 3


async def test_it_starts_its_own_runners_which_leave_production_alone(rig):
    await rig.docs(5)
    await rig.cli("enqueue", "facts", "--all")
    page = rig.folder / "report.html"
    report, failed = await run(
        rig, "--rpm", 300, "--duration", 6, "--latency-ms", 200, "--html", page, PREFETCH=4, LEASE_S=24
    )
    assert failed <= ON_TIME
    assert (report["plan"]["own_runners"], report["plan"]["runners"], report["acked"]) == (True, 2, 30)
    assert report["handler_p50_s"] >= 0.19
    assert "<polyline" in page.read_text()
    assert (await rig.states(), rig.model.calls) == ({"queued": 5}, [])


async def test_on_deployed_runners_it_goes_ahead_of_a_backlog_inside_the_cap(rig):
    await rig.docs(2000)
    rig.model.latency_s = 0.2
    rig.fleet(3, PREFETCH=4, LEASE_S=15)
    await rig.runners_up(3)
    await until(rig.prompts)
    report, failed = await run(rig, "--rpm", 240, "--duration", 10, "--llm", "--burst", LLM_URL="", LEASE_S=24)
    assert failed <= ON_TIME
    assert (report["plan"]["own_runners"], report["acked"], rig.model.peak) == (False, 40, 8)
    assert report["production"]["finished_before"]
    own = [call for call in rig.model.calls if call.headers["x-gpumon-task"] == "__loadtest__"]
    at_once = max(sum(other.started_at <= call.started_at < other.ended_at for other in own) for call in own)
    assert (len(own), at_once) == (45, report["plan"]["borrowed"])


async def test_a_sleeping_handler_holds_a_permit(rig):
    await rig.docs(100)
    rig.set(LEASE_S=30)
    rig.fleet(LLM_MAX_IN_FLIGHT=2, SWEEP=0)
    await rig.runners_up(1)
    test = rig.start("loadtest", "--rpm", "1", "--duration", "600", "--latency-ms", "100000", "--burst")
    await until(lambda: rig.value("SELECT report ->> 'in_flight' = '2' FROM enrich.replicas WHERE role = 'runner'"))
    await rig.cli("enqueue", "facts", "--all")
    await until(lambda: rig.value("SELECT demand ->> 'calls' = '16' FROM enrich.replicas WHERE role = 'runner'"))
    assert "Another load test is running" in (await rig.run("loadtest")).err
    assert not rig.model.calls
    test.signal(signal.SIGINT)
    assert await test.exit_code() == 1
    assert "interrupted" in test.log.read_text()
    await left_nothing(rig)
    await rig.reaches(done=100)


async def test_slots_are_kept_between_its_jobs_so_that_long_production_calls_cannot_take_them(rig):
    await rig.docs(100)
    rig.gate()
    rig.fleet(3, PREFETCH=2, LLM_MAX_IN_FLIGHT=4, SWEEP=0, LEASE_S=30)
    await rig.runners_up(3)
    rig.start("loadtest", "--rpm", "240", "--latency-ms", "300", LEASE_S=30)
    done = "SELECT count(*) FROM enrich.results"
    await until(lambda: rig.value(done))
    await rig.cli("enqueue", "facts", "--all")
    await until(lambda: rig.model.in_flight == 2)
    before = await rig.value(done)
    await until(lambda: rig.value(f"SELECT ({done}) > {before + 15}"))
    assert rig.model.peak == 2


async def test_it_fails_on_a_slow_consumer(rig):
    rig.model.latency_s = 1
    _, failed = await run(rig, "--rpm", 600, "--duration", 4, "--llm", "--latency-ms", 100)
    assert {"acks keep up", "every envelope ends"} <= failed


async def test_it_fails_on_dead_letters_and_names_their_cause(rig):
    async def script(call):
        return failure(400, "maximum context length") if len(rig.model.calls) % 5 == 0 else None

    rig.model.script = script
    report, failed = await run(rig, "--rpm", 600, "--duration", 2, "--llm", "--latency-ms", 100, LEASE_S=24)
    assert "no dead letters" in failed
    assert report["dead_letters"] + report["acked"] == 20
    assert "maximum context length" in report["error"]


async def test_a_later_run_clears_what_a_killed_one_left(rig):
    await rig.docs(1)
    rig.fleet()
    await rig.runners_up(1)
    test = rig.start("loadtest", "--burst")
    await until(lambda: rig.value("SELECT count(*) FROM enrich.results WHERE task = '__loadtest__'"))
    test.kill()
    await until(
        lambda: rig.value("SELECT report -> 'closed' ? '__loadtest__' FROM enrich.replicas WHERE role = 'runner'")
    )
    assert "a load test was killed" in (await rig.run("status")).out
    refused = await rig.run("loadtest", "--rpm", 1000)
    assert (refused.code, "needs 25.0 calls at once, but the cap is 8" in refused.err) == (1, True)
    await left_nothing(rig)


async def test_a_wrong_key_stops_it_at_the_trial_calls(rig):
    async def script(call):
        return failure(401, "bad key")

    rig.model.script = script
    ran = await rig.run("loadtest", "--llm")
    assert (ran.code, "The trial calls failed: HTTP 401: bad key" in ran.err) == (1, True)
    await left_nothing(rig)
    assert await rig.value("SELECT count(*) FROM enrich.holds") == 0


async def test_metrics_that_cannot_be_read_stop_it_before_it_starts(rig):
    ran = await rig.run("loadtest", RABBITMQ_MANAGEMENT_URL=f"http://127.0.0.1:{free_port()}")
    assert (ran.code, "metrics cannot be read" in ran.err) == (1, True)
    await left_nothing(rig)
