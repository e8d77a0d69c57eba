"""Every wait on MongoDB responds to cancel, statement_timeout and shutdown, and leaks nothing.

MongoDB stays frozen until the statement has ended, so a wait that ignored the interrupt would hang.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg2
import pytest

from support import get_private_megabytes, raises, wait_until

# Far below the connection's own timeouts, which would end the wait too.
INTERRUPT_TIMEOUT = 10
LONG_TIMEOUTS = "&connectTimeoutMS=60000&socketTimeoutMS=60000"
PING = """SELECT mongo_cdc.command('mongo', 'admin', '{"ping": 1}')"""
STATEMENTS = {
    "command": PING,
    "scan": "TABLE items",
    "lookup": "SELECT * FROM generate_series(1, 3) n JOIN items ON _id = n",
    "analyze": "ANALYZE items",
    "insert": "INSERT INTO items VALUES (-1)",
    "update": "UPDATE items SET text = 'new'",
    "delete": "DELETE FROM items",
    "import": "IMPORT FOREIGN SCHEMA {database} FROM SERVER mongo INTO imported",
    "describe": "SELECT * FROM mongo_cdc.describe('mongo', '{database}', 'items')",
    "sync_table": "SELECT mongo_cdc.sync_table('items', 'public.copy')",
}


def create_items_table(pg, uri, mongo, document_count=3):
    mongo.items.insert_many({"_id": n, "text": "x" * 1000} for n in range(document_count))
    pg.create_server("mongo", uri=uri + LONG_TIMEOUTS, default_database=mongo.name)
    pg.create_foreign_table("items", "_id integer, text text")
    pg.execute_sql("CREATE SCHEMA imported")


@contextmanager
def run_until_blocked(pg, statement):
    """Runs `statement` in a thread, and yields its pid and future once it waits for MongoDB."""
    pid = pg.fetch_value("SELECT pg_backend_pid()")
    threads = ThreadPoolExecutor(1)
    future = threads.submit(pg.execute_sql, statement)
    with pg.open_session() as observer:
        wait_event_query = "SELECT wait_event_type FROM pg_stat_activity WHERE pid = %s"
        wait_until(
            lambda: future.done() or observer.fetch_value(wait_event_query, pid) == "Extension"
        )
    yield pid, future
    threads.shutdown()


def count_resources(pid):
    """Returns the numbers of file descriptors and of threads of process `pid`.

    Relation files do not count, because PostgreSQL keeps them open after any catalog lookup.
    """
    paths = map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
    descriptor_count = sum(not re.search(r"/(base/\d+|global)/\d", path) for path in paths)
    return [descriptor_count, len(os.listdir(f"/proc/{pid}/task"))]


@pytest.mark.parametrize("connected", [False, True], ids=["connecting", "connected"])
@pytest.mark.parametrize("statement_name", STATEMENTS)
def test_statement_timeout_ends_wait_on_frozen_server(
    extension_pg, deployment, mongo, statement_name, connected
):
    create_items_table(extension_pg, deployment.uri, mongo)
    if connected:
        extension_pg.execute_sql(PING)
    extension_pg.execute_sql("SET statement_timeout = '150ms'")
    with ThreadPoolExecutor(1) as threads, deployment.wait_for_primary().suspend():
        future = threads.submit(
            extension_pg.execute_sql, STATEMENTS[statement_name].replace("{database}", mongo.name)
        )
        with raises("query_canceled", match="statement timeout"):
            future.result(INTERRUPT_TIMEOUT)
    extension_pg.execute_sql("RESET statement_timeout")
    assert extension_pg.execute_sql("SELECT _id, text FROM items ORDER BY 1") == [
        (n, "x" * 1000) for n in range(3)
    ]


@pytest.mark.parametrize(
    "function, error",
    [("cancel", "user request"), ("terminate", "administrator command|closed the connection")],
)
def test_cancel_and_terminate_end_wait_on_frozen_server(
    extension_pg, deployment, mongo, function, error
):
    create_items_table(extension_pg, deployment.uri, mongo)
    extension_pg.execute_sql(PING)
    with (
        deployment.wait_for_primary().suspend(),
        run_until_blocked(extension_pg, "TABLE items") as (pid, future),
    ):
        with extension_pg.open_session() as other, pytest.raises(psycopg2.Error, match=error):
            other.execute_sql(f"SELECT pg_{function}_backend(%s)", pid)
            future.result(INTERRUPT_TIMEOUT)
    assert len(extension_pg.execute_sql("TABLE items")) == 3


def test_tls_handshake_can_be_canceled(extension_pg, secured):
    extension_pg.create_server("mongo", uri=secured.uri + LONG_TIMEOUTS)
    with secured.nodes[0].suspend(), run_until_blocked(extension_pg, PING) as (_, future):
        extension_pg.connection.cancel()
        with raises("query_canceled"):
            future.result(INTERRUPT_TIMEOUT)
    assert extension_pg.fetch_value(PING)["ok"] == 1


def test_fast_shutdown_completes_while_query_and_sync_wait(extension_pg, deployment, mongo):
    create_items_table(extension_pg, deployment.uri, mongo)
    extension_pg.execute_sql(STATEMENTS["sync_table"])
    extension_pg.execute_sql("SELECT mongo_cdc.wait('copy')")
    with deployment.wait_for_primary().suspend(), run_until_blocked(extension_pg, "TABLE items"):
        extension_pg.server.stop(timeout=INTERRUPT_TIMEOUT)
    assert "database system is shut down" in extension_pg.read_log()


def test_fast_shutdown_does_not_wait_for_blocked_thread(new_postgres, standalone, workspace):
    """Opening a named pipe blocks like a name lookup, with no socket to poll."""
    pipe = workspace.create_directory("pipe") / "authority.crt"
    os.mkfifo(pipe, 0o644)
    pg = new_postgres().connect()
    pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
    pg.create_server("mongo", uri=f"{standalone.uri}?tlsCAFile={pipe}")
    with run_until_blocked(pg, PING):
        pg.server.stop(timeout=INTERRUPT_TIMEOUT)
    assert "database system is shut down" in pg.read_log()


def run_five_failing_statements(pg, iteration):
    with raises("query_canceled"):
        timeout = f"SET LOCAL statement_timeout = {2 + iteration % 20}"
        pg.execute_sql(f"{timeout}; SELECT text, pg_sleep(0.001) FROM items")
    with raises("division_by_zero"):
        pg.execute_sql(f"SELECT text, 1 / (_id - {iteration * 50 % 5000}) FROM items")
    with raises("division_by_zero"):
        pg.execute_sql("SELECT 1 / (_id - 50) FROM generate_series(1, 99) n JOIN items ON _id = n")
    with raises("unique_violation"):
        pg.execute_sql("INSERT INTO items VALUES (-1), (1)")
    with raises("undefined_function"):
        pg.execute_sql(PING.replace("ping", "no_such_command"))
    pg.execute_sql("BEGIN; DECLARE c CURSOR FOR TABLE items; FETCH c; ROLLBACK")


def test_failed_statements_leak_no_cursor_socket_thread_or_memory(extension_pg, deployment, mongo):
    create_items_table(extension_pg, deployment.uri, mongo, document_count=10_000)
    pid = extension_pg.fetch_value("SELECT pg_backend_pid()")
    used_bytes_query = "SELECT sum(used_bytes) FROM pg_backend_memory_contexts"
    iteration_count = int(os.environ.get("FAILED_STATEMENTS", 400)) // 5
    for iteration in range(40):
        run_five_failing_statements(extension_pg, iteration)
    before, initial_bytes = count_resources(pid), extension_pg.fetch_value(used_bytes_query)
    initial_megabytes = get_private_megabytes(pid)

    for iteration in range(iteration_count):
        run_five_failing_statements(extension_pg, iteration)
    print(
        f"\n{5 * iteration_count} failures: {initial_megabytes:.1f} MB before,"
        f" {get_private_megabytes(pid):.1f} after"
    )
    assert extension_pg.fetch_value(used_bytes_query) < initial_bytes + 100_000
    # AddressSanitizer keeps freed memory in quarantine.
    assert os.environ.get("SANITIZE") or get_private_megabytes(pid) < initial_megabytes + 16
    assert len(extension_pg.execute_sql("SELECT _id FROM items")) == 10_000
    wait_until(lambda: deployment.count_open_cursors(mongo.name), equals=0)
    wait_until(lambda: all(count <= limit for count, limit in zip(count_resources(pid), before)))


def test_cancels_on_frozen_server_leak_no_socket_or_thread(extension_pg, proxy, mongo):
    create_items_table(extension_pg, proxy.uri, mongo)
    pid = extension_pg.fetch_value("SELECT pg_backend_pid()")
    extension_pg.execute_sql("TABLE items")
    before = count_resources(pid)
    with proxy.suspend():
        for _ in range(100):
            with raises("query_canceled"):
                extension_pg.execute_sql("SET LOCAL statement_timeout = 10; TABLE items")
        wait_until(
            lambda: all(count <= limit + 1 for count, limit in zip(count_resources(pid), before))
        )
    assert len(extension_pg.execute_sql("TABLE items")) == 3
    wait_until(lambda: len(proxy.connections), equals=1)


def test_session_exit_closes_cursors(extension_pg, deployment, mongo):
    create_items_table(extension_pg, deployment.uri, mongo, document_count=60_000)
    extension_pg.execute_sql("BEGIN; DECLARE c CURSOR FOR TABLE items; FETCH c")
    assert deployment.count_open_cursors(mongo.name) == 1
    extension_pg.close()
    wait_until(lambda: deployment.count_open_cursors(mongo.name), equals=0)
