"""A local Postgres."""

import json
import shutil
import signal
from pathlib import Path

from enrich_console.local.daemon import Daemon
from enrich_console.local.programs import install


class Postgres:
    def __init__(self, folder: Path) -> None:
        self.daemon = Daemon(folder, signal.SIGINT)  # its SIGTERM would wait for every client to leave
        self._data = folder / "data"

    def url(self, database: str = "enrich") -> str:
        identity = self.daemon.identity("port")
        return f"postgresql://postgres:{identity['password']}@127.0.0.1:{identity['port']}/{database}"

    def urls(self) -> dict[str, str]:
        return {"DATABASE_URL": self.url()}

    def running(self) -> bool:
        return self.daemon.running()

    def start(self) -> None:
        if self.running():
            return
        programs, identity = install("servers") / "bin", self.daemon.identity("port")
        if not self._data.exists():
            self._create(programs, identity["password"])
        self.daemon.write("urls.json", json.dumps(self.urls()))
        options = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=400"]
        command = [
            f"{programs}/postgres",
            "-D",
            str(self._data),
            "-p",
            str(identity["port"]),
            *(f"--{o}" for o in options),
        ]
        log = self.daemon.folder / "server.log"
        self.daemon.start(command, {}, lambda: b"ready to accept connections" in log.read_bytes())

    def _create(self, programs: Path, password: str) -> None:
        # Under another name until it is whole, so that an interrupted first start can simply be repeated.
        draft = self._data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        secret = self.daemon.write("password", password)
        # The role is not named enrich: its new tables would then land in our schema, which "$user" would match.
        options = ["--auth=scram-sha-256", "--encoding=UTF8", "--locale-provider=builtin", "--builtin-locale=C.UTF-8"]
        self.daemon.run(
            [programs / "initdb", draft, "-U", "postgres", f"--pwfile={secret}", "--no-locale", *options], {}
        )
        self.daemon.run([programs / "postgres", "--single", "-D", draft, "postgres"], {}, "CREATE DATABASE enrich\n")
        secret.unlink()
        draft.rename(self._data)

    def stop(self) -> None:
        self.daemon.stop()

    def crash(self) -> None:
        self.daemon.stop(signal.SIGQUIT)
