"""What can be known about a deploy without an engine: the stacks as Docker reads them, and what runs in the image."""

import asyncio
import json
import re
import shutil
import ssl
import subprocess
import sys
import tomllib

import pytest
import trustme
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from rig import until

from enrich_console.local.daemon import free_port
from enrich_fleet.errors import EnrichError
from enrich_fleet.settings import Settings
from loadtest.processes import clean_environment
from stack.deployer import STACK_FOLDER, fleet, images, rollout, services, swarm
from stack.deployer.site import read_site

SITE = {
    "ENRICH_APP": "tasks.py",
    "DATABASE_URL": "postgresql://app:database-password@db/app",
    "AMQP_URL": "amqp://app:broker-password@mq/",
    "CONSOLE_TOKEN": "token-password-0123456789abcdef",
}


@pytest.fixture
def site(tmp_path):
    (tmp_path / "tasks.py").touch()

    def read(more="", encoding="utf-8", newline="\n", **settings):
        text = "".join(f"{name}={value}\n" for name, value in (SITE | settings).items()) + more
        (tmp_path / "fleet.env").write_text(text, encoding, newline=newline)
        return read_site(tmp_path / "fleet.env")

    return read


@pytest.fixture
def config(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    if not shutil.which("docker") or "config" not in swarm.docker("stack", "--help"):
        pytest.skip("needs a docker command that has `stack config`")
    return lambda file, values, more=None: yaml.safe_load(swarm.stack_command("config", file, values, more or {}))


def seconds(duration):
    return sum(int(n) * {"h": 3600, "m": 60, "s": 1}[unit] for n, unit in re.findall(r"(\d+)([hms])", duration))


def test_the_fleet_stack_has_the_promised_shape_whatever_the_shell_sets(config, monkeypatch):
    monkeypatch.setenv("RUNNER_REPLICAS", "99")
    stack = config("fleet.yml", {"IMAGE": "image:1"})["services"]
    replicas = {name: service["deploy"]["replicas"] for name, service in stack.items()}
    assert replicas == {"scheduler": 1, "runner": 5, "dlq-replay": 0, "console": 1}
    runner = stack["runner"]
    assert (runner["environment"]["PREFETCH"], runner["environment"]["LLM_MAX_IN_FLIGHT"]) == ("2", "8")
    assert runner["deploy"]["placement"]["constraints"] == ["node.labels.gpu == true"]
    for name, service in stack.items():
        assert seconds(service["stop_grace_period"]) > Settings.model_fields["stop_grace_s"].default + 5
        assert service["deploy"]["update_config"]["failure_action"] == "rollback"
        assert service["deploy"]["resources"]["limits"].keys() == {"cpus", "memory"}
        assert ("healthcheck" in service) == (name != "dlq-replay")
        files = {path for name, path in service["environment"].items() if name.endswith("_FILE")}
        assert files == {f"/run/secrets/{secret['source']}" for secret in service["secrets"]}


def test_the_services_stack_has_no_password_or_port_and_stays_with_its_volumes(config):
    stack = config("services.yml", {})["services"]
    assert stack.keys() == {"postgres", "rabbitmq", "prometheus"}
    for service in stack.values():
        assert "ports" not in service
        assert all(name.endswith("_FILE") for name in service.get("environment", ()) if "PASS" in name)
        assert service["deploy"]["placement"]["constraints"] == ["node.labels.enrich-data == true"]
        assert service["deploy"]["update_config"]["order"] == "stop-first"
    assert stack["rabbitmq"]["hostname"] == "rabbitmq"


def test_a_site_s_settings_reach_the_services_and_its_secrets_only_those_that_use_them(config, site, tmp_path):
    (tmp_path / "own.key").write_bytes(b"\xffown-password")
    given = site(
        LLM_URL="http://user:proxy-password@gpumon/v1",
        LLM_API_KEY="key-password",
        OWN_KEY_FILE="own.key",
        FRESHRSS_API_PASSWORD="feed-password",
        GREETING="'5 $a {{b}} é😀'",
        PREFETCH=3,
        STOP_GRACE_S=600,
        SCHEDULER_REPLICAS=2,
    )
    scaled = {
        f"enrich_{name}": {"Spec": {"Mode": {"Replicated": {"Replicas": 7}}}} for name in ("dlq-replay", "scheduler")
    }
    stored = {name.lower(): {"external": True, "name": f"v2_{name}"} for name in given.secrets}
    stack = config("fleet.yml", fleet.variables(given, scaled) | {"IMAGE": "image:1"}, fleet.additions(given, stored))

    assert "-password" not in str(stack)
    assert {secret["name"] for secret in stack["secrets"].values()} == {f"v2_{name}" for name in given.secrets}
    runner = stack["services"]["runner"]
    assert (runner["environment"]["PREFETCH"], runner["environment"]["GREETING"]) == ("3", '5 $a {{"{{"}}b}} é😀')
    assert seconds(runner["stop_grace_period"]) == 620
    replicas = {name: service["deploy"]["replicas"] for name, service in stack["services"].items()}
    assert replicas == {"scheduler": 2, "runner": 5, "dlq-replay": 7, "console": 1}
    mounted = {name: {secret["source"] for secret in each["secrets"]} for name, each in stack["services"].items()}
    assert mounted["scheduler"] == {"database_url", "amqp_url", "own_key", "freshrss_api_password"}
    assert mounted["runner"] == mounted["scheduler"] | {"llm_url", "llm_api_key"}
    assert mounted["console"] == mounted["runner"] | {"console_token"}
    # So that its `try` and `doctor` see the app and the model as a runner does.
    console = stack["services"]["console"]
    assert runner["environment"].items() - console["environment"].items() == {("METRICS_PORT", "9100")}
    assert console["deploy"]["resources"]["limits"]["memory"] == runner["deploy"]["resources"]["limits"]["memory"]


def test_every_direct_dependency_is_pinned_and_no_index_is_named():
    project = tomllib.loads((STACK_FOLDER.parent / "pyproject.toml").read_text())
    text = (STACK_FOLDER / "constraints.txt").read_text()
    pins = [re.fullmatch(r"([\w.-]+)==(\S+)( ; .*)?", line) for line in text.splitlines() if not line.startswith("#")]
    assert all(pins)
    assert "://" not in text
    extras = [line for extra in project["project"].get("optional-dependencies", {}).values() for line in extra]
    for wanted in map(
        Requirement, [*project["project"]["dependencies"], *extras, *project["build-system"]["requires"]]
    ):
        versions = [pin[2] for pin in pins if pin[1] == canonicalize_name(wanted.name)]
        assert any(version in wanted.specifier for version in versions), f"{wanted} is not pinned: run stack/pin"


def test_the_build_is_sent_every_package_and_nothing_else_from_the_clone():
    project = tomllib.loads((STACK_FOLDER.parent / "pyproject.toml").read_text())
    rules = [line for line in (STACK_FOLDER.parent / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    sent = {rule[1:] for rule in rules if rule.startswith("!") and not rule.startswith("!stack/")}
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert sent == {"pyproject.toml", project["project"]["readme"], *packages}


def test_a_settings_file_reads_the_same_as_people_save_it_and_takes_nothing_from_the_shell(site, monkeypatch):
    clean = site(LLM_MODEL="my pool", LLM_HEADERS='{"x-task": "{task}"}')
    monkeypatch.setenv("LLM_API_KEY_FILE", "/missing")
    monkeypatch.setenv("STOP_GRACE_S", "1")
    typed = """\n# a note\nexport LLM_MODEL = "my pool"  # ours\nLLM_API_KEY=\nLLM_HEADERS='{"x-task": "{task}"}'"""
    assert site(typed, encoding="utf-8-sig", newline="\r\n") == clean
    assert site(PREFECH=1).notes()[0].endswith("Did you mean PREFETCH?")
    assert site(KG_SHARD=1).notes()[0].endswith("Did you mean KG_SHARDS?")
    assert site(KG_SHARDS=1, FRESHRSS_URL="https://feeds/", FRESHRSS_API_PASSWORD="feed-password").notes() == []


def test_a_private_authority_is_deployed_as_plain_pem_however_it_was_saved(site, tmp_path):
    first, second = (trustme.CA().cert_pem.bytes().decode() for _ in range(2))
    (tmp_path / "ca.pem").write_text(f"{first}# Autorité\n{second}", "utf-8-sig", newline="\r\n")
    given = site(SSL_CERT_FILE="ca.pem")
    assert (given.secrets["SSL_CERT"].decode().splitlines(), given.notes()) == ((first + second).splitlines(), [])
    for content in (ssl.PEM_cert_to_DER_cert(first), first.replace("MII", "é").encode(), first[:-90].encode()):
        (tmp_path / "ca.pem").write_bytes(content)
        with pytest.raises(EnrichError, match="SSL_CERT_FILE must hold PEM certificates"):
            site(SSL_CERT_FILE="ca.pem")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"CONSOLE_TOKEN": "", "AMQP_URL": ""}, "does not set AMQP_URL, CONSOLE_TOKEN"),
        ({"CONSOLE_TOKEN": "$(openssl rand -hex 32)"}, "Line 4 .* needs a shell"),
        ({"more": "\n\nLLM_API_KEY key-password"}, "Line 7 .* is not NAME=value"),
        ({"more": "LLM_API_KEY='key-password"}, "Line 5 .* is not NAME=value"),
        ({"encoding": "utf-16"}, "is not UTF-8"),
        ({"LLM_URL": "http://localhost:4000/v1"}, "LLM_URL names a loopback address"),
        ({"AMQP_URL": "amqp://a:b-password@127.0.0.1/"}, "AMQP_URL names a loopback address"),
        ({"FRESHRSS_URL": "http://localhost/"}, "FRESHRSS_URL names a loopback address"),
        ({"FRESHRSS_USER_FILE": "fleet.env"}, "FRESHRSS_USER is not a secret"),
        ({"DATABASE_URL": "mysql://a:b-password@db"}, "DATABASE_URL must be a URL"),
        ({"DATABASE_URL_FILE": "url"}, "Both DATABASE_URL and DATABASE_URL_FILE"),
        ({"OWN_FILE": "missing"}, "OWN_FILE names .*missing, which cannot be read"),
        ({"PREFETCH": 0}, "PREFETCH must be a whole number"),
        ({"RUNNER_REPLICAS": "five"}, 'RUNNER_REPLICAS cannot be "five"'),
        ({"METRICS_PORT": 1234}, "The stack sets METRICS_PORT itself"),
        ({"ENRICH_APP": "task.py"}, "ENRICH_APP must name a .py file"),
    ],
)
def test_a_bad_settings_file_is_refused_by_name_with_no_password_shown(site, changes, message):
    with pytest.raises(EnrichError, match=message) as refused:
        site(**changes)
    assert "-password" not in str(refused.value)


def test_the_script_refuses_the_example_as_it_comes_in_one_line():
    command = [sys.executable, "-P", "-m", "stack.deployer", STACK_FOLDER / "fleet.env.example"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1
    assert re.fullmatch(r"error: \S+ does not set DATABASE_URL, AMQP_URL, CONSOLE_TOKEN.\n", ran.stderr)


def test_the_services_stack_runs_only_the_servers_that_the_urls_name_and_needs_real_passwords(site):
    given = site(
        AMQP_URL="amqp://enrich:0123456789abcdef@rabbitmq/", DATABASE_URL="postgresql://postgres:x@db/postgres"
    )
    assert [services.password_for(given, server) for server in ("postgres", "rabbitmq")] == [None, "0123456789abcdef"]
    with pytest.raises(EnrichError, match="16 or more"):
        services.password_for(site(AMQP_URL="amqp://enrich:guest@rabbitmq/"), "rabbitmq")


def test_only_the_app_goes_into_the_image_even_when_everything_is_included(site, tmp_path, tmp_path_factory):
    for name in ("helper.py", "dump.sql", "own.key", "old.env", ".env", "lib/a.py", "lib/.git/config", ".venv/b.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")

    def gathered(**settings):
        images.gather_app(site(OWN_FILE="own.key", **settings), into := tmp_path_factory.mktemp("context"))
        return {str(file.relative_to(into)) for file in into.rglob("*") if file.is_file()}

    assert gathered() == {"tasks.py", "helper.py", "requirements.txt"}
    assert gathered(INCLUDE=".") == gathered(INCLUDE="lib *.sql") == gathered() | {"lib/a.py", "dump.sql"}
    for pattern in ("missing", ".."):
        with pytest.raises(EnrichError, match="must match something inside"):
            gathered(INCLUDE=pattern)


def test_a_rollout_is_finished_only_when_the_new_image_runs_and_fails_when_swarm_gives_up():
    def left(*tasks, update=None):
        spec = {"Mode": {"Replicated": {"Replicas": 1}}, "TaskTemplate": {"ContainerSpec": {"Image": "new"}}}
        service = {"Spec": spec} | ({"PreviousSpec": {}, "UpdateStatus": {"State": update}} if update else {})
        fields = "Image", "DesiredState", "CurrentState", "Error"
        listed = [{"Name": "s_runner.1", "Node": "gpu1"} | dict(zip(fields, task, strict=True)) for task in tasks]
        return rollout.unfinished({"s_runner": service}, listed)

    old, new = ("old", "Running", "Running 1 hour ago", ""), ("new", "Running", "Running 1 second ago", "")
    crashed = "new", "Shutdown", "Failed 1 second ago", "exit 1"
    assert left(old, ("new", "Running", "Starting 1 second ago", "")) == ["s_runner, 0 of 1 up"]
    assert left(("new", "Running", "Pending 1 second ago", "no node")) == ["s_runner, 0 of 1 up (no node)"]
    assert left(new, update="updating") == ["s_runner to stay up"]
    assert not left(new, crashed, update="completed")
    for update in (None, "rollback_started", "rollback_completed", "paused"):
        with pytest.raises(rollout.Failed, match="s_runner failed on gpu1: exit 1"):
            left(crashed, update=update)


async def test_a_release_is_confirmed_only_when_every_live_replica_reports_it(rig):
    async def left():
        return fleet.unconfirmed((await rig.cli("status"))["replicas"], "r1", {"scheduler": 1, "runner": 1})

    await rig.docs(1)
    old = rig.start("runner", ENRICH_RELEASE="old-r1", LEASE_S=30)
    await rig.runners_up(1)
    missing_scheduler, missing_runner, other = await left()
    assert (missing_scheduler, missing_runner) == ("1 of 1 schedulers to report", "1 of 1 runners to report")
    assert f":{old.pid} (0.1.0+old-r1)" in other
    rig.fleet(ENRICH_RELEASE="r1", LEASE_S=30)
    await until(lambda: rig.value("SELECT count(*) = 3 FROM enrich.replicas"))
    assert await left() == [other]
    await old.stop()
    assert await left() == []


async def in_image(script, *arguments, folder, stdin=""):
    command = [sys.executable, STACK_FOLDER / "image" / script, *map(str, arguments)]
    env = clean_environment() | {"TMPDIR": str(folder)}
    return await asyncio.to_thread(subprocess.run, command, input=stdin, env=env, capture_output=True, text=True)


async def test_preflight_names_what_would_stop_a_runner_and_changes_nothing(rig):
    async def preflight(**changes):
        settings = {name: str(value) for name, value in (rig.env | changes).items()}
        secrets = {name: settings.pop(name).encode().hex() for name in ("DATABASE_URL", "AMQP_URL")}
        given = json.dumps({"environment": settings, "secrets": secrets})
        script = STACK_FOLDER / "image/preflight.py"
        ran = await in_image("with_settings.py", sys.executable, script, folder=rig.folder, stdin=given)
        assert len(ran.stderr.splitlines()) == ran.returncode, ran.stderr
        return ran.stderr

    assert "docs" in await preflight()
    await rig.docs(1)
    assert await preflight() == ""
    assert "No module named 'absent'" in await preflight(ENRICH_APP=rig.app("import absent", "other.py"))
    assert "LLM_MODEL is not set" in await preflight(LLM_MODEL="")
    assert "RabbitMQ" in await preflight(AMQP_URL=f"amqp://a:b@127.0.0.1:{free_port()}/")
    assert "Postgres" in await preflight(DATABASE_URL=re.sub(r":[^:@]+@", ":wrong-password@", rig.database_url))
    assert await rig.value("SELECT to_regnamespace('enrich') IS NULL")


@pytest.mark.xdist_group("breakable")
async def test_the_health_check_admits_only_a_working_replica_and_then_spares_it_in_an_outage(breakable):
    rig, port = breakable, free_port()

    async def check(container):
        (folder := rig.folder / container).mkdir(exist_ok=True)
        ran = await in_image("healthcheck.py", port, folder=folder)
        return "passes" if ran.returncode == 0 else "fails", ran.stdout == "ok\n"

    async def says(container, *expected):
        return await check(container) == expected

    await rig.docs(1)
    runner = rig.start("runner", METRICS_PORT=port)
    await until(lambda: says("old", "passes", True))
    await asyncio.to_thread(rig.rabbitmq.crash)
    await until(lambda: says("old", "passes", False))
    assert await says("new", "fails", False)
    runner.kill()
    assert await says("old", "fails", False)
