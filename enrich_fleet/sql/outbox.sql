-- name: take_due_rows
-- Marks up to $2 due rows of task $1 as published, most urgent first, and records the batch as unconfirmed.
-- A dead row stays dead: what it is owed is its dead letter.
WITH due AS (
    SELECT due.id FROM generate_series(0, 3) AS p(priority), LATERAL (
        SELECT id FROM enrich.task_state
        WHERE task = $1 AND priority = p.priority AND due_at <= now()
        ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED
    ) due LIMIT $2
), marked AS (
    UPDATE enrich.task_state
    SET state = CASE state WHEN 'dead' THEN state ELSE 'queued' END, due_at = NULL, queued_at = now()
    WHERE id = ANY (ARRAY(SELECT id FROM due))
    RETURNING id, target_key, state, priority, trigger, attempts, cause, queued_at
), batch AS (
    INSERT INTO enrich.unconfirmed (task, queued_at) SELECT $1, now() WHERE EXISTS (SELECT FROM due)
)
SELECT * FROM marked ORDER BY priority, id;

-- name: confirm_batch
DELETE FROM enrich.unconfirmed WHERE task = $1 AND queued_at = $2;

-- name: return_unconfirmed
-- Makes the batch of task $1 marked at $2 due again. Rows that a runner has claimed since are left alone.
WITH batch AS (
    DELETE FROM enrich.unconfirmed WHERE task = $1 AND queued_at = $2
)
UPDATE enrich.task_state SET state = CASE state WHEN 'dead' THEN state ELSE 'pending' END, due_at = now()
WHERE task = $1 AND queued_at = $2 AND (state = 'queued' OR state = 'dead');

-- name: count_dead_letters
-- What the DLQ of task $1 should hold.
SELECT (SELECT count(*) FROM enrich.task_state WHERE task = $1 AND state = 'dead' AND due_at IS NULL)
     + (SELECT count(*) FROM enrich.junk WHERE task = $1);

-- name: page_dead_letters
SELECT id, target_key, state, priority, trigger, attempts, cause FROM enrich.task_state
WHERE task = $1 AND state = 'dead' AND due_at IS NULL AND id > $2 ORDER BY id LIMIT $3;

-- name: page_junk
SELECT id, reason, body FROM enrich.junk WHERE task = $1 AND id > $2 ORDER BY id LIMIT $3;
