"""MongoDB's CPU time for a backlog, and backlogs for a user who cannot read the oplog."""

from typing import Callable

from pymongo.collection import Collection

from ..environment import Environment, Results, get_cpu_seconds
from ..reference import assert_table_matches
from ..report import case
from .stream import create_paused_sync, measure_update_backlog


def measure_mongodb_cpu_seconds(environment: Environment, work: Callable[[], object]) -> float:
    pid = environment.deployment.wait_for_primary().pid
    environment.flush_to_disk()
    seconds_before = get_cpu_seconds(pid)
    work()
    return get_cpu_seconds(pid) - seconds_before


def measure_backlog_cpu(environment: Environment, collection: Collection, job: str) -> Results:
    """The baseline client's `job` writes the backlog."""
    events = environment.sizes.events
    start_time = 0

    def create_backlog() -> None:
        nonlocal start_time
        environment.drop_sync()
        if job == "insert":
            environment.generate_documents(collection, 0)
        create_paused_sync(environment, collection)
        start_time = environment.get_next_cluster_time()
        argument = 0 if job == "insert" else environment.sizes.documents
        environment.run_baseline(job, collection, events, argument)

    def measure_product() -> float:
        seconds = measure_mongodb_cpu_seconds(environment, environment.time_catch_up)
        environment.pause_sync()
        assert_table_matches(environment.pg, "copy", collection)
        return seconds

    def measure_baseline() -> float:
        return measure_mongodb_cpu_seconds(
            environment, lambda: environment.run_baseline("watch", collection, events, start_time)
        )

    return environment.compare_medians(measure_product, measure_baseline, None, create_backlog)


@case("MongoDB CPU time, insert backlog", "baseline client", threshold=0.3, goal=0.1, unit="s")
def insert_backlog_cpu(environment: Environment) -> Results:
    return measure_backlog_cpu(environment, environment.mongo.inserted, "insert")


@case("MongoDB CPU time, update backlog", "baseline client", threshold=0.3, goal=0.1, unit="s")
def update_backlog_cpu(environment: Environment) -> Results:
    return measure_backlog_cpu(environment, environment.get_reference_collection(), "update")


@case("Update backlog, read role only", "baseline client, updateLookup", threshold=2, goal=3)
def change_stream_backlog(environment: Environment) -> Results:
    return measure_update_backlog(environment, "update", capture_method="change_stream")


@case("Nested update backlog, read role only", "baseline client, updateLookup", threshold=2, goal=3)
def nested_change_stream_backlog(environment: Environment) -> Results:
    return measure_update_backlog(environment, "update-nested", capture_method="change_stream")
