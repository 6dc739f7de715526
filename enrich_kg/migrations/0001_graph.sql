-- One row per shard. A writer locks its row, so a shard has one writer at a time across the fleet.
CREATE TABLE enrich.kg_shards (
    shard smallint PRIMARY KEY,
    shards smallint NOT NULL CHECK (shard < shards)
);

-- Text as search sees it: without accents, and with paths and dotted names split into words. Chinese and Japanese
-- have no spaces to split at, so each of their characters is a word.
CREATE FUNCTION enrich.kg_fold(words text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT replace(replace(
        CASE WHEN octet_length(words) = length(words) THEN words
             ELSE regexp_replace(regexp_replace(normalize(words, NFKD), '[\u0300-\u036f]', '', 'g'),
                                 '[\u3040-\u30ff\u3400-\u9fff]', ' \& ', 'g') END, '/', ' '), '.', ' ')
$$;

-- Every index begins with an id, so that no plan can take a graph's name for a narrow condition.
CREATE TABLE enrich.kg_nodes (
    shard smallint NOT NULL,
    graph text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    kind text NOT NULL,
    title text NOT NULL,
    text text NOT NULL,
    properties jsonb NOT NULL,
    hash text NOT NULL,
    -- The node whose content produced this one.
    owner text COLLATE "C",
    -- It belongs to nobody, and goes with its last edge.
    shared boolean NOT NULL,
    -- The task that has yet to finish with it.
    pending text,
    -- The page of a drain that wrote it.
    written_by text,
    -- An array, so that the table needs no extension. NULL model: it takes no vector. Empty: it has none yet.
    embedding real[],
    embed_model text,
    written_at timestamptz NOT NULL DEFAULT now(),
    words tsvector GENERATED ALWAYS AS (
        setweight(to_tsvector('english', enrich.kg_fold(left(title, 1000))), 'A')
        || to_tsvector('english', enrich.kg_fold(left(text, 50000)))) STORED,
    PRIMARY KEY (id, graph, shard),
    CHECK ((embedding IS NOT NULL) = (coalesce(embed_model, '') <> ''))
) PARTITION BY LIST (shard);
CREATE INDEX kg_nodes_by_owner ON enrich.kg_nodes (owner) WHERE owner IS NOT NULL;
CREATE INDEX kg_nodes_by_words ON enrich.kg_nodes USING gin (words);

-- Two documents that state the same relation have an edge each, so that either can be replaced alone.
CREATE TABLE enrich.kg_edges (
    shard smallint NOT NULL,
    graph text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    relation text COLLATE "C" NOT NULL,
    target text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    PRIMARY KEY (source, relation, target, owner, graph, shard)
) PARTITION BY LIST (shard);
CREATE INDEX kg_edges_by_target ON enrich.kg_edges (target);
CREATE INDEX kg_edges_by_owner ON enrich.kg_edges (owner);

-- Other keys by which a node is recognised, such as its URL.
CREATE TABLE enrich.kg_aliases (
    shard smallint NOT NULL,
    graph text COLLATE "C" NOT NULL,
    alias text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    PRIMARY KEY (alias, id, graph, shard)
) PARTITION BY LIST (shard);
CREATE INDEX kg_aliases_by_node ON enrich.kg_aliases (id);

CREATE TABLE enrich.kg_sources (
    name text PRIMARY KEY,
    -- The last checkpoint of the last completed sync.
    watermark jsonb,
    watermark_at timestamptz
);

-- "failed" is not stored: it is a draining drain whose page job is dead, and ends when that job is replayed.
CREATE TABLE enrich.kg_drains (
    id text PRIMARY KEY,
    source text NOT NULL REFERENCES enrich.kg_sources,
    mode text NOT NULL CHECK (mode IN ('full', 'delta')),
    status text NOT NULL DEFAULT 'draining' CHECK (status IN ('draining', 'completed', 'stopped_backstop', 'cancelled')),
    page_size integer NOT NULL CHECK (page_size > 0),
    page_limit integer NOT NULL,
    pages_done integer NOT NULL DEFAULT 0,
    checkpoint jsonb,
    old_watermark jsonb,
    counts jsonb NOT NULL DEFAULT '{}',
    started_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    CHECK ((status = 'draining') = (finished_at IS NULL))
);
CREATE UNIQUE INDEX kg_drains_one_open ON enrich.kg_drains (source) WHERE status IN ('draining', 'stopped_backstop');

CREATE FUNCTION enrich.kg_make_shards(wanted integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    parent text;
    n integer;
BEGIN
    FOREACH parent IN ARRAY ARRAY['kg_nodes', 'kg_edges', 'kg_aliases'] LOOP
        FOR n IN SELECT shard FROM enrich.kg_shards LOOP
            EXECUTE format('DROP TABLE enrich.%I', parent || '_' || n);
        END LOOP;
        FOR n IN 0 .. wanted - 1 LOOP
            EXECUTE format('CREATE TABLE enrich.%I PARTITION OF enrich.%I FOR VALUES IN (%s)', parent || '_' || n, parent, n);
        END LOOP;
    END LOOP;
    DELETE FROM enrich.kg_shards;
    INSERT INTO enrich.kg_shards SELECT generate_series(0, wanted - 1), wanted;
END $$;

-- One batch for graph g, on shard s of k. It is one statement, so a frozen caller cannot keep the shard.
-- Returns how many nodes it wrote, or NULL, having changed nothing, if an expected node has changed.
CREATE FUNCTION enrich.kg_write(g text, s smallint, k integer, run text, batch jsonb) RETURNS integer
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan SET jit = off SET enable_seqscan = off AS $$
DECLARE
    nodes jsonb := batch -> 'nodes';
    ids text[] := ARRAY(SELECT jsonb_array_elements_text(batch -> 'ids'));
    stale text[] := ARRAY(SELECT jsonb_array_elements_text(batch -> 'remove'));
    done text[] := ARRAY(SELECT jsonb_array_elements_text(batch -> 'done'));
    kept text[];
    loose text[];
    deleted text[];
    written integer;
    wanted record;
BEGIN
    PERFORM FROM enrich.kg_shards WHERE shard = s AND shards = k FOR UPDATE;
    IF NOT FOUND THEN
        RAISE serialization_failure USING MESSAGE = 'KG_SHARDS was changed during this write';
    END IF;
    FOR wanted IN SELECT * FROM jsonb_each_text(batch -> 'expect') LOOP
        PERFORM FROM enrich.kg_nodes WHERE shard = s AND graph = g AND id = wanted.key AND hash = wanted.value;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
    END LOOP;

    stale := stale || ARRAY(
        SELECT n.id FROM jsonb_to_recordset(nodes) AS i(id text, kind text, hash text), LATERAL (
            SELECT id, kind, hash FROM enrich.kg_nodes WHERE shard = s AND graph = g AND id = i.id COLLATE "C" LIMIT 1
        ) n WHERE (n.hash, n.kind) <> (i.hash, i.kind));
    IF cardinality(stale) > 0 THEN
        WITH gone AS (
            DELETE FROM enrich.kg_edges WHERE shard = s AND graph = g AND owner = ANY (stale) RETURNING source, target
        ) SELECT ARRAY(SELECT source FROM gone UNION SELECT target FROM gone) INTO loose;
        WITH gone AS (
            DELETE FROM enrich.kg_nodes WHERE shard = s AND graph = g AND (id = ANY (stale) OR owner = ANY (stale))
            RETURNING id
        ) SELECT ARRAY(SELECT id FROM gone) INTO deleted;
        DELETE FROM enrich.kg_aliases WHERE shard = s AND graph = g AND id = ANY (deleted);
    END IF;

    kept := ARRAY(SELECT id FROM enrich.kg_nodes WHERE shard = s AND graph = g AND id = ANY (ids));
    WITH new AS (
        SELECT * FROM jsonb_to_recordset(nodes) AS i(
            id text, kind text, title text, text text, properties jsonb, hash text, owner text, shared boolean,
            pending text, embedding real[], embed_model text, aliases text[])
        WHERE id <> ALL (kept)
    ), aliased AS (
        INSERT INTO enrich.kg_aliases SELECT s, g, unnest(aliases), id FROM new ON CONFLICT DO NOTHING
    )
    INSERT INTO enrich.kg_nodes
        (shard, graph, id, kind, title, text, properties, hash, owner, shared, pending, written_by, embedding, embed_model)
    SELECT s, g, id, kind, title, text, properties, hash, owner, shared, pending, run, embedding, embed_model FROM new;
    GET DIAGNOSTICS written = ROW_COUNT;

    IF batch -> 'edges' <> '[]' THEN
        INSERT INTO enrich.kg_edges
        SELECT s, g, e ->> 0, e ->> 1, e ->> 2, e ->> 3 FROM jsonb_array_elements(batch -> 'edges') e
        ON CONFLICT DO NOTHING;
    END IF;
    IF cardinality(loose) > 0 THEN
        DELETE FROM enrich.kg_nodes n WHERE shard = s AND graph = g AND id = ANY (loose) AND shared
            AND (SELECT 1 FROM enrich.kg_edges WHERE shard = s AND graph = g AND source = n.id LIMIT 1) IS NULL
            AND (SELECT 1 FROM enrich.kg_edges WHERE shard = s AND graph = g AND target = n.id LIMIT 1) IS NULL;
    END IF;
    FOR wanted IN SELECT * FROM jsonb_to_recordset(batch -> 'vectors') AS v(id text, hash text, model text, vector real[]) LOOP
        UPDATE enrich.kg_nodes SET embedding = wanted.vector, embed_model = wanted.model
        WHERE shard = s AND graph = g AND id = wanted.id AND hash = wanted.hash;
    END LOOP;
    IF cardinality(done) > 0 THEN
        UPDATE enrich.kg_nodes SET pending = NULL WHERE shard = s AND graph = g AND id = ANY (done) AND pending IS NOT NULL;
    END IF;

    -- In the same commit, so that no node waits for a job that was never asked for. A job that is running on the old
    -- content runs again only if its payload differs, hence the time.
    PERFORM enrich.enqueue_many(pending, array_agg(split_part(g, '#', 1) || ' ' || id), (batch ->> 'priority')::integer,
                                jsonb_build_object('written_at', clock_timestamp()))
    FROM enrich.kg_nodes WHERE shard = s AND graph = g AND id = ANY (ids) AND pending IS NOT NULL GROUP BY pending;
    RETURN written;
END $$;
