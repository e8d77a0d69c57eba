"""One document with a long array, in a child table: 1,000 to 100,000 elements."""

from typing import Any, Iterator

from ..environment import Environment
from ..reference import assert_equal
from ..scaling import Sample, measure_sample, scaled_case

COLUMNS = """_id integer, item_index integer OPTIONS (metadata 'array_index'),
    sku text OPTIONS (field 'items.sku'), n bigint OPTIONS (field 'items.n'),
    extra jsonb OPTIONS (metadata 'extra')"""


def measure_array(environment: Environment, count: int) -> Iterator[Sample]:
    pg, orders = environment.pg, environment.mongo.orders
    orders.insert_one({"_id": 1, "items": [{"sku": f"SKU-{n}", "n": n} for n in range(count)]})
    pg.create_foreign_table(
        "items", COLUMNS, database=environment.mongo.name, collection="orders", unwind_paths="items"
    )
    scan = "EXPLAIN (ANALYZE, TIMING off) TABLE items"
    yield measure_sample(environment, "scan", lambda: environment.time_statements(scan))
    yield measure_sample(
        environment, "snapshot", lambda: environment.time_sync_table("items", "public.copy")
    )

    updates: dict[str, dict[str, Any]] = {
        "append one element": {"$push": {"items": {"sku": "last", "n": count}}},
        "shift all elements": {"$pop": {"items": -1}},
    }
    for work, update in updates.items():
        environment.pause_sync()
        orders.update_one({"_id": 1}, update)
        yield measure_sample(environment, work, environment.time_catch_up)
    assert_equal(pg.execute_sql("SELECT count(*) FROM copy WHERE n = item_index + 1"), [(count,)])


scaled_case("Child table, one array", 1_000, "elements", "array")(measure_array)
scaled_case("Child table, one long array", 10_000, "elements", "long_array")(measure_array)
