-- name: claim_jobs
-- Task $1's rows with keys $3 become replica $2's, each under its own fencing token from $4.
-- Repeating it after a lost reply returns the same rows. The LATERAL forces one index lookup per key, whatever the
-- statistics say about a task that was empty a moment ago.
WITH wanted AS (
    SELECT found.id, asked.fence, extract(epoch FROM now() - found.since)::double precision AS waited_s
    FROM unnest($3::text[], $4::bigint[]) AS asked(key, fence), LATERAL (
        SELECT id, coalesce(due_at, queued_at, now()) AS since FROM enrich.task_state
        WHERE task = $1 AND target_key = asked.key COLLATE "C" LIMIT 1
    ) found
)
UPDATE enrich.task_state s
SET state = 'running', replica = $2, fence = wanted.fence, started_at = now(), due_at = NULL, again = false
FROM wanted
WHERE s.id = wanted.id AND (s.state IN ('pending', 'queued') OR s.fence = wanted.fence)
RETURNING s.fence, s.id, s.attempts, s.priority, s.payload, s.input_hash, s.pool_errors, s.crashes, s.crashed_server,
          s.trigger, wanted.waited_s;

-- name: finish_done
-- Stores results together with their state, for the rows whose fencing token still holds. Returns those rows.
WITH finished AS (
    UPDATE enrich.task_state s
    SET state = 'done', fence = NULL, finished_at = now(), error = NULL, cause = NULL, on_crash = NULL,
        input_hash = o.input_hash, attempts = o.attempts
    FROM unnest($1::bigint[], $2::bigint[], $3::bytea[], $4::integer[], $5::text[], $6::text[], $7::text[],
                $8::bigint[], $9::bigint[])
        AS o(id, fence, input_hash, attempts, result, version, model, prompt_tokens, completion_tokens)
    WHERE s.id = o.id AND s.fence = o.fence
    RETURNING s.task, s.target_key, s.again, s.priority, o.*
), saved AS (
    INSERT INTO enrich.results (task, target_key, result, input_hash, version, model, prompt_tokens, completion_tokens)
    SELECT task, target_key, result::jsonb, input_hash, version, model, prompt_tokens, completion_tokens FROM finished
    ON CONFLICT (task, target_key) DO UPDATE
    SET result = excluded.result, input_hash = excluded.input_hash, version = excluded.version, model = excluded.model,
        prompt_tokens = excluded.prompt_tokens, completion_tokens = excluded.completion_tokens,
        withdrawn = false, enriched_at = now()
), looked_at_again AS (
    INSERT INTO enrich.inbox (task, target_key, priority, second_look)
    SELECT task, target_key, priority, true FROM finished WHERE again
)
SELECT fence FROM finished;

-- name: finish_otherwise
-- Every ending but done: skipped, failed, dead, or handed back as pending or queued. $1 is a JSON array.
WITH finished AS (
    UPDATE enrich.task_state s
    SET state = o.state, fence = NULL, on_crash = NULL, input_hash = decode(o.input_hash, 'hex'),
        attempts = o.attempts, pool_errors = o.pool_errors, crashes = o.crashes, crashed_server = o.crashed_server,
        cause = coalesce(o.cause, s.cause), error = coalesce(o.error, s.error),
        gone = o.cause IS NOT DISTINCT FROM 'gone',
        queued_at = coalesce(s.queued_at, now()),
        due_at = CASE WHEN o.state IN ('pending', 'failed', 'dead') THEN now() + make_interval(secs => o.wait_s) END,
        finished_at = CASE WHEN o.state IN ('skipped', 'dead') THEN now() END
    FROM json_to_recordset($1) AS o(
        id bigint, fence bigint, state text, input_hash text, attempts integer, pool_errors integer, crashes integer,
        crashed_server boolean, cause text, error text, raw_reply text, charged boolean, wait_s double precision,
        prompt_tokens bigint, completion_tokens bigint)
    WHERE s.id = o.id AND s.fence = o.fence
    RETURNING s.task, s.target_key, s.again, s.priority, s.replica, o.*
), history AS (
    INSERT INTO enrich.attempts
        (task, target_key, charged, cause, error, raw_reply, replica, prompt_tokens, completion_tokens)
    SELECT task, target_key, charged, cause, error, raw_reply, replica, prompt_tokens, completion_tokens
    FROM finished WHERE state <> 'skipped' AND cause IS NOT NULL
), withdrawn AS (
    UPDATE enrich.results r SET withdrawn = true
    WHERE r.ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM enrich.results WHERE task = f.task AND target_key = f.target_key)
        FROM finished f WHERE f.state = 'skipped' AND f.cause <> 'gone'))
), looked_at_again AS (
    INSERT INTO enrich.inbox (task, target_key, priority, second_look)
    SELECT task, target_key, priority, true FROM finished WHERE again AND state IN ('skipped', 'dead')
)
SELECT fence FROM finished;

-- name: start_afresh
-- The row's input has changed, so its past failures no longer count.
UPDATE enrich.task_state SET input_hash = $3, attempts = 0, pool_errors = 0, crashes = 0, crashed_server = false
WHERE id = $1 AND fence = $2;

-- name: mark_alone
-- The job now runs alone, so if its replica dies, that is its doing and it becomes $3.
UPDATE enrich.task_state SET on_crash = $3 WHERE id = $1 AND fence = $2 RETURNING id;

-- name: return_forgotten
-- Rows that are replica $1's by the ledger but are not among its tokens $2: a claim landed after we gave up on it.
UPDATE enrich.task_state SET state = 'pending', fence = NULL, on_crash = NULL, due_at = now()
WHERE state = 'running' AND replica = $1 AND fence <> ALL ($2::bigint[])
  AND started_at < now() - make_interval(secs => $3);

-- name: park_junk
INSERT INTO enrich.junk (task, reason, body) VALUES ($1, $2, $3);

-- name: forward_to_inbox
-- For a message that names another task than its queue's. It waits there until some app registers that task.
INSERT INTO enrich.inbox (task, target_key, priority) VALUES ($1, $2, $3);
