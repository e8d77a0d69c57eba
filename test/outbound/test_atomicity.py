"""An outbound sync applies each PostgreSQL transaction as a whole."""

from itertools import groupby

import pytest

from support import fail_point, raises, wait_until
from support.memory import assert_memory_growth_below
from support.outbound import (
    ID_COLUMN,
    assert_tables_equal,
    create_tables,
    get_differences,
    pause_sync,
    resume_sync,
    start_sync,
    wait_for_sync,
)

TRANSACTION_EXCEEDED_LIFETIME = 290
TRANSACTION_TOO_LARGE_FOR_CACHE = 388


@pytest.fixture
def two_tables(pg):
    create_tables(pg)
    pg.execute_sql("CREATE TABLE second (LIKE src INCLUDING ALL)")
    pg.create_foreign_table("other", f"{ID_COLUMN}, n integer, s text")
    pg.execute_sql("INSERT INTO src VALUES (1, 0); INSERT INTO second VALUES (1, 0)")
    pg.execute_sql("SELECT mongo_cdc.sync_table('second', 'other', 'dst')")
    start_sync(pg, name="dst", sink_buffer_flush_max_rows=7)


def watch_data(mongo):
    return mongo.watch([{"$match": {"ns.coll": {"$in": ["dst", "other"]}}}])


def read_transactions(stream, event_count):
    """Returns the next events of `stream`, as one list for each MongoDB transaction."""
    events = [stream.next() for _ in range(event_count)]
    return [list(group) for _, group in groupby(events, lambda event: event["txnNumber"])]


def test_small_transactions_are_grouped_but_never_split(pg, mongo, two_tables):
    pause_sync(pg)
    for _ in range(20):
        pg.execute_sql("UPDATE src SET n = n - 1; UPDATE second SET n = n + 1")
    with watch_data(mongo) as stream:
        resume_sync(pg)
        transactions = read_transactions(stream, 40)
    assert len(transactions) < 20
    for events in transactions:
        assert sum(event["updateDescription"]["updatedFields"]["n"] for event in events) == 0


@pytest.mark.on("replica_set", "sharded")
def test_rejected_transaction_writes_nothing_and_earlier_ones_commit(pg, mongo, two_tables):
    mongo.command("collMod", "other", validator={"n": {"$gte": 0}})
    pause_sync(pg)
    pg.execute_sql("UPDATE second SET n = 1")
    pg.execute_sql("INSERT INTO src SELECT generate_series(2, 30); UPDATE second SET n = -1")
    resume_sync(pg)
    with raises("check_violation", "_id 1.*table public.second"):
        wait_for_sync(pg)
    assert (mongo.dst.count_documents({}), mongo.other.find_one()["n"]) == (1, 1)
    pg.execute_sql("UPDATE second SET n = 2")
    assert_tables_equal(pg)


def test_committed_transactions_are_not_applied_again(pg, mongo):
    create_tables(pg)
    mongo.create_collection("dst", validator={"n": {"$gte": 0}})
    start_sync(pg)
    pause_sync(pg)
    pg.execute_sql("INSERT INTO src VALUES (1, 1)")
    pg.execute_sql("INSERT INTO src VALUES (2, -1)")
    resume_sync(pg)
    with raises("check_violation"):
        wait_for_sync(pg)
    mongo.dst.update_one({"_id": 1}, {"$set": {"n": 9}})
    pg.execute_sql("DELETE FROM src WHERE id = 2")
    wait_for_sync(pg)
    assert list(mongo.dst.find()) == [{"_id": 1, "n": 9}]


@pytest.mark.on("large_cache_replica_set")
def test_transaction_of_20_mb_is_atomic_and_larger_one_is_applied(pg, mongo):
    create_tables(pg)
    start_sync(pg)
    with mongo.dst.watch([{"$project": {"txnNumber": 1}}]) as stream:
        pg.execute_sql("INSERT INTO src SELECT generate_series(1, 200), 0, repeat('x', 100000)")
        assert len(read_transactions(stream, 200)) == 1
    pg.execute_sql("UPDATE src SET n = 1; UPDATE src SET n = 2; UPDATE src SET n = 3")
    assert_tables_equal(pg, "id, n, length(s)")


@pytest.mark.parametrize("code", [TRANSACTION_TOO_LARGE_FOR_CACHE, TRANSACTION_EXCEEDED_LIFETIME])
def test_transaction_that_server_finds_too_large_is_applied(
    pg, mongo, deployment, two_tables, code
):
    failure = {"failCommands": ["commitTransaction"], "errorCode": code}
    with fail_point(deployment, **failure):
        pg.execute_sql("INSERT INTO src SELECT generate_series(2, 30); UPDATE second SET n = 1")
        assert_tables_equal(pg)
    assert mongo.other.find_one()["n"] == 1


def test_transaction_after_too_large_one_is_atomic(pg, mongo, deployment):
    create_tables(pg)
    start_sync(pg)
    pause_sync(pg)
    # Several commands make the failure known before the next transaction is read.
    pg.execute_sql("TRUNCATE src; INSERT INTO src VALUES (1);" * 3)
    pg.execute_sql("INSERT INTO src VALUES (2), (3)")
    failure = {"failCommands": ["delete"], "errorCode": TRANSACTION_TOO_LARGE_FOR_CACHE}
    with mongo.dst.watch([{"$match": {"documentKey._id": {"$gt": 1}}}]) as stream:
        with fail_point(deployment, mode={"times": 1}, **failure):
            resume_sync(pg)
            assert_tables_equal(pg)
        assert len(read_transactions(stream, 2)) == 1


def test_capped_collection_is_written_without_transaction(pg, mongo):
    create_tables(pg)
    mongo.create_collection("dst", capped=True, size=100000)
    start_sync(pg)
    pg.execute_sql("INSERT INTO src VALUES (1, 1), (2, 2)")
    assert_tables_equal(pg)


@pytest.mark.parametrize("resync", ["", "SELECT mongo_cdc.resync('dst')"], ids=["wal", "resync"])
def test_rows_exchange_unique_values(pg, mongo, resync):
    create_tables(pg)
    mongo.dst.create_index("n", unique=True)
    pg.execute_sql("INSERT INTO src SELECT i, i FROM generate_series(1, 20) i")
    start_sync(pg, sink_buffer_flush_max_rows=7)
    mongo.dst.update_many({}, {"$set": {"unmapped": True}})
    pg.execute_sql(
        "UPDATE src SET n = 21 - n; UPDATE src SET s = 'again' WHERE id < 9;"
        f"DELETE FROM src WHERE id = 1; INSERT INTO src VALUES (0, 20); {resync}"
    )
    assert_tables_equal(pg)
    assert mongo.dst.count_documents({"unmapped": True}) == 19

    pg.execute_sql(f"UPDATE src SET n = 1 WHERE id = 2; {resync}")
    with raises("unique_violation", "_id 2"):
        wait_for_sync(pg)
    assert mongo.dst.count_documents({"unmapped": True}) == 19


@pytest.mark.parametrize("statement", ["SELECT", "UPDATE src SET n = 1 WHERE id = 1"])
def test_dropped_collection_is_copied_again(pg, mongo, statement):
    create_tables(pg)
    pg.execute_sql("INSERT INTO src SELECT generate_series(1, 5)")
    start_sync(pg)
    mongo.dst.drop()
    pg.execute_sql(statement)
    wait_until(lambda: mongo.dst.count_documents({}), equals=5)
    wait_for_sync(pg)
    mongo.client.drop_database(mongo.name)
    assert_tables_equal(pg)


@pytest.mark.parametrize("options", [{}, {"primary_key": "id"}], ids=["default_key", "id_key"])
def test_partition_key_update_keeps_unmapped_fields(pg, mongo, options):
    pg.execute_sql(
        "CREATE TABLE src (id integer, n integer, PRIMARY KEY (id, n)) PARTITION BY RANGE (n);"
        "CREATE TABLE low PARTITION OF src FOR VALUES FROM (0) TO (10);"
        "CREATE TABLE high PARTITION OF src FOR VALUES FROM (10) TO (20);"
        "INSERT INTO src VALUES (1, 1), (2, 1)"
    )
    pg.create_foreign_table("dst", f"{ID_COLUMN}, n integer", **options)
    start_sync(pg)
    mongo.dst.update_many({}, {"$set": {"unmapped": True}})
    for statement in (
        "UPDATE src SET n = 2",
        "UPDATE src SET n = 12",
        "UPDATE src SET n = 3; UPDATE src SET n = 4; UPDATE src SET n = 13",
    ):
        pg.execute_sql(statement)
        assert_tables_equal(pg)
        assert mongo.dst.count_documents({"unmapped": True}) == 2
    pg.execute_sql("INSERT INTO src VALUES (1, 5)")
    with raises("unique_violation"):
        wait_for_sync(pg)


def test_lossy_cast_is_an_error_and_verify_reports_it(pg, mongo):
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, amount numeric(14, 4))")
    pg.create_foreign_table("dst", f"{ID_COLUMN}, amount numeric(10, 2)")
    pg.execute_sql("INSERT INTO src VALUES (7, 1.23)")
    start_sync(pg)
    assert get_differences(pg) == []

    # Skipping the change leaves the document that a rounding cast would have written.
    pause_sync(pg)
    pg.execute_sql("UPDATE src SET amount = 1.2345")
    pg.execute_sql(
        "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn())"
        " FROM pg_replication_slots WHERE database = current_database();"
        "UPDATE mongo_cdc.sync_slots SET confirmed_lsn = 0"
    )
    resume_sync(pg)
    wait_for_sync(pg)
    assert get_differences(pg) == [("7", "different")]

    for statement in ("UPDATE src SET amount = 1.2346", "SELECT mongo_cdc.resync('dst')"):
        pg.execute_sql(statement)
        with raises("data_exception", r'without loss.*"amount".*key \(7\) of table public.src'):
            wait_for_sync(pg)
    pg.execute_sql("ALTER FOREIGN TABLE dst ALTER amount TYPE numeric")
    assert_tables_equal(pg)


def test_encoding_error_names_table_column_and_key(pg, mongo):
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, s text)")
    pg.create_foreign_table("dst", "id integer, s text OPTIONS (bson_type 'objectId')")
    start_sync(pg)
    pg.execute_sql("INSERT INTO src VALUES (7, 'not hexadecimal')")
    for statement in ("SELECT", "SELECT mongo_cdc.resync('dst')"):
        pg.execute_sql(statement)
        with raises(match=r'column "s".*key \(7\) of table public.src'):
            wait_for_sync(pg)


@pytest.mark.on("large_cache_replica_set")
def test_writes_of_15_mb_documents_use_bounded_memory(pg, mongo):
    create_tables(pg)
    start_sync(pg)
    with assert_memory_growth_below(pg.fetch_value("SELECT pid FROM mongo_cdc.status"), 128):
        for statement in (
            "INSERT INTO src SELECT generate_series(1, 3), 0, repeat('x', 15000000)",
            "UPDATE src SET s = repeat('y', 15000000)",
            "UPDATE src SET s = repeat('z', 15000000); SELECT mongo_cdc.resync('dst')",
        ):
            pg.execute_sql(statement)
            wait_for_sync(pg)
    assert mongo.dst.count_documents({"s": {"$gte": "z"}}) == 3
