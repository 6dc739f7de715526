"""What releases have stored must open in every later one. Add to these values, and never change them."""

import hashlib

import aio_pika

from enrich_fleet import schema
from enrich_fleet.database import Database
from enrich_fleet.profiling.summary import Summary
from enrich_fleet.settings import load_settings
from enrich_kg import schema as graph_schema

ENVELOPE = b"\x85\xa1v\x01\xa4task\xa5facts\xaatarget_key\xa12\xa7trigger\xa5sweep\xa9ledger_id\x02"
INPUT_HASH = "707515afbb1cebd46614268eb391b81c"
SUMMARY = bytes.fromhex(
    "96cb3ff0000000000000cb400800000000000081a4646f6e650181a6746f6b656e7307939501cb4000000000000000cb40000000000000"
    "00cb4000000000000000812301950000cb7ff00000000000000080950000cb7ff0000000000000008081a4726561649501cb3fe0000000"
    "000000cb3fe0000000000000cb3fe000000000000081d0dd01"
)


def test_released_migrations_are_not_edited():
    scripts = schema.migrations()[1], graph_schema.migrations()[1]
    digests = [hashlib.sha256(script.encode()).hexdigest()[:16] for script in scripts]
    assert digests == ["ff557e3dd6a914a3", "67f457b2c3933b2e"]


def test_a_stored_profile_is_read():
    summary = Summary.unpack(SUMMARY)
    assert (summary.run.percentile(50), summary.stages["read"].total, summary.usage["tokens"]) == (2, 0.5, 7)


async def test_the_first_releases_rows_and_envelope_survive_every_later_migration(rig, monkeypatch):
    await rig.docs(2)
    every = schema.migrations()
    async with Database(load_settings(database_url=rig.database_url)) as database:
        monkeypatch.setattr(schema, "migrations", lambda: {1: every[1]})
        await schema.migrate(database)
        await rig.sql(f"""
            INSERT INTO enrich.task_state (task, target_key, state, input_hash, due_at, queued_at, finished_at)
            VALUES ('facts', '1', 'done', '\\x{INPUT_HASH}', NULL, now(), now()),
                   ('facts', '2', 'queued', NULL, NULL, now(), NULL);
            INSERT INTO enrich.results (task, target_key, result) VALUES ('facts', '1', '{{"summary": "kept"}}')""")
        monkeypatch.setattr(schema, "migrations", lambda: every | {9000: "ALTER TABLE enrich.results ADD later int"})
        assert (await schema.migrate(database))[-1] == 9000
        assert await schema.migrate(database) == []
    rig.start("runner")
    await rig.runners_up(1)
    async with rig.channel() as channel:
        await channel.default_exchange.publish(aio_pika.Message(ENVELOPE), "enrich.facts")
    await rig.reaches(done=2)
    await rig.cli("up", "--until-idle")
    assert await rig.rows("SELECT summary FROM enrich.facts ORDER BY id") == [("kept",), ("doc 2",)]
    assert rig.prompts() == ["doc 2"]
