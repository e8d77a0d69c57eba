"""Schema evolution: inferred tables adapt to new fields and types without losing values."""

import json
import random
import time
import uuid
from datetime import datetime

import pytest
from bson import Binary, Decimal128, Int64, ObjectId, json_util

from support import documents as document_model
from support import raises, wait_until
from support.inbound import create_collection_with_images


def start_database_sync(pg, mongo, **options):
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'public', '.*', 's', %s)", mongo.name, options
    )
    wait_for_database_sync(pg)


def wait_for_database_sync(pg):
    pg.execute_sql("SELECT mongo_cdc.wait('s')")


def get_column_types(pg, table="items"):
    return dict(
        pg.execute_sql(
            "SELECT attname, format_type(atttypid, NULL) FROM pg_attribute"
            " WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped",
            table,
        )
    )


def get_column_mapping(pg, table="items"):
    mapped = pg.execute_sql(
        "SELECT field, name, bson_type FROM mongo_cdc.sync_columns c"
        " JOIN mongo_cdc.sync_tables t ON t.id = c.target"
        " WHERE t.target = %s::regclass AND field <> '_id'",
        table,
    )
    type_of = get_column_types(pg, table)
    return {
        document_model.parse_field_path(field): document_model.Column(name, type_of[name], kind)
        for field, name, kind in mapped
    }


def insert_values(mongo, first_id, *values):
    mongo.items.insert_many({"_id": n, "v": value} for n, value in enumerate(values, first_id))


def test_new_field_gets_column_once_its_type_is_known(pg, mongo):
    mongo.items.insert_one({"_id": 1, "late": None, "list": []})
    start_database_sync(pg, mongo)
    assert pg.execute_sql("TABLE items") == [(1, {"late": None, "list": []})]
    mongo.items.insert_one({"_id": 2, "late": 1.5, "list": ["a"]})
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT _id, late, list, _extra FROM items ORDER BY 1") == [
        (1, None, [], None),
        (2, 1.5, ["a"], None),
    ]


def test_numeric_column_widens_without_losing_precision(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo)
    pg.execute_sql("CREATE INDEX ON items (v)")
    insert_values(mongo, 2, 0.1 + 0.2)
    wait_for_database_sync(pg)
    assert get_column_types(pg)["v"] == "numeric"
    insert_values(mongo, 3, Int64(2**53 + 1))
    wait_for_database_sync(pg)
    insert_values(mongo, 4, Decimal128("1.50"))
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT v::text, _extra FROM items ORDER BY _id") == [
        (text, None) for text in ("7", "0.30000000000000004", "9007199254740993", "1.50")
    ]
    assert pg.fetch_value("SELECT count(*) FROM pg_index WHERE indrelid = 'items'::regclass") == 2


def test_values_of_other_types_stay_in_extra_and_raise_alert_above_ten_percent(pg, mongo):
    insert_values(mongo, 0, *[7] * 90)
    start_database_sync(pg, mongo)
    insert_values(mongo, 90, *["K7"] * 10)
    for _ in range(30):
        mongo.items.update_one({"_id": 90}, {"$currentDate": {"v2": True}})
    wait_for_database_sync(pg)
    assert pg.execute_sql("TABLE mongo_cdc.alerts") == []

    insert_values(mongo, 100, {"a": 1})
    wait_for_database_sync(pg)
    count_query = "SELECT v, _extra, count(*) FROM items GROUP BY 1, 2 ORDER BY 3"
    assert pg.execute_sql(count_query) == [
        (None, {"v": {"a": 1}}, 1),
        (None, {"v": "K7"}, 10),
        (7, None, 90),
    ]
    ((problem, detail, hint),) = pg.execute_sql(
        "SELECT problem, detail, hint FROM mongo_cdc.alerts WHERE target = 'items'::regclass"
    )
    assert problem == "type mismatches" and "11 of 101 rows" in detail

    pg.execute_sql(hint)
    wait_for_database_sync(pg)
    assert pg.execute_sql(count_query) == [({"a": 1}, None, 1), ("K7", None, 10), (7, None, 90)]
    assert pg.execute_sql("TABLE mongo_cdc.alerts") == []


@pytest.mark.parametrize("mode", ["mirror", "changelog"])
def test_column_that_user_retypes_is_backfilled(pg, mongo, deployment, mode):
    if mode == "changelog":
        create_collection_with_images(deployment, mongo, "items")
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo, mode=mode, schema_inference_strategy="static")
    insert_values(mongo, 2, "word")
    wait_for_database_sync(pg)
    pg.execute_sql("ALTER TABLE items ALTER v TYPE text")
    wait_for_database_sync(pg)
    assert pg.fetch_column("SELECT v FROM items ORDER BY _id") == ["7", "word"]
    assert pg.fetch_value("SELECT _extra FROM items WHERE _id = 2") is None
    assert pg.fetch_value("SELECT misfits FROM mongo_cdc.targets") == {}


def test_text_column_keeps_exact_form_of_other_bson_types_in_extra(pg, mongo):
    reference = ObjectId()
    insert_values(mongo, 0, "word")
    start_database_sync(pg, mongo)
    insert_values(mongo, 1, *[reference] * 9)
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT DISTINCT v, _extra FROM items ORDER BY 1") == [
        (str(reference), {"v": {"$oid": str(reference)}}),
        ("word", None),
    ]
    assert pg.fetch_value("SELECT misfits FROM mongo_cdc.targets") == {}


def test_changelog_evolves_and_keeps_history(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items")
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo, mode="changelog")
    mongo.items.update_one({"_id": 1}, {"$set": {"v": 0.5, "new": True}})
    wait_for_database_sync(pg)
    mongo.items.insert_one({"_id": "k", "v": "word"})
    mongo.items.delete_one({"_id": 1})
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT _seq, _row_kind, _id, v, new, _extra FROM items ORDER BY 1") == [
        (1, "+I", "1", 7, None, None),
        (2, "+U", "1", 0.5, True, None),
        (3, "+I", "k", None, None, {"v": "word"}),
        (4, "-D", "1", None, None, None),
    ]


@pytest.mark.on("sharded")
def test_table_evolves_on_sharded_cluster(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo)
    mongo.items.insert_one({"_id": "k", "v": "word", "new": True})
    mongo.later.insert_one({"_id": 1, "v": 1})
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT _id, v, _extra, new FROM items ORDER BY 1") == [
        ("1", 7, None, None),
        ("k", None, {"v": "word"}, True),
    ]
    assert pg.execute_sql("SELECT _id, v FROM later") == [(1, 1)]
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('s')") == []


@pytest.mark.parametrize("strategy", ["continuous", "static"])
def test_dropped_column_stays_dropped_until_user_adds_it(pg, mongo, strategy):
    mongo.items.insert_many([{"_id": n, "v": n if n else "other type"} for n in range(20)])
    start_database_sync(pg, mongo, schema_inference_strategy=strategy, metadata_list="document")
    pg.execute_sql("ALTER TABLE items DROP v")
    insert_values(mongo, 20, 20)
    wait_for_database_sync(pg)
    assert pg.execute_sql("TABLE items ORDER BY 1") == [(n, {"_id": n}, None) for n in range(21)]
    assert pg.fetch_value("SELECT misfits FROM mongo_cdc.targets") == {}
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('s')") == []

    pg.execute_sql("ALTER TABLE items ADD v integer")
    wait_for_database_sync(pg)
    assert pg.fetch_column("SELECT v FROM items ORDER BY _id") == [None, *range(1, 21)]
    assert pg.fetch_value("SELECT misfits FROM mongo_cdc.targets") == {"v": 1}


def test_column_dropped_by_cascade_stays_dropped(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo)
    pg.execute_sql("CREATE DOMAIN amount AS bigint; ALTER TABLE items ALTER v TYPE amount")
    pg.execute_sql("DROP DOMAIN amount CASCADE")
    insert_values(mongo, 2, 8)
    wait_for_database_sync(pg)
    assert pg.execute_sql("TABLE items ORDER BY 1") == [(1, None), (2, None)]


@pytest.mark.parametrize("options", [{"schema_inference_strategy": "static"}, {"max_columns": 2}])
def test_added_column_receives_existing_or_later_field(pg, mongo, options):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo, column_names="snake_case", **options)
    mongo.items.insert_one({"_id": 2, "unitPrice": 1.5})
    wait_for_database_sync(pg)
    pg.execute_sql("ALTER TABLE items ADD unit_price numeric, ADD late text")
    wait_for_database_sync(pg)
    query = "SELECT unit_price, late, _extra FROM items ORDER BY _id"
    assert pg.execute_sql(query) == [(None, None, None), (1.5, None, None)]
    mongo.items.update_one({"_id": 1}, {"$set": {"late": "value"}})
    wait_for_database_sync(pg)
    assert pg.execute_sql(query) == [(None, "value", None), (1.5, None, None)]


def test_column_with_local_values_does_not_receive_later_field(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo)
    pg.execute_sql("ALTER TABLE items ADD note text; UPDATE items SET note = 'local'")
    mongo.items.update_one({"_id": 1}, {"$set": {"note": "remote"}})
    wait_for_database_sync(pg)
    field_column = get_column_mapping(pg)[b"note",].name
    assert pg.execute_sql(f"SELECT note, {field_column} FROM items") == [("local", "remote")]


def test_dropped_columns_stay_dropped_when_new_sync_adopts_table(pg, mongo):
    mongo.items.insert_one({"_id": 1, "a": 1, "b": 2, "c": 3})
    start_database_sync(pg, mongo)
    pg.execute_sql("ALTER TABLE items DROP a, DROP c; SELECT mongo_cdc.drop_sync('s')")
    pg.execute_sql("ALTER TABLE items DROP b, ADD c bigint")
    start_database_sync(pg, mongo, existing_rows="overwrite")
    assert pg.fetch_value("SELECT to_jsonb(i) FROM items i") == {"_id": 1, "c": 3, "_extra": None}
    pg.execute_sql("SELECT mongo_cdc.drop_sync('s'); DROP TABLE items")
    assert pg.execute_sql("TABLE mongo_cdc.dropped_columns") == []


def test_static_inference_stores_new_fields_and_mismatches_in_extra(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo, schema_inference_strategy="static")
    mongo.items.insert_one({"_id": "k", "v": 0.5, "new": 1})
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT _id, v, _extra FROM items ORDER BY 1") == [
        ("1", 7, None),
        ("k", None, {"v": 0.5, "new": 1}),
    ]


def test_new_columns_respect_options_and_avoid_user_column_names(pg, mongo):
    mongo.items.insert_one({"_id": 1, "maker": {"city": "Lyon"}})
    options = {"scan_flatten_nested_columns_enabled": True, "column_names": "snake_case"}
    start_database_sync(pg, mongo, max_columns=4, exclude_fields="secret", **options)
    pg.execute_sql("ALTER TABLE items ADD note text DEFAULT 'local_value'")
    mongo.items.insert_one({"_id": 2, "maker": {"zipCode": 1}, "note": "remote_value", "secret": 1})
    wait_for_database_sync(pg)
    mongo.items.insert_one({"_id": 3, "late": 1})
    wait_for_database_sync(pg)
    field_column = get_column_mapping(pg)[b"note",].name
    assert pg.execute_sql(
        f"SELECT maker_zip_code, note, {field_column}, _extra FROM items ORDER BY _id"
    ) == [
        (None, "local_value", None, None),
        (1, "local_value", "remote_value", None),
        (None, "local_value", None, {"late": 1}),
    ]


def test_long_reader_blocks_neither_sync_nor_other_readers(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo)
    with pg.open_session() as reader, reader.transaction():
        reader.execute_sql("TABLE items")
        mongo.items.insert_one({"_id": 2, "v": 0.5, "new": 1})
        reader.execute_sql("SAVEPOINT before_wait")
        with raises("object_not_in_prerequisite_state", match="waiting for this transaction"):
            wait_for_database_sync(reader)
        reader.execute_sql("ROLLBACK TO before_wait")
        with raises("query_canceled", match=r"lock on table public\.items"):
            pg.execute_sql("SELECT mongo_cdc.wait('s', '3 s')")
        pg.execute_sql("SET lock_timeout = '200ms'")
        for _ in range(10):
            assert pg.execute_sql("TABLE items ORDER BY 1")[1] == (2, None, {"v": 0.5, "new": 1})
            time.sleep(0.05)
        pg.execute_sql("RESET lock_timeout")
        # The pending schema change must survive a worker restart.
        pg.execute_sql("SELECT mongo_cdc.pause('s')")
        wait_until(lambda: pg.fetch_value("SELECT pid IS NULL FROM mongo_cdc.status"))
    pg.execute_sql("SELECT mongo_cdc.resume('s')")
    wait_until(
        lambda: pg.fetch_column("SELECT jsonb_strip_nulls(to_jsonb(i)) FROM items i ORDER BY _id"),
        [{"_id": 1, "v": 7}, {"_id": 2, "v": 0.5, "new": 1}],
    )


def test_stream_and_mismatch_counts_advance_during_backfill(pg, mongo):
    row_count = 7000
    mongo.items.insert_many({"_id": n, "v": n if n % 20 else "text"} for n in range(row_count))
    mongo.other.insert_one({"_id": 1})
    start_database_sync(pg, mongo, schema_inference_strategy="static")
    mongo.items.update_many({}, {"$set": {"new": 1}})
    wait_for_database_sync(pg)

    # Each batch outlasts its time slice, and the first one waits for advisory lock 1.
    pg.execute_sql("""
        CREATE TABLE batches (other_row_count bigint);
        CREATE FUNCTION delay_batch() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS $$
            BEGIN
                PERFORM pg_advisory_xact_lock_shared(1), pg_sleep(0.3);
                INSERT INTO public.batches SELECT count(*) FROM public.other;
                RETURN NULL;
            END $$;
        CREATE TRIGGER delay_batch AFTER UPDATE ON items
            FOR EACH ROW WHEN (NEW._id % 2000 = 5) EXECUTE FUNCTION delay_batch();
        ALTER TABLE items ENABLE REPLICA TRIGGER delay_batch;
        SELECT pg_advisory_lock(1)""")
    pg.execute_sql("ALTER TABLE items ADD new bigint")
    wait_until(
        lambda: pg.execute_sql("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
    )
    assert pg.fetch_value("SELECT consistent FROM mongo_cdc.status") is False
    for first_id in (100, 6900):
        mongo.items.delete_many({"_id": {"$in": [first_id, first_id + 1]}})
        mongo.items.update_one({"_id": first_id + 20}, {"$set": {"v": 1}})
        mongo.items.update_many(
            {"_id": {"$gt": first_id + 1, "$lt": first_id + 5}}, {"$set": {"v": []}}
        )
    mongo.items.insert_many({"_id": n, "v": "text", "new": 1} for n in (-1, row_count))
    mongo.other.insert_one({"_id": 2})
    pg.execute_sql("SELECT pg_advisory_unlock(1)")
    wait_for_database_sync(pg)

    assert pg.fetch_column("SELECT DISTINCT other_row_count FROM batches ORDER BY 1") == [1, 2]
    assert pg.fetch_value("SELECT count(*) FROM items WHERE new IS NULL OR _extra ? 'new'") == 0
    assert dict(pg.execute_sql("SELECT name, count FROM mongo_cdc.mismatch_counts")) == {
        "": mongo.items.count_documents({}),
        "v": mongo.items.count_documents({"v": {"$not": {"$type": "number"}}}),
    }


def get_table_contents(pg, table, excluded_field):
    """Returns the column types and the rows.  The column of an excluded field remains, as NULL."""
    column_types = get_column_types(pg, table)
    column_types.pop(excluded_field, None)
    rows = f"SELECT jsonb_strip_nulls(to_jsonb(t)) - '_op_ts' FROM {table} t ORDER BY _id::text"
    return column_types, pg.fetch_column(rows)


def test_table_equals_new_sync_after_each_option_change(pg, mongo):
    mongo.items.insert_many(
        {"_id": n, "unitPrice": n + 0.5, "tags": [n], "maker": {"zipCode": n, "city": "Lyon"}}
        | ({"rare": True} if n == 1 else {})
        for n in range(5)
    )
    start_database_sync(pg, mongo)
    options = {}
    for changes in (
        {"scan_flatten_nested_columns_enabled": True, "column_names": "snake_case"},
        {"scan_primitive_as_string": True, "metadata_list": "collection_name, op_ts"},
        {"max_columns": 3, "schema_inference_strategy": "static", "column_names": "exact"},
        {"max_columns": 300, "exclude_fields": "maker.city", "scan_primitive_as_string": False},
        {"scan_flatten_nested_columns_enabled": False, "metadata_list": "op_ts"},
        {"schema_inference_strategy": "continuous", "exclude_fields": "tags"},
        {"exclude_fields": None},
    ):
        options = {k: v for k, v in (options | changes).items() if v is not None}
        pg.execute_sql("SELECT mongo_cdc.alter_sync('s', %s)", changes)
        pg.execute_sql(
            "SELECT mongo_cdc.sync_database('mongo', %s, 'fresh', '.*', 'f', %s)",
            mongo.name,
            options,
        )
        wait_for_database_sync(pg)
        pg.execute_sql("SELECT mongo_cdc.wait('f')")
        altered, fresh = (
            get_table_contents(pg, table, options.get("exclude_fields"))
            for table in ("items", "fresh.items")
        )
        assert altered == fresh, changes
        pg.execute_sql("SELECT mongo_cdc.drop_sync('f'); DROP SCHEMA fresh CASCADE")


def test_server_options_apply_to_existing_table_unless_view_depends_on_column(pg, mongo):
    mongo.items.insert_one({"_id": 1, "maker": {"city": "Lyon"}})
    start_database_sync(pg, mongo, schema_inference_strategy="static")
    mongo.items.update_one({"_id": 1}, {"$set": {"late": 1}})
    pg.execute_sql("CREATE VIEW report AS SELECT maker FROM items")
    flatten = "ALTER SERVER mongo OPTIONS (scan_flatten_nested_columns_enabled 'true')"
    with raises("dependent_objects_still_exist", match="view (public.)?report"):
        pg.execute_sql(flatten)
    pg.execute_sql(f"DROP VIEW report; {flatten}")
    wait_for_database_sync(pg)
    assert pg.fetch_value("SELECT to_jsonb(i) FROM items i") == {
        "_id": 1,
        "maker.city": "Lyon",
        "late": 1,
        "_extra": None,
    }


def test_static_table_evolves_once_strategy_becomes_continuous(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo, schema_inference_strategy="static")
    mongo.items.insert_one({"_id": 2, "v": 0.5, "new": 1})
    wait_for_database_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.alter_sync('s', %s)", {"schema_inference_strategy": None})
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT v, new, _extra FROM items WHERE _id = 2") == [(0.5, 1, None)]


def test_option_change_keeps_columns_that_resync_cannot_restore(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items")
    mongo.items.insert_one({"_id": 1, "makerInfo": {"city": "Lyon"}})
    start_database_sync(pg, mongo, mode="changelog")
    changes = {"scan_flatten_nested_columns_enabled": True, "column_names": "snake_case"}
    pg.execute_sql("SELECT mongo_cdc.alter_sync('s', %s)", changes)
    assert 'column "makerInfo" of public.items is not changed' in "".join(pg.notices)
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT _seq, maker_info FROM items") == [(1, {"city": "Lyon"})]


def test_column_widens_under_dependent_view(pg, mongo):
    insert_values(mongo, 1, 7)
    start_database_sync(pg, mongo)
    pg.execute_sql("CREATE VIEW report AS SELECT sum(v) FROM items")
    insert_values(mongo, 2, 0.5)
    wait_for_database_sync(pg)
    assert pg.fetch_value("TABLE report") == 7.5
    assert pg.fetch_value("SELECT misfits FROM mongo_cdc.targets") == {}


@pytest.mark.parametrize(
    "keys, key_texts",
    [
        ([2**62, "1", 1], ["4611686018427387904", '"1"', "1"]),
        ([2**53 + 1, 1e30, "k"], ["9007199254740993", "1e+30", "k"]),
        ([Decimal128("0.1"), 1, None], ["0.1", "1", "null"]),
        ([Binary(uuid.UUID(int=1).bytes, 4), "k"], [str(uuid.UUID(int=1)), "k"]),
        ([datetime(2024, 5, 1), "k"], ['{"$date": "2024-05-01T00:00:00Z"}', "k"]),
    ],
)
def test_rows_still_match_after_key_column_widens(pg, mongo, keys, key_texts):
    mongo.items.insert_one({"_id": keys[0], "n": 0})
    start_database_sync(pg, mongo)
    assert get_column_types(pg)["_id"] != "text"
    for n, key in enumerate(keys[1:], 1):
        mongo.items.insert_one({"_id": key, "n": n})
        wait_for_database_sync(pg)
    mongo.items.update_many({}, {"$inc": {"n": 1}})
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT n, _id FROM items ORDER BY n") == list(enumerate(key_texts, 1))
    mongo.items.delete_many({})
    wait_for_database_sync(pg)
    assert pg.execute_sql("TABLE items") == []


def test_sync_resumes_after_decimal_key(pg, mongo):
    mongo.items.insert_one({"_id": Decimal128("0.1")})
    start_database_sync(pg, mongo)
    for key in ("1.1", "2.1"):
        mongo.items.insert_one({"_id": Decimal128(key)})
        wait_for_database_sync(pg)
        pg.execute_sql("SELECT mongo_cdc.alter_sync('s', '{}')")
        assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('s')") == []
    assert pg.fetch_column("SELECT _id::text FROM items ORDER BY 1") == ["0.1", "1.1", "2.1"]


def test_snapshot_handles_fields_and_types_missing_from_sample(pg, mongo):
    padding = "x" * 300
    mongo.items.insert_many({"_id": n, "v": n, "padding": padding} for n in range(12_000))
    mongo.items.insert_many([{"_id": 6000.5, "v": 0.5, "rare": True}, {"_id": None, "v": 1}])
    start_database_sync(pg, mongo, max_fetch_records=1, scan_incremental_snapshot_chunk_size_mb=1)
    assert pg.execute_sql(
        "SELECT count(DISTINCT _id), sum(v), count(rare), count(_extra) FROM items"
    ) == [(12_002, sum(range(12_000)) + 1.5, 1, 0)]


def test_oversized_rows_and_keys_overflow_into_extra(pg, mongo):
    wide = [(b"f%d" % i, document_model.make_string(b"%020d" % i)) for i in range(1400)]
    keys = [
        document_model.make_string(random.Random(1).randbytes(5000).hex().encode() + end)
        for end in (b"a", b"b")
    ]
    documents = {
        n: document_model.make_document(
            [(b"_id", key), (b"n", document_model.make_integer(n))] + wide[: 700 * (n + 1)]
        )
        for n, key in enumerate(keys)
    }
    mongo.items.insert_one(document_model.to_raw_document(documents[0]))
    start_database_sync(pg, mongo, max_columns=1500)
    mongo.items.insert_one(document_model.to_raw_document(documents[1]))
    wait_for_database_sync(pg)
    assert len(get_column_types(pg)) == 1403
    document_model.assert_rows_match_documents(
        pg.fetch_column("SELECT to_jsonb(i)::text FROM items i"), documents, get_column_mapping(pg)
    )
    assert pg.fetch_column("SELECT _extra->>'_id' FROM items ORDER BY n") == [
        key.text for key in keys
    ]


@pytest.mark.parametrize("name", ["books", "countries-small", "restaurant"])
def test_real_collection_syncs_with_default_options(pg, mongo, import_collection, name):
    collection = import_collection(name)
    start_database_sync(pg, mongo)
    query, expected_value = {
        "books": ("""SELECT max("pageCount") FROM books WHERE 'Java' = ANY (categories)""", 1088),
        "countries-small": ('SELECT max(area) FROM "countries-small" WHERE landlocked', 2724900),
        "restaurant": ("SELECT round(avg(rating)::numeric, 2)::float8 FROM restaurant", 4.91),
    }[name]
    assert pg.fetch_value(query) == expected_value

    merged = "mongo_cdc.plain((to_jsonb(t) - '_extra') || coalesce(_extra, '{}'))"
    rows = pg.fetch_column(f'SELECT {merged} FROM "{name}" t')
    expected_rows = pg.fetch_value(
        "SELECT mongo_cdc.plain(%s)", json_util.dumps(list(collection.find()))
    )
    assert sorted(map(canonicalize_row, rows)) == sorted(map(canonicalize_row, expected_rows))
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('s')") == []


def canonicalize_row(row):
    """Returns `row` as JSON text with normalized numbers, UTC offsets and key type."""
    text = json.dumps({k: v for k, v in row.items() if v is not None} | {"_id": str(row["_id"])})
    return json.dumps(json.loads(text.replace("+00:00", "Z"), parse_int=float), sort_keys=True)


def make_random_key(rng, n):
    """Returns a key of a random type that is unique to `n`."""
    oid = n.to_bytes(12, "big")
    return rng.choice(
        [
            document_model.make_integer(n),
            document_model.make_double(n + 0.5),
            document_model.make_decimal(f"{n}.1"),
            document_model.make_string(b"%d" % n),
            document_model.make_string(b"\0\xff%d" % n),
            document_model.make_string(oid.hex().encode()),
            document_model.make_object_id(oid),
            document_model.make_date(n),
            document_model.make_binary(oid + bytes(4), rng.choice([3, 4])),
            document_model.make_document(
                [(b"a", document_model.make_integer(n)), (b"b", document_model.make_null())]
            ),
        ]
    )


OPTIONS = [
    {},
    {"scan_flatten_nested_columns_enabled": True},
    {"scan_primitive_as_string": True},
    {"max_fetch_records": 1, "column_names": "snake_case"},
]


@pytest.mark.parametrize("seed", range(8))
def test_random_documents_match_after_snapshot_and_streaming(pg, mongo, deployment, seed):
    rng = random.Random(seed)
    names = document_model.get_storable_names(deployment)
    fields = [name for name in names if name[:1] != b"$"]
    generators, keys, documents = {}, {}, {}

    def make_document(n):
        values = [(name, generate()) for name, generate in generators.items() if rng.random() < 0.7]
        documents[n] = document_model.make_document(
            [(b"_id", keys[n]), (b"n", document_model.make_integer(n))] + values
        )
        return document_model.to_raw_document(documents[n])

    for phase in range(6):
        generators |= {
            name: document_model.make_value_generator(rng, names) for name in rng.sample(fields, 6)
        }
        for n in rng.sample(sorted(documents), len(documents) // 10):
            mongo.command("update", "items", updates=[{"q": {"n": n}, "u": make_document(n)}])
        for n in rng.sample(sorted(documents), len(documents) // 10):
            mongo.items.delete_one({"n": n})
            del documents[n]
        new = range(len(keys), len(keys) + rng.choice([3, 40, 150]))
        keys |= {
            n: make_random_key(rng, n) if phase > seed % 3 else document_model.make_integer(n)
            for n in new
        }
        mongo.items.insert_many(list(map(make_document, new)))

        if phase == 0:
            start_database_sync(pg, mongo, **OPTIONS[seed % len(OPTIONS)])
        wait_for_database_sync(pg)
        rows = pg.fetch_column("SELECT to_jsonb(i)::text FROM items i")
        document_model.assert_rows_match_documents(rows, documents, get_column_mapping(pg))
        assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('s')") == []
    assert pg.fetch_value("SELECT last_error FROM mongo_cdc.status") is None


def test_existing_partitioned_target_evolves(pg, mongo):
    pg.execute_sql(
        "CREATE TABLE items (_id bigint PRIMARY KEY, _extra jsonb) PARTITION BY LIST (_id);"
        "CREATE TABLE first PARTITION OF items FOR VALUES IN (1);"
        "CREATE TABLE rest PARTITION OF items DEFAULT; CREATE PUBLICATION p FOR TABLE items"
    )
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_database_sync(pg, mongo)
    mongo.items.insert_one({"_id": 2, "n": "two", "m": 2})
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT n, m, _extra FROM items ORDER BY _id") == [
        (1, None, None),
        (None, 2, {"n": "two"}),
    ]


def test_new_column_is_backfilled_in_concurrently_updated_rows(pg, mongo):
    mongo.create_collection("items")
    start_database_sync(pg, mongo)
    pg.execute_sql("""ALTER TABLE items ADD local_value integer;
        CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
            $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END $$;
        CREATE TRIGGER wait_for_lock BEFORE UPDATE ON items EXECUTE FUNCTION wait_for_lock();
        ALTER TABLE items ENABLE REPLICA TRIGGER wait_for_lock; SELECT pg_advisory_lock(1)""")
    mongo.items.insert_one({"_id": 1, "n": 1})
    wait_until(
        lambda: pg.execute_sql("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
    )
    pg.execute_sql("UPDATE items SET local_value = 5")
    pg.execute_sql("SELECT pg_advisory_unlock(1)")
    wait_for_database_sync(pg)
    assert pg.execute_sql("SELECT n, local_value, _extra FROM items") == [(1, 5, None)]


def test_column_renamed_to_dropped_column_name_keeps_its_field(pg, mongo):
    mongo.items.insert_one({"_id": 1, "a": 1, "b": 2})
    start_database_sync(pg, mongo)
    pg.execute_sql("ALTER TABLE items DROP a; ALTER TABLE items RENAME b TO a")
    mongo.items.insert_one({"_id": 2, "a": 3})
    wait_for_database_sync(pg)
    assert pg.fetch_column("SELECT a FROM items ORDER BY _id") == [2, None]
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('s')") == []
    pg.execute_sql("SELECT mongo_cdc.drop_sync('s')")
