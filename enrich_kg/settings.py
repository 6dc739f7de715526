"""The graph's settings, read from the environment."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from enrich_fleet import EnrichError


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _whole(default: int | None, low: int, high: int) -> Any:
    return Field(default=default, ge=low, le=high, description=f"a whole number from {low:,} to {high:,}")


_COMMAS = BeforeValidator(_split)
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class GraphSettings(BaseSettings):
    model_config = SettingsConfigDict(env_ignore_empty=True, str_strip_whitespace=True, allow_inf_nan=False)

    embed_model: str | None = None
    kg_shards: int | None = _whole(None, 1, 64)
    kg_ingest_shard_fanout: bool = Field(default=False, description="0 or 1")
    kg_chunked_drain: bool = Field(default=True, description="0 or 1")
    kg_drain_page_size: int = _whole(100, 1, 1000)
    kg_drain_max_pages: int = _whole(5000, 1, 10_000_000)
    kg_sync_interval_s: float = Field(default=900, ge=0, le=31_622_400, description="seconds, from 0 to a year's")
    kg_chunk_chars: int = _whole(1500, 200, 40_000)
    kg_topics: Path | None = None
    kg_folder: Path | None = None
    kg_ingest_roots: Annotated[list[Path], NoDecode, _COMMAS] = []
    kg_url_allow: Annotated[list[Network], NoDecode, _COMMAS] = Field(
        default=[], description="addresses or networks with commas between them, such as 10.1.0.0/16"
    )
    freshrss_url: str | None = Field(
        default=None,
        pattern=r"^https?://[^@/?#\s]+(/[^?#\s]*)?$",
        description="a URL that starts with http:// or https://, with no password or query in it",
    )
    freshrss_user: str | None = None
    freshrss_research_categories: Annotated[list[str], NoDecode, _COMMAS] = ["Research"]
    freshrss_use_novelty: bool = Field(default=False, description="0 or 1")


def load_settings() -> GraphSettings:
    try:
        return GraphSettings()
    except ValidationError as invalid:
        names = dict.fromkeys(str(error["loc"][0]) for error in invalid.errors())
        reasons = [f"{name.upper()} must be {GraphSettings.model_fields[name].description}." for name in names]
        raise EnrichError(" ".join(reasons)) from None  # pydantic's own message quotes the value


def default_shards() -> int:
    return min(max((os.cpu_count() or 1) // 2, 1), 8)
