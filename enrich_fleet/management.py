"""RabbitMQ's management API, for what AMQP does not tell: unacked counts and alarms. Its figures lag by up to 5 s."""

import asyncio
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import quote

from pyreqwest.exceptions import PyreqwestError
from yarl import URL

from enrich_fleet.errors import EnrichError
from enrich_fleet.home import local_urls
from enrich_fleet.http import client_builder
from enrich_fleet.settings import Settings


class BrokerFigures(NamedTuple):
    unacked: dict[str, int | None]
    """None for a queue without statistics, which a broker may be set not to collect."""
    alarm: bool


async def broker_figures(settings: Settings) -> BrokerFigures | None:
    """None if the API is not there, which is allowed."""
    node = URL(settings.brokers()[0])
    secure = node.scheme == "amqps"
    base = URL.build(
        scheme="https" if secure else "http", host=node.host or "localhost", port=15671 if secure else 15672
    )
    local = local_urls("rabbitmq")
    if settings.rabbitmq_management_url:
        base = URL(settings.rabbitmq_management_url.get_secret_value())
    elif local and URL(local["AMQP_URL"]).host_port_subcomponent == node.host_port_subcomponent:
        base = URL(local["RABBITMQ_MANAGEMENT_URL"])
    login, api = base if base.user else node, str(base.with_user(None) / "api")
    paths = (
        f"queues/{quote(node.path[1:] or '/', safe='')}?columns=name,messages_unacknowledged",
        "health/checks/alarms",
    )
    try:
        async with client_builder(https=base.scheme == "https").timeout(timedelta(seconds=2)).build() as client:
            requests = (
                client.get(f"{api}/{path}").basic_auth(login.user or "guest", login.password or "guest")
                for path in paths
            )
            queues, alarms = await asyncio.gather(*(request.build().send() for request in requests))
            queues.error_for_status()
            unacked = {queue["name"]: queue.get("messages_unacknowledged") for queue in await queues.json()}
    except (EnrichError, PyreqwestError, ValueError, TypeError, KeyError):
        return None
    return BrokerFigures(unacked, alarms.status == 503)
