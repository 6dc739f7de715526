"""`content_url`. Every connection here goes to a mock that the test has started on loopback."""

import contextlib
import ssl
from ipaddress import ip_network

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from graph import attentive, open_graph, settled, titles

from enrich_fleet import EnrichError, Reject
from enrich_kg.ingest import web as fetching
from enrich_kg.ingest.addresses import is_allowed
from enrich_kg.ingest.files import DOCUMENT_BYTES
from enrich_kg.ingest.submit import ingest
from enrich_kg.ingest.web import fetch, parse_url

# One loopback address is allowed and stands for the public web. Its neighbour stands for the inside.
OUTSIDE, INSIDE = "127.0.0.1", "127.0.0.2"
ALLOWED = [ip_network(OUTSIDE)]


@contextlib.asynccontextmanager
async def site(host, port=0, tls=None, **pages):
    async def handle(request):
        server.asked.append((request.host, request.path))
        if "to" in request.query:
            return web.Response(status=302, headers={"Location": request.query["to"]})
        if request.path == "/loop":
            return web.Response(status=302, headers={"Location": "/loop"})
        page = {"text": "<title>Otters</title><p>Otter eats Crab.", "content_type": "text/html"}
        return web.Response(**pages.get(request.path[1:], page))

    server = RawTestServer(handle, host=host, port=port)
    await server.start_server(ssl=tls)
    async with server:
        server.asked, server.address = [], f"http://{host}:{server.port}"
        yield server


def test_the_address_rule():
    """No connection is made."""
    refused = """127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 192.0.0.192
        168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1%1 fd00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1
        64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1"""
    assert [address for address in refused.split() if is_allowed(address)] == []
    assert all(map(is_allowed, ["93.184.215.14", "172.32.0.1", "2606:4700::1", "::ffff:93.184.215.14"]))
    listed = [ip_network("10.1.0.0/16")]
    assert [is_allowed(address, listed) for address in ("10.1.2.3", "::ffff:10.1.2.3", "10.2.0.1")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "text", ["file:///notes.txt", "http://", "http://a:b@c.example/", "http://c.example:99999", "http://[x"]
)
def test_only_plain_http_urls_are_taken(text):
    with pytest.raises(Reject):
        parse_url(text)


async def test_loopback_is_refused_by_default_however_it_is_spelled():
    async with site(OUTSIDE) as server:
        for host in OUTSIDE, "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]":
            with pytest.raises(Reject, match="not a public address"):
                await fetch(parse_url(f"http://{host}:{server.port}/"), [])
    assert server.asked == []


async def test_a_redirect_cannot_lead_inside(monkeypatch):
    async with site(OUTSIDE) as outside, site(INSIDE) as inside:
        monkeypatch.setenv("HTTP_PROXY", inside.address)
        assert await fetch(parse_url(f"{outside.address}/?to=/moved"), ALLOWED) == ("Otters", "Otter eats Crab.")
        with pytest.raises(Reject, match=f"leads to {INSIDE}"):
            await fetch(parse_url(f"{outside.address}/?to={inside.address}/"), ALLOWED)
    assert inside.asked == []


async def test_a_name_that_resolves_differently_the_second_time_cannot_lead_inside(monkeypatch):
    real, answers = fetching.socket.getaddrinfo, []

    def resolver(host, *arguments, **options):
        if host in ("site.test", b"site.test"):
            return [entry for address in answers.pop(0) for entry in real(address, *arguments, **options)]
        return real(host, *arguments, **options)

    monkeypatch.setattr("socket.getaddrinfo", resolver)
    async with site(OUTSIDE) as outside, site(INSIDE, outside.port) as inside:
        name = f"site.test:{outside.port}"
        answers[:] = [OUTSIDE], [INSIDE]
        await fetch(parse_url(f"http://{name}/page"), ALLOWED)
        assert outside.asked == [(name, "/page")]
        for answers[:] in ([OUTSIDE], [INSIDE]), ([OUTSIDE, INSIDE],):
            with pytest.raises(Reject, match=f"leads to {INSIDE}"):
                await fetch(parse_url(f"http://{name}/?to=/again"), ALLOWED)
    assert inside.asked == []


async def test_https_is_verified_against_the_name_though_it_connects_by_address(monkeypatch):
    async def resolve(host):
        return [OUTSIDE]

    authority, trusting, tls = trustme.CA(), ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("site.test").configure_cert(tls)
    authority.configure_trust(trusting)
    monkeypatch.setattr("enrich_kg.http._trusted", lambda: trusting)
    monkeypatch.setattr(fetching, "resolve", resolve)
    async with site(OUTSIDE, tls=tls) as server:
        assert (await fetch(parse_url(f"https://site.test:{server.port}/"), ALLOWED))[0] == "Otters"
        with pytest.raises(EnrichError, match="CERTIFICATE_VERIFY_FAILED"):
            await fetch(parse_url(f"https://other.test:{server.port}/"), ALLOWED)


async def test_what_cannot_be_read_is_named_and_only_passing_faults_are_retried():
    pages = {
        "latin": {"body": "“crème”".encode("cp1252"), "content_type": "text/plain", "charset": "iso-8859-1"},
        "pdf": {"body": b"%PDF-", "content_type": "application/pdf"},
        "huge": {"text": "x" * (DOCUMENT_BYTES + 1)},
        "empty": {"text": "<script>app()</script>", "content_type": "text/html"},
        "gone": {"status": 404},
        "busy": {"status": 503},
    }
    messages = {
        "pdf": "application/pdf",
        "huge": "over the limit",
        "empty": "no text",
        "gone": "404",
        "loop": "redirects",
    }
    async with site(OUTSIDE, **pages) as server:
        assert await fetch(parse_url(f"{server.address}/latin"), ALLOWED) == (None, "“crème”")
        for path, message in (messages | {"busy": "503"}).items():
            with pytest.raises(EnrichError, match=message) as raised:
                await fetch(parse_url(f"{server.address}/{path}"), ALLOWED)
            assert isinstance(raised.value, Reject) == (path != "busy")


async def test_a_page_is_fetched_by_a_runner_and_extracted(rig, monkeypatch):
    rig.model.script = attentive
    async with (
        site(OUTSIDE) as outside,
        site(INSIDE) as inside,
        open_graph(rig, monkeypatch, KG_URL_ALLOW=OUTSIDE) as store,
    ):
        rig.fleet()
        assert (await rig.cli("kg", "ingest", outside.address + "/otters", "--wait", 90))["counts"]["ingested"] == 1
        with pytest.raises(EnrichError, match="KG_URL_ALLOW"):
            await ingest(store, inside.address, wait_s=90)
        await settled(rig)
    assert (await titles(rig, "concept", "document"), inside.asked) == (["Crab", "Otter", "Otters"], [])
    assert await rig.ledger("task, attempts", "state = 'dead'") == [("content_url", 1)]
