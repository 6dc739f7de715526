"""The graph store: batches, shards, fan-out and its schema."""

import ast
import asyncio
from dataclasses import replace
from pathlib import Path

import asyncpg
import httpx
import pytest
from graph import contents, open_graph
from hypothesis import given
from hypothesis import strategies as st
from rig import until

import enrich_fleet
import enrich_kg
from enrich_fleet import EnrichError, Unavailable, storable
from enrich_kg import Batch, Document, Edge, Node, add_documents, schema
from enrich_kg.routing import fnv1a, part_for, shard_of, whole
from enrich_kg.search import list_graphs
from enrich_kg.settings import default_shards, load_settings
from enrich_kg.text import ID_BYTES, stored_id
from loadtest.graph.shards import graph_on
from loadtest.graph.wire import CountingLink

FOUR = [graph_on(shard, 4) for shard in range(4)]


@pytest.fixture
async def store(rig, monkeypatch):
    async with open_graph(rig, monkeypatch, KG_SHARDS=4) as store:
        yield store


async def sizes(rig):
    return [await rig.value(f"SELECT count(*) FROM enrich.kg_nodes_{shard}") for shard in range(4)]


def notes(*ids):
    return Batch([Node(name, "note") for name in ids])


def test_the_graph_imports_only_public_names():
    trees = [ast.parse(path.read_text()) for path in Path(enrich_kg.__file__).parent.rglob("*.py")]
    imports = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and "fleet" in n.module]
    assert {node.module for node in imports} == {"enrich_fleet"}
    assert {alias.name for node in imports for alias in node.names} <= set(enrich_fleet.__all__)


def test_routing_is_fnv1a_and_spreads_only_sources():
    assert [fnv1a(text) for text in ("", "a", "foobar")] == [0x811C9DC5, 0xE40C292C, 0xBF9CF968]
    assert shard_of("foobar", 7) == 0xBF9CF968 % 7
    assert {part_for("src:news", str(n), 4) for n in range(50)} == {f"src:news#{n}" for n in range(4)}
    assert [part_for(graph, "key", 4) for graph in ("code:app", "tenant:acme")] == ["code:app", "tenant:acme"]
    for name in "", "two words", "code:app#1", "src:a#b", "x" * 101:
        with pytest.raises(EnrichError, match="A graph's name"):
            whole(name)


@given(st.text(st.characters(), max_size=30), st.sampled_from(["", "\0", "\ud800", "é" * 400]))
def test_any_key_can_be_stored_and_stays_distinct(text, odd):
    stored = stored_id(odd + text)
    assert storable(stored) == stored == stored_id(stored)
    assert len(stored.encode()) <= ID_BYTES
    assert stored != stored_id(odd + text + "x")


@pytest.mark.parametrize(("cpus", "shards"), [(None, 1), (1, 1), (3, 1), (8, 4), (64, 8)])
def test_the_default_number_of_shards(monkeypatch, cpus, shards):
    monkeypatch.setattr("os.cpu_count", lambda: cpus)
    assert default_shards() == shards


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KG_SHARDS", "0"),
        ("KG_CHUNKED_DRAIN", "maybe"),
        ("KG_URL_ALLOW", "intranet"),
        ("FRESHRSS_URL", "http://a:pw@b"),
    ],
)
def test_a_bad_setting_is_named_and_not_quoted(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(EnrichError, match=f"{name} must be") as raised:
        load_settings()
    assert "pw" not in str(raised.value)


async def test_each_batch_call_is_one_round_trip(rig, monkeypatch):
    async with CountingLink(rig.database_url) as link, open_graph(rig, monkeypatch, DATABASE_URL=link.url) as store:
        for size in 1, 500:  # the first time, the statements are prepared
            ids = [f"{size}-{n}" for n in range(size)]
            nodes = [Node(key, "note", text=key, aliases=[f"also {key}"], pending="document") for key in ids]
            before = link.round_trips
            assert await store.batch_update("g", Batch(nodes, [Edge(key, "cites", ids[0]) for key in ids])) == size
            assert len(await store.has_batch("g", [*ids, "also 1-0", "absent"])) == size + 1
            assert (await store.properties_batch("g", ids))[ids[-1]].text == ids[-1]
        assert link.round_trips - before == 3
        assert await store.has_batch("other", ids) == {}


async def test_changed_content_replaces_what_it_produced_and_nothing_else(rig, store):
    def document(name, text, *concepts):
        nodes = [Node(name, "document", text=text, aliases=[text]), Node(f"{name}/{text}", "chunk", owner=name)]
        nodes += [Node(concept, "concept", shared=True) for concept in concepts]
        return Batch(nodes, [Edge(name, "mentions", concept) for concept in concepts])

    await store.batch_update("g", document("a", "old", "both", "only-a"))
    await store.batch_update("g", document("b", "other", "both"))
    before = await contents(rig)
    assert await store.batch_update("g", document("a", "old", "both", "only-a")) == 0
    assert (await contents(rig))[:3] == before[:3]

    await store.batch_update("g", document("a", "new", "fresh"))
    keys = "a", "a/old", "a/new", "old", "new", "b/other", "both", "only-a", "fresh"
    assert set(await store.has_batch("g", keys)) == {"a", "a/new", "new", "b/other", "both", "fresh"}
    assert await rig.rows("SELECT source, target FROM enrich.kg_edges ORDER BY 1") == [("a", "fresh"), ("b", "both")]

    assert await store.batch_update("g", replace(notes("late"), expect={"a": "an older hash"})) is None
    await store.batch_update("g", Batch(remove=["a", "b"]))
    assert await sizes(rig) == [0, 0, 0, 0]


async def test_odd_text_is_stored(store):
    key = "https://example.org/" + "é" * 5000 + "\0"
    node = Node(
        key, "note", "'; DROP TABLE--\0", "half \ud83d " + "word " * 400_000, {"k\0": ["\udc00"]}, aliases=[key]
    )
    await store.batch_update("g", Batch([node, node], [Edge(key, "r" * 500, key + "x")]))
    found = (await store.properties_batch("g", [key]))[key]
    assert (found.title, found.properties) == ("'; DROP TABLE--\ufffd", {"k\ufffd": ["\ufffd"]})


async def test_four_graphs_touch_four_shards_and_one_touches_one(rig, store):
    await store.batch_update(FOUR[2], notes(*"abcdefgh"))
    assert await sizes(rig) == [0, 0, 8, 0]
    written = await store.multi_graph_batch_update({graph: notes("x") for graph in FOUR})
    assert (written.committed, written.failed) == (dict.fromkeys(FOUR, 1), {})
    assert await sizes(rig) == [1, 1, 9, 1]


async def test_a_blocked_shard_leaves_three_committing(rig, store):
    other_writer = await rig.connect()
    async with other_writer.transaction():
        await other_writer.execute(
            "SELECT enrich.kg_write($1, 1::smallint, 4, NULL, $2)", FOUR[1], notes("w").to_json(None)
        )
        # More of them than the process has connections.
        queued = asyncio.gather(*(store.batch_update(FOUR[1], notes(str(n))) for n in range(20)))
        spread = asyncio.create_task(store.multi_graph_batch_update({graph: notes("x") for graph in FOUR}))
        await until(lambda: rig.value("SELECT count(*) >= 3 FROM enrich.kg_nodes"))
        await until(
            lambda: rig.value(
                "SELECT count(*) FROM pg_locks WHERE $1 = ANY (pg_blocking_pids(pid))", other_writer.get_server_pid()
            )
        )
        assert await sizes(rig) == [1, 0, 1, 1]
    await asyncio.gather(queued, spread, other_writer.close())
    assert await sizes(rig) == [1, 22, 1, 1]


async def test_a_failing_graph_is_rolled_back_whole_and_the_others_commit(rig, store):
    spoiled = Batch([Node("good", "note"), Node("bad", "note", pending="no-such-task")])
    written = await store.multi_graph_batch_update({FOUR[0]: notes("x"), FOUR[1]: spoiled, FOUR[3]: notes("x")})
    assert written.committed == {FOUR[0]: 1, FOUR[3]: 1}
    assert isinstance(written.failed[FOUR[1]], asyncpg.InvalidParameterValueError)
    assert await sizes(rig) == [1, 0, 0, 1]


async def test_switching_fan_out_on_and_off_duplicates_nothing(rig, store):
    def documents(count, text="text"):
        return [Document(f"d{n}", "title", text) for n in range(count)]

    fanned = replace(store, settings=store.settings.model_copy(update={"kg_ingest_shard_fanout": True}))
    await add_documents(store, "src:news", documents(10))
    assert (await add_documents(fanned, "src:news", documents(50))).ingested == 40
    assert (await add_documents(fanned, "src:news", documents(50, "edited"))).ingested == 50
    assert (await add_documents(store, "src:news", documents(50, "again"))).ingested == 50
    await add_documents(fanned, "tenant:acme", documents(50))
    parts = [row[0] for row in await rig.rows("SELECT DISTINCT graph FROM enrich.kg_nodes ORDER BY 1")]
    assert parts == ["src:news", *(f"src:news#{n}" for n in range(4)), "tenant:acme"]
    assert sum(await sizes(rig)) == 100
    news, tenant = (await list_graphs(store)).graphs
    assert (news.nodes, news.shards, len(tenant.shards)) == ({"document": 50}, [0, 1, 2, 3], 1)


async def test_a_full_or_read_only_database_is_an_outage(rig, store):
    await rig.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE USING ERRCODE = TG_ARGV[0], MESSAGE = TG_ARGV[0]; END $$"
    )
    for code in "disk_full", "read_only_sql_transaction":
        for table in "kg_nodes", "inbox":
            await rig.sql(
                f"CREATE OR REPLACE TRIGGER t BEFORE INSERT ON enrich.{table} EXECUTE FUNCTION refuse({code})"
            )
        for write in store.batch_update("g", notes("x")), store.enqueue("embed_backfill", "all"):
            with pytest.raises(Unavailable, match=code) as raised:
                await write
            assert isinstance(raised.value, EnrichError)  # which commands show as one line


async def test_shards_can_change_only_while_the_graph_is_empty(rig, monkeypatch):
    async with open_graph(rig, monkeypatch, KG_SHARDS=2) as early, open_graph(rig, monkeypatch, KG_SHARDS=5) as store:
        with pytest.raises(asyncpg.PostgresError, match="KG_SHARDS was changed"):
            await early.batch_update("g", notes("x"))
        await store.batch_update("g", notes("x"))
    with pytest.raises(EnrichError, match="KG_SHARDS is 3, but the graph already holds data in 5"):
        async with open_graph(rig, monkeypatch, KG_SHARDS=3):
            pass
    async with open_graph(rig, monkeypatch, KG_SHARDS="") as store:
        assert (store.shards, store.fleet.shard_writers, list(await store.has_batch("g", "x"))) == (5, 5, ["x"])


async def test_a_later_migration_runs_once_and_keeps_the_data(rig, monkeypatch, store):
    await store.batch_update("g", notes("x"))
    later = schema.migrations() | {9000: "ALTER TABLE enrich.kg_nodes ADD later int"}
    monkeypatch.setattr(schema, "migrations", lambda: later)
    for _ in range(2):
        async with open_graph(rig, monkeypatch):
            assert await rig.rows("SELECT id, later FROM enrich.kg_nodes") == [("x", None)]


async def test_only_pgvector_needs_a_superuser_and_only_for_embeddings(rig, monkeypatch):
    url = httpx.URL(rig.database_url)
    role = url.path[1:]
    await rig.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'humble-password'; CREATE SCHEMA enrich AUTHORIZATION {role}")
    rig.set(DATABASE_URL=f"postgresql://{role}:humble-password@{url.host}:{url.port}/{role}")
    async with open_graph(rig, monkeypatch) as store:
        assert await store.batch_update("g", notes("x")) == 1
    with pytest.raises(EnrichError, match=r"Have a superuser run .*CREATE EXTENSION vector"):
        async with open_graph(rig, monkeypatch, EMBED_MODEL="embed"):
            pass
    await rig.sql("CREATE EXTENSION vector")
    async with open_graph(rig, monkeypatch) as store:
        await store.batch_update("g", Batch([Node("y", "note", embedding=[1, 0])]))
        assert [row["id"] for row in await store.fetch("search_meaning", [1, 1], None, None, 5, "embed")] == ["y"]
