"""The names and arguments of each task's queues."""

from typing import Any, Literal

DEAD_LETTER_EXCHANGE = "enrich.dlx"
QueueKind = Literal["urgent", "normal", "dlq"]

# Attempts are counted in Postgres. The broker's own limit, 20 by default, would also count crashes and hand-backs.
_DURABLE = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


def normal_queue(task: str) -> str:
    return f"enrich.{task}"


def urgent_queue(task: str) -> str:
    return f"enrich.{task}.urgent"


def dead_letter_queue(task: str) -> str:
    return f"enrich.{task}.dlq"


def work_queues(task: str) -> tuple[str, str]:
    return urgent_queue(task), normal_queue(task)


def queues_by_kind(task: str) -> dict[QueueKind, str]:
    return {"urgent": urgent_queue(task), "normal": normal_queue(task), "dlq": dead_letter_queue(task)}


def queue_for(task: str, priority: int) -> str:
    return urgent_queue(task) if priority <= 1 else normal_queue(task)


def queues(task: str) -> dict[str, dict[str, Any]]:
    work = _DURABLE | {
        "x-dead-letter-exchange": DEAD_LETTER_EXCHANGE,
        "x-dead-letter-routing-key": task,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # the default would silently turn at-least-once off
    }
    return {dead_letter_queue(task): dict(_DURABLE), normal_queue(task): work, urgent_queue(task): work}
