"""`enrich up`: check everything once, then run the fleet until told to stop or until it has nothing left to do."""

import asyncio
import contextlib
import signal

from enrich_console.local.services import borrowed, local_services
from enrich_console.supervisor import child_environment, fleet_processes, is_idle, require_fresh_pass
from enrich_console.web.server import serving
from enrich_fleet.actions.status import status
from enrich_fleet.actions.status_report import Status
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.fleet import Fleet
from enrich_fleet.logs import log
from enrich_fleet.settings import Settings
from enrich_fleet.startup import set_up
from enrich_runner.runner import check_settings


def up(settings: Settings, fleet: Fleet, replicas: int, until_idle: bool, panel_port: int) -> Status | None:
    """Returns the final status if the fleet ran until idle."""
    check_settings(settings, fleet)
    postgres, rabbitmq = local_services()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it unwinds a start that is under way
    with borrowed([s for s, url in ((postgres, settings.database_url), (rabbitmq, settings.amqp_url)) if not url]):
        return asyncio.run(_up(settings, fleet, replicas, until_idle, panel_port))


def stop_on_signals() -> asyncio.Event:
    """The first signal asks for a graceful stop; a second cancels the current task."""
    stop, task = asyncio.Event(), asyncio.current_task()
    assert task

    def signalled() -> None:
        if stop.is_set():
            task.cancel()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signalled)
    return stop


async def _up(settings: Settings, fleet: Fleet, replicas: int, until_idle: bool, panel_port: int) -> Status | None:
    async with Database(settings, size=1) as database, Broker(settings, "up") as broker:
        async with broker.channel():  # so that a wrong AMQP_URL leaves the database as it was
            pass
        # Each child does this too, but would wait or be restarted for ever where this fails with one line.
        await set_up(database, broker, fleet)
        swept_since = await require_fresh_pass(settings, database, fleet) if until_idle else None
        stop = stop_on_signals()
        async with (
            serving(settings, "127.0.0.1", panel_port, or_any_port=True),
            fleet_processes(settings, replicas, child_environment(str(settings.enrich_app))),
        ):
            while not stop.is_set() and not (until_idle and await is_idle(settings, database, fleet, swept_since)):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), 0.2 if until_idle else None)
            if stop.is_set():
                log.info("stopping once the open calls are saved; Ctrl-C again stops at once")
        if stop.is_set() and until_idle:
            raise KeyboardInterrupt
        return await status(settings, database, broker) if until_idle else None
