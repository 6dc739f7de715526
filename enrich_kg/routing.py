"""Which graph a thing goes to, and which shard a graph is on. No I/O."""

import re

from enrich_fleet import EnrichError

_NAME = re.compile(r"[\w.:/@+-]{1,100}|src:[\w.:/@+-]{1,96}#\d{1,2}")


def fnv1a(text: str) -> int:
    """The 32-bit form, over UTF-8. Stored data depends on it, so it can never change."""
    value = 0x811C9DC5
    for byte in text.encode():
        value = (value ^ byte) * 0x01000193 & 0xFFFFFFFF
    return value


def shard_of(graph: str, shards: int) -> int:
    return fnv1a(graph) % shards


def whole(graph: str) -> str:
    """The graph that a part such as src:news#2 belongs to. Refuses what is no graph's name."""
    if not _NAME.fullmatch(graph):
        raise EnrichError(f"A graph's name is 1 to 100 letters, digits and _.:/@+-, so {graph!r:.120} is not one.")
    return graph.partition("#")[0]


def part_for(graph: str, key: str, shards: int) -> str:
    """Where fan-out puts a new item. Only sources are spread: code and tenants are each written as one."""
    return f"{whole(graph)}#{fnv1a(key) % shards}" if graph.startswith("src:") else graph
