-- name: save_summaries
-- Safe to repeat after a lost reply.
INSERT INTO enrich.profiles (id, lane, task, trigger, ended_at, period_s, summary)
SELECT id, lane, task, trigger, to_timestamp(ended_at), period_s, summary
FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::double precision[], $6::integer[], $7::bytea[])
    AS s(id, lane, task, trigger, ended_at, period_s, summary)
ON CONFLICT DO NOTHING;

-- name: read_summaries
SELECT lane, task, trigger, summary FROM enrich.profiles
WHERE ended_at >= coalesce($1::timestamptz, '-infinity') ORDER BY ended_at;

-- name: count_dead_since
SELECT t.lane, s.task, s.trigger, count(*) AS rows FROM enrich.task_state s JOIN enrich.tasks t ON t.name = s.task
WHERE s.state = 'dead' AND s.finished_at >= coalesce($1::timestamptz, '-infinity') GROUP BY 1, 2, 3;
