"""REST for steering and explaining: each action does and answers what its command does."""

import asyncio

from console import client, dead_rows, start_console
from rig import ONE_TASK, until
from test_rest import failure

KEYS = ["a/b", "../..", "", "-x", "--help", "a b&c=d#e%2F+", "line\nbreak", "é😀", "$(x); 'y'"]


async def test_results_are_budgeted_profiled_rerun_cancelled_and_pruned(rig):
    await rig.docs(6)
    (runner,) = rig.fleet()
    async with client(await start_console(rig)) as api:

        async def act(action, method="POST", **body):
            return (await api.request(method, f"/api/tasks/facts/{action}", json=body or None)).json()

        await rig.reaches(done=6)
        await asyncio.gather(runner.stop(), rig.scheduler.stop())
        profile = (await api.get("/api/profile", params={"group_by": "task"})).json()
        assert profile == await rig.cli("profile", "--group-by", "task")
        assert [(group["name"], group["count"], group["cost"]) for group in profile["groups"]] == [("facts", 6, None)]
        assert (await api.get("/api/profile", params={"since": "2999-01-01T00:00+01:00"})).json()["groups"] == []

        assert await act("budget", "PUT", tokens=50) == {"task": "facts", "tokens": 50, "spent": 0, "paused": False}
        assert await act("budget", "GET") == await rig.cli("budget", "facts")
        assert (await act("budget", "DELETE"))["tokens"] is None

        await rig.sql("UPDATE enrich.task_state SET version = 'old' WHERE target_key IN ('1', '2')")
        for choice, rows in [({"all": True}, 6), ({"where": "id > 3"}, 3), ({"limit": 4}, 4), ({"skipped": True}, 0)]:
            assert (await act("rerun", dry_run=True, **choice))["rows"] == rows
        assert await rig.states() == {"done": 6}
        assert [(await act("rerun", **choice))["rows"] for choice in ({"stale": True}, {"keys": [3]})] == [2, 1]
        await rig.sql("INSERT INTO docs VALUES (7, 'new')")
        await act("enqueue", keys=[7])
        assert await act("cancel") == {"task": "facts", "cancelled": 4, "running": 0}
        assert await rig.states() == {"done": 6, "cancelled": 1}  # a cancelled rerun is done again
        assert (await act("rerun", cancelled=True, dry_run=True))["rows"] == 1

        await rig.sql("DELETE FROM docs WHERE id = 6")
        assert await act("prune", orphans=True, dry_run=True) == await rig.cli(
            "prune", "facts", "--orphans", "--dry-run"
        )
        assert await rig.value("SELECT count(*) FROM enrich.results") == 6
        assert (await act("prune", orphans=True))["results"] == 1

        for method, path, body, status, message in [
            ("GET", "profile?group_by=colour", None, 422, "group_by: "),
            ("GET", "profile?since=soon", None, 400, "an age such as"),
            ("GET", "tasks/facts/why", None, 422, "key: "),
            ("GET", "tasks/facts/why?key=%00", None, 400, "NUL"),
            ("GET", "tasks/fatcs/why?key=1", None, 404, 'the closest is "facts"'),
            ("PUT", "tasks/facts/budget", {"tokens": 0}, 400, "from 1 to"),
            ("POST", "tasks/fatcs/rerun", {"all": True}, 404, "No task"),
            ("POST", "tasks/facts/rerun", {}, 400, "Say which rows"),
            ("POST", "tasks/facts/rerun", {"keys": [], "all": True}, 422, "keys: "),
            ("POST", "tasks/facts/rerun", {"where": "colour = 1"}, 400, "colour"),
            ("POST", "tasks/facts/rerun", {"where": "id = \0"}, 422, "NUL"),
            ("POST", "tasks/facts/prune", {}, 422, "orphans: "),
            ("POST", "tasks/facts/prune?dry_run=true", {"orphans": True}, 422, "not in the URL"),
            ("POST", "schedules/none/run", None, 404, "No schedule"),
        ]:
            found, _, said = failure(await api.request(method, f"/api/{path}", json=body))
            assert (found, message in said) == (status, True), (path, body, said)
        assert await rig.states() == {"done": 5, "cancelled": 1}


async def test_why_takes_any_key_and_schedules_are_steered(rig):
    rig.app(f"""{ONE_TASK}\n@fleet.task("bare")\nasync def bare(job): pass\nfleet.schedule("tidy", bare, every=60)""")
    await rig.docs(1)
    url, _ = await asyncio.gather(start_console(rig), rig.cli("migrate"))
    await dead_rows(rig, [7], "timeout")
    async with client(url) as api:

        async def why(task, key):
            return (await api.get(f"/api/tasks/{task}/why", params={"key": key})).json()

        assert await why("facts", 7) == await rig.cli("why", "facts", 7)
        await api.post("/api/tasks/bare/enqueue", json={"keys": KEYS})
        for key in KEYS:
            answer = await why("bare", key)
            assert (answer["key"], answer["answer"]) == (key, "waiting")

        assert (await api.post("/api/schedules/tidy/pause")).json()["paused"]
        assert [(await api.post("/api/schedules/tidy/run")).json()["added"] for _ in range(2)] == [True, False]
        await until(lambda: rig.value("SELECT state = 'queued' FROM enrich.task_state WHERE schedule = 'tidy'"))
        assert (await api.get("/api/schedules")).json() == await rig.cli("schedule", "list")
        assert not (await api.post("/api/schedules/tidy/resume")).json()["paused"]
