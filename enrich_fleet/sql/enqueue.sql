-- name: append_to_inbox
-- The payload goes as text, whatever JSON codec the caller's connection has.
SELECT enrich.enqueue_many($1, $2::text[], $3::integer, $4::text::jsonb);

-- name: read_inbox
-- Second looks come first, because the last payload wins and theirs is older than any still in the inbox.
SELECT id, target_key, priority, trigger,
       CASE WHEN second_look THEN (SELECT payload FROM enrich.task_state s
                                   WHERE s.task = $1 AND s.target_key = batch.target_key)
            ELSE payload END AS payload
FROM (SELECT * FROM enrich.inbox WHERE task = $1 ORDER BY id LIMIT $2) batch
ORDER BY second_look DESC, id;

-- name: offer_rows
-- The one way into the ledger. $1 task, $2 trigger, then one element per row; a task without a source has no hashes.
-- A row from the inbox counts only for whoever deletes it there, so that two schedulers cannot both apply it.
-- Returns the keys that now wait to be published.
WITH declared AS (
    SELECT after[1] AS earlier FROM enrich.tasks WHERE name = $1
), stopped AS (
    -- A cancelled task takes only what is asked for by name. The lock has a cancel wait for this statement.
    SELECT cancelled FROM enrich.tasks WHERE name = $1 AND $2 <> 'manual' FOR SHARE
), taken AS (
    DELETE FROM enrich.inbox WHERE task = $1 AND id = ANY ($7::bigint[]) RETURNING id
), offered AS (
    SELECT DISTINCT ON (key COLLATE "C") key, input_hash, payload, min(priority) OVER (PARTITION BY key COLLATE "C") AS priority, place
    FROM unnest($3::text[], $4::bytea[], $5::smallint[], $6::text[], $7::bigint[])
        WITH ORDINALITY AS o(key, input_hash, priority, payload, inbox_id, place)
    WHERE (inbox_id IS NULL OR inbox_id IN (SELECT id FROM taken))
      AND ((SELECT cancelled FROM stopped) IS NOT TRUE OR ($2 = 'after' AND EXISTS (
          SELECT FROM enrich.task_state WHERE task = $1 AND target_key = key COLLATE "C" AND state IN ('pending', 'running'))))
    ORDER BY key COLLATE "C", place DESC
), written AS (
    INSERT INTO enrich.task_state AS s (task, trigger, target_key, input_hash, priority, payload, due_at)
    SELECT $1, $2, key, input_hash, priority, payload::jsonb,
           CASE WHEN $2 = 'sweep' AND (SELECT earlier IS NOT NULL AND enrich.result_mark(earlier, key) IS NULL FROM declared)
                THEN 'infinity' ELSE now() END
    FROM offered ORDER BY place
    ON CONFLICT (task, target_key) DO UPDATE
    SET (state, due_at, priority, trigger, payload, again, cancelling, gone, finished_at, error, cause,
         attempts, replays, pool_errors, crashes, crashed_server) = (
        SELECT CASE WHEN restart OR promote THEN 'pending' ELSE s.state END,
               CASE WHEN restart OR promote OR s.due_at = 'infinity' THEN now() ELSE s.due_at END,
               CASE WHEN restart OR promote THEN excluded.priority ELSE s.priority END,
               CASE WHEN restart OR promote THEN excluded.trigger ELSE s.trigger END,
               CASE WHEN sourced THEN coalesce(excluded.payload, s.payload) ELSE excluded.payload END,
               s.state = 'running' AND (s.again OR sourced OR excluded.payload IS DISTINCT FROM s.payload),
               s.cancelling AND excluded.trigger <> 'manual',
               false,
               CASE WHEN NOT restart THEN s.finished_at END,
               CASE WHEN NOT restart THEN s.error END,
               CASE WHEN NOT restart THEN s.cause END,
               CASE WHEN restart THEN 0 ELSE s.attempts END,
               CASE WHEN restart THEN 0 ELSE s.replays END,
               CASE WHEN restart THEN 0 ELSE s.pool_errors END,
               CASE WHEN restart THEN 0 ELSE s.crashes END,
               s.crashed_server AND NOT restart
        FROM (SELECT excluded.input_hash IS NOT NULL AS sourced) source,
        LATERAL (SELECT
            CASE WHEN s.state IN ('done', 'skipped', 'dead')
                 THEN NOT sourced OR excluded.input_hash IS DISTINCT FROM s.input_hash
                      OR enrich.result_changed((SELECT earlier FROM declared), s.target_key, s.after_mark)
                 ELSE s.state = 'cancelled' AND excluded.trigger = 'manual' END AS restart,
            -- Only a move to the urgent queue is worth a second message.
            excluded.trigger <> 'sweep' AND excluded.priority < s.priority
                AND (s.state = 'pending' OR (s.state = 'queued' AND excluded.priority <= 1 AND s.priority > 1)) AS promote
        ) choice)
    RETURNING target_key, state
)
SELECT target_key FROM written WHERE state = 'pending';

-- name: mark_gone
-- Also drops the inbox rows $3 that asked for these keys.
WITH dropped AS (
    DELETE FROM enrich.inbox WHERE task = $1 AND id = ANY ($3::bigint[])
)
UPDATE enrich.task_state
SET gone = true, (state, cause, error, finished_at, due_at, input_hash) = (
    -- No earlier task will ever wake this one.
    SELECT 'skipped', 'gone', 'the source row is gone', now(), NULL, NULL WHERE due_at = 'infinity'
    UNION ALL SELECT state, cause, error, finished_at, due_at, input_hash WHERE due_at IS DISTINCT FROM 'infinity')
WHERE id = ANY (ARRAY(
    SELECT (SELECT id FROM enrich.task_state WHERE task = $1 AND target_key = key COLLATE "C") FROM unnest($2::text[]) key
)) AND NOT gone;

-- name: park_request
WITH dropped AS (
    DELETE FROM enrich.inbox WHERE task = $1 AND id = $2 RETURNING target_key
)
INSERT INTO enrich.junk (task, reason, body) SELECT $1, $3, convert_to(target_key, 'UTF8') FROM dropped;

-- name: read_outcome
-- All NULL while the request is still in the inbox.
SELECT s.state, s.error, r.result FROM (SELECT) one
LEFT JOIN enrich.task_state s ON s.task = $1 AND s.target_key = $2
LEFT JOIN enrich.results r ON r.task = $1 AND r.target_key = $2;

-- name: withdraw_request
WITH dropped AS (
    DELETE FROM enrich.inbox WHERE task = $1 AND target_key = $2
)
UPDATE enrich.task_state SET state = 'cancelled', due_at = NULL, finished_at = now()
WHERE task = $1 AND target_key = $2 COLLATE "C" AND state IN ('pending', 'queued', 'failed');
