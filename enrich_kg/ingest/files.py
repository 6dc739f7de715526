"""Turn a file into text. What cannot be read raises ValueError, worded to follow the file's name."""

import json
import re
import unicodedata
from pathlib import Path

from enrich_kg.ingest.html import page_text, parse

DOCUMENT_BYTES = 10_000_000
HTML = (".html", ".htm", ".xhtml")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", *HTML)
# Space at a line's end, soft hyphens, and the colour codes in a saved terminal session.
_INVISIBLE = re.compile(r"(?<![ \t])[ \t]++$|\xad|\x1b\[[0-9;]*m", re.MULTILINE)


def read_document(path: Path) -> tuple[str | None, str]:
    # A key or a password file often has no suffix, so nothing is read on a guess.
    if path.suffix.lower() not in SUFFIXES and not path.is_dir():
        raise ValueError(f"the known kinds of file are {' '.join(SUFFIXES)}; for a folder of source code, pass --code")
    return read_content(read_bytes(path), path.suffix.lower() in HTML)


def read_bytes(path: Path, limit: int = DOCUMENT_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from error
    if len(data) > limit:
        raise ValueError(f"it is over the limit of {limit:,} bytes")
    return data


def decode(data: bytes, charset: str | None = None) -> str:
    """UTF-8, -16 or -32, which can be told apart. Guessing among the older encodings would misread some silently."""
    try:
        text = data.decode(charset or json.detect_encoding(data))
    except (UnicodeError, LookupError):
        raise ValueError(f"it is not {charset or 'UTF-8 or UTF-16'} text; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not text")
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def read_content(data: bytes, is_html: bool, charset: str | None = None) -> tuple[str | None, str]:
    """The title, if it states one, and the text."""
    if data.startswith((b"%PDF-", b"{\\rtf", b"PK\x03\x04")):
        raise ValueError("it is a PDF, RTF or Office file; save it as text, Markdown or HTML")
    if not is_html:
        text = _INVISIBLE.sub("", decode(data, charset).replace("\xa0", " ")).strip()
        heading = re.match(r"(?:---\n.{0,2000}?\n---\s+)?# +([^\n]+)", text, re.DOTALL)
        return heading and heading[1], text
    # A page may declare an older encoding, which the parser then obeys.
    declares = charset is None and re.search(rb"(?i)<meta[^>]+charset=[\"']?(?![\"']?utf)", data[:1024])
    page = parse(data if declares else decode(data, charset))
    title = page.css_first("head > title")
    return " ".join(title.text().split()) if title else None, page_text(page)
