"""Change stream throughput on backlogs, and the latency from a write to its row."""

import itertools
import statistics
import subprocess
import time
from typing import Callable, Iterable

from pymongo.collection import Collection

from support import Session

from ..environment import Environment, Results
from ..orders import MIXED_WEIGHTS, NESTED_WEIGHTS, ORDER_TYPES, load_orders, write_order_backlog
from ..reference import assert_equal, assert_table_matches, format_columns
from ..report import case

POLL_INTERVAL = 0.0002


def measure_backlog(
    environment: Environment,
    collection: Collection,
    write: Callable[[], int],
    job: str,
    check_table: Callable[[Session, str, Collection], None] = assert_table_matches,
) -> Results:
    """Product and baseline read the events that `write` creates; it returns their start time."""
    events = environment.sizes.events
    start_time = 0

    def create_backlog() -> None:
        nonlocal start_time
        start_time = write()

    def measure_product() -> float:
        rate = events / environment.time_catch_up()
        environment.pause_sync()
        check_table(environment.pg, "copy", collection)
        return rate

    return environment.compare_medians(
        measure_product,
        lambda: environment.run_baseline(job, collection, events, start_time),
        None,
        create_backlog,
    )


def create_paused_sync(environment: Environment, collection: Collection, **options: str) -> None:
    environment.create_foreign_table("source", collection, **options)
    environment.time_sync_table("source", "public.copy")
    environment.pause_sync()


def measure_update_backlog(environment: Environment, job: str, **options: str) -> Results:
    collection = environment.get_reference_collection()
    create_paused_sync(environment, collection, **options)

    def update() -> int:
        start_time = environment.get_next_cluster_time()
        environment.run_baseline(
            job, collection, environment.sizes.events, environment.sizes.documents
        )
        return start_time

    return measure_backlog(environment, collection, update, "watch-with-lookup")


@case("Update backlog", "baseline client, updateLookup", threshold=3.5, goal=6)
def update_backlog(environment: Environment) -> Results:
    return measure_update_backlog(environment, "update")


@case("Update backlog, nested field", "baseline client, updateLookup", threshold=3, goal=5)
def nested_backlog(environment: Environment) -> Results:
    return measure_update_backlog(environment, "update-nested")


def assert_table_equals_source(pg: Session, table: str, collection: Collection) -> None:
    """Compares every row of `table` with the foreign table "source", which reads `collection`."""
    checksum = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {} t"
    rows = pg.execute_sql(checksum.format(table))
    assert_equal(rows, pg.execute_sql(checksum.format("source")))
    assert_equal(rows[0][0], collection.count_documents({}))


def measure_order_backlog(environment: Environment, weights: dict[str, int]) -> Results:
    collection = environment.mongo.orders
    load_orders(collection, environment.sizes.documents)
    columns = format_columns(ORDER_TYPES | {"_id": "text OPTIONS (bson_type 'objectId')"})
    environment.pg.create_foreign_table(
        "source", columns, database=collection.database.name, collection=collection.name
    )
    environment.time_sync_table("source", "public.copy")
    environment.pause_sync()
    seeds = itertools.count()

    def write() -> int:
        start_time = environment.get_next_cluster_time()
        write_order_backlog(collection, environment.sizes.events, weights, next(seeds))
        return start_time

    return measure_backlog(
        environment, collection, write, "watch-with-lookup", assert_table_equals_source
    )


@case("Mixed backlog, orders", "baseline client, updateLookup", threshold=3, goal=5)
def mixed_backlog(environment: Environment) -> Results:
    return measure_order_backlog(environment, MIXED_WEIGHTS)


@case("Nested and array updates, orders", "baseline client, updateLookup", threshold=3, goal=5)
def array_backlog(environment: Environment) -> Results:
    return measure_order_backlog(environment, NESTED_WEIGHTS)


@case("Insert backlog", "baseline client", threshold=1.5, goal=2.5)
def insert_backlog(environment: Environment) -> Results:
    collection = environment.mongo.inserted

    def insert() -> int:
        environment.drop_sync()
        create_paused_sync(environment, environment.generate_documents(collection, 0))
        start_time = environment.get_next_cluster_time()
        environment.run_baseline("insert", collection, environment.sizes.events)
        return start_time

    return measure_backlog(environment, collection, insert, "watch")


def measure_latencies(
    environment: Environment, collection: Collection, poll_arrivals: Callable[[], Iterable[int]]
) -> list[float]:
    """Returns the milliseconds from each write until `poll_arrivals` yields its send time."""
    count = min(max(environment.sizes.events // 40, 500), 5000)
    first = collection.count_documents({})
    latencies: list[float] = []
    environment.flush_to_disk()
    deadline = time.monotonic() + 120
    command = environment.build_baseline_command("insert-paced", collection, count, first)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL):
        while len(latencies) < count and time.monotonic() < deadline:
            latencies += [(time.monotonic() * 1e6 - sent) / 1000 for sent in poll_arrivals()]
    assert_equal(len(latencies), count)
    return latencies


def measure_row_latencies(
    environment: Environment, collection: Collection, table: str
) -> list[float]:
    """Polls `table` from a client, so each latency includes up to one poll interval."""
    last = environment.pg.fetch_value(f"SELECT coalesce(max(_id), '') FROM {table}")
    environment.pg.execute_sql(
        "SET enable_seqscan = off; DEALLOCATE ALL;"
        f"PREPARE poll(text) AS SELECT _id, sent FROM {table} WHERE _id > $1 ORDER BY _id"
    )

    def poll_arrivals() -> list[int]:
        nonlocal last
        time.sleep(POLL_INTERVAL)
        rows = environment.pg.execute_sql("EXECUTE poll(%s)", last)
        last = rows[-1][0] if rows else last
        return [sent for _, sent in rows]

    return measure_latencies(environment, collection, poll_arrivals)


def get_p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100)[-1]


@case("Write to visible row, p99", "event at a Python client", threshold=2, goal=1.2, unit="ms")
def latency(environment: Environment) -> Results:
    collection = environment.generate_documents(environment.mongo.live, 0)
    environment.create_foreign_table("source", collection)
    environment.pg.execute_sql("ALTER FOREIGN TABLE source ADD sent bigint")
    environment.time_sync_table("source", "public.copy")
    environment.pause_sync()

    def measure_product() -> float:
        environment.time_catch_up()
        value = get_p99(measure_row_latencies(environment, collection, "copy"))
        environment.pause_sync()
        assert_table_matches(environment.pg, "copy", collection)
        return value

    def measure_baseline() -> float:
        with collection.watch() as events:
            return get_p99(
                measure_latencies(
                    environment, collection, lambda: [next(events)["fullDocument"]["sent"]]
                )
            )

    return environment.compare_medians(measure_product, measure_baseline)
