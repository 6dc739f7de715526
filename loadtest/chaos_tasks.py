"""The chaos run's tasks file."""

from pydantic import BaseModel

from enrich_fleet import Fleet, Job, Table

fleet = Fleet()


class Echo(BaseModel):
    text: str


@fleet.task("chaos", source=Table("rows", key="id", columns=["body"]))
async def echo(job: Job) -> Echo:
    if job.row["body"].startswith("bug"):
        raise ValueError("a planted bug")
    return await job.llm.chat(job.row["body"], output=Echo)
