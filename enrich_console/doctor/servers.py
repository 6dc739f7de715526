"""Checks of Postgres and RabbitMQ themselves."""

from collections.abc import AsyncIterator

from enrich_console.doctor import SQL
from enrich_console.doctor.findings import Finding, ok, problem, warning
from enrich_fleet.broker import Broker
from enrich_fleet.database import Database
from enrich_fleet.management import broker_figures
from enrich_fleet.settings import Settings
from enrich_fleet.source_sql import quote

# What a rolling deploy opens before the old replica has gone.
_SPARE_CONNECTIONS = 15


async def check_database(database: Database) -> AsyncIterator[Finding]:
    (server,) = await database.fetch(SQL["describe_database"])
    role, pooler = quote(server["role"]), " through a pooler" * database.behind_pooler
    yield ok("database", f"PostgreSQL {server['version']}, database {server['name']}, as {role}{pooler}")
    if server["read_only"]:
        yield problem("database", "It is read-only.", "Point DATABASE_URL at the primary.")
    if (free := server["max_connections"] - server["connections"]) < _SPARE_CONNECTIONS:
        found = f"Only {free} of its {server['max_connections']} connections are free."
        yield warning("database", found, "Raise max_connections, or put PgBouncer in front.")
    if server["may_use_schema"] is None and not server["may_create_schema"]:
        action = f"Run: CREATE SCHEMA enrich AUTHORIZATION {role}"
        yield problem("grants", "There is no schema enrich, and this role may not create it.", action)
    elif server["may_use_schema"] is False:
        action = f"Run: GRANT USAGE, CREATE ON SCHEMA enrich TO {role}"
        yield problem("grants", "This role may not use, or not create views in, the schema enrich.", action)
    elif denied := server["denied_tables"]:
        action = f"Run: GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA enrich TO {role}"
        yield problem("grants", f"This role may not read and write {', '.join(denied)}.", action)
    else:
        yield ok("grants", "This role has what the fleet needs.")


async def check_broker(settings: Settings, broker: Broker) -> AsyncIterator[Finding]:
    async with broker.channel() as channel:
        yield ok("broker", f"RabbitMQ {channel.connection.server_properties.get('version')}")
    figures = await broker_figures(settings)
    if figures is None:
        found = "Its management API cannot be read, so unacked counts and alarms are unknown."
        yield warning("broker", found, "Set RABBITMQ_MANAGEMENT_URL, for a user with the monitoring tag.")
    elif figures.alarm:
        action = "Free memory or disk on the broker. The fleet then goes on by itself."
        yield problem("broker", "A memory or disk alarm blocks all publishing.", action)
    else:
        yield ok("broker", "No alarms.")
