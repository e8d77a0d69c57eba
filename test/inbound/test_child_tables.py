"""Targets with one row for each element of an array: declared and inferred."""

import os
import random
import threading
from contextlib import suppress

import pytest
from bson import Decimal128
from pymongo.errors import WriteError

from support import raises, wait_until
from support.inbound import (
    SMALL_CHUNKS,
    assert_tables_equal,
    create_sync,
    record_commands,
    start_sync,
    sync_paused,
    wait_for_sync,
    write_to_target,
)

ITEMS = (
    "_id integer, i integer OPTIONS (metadata 'array_index'), n integer OPTIONS (field 'items.n')"
)
UNWIND = {"collection": "orders", "unwind_paths": "items"}
VERIFY = "SELECT * FROM mongo_cdc.verify('copy')"


def make_order(key, *numbers, **fields):
    return {"_id": key, "items": [{"n": number} for number in numbers]} | fields


def set_items(collection, key, *numbers):
    collection.update_one({"_id": key}, {"$set": {"items": [{"n": n} for n in numbers]}})


def get_rows(pg, table="copy"):
    return pg.execute_sql(f"TABLE {table} ORDER BY 1, 2")


def get_row_versions(pg, table="copy"):
    return set(pg.fetch_column(f"SELECT xmin || ' ' || ctid FROM {table}"))


def sync_database(pg, mongo, **options):
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'db', name => 'copy', options => %s)",
        mongo.name,
        options,
    )
    wait_for_sync(pg)


def list_tables(pg):
    return pg.fetch_column(
        "SELECT relname::text FROM pg_class WHERE relnamespace = 'db'::regnamespace"
        " AND relkind IN ('r', 'f') ORDER BY relname"
    )


def describe_columns(pg, table):
    return pg.fetch_value(
        "SELECT string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum)"
        " FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped",
        table,
    )


def test_child_rows_follow_array_without_orphans(pg, mongo):
    orders = mongo.orders
    orders.insert_many(make_order(key, 1, 2, 3) for key in range(7))
    start_sync(pg, "items", ITEMS, **UNWIND)
    assert pg.fetch_value(
        "SELECT pg_get_constraintdef(oid) FROM pg_constraint"
        " WHERE conrelid = 'copy'::regclass AND contype = 'p'"
    ) == ("PRIMARY KEY (_id, i)")

    orders.update_one({"_id": 0}, {"$pop": {"items": -1}})
    orders.update_one({"_id": 1}, {"$set": {"items": []}})
    orders.update_one({"_id": 2}, {"$unset": {"items": 1}})
    orders.update_one({"_id": 3}, {"$set": {"items": None}})
    orders.replace_one({"_id": 4}, make_order(4, 9))
    orders.delete_one({"_id": 5})
    orders.update_one({"_id": 6}, {"$inc": {"items.1.n": 5}, "$unset": {"items.2": 1}})
    wait_for_sync(pg)
    expected = [(0, 0, 2), (0, 1, 3), (4, 0, 9), (6, 0, 1), (6, 1, 7), (6, 2, None)]
    assert get_rows(pg) == expected and pg.execute_sql(VERIFY) == []

    write_to_target(
        pg,
        "DELETE FROM copy WHERE (_id, i) = (0, 1); UPDATE copy SET i = 5 WHERE _id = 4;"
        "INSERT INTO copy VALUES (1, 0, 0), (6, 3, 0), (99, 0, 0)",
    )
    differing_ids = pg.fetch_column("SELECT _id FROM mongo_cdc.verify('copy')")
    assert sorted(differing_ids) == ["0", "1", "4", "6", "99"]
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert get_rows(pg) == expected


def test_push_onto_1000_elements_writes_one_row(pg, mongo):
    mongo.orders.insert_one(make_order(1, *range(1000)))
    start_sync(pg, "items", f"{ITEMS}, at timestamptz OPTIONS (metadata 'op_ts')", **UNWIND)
    before = get_row_versions(pg)
    mongo.orders.update_one({"_id": 1}, {"$push": {"items": {"n": -1}}})
    wait_for_sync(pg)
    after = get_row_versions(pg)
    assert len(before) == 1000 and before < after and len(after) == 1001


def count_document_reads(commands):
    """Counts the finds of snapshot chunks and refetches, but not those that sample keys."""
    return sum("find" in command and "hint" in command for command in commands)


def test_parent_and_children_share_reads(pg, mongo):
    items = [{"n": 1, "codes": [{"code": "a"}]}]
    mongo.orders.insert_many({"_id": i, "items": items, "pad": "x" * 1000} for i in range(2500))
    options = {"initial_snapshotting_max_threads": 1, "filter": "{}"} | SMALL_CHUNKS
    with record_commands(mongo, "orders") as commands:
        sync_database(pg, mongo, max_unwind_depth=2, **options)
    ranges = [repr((c.get("min"), c.get("max"), c.get("filter"))) for c in commands if "hint" in c]
    assert len(ranges) == len(set(ranges)) > 1
    assert pg.fetch_value("SELECT count(*) FROM db.orders__items__codes") == 2500

    with record_commands(mongo, "orders") as commands:
        mongo.orders.update_one({"_id": 1}, {"$push": {"items": items[0]}})
        wait_for_sync(pg)
    assert count_document_reads(commands) == 1
    assert pg.execute_sql(VERIFY) == []


def test_update_of_unread_paths_causes_no_refetch(pg, deployment, mongo):
    mongo.orders.insert_one(make_order(1, 1, 2, customer={"name": "ada", "age": 1}))
    start_sync(pg, "items", f"{ITEMS}, name text OPTIONS (field 'customer.name')", **UNWIND)
    with record_commands(mongo, "orders") as commands:
        mongo.orders.update_one({"_id": 1}, {"$set": {"status": "paid"}})
        if deployment.version >= (8, 0):
            mongo.orders.update_one({"_id": 1}, {"$set": {"customer.age": 2, "items.0.note": "x"}})
        wait_for_sync(pg)
    assert count_document_reads(commands) == 0
    mongo.orders.update_one({"_id": 1}, {"$set": {"customer.name": "ben"}})
    wait_for_sync(pg)
    assert get_rows(pg) == [(1, 0, 1, "ben"), (1, 1, 2, "ben")]


def test_array_updates_cause_no_refetch(pg, deployment, mongo):
    if deployment.version < (8, 0):
        pytest.skip("the events of older servers may have ambiguous paths")
    mongo.orders.insert_one({"_id": 1, "items": [{"n": 1, "codes": [{"c": 1}]}] * 3})
    sync_database(pg, mongo, max_unwind_depth=2)
    with record_commands(mongo, "orders") as commands:
        for update in (
            {"$inc": {"items.1.n": 1, "items.2.codes.0.c": 1}},
            {"$push": {"items": {"n": 4, "codes": [{"c": 5}, {"c": 6}]}}},
            {"$push": {"items.0.codes": {"c": 7}}},
            [{"$set": {"items": {"$slice": ["$items", 2]}}}],
        ):
            mongo.orders.update_one({}, update)
            wait_for_sync(pg)
    assert count_document_reads(commands) == 0
    assert [row[:3] for row in get_rows(pg, "db.orders__items")] == [(1, 0, 1), (1, 1, 2)]
    codes = "SELECT items_index, codes_index, c FROM db.orders__items__codes ORDER BY 1, 2"
    assert pg.execute_sql(codes) == [(0, 0, 1), (0, 1, 7), (1, 0, 1)]

    # No table can fill a gap from the event, and one query serves all three.
    with record_commands(mongo, "orders") as commands:
        mongo.orders.update_one({}, {"$set": {"items.3.n": 8, "items.0.codes.3.c": 9}})
        wait_for_sync(pg)
    assert count_document_reads(commands) == 1 and pg.execute_sql(VERIFY) == []


OUTER_INDEX = "i integer OPTIONS (metadata 'array_index', field 'cart.items')"
INNER_INDEX = "j integer OPTIONS (metadata 'array_index', field 'cart.items.codes')"
NUMBER = "n integer OPTIONS (field 'cart.items.n')"
CODE = "c integer OPTIONS (field 'cart.items.codes.c')"
ELEMENT = "item jsonb OPTIONS (field 'cart.items')"
MASK = {
    "hash_fields": "cart.items.n, cart.items.1.note",
    "exclude_fields": "cart.items.0.codes, cart.items.codes.c",
}
PATCHED_TABLES = {
    "fields": (NUMBER, {}),
    "elements": (ELEMENT, {}),
    "casts": ("n timestamptz OPTIONS (field 'cart.items.n', cast_from 'epoch_seconds')", {}),
    "masked": ("n text OPTIONS (field 'cart.items.n')", MASK),
    "outer_fields": (f"{NUMBER}, note integer OPTIONS (field 'cart.note')", {}),
    "codes": (f"{INNER_INDEX}, {CODE}", {}),
    "codes_with_number": (f"{INNER_INDEX}, {CODE}, {NUMBER}", {}),
    "masked_codes": (INNER_INDEX, MASK),
}


def generate_cart_update(rng):
    """Returns an update that may also leave gaps, type mismatches and non-arrays."""
    item = f"cart.items.{rng.randrange(4)}"
    code = f"{item}.codes.{rng.randrange(3)}"
    value = rng.choice([rng.randrange(100), rng.randrange(100), "text", None, {"a": 1}])
    updates = [
        {"$set": {rng.choice([f"{item}.n", f"{item}.note", f"{code}.c", f"{code}.note"]): value}},
        {"$unset": {rng.choice([f"{item}.n", f"{item}.note", f"{code}.c"]): 1}},
        {"$push": {"cart.items": generate_item(rng)}},
        {"$push": {f"{item}.codes": {"c": value}}},
        {"$set": {item: generate_item(rng)}},
    ]
    rare_updates = [
        {"$set": {rng.choice([item, code, f"{item}.codes", "cart.note"]): value}},
        {"$unset": {rng.choice([item, f"{item}.codes", "cart.items"]): 1}},
        {"$set": {"cart.items": [generate_item(rng) for _ in range(3)]}},
        {"$pop": {"cart.items": rng.choice([-1, 1])}},
        [{"$set": {"cart.items": {"$slice": ["$cart.items", rng.randint(1, 3)]}}}],
    ]
    return rng.choice(3 * updates + rare_updates)


def test_patched_child_rows_equal_foreign_tables(pg, mongo):
    rng = random.Random(int(os.environ.get("SEED") or 21))
    mongo.orders.insert_many(
        {"_id": key, "cart": {"items": [generate_item(rng) for _ in range(4)]}} for key in range(30)
    )
    pg.execute_sql("ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS (hash_key 'key')")
    pg.execute_sql("""
        CREATE TABLE fields_copy (_id integer, i integer, n integer, extra jsonb)
            PARTITION BY RANGE (n);
        CREATE TABLE fields_low PARTITION OF fields_copy FOR VALUES FROM (0) TO (50);
        CREATE TABLE fields_high PARTITION OF fields_copy DEFAULT;
        CREATE INDEX ON fields_copy (_id)""")
    for name, (columns, options) in PATCHED_TABLES.items():
        pg.create_foreign_table(
            name,
            f"_id integer, {OUTER_INDEX}, {columns}, extra jsonb OPTIONS (metadata 'extra')",
            collection="orders",
            unwind_paths="cart.items" + ", cart.items.codes" * (INNER_INDEX in columns),
            **options,
        )
        pg.execute_sql("SELECT mongo_cdc.sync_table(%s, %s, 'copy')", name, f"{name}_copy")
    wait_for_sync(pg)
    for _ in range(12):
        with sync_paused(pg):
            for _ in range(50):
                with suppress(WriteError):  # The update may not suit the document.
                    mongo.orders.update_one({"_id": rng.randrange(30)}, generate_cart_update(rng))
        for name in PATCHED_TABLES:
            assert assert_tables_equal(pg, name, f"{name}_copy")
    assert pg.fetch_column("SELECT DISTINCT length(n) FROM masked_copy WHERE n <> ''") == [64]
    assert pg.execute_sql("SELECT * FROM masked_copy WHERE extra @? '$.cart.items.codes.c'") == []


def test_unique_index_of_collection_is_not_unique_in_child_table(pg, mongo):
    mongo.orders.insert_one(make_order(1, 1, 1))
    mongo.orders.create_index("items.n", unique=True)
    start_sync(pg, "items", ITEMS, **UNWIND)
    definition = pg.fetch_value("SELECT definition FROM mongo_cdc.describe_indexes('copy')")
    assert definition == "CREATE INDEX ON public.copy (n)"


def get_non_array_ids(pg, table):
    """Runs the query in the hint of the alert about values that are not arrays."""
    query = f"""SELECT hint FROM mongo_cdc.alerts
        WHERE target = '{table}'::regclass AND detail ~ 'is not an array'"""
    wait_until(lambda: len(pg.fetch_column(query)), equals=1)
    suggested_query = pg.fetch_value(query).partition(" run ")[2].removesuffix(";")
    return pg.fetch_column(f"SELECT _id FROM ({suggested_query}) non_arrays")


def test_alert_for_non_array_has_query_that_finds_it(pg, mongo):
    mongo.orders.insert_many([make_order(1, 1), {"_id": 2, "items": "text"}])
    start_sync(pg, "items", f"{ITEMS}, extra jsonb OPTIONS (metadata 'extra')", **UNWIND)
    assert get_non_array_ids(pg, "copy") == [2]


def test_filter_pattern_and_partitioned_target(pg, mongo):
    for collection in mongo.orders_a, mongo.orders_b:
        collection.insert_many(make_order(key, 1, 20, open=key < 2) for key in range(3))
    pg.execute_sql("""
        CREATE TABLE copy (source text, _id integer, i integer, n integer) PARTITION BY RANGE (n);
        CREATE TABLE copy_low PARTITION OF copy FOR VALUES FROM (0) TO (10);
        CREATE TABLE copy_high PARTITION OF copy DEFAULT;
        CREATE INDEX ON copy (source, _id)""")
    start_sync(
        pg,
        "items",
        f"source text OPTIONS (metadata 'collection_name'), {ITEMS}",
        collection="orders_.*",
        unwind_paths="items",
        filter='{"open": true}',
    )
    set_items(mongo.orders_a, 0, 30, 2, 3)
    mongo.orders_a.update_one({"_id": 1}, {"$set": {"open": False}})
    mongo.orders_b.update_one({"_id": 2}, {"$set": {"open": True}})
    mongo.orders_c.insert_one(make_order(0, 5, open=True))
    wait_for_sync(pg)
    assert pg.fetch_value("SELECT count(*) FROM copy") == 10
    assert assert_tables_equal(pg, "items") and pg.execute_sql(VERIFY) == []


def test_rows_after_type_mismatch_keep_their_metadata(pg, mongo):
    mongo.orders_a.insert_one(make_order(1, "text", 2, 3))
    columns = f"""source text OPTIONS (metadata 'collection_name'), {ITEMS},
        extra jsonb OPTIONS (metadata 'extra')"""
    start_sync(pg, "items", columns, collection="orders_.*", unwind_paths="items")
    misfits = "SELECT misfits FROM mongo_cdc.targets"
    wait_until(lambda: pg.fetch_value(misfits), equals={"n": 1})
    set_items(mongo.orders_a, 1, "text", "text", 4, 5)
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items")
    wait_until(lambda: pg.fetch_value(misfits), equals={"n": 2})


def test_ignored_delete_keeps_last_array(pg, mongo):
    mongo.orders.insert_many(make_order(key, 1, 2) for key in range(2))
    start_sync(
        pg,
        "items",
        f"{ITEMS}, kind text OPTIONS (metadata 'row_kind')",
        sync={"scan_ignore_delete_enabled": True},
        **UNWIND,
    )
    set_items(mongo.orders, 0, 1)
    mongo.orders.delete_one({"_id": 1})
    wait_for_sync(pg)
    assert get_rows(pg) == [(0, 0, 1, "+I"), (1, 0, 1, "-D"), (1, 1, 2, "-D")]
    mongo.orders.insert_one(make_order(1, 1))
    wait_for_sync(pg)
    assert get_rows(pg) == [(0, 0, 1, "+I"), (1, 0, 1, "+I")]


def test_rejected_array_is_never_half_applied(pg, mongo):
    mongo.orders.insert_many(make_order(key, 1, 2, 3) for key in range(4))
    pg.execute_sql(
        "CREATE TABLE copy (_id integer, i integer, n integer,"
        " PRIMARY KEY (_id, i), UNIQUE (_id, n))"
    )
    start_sync(pg, "items", ITEMS, sync={"on_error": "park"}, **UNWIND)
    with sync_paused(pg):
        set_items(mongo.orders, 0, 7, "text", 9)
        mongo.orders.update_one({"_id": 1}, {"$set": {"items": "no array"}})
        set_items(mongo.orders, 2, 3, 1, 2)
        set_items(mongo.orders, 3, 1, 5, 5)
    arrays = "SELECT _id, array_agg(n ORDER BY i) FROM copy GROUP BY 1 ORDER BY 1"
    assert pg.execute_sql(arrays) == [(0, [1, 2, 3]), (1, [1, 2, 3]), (2, [3, 1, 2])]
    assert pg.fetch_column("SELECT _id FROM mongo_cdc.rejects ORDER BY 1") == ["0", "1", "3"]

    for key in 0, 1, 3:
        set_items(mongo.orders, key, 4)
    wait_for_sync(pg)
    assert assert_tables_equal(pg, "items") and pg.execute_sql("TABLE mongo_cdc.rejects") == []


@pytest.mark.on("sharded")
def test_child_table_of_sharded_collection_with_duplicate_ids(pg, deployment, mongo):
    admin, orders = deployment.client.admin, mongo.orders
    admin.command("enableSharding", mongo.name, primaryShard="shard0")
    admin.command("shardCollection", orders.full_name, key={"r": 1})
    admin.command("split", orders.full_name, middle={"r": "m"})
    admin.command("moveChunk", orders.full_name, find={"r": "z"}, to="shard1")
    orders.insert_many([make_order(1, 1, 2, r="a"), make_order(2, 3, r="z")])
    sync_database(pg, mongo, max_unwind_depth=1)
    for write, expected in (
        (lambda: orders.update_one({"r": "z"}, {"$push": {"items": {"n": 4}}}), [1, 2, 3, 4]),
        (lambda: orders.insert_one(make_order(1, 5, r="y")), [1, 2, 3, 4, 5]),
        (lambda: orders.delete_one({"_id": 1, "r": "a"}), [3, 4, 5]),
    ):
        write()
        wait_for_sync(pg)
        assert pg.fetch_column("SELECT n FROM db.orders__items ORDER BY 1") == expected
        assert pg.execute_sql(VERIFY) == []


def test_unsupported_combinations_are_rejected_at_creation(pg, mongo):
    mongo.orders.insert_one(make_order(1, 1))
    with raises("undefined_column", 'index of array "items"'):
        create_sync(pg, "no_index", "_id integer", **UNWIND)
    with raises("feature_not_supported", "changelog.*unwind_paths"):
        create_sync(pg, "items", ITEMS, sync={"mode": "changelog"}, **UNWIND)
    pg.execute_sql("CREATE TABLE copy (_id integer PRIMARY KEY, i integer, n integer)")
    with raises(match=r"only one row.*primary key on \(_id, i\)"):
        pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'copy')")
    with raises(match="unwind_paths"):
        pg.execute_sql("SELECT mongo_cdc.sync_table('copy', 'items')")
    for options in {"mode": "changelog"}, {"scan_startup_mode": "latest-offset"}:
        with raises("feature_not_supported", "max_unwind_depth"):
            sync_database(pg, mongo, max_unwind_depth=1, **options)


INFERRED_ORDER = {
    "_id": 1,
    "items": [{"_id": 7, "unitPrice": 2, "discounts": [{"code": "a"}]}],
    "shipping": {"parcels": [{"kg": 1.5}]},
    "tags": ["scalar"],
    "empty": [],
    "by_day": {"2025-01-01": [{"n": 1}], "2025-01-02": [{"n": 2}]},
}


@pytest.mark.parametrize("is_import", [True, False])
def test_inference_creates_table_for_each_array_of_subdocuments(pg, mongo, is_import):
    mongo.orders.insert_one(INFERRED_ORDER)
    if is_import:
        pg.execute_sql(
            f'CREATE SCHEMA db; IMPORT FOREIGN SCHEMA "{mongo.name}" FROM SERVER mongo INTO db'
            " OPTIONS (max_unwind_depth '2', column_names 'snake_case')"
        )
    else:
        sync_database(pg, mongo, max_unwind_depth=2, column_names="snake_case")
    assert list_tables(pg) == [
        "orders",
        "orders__items",
        "orders__items__discounts",
        "orders__shipping_parcels",
    ]
    assert "items jsonb" in describe_columns(pg, "db.orders")
    assert describe_columns(pg, "db.orders__items") == (
        "_id bigint, items_index integer, items__id bigint, unit_price bigint,"
        " discounts jsonb, _extra jsonb"
    )
    assert describe_columns(pg, "db.orders__items__discounts") == (
        "_id bigint, items_index integer, discounts_index integer, code text, _extra jsonb"
    )
    assert get_rows(pg, "db.orders__items__discounts") == [(1, 0, 0, "a", None)]
    assert get_rows(pg, "db.orders__shipping_parcels") == [(1, 0, 1.5, None)]


def test_number_of_child_tables_is_limited(pg, mongo):
    mongo.orders.insert_one({"_id": 1} | {f"list, {i} ": [{"n": i}] for i in range(40)})
    sync_database(pg, mongo, max_unwind_depth=1)
    assert len(list_tables(pg)) == 1 + 32 and pg.execute_sql(VERIFY) == []
    assert get_rows(pg, 'db."orders__list, 0 "') == [(1, 0, 0, None)]


def test_enabling_depth_on_running_sync_fills_child_tables(pg, mongo):
    mongo.orders.insert_one(INFERRED_ORDER)
    sync_database(pg, mongo)
    parent_versions = get_row_versions(pg, "db.orders")
    for depth, table_count in (1, 3), (2, 4):
        pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"max_unwind_depth": depth})
        wait_for_sync(pg)
        assert len(list_tables(pg)) == table_count
    assert get_rows(pg, "db.orders__items__discounts") == [(1, 0, 0, "a", None)]
    assert get_row_versions(pg, "db.orders") == parent_versions

    pg.execute_sql("DROP TABLE db.orders__shipping_parcels")
    write_to_target(pg, "DELETE FROM db.orders__items__discounts")
    for arguments in "'copy', 'db.orders'", "'copy'":
        pg.execute_sql(f"SELECT mongo_cdc.resync({arguments})")
        wait_for_sync(pg)
        assert len(list_tables(pg)) == 3 and pg.execute_sql(VERIFY) == []


def test_inferred_child_table_follows_option_changes_and_user_columns(pg, mongo):
    mongo.orders.insert_one(INFERRED_ORDER)
    sync_database(pg, mongo, max_unwind_depth=1)
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"column_names": "snake_case"})
    pg.execute_sql("ALTER TABLE db.orders__items DROP discounts, ADD color text")
    with raises("undefined_column", 'index of array "items"'):
        pg.execute_sql("ALTER TABLE db.orders__items DROP items_index")
    mongo.orders.update_one({"_id": 1}, {"$set": {"items.0.color": "red"}})
    wait_for_sync(pg)
    query = "SELECT items__id, unit_price, color, _extra FROM db.orders__items"
    assert pg.execute_sql(query) == [(7, 2, "red", None)]

    pg.execute_sql("SELECT mongo_cdc.drop_sync('copy')")
    mongo.orders.update_one({"_id": 1}, {"$push": {"items": {"unitPrice": 3}}})
    sync_database(pg, mongo, max_unwind_depth=1, existing_rows="overwrite")
    assert len(list_tables(pg)) == 3
    assert sorted(pg.execute_sql(query), key=lambda row: row[1])[1] == (None, 3, None, None)


def test_inferred_child_tables_evolve(pg, mongo):
    orders = mongo.orders
    orders.insert_many([make_order(1, 1, 2), make_order(2, 3), make_order(3, notes=[])])
    sync_database(pg, mongo, max_unwind_depth=2)
    orders.update_one({"_id": 3}, {"$set": {"items": {"n": 8, "color": "blue"}}})
    orders.update_one({"_id": 1}, {"$set": {"items.1.color": "red", "notes": [{"by": "ada"}]}})
    orders.update_one(
        {"_id": 2}, {"$set": {"items.0": {"n": Decimal128("1.5"), "tax": [{"r": 1}]}}}
    )
    orders.insert_one(make_order("text key", 4))
    mongo.returns.insert_one(make_order(1, 6))
    wait_for_sync(pg)
    assert list_tables(pg) == [
        "orders",
        "orders__items",
        "orders__items__tax",
        "orders__notes",
        "returns",
        "returns__items",
    ]
    assert pg.execute_sql(
        "SELECT _id, items_index, n::text, color, i._extra"
        " FROM db.orders JOIN db.orders__items i USING (_id) ORDER BY 1, 2"
    ) == [
        ("1", 0, "1", None, None),
        ("1", 1, "2", "red", None),
        ("2", 0, "1.5", None, None),
        ("3", -1, None, None, {"items": {"n": 8, "color": "blue"}}),
        ("text key", 0, "4", None, None),
    ]
    assert get_rows(pg, "db.returns__items") == [(1, 0, 6, None)]
    assert pg.execute_sql(VERIFY) == []

    misfits = "SELECT misfits FROM mongo_cdc.targets WHERE target = 'db.orders__items'::regclass"
    wait_until(lambda: pg.fetch_value(misfits), equals={"items_index": 1})
    assert get_non_array_ids(pg, "db.orders__items") == ["3"]
    set_items(orders, 3, 8)
    wait_for_sync(pg)
    wait_until(lambda: pg.fetch_value(misfits), equals={})


def test_not_null_column_of_child_table_is_widened(pg, mongo):
    mongo.orders.insert_one(make_order(1, 1, 2))
    sync_database(pg, mongo, max_unwind_depth=1)
    pg.execute_sql("ALTER TABLE db.orders__items ALTER n SET NOT NULL")
    set_items(mongo.orders, 1, 1, Decimal128("2.50"))
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT n::text FROM db.orders__items ORDER BY 1") == ["1", "2.50"]


def generate_item(rng):
    return {"n": rng.randrange(100), "codes": [{"c": c} for c in range(rng.randrange(3))]}


def generate_update(rng, order):
    """Returns a random edit of `order` at the first or the second level."""
    updates = [
        {"$push": {"items": generate_item(rng)}},
        {"$push": {"items": {"$each": [generate_item(rng)], "$position": 0, "$slice": 6}}},
        {"$pop": {"items": rng.choice([-1, 1])}},
        {"$pull": {"items": {"n": {"$lt": 30}}}},
        {"$set": {"items": [generate_item(rng) for _ in range(rng.randrange(4))]}},
        {"$set": {"note": rng.randrange(100)}},
    ]
    if order["items"]:
        item = f"items.{rng.randrange(len(order['items']))}"
        updates += 2 * [
            {"$inc": {f"{item}.n": 1}},
            {"$push": {f"{item}.codes": {"c": rng.randrange(100)}}},
            {"$pop": {f"{item}.codes": -1}},
            {"$inc": {f"{item}.codes.$[].c": 1}},
        ]
    return rng.choice(updates)


def flatten_orders(orders):
    """Returns the rows that the parent table and its two child tables must have."""
    rows = set()
    for order in orders:
        rows.add(("order", order["_id"], None, None, order["version"]))
        for i, item in enumerate(order["items"]):
            rows.add(("item", order["_id"], i, None, item["n"]))
            rows |= {("code", order["_id"], i, j, c["c"]) for j, c in enumerate(item["codes"])}
    return rows


# One statement, so that the status and all tables are read in one snapshot.
OBSERVATION = """
    SELECT consistent, r.* FROM mongo_cdc.status, (
        SELECT 'order', _id, NULL::integer, NULL::integer, version FROM db.orders
        UNION ALL SELECT 'item', _id, items_index, NULL, n FROM db.orders__items
        UNION ALL SELECT 'code', _id, items_index, codes_index, c FROM db.orders__items__codes) r"""


def test_random_edits_with_worker_kills_match_model(pg, deployment, mongo):
    rng = random.Random(int(os.environ.get("SEED") or 21))
    orders = mongo.orders
    model = {
        key: {"_id": key, "version": 0, "note": 0, "items": [{"n": 1, "codes": [{"c": 1}]}]}
        for key in range(6)
    }
    orders.insert_many(model.values())
    sync_database(pg, mongo, max_unwind_depth=2, poll_max_batch_size=7)
    states = [flatten_orders(model.values())]
    observations = []
    is_finished = threading.Event()

    def observe():
        with pg.open_session() as session:
            while not is_finished.wait(0.01):
                observations.append(session.execute_sql(OBSERVATION))

    observer = threading.Thread(target=observe)
    observer.start()
    try:
        for version in range(1, 301):
            key = rng.randrange(1, 6)
            if key not in model:
                model[key] = {"_id": key, "version": version, "items": [generate_item(rng)]}
                orders.insert_one(model[key])
            elif rng.random() < 0.05:
                del model[key]
                orders.delete_one({"_id": key})
            else:
                update = generate_update(rng, model[key])
                update = update | {"$set": update.get("$set", {}) | {"version": version}}
                model[key] = orders.find_one_and_update({"_id": key}, update, return_document=True)
            states.append(flatten_orders(model.values()))
            if version % 100 == 50:
                pg.execute_sql("SELECT pg_terminate_backend(pid) FROM mongo_cdc.status")
            if version % 100 == 0:
                wait_for_sync(pg)
                rows = pg.execute_sql(OBSERVATION)
                observations.append(rows)
                assert {row[1:] for row in rows} == states[-1]
    finally:
        is_finished.set()
        observer.join()

    consistent = [{row[1:] for row in rows} for rows in observations if rows[0][0]]
    assert all(rows in states for rows in consistent)
    # Older servers cannot read at a cluster time, so they are not always consistent.
    assert consistent or deployment.version < (5, 0)
    assert pg.execute_sql(VERIFY) == []
