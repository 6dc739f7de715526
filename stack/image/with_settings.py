"""Runs a command with the settings on stdin. Only services can mount secrets, and `docker run -e` would show them."""

import json
import os
import sys
import tempfile
from pathlib import Path

given, folder = json.load(sys.stdin), Path(tempfile.mkdtemp())
for name, content in given["secrets"].items():
    (folder / name).write_bytes(bytes.fromhex(content))
files = {f"{name}_FILE": str(folder / name) for name in given["secrets"]}
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | given["environment"] | files)
