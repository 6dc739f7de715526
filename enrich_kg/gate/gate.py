"""Sort a page of articles, with one read and one write to each graph."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from enrich_fleet import stage
from enrich_kg.batch import Batch, Node
from enrich_kg.drains.drainers import Counts
from enrich_kg.gate.identity import link_keys, near_keys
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
    links: list[str]
    near: list[str]


@dataclass(frozen=True)
class Gate:
    graph: str
    parse: Callable[[Any], Article]
    topics: Topics
    use_novelty: bool

    async def review(self, store: GraphStore, items: Sequence[Any]) -> Counts:
        counts, batches = Counts(), defaultdict[str, Batch](Batch)
        with stage("gate"):
            page = await asyncio.to_thread(self._score_all, items, counts)
            keys = (key for s in page for key in (s.article.id, *s.links, *(s.near if self.use_novelty else ())))
            known = await store.has_batch(self.graph, keys)
            for scored in page:
                outcome = self._place(store, scored, known, batches)
                setattr(counts, outcome, getattr(counts, outcome) + 1)
        with stage("write"):
            (await store.multi_graph_batch_update(batches)).raise_failure()
        counts.ingested = counts.research + counts.relevant + counts.marginal
        return counts

    def _score_all(self, items: Sequence[Any], counts: Counts) -> list[_Scored]:
        page = []
        for item in items:
            try:
                page.append(self._score(self.parse(item)))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                counts.fail(f"{item!r:.120}: {error}")
        return page

    def _score(self, article: Article) -> _Scored:
        score = self.topics.score(f"{article.title} | {article.text}")
        tier: Tier = "relevant" if score >= RELEVANT else "marginal" if score >= MARGINAL else "irrelevant"
        tier = "research" if article.is_research else tier
        content = digest(article.title, article.text, article.url, article.author)
        # Also while novelty is off, so that turning it on knows what the graph holds.
        near = near_keys(article.text) if tier in _TASKS else []
        return _Scored(article, content, score, tier, link_keys(article.url), near)

    def _place(self, store: GraphStore, scored: _Scored, known: dict[str, Found], batches: dict[str, Batch]) -> str:
        """Add the article to its batch, and to `known` for the rest of the page. Returns what it counts as."""
        article, tier = scored.article, scored.tier
        own = known.get(article.id)
        if own and own.hash == scored.hash and own.kind != "stub":
            return "skipped_unchanged"
        if (
            tier == "relevant"
            and self.use_novelty
            and any(known[k].id != article.id for k in scored.near if k in known)
        ):
            tier = "marginal"
        # A stub gives way when the topics have changed, or when its article comes again from a research feed.
        if own and own.hash == scored.hash and tier not in _TASKS:
            return "skipped_unchanged"
        twin = None if own else next((known[k] for k in scored.links if k in known and _same(known[k], article)), None)
        if twin and not (twin.kind == "stub" and tier in _TASKS):
            return "skipped_unchanged"
        if replaced := twin or (own if tier == "irrelevant" else None):
            batch = batches[replaced.graph]
            batch.nodes = [node for node in batch.nodes if node.id != replaced.id]
            batch.remove.append(replaced.id)
            known.pop(replaced.id, None)
        if tier != "irrelevant":
            node, graph = _node(scored, tier), store.route(self.graph, article.id, own or twin)
            batches[graph].nodes.append(node)
            found = Found(graph, node.id, node.kind, node.title, node.hash, node.properties, node.pending)
            known.update(dict.fromkeys((node.id, *node.aliases), found))
        return tier


def _same(found: Found, article: Article) -> bool:
    """Within one feed, a link is not enough: a changelog or a podcast gives all its items the same one.

    Nor is a title, which may be "Daily digest" every day.
    """
    return found.properties.get("feed_id") != article.feed_id or found.properties.get("content") == _content(article)


def _content(article: Article) -> str:
    """Unlike the node's hash, it leaves out the link, whose tracking parameters differ between copies."""
    return digest(article.title, article.text)


def _node(scored: _Scored, tier: Tier) -> Node:
    a = scored.article
    properties = {"url": a.url, "feed": a.feed, "author": a.author, "published": a.published, "score": scored.score}
    properties |= {"feed_id": a.feed_id, "content": _content(a)}
    if tier == "marginal":
        return Node(a.id, "stub", a.title, a.text[:_STUB_CHARS], properties, scored.hash, aliases=scored.links)
    aliases = scored.links + scored.near
    return Node(
        a.id, "article", a.title, a.text, properties, scored.hash, aliases=aliases, pending=_TASKS[tier], embed=False
    )
