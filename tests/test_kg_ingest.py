"""Ingest and queries: documents, folders and repositories."""

import asyncio
import os
import shutil
import unicodedata

import pytest
from graph import attentive, contents, open_graph, settled, titles
from rig import until

from enrich_fleet import EnrichError
from enrich_kg import Batch, Node
from enrich_kg.drains.sync import sync
from enrich_kg.ingest.chunks import split
from enrich_kg.ingest.extraction import Extraction, normalise
from enrich_kg.ingest.files import DOCUMENT_BYTES
from enrich_kg.ingest.submit import ingest, ingest_text
from enrich_kg.search import Query, query
from loadtest.graph.freshrss_server import FIRST_ID, FreshRSS, entry
from loadtest.model_server import completion, failure

NOTE = "# Café Zoë\n\nThe crème costs 4 €.\nIt is “good”.\n"
PAGE = "<title>Café Zoë</title><nav>Home</nav><p>The cr<b>è</b>me costs 4&nbsp;€.<script>x()</script><p>It is “good”."


async def ask(store, text, by="text", **options):
    return (await query(store, Query(text=text, by=by, **options), 90)).hits


async def relations(rig):
    return await rig.rows(
        "SELECT source, relation, target FROM enrich.kg_edges WHERE source LIKE 'concept:%' ORDER BY 1"
    )


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


async def test_planted_concepts_relations_and_vectors_are_in_the_graph(rig, monkeypatch):
    rig.model.script = attentive
    filler = "and so on, and on. " * 70 + "\n\n"
    files = {
        "otters.md": f"Sea Otter eats Urchin.\n\n{filler * 2}The Urchin feeds on Kelp.",
        "a/etna.TXT": "Etna Volcano is in Sicilià.",
    }
    notes = write(rig.folder / "notes", files)
    async with FreshRSS() as feed, open_graph(rig, monkeypatch, **feed.settings(), EMBED_MODEL="embed") as store:
        feed.put(
            entry(FIRST_ID, "machine learning", "<p>Sea Otter eats Urchin.</p>", ""),
            entry(FIRST_ID + 1, "a paper", "<p>Spruce improves Violin Tone.</p>", "", "Research"),
            entry(FIRST_ID + 2, "a database of violins", "", ""),
        )
        assert (await rig.cli("kg", "ingest", notes))["counts"]["ingested"] == 2
        shutil.move(notes, rig.folder / "elsewhere")  # runners need not see the files
        await sync(store, "freshrss")
        await store.fleet.enqueue("embed_backfill", "all")
        rig.fleet()
        await settled(rig)

        assert await relations(rig) == [
            ("concept:etna volcano", "is_in", "concept:sicilia"),
            *[("concept:sea otter", "eats", "concept:urchin")] * 2,
            ("concept:spruce", "improves", "concept:violin tone"),
            ("concept:urchin", "feeds_on", "concept:kelp"),
        ]
        vectors = dict(
            await rig.rows("SELECT id, embedding FROM enrich.kg_nodes WHERE kind IN ('concept', 'chunk', 'stub')")
        )
        assert None not in vectors.values()
        assert vectors["concept:etna volcano"] == pytest.approx([0, 1, 0, 0.1])
        assert await rig.value("SELECT count(pending) FROM enrich.kg_nodes") == 0
        groups = (await rig.cli("profile", "--group-by", "task"))["groups"]
        assert "ingest" in [group["name"] for group in groups]

        assert [hit.title for hit in await ask(store, "lava", "meaning", kind="document")] == ["etna", "otters"]
        assert (await ask(store, "fiddle", "meaning", kind="stub"))[0].title == "a database of violins"
        assert {hit.id for hit in await ask(store, "sicilia")} == {"concept:sicilia", f"file:{notes}/a/etna.TXT"}
        (hit,) = await ask(store, "what might be feeding on kelp forests?", graph="src:files", kind="document")
        assert (hit.title, "Urchin feeds on Kelp" in hit.excerpt) == ("otters", True)
        for nothing in "the", "'); --", '"kelp forest"', "\\ & | ! :*":
            assert await ask(store, nothing) == []
        around = (await rig.cli("kg", "query", "The URCHIN", "--by", "neighbours", "--graph", "src:files"))["hits"]
        edges = {(hit["direction"], hit["relation"], hit["title"]) for hit in around}
        assert edges == {("in", "eats", "Sea Otter"), ("out", "feeds_on", "Kelp"), ("in", "mentions", "otters")}
        with pytest.raises(EnrichError, match="No node or concept 'walrus'"):
            await ask(store, "walrus", "neighbours")

        shutil.move(rig.folder / "elsewhere", notes)
        calls, before = len(rig.prompts()), await contents(rig)
        assert (await ingest(store, str(notes))).counts.skipped_unchanged == 2
        assert (len(rig.prompts()), await contents(rig)) == (calls, before)
        await ingest(store, str(write(notes, {"otters.md": "Sea Otter eats Crab."})))
        await settled(rig)
        concepts = await rig.rows(
            "SELECT title FROM enrich.kg_nodes WHERE kind = 'concept' AND graph = 'src:files' ORDER BY 1"
        )
        assert concepts == [("Crab",), ("Etna Volcano",), ("Sea Otter",), ("Sicilià",)]

    await rig.processes[-1].stop()  # which saves its profile
    stages = {
        group["name"]: set(group["stages"]) for group in (await rig.cli("profile", "--group-by", "task"))["groups"]
    }
    for task in "document", "feed_ingest", "research_ingest":
        assert stages[task] == {"read", "extract", "embed", "write"}


async def test_search_by_text_reads_dashes_and_unspaced_scripts_as_people_mean_them(rig, monkeypatch):
    texts = {"a": "Postgres - an indexing guide", "b": "Postgres backups", "c": "新しい図書館でAIが動く"}
    expected = {
        "Postgres - indexing": "a",
        "backups - how are they made?": "b",
        "postgres -indexing": "b",
        "-indexing guide": "",
        "図書館": "c",
        '"書図"': "",
        "AI": "c",
    }
    async with open_graph(rig, monkeypatch) as store:
        await store.batch_update("g", Batch([Node(name, "note", text=text) for name, text in texts.items()]))
        rig.fleet()
        assert {text: "".join(hit.id for hit in await ask(store, text)) for text in expected} == expected


async def test_a_long_document_keeps_its_answers_through_faults_and_an_edit_wins(rig, monkeypatch):
    faults = {"outage": 1}

    async def script(call):
        if "Part9 " in call.prompt and faults.pop("outage", None):
            return failure(503)
        if "Part2 " in call.prompt and "mended" not in faults:
            return completion(call, "no JSON")
        if "Old " in call.prompt:
            await ingest_text(store, "edited", "New replaces Past.")
            await until(lambda: rig.value("SELECT count(*) = 0 FROM enrich.inbox"))
        return await attentive(call)

    rig.model.script = script
    async with open_graph(rig, monkeypatch, KG_CHUNK_CHARS=200) as store:
        await ingest_text(store, "book", "\n\n".join(f"Part{n} is in Book. " + "la " * 50 for n in range(14)))
        await ingest_text(store, "edited", "Old replaces Nothing.")
        rig.fleet()
        await settled(rig)
        assert await rig.ledger("cause", "state = 'dead'") == [("invalid_answer",)]
        assert len(await titles(rig, "chunk")) == 13 + 1
        faults["mended"] = True
        await rig.cli("dlq", "replay", "document")
        await settled(rig)
        with pytest.raises(EnrichError, match="needs EMBED_MODEL"):
            await ask(store, "book", "meaning")
    assert await titles(rig, "concept") == sorted(["Book", "New", "Past", *(f"Part{n}" for n in range(14))])
    asked = [sum(f"Part{n} " in prompt for prompt in rig.prompts()) for n in range(8) if n != 2]
    assert (asked, await rig.value("SELECT count(pending) FROM enrich.kg_nodes")) == ([1] * 7, 0)


async def test_text_can_be_searched_while_the_model_is_down_and_vectors_follow(rig, monkeypatch):
    async def embeddings_are_down(call):
        return failure(503) if "input" in call.body else await attentive(call)

    rig.model.script = embeddings_are_down
    async with open_graph(rig, monkeypatch, EMBED_MODEL="embed") as store:
        await ingest_text(store, "note", "Otter eats Crab.")
        rig.fleet()
        await until(lambda: rig.value("SELECT count(*) FROM enrich.holds WHERE kind = 'outage'"))
        by_meaning = asyncio.create_task(ask(store, "otter", "meaning"))
        await until(lambda: rig.ledger("1", "task = 'kg_query' AND started_at IS NOT NULL"))
        assert [hit.title for hit in await ask(store, "crab", kind="document")] == ["note"]
        rig.model.script = attentive
        await by_meaning
        await settled(rig)
    assert await rig.rows("SELECT count(embedding), count(pending) FROM enrich.kg_nodes") == [(3, 0)]
    assert (sum("messages" in call.body for call in rig.model.calls), await rig.charged()) == (1, 0)


async def test_a_document_past_the_time_budget_goes_on_in_new_jobs(rig, monkeypatch):
    rig.model.script = attentive
    async with open_graph(rig, monkeypatch, "enrich_kg.ingest.pipeline._BUDGET_S = 0", KG_CHUNK_CHARS=200) as store:
        book = "\n\n".join(f"Part{n} is in Book. " + "la " * 50 for n in range(14))
        await ingest_text(store, "book", book)
        await rig.cli("cancel", "document")
        assert (await ingest_text(store, "book", book)).counts.skipped_unchanged == 1  # and yet queued again
        rig.fleet()
        await settled(rig)
    assert (len(await titles(rig, "chunk")), len(rig.prompts()), await rig.states()) == (14, 14, {"done": 1})


async def test_chunks_and_texts_that_always_fail_hold_up_no_others(rig, monkeypatch):
    async def script(call):
        if "input" in call.body:
            refused = any(len(text) > 100 or "Taboo" in text for text in call.body["input"])
        elif "Part1 " in call.prompt:
            return completion(call, "no JSON")
        else:
            refused = "Part5 " in call.prompt
        return failure(400, "maximum context length exceeded") if refused else await attentive(call)

    rig.model.script = script
    app = "enrich_kg.ingest.pipeline._BUDGET_S = 0"
    async with open_graph(rig, monkeypatch, app, KG_CHUNK_CHARS=200, EMBED_MODEL="embed") as store:
        parts = (f"Part{n} is in {'Taboo' if n == 9 else 'Book'}. " + "la " * 50 for n in range(14))
        await ingest_text(store, "book", "\n\n".join(parts))
        texts = {"short": "otter", "long": "otter " * 100, "taboo": "Taboo"}
        await store.batch_update("g", Batch([Node(name, "note", name, text) for name, text in texts.items()]))
        await store.fleet.enqueue("embed_backfill", "all")
        rig.fleet()
        await settled(rig)
    assert await rig.ledger("task, state, cause") == [
        ("document", "dead", "context_overflow"),
        ("embed_backfill", "done", None),
    ]
    assert (len(await titles(rig, "chunk")), await rig.charged()) == (12, 1)
    without = "SELECT id, embed_model FROM enrich.kg_nodes WHERE embedding IS NULL AND kind <> 'document' ORDER BY 1"
    assert await rig.rows(without) == [("chunk:9:text:book", None), ("concept:taboo", None), ("taboo", None)]


async def test_an_outage_stops_a_document_at_once_and_an_earlier_bad_answer_is_not_charged(rig, monkeypatch):
    async def script(call):
        if "Part0 " in call.prompt:
            return completion(call, "no JSON")
        return await attentive(call) if any(f"Part{n} " in call.prompt for n in (1, 2, 3)) else failure(503)

    rig.model.script = script
    async with open_graph(rig, monkeypatch, KG_CHUNK_CHARS=200) as store:
        await ingest_text(store, "book", "\n\n".join(f"Part{n} is in Book. " + "la " * 50 for n in range(14)))
        rig.fleet()
        await until(lambda: rig.ledger("1", "started_at IS NOT NULL AND state <> 'running'"))
    assert (len(await titles(rig, "chunk")), await rig.charged()) == (3, 0)
    assert not any("Part8 " in prompt for prompt in rig.prompts())


@pytest.mark.parametrize("gap", ["", " ", ". ", "\n", "\n\n"])
def test_chunks_hold_all_of_a_long_text(gap):
    text = gap.join(f"é{n}" for n in range(25_000))
    chunks = split(text, 1500)
    assert max(map(len, chunks)) <= 1500
    assert (" " if gap else "").join(chunks).split() == text.split()


def test_concepts_are_spelled_one_way():
    said = {"subject": "the Knowledge-Graph", "predicate": "Is stored in!", "object": " “Postgres”. ".replace(".", "")}
    names = ["knowledge graph", "KNOWLEDGE_GRAPH", "C", "C++", ".NET", "...", " "]
    nodes, edges = normalise("doc", Extraction(concepts=names, relations=[said, said | {"object": "knowledge graph"}]))
    assert [node.title for node in nodes] == ["knowledge graph", "C", "C++", ".NET", "Postgres"]
    assert [edge[:3] for edge in edges if edge.source != "doc"] == [
        ("concept:knowledge graph", "is_stored_in", "concept:postgres")
    ]


async def test_files_as_people_save_them_read_like_clean_ones_or_are_named(rig, monkeypatch):
    files = {}
    for suffix, text in ("md", NOTE), ("html", PAGE):
        files |= {
            f"clean.{suffix}": text,
            f"UPPER.{suffix.upper()}": text,
            f"bom.{suffix}": text.encode("utf-8-sig"),
            f"crlf.{suffix}": text.replace("\n", " \r\n"),
            f"cr.{suffix}": text.replace("\n", "\r"),
            f"utf-16.{suffix}": text.encode("utf-16"),
            f"no-bom.{suffix}": text.encode("utf-16-be"),
            f"sub folder/décomposé.{suffix}": unicodedata.normalize("NFD", text.replace("<b>è</b>", "è")),
            os.fsdecode(b"caf\xe9." + suffix.encode()): text,
        }
    files["pasted.txt"] = NOTE.replace(" costs ", "\xa0\x1b[32mcosts\x1b[0m\xa0")
    files["hyphenated.txt"] = NOTE.replace("costs", "co\xadsts")
    files["book.xhtml"] = '<script src="a.js"/>' + PAGE.replace("costs", "co&shy;sts")
    files["layout.html"] = PAGE.replace("<p>The", "<main>The").replace("<p>It", "</main><aside>It")
    files["declared.htm"] = ('<meta charset="windows-1252">' + PAGE).encode("cp1252")
    bad = {
        "ansi.txt": (NOTE.encode("cp1252"), "save it as UTF-8"),
        "ansi.html": (PAGE.encode("cp1252"), "save it as UTF-8"),
        "deep.html": (b"<div>" * 1_000_000, "nested more than"),
        "binary.txt": (b"abcde\0\1\2", "NUL"),
        "huge.txt": (b"x" * (DOCUMENT_BYTES + 1), "over the limit"),
        "really-a-pdf.txt": (b"%PDF-1.7", "PDF"),
        "paper.pdf": (b"%PDF-1.7", "known kinds"),
        "letter.DOCX": (b"PK", "known kinds"),
        "id_key": (b"no suffix", "known kinds"),
    }
    unread = {"photo.jpg": "x", ".hidden/a.md": "x", "._clean.md": "x"}
    folder = write(rig.folder / "saved", files | unread | {name: data for name, (data, _) in bad.items()})
    (folder / "link.md").symlink_to(write(rig.folder, {"outside.md": "private"}) / "outside.md")
    async with open_graph(rig, monkeypatch, KG_FOLDER=folder, KG_DRAIN_PAGE_SIZE=3) as store:
        counts = (await sync(store, "folder")).counts
        assert (counts.items, counts.ingested, counts.failed) == (len(files) + len(bad), len(files), len(bad))
        problems = dict(problem.split(": ", 1) for problem in counts.problems)
        assert all(message in problems[name] for name, (_, message) in bad.items()), problems
        stored = await rig.rows("SELECT DISTINCT title, text FROM enrich.kg_nodes ORDER BY 2")
        assert stored == [("Café Zoë", NOTE.strip()), ("Café Zoë", "The crème costs 4 €.\n\nIt is “good”.")]

        os.utime(write(folder, {"restored.txt": "from a backup"}) / "restored.txt", (0, 0))
        assert (await sync(store, "folder")).counts.ingested == 1
        for target, message in ("photo.jpg", "known kinds"), ("absent", "no file or folder"), ("ansi.txt", "as UTF-8"):
            with pytest.raises(EnrichError, match=message):
                await ingest(store, str(folder / target))
        ran = await rig.run("kg", "ingest", folder)
        assert (ran.code, "9 of 33 files could not be read" in ran.err) == (1, True)
        shutil.rmtree(folder)
        assert "Mount it" in (await sync(store, "folder")).error


async def test_a_repository_gives_files_definitions_and_imports(rig, monkeypatch):
    rig.model.script = attentive
    files = {
        ".git/HEAD": "",
        ".env": "",
        ".gitignore": "build/\n*.local.py\n",
        "build/out.py": "",
        "src/shop/keys.local.py": "",
        "src/shop/__init__.py": "",
        "src/shop/tax.py": "import decimal\ndef rate(): pass\n",
        "src/shop/cart.py": 'from . import tax\nclass Cart:\n def total(self, otter):\n  "Adds the prices."\n',
        "broken.py": "def (",
        "settings.json": '{"password": "hunter2"}',
    }
    many = {"many.py": "".join(f"def f{n}(): pass\n" for n in range(150))}
    repository = write(rig.folder / "my shop", files | many)
    async with open_graph(rig, monkeypatch, EMBED_MODEL="embed") as store:
        assert str(repository) in (await ingest(store, str(repository), wait_s=0)).note
        rig.fleet()
        await settled(rig)
        names = [
            "broken.py",
            "many.py",
            "settings.json",
            *(f"src/shop/{name}.py" for name in ("__init__", "cart", "tax")),
        ]
        assert await titles(rig, "file") == names
        imports = await rig.rows("SELECT source, target FROM enrich.kg_edges WHERE relation = 'imports' ORDER BY 1")
        assert imports == [("file:src/shop/cart.py", "module:shop.tax"), ("file:src/shop/tax.py", "module:decimal")]
        (hit,) = await ask(store, "adding prices", kind="function")
        assert (hit.graph, hit.title, hit.properties["line"]) == ("code:my-shop", "Cart.total", 3)
        assert [(h.relation, h.title) for h in await ask(store, hit.id, "neighbours")] == [("defines", "Cart")]
        assert (await ask(store, "otter", "meaning", kind="function"))[0].id == hit.id
        assert await rig.value("SELECT count(*) FROM enrich.kg_nodes WHERE embed_model = ''") == 0
        assert await ask(store, "hunter2") == []
        assert (await ask(store, "cart"))[0].title == "Cart"

        (repository / "src/shop/tax.py").unlink()
        (repository / "many.py").write_text("def only(): pass")
        counts = (await ingest(store, str(repository), wait_s=90)).counts
        assert (counts.ingested, counts.skipped_unchanged) == (1, 4)
        assert await titles(rig, "function") == ["Cart.total", "only"]
        assert "decimal" not in await titles(rig, "module")

        with pytest.raises(EnrichError, match="holds the repository at"):
            await ingest(store, str(write(rig.folder / "other/my shop", files)))
        shutil.rmtree(repository)
        repository.mkdir()  # as a runner sees a mount point with nothing on it
        with pytest.raises(EnrichError, match="Mount the repository at that path"):
            await ingest(store, str(repository), code=True, wait_s=90)
        assert len(await titles(rig, "file")) == 5
