"""Source tables that change under the fleet."""

import asyncio
import json

import pytest
from rig import until

from loadtest.model_server import completion, failure


async def test_t1_an_edit_during_the_call_wins_and_a_deleted_row_leaves_the_view(rig):
    await rig.docs(2, {1: "text A"})
    answer = rig.gate()
    rig.fleet()
    await until(lambda: rig.model.in_flight == 2)
    await rig.sql("UPDATE docs SET body = 'text B' WHERE id = 1; DELETE FROM docs WHERE id = 2")
    answer.set()
    await until(lambda: rig.value("SELECT array_agg(summary) = '{text B}' FROM enrich.facts"))
    await rig.full_pass()
    assert sorted(rig.prompts()) == ["doc 2", "text A", "text B"]
    assert await rig.value("SELECT count(*) FROM enrich.results") == 2


async def test_t1_a_trigger_catches_the_edit_with_the_sweep_off(rig):
    await rig.docs(1, {1: "text A"})
    await rig.cli("enqueue", "facts", 1)
    answer = rig.gate()
    rig.fleet(SWEEP=0)
    await until(lambda: rig.model.in_flight == 1)
    await rig.sql("UPDATE docs SET body = 'text B'; SELECT enrich.enqueue('facts', 1)")
    await until(lambda: rig.value("SELECT again FROM enrich.task_state"))
    answer.set()
    await until(lambda: rig.value("SELECT summary = 'text B' FROM enrich.facts"))
    assert rig.prompts() == ["text A", "text B"]


async def test_t2_only_declared_columns_rerun_a_row(rig):
    await rig.docs(10_000)
    rig.fleet(PREFETCH=32, LLM_MAX_IN_FLIGHT=32, LEASE_S=30)
    await rig.reaches(done=10_000, timeout_s=200)
    await rig.sql("UPDATE docs SET views = views + 1; UPDATE docs SET body = 'new ' || id WHERE id IN (1, 5000, 9999)")
    await rig.full_pass()
    await rig.reaches(done=10_000)
    assert sorted(rig.prompts()[10_000:]) == ["new 1", "new 5000", "new 9999"]


async def test_t3_a_row_that_commits_behind_the_sweep_is_found(rig):
    await rig.docs(0, {200: "late id"})
    slow = await rig.connect()
    await slow.execute("BEGIN; INSERT INTO docs VALUES (100, 'early id')")
    rig.fleet()
    await rig.reaches(done=1)
    await slow.execute("COMMIT")
    await slow.close()
    await rig.reaches(done=2)


async def test_t4_failing_rows_do_not_hide_the_rest_and_stay_dead(rig):
    await rig.docs(500, {n: "bad" if n % 2 else " " for n in range(1, 61)})

    async def script(call):
        return failure(500) if call.prompt == "bad" else None

    rig.model.script = script
    rig.fleet(SWEEP_LIMIT=50)
    await rig.reaches(done=440, dead=30, skipped=30)
    calls = len(rig.prompts())
    await rig.full_pass()
    assert await rig.states() == {"done": 440, "dead": 30, "skipped": 30}
    assert len(rig.prompts()) == calls


async def test_the_sweep_queues_no_more_than_its_limit(rig):
    await rig.docs(500)
    rig.start("scheduler", SWEEP_LIMIT=50)
    await rig.reaches(queued=50)
    await rig.depth_reaches("enrich.facts", 50)
    (task,) = (await rig.cli("status"))["tasks"]
    assert task["states"]["queued"] == 50
    assert "no live runner has this task" in task["waiting_on"]


KEYS = {
    "uuid": ('"Id" uuid', '"Id"', "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    "composite": (
        'tenant text, "At" timestamptz',
        'tenant, "At"',
        """'a,"b"', '2026-03-01 12:00:00.5+02'""",
        '["a,\\"b\\"","2026-03-01 10:00:00.5+00"]',
    ),
    "bigint": ("id bigint", "id", "9007199254740993", "9007199254740993"),
    "text": ("name varchar(40)", "name", """'O''Neil, "x"; --\\é'""", 'O\'Neil, "x"; --\\é'),
}


@pytest.mark.parametrize("kind", KEYS)
async def test_t5_keys_of_any_type_work_through_run_retry_and_lookup(rig, kind):
    columns, key, values, target_key = KEYS[kind]
    await rig.sql(f"""
        CREATE SCHEMA "Law"; CREATE TABLE "Law"."My Cases" ({columns}, "Body" text, PRIMARY KEY ({key}));
        INSERT INTO "Law"."My Cases" VALUES ({values}, 'hello');
        ALTER DATABASE {rig.database_url.rpartition("/")[2]} SET timezone = 'Asia/Tokyo'""")
    names = [name.strip('" ') for name in key.split(",")]
    rig.app(f'fleet.llm_task("t", source=Table("Law.My Cases", {names}, ["Body"]), prompt="{{Body}}", output=Facts)')

    async def fail_once(call):
        return completion(call, "{", "length") if len(rig.prompts()) == 1 else None

    rig.model.script = fail_once
    rig.fleet()
    await rig.reaches(done=1)
    await rig.full_pass()
    assert await rig.ledger("target_key, attempts, gone") == [(target_key, 1, False)]
    assert await rig.rows(f'SELECT summary FROM "Law"."My Cases" JOIN enrich.t USING ({key})') == [("hello",)]
    assert (await rig.cli("enqueue", "t", target_key))["unchanged"] == 1


async def test_t6_an_unstorable_value_touches_only_its_own_row(rig):
    rig.app("""
        class Scored(BaseModel):
            summary: str
            score: float | str = 0
        fleet.llm_task("facts", source=docs, prompt="{body}", output=Scored)
        @fleet.task("own", source=docs)
        async def own(job):
            return {1: {"a\\0": "b\\0"}, 2: "lone \\ud83d", 3: float("nan"), 4: object()}.get(job.row["id"])
    """)
    await rig.docs(20, {1: "nul", 2: "surrogate", 3: "nan", 4: "nul in error"})
    answers = {"nul": r'{"summary": "a\u0000b"}', "surrogate": r'{"summary": "\ud83d"}'}
    answers["nan"] = '{"summary": "x", "score": NaN}'

    async def script(call):
        if call.prompt == "nul in error":
            return failure(400, "bad \0 byte")
        return completion(call, answers[call.prompt]) if call.prompt in answers else None

    rig.model.script = script
    rig.fleet()
    await rig.reaches(done=35, dead=5)
    assert await rig.ledger("task, target_key, cause", "state = 'dead'") == [
        ("facts", "2", "invalid_answer"),
        ("facts", "3", "bad_result"),
        ("facts", "4", "rejected"),
        ("own", "3", "bad_result"),
        ("own", "4", "bad_result"),
    ]
    assert await rig.value("SELECT summary FROM enrich.facts WHERE id = 1") == "a\ufffdb"
    assert json.loads(await rig.value("SELECT result FROM enrich.own WHERE id = 1")) == {"a\ufffd": "b\ufffd"}


async def test_t7_huge_null_blank_and_braced_input(rig):
    await rig.sql("""CREATE TABLE docs (id int PRIMARY KEY, title text, body text);
        INSERT INTO docs VALUES (1, 'big', repeat('x', 5000000)), (2, NULL, 'no title'), (3, ' ', NULL),
                                (4, '{body}', '{0} {{x}} {')""")
    rig.app("""
        docs = Table("docs", key="id", columns=["title", "body"])
        fleet.llm_task("whole", source=docs, prompt="whole {title}|{body}", output=Facts)
        fleet.llm_task("cut", source=docs, prompt="cut {title}|{body}|end", output=Facts, max_input_chars=20)
    """)
    rig.fleet()
    await rig.reaches(done=5, skipped=2, dead=1)
    assert await rig.ledger("task, attempts, cause", "state = 'dead'") == [("whole", 1, "input_too_long")]
    assert sorted(rig.prompts()) == [
        "cut big|xxxxxxxxxxxxxxxxx|end",
        "cut {body}|{0} {{x}} {|end",
        "cut |no title|end",
        "whole {body}|{0} {{x}} {",
        "whole |no title",
    ]


async def test_t8_the_source_can_be_altered_and_dropped_with_calls_open(rig):
    await rig.docs(4)
    answer = rig.gate()
    rig.fleet()
    await until(lambda: rig.model.in_flight == 4)
    await rig.sql("SET lock_timeout = '20s'; ALTER TABLE docs ADD COLUMN note text, ALTER id TYPE int")
    assert rig.model.in_flight == 4
    answer.set()
    await rig.reaches(done=4)
    await rig.sql("DROP TABLE docs")
    await until(lambda: rig.value("""SELECT sweep_problem LIKE 'No table "docs"%' FROM enrich.tasks"""))
    assert await rig.value("SELECT count(*) FROM enrich.facts") == 4


async def test_t9_a_row_enqueued_by_name_overtakes_a_backfill(rig):
    await rig.docs(50_000)
    assert (await rig.cli("enqueue", "facts", "--all"))["enqueued"] == 50_000
    turns = asyncio.Semaphore(0)

    async def one_at_a_time(call):
        await turns.acquire()

    rig.model.script = one_at_a_time
    rig.start("runner", LEASE_S=30)
    await until(lambda: rig.model.in_flight == 8)
    await rig.cli("enqueue", "facts", 49_999)
    await until(lambda: rig.value("SELECT report -> 'unclaimed' ? 'enrich.facts.urgent' FROM enrich.replicas"))
    turns.release()
    asks = "SELECT (demand ->> 'urgent')::boolean FROM enrich.replicas"
    await until(lambda: "doc 49999" in rig.prompts() or rig.value(asks))
    turns.release()
    await until(lambda: "doc 49999" in rig.prompts())
    assert rig.prompts().index("doc 49999") < 16


async def test_t11_reloading_the_table_costs_no_calls(rig):
    await rig.docs(50)
    rig.fleet()
    await rig.reaches(done=50)
    await rig.sql("TRUNCATE docs")
    await until(lambda: rig.value("SELECT count(*) = 0 FROM enrich.facts"))
    await rig.docs(50)
    await until(lambda: rig.value("SELECT count(*) = 50 FROM enrich.facts"))
    assert len(rig.prompts()) == 50


async def test_t11_a_trigger_in_an_open_transaction_blocks_no_runner(rig):
    await rig.docs(3)
    await rig.cli("enqueue", "facts", "--all")
    await rig.sql("""
        CREATE FUNCTION ask() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM enrich.enqueue(''facts'', NEW.id); RETURN NULL; END';
        CREATE TRIGGER ask AFTER UPDATE ON docs FOR EACH ROW EXECUTE FUNCTION ask()""")
    slow = await rig.connect()
    await slow.execute("BEGIN; UPDATE docs SET body = 'committed late' WHERE id = 1")
    rig.fleet(SWEEP=0)
    await rig.reaches(done=3)
    await slow.execute("COMMIT")
    await slow.close()
    await until(lambda: rig.value("SELECT summary = 'committed late' FROM enrich.facts WHERE id = 1"))


async def test_a_row_that_is_now_skipped_or_filtered_out_shows_no_stale_answer(rig):
    rig.app("""fleet.llm_task("facts", source=Table("docs", "id", ["body"], "views = 0"), prompt="{body}")""")
    await rig.docs(3)
    rig.fleet()
    await rig.reaches(done=3)
    await rig.sql("UPDATE docs SET body = '' WHERE id = 1; UPDATE docs SET views = 1 WHERE id = 2")
    await until(lambda: rig.value("SELECT array_agg(result) = '{doc 3}' FROM enrich.facts"))
    assert await rig.value("SELECT count(*) FROM enrich.results") == 3


async def test_a_table_named_like_one_of_ours_is_the_users(rig):
    await rig.sql(f"""CREATE TABLE tasks (name text PRIMARY KEY, lane text); INSERT INTO tasks VALUES ('a', 'theirs');
        ALTER DATABASE {rig.database_url.rpartition("/")[2]} SET search_path = enrich, public""")
    rig.app('fleet.llm_task("t", source=Table("tasks", "name", ["lane"]), prompt="{lane}")')
    await rig.cli("up", "--until-idle")
    assert rig.prompts() == ["theirs"]


async def test_a_changed_key_is_refused_because_results_would_match_other_rows(rig):
    await rig.docs(2)
    await rig.cli("enqueue", "facts", "--all")
    rig.app('fleet.llm_task("facts", source=Table("docs", "body", ["body"]), prompt="{body}")')
    assert 'recorded under the key ["id"]' in (await rig.run("migrate")).err


async def test_an_inheriting_table_can_repeat_the_key(rig):
    await rig.docs(1)
    await rig.sql("CREATE TABLE more () INHERITS (docs); INSERT INTO more VALUES (1, 'again')")
    assert "is not unique" in (await rig.run("migrate")).err


async def test_a_view_with_unusual_types_reaches_the_model_as_postgres_writes_them(rig):
    await rig.sql("""CREATE VIEW odd AS
        SELECT 'k' AS a, 1 AS b, int4range(1, 5) AS r, interval '1 year 2 months' AS i, ARRAY['x', 'é'] AS tags""")
    rig.app('fleet.llm_task("t", source=Table("odd", ["a", "b"], ["r", "i", "tags"]), prompt="{r} {i} {tags}")')
    await rig.cli("up", "--until-idle")
    assert rig.prompts() == ['[1,5) 1 year 2 mons ["x", "é"]']
    assert "No eligible row" in (await rig.run("enqueue", "t", '["k","1","extra"]')).err


@pytest.mark.parametrize(
    ("column", "key"),
    [
        ("integer", "-n"),
        ("bigint", "9223372036854775807 - n"),
        ("uuid", "md5(n::text)::uuid"),
        ("varchar(30)", "repeat('9', 19) || n"),
    ],
)
async def test_a_join_finds_one_result_without_reading_the_others(rig, column, key):
    await rig.sql(f"""CREATE TABLE docs (id {column} PRIMARY KEY, body text);
                      INSERT INTO docs SELECT {key}, n FROM generate_series(1, 5000) n""")
    await rig.cli("migrate")
    await rig.sql("""INSERT INTO enrich.results (task, target_key, result)
                     SELECT 'facts', id, jsonb_build_object('summary', body) FROM docs; ANALYZE""")
    join = "FROM docs JOIN enrich.facts USING (id)"
    assert await rig.value(f"SELECT count(*) {join} WHERE summary = body") == 5000
    one = f"SELECT summary {join} WHERE id = (SELECT {key} FROM (SELECT 77 AS n) one)"
    (explained,) = json.loads(await rig.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {one}"))
    assert (await rig.value(one), explained["Plan"]["Shared Hit Blocks"] < 15) == ("77", True)


async def test_a_row_that_arrives_without_a_key_is_named(rig):
    await rig.sql("CREATE TABLE docs (id int UNIQUE, body text); INSERT INTO docs VALUES (1, 'one')")
    rig.fleet()
    await rig.runners_up(1)
    await rig.reaches(done=1)
    await rig.sql("INSERT INTO docs VALUES (NULL, 'keyless')")
    await rig.full_pass()
    assert "is NULL in some rows" in (await rig.cli("status"))["tasks"][0]["waiting_on"][0]


async def test_a_row_edited_into_a_value_that_python_cannot_hold_dies_once(rig):
    await rig.sql("CREATE TABLE docs (id int PRIMARY KEY, body date); INSERT INTO docs VALUES (1, '2026-01-01')")
    rig.fleet()
    await rig.reaches(done=1)
    await rig.sql("UPDATE docs SET body = '20000-01-01'")
    await rig.reaches(dead=1)
    await rig.full_pass()
    assert (await rig.states(), await rig.charged()) == ({"dead": 1}, 3)
    assert await rig.rows("TABLE enrich.facts") == []
