"""Keys under which one article is recognised when it arrives again by another way."""

import re
import zlib
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from enrich_kg.text import digest, fold

_TRACKING = re.compile(r"utm_.*|fbclid|gclid|msclkid|mc_cid|mc_eid|igshid", re.IGNORECASE)
_ARXIV = re.compile(
    r"(?:export\.)?arxiv\.org/(?:abs|pdf|html)/(\d{4}\.\d{4,5}|[a-zA-Z.-]+/\d{7})(?:v\d+)?(?:\.pdf)?(?:\?.*)?"
)
_ELLIPSIS = re.compile(r" ?[\[(]?\.\.\.[\])]?$")  # folding spells … as three dots
_BANDS, _ROWS = 8, 8


def link_key(url: str) -> str | None:
    """The paper's arXiv id, or the URL without what differs between links to one page."""
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    pairs = parse_qsl(parts.query, keep_blank_values=True, errors="surrogateescape")
    query = urlencode(sorted(pair for pair in pairs if not _TRACKING.fullmatch(pair[0])), errors="backslashreplace")
    route = f"#{parts.fragment}" if parts.fragment.startswith(("/", "!")) else ""  # a single-page site's path
    if not host:
        return None
    site = host.removeprefix("www.") + ("" if port in (None, 80, 443) else f":{port}")
    canonical = site + parts.path.rstrip("/") + (query and f"?{query}") + route
    paper = _ARXIV.fullmatch(canonical)
    return f"arxiv:{paper[1]}" if paper else f"url:{canonical}"


class CopyKeys(NamedTuple):
    """A link alone names no article: a status page or a podcast gives all its items the same one.

    Nor do a link and a title, which may be "Daily digest" every day.
    """

    same_text: str
    """Link, title and text: whatever has it is a copy."""
    same_title: str
    """Link and title: whatever has it may be a copy, as the texts will show."""

    @property
    def is_paper(self) -> bool:
        return self.same_title.startswith("arxiv:")


def copy_keys(url: str, title: str, text: str) -> CopyKeys | None:
    """The keys are stored, so the recipe can never change."""
    link, title = link_key(url), fold(title)
    return CopyKeys(f"{link} {digest(title, text)}", f"{link} {digest(title)}") if link else None


def is_start_of(part: str, whole: str, *, was_cut: bool) -> bool:
    """As a teaser is of its article. Only a text that was cut may end inside a word: "Zone 1" is not "Zone 12"."""
    start, ellipses = _ELLIPSIS.subn("", fold(part))
    return not start or f"{fold(whole)} ".startswith(start if was_cut or ellipses else f"{start} ")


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
