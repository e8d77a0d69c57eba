"""Documents of other shapes, with inferred columns: scan, snapshot, backlog and INSERT."""

import hashlib
from functools import cache, partial, reduce
from typing import Any, Callable, Iterator

from bson import Binary, json_util

from support import SHARED_DATA

from ..environment import Environment
from ..reference import assert_equal
from ..scaling import Sample, measure_sample, scaled_case

Shape = Callable[[int], dict[str, Any]]


def hash_number(n: int) -> bytes:
    return hashlib.md5(b"%d" % n).digest()


def build_wide_document(n: int) -> dict[str, Any]:
    """With _id, n and _extra, these fill the default limit of 300 columns."""
    values = (n, n + 0.5, f"value {n}", n % 2 == 0)
    return {f"f{i}": values[i % 4] for i in range(297)}


def build_nested_document(n: int) -> dict[str, Any]:
    return reduce(lambda inner, depth: {"depth": depth, "in": [inner]}, range(40), {"leaf": [n]})


@cache
def load_sample_file(name: str) -> list[dict[str, Any]]:
    with (SHARED_DATA / "collections" / f"{name}.json").open() as lines:
        return list(map(json_util.loads, lines))


def get_sample_document(name: str, n: int) -> dict[str, Any]:
    return load_sample_file(name)[n % len(load_sample_file(name))] | {"_id": n}


SHAPES: dict[str, tuple[str, int, Shape]] = {
    "tiny": ("Tiny documents", 20_000, lambda n: {}),
    "many_fields": ("300 fields", 2_000, build_wide_document),
    "nested": ("80 levels deep", 2_000, build_nested_document),
    "megabyte": ("1 MB each", 20, lambda n: {"text": hash_number(n).hex() * 32_768}),
    "largest": ("15 MB each", 2, lambda n: {"text": hash_number(n).hex() * 15 * 32_768}),
    "non_ascii": ("Non-ASCII text", 5_000, lambda n: {"text": f"Größe 価格 цена 🙂 {n} " * 20}),
    "string_keys": ("String keys", 5_000, lambda n: {"_id": f"user/{hash_number(n).hex()}"}),
    "uuid_keys": ("UUID keys", 5_000, lambda n: {"_id": Binary(hash_number(n), 4)}),
    "compound_keys": ("Compound keys", 5_000, lambda n: {"_id": {"shop": f"s{n % 97}", "at": n}}),
}
SHAPES |= {
    file.stem.replace("-", "_"): (
        f"{file.name}, multiplied",
        3_000,
        partial(get_sample_document, file.stem),
    )
    for file in sorted(SHARED_DATA.glob("collections/*.json"))
}


def measure_shape(environment: Environment, count: int, shape: Shape) -> Iterator[Sample]:
    pg, items, total = environment.pg, environment.mongo.items, sum(range(count))
    items.insert_many({"_id": n} | shape(n) | {"n": n} for n in range(count))
    pg.execute_sql(f"IMPORT FOREIGN SCHEMA {environment.mongo.name} FROM SERVER mongo INTO public")

    baseline_seconds = count / environment.run_baseline("scan", items, count)
    scan = "EXPLAIN (ANALYZE, TIMING off) TABLE items"
    yield measure_sample(
        environment,
        "scan",
        lambda: environment.time_statements(scan),
        baseline_seconds,
        "baseline cursor",
    )
    assert_equal(
        pg.execute_sql("SELECT count(*), sum(n) FROM (TABLE items OFFSET 0) t"), [(count, total)]
    )

    sample = measure_sample(
        environment, "snapshot", lambda: environment.time_sync_database(environment.mongo.name)
    )
    sample.baseline, sample.baseline_name = (
        environment.prepare_copy_baseline("copies.items")(),
        "COPY BINARY",
    )
    yield sample

    environment.pause_sync()
    start_time = environment.get_next_cluster_time()
    items.update_many({}, {"$inc": {"n": 1}})
    baseline_seconds = count / environment.run_baseline(
        "watch-with-lookup", items, count, start_time
    )
    yield measure_sample(
        environment, "update backlog", environment.time_catch_up, baseline_seconds, "updateLookup"
    )
    assert_equal(
        pg.execute_sql("SELECT count(*), sum(n) FROM copies.items"), [(count, total + count)]
    )
    assert_equal(pg.execute_sql("SELECT * FROM mongo_cdc.verify('bench') LIMIT 3"), [])

    pg.execute_sql("CREATE TABLE rows AS TABLE items")
    # Stop the worker and start a new backend: malloc retains the memory of earlier reads.
    environment.pause_sync()
    environment.reconnect()
    pg.execute_sql("SELECT FROM items LIMIT 1")
    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (SET collection 'back')")
    baseline_seconds = count / environment.run_baseline(
        "copy-items", environment.mongo.baseline, count
    )
    insert = "INSERT INTO items TABLE rows"
    yield measure_sample(
        environment,
        "INSERT ... SELECT",
        lambda: environment.time_statements(insert),
        baseline_seconds,
        "baseline bulk",
    )
    assert_equal(environment.mongo.back.count_documents({}), count)


def register_shape(name: str, title: str, size: int, shape: Shape) -> None:
    scaled_case(title, size, "documents", name)(
        lambda environment, count: measure_shape(environment, count, shape)
    )


for name, description in SHAPES.items():
    register_shape(name, *description)
