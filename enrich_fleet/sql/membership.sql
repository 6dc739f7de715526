-- name: join_fleet
INSERT INTO enrich.replicas (id, role, name, version, settings, tasks, lease_s, versions)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
ON CONFLICT (id) DO NOTHING;

-- name: heartbeat
-- Renews replica $1's lease, gives up its permits beyond $3 and its shares beyond $6, and returns the state of the
-- fleet, or no row if the replica was declared lost. It locks only the replica's own row. The beat number $2 voids a
-- delayed statement.
WITH me AS (
    UPDATE enrich.replicas
    SET seen_at = now(), beat = $2, permits = least(permits, $3), shares = $6, demand = $4,
        report = coalesce($5, report)
    WHERE id = $1 AND beat < $2
    RETURNING permits
)
SELECT json_build_object(
    'now', extract(epoch FROM now()),
    'permits', me.permits,
    'others', ARRAY(
        SELECT json_build_object(
            'id', id, 'role', role, 'permits', permits, 'shares', shares, 'demand', demand, 'lease_s', lease_s,
            'cap', settings -> 'llm_max_in_flight', 'workers', settings -> 'prefetch',
            'silent_s', extract(epoch FROM now() - seen_at))
        FROM enrich.replicas WHERE id <> $1),
    'pool', (
        SELECT json_build_object(
            'cap_override', cap_override, 'allowed', allowed, 'ramping', ramping, 'revision', revision,
            'age_s', extract(epoch FROM now() - changed_at),
            'ceiling', CASE WHEN ceiling IS NOT NULL THEN enrich.ceiling_now(pool) END)
        FROM enrich.pool),
    'holds', ARRAY(
        SELECT json_build_object(
            'model', model, 'task', task, 'output', output, 'kind', kind, 'reason', reason,
            'probe_in_s', extract(epoch FROM probe_at - now()))
        FROM enrich.holds WHERE kind IS NOT NULL),
    -- Since the beat before this one, so that a replica that was slow still learns of a cancel.
    'paused', ARRAY(
        SELECT name FROM enrich.tasks
        WHERE paused_by IS NOT NULL OR cancelling_until > (SELECT seen_at FROM enrich.replicas WHERE id = $1)),
    'cancelled', ARRAY(SELECT name FROM enrich.tasks WHERE cancelled))
FROM me;

-- name: renew_blocked
-- For a replica whose event loop is blocked. Void if the loop has since sent a beat after $2.
UPDATE enrich.replicas SET seen_at = now(), permits = least(permits, $3), demand = '{}', report = report || $4::jsonb
WHERE id = $1 AND beat <= $2;

-- name: take_permits
SELECT enrich.take_permits($1, $2, $3, $4);

-- name: wake_fleet
SELECT pg_notify('enrich_fleet', '');

-- name: expel_lost
-- Frees their permits. The caller has itself been connected for $1 seconds, so their silence is not the server's.
DELETE FROM enrich.replicas WHERE seen_at < now() - make_interval(secs => lease_s) AND lease_s <= $1
RETURNING name, pg_notify('enrich_fleet', '');

-- name: leave_fleet
DELETE FROM enrich.replicas WHERE id = $1 RETURNING pg_notify('enrich_fleet', '');
