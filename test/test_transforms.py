"""cast_from, json_format, uuid_representation, and ObjectIds in uuid columns."""

import json
import random
import uuid
from datetime import datetime

import pytest
from bson import Binary, Code, DBRef, Decimal128, Int64, MinKey, ObjectId, Regex, Timestamp, encode
from bson.binary import UuidRepresentation
from bson.datetime_ms import DatetimeMS

from support import raises
from support.inbound import assert_tables_equal, start_sync, wait_for_sync

EXTRA = "_extra jsonb OPTIONS (metadata 'extra')"
REPRESENTATIONS = {
    "java_legacy": UuidRepresentation.JAVA_LEGACY,
    "csharp_legacy": UuidRepresentation.CSHARP_LEGACY,
    "python_legacy": UuidRepresentation.PYTHON_LEGACY,
}
UUIDS = [uuid.UUID(int=random.Random(seed).getrandbits(128)) for seed in range(20)]

# For each column type and cast: (stored value, column's text, whether _extra has the value).
CASTS = {
    ("timestamptz", "string"): [
        ("2024-05-01T12:30:00.250Z", "2024-05-01 12:30:00.25+00", False),
        ("2024-05-01 12:30:00.123456+02", "2024-05-01 10:30:00.123456+00", False),
        ("2024-05-01T12:30:00.123456123Z", "2024-05-01 12:30:00.123456+00", True),
        ("May 1 2024 12:30", "2024-05-01 12:30:00+00", False),
        ("infinity", "infinity", False),
        (datetime(2024, 5, 1), "2024-05-01 00:00:00+00", False),
        *((text, None, True) for text in ["now", " Today 10:00", "01/02/2024", "", "a\0b"]),
        (5, None, True),
    ],
    ("timestamp(0)", "string"): [
        ("2024-05-01T12:30:00+02:00", "2024-05-01 10:30:00", False),
        ("May 1 2024 12:30 +02", "2024-05-01 10:30:00", False),
        ("2024-05-01T12:30:00.5Z", None, True),
    ],
    ("date", "string"): [
        ("2024-05-01", "2024-05-01", False),
        ("2024-05-01T23:00:00-05:00", "2024-05-02", True),
        ("-infinity", "-infinity", False),
    ],
    ("time(0)", "string"): [("12:30", "12:30:00", False), ("12:30:00.5", None, True)],
    ("interval", "string"): [("P1DT2H", "1 day 02:00:00", False)],
    ("numeric(5,2)", "string"): [
        (" 1.5 ", "1.50", False),
        (2.25, "2.25", False),
        *((text, None, True) for text in ["1.234", "1000", "1." + "0" * 50 + "1", "abc"]),
    ],
    ("numeric", "string"): [("1.50", "1.50", False), ("9" * 60, "9" * 60, False)],
    ("integer", "string"): [
        ("-7", "-7", False),
        ("+7", "7", False),
        *((text, None, True) for text in ["1.5", "3000000000", "-", ""]),
    ],
    ("double precision", "string"): [
        ("0.1", "0.1", False),
        ("-inf", "-Infinity", False),
        *((text, None, True) for text in ["9007199254740993", "0." + "3" * 60]),
    ],
    ("boolean", "string"): [("yes", "true", False), ("maybe", None, True)],
    ("jsonb", "string"): [('{"a": 1}', '{"a": 1}', False), ("{", None, True)],
    ("integer[]", "string"): [(["1", 2, None], "{1,2,NULL}", False), (["x"], None, True)],
    ("timestamptz", "epoch_millis"): [
        (Int64(1714566600250), "2024-05-01 12:30:00.25+00", False),
        (-1, "1969-12-31 23:59:59.999+00", False),
        (0, "1970-01-01 00:00:00+00", False),
        (datetime(2024, 5, 1), "2024-05-01 00:00:00+00", False),
        *((value, None, True) for value in [Int64(2**63 - 1), 1e300, float("nan"), "1"]),
    ],
    ("timestamptz", "epoch_seconds"): [
        (1714566600, "2024-05-01 12:30:00+00", False),
        (1714566600.25, "2024-05-01 12:30:00.25+00", False),
        (Decimal128("1714566600.1234567"), "2024-05-01 12:30:00.123456+00", True),
        (1e-30, "1970-01-01 00:00:00+00", True),
    ],
    ("date", "epoch_seconds"): [(-86400, "1969-12-31", False), (-1, "1969-12-31", True)],
}


def encode_uuid(value, representation):
    return Binary.from_uuid(value, REPRESENTATIONS[representation])


def list_differences(pg, name="copy"):
    wait_for_sync(pg, name)
    return pg.execute_sql("SELECT * FROM mongo_cdc.verify(%s)", name)


def get_query_plan(pg, query):
    return "\n".join(pg.fetch_column(f"EXPLAIN (VERBOSE, COSTS OFF) {query}"))


def test_casts_ignore_session_settings_and_never_round(pg, mongo):
    for index, ((column_type, source), cases) in enumerate(CASTS.items()):
        table = f"cast_{index}"
        mongo[table].insert_many({"_id": i, "v": case[0]} for i, case in enumerate(cases))
        columns = f"_id integer, v {column_type} OPTIONS (cast_from '{source}'), {EXTRA}"
        pg.create_foreign_table(table, columns)
        pg.execute_sql(f"""
            SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY';
            CREATE TABLE {table}_copy AS TABLE {table}""")
        assert pg.fetch_value("SHOW TimeZone") == "Asia/Tokyo"
        pg.execute_sql("RESET ALL")
        rows = pg.execute_sql(f"SELECT v::text, _extra IS NOT NULL FROM {table}_copy ORDER BY _id")
        assert rows == [case[1:] for case in cases], (column_type, source)


def test_cast_columns_are_written_in_source_form(pg, mongo):
    pg.create_foreign_table(
        "items",
        """_id integer,
        at timestamptz OPTIONS (cast_from 'string'),
        day date OPTIONS (cast_from 'string'),
        price numeric OPTIONS (cast_from 'string'),
        flags boolean[] OPTIONS (cast_from 'string'),
        body jsonb OPTIONS (cast_from 'string'),
        millis timestamptz OPTIONS (cast_from 'epoch_millis'),
        seconds timestamp OPTIONS (cast_from 'epoch_seconds', bson_type 'int')""",
    )
    pg.execute_sql("""
        SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY';
        INSERT INTO items VALUES (1, '2024-05-01 12:30Z', '2024-05-01', 1.50, '{t}', '[1]',
            '2024-05-01 12:30:00.2505Z', '2024-05-01 12:30');
        RESET ALL""")
    assert mongo.items.find_one() == {
        "_id": 1,
        "at": "2024-05-01T12:30:00.000Z",
        "day": "2024-05-01",
        "price": "1.50",
        "flags": ["true"],
        "body": "[1]",
        "millis": 1714566600250.5,
        "seconds": 1714566600,
    }
    with raises("data_exception", "cannot write timestamp without time zone value .* as BSON int"):
        pg.execute_sql("INSERT INTO items (_id, seconds) VALUES (3, '2024-05-01 12:30:00.5')")
    with raises("datetime_field_overflow", "out of range"):
        pg.execute_sql("UPDATE items SET millis = 'infinity'")

    # An unchanged string keeps its format, and a field that needed no cast keeps its type.
    mongo.items.insert_one({"_id": 2, "at": datetime(2024, 5, 1), "day": "May 1 2024"})
    pg.execute_sql("UPDATE items SET at = at + '1 h', day = day WHERE _id = 2")
    expected = {"_id": 2, "at": datetime(2024, 5, 1, 1), "day": "May 1 2024"}
    assert mongo.items.find_one(2) == expected


def test_queries_on_cast_columns_use_cast_values(pg, mongo):
    values = [("10", 3000), ("9", datetime(1970, 1, 1, 0, 0, 2)), (" 9", 1000), (11, 4000.5)]
    mongo.items.insert_many({"_id": i, "n": n, "at": at} for i, (n, at) in enumerate(values))
    pg.create_foreign_table(
        "items",
        "_id integer, n integer OPTIONS (cast_from 'string'),"
        " at timestamptz OPTIONS (cast_from 'epoch_millis')",
    )
    pg.execute_sql("CREATE TABLE copy AS TABLE items")
    for query in [
        "SELECT _id FROM {} WHERE n = 9 ORDER BY _id",
        "SELECT _id FROM {} WHERE n > 9 ORDER BY _id",
        "SELECT _id FROM {} WHERE at >= to_timestamp(2) AND at <> to_timestamp(3) ORDER BY _id",
        "SELECT _id FROM {} WHERE at IN (to_timestamp(1), to_timestamp(2)) ORDER BY _id",
        "SELECT _id FROM {} ORDER BY at LIMIT 2",
        "SELECT sum(n), max(n), min(at) FROM {}",
        "SELECT n, count(*) FROM {} GROUP BY n ORDER BY n",
    ]:
        assert pg.execute_sql(query.format("items")) == pg.execute_sql(query.format("copy")) != []


def test_inapplicable_column_options_are_rejected_at_creation(pg):
    for column, detail in [
        ("v text OPTIONS (cast_from 'string')", "no cast from string to type text"),
        ("v integer OPTIONS (cast_from 'epoch_millis')", "no cast from epoch_millis"),
        ("v date OPTIONS (cast_from 'string', bson_type 'date')", "conflicts with bson_type"),
        ("_id integer OPTIONS (cast_from 'string')", "same key"),
        ("v date OPTIONS (cast_from 'string', metadata 'op_ts')", "metadata column"),
        ("v text OPTIONS (uuid_representation 'java_legacy')", "not uuid"),
    ]:
        with raises("fdw_invalid_attribute_value", f"does not apply to column.*{detail}"):
            pg.create_foreign_table("items", column)
    pg.create_foreign_table("items", "v date OPTIONS (cast_from 'string')")
    with raises("fdw_invalid_attribute_value", "no cast from string to type text"):
        pg.execute_sql("ALTER FOREIGN TABLE items ALTER v TYPE text")


def test_mismatch_errors_name_option_that_reads_value(pg, mongo):
    legacy_uuid = encode_uuid(UUIDS[0], "java_legacy")
    for index, (value, column_type, option) in enumerate(
        [
            ("2024-05-01", "timestamptz", "cast_from 'string'"),
            ("1.5", "numeric", "cast_from 'string'"),
            (1714566600, "timestamptz", "cast_from 'epoch_seconds'"),
            (legacy_uuid, "uuid", "uuid_representation 'java_legacy'"),
            ([legacy_uuid], "uuid[]", "uuid_representation 'java_legacy'"),
            (ObjectId(), "uuid", "bson_type 'objectId'"),
        ]
    ):
        table = f"items_{index}"
        mongo[table].insert_one({"v": value})
        pg.create_foreign_table(table, f"v {column_type}")
        with raises("data_exception") as error:
            pg.execute_sql(f"TABLE {table}")
        assert all(word.strip("'") in error.diag.message_hint for word in option.split())
        pg.execute_sql(f"ALTER FOREIGN TABLE {table} ALTER v OPTIONS ({option})")
        assert pg.fetch_value(f"TABLE {table}") is not None


def test_plain_json_columns_equal_plain_function(pg, mongo):
    scalars = [ObjectId(), Decimal128("1.50"), Decimal128("NaN"), float("inf"), 1.0, Int64(5), "\0"]
    scalars += [datetime(2024, 5, 1), DatetimeMS(-(2**50)), DatetimeMS(-5), Timestamp(5, 1), None]
    scalars += [b"ab", Binary.from_uuid(UUIDS[0]), Regex("a", "i"), MinKey(), DBRef("a", 1)]
    scalars += [Code("f"), Code("f", {"at": datetime(2024, 5, 1)})]
    values = [*scalars, scalars, {"a": {"b": scalars}}]
    mongo.items.insert_many({"_id": i, "v": v, "other": v} for i, v in enumerate(values))
    columns = f"_id integer, v jsonb, whole jsonb OPTIONS (metadata 'document'), {EXTRA}"
    pg.create_foreign_table("items", columns)
    pg.create_foreign_table("plain", columns, collection="items", json_format="plain")
    assert pg.execute_sql("SELECT v::text, whole::text, _extra FROM plain") == pg.execute_sql(
        "SELECT mongo_cdc.plain(v)::text, mongo_cdc.plain(whole)::text, _extra FROM items"
    )


def test_plain_json_columns_are_read_only(pg, mongo):
    price = {"amount": Decimal128("1.50")}
    mongo.items.insert_one({"_id": 1, "n": 1, "price": price})
    columns = "_id integer, n integer, price jsonb, whole jsonb OPTIONS (metadata 'document')"
    pg.create_foreign_table("items", columns, json_format="plain", primary_key="_id")
    for statement in [
        "UPDATE items SET price = price || '{\"a\": 1}'",
        "UPDATE items SET price = NULL",
        "UPDATE items SET whole = whole || '{\"a\": 1}'",
        "INSERT INTO items (_id, price) VALUES (2, '{}')",
    ]:
        with raises("object_not_in_prerequisite_state", "is read-only.*json_format"):
            pg.execute_sql(statement)
    pg.execute_sql("UPDATE items SET n = 2, price = price; INSERT INTO items VALUES (1, 3)")
    assert list(mongo.items.find()) == [{"_id": 1, "n": 3, "price": price}]

    pg.execute_sql("CREATE TABLE source (_id integer PRIMARY KEY, price jsonb)")
    with raises("object_not_in_prerequisite_state", 'read-only column "price"'):
        pg.execute_sql("SELECT mongo_cdc.sync_table('source', 'items')")


def test_changes_returns_plain_json(pg, mongo):
    mongo.create_collection("items")
    changes = "mongo_cdc.changes('mongo', %s, 'items', %s, options => %s)"
    token = pg.fetch_value(f"SELECT resume_token FROM {changes}", mongo.name, None, {})
    mongo.items.insert_one({"_id": 1, "price": Decimal128("1.5")})
    query = f"SELECT event -> 'fullDocument' FROM {changes}"
    options = {"json_format": "plain"}
    assert pg.fetch_value(query, mongo.name, token, options) == {"_id": 1, "price": 1.5}
    with raises("invalid_parameter_value", "cannot be combined"):
        pg.execute_sql(query, mongo.name, token, options | {"format": "debezium"})


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_legacy_uuids_match_driver_encoding(pg, mongo, representation):
    encoded = [encode_uuid(value, representation) for value in UUIDS]
    mongo.items.insert_many({"_id": v, "v": v, "list": [v], "pair": {"a": v}} for v in encoded[2:])
    pg.execute_sql("CREATE TYPE pair AS (a uuid)")
    columns = "_id uuid, v uuid, list uuid[], pair pair"
    pg.create_foreign_table("items", columns, uuid_representation=representation)
    first, second, third = map(str, UUIDS[:3])
    pg.execute_sql(f"""INSERT INTO items SELECT v, v, ARRAY[v], ROW(v)::pair
        FROM unnest(ARRAY['{first}', '{second}']::uuid[]) v""")
    for value in encoded[:2]:
        expected = {"_id": value, "v": value, "list": [value], "pair": {"a": value}}
        assert mongo.items.find_one(value) == expected
    rows = pg.execute_sql("SELECT _id::text, v::text, list[1]::text, (pair).a::text FROM items")
    assert sorted(rows) == sorted((str(value),) * 4 for value in UUIDS)

    # Subtype 4 is read as well, and keeps its subtype when it is replaced.
    mongo.items.update_one({"_id": encoded[0]}, {"$set": {"v": Binary.from_uuid(UUIDS[2])}})
    pg.execute_sql("CREATE TABLE copy AS TABLE items")
    for query in [
        f"SELECT _id FROM {{}} WHERE {column} {condition} ORDER BY _id"
        for column in ["_id", "v"]
        for condition in [f"= '{third}'", f"<> '{third}'", f"> '{third}'", f"<= '{third}'"]
    ] + [
        f"SELECT _id FROM {{}} WHERE '{third}' = ANY (list)",
        "SELECT _id FROM {} ORDER BY _id LIMIT 3",
        "SELECT v, count(*) FROM {} GROUP BY v ORDER BY v",
        "SELECT count(DISTINCT v) FROM {}",
    ]:
        assert pg.execute_sql(query.format("items")) == pg.execute_sql(query.format("copy")), query
    for column in "_id", "v":
        plan = get_query_plan(pg, f"SELECT _id FROM items WHERE {column} = '{third}'")
        assert '"subType": "03"' in plan
    pg.execute_sql(f"UPDATE items SET v = '{second}' WHERE v = '{third}'")
    assert mongo.items.find_one(encoded[0])["v"] == Binary.from_uuid(UUIDS[1])
    assert mongo.items.find_one(encoded[2])["v"] == encoded[1]


def test_column_uuid_representation_overrides_table_and_server(pg, mongo):
    pg.execute_sql("ALTER SERVER mongo OPTIONS (uuid_representation 'java_legacy')")
    columns = """_id integer, a uuid, b uuid OPTIONS (uuid_representation 'python_legacy'),
        c uuid OPTIONS (uuid_representation 'standard')"""
    pg.create_foreign_table("items", columns)
    pg.create_foreign_table("others", columns, uuid_representation="csharp_legacy")
    for table, inherited in ("items", "java_legacy"), ("others", "csharp_legacy"):
        pg.execute_sql(f"INSERT INTO {table} VALUES (1, %s, %s, %s)", *[str(UUIDS[0])] * 3)
        assert mongo[table].find_one() == {
            "_id": 1,
            "a": encode_uuid(UUIDS[0], inherited),
            "b": encode_uuid(UUIDS[0], "python_legacy"),
            "c": Binary.from_uuid(UUIDS[0]),
        }


def test_inferred_sync_stores_legacy_uuids_as_uuid(pg, mongo):
    legacy = [encode_uuid(value, "java_legacy") for value in UUIDS]
    mongo.legacy.insert_one({"_id": legacy[0], "v": legacy[1], "list": legacy[:2]})
    mongo.standard.insert_one({"_id": Binary.from_uuid(UUIDS[0]), "v": Binary.from_uuid(UUIDS[1])})
    mongo.create_collection("later")
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'public', name => 'copy', options => %s)",
        mongo.name,
        {"uuid_representation": "csharp_legacy"},
    )
    wait_for_sync(pg)
    pg.execute_sql(
        "SELECT mongo_cdc.alter_sync('copy', %s)", {"uuid_representation": "java_legacy"}
    )
    mongo.later.insert_one({"_id": legacy[0]})
    assert list_differences(pg) == []
    for table in "legacy", "standard":
        rows = pg.execute_sql(f"SELECT _id::text, v::text, _extra FROM {table}")
        assert rows == [(str(UUIDS[0]), str(UUIDS[1]), None)]
    assert pg.fetch_value("SELECT list[2]::text FROM legacy") == str(UUIDS[1])
    assert pg.fetch_value("SELECT _id::text FROM later") == str(UUIDS[0])

    # The same UUID with subtype 4 is another key, so the column is widened to text.
    mongo.legacy.insert_one({"_id": Binary.from_uuid(UUIDS[0])})
    assert list_differences(pg) == []
    mongo.legacy.delete_one({"_id": legacy[0]})
    assert list_differences(pg) == []
    assert pg.fetch_column("SELECT v FROM legacy") == [None]


def test_object_ids_map_to_padded_uuids(pg, mongo):
    object_id = ObjectId("65a000000000000000000001")
    padded = "65a00000-0000-0000-0000-000100000000"
    mongo.items.insert_one({"_id": object_id, "v": object_id})
    option = "OPTIONS (bson_type 'objectId')"
    start_sync(pg, "items", f"_id uuid {option}, v uuid {option}")
    assert pg.execute_sql("SELECT _id::text, v::text FROM copy") == [(padded, padded)]
    query = f"SELECT _id::text FROM items WHERE _id = '{padded}' AND v = '{padded}'"
    assert pg.fetch_column(query) == [padded]
    assert str(object_id) in get_query_plan(pg, query)
    assert pg.fetch_column(f"SELECT _id FROM items WHERE _id = '{padded[:-1]}1'") == []

    generated = pg.fetch_value(f"INSERT INTO items (v) VALUES ('{padded}') RETURNING _id::text")
    assert mongo.items.find_one(ObjectId(uuid.UUID(generated).bytes[:12]))["v"] == object_id
    with raises("data_exception", "cannot write uuid value .* as BSON objectId"):
        pg.execute_sql("UPDATE items SET v = %s", str(UUIDS[0]))
    assert list_differences(pg) == []
    assert_tables_equal(pg, "items")


def test_sync_applies_transforms_to_updates_and_resyncs_when_they_change(pg, mongo):
    def build_fields(n):
        fields = {"at": f"2024-05-0{n}", "epoch": n, "key": encode_uuid(UUIDS[n], "java_legacy")}
        return fields | {"price": {"amount": Decimal128(f"{n}.5")}, "times": [n, n]}

    mongo.items.insert_one({"_id": 1, "nested": build_fields(1)} | build_fields(1))
    columns = """_id integer, at timestamptz OPTIONS (cast_from 'string'), key uuid, price jsonb,
        epoch timestamptz OPTIONS (cast_from 'epoch_seconds'),
        times timestamptz[] OPTIONS (cast_from 'epoch_seconds'),
        "nested.at" date OPTIONS (cast_from 'string'), "nested.key" uuid"""
    start_sync(pg, "items", columns, json_format="plain", uuid_representation="java_legacy")
    for update in [
        {"$set": build_fields(2)},
        {"$set": {f"nested.{name}": value for name, value in build_fields(3).items()}},
        {"$set": {"price.amount": Decimal128("7.5"), "price.id": ObjectId(), "times.1": 9}},
        {"$push": {"times": 10}},
    ]:
        mongo.items.update_one({}, update)
        assert list_differences(pg) == []
        assert_tables_equal(pg, "items")
    assert pg.fetch_value("SELECT price -> 'amount' FROM copy") == 7.5

    for change in [
        "OPTIONS (SET json_format 'extended')",
        "OPTIONS (SET uuid_representation 'csharp_legacy')",
        "ALTER epoch OPTIONS (SET cast_from 'epoch_millis')",
    ]:
        before = pg.fetch_value("SELECT copy::text FROM copy")
        pg.execute_sql(f"ALTER FOREIGN TABLE items {change}")
        assert list_differences(pg) == []
        assert_tables_equal(pg, "items")
        assert pg.fetch_value("SELECT copy::text FROM copy") != before


def test_outbound_sync_writes_and_verifies_transformed_columns(pg, mongo):
    pg.execute_sql(f"""
        CREATE TABLE source (_id uuid PRIMARY KEY, at timestamptz, body jsonb);
        INSERT INTO source VALUES ('{UUIDS[0]}', '2024-05-01', '{{"price": 0.1}}')""")
    columns = "_id uuid, at timestamptz OPTIONS (cast_from 'string'), body jsonb"
    pg.create_foreign_table("items", columns, uuid_representation="java_legacy")
    pg.execute_sql("SELECT mongo_cdc.sync_table('source', 'items', 'copy')")
    wait_for_sync(pg)
    mongo.items.update_one({}, {"$set": {"body.price": Decimal128("0.10")}})
    assert list_differences(pg) == []
    mongo.items.update_one({}, {"$set": {"at": "2024-05-02"}})
    assert len(list_differences(pg)) == 1

    pg.execute_sql("ALTER FOREIGN TABLE items OPTIONS (SET uuid_representation 'csharp_legacy')")
    assert list_differences(pg) == []
    assert list(mongo.items.find({}, {"body": False})) == [
        {"_id": encode_uuid(UUIDS[0], "csharp_legacy"), "at": "2024-05-01T00:00:00.000Z"}
    ]


def test_db_ref_from_jsonb_has_driver_field_order(pg, mongo):
    reference = DBRef("users", ObjectId(), "app", a=1)
    mongo.items.insert_one({"_id": 1, "v": [reference]})
    pg.create_foreign_table("items", "_id integer, v jsonb")
    pg.execute_sql("INSERT INTO items SELECT 2, v FROM items")
    assert mongo.items.count_documents({"v": reference}) == 2


def test_jsonb_values_keep_digits_and_stored_types(pg, mongo):
    first, second = {"z": Int64(1), "a": 2}, {"a": 3, "z": 4}
    stored = {"price": Decimal128("1.5"), "size": 1.5, "zero": -0.0, "list": [5, first, second]}
    mongo.items.insert_one({"_id": 1, "v": stored})
    pg.create_foreign_table("items", "_id integer, v jsonb, n jsonb OPTIONS (bson_type 'long')")
    changes = json.dumps({"price": 2.5, "size": 2**40})
    pg.execute_sql(
        "UPDATE items SET n = '5', v = v #- '{list,0}' || %s || '{\"a\": 0.10000000000000001}'",
        changes,
    )
    expected = {"price": Decimal128("2.5"), "size": float(2**40), "zero": -0.0}
    expected |= {"list": [first, second], "a": Decimal128("0.10000000000000001")}
    assert encode(mongo.items.find_one()) == encode({"_id": 1, "v": expected, "n": Int64(5)})


def test_cast_drops_fraction_of_microsecond_without_rounding(pg, mongo):
    text = "2024-12-31T23:59:59.9999999Z"
    fields = {"t": text, "d": text, "r": f"[{text},)", "i": "00:00:59.9999999"}
    mongo.items.insert_one(fields)
    types = {"t": "timestamp", "d": "date", "r": "tsrange", "i": "interval"}
    columns = ", ".join(f"{name} {types[name]} OPTIONS (cast_from 'string')" for name in types)
    pg.create_foreign_table("items", columns)
    expected = "2024-12-31 23:59:59.999999"
    assert pg.execute_sql("SELECT t::text, d::text, lower(r)::text, i::text FROM items") == [
        (expected, "2024-12-31", expected, "00:00:59.999999")
    ]
