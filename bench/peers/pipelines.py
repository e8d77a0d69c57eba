"""The product and its peers, each replicating a collection of orders into the table "copy"."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Iterator

from pymongo.collection import Collection

from support import ROOT, get_private_megabytes
from support.workspace import Command, Server, run

from ..environment import Environment
from ..orders import ORDER_TYPES
from ..reference import format_columns

type Settings = dict[str, object]

# Flink's JDBC sink cannot write arrays. "sent" is the time of a write, for its latency.
COLUMN_TYPES = ORDER_TYPES | {"tags": "jsonb", "sent": "bigint"}
ROW_TIMEOUT = 900
POLL_INTERVAL = 0.005


class Product:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment

    def start(self) -> float:
        """Takes the snapshot, and returns the time at which it began."""
        started = time.perf_counter()
        self.environment.pg.execute_sql("SELECT mongo_cdc.sync_table('source', 'copy', 'bench')")
        self.environment.pg.execute_sql("SELECT mongo_cdc.wait('bench')")
        return started

    @contextmanager
    def suspend(self) -> Iterator[None]:
        self.environment.pause_sync()
        yield
        self.environment.pg.execute_sql("SELECT mongo_cdc.resume('bench')")

    def get_megabytes(self) -> float:
        """Returns the private memory of the launcher and all workers."""
        total = 0.0
        for pid in self.environment.pg.server.list_child_pids():
            with suppress(OSError):
                if "mongo_cdc " in Path(f"/proc/{pid}/cmdline").read_text():
                    total += get_private_megabytes(pid)
        return total

    def require_running(self) -> None:
        self.environment.pg.server.require_running()

    def stop(self) -> None:
        self.environment.drop_sync()


@cache
def build_class_path(name: str) -> str:
    """Resolves the libraries of the peer in directory `name` and compiles it."""
    source_directory = ROOT / "bench/peers" / name
    output_directory = ROOT / "build/peers" / name
    path_file = output_directory / "class_path"
    maven: Command = ["mvn", "--batch-mode", "--quiet", "--file", source_directory]
    run([*maven, "dependency:build-classpath", f"-Dmdep.outputFile={path_file}"])
    class_path = f"{output_directory}{os.pathsep}{path_file.read_text()}"
    options: Command = ["-Xlint:all,-path", "-Werror", "-cp", class_path, "-d", output_directory]
    run(["javac", *options, source_directory / "Peer.java"])
    return class_path


class Peer(Server):
    """A JVM. A backlog accumulates while it is suspended, so it is measured warm."""

    stop_signal = kill_signal = signal.SIGKILL
    directory_name: str
    tuned_settings: Settings
    tuned_java_options: list[str]

    def __init__(self, environment: Environment, collection: Collection, is_tuned: bool) -> None:
        super().__init__(environment.pg.server.workspace, self.directory_name)
        self.environment, self.collection, self.is_tuned = environment, collection, is_tuned
        self.jdbc_url = (
            f"jdbc:postgresql://127.0.0.1:{environment.pg.server.port}/{environment.pg.database}"
            f"?stringtype=unspecified&reWriteBatchedInserts={str(is_tuned).lower()}"
        )

    def build_arguments(self, settings: Settings) -> list[str]:
        raise NotImplementedError

    def build_command(self) -> Command:
        options = self.tuned_java_options if self.is_tuned else []
        arguments = self.build_arguments(self.tuned_settings if self.is_tuned else {})
        return ["java", *options, "-cp", build_class_path(self.directory_name), "Peer", *arguments]

    def start(self) -> float:  # type: ignore[override]
        """Returns the time of the first applied row, which excludes the start of the JVM."""
        pg = self.environment.pg
        pg.execute_sql(f"CREATE TABLE copy ({format_columns(COLUMN_TYPES)}, PRIMARY KEY (_id))")
        self.launch()
        return wait_for_row(self, "true")

    def get_megabytes(self) -> float:
        return get_private_megabytes(self.pid) if self.process else 0


type Pipeline = Product | Peer


def wait_for_row(pipeline: Pipeline, condition: str) -> float:
    """Returns the time at which "copy" has a row that meets the SQL `condition`."""
    deadline = time.perf_counter() + ROW_TIMEOUT
    while not pipeline.environment.pg.execute_sql(f"SELECT FROM copy WHERE {condition} LIMIT 1"):
        pipeline.require_running()
        if time.perf_counter() > deadline:
            raise TimeoutError(f"no row with {condition} after {ROW_TIMEOUT} s")
        time.sleep(POLL_INTERVAL)
    return time.perf_counter()


def select_settings(settings: Settings, prefix: str) -> Settings:
    return {
        name.removeprefix(prefix): value
        for name, value in settings.items()
        if name.startswith(prefix)
    }


class Flink(Peer):
    directory_name = "flink"
    # The heap holds the last version of each row, from which Flink derives its changelog.
    tuned_java_options = ["-XX:+UseParallelGC", "-Xmx2g"]
    tuned_settings = {
        "source.batch.size": 8192,
        "source.poll.max.batch.size": 8192,
        "source.poll.await.time.ms": 5,
        "source.scan.incremental.snapshot.enabled": "true",
        "sink.sink.buffer-flush.max-rows": 5000,
        "sink.sink.buffer-flush.interval": "20ms",
        "job.execution.buffer-timeout.interval": "5ms",
        "job.pipeline.object-reuse": "true",
        "job.table.exec.sink.upsert-materialize": "NONE",
    }
    TYPES = {"bigint": "BIGINT", "numeric": "DECIMAL(18, 2)", "timestamptz": "TIMESTAMP(3)"}

    def build_arguments(self, settings: Settings) -> list[str]:
        loopback = ("jobmanager.bind-host", "taskmanager.bind-host", "rest.bind-address")
        job: Settings = dict.fromkeys(loopback, "127.0.0.1") | {
            "parallelism.default": 1,
            "execution.checkpointing.interval": "10s",
            "execution.checkpointing.dir": f"file://{self.directory}",
            "restart-strategy.type": "none",
            "heartbeat.timeout": "1h",
            "table.local-time-zone": "UTC",
        }
        source: Settings = {
            "connector": "mongodb-cdc",
            "hosts": f"127.0.0.1:{self.environment.deployment.wait_for_primary().port}",
            "database": self.collection.database.name,
            "collection": self.collection.name,
        }
        sink: Settings = {
            "connector": "jdbc",
            "url": self.jdbc_url,
            "table-name": "copy",
            "username": "postgres",
            "password": "unused",
        }
        job |= select_settings(settings, "job.")
        return [
            *(f"SET {name}={value}" for name, value in job.items()),
            self.format_table("orders", source | select_settings(settings, "source.")),
            self.format_table("copy", sink | select_settings(settings, "sink.")),
            "INSERT INTO copy SELECT * FROM orders",
        ]

    def format_table(self, name: str, options: Settings) -> str:
        columns = format_columns(
            {f"`{column}`": self.TYPES.get(kind, "STRING") for column, kind in COLUMN_TYPES.items()}
        )
        option_list = ", ".join(f"'{option}' = '{value}'" for option, value in options.items())
        return (
            f"CREATE TABLE {name} ({columns}, PRIMARY KEY (_id) NOT ENFORCED) WITH ({option_list})"
        )


class Debezium(Peer):
    directory_name = "debezium"
    tuned_java_options = ["-XX:+UseParallelGC", "-Xmx512m"]
    tuned_settings = {
        "source.max.batch.size": 4096,
        "source.max.queue.size": 16384,
        "source.poll.interval.ms": 2,
        "source.snapshot.fetch.size": 4096,
        "source.query.fetch.size": 4096,
        "sink.batch.size": 4096,
    }

    def build_arguments(self, settings: Settings) -> list[str]:
        required: Settings = {
            "source.name": "bench",
            "source.topic.prefix": "bench",
            "source.connector.class": "io.debezium.connector.mongodb.MongoDbConnector",
            "source.offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
            "source.mongodb.connection.string": self.environment.uri,
            "source.collection.include.list": self.collection.full_name,
            "source.tombstones.on.delete": "false",
            "sink.connection.url": self.jdbc_url,
            "sink.connection.username": "postgres",
            "sink.connection.password": "unused",
            "sink.collection.name.format": "copy",
            "sink.insert.mode": "upsert",
            "sink.primary.key.mode": "record_key",
            "sink.delete.enabled": "true",
            # The rewritten batches of the JDBC driver must not contain a key twice.
            "sink.use.reduction.buffer": "true",
        }
        columns = {
            f"column.{name}": "INT64" if kind == "bigint" else "STRING"
            for name, kind in COLUMN_TYPES.items()
        }
        return [f"{name}={value}" for name, value in (required | columns | settings).items()]
