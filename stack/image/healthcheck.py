"""A container's health check: `healthcheck.py PORT`.

Swarm has one check for two questions, and kills what fails it. A new container passes only once /health says that it
works, so an update never swaps a working replica for a deaf one. After that any answer passes: a replica that waits
out a broker or database outage holds answers that were paid for, and a restart would cure nothing.
"""

import sys
import tempfile
from pathlib import Path

import httpx

has_worked = Path(tempfile.gettempdir(), "enrich-has-worked")
try:
    reply = httpx.get(f"http://127.0.0.1:{sys.argv[1]}/health", timeout=15, trust_env=False, verify=False)
except httpx.TransportError as error:
    sys.exit(f"no answer: {error}")
print(reply.text.strip())
if reply.is_success:
    has_worked.touch()
sys.exit(0 if has_worked.exists() else 1)
