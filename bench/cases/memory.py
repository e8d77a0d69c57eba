"""Peak private memory of any one PostgreSQL process, at full size and at a tenth of it."""

from typing import Callable

from ..environment import Environment, Results
from ..reference import TYPES, assert_equal, assert_table_matches, format_id
from ..report import case
from .read import measure_read_rate

BASELINE = "a tenth of the documents"


def measure_on_new_backend(environment: Environment, work: Callable[[], object]) -> float:
    """Runs `work` on a new backend, which has no memory from earlier statements."""
    environment.reconnect()
    return environment.measure_peak_megabytes(work)


def measure_both_sizes(environment: Environment, megabytes: Callable[[int], float]) -> Results:
    return Results(
        megabytes(environment.sizes.documents), megabytes(environment.sizes.documents // 10)
    )


@case("Memory: snapshot, then an update of each", BASELINE, threshold=128, goal=64, unit="MB")
def sync_memory(environment: Environment) -> Results:
    def measure_megabytes(count: int) -> float:
        collection = environment.get_reference_collection(count)
        environment.create_foreign_table("source", collection)
        snapshot_peak = measure_on_new_backend(
            environment, lambda: environment.time_sync_table("source", "public.copy")
        )
        environment.pause_sync()
        collection.update_many({}, {"$inc": {"visits": 1}})
        streaming_peak = measure_on_new_backend(environment, environment.time_catch_up)
        assert_table_matches(environment.pg, "copy", collection)
        environment.drop_sync()
        return max(snapshot_peak, streaming_peak)

    return measure_both_sizes(environment, measure_megabytes)


@case("Memory: scan", BASELINE, threshold=128, goal=64, unit="MB")
def scan_memory(environment: Environment) -> Results:
    def measure_megabytes(count: int) -> float:
        environment.create_foreign_table("source", environment.get_reference_collection(count))
        return measure_on_new_backend(
            environment, lambda: measure_read_rate(environment, "source", TYPES, count)
        )

    return measure_both_sizes(environment, measure_megabytes)


@case("Memory: INSERT ... SELECT", BASELINE, threshold=128, goal=64, unit="MB")
def insert_memory(environment: Environment) -> Results:
    def measure_megabytes(count: int) -> float:
        collection = environment.generate_documents(environment.mongo.written, 0)
        environment.create_foreign_table("sink", collection)
        statement = (
            f"INSERT INTO sink (_id, n, name) SELECT {format_id('n')}, n,"
            " repeat(md5(n::text), 13)"
            f" FROM (SELECT generate_series(1, {count}) AS n) AS numbers"
        )
        value = measure_on_new_backend(environment, lambda: environment.pg.execute_sql(statement))
        assert_equal(collection.count_documents({}), count)
        return value

    return measure_both_sizes(environment, measure_megabytes)
