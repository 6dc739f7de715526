-- name: limit_idle_transaction
SELECT set_config('idle_in_transaction_session_timeout', $1, true);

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

-- name: register_task
-- A changed source starts its sweep afresh.
INSERT INTO enrich.tasks AS t (name, lane, version, source, view_sql, lane_rules, pool, keep_s)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
ON CONFLICT (name) DO UPDATE
SET lane = excluded.lane, version = excluded.version, source = excluded.source, view_sql = excluded.view_sql,
    lane_rules = excluded.lane_rules, pool = excluded.pool, keep_s = excluded.keep_s,
    sweep_cursor = CASE WHEN t.source = excluded.source THEN t.sweep_cursor END,
    swept_at = CASE WHEN t.source = excluded.source THEN t.swept_at END;

-- name: registered_tasks
SELECT name, lane, source FROM enrich.tasks ORDER BY name;

-- name: set_paused
UPDATE enrich.tasks SET paused = $2 WHERE name = $1 RETURNING pg_notify('enrich_fleet', '');

-- name: set_cap
UPDATE enrich.pool SET cap_override = $1 RETURNING pg_notify('enrich_fleet', '');
