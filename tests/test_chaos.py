import json
import subprocess

from loadtest.chaos_audit import Absence, Row, judge_calls, judge_rows
from loadtest.model_server import Call
from loadtest.processes import COMMAND, clean_environment


def test_a_short_chaos_run_passes_its_audit():
    command = [*COMMAND, "bench", "chaos", "--seed", "7", "--rows", "3000", "--faults", "9", "--json"]
    ran = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    audit = json.loads(ran.stdout)
    assert (audit["rows"], len(audit["faults"]), audit["peak_from_live_replicas"]) == (3000, 9, audit["cap"])


def test_the_audit_notices_harm_to_rows():
    rows = [
        Row("good 1", "queued", 0, None),
        Row("good 2", "dead", 5, None),
        Row("good 3", "done", 0, "good 4"),
        Row("prose 5", "done", 0, "prose 5"),
    ]
    found = judge_rows(rows)
    assert [found[name] for name in ("lost", "good_rows_dead_or_skipped", "wrong_results", "planted_not_dead")] == [
        1
    ] * 4


def test_the_audit_excuses_only_a_lost_runners_calls():
    def call(runner, prompt, start, end):
        return Call(None, {}, prompt, {"x-runner": runner}, start, end, 200)

    calls = [call("a", "good 1", 0, 2), call("b", "good 2", 1, 3), call("c", "good 1", 4, 5), call("c", "good 2", 6, 7)]
    assert judge_calls(calls, [])["peak_from_live_replicas"] == judge_calls(calls, [])["unexplained_repeats"] == 2
    excused = judge_calls(calls, [Absence("a", 1.5, 10)])
    assert (excused["peak_from_live_replicas"], excused["unexplained_repeats"]) == (1, 1)
