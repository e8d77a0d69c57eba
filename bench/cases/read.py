"""Queries on foreign tables: scans, joins and cached lookups."""

import statistics
import time
from datetime import datetime, timedelta
from typing import Callable, Iterable

from ..environment import Environment, Measurement, Results
from ..reference import (
    MONGO_FDW_TYPES,
    TYPES,
    assert_equal,
    assert_table_matches,
    format_id,
)
from ..report import case

JOIN_KEYS = 10_000
# As in baseline_client.c, so that both request the same documents.
STRIDE = 15485863


def measure_read_rate(
    environment: Environment, source: str, names: Iterable[str], count: int
) -> float:
    """Every column must be converted: OFFSET 0 keeps the counting in PostgreSQL."""
    counts = ", ".join(f"count({name})" for name in names)
    started = time.perf_counter()
    (value_counts,) = environment.pg.execute_sql(
        f"SELECT {counts} FROM (SELECT * FROM {source} OFFSET 0) AS every_row"
    )
    seconds = time.perf_counter() - started
    assert_equal(set(value_counts), {count})
    return count / seconds


def repeat_for_median(measurement: Measurement) -> Measurement:
    """Wraps a measurement that is too short for a single sample to be reliable."""
    return lambda: statistics.median(measurement() for _ in range(9))


@case("Scan, all columns", "baseline cursor", threshold=0.9, goal=1.3)
def scan(environment: Environment) -> Results:
    collection, count = environment.get_reference_collection(), environment.sizes.documents
    environment.create_foreign_table("source", collection)
    environment.create_mongo_fdw_table(collection)
    assert_table_matches(environment.pg, "source", collection)
    return environment.compare_medians(
        lambda: measure_read_rate(environment, "source", TYPES, count),
        lambda: environment.run_baseline("scan", collection, count),
        lambda: measure_read_rate(environment, "peer", MONGO_FDW_TYPES, count),
    )


@case("Join of 10,000 local keys", "baseline $in of 5,000 keys", threshold=0.6, goal=0.9)
def join(environment: Environment) -> Results:
    collection, population = environment.get_reference_collection(), environment.sizes.documents
    count = min(JOIN_KEYS, population)
    environment.create_foreign_table("source", collection)
    environment.create_mongo_fdw_table(collection)
    environment.pg.execute_sql(
        f"CREATE TABLE keys AS SELECT {format_id('number')} AS key, number"
        f" FROM generate_series(0, {count - 1}::bigint) i, mod(i * {STRIDE}, {population}) number;"
        "ANALYZE keys"
    )
    assert_equal(
        environment.pg.fetch_value(
            "SELECT sum((n = number)::int) FROM keys JOIN source ON _id = key"
        ),
        count,
    )
    return environment.compare_medians(
        repeat_for_median(
            lambda: measure_read_rate(environment, "keys JOIN source ON _id = key", TYPES, count)
        ),
        repeat_for_median(
            lambda: environment.run_baseline("look-up", collection, count, population)
        ),
        lambda: measure_read_rate(
            environment, "keys JOIN peer ON _id = key::name", MONGO_FDW_TYPES, count
        ),
    )


@case("Cached lookup", "the same key uncached", threshold=20, goal=50)
def cached_lookup(environment: Environment) -> Results:
    """One statement per lookup, from PL/pgSQL, so that no client's round trip is counted."""
    collection = environment.get_reference_collection()
    environment.create_foreign_table("uncached", collection)
    environment.create_foreign_table("cached", collection, lookup_cache="partial")

    def measure_rate(table: str, count: int) -> float:
        return count / environment.time_statements(
            f"""DO $$ DECLARE key text := {format_id('7')}; document record; BEGIN
                FOR i IN 1..{count} LOOP
                    SELECT * INTO STRICT document FROM {table} WHERE _id = key;
                    ASSERT document.n = 7;
                END LOOP;
            END $$"""
        )

    events = environment.sizes.events
    return environment.compare_medians(
        lambda: measure_rate("cached", events), lambda: measure_rate("uncached", events // 20 + 1)
    )


@case("Documents examined for one day", "hand-written query", threshold=2, goal=1, unit="documents")
def indexed_range(environment: Environment) -> Results:
    """test_query_shapes.py applies the same threshold to every other query shape."""
    collection, start = environment.mongo.events, datetime(2025, 1, 1)
    collection.insert_many(
        {"_id": number, "at": start + timedelta(minutes=number)}
        for number in range(environment.sizes.events)
    )
    collection.create_index("at")
    environment.pg.create_foreign_table(
        "events", "_id integer, at timestamptz", database=environment.mongo.name
    )
    environment.pg.execute_sql("SET timezone = 'UTC'; SELECT FROM events LIMIT 1")

    def count_examined_documents(run_query: Callable[[], object]) -> float:
        environment.mongo.command("profile", 2)
        run_query()
        environment.mongo.command("profile", 0)
        entries = list(environment.mongo.system.profile.find({"ns": collection.full_name}))
        environment.mongo.system.profile.drop()
        return float(sum(entry.get("docsExamined", 0) for entry in entries))

    day = {"$gte": start + timedelta(days=1), "$lt": start + timedelta(days=2)}
    query = "SELECT * FROM events WHERE at::date = '2025-01-02'"
    return Results(
        count_examined_documents(lambda: environment.pg.execute_sql(query)),
        count_examined_documents(lambda: list(collection.find({"at": day}))),
    )
