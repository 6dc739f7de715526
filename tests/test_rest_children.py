"""`try` and `doctor` over REST: they run the user's code, which must never harm the console."""

import asyncio
import contextlib

import httpx
import psutil
import pytest
from console import TOKEN, address, client, held_port, start_console
from fastapi import HTTPException, Request
from rig import ONE_TASK, until
from test_rest import failure
from test_rest_steering import KEYS

from enrich_console.doctor.findings import Checkup
from enrich_console.web import children
from enrich_fleet.settings import load_settings
from loadtest.model_server import failure as refusal

APP = """
import signal, subprocess
@fleet.task("echo")
async def echo(job):
    print("noise " * 50_000), os.write(1, b"noise")
    return [job.key, job.payload, os.environ.get("CONSOLE_TOKEN")]
@fleet.task("crash")
async def crash(job): os.kill(os.getpid(), signal.SIGKILL)
@fleet.task("hang")
async def hang(job):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    helper = subprocess.Popen(["sleep", "600"])
    open(f"{os.path.dirname(__file__)}/{job.key}.pids", "w").write(f"{os.getpid()} {helper.pid}")
    time.sleep(600)
"""


async def console_with_app(rig, **env):
    rig.console = rig.start("serve", "--port", "0", **env)
    return client(await address(rig.console))


async def hanging(rig, key):
    file = rig.folder / f"{key}.pids"
    return [psutil.Process(int(pid)) for pid in await until(lambda: file.exists() and file.read_text().split())]


def ended(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


async def test_try_runs_the_file_as_it_is_now_and_reports_also_when_rows_fail(rig):
    await rig.docs(3)
    (rig.folder / "key").write_text("key-of-the-proxy\n")
    settings = {"LLM_API_KEY_FILE": rig.folder / "key", "LLM_HEADERS": '{"x-own": "{task}"}', "CONSOLE_TOKEN": TOKEN}
    async with await console_with_app(rig, **settings) as api:
        api.headers["authorization"] = f"Bearer {TOKEN}"

        def trial(task, **body):
            return api.post(f"/api/tasks/{task}/try", json=body)

        assert [row["value"] for row in (await trial("facts", limit=1)).json()["rows"]] == [{"summary": "doc 1"}]
        assert [rig.model.calls[0].headers[name] for name in ("authorization", "x-own")] == [
            "Bearer key-of-the-proxy",
            "facts",
        ]

        async def refuse(call):
            return refusal(400, "too odd") if "3" in call.prompt else None

        rig.model.script = refuse
        rig.app(ONE_TASK.replace("{body}", "edited {body}") + APP)
        rows = (await trial("facts", keys=[2, 3])).raise_for_status().json()["rows"]
        assert [(row["state"], row["value"]) for row in rows] == [
            ("done", {"summary": "edited doc 2"}),
            ("failed", None),
        ]
        rows = (await trial("echo", keys=KEYS, payload="-é")).json()["rows"]
        assert [row["value"] for row in rows] == [[key, "-é", None] for key in KEYS]

        for task, body, status, message in [
            ("crash", {"keys": [1]}, 502, "exit code 137"),
            ("--help", {}, 404, 'No task "--help"'),
            ("facts", {"keys": [99]}, 400, "No eligible row"),
            ("a%00b", {}, 422, "NUL"),
            ("facts", {"keys": [1], "limit": 1}, 422, 'either "keys" or "limit"'),
            ("facts", {"keys": list(range(101))}, 422, "at most 100"),
            ("echo", {"keys": [1], "payload": "x" * 200_000}, 413, "payload"),
        ]:
            found, _, said = failure(await trial(task, **body))
            assert (found, message in said) == (status, True), (task, said)
        rig.app("def broken(:")
        assert "SyntaxError" in failure(await trial("facts"))[2]


async def test_doctor_answers_while_postgres_is_away_and_try_says_what_it_lacks(rig):
    with held_port() as closed:
        away = {"DATABASE_URL": f"postgresql://u:hunter2@127.0.0.1:{closed}/d"}
        async with client(await start_console(rig, **away)) as bare, await console_with_app(rig, **away) as api:
            assert "Set ENRICH_APP" in failure(await bare.post("/api/tasks/facts/try", json={}))[2]
            checkup, trial = await asyncio.gather(bare.post("/api/doctor"), api.post("/api/tasks/facts/try", json={}))
    assert failure(trial)[:2] == (503, "unavailable")
    levels = {finding["subject"]: finding["level"] for finding in checkup.raise_for_status().json()["findings"]}
    assert (levels["database"], levels["model chat"], checkup.json()["healthy"]) == ("problem", "ok", False)
    assert "hunter2" not in checkup.text + trial.text


async def test_a_tried_app_reads_the_same_environment_as_on_a_runner(rig):
    rig.app('@fleet.task("shards")\nasync def shards(job): return os.environ["KG_SHARDS"]')
    async with await console_with_app(rig, KG_SHARDS=3) as api:
        assert (await api.post("/api/tasks/shards/try", json={"keys": [1]})).json()["rows"][0]["value"] == "3"


async def test_the_console_of_up_has_the_app_that_up_was_given(rig):
    await rig.docs(1)
    up = rig.start("up", "--app", str(rig.env["ENRICH_APP"]), "--port", "0", ENRICH_APP="")
    async with client(await address(up)) as api:
        assert (await api.post("/api/tasks/facts/try", json={})).json()["rows"][0]["state"] == "done"
    assert await up.stop() == 0


@pytest.mark.parametrize("end", ["stop", "kill"])
async def test_hung_children_are_few_and_end_with_their_request_or_the_console(rig, end):
    rig.app(APP)
    async with await console_with_app(rig) as api:
        left, kept = [asyncio.create_task(api.post("/api/tasks/hang/try", json={"keys": [key]})) for key in "ab"]
        of_left, of_kept = await hanging(rig, "a"), await hanging(rig, "b")
        assert failure(await api.post("/api/doctor"))[:2] == (429, "busy")
        left.cancel()
        await until(lambda: ended(of_left))
        assert not ended(of_kept[:1])
        if end == "stop":
            assert await rig.console.stop() == 0
            assert failure(await kept)[:2] == (503, "unavailable")
        else:
            rig.console.kill()
            with pytest.raises(httpx.TransportError):
                await kept
        await until(lambda: ended(of_kept))


async def test_a_child_is_ended_at_the_time_limit_and_frees_its_place(rig, monkeypatch):
    monkeypatch.setattr(children, "TIMEOUT_S", 0.5)
    monkeypatch.setattr(children, "AT_ONCE", 1)
    runs = children.Children(load_settings(enrich_app=rig.app("time.sleep(600)")), asyncio.Event())
    for _ in range(2):
        with pytest.raises(HTTPException, match="504"):
            await runs.report(Request({"type": "http"}, asyncio.Event().wait), Checkup, "try", "facts")
