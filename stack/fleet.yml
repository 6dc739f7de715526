# The fleet, for a broker, a database and a proxy that already run. stack/deploy fills this in: see docs/deploying.md.
version: "3.8"

# The site's own settings are merged over these.
x-environment: &environment
  ENRICH_RELEASE: ${ENRICH_RELEASE:-}
  DATABASE_URL_FILE: /run/secrets/database_url
  AMQP_URL_FILE: /run/secrets/amqp_url
  # Five runners make 10 workers, so the cap of 8 binds, and still does with one runner away.
  PREFETCH: 2
  LLM_MAX_IN_FLIGHT: 8

x-service: &service
  image: ${IMAGE:?the image to run}
  hostname: "{{.Task.Name}}"  # so that `enrich status` and `docker stack ps` use the same names
  init: true
  cap_drop: [ALL]
  networks: [fleet]
  secrets: [database_url, amqp_url]
  # Above STOP_GRACE_S, with time for the last writes. Swarm's default of 10 s would kill calls in flight.
  stop_grace_period: ${STOP_GRACE_PERIOD:-150s}
  logging:
    options: { max-size: 10m, max-file: "3" }

x-healthcheck: &healthcheck
  test: [CMD, python, /opt/enrich/healthcheck.py, "9100"]
  interval: 10s
  timeout: 20s
  retries: 6
  # A replica that starts during an outage waits, and holds up an update instead of rolling it back.
  start_period: 24h

x-update: &update
  # Old and new replicas share the cap, so they may overlap.
  order: start-first
  parallelism: 2
  monitor: 30s
  failure_action: rollback

x-deploy: &deploy
  # Nothing here needs a virtual IP, and one would hide the replicas from Prometheus.
  endpoint_mode: dnsrr
  placement:
    constraints: ["node.labels.${NODE_LABEL:-gpu} == true"]
  resources:
    limits: { cpus: "1", memory: 512M }
    reservations: { memory: 128M }
  update_config: *update
  rollback_config: { order: start-first, parallelism: 2, failure_action: continue }

services:
  scheduler:
    <<: *service
    command: [enrich, scheduler]
    environment:
      <<: *environment
      METRICS_PORT: 9100
    healthcheck: *healthcheck
    deploy:
      <<: *deploy
      replicas: ${SCHEDULER_REPLICAS:-1}

  runner:
    <<: *service
    command: [enrich, runner]
    environment:
      <<: *environment
      LLM_API_KEY_FILE: /run/secrets/llm_api_key
      METRICS_PORT: 9100
    secrets: [database_url, amqp_url, llm_api_key]
    healthcheck: *healthcheck
    deploy:
      <<: *deploy
      replicas: ${RUNNER_REPLICAS:-5}
      # A runner only speaks HTTP to the pool, so it reserves no GPU.
      resources:
        limits: { cpus: "${RUNNER_CPUS:-1}", memory: "${RUNNER_MEMORY:-1G}" }
        reservations: { memory: 128M }

  # Scale it to 1 to have dead rows replayed. It serves no port to check.
  dlq-replay:
    <<: *service
    command: [enrich, dlq, replay, --watch]
    environment: *environment
    deploy:
      <<: *deploy
      replicas: ${DLQ_REPLAY_REPLICAS:-0}

  console:
    <<: *service
    command: [enrich, serve, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *environment
      LLM_API_KEY_FILE: /run/secrets/llm_api_key
      CONSOLE_TOKEN_FILE: /run/secrets/console_token
    secrets: [database_url, amqp_url, llm_api_key, console_token]
    ports:
      - { target: 8080, published: "${CONSOLE_PORT:-8080}", mode: host }
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, /opt/enrich/healthcheck.py, "8080"]
    deploy:
      <<: *deploy
      replicas: ${CONSOLE_REPLICAS:-1}
      # Its `try` and `doctor` load the app, as a runner does.
      resources:
        limits: { cpus: "1", memory: "${RUNNER_MEMORY:-1G}" }
        reservations: { memory: 128M }
      # On one known node, so that its address stays. Two cannot hold the port there, so the old one stops first.
      placement:
        constraints: ["${CONSOLE_PLACEMENT:-node.role == manager}"]
      update_config:
        <<: *update
        order: stop-first
      rollback_config: { order: stop-first, failure_action: continue }

networks:
  fleet: { external: true, name: "${NETWORK:-enrich}" }

# A secret cannot change, so stack/deploy replaces these names with ones that follow the content.
secrets:
  database_url: { external: true, name: enrich_database_url }
  amqp_url: { external: true, name: enrich_amqp_url }
  llm_api_key: { external: true, name: enrich_llm_api_key }
  console_token: { external: true, name: enrich_console_token }
