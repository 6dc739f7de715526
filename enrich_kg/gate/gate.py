"""Sort a page of articles, with one look-up of their keys and one write to each graph."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from enrich_fleet import stage
from enrich_kg.batch import Batch, Node
from enrich_kg.drains.drainers import Counts
from enrich_kg.gate.identity import CopyKeys, copy_keys, is_start_of, near_keys
from enrich_kg.gate.topics import MARGINAL, RELEVANT, Topics
from enrich_kg.store import Found, GraphStore
from enrich_kg.text import digest

Tier = Literal["research", "relevant", "marginal", "irrelevant"]
_TASKS = {"research": "research_ingest", "relevant": "feed_ingest"}
_STUB_CHARS = 300


class Article(NamedTuple):
    id: str
    title: str
    text: str
    url: str
    feed: str
    feed_id: str
    """Stays when the feed is renamed."""
    author: str
    published: int | None
    is_research: bool


@dataclass(slots=True)
class _Scored:
    article: Article
    hash: str
    score: float
    tier: Tier
    copy_keys: CopyKeys | None
    near_keys: list[str]


@dataclass(frozen=True)
class Gate:
    graph: str
    parse: Callable[[Any], Article]
    topics: Topics
    use_novelty: bool

    async def review(self, store: GraphStore, items: Sequence[Any]) -> Counts:
        counts, batches = Counts(), defaultdict[str, Batch](Batch)
        with stage("gate"):
            page = await asyncio.to_thread(lambda: [self._score(self.parse(item)) for item in items])
            known = await self._look_up(store, page)
            for scored in page:
                outcome = self._place(store, scored, known, batches)
                setattr(counts, outcome, getattr(counts, outcome) + 1)
        with stage("write"):
            (await store.multi_graph_batch_update(batches)).raise_failure()
        counts.ingested = counts.research + counts.relevant + counts.marginal
        return counts

    def _score(self, article: Article) -> _Scored:
        score = self.topics.score(f"{article.title} | {article.text}")
        tier: Tier = "relevant" if score >= RELEVANT else "marginal" if score >= MARGINAL else "irrelevant"
        tier = "research" if article.is_research else tier
        content = digest(article.title, article.text, article.url, article.author)
        keys = copy_keys(article.url, article.title, article.text) if tier != "irrelevant" else None
        # Also while novelty is off, so that turning it on knows what the graph holds.
        near = near_keys(article.text) if tier in _TASKS else []
        return _Scored(article, content, score, tier, keys, near)

    async def _look_up(self, store: GraphStore, page: list[_Scored]) -> dict[str, Found]:
        """The stored nodes by key. Those that share a new item's link and title take a second read, for their text."""
        keys = [key for s in page for key in (s.article.id, *(s.copy_keys or ()))]
        keys += [key for s in page for key in s.near_keys if self.use_novelty]
        known = await store.has_batch(self.graph, keys)
        new = (s.copy_keys for s in page if s.copy_keys and s.article.id not in known)
        namesakes = {k.same_title: known[k.same_title].id for k in new if k.same_title in known}
        with_text = await store.properties_batch(self.graph, namesakes.values())
        return known | {key: with_text[node_id] for key, node_id in namesakes.items() if node_id in with_text}

    def _place(self, store: GraphStore, scored: _Scored, known: dict[str, Found], batches: dict[str, Batch]) -> str:
        """Add the article to its batch, and to `known` for the rest of the page. Returns what it counts as."""
        article, tier = scored.article, scored.tier
        if tier == "relevant" and self.use_novelty:
            tier = "marginal" if any(known[k].id != article.id for k in scored.near_keys if k in known) else tier
        own = known.get(article.id)
        # An unchanged stub still gives way when the topics or its feed's category have changed.
        if own and own.hash == scored.hash and not (own.kind == "stub" and tier in _TASKS):
            return "skipped_unchanged"
        node, replaced = None if tier == "irrelevant" else _node(scored, tier), own
        if node and not own and (keys := scored.copy_keys):
            twins = [(known[key], key == keys.same_text) for key in keys if key in known]
            if any(_holds(twin, node, same_text, keys.is_paper) for twin, same_text in twins):
                return "skipped_unchanged"
            replaced = next((twin for twin, same_text in twins if _holds(node, twin, same_text, keys.is_paper)), None)
        if replaced:
            for key in [key for key, found in known.items() if found.id == replaced.id]:
                del known[key]
            batch = batches[replaced.graph]
            batch.nodes = [earlier for earlier in batch.nodes if earlier.id != replaced.id]
            if not (node and own):  # an edit replaces its node by being written
                batch.remove.append(replaced.id)
        if node:
            graph = store.route(self.graph, article.id, replaced)
            batches[graph].nodes.append(node)
            found = Found(graph, node.id, node.kind, node.title, node.hash, node.properties, node.pending, node.text)
            known.update(dict.fromkeys((node.id, *node.aliases), found))
        return tier


def _holds(fuller: Node | Found, other: Node | Found, same_text: bool, is_paper: bool) -> bool:
    """Of two nodes with one link and title, whether the graph loses nothing by having only the first."""
    if fuller.kind == "stub" and other.kind != "stub":
        return False
    # A feed does not tease its own articles.
    if same_text or fuller.properties["feed_id"] == other.properties["feed_id"]:
        return same_text
    if is_paper:  # each feed words its abstract a little differently, but some give only a line
        return len(other.text) <= 2 * len(fuller.text)
    return is_start_of(other.text, fuller.text, was_cut=other.kind == "stub" and len(other.text) == _STUB_CHARS)


def _node(scored: _Scored, tier: Tier) -> Node:
    a, keys = scored.article, list(scored.copy_keys or ())
    properties = {name: getattr(a, name) for name in ("url", "feed", "feed_id", "author", "published")}
    properties["score"] = scored.score
    if tier == "marginal":
        return Node(a.id, "stub", a.title, a.text[:_STUB_CHARS], properties, scored.hash, aliases=keys)
    keys += scored.near_keys
    return Node(
        a.id, "article", a.title, a.text, properties, scored.hash, aliases=keys, pending=_TASKS[tier], embed=False
    )
