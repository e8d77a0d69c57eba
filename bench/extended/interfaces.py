"""The remaining user interfaces, measured on the reference documents."""

from typing import Iterator

from support.inbound import write_to_target

from ..environment import Environment
from ..reference import assert_equal, assert_table_matches, format_id
from ..scaling import Sample, measure_sample, scaled_case

STATEMENTS = 1000
COMPOSITES = """
CREATE TYPE address AS (street text, city text, zip integer);
CREATE TYPE item AS (sku text, qty integer, cost float8);
ALTER FOREIGN TABLE source ALTER address TYPE address, ALTER items TYPE item[]
"""


def measure_statement(
    environment: Environment,
    work: str,
    statement: str,
    baseline: float = 0,
    baseline_name: str = "",
) -> Sample:
    return measure_sample(
        environment, work, lambda: environment.time_statements(statement), baseline, baseline_name
    )


def build_loop(body: str) -> str:
    return f"DO $$ BEGIN FOR i IN 0..{STATEMENTS - 1} LOOP {body}; END LOOP; END $$"


@scaled_case("Queries", 20_000, "documents")
def queries(environment: Environment, count: int) -> Iterator[Sample]:
    items = environment.get_reference_collection(count)
    environment.create_foreign_table("source", items)
    environment.reconnect()
    yield measure_statement(
        environment,
        "first query of a session",
        f"SELECT * FROM source WHERE _id = {format_id('7')}",
    )
    number = f"mod(i, {count})"
    point = f"ASSERT (SELECT n FROM source WHERE _id = {format_id(number)}) = {number}"
    baseline_seconds = STATEMENTS / environment.run_baseline(
        "look-up-singly", items, STATEMENTS, count
    )
    yield measure_statement(
        environment,
        f"{STATEMENTS:,} point queries",
        build_loop(point),
        baseline_seconds,
        "baseline find",
    )
    yield measure_statement(environment, "ANALYZE", "ANALYZE source")
    environment.pg.execute_sql(COMPOSITES)
    baseline_seconds = count / environment.run_baseline("scan", items, count)
    scan = "EXPLAIN (ANALYZE, TIMING off) TABLE source"
    yield measure_statement(
        environment, "scan into composites", scan, baseline_seconds, "baseline cursor"
    )
    assert_equal(environment.pg.fetch_value("SELECT count((items[3]).qty) FROM source"), count)


@scaled_case("Writes", 10_000, "documents")
def writes(environment: Environment, count: int) -> Iterator[Sample]:
    file = environment.pg.server.directory / "rows.csv"
    environment.create_foreign_table("source", environment.get_reference_collection(count))
    environment.create_foreign_table(
        "sink", environment.generate_documents(environment.mongo.written, 0)
    )
    environment.pg.execute_sql(f"COPY (TABLE source) TO '{file}' (FORMAT csv)")
    baseline_seconds = count / environment.run_baseline("insert", environment.mongo.baseline, count)
    yield measure_statement(
        environment,
        "COPY FROM",
        f"COPY sink FROM '{file}' (FORMAT csv)",
        baseline_seconds,
        "baseline bulk",
    )
    assert_table_matches(environment.pg, "source", environment.mongo.written)
    for work, statement in {
        "INSERT": "INSERT INTO sink (n) VALUES (i)",
        "UPDATE": f"UPDATE sink SET visits = -1 WHERE _id = {format_id('i')}",
    }.items():
        baseline_seconds = STATEMENTS / environment.run_baseline(
            f"{work.lower()}-singly", environment.mongo.baseline, STATEMENTS, count
        )
        loop = build_loop(f"{statement}; COMMIT")
        yield measure_statement(
            environment,
            f"{STATEMENTS:,} one-row {work}s",
            loop,
            baseline_seconds,
            f"baseline {work.lower()}s",
        )
    assert_equal(environment.mongo.written.count_documents({}), count + STATEMENTS)
    assert_equal(environment.mongo.written.count_documents({"visits": -1}), min(count, STATEMENTS))


@scaled_case("Checking a sync", 20_000, "documents")
def verify_and_resync(environment: Environment, count: int) -> Iterator[Sample]:
    environment.create_foreign_table("source", environment.get_reference_collection(count))
    environment.time_sync_table("source", "public.copy")
    write_to_target(environment.pg, "UPDATE copy SET visits = -1 WHERE mod(n, 100) = 0")
    yield measure_statement(
        environment, "verify", "CREATE TABLE found AS SELECT * FROM mongo_cdc.verify('bench')"
    )
    assert_equal(
        environment.pg.fetch_value("SELECT count(*) FROM found"), len(range(0, count, 100))
    )
    statements = "SELECT mongo_cdc.resync('bench')", "SELECT mongo_cdc.wait('bench')"
    yield measure_sample(environment, "resync", lambda: environment.time_statements(*statements))
    assert_table_matches(environment.pg, "copy", environment.get_reference_collection(count))


@scaled_case("Values of 1 MB", 20, "documents")
def large_values(environment: Environment, count: int) -> Iterator[Sample]:
    pg, columns = environment.pg, "_id integer, text text"
    environment.mongo.items.insert_many(
        {"_id": n, "text": f"{n:08}" * 131_072} for n in range(count)
    )
    pg.create_foreign_table("items", columns, database=environment.mongo.name)
    pg.create_foreign_table("back", columns, database=environment.mongo.name, primary_key="_id")
    yield measure_statement(environment, "ANALYZE", "ANALYZE items")
    environment.reconnect()
    environment.time_sync_table("items", "public.copy")
    yield measure_statement(
        environment, "verify", "CREATE TABLE found AS SELECT * FROM mongo_cdc.verify('bench')"
    )
    assert_equal(pg.execute_sql("TABLE found"), [])
    pg.execute_sql("SELECT mongo_cdc.drop_sync('bench')")
    environment.reconnect()
    yield measure_sample(
        environment, "copy to MongoDB", lambda: environment.time_sync_table("copy", "public.back")
    )
    assert_equal(environment.mongo.back.count_documents({}), count)


@scaled_case("Change events", 10_000, "updates")
def events(environment: Environment, count: int) -> Iterator[Sample]:
    pg, items = environment.pg, environment.generate_documents(environment.mongo.items, count)
    environment.mongo.command("collMod", "items", changeStreamPreAndPostImages={"enabled": True})
    environment.create_foreign_table("source", items)
    environment.time_sync_table("source", "public.copy", '{"mode": "changelog"}')
    environment.pause_sync()
    changes = f"mongo_cdc.changes('mongo', '{environment.mongo.name}', 'items'"
    token = pg.fetch_value(f"SELECT resume_token::text FROM {changes})")
    start_time = environment.get_next_cluster_time()
    environment.run_baseline("update", items, count, count)
    baseline_seconds = count / environment.run_baseline(
        "watch-with-lookup", items, count, start_time
    )
    yield measure_sample(
        environment,
        "changelog backlog",
        environment.time_catch_up,
        baseline_seconds,
        "updateLookup",
    )
    assert_equal(pg.fetch_value("SELECT count(*) FROM copy WHERE _row_kind = '+U'"), count)
    statement = f"CREATE UNLOGGED TABLE found AS SELECT * FROM {changes}, '{token}')"
    yield measure_statement(environment, "changes()", statement, baseline_seconds, "updateLookup")
    assert_equal(pg.fetch_value("SELECT count(event) FROM found"), count)
