"""Foreign tables with one row for each element of an array."""

import random

import pytest

from support import raises

INDEX = "integer OPTIONS (metadata 'array_index')"
EXTRA = "extra jsonb OPTIONS (metadata 'extra')"
ITEMS = f"_id integer, status text, i {INDEX}, sku text OPTIONS (field 'items.sku')"


def create_items_table(pg, columns=ITEMS, unwind_paths="items", **options):
    pg.create_foreign_table(
        "items", columns, collection="orders", unwind_paths=unwind_paths, **options
    )


def explain(pg, query):
    return "\n".join(pg.fetch_column(f"EXPLAIN {query}"))


def test_paths_start_at_document_root(pg, mongo):
    mongo.orders.insert_many(
        [
            {"_id": 1, "status": "new", "items": [{"_id": 7, "sku": "a"}, "scalar", None]},
            {"_id": 2, "items": []},
            {"_id": 3, "items": None},
            {"_id": 4},
        ]
    )
    create_items_table(
        pg,
        f"""{ITEMS}, item_id integer OPTIONS (field 'items._id'),
        element jsonb OPTIONS (field 'items')""",
    )
    assert pg.execute_sql("TABLE items") == [
        (1, "new", 0, "a", 7, {"_id": 7, "sku": "a"}),
        (1, "new", 1, None, None, "scalar"),
        (1, "new", 2, None, None, None),
    ]
    assert pg.fetch_value("SELECT count(*) FROM items") == 3


def test_nested_arrays_have_one_index_for_each_level(pg, mongo):
    items = [{"sku": "a", "codes": [5, 6]}, {"sku": "b"}, 3, {"sku": "c", "codes": [7]}]
    mongo.orders.insert_one({"_id": 1, "cart": {"owner": "ada", "items": items}})
    create_items_table(
        pg,
        """i bigint OPTIONS (metadata 'array_index', field 'cart.items'),
        j smallint OPTIONS (metadata 'array_index', field 'cart.items.codes'),
        owner text OPTIONS (field 'cart.owner'), sku text OPTIONS (field 'cart.items.sku'),
        code integer OPTIONS (field 'cart.items.codes')""",
        "cart.items, cart.items.codes",
    )
    assert pg.execute_sql("TABLE items") == [
        (0, 0, "ada", "a", 5),
        (0, 1, "ada", "a", 6),
        (3, 0, "ada", "c", 7),
    ]


def test_non_array_is_type_mismatch(pg, mongo):
    mongo.orders.insert_many(
        [
            {"_id": 1, "note": "unmapped", "items": [{"sku": "a", "color": "red"}]},
            {"_id": 2, "items": {"sku": "b"}},
        ]
    )
    create_items_table(pg)
    with raises("data_exception", 'cannot unwind field "items" of .* with _id 2'):
        pg.execute_sql("TABLE items")
    pg.execute_sql(f"ALTER FOREIGN TABLE items ADD {EXTRA}")
    assert pg.execute_sql("SELECT _id, i, sku, extra FROM items") == [
        (1, 0, "a", {"items": {"color": "red"}}),
        (2, -1, None, {"items": {"sku": "b"}}),
    ]


def test_excluded_fields_are_removed_before_unwinding(pg, mongo):
    mongo.orders.insert_one({"_id": 1, "items": [{"sku": "a", "pin": 1}, {"sku": "b", "pin": 2}]})
    create_items_table(pg, f"{ITEMS}, {EXTRA}", exclude_fields="items.pin, items.1")
    assert pg.execute_sql("SELECT i, sku, extra FROM items") == [(0, "a", None), (1, None, None)]


@pytest.mark.parametrize("lookup_cache", ["none", "partial"])
def test_pushdown_does_not_change_results(pg, mongo, lookup_cache):
    rng = random.Random(21)
    mongo.orders.insert_many(
        {
            "_id": key,
            "status": rng.choice("xy"),
            "note": rng.choice("xy"),
            "items": [{"sku": rng.choice("abc")} for _ in range(rng.choice([0, 0, 1, 4]))],
        }
        for key in range(300)
    )
    create_items_table(pg, f"{ITEMS}, {EXTRA}", lookup_cache=lookup_cache)
    pg.execute_sql("CREATE TABLE keys AS SELECT g * 7 % 40 AS k FROM generate_series(1, 60) g")
    pg.execute_sql("ANALYZE keys; CREATE TABLE expected AS TABLE items")
    assert pg.fetch_value("SELECT count(*) FROM expected") == sum(
        len(order["items"]) for order in mongo.orders.find()
    )
    pg.execute_sql("SET enable_hashjoin = off; SET enable_mergejoin = off")
    for query in 2 * (
        "SELECT * FROM {} WHERE status = 'x' AND sku <> 'a' AND i > 0",
        "SELECT * FROM {} WHERE status = 'x' OR sku IS NULL OR NOT sku = 'b'",
        "SELECT * FROM {} WHERE extra ->> 'note' IS NULL",
        "SELECT * FROM {} WHERE (extra ->> 'note' = 'x') IS NOT TRUE",
        "SELECT * FROM {} WHERE sku LIKE 'a%' OR status LIKE 'x%'",
        "SELECT _id, i FROM {} WHERE status = 'x' ORDER BY _id, i DESC LIMIT 9",
        "SELECT * FROM {} WHERE _id IN (3, 4, 5, 6, 7)",
        "SELECT count(*) FROM (SELECT FROM {} LIMIT 40) t",
        "SELECT count(*) FROM (SELECT FROM {} OFFSET 200) t",
        "SELECT _id FROM {} ORDER BY _id DESC LIMIT 9",
        "SELECT _id FROM {} ORDER BY _id LIMIT 9 OFFSET 5",
        "SELECT DISTINCT status FROM {}",
        "SELECT status, count(*), sum(_id), max(_id) FROM {} GROUP BY 1",
        "SELECT count(*) FROM {}",
        "SELECT min(_id), max(_id) FROM {}",
        "SELECT * FROM keys LEFT JOIN {} ON _id = k",
        "SELECT * FROM keys JOIN {} ON _id = k AND i = k % 3",
        "SELECT * FROM keys WHERE NOT EXISTS (SELECT FROM {} WHERE _id = k)",
        "SELECT k, (SELECT sku FROM {} WHERE _id = k ORDER BY i LIMIT 1) FROM keys",
        "SELECT k, (SELECT _id FROM {} WHERE _id = k LIMIT 1) FROM keys",
    ):
        actual, expected = (
            sorted(map(repr, pg.execute_sql(query.format(table))))
            for table in ("items", "expected")
        )
        assert actual == expected, query
    plan = explain(pg, "SELECT i FROM items WHERE status = 'x' AND sku = 'a'")
    command = next(line for line in plan.splitlines() if "MongoDB Command" in line)
    assert '"x"' in command and '"a"' not in command


def test_analyze_counts_elements(pg, mongo):
    mongo.orders.insert_many({"_id": key, "items": [{"sku": "a"}] * 3} for key in range(50))
    create_items_table(pg)
    pg.execute_sql("ANALYZE items")
    assert "rows=150 " in explain(pg, "TABLE items")


def test_unwound_table_is_read_only(pg):
    create_items_table(pg)
    for statement in "INSERT INTO items VALUES (1)", "DELETE FROM items", "TRUNCATE items":
        with raises(match="unwind_paths|does not allow"):
            pg.execute_sql(statement)


def test_invalid_definitions_are_rejected_at_creation(pg):
    for columns, paths, message in (
        (ITEMS, "items, tags", 'not inside "items"'),
        (ITEMS, "items, items", 'not inside "items"'),
        (ITEMS, " , ", "between 1 and 8 paths"),
        (ITEMS, "_id.parts", "cannot be unwound"),
        (ITEMS, "items, items.codes", "does not name an array"),
        ("i text OPTIONS (metadata 'array_index')", "items", "Declare it as integer"),
        ("d jsonb OPTIONS (metadata 'document')", "items", "returns the whole element"),
    ):
        with raises(match=message):
            create_items_table(pg, columns, paths)
    with raises(match="unwinds no array"):
        pg.create_foreign_table("items", ITEMS)
    with raises(match="cannot include array_index"):
        pg.create_foreign_table("items", "_id integer", metadata_list="array_index")
