"""What the panel is sent."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from enrich_fleet import topology
from enrich_fleet.actions.status_report import Status


class Problem(BaseModel):
    part: Literal["database", "broker", "console"]
    message: str


class Point(BaseModel):
    at: float
    in_flight: int | None = None
    per_minute: float | None = None
    queues: dict[str, tuple[int, int | None]] | None = Field(
        None, description="Ready and unacked, for the queues that were not empty. Null if they could not be read."
    )


class Overview(BaseModel):
    now: float = Field(description="This and the other times are the console's, in seconds since 1970.")
    read_at: float | None = Field(description="When `status` was read.")
    stale: bool = Field(description="The last reading failed, so `status` is that of an earlier one.")
    reading_for_s: float = Field(description="How long the reading that is under way has taken so far.")
    problems: list[Problem]
    status: Status | None
    queue_names: dict[str, dict[topology.QueueKind, str]] = Field(description="By task, also without the broker.")
    reports: dict[str, Any] = Field(description="Other reports read with it, such as `dlq`.")
    history_s: float
    history: list[Point]
    latest: Point | None = Field(description="The last reading, which the sparser history may have left out.")


def point_of(at: float, current: Status) -> Point:
    queues = [queue for task in current.tasks for queue in task.queues if queue.ready or queue.unacked]
    return Point(
        at=at,
        in_flight=current.in_flight,
        per_minute=round(sum(task.per_minute for task in current.tasks), 1),
        queues=None if current.broker.state == "unreachable" else {q.name: (q.ready, q.unacked) for q in queues},
    )
