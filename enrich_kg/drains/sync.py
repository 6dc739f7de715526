"""Sync a source: a full one as a drain on the fleet, a delta here and now."""

import math
import time
from typing import Literal

from pydantic import BaseModel, ConfigDict

from enrich_fleet import EnrichError, Job, NotFound, Unavailable, redact
from enrich_kg.drains.controls import Source, Started, list_sources, start_drain
from enrich_kg.drains.drainers import Counts, Mode, drainers
from enrich_kg.drains.pages import TASK, page_key, run_page, to_json
from enrich_kg.store import GraphStore

# A third of the lane's timeout. A scheduled sync that needs longer would otherwise start over for ever.
_JOB_BUDGET_S = 60


class Synced(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    source: str
    mode: Mode
    status: Literal["draining", "already_draining", "completed", "failed", "stopped_backstop"]
    error: str | None = None
    drain_id: str | None = None
    page_size: int
    first_task: str | None = None
    """The task and key of the drain's first job."""
    watch: str | None = None
    pages_done: int = 0
    counts: Counts = Counts()
    """Of the pages that ran inline."""
    results: list["Synced"] = []
    """One for each source, if the source is `all`."""


async def sync(store: GraphStore, source: str, mode: Mode = "delta") -> Synced:
    await store.fetch("register_sources", list(drainers))
    sources = {found.name: found for found in (await list_sources(store)).sources}
    if not sources:
        raise NotFound("No source is set up. Set FRESHRSS_URL or KG_FOLDER, or register a page drainer in the app.")
    if source != "all" and source not in sources:
        raise NotFound(f"No source {source!r:.80}; there are: {', '.join(sources)}.")
    if source != "all" and mode == "full" and store.settings.kg_chunked_drain:
        return _handle(source, await start_drain(store, source))

    async with store.fleet.profile("sync"):
        chosen = sources.values() if source == "all" else [sources[source]]
        results = [result for each in chosen if (result := await _here_or_on_a_runner(store, each, mode))]
    if source == "all":
        return _summary(store, mode, results)
    if not results:
        raise NotFound(f'Neither this process nor the runners have the settings or the drainer of source "{source}".')
    return results[0]


async def scheduled_sync(store: GraphStore, job: Job) -> Synced:
    """`feed_sweep` takes the feeds and `connector_sync` the rest, unless the payload names a source."""
    asked = job.payload or {}
    mode: Mode = "full" if asked.get("mode") == "full" else "delta"
    feeds = job.task == "feed_sweep"
    names = [asked["source"]] if "source" in asked else [name for name, d in drainers.items() if d.feed == feeds]
    deadline = time.monotonic() + _JOB_BUDGET_S
    sources = [source for source in (await list_sources(store)).sources if source.name in drainers.keys() & names]
    failures: list[Exception] = []
    summary = _summary(store, mode, [await _inline(store, source, mode, deadline, failures) for source in sources])
    if failures and "source" not in asked:  # only now, so that one source that is down does not hold up the others
        raise failures[0]
    return summary


async def _here_or_on_a_runner(store: GraphStore, source: Source, mode: Mode) -> Synced | None:
    """None for a source that was set up once and is no longer."""
    if source.name in drainers:
        return await _inline(store, source, mode, math.inf, [])
    try:
        ran = await store.fleet.run("connector_sync", {"source": source.name, "mode": mode}, timeout_s=180)
    except EnrichError as error:
        return Synced(source=source.name, mode=mode, status="failed", error=str(error), page_size=store.page_size)
    return next(iter(Synced.model_validate(ran).results), None)


async def _inline(store: GraphStore, source: Source, mode: Mode, deadline: float, failures: list[Exception]) -> Synced:
    if (drain := source.latest_drain) and drain.status == "draining":
        return _handle(source.name, Started(drain.drain_id, drain.mode, drain.page_size, is_new=False))
    result = Synced(source=source.name, mode=mode, status="stopped_backstop", page_size=store.page_size)
    old_watermark, checkpoint = to_json(source.watermark), source.watermark if mode == "delta" else None
    try:
        while result.pages_done < store.settings.kg_drain_max_pages:
            page, counts = await run_page(store, drainers[source.name], mode, checkpoint)
            checkpoint = page.checkpoint
            result.pages_done += 1
            result.counts += counts
            if not page.has_more:
                await store.fetch("move_watermark", source.name, old_watermark, to_json(checkpoint))
                result.status = "completed"
                return result
            if time.monotonic() > deadline:
                rest = _handle(source.name, await start_drain(store, source.name, mode, to_json(checkpoint)))
                return rest.model_copy(update={"pages_done": result.pages_done, "counts": result.counts})
        failure: Exception = EnrichError(f"It stopped at KG_DRAIN_MAX_PAGES, after {result.pages_done:,} pages.")
    except Exception as error:
        failure, result.status = error, "failed"
    failures.append(failure)
    result.error = redact(str(failure) if isinstance(failure, EnrichError | Unavailable) else repr(failure))
    return result


def _handle(source: str, started: Started) -> Synced:
    return Synced(
        source=source,
        mode=started.mode,
        status="draining" if started.is_new else "already_draining",
        drain_id=started.drain_id,
        page_size=started.page_size,
        first_task=f"{TASK} {page_key(started.drain_id, 1)}",
        watch=f"enrich drain status {started.drain_id}",
    )


def _summary(store: GraphStore, mode: Mode, results: list[Synced]) -> Synced:
    error = " ".join(f"{result.source}: {result.error}" for result in results if result.error)
    return Synced(
        source="all",
        mode=mode,
        status="failed" if error else "draining" if any(result.drain_id for result in results) else "completed",
        error=error or None,
        page_size=store.page_size,
        pages_done=sum(result.pages_done for result in results),
        counts=sum((result.counts for result in results), Counts()),
        results=results,
    )
