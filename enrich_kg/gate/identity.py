"""Keys under which one article is recognised when it arrives again by another way."""

import re
import zlib
from urllib.parse import parse_qsl, urlencode, urlsplit

from enrich_kg.text import fold

_TRACKING = re.compile(r"utm_.*|fbclid|gclid|msclkid|mc_cid|mc_eid|igshid", re.IGNORECASE)
_ARXIV = re.compile(
    r"(?:export\.)?arxiv\.org/(?:abs|pdf|html)/(\d{4}\.\d{4,5}|[a-zA-Z.-]+/\d{7})(?:v\d+)?(?:\.pdf)?(?:\?.*)?"
)
_BANDS, _ROWS = 8, 8


def canonical_url(url: str) -> str | None:
    """Without what differs between links to one page. None for a site's front page, which many items link to."""
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    pairs = parse_qsl(parts.query, keep_blank_values=True, errors="surrogateescape")
    query = urlencode(sorted(pair for pair in pairs if not _TRACKING.fullmatch(pair[0])), errors="backslashreplace")
    route = f"#{parts.fragment}" if parts.fragment.startswith(("/", "!")) else ""  # a single-page site's path
    rest = parts.path.rstrip("/") + (query and f"?{query}") + route
    if not (host and rest):
        return None
    return host.removeprefix("www.") + ("" if port in (None, 80, 443) else f":{port}") + rest


def link_keys(url: str) -> list[str]:
    if not (canonical := canonical_url(url)):
        return []
    paper = _ARXIV.fullmatch(canonical)
    return [f"url:{canonical}", *([f"arxiv:{paper[1]}"] if paper else [])]


def near_keys(text: str) -> list[str]:
    """Texts that share nine tenths of their three-word runs almost always share a key; at a half, 1 in 30 do.

    This is MinHash with one permutation, in bands. The keys are stored, so the recipe can never change.
    """
    words = fold(text[:20_000]).encode(errors="replace").split()
    if len(words) < 10:
        return []
    size = _BANDS * _ROWS
    hashes = map(zlib.crc32, map(b" ".join, zip(words, words[1:], words[2:], strict=False)))
    least = {value % size: value for value in sorted(hashes, reverse=True)}
    # An empty bin borrows from the next, or all short texts would look alike.
    sketch = [next(least[b % size] for b in range(start, start + size) if b % size in least) for start in range(size)]
    return [f"near:{band}:{_mix(sketch[band::_BANDS])}" for band in range(_BANDS)]


def _mix(values: list[int]) -> str:
    return f"{sum(values):x}.{zlib.crc32(repr(values).encode()):x}"
