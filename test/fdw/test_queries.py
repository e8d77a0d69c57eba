"""Query cost in MongoDB, the lookup cache, failure handling and parallel scans."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from bson import MaxKey, ObjectId

from support import fail_point, raises, wait_until

COLUMNS = "_id integer, k integer, ref text, name text"
ITEM_COUNT = 20_000


def format_object_id(n):
    return f"{n:024x}"


@pytest.fixture
def items(mongo):
    mongo.items.insert_many(
        {"_id": n, "k": n // 2, "ref": ObjectId(format_object_id(n)), "name": f"item{n}"}
        for n in range(ITEM_COUNT)
    )
    for field in ["k", "ref", "name"]:
        mongo.items.create_index(field)
    return mongo.items


@pytest.fixture
def small_items(mongo):
    mongo.items.insert_many({"_id": n, "k": n // 2, "name": f"item{n}"} for n in range(10))
    return mongo.items


@contextmanager
def profile_commands(mongo):
    """Yields counts of the commands and examined documents in the block, from the profiler."""
    profile = SimpleNamespace()
    mongo.system.profile.drop()
    mongo.command("profile", 2)
    try:
        yield profile
    finally:
        mongo.command("profile", 0)
    entries = list(mongo.system.profile.find({"command.profile": {"$exists": False}}))
    profile.command_count = len(entries)
    profile.examined_count = sum(
        max(entry.get("docsExamined", 0), entry.get("keysExamined", 0)) for entry in entries
    )


def walk_plan(plan):
    yield plan
    for child in plan.get("Plans", []):
        yield from walk_plan(child)


def explain_foreign_scan(pg, query):
    """Returns the EXPLAIN ANALYZE node of the last foreign scan in the plan of `query`."""
    plan = pg.fetch_value(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")[0]["Plan"]
    return [node for node in walk_plan(plan) if node["Node Type"] == "Foreign Scan"][-1]


def fetch_names(pg, key):
    return pg.fetch_column("SELECT name FROM items WHERE _id = %s", key)


def count_cached_keys(pg):
    return pg.fetch_value("SELECT coalesce(sum(keys), 0) FROM mongo_cdc.lookup_cache")


def test_indexed_query_examines_few_more_documents_than_it_returns(pg, mongo, items):
    pg.create_foreign_table("items", COLUMNS)
    pg.execute_sql("SET plan_cache_mode = force_generic_plan")
    pg.execute_sql("PREPARE by_id(integer) AS SELECT * FROM items WHERE _id = $1; EXECUTE by_id(0)")
    for query, rows in {
        "EXECUTE by_id(7)": 1,
        "SELECT * FROM items WHERE k IN (1, 2)": 4,
        "SELECT * FROM items WHERE k BETWEEN 10 AND 19 OR _id = 0": 21,
        f"SELECT * FROM items WHERE ref = '{format_object_id(7)}'": 1,
        "SELECT * FROM items WHERE name LIKE 'item1999%'": 11,
        "SELECT * FROM items ORDER BY k LIMIT 5": 5,
        "SELECT * FROM items ORDER BY _id DESC LIMIT 5": 5,
        "SELECT * FROM items WHERE _id > 100 ORDER BY _id LIMIT 5": 5,
        "SELECT * FROM generate_series(1, 100) n JOIN items ON k = n * 7": 200,
    }.items():
        with profile_commands(mongo) as profile:
            assert len(pg.execute_sql(query)) == rows
        assert rows <= profile.examined_count <= 5 * rows + 10, query


def test_lookup_join_sends_keys_in_batches(pg, items):
    pg.create_foreign_table("items", COLUMNS)
    pg.execute_sql("SET enable_hashjoin = off; SET enable_mergejoin = off")
    query = "SELECT n, _id FROM generate_series(-5, 8999) n LEFT JOIN items ON _id = n"
    assert pg.execute_sql(query) == [(n, n if n >= 0 else None) for n in range(-5, 9000)]
    assert explain_foreign_scan(pg, query)["Round Trips"] == 3
    assert explain_foreign_scan(pg, f"{query} LIMIT 1")["Round Trips"] <= 2


def test_lookup_join_is_batched_despite_estimate_of_one_row(pg, items):
    pg.create_foreign_table("items", COLUMNS)
    query = "SELECT name FROM generate_series(1, 100) n JOIN items ON _id = n WHERE n + 0 = n"
    assert explain_foreign_scan(pg, query)["Round Trips"] == 1


def test_lookup_result_larger_than_cache_is_complete_and_not_cached(pg, mongo):
    mongo.items.insert_many({"_id": n, "k": n % 3, "name": "x" * 5000} for n in range(3000))
    pg.create_foreign_table("items", COLUMNS, lookup_cache="partial")
    pg.execute_sql(
        "SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off"
    )
    pg.execute_sql("SET mongo_cdc.lookup_cache_size = '1MB'")
    query = (
        "SELECT sum(_id), sum(length(name)) FROM generate_series(0, 2) n LEFT JOIN items ON k = n"
    )
    assert "Lookup Keys" in str(pg.execute_sql(f"EXPLAIN {query}"))
    assert pg.execute_sql(query) == [(sum(range(3000)), 3000 * 5000)]
    assert len(pg.execute_sql("SELECT name FROM items WHERE k = 1")) == 1000
    assert count_cached_keys(pg) == 0


def test_on_conflict_checks_small_rows_in_large_batches(pg, mongo, small_items):
    pg.create_foreign_table("items", COLUMNS)
    pg.execute_sql("SELECT FROM items")
    with profile_commands(mongo):
        pg.execute_sql("INSERT INTO items SELECT generate_series(1, 4000) ON CONFLICT DO NOTHING")
    assert small_items.count_documents({}) == 4001

    # Batches of 8, 128, 1000, 1000, 1000 and 864 rows, with one query each.
    assert mongo.system.profile.count_documents({"command.find": "items"}) == 6


def test_batch_size_option_sets_documents_per_reply(pg, small_items):
    pg.create_foreign_table("items", COLUMNS, batch_size=3)
    scan = explain_foreign_scan(pg, "TABLE items")
    assert (scan["Actual Rows"], scan["Round Trips"]) == (10, 4)


@pytest.mark.parametrize("option", [True, False])
def test_no_timeout_option_sets_no_cursor_timeout(pg, deployment, items, option):
    pg.create_foreign_table("items", COLUMNS, scan_cursor_no_timeout=option)
    with pg.transaction():
        pg.execute_sql("DECLARE slow CURSOR FOR TABLE items; FETCH slow")
        idle = [{"$currentOp": {"idleCursors": True}}, {"$match": {"ns": items.full_name}}]
        (operation,) = wait_until(lambda: list(deployment.client.admin.aggregate(idle)))
        assert operation["cursor"]["noCursorTimeout"] == option


@pytest.mark.parametrize("options", [{"pipeline": '[{"$skip": 1}]'}, {"collection": "item_view"}])
def test_no_timeout_option_drains_aggregation_cursor(pg, deployment, mongo, items, options):
    mongo.command("create", "item_view", viewOn="items", pipeline=[{"$skip": 1}])
    pg.create_foreign_table("items", COLUMNS, scan_cursor_no_timeout=True, **options)
    with pg.transaction():
        pg.execute_sql("DECLARE slow CURSOR FOR TABLE items; FETCH slow")
        assert deployment.count_open_cursors(mongo.name) == 0
        assert len(pg.execute_sql("FETCH ALL slow")) == ITEM_COUNT - 2


def test_aggregate_is_pushed_down_only_when_cheaper(pg, proxy, items):
    def is_pushed_down(query):
        return "$group" in str(pg.execute_sql(f"EXPLAIN SELECT {query}"))

    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", proxy.uri)
    pg.create_foreign_table("items", COLUMNS + ", price numeric")
    assert is_pushed_down("count(*) FROM items")
    assert not is_pushed_down("sum(price) FROM items")
    assert not is_pushed_down("max(_id) FROM items GROUP BY name")
    proxy.delay = 0.05
    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (batch_size '5000')")
    assert is_pushed_down("sum(price) FROM items")


def test_in_list_larger_than_command_limit_returns_correct_rows(pg, small_items):
    pg.create_foreign_table("items", COLUMNS)
    names = "SELECT 'item' || n || repeat('x', n / 2 * 10) FROM generate_series(0, 2000) n"
    assert pg.fetch_column(f"SELECT _id FROM items WHERE name = ANY (ARRAY({names}))") == [0, 1]


def test_concurrently_updated_row_is_rechecked_in_lookup_join(pg, items):
    pg.create_foreign_table("items", COLUMNS)
    pg.execute_sql("CREATE TABLE local AS SELECT n AS id, 0 AS total FROM generate_series(1, 3) n")
    pg.execute_sql("ANALYZE local")
    with pg.open_session() as other_session:
        other_session.execute_sql("BEGIN; UPDATE local SET total = 10 WHERE id = 2")
        other_session.execute_sql("UPDATE local SET id = 9 WHERE id = 3")
        update = "UPDATE local SET total = total + k FROM items WHERE _id = id"
        assert "Lookup Keys" in str(pg.execute_sql(f"EXPLAIN {update}"))
        with ThreadPoolExecutor() as pool:
            update_future = pool.submit(pg.execute_sql, update)
            wait_until(
                lambda: other_session.fetch_value("SELECT count(*) FROM pg_locks WHERE NOT granted")
            )
            other_session.execute_sql("COMMIT")
            update_future.result()
    assert pg.execute_sql("TABLE local ORDER BY id") == [(1, 0), (2, 11), (9, 0)]


def test_top_n_replaces_rows_deleted_after_probe(pg, items):
    pg.create_foreign_table("items", COLUMNS)
    pg.execute_sql(
        """CREATE FUNCTION delete_first_rows(id integer) RETURNS boolean
        STABLE LANGUAGE plpgsql AS $$
        BEGIN
            IF id < 2 THEN
                PERFORM mongo_cdc.command('mongo', %s,
                    '{"delete": "items", "deletes": [{"q": {"_id": {"$lt": 2}}, "limit": 0}]}');
            END IF;
            RETURN true;
        END $$""",
        items.database.name,
    )
    assert pg.fetch_column(
        "SELECT _id FROM items WHERE delete_first_rows(_id) ORDER BY _id LIMIT 3"
    ) == [
        2,
        3,
        4,
    ]


def test_cached_lookup_makes_no_round_trip(pg, mongo, items):
    pg.create_foreign_table("items", COLUMNS, lookup_cache="partial")
    join = "SELECT name FROM generate_series(-2, 2) n JOIN items ON _id = n"
    first = "SELECT name FROM items WHERE k = 4 LIMIT 1"
    before = [fetch_names(pg, 7), pg.execute_sql(join), pg.execute_sql(first)]
    items.update_many({"_id": {"$lt": 10}}, {"$set": {"name": "changed"}})
    with profile_commands(mongo) as profile:
        assert [fetch_names(pg, 7), pg.execute_sql(join), pg.execute_sql(first)] == before
        assert fetch_names(pg, 1) == ["item1"]
    assert profile.command_count == 0
    scan = explain_foreign_scan(pg, join)
    assert (scan["Round Trips"], scan["Cache Hits"], scan["Cache Misses"]) == (0, 5, 0)
    pg.execute_sql("SELECT mongo_cdc.clear_lookup_cache()")
    assert fetch_names(pg, 7) == ["changed"]


def test_cache_is_disabled_by_default(pg, small_items):
    pg.create_foreign_table("items", COLUMNS)
    assert fetch_names(pg, 1) == ["item1"]
    small_items.delete_one({"_id": 1})
    assert fetch_names(pg, 1) == []


def test_cache_entry_expires_after_write_despite_access(pg, small_items):
    options = {"lookup.cache": "PARTIAL", "lookup.partial-cache.expire-after-write": "300ms"}
    pg.create_foreign_table("items", COLUMNS, **options)
    fetch_names(pg, 1)
    small_items.delete_one({"_id": 1})
    wait_until(lambda: fetch_names(pg, 1), equals=[], timeout=5)


def test_cache_entry_expires_after_last_access(pg, small_items):
    pg.create_foreign_table(
        "items", COLUMNS, lookup_cache="partial", lookup_partial_cache_expire_after_access="1s"
    )
    fetch_names(pg, 1), fetch_names(pg, 2)
    small_items.delete_many({})
    while count_cached_keys(pg) == 2:
        assert fetch_names(pg, 1) == ["item1"]
        time.sleep(0.05)
    assert (fetch_names(pg, 1), fetch_names(pg, 2)) == (["item1"], [])


def test_cache_evicts_least_recently_used_rows(pg, small_items):
    pg.create_foreign_table(
        "items", COLUMNS, lookup_cache="partial", lookup_partial_cache_max_rows=2
    )
    for key in [1, 2, 1, 3]:
        fetch_names(pg, key)
    small_items.delete_many({})
    assert [fetch_names(pg, key) for key in [1, 3, 2]] == [["item1"], ["item3"], []]


def test_cache_stays_within_byte_limit(pg, items):
    pg.create_foreign_table("items", COLUMNS, lookup_cache="partial")
    pg.execute_sql("SET mongo_cdc.lookup_cache_size = '64kB'; SET enable_hashjoin = off")
    assert (
        pg.fetch_value("SELECT count(name) FROM generate_series(1, 2000) n JOIN items ON _id = n")
        == 2000
    )
    assert 30_000 < pg.fetch_value("SELECT bytes FROM mongo_cdc.lookup_cache") <= 65_536


@pytest.mark.parametrize("cache_missing, expected", [(True, []), (False, ["late"])])
def test_missing_key_is_cached_only_when_enabled(pg, small_items, cache_missing, expected):
    pg.create_foreign_table(
        "items",
        COLUMNS,
        lookup_cache="partial",
        lookup_partial_cache_cache_missing_key=cache_missing,
    )
    assert fetch_names(pg, 99) == []
    small_items.insert_one({"_id": 99, "name": "late"})
    assert fetch_names(pg, 99) == expected


def test_cache_is_invalidated_by_own_writes(pg, mongo, small_items):
    mongo.command("create", "item_view", viewOn="items", pipeline=[])
    pg.create_foreign_table("items", COLUMNS, lookup_cache="partial")
    pg.create_foreign_table("item_view", COLUMNS, lookup_cache="partial")

    def fetch_table_and_view():
        return fetch_names(pg, 1) + pg.fetch_column("SELECT name FROM item_view WHERE _id = 1")

    assert fetch_table_and_view() == ["item1"] * 2
    pg.execute_sql("BEGIN; UPDATE items SET name = 'aborted' WHERE _id = 1")
    assert fetch_table_and_view() == ["aborted"] * 2
    pg.execute_sql("ROLLBACK")
    assert fetch_table_and_view() == ["item1"] * 2
    pg.execute_sql("UPDATE items SET name = 'committed' FROM generate_series(1, 2) n WHERE _id = n")
    assert fetch_table_and_view() == ["committed"] * 2
    delete = {"delete": "items", "deletes": [{"q": {}, "limit": 0}]}
    pg.execute_sql("SELECT mongo_cdc.command('mongo', %s, %s)", mongo.name, json.dumps(delete))
    assert fetch_table_and_view() == []


def test_cache_is_not_shared_between_roles(pg, small_items, database_name):
    role = f"{database_name}_reader"
    pg.create_foreign_table("items", COLUMNS, lookup_cache="partial")
    pg.execute_sql(f"CREATE ROLE {role}; GRANT SELECT ON items TO {role}")
    pg.execute_sql(
        f"CREATE USER MAPPING FOR {role} SERVER mongo OPTIONS (password_required 'false')"
    )
    assert fetch_names(pg, 1) == ["item1"]
    small_items.delete_many({})
    pg.execute_sql(f"SET ROLE {role}")
    assert count_cached_keys(pg) == 0
    assert fetch_names(pg, 1) == []


def test_scan_reflects_altered_table_and_types(pg, mongo):
    mongo.items.insert_one({"_id": 1, "a": 5, "b": 6, "box": {"x": 1, "y": 2}})
    pg.execute_sql("CREATE TYPE point1 AS (x integer); CREATE DOMAIN small AS integer")
    pg.create_foreign_table("items", "_id integer, a small, box point1", lookup_cache="partial")
    query = "SELECT a, box::text FROM items WHERE _id = 1"
    assert pg.execute_sql(query) == [(5, "(1)")]
    pg.execute_sql("ALTER FOREIGN TABLE items ALTER a OPTIONS (field 'b')")
    assert pg.execute_sql(query) == [(6, "(1)")]
    pg.execute_sql("ALTER TYPE point1 ADD ATTRIBUTE y integer")
    assert pg.execute_sql(query) == [(6, "(1,2)")]
    pg.execute_sql("ALTER DOMAIN small ADD CHECK (VALUE < 6)")
    with raises(match="small"):
        pg.execute_sql(query)


@pytest.mark.parametrize(
    "source, failure",
    [
        ("items WHERE _id = 1", {"closeConnection": True}),
        ("unnest('{1}'::int[]) n JOIN items ON _id = n", {"errorCode": 6}),
    ],
)
def test_lookup_fails_after_max_retries(pg, deployment, items, failure, source):
    pg.create_foreign_table(
        "items", COLUMNS, lookup_cache="partial", lookup_max_retries=2, lookup_retry_interval="50ms"
    )
    query = f"SELECT name FROM {source}"
    pg.execute_sql("SELECT FROM items LIMIT 1")
    with fail_point(deployment, mode={"times": 3}, failCommands=["find"], **failure):
        started = time.monotonic()
        with raises(match="gave up after 3 attempts"):
            pg.execute_sql(query)
        assert time.monotonic() - started >= 0.1
    with fail_point(deployment, mode={"times": 2}, failCommands=["find"], **failure):
        assert explain_foreign_scan(pg, query)["Retries"] == 2
    assert pg.fetch_column(query) == ["item1"]


def test_get_more_failure_raises_error(pg, deployment, items):
    pg.create_foreign_table("items", COLUMNS)
    with fail_point(deployment, mode={"times": 1}, failCommands=["getMore"], errorCode=43):
        with raises():
            pg.execute_sql("TABLE items")
    assert len(pg.execute_sql("TABLE items")) == ITEM_COUNT


def test_outage_raises_error_instead_of_returning_no_rows(pg, proxy, mongo, small_items):
    pg.execute_sql(
        "ALTER SERVER mongo OPTIONS (SET uri %s)",
        proxy.uri + "&socketTimeoutMS=200&connectTimeoutMS=200",
    )
    pg.create_foreign_table("items", COLUMNS, lookup_cache="partial", lookup_max_retries=0)
    assert pg.fetch_value("SELECT count(*) FROM items") == 10
    with proxy.suspend():
        for query in ["SELECT count(*) FROM items", "SELECT name FROM items WHERE _id = 1"]:
            with raises(match="MongoDB"):
                pg.execute_sql(query)
    assert fetch_names(pg, 1) == ["item1"]


def test_unfinished_scans_leave_no_open_cursor(pg, deployment, mongo, items):
    pg.create_foreign_table("items", COLUMNS)
    for _ in range(50):
        pg.execute_sql("SELECT name FROM items WHERE k % 2 = 1 LIMIT 200")
        with raises("division_by_zero"):
            pg.execute_sql("SELECT 1 / (_id - 500) FROM items")
        with raises("query_canceled"):
            pg.execute_sql(
                "SELECT pg_cancel_backend(pg_backend_pid()) FROM items WHERE _id + 0 = 500"
            )
    wait_until(lambda: deployment.count_open_cursors(mongo.name), equals=0)


@pytest.mark.on("replica_set", "sharded")
def test_parallel_scan_reads_each_document_once(pg, mongo):
    keys = [*range(2000), *map(str, range(2000)), MaxKey(), None]
    mongo.items.insert_many({"_id": key, "k": n} for n, key in enumerate(keys))
    pg.create_foreign_table("items", "k integer")
    pg.execute_sql(
        "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;"
        "SET min_parallel_table_scan_size = 0; SET parallel_leader_participation = off"
    )
    pg.execute_sql("SET cpu_operator_cost = 100")  # Outweighs latency on a loaded host.
    query = "SELECT k FROM items WHERE k <> 5"
    scan = explain_foreign_scan(pg, query)
    assert scan["Parallel Aware"] and scan["Round Trips"] == 0
    expected = [n for n in range(len(keys)) if n != 5]
    assert sorted(pg.fetch_column(query)) == expected

    # Workers cannot see the transaction's writes, so the leader must read all ranges.
    with pg.transaction():
        pg.execute_sql("INSERT INTO items VALUES (-1)")
        assert sorted(pg.fetch_column(query)) == [-1, *expected]


@pytest.mark.parametrize(
    "columns, sampled",
    [("_id integer", 100), ("_id integer, pad text", 31)],
    ids=["narrow", "wide"],
)
def test_analyze_samples_fewer_rows_when_rows_are_large(pg, mongo, columns, sampled):
    mongo.items.insert_many({"_id": i, "pad": "x" * 10_000} for i in range(100))
    pg.create_foreign_table("items", columns)
    pg.execute_sql("SET default_statistics_target = 1; ANALYZE VERBOSE items")
    assert f"contains 100 rows, {sampled} rows in sample" in "".join(pg.notices)
