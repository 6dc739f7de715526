"""docs/tutorial.md, pasted into a shell: each `sh` block is run, and must print the `text` block after it."""

import asyncio
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from rig import until

from enrich_console.local.daemon import free_port
from enrich_console.local.programs import install
from enrich_console.local.services import scratch_folder
from loadtest.model_server import ModelServer, completion, failure
from loadtest.processes import clean_environment

ROOT = Path(__file__).parent.parent
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
# The two things on the page that are the reader's own.
INSTALL, READERS_MODEL = "uv sync && source .venv/bin/activate", "http://gpumon:4000/v1"


def shows(promised, printed):
    """They are the same but for padding, where `…` stands for any part of a line, or alone for any lines."""

    def plain(text):
        lines = (" ".join(line.split()) for line in text.splitlines())
        return "\n".join(re.sub("─+", "─", line) for line in lines if line)

    lines = (
        r"(?:.*\n)*?" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + "\n"
        for line in plain(promised).splitlines()
    )
    return re.fullmatch("".join(lines), plain(printed) + "\n") is not None


class Shell:
    """A reader's shell in a clone, with local services of its own. Exports last from one paste to the next."""

    def __init__(self, folder):
        (folder / "examples").symlink_to(ROOT / "examples")
        (folder / "programs").symlink_to(install("servers").parent)
        (folder / "exports").touch()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._env = clean_environment() | {"ENRICH_HOME": str(folder), "PATH": path, "PSQLRC": os.devnull}
        self._folder, self.printed = folder, ""

    async def paste(self, commands):
        """Returns the exit code and the output. It stops at the first command that fails."""
        script, start = f". ./exports; trap 'export -p > exports' EXIT\n{commands}", len(self.printed)
        pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
        bash = await asyncio.create_subprocess_exec(
            "bash", "-ec", script, cwd=self._folder, env=self._env, stderr=asyncio.subprocess.STDOUT, **pipes
        )
        async for line in bash.stdout:
            self.printed += line.decode()
        return await bash.wait(), self.printed[start:]


@pytest.fixture
async def shell():
    with scratch_folder() as folder:
        shell = Shell(folder)
        yield shell
        await shell.paste("enrich local stop")


@pytest.fixture
async def model(shell):
    """It misses the Court of Appeal unless it is asked outright, as a small model does."""

    async def answer(call):
        if len(call.prompt) > 100_000:
            return failure(400, "maximum context length is 8192 tokens")
        if len(server.calls) > 100:  # or the backfill could end between two looks at its budget
            await until(lambda: "paused itself" in shell.printed)
        known = "High Court|Court of Appeal" if call.prompt.startswith("Which court") else "High Court"
        named = re.search(known, call.prompt)
        return completion(call, json.dumps({"court": named[0] if named else "District Court"}))

    async with ModelServer(free_port()) as server:
        server.script = answer
        yield server


async def test_the_tutorial_prints_what_it_shows(shell, model):
    page = (ROOT / "docs/tutorial.md").read_text()
    steps = STEP.findall(page)
    assert page.count("```") == 2 * sum(bool(block) for step in steps for block in step), "a block would go unchecked"
    assert INSTALL in steps[0][0]
    assert READERS_MODEL in steps[0][0]

    for commands, promised in steps:
        code, printed = await shell.paste(commands.replace(INSTALL, "").replace(READERS_MODEL, model.url))
        assert code == (1 if "\nerror: " in promised else 0), f"{commands}\n{printed}"
        assert not promised or shows(promised, printed), f"{commands}\n{printed}"
    assert "Traceback" not in shell.printed

    # The pause wasted no call, and the rerun paid only for the rows in doubt. Rows 1 and 3 were also tried.
    asked = [
        (call.prompt.startswith("Which court"), int(case[1]))
        for call in model.calls
        if (case := re.search(r"in case (\d+)\.", call.prompt))
    ]
    backfill = [(False, n) for n in range(1, 299)]
    rerun = [(True, n) for n in range(1, 299) if n % 3 != 2]
    assert Counter(asked) == Counter([(False, 1), *backfill, (True, 3), *rerun])
