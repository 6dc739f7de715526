"""A knowledge graph on the fleet's lanes. `enrich_kg.install(fleet)` adds it to an app."""

from enrich_kg.batch import Batch, Edge, Node
from enrich_kg.drains.drainers import Counts, Page, PageDrainer, register_page_drainer
from enrich_kg.ingest.documents import Document, add_documents
from enrich_kg.store import GraphStore
from enrich_kg.tasks import install

__all__ = [
    "Batch",
    "Counts",
    "Document",
    "Edge",
    "GraphStore",
    "Node",
    "Page",
    "PageDrainer",
    "add_documents",
    "install",
    "register_page_drainer",
]
