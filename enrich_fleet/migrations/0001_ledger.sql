-- What each service's app declared, so that commands work without the app.
CREATE TABLE enrich.tasks (
    name text PRIMARY KEY CHECK (name ~ '^[a-z0-9_-]{1,48}$'),
    lane text NOT NULL,
    lane_rules jsonb NOT NULL,
    pool text,
    keep_s double precision,
    version text,
    -- The LLM_MODEL that is part of the version, for a process that has none set.
    default_model text,
    source jsonb,
    -- The tasks that it comes after, the nearest first.
    after text[] NOT NULL DEFAULT '{}',
    view_sql text,
    paused_by text CHECK (paused_by IN ('operator', 'budget', 'invalid answers')),
    token_budget bigint,
    tokens_spent bigint NOT NULL DEFAULT 0,
    -- Its sweep is stopped, and until this time runners keep off it.
    cancelled boolean NOT NULL DEFAULT false,
    cancelling_until timestamptz,
    -- The last key of an unfinished pass over the source, and the end of the last finished one.
    sweep_cursor text,
    swept_at timestamptz,
    source_rows bigint,
    sweep_problem text
);

-- The ledger, and the outbox: a row with a due_at is owed a message at that time.
-- That is infinity while it waits for the task that its own comes after.
CREATE TABLE enrich.task_state (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    task text COLLATE "C" NOT NULL,
    target_key text COLLATE "C" NOT NULL,
    state text NOT NULL DEFAULT 'pending',
    attempts integer NOT NULL DEFAULT 0,
    error text,
    cause text,
    priority smallint NOT NULL DEFAULT 2,
    trigger text NOT NULL DEFAULT 'manual',
    -- The schedule whose tick it is.
    schedule text,
    payload jsonb,
    input_hash bytea,
    -- The version that it was last done with, and the result_mark of the earlier task that it was last given.
    version text,
    after_mark text,
    -- The source row was deleted, or no longer passes the task's filter.
    gone boolean NOT NULL DEFAULT false,
    -- It was enqueued while running, so the input is looked at again afterwards.
    again boolean NOT NULL DEFAULT false,
    -- It was cancelled while running, so it is not tried again.
    cancelling boolean NOT NULL DEFAULT false,
    replays integer NOT NULL DEFAULT 0,
    pool_errors integer NOT NULL DEFAULT 0,
    crashes integer NOT NULL DEFAULT 0,
    crashed_server boolean NOT NULL DEFAULT false,
    -- Set while a suspect runs alone: the state it earns if its replica dies too.
    on_crash text,
    replica uuid,
    fence bigint,
    due_at timestamptz DEFAULT now(),
    queued_at timestamptz,
    started_at timestamptz,
    finished_at timestamptz,
    UNIQUE (task, target_key),
    CONSTRAINT state_is_complete CHECK (CASE state
        WHEN 'pending' THEN due_at IS NOT NULL
        WHEN 'queued' THEN due_at IS NULL AND queued_at IS NOT NULL
        WHEN 'running' THEN due_at IS NULL AND replica IS NOT NULL AND started_at IS NOT NULL
        WHEN 'done' THEN due_at IS NULL AND finished_at IS NOT NULL
        WHEN 'skipped' THEN due_at IS NULL AND finished_at IS NOT NULL AND error IS NOT NULL
        WHEN 'failed' THEN due_at IS NOT NULL AND cause IS NOT NULL
        WHEN 'dead' THEN finished_at IS NOT NULL AND cause IS NOT NULL
        WHEN 'cancelled' THEN due_at IS NULL
        ELSE false END),
    CONSTRAINT only_running_is_fenced CHECK ((state = 'running') = (fence IS NOT NULL)),
    CONSTRAINT priority_is_known CHECK (priority BETWEEN 0 AND 3)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000);

CREATE INDEX task_state_due ON enrich.task_state (task, priority, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX task_state_queued ON enrich.task_state (task, queued_at) WHERE state = 'queued';
CREATE INDEX task_state_running ON enrich.task_state (replica) WHERE state = 'running';
CREATE INDEX task_state_dead ON enrich.task_state (task, id) WHERE state = 'dead';
CREATE INDEX task_state_gone ON enrich.task_state (task, target_key) WHERE gone;
CREATE INDEX task_state_ticks ON enrich.task_state (schedule)
    WHERE schedule IS NOT NULL AND state IN ('pending', 'queued', 'running', 'failed');

CREATE TABLE enrich.results (
    task text COLLATE "C" NOT NULL,
    target_key text COLLATE "C" NOT NULL,
    result jsonb,
    input_hash bytea,
    version text,
    model text,
    -- NULL when the server reported no usage.
    prompt_tokens bigint,
    completion_tokens bigint,
    -- A later input of this row was skipped or died, so the answer no longer describes it.
    withdrawn boolean NOT NULL DEFAULT false,
    enriched_at timestamptz NOT NULL DEFAULT now(),
    -- The key in the types that most keys have. With their indexes, a join to a task's view finds a row without a scan.
    key_number bigint GENERATED ALWAYS AS (CASE WHEN target_key ~ '^-?[0-9]{1,19}$' THEN
        CASE WHEN target_key::numeric BETWEEN -9223372036854775808 AND 9223372036854775807 THEN target_key::bigint END
    END) STORED,
    key_uuid uuid GENERATED ALWAYS AS (
        CASE WHEN target_key ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' THEN target_key::uuid END) STORED,
    PRIMARY KEY (task, target_key)
);

CREATE INDEX results_by_number ON enrich.results (task, key_number) WHERE key_number IS NOT NULL;
CREATE INDEX results_by_uuid ON enrich.results (task, key_uuid) WHERE key_uuid IS NOT NULL;
-- A source's text column has the database's collation, which the primary key cannot serve.
CREATE INDEX results_by_text ON enrich.results USING hash (target_key COLLATE "default");

-- Runs that failed, charged or not. Pruned by age.
CREATE TABLE enrich.attempts (
    task text COLLATE "C" NOT NULL,
    target_key text COLLATE "C" NOT NULL,
    failed_at timestamptz NOT NULL DEFAULT now(),
    charged boolean NOT NULL,
    cause text NOT NULL,
    error text,
    raw_reply text,
    replica uuid,
    prompt_tokens bigint,
    completion_tokens bigint
);
CREATE INDEX attempts_by_row ON enrich.attempts (task, target_key);
CREATE INDEX attempts_by_age ON enrich.attempts (failed_at);

-- Requests from applications. Append-only for them, so that their transactions block nobody.
CREATE TABLE enrich.inbox (
    id bigint GENERATED ALWAYS AS IDENTITY,
    task text COLLATE "C" NOT NULL,
    target_key text NOT NULL,
    priority smallint NOT NULL CHECK (priority BETWEEN 0 AND 3),
    payload jsonb,
    -- From a runner, for a row that was enqueued while it ran. Its payload is the one in the ledger.
    second_look boolean NOT NULL DEFAULT false,
    trigger text NOT NULL DEFAULT 'manual',
    PRIMARY KEY (task, id)
);

-- A batch that was marked queued and that the broker has not confirmed. Its rows share this queued_at.
CREATE TABLE enrich.unconfirmed (
    task text NOT NULL,
    queued_at timestamptz NOT NULL
);

-- Messages and requests that name no row.
CREATE TABLE enrich.junk (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    task text NOT NULL,
    reason text NOT NULL,
    body bytea NOT NULL,
    parked_at timestamptz NOT NULL DEFAULT now()
);

-- One row per live process. The permits of all rows never add up to more than the cap.
CREATE TABLE enrich.replicas (
    id uuid PRIMARY KEY,
    role text NOT NULL CHECK (role IN ('runner', 'scheduler', 'loadtest', 'caller')),
    name text NOT NULL,
    version text NOT NULL,
    settings jsonb NOT NULL,
    tasks text[] NOT NULL,
    versions jsonb NOT NULL,
    lease_s double precision NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now(),
    beat bigint NOT NULL DEFAULT 0,
    permits integer NOT NULL DEFAULT 0 CHECK (permits >= 0),
    -- Its part of each worker budget.
    shares jsonb NOT NULL DEFAULT '{}',
    -- What other replicas act on, and what only operators read.
    demand jsonb NOT NULL DEFAULT '{}',
    report jsonb NOT NULL DEFAULT '{}'
) WITH (fillfactor = 30);
CREATE UNIQUE INDEX replicas_one_loadtest ON enrich.replicas (role) WHERE role = 'loadtest';

-- One row. `allowed` is below the cap while the pool is overloaded or just back from an outage.
CREATE TABLE enrich.pool (
    single boolean PRIMARY KEY DEFAULT true CHECK (single),
    cap_override integer CHECK (cap_override > 0),
    allowed integer CHECK (allowed > 0),
    ramping boolean NOT NULL DEFAULT false,
    revision bigint NOT NULL DEFAULT 0,
    changed_at timestamptz NOT NULL DEFAULT now(),
    -- For overload that costs a long wait each time that it is met. The ceiling rises after each stay_s.
    strained_at timestamptz,
    ceiling integer CHECK (ceiling > 0),
    stay_s double precision
);
INSERT INTO enrich.pool DEFAULT VALUES;

CREATE FUNCTION enrich.ceiling_now(pool enrich.pool) RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT (pool.ceiling + stays * stays * ceil(pool.ceiling / 8.0))::integer
    FROM floor(extract(epoch FROM now() - pool.strained_at) / pool.stay_s) AS stays WHERE stays < 20
$$;

-- Calls that wait for a probe to succeed: all of a model's when task is '', or one task's with one output schema.
-- While kind is NULL nothing is held yet, and the row only keeps two replicas from probing at once.
CREATE TABLE enrich.holds (
    model text NOT NULL,
    task text NOT NULL,
    output text NOT NULL,
    kind text CHECK (kind IN ('outage', 'configuration')),
    reason text,
    since timestamptz NOT NULL DEFAULT now(),
    probe_at timestamptz NOT NULL DEFAULT now(),
    prober uuid REFERENCES enrich.replicas ON DELETE SET NULL,
    PRIMARY KEY (model, task, output),
    CHECK ((kind IS NULL) = (reason IS NULL))
);

-- Each task's latest distinct rows that got an answer, as ledger ids, oldest first. Negative: the answer was invalid.
CREATE TABLE enrich.recent_answers (
    task text PRIMARY KEY,
    answers bigint[] NOT NULL
) WITH (fillfactor = 30);

-- next_at is NULL until a scheduler has worked it out.
CREATE TABLE enrich.schedules (
    name text PRIMARY KEY,
    task text NOT NULL,
    payload jsonb,
    every_s double precision CHECK (every_s > 0),
    cron text,
    timezone text NOT NULL,
    paused boolean NOT NULL DEFAULT false,
    next_at timestamptz,
    last_tick text,
    CHECK ((every_s IS NULL) <> (cron IS NULL))
);

-- Summaries of runs. The scheduler merges older ones into periods of period_s; as written by a runner, that is 0.
CREATE TABLE enrich.profiles (
    id uuid PRIMARY KEY,
    lane text NOT NULL,
    task text NOT NULL,
    trigger text NOT NULL,
    ended_at timestamptz NOT NULL,
    period_s integer NOT NULL DEFAULT 0,
    summary bytea NOT NULL
);
CREATE INDEX profiles_by_age ON enrich.profiles (period_s, ended_at);

-- Holds a time in milliseconds. A sequence, because it is seen before commit and takes no lock.
CREATE SEQUENCE enrich.last_wake;

CREATE FUNCTION enrich.enqueue_many(task text, keys text[], priority integer DEFAULT NULL, payload jsonb DEFAULT NULL)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    now_ms bigint := extract(epoch FROM clock_timestamp()) * 1000;
    so_far bigint := coalesce(nullif(current_setting('enrich.enqueued', true), ''), '0')::bigint + cardinality(keys);
BEGIN
    IF NOT EXISTS (SELECT FROM enrich.tasks WHERE name = task) THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'No task "%s"; registered are: %s. `enrich migrate --app FILE` registers new ones.',
            task, coalesce((SELECT string_agg(name, ', ' ORDER BY name) FROM enrich.tasks), 'none'));
    ELSIF keys IS NULL OR EXISTS (SELECT FROM unnest(keys) key WHERE key IS NULL OR octet_length(key) > 2000) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'A key cannot be NULL or over the limit of 2,000 bytes.';
    ELSIF priority NOT BETWEEN 0 AND 3 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('A priority is 0, 1, 2 or 3, not %s.', priority);
    ELSIF octet_length(payload::text) > 1000000 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'The payload is over the limit of 1,000,000 bytes.';
    END IF;

    -- Counted per transaction, so that a row trigger under a bulk load does not make every row urgent.
    PERFORM set_config('enrich.enqueued', so_far::text, true);
    INSERT INTO enrich.inbox (task, target_key, priority, payload)
    SELECT task, key, coalesce(priority, CASE WHEN so_far <= 10 THEN 1 ELSE 2 END), payload FROM unnest(keys) key;

    -- Notifying transactions commit one at a time across the whole server, so only a few a second may.
    IF abs(now_ms - (SELECT last_value FROM enrich.last_wake)) > 50 THEN
        PERFORM setval('enrich.last_wake', now_ms), pg_notify('enrich_work', '');
    END IF;
END $$;
REVOKE ALL ON FUNCTION enrich.enqueue_many FROM PUBLIC;

CREATE FUNCTION enrich.enqueue(task text, key text, priority integer DEFAULT NULL, payload jsonb DEFAULT NULL)
RETURNS void LANGUAGE sql AS 'SELECT enrich.enqueue_many(task, ARRAY[key], priority, payload)';

-- So that a trigger can pass NEW.id without a cast. An array stands for a composite key.
CREATE FUNCTION enrich.enqueue(task text, key anyelement, priority integer DEFAULT NULL, payload jsonb DEFAULT NULL)
RETURNS void LANGUAGE sql SET DateStyle = 'ISO' AS $$
    SELECT enrich.enqueue_many(task, ARRAY[
        CASE WHEN json_typeof(to_json(key)) = 'array' THEN to_json(key)::text ELSE key::text END
    ], priority, payload)
$$;

CREATE FUNCTION enrich.latest_distinct(answers bigint[], most integer) RETURNS bigint[] LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(array_agg(answer ORDER BY place), '{}') FROM (
        SELECT * FROM (
            SELECT DISTINCT ON (abs(answer)) answer, place FROM unnest(answers) WITH ORDINALITY AS a(answer, place)
            ORDER BY abs(answer), place DESC
        ) last_of_each ORDER BY place DESC LIMIT most
    ) latest
$$;

-- What a later task depends on: it changes when the row's result does. NULL while the row has not finished.
CREATE FUNCTION enrich.result_mark(of_task text, key text) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (
        SELECT of_task || ':' || CASE s.state WHEN 'skipped' THEN s.state WHEN 'done' THEN (
            SELECT encode(substr(sha256(textsend(coalesce(result::text, ''))), 1, 16), 'hex')
            FROM enrich.results r WHERE r.task = s.task AND r.target_key = s.target_key) END
        FROM enrich.task_state s WHERE s.task = of_task COLLATE "C" AND s.target_key = key COLLATE "C");
END $$;

-- Whether the earlier task's result has changed since a row was given it. One that was given none of that task's,
-- because after= is new, is only stale.
CREATE FUNCTION enrich.result_changed(of_task text, key text, mark text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT coalesce(CASE WHEN starts_with(mark, of_task || ':') THEN enrich.result_mark(of_task, key) <> mark END, false)
$$;

-- For a row that died on this input. A result of another input is hidden, and so are those that later tasks made from
-- it. Their mark then matches no result, so that they run again after its next one, even if that is the same.
CREATE FUNCTION enrich.withdraw_outdated(of_task text, key text, died_on bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    later record;
BEGIN
    UPDATE enrich.results SET withdrawn = true
    WHERE task = of_task COLLATE "C" AND target_key = key COLLATE "C" AND input_hash <> died_on;
    IF FOUND THEN
        FOR later IN SELECT name, after[1] AS earlier FROM enrich.tasks WHERE of_task = ANY (after) LOOP
            UPDATE enrich.task_state SET after_mark = later.earlier || ':'
            WHERE task = later.name COLLATE "C" AND target_key = key COLLATE "C";
            UPDATE enrich.results SET withdrawn = true
            WHERE task = later.name COLLATE "C" AND target_key = key COLLATE "C";
        END LOOP;
    END IF;
END $$;

-- Returns the new tick's key.
CREATE FUNCTION enrich.add_tick(schedule_name text, tick_priority integer) RETURNS text LANGUAGE sql AS $$
    WITH s AS (
        UPDATE enrich.schedules
        SET last_tick = name || '@' || to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')
        WHERE name = schedule_name RETURNING *
    )
    INSERT INTO enrich.task_state (task, target_key, trigger, schedule, payload, priority)
    SELECT task, last_tick, 'schedule', name, payload, tick_priority FROM s RETURNING target_key
$$;

-- The only way that a replica's permits grow. One statement, so a frozen caller cannot keep the lock.
CREATE FUNCTION enrich.take_permits(taker uuid, taker_beat bigint, wanted integer, fleet_limit integer)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    held integer;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('enrich.take_permits'));
    UPDATE enrich.replicas
    SET permits = greatest(permits, least(
        wanted, fleet_limit - (SELECT coalesce(sum(permits), 0) FROM enrich.replicas WHERE id <> taker)))
    WHERE id = taker AND beat = taker_beat
    RETURNING permits INTO held;
    RETURN coalesce(held, 0);
END $$;

-- The same for worker budgets. Both arguments map budgets to numbers.
CREATE FUNCTION enrich.take_shares(taker uuid, taker_beat bigint, wanted jsonb, limits jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    held jsonb;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('enrich.take_shares'));
    UPDATE enrich.replicas me SET shares = shares || (
        SELECT jsonb_object_agg(budget, greatest(coalesce((me.shares ->> budget)::integer, 0), least(
            share::integer,
            (limits ->> budget)::integer
                - (SELECT coalesce(sum((shares ->> budget)::integer), 0) FROM enrich.replicas WHERE id <> taker))))
        FROM jsonb_each_text(wanted) AS w(budget, share))
    WHERE id = taker AND beat = taker_beat
    RETURNING shares INTO held;
    RETURN coalesce(held, '{}');
END $$;

-- For typed views: a result stored under an older output model must not break the whole view.
CREATE FUNCTION enrich.cast_or_null(value text, INOUT typed anyelement)
LANGUAGE plpgsql STABLE SET TimeZone = 'UTC' AS $$
BEGIN
    typed := value;
EXCEPTION WHEN data_exception THEN
    typed := NULL;
END $$;
