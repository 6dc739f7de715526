"""The HTTP client for the model pool and for RabbitMQ's API.

It is pyreqwest, where the rest of the project uses httpx. On its fastest transport, httpx took a third of a runner's
time, and importing it took a fifth of `enrich status`.
"""

import certifi
from pyreqwest.client import ClientBuilder


def client_builder() -> ClientBuilder:
    return (
        ClientBuilder()
        .add_root_certificate_pem(certifi.contents().encode())  # it will not start on a system that has none
        .no_proxy()
        .follow_redirects(False)
        .error_for_status(False)
    )
