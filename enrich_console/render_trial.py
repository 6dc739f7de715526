"""`enrich try` for a terminal."""

import json
from typing import Any

from enrich_console.render import duration, plain, say
from enrich_fleet.actions.trial import Estimate, Trial, Tried

_SHOWN_CHARS = 1200


def show_trial(trial: Trial, full: bool) -> None:
    systems: set[str] = set()
    for row in trial.rows:
        say(f"── {trial.task} {row.key}: {row.state}")
        for place, call in enumerate(row.calls):
            if call.system and call.system not in systems:
                systems.add(call.system)
                _block("system", call.system, full)
            _block("prompt" if not place else f"prompt {place + 1}", call.prompt, full)
            _block("reply", call.reply or "(none)", full)
        if row.state == "done":
            _block("value", _json(row.value), full)
        else:
            _block("reason", f"{row.cause}: {row.error}" if row.state == "failed" else row.error or "", full)
        _block("stored", _against_stored(row, trial.version), full)
        hooks = f"; {row.commit_hooks} commit hooks not run" * bool(row.commit_hooks)
        _block("used", f"{_known(row.tokens)} tokens, {duration(row.seconds)}{hooks}", full)
        say("")
    if trial.estimate:
        say(_estimate(trial.estimate, len(trial.rows)))
    say("Nothing was stored.")


def _block(label: str, text: str, full: bool) -> None:
    if not full and len(text) > _SHOWN_CHARS:
        hidden = f"\n… {len(text) - _SHOWN_CHARS:,} more characters; --full shows them …\n"
        text = text[: _SHOWN_CHARS // 2] + hidden + text[-_SHOWN_CHARS // 2 :]
    for place, line in enumerate(text.splitlines() or [""]):
        print(f"{'' if place else label:9} {plain(line)}".rstrip())


def _against_stored(row: Tried, version: str | None) -> str:
    if row.changes is None:
        return "nothing to compare with"
    older = f" (from version {row.stored_version})" * (row.stored_version != version)
    lines = [f"{change.field or 'result'}: {_json(change.stored)} → {_json(change.new)}" for change in row.changes]
    return "\n".join([f"{'differs' if lines else 'the same'}{older}", *lines])


def _estimate(estimate: Estimate, tried: int) -> str:
    cost = "unknown" if estimate.cost is None else format(estimate.cost, ",.0f" if estimate.cost >= 100 else ".3g")
    rows = f"{'all' if estimate.rows_exact else 'about'} {estimate.rows:,} eligible rows"
    time = f"{duration(estimate.hours * 3600)} at {estimate.calls_at_once} calls at once"
    return f"Going by these {tried}, {rows} take {_known(estimate.tokens)} tokens and {time}. Cost: {cost}."


def _known(tokens: int | None) -> str:
    return "an unknown number of" if tokens is None else f"{tokens:,}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
