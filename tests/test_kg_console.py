"""The graph in the REST API and on the panel."""

import pytest
from aiohttp import web
from console import client, start_console
from graph import attentive, open_graph, settled, stopped
from playwright.async_api import expect
from test_panel import CHROMIUM, PHONE, browser, button, cell, fits, page, row  # noqa: F401

from loadtest.graph.freshrss_server import FreshRSS


async def test_every_graph_action_over_rest(rig, monkeypatch):
    rig.model.script = attentive
    shared = rig.folder / "shared"
    shared.mkdir()
    (shared / "note.txt").write_text("Crab eats Algae.")
    (rig.folder / "private.txt").write_text("private")
    (shared / "link.txt").symlink_to(rig.folder / "private.txt")

    async def call(path, body=None, status=200):
        reply = await (api.get(f"/api{path}") if body is None else api.post(f"/api{path}", json=body))
        assert reply.status_code == status, reply.text
        return reply.json()

    await rig.cli("migrate", ENRICH_APP="")
    async with FreshRSS(30) as feed, client(await start_console(rig, **feed.settings(), KG_INGEST_ROOTS=shared)) as api:
        assert "enrich_kg.install" in (await call("/sources", status=404))["error"]["message"]
        async with open_graph(rig, monkeypatch, **feed.settings()) as store:
            first = (await call("/sources/freshrss/sync", {"mode": "full"}))["drain_id"]
            assert (await call(f"/drains/{first}/cancel", {}))["status"] == "cancelled"
            await call(f"/drains/{first}/resume", {}, 400)
            second = (await call("/sources/freshrss/sync", {"mode": "full"}))["drain_id"]
            rig.fleet()
            await stopped(store, second)
        assert (await call(f"/drains/{second}"))["items_seen"] == 30
        assert (await call("/sources"))["sources"][0]["latest_drain"]["drain_id"] == second
        assert (await call("/sources/all/sync", {}))["status"] == "completed"
        await call("/drains/none", status=404)
        await call("/sources/none/sync", {}, 404)

        await call("/kg/ingest", {"name": "otters.HTML", "text": "<p>Otter eats Crab."})
        await call("/kg/ingest", {"target": str(shared)})
        for path in rig.folder / "private.txt", shared / "../private.txt", shared / "link.txt":
            await call("/kg/ingest", {"target": str(path)}, 403)
        await call("/kg/ingest", {"text": "no name"}, 422)
        await settled(rig)
        hits = (await call("/kg/query", {"text": "crab", "by": "neighbours", "kind": "concept"}))["hits"]
        assert [hit["title"] for hit in hits] == ["Algae", "Otter"]
        assert (await call("/kg"))["graphs"][0]["nodes"] == {"chunk": 2, "concept": 3, "document": 2}
        await call("/kg/query", {"text": "crab", "limit": 0}, 422)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
async def test_the_panel_starts_and_resumes_a_drain(rig, monkeypatch, page):  # noqa: F811
    async def second_page_fails(request):
        return web.Response(text="<b>oops</b>", status=404) if "c" in request.query else None

    rig.model.script = attentive
    async with FreshRSS(150) as feed, open_graph(rig, monkeypatch, **feed.settings()):
        feed.script = second_page_fails
        rig.fleet()
        await page.goto(await start_console(rig))
        source = row(page, "drains", "freshrss")
        await button(source, "Drain freshrss").click()
        await button(page.get_by_role("dialog"), "Drain").click()
        await expect(cell(source, "Status")).to_have_text("failed")
        await expect(source).to_contain_text("answered 404")
        await page.set_viewport_size(PHONE)
        assert await fits(page)
        feed.script = None
        await button(source, "Resume freshrss").click()
        await expect(cell(source, "Status")).to_have_text("completed")
        await expect(cell(source, "Seen")).to_have_text("150")
