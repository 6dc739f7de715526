"""The things that a chaos run breaks, and how."""

import asyncio
import contextlib
import json
import random
import signal
import time
from pathlib import Path
from typing import NamedTuple, Protocol

from enrich_fleet.errors import EnrichError
from loadtest.chaos_audit import Absence
from loadtest.model_server import ModelServer
from loadtest.processes import Process

RUNNERS = [f"runner-{number}" for number in range(4)]
_KINDS = {
    "kill runner": 5,
    "freeze runner": 4,
    "kill scheduler": 2,
    "freeze scheduler": 2,
    "restart broker": 2,
    "restart database": 2,
    "model refuses": 2,
    "model 502": 1,
    "model 500": 1,
}


class Server(Protocol):
    def urls(self) -> dict[str, str]: ...
    def start(self) -> None: ...
    def crash(self) -> None: ...


class Fault(NamedTuple):
    kind: str
    target: str
    lasts_s: float


def schedule(seed: int, count: int, lease_s: float) -> list[Fault]:
    """Every kind once, then a weighted draw. Freezes end on both sides of the lease."""
    dice = random.Random(seed)
    kinds = [*_KINDS, *dice.choices(list(_KINDS), list(_KINDS.values()), k=count)][:count]
    dice.shuffle(kinds)
    return [
        Fault(
            kind,
            dice.choice(RUNNERS) if "runner" in kind else "model" if "model" in kind else kind.split()[1],
            lease_s * dice.uniform(0.1, 1.5 if "freeze" in kind else 0.5),
        )
        for kind in kinds
    ]


class Victims:
    def __init__(self, servers: dict[str, Server], model: ModelServer, env: dict[str, str], folder: Path) -> None:
        self.absences: list[Absence] = []
        self.model_status: int | None = None
        self._servers, self._model, self._env, self._folder = servers, model, env, folder
        self._processes: dict[str, tuple[Process, str]] = {}
        self._starts = 0

    def start(self, name: str) -> None:
        self._starts += 1
        label = f"{name}.{self._starts}"
        env = self._env | {"LLM_HEADERS": json.dumps({"x-runner": label})}
        self._processes[name] = Process([name.partition("-")[0]], env, self._folder / f"{label}.log"), label

    def require_survivors(self) -> None:
        """A process that ends by itself fails the run at once: everything after it would only wait."""
        for process, label in self._processes.values():
            if process.returncode is not None:
                raise EnrichError(f"{label} ended by itself, with code {process.returncode}. Its log is {process.log}.")

    def kill_all(self) -> None:
        for process, _ in self._processes.values():
            process.kill()

    async def suffer(self, fault: Fault) -> None:
        if fault.target in self._servers:
            server = self._servers[fault.target]
            await asyncio.to_thread(server.crash)
            await asyncio.sleep(fault.lasts_s)
            await asyncio.to_thread(server.start)
        elif fault.kind == "model refuses":
            self._model.crash()
            await asyncio.sleep(fault.lasts_s)
            await self._model.start()
        elif fault.target == "model":
            self.model_status = int(fault.kind.split()[1])
            await asyncio.sleep(fault.lasts_s)
            self.model_status = None
        else:
            await self._harm_process(fault)

    async def _harm_process(self, fault: Fault) -> None:
        (process, label), now = self._processes[fault.target], time.monotonic()
        if fault.kind.startswith("kill"):
            self.require_survivors()
            del self._processes[fault.target]
            process.kill()
            self.absences.append(Absence(label, now, float("inf")))
            await asyncio.sleep(fault.lasts_s)
            self.start(fault.target)
        else:
            with contextlib.ExitStack() as thaw:
                process.signal(signal.SIGSTOP)
                thaw.callback(process.signal, signal.SIGCONT)
                await asyncio.sleep(fault.lasts_s)
            self.absences.append(Absence(label, now, time.monotonic()))
