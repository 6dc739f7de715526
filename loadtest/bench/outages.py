"""How the fleet sits out a pool that fails every call, and how soon it is back."""

import asyncio
import itertools
import time

from enrich_fleet.errors import EnrichError
from enrich_fleet.llm.shape import Shape
from loadtest.bench.cases import Figures
from loadtest.bench.site import Site

_DOWN_S, _LONGEST_RETURN_S, _CAP = 21, 60, 8


async def outages(site: Site) -> Figures:
    """Cap 8, 1.5 s calls, 5 runners × 2, three tasks. Every call gets 503 for 21 s, then 500, then 429 with a wait."""
    await site.prepare(3000, "three", 1500, PREFETCH=2)
    await site.start(5)
    figures: Figures = {}
    for status, retry_after in ((503, ""), (500, ""), (429, "10")):
        await asyncio.sleep(8)
        await site.control_pool(reset=True, down=status, retry_after=retry_after)
        await asyncio.sleep(_DOWN_S)
        await site.control_pool(down=0, retry_after="")
        back_s = await _seconds_to_the_cap(site)
        failed = [call for call in await site.pool("/calls") if call[2] != 200]
        probes = [call[0] for call in failed if call[3] == Shape("").probe()[0]["content"]]
        figures |= {
            f"{status}: row calls that failed": len(failed) - len(probes),
            f"{status}: probes": len(probes),
            f"{status}: shortest gap between probes, s": min(b - a for a, b in itertools.pairwise(probes)),
            f"{status}: back at the cap, s": back_s,
        }
    return figures | {"attempts charged": await site.database.value("SELECT sum(attempts) FROM enrich.task_state")}


async def _seconds_to_the_cap(site: Site) -> float:
    began = time.monotonic()
    while (await site.pool("/stats"))["in_flight"] < _CAP:
        if time.monotonic() - began > _LONGEST_RETURN_S:
            raise EnrichError(f"The fleet was not back at the cap within {_LONGEST_RETURN_S} s.")
        await asyncio.sleep(0.05)
    return time.monotonic() - began
