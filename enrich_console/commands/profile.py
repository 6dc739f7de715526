"""`enrich profile`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from enrich_console.commands.common import Json, UnusedApp, connected, read_settings, report

if TYPE_CHECKING:
    from enrich_fleet.profiling.report import GroupProfile, ProfileReport, Spread

commands = typer.Typer()


@commands.command()
def profile(
    group_by: Annotated[Literal["lane", "task", "trigger"], typer.Option()] = "lane",
    since: Annotated[str | None, typer.Option(help="An age such as 15m, 2h or 7d, or a time. Default: all.")] = None,
    app: UnusedApp = None,
    as_json: Json = False,
) -> None:
    """Where the time, the tokens and the money went."""
    from enrich_fleet.profiling.report import profile as read_profile

    report(connected(read_settings(), lambda database: read_profile(database, group_by, since)), as_json, _show)


def _show(result: "ProfileReport") -> None:
    from enrich_console.render import say, table

    groups, name = result.groups, result.group_by
    if not groups:
        return say("No runs are recorded" + (" in that time." if result.since else "."))
    table(
        [name, "runs", "p50", "p95", "max", "queue p50", "queue p95", "permit p50", "parallelism", "dead"],
        (
            [
                *(g.name, g.count, *_times(g.run_s, "p50", "p95", "max"), *_times(g.queue_wait_s, "p50", "p95")),
                *(*_times(g.permit_wait_s, "p50"), g.parallelism_factor, g.dead_letters),
            ]
            for g in groups
        ),
    )
    if calling := [group for group in groups if group.calls]:
        say("")
        table([name, "calls", "failed", "tokens", "useful", "wasted", "cost"], map(_usage, calling))
        if any(group.cost is None for group in calling):
            say("Where the proxy reports no cost, Fleet(prices=...) gives one.")
    stages = [[g.name, stage, s.n, *_times(s, "p50", "total")] for g in groups for stage, s in g.stages.items()]
    if stages:
        say("")
        table([name, "stage", "n", "p50", "total"], stages)


def _usage(group: "GroupProfile") -> list[object]:
    def partly(value: float | None, form: str, unknown_calls: int) -> str:
        if value is None:
            return "unknown"
        return f"{value:{form}}" + (f" + {unknown_calls:,} calls unknown" if unknown_calls else "")

    tokens = group.tokens
    return [
        *(group.name, group.calls, group.failed_calls, partly(tokens.total, ",", tokens.unknown_calls)),
        *(tokens.useful, tokens.wasted, partly(group.cost, ",.6g", group.unknown_cost_calls)),
    ]


def _times(spread: "Spread | None", *fields: str) -> list[str | None]:
    from enrich_console.render import duration

    return [duration(getattr(spread, field, None)) for field in fields]
