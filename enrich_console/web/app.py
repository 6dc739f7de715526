"""The app: every module of routes/ under /api, and the pages."""

import asyncio
import contextlib
import importlib
import pkgutil
from collections.abc import AsyncIterator
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.middleware.gzip import GZipMiddleware
from starlette.types import ASGIApp

from enrich_console.web import pages, routes
from enrich_console.web.backend import Backend
from enrich_console.web.bodies import refuse_query
from enrich_console.web.children import Children
from enrich_console.web.errors import ErrorReply, handle_errors
from enrich_console.web.guard import Guard
from enrich_console.web.monitor import Monitor
from enrich_fleet.settings import Settings

# Only tells OpenAPI about the token. The guard checks it.
_BEARER = HTTPBearer(scheme_name="token", description="CONSOLE_TOKEN, if it is set.", auto_error=False)


@contextlib.asynccontextmanager
async def open_app(settings: Settings, token: str | None, stopping: asyncio.Event) -> AsyncIterator[ASGIApp]:
    app = FastAPI(
        title="enrich-fleet",
        summary="The operator's actions. Each answers with the JSON that its command prints under --json.",
        version=version("enrich-fleet"),
        # FastAPI's own pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(GZipMiddleware, compresslevel=1)
    handle_errors(app)
    pages.add_to(app)
    groups = {
        found.name: importlib.import_module(f"{routes.__name__}.{found.name}")
        for found in pkgutil.iter_modules(routes.__path__)
    }
    for name, group in groups.items():
        app.include_router(
            group.router,
            prefix="/api",
            tags=[name],
            dependencies=[Depends(_BEARER), Depends(refuse_query)],
            responses={"default": {"model": ErrorReply, "description": "A failure"}},
        )
    app.state.children = Children(settings, stopping)
    watches = {name: group.watch for name, group in groups.items() if hasattr(group, "watch")}
    # The monitor has connections of its own, so that a long action or a blocked publish cannot freeze the panel.
    async with (
        Backend(settings, "console", connections=4, timeout_s=600) as app.state.backend,
        Backend(settings, "panel", connections=1, timeout_s=60) as watched,
        Monitor(watched, watches) as app.state.monitor,
    ):
        yield Guard(app, token)
