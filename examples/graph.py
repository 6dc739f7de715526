"""A tasks file that is only the knowledge graph: enrich up --app examples/graph.py"""

import enrich_kg
from enrich_fleet import Fleet

fleet = Fleet()
enrich_kg.install(fleet)
