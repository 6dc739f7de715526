"""The lanes' rules across three real replicas. Handlers log their own starts and ends, in one shared file."""

import asyncio
from collections import Counter

import pytest
from rig import until

APP = """
def note(job, change):
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(f"{job.task} {change} {os.getpid()}\\n")

def work(name, lane, **options):
    @fleet.task(name, lane=lane, **options)
    async def handler(job):
        note(job, 1)
        try:
            await asyncio.sleep(job.payload or 0)
            while os.path.exists(f"{os.environ['NOTES']}.{name}"):
                await asyncio.sleep(0.02)
        finally:
            note(job, -1)
"""


class Notes:
    def __init__(self, rig, tasks):
        self.rig, self.path = rig, rig.folder / "notes"
        self.path.touch()
        rig.app(APP + tasks)
        rig.set(NOTES=self.path, PREFETCH=4, LEASE_S=15)

    async def start(self):
        self.runners = self.rig.fleet(3)
        await self.rig.runners_up(3)
        query = "SELECT bool_and((report #>> '{limits,budgets,not interactive}' )::int >= $1) FROM enrich.replicas"
        await until(lambda: self.rig.value(query, 3 * int(self.rig.env["PREFETCH"]) - 1))

    def block(self, task):
        (gate := self.path.with_suffix(f".{task}")).touch()
        return gate

    def history(self):
        running = Counter()
        for line in self.path.read_text().splitlines():
            task, change, _ = line.split()
            running[task] += int(change)
            yield +running

    def now(self):
        return [Counter(), *self.history()][-1]

    def peak(self, task):
        return max(running[task] for running in self.history())

    async def enqueue(self, task, count, seconds=0):
        await self.rig.cli("enqueue", task, *range(count), "--payload", seconds)

    def done(self, task, count):
        return self.rig.value("SELECT count(*) >= $2 FROM enrich.results WHERE task = $1", task, count)


async def lane_status(rig, name, wanted):
    async def found():
        status = await rig.cli("status")
        lane = next(lane for lane in status["lanes"] if lane["name"] == name)
        return wanted(lane) and (status, lane)

    return await until(found)


async def test_a_thousand_maint_jobs_hold_one_worker_keep_moving_and_leave_the_rest(rig):
    notes = Notes(rig, 'work("chore", "maint"); work("other-chore", "maint"); work("bulk", "enrichment")')
    await notes.start()
    notes.block("bulk")
    await notes.enqueue("bulk", 100)
    gate = notes.block("chore")
    await notes.enqueue("chore", 1000, 0.003)
    await notes.enqueue("other-chore", 1)
    gate.unlink()
    await until(lambda: notes.done("chore", 300))
    assert await notes.done("other-chore", 1)
    gate = notes.block("chore")
    status, lane = await lane_status(rig, "maint", lambda lane: lane["held_back"] and lane["running"])
    assert (lane["running"], lane["held_back"]) == (1, ["the best-effort cap: lane maint may hold 1 worker"])
    assert status["pools"][1] == {"name": "memory_gen", "pending": 89, "running": 11, "floor": None, "cap": 11}
    assert "held back by" in (await rig.run("status")).out
    gate.unlink()
    await until(lambda: notes.done("chore", 1000))
    assert max(running["chore"] + running["other-chore"] for running in notes.history()) == 1
    assert notes.now() == {"bulk": 11}


async def test_a_memory_gen_flood_leaves_connectors_their_floor(rig):
    notes = Notes(
        rig, 'work("flood", "worldview"); work("sync", "connectors"); work("url", "ingestion", pool="acquisition")'
    )
    await notes.start()
    await notes.enqueue("flood", 3000, 0.05)
    await until(lambda: notes.done("flood", 200))
    notes.block("flood")
    await until(lambda: notes.now() == {"flood": 9})
    status, lane = await lane_status(rig, "worldview", lambda lane: lane["held_back"])
    assert "memory_gen cap" in lane["held_back"][0]
    assert lane["held_back"][0] in status["tasks"][0]["waiting_on"]
    assert [(pool["floor"], pool["cap"]) for pool in status["pools"]] == [(3, None), (None, 9)]
    notes.block("sync"), notes.block("url")
    await notes.enqueue("sync", 2)
    await notes.enqueue("url", 1)
    await until(lambda: notes.now() == {"flood": 9, "sync": 2, "url": 1})
    assert notes.peak("flood") == 9


async def test_a_killed_replicas_share_returns_only_with_its_lease(rig):
    notes = Notes(rig, 'work("chore", "maint")')
    rig.set(LEASE_S=6)
    await notes.start()
    gate = notes.block("chore")
    await notes.enqueue("chore", 30)
    await until(notes.now)
    next(runner for runner in notes.runners if runner.pid == int(notes.path.read_text().split()[2])).kill()
    gate.unlink()
    await until(lambda: notes.done("chore", 1))
    assert await rig.value("SELECT count(*) FROM enrich.replicas WHERE role = 'runner'") == 2
    await rig.reaches(done=30)


async def test_the_hot_spare_takes_a_query_while_a_backfill_holds_every_other_worker(rig):
    notes = Notes(rig, 'work("bulk", "enrichment"); work("ask", "queries")')
    await notes.start()
    notes.block("bulk")
    await notes.enqueue("bulk", 200)
    await until(lambda: notes.now() == {"bulk": 11})
    status, _ = await lane_status(rig, "enrichment", lambda lane: "hot spare" in str(lane["held_back"]))
    assert status["hot_spare"] == 1
    await notes.enqueue("ask", 9, 0.05)
    await until(lambda: notes.done("ask", 9))
    assert (notes.peak("bulk"), notes.peak("ask")) == (11, 1)


async def test_a_replica_whose_only_worker_is_the_spare_sits_on_no_other_work(rig):
    notes = Notes(rig, 'work("bulk", "enrichment"); work("ask", "queries")')
    rig.set(LEASE_S=30)
    rig.fleet(2, PREFETCH=1)
    await until(lambda: rig.value("SELECT report #>> '{closed,bulk}' FROM enrich.replicas WHERE report::text ~ 'hot'"))
    await notes.enqueue("bulk", 40, 0.01)
    await rig.reaches(done=40, timeout_s=40)  # before old deliveries are returned anyway
    assert notes.peak("bulk") == 1


@pytest.mark.parametrize(("prefetch", "long"), [(4, {5, 6, 7}), (1, {1, 2})])
async def test_a_new_backlog_of_long_jobs_does_not_crowd_out_short_ones(rig, prefetch, long):
    notes = Notes(rig, 'work("long", "research"); work("short", "enrichment")')
    rig.set(PREFETCH=prefetch, LEASE_S=30)
    await notes.start()
    await notes.enqueue("short", 20_000, 0.3)
    await until(lambda: rig.value("SELECT count(*) = 3 FROM enrich.replicas WHERE demand -> 'running' ? 'short'"))
    notes.block("long")
    await notes.enqueue("long", 100)
    await until(lambda: notes.now()["long"])
    finished = await rig.value("SELECT count(*) FROM enrich.results")
    await until(lambda: notes.done("short", finished + 20 * prefetch))
    assert notes.now()["long"] in long


async def test_an_interactive_call_gets_the_next_free_permit(rig):
    rig.app("""
        fleet.llm_task("bulk", source=docs, prompt="{body}")
        fleet.llm_task("ask", prompt="ask {key}", lane="queries")
    """)
    await rig.docs(100)
    one_more = asyncio.Semaphore(0)

    async def script(call):
        await one_more.acquire()

    rig.model.script = script
    rig.fleet(LLM_MAX_IN_FLIGHT=2, LEASE_S=30)
    await until(lambda: rig.value("SELECT demand ->> 'calls' = '15' FROM enrich.replicas WHERE role = 'runner'"))
    await rig.cli("enqueue", "ask", "me", "--priority", 2)
    await until(lambda: rig.value("SELECT demand ->> 'calls' = '16' FROM enrich.replicas WHERE role = 'runner'"))
    one_more.release()
    await until(lambda: len(rig.prompts()) == 3)
    assert rig.prompts()[2] == "ask me"


async def test_the_soft_timeout_cancels_and_retries_but_not_for_waiting_on_a_permit(rig):
    rig.app("""
        fleet.lane("enrichment", timeout_s=4)
        @fleet.task("slow", source=docs)
        async def slow(job):
            if job.key == "1" and job.attempt == 1:
                await asyncio.sleep(3600)
            return await job.llm.chat(job.row["body"])
    """)
    await rig.docs(14, {2: "hang"})
    rig.model.latency_s = 0.45
    rig.gate(lambda call: call.prompt == "hang")
    rig.fleet(LLM_MAX_IN_FLIGHT=1, MAX_ATTEMPTS=2)
    await rig.reaches(dead=1, done=13)
    failures = await rig.rows("SELECT target_key, cause FROM enrich.attempts WHERE charged ORDER BY 1")
    assert failures == [("1", "job_timeout"), ("2", "job_timeout"), ("2", "job_timeout")]
    assert all(float(call.headers["x-litellm-timeout"]) < 4 for call in rig.model.calls if not call.is_probe)
    assert rig.model.peak == 1


async def test_a_pool_that_hangs_past_the_soft_timeout_costs_no_attempts(rig):
    rig.app('fleet.lane("enrichment", timeout_s=0.5); fleet.llm_task("facts", source=docs, prompt="{body}")')
    await rig.docs(5)
    answer = rig.gate()
    rig.fleet(LLM_TIMEOUT_S=2)
    await until(lambda: rig.value("SELECT kind FROM enrich.holds"))
    answer.set()
    await rig.reaches(done=5)
    assert await rig.charged() == 0
