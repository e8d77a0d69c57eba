"""With readPreference=secondary, no write and no verification depends on a stale read."""

import pytest

from support.lagging_secondary import lagging_replica_set, replication_paused
from support.outbound import ID_COLUMN, create_tables, get_differences, start_sync, wait_for_sync


@pytest.fixture(scope="module")
def deployment(workspace):
    with lagging_replica_set(workspace) as replica_set:
        yield replica_set


def test_copy_and_verify_read_from_primary(pg, mongo, deployment):
    create_tables(pg)
    pg.execute_sql("INSERT INTO src VALUES (1, 1)")
    start_sync(pg)
    with replication_paused(deployment):
        pg.execute_sql("INSERT INTO src VALUES (2, 2)")
        wait_for_sync(pg)
        assert get_differences(pg) == []

        mongo.dst.update_one({"_id": 1}, {"$set": {"n": -1}})
        mongo.dst.insert_one({"_id": 3})
        assert get_differences(pg) == [("1", "different"), ("3", "extra")]
        pg.execute_sql("SELECT mongo_cdc.resync('dst')")
        wait_for_sync(pg)
        assert list(mongo.dst.find()) == [{"_id": 1, "n": 1}, {"_id": 2, "n": 2}]


def test_dml_reads_from_primary(pg, mongo, deployment):
    pg.create_foreign_table("items", f"{ID_COLUMN}, n integer")
    pg.create_foreign_table(
        "upserts", f"{ID_COLUMN}, n integer", collection="items", primary_key="id"
    )
    mongo.items.insert_one({"_id": 0, "n": 0})
    with replication_paused(deployment):
        mongo.items.insert_many({"_id": key, "n": 0.0} for key in range(1, 5))
        assert pg.fetch_column("SELECT id FROM items") == [0]
        for statement, expected_keys in (
            ("INSERT INTO items VALUES (1, 1), (5, 5) ON CONFLICT DO NOTHING", [5]),
            ("UPDATE items SET n = n + 2 WHERE id = 2", [2]),
            ("DELETE FROM items WHERE id = 3", [3]),
            ("INSERT INTO upserts VALUES (4, 4)", [4]),
        ):
            assert pg.fetch_column(f"{statement} RETURNING id") == expected_keys
        values = {document["_id"]: document["n"] for document in mongo.items.find()}
    assert values == {0: 0, 1: 0, 2: 2, 4: 4, 5: 5}
    assert isinstance(values[4], float)  # An upsert preserves the stored BSON type.
