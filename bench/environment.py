"""The environment of a benchmark case: both databases, input sizes, baseline client and timers."""

import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

from pymongo.collection import Collection
from pymongo.database import Database

from support import ROOT, MongoDB, Session, get_private_megabytes, wait_until
from support.workspace import run

from .reference import MONGO_FDW_TYPES, TYPES, assert_equal, format_columns

Measurement = Callable[[], float]
SAMPLE_INTERVAL = 0.02


@dataclass
class Sizes:
    documents: int
    events: int
    runs: int


@dataclass
class Results:
    product: float
    baseline: float
    mongo_fdw: float | None = None


def get_cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Environment:
    """`pg` and `mongo` are empty databases that only one case uses."""

    def __init__(self, deployment: MongoDB, pg: Session, sizes: Sizes) -> None:
        self.deployment, self.pg, self.sizes = deployment, pg, sizes
        self.mongo = deployment.client[pg.database]
        self.uri = deployment.uri
        self.reconnect()
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri)
        self.has_mongo_fdw = bool(
            pg.execute_sql("SELECT FROM pg_available_extensions WHERE name = 'mongo_fdw'")
        )

    def reconnect(self) -> None:
        """Starts a new backend, with a statement_timeout that fails a case that hangs."""
        self.pg.close()
        self.pg.execute_sql(f"SET statement_timeout = '{20 + self.sizes.documents // 10_000}s'")

    def compare_medians(
        self,
        product: Measurement,
        baseline: Measurement,
        mongo_fdw: Measurement | None = None,
        before: Callable[[], object] = lambda: None,
    ) -> Results:
        """Returns the median of each measurement. Their order is reversed in every second run."""
        measurements = [product, baseline] + (
            [mongo_fdw] if mongo_fdw and self.has_mongo_fdw else []
        )
        samples: list[tuple[Measurement, list[float]]] = [
            (measurement, []) for measurement in measurements
        ]
        for number in range(self.sizes.runs):
            before()
            for measurement, values in samples[:: -1 if number % 2 else 1]:
                values.append(measurement())
        return Results(*(statistics.median(values) for _, values in samples))

    def flush_to_disk(self) -> None:
        """Flushes earlier writes, so that the next measurement does not include their cost."""
        self.pg.execute_sql("CHECKPOINT")
        self.deployment.client.admin.command("fsync")

    def time_statements(self, *statements: str) -> float:
        self.flush_to_disk()
        started = time.perf_counter()
        for statement in statements:
            self.pg.execute_sql(statement)
        return time.perf_counter() - started

    def get_largest_process_megabytes(self) -> float:
        return max(map(get_private_megabytes, self.pg.server.list_child_pids()))

    def measure_peak_megabytes(
        self, work: Callable[[], object], get_megabytes: Callable[[], float] | None = None
    ) -> float:
        """Returns the peak memory while `work` runs, by default of any one PostgreSQL process."""
        finished = threading.Event()

        def sample_memory() -> float:
            while True:
                peaks.append((get_megabytes or self.get_largest_process_megabytes)())
                if finished.wait(SAMPLE_INTERVAL):
                    return max(peaks)

        peaks: list[float] = []
        with ThreadPoolExecutor() as threads:
            sampler = threads.submit(sample_memory)
            try:
                work()
            finally:
                finished.set()
            return sampler.result()

    def prepare_copy_baseline(self, table: str) -> Measurement:
        """Exports `table`, and returns a function that times COPY into a table with its key."""
        file = self.pg.server.directory / "rows.copy"
        count = self.pg.fetch_value(f"SELECT count(*) FROM {table}")
        self.pg.execute_sql(f"COPY {table} TO '{file}' (FORMAT binary)")
        self.pg.execute_sql(
            f"DROP TABLE IF EXISTS loaded; CREATE TABLE loaded (LIKE {table}, PRIMARY KEY (_id))"
        )

        def time_load() -> float:
            seconds = self.time_statements(f"COPY loaded FROM '{file}' (FORMAT binary)")
            assert_equal(self.pg.fetch_value("SELECT count(*) FROM loaded"), count)
            self.pg.execute_sql("TRUNCATE loaded")
            return seconds

        return time_load

    def get_next_cluster_time(self) -> int:
        """Returns it as seconds << 32 | increment, which the baseline job "watch" takes."""
        now = self.mongo.command("ping")["operationTime"]
        return int(now.time << 32 | now.inc) + 1

    def build_baseline_command(
        self, job: str, collection: Collection, count: int, argument: int = 0
    ) -> list[str]:
        program = ROOT / "build/baseline_client"
        arguments = [
            program,
            self.uri,
            collection.database.name,
            collection.name,
            job,
            count,
            argument,
        ]
        return list(map(str, arguments))

    def run_baseline(
        self, job: str, collection: Collection, count: int, argument: int = 0
    ) -> float:
        """Returns documents per second for `job`, which is defined in baseline_client.c."""
        self.flush_to_disk()
        return count / float(run(self.build_baseline_command(job, collection, count, argument)))

    def generate_documents(self, collection: Collection, count: int) -> Collection:
        """Replaces the contents of `collection` with `count` reference documents."""
        collection.drop()
        collection.database.create_collection(collection.name)
        if count:
            self.run_baseline("insert", collection, count)
        return collection

    def get_reference_collection(self, count: int | None = None) -> Collection:
        """Returns a collection of reference documents that is generated once for all cases."""
        count = count or self.sizes.documents
        collection = self.deployment.client.reference[f"documents_{count}"]
        return collection if collection.find_one() else self.generate_documents(collection, count)

    def get_small_collections(self, count: int) -> Database:
        """Returns a database of `count` collections of 100 documents, shared by all cases."""
        database = self.deployment.client[f"collections_{count}"]
        if not database.list_collection_names():
            documents = list(self.get_reference_collection(100).find())
            for number in range(count):
                database[f"small_{number}"].insert_many(documents)
        return database

    def create_foreign_table(self, name: str, collection: Collection, **options: Any) -> None:
        self.pg.execute_sql(f"DROP FOREIGN TABLE IF EXISTS {name}")
        column_definitions = format_columns(TYPES | {"_id": "text OPTIONS (bson_type 'objectId')"})
        namespace = {"database": collection.database.name, "collection": collection.name}
        self.pg.create_foreign_table(name, column_definitions, **namespace, **options)

    def create_mongo_fdw_table(self, collection: Collection) -> None:
        """Creates the table "peer", where mongo_fdw is installed."""
        if self.has_mongo_fdw:
            self.pg.execute_sql(
                "CREATE EXTENSION mongo_fdw; CREATE SERVER peer FOREIGN DATA WRAPPER mongo_fdw"
                f" OPTIONS (address '127.0.0.1', port '{self.deployment.wait_for_primary().port}');"
                "CREATE USER MAPPING FOR CURRENT_USER SERVER peer"
            )
            namespace = {"database": collection.database.name, "collection": collection.name}
            self.pg.create_foreign_table(
                "peer", format_columns(MONGO_FDW_TYPES), "peer", **namespace
            )

    def time_sync_table(self, source: str, target: str, options: str = "{}") -> float:
        """Returns the seconds until a new sync, named "bench", has caught up."""
        return self.time_statements(
            f"SELECT mongo_cdc.sync_table('{source}', '{target}', 'bench', '{options}')",
            "SELECT mongo_cdc.wait('bench')",
        )

    def time_sync_database(self, database: str) -> float:
        """Like time_sync_table, for all of `database` into the schema "copies"."""
        return self.time_statements(
            f"SELECT mongo_cdc.sync_database('mongo', '{database}', 'copies', name => 'bench')",
            "SELECT mongo_cdc.wait('bench')",
        )

    def pause_sync(self) -> None:
        self.pg.execute_sql("SELECT mongo_cdc.pause('bench')")
        wait_until(lambda: self.pg.fetch_value("SELECT pid IS NULL FROM mongo_cdc.status"))

    def time_catch_up(self) -> float:
        """Resumes the sync, and returns the seconds until it has caught up."""
        return self.time_statements(
            "SELECT mongo_cdc.resume('bench')", "SELECT mongo_cdc.wait('bench')"
        )

    def drop_sync(self) -> None:
        """Drops the sync, if there is one, and the tables that it created."""
        self.pg.execute_sql("SELECT mongo_cdc.drop_sync(name) FROM mongo_cdc.status")
        self.pg.execute_sql("DROP TABLE IF EXISTS copy; DROP SCHEMA IF EXISTS copies CASCADE")
