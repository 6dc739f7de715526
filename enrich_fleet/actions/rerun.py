"""`enrich rerun`: run finished rows again. Their results stay readable until they are replaced."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from enrich_fleet.actions.enqueue import publish_now
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet
from enrich_fleet.inbox import NORMAL, choose_priority
from enrich_fleet.offers import CHUNK
from enrich_fleet.queries import SQL
from enrich_fleet.registry import registered, source_from
from enrich_fleet.schema import migrate
from enrich_fleet.task import view_name
from enrich_fleet.text import storable


@dataclass(frozen=True)
class Choice:
    """The kinds of row add up, and with none named they are the done ones. The rest narrow that down."""

    stale: bool = False
    skipped: bool = False
    cancelled: bool = False
    everything: bool = False
    keys: Sequence[str] = ()
    where: str | None = None
    limit: int | None = None


class Rerun(BaseModel):
    task: str
    rows: int = 0
    dry_run: bool
    broker_problem: str | None = None


async def rerun(
    database: Database, broker: Broker, task: str, choice: Choice, *, dry_run: bool = False, app: Fleet | None = None
) -> Rerun:
    if replace(choice, keys=tuple(choice.keys)) == Choice():
        raise EnrichError("Say which rows: keys, --stale, --skipped, --cancelled, --where, --limit or --all.")
    if choice.limit is not None and choice.limit < 1:
        raise EnrichError(f"--limit must be 1 or more, not {choice.limit}.")
    declared = await registered(database, task)
    source = source_from(database, declared)
    if choice.where is not None and not (source and choice.where.strip() and storable(choice.where) == choice.where):
        raise EnrichError("--where needs a SQL condition, and a task with a source table.")
    version = await _current_version(database, declared, app, dry_run) if choice.stale else None
    keys = [found.target_key for found in await source.look_up_typed(choice.keys)] if source else list(choice.keys)
    only_keys = keys and not (choice.stale or choice.skipped or choice.cancelled or choice.everything)
    others = [state for state in ("skipped", "cancelled") if getattr(choice, state) or only_keys]
    states = (
        [*others, "done"] if choice.stale or choice.everything or not (choice.skipped or choice.cancelled) else others
    )
    priority = choose_priority(None, len(keys)) if keys else NORMAL

    report, after = Rerun(task=task, dry_run=dry_run), None
    while report.rows != choice.limit:
        selection = keys or None, states, choice.stale, version
        after, chosen = (await database.fetch(SQL["page_rerunnable"], task, after, CHUNK, *selection))[0]
        if source and choice.where:  # also for no keys, so that a wrong condition is always refused
            chosen = await source.matching(chosen, view_name(task), choice.where)
        if after is None:
            break
        chosen = chosen[: choice.limit and choice.limit - report.rows]
        if dry_run or not chosen:
            report.rows += len(chosen)
            continue
        report.rows += len(await database.fetch(SQL["rerun_rows"], task, chosen, states, priority))
        report.broker_problem = report.broker_problem or await publish_now(database, broker, task)
    if only_keys and not (report.rows or choice.where):
        advice = f"`enrich why {task} KEY` says what they need; a dead row needs `enrich dlq replay {task} KEY`."
        raise EnrichError(f"None of those rows is done, skipped or cancelled. {advice}")
    return report


async def _current_version(database: Database, declared: Any, app: Fleet | None, dry_run: bool) -> str | None:
    """The app's, so that an edited prompt counts before the fleet is next started. A real run registers it."""
    task, version = declared["name"], declared["version"]
    if app and task in app.tasks:
        model = await database.value(SQL["find_default_model"], task, database.settings.llm_model)
        version = app.tasks[task].for_model(model).version
    if not dry_run:
        await _require_one_version(database, task, version)
        if app and version != declared["version"]:
            alone = copy.copy(app)
            alone.tasks, alone.schedules = {task: app.tasks[task]}, {}
            await migrate(database, alone)
    return None if version is None else str(version)


async def _require_one_version(database: Database, task: str, version: str | None) -> None:
    if others := await database.fetch(SQL["other_versions"], task, version):
        raise EnrichError(
            f'Runner {others[0]["name"]} has version {others[0]["version"]} of "{task}", not {version}, so its answers '
            "would be stale too. Restart the runners on the new tasks file, or wait for the deploy to finish."
        )
