"""Each query shape costs MongoDB at most twice the work of the equivalent hand-written query."""

import re
import uuid
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import pytest
from bson import Binary, DBRef, Decimal128, ObjectId

from support import raises

DOCUMENT_COUNT = 4000

# Allows for the seeks to empty index ranges, and for the rows that delimit a sorted range.
ADDITIONAL_COUNT = 40

# To choose among several indexes, MongoDB 4.2 reads this many results despite a lower $limit.
PLAN_TRIAL_COUNT = 101

# New York changes to daylight saving time on March 10, at 07:00 UTC.
START = datetime(2024, 3, 1)

COLUMNS = """_id integer, n integer, kind integer, tenant integer, price numeric, score float8,
    active boolean, at timestamptz, local_at timestamp OPTIONS (field 'at'),
    day date OPTIONS (field 'at'), name text, email text, owner text OPTIONS (bson_type 'objectId'),
    token uuid, token_text uuid, digest bytea, tags text[], sizes integer[], attributes jsonb,
    parent integer OPTIONS (field 'parent.$id'), width integer OPTIONS (field 'box.width'),
    legacy uuid OPTIONS (field 'digest', uuid_representation 'python_legacy'),
    rare integer, shard integer, job integer, pending boolean, unindexed integer,
    document jsonb OPTIONS (metadata 'document')"""
INDEXES = """n price score at name email owner token token_text digest tags sizes parent.$id
    box.width rare attributes.color attributes.rank attributes.owner attributes.items.sku
    attributes.seen attributes.flag kind,_id tenant,-at tenant,active,n tags,at""".split()


def get_time(index):
    return START + timedelta(minutes=10 * index)


def get_object_id(index):
    return ObjectId(f"65{index:022x}")


def get_uuid(index):
    return uuid.uuid5(uuid.NAMESPACE_OID, str(index))


def make_document(index):
    document = {
        "_id": index,
        "n": index * 7 % DOCUMENT_COUNT,
        "kind": index % 4,
        "tenant": index % 10,
        "price": Decimal128(f"{index}.10") if index % 2 else index + 0.1,
        "score": index / 10,
        "active": index % 7 == 0,
        "at": get_time(index),
        "name": f"name{index:04}",
        "email": f"{['User', 'user'][index % 2]}{index // 2}@host{index % 100}.org",
        "owner": get_object_id(index),
        "token": Binary(get_uuid(index).bytes, 4),
        "token_text": str(get_uuid(index)),
        "digest": Binary(get_uuid(index).bytes, 3),
        "tags": [f"a{index % 100}", f"b{index % 90}"] if index % 500 else [],
        "attributes": {
            "color": f"color{index % 200}",
            "rank": index,
            "flag": index % 300 == 0,
            "owner": get_object_id(index),
            "seen": get_time(index),
            "items": [{"sku": index % 500}, {"sku": 500 + index % 300}],
        },
        "parent": DBRef("events", index // 5),
        "box": {"width": index},
        "shard": index % 400,
        "job": index % 50,
        "pending": index % 3 == 0,
        "unindexed": index * 3 % 1000,
    }
    document |= {"sizes": [index % 100, 100 + index % 70]} if index % 5 else {}
    document |= {"rare": index} if index % 100 else {"note": "x"}
    return document


class Shape(NamedTuple):
    """A query that returns the `_id`, or the field `output`, of the documents of `pipeline`."""

    sql: str
    pipeline: list[dict[str, Any]]
    output: str = "_id"


def make_filter_shape(condition, query):
    return Shape(f"SELECT _id FROM events WHERE {condition}", [{"$match": query}])


def make_page_shape(clauses, query, sort, limit=50):
    pipeline = [{"$match": query}, {"$sort": sort}, {"$limit": limit}]
    return Shape(f"SELECT _id FROM events {clauses} LIMIT {limit}", pipeline)


def make_extreme_shape(function, column, condition="true", query=None):
    sort = {column: 1 if function == "min" else -1}
    pipeline = [{"$match": query or {}}, {"$sort": sort}, {"$limit": 1}]
    return Shape(f"SELECT {function}({column}) FROM events WHERE {condition}", pipeline, column)


def make_join_shape(join, order, sort):
    lookup = {"from": "events", "localField": "n", "foreignField": "_id", "as": "other"}
    return Shape(
        f"SELECT e._id, o.name FROM events e {join} events o ON o._id = e.n"
        f" ORDER BY {order} LIMIT 50",
        [{"$sort": sort}, {"$limit": 50}, {"$lookup": lookup}],
    )


def make_range(low, high):
    return {"$gte": low, "$lt": high}


def make_time_range(day, hour, hours):
    """Returns the range of `hours` hours from a day of March and an hour in UTC."""
    low = datetime(2024, 3, day, hour)
    return make_range(low, low + timedelta(hours=hours))


def make_keyset_query(operator, field, value, key):
    return {"$or": [{field: {operator: value}}, {field: value, "_id": {operator: key}}]}


ONE_DAY = "at >= '2024-03-15 00:00Z' AND at < '2024-03-16 00:00Z'"
ONE_DAY_QUERY = {"at": make_time_range(15, 0, 24)}
MIDDLE = f"'{get_time(2000)}Z'::timestamptz"

# The session's time zone is America/New_York.
FILTERS = {
    "_id = 7": {"_id": 7},
    "_id = -7": {"_id": -7},
    "_id IN (1, 20, 300)": {"_id": {"$in": [1, 20, 300]}},
    "n = 7 OR name = 'name0009'": {"$or": [{"n": 7}, {"name": "name0009"}]},
    "n >= 2000 AND n < 2100": {"n": make_range(2000, 2100)},
    "n < 100 AND unindexed > 500": {"n": {"$lt": 100}, "unindexed": {"$gt": 500}},
    "n < 100 AND at > '2024-03-02 00:00Z'": {"n": {"$lt": 100}, "at": {"$gt": get_time(144)}},
    "price >= 2000.1 AND price < 2100": {"price": make_range(2000, 2100)},
    "score > 200.05 AND score < 210": {"score": make_range(200.05, 210)},
    "width BETWEEN 2000 AND 2099": {"box.width": make_range(2000, 2100)},
    "rare IS NULL": {"rare": None},
    "unindexed <> 5": {"unindexed": {"$ne": 5}},
    "name >= 'name2000' AND name < 'name2100'": {"name": make_range("name2000", "name2100")},
    f"owner = '{get_object_id(7)}'": {"owner": get_object_id(7)},
    f"owner >= '{get_object_id(2000)}' AND owner < '{get_object_id(2100)}'": {
        "owner": make_range(get_object_id(2000), get_object_id(2100))
    },
    f"token = '{get_uuid(7)}'": {"token": Binary(get_uuid(7).bytes, 4)},
    f"token_text = '{get_uuid(7)}'": {"token_text": str(get_uuid(7))},
    f"digest = '\\x{get_uuid(7).hex}'": {"digest": Binary(get_uuid(7).bytes, 3)},
    f"legacy = '{get_uuid(7)}'": {"digest": Binary(get_uuid(7).bytes, 3)},
    "parent = 7": {"parent.$id": 7},
    "n IS NOT DISTINCT FROM 7": {"n": 7},
    "rare IS NOT DISTINCT FROM (SELECT NULL::integer)": {"rare": None},
    # Dates
    ONE_DAY: ONE_DAY_QUERY,
    "day = '2024-03-15'": ONE_DAY_QUERY,
    "local_at::date = '2024-03-15'": ONE_DAY_QUERY,
    "at::date = '2024-03-15'": {"at": make_time_range(15, 4, 24)},
    "at::date = '2024-03-10'": {"at": make_time_range(10, 5, 23)},
    "at::date BETWEEN '2024-03-15' AND '2024-03-16'": {"at": make_time_range(15, 4, 48)},
    "at::date IN ('2024-03-05', '2024-03-15')": {
        "$or": [{"at": make_time_range(5, 5, 24)}, {"at": make_time_range(15, 4, 24)}]
    },
    "date_trunc('hour', at) = '2024-03-15 08:00'": {"at": make_time_range(15, 12, 1)},
    "date_trunc('week', at) = '2024-03-11'": {"at": make_time_range(11, 4, 168)},
    "date_trunc('day', at, 'Asia/Tokyo') = '2024-03-15 15:00Z'": {
        "at": make_time_range(15, 15, 24)
    },
    "(at AT TIME ZONE 'Asia/Tokyo')::date = '2024-03-16'": {"at": make_time_range(15, 15, 24)},
    "local_at >= timestamptz '2024-03-20' AND local_at < timestamptz '2024-03-20 06:00'": {
        "at": make_time_range(20, 0, 6)
    },
    # Compound, hashed and partial indexes
    f"tenant = 3 AND {ONE_DAY}": {"tenant": 3} | ONE_DAY_QUERY,
    "tenant IN (3, 4) AND at::date = '2024-03-15'": {
        "tenant": {"$in": [3, 4]},
        "at": make_time_range(15, 4, 24),
    },
    "tenant = 3 AND active AND n < 2000": {"tenant": 3, "active": True, "n": {"$lt": 2000}},
    "kind = 1 AND _id >= 2000 AND _id < 2400": {"kind": 1, "_id": make_range(2000, 2400)},
    "shard = 7": {"shard": 7},
    "pending AND job = 7": {"pending": True, "job": 7},
    # Arrays
    "'a5' = ANY (tags)": {"tags": "a5"},
    "tags @> '{a5, b5}'": {"tags": {"$all": ["a5", "b5"]}},
    "tags && '{a5, b6}'": {"tags": {"$in": ["a5", "b6"]}},
    "'{6}' <@ sizes": {"sizes": 6},
    f"'a5' = ANY (tags) AND {ONE_DAY}": {"tags": "a5"} | ONE_DAY_QUERY,
    # jsonb
    "attributes->>'color' = 'color7'": {"attributes.color": "color7"},
    "attributes->'color' = '\"color7\"'": {"attributes.color": "color7"},
    "attributes['rank'] = '7'": {"attributes.rank": 7},
    "attributes #>> '{color}' IN ('color7', 'color8')": {
        "attributes.color": {"$in": ["color7", "color8"]}
    },
    "attributes->>'color' LIKE 'color19%'": {"attributes.color": re.compile("^color19")},
    "(attributes->>'rank')::integer BETWEEN 2000 AND 2099": {
        "attributes.rank": make_range(2000, 2100)
    },
    "(attributes->'rank')::integer > 3900": {"attributes.rank": {"$gt": 3900}},
    "(attributes->>'rank')::float8 = 7": {"attributes.rank": 7},
    "(attributes->>'flag')::boolean": {"attributes.flag": True},
    f"attributes->'owner'->>'$oid' = '{get_object_id(7)}'": {"attributes.owner": get_object_id(7)},
    "(attributes #>> '{seen, $date}')::timestamptz::date = '2024-03-15'": {
        "attributes.seen": make_time_range(15, 4, 24)
    },
    """attributes @> '{"color": "color7"}'""": {"attributes.color": "color7"},
    """attributes @> '{"items": [{"sku": 7}]}'""": {"attributes.items.sku": 7},
    "document->'box'->>'width' = '7'": {"box.width": 7},
    "document ? 'note'": {"note": {"$exists": True}},
    # Patterns
    "name LIKE 'name20%'": {"name": re.compile("^name20")},
    "name LIKE 'name2_5%'": {"name": re.compile("^name2.5")},
    "email LIKE '%@host7.org'": {"email": re.compile(r"@host7\.org$")},
    "email ILIKE 'USER77@%'": {"email": re.compile("^user77@", re.IGNORECASE)},
    "name ~ '^name20[0-9]+$'": {"name": re.compile("^name20[0-9]+$")},
    "email ~* '^USER77@'": {"email": re.compile("^user77@", re.IGNORECASE)},
}

SHAPES = [make_filter_shape(condition, query) for condition, query in FILTERS.items()] + [
    make_page_shape("ORDER BY at", {}, {"at": 1}),
    make_page_shape("ORDER BY at DESC", {}, {"at": -1}),
    make_page_shape("ORDER BY at DESC, _id", {}, {"at": -1}),
    make_page_shape("ORDER BY price", {}, {"price": 1}),
    make_page_shape("ORDER BY unindexed, _id", {}, {"unindexed": 1, "_id": 1}),
    make_page_shape("WHERE _id > 2000 ORDER BY _id", {"_id": {"$gt": 2000}}, {"_id": 1}),
    make_page_shape(f"WHERE at > {MIDDLE} ORDER BY at", {"at": {"$gt": get_time(2000)}}, {"at": 1}),
    make_page_shape(
        "WHERE name > 'name2000' ORDER BY name", {"name": {"$gt": "name2000"}}, {"name": 1}
    ),
    make_page_shape("WHERE tenant = 3 ORDER BY tenant, at DESC", {"tenant": 3}, {"at": -1}),
    make_page_shape("WHERE 'a5' = ANY (tags) ORDER BY at", {"tags": "a5"}, {"at": 1}, limit=10),
    make_page_shape(
        "WHERE (kind, _id) > (1, 3901) ORDER BY kind, _id",
        make_keyset_query("$gt", "kind", 1, 3901),
        {"kind": 1, "_id": 1},
    ),
    make_page_shape(
        f"WHERE (at, _id) < ({MIDDLE}, 2000) ORDER BY at DESC, _id DESC",
        {"at": {"$lte": get_time(2000)}} | make_keyset_query("$lt", "at", get_time(2000), 2000),
        {"at": -1},
    ),
    make_extreme_shape("min", "n"),
    make_extreme_shape("max", "at"),
    make_extreme_shape("max", "kind"),
    make_extreme_shape("max", "name"),
    make_extreme_shape("min", "at", "tenant = 3", {"tenant": 3}),
    make_join_shape("JOIN", "e.at DESC", {"at": -1}),
    make_join_shape("LEFT JOIN", "e.at, e._id", {"at": 1}),
    Shape(
        f"SELECT sum(width) FROM events WHERE {ONE_DAY}",
        [{"$match": ONE_DAY_QUERY}, {"$group": {"_id": 0, "sum": {"$sum": "$box.width"}}}],
        "sum",
    ),
    Shape(
        f"UPDATE events SET unindexed = unindexed WHERE {ONE_DAY} RETURNING _id",
        [{"$match": ONE_DAY_QUERY}],
    ),
    Shape("DELETE FROM events WHERE tags @> '{a5}' RETURNING _id", [{"$match": {"tags": "a5"}}]),
]


@pytest.fixture
def events(pg, mongo):
    mongo.events.insert_many(map(make_document, range(DOCUMENT_COUNT)))
    for fields in INDEXES:
        mongo.events.create_index(
            [(field.lstrip("-"), -1 if field[0] == "-" else 1) for field in fields.split(",")]
        )
    mongo.events.create_index("note", sparse=True)
    mongo.events.create_index([("shard", "hashed")])
    mongo.events.create_index("job", partialFilterExpression={"pending": True})
    pg.create_foreign_table("events", COLUMNS)
    pg.execute_sql("SET timezone = 'America/New_York'; SELECT FROM events LIMIT 1")
    return mongo.events


def profile_reads(collection, function, argument):
    """Returns function(argument), and the documents and keys that its reads examined."""
    database = collection.database
    database.create_collection("system.profile", capped=True, size=10_000_000)
    database.command("profile", 2)
    result = list(function(argument))
    database.command("profile", 0)
    reads = {"ns": collection.full_name, "op": {"$in": ["query", "getmore", "command"]}}
    entries = list(database.system.profile.find(reads, {"docsExamined": 1, "keysExamined": 1}))
    database.system.profile.drop()
    return result, [
        sum(entry.get(counter, 0) for entry in entries)
        for counter in ["docsExamined", "keysExamined"]
    ]


def test_query_shapes_examine_at_most_twice_the_documents_and_keys(pg, events):
    failures = []
    for shape in SHAPES:
        documents, expected_counts = profile_reads(events, events.aggregate, shape.pipeline)
        rows, actual_counts = profile_reads(events, pg.execute_sql, shape.sql)

        # MongoDB 4.2 does not profile the reads of $lookup.
        if "$lookup" in shape.pipeline[-1]:
            expected_counts = [2 * len(documents)] * 2
        expected = [document[shape.output] for document in documents]
        actual = [
            value.astimezone(UTC).replace(tzinfo=None) if isinstance(value, datetime) else value
            for value, *_ in rows
        ]
        if "ORDER BY" not in shape.sql:
            expected, actual = sorted(expected), sorted(actual)
        assert actual == expected, shape.sql
        assert expected or "-7" in shape.sql, f"{shape.sql} has no rows"
        has_limit = any("$limit" in stage for stage in shape.pipeline)
        has_plan_trial = has_limit and events.database.client.server_info()["version"] < "4.4"
        additional_count = ADDITIONAL_COUNT + PLAN_TRIAL_COUNT * has_plan_trial
        if any(
            actual_count > 2 * expected_count + additional_count
            for actual_count, expected_count in zip(actual_counts, expected_counts)
        ):
            failures.append(f"{shape.sql}: {actual_counts}, hand-written {expected_counts}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    "declaration, conforming, mismatched, condition",
    [
        ("timestamptz", START, "2024-03-01", "value >= '2025-01-01'"),
        ("timestamptz", START, 1709251200, "value::date = '2025-01-01'"),
        ("numeric", 1, "19.99", "value > 5"),
        ("boolean", False, 1, "value"),
        ("uuid", str(get_uuid(1)), Binary(get_uuid(2).bytes, 3), f"value = '{get_uuid(2)}'"),
        ("bytea", b"a", "b", "value = 'b'"),
        ("integer[]", [1], ["5"], "5 = ANY (value)"),
        ("jsonb", {"n": 1}, {"n": True}, "(value->>'n')::integer = 5"),
    ],
)
def test_filter_raises_type_mismatch_and_uses_index(
    pg, mongo, declaration, conforming, mismatched, condition
):
    mongo.items.insert_many({"value": conforming} for _ in range(500))
    mongo.items.create_index("value.n" if declaration == "jsonb" else "value")
    pg.create_foreign_table("items", f"value {declaration}")
    pg.execute_sql("SELECT FROM items LIMIT 1")
    query = f"SELECT value FROM items WHERE {condition}"
    rows, counts = profile_reads(mongo.items, pg.execute_sql, query)
    assert rows == [] and max(counts) <= ADDITIONAL_COUNT

    mongo.items.insert_one({"value": mismatched})
    for statement in [
        query,
        f"SELECT count(*) FROM items WHERE {condition}",
        f"DELETE FROM items WHERE {condition}",
    ]:
        with raises(match="cannot read BSON|invalid input syntax"):
            pg.execute_sql(statement)


@pytest.mark.parametrize("column", ["_id", "shard"])
@pytest.mark.parametrize("output", ["*", "count(*)"])
def test_empty_key_lookup_raises_type_mismatch(pg, mongo, column, output):
    mongo.items.insert_many({"_id": str(index), "shard": str(index)} for index in range(100))
    mongo.items.create_index([("shard", "hashed")])
    pg.create_foreign_table("items", f"{column} integer")
    with raises(match=f'cannot read BSON string as integer in field "{column}"'):
        pg.execute_sql(f"SELECT {output} FROM items WHERE {column} = 7")


def test_conditions_on_transformed_values_return_all_rows(pg, mongo):
    mongo.items.insert_many(
        {"_id": index, "secret": {"name": "a"}, "typed": {"n": Decimal128("5")}, "sizes": ["5"]}
        | {"vector": Binary(b"\x03\x00\x05", 9), "lines": [{"sku": "a"}, {"sku": "b"}]}
        for index in range(3)
    )
    pg.execute_sql(
        "ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS (hash_key %s)", "k" * 32
    )
    document = "document jsonb OPTIONS (metadata 'document')"
    for columns, options, condition in [
        (
            document,
            {"hash_fields": "secret.name"},
            "document->'secret'->>'name' > 'a' OR document->'secret'->>'name' < 'a'",
        ),
        ("typed jsonb", {"json_format": "plain"}, "(typed->'n')::integer = 5"),
        ("sizes integer[] OPTIONS (cast_from 'string')", {}, "5 = ANY (sizes)"),
        ("vector real[]", {}, "5 = ANY (vector)"),
        ("lines jsonb", {"unwind_paths": "lines"}, "lines->>'sku' = 'b'"),
    ]:
        pg.execute_sql("DROP FOREIGN TABLE IF EXISTS items")
        pg.create_foreign_table("items", f"_id integer, {columns}", **options)
        query = f"SELECT _id FROM items WHERE {condition} ORDER BY _id LIMIT 5"
        assert pg.fetch_column(query) == [0, 1, 2], condition
