"""Chunked drains, on a real fleet."""

import asyncio
import re

import pytest
from graph import attentive, contents, open_graph, settled, stopped, titles, watermark
from pooler import behind_pgbouncer, needs_pgbouncer
from rig import until

from enrich_fleet import EnrichError
from enrich_kg.drains.controls import cancel_drain, drain_status, resume_drain, start_drain
from enrich_kg.drains.sync import sync
from loadtest.graph.freshrss_server import FreshRSS
from loadtest.model_server import failure

# The numbers below 50. A file named after a fault, with a checkpoint in it, plants that fault at that page.
NUMBERS = """
from pathlib import Path
def planted(fault, checkpoint):
    file = Path(__file__).with_name(fault)
    return file.exists() and file.read_text() == str(checkpoint)

class Numbers:
    def __init__(self, store, mode):
        self.size = store.page_size
    async def poll(self, checkpoint):
        start = checkpoint or 0
        while planted("slow", start):
            await asyncio.sleep(0.05)
        if planted("broken", start):
            raise RuntimeError("the source is broken")
        items = [] if planted("empty", start) else list(range(start, min(start + self.size, 50)))
        return Page(items, start if planted("stuck", start) else start + self.size, start + self.size < 50)

async def ingest(store, items):
    if any(planted("bad", n) for n in items):
        raise ValueError("that is no number")
    counts = await add_documents(store, "src:numbers", [Document(str(n), str(n), "") for n in items])
    if planted("crash", items[0]):
        Path(__file__).with_name("crash").unlink()
        os._exit(1)
    return {"ingested": counts.ingested}

register_page_drainer(PageDrainer("numbers", Numbers, ingest))
"""


@pytest.fixture(autouse=True)
def _model(rig):
    rig.model.script = attentive


@pytest.fixture
async def store(rig, monkeypatch):
    async with open_graph(rig, monkeypatch, NUMBERS, KG_DRAIN_PAGE_SIZE=10) as store:
        await rig.sql("INSERT INTO enrich.kg_sources VALUES ('numbers', '0')")
        yield store


def plant(rig, fault, checkpoint):
    (rig.folder / fault).write_text(str(checkpoint))
    return (rig.folder / fault).unlink


async def start(store, source="numbers"):
    return (await sync(store, source, "full")).drain_id


def figures(drain):
    return drain.status, drain.pages_done, drain.items_seen, drain.items_ingested


async def test_11000_articles_drain_through_a_kill_with_the_model_down(rig, monkeypatch):
    async def down(call):
        return failure(503)

    rig.model.script = down
    async with FreshRSS(11_000) as feed, open_graph(rig, monkeypatch, **feed.settings()) as store:
        handle = await rig.cli("sync", "freshrss", "--mode", "full")
        drain_id = handle["drain_id"]
        assert re.fullmatch(r"freshrss-[0-9a-f]{8}", drain_id)
        assert (handle["status"], handle["page_size"]) == ("draining", 100)
        assert (handle["first_task"], handle["watch"]) == (
            f"connector_drain {drain_id}/1",
            f"enrich drain status {drain_id}",
        )
        (runner,) = rig.fleet()
        await until(lambda: rig.value("SELECT pages_done >= 55 FROM enrich.kg_drains"), 200)
        runner.kill()
        rig.scheduler.kill()
        assert await watermark(rig, "freshrss") is None
        rig.fleet()
        await stopped(store, drain_id)

        drain = await rig.cli("drain", "status", drain_id)
        assert [drain[name] for name in ("status", "pages_done", "items_seen")] == ["completed", 111, 11_000]
        assert (drain["items_ingested"], drain["page_jobs"]) == (3850, {"done": 111})
        assert await titles(rig, "article", "stub") == sorted(f"Story {n}" for n in range(11_000) if n % 20 < 7)
        await until(lambda: rig.value("SELECT count(*) = 0 FROM enrich.inbox"))
        jobs = await rig.rows("SELECT task, priority, count(*) FROM enrich.task_state GROUP BY 1, 2 ORDER BY 1")
        assert jobs == [("connector_drain", 3, 111), ("feed_ingest", 2, 1100), ("research_ingest", 2, 550)]

        before = await contents(rig)
        delta = await rig.cli("sync", "freshrss", "--mode", "delta")
        assert (delta["status"], delta["counts"]["ingested"], await contents(rig)) == ("completed", 0, before)
        assert delta["counts"]["items"] < 1000
        assert await rig.charged() == 0


async def test_racing_syncs_get_one_drain(rig, store):
    handles = await asyncio.gather(*(sync(store, "numbers", "full") for _ in range(8)))
    assert sorted(handle.status for handle in handles) == ["already_draining"] * 7 + ["draining"]
    assert len({(handle.drain_id, handle.first_task, handle.page_size) for handle in handles}) == 1
    assert await rig.value("SELECT count(*) FROM enrich.inbox") == 1
    assert (await rig.cli("sync", "numbers"))["status"] == "already_draining"
    with pytest.raises(EnrichError, match="No source 'number'; there are: numbers"):
        await sync(store, "number")


async def test_a_drain_without_a_page_job_has_stopped_and_no_delta_replaces_it(rig, store):
    first = (await start_drain(store, "numbers", "delta")).drain_id
    handle = await sync(store, "numbers", "full")
    assert (handle.drain_id, handle.mode, handle.status) == (first, "delta", "already_draining")
    await rig.sql("DELETE FROM enrich.inbox")  # as after a cancel and the pruner
    for status in "failed", "stopped_backstop":
        with pytest.raises(EnrichError, match=f"{first} is {status}. Resume or cancel"):
            await start_drain(store, "numbers", "delta")
        drain = await drain_status(store, first)
        assert (drain.status, bool(drain.finished_at)) == (status, True)
        assert (await resume_drain(store, first)).status == "draining"
        await rig.sql("UPDATE enrich.kg_drains SET status = 'stopped_backstop', finished_at = now()")
    assert await start(store) != first


async def test_s4_and_s5_a_dead_page_fails_the_drain_until_it_is_resumed_or_replayed(rig, store):
    faults = {"broken": "the source is broken", "empty": "gave an empty page", "stuck": "does not advance"}
    mend = [plant(rig, fault, 10 * page) for page, fault in enumerate(faults, 1)]
    plant(rig, "bad", 44)
    rig.fleet()
    drain_id = await start(store)
    for page, message in enumerate(faults.values(), 1):
        drain = await stopped(store, drain_id)
        assert (figures(drain), drain.page_jobs) == (("failed", page, 10 * page, 10 * page), {"dead": 1, "done": page})
        assert message in drain.error
        assert await watermark(rig, "numbers") == 0
        mend[page - 1]()
        if page == 1:
            await rig.depth_reaches("enrich.connector_drain.dlq", 1)
            await rig.cli("dlq", "replay", "connector_drain")
        else:
            await resume_drain(store, drain_id)
    drain = await stopped(store, drain_id)
    assert (figures(drain), await watermark(rig, "numbers")) == (("completed", 5, 50, 49), 50)
    assert drain.counts.problems == ["44: ValueError('that is no number')"]


async def test_s5_a_page_that_runs_twice_counts_once_and_the_chain_does_not_fork(rig, store):
    plant(rig, "crash", 10)  # after the page's writes, and before its commit
    go_on = plant(rig, "slow", 30)
    (runner,) = rig.fleet(LEASE_S=3)
    drain_id = await start(store)
    assert await runner.exit_code() == 1
    assert (len(await titles(rig, "document")), (await drain_status(store, drain_id)).pages_done) == (20, 1)
    rig.start("runner")
    await until(lambda: rig.ledger("1", f"target_key = '{drain_id}/4' AND state = 'running'"))
    # A finished page again, and the running one a second time, side by side, under another spelling of its key.
    await store.fleet.enqueue("connector_drain", [f"{drain_id}/2", f"{drain_id}/04"])
    await until(lambda: rig.ledger("1", f"target_key = '{drain_id}/04' AND state = 'running'"))
    go_on()
    drain = await stopped(store, drain_id)
    assert figures(drain)[:3] == ("completed", 5, 50)
    assert drain.items_ingested in (40, 50)  # the other spelling may have found the page's items already written
    assert await rig.ledger("state", f"target_key = '{drain_id}/2'") == [("skipped",)]
    assert (
        await rig.value("SELECT result ->> 'ingested' FROM enrich.results WHERE target_key = $1", f"{drain_id}/2")
        == "10"
    )


async def test_the_backstop_and_a_cancel_keep_the_watermark(rig, monkeypatch, store):
    async with open_graph(rig, monkeypatch, NUMBERS, KG_DRAIN_MAX_PAGES=2) as store:
        rig.fleet()
        first = await start(store)
        assert figures(await stopped(store, first)) == ("stopped_backstop", 2, 20, 20)
        go_on = plant(rig, "slow", 30)
        assert (await rig.cli("drain", "resume", first))["status"] == "draining"
        await until(lambda: rig.ledger("1", f"target_key = '{first}/4' AND state = 'running'"))
        assert "cancelled" in (await rig.run("drain", "cancel", first)).out
        go_on()
        await until(lambda: rig.ledger("1", f"target_key = '{first}/4' AND state = 'done'"))
        assert figures(await drain_status(store, first)) == ("cancelled", 3, 30, 30)
        with pytest.raises(EnrichError, match="is cancelled"):
            await resume_drain(store, first)

        second = await start(store)
        await stopped(store, second)
        third = await start(store)
        assert (await drain_status(store, second)).status == "cancelled"
        await cancel_drain(store, third)
        ran = await rig.run("sync", "all", "--mode", "full")
        assert (ran.code, "KG_DRAIN_MAX_PAGES" in ran.err, await watermark(rig, "numbers")) == (1, True, 0)


async def test_schedules_run_deltas_and_a_long_one_goes_on_as_a_drain(rig, monkeypatch):
    app = NUMBERS + "enrich_kg.drains.sync._JOB_BUDGET_S = 0"
    async with (
        FreshRSS(7) as feed,
        open_graph(rig, monkeypatch, app, **feed.settings(), KG_DRAIN_PAGE_SIZE=10) as store,
    ):
        rig.fleet(KG_SYNC_INTERVAL_S=0.5)
        await until(lambda: rig.value("SELECT count(watermark) = 2 FROM enrich.kg_sources"))
        assert len(await titles(rig, "document", "article", "stub")) == 57
        assert await rig.rows("SELECT source, mode, pages_done FROM enrich.kg_drains") == [("numbers", "delta", 4)]
        # This process has no drainer for the numbers, so a runner does their delta.
        await rig.sql("INSERT INTO enrich.kg_sources VALUES ('retired')")
        with pytest.raises(EnrichError, match="Neither this process nor the runners"):
            await sync(store, "retired")
        results = (await sync(store, "all")).results
        assert [(r.source, r.status, r.counts.ingested) for r in results] == [
            ("freshrss", "completed", 0),
            ("numbers", "completed", 0),
        ]


@needs_pgbouncer
async def test_the_graph_works_through_pgbouncer_in_transaction_mode(rig, monkeypatch):
    rig.set(KG_SHARDS=4, KG_INGEST_SHARD_FANOUT=1)
    with behind_pgbouncer(rig):
        async with FreshRSS(250) as feed, open_graph(rig, monkeypatch, **feed.settings(), EMBED_MODEL="e") as store:
            rig.fleet()
            assert figures(await stopped(store, await start(store, "freshrss"))) == ("completed", 3, 250, 91)
            await settled(rig)
            assert len((await rig.cli("kg", "query", "anything", "--by", "meaning"))["hits"]) == 10
    assert await rig.rows("SELECT count(DISTINCT shard), count(pending) FROM enrich.kg_nodes") == [(4, 0)]
    assert await rig.value("SELECT count(*) FROM enrich.attempts") == 0
