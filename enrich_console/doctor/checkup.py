"""Run every check that can run. One that cannot is a finding, and does not stop the rest."""

import contextlib
from collections.abc import AsyncIterator, Iterator

import asyncpg

from enrich_console.doctor.findings import Checkup, Finding, problem, warning
from enrich_console.doctor.ledger import check_ledger, check_source
from enrich_console.doctor.models import check_models
from enrich_console.doctor.replicas import check_replicas
from enrich_console.doctor.servers import check_broker, check_database
from enrich_fleet.actions.caller import calling
from enrich_fleet.actions.status import status
from enrich_fleet.actions.status_report import Status
from enrich_fleet.app import load_app
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.errors import EnrichError
from enrich_fleet.fleet import Fleet
from enrich_fleet.queries import SQL
from enrich_fleet.registry import stored_table
from enrich_fleet.schema import require_schema
from enrich_fleet.settings import Settings, likely_typos
from enrich_fleet.source import Source
from enrich_fleet.text import excerpt, one_line


async def doctor(settings: Settings) -> Checkup:
    findings = [warning("settings", typo, "Correct the variable's name.") for typo in likely_typos()]

    @contextlib.contextmanager
    def attempt(subject: str, action: str) -> Iterator[None]:
        try:
            yield
        except (EnrichError, asyncpg.PostgresError) as error:
            findings.append(problem(subject, one_line(error), action))

    async def run(check: AsyncIterator[Finding]) -> None:
        async for finding in check:
            findings.append(finding)

    fleet: Fleet | None = None
    database: Database | None = None
    broker: Broker | None = None
    report: Status | None = None
    with attempt("tasks file", "Mend it."):
        if settings.enrich_app:
            fleet = load_app(settings.enrich_app)
        else:
            action = "Pass --app, to check its own models and output schemas too."
            findings.append(warning("tasks file", "None is named.", action))
    async with contextlib.AsyncExitStack() as opened:
        with attempt("database", "Check DATABASE_URL, and that Postgres is up."):
            await run(check_database(postgres := await opened.enter_async_context(Database(settings, 2, 600))))
            database = postgres
        with attempt("broker", "Check AMQP_URL, and that RabbitMQ is up."):
            await run(check_broker(settings, rabbitmq := await opened.enter_async_context(Broker(settings, "doctor"))))
            broker = rabbitmq
        if database:
            with attempt("schema", "Mend any grants, then run `enrich migrate --app FILE`."):
                if (await database.fetch(SQL["find_schema"]))[0]["has_migrations"]:
                    await require_schema(database)
                    report = await status(settings, database, broker)
                else:
                    action = "`enrich migrate --app FILE` makes it, and so does any service."
                    findings.append(warning("schema", "It has not been created yet.", action))
        with attempt("models", "Check LLM_URL."):
            async with calling(settings, database if report else None) as caller:
                await run(check_models(settings, fleet, caller))
        if report:
            findings.extend(check_replicas(report, fleet))
        with attempt("ledger", "Mend what is named, and run the doctor again."):
            if database:
                await run(_check_sources(database, fleet, report))
            if database and report:
                await run(check_ledger(settings, database, broker, report))
    for finding in findings:
        finding.found = excerpt(finding.found, 1000)
    return Checkup(findings=findings)


async def _check_sources(database: Database, fleet: Fleet | None, report: Status | None) -> AsyncIterator[Finding]:
    registered = await database.fetch(SQL["registered_tasks"]) if report else []
    tables = {row["name"]: stored_table(row["source"]) for row in registered if row["source"]}
    tables |= {name: task.source for name, task in fleet.tasks.items() if task.source} if fleet else {}
    known = {task.name: task for task in report.tasks} if report else {}
    for task, table in tables.items():
        async for finding in check_source(database, task, Source(database, table), known.get(task)):
            yield finding
