"""What `enrich status` reports."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from enrich_fleet import topology
from enrich_fleet.actions.lane_status import LaneStatus, PoolStatus

STATES = ("pending", "queued", "running", "done", "skipped", "failed", "dead", "cancelled")


class ReplicaStatus(BaseModel):
    name: str
    role: str
    version: str
    tasks: list[str]
    versions: dict[str, str | None]
    settings: dict[str, Any]
    permits: int
    live: bool
    silent_s: float
    busy: int = 0
    in_flight: int = 0
    problem: str | None = None
    blocked: bool = False
    closed: dict[str, str] = {}
    needs: dict[str, str] = {}
    """The model that each task is known to call."""
    running: dict[str, int] = {}
    held_back: dict[str, str] = {}
    limits: dict[str, Any] = {}
    per_second: dict[str, float] = {}


class HoldStatus(BaseModel):
    model: str
    task: str | None
    kind: str
    reason: str
    since: datetime


class QueueStatus(BaseModel):
    name: str
    kind: topology.QueueKind
    ready: int
    consumers: int
    unacked: int | None = None
    """Unknown without RabbitMQ's management API."""


class TaskStatus(BaseModel):
    name: str
    lane: str
    pool: str | None
    version: str | None
    after: str | None
    paused: bool
    paused_by: Literal["operator", "budget", "invalid answers"] | None
    cancelled: bool
    """Its sweep is stopped until it is resumed."""
    token_budget: int | None
    tokens_spent: int
    """Since the budget was set."""
    states: dict[str, int]
    stale: int
    """Done rows whose result is from another version."""
    awaiting: int
    """Pending rows that wait for the task that this one comes after."""
    mid_sweep: bool
    inbox: int
    unswept: int
    """An estimate of the source rows that the first pass has yet to reach."""
    ready: int | None = None
    unacked: int | None = None
    dlq: int | None = None
    queues: list[QueueStatus] = []
    per_minute: float
    eta_s: float | None
    waiting_on: list[str] = []


class BrokerStatus(BaseModel):
    state: Literal["ok", "blocked", "unreachable"] = "ok"
    problem: str | None = None


class Status(BaseModel):
    workers: int
    hot_spare: int
    """Workers that are kept for interactive jobs."""
    usable_workers: int
    """The most that a backfill may hold, given the hot spare and the memory_gen cap."""
    cap: int
    allowed: int
    """Below the cap while the pool is overloaded, or ramping up after an outage."""
    limited_by: Literal["workers", "cap", "overload", "ramp"]
    in_flight: int
    broker: BrokerStatus
    holds: list[HoldStatus]
    lanes: list[LaneStatus]
    pools: list[PoolStatus]
    tasks: list[TaskStatus]
    replicas: list[ReplicaStatus]
    unknown_tasks: dict[str, int]
    """Requests that wait for a task that no app has registered yet."""
