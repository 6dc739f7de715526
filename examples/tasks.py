from pydantic import BaseModel

from enrich_fleet import Fleet, Job, Skip, Table

fleet = Fleet()
cases = Table("cases", key="id", columns=["title", "body"], where="body IS NOT NULL")


class CaseFacts(BaseModel):
    court: str
    summary: str


fleet.llm_task("extract-case-facts", source=cases, prompt="{title}\n\n{body}", output=CaseFacts)


@fleet.task("classify-scheme", source=cases, lane="extraction")
async def classify(job: Job) -> CaseFacts:
    if len(job.row["body"]) < 40:
        raise Skip("too short")
    return await job.llm.chat(job.row["body"], output=CaseFacts)
