"""The benchmarks still run. Their figures are not judged here."""

import json
import subprocess

from loadtest.processes import COMMAND, clean_environment


def test_a_backfill_and_every_interface_are_measured():
    command = [*COMMAND, "bench", "--case", "quick-calls", "--case", "interfaces-small", "--json"]
    ran = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert ran.returncode == 0, ran.stderr
    calls, interfaces = (case["figures"] for case in json.loads(ran.stdout)["cases"])
    assert 0 < calls["mean in flight"][0] <= calls["peak in flight"][0] <= 8
    assert {name.split()[0] for name in interfaces} == {"SQL", "fleet.enqueue", "enrich", "MCP", "GET", "POST", "the"}
