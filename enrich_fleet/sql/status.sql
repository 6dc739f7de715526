-- name: count_rows
-- Of task $1, or of all.
SELECT task, state, CASE WHEN NOT gone THEN coalesce(version, '') END AS version, due_at = 'infinity' AS awaiting, count(*)
FROM enrich.task_state WHERE $1::text IS NULL OR task = $1 GROUP BY 1, 2, 3, 4;

-- name: list_tasks
SELECT name, lane, lane_rules, pool, version, paused_by, token_budget, tokens_spent, cancelled, after[1] AS after,
       source_rows, sweep_problem, source IS NOT NULL AND NOT cancelled AND (sweep_cursor IS NOT NULL OR swept_at IS NULL) AS mid_sweep
FROM enrich.tasks WHERE $1::text IS NULL OR name = $1 ORDER BY name;

-- name: count_inbox
SELECT task, count(*) FROM enrich.inbox GROUP BY task;

-- name: next_retries
SELECT task, extract(epoch FROM min(due_at) - now())::double precision AS in_s
FROM enrich.task_state WHERE due_at IS NOT NULL AND state = 'failed' GROUP BY task;

-- name: list_replicas
SELECT name, role, version, tasks, versions, settings, report, permits, lease_s,
       coalesce(demand -> 'running', '{}') AS running,
       extract(epoch FROM now() - seen_at)::double precision AS silent_s
FROM enrich.replicas ORDER BY role DESC, name;

-- name: list_holds
SELECT model, nullif(task, '') AS task, kind, reason, since FROM enrich.holds WHERE kind IS NOT NULL ORDER BY model, task;

-- name: read_pool
SELECT cap_override, least(allowed, enrich.ceiling_now(pool)) AS allowed, ramping FROM enrich.pool;

-- name: has_open_work
-- Whether any of the tasks $1 has something left to do, other than wait for an earlier task.
-- With $2, also a pass over its source since that time.
SELECT EXISTS (SELECT FROM enrich.inbox WHERE task = ANY ($1::text[]))
    OR EXISTS (SELECT FROM enrich.task_state WHERE task = ANY ($1) AND priority IN (0, 1, 2, 3) AND due_at < 'infinity')
    OR EXISTS (SELECT FROM enrich.unconfirmed WHERE task = ANY ($1))
    OR EXISTS (SELECT FROM enrich.task_state WHERE task = ANY ($1) AND state = 'queued')
    OR EXISTS (SELECT FROM enrich.task_state WHERE task = ANY ($1) AND state = 'running')
    OR EXISTS (SELECT FROM enrich.tasks WHERE name = ANY ($1) AND source IS NOT NULL AND NOT cancelled
               AND coalesce(swept_at, '-infinity') < $2::timestamptz);

-- name: restart_sweeps
UPDATE enrich.tasks SET sweep_cursor = NULL, sweep_problem = NULL WHERE name = ANY ($1::text[]) RETURNING now();

-- name: find_stuck_tasks
-- Those of the tasks $1 that cannot finish without an operator. $2 is when their sweeps were restarted.
SELECT name, paused_by, NULL AS reason FROM enrich.tasks WHERE name = ANY ($1::text[]) AND paused_by IS NOT NULL
UNION ALL
SELECT name, NULL, sweep_problem FROM enrich.tasks
WHERE name = ANY ($1) AND sweep_problem IS NOT NULL AND coalesce(swept_at, '-infinity') < $2::timestamptz
UNION ALL
-- Only once a second probe has failed: a hold left by an earlier run may be about to lift.
SELECT task, NULL, 'it is on hold: ' || reason FROM enrich.holds
WHERE task = ANY ($1) AND kind = 'configuration' AND probe_at > now() AND since < now() - make_interval(secs => $3);
