import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import until

from enrich_fleet import EnrichError, Fleet
from enrich_fleet.database import Database
from enrich_fleet.schedule import Schedule
from enrich_fleet.settings import Settings
from enrich_scheduler.ticker import Ticker

NOTHING = "async def nothing(): pass\n"


async def nothing():
    pass


def ticks(rig, where="true"):
    return rig.rows(f"SELECT schedule, state FROM enrich.task_state WHERE {where} ORDER BY schedule, id")


async def one_pass(rig, schedulers=1):
    settings = Settings(database_url=rig.database_url)
    names = [name for (name,) in await rig.rows("SELECT name FROM enrich.schedules")]
    async with Database(settings) as database:
        await asyncio.gather(*(Ticker(settings, database, names, lambda: None).tick() for _ in range(schedulers)))


async def test_s1_an_outage_gives_each_schedule_one_catch_up_run(rig):
    rig.app(NOTHING + 'fleet.schedule("often", nothing, every=0.1); fleet.schedule("daily", nothing, cron="@daily")')
    await rig.cli("migrate")
    await rig.sql("UPDATE enrich.schedules SET next_at = now() - interval '3 days'")
    rig.set(LEASE_S=15)
    rig.start("scheduler"), rig.start("scheduler")
    await rig.reaches(queued=2)
    first = await rig.value("SELECT next_at FROM enrich.schedules WHERE name = 'often'")
    passed = "SELECT next_at > $1 FROM enrich.schedules WHERE name = 'often'"
    await until(lambda: rig.value(passed, first + timedelta(seconds=3)))
    await rig.cli("schedule", "pause", "often")
    assert await ticks(rig) == [("daily", "queued"), ("often", "queued")]
    rig.start("runner")
    await rig.reaches(done=2)
    daily, often = (await rig.cli("schedule", "list"))["schedules"]
    assert (daily["last_state"], daily["active"], often["paused"]) == ("done", True, True)
    assert datetime.fromisoformat(daily["next_at"]).time() == datetime.min.time()
    assert await rig.rows("SELECT name, lane FROM enrich.tasks") == [("scheduled_job", "maint")]
    await rig.cli("schedule", "resume", "often")
    await until(lambda: rig.value("SELECT count(*) > 5 FROM enrich.results"))
    assert await ticks(rig, "schedule = 'daily'") == [("daily", "done")]


@pytest.mark.parametrize("schedulers", [1, 3])
async def test_1051_stale_ticks_of_22_schedules_collapse_in_one_pass(rig, schedulers):
    rig.app(NOTHING + 'for n in range(23): fleet.schedule(f"s{n:02}", nothing, every=60)')
    await rig.cli("migrate")
    await rig.sql("""
        SELECT enrich.add_tick('s00', 2), enrich.add_tick('s22', 2);
        UPDATE enrich.task_state SET state = 'running', due_at = NULL, replica = gen_random_uuid(), fence = 1,
            started_at = now() WHERE schedule = 's00';
        SELECT enrich.add_tick('s' || to_char(n % 22, 'FM00'), 2) FROM generate_series(1, 1051) n;
        UPDATE enrich.task_state SET state = 'queued', due_at = NULL, queued_at = now() WHERE id > 500;
    """)
    await one_pass(rig, schedulers)
    assert await rig.states() == {"cancelled": 1051, "running": 1, "pending": 23}
    assert await ticks(rig, "id > 1053") == [(f"s{n:02}", "pending") for n in range(22)]
    assert await ticks(rig, "id <= 2") == [("s00", "running"), ("s22", "pending")]


async def test_a_run_never_overlaps_itself_and_a_time_missed_meanwhile_gives_one_more(rig):
    rig.app("""
        @fleet.task("sync", lane="connectors")
        async def sync(job):
            return await job.llm.chat(job.payload["source"])
        fleet.schedule("hourly", sync, every=3600, payload={"source": "feeds"})
    """)
    answer = rig.gate()
    rig.fleet()
    await until(rig.prompts)
    await rig.sql("UPDATE enrich.schedules SET next_at = now() - interval '5 hours 1 minute'")
    await one_pass(rig)
    assert not (await rig.cli("schedule", "run", "hourly"))["added"]
    assert await ticks(rig) == [("hourly", "running")]
    answer.set()
    await rig.reaches(done=2)
    await one_pass(rig)
    assert await rig.ledger("task, state, trigger") == [("sync", "done", "schedule")] * 2
    assert rig.prompts() == ["feeds"] * 2


async def test_run_now_adds_one_tick_which_can_sweep_a_table(rig):
    rig.app("""
        fleet.llm_task("facts", source=docs, prompt="{body}")
        fleet.schedule("nightly", "facts", cron="30 2 29 2 *", timezone="Europe/Oslo")
    """)
    await rig.docs(5)
    await rig.cli("migrate")
    first, second = await rig.cli("schedule", "run", "nightly"), await rig.cli("schedule", "run", "nightly")
    assert (first["added"], second["added"], second["tick"]) == (True, False, first["tick"])
    assert "no live scheduler has it" in (await rig.run("schedule", "list")).out
    assert 'closest is "nightly"' in (await rig.run("schedule", "run", "nighty")).err
    rig.fleet(SWEEP=0)
    await rig.reaches(done=6)
    assert await rig.value("SELECT result ->> 'enqueued' FROM enrich.scheduled_job") == "5"


async def test_old_ticks_are_pruned_and_other_results_are_not(rig):
    rig.app(NOTHING + 'fleet.llm_task("facts", source=docs, prompt="{body}"); fleet.schedule("s", nothing, every=9999)')
    await rig.docs(2)
    rig.fleet()
    await rig.reaches(done=3)
    await rig.sql("UPDATE enrich.task_state SET finished_at = now() - interval '2 days'")
    rig.start("scheduler")
    await rig.reaches(done=2)
    assert await rig.rows("SELECT task FROM enrich.results") == [("facts",)] * 2


@given(
    st.datetimes(datetime(2026, 1, 1), datetime(2028, 1, 1), timezones=st.just(UTC)),
    st.floats(0.1, 1e6),
    st.floats(0, 1e7),
)
def test_an_interval_keeps_its_phase_however_late_the_scheduler_is(due_at, every_s, late_s):
    now, every = due_at + timedelta(seconds=late_s), timedelta(seconds=every_s)
    following = Schedule("s", "t", None, every_s, None, "UTC").following(due_at, now)
    assert now < following <= now + every
    assert not (following - due_at) % every


@pytest.mark.parametrize("month", [3, 10])
def test_a_daily_cron_line_fires_once_a_day_when_the_clocks_change(month):
    schedule, now, fired = (
        Schedule("s", "t", None, None, "30 2 * * *", "Europe/Oslo"),
        datetime(2026, month, 20, tzinfo=UTC),
        [],
    )
    due_at = schedule.following(None, now)
    while now.month == month:
        if due_at <= (now := now + timedelta(minutes=10)):
            fired.append(due_at.astimezone(ZoneInfo("Europe/Oslo")).date())
            due_at = schedule.following(due_at, now)
    assert {(later - earlier).days for earlier, later in pairwise(fired)} == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either every= or cron="),
        ({"every": 1, "cron": "* * * * *"}, "either every= or cron="),
        ({"every": 0}, "from 0.1"),
        ({"every": "5m"}, "seconds"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 31 2 *"}, "five fields"),
        ({"cron": "@daily", "timezone": "Europe/Olso"}, 'closest is "Europe/Oslo"'),
        ({"every": 1, "work": "nope"}, 'No task "nope"'),
        ({"every": 1, "work": lambda: None}, "async def"),
    ],
)
def test_a_wrong_schedule_is_refused(options, message):
    with pytest.raises(EnrichError, match=message):
        Fleet().schedule("s", **{"work": nothing} | options)
