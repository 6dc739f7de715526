"""The cap holds, and is used."""

import asyncio
import signal

from hypothesis import given
from hypothesis import strategies as st
from rig import THREE_TASKS, until

from enrich_fleet.grants import Demand, divide

demands = st.lists(st.tuples(st.integers(0, 40), st.booleans()), min_size=1, max_size=30).map(
    lambda found: [Demand(f"r{place:02}", calls, urgent) for place, (calls, urgent) in enumerate(found)]
)


@given(st.integers(0, 600), demands, st.integers(0, 10**9))
def test_grants_use_exactly_the_cap_and_waste_none_that_is_wanted(cap, demands, turn):
    grants = divide(cap, demands, turn)
    assert sum(grants.values()) == cap
    assert sum(min(grants[d.replica], d.calls) for d in demands) == min(cap, sum(d.calls for d in demands))
    assert grants == divide(cap, demands[::-1], turn)


@given(st.integers(1, 8), st.integers(1, 30), st.integers(0, 10**9))
def test_no_replica_starves_when_there_are_more_replicas_than_permits(cap, replicas, first_turn):
    busy = [Demand(f"r{place}", 4) for place in range(replicas)]
    turns = [divide(cap, busy, first_turn + turn) for turn in range(replicas)]
    assert all(any(grants[demand.replica] for grants in turns) for demand in busy)


async def test_b1_the_cap_holds_while_scaling_up_and_down(rig):
    rig.app(THREE_TASKS)
    rig.set(PREFETCH=4, LEASE_S=30)
    await rig.docs(5000)
    rig.model.latency_s = 0.1

    async def fills_the_cap(replicas):
        await rig.runners_up(replicas)
        calls = len(rig.model.calls)
        await until(lambda: len(rig.model.calls) > calls + 100)
        await until(lambda: rig.model.in_flight == 8)

    runners = rig.fleet(5)
    await fills_the_cap(5)
    runners += [rig.start("runner") for _ in range(5)]
    await fills_the_cap(10)
    assert await asyncio.gather(*(runner.stop() for runner in runners[:8])) == [0] * 8
    await fills_the_cap(2)
    assert rig.model.peak == 8
    assert len(set(rig.prompts())) == len(rig.prompts())


async def test_workers_bind_when_there_are_fewer_than_the_cap(rig):
    rig.app(THREE_TASKS)
    await rig.docs(20)
    answer = rig.gate()
    rig.fleet(3, PREFETCH=1, LEASE_S=30)
    await until(lambda: rig.model.in_flight == 3)
    status = await rig.cli("status")
    assert (status["workers"], status["cap"], status["limited_by"]) == (3, 8, "workers")
    answer.set()
    await rig.reaches(done=60)
    assert rig.model.peak == 3


async def test_the_lowest_cap_holds_until_the_operator_overrides_it(rig):
    await rig.docs(100)
    rig.gate()
    rig.start("runner", LLM_MAX_IN_FLIGHT=8, LEASE_S=30)
    rig.start("runner", LLM_MAX_IN_FLIGHT=3, LEASE_S=30)
    await rig.runners_up(2)
    await rig.cli("enqueue", "facts", "--all")
    await until(lambda: rig.model.in_flight == 3)
    assert (await rig.cli("status"))["cap"] == rig.model.peak == 3
    await rig.cli("cap", 11)
    await until(lambda: rig.model.in_flight == 11)
    assert (await rig.cli("status"))["cap"] == rig.model.peak == 11


async def test_parallel_calls_of_one_job_each_take_a_permit(rig):
    rig.app("""
        @fleet.task("fan", source=docs)
        async def fan(job):
            chats = [job.llm.chat(f"{job.key}/{n}") for n in range(10)]
            return await asyncio.gather(*chats, job.llm.embed(["a", "bcd"]))
    """)
    await rig.docs(3)
    rig.model.latency_s = 0.2
    rig.fleet(LLM_MAX_IN_FLIGHT=4, EMBED_MODEL="embed")
    await rig.reaches(done=3)
    assert rig.model.peak == 4
    assert await rig.value("SELECT result -> 10 = '[[1, 1], [3, 1]]' FROM enrich.fan LIMIT 1")


async def test_a_busy_replica_gives_its_spare_deliveries_to_an_idle_one(rig):
    await rig.docs(2)
    await rig.cli("enqueue", "facts", "--all")
    rig.gate()
    rig.set(PREFETCH=1, LEASE_S=30)
    rig.start("runner")
    await until(lambda: rig.value("SELECT report -> 'unclaimed' ? 'enrich.facts' FROM enrich.replicas"))
    rig.start("runner")
    await until(lambda: rig.model.in_flight == 2, timeout_s=40)  # before old deliveries are returned anyway


async def test_b9_sigterm_saves_open_calls_and_releases_the_rest(rig):
    await rig.docs(40)
    await rig.cli("enqueue", "facts", "--all")
    answer = rig.gate()
    runner = rig.start("runner", LEASE_S=30)
    await until(lambda: rig.model.in_flight == 8)
    runner.signal(signal.SIGTERM)
    await rig.reaches(running=8, queued=32)
    answer.set()
    assert await runner.exit_code() == 0
    assert await rig.states() == {"done": 8, "queued": 32}
    await rig.depth_reaches("enrich.facts", 32)
    rig.start("runner")
    await rig.reaches(done=40)
    assert (len(rig.prompts()), await rig.charged()) == (40, 0)


async def test_calls_still_open_when_the_grace_ends_are_released_uncharged(rig):
    await rig.docs(3)
    await rig.cli("enqueue", "facts", "--all")
    rig.gate()
    runner = rig.start("runner", STOP_GRACE_S=0.2, LEASE_S=30)
    await until(lambda: rig.model.in_flight == 3)
    assert await runner.stop() == 0
    assert await rig.ledger("state, attempts, crashes") == [("queued", 0, 0)] * 3
