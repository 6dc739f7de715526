"""A server process that can outlive the command that started it, with a private folder for its data and its log."""

import contextlib
import json
import os
import pwd
import random
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from enrich_fleet.errors import EnrichError
from enrich_fleet.home import recorded_process

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 30
# Held only so that Python does not warn about children that are meant to stay.
_started: list[subprocess.Popen[bytes]] = []


def free_port() -> int:
    """Below the range that the kernel hands to outgoing connections, one of which could take it during a restart."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        # Its server may take seconds to listen. Until we exit, the UDP port keeps any of us from drawing it again.
        with socket.socket(type=socket.SOCK_DGRAM) as claim, contextlib.suppress(OSError):
            claim.bind(("127.0.0.1", port))
            if _is_free(port):
                claim.detach()
                return port


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Daemon:
    def __init__(self, folder: Path, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        self.folder, self._stop_signal = folder, stop_signal
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def running(self) -> bool:
        return recorded_process(self.folder / "process.json") is not None

    def write(self, name: str, text: str) -> Path:
        """A file that only the server's user can read."""
        if not self.folder.exists():
            mask = os.umask(0o022)
            self.folder.mkdir(0o700, parents=True)
            os.umask(mask)
        path = self.folder / name
        path.unlink(missing_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
        if self._user:
            for owned in (self.folder, path):
                os.lchown(owned, self._user.pw_uid, self._user.pw_gid)
        return path

    def identity(self, *port_names: str) -> dict[str, Any]:
        """A generated password and ports that stay the same over restarts, unless something else has taken one."""
        file = self.folder / "identity.json"
        kept: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {"password": secrets.token_hex(16)}
        for name in port_names:
            if name not in kept or not (self.running() or _is_free(kept[name])):
                kept[name] = free_port()
                self.write(file.name, json.dumps(kept))
        return kept

    def _as_server(self, env: dict[str, str]) -> dict[str, Any]:
        user = self._user and {"user": self._user.pw_uid, "group": self._user.pw_gid, "extra_groups": []}
        base = {"HOME": str(self.folder), "PATH": os.defpath, "LANG": "C.UTF-8"}
        if self._user and (closed := [path for path in self.folder.parents if not path.stat().st_mode & 0o001]):
            advice = "Set ENRICH_HOME to a folder that it can reach."
            raise EnrichError(f'Under root the servers run as "nobody", who cannot enter {closed[-1]}. {advice}')
        return {"env": base | env, "cwd": self.folder, **(user or {})}

    def run(self, command: Sequence[str | Path], env: dict[str, str], stdin: str = "") -> str:
        """Run one of the server's own tools to its end."""
        ran = subprocess.run(command, input=stdin, capture_output=True, text=True, **self._as_server(env))
        if ran.returncode:
            raise EnrichError(f"{Path(command[0]).name} failed in {self.folder}: {(ran.stderr or ran.stdout)[-500:]}")
        return str(ran.stdout)

    def start(self, command: Sequence[str | Path], env: dict[str, str], ready: Callable[[], bool]) -> None:
        log = self.write("server.log", "")
        with log.open("ab") as output:
            quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, start_new_session=True, **quiet, **self._as_server(env))
        _started.append(process)
        self.write(
            "process.json", json.dumps({"pid": process.pid, "started": psutil.Process(process.pid).create_time()})
        )
        deadline = time.monotonic() + _START_TIMEOUT_S
        try:
            while not ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise EnrichError(f"{Path(command[0]).name} did not start. Its log is {log}.")
                time.sleep(0.1)
        except BaseException:
            self.stop(signal.SIGKILL)
            raise

    def stop(self, how: signal.Signals | None = None) -> None:
        """Returns once the server and its children have ended. Harmless if it is not running."""
        process = recorded_process(self.folder / "process.json")
        if process is None:
            return
        family = [process]
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            family += process.children(recursive=True)
            os.killpg(process.pid, how or self._stop_signal)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while family := [member for member in family if _alive(member)]:
            for member in family if time.monotonic() > deadline else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            time.sleep(0.05)
        for child in _started:
            child.poll()


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
