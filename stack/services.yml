# RabbitMQ, Postgres and Prometheus, for a site that lacks them: `stack/deploy --services`. See docs/deploying.md.
# None publishes a port. They are reached by name on the fleet's network.
version: "3.8"

x-service: &service
  networks: [fleet]
  stop_grace_period: 60s
  logging:
    options: { max-size: 10m, max-file: "3" }

x-deploy: &deploy
  # A virtual IP forgets connections that are idle for 15 minutes.
  endpoint_mode: dnsrr
  # Volumes belong to one node. On another, a service would start empty.
  placement:
    constraints: [node.labels.enrich-data == true]
  # Never two servers on one volume.
  update_config: { order: stop-first, monitor: 30s, failure_action: rollback }
  rollback_config: { order: stop-first }

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 12
  start_period: 1h  # recovery after a crash must not be cut short

services:
  postgres:
    <<: *service
    image: ${POSTGRES_IMAGE:-postgres:18}
    # A runner opens up to 16 connections, and an update overlaps old and new.
    command: [postgres, -c, max_connections=300, -c, shared_buffers=512MB]
    environment:
      POSTGRES_DB: enrich
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres_password
    secrets: [postgres_password]
    volumes:
      # Right for 18 and later only. Earlier images keep their data in a volume of their own below it, and lose it.
      - postgres:/var/lib/postgresql
      - { type: tmpfs, target: /dev/shm, tmpfs: { size: 536870912 } }  # Swarm ignores shm_size
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
    deploy:
      <<: *deploy
      replicas: ${POSTGRES_REPLICAS:-1}
      resources:
        limits: { cpus: "2", memory: 4G }

  rabbitmq:
    <<: *service
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.2-management}
    hostname: rabbitmq  # its data is filed under this name
    # The image takes no password from a file, so default_user and default_pass come as configuration.
    # With those set it makes no guest user.
    secrets:
      - { source: rabbitmq_login, target: /etc/rabbitmq/conf.d/30-login.conf }
    configs:
      - { source: rabbitmq_conf, target: /etc/rabbitmq/conf.d/31-enrich.conf }
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *healthcheck
      # Not rabbitmq-diagnostics, which starts an Erlang machine each time.
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]
    deploy:
      <<: *deploy
      replicas: ${RABBITMQ_REPLICAS:-1}
      resources:
        limits: { cpus: "2", memory: 3G }

  prometheus:
    <<: *service
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    configs:
      - { source: prometheus_yml, target: /etc/prometheus/prometheus.yml }
      - { source: rules_yml, target: /etc/prometheus/rules.yml }
    volumes: ["prometheus:/prometheus"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    deploy:
      <<: *deploy
      resources:
        limits: { cpus: "1", memory: 1G }

networks:
  fleet: { external: true, name: "${NETWORK:-enrich}" }

volumes:
  postgres:
  rabbitmq:
  prometheus:

# Neither kind can change, so stack/deploy replaces these names with ones that follow the content.
secrets:
  postgres_password: { external: true, name: enrich_postgres_password }
  rabbitmq_login: { external: true, name: enrich_rabbitmq_login }

configs:
  rabbitmq_conf: { external: true, name: enrich_rabbitmq_conf }
  prometheus_yml: { external: true, name: enrich_prometheus_yml }
  rules_yml: { external: true, name: enrich_rules_yml }
