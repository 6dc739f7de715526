"""What a load test is asked to do, and what it found."""

import math
from datetime import UTC, datetime

from pydantic import BaseModel, Field

from enrich_fleet.errors import EnrichError

DEFAULT_LATENCY_MS = 1500
_MOST_ENVELOPES = 1_000_000
_MARGIN = 1.2
# What a job holds its worker for beyond its handler, at worst: a claim, and a hand-over between replicas.
_OVERHEAD_S = 0.03


class Asked(BaseModel):
    rpm: float = 200
    duration_s: float = 300
    burst: bool = False
    llm: bool = False
    latency_ms: float | None = None
    """How long the handler sleeps. With `llm`, the expected time of a call, which is otherwise measured first."""

    @property
    def per_s(self) -> float:
        return self.rpm / 60

    @property
    def envelopes(self) -> int:
        return round(self.per_s * self.duration_s)

    def check(self) -> None:
        for name, value in (("--rpm", self.rpm), ("--duration", self.duration_s), ("--latency-ms", self.latency_ms)):
            if value is not None and not 0 <= value <= 1_000_000:
                raise EnrichError(f"{name} must be a number from 0 to 1,000,000, not {value:g}.")
        if not 10 <= self.envelopes <= _MOST_ENVELOPES:
            raise EnrichError(
                f"{self.rpm:g} a minute for {self.duration_s:g} s is {self.envelopes:,} envelopes; "
                f"a test takes 10 to {_MOST_ENVELOPES:,}. --duration is in seconds."
            )


class Plan(BaseModel):
    own_runners: bool
    runners: int
    workers: int
    """Less the hot spare."""
    cap: int
    latency_s: float
    needed: float
    """Rate × latency."""
    borrowed: int

    @property
    def slots(self) -> int:
        return min(self.workers, self.cap)


def make_plan(asked: Asked, latency_s: float, own_runners: bool, runners: int, workers: int, cap: int) -> Plan:
    needed, slots = round(asked.per_s * latency_s, 6), min(workers, cap)
    if needed > slots:
        more = math.ceil(needed * _MARGIN)
        limit = f"the cap is {cap}. Raise it on purpose with `enrich cap {more}`"
        if workers < needed <= cap:
            limit = f"the fleet has {workers} workers for it. Add runners or raise PREFETCH"
        raise EnrichError(
            f"{asked.rpm:g} a minute × {latency_s:.3g} s needs {needed:.1f} calls at once, but {limit}, "
            f"or ask for --rpm {math.floor(slots / latency_s * 60 / _MARGIN)}."
        )
    borrowed = min(slots, math.ceil(round(max(needed * _MARGIN, needed + asked.per_s * _OVERHEAD_S), 6)))
    fleet = {"own_runners": own_runners, "runners": runners, "workers": workers, "cap": cap}
    return Plan(**fleet, latency_s=latency_s, needed=needed, borrowed=max(1, borrowed))


class Sample(BaseModel):
    """Counts are since the start. Rates are since the sample before."""

    at_s: float
    published: int
    acked: int
    publish_rpm: float
    ack_rpm: float
    ready: int | None
    unacked: int | None
    dead: int
    production_finished: int
    production_rpm: float
    production_waits: bool


class Production(BaseModel):
    watched_s: float = 0
    """How long it was watched before the test. 0: it had no work."""
    finished_before: int = 0
    running_before: int = 0
    dead_per_s_before: float = 0
    dead_during: int = 0


class Check(BaseModel):
    name: str
    passed: bool
    detail: str


class LoadReport(BaseModel):
    passed: bool = False
    began_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    asked: Asked
    plan: Plan
    interrupted: bool = False
    published: int = 0
    acked: int = 0
    dead_letters: int = 0
    error: str | None = None
    """One job's, if any failed."""
    publish_rpm: float | None = None
    ack_rpm: float | None = None
    """After the ramp."""
    handler_p50_s: float | None = None
    handler_p95_s: float | None = None
    permit_wait_p95_s: float | None = None
    in_broker_metrics: bool | None = None
    """None if they could not be read."""
    production: Production
    checks: list[Check] = []
    samples: list[Sample] = []
