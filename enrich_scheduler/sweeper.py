"""Walk one task's source by key, a page at a time, topping its queue up with new and changed rows."""

import time
from collections.abc import Callable

from enrich_fleet import limits
from enrich_fleet.database import BAD_VALUE, Database
from enrich_fleet.errors import EnrichError, Unreachable
from enrich_fleet.inbox import NORMAL
from enrich_fleet.loops import Loop
from enrich_fleet.offers import Offer, offer
from enrich_fleet.queries import SQL as SHARED
from enrich_fleet.settings import Settings
from enrich_fleet.source import Source
from enrich_fleet.text import counted, excerpt, one_line
from enrich_scheduler import SQL

_SMALLEST_PAGE, _LARGEST_PAGE = 20, 5000
_PAGE_S = 0.25
# After a page with nothing to do, rest this many times as long as it took: a huge table then costs a third of a core.
_REST = 2


class Sweeper(Loop):
    def __init__(
        self,
        settings: Settings,
        database: Database,
        task: str,
        source: Source,
        leading: Callable[[], bool],
        offered: Callable[[], None],
    ) -> None:
        super().__init__(f'the sweep of "{task}"', self._sweep, settings.heartbeat_s)
        self._settings, self._database, self._task, self._source = settings, database, task, source
        self._leading, self._offered = leading, offered
        self._page_size = 500
        self._full_pause_s = 0.01
        self._resumed = False
        self._cursor: str | None = None
        # Counts for this pass. None when it began elsewhere, so that we have not seen all of it.
        self._eligible: int | None = None
        self._too_long = 0
        self._seeking_gone = False

    async def _sweep(self) -> float | None:
        if not self._leading():
            self._resumed = False
            return None
        try:
            if not self._resumed:
                self._begin(await self._database.value(SQL["read_sweep"], self._task))
            return await (self._seek_gone() if self._seeking_gone else self._seek_changes())
        except Unreachable:
            raise
        except (EnrichError, *BAD_VALUE) as error:
            if not isinstance(error, EnrichError):  # the key's type may have changed under the cursor
                self._begin(None)
            problem = excerpt(one_line(error), limits.ERROR_CHARS)
            await self._database.fetch(SQL["note_sweep_problem"], self._task, problem)
            raise EnrichError(problem) from error

    def _begin(self, cursor: str | None) -> None:
        self._resumed, self._seeking_gone, self._cursor = True, False, cursor
        self._eligible, self._too_long = (0 if cursor is None else None), 0

    async def _seek_changes(self) -> float:
        database, limit = self._database, self._settings.sweep_limit
        room = limit - await database.value(SQL["count_swept_waiting"], self._task)
        if room < max(1, min(limit // 10, _LARGEST_PAGE)):
            self._full_pause_s = min(1.5 * self._full_pause_s, self._settings.heartbeat_s / 2)
            return self._full_pause_s
        self._full_pause_s = max(0.01, self._full_pause_s / 3)

        began, size = time.monotonic(), min(room, self._page_size)
        page = await self._source.page(self._task, self._cursor, size)
        took_s = time.monotonic() - began
        self._page_size = max(_SMALLEST_PAGE, min(_LARGEST_PAGE, 4 * size, int(size * _PAGE_S / took_s)))
        offers = [Offer(key, digest, NORMAL) for key, digest in zip(page.keys or [], page.hashes or [], strict=True)]
        if await offer(database, self._task, "sweep", offers):
            self._offered()
        # Only during a backfill: otherwise the last pass's exact count is the better figure.
        estimate = await self._source.estimate_rows() if len(offers) > page.rows / 2 else None
        self._cursor, self._too_long = page.last_key, self._too_long + page.too_long
        if self._eligible is not None:
            self._eligible += page.eligible
        if page.rows == size:
            await database.fetch(SQL["save_sweep"], self._task, self._cursor, estimate)
            return 0 if offers else took_s * _REST
        # If the ledger has as many rows as the pass found, none has gone.
        if self._eligible == await database.value(SQL["count_present"], self._task):
            return await self._end()
        self._seeking_gone, self._cursor = True, None
        return 0

    async def _seek_gone(self) -> float:
        began = time.monotonic()
        rows = await self._database.fetch(SHARED["page_keys"], self._task, self._cursor, self._page_size)
        if not rows:
            return await self._end()
        if gone := await self._source.absent([row["target_key"] for row in rows if not row["gone"]]):
            await self._database.fetch(SHARED["mark_gone"], self._task, gone, [])
        self._cursor = rows[-1]["target_key"]
        return (time.monotonic() - began) * _REST

    async def _end(self) -> float:
        problem = await self._source.null_keys()
        if self._too_long:
            problem = f"it leaves out {counted(self._too_long, 'row')} with a key over {limits.KEY_BYTES:,} bytes"
        await self._database.fetch(SQL["end_sweep"], self._task, self._eligible, problem)
        self._begin(None)
        return self._settings.sweep_interval_s
