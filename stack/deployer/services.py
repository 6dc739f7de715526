"""Deploy services.yml: Prometheus, and whichever of Postgres and RabbitMQ the site's URLs point at."""

import re
import secrets

from enrich_fleet.errors import EnrichError
from stack.deployer import STACK_FOLDER, rollout, say, swarm
from stack.deployer.site import Site

_URLS = {
    "postgres": ("DATABASE_URL", "postgresql://postgres:PASSWORD@postgres/enrich"),
    "rabbitmq": ("AMQP_URL", "amqp://enrich:PASSWORD@rabbitmq/"),
}
_CONFIGS = {
    "rabbitmq_conf": "rabbitmq.conf",
    "prometheus_yml": "monitoring/prometheus.yml",
    "rules_yml": "monitoring/rules.yml",
}


def password_for(site: Site, server: str) -> str | None:
    """None if the site has such a server elsewhere."""
    name, form = _URLS[server]
    url = site.secrets[name].decode()
    if not re.match(rf"\w+://([^@/]*@)?{server}(:\d+)?([/?]|$)", url):
        return None
    # Nothing that rabbitmq.conf or a URL would read as syntax.
    if found := re.fullmatch(form.replace("PASSWORD", r"([\w-]{16,})"), url, re.ASCII):
        return found[1]
    raise EnrichError(f"With --services, {name} must be {form}, with a password of 16 or more letters and digits.")


def deploy(site: Site, patience_s: float) -> None:
    stack = f"{site.options.STACK}-services"
    passwords = {server: password_for(site, server) for server in _URLS}
    if len(swarm.labelled_nodes("enrich-data")) > 1:
        raise EnrichError("Several nodes have the label enrich-data. Keep it on the one that holds the volumes.")
    values = site.options.model_dump() | {"NETWORK": site.network}
    values |= {f"{server.upper()}_REPLICAS": int(bool(password)) for server, password in passwords.items()}
    # A server that is not used stays at 0 replicas, with a password that nobody knows.
    postgres, rabbitmq = (password or secrets.token_hex(24) for password in passwords.values())
    login = f"default_user = enrich\ndefault_pass = {rabbitmq}\n"
    logins = {"postgres_password": postgres.encode(), "rabbitmq_login": login.encode()}
    configs = {name: (STACK_FOLDER / file).read_bytes() for name, file in _CONFIGS.items()}
    stored = {"secrets": swarm.store("secret", stack, logins), "configs": swarm.store("config", stack, configs)}
    say(f"Deploying the stack {stack}")
    swarm.stack_command("deploy", "services.yml", values, stored, "--resolve-image=never", stack)
    rollout.follow(stack, patience_s)
    swarm.forget_unused("secret", stack)
    swarm.forget_unused("config", stack)
    say(f"Running on the network {site.network}: {', '.join([*filter(passwords.get, passwords), 'prometheus'])}.")
