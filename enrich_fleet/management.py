"""RabbitMQ's management API, for what AMQP does not tell: unacked counts and alarms. Its figures lag by up to 5 s."""

from typing import NamedTuple
from urllib.parse import quote

import httpx

from enrich_fleet.home import local_urls
from enrich_fleet.settings import Settings


class BrokerFigures(NamedTuple):
    unacked: dict[str, int]
    alarm: bool


async def broker_figures(settings: Settings) -> BrokerFigures | None:
    """None if the API is not there, which is allowed."""
    node = httpx.URL(settings.brokers()[0])
    secure = node.scheme == "amqps"
    base = httpx.URL(scheme="https" if secure else "http", host=node.host, port=15671 if secure else 15672)
    local = local_urls("rabbitmq")
    if settings.rabbitmq_management_url:
        base = httpx.URL(settings.rabbitmq_management_url.get_secret_value())
    elif local and httpx.URL(local["AMQP_URL"]).netloc == node.netloc:
        base = httpx.URL(local["RABBITMQ_MANAGEMENT_URL"])
    login = base if base.username else node
    auth = (login.username or "guest", login.password or "guest")
    queues = f"api/queues/{quote(node.path[1:] or '/', safe='')}?columns=name,messages_unacknowledged"
    try:
        # Loading certificates would take longer than both requests, so only https does.
        async with httpx.AsyncClient(
            base_url=base.copy_with(userinfo=b""), auth=auth, verify=base.scheme == "https", timeout=2, trust_env=False
        ) as api:
            listed = (await api.get(queues)).raise_for_status().json()
            alarms = await api.get("api/health/checks/alarms")
        unacked = {queue["name"]: queue.get("messages_unacknowledged", 0) for queue in listed}
    except (httpx.HTTPError, ValueError, TypeError, KeyError):
        return None
    return BrokerFigures(unacked, alarms.status_code == 503)
