"""Put this project's docs and source into a graph, with the small local model, and ask it a question.

    uv run python examples/graph_tour.py "when is a job retried without a charge?"

It runs the commands that it prints, on local services, in a database of its own. A model this small finds poor
concepts, and slowly on a CPU: the tour gives it two minutes, and the next run carries on from there.
"""

import asyncio
import contextlib
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import asyncpg

from enrich_console.local import model
from enrich_console.local.services import borrowed, local_services
from enrich_fleet.home import home

PROJECT = Path(__file__).resolve().parent.parent
DATABASE, PATIENCE_S = "enrich_graph_tour", 120
ENRICH = [sys.executable, "-m", "enrich_console"]


def show(*arguments: str) -> None:
    print(f"\n$ enrich {shlex.join(arguments)}", flush=True)
    subprocess.run([*ENRICH, *arguments], check=True)


def read(*arguments: str) -> dict:
    return json.loads(subprocess.run([*ENRICH, *arguments, "--json"], check=True, stdout=subprocess.PIPE).stdout)


def tour(question: str) -> None:
    show("kg", "ingest", str(PROJECT), "--code", "--graph", "code:enrich-fleet", "--wait", "120")
    show("kg", "ingest", str(PROJECT / "docs"), "--graph", "src:docs")
    print(f"\nThe model reads the docs, for up to {PATIENCE_S} s.", flush=True)
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline and any(graph["pending"] for graph in read("kg", "list")["graphs"]):
        time.sleep(10)
    show("kg", "list")
    show("kg", "query", question, "--graph", "src:docs", "--kind", "document", "--limit", "3")
    show("kg", "query", "backoff", "--graph", "code:enrich-fleet", "--kind", "function", "--limit", "3")
    show("kg", "query", "module:enrich_fleet.admission", "--by", "neighbours")
    for page in sorted((PROJECT / "docs").glob("*.md")):
        if read("kg", "query", f"file:{page}", "--by", "neighbours")["hits"]:
            return show("kg", "query", f"file:{page}", "--by", "neighbours")
    print("\nThe model has found no concepts yet. Run the tour again to give it more time.")


async def create_database(url: str) -> None:
    with contextlib.suppress(asyncpg.DuplicateDatabaseError):
        async with asyncpg.create_pool(url, min_size=1) as pool:
            await pool.execute(f"CREATE DATABASE {DATABASE}")


def main() -> None:
    postgres, rabbitmq = local_services()
    with borrowed([postgres, rabbitmq]), model.local_model() as llm_url, (home() / "graph-tour.log").open("wb") as log:
        asyncio.run(create_database(postgres.url()))
        os.environ.update(DATABASE_URL=postgres.url(DATABASE), AMQP_URL=rabbitmq.vhost(DATABASE))
        os.environ.update(LLM_URL=llm_url, LLM_MODEL=model.NAME, LLM_MAX_IN_FLIGHT="2", EMBED_MODEL="")
        os.environ.update(ENRICH_APP=str(PROJECT / "examples/graph.py"), KG_SYNC_INTERVAL_S="0", STOP_GRACE_S="2")
        os.environ.update(KG_POOL_MEMORY_GEN_CAP="1")  # one page at a time, so that some are finished early
        show("migrate")
        with subprocess.Popen([*ENRICH, "up", "--replicas", "1"], stdout=log, stderr=log) as fleet:
            try:
                tour(" ".join(sys.argv[1:]) or "when is a job retried without a charge?")
            finally:
                fleet.terminate()


if __name__ == "__main__":
    main()
