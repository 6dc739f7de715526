-- name: group_dead
-- $1 is the tasks. Rows with $2 replays behind them count as exhausted.
SELECT task, cause, count(*) AS rows, count(*) FILTER (WHERE replays >= $2) AS exhausted, min(error) AS example,
       (array_agg(target_key ORDER BY id))[1:5] AS keys
FROM enrich.task_state WHERE state = 'dead' AND task = ANY ($1::text[]) GROUP BY task, cause
UNION ALL
SELECT task, 'junk', count(*), count(*), reason, '{}' FROM enrich.junk WHERE task = ANY ($1::text[]) GROUP BY task, reason
ORDER BY task, rows DESC, cause;

-- name: count_replayable
SELECT count(*) FILTER (WHERE replays < $4) AS replayable, count(*) FILTER (WHERE replays >= $4) AS exhausted
FROM enrich.task_state
WHERE state = 'dead' AND task = $1 AND ($2::text IS NULL OR cause = $2) AND ($3::text[] IS NULL OR target_key = ANY ($3));

-- name: replay_rows
-- One statement per chunk, so each row is either still dead or due again, wherever the caller is killed.
-- Only rows after id $5, so that one that dies again meanwhile is not replayed twice, and dead for $7 seconds.
UPDATE enrich.task_state
SET state = 'pending', due_at = now(), trigger = 'replay', replays = replays + 1, attempts = 0, pool_errors = 0,
    priority = greatest(priority, 2), finished_at = NULL
WHERE id = ANY (ARRAY(
    SELECT id FROM enrich.task_state
    WHERE state = 'dead' AND task = $1 AND ($2::text IS NULL OR cause = $2)
      AND ($3::text[] IS NULL OR target_key = ANY ($3)) AND replays < $4 AND id > $5
      AND finished_at <= now() - make_interval(secs => $7)
    ORDER BY id LIMIT $6 FOR UPDATE))
RETURNING id;
