"""The message that stands for one row of one task."""

from typing import NamedTuple

import msgpack
import orjson

from enrich_fleet.errors import EnrichError
from enrich_fleet.keys import key_text
from enrich_fleet.task import check_name

VERSION = 1
CONTENT_TYPE = "application/msgpack"


class Envelope(NamedTuple):
    task: str
    target_key: str
    # Ours point at a row of the ledger. Another producer's ask for one.
    ours: bool


def pack(task: str, target_key: str, trigger: str, row: int) -> bytes:
    return msgpack.packb({"v": VERSION, "task": task, "target_key": target_key, "trigger": trigger, "ledger_id": row})


def unpack(body: bytes, content_type: str | None) -> Envelope:
    """Raises EnrichError, with the reason, for junk. Fields from a later version are ignored."""
    if not body:
        raise EnrichError("the body is empty")
    is_json = (content_type or "").startswith("application/json")
    try:
        fields = orjson.loads(body) if is_json else msgpack.unpackb(body)
    except (ValueError, TypeError):
        wanted = "JSON" if is_json else "msgpack, and its content type is not application/json"
        raise EnrichError(f"the body is not {wanted}") from None
    if not isinstance(fields, dict) or "task" not in fields or "target_key" not in fields:
        raise EnrichError("the body is not a map with task and target_key")
    check_name(fields["task"])
    return Envelope(fields["task"], key_text(fields["target_key"]), "ledger_id" in fields)
