# One group, so that each rule sees this round's results of those above it.
groups:
  - name: enrich
    rules:
      # Remembered for a day, so that depth still shows while Postgres or the schedulers are down.
      # topk: when a task changes lanes two schedulers may disagree for a moment, which would fail the joins below.
      - record: enrich:queue_info
        expr: |
          max by (vhost, queue, task, lane, kind) (
            topk by (vhost, queue) (1, enrich_queue_info or on (vhost, queue) last_over_time(enrich_queue_info[1d]))
          )

      # max: two nodes may report a queue while its leader moves.
      - record: enrich:queue_ready
        expr: |
          max by (vhost, queue) (rabbitmq_detailed_queue_messages_ready)
            * on (vhost, queue) group_left (task, lane, kind) enrich:queue_info
      - record: enrich:queue_unacked
        expr: |
          max by (vhost, queue) (rabbitmq_detailed_queue_messages_unacked)
            * on (vhost, queue) group_left (task, lane, kind) enrich:queue_info
      - record: enrich:queue_consumers
        expr: |
          max by (vhost, queue) (rabbitmq_detailed_queue_consumers)
            * on (vhost, queue) group_left (task, lane, kind) enrich:queue_info

      # max: overlapping schedulers count the same rows.
      - record: enrich:rows
        expr: max by (task, lane, state) (enrich_rows)

      # Two signs of progress, as either can miss it: a counter does not show its first step,
      # and the ledger's totals stand still while edited rows run again.
      # Rows that wait for an earlier task have the state "awaiting": if that task is stuck, it has the alert.
      - alert: EnrichNoProgress
        expr: |
          sum by (task) (enrich:rows{state=~"pending|queued"}) > 0
            unless on (task) enrich_paused == 1
            unless on (task) increase(enrich_jobs_total{outcome=~"done|skipped|dead"}[5m]) > 0
            unless on (task) changes(enrich:rows{state=~"done|skipped|dead"}[5m]) > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.task }} has rows waiting and has finished none for 15 minutes"
          description: "`enrich status` says what it waits on."

      - alert: EnrichDeadLettersGrowing
        expr: delta(enrich:queue_ready{kind="dlq"}[15m]) > 0
        for: 1m  # a replay empties the queue and fills it again
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has grown in the last 15 minutes"
          description: "`enrich dlq list {{ $labels.task }}` groups the rows by cause."

      - alert: EnrichPoolHeld
        expr: max by (model, task, kind) (enrich_held) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Calls to {{ $labels.model }} have been on {{ $labels.kind }} hold for 5 minutes"
          description: "`enrich status` shows the server's message."

      # Runners stop consuming on purpose for a pause or a hold. A hold without a task covers a whole model.
      - alert: EnrichNoConsumers
        expr: |
          enrich:queue_ready{kind!="dlq"} > 0
            unless on (vhost, queue) enrich:queue_consumers > 0
            unless on (task) (enrich_paused == 1 or enrich_held)
            unless on () enrich_held{task=""}
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.queue }} has messages and no consumer"
          description: "No runner has this task, or none can reach RabbitMQ."

      # Without these two, the alerts above would fall silent just when most is wrong.
      - alert: EnrichLedgerUnseen
        expr: absent(enrich_ledger_up == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No scheduler reports the ledger
          description: "The schedulers or Postgres are down, or Prometheus does not reach the schedulers."

      - alert: EnrichQueuesUnseen
        expr: absent(enrich:queue_ready) and on () enrich:queue_info
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: RabbitMQ reports none of the fleet's queues
          description: "It is down, or Prometheus does not scrape its /metrics/detailed."
