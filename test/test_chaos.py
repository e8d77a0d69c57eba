"""A seeded campaign of faults against running syncs, with a model in Python as the oracle.

Writers repeat each change until it is acknowledged, so the model knows exactly what each source
holds. After every few faults they pause, and each copy must then equal the model. No sync is
resumed manually. The suite injects each kind of fault once; "make chaos" injects hundreds.

A second campaign changes the MongoDB deployment itself, which can destroy change history. There
a sync may report an error, but whenever wait() returns, its tables must equal the model.
"""

import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg2
import pytest
from pymongo.errors import PyMongoError

from support import MongoDB, fail_point, wait_until

ACCOUNTS, BALANCE, ITEMS = 20, 100, 6000
FAULTS_PER_CHECK = 8
SMALL_CHUNKS = {"scan_incremental_snapshot_chunk_size_mb": 1}
CAPTURE = {"capture_method": os.environ.get("CAPTURE_METHOD", "auto")}
# With these, even a short interruption leaves a backlog for the oplog reader.
SMALL_BATCHES = {"poll_max_batch_size": 4}
PADDING = "x" * 1000


def retry_until_success(action):
    """Repeats an idempotent action until it raises no transient error, and returns its result."""
    deadline = time.monotonic() + 120
    while True:
        try:
            return action()
        except (PyMongoError, psycopg2.Error) as error:
            sqlstate = getattr(error, "pgcode", None) or "08"
            if sqlstate[:2] not in ("08", "40", "57") or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


class Model:
    """Each method makes one random change at a source, and records it in the model."""

    def __init__(self, pg, mongo):
        self.pg, self.mongo = pg, mongo
        self.accounts = dict.fromkeys(range(ACCOUNTS), BALANCE)
        self.items = dict.fromkeys(range(ITEMS), 0)
        self.history = []
        self.notes = {}
        mongo.accounts.insert_many({"_id": key, "v": BALANCE} for key in self.accounts)
        mongo.items.insert_many({"_id": key, "v": 0, "padding": PADDING} for key in self.items)
        pg.execute_sql("CREATE TABLE notes (_id integer PRIMARY KEY, v integer)")

    def transfer(self, generator):
        amount = generator.randint(1, 9)
        pair = generator.sample(range(ACCOUNTS), 2)
        for key, change in zip(pair, (amount, -amount)):
            self.accounts[key] += change

        def write(session):
            for key in pair:
                update = {"$set": {"v": self.accounts[key]}}
                self.mongo.accounts.update_one({"_id": key}, update, session=session)

        with retry_until_success(self.mongo.client.start_session) as session:
            retry_until_success(lambda: session.with_transaction(write))

    def change_item(self, generator):
        """Uses few keys, spread over all chunks, so that each is often deleted and reinserted."""
        key, version = generator.randrange(0, ITEMS, 40), len(self.history) + 1
        if key in self.items and generator.random() < 0.4:
            self.history.append(("-D", key, None))
            del self.items[key]
            retry_until_success(lambda: self.mongo.items.delete_one({"_id": key}))
        else:
            self.history.append(("+U" if key in self.items else "+I", key, version))
            self.items[key] = version
            update = {"$set": {"v": version}}
            retry_until_success(
                lambda: self.mongo.items.update_one({"_id": key}, update, upsert=True)
            )

    def change_note(self, generator):
        key, version = generator.randrange(100), generator.randrange(10**9)
        if generator.random() < 0.1:
            # Few rows, so that a busy machine can apply the backlog of an election in time.
            self.notes |= {other: version for other in self.notes if other // 5 == key // 5}
            update = "UPDATE notes SET v = %s WHERE _id / 5 = %s"
            retry_until_success(lambda: self.pg.execute_sql(update, version, key // 5))
        elif self.notes.pop(key, None) is not None and generator.random() < 0.4:
            retry_until_success(
                lambda: self.pg.execute_sql("DELETE FROM notes WHERE _id = %s", key)
            )
        else:
            self.notes[key] = version
            upsert = "INSERT INTO notes VALUES (%s, %s) ON CONFLICT (_id) DO UPDATE SET v = %s"
            retry_until_success(lambda: self.pg.execute_sql(upsert, key, version, version))


class BackgroundLoop(threading.Thread):
    """Repeats an action in the background. As a context manager, it pauses the action."""

    def __init__(self, action, seed, interval=0.02):
        super().__init__(daemon=True)
        self.action, self.generator, self.interval = action, random.Random(seed), interval
        self.action_lock, self.stopped, self.error = threading.Lock(), threading.Event(), None
        self.start()

    def run(self):
        try:
            while not self.stopped.wait(self.interval):
                with self.action_lock:
                    self.action(self.generator)
        except Exception as error:
            self.error = error

    def __enter__(self):
        if self.error:
            raise self.error
        self.action_lock.acquire()

    def __exit__(self, *exception):
        self.action_lock.release()

    def stop(self):
        self.stopped.set()
        self.join(5)


class Faults:
    """Each method is a fault. It returns once the fault has ended, without awaiting recovery."""

    WEIGHTS = {
        "terminate_worker": 6,
        "cancel_worker": 3,
        "kill_worker": 5,
        "kill_postmaster": 3,
        "restart_postgresql": 1,
        "step_down_primary": 1,
        "kill_primary": 1,
        "suspend_primary": 1,
        "close_connections": 6,
        "kill_cursors": 5,
        "lock_target": 3,
        "cause_deadlock": 2,
        "exhaust_worker_slots": 1,
    }

    def __init__(self, pg, deployment, generator):
        self.pg, self.server, self.deployment, self.generator = pg, pg.server, deployment, generator

    def list_worker_pids(self):
        return self.pg.fetch_column(
            "SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'mongo_cdc %' ORDER BY 1"
        )

    def choose_worker_pid(self):
        fraction = self.generator.random()
        pids = wait_until(self.list_worker_pids)
        return pids[int(fraction * len(pids))]

    def terminate_worker(self):
        self.pg.execute_sql("SELECT pg_terminate_backend(%s)", self.choose_worker_pid())

    def cancel_worker(self):
        self.pg.execute_sql("SELECT pg_cancel_backend(%s)", self.choose_worker_pid())

    def kill_worker(self):
        with suppress(ProcessLookupError):
            self.server.crash(self.choose_worker_pid())

    def kill_postmaster(self):
        def has_mapped_memory(pid):
            with suppress(OSError):
                return bool(Path(f"/proc/{pid}/maps").read_text())

        orphans = self.server.list_child_pids()
        self.server.terminate(signal.SIGKILL)
        wait_until(lambda: not any(map(has_mapped_memory, orphans)))
        self.server.start()

    def restart_postgresql(self):
        self.server.stop(timeout=20)
        self.server.start()

    def step_down_primary(self):
        with suppress(PyMongoError):
            self.deployment.wait_for_primary().client.admin.command(
                "replSetStepDown", 1, force=True
            )

    def kill_primary(self):
        self.deployment.wait_for_primary().kill()
        self.deployment.start_stopped_nodes()

    def suspend_primary(self):
        with self.deployment.wait_for_primary().suspend():
            time.sleep(self.generator.uniform(0.5, 4))

    def close_connections(self):
        commands = ["aggregate", "find", "getMore", "update", "delete"]
        fail_options = {"closeConnection": True, "failCommands": self.generator.sample(commands, 3)}
        with suppress(PyMongoError), fail_point(self.deployment.wait_for_primary(), **fail_options):
            time.sleep(0.2)

    def kill_cursors(self):
        client = self.deployment.wait_for_primary().client
        user_cursors = {"cursor": {"$exists": True}, "ns": {"$not": {"$regex": r"^local\."}}}
        pipeline = [{"$currentOp": {"idleCursors": True}}, {"$match": user_cursors}]
        with suppress(PyMongoError):
            for operation in list(client.admin.aggregate(pipeline)):
                database, _, collection = operation["ns"].partition(".")
                cursors = [operation["cursor"]["cursorId"]]
                client[database].command("killCursors", collection, cursors=cursors)

    def lock_target(self):
        self.pg.execute_sql(
            "LOCK mirror.accounts; SELECT pg_sleep(%s)", self.generator.uniform(0.1, 0.6)
        )

    def cause_deadlock(self):
        """The worker writes both tables in one transaction. It must be the deadlock victim."""
        first, second = self.generator.sample(["mirror.accounts", "mirror.items"], 2)
        with suppress(psycopg2.errors.DeadlockDetected):
            self.pg.execute_sql(
                f"SET LOCAL deadlock_timeout = '5s'; LOCK {first} IN EXCLUSIVE MODE;"
                f"SELECT pg_sleep(0.15); LOCK {second} IN EXCLUSIVE MODE"
            )

    def exhaust_worker_slots(self):
        def start_workers(value):
            self.pg.execute_sql(f"ALTER SYSTEM SET mongo_cdc.start_workers = {value}")
            self.pg.execute_sql("SELECT pg_reload_conf()")

        def run_parallel_query():
            with suppress(psycopg2.errors.QueryCanceled):
                other.execute_sql("SELECT count(pg_sleep(10)) FROM parallel_input")

        start_workers("off")
        wait_until(lambda: len(self.list_worker_pids()) <= 1)
        time.sleep(0.2)  # The postmaster frees a slot shortly after its process has exited.
        with self.pg.open_session() as other:
            other.execute_sql(
                "SET parallel_setup_cost = 0; SET max_parallel_workers_per_gather = 64"
            )
            thread = threading.Thread(target=run_parallel_query)
            thread.start()
            wait_until(
                lambda: self.pg.execute_sql("SELECT FROM pg_stat_activity WHERE leader_pid > 0")
            )
            start_workers("on")
            time.sleep(self.generator.uniform(1, 1.5))
            other.connection.cancel()
            thread.join()


class Campaign:
    """A mirror of a database, a changelog, an outbound sync, and one snapshot in progress."""

    def __init__(self, pg, deployment, mongo):
        self.pg, self.mongo = pg, mongo
        self.has_changelog = deployment.version >= (6, 0)
        self.reader, self.consistent_reads = pg.open_session(), Counter()
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name, **CAPTURE)
        pg.create_foreign_table("items", "_id integer, v integer, padding text")
        pg.create_foreign_table("sink", "_id integer, v integer", primary_key="_id")
        pg.execute_sql(
            "CREATE TABLE parallel_input WITH (parallel_workers = 64)"
            " AS SELECT generate_series(1, 50000)"
        )
        pg.execute_sql("ANALYZE parallel_input")
        pg.execute_sql(
            "SELECT mongo_cdc.sync_database('mongo', %s, 'mirror', 'accounts|items', 'mirror', %s)",
            mongo.name,
            SMALL_CHUNKS | SMALL_BATCHES,
        )
        pg.execute_sql("SELECT mongo_cdc.sync_table('notes', 'public.sink')")
        if self.has_changelog:
            mongo.command("collMod", "items", changeStreamPreAndPostImages={"enabled": True})
            pg.execute_sql(
                "SELECT mongo_cdc.sync_table('items', 'log', NULL, %s)", {"mode": "changelog"}
            )
        self.wait_for_syncs()

    def wait_for_syncs(self):
        for name in self.pg.fetch_column("SELECT name FROM mongo_cdc.status"):
            self.pg.execute_sql("SELECT mongo_cdc.wait(%s, '80s')", name)

    def start_snapshots(self, generator):
        self.pg.execute_sql(
            "SELECT mongo_cdc.drop_sync(name) FROM mongo_cdc.status WHERE name = 'fresh'"
        )
        self.pg.execute_sql("DROP TABLE IF EXISTS fresh")
        self.pg.execute_sql("SELECT mongo_cdc.sync_table('items', 'fresh', NULL, %s)", SMALL_CHUNKS)
        if generator.random() < 0.3:
            self.pg.execute_sql("SELECT mongo_cdc.resync(%s)", generator.choice(["mirror", "sink"]))

    def read_total_balance(self, generator):
        query = """SELECT consistent, capture_method, (SELECT sum(v) FROM mirror.accounts)
                   FROM mongo_cdc.status WHERE name = 'mirror'"""
        ((consistent, method, total),) = retry_until_success(lambda: self.reader.execute_sql(query))
        assert not consistent or total == ACCOUNTS * BALANCE
        self.consistent_reads[method] += consistent

    def assert_targets_equal(self, model):
        self.wait_for_syncs()
        copies = {"mirror.accounts": model.accounts, "mirror.items": model.items}
        for table, expected in (copies | {"fresh": model.items}).items():
            assert self.pg.execute_sql(f"SELECT _id, v FROM {table} ORDER BY 1") == sorted(
                expected.items()
            )
        assert dict(self.pg.execute_sql("TABLE notes")) == model.notes
        sink_documents = retry_until_success(lambda: list(self.mongo.sink.find()))
        assert {document["_id"]: document["v"] for document in sink_documents} == model.notes
        if self.has_changelog:
            log = f"SELECT _row_kind, _id, v FROM log ORDER BY _seq OFFSET {ITEMS}"
            assert self.pg.execute_sql(log) == model.history


def schedule_faults(generator, weights, count):
    """Returns each fault kind in `weights` once, then random kinds up to a total of `count`."""
    kinds = list(weights)
    generator.shuffle(kinds)
    more = generator.choices(list(weights), list(weights.values()), k=count - len(kinds))
    return kinds + more


@pytest.fixture
def dedicated_replica_set(workspace):
    """A killed writer's transaction locks its documents until it expires, by default after 60 s."""
    lifetime_option = "--setParameter=transactionLifetimeLimitSeconds=4"
    deployment = MongoDB.replica_set(workspace, lifetime_option, size=3)
    yield deployment
    for node in deployment.nodes:
        node.kill()


def test_targets_equal_model_after_random_faults(new_postgres, dedicated_replica_set):
    seed = int(os.environ.get("SEED", 1))
    generator = random.Random(seed)
    kinds = schedule_faults(generator, Faults.WEIGHTS, int(os.environ.get("FAULTS", 0)))
    print(f"\nSEED={seed} FAULTS={len(kinds)}")
    server = new_postgres(
        max_worker_processes="12", max_parallel_workers="12", deadlock_timeout="300ms"
    )
    pg, mongo = server.connect(), dedicated_replica_set.client.store
    model = Model(pg.open_session(), mongo)
    campaign = Campaign(pg, dedicated_replica_set, mongo)
    faults = Faults(pg, dedicated_replica_set, generator)
    actions = model.transfer, model.change_item, model.change_note, campaign.read_total_balance

    with ExitStack() as running:
        loops = [BackgroundLoop(action, seed) for action in actions]
        for loop in loops:
            running.callback(loop.stop)
        for first in range(0, len(kinds), FAULTS_PER_CHECK):
            retry_until_success(lambda: campaign.start_snapshots(random.Random(seed + first)))
            for number, kind in enumerate(kinds[first : first + FAULTS_PER_CHECK], first + 1):
                print(time.strftime("%X"), number, kind, flush=True)
                time.sleep(generator.uniform(0, 0.3))
                getattr(faults, kind)()
            with ExitStack() as paused:
                for loop in loops:
                    paused.enter_context(loop)
                campaign.assert_targets_equal(model)
    assert "no background worker is free" in server.read_log()
    assert model.history and model.notes
    assert campaign.consistent_reads.total() > 0 or dedicated_replica_set.version < (5, 0)
    print(
        f"{len(model.history)} changes, sums: {dict(campaign.consistent_reads)};",
        dict(Counter(kinds)),
    )


class DeploymentCampaign:
    """Mirrors and changelogs of one database. Subclasses add one method for each fault."""

    def __init__(self, pg, deployment, generator, **server_options):
        self.pg, self.deployment, self.generator = pg, deployment, generator
        self.mongo = deployment.client.store
        self.model = Model(pg.open_session(), self.mongo)
        self.writers = []
        self.extra_collections = {}
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", default_database="store", **CAPTURE, **server_options)
        pg.execute_sql(
            "SELECT mongo_cdc.sync_database('mongo', 'store', 'mirror', name => 'mirror')"
        )
        for collection in "accounts", "items":
            pg.create_foreign_table(collection, "_id integer, v integer")
        pg.execute_sql("SELECT mongo_cdc.sync_table('accounts', 'copy', NULL, %s)", SMALL_BATCHES)
        if deployment.version >= (6, 0):
            self.mongo.command("collMod", "items", changeStreamPreAndPostImages={"enabled": True})
            pg.execute_sql(
                "SELECT mongo_cdc.sync_table('items', 'log', NULL, %s)", {"mode": "changelog"}
            )
        self.sync_names = pg.fetch_column("SELECT name FROM mongo_cdc.status")

    @contextmanager
    def pause_writers(self):
        with ExitStack() as stack:
            for writer in self.writers:
                stack.enter_context(writer)
            yield

    @contextmanager
    def pause_syncs(self):
        self.pg.execute_sql("SELECT mongo_cdc.pause(name) FROM mongo_cdc.status")
        yield
        self.pg.execute_sql("SELECT mongo_cdc.resume(name) FROM mongo_cdc.status")

    def write_changes(self):
        """Guarantees some changes, however few the background writers have made."""
        with self.pause_writers():
            self.model.transfer(self.generator)
            for _ in range(10):
                self.model.change_item(self.generator)

    def create_collection(self):
        name = f"extra_{len(self.extra_collections)}"
        self.extra_collections[name] = dict.fromkeys(range(5), 0)
        self.mongo[name].insert_many({"_id": key, "v": 0} for key in range(5))

    def get_expected_tables(self, sync_name):
        if sync_name == "copy":
            return {"copy": self.model.accounts}
        if sync_name == "log":
            latest = "SELECT DISTINCT ON (_id) * FROM log ORDER BY _id, _seq DESC"
            return {f"({latest}) latest WHERE _row_kind <> '-D'": self.model.items}
        collections = {"accounts": self.model.accounts, "items": self.model.items}
        return {
            f"mirror.{name}": rows for name, rows in (collections | self.extra_collections).items()
        }

    def assert_tables_after_wait(self, sync_name, timeout):
        self.pg.execute_sql("SELECT mongo_cdc.wait(%s, %s)", sync_name, timeout)
        for table, expected in self.get_expected_tables(sync_name).items():
            rows = self.pg.execute_sql(f"SELECT _id, v FROM {table} ORDER BY 1")
            assert rows == sorted(expected.items()), table

    def assert_convergence(self):
        """A mirror must repair itself. A changelog may report lost history and need resync()."""
        for name in self.sync_names:
            try:
                self.assert_tables_after_wait(name, "80s")
            except psycopg2.errors.ObjectNotInPrerequisiteState as error:
                if name != "log" or "history" not in error.diag.message_primary:
                    raise
                self.pg.execute_sql("SELECT mongo_cdc.resync('log')")
                self.assert_tables_after_wait(name, "80s")

    def run_faults(self, kinds, seed):
        self.assert_convergence()
        with ExitStack() as stack:
            for action in self.model.transfer, self.model.change_item:
                self.writers.append(BackgroundLoop(action, seed))
                stack.callback(self.writers[-1].stop)
            for number, kind in enumerate(kinds, 1):
                print(time.strftime("%X"), number, kind, flush=True)
                getattr(self, kind)()
                with self.pause_writers():
                    self.assert_convergence()


class ShardedCampaign(DeploymentCampaign):
    """The collection "items" is sharded into two chunks; the others are on the primary shard."""

    WEIGHTS = {"move_primary": 2, "move_chunk": 3, "add_and_remove_shard": 1}

    def __init__(self, pg, workspace, generator):
        deployment = MongoDB.sharded(workspace)
        self.run_admin_command = deployment.client.admin.command
        self.run_admin_command("enableSharding", "store", primaryShard="shard0")
        self.run_admin_command("shardCollection", "store.items", key={"_id": 1})
        self.run_admin_command("split", "store.items", middle={"_id": ITEMS // 2})
        self.primary_shard = self.upper_chunk_shard = "shard0"
        super().__init__(pg, deployment, generator, uri=deployment.uri)

    @contextmanager
    def pause_syncs_randomly(self):
        with ExitStack() as stack:
            if self.generator.random() < 0.5:
                stack.enter_context(self.pause_syncs())
            self.write_changes()
            yield
            self.write_changes()

    @staticmethod
    def get_other_shard(shard):
        return "shard1" if shard == "shard0" else "shard0"

    def move_upper_chunk(self, shard):
        options = {"find": {"_id": ITEMS}, "to": shard, "_waitForDelete": True}
        self.run_admin_command("moveChunk", "store.items", **options)
        self.upper_chunk_shard = shard

    def move_primary(self):
        """MongoDB does not support writes to unsharded collections during movePrimary."""
        self.primary_shard = self.get_other_shard(self.primary_shard)
        with self.pause_syncs_randomly(), self.pause_writers():
            self.create_collection()
            self.run_admin_command("movePrimary", "store", to=self.primary_shard)

    def move_chunk(self):
        with self.pause_syncs_randomly():
            self.move_upper_chunk(self.get_other_shard(self.upper_chunk_shard))

    def add_and_remove_shard(self):
        shard = self.deployment.add_shard()
        self.move_upper_chunk(shard)
        with self.pause_writers():
            self.assert_convergence()
        with self.pause_syncs():
            self.write_changes()
            self.move_upper_chunk("shard0")
            self.deployment.remove_shard(shard).kill()


class SecondaryCampaign(DeploymentCampaign):
    """The syncs read from a secondary that has no vote, so that it can lag behind the majority."""

    WEIGHTS = {"delay_secondary": 3, "restore_files": 1, "restore_files_after_snapshot": 1}

    def __init__(self, pg, workspace, generator):
        self.workspace = workspace
        deployment = MongoDB.replica_set(workspace, size=2)
        self.primary = deployment.wait_for_primary()
        (self.secondary,) = (node for node in deployment.nodes if node is not self.primary)
        config = deployment.client.admin.command("replSetGetConfig")["config"]
        config["version"] += 1
        config["members"][deployment.nodes.index(self.secondary)].update(votes=0, priority=0)
        retry_until_success(lambda: deployment.client.admin.command("replSetReconfig", config))
        uri = f"{deployment.uri}&readPreference=secondary"
        super().__init__(pg, deployment, generator, uri=uri)

    def delay_secondary(self):
        with fail_point(self.secondary, "rsSyncApplyStop"):
            self.write_changes()
            self.create_collection()
            self.pg.execute_sql("SELECT mongo_cdc.resync('mirror')")
            with self.pause_writers():
                for name in self.sync_names:
                    with suppress(psycopg2.errors.QueryCanceled):
                        self.assert_tables_after_wait(name, "500ms")

    def restore_files(self, takes_snapshot=False):
        backup = self.workspace.create_directory("backup")
        with self.pause_writers():
            self.primary.client.admin.command("fsync", lock=True)
            shutil.copytree(self.primary.directory, backup, dirs_exist_ok=True)
            self.primary.client.admin.command("fsyncUnlock")
            saved_state = dict(self.model.accounts), dict(self.model.items)
        self.write_changes()
        with self.pause_writers():
            if takes_snapshot:
                self.pg.execute_sql("SELECT mongo_cdc.resync(name) FROM mongo_cdc.status")
            self.assert_convergence()
            self.deployment.kill()
            for node in self.deployment.nodes:
                shutil.rmtree(node.directory)
                shutil.copytree(backup, node.directory)
            shutil.rmtree(backup)
            self.deployment.start_stopped_nodes()
            self.model.accounts, self.model.items = saved_state
        self.write_changes()

    def restore_files_after_snapshot(self):
        """No change event is applied between the snapshot and the restore."""
        self.restore_files(takes_snapshot=True)


@pytest.mark.parametrize("campaign_class", [ShardedCampaign, SecondaryCampaign])
def test_wait_returns_only_when_tables_equal_model(new_postgres, workspace, campaign_class):
    seed = int(os.environ.get("SEED", 1))
    generator = random.Random(seed)
    # These faults take about ten times as long as those of the first campaign.
    kinds = schedule_faults(
        generator, campaign_class.WEIGHTS, int(os.environ.get("FAULTS", 0)) // 10
    )
    print(f"\nSEED={seed}, {len(kinds)} faults")
    campaign = campaign_class(new_postgres().connect(), workspace, generator)
    try:
        campaign.run_faults(kinds, seed)
    finally:
        campaign.deployment.kill()
