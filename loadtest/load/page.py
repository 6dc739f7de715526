"""The load test's report as one HTML file that needs no network and no script."""

import math
from collections.abc import Sequence
from html import escape

from loadtest.load.report import LoadReport, Sample

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM, _RIGHT = 480, 200, 48, 10, 24, 16
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --0: #2a78d6; --1: #d9730d; --2: #d03b3b; --good: #1a9350 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: 1rem 0 } th { font-weight: 600 }
td, th { text-align: left; padding: .25rem 1rem .25rem 0; border-bottom: 1px solid var(--line) }
.pass { color: var(--good) } .fail { color: var(--2) } td.pass, td.fail { white-space: nowrap }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 } figcaption span { margin-left: .75rem; white-space: nowrap }
svg text { font-size: 11px; fill: currentColor } line { stroke: var(--line) } polyline { fill: none; stroke-width: 2 }
"""


def figures(report: LoadReport) -> list[tuple[str, str]]:
    asked, plan = report.asked, report.plan

    def shown(value: float | None, unit: str) -> str:
        return "unknown" if value is None else f"{value:,.4g} {unit}" if value < 1000 else f"{value:,.0f} {unit}"

    handler = "a call to the model" if asked.llm else f"a sleep of {plan.latency_s:g} s"
    return [
        ("began", f"{report.began_at:%Y-%m-%d %H:%M:%S %Z}"),
        ("asked", f"{asked.rpm:g} a minute for {asked.duration_s:g} s, {'in a burst' if asked.burst else 'paced'}"),
        ("handler", f"{handler}, on {plan.runners} {'runners of its own' if plan.own_runners else 'deployed runners'}"),
        ("slots", f"{plan.needed:.1f} needed, {plan.borrowed} borrowed of {plan.slots}"),
        ("published", f"{report.published:,}, at {shown(report.publish_rpm, 'a minute')}"),
        ("acked", f"{report.acked:,}, at {shown(report.ack_rpm, 'a minute')}"),
        ("dead letters", f"{report.dead_letters:,}"),
        ("handler time", f"median {shown(report.handler_p50_s, 's')}, p95 {shown(report.handler_p95_s, 's')}"),
        ("wait for a permit", f"p95 {shown(report.permit_wait_p95_s, 's')}"),
    ]


def render(report: LoadReport) -> str:
    def verdict(tag: str, passed: bool) -> str:
        return f'<{tag} class="{"pass" if passed else "fail"}">{"passed" if passed else "failed"}</{tag}>'

    checks = "".join(
        f"<tr><th>{escape(c.name)}</th>{verdict('td', c.passed)}<td>{escape(c.detail)}</td></tr>" for c in report.checks
    )
    rows = "".join(f"<tr><th>{name}</th><td>{escape(value)}</td></tr>" for name, value in figures(report))
    samples = report.samples
    charts = [
        _chart("Envelopes a minute", samples[1:], {"published": "publish_rpm", "acked": "ack_rpm"}),
        _chart("Depth", samples, {"ready": "ready", "unacked (lags 5 s)": "unacked", "dead letters": "dead"}),
        _chart("Envelopes so far", samples, {"published": "published", "acked": "acked"}),
        _chart("Production's rows a minute", samples[1:], {"finished": "production_rpm"}),
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>enrich-fleet load test</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style>'
        f"<h1>The load test {verdict('span', report.passed)}</h1>"
        f"<table>{checks}</table><main>{''.join(charts)}</main><table>{rows}</table></html>"
    )


def _chart(title: str, samples: Sequence[Sample], fields: dict[str, str]) -> str:
    series = {
        name: [(sample.at_s, value) for sample in samples if (value := getattr(sample, field)) is not None]
        for name, field in fields.items()
    }
    across = _ticks(max((sample.at_s for sample in samples), default=0))
    up = _ticks(max((value for points in series.values() for _, value in points), default=0))

    def x(seconds: float) -> float:
        return round(_LEFT + seconds / across[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - value / up[-1] * (_HEIGHT - _BOTTOM - _TOP), 1)

    parts = [f'<text x="{x(tick)}" y="{_HEIGHT - 6}" text-anchor="middle">{tick:,} s</text>' for tick in across]
    for tick in up:
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:,}</text>')
    legend = ""
    for place, (name, points) in enumerate(series.items()):
        path = " ".join(f"{x(at_s)},{y(value)}" for at_s, value in points)
        parts.append(f'<polyline style="stroke: var(--{place})" points="{path}"/>')
        legend += f'<span><b style="color: var(--{place})">━</b> {name}</span>'
    return (
        f"<figure><figcaption><b>{title}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg></figure>'
    )


def _ticks(most: float) -> list[int]:
    """Round numbers from 0 to just past `most`."""
    step = next(step for power in range(12) for digit in (1, 2, 5) if 7 * (step := digit * 10**power) >= most)
    return [step * place for place in range(max(1, math.ceil(most / step)) + 1)]
