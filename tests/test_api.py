"""The task API, as an app uses it."""

import json
import shutil
from pathlib import Path

import asyncpg
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import until

import enrich_fleet
from enrich_fleet import EnrichError, Fleet, Table, envelope
from enrich_fleet.prompt import Prompt
from enrich_fleet.stored_json import to_json

EXAMPLES = Path(__file__).parent.parent / "examples"
DOCS = Table("docs", key="id", columns=["title", "body"])


def test_the_public_names():
    assert enrich_fleet.__all__ == [
        "EnrichError",
        "Fleet",
        "Job",
        "NotFound",
        "Reject",
        "RowError",
        "Skip",
        "Table",
        "Unavailable",
        "redact",
        "secret",
        "stage",
        "storable",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "Upper"}, "1 to 48 of a-z"),
        ({"name": "x" * 49}, "1 to 48 of a-z"),
        ({"name": "a_b"}, 'taken by task "a-b"'),
        ({"prompt": "{bdy}"}, 'the closest is "body"'),
        ({"prompt": 'Answer {"a": 1} for {body}'}, "{{ or }} for a brace"),
        ({"lane": "extractoin"}, 'the closest is "extraction"'),
        ({"output": dict}, "pydantic model"),
        ({"source": "docs"}, "must be a Table"),
        ({"max_input_chars": 1e3}, "whole number above 0"),
    ],
)
def test_a_wrong_declaration_is_refused_with_its_fix(options, message):
    fleet = Fleet()
    fleet.llm_task("a-b", source=DOCS, prompt="{body}")
    with pytest.raises(EnrichError, match=message):
        fleet.llm_task(**{"name": "fine", "source": DOCS, "prompt": "{body}"} | options)


@given(st.text(min_size=1).filter(str.strip), st.text(), st.integers(2, 60))
def test_cutting_keeps_the_template_and_the_start_of_each_value(title, body, limit):
    text = Prompt("t", "<{title}\0{body}>", DOCS, limit, None).render(
        {"title": title.replace("\0", "."), "body": body}, None
    )
    cut_title, _, cut_body = text[1:-1].partition("\0")
    assert title.replace("\0", ".").startswith(cut_title)
    assert body.startswith(cut_body)
    assert len(cut_title + cut_body) == min(limit, len(title + body))


@given(st.recursive(st.text(st.sampled_from("a\0\\u0é\ud800")), st.lists))
def test_stored_json_holds_nothing_that_postgres_refuses(value):
    def texts(node):
        return [node] if isinstance(node, str) else [text for child in node for text in texts(child)]

    stored = texts(json.loads(to_json(value, 10**6).encode()))
    assert stored == [text.replace("\0", "\ufffd").replace("\ud800", "\ufffd") for text in texts(value)]


@given(st.binary(max_size=40), st.sampled_from([None, "application/json"]))
def test_any_short_bytes_are_junk_with_a_reason(body, content_type):
    with pytest.raises(EnrichError, match="the body is"):
        envelope.unpack(body, content_type)


async def test_the_example_runs_unchanged(rig):
    shutil.copy(EXAMPLES / "tasks.py", rig.folder / "tasks.py")
    await rig.sql((EXAMPLES / "cases.sql").read_text())
    await rig.cli("up", "--until-idle")
    assert await rig.states() == {"done": 7, "skipped": 1}
    assert await rig.ledger("task, error", "state = 'skipped'") == [("classify-scheme", "too short")]
    query = "SELECT count(*) FROM cases JOIN enrich.classify_scheme s USING (id) WHERE s.summary = body"
    assert await rig.value(query) == 3


async def test_hooks_commit_with_the_job_and_fail_only_it(rig):
    rig.app("""
        @fleet.task("first", source=docs)
        async def first(job):
            @job.on_commit
            async def write(connection):
                await connection.execute("UPDATE docs SET views = views + 1 WHERE id = $1", job.row["id"])
                await fleet.enqueue("second", job.key, connection=connection, payload={"from": job.row["body"]})
                if job.key == "2":
                    await connection.execute("SELECT 1 / 0")
                if job.key == "3":
                    await job.llm.chat("too late")

        @fleet.task("second")
        async def second(job):
            return [job.key, job.payload]
    """)
    await rig.docs(4)
    await rig.cli("up", "--until-idle")
    assert await rig.rows("SELECT views FROM docs ORDER BY id") == [(1,), (0,), (0,), (1,)]
    assert await rig.ledger("target_key, cause", "state = 'dead'") == [("2", "commit_error"), ("3", "commit_error")]
    results = [json.loads(result) for (result,) in await rig.rows("SELECT result FROM enrich.second ORDER BY 1")]
    assert results == [["1", {"from": "doc 1"}], ["4", {"from": "doc 4"}]]


async def test_enqueue_joins_the_callers_transaction_and_reruns_a_finished_key(rig):
    rig.app("""
        @fleet.task("ping")
        async def ping(job): return job.payload
    """)
    await rig.cli("migrate")
    fleet, connection = Fleet(), await rig.connect()
    await connection.execute("BEGIN")
    await fleet.enqueue("ping", ["rolled back"], connection=connection)
    await connection.execute("ROLLBACK")
    await fleet.enqueue("ping", "kept", connection=connection, payload=1)
    await fleet.enqueue("ping", range(11), connection=connection)
    for arguments, message in [
        (("pnig", "a"), 'No task "pnig"; registered are: ping'),
        (("ping", "k" * 2001), "limit of 2,000 bytes"),
        (("ping", [None]), "cannot be a key"),
    ]:
        with pytest.raises(EnrichError, match=message):
            await fleet.enqueue(*arguments, connection=connection)
    with pytest.raises(EnrichError, match="limit of 1,000,000 bytes"):
        await fleet.enqueue("ping", "a", connection=connection, payload="x" * 1_000_001)
    rig.fleet()
    await rig.reaches(done=12)
    assert await rig.ledger("target_key", "priority = 1") == [("kept",)]
    await fleet.enqueue("ping", "kept", connection=connection, payload=2)
    await connection.close()
    await until(lambda: rig.value("SELECT result = '2' FROM enrich.ping WHERE target_key = 'kept'"))


async def test_sql_enqueue_makes_only_a_few_rows_urgent_and_parks_a_malformed_key(rig):
    await rig.docs(30)
    await rig.cli("migrate")
    await rig.sql("SELECT enrich.enqueue('facts', id) FROM docs; SELECT enrich.enqueue('facts', 'seven')")
    with pytest.raises(asyncpg.InvalidParameterValueError, match='No task "fact"'):
        await rig.sql("SELECT enrich.enqueue('fact', '1')")
    rig.start("scheduler", SWEEP=0)
    await rig.depth_reaches("enrich.facts.urgent", 10)
    await rig.depth_reaches("enrich.facts", 20)
    assert '"seven"' in (await rig.cli("dlq", "list"))["groups"][0]["example"]


async def test_unavailable_is_never_charged(rig):
    rig.app("""
        tries = []
        @fleet.task("patient", source=docs)
        async def patient(job):
            tries.append(job.attempt)
            if len(tries) < 6:
                raise Unavailable("the feed is down")
            return tries
    """)
    await rig.docs(1)
    await rig.cli("up", "--until-idle")
    assert await rig.value("SELECT result FROM enrich.patient") == "[1, 1, 1, 1, 1, 1]"


async def test_the_view_is_typed_and_follows_the_model(rig):
    app = """
        import datetime
        class Typed(BaseModel):
            id: str
            {fields}
        @fleet.task("typed", source=docs)
        async def typed(job) -> Typed | None:
            return Typed(id="x", n=7, day="2026-01-02", ok=True, score=0.5, tags=["a"])
    """
    await rig.docs(1)
    rig.app(app.format(fields="n: int; day: datetime.date; ok: bool | None; score: float; tags: list[str]"))
    await rig.cli("up", "--until-idle")
    types = "SELECT pg_typeof(id)::text, result_id, n + 1, (day + 1)::text, NOT ok, score * 2, tags FROM enrich.typed"
    assert await rig.rows(types) == [("bigint", "x", 8, "2026-01-03", False, 1.0, '["a"]')]

    await rig.sql("GRANT SELECT ON enrich.typed TO PUBLIC")
    rig.app(app.format(fields="day: int; n: datetime.date"))
    await rig.cli("migrate")
    assert await rig.rows("SELECT day, n::text FROM enrich.typed") == [(None, None)]
    assert await rig.value("SELECT has_table_privilege('public', 'enrich.typed', 'SELECT')")


async def test_a_task_group_failure_is_the_rows_and_frees_its_worker(rig):
    rig.app("""
        @fleet.task("grouped", source=docs)
        async def grouped(job):
            async def part():
                await asyncio.sleep(0.01)
                return 1 / (job.row["id"] % 2)
            async with asyncio.TaskGroup() as group:
                group.create_task(part())
    """)
    await rig.docs(6)
    rig.fleet(PREFETCH=1)
    await rig.reaches(done=3, dead=3)


async def test_payloads_arrive_exactly_and_an_unreadable_one_fails_alone(rig):
    rig.app('@fleet.task("ping")\nasync def ping(job): return job.payload')
    await rig.cli("migrate")
    deep = "[" * 3000 + "]" * 3000
    await rig.sql(f"""SELECT enrich.enqueue('ping', 'long', payload => '{10**30 + 1}'),
                             enrich.enqueue('ping', 'deep', payload => '{deep}')""")
    await rig.cli("up", "--until-idle")
    assert await rig.ledger("target_key, cause", "state = 'dead'") == [("deep", "bad_input")]
    assert await rig.value("SELECT result FROM enrich.ping") == str(10**30 + 1)


async def test_the_latest_payload_wins_over_one_that_came_during_the_run(rig):
    rig.app('fleet.llm_task("ping", prompt="{n}")')
    await rig.cli("enqueue", "ping", "k", "--payload", '{"n": 1}')
    answer = rig.gate()
    rig.start("runner")
    await until(rig.prompts)
    await rig.cli("enqueue", "ping", "k", "--payload", '{"n": 2}')
    await rig.sql("""SELECT enrich.enqueue('ping', 'k', payload => '{"n": 3}')""")
    answer.set()
    await rig.reaches(done=1)
    rig.start("scheduler")
    await until(lambda: rig.value("SELECT result = '3' FROM enrich.ping"))
    assert rig.prompts() == ["1", "3"]


async def test_a_return_annotation_types_the_view_and_checks_the_value(rig):
    rig.app("""
        @fleet.task("checked", source=docs)
        async def checked(job: "OnlyForTypeCheckers") -> "Facts | None":
            return {"summary": "fine"} if job.key == "1" else {"sumary": "typo"}
    """)
    await rig.docs(2)
    await rig.cli("up", "--until-idle")
    assert await rig.rows("SELECT id, summary FROM enrich.checked") == [(1, "fine")]
    assert await rig.ledger("cause", "state = 'dead'") == [("bad_result",)]
