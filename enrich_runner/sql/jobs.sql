-- Plans of these statements are kept, also those made while the ledger was empty. Each LATERAL with a LIMIT, and each
-- `id = ANY`, which only repeats a join's condition, leaves the planner no way but a look-up by key.

-- name: claim_jobs
-- Task $1's rows with keys $3 become replica $2's, each under its own fencing token from $4.
-- Repeating it after a lost reply returns the same rows.
WITH wanted AS (
    SELECT found.id, asked.fence, extract(epoch FROM now() - found.since)::double precision AS waited_s
    FROM unnest($3::text[], $4::bigint[]) AS asked(key, fence), LATERAL (
        SELECT id, least(coalesce(due_at, queued_at), now()) AS since FROM enrich.task_state
        WHERE task = $1 AND target_key = asked.key COLLATE "C" LIMIT 1
    ) found
)
UPDATE enrich.task_state s
SET state = 'running', replica = $2, fence = wanted.fence, started_at = now(), due_at = NULL, again = false,
    cancelling = s.cancelling AND s.state = 'running'
FROM wanted
WHERE s.id = wanted.id AND s.id = ANY (ARRAY(SELECT id FROM wanted))
  AND (s.state IN ('pending', 'queued') OR s.fence = wanted.fence)
RETURNING s.fence, s.id, s.attempts, s.priority, s.payload, s.input_hash, s.pool_errors, s.crashes, s.crashed_server,
          s.trigger, wanted.waited_s;

-- name: finish_done
-- Stores results together with their state, for the rows whose fencing token still holds. Returns those rows.
WITH finished AS (
    UPDATE enrich.task_state s
    SET state = 'done', fence = NULL, finished_at = now(), error = NULL, cause = NULL, on_crash = NULL,
        input_hash = o.input_hash, attempts = o.attempts, version = o.version, cancelling = false
    FROM unnest($1::bigint[], $2::bigint[], $3::bytea[], $4::integer[], $5::text[], $6::text[], $7::text[],
                $8::bigint[], $9::bigint[])
        AS o(id, fence, input_hash, attempts, result, version, model, prompt_tokens, completion_tokens)
    WHERE s.id = o.id AND s.id = ANY ($1) AND s.fence = o.fence
    RETURNING s.task, s.target_key, s.again, s.priority, o.*
), saved AS (
    INSERT INTO enrich.results (task, target_key, result, input_hash, version, model, prompt_tokens, completion_tokens)
    SELECT task, target_key, result::jsonb, input_hash, version, model, prompt_tokens, completion_tokens FROM finished
    ON CONFLICT (task, target_key) DO UPDATE
    SET result = excluded.result, input_hash = excluded.input_hash, version = excluded.version, model = excluded.model,
        prompt_tokens = excluded.prompt_tokens, completion_tokens = excluded.completion_tokens,
        withdrawn = false, enriched_at = now()
), looked_at_again AS (
    -- The row itself if it was enqueued meanwhile, and those of later tasks.
    INSERT INTO enrich.inbox (task, target_key, priority, second_look, trigger)
    SELECT task, target_key, priority, true, 'manual' FROM finished WHERE again
    UNION ALL
    SELECT later.name, target_key, priority, true, 'after' FROM finished
    JOIN enrich.tasks later ON later.after <> '{}' AND task = ANY (later.after)
)
SELECT fence FROM finished;

-- name: finish_otherwise
-- Every ending but done: skipped, failed, dead, or handed back as pending or queued. $1 is a JSON array, $2 its ids.
-- With no wait_s, the row waits for an earlier task, unless that finished meanwhile and so set `again`.
WITH finished AS (
    UPDATE enrich.task_state s
    SET state = CASE WHEN s.cancelling AND o.state NOT IN ('skipped', 'dead') THEN 'cancelled' ELSE o.state END,
        cancelling = false, fence = NULL, on_crash = NULL, input_hash = decode(o.input_hash, 'hex'),
        attempts = o.attempts, pool_errors = o.pool_errors, crashes = o.crashes, crashed_server = o.crashed_server,
        cause = coalesce(o.cause, s.cause), error = coalesce(o.error, s.error),
        gone = o.cause IS NOT DISTINCT FROM 'gone',
        queued_at = coalesce(s.queued_at, now()),
        due_at = CASE WHEN o.state = 'dead' OR (o.state IN ('pending', 'failed') AND NOT s.cancelling) THEN coalesce(
            now() + make_interval(secs => o.wait_s), CASE WHEN s.again THEN now() ELSE 'infinity' END) END,
        finished_at = CASE WHEN o.state IN ('skipped', 'dead') OR s.cancelling THEN now() END
    FROM json_to_recordset($1) AS o(
        id bigint, fence bigint, state text, input_hash text, attempts integer, pool_errors integer, crashes integer,
        crashed_server boolean, cause text, error text, raw_reply text, charged boolean, wait_s double precision,
        prompt_tokens bigint, completion_tokens bigint)
    WHERE s.id = o.id AND s.id = ANY ($2::bigint[]) AND s.fence = o.fence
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
    INSERT INTO enrich.inbox (task, target_key, priority, second_look, trigger)
    SELECT task, target_key, priority, true, 'manual' FROM finished WHERE again AND state IN ('skipped', 'dead')
    UNION ALL
    SELECT later.name, target_key, priority, true, 'after' FROM finished
    JOIN enrich.tasks later ON state = 'skipped' AND task = ANY (later.after)
)
SELECT fence, CASE WHEN state = 'dead' THEN enrich.withdraw_outdated(task, target_key, decode(input_hash, 'hex')) END
FROM finished;

-- name: start_afresh
-- The row's input has changed, so its past failures no longer count.
UPDATE enrich.task_state SET input_hash = $3, attempts = 0, pool_errors = 0, crashes = 0, crashed_server = false
WHERE id = $1 AND fence = $2;

-- name: mark_alone
-- The job now runs alone, so if its replica dies, that is its doing and it becomes $3.
UPDATE enrich.task_state SET on_crash = $3 WHERE id = $1 AND fence = $2 RETURNING id;

-- name: return_forgotten
-- Rows that are replica $1's by the ledger but are not among its tokens $2: a claim landed after we gave up on it.
UPDATE enrich.task_state
SET state = CASE WHEN cancelling THEN 'cancelled' ELSE 'pending' END, fence = NULL, on_crash = NULL, cancelling = false,
    due_at = CASE WHEN NOT cancelling THEN now() END, finished_at = CASE WHEN cancelling THEN now() END
WHERE state = 'running' AND replica = $1 AND fence <> ALL ($2::bigint[])
  AND started_at < now() - make_interval(secs => $3);

-- name: park_junk
INSERT INTO enrich.junk (task, reason, body) VALUES ($1, $2, $3);

-- name: forward_to_inbox
-- For a message that names another task than its queue's. It waits there until some app registers that task.
INSERT INTO enrich.inbox (task, target_key, priority) VALUES ($1, $2, $3);

-- name: read_upstream
-- How task $1 stands on the running rows $2, whose input to that task now has the hashes $3. It is asked to run those
-- that it has not noticed. With $4, each row notes which result it is given.
WITH seen AS (
    SELECT mine.id, mine.target_key, mine.priority, up.state, up.error,
           coalesce(up.input_hash = asked.input_hash, false) AS current,
           (SELECT result FROM enrich.results WHERE $4 AND task = $1 AND target_key = mine.target_key) AS result
    FROM unnest($2::bigint[], $3::bytea[]) AS asked(id, input_hash)
    JOIN LATERAL (SELECT * FROM enrich.task_state WHERE id = asked.id LIMIT 1) mine ON true
    LEFT JOIN LATERAL (
        SELECT * FROM enrich.task_state WHERE task = $1 AND target_key = mine.target_key LIMIT 1) up ON true
), noted AS (
    UPDATE enrich.task_state SET after_mark = enrich.result_mark($1, target_key) WHERE $4 AND id = ANY ($2)
), requested AS (
    INSERT INTO enrich.inbox (task, target_key, priority, second_look, trigger)
    SELECT $1, target_key, priority, true, 'after' FROM seen
    WHERE state IS NULL OR (NOT current AND state IN ('done', 'skipped', 'dead'))
)
SELECT id, state, error, result, current AND state IN ('done', 'skipped') AS settled FROM seen;

-- name: note_answers
-- Counts $2 tokens against task $1's budget, and keeps its latest $4 distinct rows, adding the ledger ids $3, which are
-- negative for invalid answers. Returns the reason if that pauses the task: a spent budget, or $5 invalid rows.
WITH recent AS (
    INSERT INTO enrich.recent_answers AS r (task, answers) VALUES ($1, enrich.latest_distinct($3, $4))
    ON CONFLICT (task) DO UPDATE SET answers = enrich.latest_distinct(r.answers || $3::bigint[], $4)
    WHERE cardinality(r.answers) < $4 OR 0 > ANY (r.answers || $3::bigint[])
    RETURNING cardinality(answers) = $4 AND (SELECT count(*) FROM unnest(answers) id WHERE id < 0) >= $5 AS failing
), judged AS (
    UPDATE enrich.tasks t
    SET tokens_spent = tokens_spent + $2 * (token_budget IS NOT NULL)::integer::bigint,
        paused_by = coalesce(paused_by, CASE WHEN tokens_spent + $2 >= token_budget THEN 'budget'
                                             WHEN (SELECT failing FROM recent) THEN 'invalid answers' END)
    WHERE name = $1 AND (token_budget IS NOT NULL OR (SELECT failing FROM recent))
    RETURNING paused_by
)
SELECT paused_by, pg_notify('enrich_fleet', '') FROM judged
WHERE paused_by IS NOT NULL AND (SELECT paused_by FROM enrich.tasks WHERE name = $1) IS NULL;
