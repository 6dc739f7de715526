"""Find files and turn them into text. What cannot be read raises ValueError, worded to follow the file's name."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from enrich_kg.ingest.html import page_text, parse

DOCUMENT_BYTES = 10_000_000
HTML = (".html", ".htm", ".xhtml")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", *HTML)
# Pictures, sound, video, and what comes with a saved web page. Nobody expects their text in the graph.
_ASSET_SUFFIXES = """.png .jpg .jpeg .gif .webp .avif .heic .svg .ico .bmp .tif .tiff .mp3 .m4a .wav .ogg .flac .mp4
.mov .mkv .webm .avi .css .js .woff .woff2 .ttf .otf"""
_ASSETS = set(_ASSET_SUFFIXES.split())
_NOT_CONTENT = ("node_modules", "__pycache__", "__MACOSX", "site-packages")
# Space at a line's end, soft hyphens, and the colour codes in a saved terminal session.
_INVISIBLE = re.compile(r"(?<![ \t])[ \t]++$|\xad|\x1b\[[0-9;]*m", re.MULTILINE)


def may_hold_text(path: Path) -> bool:
    """Such a file in a folder is either read, or named with the reason why not."""
    return path.suffix.lower() not in _ASSETS or path.is_dir()


def read_document(path: Path) -> tuple[str | None, str]:
    # A key or a password file often has no suffix, so nothing is read on a guess.
    if path.suffix.lower() not in SUFFIXES and not path.is_dir():
        raise ValueError(f"the known kinds of file are {' '.join(SUFFIXES)}; for a folder of source code, pass --code")
    return read_content(read_bytes(path), path.suffix.lower() in HTML)


def walk(
    folder: Path, after: tuple[str, ...] = (), ignored: tuple[tuple[Path, GitIgnoreSpec], ...] | None = None
) -> Iterator[Path]:
    """Files in a fixed order, from just past `after`. With `ignored=()` it obeys .gitignore files.

    Hidden files are left out, and so are links, which could lead out of the folder. A subfolder that cannot be
    entered is given like a file, so that reading it reports why.
    """
    if ignored is not None and (rules := folder / ".gitignore").is_file():
        ignored = (*ignored, (folder, GitIgnoreSpec.from_lines(rules.read_text("utf-8-sig", "replace").splitlines())))
    with os.scandir(folder) as listing:
        entries = sorted((entry for entry in listing if not after or entry.name >= after[0]), key=lambda e: e.name)
    for entry in entries:
        path, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
        if entry.name.startswith((".", "~$")) or entry.name in _NOT_CONTENT or _is_ignored(path, is_folder, ignored):
            continue
        if is_folder and os.access(path, os.R_OK | os.X_OK):
            yield from walk(path, after[1:] if after[:1] == (entry.name,) else (), ignored)
        elif (is_folder or entry.is_file(follow_symlinks=False)) and after != (entry.name,):
            yield path


def _is_ignored(path: Path, is_folder: bool, ignored: tuple[tuple[Path, GitIgnoreSpec], ...] | None) -> bool:
    for base, rules in reversed(ignored or ()):  # the nearest file that has a say
        verdict = rules.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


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
    return tidy(text)


def tidy(text: str) -> str:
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
