-- name: search_text
-- Nodes with all the words of $1, or with any of them if $5, in graph $2 and of kind $3 where those are given.
-- A title that is the very query comes first. A chunk stands for its document, and the best chunk gives the excerpt.
WITH asked AS NOT MATERIALIZED (
    SELECT CASE WHEN $5 THEN replace(plainto_tsquery('english', enrich.kg_fold($1))::text, ' & ', ' | ')::tsquery
                -- Postgres would take the dash of "Title - subtitle" to exclude the next word.
                ELSE websearch_to_tsquery('english', regexp_replace(enrich.kg_fold($1), '-+\s', ' ', 'g')) END AS query
), best AS (
    SELECT DISTINCT ON (split_part(graph, '#', 1), shown) shard, graph, id, shown,
           max(score) OVER (PARTITION BY graph, shown) AS score
    FROM (SELECT shard, graph, id, kind, CASE kind WHEN 'chunk' THEN owner ELSE id END AS shown,
                 ts_rank(words, query, 1) + (lower(title) = lower($1))::integer AS score
          FROM enrich.kg_nodes, asked
          WHERE words @@ query AND ($2::text IS NULL OR split_part(graph, '#', 1) = $2)
            AND ($3::text IS NULL OR kind IN ($3, 'chunk'))) found
    ORDER BY split_part(graph, '#', 1), shown, kind = 'chunk' DESC, found.score DESC
), top AS (
    SELECT best.*, n.kind, n.title, n.properties FROM (SELECT * FROM best ORDER BY score DESC, shown) best, LATERAL (
        SELECT kind, title, properties FROM enrich.kg_nodes
        WHERE shard = best.shard AND graph = best.graph AND id = best.shown AND kind = coalesce($3, kind) LIMIT 1) n
    ORDER BY score DESC, shown LIMIT $4
)
SELECT split_part(graph, '#', 1) AS graph, shown AS id, kind, title, properties, score, (
    SELECT ts_headline('english', left(text, 50000), query, 'StartSel="", StopSel="", MinWords=25, MaxWords=50')
    FROM enrich.kg_nodes, asked WHERE shard = top.shard AND graph = top.graph AND id = top.id) AS excerpt
FROM top ORDER BY score DESC, shown;

-- name: search_meaning
-- The same by cosine similarity to the vector $1 of model $5. Exact: it reads every vector in scope.
WITH best AS (
    SELECT DISTINCT ON (split_part(graph, '#', 1), shown) * FROM (
        SELECT shard, graph, id, CASE kind WHEN 'chunk' THEN owner ELSE id END AS shown,
               1 - (embedding::vector <=> (SELECT $1::real[]::vector)) AS score
        FROM enrich.kg_nodes
        WHERE embed_model = $5 AND cardinality(embedding) = cardinality($1::real[])
          AND ($2::text IS NULL OR split_part(graph, '#', 1) = $2) AND ($3::text IS NULL OR kind IN ($3, 'chunk'))
        OFFSET 0
    ) found WHERE score <> 'NaN' ORDER BY split_part(graph, '#', 1), shown, score DESC
), top AS (
    SELECT best.*, n.kind, n.title, n.properties FROM (SELECT * FROM best ORDER BY score DESC, shown) best, LATERAL (
        SELECT kind, title, properties FROM enrich.kg_nodes
        WHERE shard = best.shard AND graph = best.graph AND id = best.shown AND kind = coalesce($3, kind) LIMIT 1) n
    ORDER BY score DESC, shown LIMIT $4
)
SELECT split_part(graph, '#', 1) AS graph, shown AS id, kind, title, properties, score, (
    SELECT left(text, 400) FROM enrich.kg_nodes WHERE shard = top.shard AND graph = top.graph AND id = top.id) AS excerpt
FROM top ORDER BY score DESC, shown;

-- name: find_node
SELECT id FROM enrich.kg_nodes
WHERE id = ANY ($1::text[]) AND ($2::text IS NULL OR split_part(graph, '#', 1) = $2) ORDER BY id = $1[1] DESC LIMIT 1;

-- name: list_neighbours
-- The score is the number of nodes that state the edge.
WITH edges AS (
    SELECT split_part(graph, '#', 1) AS graph, id, relation, direction, count(DISTINCT owner) AS score FROM (
        SELECT graph, target AS id, relation, 'out' AS direction, owner FROM enrich.kg_edges WHERE source = $1
        UNION ALL
        SELECT graph, source, relation, 'in', owner FROM enrich.kg_edges WHERE target = $1
    ) e WHERE $2::text IS NULL OR split_part(graph, '#', 1) = $2
    GROUP BY 1, 2, 3, 4 ORDER BY score DESC, direction DESC, id, relation
)
SELECT edges.*, n.kind, n.title, n.properties, left(n.text, 200) AS excerpt FROM edges, LATERAL (
    SELECT kind, title, properties, text FROM enrich.kg_nodes
    WHERE id = edges.id AND split_part(graph, '#', 1) = edges.graph AND kind = coalesce($3, kind) LIMIT 1) n
ORDER BY score DESC, direction DESC, id, relation LIMIT $4;
