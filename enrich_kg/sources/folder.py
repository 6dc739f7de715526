"""A folder of text, Markdown and HTML files as a source.

A delta reads every file too, and skips by hash: a file that is moved or restored into the folder keeps its old time.
"""

import asyncio
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enrich_fleet import Reject
from enrich_kg.drains.drainers import Counts, Page, PageDrainer
from enrich_kg.ingest.documents import add_files
from enrich_kg.ingest.folders import document_files
from enrich_kg.store import GraphStore


class Folder:
    def __init__(self, root: Path, page_size: int) -> None:
        self._root, self._size = root, page_size

    async def poll(self, checkpoint: Any) -> Page:
        if not self._root.is_dir():
            raise Reject(f"KG_FOLDER, {self._root}, is no folder here. Mount it at that path, in every runner too.")
        # As hex, because a file's name need not be text that Postgres can store.
        after = Path(bytes.fromhex(checkpoint["after"]).decode(errors="surrogateescape")).parts if checkpoint else ()
        files = document_files(self._root, after)
        found = await asyncio.to_thread(lambda: list(itertools.islice(files, self._size + 1)))
        if len(found) <= self._size:
            return Page(found, {}, False)
        return Page(found[:-1], {"after": bytes(found[-2].relative_to(self._root)).hex()}, True)


def folder_drainer(root: Path) -> PageDrainer:
    root = root.expanduser()

    async def ingest_page(store: GraphStore, paths: Sequence[Path]) -> Counts:
        return await add_files(store, "src:folder", paths, root)

    return PageDrainer("folder", lambda store, _: Folder(root, store.page_size), ingest_page)
