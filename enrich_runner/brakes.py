"""What lets a task pause itself: the tokens that it spends, and whether its latest rows' answers were valid."""

from collections import Counter, defaultdict, deque

from enrich_fleet.database import Database
from enrich_fleet.llm.usage import Usage
from enrich_fleet.logs import log
from enrich_runner import SQL
from enrich_runner.outcomes import Outcome

_ROWS_JUDGED, _INVALID_THAT_PAUSE = 200, 180
_INVALID = ("invalid_answer", "answer_cut")


class Brakes:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._tokens: Counter[str] = Counter()
        # Ledger ids, negative for an invalid answer. Twice what is judged, because a retried row is there again.
        self._answers: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=2 * _ROWS_JUDGED))

    def add(self, outcome: Outcome, usage: Usage) -> None:
        if usage.calls:
            claim = outcome.claim
            self._tokens[claim.task.name] += usage.tokens + usage.guessed_tokens
            # The end of a healthy backfill is all retries of its few bad rows, and so is a replay.
            first_try = claim.attempts == 1 and claim.trigger != "replay"
            if outcome.state == "done" or (outcome.cause in _INVALID and first_try):
                self._answers[claim.task.name].append(claim.id if outcome.state == "done" else -claim.id)

    async def save(self) -> None:
        for task in list(self._tokens):
            spent = task, self._tokens.pop(task), list(self._answers.pop(task, ()))
            for reason, _ in await self._database.write(SQL["note_answers"], *spent, _ROWS_JUDGED, _INVALID_THAT_PAUSE):
                log.warning("the task has paused itself", task=task, reason=reason)
