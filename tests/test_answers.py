"""Replies that are the row's fault."""

import asyncio
from collections import Counter
from itertools import pairwise

import pytest
from aiohttp import web
from pydantic import BaseModel
from rig import until

from enrich_fleet.llm import answers
from loadtest.model_server import completion, failure


class Facts(BaseModel):
    summary: str


@pytest.mark.parametrize(
    "content",
    [
        '<think>Perhaps {"summary": "draft"}</think>\n```json\n{"summary": "real"}\n```',
        'a draft: ```{"summary": "draft"}```</think>{"summary": "real"}',
        'Here it is:\n```\n{"summary": "real"}\n```\nAnything else?',
    ],
)
def test_wrapping_is_fine(content):
    assert answers.parse(content, Facts).summary == "real"


def test_an_answer_may_quote_a_fence_or_a_think_tag():
    assert answers.parse('{"summary": "```a``` </think> b"}', Facts).summary == "```a``` </think> b"


def test_a_draft_in_an_unfinished_think_block_is_no_answer():
    with pytest.raises(ValueError, match="think block"):
        answers.parse('<think>```json\n{"summary": "draft"}\n```', Facts)


@pytest.mark.parametrize("good_rows", [30, 0])
async def test_p4_a_row_that_always_gets_500_dies_after_exactly_max_attempts(rig, good_rows):
    await rig.docs(good_rows, {100: "bad"})

    async def script(call):
        return failure(500) if call.prompt == "bad" else None

    rig.model.script = script
    rig.fleet(MAX_ATTEMPTS=4)
    await rig.reaches(dead=1, **({"done": good_rows} if good_rows else {}))
    assert await rig.ledger("attempts, cause", "state = 'dead'") == [(4, "server_error")]
    assert await rig.charged() == 4
    await rig.depth_reaches("enrich.facts.dlq", 1)


@pytest.mark.parametrize("manner", ["trickle", "hang"])
async def test_p7_a_slow_reply_is_cut_at_the_deadline_before_any_retry(rig, manner):
    await rig.docs(1)

    async def script(call):
        if call.is_probe:
            return None
        response = web.StreamResponse()
        if manner == "trickle":
            await response.prepare(call.request)
        while True:
            await asyncio.sleep(0.1)
            if manner == "trickle":
                await response.write(b" ")

    rig.model.script = script
    rig.fleet(LLM_TIMEOUT_S=1)
    await rig.reaches(dead=1)
    assert await rig.ledger("attempts, cause") == [(3, "timeout")]
    await until(lambda: rig.model.in_flight == 0)
    calls = [call for call in rig.model.calls if not call.is_probe]
    assert all(earlier.ended_at <= later.started_at for earlier, later in pairwise(calls))
    assert (calls[0].headers["x-litellm-timeout"], calls[0].headers["x-litellm-num-retries"]) == ("0.95", "0")


async def test_p8_p9_p10_only_a_whole_valid_answer_counts(rig):
    long_text = "cut prompt " * 1000
    replies = {
        "half": lambda call: completion(call, '{"summary": "ha', "length"),
        "null": lambda call: completion(call, None),
        "prose": lambda call: completion(call, "I cannot help."),
        "type": lambda call: completion(call, '{"summary": 7}'),
        "html": lambda call: web.Response(text="<html>Please sign in</html>", content_type="text/html"),
        long_text: lambda call: completion(call, '{"summary": "of the end"}', prompt_tokens=100),
        "overflow": lambda call: failure(400, "This model's maximum context length is 8192 tokens"),
        "think": lambda call: completion(call, '<think>{"summary": "draft"}</think>```json\n{"summary": "real"}```'),
        "repairable": lambda call: None if call.is_repair else completion(call, "Sure!"),
    }
    await rig.docs(0, dict(enumerate(replies, 1)))

    async def script(call):
        return None if call.is_probe else replies[call.prompt](call)

    rig.model.script = script
    rig.fleet()
    await rig.reaches(dead=7, done=2)
    assert await rig.ledger("cause, attempts") == [
        ("answer_cut", 3),
        *[("invalid_answer", 3)] * 3,
        ("bad_reply", 3),
        ("prompt_cut", 1),
        ("context_overflow", 1),
        (None, 0),
        (None, 0),
    ]
    raw = dict(await rig.rows("SELECT target_key, raw_reply FROM enrich.attempts"))
    assert set(raw) == set("1234567")
    assert ("I cannot help." in raw["3"], "Please sign in" in raw["5"]) == (True, True)
    assert await rig.rows("SELECT summary FROM enrich.facts ORDER BY id") == [("real",), ("repairable",)]
    assert await rig.value("SELECT completion_tokens FROM enrich.results WHERE target_key = '9'") == 20


async def test_the_request_carries_the_key_the_pool_and_the_attribution_and_the_key_never_comes_back(rig):
    await rig.docs(2)

    async def script(call):
        return failure(400, f"no, {call.headers['authorization']}") if call.prompt == "doc 2" else None

    rig.model.script = script
    (runner,) = rig.fleet(LLM_API_KEY="sk-very-secret")
    await rig.reaches(done=1, dead=1)
    call = next(call for call in rig.model.calls if call.prompt == "doc 1")
    assert call.headers["authorization"] == "Bearer sk-very-secret"
    assert (call.headers["x-gpumon-task"], call.headers["x-gpumon-lane"]) == ("facts", "enrichment")
    assert (call.body["model"], call.body["response_format"]["json_schema"]["name"]) == ("chat", "Facts")
    shown = [await rig.rows("SELECT * FROM enrich.attempts"), await rig.cli("status"), runner.log.read_text()]
    assert "Bearer ***" in str(shown)
    assert "sk-very-secret" not in str(shown)


async def test_a_handler_cannot_turn_a_failed_call_into_a_skip(rig):
    rig.app("""
        @fleet.task("careless", source=docs)
        async def careless(job):
            try:
                return await job.llm.chat(job.row["body"], output=Facts)
            except Exception:
                raise Skip("never mind")
    """)
    await rig.docs(2)

    async def script(call):
        return {"doc 1": failure(500), "doc 2": completion(call, "prose")}.get(call.prompt)

    rig.model.script = script
    rig.fleet()
    await rig.reaches(dead=2)


async def test_a_prompt_that_the_server_cuts_by_a_little_is_told_from_one_that_just_looks_so(rig):
    rig.app('fleet.llm_task("facts", source=docs, prompt="{body}", system="", temperature=0)')
    await rig.docs(0, {1: "word " * 4200, 2: "word " * 2048, 3: "word " * 2500, 4: "word " * 3000})

    async def ollama(call):
        if len(call.prompt.split()) == 3012:  # as another server would, which has no room for the padding
            return failure(400, "maximum context length")
        return completion(call, "fine", prompt_tokens=min(4096, len(call.prompt.split())))

    rig.model.script = ollama
    await rig.cli("up", "--until-idle")
    assert await rig.ledger("state, cause") == [("dead", "prompt_cut"), *[("done", None)] * 3]
    assert sorted(call.body.get("max_tokens", 0) for call in rig.model.calls) == [0, 0, 0, 0, 1, 1, 1]
    assert {call.body["temperature"] for call in rig.model.calls} == {0}


def read_by_ollama(call, context):
    """It drops whole turns before the last, and then cuts. Here a character is a token, and 判 is three."""
    system, *turns = (len(message["content"].encode()) for message in call.body["messages"])
    while len(turns) > 1 and system + sum(turns) > context:
        del turns[0]
    return min(context, system + sum(turns))


async def test_a_cut_is_noticed_in_a_prompt_of_few_characters_and_many_tokens(rig):
    await rig.docs(0, {1: "判" * 1500, 2: "判" * 1200})

    async def ollama(call):
        return completion(call, '{"summary": "s"}', prompt_tokens=read_by_ollama(call, 4096))

    rig.model.script = ollama
    await rig.cli("up", "--until-idle")
    assert await rig.ledger("state, cause") == [("dead", "prompt_cut"), ("done", None)]


@pytest.mark.parametrize(
    ("cut_to", "ledger", "recounts"),
    [
        (4096, [("done", None), *[("dead", "answer_cut")] * 2], 6),
        (2050, [("done", None), *[("dead", "answer_cut")] * 2], 6),  # as later releases of Ollama cut
        (None, [("done", None)] * 3, 1),
    ],
)
async def test_an_answer_that_outgrows_the_context_is_not_believed(rig, cut_to, ledger, recounts):
    rig.app('fleet.llm_task("facts", source=docs, prompt="{body}", system="")')
    await rig.docs(0, {1: "word " * 3700, 2: "word " * 3800, 3: "word " * 3900})

    async def script(call):
        tokens = len(call.prompt.split())
        read = cut_to if cut_to and tokens > 4096 else tokens
        return completion(call, "fine", prompt_tokens=read, completion_tokens=call.body.get("max_tokens", 300))

    rig.model.script = script
    rig.fleet(PREFETCH=1)
    await rig.reaches(**Counter(state for state, _ in ledger))
    assert await rig.ledger("state, cause") == ledger
    assert sum(call.body.get("max_tokens") == 1 for call in rig.model.calls) == recounts


@pytest.mark.parametrize("server", ["cuts", "refuses"])
async def test_a_repair_that_does_not_fit_is_not_believed_and_the_row_is_retried(rig, server):
    await rig.docs(0, {1: "x" * 3700})

    async def script(call):
        if not call.is_repair:
            answer = "prose " * 100 if len(rig.model.calls) == 1 else '{"summary": "from the row"}'
        elif server == "refuses":
            return failure(400, "maximum context length")
        else:
            answer = '{"summary": "made up"}'
        return completion(call, answer, prompt_tokens=read_by_ollama(call, 4096))

    rig.model.script = script
    await rig.cli("up", "--until-idle")
    assert await rig.rows("SELECT summary FROM enrich.facts") == [("from the row",)]
    assert await rig.rows("SELECT cause, charged FROM enrich.attempts") == [("invalid_answer", True)]


async def test_a_row_that_dies_on_new_text_no_longer_shows_the_old_texts_answer(rig):
    await rig.docs(2)
    rig.fleet()
    await rig.reaches(done=2)

    async def script(call):
        return failure(400, "maximum context length", {"x-litellm-call-id": "call-7"})

    rig.model.script = script
    await rig.sql("UPDATE docs SET body = 'edited' WHERE id = 1")
    await rig.cli("rerun", "facts", 2)
    await rig.reaches(dead=2)
    assert await rig.rows("SELECT id FROM enrich.facts") == [(2,)]
    assert await rig.value("SELECT count(*) FROM enrich.results") == 2
    assert await rig.value("SELECT bool_and(raw_reply LIKE 'x-litellm-call-id: call-7%') FROM enrich.attempts")
