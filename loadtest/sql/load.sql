-- name: find_other_test
-- Forgets a load test that has fallen silent, and returns one that has not.
WITH killed AS (
    DELETE FROM enrich.replicas WHERE role = 'loadtest' AND seen_at < now() - make_interval(secs => lease_s / 3)
    RETURNING id
)
SELECT name, id, beat FROM enrich.replicas WHERE role = 'loadtest' AND id NOT IN (SELECT id FROM killed);

-- name: clear_rows
WITH ledger AS (DELETE FROM enrich.task_state WHERE task = $1),
     results AS (DELETE FROM enrich.results WHERE task = $1),
     attempts AS (DELETE FROM enrich.attempts WHERE task = $1),
     inbox AS (DELETE FROM enrich.inbox WHERE task = $1),
     unconfirmed AS (DELETE FROM enrich.unconfirmed WHERE task = $1),
     junk AS (DELETE FROM enrich.junk WHERE task = $1),
     answers AS (DELETE FROM enrich.recent_answers WHERE task = $1),
     holds AS (DELETE FROM enrich.holds WHERE task = $1)
DELETE FROM enrich.profiles WHERE task = $1;

-- name: forget_task
DELETE FROM enrich.tasks WHERE name = $1 RETURNING name;

-- name: read_runners
-- The live runners, and what each is doing for the load test $1 and for production.
SELECT id, report -> 'closed' ->> $1::text AS closed, coalesce((demand -> 'running' ->> $1::text)::integer, 0) AS running,
       coalesce((demand -> 'waiting') - $1::text <> '[]', false) AS production_waits,
       (SELECT coalesce(sum(value::bigint), 0)::bigint FROM jsonb_each_text((report -> 'finished') - $1::text))
           AS production_finished,
       (SELECT coalesce(sum(value::integer), 0) FROM jsonb_each_text((demand -> 'running') - $1::text)) AS production_runs
FROM enrich.replicas
WHERE role = 'runner' AND report ? 'closed' AND seen_at > now() - make_interval(secs => lease_s / 3);

-- name: count_progress
SELECT extract(epoch FROM now())::double precision AS now, count(*) FILTER (WHERE state <> 'pending') AS published,
       count(*) FILTER (WHERE state = 'done') AS done, count(*) FILTER (WHERE state = 'dead') AS dead,
       min(error) AS error
FROM enrich.task_state WHERE task = $1;

-- name: read_results
SELECT extract(epoch FROM enriched_at)::double precision AS at, (result -> 'handler_s')::double precision AS handler_s,
       (result -> 'permit_wait_s')::double precision AS permit_wait_s
FROM enrich.results WHERE task = $1 ORDER BY enriched_at;

-- name: count_production_dead
-- Rows of other tasks than $1 that died between two times, and were not failing already before $4.
SELECT count(*) FROM enrich.task_state s
WHERE state = 'dead' AND task <> $1 AND finished_at > to_timestamp($2) AND finished_at <= to_timestamp($3)
  AND NOT EXISTS (SELECT FROM enrich.attempts
                  WHERE task = s.task AND target_key = s.target_key AND charged AND failed_at < to_timestamp($4));
