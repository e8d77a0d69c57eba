"""Interactions between sync features, and between user DDL and the change stream."""

import pytest

from support import raises, wait_until
from support.inbound import assert_tables_equal, get_status, start_sync, sync_paused, wait_for_sync


@pytest.mark.on("replica_set", "sharded")
@pytest.mark.parametrize("options", [{}, {"filter": '{"a.b": {"$gt": 0}}'}], ids=["all", "filter"])
def test_retained_table_includes_rows_written_just_before_drop(pg, mongo, options):
    mongo.items.insert_many({"_id": key, "a": {"b": 1}} for key in (1, 2))
    start_sync(pg, "items", "_id integer, a jsonb", **options)
    with sync_paused(pg):
        mongo.items.update_one({"_id": 1}, {"$set": {"a.b": 2}})
        mongo.items.insert_many({"_id": key} for key in (3, 4))
        mongo.items.delete_many({"_id": {"$in": [2, 4]}})
        mongo.items.drop()
    assert sorted(pg.fetch_column("SELECT _id FROM copy")) == ([1] if options else [1, 3])


@pytest.mark.on("replica_set", "sharded")
def test_rows_are_deleted_and_reinserted_as_filter_match_changes(pg, mongo):
    mongo.items.insert_many({"_id": key, "n": 1} for key in range(3000))
    start_sync(pg, "items", "_id integer, n integer", filter='{"n": 1}')
    for query, n in ({"_id": {"$gt": 0}}, 0), ({"_id": {"$lt": 3}}, 1):
        with sync_paused(pg):
            mongo.items.update_many(query, {"$set": {"n": n}})
            mongo.items.delete_one({"_id": 2})
        assert assert_tables_equal(pg, "items")


def test_document_rejected_by_snapshot_worker_is_cleared_by_later_update(pg, mongo):
    mongo.items.insert_many({"_id": n, "v": n or "bad", "pad": "x" * 3000} for n in range(1000))
    start_sync(pg, "items", "_id integer, v integer", sync={"on_error": "park"})
    assert get_status(pg, "parked_rows") == 1
    mongo.items.update_one({"_id": 0}, {"$set": {"v": 0}})
    wait_for_sync(pg)
    assert get_status(pg, "parked_rows") == 0 and assert_tables_equal(pg, "items")


@pytest.mark.parametrize("change", ["DROP v, ADD v integer", "ALTER v TYPE integer USING 0"])
def test_column_cleared_by_ddl_is_backfilled(pg, mongo, change):
    mongo.items.insert_one({"_id": 1, "v": 7})
    start_sync(pg, "items", "_id integer, v integer")
    with pg.transaction():
        pg.execute_sql(f"ALTER TABLE copy {change}")
        assert not get_status(pg, "consistent")
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")


def test_sync_is_inconsistent_until_new_filter_is_applied(pg, mongo):
    mongo.items.insert_many([{"_id": 1}, {"_id": 2}])
    start_sync(pg, "items", "_id integer")
    with sync_paused(pg):
        pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"filter": {"_id": 1}})
        assert not get_status(pg, "consistent")
    assert pg.fetch_column("TABLE copy") == [1]


def test_stream_scope_changes_correctly_after_drops(pg, mongo):
    mongo.items.insert_one({"_id": 1})
    mongo.more.insert_one({"_id": 1})
    start_sync(pg, "items", "_id integer")
    mongo.items.drop()
    wait_for_sync(pg)
    start_sync(pg, "more", "_id integer", target="second", name="copy")
    mongo.client.drop_database(mongo.name)
    wait_for_sync(pg)
    with sync_paused(pg):
        pg.execute_sql("SELECT mongo_cdc.remove_table('copy', 'second')")
        mongo.items.insert_one({"_id": 2})
    assert pg.fetch_column("TABLE copy") == [2]


def test_reused_target_keeps_existing_column_mapping(pg, mongo):
    call = "SELECT mongo_cdc.sync_database('mongo', %s, 'public', name => 'copy', options => %s)"
    mongo.items.insert_one({"_id": 1, "goneField": 1, "lateField": 1, "v": 1})
    pg.execute_sql(call, mongo.name, {"column_names": "snake_case"})
    wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.drop_sync('copy')")
    pg.execute_sql("ALTER TABLE items ADD note text DEFAULT 'local'")
    pg.execute_sql("ALTER TABLE items RENAME late_field TO late")
    mongo.items.replace_one({}, {"v": 2, "new": 2})
    pg.execute_sql(call, mongo.name, {"existing_rows": "overwrite"})
    wait_for_sync(pg)
    mongo.items.insert_one({"_id": 2, "lateField": 3})
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE items ORDER BY 1") == [
        (1, None, None, 2, None, "local", 2),
        (2, None, 3, None, None, "local", None),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"initial_snapshotting_pipeline": [{"$sort": {"zz": 1, "a": 1}}, {"$limit": 1}]},
        {"initial_snapshotting_pipeline": [{"$match": {"o": {"$in": [{"zz": 1, "a": 1}]}}}]},
        {"Filter": {"$or": [{"o": {"zz": 1, "a": 1}}]}},
    ],
)
def test_order_sensitive_option_in_jsonb_is_rejected(pg, mongo, options):
    mongo.items.insert_one({"_id": 1})
    with raises("22023", match="order"):
        start_sync(pg, "items", "_id integer", sync=options)


def test_option_is_accepted_if_string_or_order_insensitive(pg, mongo):
    mongo.items.insert_many([{"_id": 1, "zz": 1, "a": 2}, {"_id": 2, "zz": 2, "a": 1}])
    options = {
        "initial_snapshotting_pipeline": '[{"$sort": {"zz": 1, "a": 1}}, {"$limit": 1}]',
        "filter": {"zz": {"$gt": 0, "$lt": 9}, "$or": [{"a": 2, "zz": 1}, {"a": 1}]},
    }
    start_sync(pg, "items", "_id integer", sync=options)
    assert pg.fetch_column("TABLE copy") == [1]


@pytest.mark.parametrize("end_statement, note", [("COMMIT", "local"), ("ROLLBACK", None)])
def test_concurrent_write_to_local_column_is_preserved(pg, mongo, end_statement, note):
    mongo.items.insert_one({"_id": 1, "n": 1})
    pg.execute_sql(
        "CREATE TABLE copy (_id integer PRIMARY KEY, n integer, note text,"
        " label text GENERATED ALWAYS AS (note || n::text) STORED); CREATE INDEX ON copy (n)"
    )
    start_sync(pg, "items", "_id integer, n integer")
    with pg.open_session() as user:
        user.execute_sql("BEGIN; UPDATE copy SET note = 'local'")
        mongo.items.update_one({"_id": 1}, {"$set": {"n": 2}})
        wait_until(lambda: pg.execute_sql("SELECT FROM pg_locks WHERE NOT granted"))
        user.execute_sql(end_statement)
    wait_for_sync(pg)
    pg.execute_sql("SET enable_seqscan = off")
    assert pg.execute_sql("TABLE copy") == [(1, 2, note, note and "local2")]
    assert pg.execute_sql("SELECT _id FROM copy WHERE n = 2") == [(1,)]


def test_large_snapshot_leaves_primary_key_and_no_reloptions(pg, mongo):
    mongo.items.insert_many({"_id": i, "pad": "x" * 1000} for i in range(20_000))
    start_sync(pg, "items", "_id integer, pad text")
    assert pg.fetch_value("SELECT count(DISTINCT _id) FROM copy") == 20_000
    assert pg.fetch_value("SELECT indisprimary FROM pg_index WHERE indrelid = 'copy'::regclass")
    assert pg.fetch_value("SELECT reloptions FROM pg_class WHERE oid = 'copy'::regclass") is None


def test_outlier_field_with_different_case_does_not_stop_sync(pg, mongo):
    """The outlier is the first document that a process reads, in a chunk and in the stream."""
    mongo.t.insert_many({"_id": i, "name" if i else "Name": "x" * 200} for i in range(16_000))
    start_sync(pg, "t", "_id integer, name text")
    with sync_paused(pg):
        mongo.t.insert_one({"_id": -1, "Name": "x"})
    assert pg.execute_sql("SELECT count(*), count(name) FROM copy") == [(16_001, 15_999)]


def test_column_case_mismatch_is_detected_while_streaming(pg, mongo):
    mongo.create_collection("t")
    start_sync(pg, "t", "_id integer, createdAt integer")
    mongo.t.insert_one({"_id": 1, "createdAt": 1})
    wait_until(lambda: "createdAt" in pg.read_log())
    for _ in range(2):
        with raises("fdw_invalid_column_name", 'does not match field "createdAt"'):
            wait_for_sync(pg)


@pytest.mark.parametrize("mode", ["latest-offset", "ignore-deletes", "dropped"])
def test_source_type_change_preserves_values_that_cannot_be_refetched(pg, mongo, mode):
    options = {
        "latest-offset": {"scan_startup_mode": mode},
        "ignore-deletes": {"scan_ignore_delete_enabled": True},
    }
    mongo.create_collection("items")
    start_sync(pg, "items", "_id integer, v text", sync=options.get(mode))
    mongo.items.insert_one({"_id": 1, "v": "seven"})
    if mode == "ignore-deletes":
        mongo.items.delete_one({})
    elif mode == "dropped":
        mongo.items.drop()
    wait_for_sync(pg)
    pg.execute_sql("ALTER FOREIGN TABLE items ALTER v TYPE integer")
    assert "keeps its type" in pg.notices[-1]
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, "seven")]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE items ALTER v TYPE date; ALTER TABLE items ALTER v TYPE integer",
        "ALTER TABLE items DROP v; ALTER TABLE items ADD v numeric(3, 1)",
        "ALTER TABLE copy RENAME v TO old; ALTER TABLE copy ADD v integer",
        "ALTER TABLE copy RENAME v TO old; ALTER TABLE copy ADD new integer;"
        "ALTER TABLE copy RENAME new TO v",
    ],
)
def test_column_replaced_while_paused_is_backfilled(pg, mongo, change):
    mongo.items.insert_one({"_id": 1, "v": 7})
    start_sync(pg, "items", "_id integer, v integer")
    with sync_paused(pg):
        pg.execute_sql(change)
    assert pg.fetch_column("SELECT v::text FROM copy") == pg.fetch_column(
        "SELECT v::text FROM items"
    )


def test_decoding_rule_change_is_applied_to_existing_rows(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1, "e": "b"})
    pg.execute_sql("CREATE TYPE e AS ENUM ('a')")
    start_sync(pg, "items", "_id integer, n text, e e, x jsonb OPTIONS (metadata 'extra')")
    for change in ("TYPE e ADD VALUE 'b'", "TABLE items ALTER n OPTIONS (bson_type 'string')"):
        pg.execute_sql(f"ALTER {change}")
        wait_for_sync(pg)
        assert assert_tables_equal(pg, "items")
    with raises("feature_not_supported", "pipeline"):
        pg.execute_sql("""ALTER TABLE items OPTIONS (pipeline '[{"$limit": 1}]')""")


def test_skipped_add_column_does_not_retype_target(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", "_id integer, n integer")
    pg.execute_sql("ALTER TABLE copy ALTER n TYPE numeric")
    mongo.items.update_one({}, {"$set": {"n": 1.5}})
    wait_for_sync(pg)
    pg.execute_sql("ALTER FOREIGN TABLE items ADD IF NOT EXISTS n integer")
    assert pg.fetch_value("SELECT n FROM copy") == 1.5
