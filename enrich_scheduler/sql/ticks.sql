-- name: collapse_ticks
-- Of the schedules $1, each with several waiting ticks loses them all and gets one fresh tick. A running one is spared.
WITH piled_up AS (
    SELECT name FROM enrich.schedules WHERE name = ANY ($1::text[]) AND name IN (
        SELECT schedule FROM enrich.task_state WHERE schedule IS NOT NULL AND state IN ('pending', 'queued', 'failed')
        GROUP BY schedule HAVING count(*) > 1)
    FOR UPDATE SKIP LOCKED
), cancelled AS (
    UPDATE enrich.task_state
    SET state = 'cancelled', due_at = NULL, finished_at = now(), error = 'a fresh tick replaced it'
    WHERE schedule = ANY (ARRAY(SELECT name FROM piled_up)) AND state IN ('pending', 'queued', 'failed')
    RETURNING schedule
)
SELECT schedule, ticks, enrich.add_tick(schedule, 2)
FROM (SELECT schedule, count(*) AS ticks FROM cancelled GROUP BY schedule) collapsed;

-- name: read_schedules
SELECT name, task, payload, every_s, cron, timezone, next_at, now() FROM enrich.schedules
WHERE name = ANY ($1::text[]) AND NOT paused;

-- name: advance_schedules
-- Moves each of the schedules $1 from its time $2 to $3, unless another scheduler has, and adds a tick where $4 says so.
-- A waiting tick stands for every time that passes meanwhile. A running one holds the time back until it ends.
WITH advanced AS (
    UPDATE enrich.schedules s SET next_at = asked.next_at
    FROM unnest($1::text[], $2::timestamptz[], $3::timestamptz[], $4::boolean[]) AS asked(name, due_at, next_at, ticks)
    WHERE s.name = asked.name AND s.next_at IS NOT DISTINCT FROM asked.due_at AND NOT s.paused
      AND NOT EXISTS (SELECT FROM enrich.task_state WHERE schedule = s.name AND state = 'running')
    RETURNING s.name, asked.ticks AND NOT EXISTS (
        SELECT FROM enrich.task_state WHERE schedule = s.name AND state IN ('pending', 'queued', 'failed')) AS ticks
)
-- Gathered first, since add_tick writes the same rows.
SELECT enrich.add_tick(name, 2) FROM unnest(ARRAY(SELECT name FROM advanced WHERE ticks)) AS name;
