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
    "servers": ["rabbitmq-server 4.*", "postgresql 18.*", "pgvector >=0.8"],
    "ollama": ["ollama >=0.24 cpu_*"],
}


def announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def install(name: str) -> Path:
    """Returns the folder that holds bin/ and lib/."""
    prefix = home() / "programs" / name
    complete, wanted = prefix / ".complete", "\n".join(_PACKAGES[name])

    def is_complete() -> bool:
        return complete.exists() and complete.read_text() == wanted

    if is_complete():
        return prefix
    mask = os.umask(0o022)  # under root the servers run as another user, who must be able to read them
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")), ThreadPoolExecutor(1) as thread:
            if not is_complete():
                thread.submit(lambda: asyncio.run(_install(_PACKAGES[name], prefix))).result()
                complete.write_text(wanted)
    except Exception as error:
        raise EnrichError(f"Cannot install {name} from conda-forge into {prefix}: {one_line(error)}") from error
    finally:
        os.umask(mask)
    return prefix


async def _install(specs: list[str], prefix: Path) -> None:
    import rattler

    cache = prefix.parent / "downloads"
    # Servers may be running from this folder, so what is there stays as it is and only the missing is added.
    present = [rattler.PrefixRecord.from_path(file) for file in (prefix / "conda-meta").glob("*.json")]
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        locked_packages=present,
        gateway=rattler.Gateway(cache_dir=cache),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    had, wanted = {record.file_name for record in present}, [spec.split()[0] for spec in specs]
    if new := [record for record in records if record.file_name not in had]:
        names = ", ".join(f"{r.name.normalized} {r.version}" for r in new if r.name.normalized in wanted)
        mebibytes = sum(record.size or 0 for record in new) / 2**20
        announce(f"Downloading {names or 'libraries'} from conda-forge ({mebibytes:.1f} MiB, once) into {prefix}")
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)
