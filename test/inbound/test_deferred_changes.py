"""Changes that wait in a queue until a column has been widened."""

import pytest
from bson import Decimal128

from support import wait_until
from support.inbound import create_collection_with_images, get_status, wait_for_sync
from support.widening import (
    assert_no_widening_remains,
    assert_sync_is_exact,
    get_column_types,
    hold_snapshot,
    insert_items,
    start_sync,
    wait_for_blocker,
    wait_for_deferred_pages,
)

VALUES_QUERY = "SELECT _id, v FROM items"


def wait_for_stream(pg, mongo):
    """Waits until earlier events have been processed, which wait() cannot do in a widening."""
    mongo.other.insert_one({})
    wait_until(
        lambda: pg.fetch_value("SELECT count(*) FROM other"), mongo.other.count_documents({})
    )


@pytest.fixture
def items(mongo):
    mongo.other.insert_one({})
    insert_items(mongo, 4)
    return mongo.items


@pytest.mark.parametrize(
    "action",
    [
        "ALTER v SET NOT NULL",
        "ADD CHECK (v IS NOT NULL)",
        "ADD UNIQUE NULLS NOT DISTINCT (v)",
        "ADD doubled numeric NOT NULL GENERATED ALWAYS AS (v * 2) STORED",
    ],
)
def test_number_waits_in_queue_if_column_rejects_null(pg, mongo, items, action):
    start_sync(pg, mongo)
    pg.execute_sql(f"ALTER TABLE items {action}")
    with hold_snapshot(pg):
        items.update_many({"_id": {"$lt": 3}}, {"$inc": {"v": 0.5}})
        items.insert_many([{"_id": 4, "v": 4.5}, {"_id": 5, "v": 5}])
        wait_for_stream(pg, mongo)
        assert dict(pg.execute_sql(VALUES_QUERY)) == {0: 0, 1: 1, 2: 2, 3: 3, 5: 5}
        items.update_one({"_id": 0}, {"$set": {"v": 10}})
        items.delete_one({"_id": 1})
        wait_for_stream(pg, mongo)
        assert get_status(pg, "consistent, last_error") == (False, None)
    wait_for_sync(pg)
    assert dict(pg.execute_sql(VALUES_QUERY)) == {0: 10, 2: 2.5, 3: 3, 4: 4.5, 5: 5}
    assert_sync_is_exact(pg)


def test_resync_widens_not_null_column(pg, mongo, items):
    start_sync(pg, mongo)
    pg.execute_sql("ALTER TABLE items ALTER v SET NOT NULL; SELECT mongo_cdc.pause('copy')")
    items.update_one({"_id": 1}, {"$set": {"v": 1.5}})
    pg.execute_sql("SELECT mongo_cdc.resume('copy'), mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert dict(pg.execute_sql(VALUES_QUERY)) == {0: 0, 1: 1.5, 2: 2, 3: 3}
    assert_sync_is_exact(pg)


def test_unique_value_can_move_from_deferred_row(pg, mongo, items):
    start_sync(pg, mongo)
    pg.execute_sql("ALTER TABLE items ALTER v SET NOT NULL, ADD UNIQUE (v)")
    with hold_snapshot(pg):
        items.update_one({"_id": 1}, {"$set": {"v": 1.5}})
        items.update_one({"_id": 2}, {"$set": {"v": 1}})
        wait_for_stream(pg, mongo)
    wait_for_sync(pg)
    assert dict(pg.execute_sql(VALUES_QUERY)) == {0: 0, 1: 1.5, 2: 1, 3: 3}
    assert_sync_is_exact(pg)


def test_changelog_keeps_order_and_form_of_decimals(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items")
    mongo.items.insert_one({"_id": 0, "v": 1, "d": 0.5, "list": [1]})
    start_sync(pg, mongo, mode="changelog")
    pg.execute_sql("ALTER TABLE items ALTER v SET NOT NULL")
    mongo.items.update_one({"_id": 0}, {"$set": {"d": Decimal128("2.5")}})
    wait_for_sync(pg)
    assert get_column_types(pg)["d"] == "double precision"
    for change in ({"d": Decimal128("1.50")}, {"v": 1.5}, {"list": [Decimal128("3.0")]}, {"v": 2}):
        mongo.items.update_one({"_id": 0}, {"$set": change})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT concat_ws(' ', v, d, list) FROM items ORDER BY _seq") == [
        "1 0.5 {1}",
        "1 2.5 {1}",
        "1 1.50 {1}",
        "1.5 1.50 {1}",
        "1.5 1.50 {3.0}",
        "2 1.50 {3.0}",
    ]
    assert_no_widening_remains(pg)


def test_ignored_delete_of_deferred_key_keeps_last_version(pg, mongo, items):
    start_sync(pg, mongo, scan_ignore_delete_enabled=True, metadata_list="row_kind")
    pg.execute_sql("ALTER TABLE items ALTER v SET NOT NULL")
    with hold_snapshot(pg):
        # The versions of one key exceed a batch of the queue.
        for version in (1, 2, 3):
            items.replace_one(
                {"_id": "k"}, {"v": version, "pad": [{}, "x" * 5_000_000]}, upsert=True
            )
            wait_for_stream(pg, mongo)
        wait_for_deferred_pages(pg, 1)
        items.update_one({"_id": 0}, {"$set": {"v": 0.5}})
        wait_for_stream(pg, mongo)
        items.delete_many({"_id": {"$in": ["k", 0]}})
        wait_for_stream(pg, mongo)
    wait_for_sync(pg)
    assert dict(pg.execute_sql(VALUES_QUERY + " WHERE _row_kind = '-D'")) == {"0": 0.5, "k": 3}
    assert_no_widening_remains(pg)


@pytest.mark.parametrize(
    "on_drop, is_recreated, expected_values",
    [
        ("keep", False, {"0": 0, "1": 1, "2": 2, "3": 3, "kept": 2}),
        ("keep", True, {"9": 9}),
        ("empty", False, {}),
    ],
    ids=["keep", "recreate", "empty"],
)
def test_on_drop_applies_to_deferred_keys(pg, mongo, items, on_drop, is_recreated, expected_values):
    start_sync(pg, mongo, on_drop=on_drop)
    with hold_snapshot(pg):
        items.insert_many({"_id": key, "v": 1} for key in ("kept", "deleted"))
        wait_for_blocker(pg, "snapshot")
        items.update_one({"_id": "kept"}, {"$set": {"v": 2}})
        items.delete_one({"_id": "deleted"})
        wait_for_stream(pg, mongo)
        items.drop()
        if is_recreated:
            items.insert_one({"_id": 9, "v": 9})
        wait_for_stream(pg, mongo)
    wait_for_sync(pg)
    assert dict(pg.execute_sql(VALUES_QUERY)) == expected_values
    assert not pg.fetch_value("SELECT bool_or(incomplete) FROM mongo_cdc.targets")
    assert_no_widening_remains(pg)
