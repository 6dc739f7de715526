"""A site's settings file. It is the only source: what happens to be set in the operator's shell is never deployed."""

import difflib
import io
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from dotenv.parser import parse_stream
from pydantic import BaseModel, Field, ValidationError

from enrich_fleet.errors import EnrichError
from enrich_fleet.settings import Settings, load_settings
from enrich_kg.settings import GraphSettings

_SETTINGS = {name.upper(): field.default for name, field in Settings.model_fields.items()}
_GRAPH_SETTINGS = {name.upper() for name in GraphSettings.model_fields}
_FEED_PASSWORD = "FRESHRSS_API_PASSWORD"
_REQUIRED = ("ENRICH_APP", "DATABASE_URL", "AMQP_URL", "CONSOLE_TOKEN")
_SET_BY_THE_STACK = ("ENRICH_RELEASE", "METRICS_PORT")
_SECRET_BYTES = 500 * 1024
_LOOPBACK = re.compile(r"(?://|@|,)(?:localhost|127(?:\.\d+){3}|\[::1\])(?::\d+)?(?:[/,?]|$)")

Count = Annotated[int | None, Field(ge=0, le=1000)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class Options(BaseModel):
    """The lines that steer the deploy. Those left at None take the stack file's default."""

    STACK: str = Field(default="enrich", pattern=r"^[a-z][a-z0-9-]{0,19}$")  # short, as it is part of host names
    NETWORK: Name | None = None
    NODE_LABEL: Name = "gpu"
    INCLUDE: str = ""
    SCHEDULER_REPLICAS: Count = None
    RUNNER_REPLICAS: Count = None
    DLQ_REPLAY_REPLICAS: Count = None
    CONSOLE_REPLICAS: int | None = Field(default=None, ge=0, le=1)
    CONSOLE_PORT: int = Field(default=8080, ge=1, le=65_535)
    RUNNER_CPUS: float | None = Field(default=None, gt=0)
    RUNNER_MEMORY: str | None = Field(default=None, pattern=r"^[\d.]+[MG]$")
    BASE_IMAGE: str | None = None
    POSTGRES_IMAGE: str | None = None
    RABBITMQ_IMAGE: str | None = None
    PROMETHEUS_IMAGE: str | None = None


@dataclass(frozen=True)
class Site:
    options: Options
    settings: Settings
    tasks_file: Path
    environment: dict[str, str]
    secrets: dict[str, bytes]
    private_files: set[Path]
    """The settings file and the files of secrets, which must stay out of the image."""

    @property
    def network(self) -> str:
        return self.options.NETWORK or self.options.STACK

    def notes(self) -> list[str]:
        """A mistyped setting looks like one of the app's own, so name those."""
        known = [*_SETTINGS, *_GRAPH_SETTINGS, _FEED_PASSWORD, "SSL_CERT", *Options.model_fields]
        return [
            f"{name} is no setting of the fleet, so it is passed on to your tasks."
            + "".join(f" Did you mean {closest}?" for closest in difflib.get_close_matches(name, known, 1, 0.8))
            for name in (*self.environment, *self.secrets)
            if name not in known
        ]


def read_site(path: Path) -> Site:
    lines = _read_lines(path)
    options = _options({name: lines.pop(name) for name in Options.model_fields if name in lines})
    files = {name[:-5]: path.parent / lines.pop(name) for name in list(lines) if name.endswith("_FILE")}
    for name in files.keys() & lines.keys():
        raise EnrichError(f"Both {name} and {name}_FILE are set. Keep one.")
    secrets = {name: _read_secret(name, file) for name, file in files.items()}
    if "SSL_CERT" in secrets:
        secrets["SSL_CERT"] = _certificates(secrets["SSL_CERT"])
    given = lines | {name: secrets[name].decode("utf-8-sig", "replace").strip() for name in files if name in _SETTINGS}

    if missing := [name for name in _REQUIRED if not given.get(name)]:
        raise EnrichError(f"{path} does not set {', '.join(missing)}.")
    for name in given.keys() & _SET_BY_THE_STACK:
        raise EnrichError(f"The stack sets {name} itself. Remove it from {path}.")
    settings = load_settings(**{name.lower(): given.get(name, default) for name, default in _SETTINGS.items()})
    public = {name.upper() for name in settings.public()} | _GRAPH_SETTINGS
    for name in files.keys() & public:
        raise EnrichError(f"{name} is not a secret. Set it in place of {name}_FILE.")
    for name in given.keys() & {*_SETTINGS, *_GRAPH_SETTINGS, _FEED_PASSWORD}:
        if name.endswith("_URL") and _LOOPBACK.search(given[name]):
            raise EnrichError(f"{name} names a loopback address, which in a container is the container itself.")
        if name not in public:  # or `docker service inspect` would show it
            secrets[name] = given[name].encode()
            lines.pop(name, None)

    file, colon, variable = lines["ENRICH_APP"].partition(":")
    tasks_file = (path.parent / file).resolve()
    if not (tasks_file.suffix == ".py" and tasks_file.is_file()):
        raise EnrichError(f"ENRICH_APP must name a .py file, and {tasks_file} is none.")
    lines["ENRICH_APP"] = tasks_file.name + colon + variable
    return Site(options, settings, tasks_file, lines, secrets, {file.resolve() for file in (path, *files.values())})


def _read_lines(path: Path) -> dict[str, str]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise EnrichError(f"{path} is not UTF-8 text.") from None
    lines = {}
    for line in parse_stream(io.StringIO(text)):
        # The parser counts the blank lines before a line as its start. No message quotes one: it may hold a password.
        number = line.original.line + re.split(r"\S", line.original.string)[0].count("\n")
        if line.error or (line.key and (line.value is None or not re.fullmatch(r"[A-Za-z_]\w*", line.key, re.ASCII))):
            raise EnrichError(f"Line {number} of {path} is not NAME=value.")
        if line.key and line.value:
            if re.search(r"\$[({]|^\$[A-Z_]+$|^`", line.value):
                raise EnrichError(f"Line {number} of {path} needs a shell, and none reads it. Write the value out.")
            lines[line.key] = line.value
    return lines


def _options(lines: dict[str, str]) -> Options:
    try:
        return Options.model_validate(lines)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise EnrichError(f'{error["loc"][0]} cannot be "{error["input"]}". {error["msg"]}.') from None


def _certificates(content: bytes) -> bytes:
    """The model's client passes over what it cannot read, such as all after a byte order mark, and then trusts less."""
    try:
        pem = "\n".join(re.findall(r"-+BEGIN CERTIFICATE-+[^-]+-+END CERTIFICATE-+", content.decode("latin-1")))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise EnrichError(
            "SSL_CERT_FILE must hold PEM certificates. `openssl x509 -inform der -in FILE` converts a binary one."
        ) from None
    return f"{pem}\n".encode()


def _read_secret(name: str, file: Path) -> bytes:
    try:
        if not 0 < file.stat().st_size < _SECRET_BYTES:
            raise EnrichError(f"{name}_FILE names {file}, and Swarm takes no secret that is empty or over 500 kB.")
        return file.read_bytes()
    except OSError as error:
        raise EnrichError(f"{name}_FILE names {file}, which cannot be read: {error.strerror}.") from None
