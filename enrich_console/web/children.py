"""Commands that run the user's code. As child processes they read the tasks file afresh, and may hang or crash."""

import asyncio
import contextlib
import errno
import json
import os
import re
import sys
from typing import Annotated, TypeVar

from fastapi import Depends, HTTPException, Request
from pydantic import BaseModel, SecretStr, ValidationError

from enrich_console.web import tether
from enrich_fleet.errors import EnrichError, NotFound, Unreachable
from enrich_fleet.loops import running
from enrich_fleet.settings import Settings
from loadtest.processes import COMMAND

Report = TypeVar("Report", bound=BaseModel)

AT_ONCE = 2
TIMEOUT_S = 600
REPORT_BYTES = 32_000_000
_LOG_BYTES = 64_000
_ERROR = "error: "
_POSTGRES_AWAY = re.compile(r"Postgres .*is not answering")


class Children:
    def __init__(self, settings: Settings, stopping: asyncio.Event) -> None:
        self.settings, self._stopping = settings, stopping
        self._places = asyncio.Semaphore(AT_ONCE)

    async def report(self, request: Request, model: type[Report], command: str, *arguments: str) -> Report:
        """What `enrich COMMAND --json ARGUMENTS` prints, whatever its exit code."""
        if self._places.locked():
            raise HTTPException(429, f"{AT_ONCE} runs of `try` or `doctor` are under way. Ask again when one ends.")
        async with (
            self._places,
            running(self._run(command, "--json", *arguments)) as run,
            running(_disconnected(request)) as abandoned,
            running(self._stopping.wait()) as stopped,
        ):
            await asyncio.wait([run, abandoned, stopped], timeout=TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
            if not run.done():
                if abandoned.done() or stopped.done():
                    raise Unreachable(f"The console is stopping, and has ended `enrich {command}`.")
                raise HTTPException(504, f"`enrich {command}` was ended at its limit of {TIMEOUT_S} s.")
        code, output, log = run.result()
        if len(output) > REPORT_BYTES:
            raise EnrichError(f"The report is over the limit of {REPORT_BYTES:,} bytes. Ask for fewer rows.")
        try:
            return model.model_validate_json(output)
        except ValidationError:
            raise _failure(command, code, log) from None

    async def _run(self, *arguments: str) -> tuple[int, bytes, bytes]:
        pipe, line = asyncio.subprocess.PIPE, (sys.executable, "-I", "-S", tether.__file__, *COMMAND, *arguments)
        try:
            child = await asyncio.create_subprocess_exec(
                *line, env=_environment(self.settings), stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise HTTPException(413, "The keys and the payload are too long for a command line.") from error
            raise
        assert child.stdin
        assert child.stdout
        assert child.stderr
        ended = asyncio.gather(child.wait(), _tail(child.stdout, REPORT_BYTES + 1), _tail(child.stderr, _LOG_BYTES))
        try:
            return await asyncio.shield(ended)
        finally:
            child.stdin.close()
            await _outlast_cancels(ended)


async def _outlast_cancels(ended: "asyncio.Future[tuple[int, bytes, bytes]]") -> None:
    """A child keeps its place until it is gone, or abandoned requests could pile them up."""
    deadline = asyncio.get_running_loop().time() + tether.GRACE_S + 1
    while not ended.done() and (left_s := deadline - asyncio.get_running_loop().time()) > 0:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([ended], timeout=left_s)
    ended.cancel()


def _environment(settings: Settings) -> dict[str, str]:
    """Those of the console, which may come from options and not from its own environment. Its token stays here."""
    values = settings.model_dump(include=settings.model_fields_set - {"console_token"}, exclude_none=True)
    plain = {name: v.get_secret_value() if isinstance(v, SecretStr) else v for name, v in values.items()}
    own = {name.upper() for name in Settings.model_fields}
    others = {name: value for name, value in os.environ.items() if name.upper().removesuffix("_FILE") not in own}
    return others | {name.upper(): v if isinstance(v, str) else json.dumps(v) for name, v in plain.items()}


async def _tail(stream: asyncio.StreamReader, limit: int) -> bytes:
    kept = bytearray()
    while chunk := await stream.read(1 << 16):
        kept += chunk
        del kept[:-limit]
    return bytes(kept)


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _failure(command: str, code: int, log: bytes) -> Exception:
    last = log.decode(errors="replace").strip().rpartition("\n")[2]
    if _ERROR not in last or code != 1:
        return HTTPException(502, f"`enrich {command}` ended with exit code {code} and no report. {last}".strip())
    # Only the message crosses from the child, so the kind of error is read from it.
    message = last.partition(_ERROR)[2]
    if message.startswith('No task "'):
        return NotFound(message)
    return Unreachable(message) if _POSTGRES_AWAY.match(message) else EnrichError(message)


def _children(request: Request) -> Children:
    children: Children = request.app.state.children
    return children


InChild = Annotated[Children, Depends(_children)]
