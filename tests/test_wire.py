"""The runner's short cuts: deliveries read off the socket, acks sent together, plans kept, and its HTTP client."""

import json
import ssl
import subprocess

import pamqp.frame
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from pamqp.body import ContentBody
from pamqp.commands import Basic
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat
from rig import until

from enrich_console.local.daemon import free_port
from enrich_fleet.broker import send_frames
from enrich_fleet.database import Database
from enrich_fleet.delivery_tap import DeliveryTap
from enrich_fleet.settings import Settings
from enrich_runner import SQL
from enrich_runner.consumer import ack_frames

messages = st.tuples(st.sampled_from(["ours", "other"]), st.binary(max_size=50), st.sampled_from([None, "a/b"]))


@given(st.lists(messages, max_size=8), st.integers(1, 20), st.integers(1, 300))
def test_the_tap_takes_whole_deliveries_however_the_stream_is_cut(messages, body_size, read_size):
    tap, taken, stream, left = DeliveryTap(), [], b"", b""
    tap.receivers[b"ours"] = lambda *delivery: taken.append(delivery)
    for tag, (consumer, body, content_type) in enumerate(messages, 2**40):
        frames = [
            Basic.Deliver(consumer, tag, False, "", "q"),
            ContentHeader(0, len(body), Basic.Properties(content_type)),
        ]
        frames += [ContentBody(body[at : at + body_size]) for at in range(0, len(body), body_size)]
        wire, reply = b"".join(pamqp.frame.marshal(f, 1) for f in frames), pamqp.frame.marshal(Basic.QosOk(), 1)
        stream, left = stream + wire + reply, left + wire * (consumer == "other") + reply
    passed = [tap.sift(stream[at : at + read_size]) for at in range(0, len(stream), read_size)]
    assert b"".join(part for part in passed if part != Heartbeat.value) == left
    assert taken == [(tag, *rest) for tag, (consumer, *rest) in enumerate(messages, 2**40) if consumer == "ours"]


@given(st.lists(st.sampled_from(["acked", "open", "settled before"]), max_size=12), st.randoms())
def test_acks_sent_together_cover_no_delivery_that_is_still_open(states, rng):
    acked, still_open = ([tag for tag, state in enumerate(states, 1) if state == kind] for kind in ("acked", "open"))
    outstanding = {*acked, *still_open}
    for frame in ack_frames(rng.sample(acked, len(acked)), min(still_open, default=None)):
        outstanding.remove(frame.delivery_tag)  # the broker closes the channel for a tag that it does not have
        outstanding -= set(range(frame.delivery_tag * frame.multiple))
    assert outstanding == set(still_open)


async def test_a_message_with_properties_that_the_client_cannot_decode_is_still_read(rig):
    rig.app('fleet.llm_task("ping", prompt="{key}")')
    rig.fleet()
    await rig.runners_up(1)
    body = b'{"task": "ping", "target_key": "odd"}'
    header = ContentHeader(0, len(body), Basic.Properties("application/json", correlation_id="abcd"))
    async with rig.channel() as channel:
        low = await channel.get_underlay_channel()
        frames = [Basic.Publish(routing_key="enrich.ping"), header, ContentBody(body)]
        await send_frames(low, [pamqp.frame.marshal(f, low.number).replace(b"abcd", b"\xff\xfe\0\1") for f in frames])
        await rig.reaches(done=1)


async def test_a_call_that_its_handler_gave_up_on_keeps_its_permit_until_it_ends(rig):
    rig.app("""
        @fleet.task("impatient", source=docs)
        async def impatient(job):
            try:
                return await asyncio.wait_for(job.llm.chat("hello"), 2 if job.key == "1" else None)
            except TimeoutError:
                return "gave up"
    """)
    await rig.docs(2)
    answer = rig.gate()
    await rig.cli("enqueue", "impatient", "--all")
    rig.fleet(LLM_MAX_IN_FLIGHT=1, PREFETCH=1, LEASE_S=30)
    await rig.reaches(done=1, running=1)
    await until(lambda: rig.value("SELECT demand ->> 'calls' = '2' FROM enrich.replicas WHERE role = 'runner'"))
    answer.set()
    await rig.reaches(done=2)
    assert [call.status for call in rig.model.calls] == [200, 200]


async def test_plans_made_for_an_empty_ledger_still_look_rows_up_by_key(rig):
    await rig.cli("migrate", ENRICH_APP="")

    def scans(node):
        if node.get("Relation Name") in ("task_state", "results") and node["Node Type"].endswith("Scan"):
            yield node.get("Index Cond") or node.get("TID Cond") or ""
        for child in node.get("Plans", ()):
            yield from scans(child)

    async with (
        Database(Settings(database_url=rig.database_url), by_key=True) as ledger,
        ledger.connection() as connection,
    ):
        for statistics in ("SELECT", "VACUUM ANALYZE"):
            await rig.sql(statistics)
            for name in ("claim_jobs", "finish_done", "finish_otherwise", "start_afresh", "read_upstream"):
                count = len((await connection.prepare(SQL[name])).get_parameters())
                await connection.execute(f"PREPARE kept AS {SQL[name]}")
                plan = await connection.fetchval(f"EXPLAIN (FORMAT JSON) EXECUTE kept({','.join(['NULL'] * count)})")
                await connection.execute("DEALLOCATE kept")
                conditions = list(scans(json.loads(plan)[0]["Plan"]))
                assert conditions
                assert all("id = " in text or "target_key = " in text for text in conditions), (name, conditions)


async def test_https_is_verified_and_plain_http_needs_no_certificates_and_takes_no_proxy(rig):
    await rig.docs(1)
    key, certificate, port = rig.folder / "key.pem", rig.folder / "certificate.pem", free_port()
    names = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {certificate} {names}"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async def answer(request):
        return web.json_response({"choices": [{"message": {"content": '{"summary": "secure"}'}}]})

    await (server := web.ServerRunner(web.Server(answer))).setup()
    await web.TCPSite(server, "127.0.0.1", port, ssl_context=context).start()
    secure = f"https://127.0.0.1:{port}/v1"
    try:
        assert "certificate" in (await rig.run("try", "facts", LLM_URL=secure)).err
        assert "secure" in (await rig.run("try", "facts", LLM_URL=secure, SSL_CERT_FILE=certificate)).out
    finally:
        await server.cleanup()
    bare = {"SSL_CERT_FILE": "/dev/null", "SSL_CERT_DIR": rig.folder / "none"}
    await rig.cli("try", "facts", http_proxy=f"http://127.0.0.1:{free_port()}", no_proxy="", NO_PROXY="", **bare)
