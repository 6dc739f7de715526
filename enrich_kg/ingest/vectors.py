"""Embed nodes, so that a text that the model refuses costs no other its vector."""

from collections.abc import Sequence

from enrich_fleet import EnrichError, Job, stage
from enrich_kg.ingest.blame import raise_if_pool_fails

_TEXTS_PER_CALL = 32
# Whole once more at first, in case the fault was a passing one.
_SHORTENED_BY, _SHORTEST = (1, 2, 4, 16, 64), 50


def text_to_embed(title: str, text: str) -> str:
    return f"{title[:200]}\n\n{text}".strip() or "(empty)"


async def embed(job: Job, texts: Sequence[str]) -> list[list[float] | None]:
    """A refused text gets the vector of its start, or None if that is refused too. An outage is raised."""
    vectors = []
    with stage("embed"):
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            vectors += await _isolate(job, texts[start : start + _TEXTS_PER_CALL])
    return vectors


async def _isolate(job: Job, texts: Sequence[str]) -> list[list[float] | None]:
    if vectors := await _unless_refused(job, texts):
        return [*vectors]
    if middle := len(texts) // 2:
        return await _isolate(job, texts[:middle]) + await _isolate(job, texts[middle:])
    for divisor in _SHORTENED_BY:
        if vectors := await _unless_refused(job, [texts[0][: max(len(texts[0]) // divisor, _SHORTEST)]]):
            return [*vectors]
    return [None]


async def _unless_refused(job: Job, texts: Sequence[str]) -> list[list[float]] | None:
    try:
        return await job.llm.embed(texts)
    except EnrichError as error:  # a RowError too: a model that garbles every reply must not get each node marked
        await raise_if_pool_fails(error, lambda text: job.llm.embed([text]))
        return None
