"""The HTTP client for the model pool and for RabbitMQ's API.

It is pyreqwest, where the rest of the project uses httpx. On its fastest transport, httpx took a third of a runner's
time, and importing it took a fifth of `enrich status`.
"""

import os
from pathlib import Path

import certifi
from pyreqwest.client import ClientBuilder

from enrich_fleet.errors import EnrichError


def client_builder(https: bool) -> ClientBuilder:
    return (
        ClientBuilder()
        .add_root_certificate_pem(_authorities(https).encode())  # it will not start on a system that has none
        .no_proxy()
        .follow_redirects(False)
        .error_for_status(False)
    )


def _authorities(https: bool) -> str:
    """The client reads SSL_CERT_FILE too, but passes over one that it cannot use without a word."""
    own = os.environ.get("SSL_CERT_FILE")
    if not (https and own):
        return certifi.contents()
    try:
        text = Path(own).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise EnrichError(f"SSL_CERT_FILE cannot be read: {error.strerror}.") from error
    if "BEGIN CERTIFICATE" not in text:
        raise EnrichError("SSL_CERT_FILE holds no PEM certificate. `openssl x509 -inform der` converts a DER file.")
    return f"{certifi.contents()}\n{text}"
