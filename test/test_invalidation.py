"""Cached table definitions are rebuilt after DDL that affects them, and only then."""

import pytest

from support.inbound import start_sync, wait_for_sync

COUNT_DESCRIPTORS = (
    "SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'MongoDB scan descriptor'"
)


def test_unrelated_ddl_keeps_scan_descriptors(pg, mongo):
    mongo.items.insert_one({"_id": 1})
    tables = [f"items_{index}" for index in range(8)]
    for table in tables:
        pg.create_foreign_table(table, "_id integer", collection="items")
    for table in tables:
        pg.execute_sql("CREATE TABLE unrelated (id integer PRIMARY KEY); DROP TABLE unrelated")
        assert pg.execute_sql(f"TABLE {table}") == [(1,)]
    # Each descriptor would replace an invalid one. A hash collision may invalidate a few.
    assert pg.fetch_value(COUNT_DESCRIPTORS) > len(tables) / 2


@pytest.mark.parametrize("table", ["items", "copy"])
def test_change_of_nested_composite_type_reaches_cached_decoder(pg, mongo, table):
    pg.execute_sql("CREATE TYPE part AS (a integer); CREATE TYPE crate AS (parts part[])")
    mongo.items.insert_one({"_id": 1, "crate": {"parts": [{"a": 1}]}})
    start_sync(pg, "items", "_id integer, crate crate")
    query = f"SELECT to_jsonb(crate) FROM {table} WHERE _id = %s"
    assert pg.fetch_value(query, 1) == {"parts": [{"a": 1}]}
    with pg.open_session() as other:
        other.execute_sql("ALTER TYPE part ADD ATTRIBUTE b integer")
    mongo.items.insert_one({"_id": 2, "crate": {"parts": [{"a": 1, "b": 2}]}})
    wait_for_sync(pg)
    assert pg.fetch_value(query, 2) == {"parts": [{"a": 1, "b": 2}]}
