import json

from rig import until

from enrich_console.local.daemon import free_port
from loadtest.model_server import completion, failure


async def findings(rig, **env):
    ran = await rig.run("doctor", "--json", **env)
    checkup = json.loads(ran.out)
    assert ran.code == (not checkup["healthy"])
    assert all(bool(finding["action"]) == (finding["level"] != "ok") for finding in checkup["findings"])
    lines = [f"{f['level']} {f['subject']}: {f['found']} {f['action'] or ''}" for f in checkup["findings"]]
    return "\n".join(lines)


def has(text, *phrases):
    assert [phrase for phrase in phrases if phrase not in text] == [], text


async def test_a_healthy_fleet_has_no_complaint_and_a_mixed_one_is_explained(rig):
    await rig.docs(10, {10: " "})
    assert "problem" not in await findings(rig)
    assert not await rig.value("SELECT count(*) FROM pg_namespace WHERE nspname = 'enrich'")
    rig.set(LEASE_S=30, PREFETCH=4)
    first, _ = rig.fleet(2)
    await rig.reaches(done=9, skipped=1)
    await rig.runners_up(2)
    text = await findings(rig, EMBED_MODEL="embed")
    # A busy broker's management API may be too slow to be read.
    assert all(line.startswith(("ok", "warning broker")) for line in text.splitlines()), text
    has(text, "Structured output works", "It embeds", "9 done, 1 skipped. Coverage is 90%", "4 × 2 runners = 8 workers")
    await first.stop()
    edited = rig.app('fleet.llm_task("facts", source=docs, prompt="New {body}")', "edited.py")
    rig.start("runner", PREFETCH=1, ENRICH_RELEASE="b", ENRICH_APP=edited)
    await rig.runners_up(2)
    has(
        await findings(rig),
        *("differ in PREFETCH", "different releases", "different versions of it", "9 results are stale"),
        *("only 5 of its slots are used", "set PREFETCH=4"),
    )


async def test_each_wrong_model_schema_and_source_is_named(rig):
    rig.app("""
        for model in ("typo", "lax", "strict"):
            fleet.llm_task(model, source=docs, prompt="{body}", output=Facts, model=model)
        fleet.llm_task("lost", source=Table("docs", key="id", columns=["bdy"]), prompt="{bdy}")
    """)
    await rig.docs(1)

    async def script(call):
        match call.body["model"], "response_format" in call.body:
            case "typo", _:
                return failure(400, "Invalid model name")
            case "lax", True:
                return completion(call, "OK")
            case "strict", True:
                return failure(400, "invalid schema")

    rig.model.script = script
    has(
        await findings(rig, PREFECH=1),
        *("problem model typo: HTTP 400: Invalid model name", "warning task lax: The server may not enforce"),
        *("problem task strict: The model answers, but not", 'closest is "body"', 'closest is "PREFETCH"'),
    )


async def test_it_goes_on_when_servers_are_away_or_grants_are_missing(rig):
    nowhere = f"user:secret-word@127.0.0.1:{free_port()}/x"
    text = await findings(rig, DATABASE_URL=f"postgresql://{nowhere}", AMQP_URL=f"amqp://{nowhere}")
    has(text, "problem database", "problem broker", "ok model chat")
    assert "secret-word" not in text
    await rig.docs(1)
    role = rig.database_url.rpartition("/")[2]
    await rig.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'a-password'")
    url = f"postgresql://{role}:a-password@{rig.database_url.rpartition('@')[2]}"
    has(await findings(rig, DATABASE_URL=url), f'CREATE SCHEMA enrich AUTHORIZATION "{role}"', "permission denied")
    await rig.cli("migrate")
    await rig.sql(f"GRANT ALL ON SCHEMA enrich TO {role}")
    has(await findings(rig, DATABASE_URL=url), "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES")


async def test_the_audit_finds_lost_messages_until_a_scheduler_mends_them(rig):
    await rig.docs(7)
    await rig.cli("enqueue", "facts", "--all")
    has(await findings(rig), "ok ledger")
    async with rig.channel() as channel:
        await channel.queue_delete("enrich.facts")
    has(await findings(rig), "problem task facts: 7 queued rows have no message")
    rig.start("scheduler", LEASE_S=15)
    await until(lambda: rig.depth("enrich.facts"))
    has(await findings(rig), "ok ledger", "problem replicas: No runner is live")
