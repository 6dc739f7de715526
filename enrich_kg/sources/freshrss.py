"""FreshRSS as a source: its reading list, oldest first by crawl time, through the relevance gate.

The server drops the first row at or after the cursor, taking it for the cursor's own. If that entry was purged, it
drops an unseen one. So each request starts one entry early, and a reply without that overlap is checked by ids.
A listing that fails may be a 200 with no items, so an empty one ends a sync only if the newest id agrees.
"""

from typing import Any

import httpx

from enrich_fleet import Reject, Unavailable
from enrich_kg.drains.drainers import Page, PageDrainer
from enrich_kg.drains.pages import from_json
from enrich_kg.gate.gate import Article, Gate
from enrich_kg.gate.topics import load_topics
from enrich_kg.http import client
from enrich_kg.ingest.html import html_text
from enrich_kg.settings import GraphSettings
from enrich_kg.sources.greader import Account
from enrich_kg.store import GraphStore
from enrich_kg.text import fold

_NAME = "freshrss"
_LIST = "user/-/state/com.google/reading-list"
_LABEL = "user/-/label/"
_MICROSECONDS = 1_000_000
# Entries are numbered a little before they become visible.
_OVERLAP_S = 600
# What the server puts in titles, feed names and authors in place of HTML's special characters.
_FULL_WIDTH = str.maketrans("＆＜＞", "&<>")


def entry_number(item: Any) -> int | None:
    """Roughly its crawl time, in microseconds."""
    try:
        return int(item["id"].rpartition("/")[2], 16)
    except (KeyError, TypeError, AttributeError, ValueError):
        return None


class ReadingList:
    """A checkpoint holds `crawled_to`, the watermark; between pages also `began_at` and `seen`, the last two ids."""

    def __init__(self, account: Account, store: GraphStore) -> None:
        self._account, self._store, self._size = account, store, store.page_size

    async def poll(self, checkpoint: Any) -> Page:
        scope = self._account.scope
        state: dict[str, Any] = {"scope": scope, "crawled_to": 0}
        if checkpoint and checkpoint["scope"] == scope:
            state = checkpoint
        seen: list[int] = state.get("seen", [])
        query: dict[str, Any] = {"r": "o"}
        if state["crawled_to"]:
            query["ot"] = state["crawled_to"] // _MICROSECONDS - _OVERLAP_S
        async with client(use_proxy_settings=True) as http:
            cursor = {"n": self._size + 1, "c": seen[0]} if seen else {"n": self._size}
            reply = await self._account.read(http, f"contents/{_LIST}", "items", params=query | cursor)
            items, has_more = reply["items"], bool(reply.get("continuation"))
            repeated = []
            if seen:
                repeated = [n for n in map(entry_number, items) if n is not None and n <= seen[-1]]
                items = [item for item in items if entry_number(item) not in repeated]
                if not repeated:
                    items, has_more = await self._by_ids(http, query, seen[-1])
                elif not items and min(repeated) < seen[0]:
                    raise Reject(f"The cursor does not advance: FreshRSS at {self._account.url} repeats a page.")
                elif not items and str(reply.get("continuation")) == str(seen[-1]):
                    has_more = False  # it offers to continue from its very last entry
            if not items and not repeated:
                await self._confirm_end(http, query, seen)

        seen = sorted({*seen, *filter(None, map(entry_number, items))})[-2:]
        began_at = state.get("began_at") or int(reply["updated"]) * _MICROSECONDS
        if has_more:
            return Page(items, state | {"began_at": began_at, "seen": seen}, True)
        # Not past the start of this sync: an entry may have been edited after its page was read.
        crawled_to = max(state["crawled_to"], await self._watermark(), min(max(seen, default=0), began_at))
        return Page(items, {"scope": scope, "crawled_to": crawled_to} if crawled_to else None, False)

    async def _watermark(self) -> int:
        """A full sync starts without it, and must not end behind it."""
        stored = from_json((await self._store.fetch("read_watermark", _NAME))[0][0])
        return int(stored["crawled_to"]) if stored and stored["scope"] == self._account.scope else 0

    async def _confirm_end(self, http: httpx.AsyncClient, query: dict[str, Any], seen: list[int]) -> None:
        reply = await self._account.read(http, "items/ids", "itemRefs", params={"s": _LIST, "n": 1})
        newest = [int(ref["id"]) for ref in reply["itemRefs"]]
        first_unread = seen[-1] + 1 if seen else query.get("ot", 0) * _MICROSECONDS
        if (seen and not newest) or any(number >= first_unread for number in newest):
            raise Unavailable(f"FreshRSS at {self._account.url} listed nothing, though its list has not ended.")

    async def _by_ids(self, http: httpx.AsyncClient, query: dict[str, Any], last: int) -> tuple[list[Any], bool]:
        """The entries after `last`, with no cursor. Thousands may share its second, so the list grows as needed."""
        query = query | {"s": _LIST, "ot": max(query.get("ot", 0), last // _MICROSECONDS), "n": 10 * self._size}
        while True:
            reply = await self._account.read(http, "items/ids", "itemRefs", params=query)
            unseen = sorted(number for ref in reply["itemRefs"] if (number := int(ref["id"])) > last)
            if len(unseen) > self._size or len(reply["itemRefs"]) < query["n"]:
                break
            query["n"] *= 10
        if not unseen:
            return [], False
        reply = await self._account.read(http, "items/contents", "items", data={"i": unseen[: self._size]})
        return reply["items"], len(unseen) > self._size


def freshrss_drainer(settings: GraphSettings) -> PageDrainer:
    account = Account(settings)
    research = {fold(_LABEL + name) for name in settings.freshrss_research_categories}

    def article(item: Any) -> Article:
        if (number := entry_number(item)) is None:
            raise ValueError("it has no id")
        links, origin = item.get("canonical") or item.get("alternate") or [{}], item.get("origin") or {}
        return Article(
            id=f"freshrss:{account.scope}:{number}",
            title=(item.get("title") or "").translate(_FULL_WIDTH),
            text=html_text((item.get("summary") or {}).get("content") or ""),
            url=links[0].get("href") or "",
            feed=(origin.get("title") or "").translate(_FULL_WIDTH),
            feed_id=origin.get("streamId") or "",
            author=(item.get("author") or "").translate(_FULL_WIDTH),
            published=item.get("published"),
            is_research=any(fold(category) in research for category in item.get("categories") or ()),
        )

    gate = Gate("src:freshrss", article, load_topics(settings.kg_topics), settings.freshrss_use_novelty)
    return PageDrainer(_NAME, lambda store, _: ReadingList(account, store), gate.review, feed=True)
