"""Real `enrich` processes that can be killed and frozen."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

from enrich_fleet.settings import Settings

COMMAND = (sys.executable, "-P", "-m", "enrich_console")


def clean_environment() -> dict[str, str]:
    """Ours, without any fleet setting: the user's own database and model must never be reached from here."""
    settings = {name.upper() for name in Settings.model_fields}
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper().removesuffix("_FILE") not in settings and not name.upper().startswith(("KG_", "FRESHRSS_"))
    }


class Process:
    def __init__(self, arguments: list[str], env: dict[str, str], log: Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [*COMMAND, *arguments], env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self.pid = self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.poll()

    def signal(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    async def exit_code(self, timeout_s: float = 60) -> int:
        return await asyncio.to_thread(self._process.wait, timeout_s)

    async def stop(self) -> int:
        self.signal(signal.SIGTERM)
        return await self.exit_code()
