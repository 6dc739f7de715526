"""Fetch a page and hand it to the `document` task.

Each hop's name is resolved once, checked, and connected to by that very address. So neither a redirect nor a name that
resolves differently the second time leads inside the network. A proxy would resolve the name again, so none is used.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator, Sequence

import httpx

from enrich_fleet import EnrichError, Job, Reject, stage
from enrich_kg.drains.drainers import Counts
from enrich_kg.http import client
from enrich_kg.ingest.addresses import is_allowed
from enrich_kg.ingest.documents import Document, add_documents
from enrich_kg.ingest.files import DOCUMENT_BYTES, read_content
from enrich_kg.settings import Network
from enrich_kg.store import GraphStore

_REDIRECTS, _DEADLINE_S, _URL_BYTES = 10, 120, 1500
_HTML = ("text/html", "application/xhtml+xml")


def is_url(target: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]*://", target.strip()))


def parse_url(text: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        url = (base.join(text) if base else httpx.URL(text)).copy_with(fragment=None)
    except (httpx.InvalidURL, ValueError):
        raise Reject("That is not a valid URL.") from None
    if url.scheme not in ("http", "https") or not url.host or "%" in url.host or not 0 < (url.port or 80) < 65_536:
        raise Reject("A URL must start with http:// or https:// and name a host, and a valid port if any.")
    if url.userinfo:
        raise Reject("A URL with a user or password in it is refused, because the graph would store it.")
    if base is None and len(str(url)) > _URL_BYTES:
        raise Reject(f"The URL is over the limit of {_URL_BYTES:,} bytes.")
    return url


async def ingest_url(store: GraphStore, job: Job) -> Counts:
    """The key is a URL, optionally after a graph's name and a space."""
    graph, _, text = job.key.rpartition(" ")
    url = parse_url(text)
    with stage("read"):
        title, content = await fetch(url, store.settings.kg_url_allow)
    document = Document(f"url:{url}", title or str(url), content, {"url": str(url)})
    return await add_documents(store, graph or "src:web", [document], requeue=True)


async def fetch(url: httpx.URL, allowed: Sequence[Network]) -> tuple[str | None, str]:
    """The page's title and text."""
    try:
        async with asyncio.timeout(_DEADLINE_S):
            for _ in range(_REDIRECTS + 1):
                async with _get(url, await _checked_addresses(url, allowed)) as response:
                    if not response.has_redirect_location:
                        return await _read(url, response)
                    url = parse_url(response.headers["location"], url)
    except (httpx.HTTPError, OSError) as error:
        raise EnrichError(f"Cannot fetch {url}: {str(error) or 'it took too long'}") from error
    raise Reject(f"{url} is past the limit of {_REDIRECTS} redirects.")


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def _checked_addresses(url: httpx.URL, allowed: Sequence[Network]) -> list[str]:
    addresses = await resolve(url.raw_host.decode())
    for address in addresses:
        if not is_allowed(address, allowed):
            advice = "To allow it, add it to KG_URL_ALLOW on the runners."
            raise Reject(f"{url} leads to {address}, which is not a public address. {advice}")
    return addresses


@contextlib.asynccontextmanager
async def _get(url: httpx.URL, addresses: list[str]) -> AsyncIterator[httpx.Response]:
    # Uncompressed, so that the size limit holds before anything is unpacked.
    headers = {"Host": url.netloc.decode(), "Accept-Encoding": "identity"}
    certified = {"sni_hostname": url.raw_host.decode()}
    async with client(use_proxy_settings=False) as http:
        for address in addresses:
            request = http.build_request("GET", url.copy_with(host=address), headers=headers, extensions=certified)
            try:
                response = await http.send(request, stream=True)
                break
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if address == addresses[-1]:
                    raise
        async with contextlib.aclosing(response):
            yield response


async def _read(url: httpx.URL, response: httpx.Response) -> tuple[str | None, str]:
    if not response.is_success:
        may_pass = response.is_server_error or response.status_code in (408, 429)
        raise (EnrichError if may_pass else Reject)(f"{url} answered {response.status_code}.")
    kind = response.headers.get("content-type", "text/html").partition(";")[0].strip().lower()
    if kind not in _HTML and not kind.startswith("text/"):
        raise Reject(f"{url} is {kind}, and only text, Markdown and HTML can be read.")
    data = bytearray()
    async for part in response.aiter_bytes():
        data += part
        if len(data) > DOCUMENT_BYTES:
            raise Reject(f"{url} is over the limit of {DOCUMENT_BYTES:,} bytes.")
    # Servers say Latin-1 for pages with Windows' curly quotes, and browsers read them so.
    charset = "cp1252" if response.charset_encoding in ("iso-8859-1", "latin1") else response.charset_encoding
    try:
        title, text = await asyncio.to_thread(read_content, bytes(data), kind in _HTML, charset)
    except ValueError as error:
        raise Reject(f"{url} cannot be used: {error}.") from None
    if not text:
        raise Reject(f"{url} has no text. A page that needs JavaScript cannot be read.")
    return title, text
