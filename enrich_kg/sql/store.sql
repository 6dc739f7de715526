-- name: find_keys
-- The nodes of graph $1, in any of its parts, that have one of the keys $2 as id or alias. The best match comes last.
-- A node that page $3 wrote in an earlier run has no hash, so that the page counts it again as its own.
SELECT key, graph, id, kind, title, CASE WHEN written_by = $3 THEN NULL ELSE hash END AS hash, properties, pending
FROM (
    SELECT id AS key, graph, id, kind, title, hash, properties, pending, written_by FROM enrich.kg_nodes
    WHERE id = ANY ($2::text[]) AND split_part(graph, '#', 1) = $1
    UNION ALL
    SELECT a.alias, n.* FROM enrich.kg_aliases a, LATERAL (
        SELECT graph, id, kind, title, hash, properties, pending, written_by FROM enrich.kg_nodes
        WHERE shard = a.shard AND graph = a.graph AND id = a.id LIMIT 1) n
    WHERE a.alias = ANY ($2::text[]) AND split_part(a.graph, '#', 1) = $1
) found ORDER BY key = id, kind <> 'stub', id;

-- name: read_nodes
SELECT graph, id, kind, title, hash, properties, pending, text FROM enrich.kg_nodes
WHERE id = ANY ($2::text[]) AND split_part(graph, '#', 1) = $1;

-- name: write_batch
SELECT enrich.kg_write($1, $2, $3, $4, $5);

-- name: list_hashes
SELECT id, hash FROM enrich.kg_nodes WHERE shard = $2 AND graph = $1 AND kind = $3;

-- name: find_missing_vectors
-- Up to $4 nodes after ($2, $3) that take a vector and have none from model $1.
SELECT graph, id, hash, title, left(text, $5) AS text FROM enrich.kg_nodes
WHERE embed_model <> $1 AND (id, graph) > ($2, $3) ORDER BY id, graph LIMIT $4;

-- name: count_nodes
SELECT split_part(graph, '#', 1) AS graph, kind, count(DISTINCT id) AS nodes, count(pending) AS pending,
       array_agg(DISTINCT shard) AS shards
FROM enrich.kg_nodes GROUP BY 1, 2 ORDER BY 1, 2;

-- name: now
SELECT clock_timestamp();

-- name: read_job
-- The job of task $1 with key $2, if a run of it began after $3.
SELECT s.state, s.error, r.result FROM enrich.task_state s
LEFT JOIN enrich.results r ON r.task = s.task AND r.target_key = s.target_key AND s.state = 'done'
WHERE s.task = $1 AND s.target_key = $2 AND s.started_at >= $3;
