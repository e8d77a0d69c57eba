"""The latency of one table while a column of another table of its sync is widened."""

import itertools
import time
from decimal import Decimal
from typing import Callable, Iterator

from ..environment import Environment
from ..reference import assert_equal
from ..scaling import Sample, scaled_case

IDLE_SECONDS = 3
POLL_INTERVAL = 0.001
TIMEOUT_SECONDS = 900
BATCH_SIZE = 1000


def generate_items(environment: Environment, row_count: int) -> None:
    """Has MongoDB generate the documents, which is much faster than inserting them."""
    seed = environment.mongo.seed
    seed.insert_many({"_id": first} for first in range(0, row_count, BATCH_SIZE))
    end = {"$min": [{"$add": ["$_id", BATCH_SIZE]}, row_count]}
    seed.aggregate(
        [
            {"$project": {"key": {"$range": ["$_id", end]}}},
            {"$unwind": "$key"},
            {"$project": {"_id": "$key", "amount": "$key", "note": "x" * 100}},
            {"$out": "items"},
        ]
    )
    seed.drop()


@scaled_case("Widening a column", 500_000, "rows")
def widening(environment: Environment, row_count: int) -> Iterator[Sample]:
    pg, mongo = environment.pg, environment.mongo
    counters = itertools.count(1)
    pg.execute_sql(f"SET statement_timeout = '{TIMEOUT_SECONDS}s'")
    generate_items(environment, row_count)
    mongo.other.insert_one({"_id": 0, "counter": 0})
    environment.time_sync_database(mongo.name)
    environment.flush_to_disk()

    def measure_max_latency(is_finished: Callable[[], bool]) -> float:
        """Returns the most milliseconds from a write to "other" until its row is visible."""
        max_latency, deadline = 0.0, time.monotonic() + TIMEOUT_SECONDS
        while not max_latency or not is_finished():
            counter, start_time = next(counters), time.monotonic()
            mongo.other.update_one({"_id": 0}, {"$set": {"counter": counter}})
            while pg.fetch_value("SELECT counter FROM copies.other") != counter:
                if time.monotonic() > deadline:
                    break
                time.sleep(POLL_INTERVAL)
            if time.monotonic() > deadline:
                raise TimeoutError(f"no result after {TIMEOUT_SECONDS} s")
            max_latency = max(max_latency, time.monotonic() - start_time)
        return max_latency * 1000

    idle_end_time = time.monotonic() + IDLE_SECONDS
    idle_latency = measure_max_latency(lambda: time.monotonic() > idle_end_time)
    yield Sample("max latency of another table, idle", idle_latency, "ms")

    start_time = time.monotonic()
    mongo.items.update_one({"_id": 0}, {"$set": {"amount": 0.5}})
    latency = measure_max_latency(lambda: pg.fetch_value("SELECT consistent FROM mongo_cdc.status"))
    duration = time.monotonic() - start_time
    assert_equal(
        pg.execute_sql("SELECT count(amount), sum(amount), count(_extra) FROM copies.items"),
        [(row_count, sum(range(row_count)) + Decimal("0.5"), 0)],
    )
    yield Sample(
        "max latency of another table, widening",
        latency,
        "ms",
        baseline=idle_latency,
        baseline_name="idle",
    )
    yield Sample("time until consistent", duration)
