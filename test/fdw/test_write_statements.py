"""The effect of INSERT, COPY, UPDATE, DELETE and TRUNCATE on documents."""

import io

import pytest
from bson import Int64, ObjectId

from support import raises
from support.writes import each_delete_strategy, on_replica_set_and_standalone

OBJECT_ID_HEX = "65000000000000000000002a"


def find_documents(collection):
    return list(collection.find().sort("_id"))


def execute_and_count_rows(pg, statement):
    with pg.cursor() as cursor:
        cursor.execute(statement)
        return cursor.rowcount


@on_replica_set_and_standalone
def test_insert_uses_or_generates_id(pg, mongo):
    pg.create_foreign_table("t", "_id text, n integer, s text")
    assert pg.fetch_value("INSERT INTO t (_id, n) VALUES ('k', 1) RETURNING _id") == "k"
    generated_id = pg.fetch_value("INSERT INTO t (n) VALUES (2) RETURNING _id")
    assert find_documents(mongo.t) == [
        {"_id": "k", "n": 1},
        {"_id": ObjectId(generated_id), "n": 2},
    ]
    with raises("unique_violation", '_id "k"'):
        pg.execute_sql("INSERT INTO t (_id) VALUES ('k')")

    pg.create_foreign_table("numbered", "_id bigint")
    with raises("not_null_violation", "requires a value"):
        pg.execute_sql("INSERT INTO numbered DEFAULT VALUES")
    pg.create_foreign_table("uuids", "_id uuid")
    assert pg.execute_sql("INSERT INTO uuids DEFAULT VALUES RETURNING _id") == pg.execute_sql(
        "TABLE uuids"
    )


@on_replica_set_and_standalone
def test_update_modifies_only_assigned_columns(pg, mongo):
    mongo.t.insert_one({"_id": 1, "n": 1, "x": 2.5, "ref": ObjectId(), "s": "a", "other": [1]})
    pg.create_foreign_table(
        "t",
        "_id integer, n bigint, x numeric, ref text, s text, absent text,"
        " source text OPTIONS (metadata 'collection_name')",
    )
    pg.execute_sql(
        f"UPDATE t SET n = 7, x = 3, ref = '{OBJECT_ID_HEX}', s = NULL, source = 'elsewhere'"
    )
    (stored,) = find_documents(mongo.t)
    assert stored == {
        "_id": 1,
        "n": 7,
        "x": 3,
        "ref": ObjectId(OBJECT_ID_HEX),
        "s": None,
        "other": [1],
    }
    assert (type(stored["n"]), type(stored["x"])) == (int, float)

    pg.execute_sql("UPDATE t SET n = 1e10, ref = 'no longer hex'")
    assert mongo.t.count_documents({"n": {"$type": "long"}, "ref": "no longer hex"}) == 1


@on_replica_set_and_standalone
def test_insert_with_primary_key_upserts(pg, mongo):
    mongo.t.insert_one({"_id": 1, "n": 1, "s": "a", "other": True})
    pg.create_foreign_table("t", "_id integer, n bigint, s text", primary_key="_id")
    pg.execute_sql("INSERT INTO t VALUES (1, 5, NULL), (2, 6, NULL), (3, 7, 'c'), (3, 8, NULL)")
    stored = find_documents(mongo.t)
    assert stored == [
        {"_id": 1, "n": 5, "s": None, "other": True},
        {"_id": 2, "n": 6},
        {"_id": 3, "n": 8, "s": None},
    ]
    assert [type(document["n"]) for document in stored] == [int, Int64, Int64]


@on_replica_set_and_standalone
def test_upsert_sets_null_over_value_from_earlier_batch(pg, mongo):
    pg.create_foreign_table(
        "t", '_id integer, s text, "a.b" text', primary_key="_id", sink_buffer_flush_max_rows=1
    )
    pg.execute_sql("INSERT INTO t VALUES (1, 'x', 'y'), (1, NULL, NULL)")
    assert find_documents(mongo.t) == [{"_id": 1, "s": None, "a": {"b": None}}]


@on_replica_set_and_standalone
def test_upsert_matches_compound_key(pg, mongo):
    pg.create_foreign_table("t", "_id text, a integer, b text, n integer", primary_key="a, b")
    first = pg.fetch_column("INSERT INTO t (a, b, n) VALUES (1, 'x', 1), (1, 'x', 2) RETURNING _id")
    pg.execute_sql("INSERT INTO t (a, b, n) VALUES (1, 'y', 3), (1, 'x', 4)")
    upserted_id = pg.fetch_value("INSERT INTO t (a, b, n) VALUES (1, 'x', 5) RETURNING _id")
    assert first == [upserted_id, upserted_id] == [str(mongo.t.find_one({"b": "x"})["_id"])] * 2
    assert pg.execute_sql("SELECT b, n FROM t ORDER BY b") == [("x", 5), ("y", 3)]
    assert mongo.t.index_information()["primary_key"]["unique"]
    with raises("not_null_violation", '"b"'):
        pg.execute_sql("INSERT INTO t (a) VALUES (1)")


def test_upsert_matches_key_fields_inside_id(pg, mongo):
    pg.create_foreign_table(
        "t", '"_id.a" integer, "_id.b" text, n integer', primary_key="_id.a, _id.b"
    )
    pg.execute_sql("INSERT INTO t VALUES (1, 'x', 1)")
    pg.execute_sql("INSERT INTO t VALUES (1, 'x', 2)")
    assert find_documents(mongo.t) == [{"_id": {"a": 1, "b": "x"}, "n": 2}]


def test_upsert_matches_id_by_its_text_form(pg, mongo):
    mongo.t.insert_many([{"_id": 5}, {"_id": OBJECT_ID_HEX}])
    pg.create_foreign_table("t", "_id text, n integer", primary_key="_id")
    pg.execute_sql(f"INSERT INTO t VALUES ('5', 1), ('{OBJECT_ID_HEX}', 2)")
    assert find_documents(mongo.t) == [{"_id": 5, "n": 1}, {"_id": OBJECT_ID_HEX, "n": 2}]


def test_upsert_and_truncate_respect_table_filter(pg, mongo):
    mongo.t.insert_many([{"_id": 1, "owner": "other"}, {"_id": 2, "owner": "me"}])
    pg.create_foreign_table(
        "t", "_id integer, n integer", primary_key="_id", filter='{"owner": "me"}'
    )
    with raises("unique_violation"):
        pg.execute_sql("INSERT INTO t VALUES (1, 1)")
    pg.execute_sql("INSERT INTO t VALUES (2, 2)")
    assert pg.execute_sql("TABLE t") == [(2, 2)]
    pg.execute_sql("TRUNCATE t")
    assert find_documents(mongo.t) == [{"_id": 1, "owner": "other"}]


def test_upsert_of_large_documents_preserves_field_types(pg, mongo):
    mongo.t.insert_many([{"_id": i, "n": 0, "pad": "x" * 6_000_000} for i in range(4)])
    pg.create_foreign_table("t", "_id integer, n bigint", primary_key="_id")
    pg.execute_sql("INSERT INTO t SELECT i, 1 FROM generate_series(0, 3) i")
    assert mongo.t.count_documents({"n": {"$eq": 1, "$type": "int"}}) == 4


@pytest.mark.on("sharded")
def test_writes_to_sharded_collection_target_correct_documents(pg, mongo, deployment):
    admin, name = deployment.client.admin, f"{mongo.name}.t"
    admin.command("enableSharding", mongo.name)
    admin.command("shardCollection", name, key={"r": 1})
    admin.command("split", name, middle={"r": "m"})
    admin.command("moveChunk", name, find={"r": "a"}, to="shard0")
    admin.command("moveChunk", name, find={"r": "z"}, to="shard1")
    pg.create_foreign_table("t", "_id text, r text, n integer", primary_key="_id")
    for n in (1, 2):
        pg.execute_sql("INSERT INTO t VALUES ('k', 'a', %s)", n)
    assert find_documents(mongo.t) == [{"_id": "k", "r": "a", "n": 2}]
    pg.execute_sql("INSERT INTO t VALUES ('k', 'z', 3)")
    assert find_documents(mongo.t) == [{"_id": "k", "r": "z", "n": 3}]

    mongo.t.insert_many([{"_id": "k", "r": "a", "n": 0}, {"_id": "j", "r": "b", "n": 0}])
    pg.execute_sql("UPDATE t SET n = n + 10")
    pg.execute_sql("DELETE FROM t WHERE _id = 'k' AND r = 'z'")
    pg.execute_sql("UPDATE t SET r = 'y' || r")
    assert pg.execute_sql("TABLE t ORDER BY 1") == [("j", "yb", 10), ("k", "ya", 10)]


@on_replica_set_and_standalone
@each_delete_strategy
def test_delete_strategy_determines_remaining_rows(pg, mongo, strategy, expected_rows):
    pg.create_foreign_table("t", "_id integer, s text", sink_delete_strategy=strategy)
    pg.execute_sql("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')")
    assert execute_and_count_rows(pg, "DELETE FROM t WHERE _id = 1") == ("IGNORE" not in strategy)
    pg.execute_sql("UPDATE t SET s = NULL WHERE _id = 2")
    pg.execute_sql("UPDATE t SET _id = 30 WHERE _id = 3")
    assert pg.execute_sql("TABLE t ORDER BY 1") == expected_rows
    pg.execute_sql("TRUNCATE t")
    assert mongo.t.count_documents({}) == (len(expected_rows) if "IGNORE" in strategy else 0)


@on_replica_set_and_standalone
def test_id_update_preserves_unmapped_fields(pg, mongo):
    mongo.t.insert_many([{"_id": i, "other": i} for i in range(1, 6)])
    pg.create_foreign_table("t", "_id integer")
    pg.execute_sql("UPDATE t SET _id = _id - 1")
    moved = [{"_id": i - 1, "other": i} for i in range(1, 6)]
    assert find_documents(mongo.t) == moved
    with raises("unique_violation"):
        pg.execute_sql("UPDATE t SET _id = 1 WHERE _id = 0")
    assert find_documents(mongo.t) == moved


@on_replica_set_and_standalone
def test_id_update_succeeds_with_unique_index(pg, mongo):
    mongo.t.create_index("email", unique=True)
    mongo.t.insert_one({"_id": 1, "email": "a"})
    pg.create_foreign_table("t", "_id integer")
    assert pg.fetch_value("UPDATE t SET _id = 2 RETURNING _id") == pg.fetch_value("TABLE t") == 2
    pg.execute_sql("ALTER TABLE t OPTIONS (sink_delivery_guarantee 'none')")
    with raises("feature_not_supported", "needs a MongoDB transaction"):
        pg.execute_sql("UPDATE t SET _id = 3")
    assert mongo.t.count_documents({"email": "a"}) == 1


@on_replica_set_and_standalone
def test_join_writes_each_document_once(pg, mongo):
    mongo.t.insert_many([{"_id": 1, "n": 0}, {"_id": 2, "n": 0}])
    pg.create_foreign_table("t", "_id integer, n integer")
    pg.execute_sql("CREATE TABLE keys AS SELECT 1 AS k FROM generate_series(1, 3)")
    assert execute_and_count_rows(pg, "UPDATE t SET n = n + 1 FROM keys WHERE _id = k") == 1
    assert pg.execute_sql("DELETE FROM t USING keys WHERE _id = k RETURNING t.*") == [(1, 1)]
    assert pg.execute_sql("TABLE t") == [(2, 0)]


@on_replica_set_and_standalone
@pytest.mark.parametrize("guarantee", ["at-least-once", "none"])
def test_statement_does_not_see_its_own_writes(pg, mongo, guarantee):
    pg.create_foreign_table(
        "t",
        "_id integer, n integer",
        batch_size=10,
        sink_buffer_flush_max_rows=7,
        sink_delivery_guarantee=guarantee,
    )
    pg.execute_sql("INSERT INTO t SELECT i, 0 FROM generate_series(1, 50) i")
    assert execute_and_count_rows(pg, "INSERT INTO t SELECT _id + 50, n FROM t") == 50
    assert execute_and_count_rows(pg, "UPDATE t SET _id = _id + 100, n = n + 1") == 100
    assert pg.execute_sql("SELECT count(*), min(_id), sum(n) FROM t") == [(100, 101, 100)]
    assert execute_and_count_rows(pg, "DELETE FROM t") == 100
    assert find_documents(mongo.t) == []


@on_replica_set_and_standalone
@pytest.mark.parametrize("returning", ["", "RETURNING _id"])
def test_on_conflict_do_nothing_skips_duplicates(pg, mongo, returning):
    mongo.t.create_index("email", unique=True, sparse=True)
    mongo.t.insert_one({"_id": 1, "email": "a"})
    pg.create_foreign_table("t", "_id integer, email text", sink_buffer_flush_max_rows=3)
    rows = "(1, 'x'), (2, 'a'), (3, 'b'), (3, 'c'), (4, 'b'), (5, NULL), (6, NULL)"
    assert (
        execute_and_count_rows(
            pg, f"INSERT INTO t VALUES {rows} ON CONFLICT DO NOTHING {returning}"
        )
        == 3
    )
    assert pg.execute_sql("TABLE t ORDER BY 1") == [(1, "a"), (3, "b"), (5, None), (6, None)]


@on_replica_set_and_standalone
@pytest.mark.parametrize("options", [{}, {"primary_key": "_id"}])
def test_copy_inserts_all_rows_or_none(pg, mongo, options):
    pg.create_foreign_table("t", "_id integer, removed text, s text", **options)
    pg.execute_sql("ALTER TABLE t DROP COLUMN removed")
    pg.cursor().copy_expert("COPY t FROM STDIN", io.StringIO("1\ta\n2\t\\N\n"))
    assert find_documents(mongo.t) == [{"_id": 1, "s": "a"}, {"_id": 2}]
    with raises("invalid_text_representation"):
        pg.cursor().copy_expert("COPY t FROM STDIN", io.StringIO("3\tc\nfour\td\n"))
    assert mongo.t.count_documents({}) == 2


@on_replica_set_and_standalone
def test_writes_are_routed_to_foreign_partitions(pg, mongo):
    pg.execute_sql("CREATE TABLE p (_id integer, year integer, n integer) PARTITION BY LIST (year)")
    pg.execute_sql("CREATE TABLE recent PARTITION OF p FOR VALUES IN (3)")
    pg.execute_sql("CREATE FOREIGN TABLE one PARTITION OF p FOR VALUES IN (1) SERVER mongo")
    pg.create_foreign_table("two", "n integer, year integer, _id integer")
    pg.execute_sql("ALTER TABLE p ATTACH PARTITION two FOR VALUES IN (2)")
    pg.execute_sql("INSERT INTO p SELECT i, 1 + i % 3, 0 FROM generate_series(1, 6) i")
    pg.cursor().copy_expert("COPY p FROM STDIN", io.StringIO("7\t2\t0\n"))
    assert (
        execute_and_count_rows(
            pg, "INSERT INTO p VALUES (7, 2, 9), (8, 2, 0) ON CONFLICT DO NOTHING"
        )
        == 1
    )
    pg.execute_sql("UPDATE p SET n = n + _id, year = least(year, 2)")
    assert pg.execute_sql("DELETE FROM p WHERE n = 4 RETURNING *") == [(4, 2, 4)]
    assert pg.fetch_column("SELECT n FROM two ORDER BY 1") == [1, 2, 5, 7, 8]
    with raises("check_violation", "partition constraint"):
        pg.execute_sql("UPDATE p SET year = 2 WHERE _id = 3")
    pg.execute_sql("TRUNCATE p")
    assert find_documents(mongo.one) == find_documents(mongo.two) == []


@pytest.mark.parametrize("guarantee", ["at-least-once", "none"])
def test_row_triggers_fire_on_foreign_table(pg, mongo, guarantee):
    pg.create_foreign_table(
        "t", "_id text, n integer, doubled integer", sink_delivery_guarantee=guarantee
    )
    pg.create_foreign_table("log", "operation text, key text, row_count bigint")
    pg.execute_sql("""
        CREATE FUNCTION set_doubled() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            NEW.doubled = NEW.n * 2;
            RETURN CASE WHEN NEW.n > 0 THEN NEW END;
        END $$;
        CREATE FUNCTION log_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO log SELECT TG_OP, coalesce(NEW._id, OLD._id), count(*) FROM t;
            RETURN NULL;
        END $$;
        CREATE TRIGGER set_doubled BEFORE INSERT OR UPDATE ON t
            FOR EACH ROW EXECUTE FUNCTION set_doubled();
        CREATE TRIGGER log_change AFTER INSERT OR UPDATE OR DELETE ON t
            FOR EACH ROW EXECUTE FUNCTION log_change();
        """)
    key = pg.fetch_value("INSERT INTO t (n) VALUES (1), (0) RETURNING _id")
    pg.execute_sql("UPDATE t SET n = 5")
    assert find_documents(mongo.t) == [{"_id": ObjectId(key), "n": 5, "doubled": 10}]
    pg.execute_sql("DELETE FROM t")
    assert pg.execute_sql("TABLE log") == [
        ("INSERT", key, 1),
        ("UPDATE", key, 1),
        ("DELETE", key, 0),
    ]


def test_operator_like_strings_are_written_literally(pg, mongo):
    operator_like = ["$x", '{"$ne": 1}', "$$ROOT"]
    mongo.t.insert_one({"_id": "other", "k": "other", "s": "other"})
    pg.create_foreign_table("t", "_id text, k text, s text", primary_key="k")
    for _ in range(2):
        pg.execute_sql("INSERT INTO t SELECT v, v, v FROM unnest(%s) v", operator_like)
    pg.execute_sql("UPDATE t SET s = k || '!' WHERE s = k AND k <> 'other'")
    assert find_documents(mongo.t) == [
        {"_id": v, "k": v, "s": v + "!" * (v in operator_like)}
        for v in sorted(operator_like + ["other"])
    ]


@pytest.mark.parametrize(
    "options, reason",
    [({"updatable": "false"}, "updatable"), ({"pipeline": "[]"}, "pipeline")]
    + [({"collection": "t.*"}, "pattern")],
)
def test_read_only_table_rejects_writes(pg, options, reason):
    pg.create_foreign_table("r", "_id integer", **options)
    for statement in ("INSERT INTO r VALUES (1)", "DELETE FROM r", "TRUNCATE r"):
        with raises("object_not_in_prerequisite_state", reason):
            pg.execute_sql(statement)


@on_replica_set_and_standalone
def test_mongodb_write_error_identifies_row(pg, mongo):
    mongo.create_collection("t", validator={"n": {"$gte": 0}})
    mongo.command("create", "v", viewOn="t", pipeline=[])
    pg.create_foreign_table("t", "_id integer, n integer")
    pg.create_foreign_table("v", "_id integer")
    with raises("check_violation", "row with _id 2 "):
        pg.execute_sql("INSERT INTO t VALUES (1, 1), (2, -1)")
    with raises("wrong_object_type", "view"):
        pg.execute_sql("INSERT INTO v VALUES (5), (6)")


def test_writes_invalidate_lookup_cache(pg, mongo):
    mongo.t.insert_one({"_id": 1, "n": 0})
    pg.create_foreign_table("t", "_id integer, n integer", lookup_cache="partial")
    query = "SELECT n FROM t WHERE _id = 1"
    assert pg.fetch_value(query) == 0
    pg.execute_sql("UPDATE t SET n = 1")
    assert pg.fetch_value(query) == 1
    pg.execute_sql("BEGIN; UPDATE t SET n = 2; SAVEPOINT s; UPDATE t SET n = 3")
    assert pg.fetch_value(query) == 3
    assert pg.fetch_value(f"ROLLBACK TO s; {query}") == 2
    assert pg.fetch_value(f"ROLLBACK; {query}") == 1


@pytest.mark.parametrize("guarantee", ["at-least-once", "none"])
@pytest.mark.parametrize(
    "options, clause", [({}, ""), ({"primary_key": "_id"}, ""), ({}, "ON CONFLICT DO NOTHING")]
)
def test_statement_can_reinsert_keys_that_it_deletes(pg, mongo, guarantee, options, clause):
    mongo.t.insert_many({"_id": i, "n": 0} for i in range(20))
    pg.create_foreign_table(
        "t", "_id integer, n integer", sink_delivery_guarantee=guarantee, **options
    )
    for n, returned in enumerate(["_id", "*"], 1):
        pg.execute_sql(f"""WITH removed AS (DELETE FROM t RETURNING {returned})
            INSERT INTO t SELECT _id, {n} FROM removed {clause}""")
        assert find_documents(mongo.t) == [{"_id": i, "n": n} for i in range(20)]


@pytest.mark.parametrize("guarantee", ["at-least-once", "none"])
def test_function_sees_rows_written_by_calling_statement(pg, mongo, guarantee):
    mongo.t.insert_one({"_id": 0})
    pg.create_foreign_table(
        "t", "_id integer", primary_key="_id", sink_delivery_guarantee=guarantee
    )
    for name, handler in [
        ("next", ""),
        ("next_with_handler", "EXCEPTION WHEN no_data_found THEN RETURN 0;"),
    ]:
        pg.execute_sql(f"""CREATE FUNCTION {name}() RETURNS integer LANGUAGE plpgsql
            AS 'BEGIN RETURN (SELECT max(_id) + 1 FROM t); {handler} END'""")
    insert = "INSERT INTO t SELECT {} FROM generate_series(1, 3) n"
    for key in ["next()", "next_with_handler()", "CASE n WHEN 1 THEN 7 ELSE next() END"]:
        pg.execute_sql(insert.format(key))
    pg.execute_sql(insert.format("next()") + " ON CONFLICT DO NOTHING")
    assert find_documents(mongo.t) == [{"_id": i} for i in range(13)]
    for clause in ["", " ON CONFLICT DO NOTHING"]:
        dependent_insert = insert.format(
            "CASE n WHEN 1 THEN (SELECT max(_id) + 1 FROM t) ELSE next_with_handler() END"
        )
        with raises("feature_not_supported", match="sink_buffer_flush_max_rows"):
            pg.execute_sql(dependent_insert + clause)
        pg.execute_sql("ALTER TABLE t OPTIONS (sink_buffer_flush_max_rows '1')")
        pg.execute_sql(dependent_insert + clause)
        pg.execute_sql("ALTER TABLE t OPTIONS (DROP sink_buffer_flush_max_rows)")
    assert find_documents(mongo.t) == [{"_id": i} for i in range(19)]


def test_buffered_rows_of_failed_statement_are_discarded(pg, mongo):
    pg.create_foreign_table("t", "_id integer", primary_key="_id")
    pg.execute_sql("""CREATE FUNCTION failing() RETURNS integer LANGUAGE sql
            AS 'INSERT INTO t SELECT 6 / n FROM generate_series(-3, 0) n; SELECT 1';
        DO $$ DECLARE n integer; BEGIN
            BEGIN n := failing(); EXCEPTION WHEN division_by_zero THEN END;
            INSERT INTO t VALUES (1);
        END $$""")
    assert find_documents(mongo.t) == [{"_id": 1}]


def test_conflict_on_collated_id_is_not_retried(pg, mongo):
    mongo.create_collection("t", collation={"locale": "en", "strength": 2})
    pg.create_foreign_table("t", "_id text")
    assert (
        execute_and_count_rows(pg, "INSERT INTO t VALUES ('Ada'), ('Ada') ON CONFLICT DO NOTHING")
        == 1
    )
    with raises("unique_violation"):
        pg.execute_sql("INSERT INTO t VALUES ('ada') ON CONFLICT DO NOTHING")
