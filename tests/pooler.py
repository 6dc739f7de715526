"""A real PgBouncer in transaction mode, in front of a rig's database."""

import contextlib
import shutil

import httpx
import pytest

from enrich_console.local.daemon import Daemon, accepts, free_port
from enrich_console.local.services import scratch_folder

PGBOUNCER = shutil.which("pgbouncer", path="/usr/sbin:/usr/bin:/usr/local/bin")
needs_pgbouncer = pytest.mark.skipif(not PGBOUNCER, reason="needs pgbouncer")


@contextlib.contextmanager
def behind_pgbouncer(rig):
    """The rig's processes go through it. The test's own statements stay direct."""
    direct, port = httpx.URL(rig.database_url), free_port()
    with scratch_folder() as folder:
        daemon = Daemon(folder / "pgbouncer")
        users = daemon.write("users", f'"{direct.username}" "{direct.password}"\n')
        config = f"""[databases]\n* = host={direct.host} port={direct.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1
listen_port = {port}\nunix_socket_dir =\npool_mode = transaction\ndefault_pool_size = 4
auth_type = scram-sha-256\nauth_file = {users}\n"""
        daemon.start([PGBOUNCER, daemon.write("pgbouncer.ini", config)], {}, lambda: accepts(port))
        try:
            rig.set(DATABASE_URL=direct.copy_with(host="127.0.0.1", port=port))
            yield
        finally:
            daemon.stop()
