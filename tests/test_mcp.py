"""`enrich mcp`, called by the official client."""

from graph import attentive, open_graph, settled, stopped
from mcp import Client, StdioServerParameters, stdio_client

from loadtest.graph.freshrss_server import FreshRSS
from loadtest.processes import COMMAND


async def test_a_real_client_calls_every_tool(rig, monkeypatch):
    rig.model.script = attentive
    home = rig.folder / "started here"
    (home / ".private").mkdir(parents=True)
    (home / "note.md").write_text("Otter eats Crab.")
    (home / "link.md").symlink_to(rig.folder / "outside.md")
    refused = {"../outside.md": "is outside", "link.md": "is outside", ".env": "hidden", ".private/a.md": "hidden"}
    refused |= {"id_key": "known kinds"}
    for name in refused:
        (home / name).write_text("Key opens Door.")
    called = set()

    async def call(tool, fails=False, **arguments):
        called.add(tool)
        result = await client.call_tool(tool, arguments)
        assert result.is_error == fails, result.content
        if fails:
            return result.content[0].text
        answer = result.structured_content
        return answer["result"] if list(answer) == ["result"] else answer  # the SDK wraps a union

    async with FreshRSS(120) as feed, open_graph(rig, monkeypatch, **feed.settings(), KG_SYNC_INTERVAL_S=900) as store:
        rig.fleet()
        env = rig._env({"ENRICH_APP": ""})
        server = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "mcp"], env=env, cwd=home)
        with (rig.folder / "mcp.log").open("w") as log:
            async with Client(stdio_client(server, log)) as client:
                tools = (await client.list_tools()).tools
                assert {t.name for t in tools if not t.annotations.read_only_hint} == {"source_sync", "graph_ingest"}

                drain_id = (await call("source_sync", source="freshrss", mode="full"))["drain_id"]
                await stopped(store, drain_id)
                assert (await call("source_drain", action="status", drain_id=drain_id))["items_seen"] == 120
                assert [source["name"] for source in (await call("source_drain"))["sources"]] == ["freshrss"]
                assert (await call("source_sync", source="all"))["counts"]["ingested"] == 0
                assert (await call("graph_ingest", target=str(home / "note.md")))["counts"]["ingested"] == 1
                for target, reason in (refused | {".private": "hidden", "..": "outside"}).items():
                    assert reason in await call("graph_ingest", fails=True, target=target)
                assert "outside" in await call("graph_ingest", fails=True, target="..", code=True)
                await settled(rig)
                hits = (await call("graph_query", text="otter", by="neighbours", kind="concept"))["hits"]
                assert [(hit["relation"], hit["title"]) for hit in hits] == [("eats", "Crab")]
                assert [graph["name"] for graph in (await call("graph_list"))["graphs"]] == [
                    "src:files",
                    "src:freshrss",
                ]
                groups = (await call("graph_ingest", action="profile", group_by="task"))["groups"]
                assert {group["name"] for group in groups} >= {"ingest", "sync"}

                assert "kg_query" in [task["name"] for task in (await call("fleet_status"))["tasks"]]
                assert (await call("fleet_why", task="connector_drain", key=f"{drain_id}/1"))["answer"] == "done"
                assert (await call("fleet_dead_rows"))["groups"] == []
                assert (await call("fleet_profile", since="1h"))["group_by"] == "lane"
                assert [s["name"] for s in (await call("fleet_schedules"))["schedules"]] == [
                    "connector_sync",
                    "feed_sweep",
                ]

                assert "No source 'rss'" in await call("source_sync", fails=True, source="rss")
                assert "needs a drain_id" in await call("source_drain", fails=True, action="status")
                assert "1 to 2,000" in await call("graph_query", fails=True, text=" ")
                assert called == {tool.name for tool in tools}
    assert "Traceback" not in (rig.folder / "mcp.log").read_text()
