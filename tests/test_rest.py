"""The REST API: its actions, its errors and who may call it."""

import asyncio
import contextlib
import re
import socket

import pytest
from console import TOKEN, client, dead_rows, held_port, start_console
from hypothesis import given
from hypothesis import strategies as st
from rig import until

from enrich_console.web import monitor
from enrich_console.web.backend import Backend
from enrich_console.web.guard import BODY_BYTES
from enrich_fleet.settings import load_settings

JSON = {"content-type": "application/json"}


@pytest.fixture
async def api(rig):
    await rig.docs(20)
    url, _ = await asyncio.gather(start_console(rig), rig.cli("migrate"))
    async with client(url) as api:
        yield api


def failure(response):
    assert list(response.json()) == ["error"], response.text
    return response.status_code, response.json()["error"]["kind"], response.json()["error"]["message"]


@contextlib.contextmanager
def hanging_up():
    """A port that accepts and closes at once, as a proxy does whose broker is down."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.get_running_loop().add_reader(listener, lambda: listener.accept()[0].close())
        try:
            yield listener.getsockname()[1]
        finally:
            asyncio.get_running_loop().remove_reader(listener)


def operations(description):
    paths = description["paths"].items()
    return [(method, re.sub(r"{\w+}", "facts", path)) for path, methods in paths for method in methods]


async def test_each_action_does_and_answers_what_its_command_does(rig, api):
    enqueued = (await api.post("/api/tasks/facts/enqueue", json={"keys": [1, "02", 99], "payload": {"a": 1}})).json()
    assert (enqueued["enqueued"], enqueued["missing"]) == (2, ["99"])
    assert await rig.ledger("target_key, priority, payload") == [("1", 1, '{"a": 1}'), ("2", 1, '{"a": 1}')]
    await dead_rows(rig, [3, 4], "timeout")
    await dead_rows(rig, [5], "handler_error", replays=3)
    assert (await api.get("/api/dlq", params={"task": "facts"})).json() == await rig.cli("dlq", "list")

    async def replay(**body):
        report = (await api.post("/api/dlq/replay", json=body)).json()
        return report["replayed"], report["exhausted"], (await rig.states()).get("dead")

    assert await replay(dry_run=True) == (2, 1, 3)
    assert await replay(task="facts", keys=[3]) == (1, 0, 2)
    assert await replay(cause="handler_error") == (0, 1, 2)
    assert await replay(force=True) == (2, 0, None)
    assert (await api.post("/api/tasks/facts/enqueue", json={"all": True})).json()["enqueued"] == 15

    assert (await api.post("/api/tasks/facts/pause")).json() == {"task": "facts", "paused": True, "cancelled_rows": 0}
    assert (await api.put("/api/cap", json={"calls": 3})).json() == {"override": 3}
    await rig.depth_reaches("enrich.facts", 18)
    status = (await api.get("/api/status")).json()
    assert (status["cap"], status["tasks"][0]["paused"], status["tasks"][0]["states"]["queued"]) == (3, True, 20)
    assert status.keys() == (await rig.cli("status")).keys()
    await api.post("/api/tasks/facts/resume")
    await api.delete("/api/cap")
    status = (await api.get("/api/overview", params={"fresh": True})).json()["status"]
    assert (status["cap"], status["tasks"][0]["paused"]) == (8, False)
    assert "POST /api/tasks/facts/pause" in rig.console.log.read_text()
    assert await rig.console.stop() == 0


async def test_bad_requests_get_one_shape_that_names_the_cause_and_change_nothing(rig, api):
    await dead_rows(rig, [3], "timeout")
    enqueue, replay = "/api/tasks/facts/enqueue", "/api/dlq/replay"
    for method, path, body, status, message in [
        ("POST", "/api/tasks/fatcs/pause", None, 404, 'the closest is "facts"'),
        ("POST", "/api/tasks/a%00b/pause", None, 404, "No task"),
        ("GET", "/api/dlq?task=fatcs", None, 404, 'the closest is "facts"'),
        ("GET", "/api/nothing", None, 404, "/docs lists"),
        ("GET", "/static/nothing.js", None, 404, "/docs lists"),
        ("GET", "/api/tasks/facts/pause", None, 405, "There is no GET"),
        ("GET", "/api/overview?after=noon", None, 422, "after: "),
        ("PUT", "/api/cap", '{"calls": 0}', 400, "from 1 to 100,000"),
        ("PUT", "/api/cap", '{"calls": true}', 422, "calls: "),
        ("PUT", "/api/cap", '{"calls": ', 422, "not JSON"),
        ("POST", enqueue, "{}", 422, 'either "keys"'),
        ("POST", enqueue, '{"keys": [1], "all": true}', 422, 'either "keys"'),
        ("POST", enqueue, '{"keys": [1, "two"]}', 400, '"two"'),
        ("POST", enqueue, '{"keys": [1, null]}', 422, "keys.1: "),
        ("POST", enqueue, r'{"keys": ["\u0000"]}', 400, "NUL"),
        ("POST", enqueue, r'{"keys": ["\ud800"]}', 400, "broken character"),
        ("POST", enqueue, '{"keys": [1], "priority": 9}', 400, "A priority is"),
        ("POST", enqueue, '{"keys": [1], "payload": NaN}', 400, "payload"),
        ("POST", replay, None, 422, "required"),
        ("POST", replay, '{"dryrun": true}', 422, "dryrun: "),
        ("POST", replay + "?dry_run=true", "{}", 422, "not in the URL"),
        ("POST", replay, '{"task": "facts", "keys": []}', 422, "keys: "),
        ("POST", replay, '{"task": ""}', 404, "No task"),
        ("POST", replay, r'{"task": "\ud800"}', 404, "No task"),
        ("POST", replay, '{"cause": "timeuot"}', 404, 'the closest is "timeout"'),
        ("POST", replay, '{"keys": [3]}', 400, "name the task"),
    ]:
        found, _, said = failure(await api.request(method, path, content=body, headers=JSON))
        assert (found, message in said) == (status, True), (path, body, said)
    assert "Content-Type" in failure(await api.post(replay, data={"dry_run": "true"}))[2]

    async def in_chunks():
        yield b" " * (BODY_BYTES + 1)

    for body in b" " * (BODY_BYTES + 1), in_chunks():
        assert failure(await api.post(replay, content=body, headers=JSON))[:2] == (413, "too_large")
    assert await rig.states() == {"dead": 1}
    assert (await api.get("/api/status")).json()["cap"] == 8


async def test_without_a_token_no_other_site_or_name_gets_in(rig, api):
    port = api.base_url.port
    described = operations((await api.get("/openapi.json")).json())
    for headers in (
        {"origin": "https://other.example"},
        {"origin": f"http://127.0.0.1:{port + 1}"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"host": f"other.example:{port}", "origin": f"http://other.example:{port}", "sec-fetch-site": "same-origin"},
        {"host": "127.0.0.1.other.example"},
        {"host": f"localhost:{port}@other.example"},
    ):
        for method, path in described:
            response = await api.request(method, path, headers=headers)
            assert response.status_code == (200 if path == "/health" else 403), (headers, path)
            assert "access-control-allow-origin" not in response.headers
    assert await rig.value("SELECT paused_by IS NULL FROM enrich.tasks")
    for host in f"localhost:{port}", f"[::1]:{port}", "127.0.0.1:9999":  # the last as through an SSH tunnel
        assert (await api.get("/api/dlq", headers={"host": host, "origin": f"http://{host}"})).status_code == 200


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
async def test_a_token_is_required_everywhere_and_never_logged(rig, host):
    (rig.folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
    await rig.docs(1)
    starting = start_console(rig, "--host", host, CONSOLE_TOKEN_FILE=rig.folder / "token")
    url, _ = await asyncio.gather(starting, rig.cli("migrate"))
    good = {"authorization": f"Bearer {TOKEN}", "host": "console.example"}
    async with client(url) as api:
        assert (await api.get("/health")).json() == {"status": "ok"}
        described = operations((await api.get("/openapi.json", headers=good)).json())
        for method, path in {*described, ("get", "/openapi.json"), ("get", "/nothing")} - {("get", "/health")}:
            for wrong in b"", b"Bearer", f"Bearer {TOKEN}0".encode(), f"Basic {TOKEN}".encode(), b"Bearer \xe9":
                response = await api.request(method, path, headers={"authorization": wrong}, params={"token": TOKEN})
                assert failure(response)[:2] == (401, "unauthorized")
        assert (await api.post("/api/tasks/facts/pause", headers=good)).json()["paused"]
        assert TOKEN not in (await api.get("/api/overview", headers=good)).text
    assert await rig.console.stop() == 0
    assert TOKEN not in rig.console.log.read_text()


async def test_serve_refuses_in_one_line_what_it_cannot_do_safely(rig):
    (rig.folder / "empty").write_text("\n")
    with held_port(listening=True) as taken:
        cases = {
            "set CONSOLE_TOKEN": rig.run("serve", "--host", "0.0.0.0", "--port", 0),
            "is set, but empty": rig.run("serve", "--port", 0, CONSOLE_TOKEN_FILE=rig.folder / "empty"),
            "Address already in use": rig.run("serve", "--port", taken),
        }
        for message, ran in zip(cases, await asyncio.gather(*cases.values()), strict=True):
            assert (ran.code, ran.err.count("\n"), message in ran.err) == (1, 1, True), ran.err


@pytest.mark.parametrize("missing", ["servers", "settings", "schema", "broker"])
async def test_it_starts_without_what_it_needs_and_says_what_is_wrong(rig, missing):
    with held_port() as closed, hanging_up() as curt:
        env, expected = {
            "servers": (
                {
                    "DATABASE_URL": f"postgresql://u:hunter2@127.0.0.1:{closed}/d",
                    "AMQP_URL": f"amqp://u:hunter2@127.0.0.1:{closed}/",
                },
                {"database": "is not answering", "broker": "is not answering"},
            ),
            "settings": (
                {"DATABASE_URL": "", "AMQP_URL": "", "ENRICH_HOME": rig.folder},
                {"database": "DATABASE_URL is not set", "broker": "AMQP_URL is not set"},
            ),
            "schema": ({}, {"database": "enrich migrate"}),
            "broker": (
                {"AMQP_URL": f"amqp://u:hunter2@127.0.0.1:{curt}/"},
                {"database": "enrich migrate", "broker": "is not answering"},
            ),
        }[missing]
        async with client(await start_console(rig, **env)) as api:

            async def problems():
                overview = (await api.get("/api/overview", params={"fresh": True})).json()
                return {problem["part"]: problem["message"] for problem in overview["problems"]}

            assert (await api.get("/health")).status_code == 200
            # Which error a driver raises for a closed connection depends on a race, so look several times.
            for _ in range(10):
                assert "console" not in await problems()
            found = await until(problems)
            assert found.keys() == expected.keys()
            assert all(expected[part] in found[part] for part in found), found
            assert failure(await api.get("/api/status")) == (503, "unavailable", found["database"])
            assert "hunter2" not in str(found) + rig.console.log.read_text()
            assert await rig.value("SELECT to_regnamespace('enrich')") is None


async def test_viewers_share_readings_and_history_gathers_without_any(rig, monkeypatch):
    await rig.docs(3)
    await rig.cli("enqueue", "facts", "--all")
    await rig.depth_reaches("enrich.facts", 3)
    urls = {name.lower(): rig.env[name] for name in ("DATABASE_URL", "AMQP_URL", "RABBITMQ_MANAGEMENT_URL")}
    readings = []

    async def watch(backend):
        readings.append(backend)
        return monitor.Point(at=len(readings))

    async with Backend(load_settings(**urls), "test", 1, 30) as backend:
        monkeypatch.setattr(monitor, "_POINT_EVERY_S", 0)
        monkeypatch.setattr(monitor, "_WATCHED", monitor.Rest(3600, 0, 3600))
        monkeypatch.setattr(monitor, "_UNWATCHED", monitor.Rest(0, 0, 0))
        async with monitor.Monitor(backend, {"count": watch}) as shared:
            await until(lambda: len(readings) >= 3)
            monkeypatch.setattr(monitor, "_UNWATCHED", monitor.Rest(3600, 0, 3600))
            await shared.overview(fresh=True)
            await until(lambda: shared._began is None)
            before = len(readings)
            views = [await shared.overview() for _ in range(200)]
            assert len(readings) == before == views[-1].reports["count"].at
            history = views[0].history
            assert len(history) == before
            # A slow quorum queue reports zeros.
            assert {point.queues["enrich.facts"][0] for point in history if "enrich.facts" in point.queues} == {3}
            assert (await shared.overview(after=history[-2].at)).history == history[-1:]

            monkeypatch.setattr(monitor, "HISTORY_S", 0)
            await asyncio.gather(*(shared.overview(fresh=True) for _ in range(200)))
            await until(lambda: len(readings) > before and shared._began is None)
            assert (len(readings), len((await shared.overview()).history)) == (before + 1, 1)


@given(st.floats(0, 5))
def test_the_reader_is_busy_for_a_bounded_share_of_the_time(took_s):
    assert took_s / (took_s + monitor._WATCHED.after(took_s)) <= 0.2 + 1e-9
    assert took_s / (took_s + monitor._UNWATCHED.after(took_s)) <= 0.1 + 1e-9
