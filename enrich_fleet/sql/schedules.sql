-- name: register_schedule
-- One whose times changed starts afresh.
INSERT INTO enrich.schedules AS s (name, task, payload, every_s, cron, timezone) VALUES ($1, $2, $3, $4, $5, $6)
ON CONFLICT (name) DO UPDATE
SET task = $2, payload = $3, every_s = $4, cron = $5, timezone = $6,
    next_at = CASE WHEN (s.every_s, s.cron, s.timezone) IS NOT DISTINCT FROM ($4, $5, $6) THEN s.next_at END;

-- name: list_schedules
SELECT s.name, s.task, every_s, cron, timezone, paused, next_at, last_tick, t.state AS last_state, t.error AS last_error,
       EXISTS (SELECT FROM enrich.replicas
               WHERE report -> 'schedules' ? s.name AND seen_at > now() - make_interval(secs => lease_s / 3)) AS active
FROM enrich.schedules s
LEFT JOIN enrich.task_state t ON t.task = s.task COLLATE "C" AND t.target_key = s.last_tick COLLATE "C"
ORDER BY s.name;

-- name: pause_schedule
UPDATE enrich.schedules SET paused = $2 WHERE name = $1;

-- name: tick_now
WITH unfinished AS (
    SELECT id, target_key FROM enrich.task_state
    WHERE schedule = $1 AND state IN ('pending', 'queued', 'running', 'failed')
), hurried AS (
    UPDATE enrich.task_state SET due_at = now() WHERE id IN (SELECT id FROM unfinished) AND state = 'failed'
)
SELECT coalesce((SELECT max(target_key) FROM unfinished), enrich.add_tick($1, 1)) AS tick,
       NOT EXISTS (SELECT FROM unfinished) AS added;
