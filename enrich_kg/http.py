"""What the graph's outgoing requests share."""

import functools
import ssl

import certifi
import httpx


@functools.cache
def _trusted() -> ssl.SSLContext:
    """Loading the certificates takes longer than a page of a drain does."""
    context = ssl.create_default_context()  # the system's, or those of SSL_CERT_FILE
    context.load_verify_locations(certifi.where())
    return context


def client(*, use_proxy_settings: bool) -> httpx.AsyncClient:
    headers = {"User-Agent": "enrich-fleet"}
    return httpx.AsyncClient(verify=_trusted(), trust_env=use_proxy_settings, timeout=60, headers=headers)
