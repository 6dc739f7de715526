"""The benchmarks' apps. `one` is the reference job: read a 1.2 kB row, make one call, parse the answer and store it."""

import time

from pydantic import BaseModel

from enrich_fleet import Fleet, Job, Table

docs = Table("docs", key="id", columns=["body"])
one, three, fifty, composite, with_queries = (Fleet() for _ in range(5))


class Answer(BaseModel):
    summary: str


for fleet, names in ((one, "a"), (three, "abc"), (fifty, [f"t{n}" for n in range(50)]), (with_queries, "a")):
    for name in names:
        fleet.llm_task(name, source=docs, prompt=name + " {body}", output=Answer)
composite.llm_task("a", source=Table("docs", ["tenant", "at", "id"], "body"), prompt="a {body}", output=Answer)


@with_queries.task("query", lane="queries")
async def query(job: Job) -> float:
    started_at = time.time()
    await job.llm.chat(f"query {job.key}")
    return started_at
