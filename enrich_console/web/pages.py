"""What needs no token: the health check, and the panel's own files."""

from pathlib import Path
from typing import Literal

from fastapi import APIRouter, FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

_STATIC = Path(__file__).parent / "static"
_router = APIRouter()


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@_router.head("/health", include_in_schema=False)
@_router.get("/health", tags=["health"])
async def health() -> Health:
    """Whether this server is up. It says nothing of Postgres or RabbitMQ, and needs no token."""
    return Health()


@_router.get("/", include_in_schema=False)
async def panel() -> FileResponse:
    return FileResponse(_STATIC / "panel.html")


@_router.get("/docs", include_in_schema=False)
async def docs() -> FileResponse:
    return FileResponse(_STATIC / "docs.html")


@_router.get("/static/sections.json", include_in_schema=False)
async def sections() -> list[str]:
    return sorted(file.name for file in (_STATIC / "sections").glob("*.js"))


def add_to(app: FastAPI) -> None:
    app.include_router(_router)
    app.mount("/static", StaticFiles(directory=_STATIC))
