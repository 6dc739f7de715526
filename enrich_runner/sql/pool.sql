-- name: take_probe_turn
-- Makes replica $4 the one prober of a scope, if the last failed probe was long enough ago.
INSERT INTO enrich.holds AS h (model, task, output, prober) VALUES ($1, $2, $3, $4)
ON CONFLICT (model, task, output) DO UPDATE SET prober = $4
WHERE coalesce(h.prober, $4) = $4 AND h.probe_at <= now()
RETURNING kind IS NOT NULL AS held;

-- name: end_probe_turn
-- The next probe may come in $5 seconds at the soonest.
UPDATE enrich.holds SET prober = NULL, probe_at = greatest(probe_at, now() + make_interval(secs => $5))
WHERE (model, task, output) = ($1, $2, $3) AND prober = $4;

-- name: hold
-- Opens or renews a hold, with the next probe in $6 seconds at the soonest.
-- Other models get back the permits that this one's refusals took.
WITH unthrottled AS (
    UPDATE enrich.pool SET allowed = NULL, ramping = false, revision = revision + 1
    WHERE $2 = '' AND allowed IS NOT NULL AND NOT EXISTS (
        SELECT FROM enrich.holds WHERE (model, task, output) = ($1, $2, $3) AND kind IS NOT NULL)
)
INSERT INTO enrich.holds AS h (model, task, output, kind, reason, probe_at)
VALUES ($1, $2, $3, $4, $5, now() + make_interval(secs => $6))
ON CONFLICT (model, task, output) DO UPDATE
SET kind = $4, reason = $5, probe_at = greatest(h.probe_at, excluded.probe_at),
    since = CASE WHEN h.kind IS NULL THEN now() ELSE h.since END,
    prober = nullif(h.prober, $7)
RETURNING pg_notify('enrich_fleet', '');

-- name: lift_hold
-- After an outage the fleet starts again from $4 permits. A Retry-After that came during the probe keeps the hold.
WITH lifted AS (
    DELETE FROM enrich.holds WHERE (model, task, output) = ($1, $2, $3) AND probe_at <= now() RETURNING kind
), ramp AS (
    UPDATE enrich.pool SET allowed = $4, ramping = true, revision = revision + 1, changed_at = now()
    WHERE EXISTS (SELECT FROM lifted WHERE kind = 'outage')
)
SELECT pg_notify('enrich_fleet', '') FROM lifted;

-- name: set_allowed
-- Only if nobody has since revision $1, so that one wave of refusals shrinks the fleet once.
UPDATE enrich.pool SET allowed = $2, ramping = $3, revision = revision + 1, changed_at = now()
WHERE revision = $1
RETURNING pg_notify('enrich_fleet', '');

-- name: note_strain
-- Counts once in $2 seconds, since all replicas meet one wave. If it is not the first lately, sets the ceiling $1.
UPDATE enrich.pool
SET ceiling = CASE WHEN strained_at > now() - make_interval(secs => $2::float8 + 2 * $3::float8) THEN $1::integer END,
    strained_at = now(), stay_s = $3
WHERE strained_at IS NULL OR strained_at < now() - make_interval(secs => $2)
RETURNING ceiling, pg_notify('enrich_fleet', '');

-- name: take_shares
SELECT enrich.take_shares($1, $2, $3, $4);
