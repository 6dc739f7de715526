"""Collects runs into summaries to be saved. That is apart from a job's commit: a killed process loses its last few."""

import time
import uuid
from collections import defaultdict
from typing import Any, NamedTuple

from enrich_fleet.llm.usage import Usage
from enrich_fleet.profiling.stages import Profile
from enrich_fleet.profiling.summary import Summary

# The lane and the trigger of work that ran off the queues.
SPAN = "span"


class Group(NamedTuple):
    lane: str
    task: str
    trigger: str


class Collector:
    def __init__(self) -> None:
        self._summaries: defaultdict[Group, Summary] = defaultdict(Summary)

    def add(
        self, group: Group, outcome: str, profile: Profile, run_s: float, usage: Usage, queue_wait_s: float | None
    ) -> None:
        summary, now = self._summaries[group], time.time()
        summary.began_at, summary.ended_at = min(summary.began_at, now - time.monotonic() + profile.started_at), now
        summary.outcomes[outcome] += 1
        summary.run.add(run_s)
        if queue_wait_s is not None:
            summary.queue_wait.add(max(0, queue_wait_s))
            summary.permit_wait.add(profile.permit_wait_s)
        if profile.stages:
            for name, seconds in profile.stage_times().items():
                summary.stage(name).add(max(0, seconds))
        usage.add_to(summary.usage, useful=outcome in ("done", "skipped"))

    def take(self) -> list[tuple[Any, ...]]:
        """All that was added since the last time, as the arguments of save_summaries."""
        summaries, self._summaries = self._summaries, defaultdict(Summary)
        return columns(list(summaries.items()))


def columns(summaries: list[tuple[Group, Summary]], period_s: int = 0) -> list[tuple[Any, ...]]:
    rows = [(uuid.uuid4(), *group, summary.ended_at, period_s, summary.pack()) for group, summary in summaries]
    return list(zip(*rows, strict=True))
