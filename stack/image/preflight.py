"""Fails if a runner could not start with this image and these settings. It changes nothing and calls no model."""

import asyncio
import sys

from enrich_fleet.app import load_app
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet
from enrich_fleet.logs import configure_logs
from enrich_fleet.schema import check_sources
from enrich_fleet.settings import Settings, load_settings
from enrich_fleet.text import one_line
from enrich_runner.runner import check_settings


async def check(settings: Settings, fleet: Fleet) -> None:
    check_settings(settings, fleet)
    async with Broker(settings, "preflight") as broker, broker.channel():
        pass
    async with Database(settings, size=1) as database:
        await database.value("SELECT 1")  # an app may have no source to check
        await check_sources(database, fleet)


configure_logs("preflight")
try:
    settings = load_settings()
    asyncio.run(check(settings, load_app(settings.enrich_app)))
except EnrichError as error:
    sys.exit(one_line(error))
