"""State written by the build of release 1.0 continues under the current version."""

import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from support import ROOT, Installation, PostgreSQL, raises, wait_until
from support.inbound import (
    ITEMS,
    SMALL_CHUNKS,
    assert_tables_equal,
    create_sync,
    get_status,
    insert_documents,
    start_sync,
    wait_for_sync,
)
from support.workspace import run

RELEASE_COMMIT = "6a67028"
UPDATE = "ALTER EXTENSION mongo_cdc_fdw UPDATE"
SMALL_COLLECTIONS = ("mirrored", "paused", "rejected", "logged", "inferred")

# A second snapshot would overwrite this value, so it shows that a row was not copied again.
MARKER = -1

# Stops the snapshot at one row for as long as the table "barrier" is not empty.
BLOCKED_TARGET = """
    CREATE TABLE barrier AS SELECT true AS closed;
    CREATE TABLE partial_copy (_id integer PRIMARY KEY, n integer);
    CREATE FUNCTION wait_for_barrier() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        WHILE EXISTS (SELECT FROM public.barrier) LOOP PERFORM pg_sleep(0.05); END LOOP;
        RETURN NEW;
    END $$;
    CREATE TRIGGER barrier BEFORE INSERT ON partial_copy FOR EACH ROW WHEN (NEW.n = 5000)
        EXECUTE FUNCTION wait_for_barrier();
    ALTER TABLE partial_copy ENABLE ALWAYS TRIGGER barrier"""


@pytest.fixture(scope="session")
def release_build():
    """The directory in which release 1.0 is built for the PostgreSQL under test."""
    archive = subprocess.run(["git", "archive", RELEASE_COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        pytest.skip(f"the git history does not contain commit {RELEASE_COMMIT}")
    source = ROOT / "build" / "release-1.0"
    source.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    version = run([os.environ.get("PG_CONFIG", "pg_config"), "--version"]).split()[1]
    directory = source / "build" / version
    run([source / "tools/build", directory], env=os.environ | {"COPT": "-std=gnu17 -O0"})
    return directory


@pytest.fixture
def release(workspace, release_build, register_server):
    """A session on a server that runs release 1.0, and the installation of that server."""
    installation = Installation(workspace, release_build)
    pg = register_server(PostgreSQL(installation)).create_database("app")
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    assert get_extension_version(pg) == "1.0"
    return SimpleNamespace(pg=pg, installation=installation)


@pytest.fixture
def pg(release, deployment, mongo):
    """The session of `release`, with a sync in each state that must survive an upgrade."""
    pg = release.pg
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    for name in SMALL_COLLECTIONS:
        mongo[name].insert_many({"_id": n, "n": n} for n in range(3))

    start_sync(pg, "mirrored", ITEMS, "mirror")
    start_sync(pg, "paused", ITEMS, "paused_copy")
    pg.execute_sql("SELECT mongo_cdc.pause('paused_copy')")
    pg.execute_sql("SELECT mongo_cdc.sync_database('mongo', %s, 'db', 'inf.*', 'db')", mongo.name)
    wait_for_sync(pg, "db")
    pg.execute_sql(
        "CREATE TABLE checked (_id integer PRIMARY KEY, n integer CONSTRAINT small CHECK (n < 2))"
    )
    start_sync(pg, "rejected", ITEMS, "checked", sync={"on_error": "park"})
    if deployment.version >= (6, 0):
        mongo.command("collMod", "logged", changeStreamPreAndPostImages={"enabled": True})
        start_sync(pg, "logged", ITEMS, "changelog", sync={"mode": "changelog"})
        mongo.logged.update_one({"_id": 0}, {"$set": {"n": 5}})
        wait_for_sync(pg, "changelog")

    pg.execute_sql("CREATE TABLE notes (_id integer PRIMARY KEY, n integer)")
    pg.execute_sql("INSERT INTO notes VALUES (0, 0), (1, 1)")
    pg.create_foreign_table("outbound", ITEMS, primary_key="_id")
    pg.execute_sql("SELECT mongo_cdc.sync_table('notes', 'outbound')")
    wait_for_sync(pg, "outbound")
    mongo.outbound.update_one({"_id": 0}, {"$set": {"n": MARKER}})

    insert_documents(mongo.partial)
    pg.execute_sql(BLOCKED_TARGET)
    create_sync(pg, "partial", ITEMS, "partial_copy", sync=SMALL_CHUNKS)
    wait_until(lambda: pg.fetch_column("SELECT n FROM partial_copy WHERE _id = 0"), equals=[0])
    mongo.partial.delete_one({"_id": 2})
    wait_until(lambda: pg.fetch_value("SELECT count(*) FROM mongo_cdc.sync_backlog"))
    assert get_status(pg, "state", "partial_copy") == "snapshot"

    for table in ("mirror", "paused_copy", "db.inferred", "checked", "partial_copy"):
        pg.execute_sql(f"UPDATE {table} SET n = {MARKER} WHERE _id = 0")
    return pg


def get_extension_version(pg):
    return pg.fetch_value("SELECT extversion FROM pg_extension WHERE extname = 'mongo_cdc_fdw'")


def fetch_rows(pg, table):
    return pg.execute_sql(f"SELECT _id, n FROM {table} ORDER BY 1")


def restart_with_current_library(release):
    release.pg.server.stop()
    release.installation.install_extension()
    release.pg.server.start()


def change_sources(pg, mongo):
    for name in (*SMALL_COLLECTIONS, "partial"):
        mongo[name].delete_one({"_id": 1})
        mongo[name].insert_one({"_id": -5, "n": -5})
    pg.execute_sql("DELETE FROM notes WHERE _id = 1; INSERT INTO notes VALUES (2, 2)")


def assert_inbound_syncs_continue(pg, deployment):
    expected_rows = [(-5, -5), (0, MARKER), (2, 2)]
    for table in ("mirror", "db.inferred", "paused_copy"):
        with raises("object_not_in_prerequisite_state", "cannot delete from table"):
            pg.execute_sql(f"DELETE FROM {table}")
    for name, table in ("mirror", "mirror"), ("db", "db.inferred"):
        wait_for_sync(pg, name)
        assert fetch_rows(pg, table) == expected_rows
        assert get_status(pg, "state", name) == "streaming"
        assert get_status(pg, "consistent", name) or deployment.version < (5, 0)

    assert get_status(pg, "state", "paused_copy") == "paused"
    assert fetch_rows(pg, "paused_copy") == [(0, MARKER), (1, 1), (2, 2)]
    pg.execute_sql("SELECT mongo_cdc.resume('paused_copy')")
    wait_for_sync(pg, "paused_copy")
    assert fetch_rows(pg, "paused_copy") == expected_rows

    wait_for_sync(pg, "checked")
    assert pg.fetch_column("SELECT document FROM mongo_cdc.rejects") == [{"_id": 2, "n": 2}]
    pg.execute_sql("ALTER TABLE checked DROP CONSTRAINT small")
    assert pg.fetch_value("SELECT mongo_cdc.retry_rejects('checked')") == 1
    wait_for_sync(pg, "checked")
    assert fetch_rows(pg, "checked") == expected_rows

    if deployment.version >= (6, 0):
        wait_for_sync(pg, "changelog")
        assert pg.execute_sql("SELECT _row_kind, _id FROM changelog ORDER BY _seq") == [
            *[("+I", n) for n in range(3)],
            *[("+U", 0), ("-D", 1), ("+I", -5)],
        ]

    pg.execute_sql("DELETE FROM barrier")
    wait_for_sync(pg, "partial_copy")
    assert pg.fetch_value("SELECT n FROM partial_copy WHERE _id = 0") == MARKER
    assert_tables_equal(
        pg, "(SELECT * FROM partial WHERE _id <> 0)", "(SELECT * FROM partial_copy WHERE _id <> 0)"
    )


def dump_extension_objects(server, database):
    """The definitions, comments and privileges of the extension's members, without OIDs."""
    dump = server.run("pg_dump", "--schema-only", "--binary-upgrade", database)
    noise = re.compile(r"binary_upgrade_set_next|relfrozenxid|^\\(un)?restrict|^--")
    lines = (line for line in dump.splitlines() if not noise.search(line))
    return [re.sub(r"'\{?\d{5,}[\d,]*\}?'", "'oid'", line) for line in lines]


def test_released_install_script_is_unchanged(release_build):
    script = "mongo_cdc_fdw--1.0.sql"
    assert (ROOT / script).read_text() == (release_build / script).read_text()


def test_updated_and_new_installations_have_same_objects(release):
    restart_with_current_library(release)
    release.pg.execute_sql(UPDATE)
    server = release.pg.server
    with server.create_database("fresh") as fresh:
        fresh.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        assert get_extension_version(fresh) == get_extension_version(release.pg) != "1.0"
    objects = dump_extension_objects(server, "fresh")
    assert "CREATE TABLE mongo_cdc.checkpoints (" in objects
    assert dump_extension_objects(server, "app") == objects


def test_update_before_restart_is_rejected(release):
    release.installation.install_extension()
    with raises("object_not_in_prerequisite_state", "1.0 .* still loaded.*Restart"):
        release.pg.execute_sql(UPDATE)
    assert get_extension_version(release.pg) == "1.0"


def test_data_directory_stops_until_update_and_then_continues(release, pg, deployment, mongo):
    restart_with_current_library(release)
    change_sources(pg, mongo)

    hints = "SELECT DISTINCT state, error_hint FROM mongo_cdc.status WHERE name <> 'paused_copy'"
    expected_hint = f"Run {UPDATE} in this database."
    wait_until(lambda: pg.execute_sql(hints), equals=[("error", expected_hint)])
    for statement in (
        "SELECT mongo_cdc.wait('mirror')",
        "CALL mongo_cdc.catch_up('mirror')",
        "SELECT mongo_cdc.verify('mirror')",
        "SELECT mongo_cdc.resync('mirror')",
        "SELECT mongo_cdc.resume('paused_copy')",
        "SELECT mongo_cdc.retry_rejects('checked')",
        "SELECT mongo_cdc.alter_sync('mirror', '{\"on_error\": \"park\"}')",
        "SELECT mongo_cdc.remove_table('mirror', 'mirror')",
        "SELECT mongo_cdc.drop_sync('outbound')",
        "SELECT mongo_cdc.sync_table('mirrored', 'second_mirror')",
        "SELECT mongo_cdc.sync_table('notes', 'outbound', 'second_outbound')",
        f"SELECT mongo_cdc.sync_database('mongo', '{mongo.name}', 'second_schema')",
        "ALTER TABLE mirror ADD COLUMN extra integer",
        "ALTER TABLE notes ADD COLUMN extra integer",
        "ALTER SERVER mongo RENAME TO renamed",
        "CREATE UNIQUE INDEX ON mirror (n)",
        "DROP TABLE mirror",
    ):
        with raises("object_not_in_prerequisite_state", UPDATE):
            pg.execute_sql(statement)

    # Foreign tables, and DDL on objects that no sync uses, do not depend on the catalog.
    assert fetch_rows(pg, "mirrored") == [(-5, -5), (0, 0), (2, 2)]
    assert len(pg.execute_sql("TABLE mongo_cdc.targets")) >= 6
    for statement in (
        "CREATE TABLE unrelated (id integer PRIMARY KEY, n integer) PARTITION BY RANGE (id)",
        "CREATE TABLE unrelated_1 PARTITION OF unrelated FOR VALUES FROM (0) TO (9)",
        "CREATE UNIQUE INDEX CONCURRENTLY unrelated_n ON unrelated_1 (n)",
        "DROP INDEX unrelated_n",
        "ALTER TABLE unrelated RENAME n TO m",
        "DROP TABLE unrelated",
        "CREATE FOREIGN TABLE scratch (_id integer) SERVER mongo",
        "INSERT INTO scratch VALUES (1)",
        "DROP FOREIGN TABLE scratch",
    ):
        pg.execute_sql(statement)
    assert fetch_rows(pg, "mirror") == [(0, MARKER), (1, 1), (2, 2)]

    # No call of wait() wakes the worker here.
    pg.execute_sql(UPDATE)
    wait_until(lambda: fetch_rows(pg, "mirror"), equals=[(-5, -5), (0, MARKER), (2, 2)])
    assert_inbound_syncs_continue(pg, deployment)
    wait_for_sync(pg, "outbound")
    assert fetch_rows(pg, "outbound") == [(0, MARKER), (2, 2)]

    # An inferred table of release 1.0 gets a child table without being copied again.
    mongo.inferred.update_one({"_id": 2}, {"$set": {"lines": [{"n": 7}]}})
    pg.execute_sql("SELECT mongo_cdc.alter_sync('db', %s)", {"max_unwind_depth": 1})
    wait_for_sync(pg, "db")
    assert fetch_rows(pg, "db.inferred__lines") == [(2, 7)]
    assert fetch_rows(pg, "db.inferred") == [(-5, -5), (0, MARKER), (2, 2)]


def test_dump_restores_into_current_version_and_continues(pg, new_postgres, deployment, mongo):
    dump_file = pg.server.directory / "dump"
    pg.server.run("pg_dump", "--format=custom", f"--file={dump_file}", "app")
    pg.server.stop()
    restored = new_postgres().create_database("app")
    restored.server.run("pg_restore", "--exit-on-error", "--dbname=app", dump_file)
    assert get_extension_version(restored) != "1.0"

    change_sources(restored, mongo)
    restored.execute_sql(
        "SELECT mongo_cdc.resume(name) FROM mongo_cdc.status WHERE name <> 'paused_copy'"
    )
    assert_inbound_syncs_continue(restored, deployment)

    # A dump contains no replication slot, so an outbound sync must compare every row again.
    wait_for_sync(restored, "outbound")
    assert fetch_rows(restored, "outbound") == [(0, 0), (2, 2)]


def test_extension_can_be_dropped_before_update(release, pg):
    restart_with_current_library(release)
    pg.execute_sql("DROP EXTENSION mongo_cdc_fdw CASCADE")
    wait_until(lambda: pg.fetch_value("SELECT count(*) FROM pg_replication_slots"), equals=0)
    assert fetch_rows(pg, "mirror") == [(0, MARKER), (1, 1), (2, 2)]


def test_stored_exclusion_causes_resync_only_if_it_now_excludes_more(release, deployment, mongo):
    pg = release.pg
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    mongo.items.insert_one({"_id": 0, "n": 0, "pin": 1, "token": 2})
    for name, value in ("documented", " pin ,token, a.b"), ("quoted", 'pin, "token"'):
        options = {"collection": "items", "sync": {"exclude_fields": value}}
        start_sync(pg, f"{name}_source", f"{ITEMS}, pin integer, token integer", name, **options)
        pg.execute_sql(f"UPDATE {name} SET n = {MARKER}")
    assert pg.execute_sql("TABLE quoted") == [(0, MARKER, None, 2)]

    restart_with_current_library(release)
    pg.execute_sql(UPDATE)
    for name, expected_n in ("documented", MARKER), ("quoted", 0):
        wait_for_sync(pg, name)
        assert pg.execute_sql(f"TABLE {name}") == [(0, expected_n, None, None)]


def test_update_marks_foreign_keys_of_targets_not_valid(release, deployment, mongo):
    pg = release.pg
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    mongo.items.insert_one({"_id": 0, "n": 7})
    pg.execute_sql(f"CREATE TABLE copy ({ITEMS} CONSTRAINT fk REFERENCES copy, PRIMARY KEY (_id))")
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")

    restart_with_current_library(release)
    pg.execute_sql(UPDATE)
    with raises("foreign_key_violation"):
        pg.execute_sql("ALTER TABLE copy VALIDATE CONSTRAINT fk")
