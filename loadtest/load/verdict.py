"""Whether a load test passed. No I/O."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from loadtest.load.report import Check, LoadReport

_KEEPING_UP, _NOT_SLOWING, _BURST_NOT_SLOWING = 0.97, 0.9, 0.8
_DEPTH_S = 10
_START_S = 2
# Production is judged on counts, which may be small, so it is given this many standard deviations of chance.
_CHANCE = 2


def turnover_s(report: LoadReport) -> float:
    """How long a production job keeps its slot. The test gets a slot only when one ends, so it may lag that long."""
    before, plan = report.production, report.plan
    held = min(plan.slots, before.running_before)
    if plan.slots - held >= plan.needed:
        return 0
    return min(report.asked.duration_s / 4, held * before.watched_s / max(1, before.finished_before))


def judge(report: LoadReport, acks: Sequence[float]) -> None:
    """Fills in the checks and the verdict. `acks` is the time of each, in order, in seconds from the start."""
    asked, plan = report.asked, report.plan
    end_s = acks[-1] if asked.burst and len(acks) == asked.envelopes else asked.duration_s
    ramp_s = min(end_s / 2, 2 * plan.latency_s + _START_S + turnover_s(report))

    def count(start_s: float, stop_s: float) -> int:
        return bisect_right(acks, stop_s) - bisect_right(acks, start_s)

    # Jobs end in waves as wide as the borrowed slots, so any count may be one wave short.
    slack = plan.borrowed + asked.per_s * turnover_s(report) / 2
    steady_s, third_s = end_s - ramp_s, (end_s - ramp_s) / 3
    steady, first, last = count(ramp_s, end_s), count(ramp_s, ramp_s + third_s), count(end_s - third_s, end_s)
    report.ack_rpm = round(steady / steady_s * 60, 1)
    # Catching up after the ramp is not a rate to be held to.
    expected_last = first * _BURST_NOT_SLOWING if asked.burst else min(first, asked.per_s * third_s) * _NOT_SLOWING
    report.checks = [
        Check(
            name="acks keep up",
            passed=steady > 0 and steady + slack >= asked.per_s * steady_s * _KEEPING_UP,
            detail=f"{report.ack_rpm:g} a minute after the first {ramp_s:.0f} s, for {asked.rpm:g} asked",
        ),
        Check(
            name="no slowing",
            passed=last + slack >= expected_last,
            detail=f"{first / third_s * 60:.0f} a minute in the first third, {last / third_s * 60:.0f} in the last",
        ),
        _falls(report, acks, ramp_s) if asked.burst else _bounded(report, ramp_s),
        Check(
            name="every envelope ends",
            passed=report.acked + report.dead_letters >= asked.envelopes,
            detail=f"{report.acked:,} of {asked.envelopes:,} acked" + (", when interrupted" * report.interrupted),
        ),
        Check(
            name="no dead letters",
            passed=not report.dead_letters,
            detail=f"{report.dead_letters:,} in the DLQ"
            + (f"; a job failed with: {report.error}" * bool(report.error)),
        ),
        Check(name="in the broker's metrics", passed=bool(report.in_broker_metrics), detail=_visibility(report)),
        _production_dead(report),
        _production_rate(report),
    ]
    report.passed = all(check.passed for check in report.checks) and not report.interrupted


def _bounded(report: LoadReport, ramp_s: float) -> Check:
    # The ledger's count too, because the broker's unacked figure lags and may be unknown.
    depths = [max(s.published - s.acked - s.dead, s.ready or 0) for s in report.samples if s.at_s >= ramp_s]
    limit = math.ceil(2 * report.plan.borrowed + report.asked.per_s * (_DEPTH_S + turnover_s(report)))
    peak = max(depths, default=0)
    return Check(name="depth is bounded", passed=peak <= limit, detail=f"at most {peak:,}, of {limit:,} allowed")


def _falls(report: LoadReport, acks: Sequence[float], ramp_s: float) -> Check:
    end_s = acks[-1] if len(acks) == report.asked.envelopes else report.samples[-1].at_s
    times = [ramp_s, *(at for at in acks if at > ramp_s), end_s]
    stalled_s = max(later - earlier for earlier, later in pairwise(times))
    limit_s = 2 * report.plan.latency_s + 5 + turnover_s(report)
    detail = f"it stood still for at most {stalled_s:.1f} s, of {limit_s:.1f} allowed"
    return Check(name="depth falls steadily", passed=stalled_s <= limit_s, detail=detail)


def _visibility(report: LoadReport) -> str:
    if report.in_broker_metrics is None:
        return "they could not be read during the test"
    return "the queue is listed" if report.in_broker_metrics else "the queue is not listed"


def _production_dead(report: LoadReport) -> Check:
    production = report.production
    expected = production.dead_per_s_before * report.samples[-1].at_s
    # The square root of a count varies by about a half, however small the count is. So one death alone is chance.
    allowed = math.floor((math.sqrt(expected) + _CHANCE / 2) ** 2)
    return Check(
        name="production's DLQs",
        passed=production.dead_during <= allowed,
        detail=f"{production.dead_during:,} rows died; the earlier rate gives {expected:.1f} and allows {allowed:,}",
    )


def _production_rate(report: LoadReport) -> Check:
    name, plan, before = "production's throughput", report.plan, report.production
    # Only while it had work waiting: a backlog that ends has not suffered.
    spans = [(a, b) for a, b in pairwise(report.samples) if a.production_waits and b.production_waits]
    seconds = sum(b.at_s - a.at_s for a, b in spans)
    if not (seconds and before.finished_before):
        return Check(name=name, passed=True, detail="it had no backlog both before and during the test")
    finished = sum(b.production_finished - a.production_finished for a, b in spans)
    rate_before = before.finished_before / before.watched_s
    floor = rate_before * (1 - plan.borrowed / plan.slots) * seconds
    chance = _CHANCE * math.sqrt(floor + floor**2 / before.finished_before)
    return Check(
        name=name,
        passed=finished >= floor - chance,
        detail=f"{rate_before * 60:.0f} a minute before and {finished / seconds * 60:.0f} during; "
        f"lending {plan.borrowed} of {plan.slots} slots leaves {floor / seconds * 60:.0f}",
    )
