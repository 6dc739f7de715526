"""Input past a stated limit is refused with its cause, and its neighbours are untouched."""

from aiohttp import web


async def test_an_oversized_key_row_reply_or_result_is_named(rig):
    await rig.sql("""CREATE TABLE big (name text, body text);
        INSERT INTO big VALUES (repeat('k', 2001), ''), (repeat('k', 2000), ''), ('row', repeat('x', 64000001)),
                               ('reply', ''), ('result', '')""")
    rig.app("""
        @fleet.task("big", source=Table("big", "name", ["body"]))
        async def big(job):
            if job.key == "reply":
                await job.llm.chat("reply")
            return "x" * 16_000_001 if job.key == "result" else len(job.key)
    """)

    async def endless(call):
        response = web.StreamResponse()
        await response.prepare(call.request)
        try:
            while True:
                await response.write(b" " * 1_000_000)
        except ConnectionError:
            return response

    rig.model.script = endless
    (task,) = (await rig.cli("up", "--until-idle", MAX_ATTEMPTS=2, LEASE_S=30, SWEEP_INTERVAL_S=30))["tasks"]
    assert sorted(await rig.ledger("target_key, cause, attempts", "state = 'dead'")) == [
        ("reply", "reply_too_large", 2),
        ("result", "bad_result", 2),
        ("row", "input_too_long", 1),
    ]
    assert await rig.rows("SELECT result FROM enrich.big") == [("2000",)]
    assert task["waiting_on"] == ["the sweep: it leaves out 1 row with a key over 2,000 bytes"]
