"""Only one PostgreSQL cluster writes to a collection."""

from datetime import datetime

import pytest

from support import raises, wait_until
from support.outbound import (
    assert_tables_equal,
    connect_and_create_tables,
    create_tables,
    get_slots,
    pause_sync,
    resume_sync,
    start_sync,
    wait_for_sync,
)


@pytest.fixture
def original(new_postgres, deployment, mongo):
    pg = connect_and_create_tables(new_postgres(wal_keep_size="1GB"), deployment, mongo)
    start_sync(pg)
    set_value(pg, "first")
    return pg


@pytest.fixture
def copy(new_postgres):
    return new_postgres()


def set_value(pg, value):
    pg.execute_sql(
        "INSERT INTO src VALUES (1, %s) ON CONFLICT (id) DO UPDATE SET s = EXCLUDED.s", value
    )
    wait_for_sync(pg)


def expire_lease(mongo):
    mongo["_mongo_cdc_leases"].update_many({}, {"$set": {"expires_at": datetime(2000, 1, 1)}})


def assert_sync_is_stopped(pg, mongo, reason, expected_value):
    pg.execute_sql("UPDATE src SET s = 'rejected'")
    with raises("object_not_in_prerequisite_state", f"cannot take the lease.*{reason}.*resync"):
        wait_for_sync(pg)
    assert list(mongo.dst.find()) == [{"_id": 1, "s": expected_value}]


def assert_resync_takes_over(pg):
    pg.execute_sql("SELECT mongo_cdc.resync('dst')")
    assert_tables_equal(pg)


def promote_standby(original, standby):
    flushed_lsn = original.fetch_value("SELECT pg_current_wal_flush_lsn()")
    pg = standby.connect()
    wait_until(lambda: pg.fetch_value("SELECT pg_last_wal_replay_lsn() >= %s", flushed_lsn))
    pg.execute_sql("SELECT pg_promote()")
    return pg


def test_promoted_standby_takes_over_and_old_primary_stops(original, copy, mongo):
    copy.become_standby_of(original.server)
    set_value(original, "second")
    pause_sync(original)
    pg = promote_standby(original, copy)
    pg.execute_sql("SELECT mongo_cdc.resume('dst')")
    set_value(pg, "promoted")

    original.server.restart()
    resume_sync(original)
    assert_sync_is_stopped(original, mongo, "not in the history", "promoted")
    set_value(pg, "still promoted")
    assert_tables_equal(pg)


def test_promoted_standby_proves_position_from_wal(original, copy, mongo):
    copy.become_standby_of(original.server)
    set_value(original, "second")
    # This is the state of a standby that has not received the sync's own last commit.
    pause_sync(original)
    original.execute_sql("UPDATE mongo_cdc.sync_leases SET checksum = 1")
    pg = promote_standby(original, copy)
    resume_sync(pg)
    set_value(pg, "promoted")
    assert_tables_equal(pg)


def test_clone_beside_live_original_stops(original, copy, mongo):
    copy.copy_base_backup(original.server)
    set_value(original, "second")
    copy.start()
    pg = copy.connect()
    # The clone's own WAL passes the position of the lease, on the same timeline.
    pg.execute_sql(
        "CREATE TABLE filler AS SELECT generate_series(1, 100000); SELECT pg_switch_wal()"
    )
    assert_sync_is_stopped(pg, mongo, "not in the history", "second")
    assert get_slots(pg) == []
    set_value(original, "third")

    pg.execute_sql("SELECT mongo_cdc.resync('dst')")
    assert_sync_is_stopped(pg, mongo, "renewing the lease", "third")
    assert original.fetch_value("SELECT last_error FROM mongo_cdc.status") is None


def test_promoted_clone_of_idle_original_stays_stopped(original, copy, mongo):
    copy.become_standby_of(original.server)
    pg = promote_standby(original, copy)
    assert_sync_is_stopped(pg, mongo, "Another sync", "first")
    pause_sync(original)
    assert_sync_is_stopped(pg, mongo, "Another sync has held", "first")


def test_clone_of_paused_original_stops_until_resync(original, copy, mongo):
    pause_sync(original)
    copy.copy_base_backup(original.server)
    copy.start()
    pg = copy.connect()
    resume_sync(pg)
    assert_sync_is_stopped(pg, mongo, "base backup", "first")
    assert_resync_takes_over(pg)
    resume_sync(original)
    assert_sync_is_stopped(original, mongo, "not in the history", "rejected")


def test_point_in_time_restore_stops_until_resync(original, copy, mongo):
    copy.settings |= {
        "restore_command": f"cp {original.server.data}/pg_wal/%f %p",
        "recovery_target_name": "before_second",
        "recovery_target_action": "promote",
    }
    copy.copy_base_backup(original.server)
    (copy.data / "recovery.signal").touch()
    original.execute_sql("SELECT pg_create_restore_point('before_second')")
    set_value(original, "second")
    original.server.stop()
    copy.start()
    pg = copy.connect()
    wait_until(lambda: pg.fetch_value("SELECT pg_is_in_recovery()"), equals=False)
    assert pg.execute_sql("TABLE src") == [(1, "first")]
    assert_sync_is_stopped(pg, mongo, "not in the history", "second")
    assert_resync_takes_over(pg)


@pytest.mark.parametrize("was_denied", [False, True])
def test_removed_position_is_accepted_only_from_own_last_run(
    new_postgres, deployment, mongo, was_denied
):
    pg = connect_and_create_tables(new_postgres(max_slot_wal_keep_size="1MB"), deployment, mongo)
    start_sync(pg)
    set_value(pg, "first")
    pause_sync(pg)
    if was_denied:
        # This is the state after a restore into the same data directory.
        mongo["_mongo_cdc_leases"].update_one({}, {"$set": {"wal_checksum": 3}})
        resume_sync(pg)
        assert_sync_is_stopped(pg, mongo, "not in the history", "first")
        pause_sync(pg)

    # This is the state of a worker that was terminated before its own last commit.
    pg.execute_sql("UPDATE mongo_cdc.sync_leases SET checksum = 1")
    for _ in range(3):
        pg.execute_sql("UPDATE src SET s = 'second'; SELECT pg_switch_wal()")
    pg.execute_sql("CHECKPOINT")
    assert get_slots(pg, "wal_status") == ["lost"]
    resume_sync(pg)
    if was_denied:
        assert_sync_is_stopped(pg, mongo, "not in the history", "first")
    else:
        assert_tables_equal(pg)


@pytest.mark.on("standalone")
def test_position_is_not_in_padding_of_switched_segment(pg, mongo):
    create_tables(pg)
    start_sync(pg)
    pg.execute_sql("DO 'BEGIN INSERT INTO src VALUES (1); COMMIT; PERFORM pg_switch_wal(); END'")
    wait_until(lambda: mongo.dst.count_documents({}), equals=1)
    segment_size = pg.fetch_value("SELECT bytes_per_wal_segment FROM pg_control_init()")
    assert mongo["_mongo_cdc_leases"].find_one()["wal_lsn"] % segment_size != 0


def test_former_owner_cannot_commit_after_takeover(new_postgres, copy, mongo, deployment, proxy):
    original = connect_and_create_tables(new_postgres(), deployment, mongo)
    original.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", proxy.uri)
    start_sync(original)
    set_value(original, "first")
    pg = connect_and_create_tables(copy, deployment, mongo)
    pg.execute_sql("INSERT INTO src VALUES (1, 'new owner')")
    with proxy.delay_message(b"commitTransaction") as intercepted:
        original.execute_sql("INSERT INTO src VALUES (2, 'former owner')")
        assert intercepted.wait(30)
        start_sync(pg, existing_rows="overwrite")
    assert_sync_is_stopped(original, mongo, "not in the history", "new owner")


@pytest.mark.on("replica_set", "standalone")
def test_sync_writes_nothing_once_its_token_is_replaced(pg, mongo):
    create_tables(pg)
    start_sync(pg, sink_buffer_flush_interval="10ms")
    other_owner = {"token": 1, "wal_checksum": 1}
    mongo["_mongo_cdc_leases"].update_one({"_id": "dst"}, {"$set": other_owner})
    pg.execute_sql("INSERT INTO src VALUES (1)")
    wait_until(lambda: pg.fetch_value("SELECT state FROM mongo_cdc.status"), equals="error")
    assert mongo.dst.count_documents({}) == 0
    expire_lease(mongo)
    assert_resync_takes_over(pg)


def test_sync_without_lease_acquires_one_and_continues(pg, mongo):
    create_tables(pg)
    start_sync(pg)
    pause_sync(pg)
    mongo.drop_collection("_mongo_cdc_leases")
    mongo.dst.insert_one({"_id": 9})  # A new copy would delete this.
    pg.execute_sql("DELETE FROM mongo_cdc.sync_leases; INSERT INTO src VALUES (1)")
    resume_sync(pg)
    wait_for_sync(pg)
    assert sorted(mongo.dst.distinct("_id")) == [1, 9]
    assert mongo["_mongo_cdc_leases"].find_one()["owner"]["sync"] == "dst"


def test_patterns_do_not_match_lease_collection(pg, mongo):
    create_tables(pg)
    pg.execute_sql("INSERT INTO src VALUES (1)")
    start_sync(pg)
    pg.create_foreign_table("everything", "_id text", collection=".*")
    assert pg.fetch_column("TABLE everything") == ["1"]
    pg.execute_sql("CREATE SCHEMA imported")
    pg.execute_sql(f"IMPORT FOREIGN SCHEMA {mongo.name} FROM SERVER mongo INTO imported")
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'mirror', name => 'in')", mongo.name
    )
    wait_for_sync(pg, "in")
    wait_for_sync(pg)  # Renews the lease while the inbound sync is streaming.
    wait_for_sync(pg, "in")
    table_query = "SELECT table_name::text FROM information_schema.tables WHERE table_schema = %s"
    assert pg.fetch_column(table_query, "imported") == ["dst"]
    assert pg.fetch_column(table_query, "mirror") == ["dst"]
