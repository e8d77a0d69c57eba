"""Unique indexes, foreign keys and triggers that users put on the targets of inbound syncs."""

import random
import threading
import uuid

import pytest
from bson import Binary, ObjectId

from support import raises, wait_until
from support.inbound import (
    ITEMS,
    SMALL_CHUNKS,
    assert_tables_equal,
    create_sync,
    get_status,
    insert_documents,
    start_snapshot_blocked_halfway,
    start_sync,
    sync_paused,
    wait_for_sync,
)

UNIQUE_TARGET = f"CREATE TABLE copy ({ITEMS} CONSTRAINT unique_n UNIQUE, PRIMARY KEY (_id))"
VALIDATED_QUERY = "SELECT convalidated FROM pg_constraint WHERE conname = 'fk'"


def assert_no_error_occurred(pg):
    assert get_status(pg, "last_error") is None


def create_replica_trigger(pg, timing, body):
    pg.execute_sql(f"""
        CREATE FUNCTION run_body() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {body}; RETURN coalesce(NEW, OLD); END $$;
        CREATE TRIGGER user_trigger {timing} ON copy FOR EACH ROW EXECUTE FUNCTION run_body();
        ALTER TABLE copy ENABLE REPLICA TRIGGER user_trigger""")


@pytest.mark.parametrize(
    "definition",
    [
        "CREATE UNIQUE INDEX CONCURRENTLY ON copy (n)",
        "CREATE UNIQUE INDEX ON copy ((n * 2)) NULLS NOT DISTINCT WHERE n >= 0",
        "ALTER TABLE copy ADD EXCLUDE USING gist (int4range(n, n + 1) WITH &&)",
    ],
)
def test_values_that_move_within_batch_update_rows_in_place(pg, mongo, definition):
    insert_documents(mongo.items, 1500)
    start_sync(pg, "items", ITEMS)
    with sync_paused(pg):
        pg.execute_sql("ALTER TABLE copy ADD note integer; UPDATE copy SET note = _id")
        pg.execute_sql(definition)
        mongo.items.update_many({}, [{"$set": {"n": {"$subtract": [1499, "$n"]}}}])
    assert_tables_equal(pg, "items", "(SELECT _id, n FROM copy WHERE note = _id)")
    assert_no_error_occurred(pg)


def test_value_that_moves_between_chunks_does_not_stop_snapshot(pg, mongo):
    options = {"initial_snapshotting_max_threads": 1}
    start_snapshot_blocked_halfway(pg, mongo, options, "UNIQUE (n), PRIMARY KEY (_id)")
    mongo.items.delete_one({"_id": 1})
    mongo.items.update_one({"_id": 0}, {"$set": {"n": -1}})
    mongo.items.update_one({"_id": 9999}, {"$set": {"n": 0}})
    mongo.items.update_one({"_id": 9998}, {"$set": {"n": 1}})
    pg.execute_sql("SELECT pg_advisory_unlock(1)")
    wait_for_sync(pg)
    assert_tables_equal(pg, "items")
    assert_no_error_occurred(pg)


@pytest.mark.parametrize(
    "id_type, make_id",
    [
        ("text", lambda i: ObjectId(f"{i:024}")),
        ("numeric", lambda i: i + 0.1),
        ("uuid", lambda i: Binary.from_uuid(uuid.UUID(int=i))),
    ],
    ids=["objectId", "double", "uuid"],
)
def test_resync_refetches_outdated_rows_that_hold_moved_values(pg, mongo, id_type, make_id):
    mongo.items.insert_many({"_id": make_id(i), "n": i, "pad": "x" * 90_000} for i in range(30))
    options = SMALL_CHUNKS | {"scan_startup_mode": "snapshot"}
    options["initial_snapshotting_max_threads"] = 1
    start_sync(pg, "items", f"_id {id_type}, n integer", sync=options)
    pg.execute_sql("ALTER TABLE copy ADD UNIQUE (n), ADD note text; UPDATE copy SET note = 'local'")
    mongo.items.delete_one({"n": 29})
    mongo.items.update_many({}, {"$inc": {"n": 1}})
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert_tables_equal(pg, "items", "(SELECT _id, n FROM copy WHERE note = 'local')")
    assert pg.fetch_value("SELECT count(*) FROM copy") == 29
    assert_no_error_occurred(pg)


@pytest.mark.parametrize("deployment", ["replica_set", "sharded"], indirect=True)
def test_continuously_moving_values_never_stop_sync(pg, mongo):
    insert_documents(mongo.items, 20)
    mongo.items.create_index("n", unique=True)
    finished = threading.Event()

    def move_values():
        generator, free_value = random.Random(1), 20
        while not finished.is_set():
            key = {"_id": generator.randrange(20)}
            free_value = mongo.items.find_one_and_update(key, {"$set": {"n": free_value}})["n"]

    writer = threading.Thread(target=move_values)
    writer.start()
    try:
        pg.execute_sql(UNIQUE_TARGET)
        start_sync(pg, "items", ITEMS)
        pg.execute_sql("SELECT mongo_cdc.resync('copy')")
        wait_for_sync(pg)
    finally:
        finished.set()
        writer.join()
    wait_for_sync(pg)
    assert_tables_equal(pg, "items")
    assert_no_error_occurred(pg)


@pytest.mark.parametrize("value", [1, None])
def test_real_duplicate_stops_sync_until_corrected(pg, mongo, value):
    mongo.items.insert_one({"_id": 1, "n": value})
    pg.execute_sql(UNIQUE_TARGET.replace("UNIQUE", "UNIQUE NULLS NOT DISTINCT"))
    start_sync(pg, "items", ITEMS)
    mongo.items.insert_one({"_id": 2, "n": value})
    with raises("unique_violation", '"unique_n".*public.copy.*_id 2.*_id 1'):
        wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy") == [(1, value)]
    mongo.items.update_one({"_id": 1}, {"$set": {"n": 5}})
    wait_for_sync(pg)
    assert_tables_equal(pg, "items")


def test_real_duplicate_goes_to_dead_letter_table(pg, mongo):
    mongo.items.insert_many([{"_id": 1, "n": 1}, {"_id": 2, "n": 1}, {"_id": 3, "n": 3}])
    with pg.transaction():
        create_sync(pg, "items", ITEMS, sync={"on_error": "park"})
        pg.execute_sql("CREATE UNIQUE INDEX unique_n ON copy (n)")
    wait_for_sync(pg)
    assert pg.execute_sql("TABLE copy ORDER BY 1") == [(1, 1), (3, 3)]
    assert pg.execute_sql(
        "SELECT document, sqlstate, error ~ 'unique_n' FROM mongo_cdc.rejects"
    ) == [({"_id": 2, "n": 1}, "23505", True)]
    mongo.items.delete_one({"_id": 1})
    pg.execute_sql("SELECT mongo_cdc.retry_rejects('copy')")
    wait_for_sync(pg)
    assert_tables_equal(pg, "items")


def test_trigger_sees_source_values_for_every_update_shape(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1, "a": 0, "b": {"c": 0}})
    columns = f"{ITEMS}, a integer, b jsonb"
    pg.execute_sql(f"CREATE TABLE copy ({columns}, PRIMARY KEY (_id))")
    create_replica_trigger(pg, "BEFORE INSERT OR UPDATE", "NEW.n = NEW.n * 10")
    start_sync(pg, "items", columns)
    for update in {"$set": {"a": 1}}, {"$set": {"b.c": 1}}, {"$unset": {"a": 1}}:
        mongo.items.update_one({}, update)
        wait_for_sync(pg)
        assert_tables_equal(pg, "(SELECT _id, n * 10, a, b FROM items)")


@pytest.mark.parametrize(
    "expected_object, definition",
    [
        ('index "inverse"', "CREATE INDEX inverse ON copy ((1 / n))"),
        ('constraint "inverse"', "ALTER TABLE copy ADD CONSTRAINT inverse CHECK (1 / n < 9)"),
        ('trigger "user_trigger"', "BEFORE INSERT"),
        ('trigger "user_trigger"', "AFTER INSERT"),
    ],
)
def test_error_names_table_object_and_id(pg, mongo, expected_object, definition):
    mongo.items.insert_many({"_id": key, "n": key - 7} for key in range(10))
    pg.execute_sql(f"""
        CREATE TABLE copy ({ITEMS}, PRIMARY KEY (_id)) PARTITION BY RANGE (_id);
        CREATE TABLE rest PARTITION OF copy DEFAULT""")
    if "trigger" in expected_object:
        create_replica_trigger(pg, definition, "PERFORM 1 / NEW.n")
    else:
        pg.execute_sql(definition.replace("ON copy", "ON rest"))
    create_sync(pg, "items", ITEMS)
    error = wait_until(lambda: get_status(pg, "last_error"))
    assert f"{expected_object} of table public.copy, for the row with _id 7" in error


@pytest.mark.parametrize("timing", ["BEFORE DELETE", "AFTER UPDATE"])
def test_trigger_error_in_stream_names_id(pg, mongo, timing):
    insert_documents(mongo.items, 10)
    start_sync(pg, "items", ITEMS)
    create_replica_trigger(pg, timing, "PERFORM 1 / (OLD._id - 7)")
    mongo.items.update_many({}, {"$inc": {"n": 1}})
    if "DELETE" in timing:
        mongo.items.delete_many({})
    error = wait_until(lambda: get_status(pg, "last_error"))
    assert 'trigger "user_trigger" of table public.copy, for the row with _id 7' in error


def test_foreign_key_from_target_is_not_valid_until_sync_ends(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 7})
    pg.execute_sql(f"""
        CREATE TABLE parent (n integer PRIMARY KEY);
        CREATE TABLE copy ({ITEMS} CONSTRAINT fk REFERENCES parent, PRIMARY KEY (_id))""")
    start_sync(pg, "items", ITEMS)
    assert any("VALIDATE CONSTRAINT fk" in notice for notice in pg.notices)
    with raises("foreign_key_violation"):
        pg.execute_sql("ALTER TABLE copy VALIDATE CONSTRAINT fk")
    pg.execute_sql("INSERT INTO parent VALUES (7); ALTER TABLE copy VALIDATE CONSTRAINT fk")
    assert not pg.fetch_value(VALIDATED_QUERY)
    pg.execute_sql("SELECT mongo_cdc.drop_sync('copy'); ALTER TABLE copy VALIDATE CONSTRAINT fk")
    assert pg.fetch_value(VALIDATED_QUERY)


def test_foreign_key_to_partitioned_target_is_not_valid_but_enforced_locally(pg, mongo):
    insert_documents(mongo.items, 3)
    pg.execute_sql(f"""
        CREATE TABLE copy ({ITEMS}, PRIMARY KEY (_id)) PARTITION BY RANGE (_id);
        CREATE TABLE rest PARTITION OF copy DEFAULT""")
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("CREATE TABLE child (id integer CONSTRAINT fk REFERENCES copy)")
    pg.execute_sql("INSERT INTO child VALUES (1)")
    with raises("foreign_key_violation"):
        pg.execute_sql("INSERT INTO child VALUES (9)")
    mongo.items.delete_one({"_id": 1})
    wait_for_sync(pg)
    with raises("foreign_key_violation"):
        pg.execute_sql("ALTER TABLE child VALIDATE CONSTRAINT fk")


def test_foreign_key_of_finished_snapshot_is_valid_until_resync(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS, sync={"scan_startup_mode": "snapshot"})
    pg.execute_sql("ALTER TABLE copy ADD CONSTRAINT fk FOREIGN KEY (n) REFERENCES copy")
    assert pg.fetch_value(VALIDATED_QUERY)
    pg.execute_sql("SELECT mongo_cdc.resync('copy')")
    wait_for_sync(pg)
    assert not pg.fetch_value(VALIDATED_QUERY)


def test_foreign_key_of_partitioned_table_is_not_valid_or_rejected(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("""
        CREATE TABLE child (id integer) PARTITION BY RANGE (id);
        CREATE TABLE rest PARTITION OF child DEFAULT""")
    statement = "ALTER TABLE child ADD CONSTRAINT fk FOREIGN KEY (id) REFERENCES copy"
    if pg.connection.server_version < 180000:
        with raises("feature_not_supported", "on each partition"):
            pg.execute_sql(statement)
        statement = statement.replace("child", "rest")
    pg.execute_sql(f"{statement}; INSERT INTO child VALUES (1)")
    mongo.items.delete_one({"_id": 1})
    wait_for_sync(pg)
    with raises("foreign_key_violation"):
        pg.execute_sql(f"ALTER TABLE {statement.split()[2]} VALIDATE CONSTRAINT fk")


def test_widening_keeps_unique_index_foreign_key_and_protection(pg, mongo):
    insert_documents(mongo.items, 3)
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'public', name => 'copy')", mongo.name
    )
    wait_for_sync(pg)
    pg.execute_sql("""
        ALTER TABLE items ADD UNIQUE (n);
        CREATE TABLE child (id integer CONSTRAINT fk REFERENCES items)""")
    with sync_paused(pg):
        mongo.items.update_many({}, [{"$set": {"n": {"$subtract": [2, "$n"]}}}])
        mongo.items.insert_one({"_id": 0.5, "n": 0.5})
    expected_rows = [(0, 2), (0.5, 0.5), (1, 1), (2, 0)]
    assert pg.execute_sql("SELECT _id, n FROM items ORDER BY 1") == expected_rows
    assert not pg.fetch_value(VALIDATED_QUERY)
    assert_no_error_occurred(pg)
    with raises(match='cannot update column "n"'):
        pg.execute_sql("UPDATE items SET n = n + 10")
