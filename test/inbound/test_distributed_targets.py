"""Tables whose rows Citus or TimescaleDB stores elsewhere are rejected as targets.

Neither extension is packaged for the tests, so each test creates the part of the
extension's catalog that identifies such a table.
"""

import pytest

from support import raises, wait_until
from support.inbound import ITEMS, create_sync, get_status, start_sync, wait_for_sync

CITUS_CATALOG = """
    SET allow_system_table_mods = on;
    CREATE TABLE pg_catalog.pg_dist_partition (logicalrelid regclass NOT NULL, partmethod "char");
    CREATE UNIQUE INDEX pg_dist_partition_logical_relid_index ON pg_dist_partition (logicalrelid);
"""
TIMESCALEDB_CATALOG = """
    CREATE SCHEMA _timescaledb_catalog;
    CREATE TABLE _timescaledb_catalog.hypertable (id serial, schema_name name, table_name name);
"""
REGISTER_HYPERTABLE = """
    INSERT INTO _timescaledb_catalog.hypertable (schema_name, table_name) VALUES ('public', '{}');
"""
CONVERSIONS = {
    "Citus table": "INSERT INTO pg_dist_partition VALUES ('copy', 'h');",
    "TimescaleDB hypertable": REGISTER_HYPERTABLE.format("copy"),
    "TimescaleDB chunk": REGISTER_HYPERTABLE.format("parent") + "ALTER TABLE copy INHERIT parent;",
}


@pytest.fixture(autouse=True)
def create_tables(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1})
    pg.execute_sql(CITUS_CATALOG + TIMESCALEDB_CATALOG)
    pg.execute_sql(f"CREATE TABLE copy ({ITEMS}, PRIMARY KEY (_id)); CREATE TABLE parent ({ITEMS})")


def convert_table(pg, kind):
    """Like the real functions, this invalidates the relation and fires no event trigger."""
    pg.execute_sql(
        "SET LOCAL session_replication_role = replica;"
        + CONVERSIONS[kind]
        + "GRANT SELECT ON copy TO PUBLIC"
    )


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_distributed_table_is_rejected_at_creation(pg, kind):
    convert_table(pg, kind)
    with raises("feature_not_supported", f"{kind} public.copy cannot be the target"):
        create_sync(pg, "items", ITEMS)


@pytest.mark.parametrize("kind", ["Citus table", "TimescaleDB hypertable"])
def test_conversion_of_idle_target_stops_sync_until_table_is_removed(pg, mongo, kind):
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'other', 'copy')")
    wait_for_sync(pg)
    convert_table(pg, kind)
    with raises(match=kind):
        wait_for_sync(pg)
    wait_until(lambda: kind in (get_status(pg, "last_error") or ""))
    with raises("feature_not_supported", kind):
        pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')")

    mongo.items.insert_one({"_id": 2, "n": 2})
    pg.execute_sql("SELECT mongo_cdc.remove_table('copy', 'copy')")
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM other ORDER BY 1") == [1, 2]
    assert pg.fetch_column("SELECT _id FROM copy") == [1]


def test_ordinary_table_beside_distributed_tables_is_accepted(pg):
    pg.execute_sql("INSERT INTO pg_dist_partition VALUES ('parent', 'h')")
    pg.execute_sql(REGISTER_HYPERTABLE.format("parent"))
    start_sync(pg, "items", ITEMS)
    assert pg.execute_sql("TABLE copy") == [(1, 1)]


def test_catalog_owned_by_ordinary_role_is_ignored(pg):
    pg.execute_sql("ALTER TABLE _timescaledb_catalog.hypertable OWNER TO pg_monitor")
    convert_table(pg, "TimescaleDB hypertable")
    start_sync(pg, "items", ITEMS)
    assert pg.execute_sql("TABLE copy") == [(1, 1)]
