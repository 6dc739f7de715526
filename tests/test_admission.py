"""The lanes' rules, on the runner's own classes and with no services."""

import math
import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enrich_fleet import EnrichError, Fleet
from enrich_fleet.admission import NOT_INTERACTIVE, Policy
from enrich_fleet.grants import Demand, divide
from enrich_fleet.lanes import BUILT_IN, Lane
from enrich_fleet.task import Task
from enrich_fleet.turns import PROBES, Turns
from enrich_runner.deliveries import Delivery, Line
from enrich_runner.shares import demand_of, plan
from enrich_runner.workers import Workers

LANES = {lane.name: lane for lane in BUILT_IN}


def app(*tasks, **knobs):
    """Each task is "lane" or "lane/name"."""
    return Policy([Task(task.split("/")[-1], None, LANES[task.split("/")[0]]) for task in tasks], **knobs)


class Simulation:
    """Replicas whose heartbeats take no time. A waiting task has an endless backlog on each."""

    def __init__(self, policy, sizes, waiting):
        self.policy, self.turn, self.jobs, self.started = policy, 0, [], Counter()
        budgets = policy.budgets()
        self.replicas = {
            f"r{place}": Workers(size, [Line(task, None, size, budgets[task.name]) for task in policy.tasks])
            for place, size in enumerate(sizes)
        }
        self.wait_for(waiting)

    def wait_for(self, waiting):
        self.waiting = set(waiting)
        for workers in self.replicas.values():
            for line in workers.lines:
                line.normal.clear()
                line.normal.extend([Delivery(None, 0, False)] * 100 * (line.task.name in self.waiting))

    def beat(self, name):
        demands = {replica: demand_of(workers) for replica, workers in self.replicas.items()}
        agreed, workers = plan(self.policy, demands, [], self.turn), self.replicas[name]
        others = [other for other in self.replicas.values() if other is not workers]
        for budget, shares in agreed.shares.items():
            held = sum(max(other.allowed.get(budget, 0), other.used[budget]) for other in others)
            workers.allowed[budget] = min(shares[name], agreed.limits.budgets[budget] - held)
        workers.allowed[NOT_INTERACTIVE] = workers.size - (agreed.keeper == name)
        workers.see_others(name, demands, math.inf)
        for line in workers.lines:
            line.closed = workers.unusable(line)
        self.limits = agreed.limits

    def admit(self):
        # A share may have to be given up, taken, and then show that a wider one is wanted.
        for name in [*self.replicas] * (3 if len(self.replicas) > 1 else 1):
            self.beat(name)
            while (line := self.replicas[name].choose()) is not None:
                self.replicas[name].take(line)
                self.jobs.append((self.replicas[name], line))
                self.started[line.task.name] += 1
        return self.running()

    def end(self, place):
        workers, line = self.jobs.pop(place)
        workers.free(line)
        self.turn += 1

    def __str__(self):
        return f"{self.policy.budgets()} {self.limits} {[(w.size, w.allowed, w.used) for w in self.replicas.values()]}"

    def running(self):
        return Counter(line.task.name for _, line in self.jobs)


def is_refused(policy, workers, task, running, waiting):
    """The four rules, written out again from the manual."""

    def held(belongs):
        return sum(running[other.name] for other in policy.tasks if belongs(other))

    lanes = {other.rules for other in policy.tasks}
    usable = workers - (workers > 1 and any(lane.interactive for lane in lanes))
    floor = max(1, workers // 4) * any(other.pool == "acquisition" for other in policy.tasks)
    floor = floor if policy.acquisition_floor is None else policy.acquisition_floor
    memory_gen = policy.memory_gen_cap or max(1, usable - sum(x.minimum for x in lanes if x.best_effort) - floor)
    owed = sum(lane.minimum for lane in {t.rules for t in policy.tasks if t.name in waiting} if lane != task.rules)
    return (
        (not task.rules.interactive and held(lambda other: not other.rules.interactive) >= usable)
        or (task.name == "codebase" and running["codebase"] >= max(usable - owed, min(policy.shard_writers, usable), 1))
        or (task.rules.best_effort and held(lambda other: other.rules == task.rules) >= task.rules.minimum)
        or (task.pool == "memory_gen" and held(lambda other: other.pool == "memory_gen") >= memory_gen)
    )


def random_app(rng):
    pools = [None, "acquisition", "memory_gen"]
    own = [Lane(f"own{n}", 1, rng.choice(pools), rng.choice([1, 2, 5, 40]), rng.random() < 0.3) for n in range(3)]
    tasks = [
        Task(f"t{n}", None, rng.choice([*BUILT_IN, *own]), own_pool=rng.choice([None] * 6 + pools))
        for n in range(rng.randint(1, 10))
    ]
    tasks += [Task("codebase", None, LANES["ingestion"])] * (rng.random() < 0.5)
    knobs = rng.choice([None, None, 1, 3, 100]), rng.choice([None, None, 0, 2, 100])
    return Policy(tasks, rng.randint(1, 8), *knobs), [t.name for t in tasks if rng.random() < 0.7] or [tasks[0].name]


def serve_everything(simulation, rng, check):
    """Jobs end in any order, until every waiting task has started twice more."""
    before = simulation.started.copy()
    for _ in range(5000):
        assert simulation.admit(), "an idle fleet admitted nothing"
        check()
        if all(simulation.started[task] >= before[task] + 2 for task in simulation.waiting):
            return
        simulation.end(rng.randrange(len(simulation.jobs)))
    pytest.fail(f"starved: {simulation.waiting - simulation.started.keys()} of {simulation}")


@pytest.mark.parametrize("sizes", [range(1, 17), range(17, 41), range(41, 65)])
def test_no_stall_no_starvation_and_no_idle_worker_without_a_rule(sizes):
    for workers in sizes:
        for seed in range(6):
            rng = random.Random(workers * 100 + seed)
            policy, waiting = random_app(rng)
            simulation = Simulation(policy, [workers], waiting)

            def check(policy=policy, simulation=simulation, workers=workers):
                (replica,), running = simulation.replicas.values(), simulation.running()
                for line in replica.lines if replica.busy < workers else ():
                    refused = is_refused(policy, workers, line.task, running, simulation.waiting)
                    assert bool(replica.refusal(line)) == refused
                    # Or it is the turn of a neighbour that waits for two budgets.
                    assert (
                        refused
                        or not line
                        or any(
                            other
                            and not other.running
                            and replica.refusal(other)
                            and other.budgets[0] in line.budgets[:-1] + ("memory_gen",) * line.task.rules.interactive
                            for other in replica.lines
                        )
                    )

            serve_everything(simulation, rng, check)
            # Latecomers find every worker taken.
            simulation.wait_for(task.name for task in policy.tasks)
            serve_everything(simulation, rng, check)


@pytest.mark.parametrize("replicas", [2, 3, 5])
def test_budgets_hold_across_replicas_and_nothing_starves(replicas):
    for seed in range(25):
        rng = random.Random(seed * 10 + replicas)
        policy, waiting = random_app(rng)
        simulation = Simulation(policy, [rng.choice([1, 1, 2, 4, 12]) for _ in range(replicas)], waiting)

        def check(simulation=simulation):
            used = sum((workers.used for workers in simulation.replicas.values()), Counter())
            assert all(used[budget] <= simulation.limits.budgets[budget] for budget in used)

        serve_everything(simulation, rng, check)


def test_with_two_workers_a_running_query_does_not_stall_two_waiting_lanes():
    simulation = Simulation(app("queries", "research", "connectors"), [2], ["queries"])
    simulation.admit()
    simulation.end(0)
    simulation.wait_for(["research", "connectors"])
    for expected in ["research", "connectors"] * 2:
        assert simulation.admit() == {"queries": 1, expected: 1}
        simulation.end(1)


def test_more_waiting_lanes_than_workers_take_turns():
    simulation = Simulation(app(*list(LANES)[1:]), [2], list(LANES)[1:])
    for _ in range(70):
        simulation.admit()
        simulation.end(0)
    assert len(simulation.started) == 7
    assert min(simulation.started.values()) >= 5


def test_an_uncovered_lane_whose_pool_is_capped_blocks_nobody_and_goes_next():
    simulation = Simulation(app("ingestion", "research", "connectors", memory_gen_cap=2), [8], ["ingestion"])
    assert simulation.admit() == {"ingestion": 2}
    simulation.wait_for(["ingestion", "research", "connectors"])
    assert simulation.admit() == {"ingestion": 2, "connectors": 6}
    simulation.end(0)
    assert simulation.admit() == {"ingestion": 1, "research": 1, "connectors": 6}


def test_floors_that_add_up_to_more_than_the_workers_share_them():
    tasks = [Task(name, None, Lane(name, pool="memory_gen", minimum=5)) for name in "ab"]
    policy = Policy([*tasks, *app("connectors", "maint").tasks], acquisition_floor=9)
    simulation = Simulation(policy, [3], ["a", "b", "connectors", "maint"])
    serve_everything(simulation, random.Random(1), lambda: None)
    assert sum(simulation.admit().values()) == 3


@pytest.mark.parametrize(
    ("tasks", "knobs", "waiting", "expected"),
    [
        ("enrichment", {}, "enrichment", {"enrichment": 12}),
        ("enrichment queries", {}, "enrichment", {"enrichment": 11}),
        ("enrichment queries", {}, "queries", {"queries": 12}),
        ("enrichment research", {}, "enrichment research", {"enrichment": 6, "research": 6}),
        ("enrichment maint", {}, "enrichment maint", {"enrichment": 11, "maint": 1}),
        ("enrichment connectors queries maint", {}, "enrichment", {"enrichment": 7}),
        ("enrichment connectors", {"acquisition_floor": 5}, "enrichment", {"enrichment": 7}),
        ("enrichment connectors", {"memory_gen_cap": 2}, "enrichment", {"enrichment": 2}),
    ],
)
@pytest.mark.parametrize("sizes", [[12], [4, 4, 4]])
def test_who_holds_twelve_workers(tasks, knobs, waiting, expected, sizes):
    assert Simulation(app(*tasks.split(), **knobs), sizes, waiting.split()).admit() == expected


@pytest.mark.parametrize(("writers", "expected"), [(1, 2), (3, 3), (8, 4)])
def test_the_codebase_cap_leaves_other_lanes_their_minimums_down_to_the_shard_writers(writers, expected):
    policy = app("ingestion/codebase", "research", "worldview", "extraction", "queries", shard_writers=writers)
    assert policy.limits(5, {"codebase", "research", "worldview"}).budgets["codebase"] == expected
    assert policy.limits(5, {"codebase"}).budgets["codebase"] == 4


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(["queries", "research", "enrichment"]), st.booleans()), max_size=60))
def test_permits_go_to_interactive_calls_first_and_every_fourth_to_another_lane(calls):
    turns = Turns()
    for place, (lane, urgent) in enumerate(calls):
        turns.add((lane, not urgent, place), LANES[lane], urgent)
    order = [turns.pop() for _ in calls]
    lanes = [lane for lane, *_ in order]
    for place, lane in enumerate(lanes):
        if "queries" in lanes[place:] and {*lanes[place:]} != {"queries"}:
            assert (lane == "queries") == (place % 4 != 3)
    others = [lane for lane in lanes if lane != "queries"]
    assert all(a != b or len({*others[place:]}) == 1 for place, (a, b) in enumerate(pairwise(others)))
    for name in set(lanes):
        assert [call for call in order if call[0] == name] == sorted(call for call in order if call[0] == name)


def test_probes_and_the_load_test_go_before_everything():
    turns = Turns()
    for lane in (LANES["queries"], Lane("loadtest", borrows=True), PROBES):
        turns.add(lane.name, lane, False)
    assert [turns.pop() for _ in range(3)] == [PROBES.name, "loadtest", "queries"]
    assert divide(8, [Demand("a", 16), Demand("b", 6, borrowed=6), Demand("c", 16)], 0) == {"a": 1, "b": 6, "c": 1}


def test_a_lane_can_be_added_or_tuned_before_or_after_its_tasks():
    fleet = Fleet()
    fleet.lane("bulk", minimum=3, pool="acquisition")
    fleet.llm_task("a", prompt="{key}", lane="bulk")
    fleet.llm_task("b", prompt="{key}", lane="bulk", pool="memory_gen")
    fleet.lane("bulk", timeout_s=9)
    assert fleet.tasks["a"].rules == Lane("bulk", 9, "acquisition", 3)
    assert [task.pool for task in fleet.tasks.values()] == ["acquisition", "memory_gen"]
    assert "bulk" not in Fleet().lanes


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda fleet: fleet.lane("maint", minimum=0), "from 1 to"),
        (lambda fleet: fleet.lane("x", minimum=1.5), "whole number"),
        (lambda fleet: fleet.lane("x", timeout_s=float("nan")), "above 0"),
        (lambda fleet: fleet.lane("x", pool="memory-gen"), 'closest is "memory_gen"'),
        (lambda fleet: fleet.lane("My Lane"), "A lane's name"),
        (lambda fleet: fleet.lane("loadtest"), "load test's"),
        (lambda fleet: fleet.task("x", lane="mant"), 'closest is "maint"'),
        (lambda fleet: fleet.task("__loadtest__"), "load test's"),
    ],
)
def test_a_wrong_lane_is_refused(declare, message):
    with pytest.raises(EnrichError, match=message):
        declare(Fleet())
