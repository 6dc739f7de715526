"""Keep a replica from sitting on deliveries: that idles other replicas, and trips the broker's ack timeout."""

import time
from itertools import takewhile

from enrich_fleet.settings import Settings
from enrich_runner.consumer import Consumer
from enrich_runner.deliveries import Delivery
from enrich_runner.dispatcher import Dispatcher

# RabbitMQ supports no ack timeout below a minute.
_LONGEST_UNSETTLED_S = 45


def yield_to_idle(settings: Settings, dispatcher: Dispatcher, consumer: Consumer, wanted_elsewhere: set[str]) -> None:
    """Give up a task's waiting deliveries while another replica has a worker for them and this one has none."""
    waited_since = time.monotonic() - settings.heartbeat_s / 2
    for line in dispatcher.lines:
        waiting = any(queue and queue[0].received_at < waited_since for queue in (line.urgent, line.normal))
        if waiting and line.task.name in wanted_elsewhere and not dispatcher.has_worker_for(line):
            line.yielding = True
            consumer.wake()


def settle_old(settings: Settings, dispatcher: Dispatcher, consumer: Consumer) -> None:
    too_old = time.monotonic() - min(_LONGEST_UNSETTLED_S, 1.5 * settings.lease_s)
    for line in dispatcher.lines:
        for queue in (line.urgent, line.normal):
            while queue and queue[0].received_at < too_old:
                dispatcher.hand_back(queue.popleft())
    for delivery in list(takewhile(lambda delivery: delivery.received_at < too_old, consumer.unsettled)):
        # A long job needs its message no more: the ledger has it as running, under this replica's lease.
        (consumer.ack if _is_claimed(delivery) else consumer.requeue)(delivery)


def _is_claimed(delivery: Delivery) -> bool:
    return delivery.claim is not None and delivery.claim.done()
