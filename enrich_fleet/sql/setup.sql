-- name: limit_idle_transaction
SELECT set_config('idle_in_transaction_session_timeout', $1, true);

-- name: reset_session
-- DISCARD ALL, less the prepared statements that the driver counts on.
CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; UNLISTEN *; SELECT pg_advisory_unlock_all(); DISCARD TEMP;

-- name: lock_setup
SELECT pg_advisory_xact_lock(hashtext('enrich.setup'));

-- name: find_schema
-- From the catalog itself: to_regclass can answer from a cache that predates the lock we just waited for.
SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'enrich') AS has_schema,
       EXISTS (SELECT FROM pg_tables WHERE schemaname = 'enrich' AND tablename = 'migrations') AS has_migrations;

-- name: create_migrations
CREATE TABLE enrich.migrations (number integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());

-- name: last_migration
SELECT coalesce(max(number), 0) FROM enrich.migrations;

-- name: record_migration
INSERT INTO enrich.migrations (number) VALUES ($1);

-- name: find_view
-- $1 task, $2 its view's name.
SELECT (SELECT view_sql FROM enrich.tasks WHERE name = $1) AS view_sql,
       EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
               WHERE n.nspname = 'enrich' AND c.relname = $2::text) AS name_in_use;

-- name: view_grants
-- Statements that give a recreated view its readers back.
SELECT format('GRANT %s ON enrich.%I TO %s', acl.privilege_type, c.relname,
              CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
FROM pg_class c, aclexplode(c.relacl) acl
WHERE c.relnamespace = 'enrich'::regnamespace AND c.relname = $1::text;

-- name: find_other_key
-- The key that task $1's rows were recorded under, if it is not $2.
SELECT source ->> 'key' FROM enrich.tasks
WHERE name = $1 AND source -> 'key' <> to_jsonb($2::text[]) AND EXISTS (SELECT FROM enrich.task_state WHERE task = $1);

-- name: find_default_model
-- The runners decide it. Another process's setting $2 counts only while none of them is live.
SELECT coalesce(
    (SELECT settings ->> 'llm_model' FROM enrich.replicas
     WHERE role = 'runner' AND $1 = ANY (tasks) AND seen_at > now() - make_interval(secs => lease_s / 3)
     ORDER BY started_at DESC LIMIT 1),
    $2, (SELECT default_model FROM enrich.tasks WHERE name = $1));

-- name: register_task
-- A changed source starts its sweep afresh, and a new version is not judged by the old one's answers.
WITH forgotten AS (
    DELETE FROM enrich.recent_answers
    WHERE task = $1 AND (SELECT version FROM enrich.tasks WHERE name = $1) IS DISTINCT FROM $3
)
INSERT INTO enrich.tasks AS t (name, lane, version, source, view_sql, lane_rules, pool, keep_s, after, default_model)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
ON CONFLICT (name) DO UPDATE
SET lane = $2, version = $3, source = $4, view_sql = $5, lane_rules = $6, pool = $7, keep_s = $8, after = $9,
    default_model = $10,
    sweep_cursor = CASE WHEN t.source = excluded.source THEN t.sweep_cursor END,
    swept_at = CASE WHEN t.source = excluded.source THEN t.swept_at END;

-- name: registered_tasks
SELECT name, lane, version, source, after, cancelled, sweep_problem FROM enrich.tasks ORDER BY name;
