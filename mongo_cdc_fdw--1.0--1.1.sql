\echo Use "ALTER EXTENSION mongo_cdc_fdw UPDATE TO '1.1'" to load this file. \quit

-- A server that still has the 1.0 library in memory would not maintain the new columns.
DO $$
BEGIN
    LOAD 'MODULE_PATHNAME';
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'mongo_cdc.library_version') THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'version 1.0 of library "mongo_cdc_fdw" is still loaded',
            HINT = 'Restart PostgreSQL, and run the command again.';
    END IF;
END
$$;

-- Clearer descriptions of objects of 1.0.
COMMENT ON FUNCTION mongo_cdc.describe IS
    'the inferred columns of a collection, with the fraction of sampled values of each BSON type';
COMMENT ON VIEW mongo_cdc.options IS
    'every option with its scope, type, default value and description';
COMMENT ON VIEW mongo_cdc.lookup_cache IS
    'the size and hit counts of this session''s lookup cache, by foreign table';
COMMENT ON FUNCTION mongo_cdc.clear_lookup_cache IS
    'clears this session''s lookup cache for one foreign table, or for all';
COMMENT ON SEQUENCE mongo_cdc.sync_ids IS
    'generates the IDs of syncs, rules, tables and captured collections';
COMMENT ON TABLE mongo_cdc.sync_activations IS
    'internal: the syncs that are active in this database; not dumped';
COMMENT ON TABLE mongo_cdc.checkpoints IS
    'the resume position of each sync, committed in the same transaction as the rows';
COMMENT ON COLUMN mongo_cdc.checkpoints.resume_token IS
    'the change stream resume token, as Extended JSON';
COMMENT ON COLUMN mongo_cdc.checkpoints.cluster_time IS
    'the position as a timestamp';
COMMENT ON COLUMN mongo_cdc.checkpoints.position IS
    'from MongoDB: a cluster time, as seconds * 2^32 + increment; to MongoDB: an LSN';
COMMENT ON COLUMN mongo_cdc.checkpoints.newest_read IS
    'the latest cluster time at which a document was read';
COMMENT ON COLUMN mongo_cdc.checkpoints.last_change IS
    'the cluster time of the last applied change event';
COMMENT ON COLUMN mongo_cdc.checkpoints.last_feed IS
    'internal: the captured collection of the last applied change event';
COMMENT ON TABLE mongo_cdc.sync_rules IS
    'internal: one row for each call of sync_database';
COMMENT ON TABLE mongo_cdc.sync_tables IS
    'internal: the source, target and state of each synced table';
COMMENT ON COLUMN mongo_cdc.sync_tables.since IS
    'internal: from MongoDB, the cluster time after which events apply; to MongoDB, the LSN of the last copy';
COMMENT ON COLUMN mongo_cdc.sync_tables.signature IS
    'internal: from MongoDB, a hash of the column mapping, or empty if invalidated; to MongoDB, the table definition as JSON';
COMMENT ON TABLE mongo_cdc.sync_columns IS
    'internal: the document field of each inferred column';
COMMENT ON TABLE mongo_cdc.former_columns IS
    'internal: the inferred columns of tables that were removed from their sync';
COMMENT ON TABLE mongo_cdc.sync_misfits IS
    'internal: counters of the rows that have a type mismatch, for each column';
COMMENT ON TABLE mongo_cdc.sync_feeds IS
    'internal: the captured collections of each synced table, and their state';
COMMENT ON TABLE mongo_cdc.sync_chunks IS
    'internal: the _id ranges of snapshots in progress';
COMMENT ON TABLE mongo_cdc.sync_seen IS
    'internal: digests of the keys that a resync in progress has read';
COMMENT ON TABLE mongo_cdc.sync_backlog IS
    'internal: changes that are applied when the snapshot of their collection has finished';
COMMENT ON TABLE mongo_cdc.rejects IS
    'the dead-letter table: documents rejected under on_error ''park'', with the error';
COMMENT ON INDEX mongo_cdc.rejects_by_key IS
    'internal: finds the rejected documents that a later change supersedes';
COMMENT ON FUNCTION mongo_cdc.before_drop IS
    'internal: loads the library, whose hook drops the replication slots of dropped syncs';
COMMENT ON EVENT TRIGGER mongo_cdc_before_drop IS
    'ensures that replication slots are dropped with their syncs';
COMMENT ON FUNCTION mongo_cdc.sync_table IS
    'syncs a foreign table to a local table, or a local table to a foreign table';
COMMENT ON FUNCTION mongo_cdc.sync_database IS
    'syncs each matching collection to a table with inferred columns';
COMMENT ON FUNCTION mongo_cdc.wait IS
    'waits until a sync has applied all changes made before the call';
COMMENT ON FUNCTION mongo_cdc.pause IS
    'pauses a sync, which keeps its resume position';
COMMENT ON FUNCTION mongo_cdc.drop_sync IS
    'drops a sync, but not its tables';
COMMENT ON FUNCTION mongo_cdc.remove_table IS
    'removes a table from a sync, without dropping the table';
COMMENT ON FUNCTION mongo_cdc.resync IS
    'schedules a new snapshot, which repairs the targets in place';
COMMENT ON FUNCTION mongo_cdc.retry_rejects IS
    'queues rejected documents to be applied again, and returns their number';
COMMENT ON FUNCTION mongo_cdc.changes IS
    'returns the change events up to the current time, each with a resume token';
COMMENT ON FUNCTION mongo_cdc.metrics IS
    'internal: the counters and timestamps of a sync in shared memory';
COMMENT ON VIEW mongo_cdc.sync_phases IS
    'internal: whether each sync has a snapshot in progress, or has finished';
COMMENT ON FUNCTION mongo_cdc.before_index IS
    'internal: rejects a unique index that could stop a sync';
COMMENT ON FUNCTION mongo_cdc.after_alter IS
    'internal: propagates or rejects changes to objects that a sync uses';
COMMENT ON FUNCTION mongo_cdc.after_drop IS
    'internal: propagates or rejects drops of objects that a sync uses';
COMMENT ON EVENT TRIGGER mongo_cdc_before_index IS
    'checks CREATE INDEX CONCURRENTLY before it commits anything';
COMMENT ON EVENT TRIGGER mongo_cdc_after_alter IS
    'propagates ALTER and CREATE commands to syncs';
COMMENT ON EVENT TRIGGER mongo_cdc_after_drop IS
    'propagates DROP commands to syncs';

-- A column added here needs a default or must be nullable, so that a dump of 1.0 restores.

-- Evidence that MongoDB's history still contains the changes that a snapshot reflects.
ALTER TABLE mongo_cdc.checkpoints ADD anchors jsonb NOT NULL DEFAULT '[]';
COMMENT ON COLUMN mongo_cdc.checkpoints.anchors IS
    'internal: for each shard, the position of the last event that the rows reflect';

ALTER TABLE mongo_cdc.checkpoints ADD capture_method text;
COMMENT ON COLUMN mongo_cdc.checkpoints.capture_method IS
    'where the last change event was read: oplog or change_stream; NULL if the sync reads none';

ALTER TABLE mongo_cdc.sync_chunks ADD anchor_event_time bigint;
COMMENT ON COLUMN mongo_cdc.sync_chunks.anchor_event_time IS
    'internal: position of the last event that the chunk reflects, if after the checkpoint';
ALTER TABLE mongo_cdc.checkpoints
    ADD shards text[],
    ADD topology_time bigint NOT NULL DEFAULT 0;
COMMENT ON COLUMN mongo_cdc.checkpoints.shards
    IS 'the shards that can have events after the position; NULL on a replica set, or if unknown';
COMMENT ON COLUMN mongo_cdc.checkpoints.topology_time
    IS 'internal: cluster time of the addShard or removeShard that produced that set; 0 if unknown';

ALTER TABLE mongo_cdc.sync_tables ADD unwind_paths text;
COMMENT ON COLUMN mongo_cdc.sync_tables.unwind_paths
    IS 'the arrays of an inferred child table; NULL for other tables';

ALTER TABLE mongo_cdc.sync_feeds ADD incomplete boolean NOT NULL DEFAULT false;
COMMENT ON COLUMN mongo_cdc.sync_feeds.incomplete
    IS 'internal: the collection was dropped before its last changes could be read';

CREATE FUNCTION mongo_cdc.can_monitor(owner regrole) RETURNS boolean
LANGUAGE sql STABLE PARALLEL SAFE
RETURN pg_has_role(owner, 'USAGE') OR pg_has_role('pg_monitor', 'USAGE');
COMMENT ON FUNCTION mongo_cdc.can_monitor IS
    'internal: whether the current user sees the syncs of a role in status, targets and alerts';

CREATE VIEW mongo_cdc.mismatch_counts AS
SELECT target, name, sum(count) AS count FROM mongo_cdc.sync_misfits
WHERE writer >= 0 GROUP BY target, name HAVING sum(count) > 0;
COMMENT ON VIEW mongo_cdc.mismatch_counts
    IS 'internal: the rows with a type mismatch in each column; under the empty name, all rows';

CREATE OR REPLACE VIEW mongo_cdc.targets WITH (security_barrier) AS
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
    (SELECT coalesce(jsonb_object_agg(m.name, m.count), '{}')
        FROM mongo_cdc.mismatch_counts m WHERE m.target = t.id AND m.name <> '') AS misfits,
    coalesce(f.incomplete, false) AS incomplete
FROM mongo_cdc.syncs s
    JOIN mongo_cdc.sync_tables t ON t.sync = s.id AND t.target IS NOT NULL,
    LATERAL (
        SELECT string_agg(database || '.' || collection, ', ' ORDER BY database, collection) AS namespace,
            bool_or(state IN ('pending', 'copying', 'catching up')) AS loading,
            bool_and(state = 'dropped') AS dropped,
            bool_or(incomplete) AS incomplete,
            sum(expected)::bigint AS expected,
            sum(CASE state WHEN 'pending' THEN 0
                WHEN 'copying' THEN greatest(copied,
                    (SELECT sum(c.copied) FROM mongo_cdc.sync_chunks c WHERE c.feed = f.id))
                ELSE copied END)::bigint AS copied
        FROM mongo_cdc.sync_feeds f WHERE f.target = t.id) f
WHERE mongo_cdc.can_monitor(s.owner);
COMMENT ON COLUMN mongo_cdc.targets.incomplete
    IS 'the rows kept from a dropped collection may differ from its last state';
-- Not dumped, like the slots themselves; pg_upgrade keeps both.
CREATE TABLE mongo_cdc.sync_slots (
    sync integer PRIMARY KEY,
    slot_name name NOT NULL UNIQUE,
    confirmed_lsn bigint NOT NULL DEFAULT 0
);
COMMENT ON TABLE mongo_cdc.sync_slots IS 'internal: the replication slot of each outbound sync';
COMMENT ON COLUMN mongo_cdc.sync_slots.confirmed_lsn
    IS 'position at which the sync left the slot, or 0 while it is advancing the slot';

-- The lease in MongoDB lists the sessions that write to a collection.
DROP TABLE mongo_cdc.sync_sessions;

CREATE TABLE mongo_cdc.sync_leases (
    target integer PRIMARY KEY,
    checksum bigint,
    sessions bytea,
    takeover_identity bigint,
    was_in_use boolean NOT NULL DEFAULT false
) WITH (fillfactor = 50);
SELECT pg_extension_config_dump('mongo_cdc.sync_leases', '');
COMMENT ON TABLE mongo_cdc.sync_leases IS 'internal: the state of the lease of each outbound table';
COMMENT ON COLUMN mongo_cdc.sync_leases.checksum IS 'of the last WAL position stored in the lease';
COMMENT ON COLUMN mongo_cdc.sync_leases.takeover_identity
    IS 'hash of the database in which resync() or sync_table() has allowed a takeover';
COMMENT ON COLUMN mongo_cdc.sync_leases.was_in_use IS 'another owner was seen to renew the lease';

-- Version 1.0 derived the slot's name from the OID of the publication.
INSERT INTO mongo_cdc.sync_slots (sync, slot_name)
SELECT s.id, r.slot_name
FROM mongo_cdc.syncs s
    JOIN pg_publication p ON p.pubname = 'mongo_cdc_' || s.id
    JOIN pg_replication_slots r ON r.slot_name = format('mongo_cdc_%s_%s', r.datoid, p.oid)
WHERE r.database = current_database();

-- It lost track of a slot when pg_upgrade changed that OID.
SELECT pg_drop_replication_slot(slot_name)
FROM pg_replication_slots
WHERE database = current_database() AND NOT active
    AND slot_name ~ format('^mongo_cdc_%s_[0-9]+$', datoid)
    AND slot_name NOT IN (SELECT slot_name FROM mongo_cdc.sync_slots);

DROP FUNCTION mongo_cdc.retyped_value, mongo_cdc.retyped_extra;

CREATE TABLE mongo_cdc.sync_widenings (
    id integer PRIMARY KEY DEFAULT nextval('mongo_cdc.sync_ids'),
    target integer NOT NULL,
    field text NOT NULL,
    old_type regtype NOT NULL,
    new_type regtype NOT NULL,
    bson_type text,
    needs_resync boolean NOT NULL DEFAULT false,
    phase text NOT NULL DEFAULT 'replacing' CHECK (phase IN ('replacing', 'searching', 'finishing')),
    blocker text,
    hint text,
    permanent boolean NOT NULL DEFAULT false,
    blocked_at timestamptz,
    UNIQUE (target, field)
);
COMMENT ON TABLE mongo_cdc.sync_widenings IS
    'internal: the columns that are being widened, and what blocks each';
SELECT pg_extension_config_dump('mongo_cdc.sync_widenings', '');

CREATE TABLE mongo_cdc.sync_deferred_changes (
    widening integer,
    number bigint DEFAULT nextval('mongo_cdc.sync_pages'),
    changes bytea NOT NULL,
    key bytea,
    PRIMARY KEY (widening, number)
);
CREATE INDEX sync_deferred_changes_by_key ON mongo_cdc.sync_deferred_changes (key);
COMMENT ON INDEX mongo_cdc.sync_deferred_changes_by_key IS
    'internal: finds the deferred change that a later one supersedes';
ALTER TABLE mongo_cdc.sync_deferred_changes ALTER changes SET STORAGE EXTERNAL;
COMMENT ON TABLE mongo_cdc.sync_deferred_changes IS
    'internal: changes that are applied when a column has been widened';
SELECT pg_extension_config_dump('mongo_cdc.sync_deferred_changes', '');

CREATE FUNCTION mongo_cdc.fill_replacement_column() RETURNS trigger
AS 'MODULE_PATHNAME', 'mcdc_fill_replacement_column' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.fill_replacement_column IS
    'internal: copies a column that is being widened to its replacement';

CREATE FUNCTION mongo_cdc.before_alter() RETURNS event_trigger
AS 'MODULE_PATHNAME', 'mcdc_before_alter' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.before_alter IS
    'internal: the function of the event trigger mongo_cdc_before_alter';
CREATE EVENT TRIGGER mongo_cdc_before_alter ON ddl_command_start WHEN TAG IN ('ALTER TABLE')
    EXECUTE FUNCTION mongo_cdc.before_alter();
COMMENT ON EVENT TRIGGER mongo_cdc_before_alter IS
    'lets a partition be attached while a column is being widened';
ALTER EVENT TRIGGER mongo_cdc_before_alter ENABLE ALWAYS;

CREATE OR REPLACE VIEW mongo_cdc.sync_phases AS
SELECT s.id AS sync, t.loading OR r.loading AS loading,
    NOT (t.loading OR r.loading OR t.busy OR r.busy OR w.widening) AS done,
    w.widening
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
        FROM mongo_cdc.sync_rules r WHERE r.sync = s.id) r,
    LATERAL (
        SELECT count(*) > 0 AS widening
        FROM mongo_cdc.sync_widenings w JOIN mongo_cdc.sync_tables t ON t.id = w.target
        WHERE t.sync = s.id) w;

CREATE OR REPLACE VIEW mongo_cdc.status WITH (security_barrier) AS
SELECT s.name,
    CASE WHEN a.sync IS NULL THEN 'paused'
        WHEN s.trouble IS NOT NULL THEN s.trouble
        WHEN p.done THEN 'done'
        WHEN m.pid IS NULL AND (m.starved IS NOT NULL OR c.cluster_time IS NULL) THEN 'starting'
        WHEN p.loading THEN 'snapshot'
        ELSE 'streaming' END AS state,
    m.pid,
    l.applied_through,
    c.consistent AND NOT p.loading AND NOT p.widening AND r.parked_rows = 0
        AND NOT EXISTS (SELECT FROM mongo_cdc.sync_tables t
            WHERE t.sync = s.id AND t.target IS NOT NULL AND t.evolve_due) AS consistent,
    l.lag,
    c.oplog_window - least(l.lag, c.oplog_window) AS oplog_headroom,
    (SELECT pg_current_wal_lsn() - r.restart_lsn
        FROM mongo_cdc.sync_slots o JOIN pg_replication_slots r USING (slot_name)
        WHERE o.sync = s.id
            AND r.database = current_database() AND NOT pg_is_in_recovery()) AS wal_held,
    CASE WHEN m.starved THEN 'no background worker is free'
        WHEN s.trouble IS NULL THEN 'recovered from: ' || e.message
        ELSE e.message END AS last_error,
    CASE WHEN m.starved THEN 'Raise max_worker_processes.'
        WHEN a.sync IS NULL AND NOT s.paused
            THEN 'A restored or copied sync starts only with mongo_cdc.resume().'
        WHEN s.trouble IS NOT NULL AND e.is_owner THEN s.error_hint END AS error_hint,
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
    clock_timestamp() - m.last_record_at AS source_idle_time,
    c.capture_method
FROM mongo_cdc.syncs s
    JOIN mongo_cdc.checkpoints c USING (name)
    JOIN mongo_cdc.sync_phases p ON p.sync = s.id
    LEFT JOIN mongo_cdc.sync_activations a ON a.sync = s.id
        AND a.database = (SELECT oid FROM pg_database WHERE datname = current_database()),
    mongo_cdc.metrics(s.id) m,
    -- A message or a hint can contain document values.
    LATERAL (
        SELECT is_owner,
            CASE WHEN is_owner THEN s.last_error ELSE 'SQLSTATE ' || s.last_sqlstate END AS message
        FROM pg_has_role(s.owner, 'USAGE') is_owner) e,
    LATERAL (SELECT count(*) AS parked_rows FROM mongo_cdc.rejects r WHERE r.name = s.name) r,
    LATERAL (
        SELECT through AS applied_through,
            CASE WHEN through > now THEN interval '0' ELSE now - through END AS lag
        FROM greatest(c.cluster_time, m.current_at) through, clock_timestamp() now) l
WHERE mongo_cdc.can_monitor(s.owner);

CREATE TABLE mongo_cdc.dropped_columns (
    target integer NOT NULL,
    name name NOT NULL,
    field text NOT NULL,
    bson_type text,
    former_target regclass -- set while the table is in no sync
);
-- A field path can be too long for an index, so the table has no primary key.
ALTER TABLE mongo_cdc.dropped_columns REPLICA IDENTITY FULL;
COMMENT ON TABLE mongo_cdc.dropped_columns
    IS 'internal: the inferred columns that a user has dropped, whose fields are excluded';
SELECT pg_extension_config_dump('mongo_cdc.dropped_columns', '');

-- Version 1.0 counted events instead of rows.
UPDATE mongo_cdc.sync_tables SET evolve_due = true
WHERE id IN (SELECT target FROM mongo_cdc.sync_misfits);

CREATE FUNCTION mongo_cdc.abandoned_undo_logs(
    OUT server text, OUT role oid, OUT created_at timestamptz) RETURNS SETOF record
AS 'MODULE_PATHNAME', 'mcdc_abandoned_undo_logs' LANGUAGE C ROWS 1;
COMMENT ON FUNCTION mongo_cdc.abandoned_undo_logs IS
    'internal: the undo logs of interrupted commits that the current user may see';

CREATE PROCEDURE mongo_cdc.rollback_writes(server name)
AS 'MODULE_PATHNAME', 'mcdc_rollback_writes' LANGUAGE C;
COMMENT ON PROCEDURE mongo_cdc.rollback_writes IS
    'undoes the writes that interrupted commits have left in MongoDB';

-- Does not contact MongoDB.  Error messages can contain document values, so they are not shown.
CREATE VIEW mongo_cdc.alerts (sync, target, severity, problem, detail, hint)
WITH (security_barrier) AS
SELECT v.name, NULL::regclass, a.severity, a.problem, a.detail, a.hint
FROM mongo_cdc.status v
    JOIN mongo_cdc.syncs s USING (name),
    LATERAL (VALUES
        (v.state = 'error', 'error', 'sync failed',
            format('The sync stopped with SQLSTATE %s at %s.', s.last_sqlstate, s.last_error_at),
            'See last_error and error_hint in mongo_cdc.status.'),
        (v.state = 'retrying', 'warning', 'sync is retrying',
            format('The last attempt failed with SQLSTATE %s at %s.', s.last_sqlstate, s.last_error_at),
            'See last_error and error_hint in mongo_cdc.status.'),
        (v.state IN ('starting', 'snapshot', 'streaming') AND v.pid IS NULL AND NOT pg_is_in_recovery(),
            'warning', 'no worker',
            'The sync is active, but no process is running it.',
            'Add mongo_cdc_fdw to shared_preload_libraries, enable mongo_cdc.start_workers, '
                'or raise max_worker_processes.'),
        (v.state = 'paused' AND NOT s.paused, 'warning', 'sync was not resumed',
            'A restored or copied sync does not start automatically.',
            format('SELECT mongo_cdc.resume(%L);', v.name)),
        (v.state = 'streaming' AND v.lag > interval '5 min', 'warning', 'high lag',
            format('The lag is %s.', date_trunc('second', v.lag)),
            'Look for a lock wait of the worker in pg_stat_activity, and compare the clocks of both servers.'),
        (v.wal_held > least(pg_size_bytes('10 GB'),
                nullif(pg_size_bytes(current_setting('max_slot_wal_keep_size')), -1) / 2),
            'warning', 'high WAL retention',
            format('The replication slot retains %s of WAL.', pg_size_pretty(v.wal_held)),
            'Let the sync catch up, end long transactions, or drop the sync.'),
        (v.state <> 'done' AND v.lag > interval '1 min' AND v.oplog_headroom < v.lag,
            'warning', 'low oplog headroom',
            format('The lag is %s, and the resume position leaves the oplog in about %s.',
                date_trunc('second', v.lag), date_trunc('second', v.oplog_headroom)),
            'Resume the sync if it is paused, or enlarge the oplog with replSetResizeOplog.')
    ) a (applies, severity, problem, detail, hint)
WHERE a.applies
UNION ALL
SELECT s.name, r.target, 'warning', 'rejected documents',
    format('Documents in mongo_cdc.rejects: %s.', count(*)),
    format('Fix the errors that mongo_cdc.rejects shows, and run SELECT mongo_cdc.retry_rejects(%L);', s.name)
FROM mongo_cdc.syncs s JOIN mongo_cdc.rejects r USING (name)
WHERE mongo_cdc.can_monitor(s.owner)
GROUP BY s.name, r.target
UNION ALL
SELECT s.name, t.target, CASE WHEN w.permanent THEN 'error' ELSE 'warning' END, 'widening is blocked',
    format('Column %I cannot be widened from %s to %s: %s.',
        coalesce(c.name, w.field), w.old_type, w.new_type,
        CASE WHEN pg_has_role(s.owner, 'USAGE') THEN w.blocker
            ELSE 'only the owner of the sync sees the cause' END),
    CASE WHEN pg_has_role(s.owner, 'USAGE') THEN w.hint END
FROM mongo_cdc.syncs s
    JOIN mongo_cdc.sync_tables t ON t.sync = s.id
    JOIN mongo_cdc.sync_widenings w ON w.target = t.id
    LEFT JOIN mongo_cdc.sync_columns c ON c.target = t.id AND c.field = w.field
WHERE mongo_cdc.can_monitor(s.owner)
    AND (w.permanent OR w.blocked_at < clock_timestamp() - interval '2 s')
UNION ALL
SELECT NULL, NULL, 'error', 'interrupted commit',
    format('A commit of role %s at %s may have left some of its writes on server %I.',
        role::regrole, created_at, server),
    format('CALL mongo_cdc.rollback_writes(%L);', server)
FROM mongo_cdc.abandoned_undo_logs()
UNION ALL
SELECT sync, target, 'warning', 'incomplete table',
    'A collection was dropped before its last changes were read, so its rows may differ from its last state.',
    format('Restore the collection, or keep the rows with SELECT mongo_cdc.remove_table(%L, %L);', sync, target)
FROM mongo_cdc.targets
WHERE incomplete
UNION ALL
SELECT sync, target, 'warning', 'collection is missing',
    format('Collection %s does not exist.', namespace),
    format('Create the collection, or keep the table with SELECT mongo_cdc.remove_table(%L, %L);', sync, target)
FROM mongo_cdc.targets
WHERE state = 'dropped' AND NOT incomplete
UNION ALL
SELECT v.sync, v.target, 'warning', 'type mismatches',
    format('In %s of %s rows, the value for column %I %s and is stored in the extra column.',
        m.count, total.count, m.name, CASE WHEN is_index THEN 'is not an array' ELSE 'has another type' END),
    format(CASE WHEN is_index THEN 'Change the values to arrays in MongoDB. To find them, run SELECT * FROM %s WHERE %I = -1;'
        ELSE 'ALTER TABLE %s ALTER %2$I TYPE jsonb USING to_jsonb(%2$I);' END, v.target, m.name)
FROM mongo_cdc.targets v
    JOIN mongo_cdc.sync_tables t USING (target)
    JOIN mongo_cdc.mismatch_counts m ON m.target = t.id AND m.name <> ''
    JOIN mongo_cdc.mismatch_counts total ON total.target = t.id AND total.name = '',
    LATERAL (SELECT EXISTS (SELECT FROM mongo_cdc.sync_columns c
            WHERE c.target = t.id AND c.name = m.name AND c.metadata = 'array_index')
        OR EXISTS (SELECT FROM pg_attribute a, unnest(a.attfdwoptions) setting
            WHERE a.attrelid = t.source AND a.attname = m.name AND setting ~* '^metadata=array.index$')
    ) mismatch (is_index)
WHERE m.count * 10 > total.count AND v.state <> 'snapshot'
    AND NOT EXISTS (SELECT FROM mongo_cdc.sync_widenings w JOIN mongo_cdc.sync_columns c USING (target, field)
        WHERE w.target = t.id AND c.name = m.name);
COMMENT ON VIEW mongo_cdc.alerts IS 'the problems that need attention; empty if there are none';
GRANT SELECT ON mongo_cdc.alerts TO PUBLIC;

-- No command rewrites a target to change the type of its key.
DROP FUNCTION mongo_cdc.key_as_text;

-- A target may have any unique index.
DROP EVENT TRIGGER mongo_cdc_before_index;
DROP FUNCTION mongo_cdc.before_index;

CREATE FUNCTION mongo_cdc.reject_local_write() RETURNS trigger
AS 'MODULE_PATHNAME', 'mcdc_reject_local_write' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.reject_local_write IS
    'internal: rejects a write that would make a target differ from its source';
REVOKE ALL ON FUNCTION mongo_cdc.reject_local_write FROM PUBLIC;

CREATE FUNCTION mongo_cdc.protect_restored_target() RETURNS trigger
AS 'MODULE_PATHNAME', 'mcdc_protect_restored_target' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.protect_restored_target IS
    'internal: creates the triggers that reject local writes, which a dump omits';
REVOKE ALL ON FUNCTION mongo_cdc.protect_restored_target FROM PUBLIC;

CREATE TRIGGER protect_restored_target AFTER INSERT ON mongo_cdc.sync_tables
    FOR EACH ROW EXECUTE FUNCTION mongo_cdc.protect_restored_target();
COMMENT ON TRIGGER protect_restored_target ON mongo_cdc.sync_tables IS
    'internal: protects the targets of a restored sync';

-- The targets of 1.0 accept local writes, and their foreign keys may be violated.
CREATE FUNCTION mongo_cdc.protect_target(target regclass) RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_protect_upgraded_target' LANGUAGE C STRICT;
CREATE FUNCTION mongo_cdc.invalidate_foreign_keys(target regclass, include_referencing boolean)
RETURNS void
AS 'MODULE_PATHNAME', 'mcdc_invalidate_upgraded_foreign_keys' LANGUAGE C STRICT;
SELECT mongo_cdc.protect_target(target),
    mongo_cdc.invalidate_foreign_keys(target, options->>'mode' IS DISTINCT FROM 'changelog')
FROM mongo_cdc.sync_tables;
DROP FUNCTION mongo_cdc.protect_target, mongo_cdc.invalidate_foreign_keys;

CREATE FUNCTION mongo_cdc.list_sync_options(
    sync text, OUT target regclass, OUT name text, OUT value text, OUT source text)
RETURNS SETOF record
AS 'MODULE_PATHNAME', 'mcdc_list_sync_options' LANGUAGE C STRICT;
COMMENT ON FUNCTION mongo_cdc.list_sync_options IS 'implements the view mongo_cdc.sync_options';

CREATE VIEW mongo_cdc.sync_options WITH (security_barrier) AS
SELECT s.name AS sync, o.*
FROM mongo_cdc.syncs s,
    mongo_cdc.list_sync_options(CASE WHEN pg_has_role(s.owner, 'USAGE') THEN s.name END) o;
COMMENT ON VIEW mongo_cdc.sync_options IS 'each option in effect for a sync, and where it was set';
GRANT SELECT ON mongo_cdc.sync_options TO PUBLIC;

CREATE FUNCTION mongo_cdc.describe_indexes(name text)
RETURNS TABLE (target regclass, index_name text, definition text, skip_reason text)
AS 'MODULE_PATHNAME', 'mcdc_describe_indexes' LANGUAGE C;
COMMENT ON FUNCTION mongo_cdc.describe_indexes IS
    'the CREATE INDEX statement that matches each secondary index of the synced collections';
CREATE EVENT TRIGGER mongo_cdc_after_user_mapping ON ddl_command_end
    WHEN TAG IN ('CREATE USER MAPPING', 'ALTER USER MAPPING', 'DROP USER MAPPING')
    EXECUTE FUNCTION mongo_cdc.after_alter();
COMMENT ON EVENT TRIGGER mongo_cdc_after_user_mapping IS
    'resyncs tables with hashed fields when their key changes';
ALTER EVENT TRIGGER mongo_cdc_after_user_mapping ENABLE ALWAYS;
