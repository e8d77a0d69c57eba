"""The MongoDB roles and recovery procedures documented in docs/operations.md."""

import secrets

import pytest

from support import MongoDB, raises, wait_until
from support.inbound import assert_tables_equal, get_status, start_sync, sync_paused, wait_for_sync

with_authentication = pytest.mark.on("authenticated_replica_set")


@pytest.fixture(scope="module")
def authenticated_replica_set(workspace):
    """A replica set that requires authentication; its client authenticates as root."""
    key = workspace.create_directory("key") / "key"
    key.write_text(secrets.token_hex(32))
    key.chmod(0o600)
    deployment = MongoDB.replica_set(workspace, f"--keyFile={key}")
    deployment.connect().admin.command("createUser", "root", pwd="root", roles=["root"])
    deployment.client = deployment.connect(username="root", password="root")
    yield deployment
    deployment.wait_for_primary().kill()


@pytest.fixture
def grant_role(pg, mongo):
    """Maps the server "mongo" to a user with no role; returns a function that grants a role."""
    admin = mongo.client.admin
    admin.command("createUser", mongo.name, pwd="secret", roles=[])
    credentials = pg.format_options({"username": mongo.name, "password": "secret"})
    pg.execute_sql(f"ALTER USER MAPPING FOR CURRENT_USER SERVER mongo {credentials}")

    def change_role(role, database=mongo.name, command="grantRolesToUser"):
        admin.command(command, mongo.name, roles=[{"role": role, "db": database}])

    return change_role


@with_authentication
def test_read_role_is_sufficient_to_sync_database(pg, mongo, grant_role):
    mongo.items.insert_many({"_id": i, "sub": {"pad": "x" * 10_000}} for i in range(300))
    call = "SELECT mongo_cdc.sync_database('mongo', %s, 'public', name => 'copy', options => %s)"
    arguments = mongo.name, {"scan_incremental_snapshot_chunk_size_mb": 1}
    with raises("insufficient_privilege", "grantRolesToUser"):
        pg.execute_sql(call, *arguments)
    grant_role("read")
    pg.execute_sql(call, *arguments)
    wait_for_sync(pg)
    mongo.items.update_one({"_id": 1}, {"$set": {"sub.pad": "y"}})
    mongo.later.insert_one({"_id": 1})
    pg.execute_sql("SELECT mongo_cdc.resync('copy', 'items')")
    wait_for_sync(pg)
    assert pg.execute_sql("SELECT count(*), count(DISTINCT sub) FROM items") == [(300, 2)]
    assert pg.fetch_column("SELECT _id FROM later") == [1]
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []
    assert get_status(pg, "state, oplog_headroom") == ("streaming", None)

    grant_role("read", "local")
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy')")
    mongo.later.insert_one({})
    wait_until(lambda: get_status(pg, "oplog_headroom") is not None)


@with_authentication
def test_backlog_is_read_from_oplog_only_with_read_role_on_local(pg, mongo, deployment, grant_role):
    def apply_backlog():
        with sync_paused(pg):
            mongo.items.insert_many({"n": n} for n in range(300))
        assert assert_tables_equal(pg, "items")
        return get_status(pg, "capture_method, num_records_in_errors")

    mongo.create_collection("items")
    grant_role("read")
    start_sync(pg, "items", "_id text, n integer")
    assert apply_backlog() == ("change_stream", 0)
    grant_role("read", "local")
    assert apply_backlog() == ("oplog" if deployment.version >= (6, 0) else "change_stream", 0)


@with_authentication
def test_database_pattern_requires_read_any_database(pg, mongo, grant_role):
    mongo.items.insert_one({"_id": 1})
    call = "SELECT mongo_cdc.sync_database('mongo', %s, name => 'copy')"
    grant_role("read")
    with raises("insufficient_privilege", "readAnyDatabase"):
        pg.execute_sql(call, f"({mongo.name})")
    grant_role("readAnyDatabase", "admin")
    pg.execute_sql(call, f"({mongo.name})")
    wait_for_sync(pg)
    assert pg.fetch_column(f"SELECT _id FROM {mongo.name}.items") == [1]


@with_authentication
def test_second_database_in_sync_requires_read_any_database(pg, mongo, grant_role):
    call = "SELECT mongo_cdc.sync_database('mongo', %s, name => 'copy')"
    grant_role("read")
    grant_role("read", "second")
    pg.execute_sql(call, mongo.name)
    with raises("insufficient_privilege", "readAnyDatabase"):
        pg.execute_sql(call, "second")
    grant_role("readAnyDatabase", "admin")
    pg.execute_sql(call, "second")
    wait_for_sync(pg)


@with_authentication
def test_read_write_role_is_sufficient_to_write(pg, mongo, grant_role):
    grant_role("readWrite")
    pg.create_foreign_table("items", "n integer")
    pg.execute_sql("CREATE TABLE numbers (n integer PRIMARY KEY); INSERT INTO numbers VALUES (1)")
    wait_for_sync(pg, pg.fetch_value("SELECT mongo_cdc.sync_table('numbers', 'items')"))
    pg.execute_sql("INSERT INTO items VALUES (2)")
    assert sorted(mongo.items.distinct("n")) == [1, 2]


@with_authentication
def test_sync_recovers_after_credentials_or_roles_are_fixed(pg, mongo, grant_role):
    def assert_sync_fails_with(error):
        mongo.items.insert_one({})
        wait_until(lambda: get_status(pg, "state"), equals="error")
        assert error in get_status(pg, "last_error")

    def assert_sync_recovers():
        wait_for_sync(pg)
        assert get_status(pg, "state") == "streaming" and assert_tables_equal(pg, "items")

    mapping = "ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS (SET password %s)"
    mongo.create_collection("items")
    grant_role("read")
    start_sync(pg, "items", "_id text", poll_await_time_ms=50)
    pg.execute_sql(mapping, "wrong")
    assert_sync_fails_with("could not log in to MongoDB server")
    pg.execute_sql(mapping, "secret")
    assert_sync_recovers()
    grant_role("read", command="revokeRolesFromUser")
    assert_sync_fails_with("not authorized")
    grant_role("read")
    assert_sync_recovers()
