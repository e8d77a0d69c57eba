"""Runs each pipeline through the same workload, and reports each figure beside the product's."""

import statistics
import time
from collections import defaultdict
from functools import partial
from typing import Callable

from bson import ObjectId
from pymongo.collection import Collection

from ..cases.stream import get_p99, measure_row_latencies
from ..environment import Environment, Results, get_cpu_seconds
from ..orders import MIXED_WEIGHTS, load_orders, make_order_id, write_order_backlog
from ..reference import assert_equal, format_columns
from ..report import CASES, Case
from .pipelines import COLUMN_TYPES, Debezium, Flink, Pipeline, Product, wait_for_row

type Figures = dict[str, float]

PIPELINES: dict[str, Callable[[Environment, Collection], Pipeline]] = {
    "product": lambda environment, _: Product(environment),
    "Flink CDC, tuned": partial(Flink, is_tuned=True),
    "Debezium, tuned": partial(Debezium, is_tuned=True),
    "Flink CDC, default": partial(Flink, is_tuned=False),
    "Debezium, default": partial(Debezium, is_tuned=False),
}
MONGODB_CPU = "MongoDB's CPU for a mixed event"
UNITS = {
    "Mixed backlog": "/s",
    "Insert backlog": "/s",
    "Snapshot": "/s",
    "Write to visible row, p99": "ms",
    "Peak memory": "MiB",
    MONGODB_CPU: "µs",
}
# The threshold and the goal of the ratio to a peer.
LIMITS = {"/s": (3.0, 10.0), "ms": (0.33, 0.1), "MiB": (0.33, 0.1)}
BACKLOGS = {"Insert backlog": {"insert": 1}, "Mixed backlog": MIXED_WEIGHTS}
# Each peer has its own JSON for the dates in "history".
CHECKSUM = """SELECT count(*), sum(hashtextextended((_id, number, status, total::numeric(18, 2),
    created, updated, customer, shipping, items, tags, jsonb_array_length(history))::text, 0))
    FROM {} WHERE number IS NOT NULL"""


def wait_for_marker(pipeline: Pipeline, collection: Collection, key: ObjectId) -> float:
    """Returns the time at which the table has the document `key`, which is then deleted."""
    arrived = wait_for_row(pipeline, f"_id = '{key}'")
    collection.delete_one({"_id": key})
    return arrived


def insert_marker(collection: Collection) -> ObjectId:
    key = ObjectId(f"{time.time_ns():024x}")
    collection.insert_one({"_id": key})
    return key


def assert_table_complete(environment: Environment) -> None:
    actual, expected = (environment.pg.execute_sql(CHECKSUM.format(t)) for t in ("copy", "source"))
    assert_equal(actual, expected)


def measure_pipeline(
    environment: Environment, pipeline: Pipeline, collection: Collection
) -> Figures:
    sizes, mongod = environment.sizes, environment.deployment.wait_for_primary()
    samples: dict[str, list[float]] = defaultdict(list)

    def copy_collection() -> None:
        started = pipeline.start()
        finished = wait_for_row(pipeline, f"_id = '{make_order_id(sizes.documents - 1)}'")
        samples["Snapshot"].append(sizes.documents / (finished - started))
        wait_for_marker(pipeline, collection, insert_marker(collection))
        assert_table_complete(environment)

    def apply_backlog(name: str, seed: int) -> None:
        with pipeline.suspend():
            write_order_backlog(collection, sizes.events, BACKLOGS[name], seed)
            marker = insert_marker(collection)
            environment.flush_to_disk()
            cpu_seconds, started = get_cpu_seconds(mongod.pid), time.perf_counter()
        seconds = wait_for_marker(pipeline, collection, marker) - started
        samples[name].append(sizes.events / seconds)
        if name == "Mixed backlog":
            microseconds = (get_cpu_seconds(mongod.pid) - cpu_seconds) * 1e6
            samples[MONGODB_CPU].append(microseconds / sizes.events)
        wait_for_marker(pipeline, collection, insert_marker(collection))
        assert_table_complete(environment)

    def run_workload() -> None:
        copy_collection()
        for seed in range(sizes.runs):
            for name in BACKLOGS:
                apply_backlog(name, seed)
        latencies = measure_row_latencies(environment, collection, "copy")
        samples["Write to visible row, p99"].append(get_p99(latencies))

    environment.flush_to_disk()
    samples["Peak memory"].append(
        environment.measure_peak_megabytes(run_workload, pipeline.get_megabytes)
    )
    return {name: statistics.median(values) for name, values in samples.items()}


figures_by_pipeline: dict[str, Figures] = {}


def measure_pipelines(environment: Environment) -> None:
    pg, collection = environment.pg, environment.mongo.orders
    # JDBC needs TCP.
    pg.execute_sql("ALTER SYSTEM SET listen_addresses = '127.0.0.1'")
    pg.server.restart()
    environment.reconnect()
    columns = format_columns(COLUMN_TYPES | {"_id": "text OPTIONS (bson_type 'objectId')"})
    pg.create_foreign_table("source", columns, database=pg.database, collection=collection.name)

    for name, create_pipeline in PIPELINES.items():
        load_orders(collection, environment.sizes.documents)
        pipeline = create_pipeline(environment, collection)
        try:
            figures_by_pipeline[name] = measure_pipeline(environment, pipeline, collection)
        finally:
            pipeline.stop()
        pg.execute_sql("DROP TABLE IF EXISTS copy")


def register_case(work: str, peer: str) -> None:
    """The first case to run measures the figures of all cases."""

    def peer_comparison(environment: Environment) -> Results:
        if not figures_by_pipeline:
            measure_pipelines(environment)
        return Results(figures_by_pipeline["product"][work], figures_by_pipeline[peer][work])

    threshold, goal = LIMITS.get(UNITS[work], (None, None))
    CASES.append(Case(peer_comparison, work, peer, threshold, goal, UNITS[work]))


for work in UNITS:
    for peer in list(PIPELINES)[1:]:
        register_case(work, peer)
