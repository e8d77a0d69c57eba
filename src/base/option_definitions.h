/*
 * option_definitions.h
 *		The table from which all options are validated, parsed and documented.
 *
 * This file deliberately has no include guard.  The including file defines
 *
 *		MCDC_OPTION(id, name, scope, contexts, type, default, description)
 *
 * where "scope" is the heading in the manual and "contexts" is the McdcOptionContext
 * mask of where the option is accepted.  Keywords are listed in the order of their
 * C enum.
 */
/* clang-format off */

MCDC_OPTION(URI, "uri", "server", MCDC_ON_SERVER, TEXT, NULL,
	"MongoDB connection string, without credentials.")
MCDC_OPTION(HOSTS, "hosts", "server", MCDC_ON_SERVER, TEXT, NULL,
	"Comma-separated list of host[:port], as an alternative to uri.")
MCDC_OPTION(SCHEME, "scheme", "server", MCDC_ON_SERVER,
	KEYWORD("mongodb, mongodb+srv"), "mongodb",
	"Connection string scheme for hosts. mongodb+srv looks up DNS SRV records.")
MCDC_OPTION(CONNECTION_OPTIONS, "connection_options", "server", MCDC_ON_SERVER,
	TEXT, NULL,
	"Connection string options, as key=value pairs joined by &.")
MCDC_OPTION(DEFAULT_DATABASE, "default_database", "server", MCDC_ON_SERVER,
	TEXT, NULL,
	"Database of foreign tables without the database option. Defaults to the database in uri.")

MCDC_OPTION(USERNAME, "username", "user mapping", MCDC_ON_USER_MAPPING, TEXT, NULL,
	"MongoDB user name.")
MCDC_OPTION(PASSWORD, "password", "user mapping", MCDC_ON_USER_MAPPING, TEXT, NULL,
	"Password of the MongoDB user, without percent-encoding.")
MCDC_OPTION(KEY_FILE_PASSWORD, "tls_certificate_key_file_password", "user mapping",
	MCDC_ON_USER_MAPPING, TEXT, NULL,
	"Password of the private key in tlsCertificateKeyFile.")
MCDC_OPTION(HASH_KEY, "hash_key", "user mapping", MCDC_ON_USER_MAPPING, TEXT, NULL,
	"Secret key for hash_fields.")
MCDC_OPTION(PASSWORD_REQUIRED, "password_required", "user mapping", MCDC_ON_USER_MAPPING,
	BOOLEAN, "true",
	"Whether a non-superuser must authenticate with a password. Only a superuser may set it to false.")

MCDC_OPTION(DATABASE, "database", "table", MCDC_ON_TABLE, TEXT, NULL,
	"Database name or pattern. Defaults to the server's default_database.")
MCDC_OPTION(COLLECTION, "collection", "table", MCDC_ON_TABLE, TEXT, NULL,
	"Collection name or pattern. Defaults to the table's name.")
MCDC_OPTION(FILTER, "filter", "table", MCDC_ON_SOURCE | MCDC_ON_DESCRIBE, JSON, NULL,
	"MongoDB query that a document must match, in scans, snapshots and the change stream.")
MCDC_OPTION(EXCLUDE_FIELDS, "exclude_fields", "table",
	MCDC_ON_SERVER | MCDC_ON_SOURCE | MCDC_ON_DESCRIBE | MCDC_ON_CHANGES, LIST, NULL,
	"Paths of fields to omit from all columns, rejected documents, changelogs and change events.")
MCDC_OPTION(HASH_FIELDS, "hash_fields", "table",
	MCDC_ON_SERVER | MCDC_ON_SOURCE | MCDC_ON_DESCRIBE | MCDC_ON_CHANGES, LIST, NULL,
	"Paths of fields whose values are replaced with their HMAC-SHA-256 under the user mapping's hash_key.")
MCDC_OPTION(JSON_FORMAT, "json_format", "table", MCDC_ON_SYNC | MCDC_ON_CHANGES,
	KEYWORD("extended, plain"), "extended",
	"Whether jsonb columns have Extended JSON type wrappers. With plain, they are read-only.")
MCDC_OPTION(UUID_REPRESENTATION, "uuid_representation", "table",
	MCDC_ON_SYNC | MCDC_ON_DESCRIBE | MCDC_ON_COLUMN,
	KEYWORD("standard, java_legacy, csharp_legacy, python_legacy"), "standard",
	"Byte order in which uuid columns read and write binary subtype 3. It can also be set on a column.")
MCDC_OPTION(PIPELINE, "pipeline", "table", MCDC_ON_TABLE | MCDC_ON_DESCRIBE, JSON, NULL,
	"Aggregation pipeline whose result the table returns. Makes the table read-only.")
MCDC_OPTION(UNWIND_PATHS, "unwind_paths", "table", MCDC_ON_TABLE, LIST, NULL,
	"Paths of nested arrays, outermost first. The table has one row for each element, and is read-only.")
MCDC_OPTION(PRIMARY_KEY, "primary_key", "table", MCDC_ON_SOURCE | MCDC_ON_OUTBOUND,
	LIST, NULL,
	"Columns that identify a document. With this option, INSERT is an upsert.")
MCDC_OPTION(UPDATABLE, "updatable", "table", MCDC_ON_FOREIGN, BOOLEAN, "true",
	"Whether the table allows INSERT, UPDATE and DELETE.")
MCDC_OPTION(BATCH_SIZE, "batch_size", "table", MCDC_ON_FOREIGN | MCDC_ON_INBOUND,
	INTEGER(1, PG_INT32_MAX), NULL,
	"Number of documents per cursor batch. By default, batches grow to about 4 MB.")
MCDC_OPTION(CURSOR_NO_TIMEOUT, "scan_cursor_no_timeout", "table",
	MCDC_ON_FOREIGN | MCDC_ON_INBOUND, BOOLEAN, "false",
	"Prevents MongoDB from closing a cursor that has been idle for ten minutes.")

MCDC_OPTION(LOOKUP_CACHE, "lookup_cache", "table", MCDC_ON_FOREIGN,
	KEYWORD("none, partial"), "none",
	"Whether each session caches the results of lookups by key.")
MCDC_OPTION(LOOKUP_MAX_RETRIES, "lookup_max_retries", "table", MCDC_ON_FOREIGN,
	INTEGER(0, 1000000), "3",
	"Maximum number of retries of a read after a transient error.")
MCDC_OPTION(LOOKUP_RETRY_INTERVAL, "lookup_retry_interval", "table", MCDC_ON_FOREIGN,
	DURATION(0), "1s",
	"Delay before a read is retried.")
MCDC_OPTION(CACHE_EXPIRE_AFTER_ACCESS, "lookup_partial_cache_expire_after_access",
	"table", MCDC_ON_FOREIGN, DURATION(1), NULL,
	"Time after its last use at which a cache entry expires.")
MCDC_OPTION(CACHE_EXPIRE_AFTER_WRITE, "lookup_partial_cache_expire_after_write",
	"table", MCDC_ON_FOREIGN, DURATION(1), "1min",
	"Time after it was read from MongoDB at which a cache entry expires.")
MCDC_OPTION(CACHE_MAX_ROWS, "lookup_partial_cache_max_rows", "table", MCDC_ON_FOREIGN,
	INTEGER(1, PG_INT64_MAX), NULL,
	"Maximum number of cached rows for the table. The least recently used are evicted first.")
MCDC_OPTION(CACHE_MISSING_KEY, "lookup_partial_cache_cache_missing_key", "table",
	MCDC_ON_FOREIGN, BOOLEAN, "true",
	"Whether lookups that return no rows are cached too.")

MCDC_OPTION(SINK_FLUSH_MAX_ROWS, "sink_buffer_flush_max_rows", "table", MCDC_ON_SINK,
	INTEGER(1, 100000), "5000",
	"Maximum number of rows in one write command.")
MCDC_OPTION(SINK_FLUSH_INTERVAL, "sink_buffer_flush_interval", "table", MCDC_ON_SINK,
	DURATION(0), "1s",
	"Maximum time that a row is buffered before its batch is sent.")
MCDC_OPTION(SINK_DELIVERY_GUARANTEE, "sink_delivery_guarantee", "table", MCDC_ON_FOREIGN,
	KEYWORD("at-least-once, none"), "at-least-once",
	"With at-least-once, ROLLBACK undoes writes. With none, writes are sent without waiting for COMMIT and are not rolled back.")
MCDC_OPTION(SINK_MAX_RETRIES, "sink_max_retries", "table", MCDC_ON_SINK,
	INTEGER(0, 1000000), "3",
	"Maximum number of retries of a write after a transient error.")
MCDC_OPTION(SINK_RETRY_INTERVAL, "sink_retry_interval", "table", MCDC_ON_SINK,
	DURATION(0), "1s",
	"Delay before a write is retried.")
MCDC_OPTION(SINK_PARALLELISM, "sink_parallelism", "table", MCDC_ON_SINK,
	INTEGER(1, 16), NULL,
	"Number of connections that write concurrently. Defaults to 1, or to 2 for a COMMIT that is too large for a MongoDB transaction.")
MCDC_OPTION(SINK_DELETE_STRATEGY, "sink_delete_strategy", "table", MCDC_ON_SINK,
	KEYWORD("changelog_standard, ignore_delete, partial_update, ignore_all"),
	"changelog_standard",
	"Whether deletes are applied, and whether updates write NULL columns.")

MCDC_OPTION(FIELD, "field", "column", MCDC_ON_COLUMN, TEXT, NULL,
	"Path of the field, such as suppliers.0.name. Defaults to the column's name.")
MCDC_OPTION(BSON_TYPE, "bson_type", "column", MCDC_ON_COLUMN, TEXT, NULL,
	"BSON type that is written, and that is expected when reading.")
MCDC_OPTION(CAST_FROM, "cast_from", "column", MCDC_ON_COLUMN,
	KEYWORD("string, epoch_millis, epoch_seconds"), NULL,
	"Form in which MongoDB stores the column's values. Reads convert from it, and writes convert back.")
MCDC_OPTION(METADATA, "metadata", "column", MCDC_ON_COLUMN,
	KEYWORD("database_name, collection_name, op_ts, ts_ms, row_kind, document, extra, array_index"),
	NULL,
	"Metadata that the column returns instead of a field.")

MCDC_OPTION(MAX_FETCH_RECORDS, "max_fetch_records", "inference", MCDC_ON_INFERENCE,
	INTEGER(1, 1000000), "1000",
	"Number of documents sampled from each collection: random ones and those with the highest _id.")
MCDC_OPTION(FLATTEN_NESTED_COLUMNS, "scan_flatten_nested_columns_enabled", "inference",
	MCDC_ON_INFERENCE, BOOLEAN, "false",
	"Creates a separate column for each field of a subdocument.")
MCDC_OPTION(PRIMITIVE_AS_STRING, "scan_primitive_as_string", "inference",
	MCDC_ON_INFERENCE, BOOLEAN, "false",
	"Infers the type text for every scalar field.")
MCDC_OPTION(SCHEMA_INFERENCE_STRATEGY, "schema_inference_strategy", "inference",
	MCDC_ON_SERVER | MCDC_ON_SYNC_DATABASE, KEYWORD("continuous, static"), "continuous",
	"Whether columns of synced tables are added and widened as documents change.")
MCDC_OPTION(METADATA_LIST, "metadata_list", "inference", MCDC_ON_INFERENCE, LIST, NULL,
	"Metadata columns to add to inferred tables.")
MCDC_OPTION(COLUMN_NAMES, "column_names", "inference", MCDC_ON_INFERENCE,
	KEYWORD("exact, snake_case"), "exact",
	"How field names are converted to column names.")
MCDC_OPTION(MAX_COLUMNS, "max_columns", "inference", MCDC_ON_INFERENCE,
	INTEGER(1, 1500), "300",
	"Maximum number of inferred columns. Other fields are stored in _extra.")
MCDC_OPTION(MAX_UNWIND_DEPTH, "max_unwind_depth", "inference",
	MCDC_ON_SERVER | MCDC_ON_IMPORT | MCDC_ON_SYNC_DATABASE, INTEGER(0, 8), "0",
	"Number of levels of arrays of subdocuments for which child tables are created.")
MCDC_OPTION(EXCLUDE_COLLECTIONS, "exclude_collections", "inference",
	MCDC_ON_SERVER | MCDC_ON_IMPORT | MCDC_ON_SYNC_DATABASE, LIST, NULL,
	"Names or patterns of collections to skip.")

MCDC_OPTION(STARTUP_MODE, "scan_startup_mode", "sync", MCDC_ON_SYNC,
	KEYWORD("initial, latest-offset, timestamp, snapshot"), "initial",
	"How a sync starts: with a snapshot and then the change stream, with the stream from now, with the stream from a timestamp, or with a snapshot only.")
MCDC_OPTION(STARTUP_TIMESTAMP, "scan_startup_timestamp_millis", "sync", MCDC_ON_SYNC,
	INTEGER(1000, INT64CONST(4294967295000)), NULL,
	"Start time for scan_startup_mode timestamp, in milliseconds since the Unix epoch.")
MCDC_OPTION(MODE, "mode", "sync", MCDC_ON_SYNC, KEYWORD("mirror, changelog"), "mirror",
	"Whether the target has one row per document or one row per change event.")
MCDC_OPTION(FULL_CHANGELOG, "scan_full_changelog", "sync", MCDC_ON_SYNC | MCDC_ON_CHANGES,
	BOOLEAN, "false",
	"Uses pre- and post-images. A changelog gets -U rows and complete -D rows, and a mirror does not refetch updated documents.")
MCDC_OPTION(IGNORE_DELETE, "scan_ignore_delete_enabled", "sync", MCDC_ON_SYNC,
	BOOLEAN, "false",
	"Keeps the rows of deleted documents.")
MCDC_OPTION(SNAPSHOT_PIPELINE, "initial_snapshotting_pipeline", "sync", MCDC_ON_SYNC,
	JSON, NULL,
	"Aggregation pipeline that is applied to the initial snapshot only.")
MCDC_OPTION(SNAPSHOT_MAX_THREADS, "initial_snapshotting_max_threads", "sync", MCDC_ON_SYNC,
	INTEGER(1, 32), "2",
	"Maximum number of processes that copy snapshot chunks concurrently.")
MCDC_OPTION(INCREMENTAL_SNAPSHOT, "scan_incremental_snapshot_enabled", "sync",
	MCDC_ON_SYNC, BOOLEAN, "true",
	"Splits a snapshot into chunks, so that it is parallel and resumable.")
MCDC_OPTION(CHUNK_SIZE_MB, "scan_incremental_snapshot_chunk_size_mb", "sync",
	MCDC_ON_SYNC, INTEGER(1, 1048576), "64",
	"Maximum size of a snapshot chunk, in megabytes.")
MCDC_OPTION(CHUNK_SAMPLES, "scan_incremental_snapshot_chunk_samples", "sync",
	MCDC_ON_SYNC, INTEGER(1, 10000), "20",
	"Number of _id values sampled per chunk to compute the chunk boundaries.")
MCDC_OPTION(CAPTURE_METHOD, "capture_method", "sync", MCDC_ON_SYNC,
	KEYWORD("auto, change_stream"), "auto",
	"Whether a backlog is read directly from MongoDB's oplog where possible, or only the change stream is used.")
MCDC_OPTION(POLL_MAX_BATCH_SIZE, "poll_max_batch_size", "sync",
	MCDC_ON_SYNC | MCDC_ON_CHANGES, INTEGER(1, 1000000), "16384",
	"Maximum number of change events per batch, and per commit unless a MongoDB transaction has more.")
MCDC_OPTION(POLL_AWAIT_TIME, "poll_await_time_ms", "sync", MCDC_ON_SYNC,
	DURATION(1), "1s",
	"Maximum time that MongoDB waits for new change events before it returns an empty batch.")
MCDC_OPTION(HEARTBEAT_INTERVAL, "heartbeat_interval_ms", "sync", MCDC_ON_SYNC,
	DURATION(0), "10s",
	"Interval at which an idle sync saves its checkpoint. 0 disables this.")
MCDC_OPTION(READING_PARALLELISM, "scan_change_stream_reading_parallelism", "sync",
	MCDC_ON_SYNC, INTEGER(1, 8), "1",
	"Number of connections that read change events concurrently while the sync is catching up.")
MCDC_OPTION(ON_ERROR, "on_error", "sync", MCDC_ON_SYNC, KEYWORD("stop, park"), "stop",
	"Whether a document that cannot be stored stops the sync or is saved in the dead-letter table (rejects).")
MCDC_OPTION(ON_HISTORY_LOST, "on_history_lost", "sync", MCDC_ON_SYNC | MCDC_ON_OUTBOUND,
	KEYWORD("resync, stop"), "resync",
	"Action when the sync's checkpoint is no longer in the source's oplog or WAL.")
MCDC_OPTION(ON_DROP, "on_drop", "sync", MCDC_ON_SYNC, KEYWORD("keep, empty"), "keep",
	"Whether the rows of a dropped collection are kept or deleted.")
MCDC_OPTION(TARGET_WRITES, "target_writes", "sync", MCDC_ON_SYNC,
	KEYWORD("reject, allow"), "reject",
	"Whether local writes to the synced columns and rows of a target are rejected or allowed.")
MCDC_OPTION(EXISTING_ROWS, "existing_rows", "sync", MCDC_ON_SYNC | MCDC_ON_OUTBOUND,
	KEYWORD("refuse, overwrite"), "refuse",
	"Action when the target is not empty at the start of the sync.")

MCDC_OPTION(FORMAT, "format", "changes", MCDC_ON_CHANGES,
	KEYWORD("mongodb, debezium"), "mongodb",
	"JSON format of the change events.")

MCDC_OPTION(CONNECTOR, "connector", "flink", MCDC_ON_FLINK, UNNEEDED, NULL,
	"The foreign-data wrapper always connects to MongoDB.")
MCDC_OPTION(TYPE, "type", "flink", MCDC_ON_FLINK, UNNEEDED, NULL,
	"The foreign-data wrapper always connects to MongoDB.")
MCDC_OPTION(SNAPSHOT_QUEUE_SIZE, "initial_snapshotting_queue_size", "flink",
	MCDC_ON_FLINK, UNNEEDED, NULL,
	"A snapshot prefetches one batch, whose size is limited in bytes.")
MCDC_OPTION(READING_QUEUE_SIZE, "scan_change_stream_reading_queue_size", "flink",
	MCDC_ON_FLINK, UNNEEDED, NULL,
	"The buffer of prefetched change events is limited in bytes.")
MCDC_OPTION(BACKFILL_SKIP, "scan_incremental_snapshot_backfill_skip", "flink",
	MCDC_ON_FLINK, UNNEEDED, NULL,
	"Chunks need no backfill: documents that change during a snapshot are refetched after it.")
MCDC_OPTION(CHUNK_META_GROUP_SIZE, "chunk_meta_group_size", "flink", MCDC_ON_FLINK,
	UNNEEDED, NULL,
	"Chunk metadata is stored in a catalog table and is not sent between processes.")
MCDC_OPTION(CLOSE_IDLE_READER, "scan_incremental_close_idle_reader_enabled", "flink",
	MCDC_ON_FLINK, UNNEEDED, NULL,
	"Snapshot workers always exit when no chunk is left.")
MCDC_OPTION(UNBOUNDED_CHUNK_FIRST, "scan_incremental_snapshot_unbounded_chunk_first_enabled",
	"flink", MCDC_ON_FLINK, UNNEEDED, NULL,
	"A chunk is never held in memory as a whole, so the order of chunks does not matter.")
MCDC_OPTION(NEWLY_ADDED_TABLE, "scan_newly_added_table_enabled", "flink", MCDC_ON_FLINK,
	UNNEEDED, NULL,
	"A sync always captures new collections that match its pattern, and tables can be added to it at any time.")
MCDC_OPTION(PARTITION_STRATEGY, "scan_partition_strategy", "flink", MCDC_ON_FLINK,
	UNNEEDED, NULL,
	"A parallel scan always splits the collection at sampled _id values.")
MCDC_OPTION(PARTITION_SIZE, "scan_partition_size", "flink", MCDC_ON_FLINK, UNNEEDED, NULL,
	"A parallel scan derives the size of its ranges from the number of parallel workers.")
MCDC_OPTION(PARTITION_RECORD_SIZE, "scan_partition_record_size", "flink", MCDC_ON_FLINK,
	UNNEEDED, NULL,
	"A parallel scan derives the size of its ranges from the number of parallel workers.")
MCDC_OPTION(PARTITION_SAMPLES, "scan_partition_samples", "flink", MCDC_ON_FLINK,
	UNNEEDED, NULL,
	"A parallel scan chooses its own number of samples.")
MCDC_OPTION(FILTER_HANDLING_POLICY, "filter_handling_policy", "flink", MCDC_ON_FLINK,
	UNNEEDED, NULL,
	"Pushdown never changes a result. The setting mongo_cdc.pushdown turns it off.")
