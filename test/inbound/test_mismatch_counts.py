"""The column mongo_cdc.targets.misfits counts the rows that have a type mismatch now."""

import pytest

from support import wait_until
from support.inbound import (
    ITEMS,
    SMALL_CHUNKS,
    create_collection_with_images,
    start_sync,
    sync_paused,
    wait_for_sync,
)

COLUMNS = f"{ITEMS}, rest jsonb OPTIONS (metadata 'extra')"


def get_mismatch_counts(pg):
    wait_for_sync(pg)
    return pg.fetch_value("SELECT misfits FROM mongo_cdc.targets")


def count_counters(pg):
    return pg.fetch_value("SELECT count(*) FROM mongo_cdc.sync_misfits")


@pytest.mark.parametrize("extra_type", ["jsonb", "json"])
def test_counts_follow_updates_deletes_and_drops(pg, mongo, extra_type):
    mongo.items.insert_many({"_id": i, "n": i, "other": i} for i in range(5))
    pg.execute_sql(f"CREATE TABLE copy ({ITEMS}, rest {extra_type}, PRIMARY KEY (_id))")
    start_sync(pg, "items", COLUMNS, sync={"on_drop": "empty"})
    assert get_mismatch_counts(pg) == {} and count_counters(pg) == 0
    for value in ("a", "b"):
        mongo.items.update_many({"_id": {"$lt": 3}}, {"$set": {"n": value}})
        assert get_mismatch_counts(pg) == {"n": 3}
    mongo.items.update_one({"_id": 0}, {"$set": {"n": 0}})
    mongo.items.delete_one({"_id": 1})
    assert get_mismatch_counts(pg) == {"n": 1}
    assert "1 of 4 rows" in pg.fetch_value("SELECT detail FROM mongo_cdc.alerts")
    mongo.items.drop()
    assert get_mismatch_counts(pg) == {} and count_counters(pg) == 0


def test_resync_does_not_count_rows_again(pg, mongo):
    mongo.items.insert_many({"_id": i, "n": "x" * 500} for i in range(5000))
    start_sync(pg, "items", COLUMNS, sync=SMALL_CHUNKS)
    assert get_mismatch_counts(pg) == {"n": 5000}
    with sync_paused(pg):
        mongo.items.delete_one({"_id": 1})
        pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    assert get_mismatch_counts(pg) == {"n": 4999}
    assert count_counters(pg) == 2


def test_event_counts_of_version_1_0_are_replaced(pg, mongo):
    mongo.items.insert_many([{"_id": 1, "n": "x"}, {"_id": 2, "n": 2}])
    start_sync(pg, "items", COLUMNS)
    with sync_paused(pg):
        wait_until(lambda: pg.fetch_value("SELECT pid IS NULL FROM mongo_cdc.status"))
        pg.execute_sql("""DELETE FROM mongo_cdc.sync_misfits WHERE name = '';
            UPDATE mongo_cdc.sync_misfits SET count = 99""")
    assert get_mismatch_counts(pg) == {"n": 1}


def test_counts_follow_pruning_of_ignored_deletes(pg, mongo):
    mongo.items.insert_many({"_id": i, "n": "x"} for i in range(3))
    start_sync(pg, "items", COLUMNS, sync={"scan_ignore_delete_enabled": True})
    mongo.items.delete_many({})
    assert get_mismatch_counts(pg) == {"n": 3}
    pg.execute_sql("DELETE FROM copy WHERE _id = 0; SELECT pg_stat_force_next_flush()")
    wait_until(lambda: get_mismatch_counts(pg), {"n": 2})
    pg.execute_sql("TRUNCATE copy")
    wait_until(lambda: count_counters(pg) == 0)


@pytest.mark.parametrize("mode", ["mirror", "changelog"])
def test_scan_counts_each_row_of_merged_collections_once(pg, mongo, deployment, mode):
    for name in ("part_a", "part_B"):
        if mode == "changelog":
            create_collection_with_images(deployment, mongo, name)
        mongo[name].insert_many({"_id": i, "n": "x" if i % 3 else i} for i in range(2250))
    start_sync(pg, "items", COLUMNS, sync={"mode": mode}, collection="part_.*")
    assert get_mismatch_counts(pg) == {"n": 3000}
    wait_until(lambda: pg.fetch_column("SELECT problem FROM mongo_cdc.alerts"), ["type mismatches"])
    assert "3000 of 4500 rows" in pg.fetch_value("SELECT detail FROM mongo_cdc.alerts")
