"""A local RabbitMQ node, alone or in a cluster with others on this machine."""

import json
import signal
from pathlib import Path
from urllib.parse import quote

import httpx

from enrich_console.local.daemon import Daemon, accepts
from enrich_console.local.programs import install

_PORTS = ("amqp", "management", "prometheus", "distribution")


class RabbitMQ:
    def __init__(
        self, folder: Path, *, name: str = "enrich", joins: "RabbitMQ | None" = None, tuning: str = ""
    ) -> None:
        self.daemon = Daemon(folder)
        self.node = f"{name}@localhost"
        self._first, self._tuning = joins or self, tuning
        # Our own port mapper: the one that Erlang would start listens on every address and never exits.
        self._mapper: Daemon = joins._mapper if joins else Daemon(folder.with_name(f"{folder.name}-epmd"))

    def port(self, name: str) -> int:
        return int(self.daemon.identity(*_PORTS)[name])

    def _password(self) -> str:
        return str(self._first.daemon.identity(*_PORTS)["password"])

    def url(self, vhost: str = "") -> str:
        return f"amqp://enrich:{self._password()}@127.0.0.1:{self.port('amqp')}/{quote(vhost, safe='')}"

    def urls(self) -> dict[str, str]:
        return {"AMQP_URL": self.url(), "RABBITMQ_MANAGEMENT_URL": f"http://127.0.0.1:{self.port('management')}"}

    def running(self) -> bool:
        return self.daemon.running()

    def start(self) -> None:
        if self.running():
            return
        prefix = install("servers")
        if not self._mapper.running():
            port = self._mapper.identity("port")["port"]
            self._mapper.start(
                [prefix / "bin/epmd", "-address", "127.0.0.1", "-port", str(port)], {}, lambda: accepts(port)
            )
        self.daemon.write("urls.json", json.dumps(self.urls()))
        self.daemon.write(".erlang.cookie", self._first._mapper.identity("port")["password"])
        self.daemon.write("enabled_plugins", "[rabbitmq_management,rabbitmq_prometheus].")
        self.daemon.write("advanced.config", f"[{{rabbit, [{self._tuning}]}}].")
        self.daemon.write("rabbitmq.conf", self._configuration())
        amqp, management = self.port("amqp"), self.port("management")
        server = prefix / "lib/rabbitmq/sbin/rabbitmq-server"
        self.daemon.start([server], self._environment(), lambda: accepts(amqp) and accepts(management))

    def _configuration(self) -> str:
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{self.port('amqp')}",
            "management.tcp.ip": "127.0.0.1",
            "management.tcp.port": self.port("management"),
            "prometheus.tcp.ip": "127.0.0.1",
            "prometheus.tcp.port": self.port("prometheus"),
            "default_user": "enrich",
            "default_pass": self._password(),
            "log.console": "true",
            "log.file": "false",
        }
        if self._first is not self:
            settings["cluster_formation.peer_discovery_backend"] = "classic_config"
            settings["cluster_formation.classic_config.nodes.1"] = self._first.node
            settings["cluster_formation.classic_config.nodes.2"] = self.node
        return "".join(f"{name} = {value}\n" for name, value in settings.items())

    def _environment(self) -> dict[str, str]:
        folder, loopback = self.daemon.folder, "-kernel inet_dist_use_interface {127,0,0,1}"
        return {
            "PATH": f"{install('servers') / 'bin'}:/usr/bin:/bin",
            "ERL_EPMD_PORT": str(self._mapper.identity("port")["port"]),
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self.port("distribution")),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            # Without busy waiting, which would take the cores that the fleet shares with it.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{loopback} +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_CTL_ERL_ARGS": loopback,
        }

    def control(self, *arguments: str) -> str:
        """Run rabbitmqctl on this node."""
        return self.daemon.run([install("servers") / "lib/rabbitmq/sbin/rabbitmqctl", *arguments], self._environment())

    def vhost(self, name: str) -> str:
        """Make a virtual host unless it exists, and return its URL."""
        url, auth = f"{self.urls()['RABBITMQ_MANAGEMENT_URL']}/api/vhosts/{name}", ("enrich", self._password())
        httpx.put(url, auth=auth, timeout=60, trust_env=False).raise_for_status()
        return self.url(name)

    def stop(self) -> None:
        self.daemon.stop()
        if self._first is self:
            self._mapper.stop()

    def crash(self) -> None:
        self.daemon.stop(signal.SIGKILL)
