-- name: pause_task
UPDATE enrich.tasks SET paused_by = 'operator' WHERE name = $1 RETURNING pg_notify('enrich_fleet', '');

-- name: resume_task
-- The run of invalid answers that may have paused it is forgotten.
WITH forgotten AS (
    DELETE FROM enrich.recent_answers WHERE task = $1
)
UPDATE enrich.tasks
SET paused_by = NULL, cancelled = false,
    sweep_cursor = CASE WHEN NOT cancelled THEN sweep_cursor END, swept_at = CASE WHEN NOT cancelled THEN swept_at END
WHERE name = $1 RETURNING pg_notify('enrich_fleet', '');

-- name: count_cancelled
SELECT count(*) FROM enrich.task_state WHERE task = $1 AND state = 'cancelled' AND NOT gone;

-- name: begin_cancel
-- It waits for a sweep that is adding rows. Runners keep off the task until a time, in case the command is killed.
-- Returns how many requests it dropped from the inbox.
WITH dropped AS (
    DELETE FROM enrich.inbox WHERE task = $1 RETURNING second_look
)
UPDATE enrich.tasks SET cancelled = true, cancelling_until = now() + interval '10 s' WHERE name = $1
RETURNING (SELECT count(*) FROM dropped WHERE NOT second_look), pg_notify('enrich_fleet', '');

-- name: keep_cancelling
UPDATE enrich.tasks SET cancelling_until = now() + interval '10 s' WHERE name = $1;

-- name: end_cancel
-- A moment longer, so that runners have time to hand back what they claimed ahead.
UPDATE enrich.tasks
SET cancelling_until = now() + make_interval(secs => (SELECT coalesce(max(lease_s), 0) / 20 FROM enrich.replicas))
WHERE name = $1;

-- name: cancel_rows
-- The open ones among the next $3 rows after key $2. A running row is cancelled later, unless its job completes.
WITH page AS (
    SELECT id, target_key, state FROM enrich.task_state WHERE task = $1 AND target_key >= $2 ORDER BY target_key LIMIT $3
), changed AS (
    UPDATE enrich.task_state
    SET state = CASE state WHEN 'running' THEN state ELSE 'cancelled' END, cancelling = state = 'running',
        finished_at = CASE WHEN state <> 'running' THEN now() END, due_at = NULL, again = false
    WHERE id = ANY (ARRAY(SELECT id FROM page WHERE state IN ('pending', 'queued', 'running', 'failed')))
      AND state IN ('pending', 'queued', 'running', 'failed') AND NOT cancelling
    RETURNING state
)
SELECT count(*) FILTER (WHERE state = 'cancelled') AS cancelled, count(*) FILTER (WHERE state = 'running') AS running,
       (SELECT max(target_key) FROM page HAVING count(*) = $3) AS last_key
FROM changed;

-- name: undo_cancelled_reruns
-- Between the keys $2 and $3, a row whose rerun was cancelled still has its result, and so is done again.
UPDATE enrich.task_state s
SET (state, input_hash, finished_at) = (
    SELECT 'done', input_hash, enriched_at FROM enrich.results WHERE task = $1 AND target_key = s.target_key)
WHERE task = $1 AND target_key >= $2 AND ($3::text IS NULL OR target_key <= $3) AND state = 'cancelled' AND trigger = 'rerun'
  AND (SELECT NOT withdrawn FROM enrich.results WHERE task = $1 AND target_key = s.target_key);

-- name: read_budget
SELECT token_budget AS tokens, tokens_spent AS spent, paused_by IS NOT NULL AS paused FROM enrich.tasks WHERE name = $1;

-- name: set_budget
UPDATE enrich.tasks SET token_budget = $2, tokens_spent = 0, paused_by = nullif(paused_by, 'budget') WHERE name = $1
RETURNING pg_notify('enrich_fleet', '');

-- name: set_cap
UPDATE enrich.pool SET cap_override = $1, ceiling = NULL, strained_at = NULL RETURNING pg_notify('enrich_fleet', '');
