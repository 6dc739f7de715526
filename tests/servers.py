"""The real Postgres and RabbitMQ that tests run on. ENRICH_TEST_SERVICES=docker or local forces the choice."""

import contextlib
import os
import shutil
import subprocess

from enrich_console.local.services import scratch_services

POSTGRES_IMAGE = os.environ.get("ENRICH_TEST_POSTGRES_IMAGE", "pgvector/pgvector:pg18")
RABBITMQ_IMAGE = os.environ.get("ENRICH_TEST_RABBITMQ_IMAGE", "rabbitmq:4-management")


@contextlib.contextmanager
def shared_servers():
    """Yields their URLs, as settings."""
    choice = os.environ.get("ENRICH_TEST_SERVICES") or ("docker" if _docker_has_images() else "local")
    if choice == "local":
        with scratch_services() as (postgres, rabbitmq):
            yield postgres.urls() | rabbitmq.urls()
    elif choice == "docker":
        with _containers() as urls:
            yield urls
    else:
        raise ValueError(f"ENRICH_TEST_SERVICES must be docker or local, not {choice}")


def _docker_has_images():
    def works(*arguments):
        return subprocess.run(["docker", *arguments], capture_output=True).returncode == 0

    images = POSTGRES_IMAGE, RABBITMQ_IMAGE
    return shutil.which("docker") and all(works("image", "inspect", image) or works("pull", image) for image in images)


@contextlib.contextmanager
def _containers():
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import ExecWaitStrategy, LogMessageWaitStrategy

    postgres = DockerContainer(POSTGRES_IMAGE, command="postgres -c max_connections=400", ports=[5432])
    postgres.with_envs(POSTGRES_PASSWORD="test-only-password")
    postgres.waiting_for(ExecWaitStrategy(["pg_isready", "-h", "127.0.0.1"]))
    rabbitmq = DockerContainer(RABBITMQ_IMAGE, ports=[5672, 15672])
    rabbitmq.with_envs(RABBITMQ_DEFAULT_USER="enrich", RABBITMQ_DEFAULT_PASS="test-only-password")
    rabbitmq.waiting_for(LogMessageWaitStrategy("Server startup complete"))
    with postgres, rabbitmq:

        def address(container, port):
            return f"{container.get_container_host_ip()}:{container.get_exposed_port(port)}"

        yield {
            "DATABASE_URL": f"postgresql://postgres:test-only-password@{address(postgres, 5432)}/postgres",
            "AMQP_URL": f"amqp://enrich:test-only-password@{address(rabbitmq, 5672)}/",
            "RABBITMQ_MANAGEMENT_URL": f"http://{address(rabbitmq, 15672)}",
        }
