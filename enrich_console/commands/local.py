"""`enrich local`."""

import json
import os
import shlex
from typing import Annotated

import typer

from enrich_console.commands.common import Json

commands = typer.Typer(help="RabbitMQ and Postgres on this machine, with no Docker and no root.", no_args_is_help=True)


@commands.command()
def start(as_json: Json = False) -> None:
    """Install them on first use, and start them. Commands use them while no URLs are set."""
    from enrich_console.local.services import local_services, start_local
    from enrich_fleet.home import home

    postgres, rabbitmq = local_services()
    start_local([postgres, rabbitmq])
    ports = {"postgres": postgres.daemon.identity()["port"], "rabbitmq": rabbitmq.port("amqp")}
    if as_json:
        return print(json.dumps({"home": str(home()), "ports": ports}))
    print(f"Postgres is on 127.0.0.1:{ports['postgres']} and RabbitMQ on 127.0.0.1:{ports['rabbitmq']}.")
    print(f"Their data is in {home()}. `enrich local env` prints their URLs.")


@commands.command()
def stop(as_json: Json = False) -> None:
    """Stop them. Their data stays."""
    from enrich_console.local.services import local_services

    for service in local_services():
        service.stop()
    print(json.dumps({"running": False}) if as_json else "The local services are stopped.")


@commands.command()
def env(as_json: Json = False) -> None:
    """Print their URLs, passwords included, for eval "$(enrich local env)"."""
    urls = _urls()
    print(json.dumps(urls) if as_json else "\n".join(f"export {name}={shlex.quote(url)}" for name, url in urls.items()))


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def psql(arguments: Annotated[list[str] | None, typer.Argument(metavar="[DATABASE] [PSQL OPTIONS]")] = None) -> None:
    """Open psql on the local Postgres."""
    from urllib.parse import urlsplit

    from enrich_console.local.programs import install

    url, program = urlsplit(_urls()["DATABASE_URL"]), install("servers") / "bin/psql"
    # In the environment, where other users' `ps` cannot see the password.
    login = {"PGHOST": url.hostname, "PGPORT": url.port, "PGUSER": url.username, "PGPASSWORD": url.password}
    login["PGDATABASE"] = url.path[1:]
    os.execve(
        program, [str(program), *(arguments or [])], os.environ | {name: str(value) for name, value in login.items()}
    )


def _urls() -> dict[str, str]:
    from enrich_fleet.errors import EnrichError
    from enrich_fleet.home import local_urls

    postgres, rabbitmq = local_urls("postgres"), local_urls("rabbitmq")
    if not (postgres and rabbitmq):
        raise EnrichError("The local services are not running. Run `enrich local start`.")
    return postgres | rabbitmq
