"""A runner's Prometheus metrics."""

import functools

from prometheus_client import Counter, Gauge, Histogram

from enrich_fleet.llm.reply import Reply
from enrich_fleet.task import Task

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 1800)

_jobs = functools.cache(Counter("enrich_jobs", "Jobs ended, by outcome", ["task", "lane", "outcome"]).labels)
_job_seconds = functools.cache(Histogram("enrich_job_seconds", "Handler time", ["task"], buckets=_SECONDS).labels)
_calls = functools.cache(Counter("enrich_llm_calls", "Calls to the model, by outcome", ["task", "outcome"]).labels)
_call_seconds = functools.cache(Histogram("enrich_llm_call_seconds", "Call time", ["task"], buckets=_SECONDS).labels)
_tokens = functools.cache(Counter("enrich_llm_tokens", "Tokens that servers reported", ["task", "kind"]).labels)

IN_FLIGHT = Gauge("enrich_llm_in_flight", "Calls that this replica has open")
PERMITS = Gauge("enrich_llm_permits", "This replica's share of the cap")
CAP = Gauge("enrich_llm_cap", "The fleet's cap")
BUSY_WORKERS = Gauge("enrich_workers_busy", "Jobs that this replica is running")
WORKERS = Gauge("enrich_workers", "This replica's PREFETCH")


def ended(task: Task, outcome: str, handler_s: float) -> None:
    _jobs(task.name, task.lane, outcome).inc()
    _job_seconds(task.name).observe(handler_s)


def called(task: Task, outcome: str, seconds: float, reply: Reply | None) -> None:
    _calls(task.name, outcome).inc()
    _call_seconds(task.name).observe(seconds)
    if reply:
        _tokens(task.name, "prompt").inc(reply.tokens("prompt_tokens") or 0)
        _tokens(task.name, "completion").inc(reply.tokens("completion_tokens") or 0)
