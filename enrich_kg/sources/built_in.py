"""A built-in source exists when its settings do."""

from enrich_kg.drains.drainers import register_page_drainer
from enrich_kg.settings import GraphSettings
from enrich_kg.sources.folder import folder_drainer
from enrich_kg.sources.freshrss import freshrss_drainer


def register_built_in(settings: GraphSettings) -> None:
    if settings.freshrss_url:
        register_page_drainer(freshrss_drainer(settings))
    if settings.kg_folder:
        register_page_drainer(folder_drainer(settings.kg_folder))
