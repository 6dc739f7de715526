"""Many runs added up, in a form that can be added up further. No I/O.

Times are kept in buckets 2% wide, so a percentile is within 1% and a million runs take no more room than a thousand.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import msgpack

_STEP = math.log(1.02)
_SHORTEST_S = 1e-6
# Or a stage that is named after its row would make summaries grow without end.
_MOST_STAGES, _OTHER_STAGES = 50, "(other)"


@dataclass(slots=True)
class Times:
    count: int = 0
    total: float = 0
    least: float = math.inf
    most: float = 0
    buckets: dict[int, int] = field(default_factory=dict)

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        if seconds < self.least:
            self.least = seconds
        if seconds > self.most:
            self.most = seconds
        bucket = round(math.log(seconds + _SHORTEST_S) / _STEP)
        self.buckets[bucket] = self.buckets.get(bucket, 0) + 1

    def merge(self, other: Self) -> None:
        self.count += other.count
        self.total += other.total
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        buckets = self.buckets
        for bucket, count in other.buckets.items():
            buckets[bucket] = buckets.get(bucket, 0) + count

    def percentile(self, percent: float) -> float:
        left = self.count * percent / 100
        for bucket in sorted(self.buckets):
            if (left := left - self.buckets[bucket]) <= 0:
                return min(self.most, max(self.least, math.exp(bucket * _STEP) - _SHORTEST_S))
        return self.most

    def fields(self) -> list[Any]:
        return [self.count, self.total, self.least, self.most, self.buckets]


@dataclass(slots=True)
class Summary:
    began_at: float = math.inf
    ended_at: float = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    usage: Counter[str] = field(default_factory=Counter)
    """The sums that Usage.add_to keeps."""
    run: Times = field(default_factory=Times)
    queue_wait: Times = field(default_factory=Times)
    permit_wait: Times = field(default_factory=Times)
    stages: dict[str, Times] = field(default_factory=dict)

    def stage(self, name: str) -> Times:
        if name not in self.stages:
            return self.stages.setdefault(name if len(self.stages) < _MOST_STAGES else _OTHER_STAGES, Times())
        return self.stages[name]

    def merge(self, other: Self) -> None:
        self.began_at, self.ended_at = min(self.began_at, other.began_at), max(self.ended_at, other.ended_at)
        self.outcomes.update(other.outcomes)
        self.usage.update(other.usage)
        self.run.merge(other.run)
        self.queue_wait.merge(other.queue_wait)
        self.permit_wait.merge(other.permit_wait)
        for name, times in other.stages.items():
            self.stage(name).merge(times)

    def pack(self) -> bytes:
        times = [times.fields() for times in (self.run, self.queue_wait, self.permit_wait)]
        stages = {name: times.fields() for name, times in self.stages.items()}
        return msgpack.packb([self.began_at, self.ended_at, self.outcomes, self.usage, times, stages])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        began_at, ended_at, outcomes, usage, times, stages = msgpack.unpackb(packed, strict_map_key=False)
        run, queue_wait, permit_wait = (Times(*fields) for fields in times)
        by_stage = {name: Times(*fields) for name, fields in stages.items()}
        return cls(began_at, ended_at, Counter(outcomes), Counter(usage), run, queue_wait, permit_wait, by_stage)
