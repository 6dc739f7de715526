-- Statements on a user's table. Source fills in each {placeholder} with quoted names.
-- Our own names start with enrich_, so that the task's filter sees only the table's.

-- name: find_table
-- The exact spelling wins; failing that, the name is read as SQL would read it. A bare name never means one of ours,
-- though a role named enrich has our schema first on its search path.
SELECT c.oid, format('%I.%I', n.nspname, c.relname) AS name
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, unnest($1::text[]) WITH ORDINALITY AS tried(name, place)
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f')
  AND (n.nspname || '.' || c.relname = tried.name
       OR (c.relname = tried.name AND n.nspname <> 'enrich' AND n.nspname = ANY (current_schemas(false))))
ORDER BY tried.place, array_position(current_schemas(false), n.nspname) LIMIT 1;

-- name: list_tables
SELECT oid::regclass::text FROM pg_class
WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
  AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'enrich');

-- name: describe_columns
-- Types without their length or scale: a cast to varchar(3) would quietly turn one key into another.
SELECT a.attname::text AS name, format_type(base.oid, -1) AS type, a.attnotnull AS required,
       base.typnamespace = 'pg_catalog'::regnamespace AS built_in
FROM pg_attribute a
JOIN pg_type own ON own.oid = a.atttypid
JOIN pg_type base ON base.oid = CASE own.typtype WHEN 'd' THEN own.typbasetype ELSE own.oid END
WHERE a.attrelid = $1 AND a.attnum > 0 AND NOT a.attisdropped;

-- name: has_unique_index
SELECT EXISTS (
    SELECT FROM pg_index i
    WHERE i.indrelid = $1 AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
      AND ARRAY(SELECT attname::text FROM pg_attribute
                WHERE attrelid = $1 AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])) <@ $2::text[])
-- An index does not cover the rows of tables that inherit from this one.
AND NOT EXISTS (SELECT FROM pg_class WHERE oid = $1 AND relkind = 'r' AND relhassubclass);

-- name: source_repeated_key
SELECT {target_key} FROM {table} WHERE {eligible} GROUP BY {key} HAVING count(*) > 1 LIMIT 1;

-- name: source_null_key
SELECT true FROM {table} WHERE {eligible} AND NOT {has_key} LIMIT 1;

-- name: source_count
SELECT count(*) FROM (SELECT FROM {table} WHERE {eligible} LIMIT $1) enrich_some;

-- name: source_plan
EXPLAIN (FORMAT JSON) SELECT FROM {table} WHERE {eligible};

-- name: source_first_keys
SELECT {target_key} FROM {table} WHERE {has_key} AND {eligible} ORDER BY {key} LIMIT $1;

-- name: source_matching
-- Source.matching puts in enrich_view and the condition. A name is the table's column first, and then the view's.
SELECT enrich_key FROM unnest($1::text[]) WITH ORDINALITY AS enrich_asked(enrich_key, enrich_place)
LEFT JOIN LATERAL (SELECT * FROM enrich.enrich_view WHERE target_key = enrich_key COLLATE "C" LIMIT 1) enrich_view ON true
WHERE (SELECT true FROM {table} WHERE ({key}) = ({asked}) AND enrich_condition LIMIT 1)
ORDER BY enrich_place;

-- name: source_look_up
-- Each key as the table spells it, and the hash of its input. No hash means no eligible row.
SELECT enrich_key, CASE WHEN {has_key} THEN {target_key} ELSE {asked_key} END,
       CASE WHEN {has_key} THEN substr(sha256({input}), 1, 16) END
FROM unnest($1::text[]) AS enrich_asked(enrich_key)
LEFT JOIN {table} ON ({key}) = ({asked}) AND {eligible};

-- name: source_read
-- OFFSET 0 keeps the input from being built once for each use.
SELECT enrich_key, substr(sha256(enrich_input), 1, 16), length(enrich_input), {values}
FROM unnest($1::text[]) AS enrich_asked(enrich_key)
JOIN {table} ON ({key}) = ({asked}) AND {eligible},
LATERAL (SELECT {input} AS enrich_input OFFSET 0) enrich_built;

-- name: source_page
-- The next $3 rows after key $2, eligible or not, so that a narrow filter cannot make a page unbounded.
-- Returns those that the ledger of task $1 lacks, has finished on other input, or wrongly holds for gone. For a task
-- that comes after another, that one's result is input too.
WITH enrich_page AS MATERIALIZED (
    SELECT {target_key} AS target_key, CASE WHEN {eligible} THEN substr(sha256({input}), 1, 16) END AS input_hash,
           row_number() OVER (ORDER BY {key}) AS place
    FROM {table}
    WHERE {has_key} AND ($2::text IS NULL OR ({key}) > ({cursor}))
    ORDER BY {key} LIMIT $3
), enrich_earlier AS (
    SELECT after[1] FROM enrich.tasks WHERE name = $1
), enrich_compared AS (
    SELECT p.*, octet_length(p.target_key) > $4 AS too_long,
           s.state IS NULL OR s.gone
               OR (s.state IN ('done', 'skipped', 'dead') AND s.input_hash IS DISTINCT FROM p.input_hash)
               OR (s.state IN ('done', 'skipped', 'dead') AND s.after_mark IS NOT NULL
                   AND enrich.result_changed((SELECT * FROM enrich_earlier), p.target_key, s.after_mark))
               OR (s.due_at = 'infinity' AND enrich.result_mark((SELECT * FROM enrich_earlier), p.target_key) IS NOT NULL)
               AS changed
    FROM enrich_page p
    LEFT JOIN LATERAL (
        SELECT * FROM enrich.task_state WHERE task = $1 AND target_key = p.target_key COLLATE "C" LIMIT 1
    ) s ON true
    WHERE p.input_hash IS NOT NULL
)
SELECT (SELECT count(*) FROM enrich_page) AS rows,
       (SELECT target_key FROM enrich_page ORDER BY place DESC LIMIT 1) AS last_key,
       count(*) FILTER (WHERE NOT too_long) AS eligible,
       count(*) FILTER (WHERE too_long) AS too_long,
       array_agg(target_key ORDER BY place) FILTER (WHERE changed AND NOT too_long) AS keys,
       array_agg(input_hash ORDER BY place) FILTER (WHERE changed AND NOT too_long) AS hashes
FROM enrich_compared;
