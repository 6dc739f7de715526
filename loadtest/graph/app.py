"""An app that is only the graph."""

import enrich_kg
from enrich_fleet import Fleet

fleet = Fleet()
enrich_kg.install(fleet)
