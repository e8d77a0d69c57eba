"""The oplog reader must yield the same changes as the change stream, which is the oracle.

With poll_max_batch_size 1, a sync commits once for each cluster time. A trigger records the rows
at each commit, so two syncs can be compared after every MongoDB write or transaction.
"""

import os
import random
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import pytest
from bson import Decimal128, Int64, Timestamp, json_util
from pymongo import WriteConcern
from pymongo.errors import OperationFailure

from support import MongoDB, fail_point, wait_until
from support.inbound import (
    ITEMS,
    assert_tables_equal,
    create_collection_with_images,
    create_sync,
    get_status,
    insert_documents,
    start_sync,
    sync_paused,
    wait_for_sync,
)

SINGLE_EVENT_BATCHES = {"poll_max_batch_size": 1}
COLUMNS = """_id text, n numeric, "inner.x" integer, tags jsonb,
    whole jsonb OPTIONS (field 'inner'),
    collection text OPTIONS (metadata 'collection_name'), kind text OPTIONS (metadata 'row_kind'),
    changed timestamptz OPTIONS (metadata 'op_ts')"""
WRITES = "insert", "update", "replace", "delete"


class Commit(NamedTuple):
    last_change: int
    capture_method: str
    resume_token: str
    rows: list


@pytest.fixture
def supported_version(replica_set):
    if replica_set.version < (6, 0):
        pytest.skip("the oplog reader requires MongoDB 6.0")


@pytest.fixture
def list_commits(supported_version, pg):
    """Returns a function that lists the commits in which a sync has applied a change.

    The targets of a sync must be named SYNC or SYNC_*. Advisory lock 1 blocks the commits.
    """
    pg.execute_sql("""
        CREATE TABLE commits (
            id serial, name text, last_change bigint, method text, token text, rows text[]);
        CREATE FUNCTION record_commit() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE
            target regclass;
            rows text[];
        BEGIN
            WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.05); END LOOP;
            FOR target IN SELECT oid FROM pg_class
                WHERE relkind = 'r' AND relname ~ ('^' || NEW.name || '($|_)') ORDER BY relname
            LOOP
                EXECUTE format('SELECT $1 || array_agg(t::text ORDER BY t::text) FROM %s t', target)
                    INTO rows USING rows;
            END LOOP;
            INSERT INTO public.commits VALUES
                (DEFAULT, NEW.name, NEW.last_change, NEW.capture_method, NEW.resume_token, rows);
            RETURN NULL;
        END $$;
        CREATE TRIGGER record_commit AFTER UPDATE ON mongo_cdc.checkpoints FOR EACH ROW
            WHEN (NEW.last_change > OLD.last_change) EXECUTE FUNCTION record_commit();
        ALTER TABLE mongo_cdc.checkpoints ENABLE ALWAYS TRIGGER record_commit""")
    query = "SELECT last_change, method, token, rows FROM commits WHERE name = %s ORDER BY id"
    return lambda name="copy": [Commit(*row) for row in pg.execute_sql(query, name)]


def to_position(timestamp):
    return timestamp.time << 32 | timestamp.inc


def get_cluster_time(mongo):
    return mongo.command("ping")["operationTime"]


def read_writes_since(mongo, start_time):
    """Returns the write events of `mongo` after `start_time`, from the driver's change stream."""
    events = []
    pipeline = [{"$match": {"operationType": {"$in": WRITES}}}, {"$project": {"fullDocument": 0}}]
    start_time = Timestamp(start_time.time, start_time.inc + 1)
    with mongo.watch(pipeline, start_at_operation_time=start_time) as stream:
        mongo.end_marker.insert_one({})
        while (event := stream.next())["ns"]["coll"] != "end_marker":
            events.append(event)
    return events


class Workload:
    """Each method named in WEIGHTS performs one kind of write."""

    WEIGHTS = {
        "write_document": 20,
        "insert_batch": 3,
        "update_batch": 2,
        "delete_batch": 2,
        "commit_transaction": 6,
        "abort_transaction": 1,
        "apply_operations": 1,
        "run_ddl": 1,
    }
    COLLECTIONS = "items", "items.more", "itemsXmore", "other"

    def __init__(self, mongo, seed):
        self.mongo, self.rng = mongo, random.Random(seed)
        self.key_count = 0
        for name in self.COLLECTIONS:
            mongo[name].insert_many(self.make_document() for _ in range(6))

    def make_fields(self):
        return {"n": self.rng.randrange(100), "inner": {"x": 1, "y": "y" * 100}, "tags": [1, 2, 3]}

    def make_document(self):
        self.key_count += 1
        key_type = self.rng.choice([int, Int64, str, lambda key: Decimal128(f"{key}.50")])
        return {"_id": key_type(self.key_count), **self.make_fields()}

    def choose_collection(self):
        return self.mongo[self.rng.choices(self.COLLECTIONS, [5, 2, 1, 1])[0]]

    def choose_update(self):
        number = self.rng.randrange(100)
        return self.rng.choice(
            [
                {"$inc": {"n": 1}},
                {"$unset": {"n": ""}},
                {"$set": {"inner.x": number, "tags.1": number}},
                {"$push": {"tags": number}},
                {"$pop": {"tags": 1}},
                [{"$set": {"tags": {"$slice": ["$tags", 1]}, "n": number}}],
            ]
        )

    def write_document(self, session=None):
        collection = self.choose_collection()
        keys = collection.distinct("_id", session=session)
        query = {"_id": self.rng.choice(keys)} if keys else None
        match self.rng.randrange(7) if query else 0:
            case 0 | 1:
                collection.insert_one(self.make_document(), session=session)
            case 2 | 3:
                collection.update_one(query, self.choose_update(), session=session)
            case 4:
                collection.find_one_and_update(query, self.choose_update(), session=session)
            case 5:
                collection.replace_one(query, self.make_fields(), session=session)
            case 6:
                collection.delete_one(query, session=session)

    def insert_batch(self):
        self.choose_collection().insert_many(self.make_document() for _ in range(4))

    def update_batch(self):
        self.choose_collection().update_many({"n": {"$lt": 30}}, self.choose_update())

    def delete_batch(self):
        self.choose_collection().delete_many({"n": {"$gt": 70}})

    @contextmanager
    def write_in_transaction(self):
        with self.mongo.client.start_session() as session, session.start_transaction():
            for _ in range(self.rng.randint(1, 6)):
                self.write_document(session)
            yield session

    def commit_transaction(self):
        with self.write_in_transaction():
            pass

    def abort_transaction(self):
        with self.write_in_transaction() as session:
            session.abort_transaction()

    def commit_large_transaction(self):
        """MongoDB splits it into two entries. Only the first has writes of captured collections."""
        with self.write_in_transaction() as session:
            self.mongo.items.insert_one(self.make_document(), session=session)
            for _ in range(17):
                self.mongo.unsynced.insert_one({"pad": "x" * 2**20}, session=session)

    def apply_operations(self):
        namespace = self.choose_collection().full_name
        operations = [{"op": "i", "ns": namespace, "o": self.make_document()} for _ in range(2)]
        self.mongo.client.admin.command("applyOps", operations)

    def run_ddl(self):
        self.mongo.create_collection("scratch").drop()

    def run(self, step_count):
        steps = [*self.WEIGHTS, "commit_large_transaction"]
        steps += self.rng.choices(list(self.WEIGHTS), list(self.WEIGHTS.values()), k=step_count)
        self.rng.shuffle(steps)
        for step in steps:
            getattr(self, step)()


def test_oplog_and_change_stream_yield_same_rows_at_each_commit(pg, mongo, list_commits):
    seed = int(os.environ.get("SEED", 1))
    workload = Workload(mongo, seed)
    # For each scope of a stream: the options of its foreign tables, and their collections.
    scopes = {
        "collection": ([{"collection": "items"}], {"items"}),
        "names": ([{"collection": "items"}, {"collection": "other"}], {"items", "other"}),
        "pattern": ([{"collection": "items.*"}], {"items", "items.more", "itemsXmore"}),
        "deployment": ([{"database": f"({mongo.name})", "collection": "items"}], {"items"}),
    }
    methods = {"auto": "auto", "stream": "change_stream"}
    for scope, (tables, _) in scopes.items():
        for prefix, method in methods.items():
            name = prefix + scope
            options = SINGLE_EVENT_BATCHES | {"capture_method": method}
            for index, table in enumerate(tables):
                source, target = f"source_{name}_{index}", f"{name}_{index}"
                create_sync(pg, source, COLUMNS, target, name, options, **table)
            wait_for_sync(pg, name)
            pg.execute_sql("SELECT mongo_cdc.pause(%s)", name)
    start_time = get_cluster_time(mongo)
    workload.run(60 + int(os.environ.get("FAULTS", 0)))
    events = read_writes_since(mongo, start_time)

    for scope, (_, collections) in scopes.items():
        times = [to_position(e["clusterTime"]) for e in events if e["ns"]["coll"] in collections]
        for name in (prefix + scope for prefix in methods):
            pg.execute_sql("SELECT mongo_cdc.resume(%s)", name)
            wait_for_sync(pg, name)
            pg.execute_sql("SELECT mongo_cdc.pause(%s)", name)
        actual, expected = (list_commits(prefix + scope) for prefix in methods)
        assert [commit.last_change for commit in actual] == sorted(set(times)), (seed, scope)
        for actual_commit, expected_commit in zip(actual, expected, strict=True):
            assert actual_commit.rows == expected_commit.rows, (seed, scope)
        assert {commit.capture_method for commit in expected} == {"change_stream"}
        oplog_count = sum(commit.capture_method == "oplog" for commit in actual)
        assert len(actual) / 2 < oplog_count < len(actual), (seed, scope)


def test_source_switches_at_every_commit_with_tokens_that_driver_accepts(pg, mongo, list_commits):
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS, sync=SINGLE_EVENT_BATCHES)
    with sync_paused(pg):
        for key in range(0, 20, 2):
            with mongo.client.start_session() as session, session.start_transaction():
                mongo.items.insert_many([{"_id": key}, {"_id": key + 1}], session=session)
            mongo.command("collMod", "items", validator={"n": {"$ne": key}})
    commits = list_commits()
    assert [commit.capture_method for commit in commits] == ["oplog", "change_stream"] * 5
    assert [len(commit.rows) for commit in commits] == list(range(2, 22, 2))
    mongo.items.insert_one({"_id": 20})
    for commit in commits:
        with mongo.items.watch(resume_after=json_util.loads(commit.resume_token)) as stream:
            assert stream.next()["documentKey"] == {"_id": len(commit.rows)}


def test_every_supported_write_is_read_from_oplog(pg, mongo, list_commits):
    """A fallback to the change stream would hide an entry that the reader does not support."""
    workload = Workload(mongo, 1)
    start_sync(pg, "items", COLUMNS, sync=SINGLE_EVENT_BATCHES)
    with sync_paused(pg):
        # From MongoDB 8.0, these entries refer to their predecessors as in a large transaction.
        for name in "items", "other":
            mongo[name].insert_many({"n": 50} for _ in range(1100))
            mongo[name].delete_many({"n": 50})
        for step in "insert_batch", "update_batch", "delete_batch", "commit_transaction":
            for _ in range(8):
                workload.write_document()
                getattr(workload, step)()
    assert {commit.capture_method for commit in list_commits()} == {"oplog"}


def test_prepared_transactions_are_applied_at_commit(pg, mongo, list_commits):
    admin = mongo.client.admin
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS, sync=SINGLE_EVENT_BATCHES)
    with sync_paused(pg):
        for key, outcome in (0, "abortTransaction"), (10, "commitTransaction"):
            mongo.items.insert_many([{"_id": key + 1}])
            mongo.items.insert_many([{"_id": key + 2}])
            with mongo.client.start_session() as session:
                session.start_transaction()
                mongo.items.insert_one({"_id": key}, session=session)
                reply = admin.command("prepareTransaction", session=session)
                mongo.items.with_options(write_concern=WriteConcern(w=1)).insert_one(
                    {"_id": key + 3}
                )
                options = {"commitTimestamp": reply["prepareTimestamp"]} if key else {}
                wait_until(
                    lambda: admin.command("isMaster")["lastWrite"]["majorityOpTime"]["ts"]
                    >= reply["prepareTimestamp"]
                )
                admin.command(outcome, session=session, **options)
        mongo.items.insert_one({"_id": 14})
    keys = [1, 2, 3, 11, 12, 13, 10, 14]
    expected = [sorted(f"({key},)" for key in keys[: index + 1]) for index in range(len(keys))]
    assert [sorted(commit.rows) for commit in list_commits()] == expected


@pytest.mark.parametrize("ddl", ["drop", "drop_database", "rename_away", "rename_onto"])
def test_ddl_in_backlog_is_left_to_change_stream(pg, mongo, list_commits, ddl):
    mongo.create_collection("items")
    mongo.other.insert_one({"_id": -1})
    start_sync(pg, "items", ITEMS, sync={"on_drop": "empty", "poll_max_batch_size": 4})
    with sync_paused(pg):
        insert_documents(mongo.items, 10)
        {
            "drop": mongo.items.drop,
            "drop_database": lambda: mongo.client.drop_database(mongo),
            "rename_away": lambda: mongo.items.rename("renamed"),
            "rename_onto": lambda: mongo.other.rename("items", dropTarget=True),
        }[ddl]()
        for key in range(100, 130):
            mongo.items.insert_one({"_id": key})
    assert assert_tables_equal(pg, "items")
    assert list_commits()[0].capture_method == "oplog"


def test_other_collections_and_excluded_fields_are_omitted(supported_version, pg, mongo):
    mongo.create_collection("items")
    mongo.create_collection("items_other")
    columns = "_id integer, document jsonb OPTIONS (metadata 'document')"
    start_sync(pg, "items", columns, sync={"exclude_fields": "secret, inner.secret"})
    with sync_paused(pg):
        mongo.items.insert_many({"_id": key, "secret": 1, "inner": {}} for key in range(200))
        mongo.items_other.insert_many({"pad": "x" * 100_000} for _ in range(10))
        mongo.items_other.insert_one({"pad": "x" * 1_000_000})
        mongo.items.update_many({}, {"$set": {"secret": 2, "inner.secret": 3, "inner.n": 4}})
    method, byte_count = get_status(pg, "capture_method, num_bytes_in")
    assert method == "oplog" and byte_count < 500_000
    expected = [{"_id": key, "inner": {"n": 4}} for key in range(200)]
    assert pg.fetch_column("SELECT document FROM copy ORDER BY _id") == expected

    mongo.items.delete_one({})
    wait_for_sync(pg)
    assert get_status(pg, "capture_method") == "change_stream"


def test_changelog_uses_change_stream(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "items")
    start_sync(pg, "items", ITEMS, sync={"mode": "changelog"})
    with sync_paused(pg):
        insert_documents(mongo.items, 300)
    assert get_status(pg, "capture_method, num_records_in") == ("change_stream", 300)


def test_capture_method_can_be_changed_between_backlogs(pg, mongo, deployment):
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS)
    auto_method = "oplog" if deployment.version >= (6, 0) else "change_stream"
    for index, option in enumerate(["auto", "change_stream", "auto"]):
        with sync_paused(pg):
            pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"capture_method": option})
            insert_documents(mongo.items, 300, lambda key: key + 300 * index)
        assert get_status(pg, "capture_method") == (auto_method if option == "auto" else option)
        assert assert_tables_equal(pg, "items")


def test_start_after_is_sent_only_after_invalidate_event(pg, mongo):
    """Amazon DocumentDB rejects startAfter."""

    def list_resume_options():
        commands = [entry.get("originatingCommand", {}) for entry in mongo.system.profile.find()]
        stages = [c["pipeline"][0].get("$changeStream", {}) for c in commands if "pipeline" in c]
        return {name for stage in stages for name in stage if name.endswith("After")}

    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS)
    mongo.items.insert_one({"_id": 1})
    wait_for_sync(pg)
    mongo.command("profile", 2)
    with sync_paused(pg):
        mongo.items.insert_one({"_id": 2})
    wait_until(list_resume_options, {"resumeAfter"})
    mongo.items.drop()
    mongo.items.insert_one({"_id": 3})
    wait_for_sync(pg)
    wait_until(list_resume_options, {"resumeAfter", "startAfter"})
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == [3]


@pytest.fixture(scope="module")
def small_oplog_replica_set(workspace, replica_set):
    if replica_set.version < (6, 0):
        pytest.skip("the oplog reader requires MongoDB 6.0")
    deployment = MongoDB.replica_set(workspace, "--syncdelay=1", oplog_mb=1)
    yield deployment
    deployment.kill()


@pytest.mark.on("small_oplog_replica_set")
@pytest.mark.parametrize("moment", ["before_scan", "during_scan"])
def test_truncation_of_unread_entries_is_detected(pg, mongo, proxy, list_commits, moment):
    """The end of the backlog stays in the oplog, so only the reader can detect the gap."""
    admin, oplog = mongo.client.admin, mongo.client.local["oplog.rs"]
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", proxy.uri)
    mongo.create_collection("items")
    mongo.create_collection("filler")
    admin.command("replSetResizeOplog", minRetentionHours=1)
    start_sync(pg, "items", ITEMS, sync=SINGLE_EVENT_BATCHES)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    for key in range(30):
        mongo.items.insert_one({"_id": key})
    truncated_time = get_cluster_time(mongo)
    for _ in range(40):
        mongo.filler.insert_one({"pad": "x" * 100_000})
    mongo.items.insert_one({"_id": 30})

    def request_truncation():
        admin.command("replSetResizeOplog", minRetentionHours=0)
        admin.command("fsync")
        mongo.filler.insert_one({"pad": "x" * 10_000})
        with suppress(OperationFailure):  # The truncation can overtake this query too.
            return oplog.find_one()["ts"] > truncated_time

    log_offset = len(pg.read_log())
    with ExitStack() as stack:
        if moment == "before_scan":
            is_blocked = stack.enter_context(proxy.delay_message(b"o.partialTxn")).is_set
        else:
            pg.execute_sql("SELECT pg_advisory_lock(1)")
            stack.callback(pg.execute_sql, "SELECT pg_advisory_unlock(1)")
            query = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
            is_blocked = lambda: pg.execute_sql(query)  # noqa: E731
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_until(is_blocked)
        wait_until(request_truncation, timeout=120)
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == list(range(31))
    assert "is no longer in MongoDB's oplog" in pg.read_log()[log_offset:]


@pytest.mark.on("three_node_replica_set")
def test_entries_that_election_rolls_back_are_never_applied(list_commits, pg, mongo, deployment):
    primary = deployment.wait_for_primary()
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    insert_documents(mongo.items, 300)
    with ExitStack() as stack:
        for node in deployment.nodes:
            if node is not primary:
                stack.enter_context(fail_point(node, "stopReplProducer"))
        primary.client[mongo.name].items.with_options(write_concern=WriteConcern(w=1)).insert_one(
            {"_id": -1}
        )
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_until(lambda: pg.fetch_value("SELECT count(*) >= 300 FROM copy"))
        primary.kill()
    deployment.wait_for_primary().client[mongo.name].items.insert_one({"_id": 300})
    wait_for_sync(pg)
    assert pg.fetch_column("SELECT _id FROM copy ORDER BY 1") == list(range(301))
    commits = list_commits()
    assert commits[0].capture_method == "oplog"
    assert not any("(-1,)" in commit.rows for commit in commits)
