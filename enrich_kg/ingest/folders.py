"""List a folder's files, in a fixed order.

Hidden files are left out, and so are links, which could lead out of the folder. A subfolder that cannot be entered is
given like a file, so that reading it reports why.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

# Pictures, sound, video, and what comes with a saved web page. Nobody expects their text in the graph.
_ASSET_SUFFIXES = """.png .jpg .jpeg .gif .webp .avif .heic .svg .ico .bmp .tif .tiff .mp3 .m4a .wav .ogg .flac .mp4
.mov .mkv .webm .avi .css .js .woff .woff2 .ttf .otf"""
_ASSETS = set(_ASSET_SUFFIXES.split())
_NOT_CONTENT = ("node_modules", "__pycache__", "__MACOSX", "site-packages")

_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


def document_files(folder: Path, after: tuple[str, ...] = ()) -> Iterator[Path]:
    """From just past the path `after`. Each is either read, or named with the reason why not."""
    return (path for path in _walk(folder, after, None) if path.suffix.lower() not in _ASSETS or path.is_dir())


def repository_files(folder: Path) -> Iterator[Path]:
    """All that no .gitignore excludes."""
    return _walk(folder, (), ())


def _walk(folder: Path, after: tuple[str, ...], ignored: _Rules | None) -> Iterator[Path]:
    """`ignored` has the .gitignore files above, or is None if they do not count."""
    if ignored is not None and (rules := folder / ".gitignore").is_file():
        ignored = (*ignored, (folder, GitIgnoreSpec.from_lines(rules.read_text("utf-8-sig", "replace").splitlines())))
    with os.scandir(folder) as listing:
        entries = sorted((entry for entry in listing if not after or entry.name >= after[0]), key=lambda e: e.name)
    for entry in entries:
        path, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
        if entry.name.startswith((".", "~$")) or entry.name in _NOT_CONTENT or _is_ignored(path, is_folder, ignored):
            continue
        if is_folder and os.access(path, os.R_OK | os.X_OK):
            yield from _walk(path, after[1:] if after[:1] == (entry.name,) else (), ignored)
        elif (is_folder or entry.is_file(follow_symlinks=False)) and after != (entry.name,):
            yield path


def _is_ignored(path: Path, is_folder: bool, ignored: _Rules | None) -> bool:
    for base, rules in reversed(ignored or ()):  # the nearest file that has a say
        verdict = rules.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False
