"""Datums to BSON: types, paths, whole documents, and preservation of unmodified fields."""

import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import bson
import pytest
from bson import Binary, Code, Decimal128, Int64, ObjectId, Regex, Timestamp
from bson.codec_options import CodecOptions
from bson.raw_bson import RawBSONDocument

from support import raises

OBJECT_ID_HEX = "65000000000000000000002a"
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
UUID_BYTES = bytes.fromhex(UUID.replace("-", ""))
CREATE_TYPES = """
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TYPE item AS (sku text, qty integer);
    CREATE DOMAIN positive AS integer CHECK (VALUE > 0);
"""

# A column's type, its bson_type, a literal, and the expected BSON value.
ENCODING_CASES = [
    ("smallint", None, "7", 7),
    ("bigint", None, "7", Int64(7)),
    ("bigint", "int", "7", 7),
    ("bigint", "int", "4000000000", Int64(4000000000)),
    ("integer", "double", "7", 7.0),
    ("real", None, "0.1", 0.1),
    ("float8", None, "-Infinity", float("-inf")),
    ("float8", "decimal", "0.1", Decimal128("0.1")),
    ("numeric", None, "1.50", Decimal128("1.50")),
    ("numeric", None, "NaN", Decimal128("NaN")),
    ("numeric", None, "9" * 34, Decimal128("9" * 34)),
    ("numeric", "double", "19.99", 19.99),
    ("numeric", "number", "5", 5),
    ("numeric", "number", "0.5", 0.5),
    ("boolean", None, "t", True),
    ("timestamptz", None, "1969-12-31 23:59:59.999Z", datetime(1969, 12, 31, 23, 59, 59, 999000)),
    ("timestamptz", "timestamp", "1970-01-01 00:01Z", Timestamp(60, 0)),
    ("date", None, "2024-05-01", datetime(2024, 5, 1)),
    ("time", None, "12:30", datetime(1970, 1, 1, 12, 30)),
    ("timetz", None, "12:30+00", datetime(1970, 1, 1, 12, 30)),
    ("bytea", None, "\\x00ff", b"\0\xff"),
    ("bytea", "objectId", "\\x" + OBJECT_ID_HEX, ObjectId(OBJECT_ID_HEX)),
    ("uuid", None, UUID, Binary(UUID_BYTES, 4)),
    ("uuid", "string", UUID, UUID),
    ("text", None, OBJECT_ID_HEX, OBJECT_ID_HEX),
    ("text", "objectId", OBJECT_ID_HEX, ObjectId(OBJECT_ID_HEX)),
    ("text", "long", "5", Int64(5)),
    ("text", "bool", "true", True),
    ("text", "date", "2024-05-01T00:00:00Z", datetime(2024, 5, 1)),
    ("text", "regex", "/a/b/i", Regex("a/b", "i")),
    ("text", "javascript", "f()", Code("f()")),
    ("char(4)", None, "é", "é"),
    ("name", None, "n", "n"),
    ("mood", None, "glad", "glad"),
    ("positive", None, "1", 1),
    ("inet", None, "10.0.0.0/8", "10.0.0.0/8"),
    ("interval", None, "-1 day +2 hours", "-1 days +02:00:00"),
    ("integer[]", None, "{{1,NULL},{3,4}}", [[1, None], [3, 4]]),
    ("integer[]", None, "{}", []),
    ("text[]", "objectId", "{%s}" % OBJECT_ID_HEX, [ObjectId(OBJECT_ID_HEX)]),
    ("item[]", None, '{"(a,1)","(b,)"}', [{"sku": "a", "qty": 1}, {"sku": "b"}]),
    ("json", None, '{"b": 1, "a": [0.5]}', {"b": 1, "a": [0.5]}),
    ("jsonb", None, '{"r": {"$oid": "%s"}}' % OBJECT_ID_HEX, {"r": ObjectId(OBJECT_ID_HEX)}),
    ("jsonb", None, "9007199254740993", Int64(9007199254740993)),
]


def find_raw_documents(collection):
    raw = collection.with_options(codec_options=CodecOptions(document_class=RawBSONDocument))
    return [document.raw for document in raw.find().sort("_id")]


def assert_documents_equal(collection, *documents):
    """Compares `collection` with `documents`, including BSON types and field order."""
    assert repr(list(collection.find().sort("_id"))) == repr(
        [bson.decode(bson.encode(d), collection.codec_options) for d in documents]
    )
    assert find_raw_documents(collection) == list(map(bson.encode, documents))


def test_every_type_round_trips(pg, mongo):
    pg.execute_sql(CREATE_TYPES + "SET intervalstyle = sql_standard")
    columns = [
        f"c{i} {type_name}" + (f" OPTIONS (bson_type '{declared}')" if declared else "")
        for i, (type_name, declared, _, _) in enumerate(ENCODING_CASES)
    ]
    pg.create_foreign_table("t", ", ".join(["_id integer", *columns]))
    pg.execute_sql("CREATE TABLE local (LIKE t)")
    pg.execute_sql(
        "INSERT INTO local VALUES %s", (1, *(literal for _, _, literal, _ in ENCODING_CASES))
    )
    pg.execute_sql("INSERT INTO t TABLE local")
    assert_documents_equal(
        mongo.t, {"_id": 1} | {f"c{i}": row[3] for i, row in enumerate(ENCODING_CASES)}
    )
    assert pg.fetch_value("SELECT t::text FROM t") == pg.fetch_value(
        "SELECT local::text FROM local"
    )


@pytest.mark.on("replica_set", "standalone")
def test_unrepresentable_value_raises_error_and_writes_nothing(pg, mongo):
    pg.create_foreign_table(
        "t",
        "_id integer, n numeric, s text, j jsonb, at timestamptz, m money,"
        " ref text OPTIONS (bson_type 'objectId'), n64 numeric OPTIONS (bson_type 'long')",
    )
    for column, value, sqlstate in [
        ("n", "1" * 35, "numeric_value_out_of_range"),
        ("n", "1e7000", "numeric_value_out_of_range"),
        ("s", "repeat('x', 16777216)", "program_limit_exceeded"),
        ("j", "(repeat('[', 200) || repeat(']', 200))::jsonb", "program_limit_exceeded"),
        ("j", """'{"$oid": "no"}'""", "invalid_text_representation"),
        ("at", "'infinity'", "datetime_field_overflow"),
        ("m", "1::money", "datatype_mismatch"),
        ("ref", "'no hex'", "data_exception"),
        ("n64", "1.5", "data_exception"),
    ]:
        with raises(sqlstate, "_id 2"):
            pg.execute_sql(f"INSERT INTO t (_id, {column}) VALUES (1, NULL), (2, {value})")
    assert find_raw_documents(mongo.t) == []
    pg.execute_sql(
        "INSERT INTO t (_id, j) VALUES (1, (repeat('[', 179) || repeat(']', 179))::jsonb)"
    )


def test_json_numbers_become_nearest_double_or_integer(pg, mongo):
    generator = random.Random(1)
    numbers = ["0", "-0", "0.0", "-0.0", "1.0", "1e2", "-2147483648", "2147483648"]
    for _ in range(2000):
        digits = Decimal(generator.randint(-(limit := 10 ** generator.randint(1, 15) - 1), limit))
        numbers.append(f"{digits.scaleb(-generator.randint(0, 15)):f}")
    text = f"[{', '.join(numbers)}]"
    pg.create_foreign_table("t", "v json")
    pg.execute_sql("INSERT INTO t VALUES (%s)", text)
    assert json.dumps(mongo.t.find_one()["v"]) == json.dumps(json.loads(text))


def test_timestamp_is_truncated_to_milliseconds_except_in_key(pg):
    pg.create_foreign_table("t", "_id timestamp, at timestamp")
    with_microseconds = "'2024-05-01 00:00:00.123456'"
    assert (
        pg.fetch_value(
            f"INSERT INTO t VALUES ('epoch', {with_microseconds}) RETURNING at"
        ).microsecond
        == 123000
    )
    with raises("datetime_field_overflow", "key"):
        pg.execute_sql(f"INSERT INTO t VALUES ({with_microseconds})")


def test_path_columns_write_nested_fields(pg, mongo):
    pg.create_foreign_table(
        "t",
        "_id integer, \"maker.city\" text, second text OPTIONS (field 'parts.1.name'),"
        " dotted integer OPTIONS (field 'a\\.b')",
    )
    pg.execute_sql("INSERT INTO t VALUES (1, 'Oslo', 'bolt')")
    mongo.t.insert_many([{"_id": 2, "maker": None}, {"_id": 3, "maker": {"zip": 1}, "z": 0}])
    pg.execute_sql("""UPDATE t SET "maker.city" = 'Rome'""")
    pg.execute_sql("UPDATE t SET second = 'nut' WHERE _id < 3")
    parts = [None, {"name": "nut"}]
    assert_documents_equal(
        mongo.t,
        {"_id": 1, "maker": {"city": "Rome"}, "parts": parts},
        {"_id": 2, "maker": {"city": "Rome"}, "parts": parts},
        {"_id": 3, "maker": {"zip": 1, "city": "Rome"}, "z": 0},
    )
    mongo.t.insert_one({"_id": 4, "maker": "Acme"})
    with raises("datatype_mismatch", "BSON string"):
        pg.execute_sql("""UPDATE t SET "maker.city" = 'Bern'""")
    if mongo.client.server_info()["versionArray"][0] >= 5:
        pg.execute_sql("UPDATE t SET dotted = 1 WHERE _id = 4")
        assert mongo.t.find_one({"_id": 4}) == {"_id": 4, "maker": "Acme", "a.b": 1}


def test_container_update_preserves_unmapped_fields_and_types(pg, mongo):
    items = [{"qty": Int64(1), "sku": "a", "note": 1}, {"sku": "b", "note": 2}]
    nested = {"z": Int64(1), "secret": 1, "a": 2.0, "removed": 0}
    mongo.t.insert_one(
        {"_id": 1, "items": items, "o": nested, "refs": ["x", ObjectId(OBJECT_ID_HEX)]}
    )
    pg.execute_sql(CREATE_TYPES)
    pg.create_foreign_table(
        "t", "_id int, items item[], o jsonb, refs text[]", exclude_fields="o.secret"
    )
    pg.execute_sql(
        "UPDATE t SET items[1].qty = 5, o = o - 'removed' || '{\"a\": 3}', refs = refs[2:]"
    )
    items[0]["qty"] = Int64(5)
    other_fields = {"o": {"z": Int64(1), "secret": 1, "a": 3.0}, "refs": [ObjectId(OBJECT_ID_HEX)]}
    assert_documents_equal(mongo.t, {"_id": 1, "items": items} | other_fields)
    pg.execute_sql("UPDATE t SET items = items[2:]")
    assert_documents_equal(mongo.t, {"_id": 1, "items": items[1:]} | other_fields)


def test_document_column_writes_whole_document(pg, mongo):
    columns = "_id integer, n integer, doc jsonb OPTIONS (metadata 'document')"
    pg.create_foreign_table("t", columns, primary_key="_id", exclude_fields="secret")
    pg.execute_sql("""INSERT INTO t (n, doc) VALUES (5, '{"a": 1, "n": 0, "_id": 1}')""")
    assert pg.execute_sql("SELECT * FROM t") == [(1, 5, {"_id": 1, "a": 1, "n": 5})]
    mongo.t.replace_one({}, {"z": Int64(1), "secret": 1, "a": 1, "n": 5})
    pg.execute_sql("""UPDATE t SET doc = doc - 'a' || '{"n": 6}'""")
    assert_documents_equal(mongo.t, {"_id": 1, "z": Int64(1), "secret": 1, "n": 6})
    pg.execute_sql("""INSERT INTO t (doc) VALUES ('{"_id": 1, "only": true}')""")
    assert_documents_equal(mongo.t, {"_id": 1, "secret": 1, "only": True})
    with raises("data_exception", "JSON object"):
        pg.execute_sql("INSERT INTO t (_id, doc) VALUES (2, '[]')")


def test_extra_column_writes_unmapped_fields(pg, mongo):
    original = {"_id": 1, "m": {"city": "a", "zip": 1}, "rating": "unrated", "x": 1}
    mongo.t.insert_one(original)
    columns = "_id int, rating int, \"m.city\" text, _extra jsonb OPTIONS (metadata 'extra')"
    pg.create_foreign_table("t", columns)
    pg.create_foreign_table("clone", columns, primary_key="_id")
    for _ in range(2):
        pg.execute_sql("INSERT INTO clone TABLE t")
        assert mongo.clone.find_one() == original
    pg.execute_sql("""UPDATE t SET _extra = _extra - 'm' || '{"x": 2}'""")
    assert_documents_equal(mongo.t, {"_id": 1, "m": {"city": "a"}, "rating": "unrated", "x": 2})
    pg.execute_sql("UPDATE t SET rating = 4, _extra = NULL")
    assert mongo.t.find_one() == {"_id": 1, "m": {"city": "a"}, "rating": 4}


def make_random_scalar(generator):
    return generator.choice(
        [
            generator.randint(-5, 5),
            Int64(generator.getrandbits(generator.choice([3, 63]))),
            generator.uniform(-1e9, 1e9),
            Decimal128(Decimal(generator.getrandbits(60)).scaleb(-generator.randint(0, 30))),
            "".join(generator.choices('a$.\0é☃"\\', k=generator.randint(0, 5))),
            generator.random() < 0.5,
            None,
            ObjectId(generator.randbytes(12)),
            datetime.fromtimestamp(generator.getrandbits(31), UTC).replace(tzinfo=None),
            Binary(generator.randbytes(16), generator.choice([0, 3, 4, 5, 128])),
            Timestamp(generator.getrandbits(31), generator.getrandbits(8)),
            Regex("^a", "i"),
            bson.MinKey(),
        ]
    )


def make_random_value(generator, depth=0):
    size, shape = generator.randint(0, 3), generator.random() + depth / 6
    if shape < 0.25:
        return {
            name: make_random_value(generator, depth + 1) for name in generator.sample("zyab", size)
        }
    if shape < 0.45:
        return [make_random_value(generator, depth + 1) for _ in range(size)]
    return make_random_scalar(generator)


@pytest.mark.parametrize("options", [{}, {"primary_key": "_id"}])
def test_random_documents_round_trip_through_writes(pg, mongo, options):
    generator = random.Random(5)
    fields = dict(s="text", j="jsonb", x="numeric", at="date", b="bytea", list="text[]", i="item")
    documents = [
        {"_id": number, "n": 0}
        | {name: make_random_value(generator) for name in generator.sample([*fields, "u", "v"], 6)}
        for number in range(400)
    ]
    mongo.t.insert_many(documents)
    pg.execute_sql(CREATE_TYPES)
    columns = ", ".join(f"{name} {type_name}" for name, type_name in fields.items())
    columns = f"_id integer, n bigint, {columns}, _extra jsonb OPTIONS (metadata 'extra')"
    pg.create_foreign_table("t", columns)
    pg.create_foreign_table("clone", columns, **options)

    pg.execute_sql("INSERT INTO clone TABLE t")
    assert pg.execute_sql("TABLE clone ORDER BY 1") == pg.execute_sql("TABLE t ORDER BY 1")

    pg.execute_sql("UPDATE t SET n = _id + 1")
    for name in [*fields, "_extra"]:
        pg.execute_sql(f"UPDATE t SET {name} = {name} WHERE NOT {name} IS NULL")
    assert_documents_equal(
        mongo.t, *(document | {"n": document["_id"] + 1} for document in documents)
    )
