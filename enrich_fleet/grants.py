"""How the cap, or a budget, is divided. Every replica gets the same answer from the same reports, so none leads."""

from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    replica: str
    calls: int  # open, or waiting for a permit
    urgent: bool = False
    alone: bool = False  # it must test a crash suspect with nobody else calling
    borrowed: int = 0  # those of its calls that are the load test's


def divide(cap: int, demands: Sequence[Demand], turn: int) -> dict[str, int]:
    """Equal shares up to each replica's demand. `turn` moves the odd permits on, so that no replica starves."""
    ordered = sorted(demands)
    grants = dict.fromkeys((demand.replica for demand in ordered), 0)
    for demand in ordered:
        if demand.alone:
            return grants | {demand.replica: cap}

    left = cap
    for demand in ordered:
        grants[demand.replica] = min(left, demand.borrowed, demand.calls)
        left -= grants[demand.replica]
    while left and (wanting := [demand for demand in ordered if grants[demand.replica] < demand.calls]):
        share = left // len(wanting)
        if not share:
            start = turn * left % len(wanting)
            in_turn = wanting[start:] + wanting[:start]
            wanting, share = sorted(in_turn, key=lambda demand: not demand.urgent)[:left], 1
        for demand in wanting:
            given = min(share, demand.calls - grants[demand.replica])
            grants[demand.replica] += given
            left -= given

    # What nobody needs is spread in advance, so that a new job usually starts without a hand-over.
    for place, replica in enumerate(sorted(grants, key=lambda replica: grants[replica])):
        grants[replica] += left // len(grants) + (place < left % len(grants))
    return grants
