"""Helpers for tests of inbound syncs (MongoDB to PostgreSQL)."""

from contextlib import contextmanager

import pytest

from .checks import wait_until
from .postgresql import Session

ITEMS = "_id integer, n integer"
SMALL_CHUNKS = {"scan_incremental_snapshot_chunk_size_mb": 1}


def insert_documents(collection, count=10_000, key=lambda i: i):
    collection.insert_many({"_id": key(i), "n": i, "pad": "x" * 500} for i in range(count))


def create_sync(pg, source, columns, target="copy", name=None, sync=None, **table_options):
    pg.create_foreign_table(source, columns, **table_options)
    return pg.fetch_value(
        "SELECT mongo_cdc.sync_table(%s, %s, %s, %s)", source, target, name, sync or {}
    )


def wait_for_sync(pg, name="copy"):
    pg.execute_sql("SELECT mongo_cdc.wait(%s, '60 s')", name)


def start_sync(pg, *arguments, **options):
    wait_for_sync(pg, create_sync(pg, *arguments, **options))


def get_status(pg, columns, name="copy"):
    (row,) = pg.execute_sql(f"SELECT {columns} FROM mongo_cdc.status WHERE name = %s", name)
    return row if len(row) > 1 else row[0]


def write_to_target(pg: Session, statements: str) -> None:
    """Runs `statements` past the write protection, to make a target differ from its source."""
    setting = "SET LOCAL session_replication_role"
    pg.execute_sql(f"{setting} = replica; {statements}; {setting} = DEFAULT")


def assert_tables_equal(pg, source, target="copy"):
    """Compares the rows as text, so that 1 and 1.0 differ."""
    source_rows, target_rows = (f"SELECT t::text FROM {name} t" for name in (source, target))
    assert sorted(pg.fetch_column(target_rows)) == sorted(pg.fetch_column(source_rows))
    return True


@contextmanager
def sync_paused(pg, name="copy"):
    """Pauses the sync `name` during the block, then resumes it and waits until it catches up."""
    pg.execute_sql("SELECT mongo_cdc.pause(%s)", name)
    yield
    pg.execute_sql("SELECT mongo_cdc.resume(%s)", name)
    wait_for_sync(pg, name)


@contextmanager
def record_commands(mongo, collection):
    """Yields a list that, after the block, contains the profiled commands on `collection`."""
    commands = []
    mongo.system.profile.drop()
    mongo.command("profile", 2)
    try:
        yield commands
    finally:
        mongo.command("profile", 0)
    entries = mongo.system.profile.find({"ns": f"{mongo.name}.{collection}"})
    commands.extend(entry["command"] for entry in entries)


def create_collection_with_images(deployment, mongo, collection):
    if deployment.version < (6, 0):
        pytest.skip("pre- and post-images require MongoDB 6.0")
    return mongo.create_collection(collection, changeStreamPreAndPostImages={"enabled": True})


def start_snapshot_blocked_halfway(pg, mongo, options, constraints="PRIMARY KEY (_id)"):
    """Returns once the first chunk is committed; advisory lock 1 blocks the remaining chunks."""
    insert_documents(mongo.items)
    pg.execute_sql(f"""
        CREATE TABLE copy ({ITEMS}, {constraints});
        CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN
                WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.05); END LOOP;
                RETURN NEW;
            END';
        CREATE TRIGGER wait_for_lock BEFORE INSERT ON copy
            FOR EACH ROW WHEN (NEW._id > 5000) EXECUTE FUNCTION wait_for_lock();
        ALTER TABLE copy ENABLE ALWAYS TRIGGER wait_for_lock;
        SELECT pg_advisory_lock(1)""")
    create_sync(pg, "items", ITEMS, sync=options | SMALL_CHUNKS)
    wait_until(lambda: pg.fetch_value("SELECT count(*) FROM copy"))
