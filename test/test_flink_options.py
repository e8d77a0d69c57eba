"""Every option of Flink's MongoDB connector and catalog is accepted under its Flink name or
raises an explanatory notice, and every option of the extension has a test of its effect."""

import re

import pytest

from support import ROOT, raises, wait_until
from support.inbound import create_collection_with_images, get_status, start_sync, wait_for_sync

# Each option lists all of its keywords, or one sample value if it has none.
CONNECTION = {
    "uri": ["mongodb://127.0.0.1/"],
    "hosts": ["127.0.0.1:3717,127.0.0.1:3718,"],
    "scheme": ["mongodb", "mongodb+srv"],
    "connection.options": ["connectTimeoutMS=12000&socketTimeoutMS=13000"],
}
CREDENTIALS = {"username": ["reader"], "password": ["p@ss:word"]}
NAMESPACE = {"database": ["store", "store_.*"], "collection": ["orders", "orders_.*"]}
SCAN = {
    "scan.startup.mode": ["initial", "latest-offset", "timestamp", "snapshot"],
    "scan.startup.timestamp-millis": ["1700000000000"],
    "batch.size": ["1024"],
    "scan.fetch-size": ["2048"],
    "copy.existing.pipeline": ['[{"$match": {"open": true}}]'],
    "copy.existing.max.threads": ["4"],
    "poll.max.batch.size": ["1024"],
    "poll.await.time.ms": ["1000"],
    "heartbeat.interval.ms": ["0"],
    "scan.incremental.snapshot.enabled": ["true", "false"],
    "scan.incremental.snapshot.chunk.size.mb": ["64"],
    "scan.incremental.snapshot.chunk.samples": ["20"],
    "scan.full-changelog": ["true", "false"],
    "scan.cursor.no-timeout": ["true", "false"],
    "scan.ignore-delete.enabled": ["true", "false"],
    "initial.snapshotting.pipeline": ['[{"$match": {"open": true}}]'],
    "initial.snapshotting.max.threads": ["4"],
    "scan.change-stream.reading.parallelism": ["1"],
}
LOOKUP = {
    "lookup.cache": ["NONE", "PARTIAL"],
    "lookup.max-retries": ["3"],
    "lookup.retry.interval": ["1s"],
    "lookup.partial-cache.expire-after-access": ["500ms", "5s", "10min", "1h", "1d"],
    "lookup.partial-cache.expire-after-write": ["10min"],
    "lookup.partial-cache.max-rows": ["100"],
    "lookup.partial-cache.cache-missing-key": ["true", "false"],
}
SINK = {
    "sink.buffer-flush.max-rows": ["1000"],
    "sink.buffer-flush.interval": ["1s"],
    "sink.delivery-guarantee": ["none", "at-least-once"],
    "sink.max-retries": ["3"],
    "sink.retry.interval": ["1s"],
    "sink.parallelism": ["2"],
    "sink.delete-strategy": ["CHANGELOG_STANDARD", "IGNORE_DELETE", "PARTIAL_UPDATE", "IGNORE_ALL"],
}
INFERENCE = {
    "default-database": ["store"],
    "max.fetch.records": ["100"],
    "scan.max.pre.fetch.records": ["50"],
    "schema.inference.strategy": ["continuous", "static"],
    "scan.flatten-nested-columns.enabled": ["true", "false"],
    "scan.flatten-nested-columns.enable": ["true", "false"],
    "scan.flatten.nested-documents.enabled": ["true", "false"],
    "scan.primitive-as-string": ["true", "false"],
    "scan.all.primitives.as-string.enabled": ["true", "false"],
    "metadata.list": ["ts_ms", "op_ts", "ts_ms,op_ts"],
}
IGNORED = {
    "connector": ["mongodb", "mongodb-cdc"],
    "type": ["mongodb"],
    "initial.snapshotting.queue.size": ["10240"],
    "scan.change-stream.reading.queue-size": ["16384"],
    "scan.incremental.snapshot.backfill.skip": ["true", "false"],
    "copy.existing.queue.size": ["10240"],
    "scan.newly-added-table.enabled": ["true", "false"],
    "scan.partition.strategy": ["single", "sample", "split-vector", "sharded", "default"],
    "scan.partition.size": ["64mb"],
    "scan.partition.record-size": ["1000"],
    "scan.partition.samples": ["10"],
    "filter.handling.policy": ["always", "never"],
    "chunk-meta.group.size": ["1000"],
    "scan.incremental.close-idle-reader.enabled": ["true", "false"],
    "scan.incremental.snapshot.unbounded-chunk-first.enabled": ["true", "false"],
}
METRICS = """numBytesIn numBytesInPerSecond numRecordsIn numRecordsInPerSecond numRecordsInErrors
    currentFetchEventTimeLag currentEmitEventTimeLag watermarkLag sourceIdleTime""".split()

# The options whose effect each file tests.
OPTIONS_BY_TEST_FILE = {
    "test/client/test_connections.py": """uri hosts connection_options username password
        tls_certificate_key_file_password password_required database collection""",
    "test/test_flink_options.py": "scheme metadata",
    "test/fdw/test_queries.py": """lookup_cache lookup_max_retries lookup_retry_interval
        lookup_partial_cache_expire_after_access lookup_partial_cache_expire_after_write
        lookup_partial_cache_max_rows lookup_partial_cache_cache_missing_key""",
    "test/fdw/test_write_statements.py": """primary_key updatable sink_buffer_flush_max_rows
        sink_delete_strategy""",
    "test/fdw/test_write_transactions.py": """sink_buffer_flush_interval sink_delivery_guarantee
        sink_max_retries sink_retry_interval sink_parallelism""",
    "test/inbound/test_sync_options.py": """exclude_fields batch_size scan_cursor_no_timeout
        schema_inference_strategy scan_startup_mode scan_startup_timestamp_millis mode
        scan_full_changelog scan_ignore_delete_enabled initial_snapshotting_pipeline
        initial_snapshotting_max_threads scan_incremental_snapshot_enabled
        scan_incremental_snapshot_chunk_size_mb scan_incremental_snapshot_chunk_samples
        poll_max_batch_size poll_await_time_ms heartbeat_interval_ms
        scan_change_stream_reading_parallelism on_error on_drop existing_rows""",
    "test/outbound/test_replication_slot.py": "on_history_lost",
    "test/inbound/test_oplog_reader.py": "capture_method",
    "test/inbound/test_write_protection.py": "target_writes",
    "test/fdw/test_unwind.py": "unwind_paths",
    "test/inbound/test_child_tables.py": "max_unwind_depth",
    "test/test_hashing.py": "hash_fields hash_key",
    "test/test_transforms.py": "cast_from json_format uuid_representation",
    "sql/scan.sql": "filter pipeline",
    "sql/types.sql": "field bson_type",
    "sql/inference.sql": """max_fetch_records scan_flatten_nested_columns_enabled
        scan_primitive_as_string metadata_list column_names max_columns exclude_collections""",
    "sql/flink_examples.sql": "default_database",
    "test/inbound/test_changelog.py": "format",
}


def expand_options(*groups):
    return [{name: v} for group in groups for name, values in group.items() for v in values]


def collect_notices(pg, statement, *parameters):
    """Runs `statement`, rolls it back and returns its notices."""
    pg.notices.clear()
    pg.execute_sql("BEGIN")
    try:
        pg.execute_sql(statement, *parameters)
    finally:
        pg.execute_sql("ROLLBACK")
    return "".join(pg.notices)


def get_server_notices(pg, options):
    # The server is only declared; no connection is made.
    address = {} if {"uri", "hosts"} & set(options) else {"hosts": "db.example.test"}
    declaration = "CREATE SERVER s FOREIGN DATA WRAPPER mongo_cdc_fdw"
    return collect_notices(pg, f"{declaration} {pg.format_options(address | options)}")


def get_table_notices(pg, options):
    return collect_notices(
        pg, f"CREATE FOREIGN TABLE t (_id text) SERVER mongo {pg.format_options(options)}"
    )


def test_flink_options_are_accepted_without_notice(pg):
    cached = {"lookup.cache": "PARTIAL"}
    for options in expand_options(CONNECTION, SCAN, LOOKUP, SINK, INFERENCE):
        assert get_server_notices(pg, cached | options) == "", options
    for options in expand_options(NAMESPACE, SCAN, LOOKUP, SINK):
        assert get_table_notices(pg, cached | options) == "", options
    for options in expand_options(CREDENTIALS):
        mapping = f"CREATE USER MAPPING FOR PUBLIC SERVER mongo {pg.format_options(options)}"
        assert collect_notices(pg, mapping) == "", options


def test_ignored_flink_options_raise_explanatory_notice(pg, mongo):
    mongo.create_collection("items")
    pipeline = "SELECT mongo_cdc.sync_database('mongo', %s, options => %s)"
    for options in expand_options(IGNORED):
        call_notices = collect_notices(pg, pipeline, mongo.name, options)
        for notices in (
            get_server_notices(pg, options),
            get_table_notices(pg, options),
            call_notices,
        ):
            assert re.search(r"is not needed\nDETAIL:  \w.{20,}", notices), options


def test_option_in_wrong_context_hints_at_correct_context(pg):
    for group, context in (CONNECTION, "a server"), (CREDENTIALS, "user mapping"):
        for options in expand_options(group):
            with raises("fdw_invalid_option_name", f"HINT.*{context}"):
                get_table_notices(pg, options)
    for name in "scan.flatten-nested-columns.enabled", "scan.primitive-as-string":
        assert "columns are declared" in get_table_notices(pg, {name: "true"})
    with raises("fdw_invalid_attribute_value", "at-least-once"):
        get_table_notices(pg, {"sink.delivery-guarantee": "exactly-once"})


def test_option_names_of_other_wrappers_suggest_equivalent(pg):
    for alias, supported in ("address", "hosts"), ("ssl", "connection_options"):
        with raises("fdw_invalid_option_name", f'Perhaps you meant "{supported}"'):
            get_server_notices(pg, {alias: "x"})
    for alias, supported in ("table_name", "collection"), ("copy.existing", "scan_startup_mode"):
        with raises("fdw_invalid_option_name", f'Perhaps you meant "{supported}"'):
            get_table_notices(pg, {alias: "x"})


def test_unrelated_option_is_not_suggested(pg):
    for name in "scan.unknown-feature.enabled", "errors.log.enable", "color":
        with raises("fdw_invalid_option_name", "HINT:  The view mongo_cdc.options lists"):
            get_table_notices(pg, {name: "true"})
    with raises("fdw_invalid_attribute_value", "HINT:  Remove it"):
        get_server_notices(pg, {"connection_options": "color=red"})


def test_doc_column_of_mongo_fdw_returns_document(pg, mongo):
    document = {"_id": 1, "__doc": "stored"}
    mongo.items.insert_one(document)
    for type_name in "json", "jsonb", "text", "varchar":
        pg.create_foreign_table(f"as_{type_name}", f"__doc {type_name}", collection="items")
        assert pg.fetch_value(f"SELECT __doc::jsonb FROM as_{type_name}") == document
    pg.execute_sql(f'IMPORT FOREIGN SCHEMA "{mongo.name}" FROM SERVER mongo INTO public')
    assert pg.fetch_value("SELECT __doc FROM items") == "stored"


def test_srv_scheme_rejects_host_list(pg):
    hosts = {"hosts": "127.0.0.1:1,127.0.0.1:2"}
    assert get_server_notices(pg, hosts | {"scheme": "mongodb"}) == ""
    with raises(match="(?i)srv"):
        get_server_notices(pg, hosts | {"scheme": "mongodb+srv"})


def test_every_option_has_behavior_test(pg):
    supported = pg.fetch_column("SELECT name FROM mongo_cdc.options WHERE scope <> 'flink'")
    assert sorted(" ".join(OPTIONS_BY_TEST_FILE.values()).split()) == sorted(supported)
    for file, names in OPTIONS_BY_TEST_FILE.items():
        text = re.sub("[.-]", "_", (ROOT / file).read_text())
        assert [name for name in names.split() if not re.search(rf"\b{name}\b", text)] == [], file


def test_flink_metadata_columns_are_populated(pg, mongo):
    mongo.items.insert_one({"_id": 1})
    names = "database_name text", "collection_name text", "row_kind text", "ts_ms bigint"
    columns = [f"{c} OPTIONS (metadata '{c.split()[0]}')" for c in (*names, "op_ts timestamptz")]
    start_sync(pg, "items", ", ".join(["_id integer", *columns]))
    rows = "SELECT database_name, collection_name, row_kind, ts_ms,"
    rows += " extract(epoch FROM op_ts) * 1000 FROM copy"
    assert pg.execute_sql(rows) == [(mongo.name, "items", "+I", 0, 0)]
    mongo.items.update_one({}, {"$set": {"n": 1}})
    wait_for_sync(pg)
    ((*_, kind, ts_ms, op_ts),) = pg.execute_sql(rows)
    seconds = mongo.command("ping")["operationTime"].time
    assert kind == "+U" and ts_ms == op_ts == pytest.approx(seconds * 1000, abs=60_000)


def test_flink_metrics_are_reported_in_status(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", "_id integer, n integer", on_error="park")
    mongo.items.insert_many([{"_id": 1, "n": 1}, {"_id": 2, "n": "two"}])
    wait_until(lambda: get_status(pg, "num_records_in, num_records_in_errors"), equals=(2, 1))
    columns = [re.sub("[A-Z]", r"_\g<0>", name).lower() for name in METRICS]
    values = dict(zip(METRICS, get_status(pg, ", ".join(columns))))
    assert None not in values.values()
    assert values["numBytesIn"] > 100 and values["numRecordsInPerSecond"] > 0
    assert values["currentFetchEventTimeLag"] <= values["currentEmitEventTimeLag"]


def test_flink_job_types_sync_with_full_changelog(pg, mongo, deployment):
    """A source, CREATE TABLE AS, a statement set and CREATE DATABASE AS, with Flink's hint."""
    hint = {"scan.incremental.snapshot.enabled": "true", "scan.full-changelog": "true"}
    for name in "bikes", "docks":
        create_collection_with_images(deployment, mongo, name).insert_one({"_id": 1, "n": 1})
    start_sync(pg, "bikes", "_id integer, n integer", **hint)
    jobs = [("one", "bikes"), ("both", "bikes"), ("both", "docks"), ("whole", ".*")]
    with pg.transaction():
        for name, collections in jobs:
            call = "SELECT mongo_cdc.sync_database('mongo', %s, %s, %s, %s, %s)"
            pg.execute_sql(call, mongo.name, name, collections, name, hint)
    for name in "bikes", "docks":
        mongo[name].update_one({}, {"$set": {"n": 2, "added": "later"}})

    assert pg.fetch_value("SELECT count(mongo_cdc.wait(name)) FROM mongo_cdc.checkpoints") == 4
    assert pg.execute_sql("TABLE copy") == [(1, 2)]
    for table in "one.bikes", '"both".bikes', '"both".docks', "whole.bikes", "whole.docks":
        assert pg.execute_sql(f"SELECT _id, n, added FROM {table}") == [(1, 2, "later")]
