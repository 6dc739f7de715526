"""Pause, cancel, budgets and the brake on invalid answers."""

import asyncio

from aiohttp import web
from rig import until

from loadtest.model_server import completion, failure


async def test_pause_hands_back_jobs_that_wait_for_a_permit_and_outlasts_a_restart(rig):
    await rig.docs(40)
    answer = rig.gate()
    (runner,) = rig.fleet()
    await until(lambda: rig.model.in_flight == 8)
    await rig.cli("pause", "facts")
    await rig.reaches(running=8, queued=32)
    answer.set()
    assert await runner.stop() == 0
    ran = await rig.run("up", "--until-idle")
    assert (ran.code, 'Task "facts" cannot finish: it is paused' in ran.err) == (1, True)
    assert len(rig.prompts()) == 8
    await rig.cli("resume", "facts")
    rig.start("runner")
    await rig.reaches(done=40)


async def test_cancel_keeps_paid_answers_ends_the_rest_and_stops_the_sweep_until_resume(rig):
    await rig.docs(100)
    answer = asyncio.Event()

    async def script(call):
        first = call is rig.model.calls[0]
        await answer.wait()
        return failure(400) if first else None

    rig.model.script = script
    rig.fleet(SWEEP_LIMIT=30)
    await until(lambda: rig.model.in_flight == 8)
    assert (await rig.cli("cancel", "facts"))["running"] >= 8
    swept = sum((await rig.states()).values())
    await rig.reaches(running=8, cancelled=swept - 8)
    answer.set()
    await rig.reaches(done=7, cancelled=swept - 7)
    await rig.depth_reaches("enrich.facts", 0)
    await rig.cli("up", "--until-idle")
    assert (await rig.cli("why", "facts", 100))["explanation"].endswith("until `enrich resume facts`.")
    await rig.cli("enqueue", "facts", 100)
    await rig.reaches(done=8, cancelled=swept - 7)
    assert (await rig.cli("resume", "facts"))["cancelled_rows"] == swept - 7
    await rig.reaches(done=107 - swept, cancelled=swept - 7)
    await rig.cli("rerun", "facts", "--cancelled")
    await rig.reaches(done=100)
    assert len(rig.prompts()) == 101


async def test_a_spent_budget_pauses_its_task_even_when_the_server_reports_no_usage(rig):
    rig.app('for name in ("counted", "silent"): fleet.llm_task(name, source=docs, prompt=name + " {body}")')
    await rig.docs(600)

    async def script(call):
        await asyncio.sleep(0.1)
        if call.prompt.startswith("silent"):
            return web.json_response({"choices": [{"message": {"content": "hello"}}]})
        return completion(call, "hello", prompt_tokens=60, completion_tokens=40)

    rig.model.script = script
    await rig.cli("migrate")
    for task in ("counted", "silent"):
        await rig.cli("budget", task, 1000)
    ran = await rig.run("up", "--until-idle")
    assert (ran.code, "its token budget is spent" in ran.err) == (1, True)
    counted, silent = (await rig.cli("status"))["tasks"]
    assert (counted["paused_by"], silent["paused_by"]) == ("budget", "budget")
    assert 1000 <= counted["tokens_spent"] == 100 * counted["states"]["done"] < 60_000
    assert "has spent its budget" in (await rig.run("resume", "counted")).err
    assert await rig.cli("budget", "counted", 5) == {"task": "counted", "tokens": 5, "spent": 0, "paused": False}
    await rig.cli("pause", "silent")
    assert (await rig.cli("budget", "silent", "--reset"))["paused"]


async def test_a_task_pauses_itself_when_nine_in_ten_of_its_last_200_rows_were_invalid(rig):
    rig.app("""
        for name, where in {"bad": "true", "shaky": "id <= 800", "few": "id <= 150"}.items():
            table = Table("docs", key="id", columns=["body"], where=where)
            fleet.llm_task(name, source=table, prompt=name + " {id}", output=Facts)
    """)
    await rig.docs(20_000)

    async def script(call):
        task, number = call.prompt.split()
        valid = int(number) % {"bad": 20, "shaky": 2, "few": 1000}[task] == 0
        return None if valid else completion(call, "no")

    rig.model.script = script
    ran = await rig.run("up", "--until-idle", MAX_ATTEMPTS=2, BACKOFF_BASE_S=3, BACKOFF_MAX_S=3)
    assert (ran.code, '"bad" cannot finish: it is paused, because at least 90%' in ran.err) == (1, True)
    bad, few, shaky = (await rig.cli("status"))["tasks"]
    assert [task["paused_by"] for task in (bad, few, shaky)] == ["invalid answers", None, None]
    assert (few["states"]["dead"], shaky["states"]["dead"]) == (150, 400)
    assert 360 <= sum(prompt.startswith("bad") for prompt in rig.prompts()) < 19_000
    await rig.cli("resume", "bad")
    assert not await rig.value("SELECT count(*) FROM enrich.recent_answers WHERE task = 'bad'")


async def test_retries_of_one_row_count_once(rig):
    await rig.cli("migrate", ENRICH_APP="")
    assert await rig.value("SELECT enrich.latest_distinct('{1, -2, -3, -2, 4, 3, -2}', 3)") == [4, 3, -2]
