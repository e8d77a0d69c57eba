"""Other loads on a sync: a hot key, mixed writes, indexes, many collections, a slow network."""

import os
import statistics
import time
from typing import Any, Callable, Iterator

from pymongo import DeleteOne, InsertOne, UpdateOne
from pymongo.collection import Collection

from support import Proxy
from support.workspace import run

from ..cases.stream import create_paused_sync, measure_row_latencies
from ..environment import Environment, get_cpu_seconds
from ..reference import assert_equal, assert_table_matches, format_id
from ..scaling import Sample, measure_sample, scaled_case

IDLE_SECONDS = 10


def measure_backlog(
    environment: Environment, items: Collection, events: int, write: Callable[[], object]
) -> Sample:
    start_time = environment.get_next_cluster_time()
    write()
    baseline_seconds = events / environment.run_baseline(
        "watch-with-lookup", items, events, start_time
    )
    sample = measure_sample(
        environment, "backlog", environment.time_catch_up, baseline_seconds, "updateLookup"
    )
    assert_table_matches(environment.pg, "copy", items)
    return sample


@scaled_case("One hot key", 5_000, "updates")
def hot_key(environment: Environment, events: int) -> Iterator[Sample]:
    items = environment.generate_documents(environment.mongo.items, 1000)
    create_paused_sync(environment, items)
    yield measure_backlog(
        environment, items, events, lambda: environment.run_baseline("update", items, events, 1)
    )


@scaled_case("Inserts, updates and deletes", 1_500, "of each")
def mixed_writes(environment: Environment, count: int) -> Iterator[Sample]:
    items = environment.generate_documents(environment.mongo.items, 3 * count)
    documents = list(items.find())
    items.delete_many({"n": {"$mod": [3, 0]}})
    create_paused_sync(environment, items)

    def write(document: dict[str, Any]) -> object:
        key = {"_id": document["_id"]}
        choices = InsertOne(document), UpdateOne(key, {"$inc": {"visits": 1}}), DeleteOne(key)
        return choices[document["n"] % 3]

    def write_all() -> None:
        for first in range(0, len(documents), 150):
            items.bulk_write(list(map(write, documents[first : first + 150])), ordered=False)

    yield measure_backlog(environment, items, len(documents), write_all)


@scaled_case("Target with five indexes", 5_000, "updates")
def indexed_target(environment: Environment, events: int) -> Iterator[Sample]:
    items = environment.generate_documents(environment.mongo.items, events)
    create_paused_sync(environment, items)
    for index in ("(visits)", "(email)", "(created, n)", "USING gin (tags)"):
        environment.pg.execute_sql(f"CREATE INDEX ON copy {index}")
    yield measure_backlog(
        environment,
        items,
        events,
        lambda: environment.run_baseline("update", items, events, events),
    )


@scaled_case("20 ms of network delay", 10_000, "documents")
def slow_network(environment: Environment, count: int) -> Iterator[Sample]:
    pg, items = environment.pg, environment.generate_documents(environment.mongo.items, count)
    environment.create_foreign_table("source", items)
    environment.create_foreign_table("sink", environment.mongo.written)
    keys = count // 10
    pg.execute_sql(
        f"CREATE TABLE keys AS SELECT {format_id('n * 10')} k FROM generate_series(0, {keys - 1}) n"
    )
    pg.execute_sql("ANALYZE keys")
    with Proxy(environment.deployment.wait_for_primary().port, delay=0.02) as proxy:
        environment.uri = proxy.uri
        pg.execute_sql(
            "ALTER SERVER mongo OPTIONS (SET uri %s); SELECT FROM source LIMIT 1", proxy.uri
        )
        analyze = "EXPLAIN (ANALYZE, TIMING off) SELECT * FROM"

        baseline_seconds = count / environment.run_baseline("scan", items, count)
        yield measure_sample(
            environment,
            "scan",
            lambda: environment.time_statements(f"{analyze} source"),
            baseline_seconds,
            "baseline cursor",
        )
        baseline_seconds = keys / environment.run_baseline("look-up", items, keys, count)
        join = f"{analyze} keys JOIN source ON _id = k"
        yield measure_sample(
            environment,
            "join of a tenth",
            lambda: environment.time_statements(join),
            baseline_seconds,
            "baseline $in",
        )
        yield measure_sample(
            environment, "snapshot", lambda: environment.time_sync_table("source", "public.copy")
        )
        environment.pause_sync()
        yield measure_backlog(
            environment,
            items,
            count,
            lambda: environment.run_baseline("update", items, count, count),
        )
        baseline_seconds = count / environment.run_baseline(
            "insert", environment.mongo.baseline, count
        )
        insert = "INSERT INTO sink TABLE copy"
        yield measure_sample(
            environment,
            "INSERT ... SELECT",
            lambda: environment.time_statements(insert),
            baseline_seconds,
            "baseline bulk",
        )
        assert_table_matches(pg, "copy", environment.mongo.written)


def measure_idle_cost(environment: Environment) -> Iterator[Sample]:
    environment.pg.execute_sql("VACUUM ANALYZE")
    pid, position = environment.pg.execute_sql(
        "SELECT pid, pg_current_wal_insert_lsn() FROM mongo_cdc.status"
    )[0]
    before = get_cpu_seconds(pid)
    time.sleep(IDLE_SECONDS)
    wal = environment.pg.fetch_value("SELECT (pg_current_wal_insert_lsn() - %s)::float8", position)
    yield Sample(f"CPU in {IDLE_SECONDS} idle seconds", get_cpu_seconds(pid) - before)
    yield Sample(f"WAL in {IDLE_SECONDS} idle seconds", wal / 1024, "kB")


@scaled_case("Many small collections", 50, "collections")
def many_collections(environment: Environment, count: int) -> Iterator[Sample]:
    pg, database = environment.pg, environment.get_small_collections(count)
    busy = environment.generate_documents(database.busy, 0)
    run(environment.build_baseline_command("insert-paced", busy, 1))
    statement = f"IMPORT FOREIGN SCHEMA {database.name} FROM SERVER mongo INTO public"
    yield measure_sample(environment, "IMPORT", lambda: environment.time_statements(statement))
    yield measure_sample(
        environment, "snapshot", lambda: environment.time_sync_database(database.name)
    )

    environment.pause_sync()
    names = [f"small_{number}" for number in range(count)]
    for name in names:
        database[name].update_many({}, {"$set": {"visits": os.getpid(), "score": time.time()}})
    yield measure_sample(environment, "update backlog", environment.time_catch_up)
    for name in names:
        assert_equal(
            pg.fetch_value(f"SELECT count(*) FROM copies.{name} WHERE visits = %s", os.getpid()),
            100,
        )

    environment.pg.execute_sql("SELECT mongo_cdc.wait('bench')")
    delay = statistics.median(measure_row_latencies(environment, busy, "copies.busy"))
    yield Sample("latency of one busy table, p50", delay, "ms")
    yield from measure_idle_cost(environment)
