"""Stale results, rerun and prune."""

from typing import Literal

import pytest
from pydantic import BaseModel
from rig import until

from enrich_fleet import Fleet, versions
from loadtest.model_server import completion

TASK = 'fleet.llm_task("facts", source=docs, prompt="%s {body}", output=Facts, max_tokens=%d)'


class Ruling(BaseModel):
    title: str
    kind: Literal["civil"]
    extras: dict


def version(default="pool", **options):
    fleet = Fleet()
    fleet.llm_task("t", **{"prompt": "{key}", "output": Ruling} | options)
    return fleet.tasks["t"].for_model(default).version


def test_a_version_follows_prompt_schema_and_model_and_no_upgrade_changes_it():
    assert version() == "52b21d3da4cc"
    assert version(max_tokens=9) == version(lane="research") == version("other", model="pool") == version()
    assert len({version(), version(prompt="{key}!"), version(system="x"), version(output=None), version("other")}) == 5
    assert version(version=3) == version("other", version=3, prompt="{key}!") == "3"
    older = {"properties": {"a": {"allOf": [{"$ref": "x"}]}, "b": {"const": 1, "enum": [1]}, "c": {"type": "object"}}}
    newer = {"a": {"$ref": "x"}, "b": {"const": 1, "title": "B"}, "c": {"type": "object", "additionalProperties": True}}
    assert versions.recipe("p", None, older) == versions.recipe("p", None, {"properties": newer})


async def stale(rig):
    return (await rig.cli("status"))["tasks"][0]["stale"]


async def test_t10_more_tokens_rerun_ten_rows_and_a_new_prompt_waits_for_rerun(rig):
    async def script(call):
        return completion(call, "{", "length") if call.prompt.endswith("0") and call.body["max_tokens"] == 50 else None

    rig.model.script = script
    await rig.docs(100)
    rig.app(TASK % ("old", 50))
    await rig.cli("up", "--until-idle")
    assert await rig.states() == {"done": 90, "dead": 10}
    assert "dlq replay facts KEY" in (await rig.run("rerun", "facts", 10)).err
    rig.model.calls.clear()
    rig.app(TASK % ("old", 500))
    await rig.cli("dlq", "replay")
    await rig.cli("up", "--until-idle")
    assert (len(rig.prompts()), await stale(rig)) == (10, 0)

    rig.app(TASK % ("new", 500))
    assert ((await rig.cli("rerun", "facts", "--stale", "--dry-run"))["rows"], await stale(rig)) == (100, 0)
    await rig.cli("up", "--until-idle")
    old = "SELECT count(*) FROM enrich.facts WHERE summary LIKE 'old%'"
    assert (len(rig.prompts()), await stale(rig), await rig.value(old)) == (10, 100, 100)
    assert (await rig.cli("rerun", "facts", "--stale", "--limit", 30))["rows"] == 30
    assert (await rig.states(), await rig.value(old)) == ({"done": 70, "queued": 30}, 100)
    await rig.cli("up", "--until-idle")
    await rig.cli("rerun", "facts", "--stale")
    await rig.cli("cancel", "facts")
    assert (await rig.cli("rerun", "facts", "--stale"))["rows"] == 70
    await rig.cli("up", "--until-idle")
    assert (len(rig.prompts()), await stale(rig), await rig.value(old)) == (110, 0, 0)


async def test_a_rolling_deploy_labels_each_result_with_the_version_that_made_it(rig):
    rig.set(LEASE_S=15)
    await rig.docs(40)
    answer = rig.gate()
    rig.app(TASK % ("old", 9))
    (old,) = rig.fleet(PREFETCH=2)
    await until(lambda: rig.model.in_flight == 2)
    rig.set(ENRICH_APP=rig.app(TASK % ("new", 9), "new_tasks.py"))
    assert "Restart the runners" in (await rig.run("rerun", "facts", "--stale")).err
    rig.start("runner", PREFETCH=2)
    await until(lambda: rig.model.in_flight == 4)
    answer.set()
    await rig.reaches(done=40)
    labels = (
        "SELECT left(result ->> 'summary', 3), r.version = t.version, count(*) FROM enrich.results r, enrich.tasks t"
    )
    (new_label, old_label) = await rig.rows(f"{labels} GROUP BY 1, 2 ORDER BY 1")
    assert (new_label[:2], old_label[:2], await stale(rig)) == (("new", True), ("old", False), old_label[2])
    assert "Restart the runners" in (await rig.run("rerun", "facts", "--stale")).err
    assert await old.stop() == 0
    # A scheduler has no say in the model, and needs none.
    await rig.cli("migrate", LLM_MODEL="other")
    await rig.cli("migrate", LLM_MODEL="")
    assert (await rig.cli("rerun", "facts", "--stale"))["rows"] == old_label[2]


@pytest.mark.parametrize("key", ['"id"', '["id", "views"]'])
async def test_rerun_chooses_rows_in_chunks_and_prune_deletes_only_what_has_gone(rig, key):
    rig.app(f"""
        @fleet.task("facts", source=Table("docs", key={key}, columns=["body"], where="body <> 'hidden'"))
        async def facts(job) -> Facts:
            if job.row["id"] % 1000 == 0:
                raise Skip("round")
            return Facts(summary=str(job.row["id"] % 7))
    """)
    await rig.docs(5200)
    await rig.cli("up", "--until-idle")

    async def counted(*options):
        return (await rig.cli("rerun", "facts", "--dry-run", *options))["rows"]

    assert await counted("--skipped") == 5
    assert await counted("--all", "--skipped", "--limit", 5150) == 5150
    assert await counted("--where", "summary = '3' AND docs.id < 30 AND body LIKE '{%}' IS FALSE -- note") == 4
    assert await counted(*(f'["{n}", "0"]' if "views" in key else n for n in (1, 1000, 9999))) == 2
    for options, message in [
        ([], "Say which rows"),
        (["--where", "nope = 1"], 'column "nope" does not exist'),
        (["--where", "true); DELETE FROM docs; --"], "cannot be used"),
        (["--where", "nextval('enrich.last_wake') > 0"], "read-only"),
    ]:
        assert message in (await rig.run("rerun", "facts", *options)).err

    await rig.sql("DELETE FROM docs WHERE id > 5000 OR id = 1000; UPDATE docs SET body = 'hidden' WHERE id <= 10")
    await rig.sql("UPDATE enrich.task_state SET gone = true")  # as if the sweep had seen the middle of a reload
    expected = {"task": "facts", "rows": 201, "results": 200, "filtered_out": 10}
    assert await rig.cli("prune", "facts", "--orphans", "--dry-run") == expected | {"dry_run": True}
    assert await rig.cli("prune", "facts", "--orphans") == expected | {"dry_run": False}
    assert (await rig.cli("prune", "facts", "--orphans", "--filtered"))["results"] == 10
    assert (await rig.states(), await rig.value("SELECT count(*) FROM enrich.results")) == (
        {"done": 4985, "skipped": 4},
        4985,
    )


async def test_prune_keeps_a_row_that_it_cannot_read(rig):
    rig.app('fleet.llm_task("facts", source=Table("docs", "id", "body", "1 / (1 - views) = 1"), prompt="{body}")')
    await rig.docs(3)
    await rig.cli("up", "--until-idle")
    await rig.sql("UPDATE docs SET views = 1 WHERE id = 1; DELETE FROM docs WHERE id = 2")
    assert (await rig.cli("prune", "facts", "--orphans", "--filtered"))["results"] == 1
