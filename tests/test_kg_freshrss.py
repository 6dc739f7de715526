"""FreshRSS as a source, and the relevance gate. The syncs run inline, on the code that a drain's pages run."""

import json
import time
from pathlib import Path

import httpx
import pytest
from aiohttp import web
from graph import contents, open_graph, titles, watermark

from enrich_fleet import EnrichError, Unavailable
from enrich_kg.drains.drainers import drainers
from enrich_kg.drains.pages import run_page
from enrich_kg.drains.sync import sync
from enrich_kg.gate.identity import link_key
from enrich_kg.gate.topics import load_topics
from loadtest.graph.freshrss_server import FIRST_ID, PASSWORD, USER, FreshRSS, entry, made_up
from loadtest.graph.wire import CountingLink

RECORDED = [json.loads(line) for line in (Path(__file__).parent / "data/freshrss.jsonl").read_text().splitlines()]
SECOND, DAY = 1_000_000, 86_400_000_000
RELEVANT, MARGINAL = "<p>On machine learning.</p>", "<p>On a database.</p>"


def recorded_items(*cases):
    return [item for r in RECORDED if r["case"].startswith(cases) for item in json.loads(r["body"])["items"]]


def story(n, html=RELEVANT, *labels, apart=SECOND, url=None, feed=None, **more):
    item = entry(FIRST_ID + n * apart, f"Story {n:03}", html, url or f"https://news.example/{n}", *labels, **more)
    return item | ({"origin": {"streamId": f"feed/{feed}", "title": feed}} if feed else {})


def names(numbers):
    return [f"Story {n:03}" for n in numbers]


@pytest.fixture
async def feed():
    async with FreshRSS() as feed:
        yield feed


@pytest.fixture
async def store(rig, monkeypatch, feed):
    async with open_graph(rig, monkeypatch, **feed.settings(), KG_DRAIN_PAGE_SIZE=5, KG_CHUNKED_DRAIN=0) as store:
        yield store


def before_page(feed, number, act):
    pages = []

    async def script(request):
        if "/contents/" in request.path:
            pages.append(request)
            if len(pages) == number:
                return act()

    feed.script = script


async def test_the_stand_in_answers_every_recorded_request_as_freshrss_did(feed):
    feed.put(*recorded_items("walk_asc"))
    changes = {
        "delta_ot_two_new_one_edited": lambda: feed.put(*recorded_items("delta_ot_two", "edited_entry")),
        "cursor_deleted_page2": lambda: feed.ids.remove(1798882478602445),
        "api_disabled": lambda: setattr(feed, "enabled", False),
    }
    forms = {
        "login_good": {"Email": USER, "Passwd": PASSWORD},
        "login_invalid_username": {"Email": "../x", "Passwd": PASSWORD},
        "login_unknown_user": {"Email": "nobody", "Passwd": PASSWORD},
        "items_contents_by_id": {"i": [1798882478602439, 1798882478602440]},
    }
    async with httpx.AsyncClient(base_url=feed.url, trust_env=False) as http:
        for record in RECORDED:
            case, (method, path) = record["case"], record["request"].split()
            changes.get(case, lambda: None)()
            form = forms.get(case, {"Email": USER, "Passwd": "wrong"}) if method == "POST" else None
            token = "other" if case.startswith("unauthorised") else "TOKEN"
            reply = await http.request(method, path, data=form, headers={"Authorization": f"GoogleLogin auth={token}"})
            assert reply.status_code == record["status"], case
            assert reply.headers["content-type"].split(";")[0] == record["headers"]["content-type"].split(";")[0], case
            if record["body"].startswith("{"):
                assert reply.json() | {"updated": 0} == json.loads(record["body"]) | {"updated": 0}, case
            else:
                assert reply.text == record["body"], case


async def test_real_articles_are_read_as_a_reader_sees_them(rig, monkeypatch, feed):
    feed.put(*(item | {"origin": {"title": "R＆D"}} for item in recorded_items("walk_asc")))
    async with open_graph(
        rig, monkeypatch, **feed.settings(), FRESHRSS_RESEARCH_CATEGORIES="x, uncategorized"
    ) as store:
        assert (await sync(store, "freshrss")).counts.research == 25
    assert await rig.rows("SELECT DISTINCT properties ->> 'feed' FROM enrich.kg_nodes") == [("R&D",)]
    texts = dict(await rig.rows("SELECT title, text FROM enrich.kg_nodes"))
    assert texts["R&D budget: costs < income > forecast"] == 'Profit & loss: 3 < 5, "quoted", non breaking.'
    assert texts["Council approves tram extension"] == "Four new stops will open by 2029.\n\nMill Road\n\nEast Gate"
    assert texts["League table after round nine"].startswith("Team Points\n\nOtters 21")
    assert (texts["Photo of the day"], texts["Notice without a link"]) == ("", "This article has no address.")


async def test_the_gate_sorts_a_page(rig, feed, store):
    feed.put(*(made_up(FIRST_ID + n * SECOND) for n in range(20)))
    counts = (await sync(store, "freshrss")).counts.model_dump(exclude_defaults=True)
    assert counts == {"items": 20, "ingested": 7, "relevant": 2, "marginal": 4, "research": 1, "irrelevant": 13}
    queued = await rig.rows("SELECT task, count(*) FROM enrich.inbox GROUP BY 1 ORDER BY 1")
    assert (queued, len(await titles(rig, "stub"))) == ([("feed_ingest", 2), ("research_ingest", 1)], 4)

    before = await contents(rig)
    feed.entries[FIRST_ID]["categories"].append("user/-/state/com.google/read")
    counts = (await sync(store, "freshrss", "full")).counts.model_dump(exclude_defaults=True)
    assert (counts, await contents(rig)) == ({"items": 20, "skipped_unchanged": 7, "irrelevant": 13}, before)
    assert (feed.logins, rig.model.calls) == (1, [])


async def test_a_page_of_any_size_takes_one_read_and_one_write(rig, monkeypatch, feed):
    async with (
        CountingLink(rig.database_url) as link,
        open_graph(rig, monkeypatch, **feed.settings(), DATABASE_URL=link.url) as store,
    ):
        trips = []
        for numbers in range(1), range(20, 30), range(100, 600):  # the first prepares the statements
            before = link.round_trips
            await drainers["freshrss"].ingest_page(store, [made_up(FIRST_ID + n * SECOND) for n in numbers])
            trips.append(link.round_trips - before)
    assert trips[1:] == [2, 2]


async def test_s2_odd_dates_an_edit_and_an_arrival_are_all_ingested(rig, feed, store):
    dates = {0: 4_070_908_800, 11: 1_262_304_000}
    feed.put(*(story(n, apart=DAY, published=dates.get(n, 1_700_000_000)) for n in range(12)))
    before_page(feed, 2, lambda: feed.put(story(12, apart=DAY)))
    await sync(store, "freshrss", "full")
    assert await titles(rig, "article") == names(range(13))
    assert (await watermark(rig, "freshrss"))["crawled_to"] == FIRST_ID + 12 * DAY

    # One with an old date, one that became visible just behind the watermark, and an edit of an old one.
    late = entry(FIRST_ID + 12 * DAY - 30 * SECOND, "Story 014", RELEVANT, "")
    feed.put(story(13, apart=DAY, published=1), late, story(1, "Machine learning, corrected.", apart=DAY))
    feed.edited_at[FIRST_ID + DAY] = FIRST_ID + 14 * DAY
    counts = (await sync(store, "freshrss")).counts
    assert (counts.items, counts.ingested, await titles(rig, "article")) == (4, 3, names(range(15)))
    assert (
        await rig.value("SELECT text FROM enrich.kg_nodes WHERE title = 'Story 001'") == "Machine learning, corrected."
    )
    assert (await watermark(rig, "freshrss"))["crawled_to"] == FIRST_ID + 13 * DAY


async def test_s2_the_watermark_stays_before_edits_made_during_the_sync(rig, feed, store):
    an_hour_on = int(time.time() + 3600) * SECOND
    feed.put(story(0), entry(an_hour_on, "Later", RELEVANT, ""))
    await sync(store, "freshrss", "full")
    assert FIRST_ID < (await watermark(rig, "freshrss"))["crawled_to"] <= time.time() * SECOND


@pytest.mark.parametrize("purged", [[4], [3], [3, 4], [0, 1, 2, 3, 4]])
@pytest.mark.parametrize(("count", "apart"), [(6, SECOND), (18, 1)])
async def test_s3_no_article_is_lost_when_the_cursors_item_is_purged(rig, feed, store, purged, count, apart):
    feed.put(*(story(n, apart=apart) for n in range(count)))
    before_page(feed, 2, lambda: [feed.ids.remove(FIRST_ID + n * apart) for n in purged] and None)
    assert (await sync(store, "freshrss", "full")).counts.items == count
    assert await titles(rig, "article") == names(range(count))


async def test_a_listing_that_fails_with_200_does_not_end_the_sync(rig, feed, store):
    feed.put(*(story(n, apart=1) for n in range(80)))
    before_page(feed, 13, lambda: web.json_response({"updated": int(time.time()), "items": []}))
    await sync(store, "freshrss", "full")
    assert await titles(rig, "article") == names(range(80))


async def test_empty_listings_never_complete_a_sync_or_move_the_watermark_back(rig, feed, store):
    feed.put(*(story(n, apart=DAY) for n in range(12)))
    await sync(store, "freshrss")
    old = await watermark(rig, "freshrss")
    for fails in (
        lambda n, request: n > 1,  # all after the first page
        lambda n, request: n > 1 and request.query.get("n") != "1",  # but for the newest id
        lambda n, request: n > 1 and "/contents" in request.path,  # but for the ids
        lambda n, request: n == 1,
    ):
        requests = []

        async def script(request, fails=fails, requests=requests):
            requests.append(request)
            if fails(len(requests), request):
                return web.json_response({"updated": int(time.time()), "items": [], "itemRefs": []})

        feed.script = script
        result = await sync(store, "freshrss", "full")
        assert (result.status, await watermark(rig, "freshrss")) == ("failed", old)
        assert "has not ended" in result.error
    feed.script = None
    del feed.ids[8:]
    assert ((await sync(store, "freshrss", "full")).status, await watermark(rig, "freshrss")) == ("completed", old)
    assert (await sync(store, "freshrss")).status == "completed"  # with nothing since the watermark


@pytest.mark.parametrize("size", [1, 2, 5])
async def test_s4_a_numeric_cursor_and_a_repeated_boundary_give_one_node_each(rig, monkeypatch, feed, size):
    async def repeat_the_boundary(request):
        if "/contents/" in request.path:
            reply = json.loads((await feed.answer(request)).body)
            reply["items"][:0] = [feed.entries[int(request.query["c"])]] if "c" in request.query else []
            return web.json_response(reply | {"continuation": int(reply.get("continuation") or feed.ids[-1])})

    feed.put(*map(story, range(10)))
    async with open_graph(rig, monkeypatch, **feed.settings(), KG_DRAIN_PAGE_SIZE=size, KG_CHUNKED_DRAIN=0) as store:
        for feed.script in repeat_the_boundary, None:
            result = await sync(store, "freshrss", "full")
            assert (result.status, result.counts.items) == ("completed", 10), result.error
    assert await titles(rig, "article") == names(range(10))


async def test_s4_a_cursor_that_repeats_for_ever_stops_the_sync_and_keeps_the_watermark(rig, feed, store):
    feed.put(story(0))
    await sync(store, "freshrss")
    old = await watermark(rig, "freshrss")
    feed.put(*map(story, range(20)))
    stuck = {"updated": int(time.time()), "items": list(map(story, range(5))), "continuation": str(feed.ids[4])}

    async def script(request):
        return web.json_response(stuck)

    feed.script = script
    result = await sync(store, "freshrss")
    assert (result.status, await watermark(rig, "freshrss")) == ("failed", old)
    assert "cursor does not advance" in result.error


async def test_bad_items_do_not_block_their_page(rig, feed, store):
    items = [
        story(0),
        {"title": "no id"},
        story(2) | {"title": 7},
        None,
        story(4, RELEVANT + "\0\ud800", url="http://["),
    ]
    before_page(feed, 1, lambda: web.json_response({"updated": int(time.time()), "items": items}))
    counts = (await sync(store, "freshrss")).counts
    assert (counts.failed, len(counts.problems), await titles(rig, "article")) == (3, 3, names([0, 4]))


async def test_a_page_of_which_nothing_can_be_read_keeps_the_watermark(rig, feed, store):
    feed.put(*(story(n) | {"summary": "of another shape"} for n in range(3)))
    assert "failed on every item" in (await sync(store, "freshrss")).error
    assert await watermark(rig, "freshrss") is None


def post(n, feed, title, text, url="https://status.example/history", *labels):
    return story(n, text, *labels, url=url, feed=feed) | {"title": title}


async def stored(rig):
    return await rig.rows("SELECT title, text FROM enrich.kg_nodes ORDER BY id")


@pytest.mark.parametrize("one_page", [True, False])
async def test_items_that_share_a_link_are_kept_though_another_feed_stored_it_first(rig, feed, store, one_page):
    items = [
        ("Other", "LLM outage", "Zone 1"),
        ("Status", "LLM outage", "Zone 12"),
        ("Status", "LLM outage", "Zone 12 is back"),
        ("Status", "LLM upgrade", "Zone 1"),
        ("Status", "Database outage", "Zone 1"),
    ]
    copies = [("Mirror", title, text) for _, title, text in items]
    for n, item in enumerate(items + copies):
        feed.put(post(n, *item))
        if not one_page:
            await sync(store, "freshrss")
    for _ in range(2):
        await sync(store, "freshrss", "full")
        assert await stored(rig) == [(title, text) for _, title, text in items]


async def test_a_stub_does_not_give_way_to_another_article_at_its_link(rig, feed, store):
    feed.put(post(0, "Other", "Our status page", "On a database."), post(1, "Status", "Outage", "The LLM is down."))
    await sync(store, "freshrss")
    assert (await titles(rig, "stub"), await titles(rig, "article")) == (["Our status page"], ["Outage"])


@pytest.mark.parametrize("one_page", [True, False])
async def test_one_article_by_two_ways_is_stored_once_at_its_fullest(rig, feed, store, one_page):
    whole, abstract = "An LLM wrote this. " * 30 + "The end.", "We prove a bound. " * 30 + "It is tight."
    items = [
        ("News", "Tracked", whole, "https://www.news.example/a/?utm_source=rss#top"),
        ("Other", "TRACKED", whole, "http://NEWS.example/a"),
        ("Teasers", "Tracked", "An LLM wro […]", "https://news.example/a"),
        ("Teasers", "Teased", "An LLM wrote...", "https://podcast.example/"),
        ("News", "Teased", whole, "https://podcast.example"),
        ("Links", "A database bound", "Comments", "https://arxiv.org/abs/2401.01234v1"),
        ("cs.DB", "A database bound", f"New: {abstract}", "https://arxiv.org/pdf/2401.01234v2.pdf", "Research"),
        ("cs.DS", "A database bound", f"Cross: {abstract}", "https://arxiv.org/abs/2401.01234", "Research"),
        ("Blog", "Why I doubt it", "An LLM could.", "https://arxiv.org/abs/2401.01234"),
    ]
    for n, item in enumerate(items):
        feed.put(post(n, *item))
        if not one_page:
            await sync(store, "freshrss")
    await sync(store, "freshrss", "full")
    assert await stored(rig) == [items[n][1:3] for n in (0, 4, 6, 8)]
    before = await contents(rig)
    assert ((await sync(store, "freshrss", "full")).counts.ingested, await contents(rig)) == (0, before)


async def test_a_copy_is_kept_when_the_same_page_withdraws_its_original(rig, feed, store):
    feed.put(post(0, "News", "Story", "An LLM."))
    await sync(store, "freshrss")
    feed.put(post(0, "News", "Story", "Withdrawn."), post(1, "Other", "Story", "An LLM."))
    await sync(store, "freshrss")
    assert await stored(rig) == [("Story", "An LLM.")]


async def test_items_that_share_a_link_stay_apart_under_one_title_and_a_renamed_feed(rig, feed, store):
    def digest(n, text, feed_title):
        item = story(n, f"{RELEVANT} {text}", url=f"https://news.example/digest?utm_id={n}")
        return item | {"title": "Daily digest", "origin": {"streamId": "feed/1", "title": feed_title}}

    for n, (text, feed_title) in enumerate([("Mon", "Old"), ("Tue", "Old"), ("Wed", "New"), ("Wed", "New")]):
        feed.put(digest(n, text, feed_title))
        await sync(store, "freshrss")
    assert await rig.rows("SELECT right(text, 3) FROM enrich.kg_nodes ORDER BY id") == [("Mon",), ("Tue",), ("Wed",)]


async def test_an_edit_moves_an_article_between_tiers(rig, feed, store):
    feed.put(story(0, MARGINAL), story(1), story(2))
    await sync(store, "freshrss")
    feed.put(story(0), story(1, MARGINAL), story(2, "Withdrawn."))
    await sync(store, "freshrss")
    assert (await titles(rig, "article"), await titles(rig, "stub")) == (names([0]), names([1]))


@pytest.mark.parametrize(("novelty", "stubs"), [(0, []), (1, [1, 3])])
async def test_novelty_demotes_near_copies(rig, monkeypatch, feed, novelty, stubs):
    first, second = (made_up(FIRST_ID + n * SECOND)["summary"]["content"] for n in (20, 41))
    feed.put(story(0, first))
    async with open_graph(rig, monkeypatch, **feed.settings()) as store:
        await sync(store, "freshrss")
    feed.put(story(1, "From our wire. " + first), story(2, second), story(3, second + " Subscribe now."))
    async with open_graph(rig, monkeypatch, FRESHRSS_USE_NOVELTY=novelty) as store:
        assert (await sync(store, "freshrss")).counts.ingested == 3
        assert (await sync(store, "freshrss")).counts.ingested == 0
    assert await titles(rig, "stub") == names(stubs)


async def test_each_way_of_not_getting_in_is_named(rig, monkeypatch, feed, store):
    for _ in "at the login", "with a token":
        for status in 408, 429, 500, 522:

            async def down(request, status=status):
                return web.Response(status=status)

            feed.script = down
            with pytest.raises(Unavailable, match=f"answered {status}"):
                await run_page(store, drainers["freshrss"], "full", None)
        feed.script = None
        await sync(store, "freshrss")
    feed.token = "RENEWED"
    assert (await sync(store, "freshrss")).status == "completed"
    feed.enabled = False
    assert "API access is off" in (await sync(store, "freshrss")).error
    feed.enabled = True
    for settings, message in (
        ({"FRESHRSS_URL": feed.url + "/api/greader.php/", "FRESHRSS_API_PASSWORD": "web-password"}, "API password in"),
        ({"FRESHRSS_URL": feed.url + "/rss"}, "FRESHRSS_URL seems wrong"),
    ):
        async with open_graph(rig, monkeypatch, **settings) as other:
            assert message in (await sync(other, "freshrss")).error


def test_topics_match_whole_words_once(tmp_path):
    path = tmp_path / "topics.txt"
    path.write_text(
        "# mine\r\nheat pump, heat pumps: 3\r\n\r\nAI = 1\r\nC++\t2\r\ncafé: 0.5\r\n図書館: 1\r\nad: -9", "utf-16"
    )
    scores = {
        "Heat-pumps and a HEAT\npump": 3,
        "She said air is a chair, AIs too": 0,
        "AI's rise; AI, AI": 1,
        "in C++, not C": 2,
        "CAFE and cafeteria": 0.5,
        "新しい図書館とAIが": 2,
        "an ad for a heat pump": -6,
    }
    assert {text: load_topics(path).score(text) for text in scores} == scores
    for text, message in ("AI: 1\nsolar power\n", "Line 2 of KG_TOPICS"), ("# none\n", "has no topics"):
        path.write_text(text)
        with pytest.raises(EnrichError, match=message):
            load_topics(path)


def test_links_that_differ_in_what_matters_stay_apart():
    urls = "https://a.example/p?id=1", "https://a.example/p?id=2", "https://a.example/P?id=1", "https://a.example/#/p"
    assert len(set(map(link_key, urls))) == 4
    assert link_key("https://arxiv.org/abs/hep-th/9901001v2") == "arxiv:hep-th/9901001"
