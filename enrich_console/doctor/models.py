"""Checks of each model name and output schema, with one tiny call each."""

from collections.abc import AsyncIterator

from pydantic import BaseModel

from enrich_console.doctor.findings import Finding, ok, problem, warning
from enrich_fleet.actions.caller import Caller
from enrich_fleet.fleet import Fleet
from enrich_fleet.lanes import DEFAULT_LANE
from enrich_fleet.llm import answers
from enrich_fleet.llm.faults import CallFailed
from enrich_fleet.llm.reply import Reply
from enrich_fleet.llm.shape import Shape
from enrich_fleet.settings import Settings

_TOKENS = 64


class Greeting(BaseModel):
    reply: str


async def check_models(settings: Settings, fleet: Fleet | None, caller: Caller) -> AsyncIterator[Finding]:
    tasks = list(fleet.tasks.values()) if fleet else []
    if settings.llm_url is None:
        level = problem if any(task.shape for task in tasks) else warning
        yield level("models", "LLM_URL is not set here, so no model was checked.", "Set it to the proxy's /v1 address.")
        return
    users: dict[Shape, list[str]] = {}
    for task in tasks:
        if task.shape or task.output:
            shape = task.shape or Shape("", output=task.output)
            users.setdefault(shape._replace(model=shape.model or settings.llm_model or ""), []).append(task.name)
    models = [Shape(name) for name in dict.fromkeys([settings.llm_model, *(shape.model for shape in users)]) if name]
    models += [Shape(settings.embed_model, embedding=True)] if settings.embed_model else []
    for task in tasks:
        if task.shape and not (task.shape.model or settings.llm_model):
            yield problem(f"task {task.name}", "It names no model, and LLM_MODEL is not set.", "Set one of them.")
    for model in models:
        subject = f"model {model.model}"
        try:
            reply = await _ask(caller, model._replace(max_tokens=8))
        except CallFailed as fault:
            action = "Check LLM_URL, and that the proxy and its backends are up."
            if fault.about_the_request:
                action = "Check the model's name, LLM_API_KEY and its budget, and that LLM_URL ends in /v1."
            yield problem(subject, str(fault), action)
            continue
        yield ok(subject, f"It {'embeds' if model.embedding else 'answers'}, in {reply.seconds:.2f} s.")
        shapes = {shape: names for shape, names in users.items() if shape.model == model.model}
        for shape, names in () if model.embedding else (shapes or {Shape(model.model, output=Greeting): []}).items():
            if shape.output or shape.max_tokens:
                yield await _check_shape(caller, shape, f"task {', '.join(names)}" if names else subject)


async def _check_shape(caller: Caller, shape: Shape, subject: str) -> Finding:
    try:
        reply = await _ask(caller, shape._replace(max_tokens=shape.max_tokens or _TOKENS))
    except CallFailed as fault:
        action = "Simplify the output model or lower max_tokens, or use a server that takes JSON schemas."
        return problem(subject, f"The model answers, but not this request: {fault}", action)
    if shape.output is None:
        return ok(subject, "Its max_tokens is accepted.")
    try:
        answers.parse(text := answers.content_of(reply), shape.output)
    except ValueError:
        if reply.data["choices"][0].get("finish_reason") != "length" or not text.lstrip().startswith(("{", "[")):
            found = f"The server may not enforce the schema: it answered {text[:60]!r}."
            action = "Turn on structured output there. Until then answers are still validated, with more repairs."
            return warning(subject, found, action)
    return ok(subject, "Structured output works.")


async def _ask(caller: Caller, shape: Shape) -> Reply:
    return await caller.send("doctor", DEFAULT_LANE, shape, shape.probe())
