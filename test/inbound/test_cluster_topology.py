"""DDL and topology changes on a sharded cluster. Every sync has only the role "read"."""

from contextlib import contextmanager, nullcontext

import pytest

from support import MongoDB, raises, wait_until
from support.inbound import create_sync, get_status, sync_paused, wait_for_sync

COLUMNS = "_id integer, n integer"
SHARD_REMOVED = "shard was removed"
INITIAL_ROWS = [(key, 0) for key in range(20)]


@pytest.fixture(scope="module")
def deployment(workspace):
    cluster = MongoDB.sharded(workspace, require_authentication=True)
    yield cluster
    cluster.kill()


@pytest.fixture
def pg(deployment, mongo, extension_pg):
    deployment.client.admin.command("enableSharding", mongo.name, primaryShard="shard0")
    roles = [{"role": "read", "db": mongo.name}]
    deployment.client.admin.command("createUser", mongo.name, pwd="secret", roles=roles)
    mapping = {"username": mongo.name, "password": "secret"}
    extension_pg.create_server("mongo", mapping, uri=deployment.uri, default_database=mongo.name)
    return extension_pg


@pytest.fixture
def items(deployment, mongo, pg):
    images = {"changeStreamPreAndPostImages": {"enabled": True}}
    collection = mongo.create_collection(
        "items", **(images if deployment.version >= (6, 0) else {})
    )
    collection.insert_many({"_id": key, "n": n} for key, n in INITIAL_ROWS)
    return collection


def run_admin_command(collection, *arguments, **options):
    return collection.database.client.admin.command(*arguments, **options)


def move_upper_chunk(collection, shard):
    """Moves the documents with _id >= 10."""
    options = {"find": {"_id": 10}, "to": shard, "_waitForDelete": True}
    run_admin_command(collection, "moveChunk", collection.full_name, **options)


def shard_collection(collection, upper_shard="shard1"):
    run_admin_command(collection, "shardCollection", collection.full_name, key={"_id": 1})
    run_admin_command(collection, "split", collection.full_name, middle={"_id": 10})
    move_upper_chunk(collection, upper_shard)


def move_primary(collection, shard="shard1"):
    run_admin_command(collection, "movePrimary", collection.database.name, to=shard)


def get_documents(collection):
    return [(document["_id"], document["n"]) for document in collection.find(sort=[("_id", 1)])]


def get_rows(pg, table="copy"):
    return pg.execute_sql(f"SELECT _id, n FROM {table} ORDER BY 1")


class SyncMatrix:
    """Mirrors and changelogs of "items" for each on_drop, on a collection and a database stream."""

    def __init__(self, pg, deployment, items):
        self.pg, self.items = pg, items
        self.has_changelogs = deployment.version >= (6, 0)
        pg.create_foreign_table("items", COLUMNS)
        for on_drop in "keep", "empty":
            options = {"on_drop": on_drop, "on_history_lost": "stop"}
            sync_table = "SELECT mongo_cdc.sync_table('items', %s, 'by_table', %s)"
            pg.execute_sql(sync_table, f"mirror_{on_drop}", options)
            if self.has_changelogs:
                pg.execute_sql(sync_table, f"log_{on_drop}", options | {"mode": "changelog"})
            pg.execute_sql(
                "SELECT mongo_cdc.sync_database('mongo', %s, %s, 'items', %s, %s)",
                *(items.database.name, f"db_{on_drop}", f"by_database_{on_drop}", options),
            )
        self.names = pg.fetch_column("SELECT name FROM mongo_cdc.status")
        self.wait_for_syncs()

    def wait_for_syncs(self):
        for name in self.names:
            wait_for_sync(self.pg, name)

    @contextmanager
    def pause_syncs(self):
        self.pg.execute_sql("SELECT mongo_cdc.pause(name) FROM mongo_cdc.status")
        yield
        self.pg.execute_sql("SELECT mongo_cdc.resume(name) FROM mongo_cdc.status")

    def get_changes(self, on_drop):
        """Returns the changelog rows that follow the initial snapshot."""
        query = f"SELECT _row_kind, _id, n FROM log_{on_drop} ORDER BY _seq OFFSET %s"
        return self.pg.execute_sql(query, len(INITIAL_ROWS))

    def assert_rows(self, on_drop, expected):
        assert get_rows(self.pg, f"mirror_{on_drop}") == expected
        assert get_rows(self.pg, f"db_{on_drop}.items") == expected
        if self.has_changelogs:
            replayed = f"""(SELECT * FROM (
                SELECT DISTINCT ON (_id) * FROM log_{on_drop} ORDER BY _id, _seq DESC) latest
                WHERE _row_kind <> '-D') replayed"""
            assert get_rows(self.pg, replayed) == expected

    def assert_streaming(self, expected_changes=None):
        self.wait_for_syncs()
        for on_drop in "keep", "empty":
            self.assert_rows(on_drop, get_documents(self.items))
            if self.has_changelogs and expected_changes is not None:
                assert self.get_changes(on_drop) == expected_changes
        states = self.pg.execute_sql("SELECT DISTINCT state, incomplete FROM mongo_cdc.targets")
        assert states == [("streaming", False)]

    def assert_dropped(self, kept_rows):
        self.wait_for_syncs()
        self.assert_rows("keep", kept_rows)
        self.assert_rows("empty", [])
        assert self.pg.fetch_column("SELECT DISTINCT state FROM mongo_cdc.targets") == ["dropped"]


@pytest.fixture
def syncs(pg, deployment, items):
    return SyncMatrix(pg, deployment, items)


@pytest.mark.parametrize("is_paused", [False, True], ids=["running", "paused"])
def test_move_primary_keeps_rows_and_adds_no_changes(syncs, items, is_paused):
    with syncs.pause_syncs() if is_paused else nullcontext():
        items.insert_one({"_id": 20, "n": 1})
        move_primary(items)
    syncs.assert_streaming([("+I", 20, 1)])
    items.replace_one({"_id": 1}, {"n": 2})
    syncs.assert_streaming([("+I", 20, 1), ("+U", 1, 2)])


def test_repeated_move_primary_while_paused_converges(syncs, items):
    with syncs.pause_syncs():
        move_primary(items)
        items.replace_one({"_id": 1}, {"n": 1})
        move_primary(items, "shard0")
        items.delete_one({"_id": 2})
    syncs.assert_streaming()


def test_move_primary_then_drop_keeps_all_rows(syncs, items):
    with syncs.pause_syncs():
        items.replace_one({"_id": 0}, {"n": 1})
        move_primary(items)
        items.insert_one({"_id": 20, "n": 1})
        expected = get_documents(items)
        items.drop()
    syncs.assert_dropped(expected)


@pytest.mark.parametrize("operation", ["drop", "dropDatabase", "rename"])
def test_sharded_collection_removal_honours_on_drop(syncs, deployment, items, operation):
    if operation == "rename" and deployment.version < (5, 0):
        pytest.skip("renaming a sharded collection needs MongoDB 5.0")
    shard_collection(items)
    if operation == "drop":
        items.drop()
    elif operation == "rename":
        items.rename("elsewhere")
    else:
        deployment.client.drop_database(items.database.name)
    syncs.assert_dropped(INITIAL_ROWS)
    if deployment.version >= (6, 0):  # Earlier, the first shard's drop event can start a resync.
        assert syncs.pg.execute_sql("SELECT FROM mongo_cdc.targets WHERE incomplete") == []
    items.insert_one({"_id": 30, "n": 1})
    syncs.assert_streaming()


def test_drop_and_recreation_while_paused_logs_every_change(syncs, items):
    shard_collection(items)
    with syncs.pause_syncs():
        items.drop()
        items.insert_many([{"_id": 1, "n": 1}, {"_id": 30, "n": 1}])
        items.replace_one({"_id": 1}, {"n": 2})
    deletes = [("-D", key, None) for key, _ in INITIAL_ROWS]
    syncs.assert_streaming(deletes + [("+I", 1, 1), ("+I", 30, 1), ("+U", 1, 2)])


def test_out_and_rename_replace_collection(syncs, deployment, items):
    staged = items.database.staged
    staged.insert_many([{"_id": 1, "n": 5}, {"_id": 40, "n": 5}])
    shard_collection(staged)
    staged.aggregate([{"$out": "items"}])
    syncs.assert_streaming()
    assert get_documents(items) == [(1, 5), (40, 5)]
    if deployment.version < (5, 0):
        return  # Neither name of a rename may be a sharded collection.

    for source in staged, items.database.unsharded:
        if source is staged:
            shard_collection(items)
        source.insert_one({"_id": 50, "n": 6})
        with syncs.pause_syncs():
            source.rename("items", dropTarget=True)
        syncs.assert_streaming()


def test_resharding_keeps_rows_and_adds_no_changes(syncs, deployment, items):
    if deployment.version < (5, 0):
        pytest.skip("reshardCollection needs MongoDB 5.0")
    deployment.disable_resharding_delays()
    commands = [("reshardCollection", {"key": {"n": 1}, "numInitialChunks": 1})]
    if deployment.version >= (8, 0):
        commands += [("unshardCollection", {"toShard": "shard1"})]
        commands += [("moveCollection", {"toShard": "shard0"})]
    shard_collection(items)
    expected_changes = []
    for key, (command, options) in enumerate(commands, 20):
        run_admin_command(items, command, items.full_name, **options)
        items.insert_one({"_id": key, "n": 1})
        expected_changes.append(("+I", key, 1))
        syncs.assert_streaming(expected_changes)


def write_to_upper_chunk(items):
    items.insert_one({"_id": 20, "n": 1})
    items.replace_one({"_id": 15}, {"n": 1})
    items.delete_one({"_id": 16})


def drain_and_remove_shard(deployment, items, shard):
    move_upper_chunk(items, "shard0")
    return deployment.remove_shard(shard)


def test_shard_removed_while_paused_honours_on_history_lost(pg, deployment, items):
    shard = deployment.add_shard()
    shard_collection(items, shard)
    create_sync(pg, "items", COLUMNS)
    stopping = {"strict": {"on_history_lost": "stop"}}
    if deployment.version >= (6, 0):
        stopping["log"] = {"mode": "changelog"}
    for name, options in stopping.items():
        pg.execute_sql("SELECT mongo_cdc.sync_table('items', %s, NULL, %s)", name, options)
    for name in "copy", *stopping:
        wait_for_sync(pg, name)
    shard_sets = pg.fetch_column("SELECT DISTINCT shards FROM mongo_cdc.checkpoints")
    assert shard_sets == [["shard0", "shard1", shard]]

    pg.execute_sql("SELECT mongo_cdc.pause(name) FROM mongo_cdc.status")
    write_to_upper_chunk(items)
    drain_and_remove_shard(deployment, items, shard).kill()
    pg.execute_sql("SELECT mongo_cdc.resume(name) FROM mongo_cdc.status")
    wait_for_sync(pg)
    assert get_rows(pg) == get_documents(items)
    assert SHARD_REMOVED in pg.read_log()
    for name in stopping:
        with raises("object_not_in_prerequisite_state", f"{SHARD_REMOVED}.*resync"):
            wait_for_sync(pg, name)
        pg.execute_sql("SELECT mongo_cdc.resync(%s)", name)
        wait_for_sync(pg, name)
    assert get_rows(pg, "strict") == get_documents(items)


def grant_read_role(deployment, user, database):
    roles = [{"role": "read", "db": database}]
    deployment.client.admin.command("grantRolesToUser", user, roles=roles)


def test_shard_added_and_removed_while_paused_causes_resync(pg, deployment, items):
    if deployment.version < (5, 0):  # Only config.changelog has a record of the shard.
        grant_read_role(deployment, items.database.name, "config")
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS))
    with sync_paused(pg):
        shard = deployment.add_shard()
        shard_collection(items, shard)
        write_to_upper_chunk(items)
        drain_and_remove_shard(deployment, items, shard).kill()
        replacement = deployment.add_shard()
    rows = get_rows(pg)
    deployment.remove_shard(replacement).kill()
    assert rows == get_documents(items)


def test_shard_added_while_paused_needs_no_resync_if_config_is_readable(pg, deployment, items):
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS, sync={"on_history_lost": "stop"}))
    is_inconclusive = (5, 0) <= deployment.version < (8, 3)
    with raises(match="shards changed") if is_inconclusive else nullcontext(), sync_paused(pg):
        shard = deployment.add_shard()
        items.insert_one({"_id": 20, "n": 1})
    try:
        with sync_paused(pg):
            grant_read_role(deployment, items.database.name, "config")
    finally:
        deployment.remove_shard(shard).kill()
    assert get_rows(pg) == get_documents(items)


def test_changelog_receives_documents_of_added_shard(pg, deployment, items):
    if not (6, 0) <= deployment.version < (8, 3):
        pytest.skip("changelogs need MongoDB 6.0, and from 8.3 a new shard must be empty")
    database = f"{items.database.name}_imported"
    images = {"changeStreamPreAndPostImages": {"enabled": True}}

    def populate(client):
        client[database].create_collection("imported", **images).insert_one({"_id": 1, "n": 0})

    # A stream on one database would create it, and addShard would then reject the shard.
    roles = ["readAnyDatabase"]
    deployment.client.admin.command("grantRolesToUser", items.database.name, roles=roles)
    options = {"database": f"({database})", "collection": "(imported|created)"}
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS, sync={"mode": "changelog"}, **options))
    shard = deployment.add_shard(populate)
    try:
        created = deployment.client[database].create_collection("created", **images)
        created.insert_one({"_id": 2, "n": 0})
        created.replace_one({"_id": 2}, {"n": 1})
        wait_for_sync(pg)
        changes = pg.execute_sql("SELECT _row_kind, _id, n FROM copy ORDER BY _id, _seq")
    finally:
        deployment.client.drop_database(database)
        deployment.remove_shard(shard).kill()
    assert changes == [("+I", 1, 0), ("+I", 2, 0), ("+U", 2, 1)]


def test_restore_of_one_shard_causes_resync(pg, deployment, items):
    shard_collection(items)
    upper_shard = deployment.shards[1]
    restore_backup = upper_shard.create_backup()
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS))
    with sync_paused(pg):
        upper_shard.kill()
        upper_shard.start_stopped_nodes()
        write_to_upper_chunk(items)
        if deployment.version >= (6, 0):  # Earlier, only the last change is evidence.
            items.replace_one({"_id": 0}, {"n": 1})
    assert "was restored" not in pg.read_log()
    if deployment.version >= (6, 0):
        is_anchored = """SELECT bool_and((anchor->>'search_time')::bigint >= last_change)
            FROM mongo_cdc.checkpoints, jsonb_array_elements(anchors) anchor"""
        wait_until(lambda: pg.fetch_value(is_anchored), timeout=60)
    restore_backup()
    wait_for_sync(pg)
    assert get_rows(pg) == get_documents(items) and len(get_rows(pg)) == len(INITIAL_ROWS)


def test_shard_removed_while_streaming_needs_no_resync(pg, deployment, items):
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS, sync={"on_history_lost": "stop"}))
    shard = deployment.add_shard()
    shard_collection(items, shard)
    write_to_upper_chunk(items)
    wait_for_sync(pg)
    removed = drain_and_remove_shard(deployment, items, shard)
    wait_for_sync(pg)
    shard_set = "SELECT shards FROM mongo_cdc.checkpoints"
    wait_until(lambda: pg.fetch_value(shard_set), ["shard0", "shard1"])
    with sync_paused(pg):
        removed.kill()
        items.insert_one({"_id": 21, "n": 1})
    assert get_rows(pg) == get_documents(items) and get_status(pg, "last_error") is None


def test_removal_of_shard_with_last_change_before_snapshot_needs_no_resync(pg, deployment, items):
    shard = deployment.add_shard()
    shard_collection(items, shard)
    write_to_upper_chunk(items)
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS, sync={"on_history_lost": "stop"}))
    removed = drain_and_remove_shard(deployment, items, shard)
    wait_for_sync(pg)
    shard_set = "SELECT shards FROM mongo_cdc.checkpoints"
    wait_until(lambda: pg.fetch_value(shard_set), ["shard0", "shard1"])
    with sync_paused(pg):
        removed.kill()
    assert get_rows(pg) == get_documents(items) and get_status(pg, "last_error") is None


def test_checkpoint_without_shard_set_resumes_without_snapshot(pg, items):
    wait_for_sync(pg, create_sync(pg, "items", COLUMNS))
    with sync_paused(pg):
        pg.execute_sql("UPDATE mongo_cdc.checkpoints SET shards = DEFAULT, topology_time = DEFAULT")
        items.insert_one({"_id": 20, "n": 1})
    assert get_rows(pg) == get_documents(items)
    assert pg.fetch_value("SELECT documents_copied FROM mongo_cdc.targets") == len(INITIAL_ROWS)
    assert pg.fetch_value("SELECT shards FROM mongo_cdc.checkpoints") == ["shard0", "shard1"]
