"""Install programs from conda-forge into a folder of ours, once."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from enrich_fleet.errors import EnrichError
from enrich_fleet.home import home
from enrich_fleet.text import one_line

_PACKAGES = {
    "servers": ["rabbitmq-server 4.*", "postgresql 18.*"],
    "ollama": ["ollama >=0.24 cpu_*"],
}


def announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def install(name: str) -> Path:
    """Returns the folder that holds bin/ and lib/."""
    prefix = home() / "programs" / name
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    mask = os.umask(0o022)  # under root the servers run as another user, who must be able to read them
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")), ThreadPoolExecutor(1) as thread:
            if not complete.exists():
                thread.submit(lambda: asyncio.run(_install(_PACKAGES[name], prefix))).result()
                complete.touch()
    except Exception as error:
        raise EnrichError(f"Cannot install {name} from conda-forge into {prefix}: {one_line(error)}") from error
    finally:
        os.umask(mask)
    return prefix


async def _install(specs: list[str], prefix: Path) -> None:
    import rattler

    cache = prefix.parent / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    wanted = [spec.split()[0] for spec in specs]
    names = " and ".join(f"{r.name.normalized} {r.version}" for r in records if r.name.normalized in wanted)
    mebibytes = sum(record.size or 0 for record in records) / 2**20
    announce(f"Downloading {names} from conda-forge ({mebibytes:.0f} MiB, once) into {prefix}")
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)
