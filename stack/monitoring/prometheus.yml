global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  # tasks.NAME lists every replica. The service's own name would reach a different one at each scrape.
  - job_name: enrich-scheduler
    dns_sd_configs:
      - { names: [tasks.scheduler], type: A, port: 9100, refresh_interval: 10s }

  - job_name: enrich-runner
    dns_sd_configs:
      - { names: [tasks.runner], type: A, port: 9100, refresh_interval: 10s }

  # Plain /metrics adds all queues together. In a cluster list every node: each reports the queues that it leads.
  - job_name: enrich-rabbitmq
    metrics_path: /metrics/detailed
    params:
      family: [queue_coarse_metrics, queue_consumer_count]
    static_configs:
      - targets: ["rabbitmq:15692"]
