-- name: describe_database
SELECT current_user AS role, current_database() AS name, current_setting('server_version') AS version,
       pg_is_in_recovery() OR current_setting('transaction_read_only')::boolean AS read_only,
       has_database_privilege(current_database(), 'CREATE') AS may_create_schema,
       (SELECT has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE')
        FROM pg_namespace WHERE nspname = 'enrich') AS may_use_schema,
       ARRAY(SELECT c.relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
             WHERE n.nspname = 'enrich' AND c.relkind IN ('r', 'p') AND NOT (
                 SELECT bool_and(has_table_privilege(c.oid, privilege))
                 FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege)
             ORDER BY 1) AS denied_tables,
       current_setting('max_connections')::integer AS max_connections,
       (SELECT sum(numbackends) FROM pg_stat_database) AS connections;

-- name: audit_ledger
-- Rows of task $1 that nothing has moved for $2 seconds, though something should have.
SELECT (SELECT count(*) FROM enrich.task_state
        WHERE task = $1 AND priority IN (0, 1, 2, 3) AND due_at < now() - make_interval(secs => $2)) AS unpublished,
       (SELECT count(*) FROM enrich.task_state s WHERE task = $1 AND state = 'running'
          AND NOT EXISTS (SELECT FROM enrich.replicas
                          WHERE id = s.replica AND seen_at > now() - make_interval(secs => lease_s))) AS orphaned;

-- name: count_covered
SELECT count(*) AS known, count(*) FILTER (WHERE state = 'done') AS done,
       count(*) FILTER (WHERE state = 'skipped') AS skipped, count(*) FILTER (WHERE state = 'dead') AS dead,
       count(*) FILTER (WHERE state = 'cancelled') AS cancelled
FROM enrich.task_state WHERE task = $1 AND NOT gone;
