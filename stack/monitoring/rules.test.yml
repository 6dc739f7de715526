# promtool test rules rules.test.yml
rule_files: [rules.yml]

tests:
  - name: depth gets its lane once, from two schedulers and two nodes, and another fleet's queue is left out
    interval: 1m
    input_series:
      - { series: 'enrich_queue_info{instance="old",vhost="/",queue="enrich.a",task="a",lane="maint",kind="normal"}', values: 1 1 stale }
      - { series: 'enrich_queue_info{instance="new",vhost="/",queue="enrich.a",task="a",lane="research",kind="normal"}', values: _ 1x9 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{instance="1",vhost="/",queue="enrich.a"}', values: 7x9 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{instance="2",vhost="/",queue="enrich.a"}', values: 7x9 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{instance="1",vhost="other",queue="enrich.a"}', values: 99x9 }
      - { series: 'enrich_rows{instance="old",task="a",lane="research",state="done"}', values: 5x9 }
      - { series: 'enrich_rows{instance="new",task="a",lane="research",state="done"}', values: 5x9 }
    promql_expr_test:
      - { expr: sum(enrich:queue_ready), eval_time: 1m, exp_samples: [{ value: 7 }] }
      - { expr: sum by (lane) (enrich:queue_ready), eval_time: 3m, exp_samples: [{ labels: '{lane="research"}', value: 7 }] }
      - { expr: sum(enrich:rows), eval_time: 3m, exp_samples: [{ value: 5 }] }

  - name: Postgres goes down and depth still shows, and then RabbitMQ goes down
    interval: 1m
    input_series:
      - { series: 'enrich_ledger_up{instance="starting"}', values: 0x60 }
      - { series: 'enrich_ledger_up{instance="running"}', values: 1x9 0x50 }
      - { series: 'enrich_queue_info{vhost="/",queue="enrich.a",task="a",lane="maint",kind="normal"}', values: 1x9 stale }
      - { series: 'rabbitmq_detailed_queue_messages_ready{vhost="/",queue="enrich.a"}', values: 7x39 stale }
    promql_expr_test:
      - { expr: sum by (lane) (enrich:queue_ready), eval_time: 39m, exp_samples: [{ labels: '{lane="maint"}', value: 7 }] }
    alert_rule_test:
      - { alertname: EnrichLedgerUnseen, eval_time: 14m }
      - alertname: EnrichLedgerUnseen
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No scheduler reports the ledger
              description: The schedulers or Postgres are down, or Prometheus does not reach the schedulers.
      - { alertname: EnrichQueuesUnseen, eval_time: 44m }
      - alertname: EnrichQueuesUnseen
        eval_time: 45m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: RabbitMQ reports none of the fleet's queues
              description: It is down, or Prometheus does not scrape its /metrics/detailed.

  - name: only the task that waits and finishes nothing makes no progress
    interval: 1m
    input_series:
      - { series: 'enrich_rows{task="stuck",state="queued"}', values: 9x30 }
      - { series: 'enrich_rows{task="stuck",state="done"}', values: 4x30 }
      - { series: 'enrich_jobs_total{task="stuck",outcome="done"}', values: 4x30 }
      - { series: 'enrich_jobs_total{task="stuck",outcome="returned"}', values: 0+5x30 }
      - { series: 'enrich_paused{task="stuck"}', values: 0x30 }
      - { series: 'enrich_rows{task="idle",state="queued"}', values: 0x30 }
      - { series: 'enrich_rows{task="later",state="awaiting"}', values: 9x30 }
      - { series: 'enrich_rows{task="later",state="pending"}', values: 0x30 }
      - { series: 'enrich_rows{task="paused",state="queued"}', values: 9x30 }
      - { series: 'enrich_paused{task="paused"}', values: 1x30 }
      - { series: 'enrich_rows{task="slow",state="queued"}', values: 9x30 }
      - { series: 'enrich_rows{task="slow",state="done"}', values: 0x11 1x18 }
      - { series: 'enrich_rows{task="edited",state="queued"}', values: 9x30 }
      - { series: 'enrich_jobs_total{task="edited",outcome="done"}', values: 0+1x30 }
    alert_rule_test:
      - { alertname: EnrichNoProgress, eval_time: 14m }
      - alertname: EnrichNoProgress
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, task: stuck }
            exp_annotations:
              summary: stuck has rows waiting and has finished none for 15 minutes
              description: "`enrich status` says what it waits on."

  - name: a DLQ that grows, beside a full one that a replay rebuilds and a growing backlog
    interval: 1m
    input_series:
      - { series: 'enrich_queue_info{vhost="/",queue="enrich.a.dlq",task="a",lane="maint",kind="dlq"}', values: 1x60 }
      - { series: 'enrich_queue_info{vhost="/",queue="enrich.b.dlq",task="b",lane="maint",kind="dlq"}', values: 1x60 }
      - { series: 'enrich_queue_info{vhost="/",queue="enrich.b",task="b",lane="maint",kind="normal"}', values: 1x60 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{vhost="/",queue="enrich.a.dlq"}', values: 0x19 1x40 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{vhost="/",queue="enrich.b.dlq"}', values: 50x9 0 40x50 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{vhost="/",queue="enrich.b"}', values: 0+9x60 }
    alert_rule_test:
      - { alertname: EnrichDeadLettersGrowing, eval_time: 19m }
      - alertname: EnrichDeadLettersGrowing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, vhost: /, queue: enrich.a.dlq, task: a, lane: maint, kind: dlq }
            exp_annotations:
              summary: enrich.a.dlq has grown in the last 15 minutes
              description: "`enrich dlq list a` groups the rows by cause."
      - { alertname: EnrichDeadLettersGrowing, eval_time: 40m }

  - name: a hold alerts once, through a change of scheduler, until it lifts
    interval: 1m
    input_series:
      - { series: 'enrich_held{instance="old",model="chat",kind="outage"}', values: 1x3 stale }
      - { series: 'enrich_held{instance="new",model="chat",kind="outage"}', values: _x2 1x7 stale }
    alert_rule_test:
      - { alertname: EnrichPoolHeld, eval_time: 4m }
      - alertname: EnrichPoolHeld
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, model: chat, kind: outage }
            exp_annotations:
              summary: Calls to chat have been on outage hold for 5 minutes
              description: "`enrich status` shows the server's message."
      - { alertname: EnrichPoolHeld, eval_time: 11m }

  - name: no consumers, unless a pause, a task's hold or a model's hold explains it
    interval: 1m
    input_series:
      - { series: 'enrich_queue_info{vhost="/",queue="enrich.a",task="a",lane="maint",kind="normal"}', values: 1x60 }
      - { series: 'enrich_queue_info{vhost="/",queue="enrich.a.urgent",task="a",lane="maint",kind="urgent"}', values: 1x60 }
      - { series: 'enrich_queue_info{vhost="/",queue="enrich.a.dlq",task="a",lane="maint",kind="dlq"}', values: 1x60 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{vhost="/",queue="enrich.a"}', values: 9x60 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{vhost="/",queue="enrich.a.urgent"}', values: 0x60 }
      - { series: 'rabbitmq_detailed_queue_messages_ready{vhost="/",queue="enrich.a.dlq"}', values: 9x60 }
      - { series: 'rabbitmq_detailed_queue_consumers{vhost="/",queue="enrich.a"}', values: 5x9 0x50 }
      - { series: 'enrich_paused{task="a"}', values: 0x19 1x9 0x30 }
      - { series: 'enrich_held{model="other",task="b",kind="configuration"}', values: 1x60 }
      - { series: 'enrich_held{model="chat",task="a",kind="configuration"}', values: _x30 1x9 stale }
      - { series: 'enrich_held{model="chat",kind="outage"}', values: _x40 1x20 }
    alert_rule_test:
      - { alertname: EnrichNoConsumers, eval_time: 14m }
      - alertname: EnrichNoConsumers
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, vhost: /, queue: enrich.a, task: a, lane: maint, kind: normal }
            exp_annotations:
              summary: enrich.a has messages and no consumer
              description: No runner has this task, or none can reach RabbitMQ.
      - { alertname: EnrichNoConsumers, eval_time: 29m }
      - { alertname: EnrichNoConsumers, eval_time: 39m }
      - { alertname: EnrichNoConsumers, eval_time: 59m }
