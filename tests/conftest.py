import contextlib

import pytest
from hypothesis import settings
from rig import open_rig
from servers import shared_servers

from enrich_console.local.services import scratch_services

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_cleanup = pytest.StashKey[contextlib.ExitStack]()
_urls = pytest.StashKey[dict]()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """One set of servers for all of xdist's workers."""
    node.workerinput["urls"] = _start_once(node.config)


def pytest_unconfigure(config):
    if _cleanup in config.stash:
        config.stash[_cleanup].close()


def _start_once(config):
    if _urls not in config.stash:
        cleanup = config.stash[_cleanup] = contextlib.ExitStack()
        config.stash[_urls] = cleanup.enter_context(shared_servers())
    return config.stash[_urls]


@pytest.fixture
async def rig(request, tmp_path):
    """A database, a virtual host and a model server of this test's own."""
    config = request.config
    urls = config.workerinput["urls"] if hasattr(config, "workerinput") else _start_once(config)
    async with open_rig(urls, tmp_path) as rig:
        yield rig


@pytest.fixture(scope="module")
def own_servers():
    with scratch_services() as servers:
        yield servers


@pytest.fixture
async def breakable(own_servers, tmp_path):
    """A rig on servers that no other test is using, so that they can be killed."""
    postgres, rabbitmq = own_servers
    postgres.start()
    rabbitmq.start()
    async with open_rig(postgres.urls() | rabbitmq.urls(), tmp_path) as rig:
        rig.postgres, rig.rabbitmq = postgres, rabbitmq
        yield rig
