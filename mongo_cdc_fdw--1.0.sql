\echo Use "CREATE EXTENSION mongo_cdc_fdw" to load this file. \quit

CREATE SCHEMA mongo_cdc;
COMMENT ON SCHEMA mongo_cdc IS 'functions, views and catalog of mongo_cdc_fdw';
GRANT USAGE ON SCHEMA mongo_cdc TO PUBLIC;

CREATE FUNCTION mongo_cdc.list_options(
    OUT name text, OUT scope text, OUT type text, OUT "default" text,
    OUT meaning text, OUT accepted_by text)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'mcdc_list_options' LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION mongo_cdc.list_options IS 'implements the view mongo_cdc.options';

CREATE VIEW mongo_cdc.options AS SELECT * FROM mongo_cdc.list_options();
COMMENT ON VIEW mongo_cdc.options IS 'every option with its scope, type, default and meaning';
GRANT SELECT ON mongo_cdc.options TO PUBLIC;

CREATE FUNCTION mongo_cdc.plain(jsonb) RETURNS jsonb
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'mcdc_plain';
COMMENT ON FUNCTION mongo_cdc.plain(jsonb)
    IS 'unwraps Extended JSON at any depth, so that casts and joins work';

CREATE FUNCTION mongo_cdc.command(server name, database text, command json)
RETURNS jsonb
AS 'MODULE_PATHNAME', 'mcdc_command' LANGUAGE C STRICT;
COMMENT ON FUNCTION mongo_cdc.command IS 'runs one MongoDB command and returns its reply';
REVOKE ALL ON FUNCTION mongo_cdc.command FROM PUBLIC;

CREATE FUNCTION mongo_cdc.describe(
    server name, database text, collection text, options jsonb DEFAULT '{}')
RETURNS TABLE (column_name text, data_type text, field text, bson_type text,
    present double precision, types jsonb)
AS 'MODULE_PATHNAME', 'mcdc_describe' LANGUAGE C STRICT ROWS 20;
COMMENT ON FUNCTION mongo_cdc.describe
    IS 'the inferred columns of a collection, with the BSON types seen and their shares';

CREATE FUNCTION mongo_cdc.collections(server name, database text DEFAULT NULL)
RETURNS TABLE (database text, collection text, type text)
AS 'MODULE_PATHNAME', 'mcdc_collections' LANGUAGE C ROWS 100;
COMMENT ON FUNCTION mongo_cdc.collections IS 'the collections and views of a MongoDB server';

CREATE FUNCTION mongo_cdc.list_lookup_cache(
    OUT foreign_table regclass, OUT role regrole, OUT keys bigint, OUT rows bigint,
    OUT bytes bigint, OUT hits bigint, OUT misses bigint)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'mcdc_lookup_cache' LANGUAGE C PARALLEL RESTRICTED;
COMMENT ON FUNCTION mongo_cdc.list_lookup_cache IS 'implements the view mongo_cdc.lookup_cache';

CREATE VIEW mongo_cdc.lookup_cache AS SELECT * FROM mongo_cdc.list_lookup_cache();
COMMENT ON VIEW mongo_cdc.lookup_cache IS 'what this session has cached of each foreign table';
GRANT SELECT ON mongo_cdc.lookup_cache TO PUBLIC;

-- Open to all: it touches only the caller's own session.
CREATE FUNCTION mongo_cdc.clear_lookup_cache(foreign_table regclass DEFAULT NULL) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_clear_lookup_cache' LANGUAGE C PARALLEL RESTRICTED;
COMMENT ON FUNCTION mongo_cdc.clear_lookup_cache IS 'makes this session forget its lookups in one foreign table, or in all';

CREATE FUNCTION mongo_cdc.handler() RETURNS fdw_handler
AS 'MODULE_PATHNAME', 'mcdc_handler' LANGUAGE C STRICT;
COMMENT ON FUNCTION mongo_cdc.handler IS 'handler of the foreign-data wrapper';

CREATE FUNCTION mongo_cdc.validator(text[], oid) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_validator' LANGUAGE C STRICT;
COMMENT ON FUNCTION mongo_cdc.validator IS 'checks the options of the foreign-data wrapper''s objects';

CREATE FOREIGN DATA WRAPPER mongo_cdc_fdw
    HANDLER mongo_cdc.handler VALIDATOR mongo_cdc.validator;
COMMENT ON FOREIGN DATA WRAPPER mongo_cdc_fdw IS 'reads and writes MongoDB';

-- Cluster times are stored as the bits of a bigint, and compared only in C.
CREATE SEQUENCE mongo_cdc.sync_ids AS integer;
COMMENT ON SEQUENCE mongo_cdc.sync_ids IS 'numbers syncs, rules, tables and feeds';
CREATE SEQUENCE mongo_cdc.sync_pages;
COMMENT ON SEQUENCE mongo_cdc.sync_pages IS 'orders the rows of sync_seen and sync_backlog';

CREATE TABLE mongo_cdc.syncs (
    id integer PRIMARY KEY DEFAULT nextval('mongo_cdc.sync_ids'),
    name text NOT NULL UNIQUE,
    owner regrole NOT NULL,
    server name NOT NULL,
    outbound boolean NOT NULL,
    options jsonb NOT NULL DEFAULT '{}',
    version bigint NOT NULL DEFAULT 0,
    paused boolean NOT NULL DEFAULT false,
    in_catch_up boolean NOT NULL DEFAULT false,
    trouble text CHECK (trouble IN ('retrying', 'error')),
    last_sqlstate text,
    last_error text,
    error_hint text,
    last_error_at timestamptz
);
COMMENT ON TABLE mongo_cdc.syncs IS 'internal: each sync and its last error';

-- Not dumped, and tied to the database's OID, so that no copy starts by itself.
CREATE TABLE mongo_cdc.sync_activations (
    sync integer PRIMARY KEY,
    database oid NOT NULL
);
COMMENT ON TABLE mongo_cdc.sync_activations IS 'internal: the syncs that run in this database';

-- Not dumped either.  A row outlives its sync, for the next one into that collection.
CREATE TABLE mongo_cdc.sync_sessions (
    server name,
    database text,
    collection text,
    ids bytea NOT NULL,
    PRIMARY KEY (server, database, collection)
);
COMMENT ON TABLE mongo_cdc.sync_sessions IS 'internal: the MongoDB sessions that last wrote to each collection';

CREATE TABLE mongo_cdc.checkpoints (
    name text PRIMARY KEY,
    resume_token text,
    cluster_time timestamptz,
    position bigint NOT NULL DEFAULT 0,
    newest_read bigint NOT NULL DEFAULT 0,
    consistent boolean NOT NULL DEFAULT false,
    oplog_window interval,
    last_change bigint NOT NULL DEFAULT 0,
    last_feed integer NOT NULL DEFAULT 0
) WITH (fillfactor = 10);
COMMENT ON TABLE mongo_cdc.checkpoints IS 'how far each sync has come; written with the rows';
COMMENT ON COLUMN mongo_cdc.checkpoints.resume_token IS 'the token to go on from, as Extended JSON';
COMMENT ON COLUMN mongo_cdc.checkpoints.cluster_time IS 'the position, to the second';
COMMENT ON COLUMN mongo_cdc.checkpoints.position IS 'seconds * 2^32 + increment';
COMMENT ON COLUMN mongo_cdc.checkpoints.newest_read IS 'latest time that a document was read at';
COMMENT ON COLUMN mongo_cdc.checkpoints.last_change IS 'position of the last change applied';
COMMENT ON COLUMN mongo_cdc.checkpoints.last_feed IS 'internal: the collection of that change';

CREATE TABLE mongo_cdc.sync_rules (
    id integer PRIMARY KEY DEFAULT nextval('mongo_cdc.sync_ids'),
    sync integer NOT NULL,
    database text NOT NULL,
    collections text NOT NULL,
    schema name,
    options jsonb NOT NULL,
    since bigint NOT NULL,
    resync_due boolean NOT NULL DEFAULT false
);
COMMENT ON TABLE mongo_cdc.sync_rules IS 'internal: each call of sync_database';

-- A declared table has a source; an inferred one has a rule and a collection.
-- One with no target has been removed, and keeps its rule from creating it again.
CREATE TABLE mongo_cdc.sync_tables (
    id integer PRIMARY KEY DEFAULT nextval('mongo_cdc.sync_ids'),
    sync integer NOT NULL,
    target regclass UNIQUE,
    source regclass,
    rule integer,
    database text,
    collection text,
    options jsonb NOT NULL,
    created boolean NOT NULL DEFAULT false,
    since bigint NOT NULL DEFAULT 0,
    key_type text,
    signature text,
    key_due boolean NOT NULL DEFAULT false,
    evolve_due boolean NOT NULL DEFAULT false,
    resync_due boolean NOT NULL DEFAULT false,
    resync_asked boolean NOT NULL DEFAULT false,
    redefined boolean NOT NULL DEFAULT false
);
CREATE INDEX sync_tables_by_namespace ON mongo_cdc.sync_tables (sync, database, collection);
COMMENT ON INDEX mongo_cdc.sync_tables_by_namespace IS 'internal: finds the table of a collection';
COMMENT ON TABLE mongo_cdc.sync_tables IS 'internal: the targets of each sync';

CREATE TABLE mongo_cdc.sync_columns (
    target integer,
    position integer,
    name name NOT NULL,
    field text,
    bson_type text,
    metadata text,
    PRIMARY KEY (target, position)
);
COMMENT ON TABLE mongo_cdc.sync_columns IS 'internal: the field behind each inferred column';

CREATE TABLE mongo_cdc.former_columns (
    target regclass,
    name name,
    field text,
    bson_type text,
    metadata text,
    PRIMARY KEY (target, name)
);
COMMENT ON TABLE mongo_cdc.former_columns IS 'internal: the same for tables that have left their sync';

CREATE TABLE mongo_cdc.sync_misfits (
    target integer,
    name name,
    writer integer,
    count bigint NOT NULL,
    PRIMARY KEY (target, name, writer)
);
COMMENT ON TABLE mongo_cdc.sync_misfits IS 'internal: values that did not fit their column';

CREATE TABLE mongo_cdc.sync_feeds (
    id integer PRIMARY KEY DEFAULT nextval('mongo_cdc.sync_ids'),
    target integer NOT NULL,
    database text NOT NULL,
    collection text NOT NULL,
    state text NOT NULL
        CHECK (state IN ('pending', 'copying', 'catching up', 'streaming', 'dropped', 'done')),
    since bigint NOT NULL,
    replacing boolean NOT NULL,
    first_load boolean NOT NULL DEFAULT true,
    ready_at bigint NOT NULL DEFAULT 0,
    uuid bigint NOT NULL DEFAULT 0,
    expected bigint,
    bytes bigint,
    copied bigint NOT NULL DEFAULT 0,
    UNIQUE (target, database, collection)
);
COMMENT ON TABLE mongo_cdc.sync_feeds IS 'internal: each collection that flows into a target';

CREATE TABLE mongo_cdc.sync_chunks (
    feed integer,
    number integer,
    lower bytea,
    upper bytea,
    copied bigint,
    read_at bigint,
    PRIMARY KEY (feed, number)
);
COMMENT ON TABLE mongo_cdc.sync_chunks IS 'internal: the _id ranges of snapshots under way';

CREATE TABLE mongo_cdc.sync_seen (
    feed integer NOT NULL,
    number bigint DEFAULT nextval('mongo_cdc.sync_pages'),
    digests bytea NOT NULL,
    PRIMARY KEY (feed, number)
);
ALTER TABLE mongo_cdc.sync_seen ALTER digests SET STORAGE EXTERNAL;
COMMENT ON TABLE mongo_cdc.sync_seen IS 'internal: the keys that a resync has found so far';

CREATE TABLE mongo_cdc.sync_backlog (
    feed integer NOT NULL,
    number bigint DEFAULT nextval('mongo_cdc.sync_pages'),
    changes bytea NOT NULL,
    PRIMARY KEY (feed, number)
);
ALTER TABLE mongo_cdc.sync_backlog ALTER changes SET STORAGE EXTERNAL;
COMMENT ON TABLE mongo_cdc.sync_backlog IS 'internal: changes that wait for a snapshot to end';

CREATE TABLE mongo_cdc.rejects (
    name text NOT NULL,
    target regclass NOT NULL,
    namespace text NOT NULL,
    _id text NOT NULL,
    document jsonb,
    sqlstate text NOT NULL,
    error text NOT NULL,
    parked_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    feed integer NOT NULL,
    key bytea NOT NULL,
    change bytea NOT NULL
);
-- A publication FOR ALL TABLES would forbid deletes from a table with no identity.
ALTER TABLE mongo_cdc.rejects REPLICA IDENTITY FULL;
CREATE INDEX rejects_by_key ON mongo_cdc.rejects (feed, key);
COMMENT ON INDEX mongo_cdc.rejects_by_key IS 'internal: finds the rejects that a change supersedes';
COMMENT ON TABLE mongo_cdc.rejects IS 'documents that on_error ''park'' set aside, with the cause';

ALTER TABLE mongo_cdc.syncs ENABLE ROW LEVEL SECURITY;
ALTER TABLE mongo_cdc.checkpoints ENABLE ROW LEVEL SECURITY;
ALTER TABLE mongo_cdc.rejects ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON mongo_cdc.syncs USING (pg_has_role(owner, 'USAGE'));
CREATE POLICY own ON mongo_cdc.checkpoints USING (name IN (SELECT s.name FROM mongo_cdc.syncs s));
CREATE POLICY own ON mongo_cdc.rejects USING (name IN (SELECT s.name FROM mongo_cdc.syncs s));
COMMENT ON POLICY own ON mongo_cdc.syncs IS 'a role sees only its own syncs';
COMMENT ON POLICY own ON mongo_cdc.checkpoints IS 'a role sees only its own syncs';
COMMENT ON POLICY own ON mongo_cdc.rejects IS 'a role sees only its own syncs';
GRANT SELECT ON mongo_cdc.syncs, mongo_cdc.checkpoints, mongo_cdc.rejects TO PUBLIC;

SELECT pg_extension_config_dump('mongo_cdc.checkpoints', '');
SELECT pg_extension_config_dump('mongo_cdc.former_columns', '');
SELECT pg_extension_config_dump('mongo_cdc.rejects', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_backlog', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_chunks', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_columns', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_feeds', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_ids', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_misfits', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_pages', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_rules', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_seen', '');
SELECT pg_extension_config_dump('mongo_cdc.sync_tables', '');
SELECT pg_extension_config_dump('mongo_cdc.syncs', '');

CREATE FUNCTION mongo_cdc.key_as_text(key anyelement, bson_type text) RETURNS text
AS 'MODULE_PATHNAME', 'mcdc_key_as_text' LANGUAGE C STABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION mongo_cdc.key_as_text
    IS 'internal: the spelling that a key takes when a sync widens its column to text';

CREATE FUNCTION mongo_cdc.retyped_value(
    value anyelement, extra jsonb, field text, old_bson_type text, bson_type text, type anycompatible)
RETURNS anycompatible
AS 'MODULE_PATHNAME', 'mcdc_retyped_value' LANGUAGE C STABLE PARALLEL SAFE;
COMMENT ON FUNCTION mongo_cdc.retyped_value IS 'internal: a value, once a sync has retyped its column';

CREATE FUNCTION mongo_cdc.retyped_extra(
    value anyelement, extra jsonb, field text, old_bson_type text, bson_type text, type anycompatible)
RETURNS jsonb
AS 'MODULE_PATHNAME', 'mcdc_retyped_extra' LANGUAGE C STABLE PARALLEL SAFE;
COMMENT ON FUNCTION mongo_cdc.retyped_extra IS 'internal: what _extra then becomes';
CREATE FUNCTION mongo_cdc.before_drop() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'mcdc_before_drop' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.before_drop IS 'internal: loads the library, which drops replication slots';

CREATE EVENT TRIGGER mongo_cdc_before_drop ON ddl_command_start
    WHEN TAG IN ('DROP EXTENSION', 'DROP OWNED', 'DROP PUBLICATION', 'DROP SCHEMA')
    EXECUTE FUNCTION mongo_cdc.before_drop();
COMMENT ON EVENT TRIGGER mongo_cdc_before_drop IS 'keeps replication slots from outliving their syncs';
ALTER EVENT TRIGGER mongo_cdc_before_drop ENABLE ALWAYS;

CREATE FUNCTION mongo_cdc.sync_table(
    source regclass, target text, name text DEFAULT NULL, options jsonb DEFAULT '{}')
RETURNS text
AS 'MODULE_PATHNAME', 'mcdc_sync_table' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.sync_table IS 'keeps a table equal to another, one of them foreign';
REVOKE ALL ON FUNCTION mongo_cdc.sync_table FROM PUBLIC;

CREATE FUNCTION mongo_cdc.sync_database(
    server name, database text, target_schema name DEFAULT NULL, collections text DEFAULT '.*',
    name text DEFAULT NULL, options jsonb DEFAULT '{}')
RETURNS text
AS 'MODULE_PATHNAME', 'mcdc_sync_database' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.sync_database IS 'keeps an inferred table equal to each matching collection';
REVOKE ALL ON FUNCTION mongo_cdc.sync_database FROM PUBLIC;

-- The others act only on the caller's own syncs.
CREATE FUNCTION mongo_cdc.wait(name text, timeout interval DEFAULT NULL) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_wait' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.wait IS 'returns once the target has all that the source had at the call';

CREATE PROCEDURE mongo_cdc.catch_up(name text)
AS 'MODULE_PATHNAME', 'mcdc_catch_up' LANGUAGE C;
COMMENT ON PROCEDURE mongo_cdc.catch_up IS 'runs a sync in this session until it has caught up';

CREATE FUNCTION mongo_cdc.pause(name text) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_pause' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.pause IS 'stops a sync, which keeps its position';

CREATE FUNCTION mongo_cdc.resume(name text) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_resume' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.resume IS 'starts a paused or restored sync';

CREATE FUNCTION mongo_cdc.drop_sync(name text) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_drop_sync' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.drop_sync IS 'removes a sync, and leaves its tables';

CREATE FUNCTION mongo_cdc.alter_sync(name text, options jsonb DEFAULT '{}') RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_alter_sync' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.alter_sync IS 'sets options of a sync; null resets one';

CREATE FUNCTION mongo_cdc.remove_table(name text, target regclass) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_remove_table' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.remove_table IS 'stops syncing one table, and leaves it';

CREATE FUNCTION mongo_cdc.resync(name text, target regclass DEFAULT NULL) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_resync' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.resync IS 'has targets repaired in place from a new snapshot';

CREATE FUNCTION mongo_cdc.retry_rejects(name text) RETURNS bigint
AS 'MODULE_PATHNAME', 'mcdc_retry_rejects' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.retry_rejects IS 'has parked documents tried again, and returns how many';

CREATE FUNCTION mongo_cdc.verify(name text, INOUT target regclass DEFAULT NULL, OUT _id text, OUT problem text)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'mcdc_verify' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.verify IS 'lists the rows that are missing, extra or different';

CREATE FUNCTION mongo_cdc.changes(
    server name, database text, collection text, INOUT resume_token text DEFAULT NULL,
    since timestamptz DEFAULT NULL, options jsonb DEFAULT '{}',
    OUT op_ts timestamptz, OUT event jsonb)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'mcdc_changes' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.changes IS 'returns change events up to now, and a token to go on from';

CREATE FUNCTION mongo_cdc.metrics(
    sync integer, OUT starved boolean, OUT bytes bigint, OUT bytes_per_second float8,
    OUT records bigint, OUT records_per_second float8, OUT errors bigint, OUT pid integer,
    OUT last_record_at timestamptz, OUT event_at timestamptz, OUT fetched_at timestamptz,
    OUT applied_at timestamptz, OUT current_at timestamptz)
AS 'MODULE_PATHNAME', 'mcdc_metrics' LANGUAGE C STRICT;
COMMENT ON FUNCTION mongo_cdc.metrics IS 'internal: what a running sync keeps in shared memory';

CREATE VIEW mongo_cdc.sync_phases AS
SELECT s.id AS sync, t.loading OR r.loading AS loading,
    NOT (t.loading OR r.loading OR t.busy OR r.busy) AS done
FROM mongo_cdc.syncs s,
    LATERAL (
        SELECT coalesce(bool_or(resync_due OR EXISTS (
                SELECT FROM mongo_cdc.sync_feeds f
                WHERE f.target = t.id AND f.state IN ('pending', 'copying', 'catching up'))),
                false) AS loading,
            coalesce(bool_or(key_due OR evolve_due
                OR options->>'scan_startup_mode' IS DISTINCT FROM 'snapshot'), false) AS busy
        FROM mongo_cdc.sync_tables t WHERE t.sync = s.id AND t.target IS NOT NULL) t,
    LATERAL (
        SELECT coalesce(bool_or(resync_due), false) AS loading,
            coalesce(bool_or(options->>'scan_startup_mode' <> 'snapshot'), false) AS busy
        FROM mongo_cdc.sync_rules r WHERE r.sync = s.id) r;
COMMENT ON VIEW mongo_cdc.sync_phases IS 'internal: whether each sync is loading, or done';

CREATE VIEW mongo_cdc.status WITH (security_barrier) AS
SELECT s.name,
    CASE WHEN a.sync IS NULL THEN 'paused'
        WHEN s.trouble IS NOT NULL THEN s.trouble
        WHEN p.done THEN 'done'
        WHEN m.pid IS NULL AND (m.starved IS NOT NULL OR c.cluster_time IS NULL) THEN 'starting'
        WHEN p.loading THEN 'snapshot'
        ELSE 'streaming' END AS state,
    m.pid,
    l.applied_through,
    c.consistent AND NOT p.loading AND r.parked_rows = 0 AS consistent,
    l.lag,
    c.oplog_window - least(l.lag, c.oplog_window) AS oplog_headroom,
    (SELECT pg_current_wal_lsn() - r.restart_lsn
        FROM pg_publication b, pg_replication_slots r
        WHERE b.pubname = 'mongo_cdc_' || s.id AND r.slot_name = format('mongo_cdc_%s_%s', r.datoid, b.oid)
            AND r.database = current_database() AND NOT pg_is_in_recovery()) AS wal_held,
    CASE WHEN m.starved THEN 'no background worker is free' ELSE s.last_error END AS last_error,
    CASE WHEN m.starved THEN 'Raise max_worker_processes.'
        WHEN a.sync IS NULL AND NOT s.paused
            THEN 'A restored or copied sync starts only with mongo_cdc.resume().'
        ELSE s.error_hint END AS error_hint,
    s.last_error_at,
    r.parked_rows,
    m.bytes AS num_bytes_in,
    m.bytes_per_second AS num_bytes_in_per_second,
    m.records AS num_records_in,
    m.records_per_second AS num_records_in_per_second,
    m.errors AS num_records_in_errors,
    m.fetched_at - least(m.event_at, m.fetched_at) AS current_fetch_event_time_lag,
    m.applied_at - least(m.event_at, m.applied_at) AS current_emit_event_time_lag,
    clock_timestamp() - m.event_at AS watermark_lag,
    clock_timestamp() - m.last_record_at AS source_idle_time
FROM mongo_cdc.syncs s
    JOIN mongo_cdc.checkpoints c USING (name)
    JOIN mongo_cdc.sync_phases p ON p.sync = s.id
    LEFT JOIN mongo_cdc.sync_activations a ON a.sync = s.id
        AND a.database = (SELECT oid FROM pg_database WHERE datname = current_database()),
    mongo_cdc.metrics(s.id) m,
    LATERAL (SELECT count(*) AS parked_rows FROM mongo_cdc.rejects r WHERE r.name = s.name) r,
    LATERAL (
        SELECT through AS applied_through,
            CASE WHEN through > now THEN interval '0' ELSE now - through END AS lag
        FROM greatest(c.cluster_time, m.current_at) through, clock_timestamp() now) l
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW mongo_cdc.status IS 'the state, lag, last error and metrics of each sync';

CREATE VIEW mongo_cdc.targets WITH (security_barrier) AS
SELECT s.name AS sync,
    t.target,
    t.source,
    f.namespace,
    CASE WHEN t.resync_due OR f.loading THEN 'snapshot'
        WHEN f.dropped THEN 'dropped'
        WHEN t.options->>'scan_startup_mode' = 'snapshot' THEN 'done'
        ELSE 'streaming' END AS state,
    coalesce(f.copied, 0) AS documents_copied,
    f.expected AS documents_expected,
    CASE WHEN t.resync_due THEN 0
        WHEN f.loading THEN least(coalesce(round(100.0 * f.copied / nullif(f.expected, 0), 1), 0), 99.9)
        ELSE 100 END AS percent,
    (SELECT coalesce(jsonb_object_agg(name, count), '{}') FROM (
        SELECT name, sum(count) AS count FROM mongo_cdc.sync_misfits m
        WHERE m.target = t.id GROUP BY name) m) AS misfits
FROM mongo_cdc.syncs s
    JOIN mongo_cdc.sync_tables t ON t.sync = s.id AND t.target IS NOT NULL,
    LATERAL (
        SELECT string_agg(database || '.' || collection, ', ' ORDER BY database, collection) AS namespace,
            bool_or(state IN ('pending', 'copying', 'catching up')) AS loading,
            bool_and(state = 'dropped') AS dropped,
            sum(expected)::bigint AS expected,
            sum(CASE state WHEN 'pending' THEN 0
                WHEN 'copying' THEN greatest(copied,
                    (SELECT sum(c.copied) FROM mongo_cdc.sync_chunks c WHERE c.feed = f.id))
                ELSE copied END)::bigint AS copied
        FROM mongo_cdc.sync_feeds f WHERE f.target = t.id) f
WHERE pg_has_role(s.owner, 'USAGE');
COMMENT ON VIEW mongo_cdc.targets IS 'the state and progress of each synced table';

GRANT SELECT ON mongo_cdc.status, mongo_cdc.targets TO PUBLIC;

CREATE FUNCTION mongo_cdc.before_index() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'mcdc_before_index' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.before_index IS 'internal: refuses to build an index that could stop a sync';

CREATE FUNCTION mongo_cdc.after_alter() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'mcdc_after_alter' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.after_alter IS 'internal: follows or refuses changes to what a sync uses';

CREATE FUNCTION mongo_cdc.after_drop() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'mcdc_after_drop' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.after_drop IS 'internal: follows or refuses drops of what a sync uses';

CREATE EVENT TRIGGER mongo_cdc_before_index ON ddl_command_start WHEN TAG IN ('CREATE INDEX')
    EXECUTE FUNCTION mongo_cdc.before_index();
COMMENT ON EVENT TRIGGER mongo_cdc_before_index IS 'checks CREATE INDEX CONCURRENTLY while it can be undone';
ALTER EVENT TRIGGER mongo_cdc_before_index ENABLE ALWAYS;

CREATE EVENT TRIGGER mongo_cdc_after_alter ON ddl_command_end
    WHEN TAG IN ('ALTER FOREIGN TABLE', 'ALTER SCHEMA', 'ALTER SERVER', 'ALTER TABLE',
        'ALTER TYPE', 'CREATE FOREIGN TABLE', 'CREATE INDEX', 'CREATE TABLE')
    EXECUTE FUNCTION mongo_cdc.after_alter();
COMMENT ON EVENT TRIGGER mongo_cdc_after_alter IS 'keeps syncs in step with ALTER';
ALTER EVENT TRIGGER mongo_cdc_after_alter ENABLE ALWAYS;

CREATE EVENT TRIGGER mongo_cdc_after_drop ON sql_drop
    EXECUTE FUNCTION mongo_cdc.after_drop();
COMMENT ON EVENT TRIGGER mongo_cdc_after_drop IS 'keeps syncs in step with DROP';
ALTER EVENT TRIGGER mongo_cdc_after_drop ENABLE ALWAYS;
