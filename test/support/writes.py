"""Markers and helpers for tests of writes to MongoDB."""

import pytest

from .mongodb import MongoDB, fail_point
from .postgresql import Session

on_replica_set_and_standalone = pytest.mark.on("replica_set", "standalone")

# Expected rows after inserting (1, 'a'), (2, 'b') and (3, 'c'), deleting row 1, setting the value
# of row 2 to NULL, and changing the key of row 3 to 30.
each_delete_strategy = pytest.mark.parametrize(
    "strategy, expected_rows",
    [
        ("CHANGELOG_STANDARD", [(2, None), (30, "c")]),
        ("IGNORE_DELETE", [(1, "a"), (2, None), (30, "c")]),
        ("PARTIAL_UPDATE", [(2, "b"), (3, "c"), (30, "c")]),
        ("IGNORE_ALL", [(1, "a"), (2, "b"), (3, "c"), (30, "c")]),
    ],
)


def begin_deferred_transaction(pg: Session, deployment: MongoDB) -> None:
    """Begins a transaction that a replica set rejects as too large."""
    pg.execute_sql("CREATE FOREIGN TABLE IF NOT EXISTS first (_id text) SERVER mongo; BEGIN")
    with fail_point(deployment, mode={"times": 1}, failCommands=["insert"], errorCode=257):
        pg.execute_sql("INSERT INTO first DEFAULT VALUES")
