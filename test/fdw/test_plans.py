"""Compares foreign tables with local copies in unusual planner and executor cases."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import wait_until, fail_point, raises

PARALLEL = """SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
    SET min_parallel_table_scan_size = 0; SET cpu_operator_cost = 1; SET jit = off"""
SETTINGS = {
    "default": "SET jit = off",
    "pushdown": """SET cpu_operator_cost = 1; SET jit = off;
        SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off""",
    "parallel": PARALLEL + "; SET enable_partitionwise_aggregate = on",
}

QUERIES = """
SELECT * FROM by_k JOIN ids ON k = id
SELECT * FROM ids LEFT JOIN barrier ON _id = id
SELECT ids, t FROM ids JOIN t ON _id = id
SELECT t.tableoid = 't'::regclass, count(*) FROM t GROUP BY 1
SELECT * FROM ids JOIN t ON _id = id FOR UPDATE OF ids
SELECT * FROM ids LEFT JOIN t ON _id = id FOR SHARE OF ids
SELECT * FROM ids JOIN parts ON _id = id
SELECT k, count(*), max(_id) FROM parts GROUP BY k
SELECT * FROM parts WHERE _id > (SELECT 295) ORDER BY _id DESC LIMIT 12 OFFSET 1
SELECT count(*), sum(k) FROM parent
SELECT count(*), sum(k) FROM ONLY parent
SELECT * FROM parent ORDER BY _id DESC LIMIT 2
SELECT * FROM ids JOIN parent ON _id = id * 200
SELECT * FROM ids JOIN (TABLE t UNION ALL TABLE t) u ON _id = id
SELECT count(*) FROM (TABLE t UNION ALL TABLE t OFFSET 590) u
WITH c AS MATERIALIZED (SELECT * FROM ids JOIN t ON _id = id) SELECT * FROM c, c d
WITH RECURSIVE r AS (SELECT 299 n UNION SELECT _id / 2 FROM r JOIN t ON _id = n) TABLE r
WITH RECURSIVE r AS (SELECT 1 n UNION SELECT (SELECT max(k) FROM t WHERE k < n+2) FROM r) TABLE r
SELECT * FROM ids, LATERAL (SELECT k, count(*), sum(_id) + id FROM t WHERE k < id GROUP BY k) s
SELECT * FROM ids, LATERAL (SELECT k FROM t GROUP BY k HAVING min(_id) < id) s
SELECT * FROM ids LEFT JOIN LATERAL (SELECT id AS seen, * FROM t WHERE _id = id * 2) s ON k > 1
SELECT * FROM ids a, LATERAL (SELECT t.* FROM ids b JOIN t ON _id = b.id + a.id OFFSET 0) s
SELECT * FROM ids a, LATERAL (SELECT t.* FROM ids b JOIN t ON k = id AND _id < a.id*9 OFFSET 0) s
SELECT id, ARRAY(SELECT _id FROM t WHERE k = id ORDER BY _id DESC LIMIT id) FROM ids
SELECT id, (SELECT count(*) FROM (SELECT FROM t OFFSET id * 50) s) FROM ids
SELECT id, (SELECT max(id + k) FROM t), (SELECT min(_id) FROM t WHERE k = id) FROM ids
SELECT (SELECT count(*) + max(id) FROM t WHERE k = 1) FROM ids
SELECT id FROM ids WHERE id = 9 OR EXISTS (SELECT FROM t JOIN ids f ON _id = f.id WHERE k = ids.id)
SELECT id FROM ids WHERE id NOT IN (SELECT k FROM t WHERE k > 2)
SELECT * FROM t WHERE _id IN (SELECT id / 2 FROM ids)
SELECT * FROM t WHERE (_id, k) IN (SELECT id, max(id) FROM ids GROUP BY 1)
SELECT * FROM ids a JOIN t ON _id = a.id JOIN ids b ON b.id = k WHERE now() > '2000-01-01'
SELECT * FROM ids LEFT JOIN t ON _id = id AND now() < '2000-01-01'
SELECT * FROM ids a FULL JOIN ids b ON a.id = b.id + 2 JOIN t ON _id = coalesce(a.id, b.id)
SELECT * FROM ids JOIN t a ON a._id = id JOIN t b ON b._id = a.k JOIN t c ON c.k = b._id
SELECT * FROM ids JOIN t ON _id = (SELECT max(f.id) FROM ids f WHERE f.id < ids.id)
SELECT count(*) FROM t LEFT JOIN ids ON id = k
SELECT count(*), sum(k) FROM t WHERE now() < '2000-01-01'
SELECT count(*), sum(k) FROM t WHERE false
SELECT k, name, count(*) FROM t WHERE k = 3 GROUP BY k, name, k
SELECT k, count(*) FROM t WHERE k = 99 GROUP BY k
SELECT k, rank() OVER (ORDER BY sum(_id)), generate_series(1, 2) FROM t GROUP BY k
SELECT k FROM t GROUP BY k HAVING sum(_id) > (SELECT avg(_id) * 42 FROM t) ORDER BY max(_id) LIMIT 2
SELECT k, (SELECT name FROM t i WHERE i._id = t.k), grouping(k) FROM t GROUP BY k
SELECT k, count(*) FROM t GROUP BY ROLLUP (k)
SELECT DISTINCT ON (k) k, _id FROM t ORDER BY k, _id DESC LIMIT 3
SELECT count(*) FROM (SELECT generate_series(1, k) FROM t LIMIT 500 OFFSET 5) s
SELECT max(n) FROM (SELECT row_number() OVER () n FROM t OFFSET 290) s
SELECT count(*) FROM t a JOIN t b USING (k)
""".strip().splitlines()

WRITES = """
UPDATE t SET k = k + id FROM ids WHERE _id = id RETURNING t.*, id
UPDATE t SET (k, name) = (SELECT id + k, 'z' FROM ids WHERE id = _id) WHERE _id < 9 RETURNING *
UPDATE t SET k = (SELECT count(*) FROM t i WHERE i.k = t.k) WHERE _id < 20
UPDATE t SET k = 0 FROM ids WHERE k = id % 2 + 1
UPDATE t a SET k = b.k + 1 FROM t b WHERE b._id = a._id - 1
UPDATE t SET _id = _id + 1000 WHERE _id IN (TABLE ids) RETURNING *
UPDATE t SET name = DEFAULT, k = NULL WHERE k = 6
UPDATE barrier SET name = name || '!' WHERE _id < 30 RETURNING *
UPDATE parts SET k = id FROM ids WHERE _id = id * 61 RETURNING parts.*
UPDATE parts SET _id = _id - 2000 WHERE _id = 301 RETURNING *
UPDATE parent SET k = -k WHERE _id > 290 RETURNING *
DELETE FROM parts USING ids WHERE _id = id * 100 + 2 RETURNING parts.*
DELETE FROM t WHERE NOT EXISTS (SELECT FROM t i WHERE i._id = t._id + 7) RETURNING t
WITH old AS (DELETE FROM t WHERE _id < 5 RETURNING *) INSERT INTO t SELECT _id + 500, k FROM old
WITH new AS (INSERT INTO t VALUES (700, 1), (701, 1)) SELECT count(*) FROM t
WITH a AS (UPDATE t SET k = 1 WHERE _id = 50) UPDATE t SET k = 2 WHERE _id = 51
INSERT INTO t SELECT _id + 2000, k FROM t WHERE _id < 20 RETURNING (SELECT count(*) FROM t)
INSERT INTO parts (_id, k) SELECT _id - 9000, k FROM parts WHERE k = 3
UPDATE ids SET id = id + k * 10 FROM t WHERE _id = id + 10 RETURNING id
MERGE INTO ids USING t ON _id = id WHEN MATCHED THEN UPDATE SET id = id + 1000
""".strip().splitlines()

COLUMNS = "_id integer, k integer, name text"


@pytest.fixture
def assert_same_results(pg, mongo):
    """Returns a function that runs a query in two schemas and compares the results.

    The schemas have the same objects: "remote" over foreign tables, "plain" over local ones.
    """
    for name in ["t", "low", "parent"]:
        mongo[name].insert_many({"_id": n, "k": n % 7, "name": f"n{n % 5}"} for n in range(300))
        mongo[name].create_index("k")
        pg.execute_sql("CREATE SCHEMA IF NOT EXISTS remote; CREATE SCHEMA IF NOT EXISTS plain")
        pg.create_foreign_table(f"remote.{name}", COLUMNS)
        pg.execute_sql(f"CREATE TABLE plain.{name} AS TABLE remote.{name}")
    for schema in ["remote", "plain"]:
        pg.execute_sql(f"""SET search_path = {schema};
            CREATE TABLE ids (id integer PRIMARY KEY);
            INSERT INTO ids SELECT generate_series(1, 5);
            ANALYZE ids;
            CREATE VIEW by_k AS SELECT k, sum(_id) FROM t GROUP BY k;
            CREATE VIEW barrier WITH (security_barrier) AS SELECT * FROM t WHERE k <> 2;
            CREATE TABLE parts (name text, k integer, _id integer) PARTITION BY RANGE (_id);
            ALTER TABLE parts ATTACH PARTITION low FOR VALUES FROM (MINVALUE) TO (300);
            CREATE TABLE high PARTITION OF parts FOR VALUES FROM (300) TO (MAXVALUE);
            INSERT INTO parts SELECT 'high', 1, generate_series(300, 310);
            CREATE TABLE child () INHERITS (parent);
            INSERT INTO child VALUES (400, 1, 'child')""")

    def compare_results(query):
        actual, expected = [
            sorted(map(str, pg.execute_sql(f"SET search_path = {schema}; {query}")))
            for schema in ["remote", "plain"]
        ]
        assert actual == expected, query

    return compare_results


@pytest.mark.parametrize("settings", SETTINGS)
def test_query_results_match_local_table(pg, assert_same_results, settings):
    pg.execute_sql(SETTINGS[settings])
    for query in QUERIES:
        assert_same_results(query)


@pytest.mark.parametrize("settings", ["default", "pushdown"])
@pytest.mark.parametrize("begin", ["SELECT", "BEGIN"])
def test_write_results_match_local_table(pg, assert_same_results, settings, begin):
    pg.execute_sql(SETTINGS[settings])
    pg.execute_sql(begin)
    for write in WRITES:
        assert_same_results(write)
        assert_same_results("TABLE t UNION ALL TABLE low UNION ALL TABLE parent")
        assert_same_results("TABLE ids")


def test_lookup_joins_planned_by_geqo_match_local_table(pg, assert_same_results):
    pg.execute_sql(f"{SETTINGS['pushdown']}; SET geqo_threshold = 2")
    for query in QUERIES:
        if "JOIN" in query:
            assert_same_results(query)
    chain = "".join(f" LEFT JOIN t t{n} ON t{n}._id = id + {n}" for n in range(12))
    pg.execute_sql("RESET ALL; SET join_collapse_limit = 20")
    assert_same_results(f"SELECT * FROM ids {chain}")


def test_scrollable_holdable_cursor_matches_local_table(pg, assert_same_results):
    pg.execute_sql(SETTINGS["pushdown"])
    for query in [
        "SELECT * FROM ids JOIN t ON _id = id ORDER BY id",
        "SELECT k, count(*) FROM t GROUP BY k ORDER BY k",
        "SELECT * FROM t ORDER BY _id LIMIT 6 OFFSET 2",
        "SELECT * FROM t OFFSET 295",
    ]:
        assert_same_results(
            f"""BEGIN; CLOSE ALL; DECLARE c SCROLL CURSOR WITH HOLD FOR {query}; FETCH 2 FROM c;
            SAVEPOINT s; FETCH c; ROLLBACK TO s; MOVE -2 c; COMMIT; FETCH ALL FROM c"""
        )


def test_concurrently_updated_row_reevaluates_subqueries(pg, assert_same_results):
    pg.execute_sql(
        f"SET search_path = remote; {SETTINGS['pushdown']}; ALTER TABLE ids ADD total integer"
    )
    update = """UPDATE ids SET total = (SELECT count(*) FROM t WHERE k = id)
        + (SELECT sum(k) FROM generate_series(1, id) n JOIN t ON _id = n) WHERE id = 2"""
    with pg.open_session() as other_session, ThreadPoolExecutor() as pool:
        other_session.execute_sql("BEGIN; UPDATE remote.ids SET total = 0")
        update_future = pool.submit(pg.execute_sql, f"{update} RETURNING total")
        wait_until(
            lambda: other_session.fetch_value("SELECT count(*) FROM pg_locks WHERE NOT granted")
        )
        other_session.execute_sql("COMMIT")
        assert update_future.result() == [(43 + 3,)]


@pytest.mark.parametrize(
    "query",
    [
        '{"$text": {"$search": "even"}}',
        '{"$where": "this._id % 2 == 0"}',
        '{"at": {"$near": [0, 0], "$maxDistance": 1}}',
        '{"$and": [{"at": {"$nearSphere": [0, 0], "$maxDistance": 0.01}}]}',
    ],
)
def test_filter_option_with_find_only_operator_works_in_every_plan(pg, mongo, query):
    mongo.t.insert_many(
        {"_id": n, "k": n % 7, "name": ["even", "odd"][n % 2], "at": [n % 2 * 50, 0]}
        for n in range(2000)
    )
    mongo.t.create_index([("name", "text")])
    mongo.t.create_index([("at", "2d")])
    pg.create_foreign_table("t", COLUMNS, filter=query)
    pg.execute_sql(PARALLEL)
    assert pg.fetch_value("SELECT count(*) FROM t") == 1000
    assert pg.fetch_value("SELECT count(*) FROM t WHERE k % 1 = 0") == 1000
    assert pg.fetch_column("SELECT _id FROM t ORDER BY _id LIMIT 2") == [0, 2]
    assert pg.fetch_column(
        "SELECT _id FROM t WHERE name > 'a' COLLATE \"C\" AND _id IN (1, 2)"
    ) == [2]
    assert pg.fetch_column("SELECT _id FROM t WHERE k = 99 OR name = 'odd' OR _id = 4") == [4]
    assert pg.fetch_column("SELECT _id FROM generate_series(1, 2) n JOIN t ON _id = n") == [2]
    pg.execute_sql("ANALYZE t; CREATE SCHEMA imported")
    pg.execute_sql(
        f"IMPORT FOREIGN SCHEMA {mongo.name} FROM SERVER mongo INTO imported OPTIONS (filter %s)",
        query,
    )
    assert pg.fetch_column("SELECT DISTINCT name FROM imported.t") == ["even"]
    pg.execute_sql("UPDATE t SET k = 0 WHERE _id < 4")
    assert mongo.t.count_documents({"_id": {"$lt": 4}, "k": 0}) == 2


@pytest.fixture
def hosts(pg, mongo):
    """A foreign table whose second row can be decoded only with a subtransaction."""
    mongo.hosts.insert_many([{"_id": 1, "address": "10.0.0.1"}, {"_id": 2, "address": "none"}])
    pg.create_foreign_table(
        "hosts", "_id integer, address inet, more jsonb OPTIONS (metadata 'extra')"
    )
    pg.execute_sql("CREATE TABLE local AS SELECT generate_series(1, 100) AS id")
    return [("10.0.0.1", None), (None, {"address": "none"})]


def test_type_mismatch_goes_to_extra_column_in_plan_with_gather(pg, hosts):
    pg.execute_sql(PARALLEL)
    query = "SELECT address, more FROM hosts WHERE _id < (SELECT max(id) FROM local) ORDER BY _id"
    assert "Gather" in str(pg.execute_sql(f"EXPLAIN {query}"))
    assert pg.execute_sql(query) == hosts
    assert pg.notices == []


def test_type_mismatch_goes_to_extra_column_after_parallel_subquery(pg, hosts):
    pg.execute_sql(PARALLEL)
    query = """SELECT address, more FROM (SELECT max(id) FROM local) s, (TABLE hosts OFFSET 0) h
        WHERE _id < max ORDER BY _id"""
    assert "Gather" in str(pg.execute_sql(f"EXPLAIN {query}"))
    assert pg.execute_sql(query) == hosts

    # Later statements are not affected.
    later_plan = pg.fetch_value("EXPLAIN (ANALYZE, FORMAT JSON) SELECT id FROM local WHERE id = 1")
    assert later_plan[0]["Plan"]["Workers Launched"] > 0


@pytest.mark.parametrize("pg_server", ["postgres", "postgres_without_preload"], indirect=True)
@pytest.mark.parametrize(
    "source",
    [
        "hosts WHERE _id < (SELECT max(id) FROM local)",
        "local JOIN hosts ON id = _id",
        "local JOIN (TABLE hosts OFFSET 0) h ON id = _id",
        "(SELECT max(id) FROM local) s, (TABLE hosts OFFSET 0) h WHERE _id < max",
    ],
)
def test_type_mismatch_goes_to_extra_column_in_first_cached_plan(pg, hosts, source):
    with pg.open_session() as session:
        session.execute_sql(PARALLEL)
        session.execute_sql(f"PREPARE query AS SELECT address, more FROM {source} ORDER BY _id")
        for _ in range(2):
            assert session.execute_sql("EXECUTE query") == hosts


@pytest.mark.parametrize("pg_server", ["postgres", "postgres_without_preload"], indirect=True)
def test_cached_plan_data_reaches_parallel_workers(pg, mongo):
    mongo.t.insert_many({"_id": n, "k": n % 7, "name": f"n{n % 5}"} for n in range(3000))
    pg.create_foreign_table("t", COLUMNS)
    with pg.open_session() as session:
        session.execute_sql(f"""{PARALLEL}; SET cpu_operator_cost = 100;
            SET parallel_leader_participation = off; SET plan_cache_mode = force_generic_plan;
            PREPARE query(integer) AS
            SELECT _id FROM t WHERE (k = $1 OR name IN ('n1', 'n2')) AND k IS NOT NULL""")
        for k in [3, 4]:
            expected = [n for n in range(3000) if n % 7 == k or n % 5 in (1, 2)]
            assert sorted(session.fetch_column(f"EXECUTE query({k})")) == expected
        plan = str(session.execute_sql("EXPLAIN ANALYZE EXECUTE query(3)"))
    assert "Parallel Foreign Scan" in plan and "Workers Launched: 0" not in plan

    # The recheck would hide a filter that the workers had lost.
    assert "Rows Removed by Filter" not in plan


@pytest.mark.parametrize("join_method", ["hashjoin", "mergejoin", "nestloop"])
def test_row_identity_passes_whole_document_through_join(pg, mongo, join_method):
    """The junk column is a Var for cmax. Neither CASE nor a real cmax may interfere with it."""
    documents = [{"_id": n, "k": n, "unmapped": str(n) * 20_000} for n in range(20)]
    mongo.t.insert_many(documents)
    pg.create_foreign_table("t", "k integer, name text")
    pg.execute_sql(f"""CREATE TABLE local AS SELECT generate_series(0, 19, 2) AS id;
        SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_nestloop = off;
        SET enable_{join_method} = on; SET work_mem = '64kB'""")
    source = "local WHERE id = k AND CASE k % 4 WHEN 0 THEN true ELSE id > 10 END"
    update = f"UPDATE t SET k = CASE k WHEN 0 THEN 100 ELSE -k END FROM {source}"
    assert "t.cmax" in str(pg.execute_sql(f"EXPLAIN VERBOSE {update}"))
    expected = pg.execute_sql(
        "SELECT id, cmax::text FROM local WHERE id % 4 = 0 OR id > 10 ORDER BY id"
    )
    assert sorted(pg.execute_sql(f"{update} RETURNING id, local.cmax::text")) == expected
    for key, _ in expected:
        documents[key]["k"] = -key or 100
    assert list(mongo.t.find(sort=[("_id", 1)])) == documents

    pg.execute_sql("DELETE FROM t USING local WHERE id = k")
    assert list(mongo.t.find(sort=[("_id", 1)])) == [
        document for document in documents if document["k"] not in (2, 6, 10)
    ]


def test_inference_applies_filter_before_pipeline(pg, mongo):
    mongo.sales.insert_many([{"paid": True, "total": 2}, {"paid": False, "total": 5}])
    options = {
        "filter": '{"paid": true}',
        "pipeline": '[{"$group": {"_id": "all", "revenue": {"$sum": "$total"}}}]',
    }
    description = pg.execute_sql(
        "SELECT * FROM mongo_cdc.describe('mongo', %s, 'sales', %s)", mongo.name, options
    )
    assert "revenue" in str(description)


def test_row_lock_does_not_change_results(pg, assert_same_results):
    for query in ["t FOR UPDATE", "ids JOIN t ON _id = id FOR SHARE", "parts FOR KEY SHARE"]:
        assert_same_results(f"SELECT * FROM {query}")
    pg.execute_sql("ALTER FOREIGN TABLE remote.t OPTIONS (updatable 'false')")
    assert_same_results("SELECT * FROM ids JOIN t ON _id = id FOR UPDATE")
    assert_same_results("SELECT * FROM t ORDER BY _id LIMIT 3 FOR UPDATE")


def test_pattern_reads_collection_created_in_same_transaction(pg, mongo):
    mongo.log_1.insert_one({"_id": 1})
    for name in ["log_1", "log_2", "other"]:
        pg.create_foreign_table(name, "_id integer")
    pg.create_foreign_table("logs", "_id integer", collection="log_.*")
    with pg.transaction():
        pg.execute_sql("INSERT INTO log_2 VALUES (2); INSERT INTO other VALUES (0)")
        pg.execute_sql("INSERT INTO log_1 VALUES (3)")
        assert pg.fetch_column("TABLE logs ORDER BY 1") == [1, 2, 3]


def test_cursor_returns_all_rows_after_temp_file_limit_error(pg, mongo):
    mongo.t.insert_many({"_id": n, "name": "x" * 10_000} for n in range(1000))
    pg.create_foreign_table("t", COLUMNS, batch_size=100)
    with pg.transaction():
        pg.execute_sql("DECLARE c CURSOR FOR SELECT _id, length(name) FROM t; FETCH c")
        pg.execute_sql("SAVEPOINT s; SET temp_file_limit = '1MB'")
        with raises("configuration_limit_exceeded"):
            pg.execute_sql("INSERT INTO t VALUES (-1)")
        pg.execute_sql("ROLLBACK TO s")
        assert [key for key, _ in pg.execute_sql("FETCH ALL c")] == list(range(1, 1000))


def test_insert_with_case_folded_column_name_is_rejected(pg, mongo):
    mongo.people.insert_one({"_id": 1, "firstName": "Ada"})
    pg.create_foreign_table("people", "_id integer, firstName text")
    with raises(match='does not match field "firstName"'):
        pg.execute_sql("INSERT INTO people VALUES (2, 'Bob')")
    assert mongo.people.count_documents({}) == 1


def test_insert_succeeds_without_find_privilege(pg, deployment, mongo):
    pg.create_foreign_table("people", "_id integer, name text")
    with fail_point(deployment, mode={"times": 1}, failCommands=["find"], errorCode=13):
        pg.execute_sql("INSERT INTO people VALUES (2, 'Bob')")
    assert mongo.people.count_documents({}) == 1


def get_plan_text(pg, query):
    return "\n".join(pg.fetch_column(f"EXPLAIN {query}"))


@pytest.mark.parametrize(
    "last_document, options, query, projected",
    [
        ({}, {}, "TABLE t", False),
        ({}, {}, "SELECT _id FROM t", True),
        ({}, {"exclude_fields": "secret"}, "TABLE t", True),
        ({"blob": "x" * 5_000_000}, {}, "TABLE t", True),
    ],
)
def test_projection_is_sent_only_when_beneficial(
    pg, mongo, last_document, options, query, projected
):
    mongo.t.insert_many({"_id": i, "name": f"{i:0100}"} for i in range(10_000))
    mongo.t.insert_one({"_id": -1} | last_document)
    pg.create_foreign_table("t", "_id integer, name text", **options)
    assert ('"projection"' in get_plan_text(pg, query)) == projected
    assert len(pg.execute_sql(query)) == 10_001


def test_high_latency_disables_parallel_scan(pg, mongo, proxy):
    mongo.t.insert_many({"_id": i} for i in range(3000))
    pg.create_foreign_table("t", "_id integer")
    pg.execute_sql(f"{PARALLEL}; SET cpu_operator_cost = 10")
    query = "SELECT * FROM t WHERE mod(_id, 2) = 0"
    assert "Gather" in get_plan_text(pg, query)
    proxy.delay = 0.03
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", proxy.uri)
    assert "Gather" not in get_plan_text(pg, query)


def test_rare_field_differing_in_case_raises_no_error(pg, mongo):
    mongo.t.insert_many({"_id": i, "name" if i else "Name": "x" * 200} for i in range(10_000))
    pg.create_foreign_table("t", "_id integer, name text")
    assert pg.execute_sql("SELECT name FROM t LIMIT 1") == [(None,)]
    assert '"projection"' not in get_plan_text(pg, "TABLE t")
    assert len(pg.execute_sql("TABLE t")) == 10_000


@pytest.mark.parametrize("method", ["btree", "hash", "brin"])
def test_statistics_hook_does_not_affect_local_tables(pg, mongo, method):
    mongo.t.insert_many({"_id": i, "n": i % 2} for i in range(300))
    pg.create_foreign_table("t", "_id integer, n integer")
    pg.execute_sql(f"CREATE TABLE local AS TABLE t; CREATE INDEX ON local USING {method} (n)")
    for statistics in "SELECT", "ANALYZE local":
        pg.execute_sql(statistics)
        assert sorted(pg.execute_sql("SELECT n, count(*) FROM t GROUP BY 1")) == [
            (0, 150),
            (1, 150),
        ]
        assert pg.fetch_value("SELECT count(*) FROM local WHERE n = 1") == 150
        assert (
            pg.fetch_value("SELECT count(*) FROM local JOIN t USING (_id) WHERE local.n = 1") == 150
        )


def test_update_detects_conflict_on_column_read_by_subquery(pg, mongo):
    mongo.t.insert_one({"_id": 1, "k": 1})
    pg.create_foreign_table("t", COLUMNS)
    change = '{"update": "t", "updates": [{"q": {}, "u": {"$set": {"k": 2}}}]}'
    with raises("serialization_failure"):
        pg.execute_sql(
            """UPDATE t SET name = mongo_cdc.command('mongo', %s, %s)
            WHERE _id IN (SELECT max(n) FROM generate_series(1, 3) n WHERE n <= k)""",
            mongo.name,
            change,
        )


def test_write_by_ctid_is_rejected(pg, mongo, assert_same_results):
    for write in [
        "DELETE FROM remote.t WHERE ctid IN (SELECT ctid FROM remote.t LIMIT 10)",
        "UPDATE remote.parts SET k = 0 WHERE ctid = (SELECT min(ctid) FROM remote.low)",
    ]:
        with raises("feature_not_supported", match="by ctid"):
            pg.execute_sql(write)
    assert_same_results(
        "DELETE FROM t USING ids WHERE ids.ctid = '(0,1)' AND _id = id RETURNING t.*"
    )
