"""A session's memory use depends on the batch size, not on the total data size."""

import psycopg2.errors
import pytest

from support.memory import assert_memory_growth_below


def get_backend_pid(pg):
    return pg.fetch_value("SELECT pg_backend_pid()")


def test_repeated_upsert_of_large_document_uses_bounded_memory(pg, mongo):
    mongo.t.insert_one({"_id": 1, "pad": "x" * 400_000})
    pg.create_foreign_table("t", "_id integer, n integer", primary_key="_id")
    with assert_memory_growth_below(get_backend_pid(pg), 80):
        pg.execute_sql("INSERT INTO t SELECT 1, generate_series(1, 400)")
    assert pg.execute_sql("TABLE t") == [(1, 400)]


def test_on_conflict_with_large_rows_uses_bounded_memory(pg, mongo):
    pg.create_foreign_table("t", "_id integer, pad text")
    rows = "SELECT i / 100, repeat('x', 200000) FROM generate_series(0, 499) i"
    with assert_memory_growth_below(get_backend_pid(pg), 80):
        pg.execute_sql(f"INSERT INTO t {rows} ON CONFLICT DO NOTHING")
    assert mongo.t.count_documents({}) == 5


@pytest.mark.parametrize("options", [{"primary_key": "_id"}, {"sink_delivery_guarantee": "none"}])
def test_partitions_share_one_buffer_memory_limit(pg, mongo, options):
    pg.execute_sql("CREATE TABLE parts (_id integer, pad text) PARTITION BY HASH (_id)")
    for n in range(100):
        bounds = f"FOR VALUES WITH (MODULUS 100, REMAINDER {n})"
        pg.create_foreign_table(f"part{n}", "_id integer, pad text", collection="t", **options)
        pg.execute_sql(f"ALTER TABLE parts ATTACH PARTITION part{n} {bounds}")
    with assert_memory_growth_below(get_backend_pid(pg), 100):
        pg.execute_sql("INSERT INTO parts SELECT generate_series(1, 7000), repeat('x', 20000)")
    assert mongo.t.count_documents({}) == 7000


def test_key_set_larger_than_work_mem_detects_duplicates(pg, mongo):
    pg.create_foreign_table("t", "_id integer, n integer")
    pg.execute_sql("SET work_mem = '64kB'; SET enable_hashjoin = off; SET enable_mergejoin = off")
    duplicate_keys = "SELECT i % 17000 AS k, i / 17000 AS pass FROM generate_series(0, 33999) i"
    pg.execute_sql(f"INSERT INTO t {duplicate_keys} ON CONFLICT DO NOTHING")
    assert pg.execute_sql("SELECT count(*), sum(n) FROM t") == [(17000, 0)]
    deleted = pg.fetch_column(
        f"DELETE FROM t USING ({duplicate_keys}) s WHERE _id = k RETURNING _id"
    )
    assert sorted(deleted) == list(range(17000))


def test_lookup_cache_frees_memory_of_evicted_entries(pg, mongo):
    cache_bytes = 2 * 1024 * 1024
    pg.create_foreign_table("t", "_id integer, pad text", lookup_cache="partial")
    pg.execute_sql(f"SET mongo_cdc.lookup_cache_size = '{cache_bytes}B'")
    pg.execute_sql(
        "SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off"
    )
    for size in [300, 700, 1500, 3500, 7500]:
        keys = range(size * 10_000, size * 10_000 + cache_bytes // size)
        mongo.t.insert_many({"_id": key, "pad": "x" * size} for key in keys)
        join = f"generate_series({keys[0]}, {keys[-1]}) n LEFT JOIN t ON _id = n"
        assert pg.fetch_value(f"SELECT count(pad) FROM {join}") == len(keys)
    context = "pg_backend_memory_contexts WHERE name = 'MongoDB lookup cache'"
    assert (
        cache_bytes / 2 < pg.fetch_value(f"SELECT total_bytes FROM {context}") < cache_bytes * 1.5
    )


LARGE_SIZE = 15_000_000
LARGE_ROWS = f"SELECT i, 1, repeat('y', {LARGE_SIZE}) FROM generate_series(1, 2) i"
LARGE_WRITES = {
    "insert": (f"INSERT INTO t {LARGE_ROWS}", [], [(1, "y")] * 2),
    "upsert": (f"INSERT INTO keyed {LARGE_ROWS}", [2], [(1, "y")] * 2),
    "update_small_field": ("UPDATE t SET n = n + 1", [1, 2], [(1, "x")] * 2),
    "update_large_field": (f"UPDATE t SET pad = repeat('y', {LARGE_SIZE})", [1, 2], [(0, "y")] * 2),
    "update_large_field_from_itself": (
        "UPDATE t SET pad = replace(pad, 'x', 'y')",
        [1, 2],
        [(0, "y")] * 2,
    ),
    "delete": ("DELETE FROM t", [1, 2], []),
    "failed_insert": (f"INSERT INTO t {LARGE_ROWS}", [2], [(0, "x")]),
}


@pytest.mark.on("large_cache_replica_set")
@pytest.mark.parametrize("case", LARGE_WRITES)
def test_write_of_large_documents_uses_bounded_memory(pg, mongo, case):
    statement, stored_ids, expected_rows = LARGE_WRITES[case]
    for document_id in stored_ids:
        mongo.t.insert_one({"_id": document_id, "n": 0, "pad": "x" * LARGE_SIZE})
    columns = "_id integer, n integer, pad text"
    pg.create_foreign_table("t", columns)
    pg.create_foreign_table("keyed", columns, collection="t", primary_key="_id")
    # Seven copies of a document take 100 MB. With an idle backend, the limit is below 128 MB.
    with assert_memory_growth_below(get_backend_pid(pg), 122):
        if case == "failed_insert":
            with pytest.raises(psycopg2.errors.UniqueViolation):
                pg.execute_sql(statement)
        else:
            pg.execute_sql(statement)
    documents = list(mongo.t.find())
    assert [(doc["n"], doc["pad"][0]) for doc in documents] == expected_rows
    assert all(doc["pad"].count(doc["pad"][0]) == LARGE_SIZE for doc in documents)
