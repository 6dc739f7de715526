-- name: find_work
-- The tasks with requests in the inbox, or with rows that are owed a message now.
SELECT name, source, has_inbox, has_due FROM enrich.tasks t,
LATERAL (SELECT (SELECT true FROM enrich.inbox WHERE task = t.name COLLATE "C" ORDER BY id LIMIT 1) AS has_inbox) i,
LATERAL (SELECT (
    SELECT true FROM generate_series(0, 3) AS p(priority), LATERAL (
        SELECT FROM enrich.task_state
        WHERE task = t.name COLLATE "C" AND priority = p.priority AND due_at <= now() ORDER BY due_at LIMIT 1
    ) due LIMIT 1) AS has_due) d
WHERE has_inbox OR has_due;

-- name: tasks_led_by_others
-- The newest live scheduler sweeps and rescues a task, so a restarted or redeployed one takes over at once.
SELECT DISTINCT unnest(other.tasks) FROM enrich.replicas other, enrich.replicas me
WHERE me.id = $1 AND other.role = 'scheduler' AND (other.started_at, other.id) > (me.started_at, me.id)
  AND other.seen_at > now() - make_interval(secs => other.lease_s / 3);

-- name: read_sweep
SELECT sweep_cursor FROM enrich.tasks WHERE name = $1;

-- name: save_sweep
UPDATE enrich.tasks SET sweep_cursor = $2, source_rows = coalesce($3, source_rows) WHERE name = $1;

-- name: end_sweep
UPDATE enrich.tasks SET sweep_cursor = NULL, swept_at = now(), source_rows = coalesce($2, source_rows), sweep_problem = $3
WHERE name = $1;

-- name: note_sweep_problem
UPDATE enrich.tasks SET sweep_problem = $2 WHERE name = $1;

-- name: count_swept_waiting
SELECT (SELECT count(*) FROM enrich.task_state WHERE task = $1 AND state = 'queued' AND trigger = 'sweep')
     + (SELECT count(*) FROM enrich.task_state
        WHERE task = $1 AND priority IN (0, 1, 2, 3) AND due_at < 'infinity' AND state = 'pending' AND trigger = 'sweep');

-- name: count_present
SELECT count(*) FROM enrich.task_state WHERE task = $1 AND NOT gone;

-- name: rescue_orphans
-- Rows that were running on a replica that is gone. Only one that ran alone is charged, and then waits $1 seconds.
WITH orphans AS (
    SELECT id, on_crash IS NOT NULL AS charged FROM enrich.task_state s
    WHERE state = 'running' AND NOT EXISTS (SELECT FROM enrich.replicas WHERE id = s.replica)
    FOR UPDATE SKIP LOCKED
), rescued AS (
    UPDATE enrich.task_state s
    SET state = CASE WHEN cancelling THEN 'cancelled' ELSE coalesce(on_crash, 'pending') END, cancelling = false,
        on_crash = NULL, fence = NULL, crashes = crashes + 1,
        attempts = attempts + charged::integer, cause = 'crash',
        error = CASE WHEN charged THEN 'its runner died or froze while running this row alone'
                     ELSE 'its runner was lost' END,
        due_at = CASE WHEN NOT cancelling
                      THEN now() + make_interval(secs => CASE on_crash WHEN 'failed' THEN $1::float8 ELSE 0 END) END,
        finished_at = CASE WHEN cancelling OR on_crash = 'dead' THEN now() END
    FROM orphans WHERE s.id = orphans.id
    RETURNING s.*, charged, CASE WHEN state = 'dead' THEN enrich.withdraw_outdated(task, target_key, input_hash) END
), looked_at_again AS (
    INSERT INTO enrich.inbox (task, target_key, priority, second_look)
    SELECT task, target_key, priority, true FROM rescued WHERE again AND state = 'dead'
)
INSERT INTO enrich.attempts (task, target_key, charged, cause, error, replica)
SELECT task, target_key, charged, cause, error, replica FROM rescued
RETURNING task;

-- name: stale_batches
SELECT task, queued_at FROM enrich.unconfirmed WHERE queued_at < now() - make_interval(secs => $1);

-- name: clock
SELECT now();

-- name: count_missing
-- Rows of task $1 that were confirmed in queue $3 (the urgent one if $2) before time $4, less those in runners' hands.
SELECT (SELECT count(*) FROM enrich.task_state
        WHERE task = $1 AND state = 'queued' AND (priority <= 1) = $2 AND queued_at < $4
          AND queued_at NOT IN (SELECT queued_at FROM enrich.unconfirmed WHERE task = $1))
     - (SELECT coalesce(sum((report -> 'unclaimed' ->> $3::text)::bigint), 0)::bigint FROM enrich.replicas);

-- name: republish_oldest
-- A queue hands out its oldest messages first, so the oldest rows still queued are the ones that it no longer has.
UPDATE enrich.task_state SET state = 'pending', due_at = now()
WHERE id = ANY (ARRAY(
    SELECT id FROM enrich.task_state WHERE task = $1 AND state = 'queued' AND (priority <= 1) = $2
    ORDER BY queued_at, id LIMIT $3 FOR UPDATE SKIP LOCKED));

-- name: drop_abandoned_holds
-- Nobody probes them any more: their model or schema is no longer used, or no runner is up.
DELETE FROM enrich.holds
WHERE prober IS NULL AND probe_at < now() - make_interval(secs => $1)
  AND (task = '' OR NOT EXISTS (
      SELECT FROM enrich.holds outage WHERE outage.model = holds.model AND outage.task = '' AND outage.kind IS NOT NULL));

-- name: prune_history
WITH attempts AS (
    DELETE FROM enrich.attempts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM enrich.attempts WHERE failed_at < now() - make_interval(secs => $1) LIMIT $2))
    RETURNING 1
), junk AS (
    DELETE FROM enrich.junk WHERE id = ANY (ARRAY(
        SELECT id FROM enrich.junk WHERE parked_at < now() - make_interval(secs => $1) LIMIT $2))
    RETURNING 1
), profiles AS (
    DELETE FROM enrich.profiles WHERE id = ANY (ARRAY(
        SELECT id FROM enrich.profiles WHERE ended_at < now() - make_interval(secs => $1) LIMIT $2 FOR UPDATE SKIP LOCKED))
    RETURNING 1
)
SELECT (SELECT count(*) FROM attempts) + (SELECT count(*) FROM junk) + (SELECT count(*) FROM profiles);

-- name: prune_finished
-- Up to $1 finished rows, with their results, of the tasks that declare how long to keep them. Dead rows stay.
WITH old AS (
    DELETE FROM enrich.task_state WHERE id = ANY (ARRAY(
        SELECT found.id FROM enrich.tasks t, LATERAL (
            SELECT id FROM enrich.task_state
            WHERE task = t.name COLLATE "C" AND state IN ('done', 'skipped', 'cancelled')
              AND finished_at < now() - make_interval(secs => t.keep_s)
            LIMIT $1 FOR UPDATE SKIP LOCKED) found
        WHERE t.keep_s IS NOT NULL LIMIT $1))
    RETURNING task, target_key
), results AS (
    DELETE FROM enrich.results r USING old WHERE r.task = old.task AND r.target_key = old.target_key
)
SELECT count(*) FROM old;

-- name: take_summaries
-- Up to $3 that cover less than $1 seconds, from whole periods of that length that ended over $2 seconds ago.
DELETE FROM enrich.profiles WHERE id = ANY (ARRAY(
    SELECT id FROM enrich.profiles
    WHERE period_s < $1::integer
      AND ended_at < to_timestamp(floor((extract(epoch FROM now()) - $2::integer) / $1::integer) * $1::integer)
    ORDER BY ended_at LIMIT $3 FOR UPDATE SKIP LOCKED))
RETURNING lane, task, trigger, summary;
