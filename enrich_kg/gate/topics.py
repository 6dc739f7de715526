"""Weighted whole-word keyword scoring."""

import re
from pathlib import Path
from typing import NamedTuple

from enrich_fleet import EnrichError
from enrich_kg.ingest.files import decode, read_bytes
from enrich_kg.text import fold

RELEVANT, MARGINAL = 3, 1
_LINE = re.compile(r"(?P<spellings>.+?)\s*[:=\t]\s*(?P<weight>[-+]?\d+(?:\.\d+)?)")
# Thai, Chinese and Japanese put no spaces between words, so their letters are no obstacle to a match.
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"

_ONLY_ASCII_WORDS = bytes(byte if bytes([byte]).isalnum() else 32 for byte in range(256))


class _Spelling(NamedTuple):
    pattern: re.Pattern[str]
    topic: int


class Topics:
    def __init__(self, weights: dict[tuple[str, ...], float]) -> None:
        self._weights = list(weights.values())
        # Under its longest ASCII word, so that an article is searched only for the few spellings that it may hold.
        self._spellings: dict[bytes, list[_Spelling]] = {}
        for topic, texts in enumerate(weights):
            for text in texts:
                clue = max(_ascii_words(text), key=len, default=b"")
                self._spellings.setdefault(clue, []).append(_Spelling(_whole_word(text), topic))

    def score(self, text: str) -> float:
        """Each topic counts once, so a long article does not win by repeating itself."""
        words = _words(text)
        clues = self._spellings.keys() & [b"", *_ascii_words(words)]
        matched = {s.topic for clue in clues for s in self._spellings[clue] if s.pattern.search(words)}
        return round(sum(self._weights[topic] for topic in matched), 6)


def load_topics(path: Path | None) -> Topics:
    try:
        lines = decode(read_bytes(path or Path(__file__).with_suffix(".txt"))).splitlines()
    except ValueError as error:
        raise EnrichError(f"KG_TOPICS, {path}, cannot be used: {error}.") from None
    weights = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            if not (parts := _LINE.fullmatch(line)):
                form = 'keywords, a colon and a weight, as in "heat pump, heat pumps: 3"'
                raise EnrichError(f"Line {number} of KG_TOPICS, {path}, must be {form}, not {line!r:.80}.")
            spellings = (_words(text.strip().strip("\"'“”")) for text in re.split("[,;]", parts["spellings"]))
            weights[tuple(filter(None, spellings))] = float(parts["weight"])
    if not weights:
        raise EnrichError(f"KG_TOPICS, {path}, has no topics, so every item would be irrelevant.")
    return Topics(weights)


def _words(text: str) -> str:
    return fold(text.replace("-", " ").replace("\u2010", " ").replace("\u2011", " ").replace("’", "'"))


def _ascii_words(text: str) -> list[bytes]:
    return text.encode(errors="replace").translate(_ONLY_ASCII_WORDS).split()


def _whole_word(text: str) -> re.Pattern[str]:
    # The text comes first and the look back after it, which lets the search skip ahead to its first letter.
    escaped = re.escape(text)
    start = f"(?<!{_LETTER}{escaped})" if re.match(_LETTER, text[0]) else ""
    return re.compile(escaped + start + (f"(?!{_LETTER})" if re.match(_LETTER, text[-1]) else ""))
