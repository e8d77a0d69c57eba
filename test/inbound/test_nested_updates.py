"""Rows that are patched from update events equal the conversion of the whole document."""

import random
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from itertools import batched

import pytest
from bson import Decimal128, Int64, ObjectId
from pymongo import ReturnDocument, UpdateOne
from pymongo.errors import OperationFailure

from support import wait_until
from support.inbound import (
    assert_tables_equal,
    create_sync,
    get_status,
    record_commands,
    start_sync,
    sync_paused,
    wait_for_sync,
)

EXTRA = "extra jsonb OPTIONS (metadata 'extra')"
FLATTENED = """"a.x" integer, "a.y" text, "a.n.x" integer, "a.n.y" jsonb, "a.0" integer,
    "list.1" integer, "objects.0.x" integer, dotted jsonb OPTIONS (field 'x\\.y')"""
EXCLUDED = "secret, a.secret, a.n.y, objects.y, list.1"

# The columns after _id, and the options, of each table in the differential test.
TABLES = {
    "whole": ("""a jsonb, list jsonb, objects jsonb, tags jsonb, "0" jsonb""", {}),
    "unmapped": (f"x integer, {EXTRA}", {}),
    "flattened": (f"{FLATTENED}, {EXTRA}", {}),
    "overlapping": (f"a jsonb, list jsonb, objects jsonb, {FLATTENED}, {EXTRA}", {}),
    "sparse": ('"0.1" jsonb, "list.2" jsonb, "objects.1" jsonb, "tags.0" json', {}),
    "typed": (f"a outer_type, list bigint[], objects inner_type[], tags text[], {EXTRA}", {}),
    "json_arrays": (f"list json[], objects jsonb[], x positive, y date, {EXTRA}", {}),
    "ordered": ("a json, objects json, document json OPTIONS (metadata 'document')", {}),
    "document": ("document jsonb OPTIONS (metadata 'document')", {"exclude_fields": EXCLUDED}),
    "excluded": (
        f""""a.x" integer, "a.n.x" integer, objects jsonb, list bigint[], {EXTRA}""",
        {"exclude_fields": EXCLUDED},
    ),
    "hashed": (
        f""""a.y" text, objects jsonb, tags text[], {EXTRA}""",
        {"hash_fields": "a.y, a.n, objects.y, list.1, tags", "exclude_fields": "a.n.y"},
    ),
    "transformed": (
        f"""a jsonb, objects jsonb[], list timestamptz[] OPTIONS (cast_from 'epoch_seconds'),
        {EXTRA}""",
        {"json_format": "plain"},
    ),
}
TYPES = """
    CREATE TYPE inner_type AS (x integer, y text);
    CREATE TYPE outer_type AS (x integer, y text, n inner_type);
    CREATE DOMAIN positive AS integer CHECK (VALUE > 0)"""
UNUSUAL_VALUES = [
    None,
    True,
    "",
    "żółć\0",
    2.5,
    Int64(2**40),
    Decimal128("1.50"),
    datetime(2024, 5, 1, 12),
    ObjectId(b"twelve bytes"),
    {},
    [],
    [[1], [2]],
    [[1], 2],
    {"x": None},
    {"x": {"y": [1]}},
]
FIELD_NAMES = ["x", "x", "y", "y", "n", "0", "1", "secret", "é", "␛41", "tags"]


def generate_inner(rng):
    return {"x": rng.randrange(9), "y": rng.choice("abc")}


def generate_document(rng, key):
    """The padding makes MongoDB log a pipeline update as a diff, which must be the shorter form."""
    return {
        "_id": key,
        "x": rng.randint(1, 9),
        "a": generate_inner(rng) | {"n": generate_inner(rng)},
        "list": [rng.randrange(9) for _ in range(rng.choice([0, 3, 8, 40]))],
        "objects": [generate_inner(rng) for _ in range(rng.randrange(5))],
        "tags": [rng.choice("abc") * 30 for _ in range(rng.randrange(5))],
        "0": {"1": 1, "padding": "x" * 500},
    }


def generate_value(rng, similar_to):
    """Usually returns a value of the same shape as `similar_to`."""
    if rng.random() < 0.15:
        return rng.choice(UNUSUAL_VALUES)
    if isinstance(similar_to, dict):
        return generate_inner(rng)
    if isinstance(similar_to, list):
        return rng.sample(similar_to, len(similar_to) // 2)
    return rng.choice("abcde") if isinstance(similar_to, str) else rng.randrange(9)


def choose_field(rng, document):
    """Returns the dotted path and the value of a random field or element of `document`."""
    components, value = [], document
    while not components or rng.random() < 0.65:
        fields = dict(enumerate(value)) if isinstance(value, list) else value
        names = (
            [n for n in fields if n != "_id" and "." not in str(n)] if is_container(value) else []
        )
        if not names:
            break
        name = rng.choice(names)
        components.append(str(name))
        value = fields[name]
    return ".".join(components) or "x", value


def is_container(value):
    return isinstance(value, (dict, list))


def generate_array_update(rng, path, array):
    """Returns the arguments of find_one_and_update(), whose `filter` lacks the _id."""
    element = rng.choice(array or [0])
    value = generate_value(rng, element)
    suffix = ".x" if isinstance(element, dict) else ""
    member = generate_value(rng, 0) if suffix else value
    updates = [
        {"$push": {path: value}},
        {"$push": {path: {"$each": [value, element]}}},
        {"$push": {path: {"$each": [value], "$position": 1}}},
        {"$push": {path: {"$each": [value], "$slice": rng.choice([-3, 3]), "$sort": 1}}},
        {"$addToSet": {path: value}},
        {"$pop": {path: rng.choice([-1, 1])}},
        {"$pull": {path: element}},
        {"$pullAll": {path: [element]}},
        {"$set": {f"{path}.{len(array) + rng.choice([0, 0, 2])}": value}},
        {"$set": {f"{path}.$[]{suffix}": member}},
        *3 * [[{"$set": {path: {"$slice": [f"${path}", max(len(array) - 2, 0)]}}}]],
        [{"$set": {path: {"$concatArrays": [f"${path}", {"$literal": [value]}]}}}],
    ]
    return rng.choice(
        [
            *({"update": update} for update in updates),
            {"update": {"$set": {f"{path}.${suffix}": member}}, "filter": {path: element}},
            {
                "update": {"$set": {f"{path}.$[e]{suffix}": member}},
                "array_filters": [{"e": element}],
            },
        ]
    )


def generate_update(rng, document):
    path, current = choose_field(rng, document)
    if isinstance(current, list) and rng.random() < 0.85:
        return generate_array_update(rng, path, current)
    if isinstance(current, dict) and rng.random() < 0.7:
        path, current = f"{path}.{rng.choice(FIELD_NAMES)}", 0
    value = generate_value(rng, current)
    other_path, other = choose_field(rng, document)
    name = rng.choice(FIELD_NAMES)
    unusual_field = {"field": {"$literal": rng.choice(["x.y", "$date", ""])}, "value": value}
    updates = [
        *4 * [{"$set": {path: value}}],
        *2 * [{"$unset": {path: True}}],
        {"$set": {path: value, other_path: generate_value(rng, other)}},
        {"$set": {name: value}},
        {"$set": {f"{name}.n.{rng.choice(FIELD_NAMES)}": value}},
        {"$set": {f"a.{name}": value}, "$unset": {other_path: True}},
        {rng.choice(["$inc", "$mul"]): {path: 2}},
        {rng.choice(["$min", "$max"]): {path: value}},
        {"$bit": {path: {"xor": 5}}},
        {"$currentDate": {path: {"$type": rng.choice(["date", "timestamp"])}}},
        {"$rename": {path: rng.choice([name, f"a.{name}", other_path])}},
        [{"$set": {path: {"$literal": value}}}],
        [{"$unset": path}],
        [{"$set": {"moved": "$a.x"}}, {"$unset": "a.x"}, {"$set": {"a.x": "$moved"}}],
        [{"$replaceWith": {"$setField": unusual_field | {"input": "$$ROOT"}}}],
        [{"$set": {"a": {"$setField": unusual_field | {"input": "$a"}}}}],
    ]
    return {"update": rng.choice(updates)}


def apply_random_writes(rng, items, documents):
    """Writes up to four times to each of `documents`, a dictionary by _id that it maintains."""
    keys = [key for key in documents for _ in range(rng.choice([0, 1, 1, 1, 2, 4]))]
    for key in rng.sample(keys, len(keys)):
        if rng.random() < 0.1:
            documents[key] = generate_document(rng, key)
            if rng.random() < 0.5:
                items.delete_one({"_id": key})
            items.replace_one({"_id": key}, documents[key], upsert=True)
            continue
        arguments = generate_update(rng, documents[key])
        arguments["filter"] = arguments.get("filter", {}) | {"_id": key}

        # MongoDB rejects operators on values of the wrong type, and some that need version 5.0.
        with suppress(OperationFailure):
            updated = items.find_one_and_update(**arguments, return_document=ReturnDocument.AFTER)
            documents[key] = updated or documents[key]


def start_differential_sync(pg, rng, items):
    """Syncs `items` to each of TABLES, and returns its documents by _id."""
    documents = {key: generate_document(rng, key) for key in range(50)}
    items.insert_many(documents.values())
    pg.execute_sql(TYPES)
    pg.execute_sql("ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS (hash_key 'key')")
    for name, (columns, options) in TABLES.items():
        columns = f"_id integer, {columns}"
        create_sync(pg, f"{name}_source", columns, name, "copy", collection="items", **options)
    wait_for_sync(pg)
    return documents


def assert_differential_tables_equal(pg):
    for name in TABLES:
        rows, expected_rows = (
            dict(pg.execute_sql(f"SELECT _id, t::text FROM {table} t"))
            for table in (name, f"{name}_source")
        )
        for key in rows | expected_rows:
            assert rows.get(key) == expected_rows.get(key), name


@pytest.mark.on("replica_set", "sharded")
def test_patched_rows_equal_converted_documents(pg, mongo, deployment):
    rng = random.Random(20)
    documents = start_differential_sync(pg, rng, mongo.items)
    for iteration in range(2 if deployment.shards else 10):
        with sync_paused(pg) if iteration % 2 else nullcontext():
            apply_random_writes(rng, mongo.items, documents)
        wait_for_sync(pg)
        assert_differential_tables_equal(pg)


def test_update_descriptions_are_used_if_raw_diffs_are_rejected(
    extension_pg, mongo, deployment, proxy
):
    if deployment.version < (5, 0):
        pytest.skip("raw diffs are requested only from MongoDB 5.0")
    pg, rng = extension_pg, random.Random(23)
    proxy.replacements = {b"showRawUpdateDescription": b"unknownChangeStreamField"}
    pg.create_server("mongo", uri=proxy.uri, default_database=mongo.name)
    documents = start_differential_sync(pg, rng, mongo.items)
    for _ in range(2):
        with sync_paused(pg):
            apply_random_writes(rng, mongo.items, documents)
        assert_differential_tables_equal(pg)


def test_rows_converge_if_events_are_older_than_rows(pg, mongo):
    """A snapshot or a refetch can read a document that is ahead of the change stream."""
    rng = random.Random(21)
    documents = start_differential_sync(pg, rng, mongo.items)

    @contextmanager
    def worker_stopped():
        with sync_paused(pg):
            wait_until(lambda: get_status(pg, "pid") is None)
            yield

    # A large batch merges the updates of a key, and a small one applies each to the newer row.
    for batch_size in 1000, 3, 3:
        with worker_stopped():
            options = {"poll_max_batch_size": batch_size}
            pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", options)
            pg.execute_sql("CREATE TABLE saved AS TABLE mongo_cdc.checkpoints")
        for _ in range(2):
            apply_random_writes(rng, mongo.items, documents)
        wait_for_sync(pg)
        with worker_stopped():
            pg.execute_sql("""
                DELETE FROM mongo_cdc.checkpoints;
                INSERT INTO mongo_cdc.checkpoints TABLE saved;
                DROP TABLE saved""")
        assert_differential_tables_equal(pg)


@contextmanager
def expect_no_refetch(pg, mongo, deployment):
    """Applies the writes of the block as a backlog, during which "items" must not be read."""
    member = deployment.shards[0] if deployment.shards else deployment
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    yield
    with record_commands(member.client[mongo.name], "items") as commands:
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        wait_for_sync(pg)
    assert [command for command in commands if "find" in command] == []


OBJECT_UPDATES = [
    {"$set": {"a.x": 10, "a.n.y": "new"}},
    {"$inc": {"a.n.x": 1, "x": 1}},
    {"$unset": {"a.y": True}},
    {"$rename": {"a.n.y": "a.y"}},
    {"$set": {"secret": "classified", "a.secret": "classified"}},
    {"$set": {"unknown": {"x": 1}}},
    {"$set": {"unknown.y": 2}},
    {"$unset": {"unknown": True}},
]
ARRAY_UPDATES = [
    {"$push": {"list": 1, "tags": "new", "objects": {"x": 1, "y": "new"}}},
    {"$push": {"list": {"$each": [2, 3, 4]}}, "$addToSet": {"tags": "other"}},
    {"$set": {"list.2": 7, "objects.0.x": 7}},
    {"$inc": {"objects.$[].x": 1}},
    {"$unset": {"list.0": True}},
    [{"$set": {"list": {"$slice": ["$list", 3]}, "tags": {"$slice": ["$tags", 1]}}}],
    {"$pop": {"objects": 1}},
]


@pytest.mark.on("replica_set", "sharded")
def test_ordinary_nested_updates_cause_no_refetch(pg, mongo, deployment):
    if deployment.shards:
        if deployment.version < (7, 0):
            pytest.skip("before MongoDB 7.0, shards can report updates of orphaned documents")
        deployment.client.admin.command("enableSharding", mongo.name, primaryShard="shard0")
    rng = random.Random(22)
    mongo.items.insert_many(generate_document(rng, key) for key in range(20))
    pg.execute_sql(TYPES)
    arrays = "list bigint[], tags text[]"
    tables = {
        "whole": f"a jsonb, objects jsonb, {arrays}, {EXTRA}",
        "flattened": f""""a.x" integer, "a.y" text, "a.n.x" integer, {EXTRA}""",
        "elements": """"list.2" integer, "objects.0.x" integer""",
        "typed": f"a outer_type, objects inner_type[], {arrays}, {EXTRA}",
        "document": "document jsonb OPTIONS (metadata 'document')",
    }
    options = {"collection": "items", "exclude_fields": "secret, a.secret"}
    for name, columns in tables.items():
        create_sync(pg, f"{name}_source", f"_id integer, {columns}", name, "copy", **options)
    wait_for_sync(pg)

    # Before MongoDB 5.0, an event does not distinguish an array index from a field name.
    updates = OBJECT_UPDATES + (ARRAY_UPDATES if deployment.version >= (5, 0) else [])
    with expect_no_refetch(pg, mongo, deployment):
        # Keys below 10 get all updates in one batch, after their insert if they are negative.
        mongo.items.insert_many(generate_document(rng, key) for key in range(-5, 0))
        for update in updates:
            mongo.items.update_many({"_id": {"$lt": 10}}, update)
    for batch in batched(updates, 8 if deployment.shards else 3):
        with expect_no_refetch(pg, mongo, deployment):
            for update in batch:
                mongo.items.update_many({"_id": {"$gte": 10}}, update)
    for name in tables:
        assert assert_tables_equal(pg, f"{name}_source", name)
        assert "classified" not in str(pg.execute_sql(f"TABLE {name}"))


def test_many_updates_of_large_array_are_merged(pg, mongo, deployment):
    if deployment.version < (5, 0):
        pytest.skip("before MongoDB 5.0, an event does not identify an array index")
    mongo.items.insert_one({"_id": 0, "list": list(range(20_000)), "map": {}})
    start_sync(
        pg,
        "items",
        """_id integer, list integer[], map jsonb,
        document jsonb OPTIONS (metadata 'document')""",
    )
    with expect_no_refetch(pg, mongo, deployment):
        mongo.items.update_one({}, {"$inc": {"list.$[]": 1}})
        mongo.items.update_one({}, {"$set": {f"map.key{n}": n for n in range(5000)}})
        mongo.items.bulk_write([UpdateOne({}, {"$push": {"list": n}}) for n in range(50)])
    assert assert_tables_equal(pg, "items")


def test_updates_of_extra_maintain_columns_and_mismatch_counts(pg, mongo):
    mongo.items.insert_many({"_id": key, "a": {"x": 1}} for key in range(4))
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'db', name => 'copy', options => %s)",
        mongo.name,
        {"scan_flatten_nested_columns_enabled": True},
    )
    wait_for_sync(pg)
    mongo.items.update_many({}, {"$set": {"a.y": "new"}})
    wait_for_sync(pg)
    assert pg.execute_sql('SELECT DISTINCT "a.y", _extra FROM db.items') == [("new", None)]

    for key, update, expected_count in [
        (0, {"a.x": "text"}, 1),
        (1, {"a.x": "text"}, 2),
        (0, {"a": {"x": 2}}, 1),
    ]:
        mongo.items.update_one({"_id": key}, {"$set": update})
        wait_for_sync(pg)
        assert pg.fetch_value("SELECT misfits FROM mongo_cdc.targets") == {"a.x": expected_count}


def test_update_of_wide_row_respects_page_size(pg, mongo):
    names = [f"c{number}" for number in range(400)]
    mongo.items.insert_many({"_id": key} for key in range(2))
    columns = ", ".join(f"{name} text" for name in names)
    start_sync(pg, "items", f"_id integer, {columns}, {EXTRA}")
    overflowing = "SELECT _id FROM copy WHERE extra IS NOT NULL"
    mongo.items.update_one({"_id": 0}, {"$set": dict.fromkeys(names, "x")})
    mongo.items.update_one({"_id": 1}, {"$set": dict.fromkeys(names, "x" * 20)})
    wait_for_sync(pg)
    assert pg.fetch_column(overflowing) == [1]
    mongo.items.update_one({"_id": 1}, {"$unset": dict.fromkeys(names[:200], True)})
    wait_for_sync(pg)
    assert pg.fetch_column(overflowing) == []
    assert assert_tables_equal(pg, "items")
