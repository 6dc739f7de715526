"""Foreign text, made fit to store, to compare and to use as a key."""

import hashlib
import re
import unicodedata

from enrich_fleet import storable

# Three ids and a graph's name share one index entry, which holds about 2,700 bytes.
ID_BYTES = 600
_ACCENTS = re.compile("[\u0300-\u036f]")


def fold(text: str) -> str:
    """Without case, accents or runs of white space."""
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return " ".join(text.casefold().split())


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()[:32]


def stored_id(key: str) -> str:
    """The key itself if it can be stored. Otherwise its start and its hash, so that two keys stay two."""
    cleaned = storable(key)
    if cleaned == key and (len(key) * 4 <= ID_BYTES or len(key.encode()) <= ID_BYTES):
        return key
    return f"{cleaned[:100]}~{digest(key)}"
