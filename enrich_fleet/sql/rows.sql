-- name: read_results
SELECT target_key, result, version FROM enrich.results WHERE task = $1 AND target_key = ANY ($2::text[]) AND NOT withdrawn;

-- name: some_done
SELECT target_key FROM enrich.task_state WHERE task = $1 AND state = 'done' AND NOT gone ORDER BY target_key LIMIT $2;

-- name: other_versions
-- The live runners that run another version of task $1 than $2.
SELECT name, versions ->> $1::text AS version FROM enrich.replicas
WHERE role = 'runner' AND $1 = ANY (tasks) AND versions ->> $1::text IS DISTINCT FROM $2
  AND seen_at > now() - make_interval(secs => lease_s / 3);

-- name: page_rerunnable
-- Among the next $3 rows after key $2, or of the keys $4, those in the states $5. With $6, done ones only if their
-- version is not $7.
WITH page AS (
    SELECT target_key, state, version, gone FROM enrich.task_state
    WHERE task = $1 AND ($2::text IS NULL OR target_key > $2) AND ($4::text[] IS NULL OR target_key = ANY ($4))
    ORDER BY target_key LIMIT $3
)
SELECT max(target_key) AS last_key, coalesce(array_agg(target_key ORDER BY target_key) FILTER (
           WHERE state = ANY ($5::text[]) AND NOT gone
             AND (state <> 'done' OR NOT $6 OR version IS DISTINCT FROM $7::text)
       ), '{}') AS keys
FROM page;

-- name: rerun_rows
UPDATE enrich.task_state
SET state = 'pending', due_at = now(), trigger = 'rerun', priority = $4, finished_at = NULL, error = NULL, cause = NULL,
    attempts = 0, replays = 0, pool_errors = 0, crashes = 0, crashed_server = false
WHERE id = ANY (ARRAY(
    SELECT (SELECT id FROM enrich.task_state WHERE task = $1 AND target_key = key COLLATE "C") FROM unnest($2::text[]) key
)) AND state = ANY ($3::text[])
RETURNING id;

-- name: page_keys
SELECT target_key, gone FROM enrich.task_state
WHERE task = $1 AND ($2::text IS NULL OR target_key > $2) ORDER BY target_key LIMIT $3;

-- name: delete_rows
-- With their results and history, unless $3 asks only for the counts. A row that is running is left alone.
WITH found AS (
    SELECT row.* FROM unnest($2::text[]) key, LATERAL (
        SELECT id, target_key, (SELECT ctid FROM enrich.results WHERE task = $1 AND target_key = s.target_key) AS result
        FROM enrich.task_state s WHERE task = $1 AND target_key = key COLLATE "C" AND state <> 'running' FOR UPDATE
    ) row
), ledger AS (
    DELETE FROM enrich.task_state WHERE NOT $3 AND id = ANY (ARRAY(SELECT id FROM found))
), results AS (
    DELETE FROM enrich.results WHERE NOT $3 AND ctid = ANY (ARRAY(SELECT result FROM found))
), history AS (
    DELETE FROM enrich.attempts WHERE NOT $3 AND task = $1 AND target_key = ANY (ARRAY(SELECT target_key FROM found))
)
SELECT count(*) AS rows, count(result) AS results FROM found;

-- name: read_row
-- One row, whether or not the ledger has the key.
SELECT s.*, now(), s.due_at = 'infinity' AS awaits_other_task, r.result, r.version AS result_version, r.model,
       r.enriched_at, r.withdrawn, replica.name AS replica_name,
       replica.seen_at > now() - make_interval(secs => replica.lease_s / 3) AS replica_live,
       EXISTS (SELECT FROM enrich.inbox WHERE task = $1 AND target_key = ANY ($3::text[])) AS requested
FROM (SELECT) one
LEFT JOIN enrich.task_state s ON s.task = $1 AND s.target_key = $2
LEFT JOIN enrich.results r ON r.task = $1 AND r.target_key = $2
LEFT JOIN enrich.replicas replica ON replica.id = s.replica;

-- name: read_history
SELECT * FROM (
    SELECT failed_at, charged, cause, error, left(raw_reply, 2000) AS raw_reply FROM enrich.attempts
    WHERE task = $1 AND target_key = $2 ORDER BY failed_at DESC LIMIT 20
) latest ORDER BY failed_at;

-- name: count_ahead
-- The messages of task $1 that come before that of row $2, which has priority $3 and was published at $4, if it was.
SELECT count(*) FROM enrich.task_state
WHERE task = $1 AND state = 'queued' AND id <> $2
  AND (priority > 1, queued_at, id) < ($3::smallint > 1, coalesce($4::timestamptz, 'infinity'), $2);
