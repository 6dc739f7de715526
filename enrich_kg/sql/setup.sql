-- name: create_migrations
CREATE TABLE IF NOT EXISTS enrich.kg_migrations (number integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());

-- name: last_migration
SELECT coalesce(max(number), 0) FROM enrich.kg_migrations;

-- name: record_migration
INSERT INTO enrich.kg_migrations (number) VALUES ($1);

-- name: count_shards
-- From the catalog, so that asking in a database without a graph is no error in its log.
SELECT count(*) FROM pg_inherits WHERE inhparent = to_regclass('enrich.kg_nodes');

-- name: has_data
SELECT EXISTS (SELECT FROM enrich.kg_nodes) OR EXISTS (SELECT FROM enrich.kg_edges);

-- name: keep_writers_out
LOCK enrich.kg_shards IN EXCLUSIVE MODE;

-- name: make_shards
SELECT enrich.kg_make_shards($1);

-- name: find_pgvector
SELECT to_regtype('vector') IS NOT NULL AS usable,
       EXISTS (SELECT FROM pg_available_extensions WHERE name = 'vector') AS available,
       (SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector') AS schema;

-- name: create_pgvector
CREATE EXTENSION vector;

-- name: register_sources
INSERT INTO enrich.kg_sources (name) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING;
