"""A stand-in for FreshRSS's Google Reader API on loopback, quirks included. A test compares it with a real one."""

import bisect
import functools
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

import orjson
from aiohttp import web

USER, PASSWORD = "reader", "stand-in-api-password"
READING_LIST = "user/-/state/com.google/reading-list"
FIRST_ID = 1_700_000_000_000_000
_API = "/api/greader.php"
_WORDS = [
    a + b + c
    for a, b, c in itertools.product(
        "bcdfghlmnprstvw", ["a", "e", "i", "o", "ou"], ["l", "nd", "rst", "mer", "tion", "ving"]
    )
]

Script = Callable[[web.Request], Awaitable[web.Response | None]]


def entry(number: int, title: str, html: str, url: str, *labels: str, published: int = 1_700_000_000) -> dict[str, Any]:
    return {
        "id": f"tag:google.com,2005:reader/item/{number:016x}",
        "crawlTimeMsec": str(number // 1000),
        "timestampUsec": str(number),
        "published": published,
        "title": title,
        "canonical": [{"href": url}],
        "alternate": [{"href": url}],
        "categories": [READING_LIST, *(f"user/-/label/{label}" for label in labels)],
        "origin": {"streamId": "feed/1", "htmlUrl": "https://news.example/", "title": "Example News"},
        "summary": {"content": html},
    }


@functools.cache
def _paragraphs() -> list[str]:
    chance = random.Random(1)
    return [f"<p>{' '.join(chance.choices(_WORDS, k=78))}.</p>" for _ in range(5000)]


def made_up(number: int) -> dict[str, Any]:
    """2 kB. Of every twenty, two are relevant by the default topics, four marginal, and one is from a research feed."""
    n = (number - FIRST_ID) // 1_000_000
    topic = "a knowledge graph" if n % 20 < 2 else "a database" if n % 20 < 6 else "the weather"
    html = "".join(_paragraphs()[n * step % size] for step, size in ((1, 4999), (7, 4993), (13, 4987), (29, 4973)))
    label = "Research" if n % 20 == 6 else "News"
    return entry(number, f"Story {n}", f"{html}<p>It is about {topic}.</p>", f"https://news.example/a/{n}", label)


class FreshRSS:
    """Starts with `count` made-up articles, crawled a second apart."""

    def __init__(self, count: int = 0) -> None:
        self.ids = list(range(FIRST_ID, FIRST_ID + count * 1_000_000, 1_000_000))
        self.entries: dict[int, dict[str, Any]] = {}
        # Newer servers also list, for `ot`, an old entry that was edited since. This maps its id to that time.
        self.edited_at: dict[int, int] = {}
        self.script: Script | None = None
        self.enabled, self.token, self.logins = True, "TOKEN", 0

    async def __aenter__(self) -> Self:
        app = web.Application()
        app.router.add_route("*", _API + "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    def settings(self) -> dict[str, str]:
        return {"FRESHRSS_URL": self.url, "FRESHRSS_USER": USER, "FRESHRSS_API_PASSWORD": PASSWORD}

    def put(self, *items: dict[str, Any]) -> None:
        self.entries |= {int(item["timestampUsec"]): item for item in items}
        self.ids = sorted({*self.ids, *(int(item["timestampUsec"]) for item in items)})

    def _entry(self, number: int) -> dict[str, Any]:
        return self.entries.get(number) or made_up(number)

    async def _handle(self, request: web.Request) -> web.Response:
        response = await self.script(request) if self.script else None
        return await self.answer(request) if response is None else response

    async def answer(self, request: web.Request) -> web.Response:
        path, form = request.match_info["path"], await request.post()
        if not self.enabled:
            return web.Response(status=503, text="Service Unavailable!")
        refused = web.Response(status=401, text="Unauthorized!", headers={"google-bad-token": "true"})
        if path == "accounts/ClientLogin":
            self.logins += 1
            if not str(form.get("Email")).isidentifier():
                return web.Response(status=400, text="Bad Request!")
            is_known = (form.get("Email"), form.get("Passwd")) == (USER, PASSWORD)
            return web.Response(text=f"SID={self.token}\nLSID=null\nAuth={self.token}\n") if is_known else refused
        if request.headers.get("Authorization") != f"GoogleLogin auth={self.token}":
            return refused

        path = path.removeprefix("reader/api/0/stream/")
        if path == "items/contents":
            ids, more = (
                sorted({int(str(i)) for i in form.getall("i")}.intersection(self.ids), reverse=True),
                dict[str, str](),
            )
        else:
            ids, more = self._list(request.query.get("s") or path.removeprefix("contents/"), dict(request.query))
        if path == "items/ids":
            refs = {"itemRefs": [{"id": str(number)} for number in ids]}
            return web.Response(body=orjson.dumps(refs | more), content_type="text/html")
        listing = {"id": READING_LIST, "updated": int(time.time()), "items": list(map(self._entry, ids))}
        return web.Response(body=orjson.dumps(listing | more), content_type="application/json")

    def _list(self, stream: str, query: dict[str, str]) -> tuple[list[int], dict[str, str]]:
        size, cursor = int(query.get("n", 20)), int(query["c"]) if query.get("c", "").isdigit() else 0
        places: Iterable[int]
        if query.get("r") == "o":
            places = range(bisect.bisect_left(self.ids, cursor), len(self.ids))
        else:
            places = reversed(range(bisect.bisect_right(self.ids, cursor) if cursor else len(self.ids)))
        ids: Iterable[int] = (self.ids[place] for place in places)
        if stream.startswith("feed/"):
            ids = (n for n in ids if self._entry(n)["origin"]["streamId"] == stream)
        elif stream != READING_LIST and any(stream in self._entry(n)["categories"] for n in self.ids):
            ids = (n for n in ids if stream in self._entry(n)["categories"])  # an unknown label lists everything
        if "ot" in query or "nt" in query:
            oldest, newest = (float(query.get(name, unset)) * 1e6 for name, unset in (("ot", "inf"), ("nt", "-1")))
            ids = (n for n in ids if max(n, self.edited_at.get(n, 0)) >= oldest or n <= newest)
        # The first row is taken for the cursor's own, whichever it is, and it counts towards a full page.
        rows = list(itertools.islice(ids, size + bool(cursor) if size else None))
        return rows[bool(cursor) :], {"continuation": str(rows[-1])} if size and len(rows) >= size else {}
