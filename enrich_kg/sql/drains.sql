-- name: list_sources
SELECT name, watermark, watermark_at FROM enrich.kg_sources ORDER BY name;

-- name: read_watermark
SELECT (SELECT watermark FROM enrich.kg_sources WHERE name = $1);

-- name: lock_source
-- Whoever starts a drain holds this, so that two at once get the same one.
SELECT watermark FROM enrich.kg_sources WHERE name = $1 FOR NO KEY UPDATE;

-- name: move_watermark
-- Only from $2, where this sync found it. If another sync has moved it since, that one may have seen more.
UPDATE enrich.kg_sources SET watermark = $3, watermark_at = now()
WHERE name = $1 AND watermark IS NOT DISTINCT FROM $2::jsonb AND $3::jsonb IS NOT NULL AND watermark IS DISTINCT FROM $3;

-- name: read_drains
-- Drain $1, or the latest of source $2, or the latest of each source. It has stopped if its next page is neither an
-- open job nor asked for in the inbox. That holds also once the job has been pruned.
SELECT d.id AS drain_id, source, mode, page_size, pages_done, counts, d.started_at, updated_at,
       CASE WHEN stopped THEN 'failed' ELSE status END AS status,
       CASE WHEN stopped THEN greatest(job.finished_at, updated_at) ELSE d.finished_at END AS finished_at,
       CASE WHEN stopped OR job.state = 'failed' THEN coalesce(job.error, 'its page job was cancelled') END AS error
FROM (SELECT DISTINCT ON (source) * FROM enrich.kg_drains
      WHERE id = coalesce($1, id) AND source = coalesce($2, source) ORDER BY source, started_at DESC) d
LEFT JOIN enrich.task_state job ON status = 'draining' AND job.task = 'connector_drain'
    AND job.target_key = (d.id || '/' || pages_done + 1) COLLATE "C",
LATERAL (SELECT status = 'draining' AND (job.state IN ('pending', 'queued', 'running', 'failed')) IS NOT TRUE
    AND NOT EXISTS (SELECT FROM enrich.inbox WHERE task = 'connector_drain' AND target_key = d.id || '/' || pages_done + 1)
    AS stopped) s;

-- name: count_page_jobs
-- In byte order, '0' follows '/'.
SELECT state, count(*) FROM enrich.task_state
WHERE task = 'connector_drain' AND target_key > $1 || '/' AND target_key < $1 || '0' GROUP BY state ORDER BY state;

-- name: add_drain
INSERT INTO enrich.kg_drains (id, source, mode, page_size, page_limit, checkpoint, old_watermark, started_at)
VALUES ($1, $2, $3, $4, $5, $6, $7, clock_timestamp());

-- name: cancel_drain
UPDATE enrich.kg_drains SET status = 'cancelled', updated_at = now(), finished_at = now()
WHERE id = $1 AND status IN ('draining', 'stopped_backstop');

-- name: resume_drain
UPDATE enrich.kg_drains
SET status = 'draining', updated_at = now(), finished_at = NULL,
    page_limit = CASE status WHEN 'stopped_backstop' THEN pages_done + $2 ELSE page_limit END
WHERE id = $1 AND status IN ('draining', 'stopped_backstop') RETURNING pages_done;

-- name: read_page
-- Nothing, unless page $2 is the one that drain $1 waits for.
SELECT source, mode, page_size, checkpoint, old_watermark, counts FROM enrich.kg_drains
WHERE id = $1 AND status = 'draining' AND pages_done = $2 - 1;

-- name: finish_page
-- The same condition, so of two runs of one page only one counts and continues the chain.
UPDATE enrich.kg_drains
SET pages_done = $2, checkpoint = $3, counts = $4, updated_at = now(),
    status = CASE WHEN NOT $5 THEN 'completed' WHEN $2 >= page_limit THEN 'stopped_backstop' ELSE status END,
    finished_at = CASE WHEN NOT $5 OR $2 >= page_limit THEN now() END
WHERE id = $1 AND status = 'draining' AND pages_done = $2 - 1 RETURNING status;
