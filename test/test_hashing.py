"""hash_fields: the hashes, and the absence of clear values from everything PostgreSQL stores."""

import base64
import hmac
import json
from datetime import datetime

import pytest
from bson import Int64, ObjectId

from support import fail_point, raises, wait_until
from support.inbound import (
    assert_tables_equal,
    create_collection_with_images,
    create_sync,
    get_status,
    start_sync,
    sync_paused,
    wait_for_sync,
)
from support.writes import begin_deferred_transaction, on_replica_set_and_standalone

KEY = "first key"
EXTRA = "_extra jsonb OPTIONS (metadata 'extra')"
DOCUMENT = "whole jsonb OPTIONS (metadata 'document')"

# No pattern in it repeats, so a compressed file would contain it too.
SECRET = "Zq7wK2xV9j"
CONTROL = "Hp4mR8tC1y"


def compute_hash(text, key=KEY):
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def set_hash_key(pg, action, key):
    pg.execute_sql(
        f"ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS ({action} hash_key %s)", key
    )


def sync_database(pg, mongo, options, name="copy", collections=".*"):
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, %s, %s, %s, %s)",
        *(mongo.name, name, collections, name, options),
    )


def list_differences(pg):
    wait_for_sync(pg)
    return pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')")


def find_files_containing(directory, text):
    """Searches for `text` as it is, in hexadecimal and in Base64 at each alignment."""
    data = text.encode()
    patterns = [data, data.hex().encode(), data.hex().upper().encode()]
    patterns += [base64.b64encode(data[offset:][:6]) for offset in range(3)]
    matches = []
    for path in directory.rglob("*"):
        try:
            content = path.read_bytes() if path.is_file() else b""
        except FileNotFoundError:
            continue
        if any(pattern in content for pattern in patterns):
            matches.append(str(path.relative_to(directory)))
    return matches


@pytest.fixture
def keyed_pg(pg):
    set_hash_key(pg, "ADD", KEY)
    return pg


@pytest.fixture
def private_pg(new_postgres, deployment, mongo):
    """A session on a server whose files contain only what this test causes."""
    server = new_postgres(wal_keep_size="1GB", log_min_messages="debug1", log_temp_files="0")
    with server.connect() as session:
        session.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        session.create_server(
            "mongo", {"hash_key": KEY}, uri=deployment.uri, default_database=mongo.name
        )
        yield session


def test_values_are_replaced_with_hmac_of_their_text(keyed_pg, mongo):
    object_id = ObjectId()
    texts = [("é\0", "é\0"), (object_id, str(object_id)), (5, "5"), (Int64(5), "5"), (5.0, "5")]
    texts += [({"a": 1.0}, '{"a": 1}'), (datetime(2024, 5, 1), '{"$date": "2024-05-01T00:00:00Z"}')]
    mongo.items.insert_many({"_id": i, "v": value} for i, (value, _) in enumerate(texts))
    mongo.items.insert_many([{"_id": 100, "v": None}, {"_id": 101}])
    keyed_pg.create_foreign_table("items", "_id integer, v text", hash_fields="v")
    expected = [compute_hash(text) for _, text in texts] + [None, None]
    assert keyed_pg.fetch_column("SELECT v FROM items ORDER BY _id") == expected

    mongo.nested.insert_one({"tags": ["a", None, ["b"]], "people": [{"mail": "c", "n": 1}, 2]})
    keyed_pg.create_foreign_table("nested", f"_id text, {EXTRA}", hash_fields="tags, people[].mail")
    assert keyed_pg.fetch_value("SELECT _extra FROM nested") == {
        "tags": [compute_hash("a"), None, [compute_hash("b")]],
        "people": [{"mail": compute_hash("c"), "n": 1}, 2],
    }


def test_queries_compare_hashes(keyed_pg, mongo):
    mongo.items.insert_many({"_id": i, "v": v, "a": {"v": v}} for i, v in enumerate("abca"))
    columns = '_id integer, v text COLLATE "C", "a.v" text, a jsonb'
    keyed_pg.create_foreign_table("items", columns, hash_fields="v, a.v")
    keyed_pg.execute_sql("CREATE TABLE copy AS TABLE items")
    for query in [
        *(
            f"SELECT count(*) FROM {{}} WHERE {column} = '{text}'"
            for column in ["v", '"a.v"', "a ->> 'v'"]
            for text in ["a", compute_hash("a")]
        ),
        "SELECT v FROM {} ORDER BY v LIMIT 1",
        "SELECT v, count(*) FROM {} GROUP BY v ORDER BY v",
        "SELECT count(*) FROM {} t JOIN copy USING (v)",
    ]:
        actual, expected = (keyed_pg.execute_sql(query.format(name)) for name in ("items", "copy"))
        assert actual == expected, query


def test_writes_preserve_clear_values_and_cannot_change_them(keyed_pg, mongo):
    document = {"_id": 1, "n": 1, "v": "a", "people": [{"v": "b"}, {"v": "c"}], "other": {"v": 5}}
    mongo.items.insert_one(document)
    columns = f"_id integer, n integer, v text, people jsonb, {EXTRA}, {DOCUMENT}"
    keyed_pg.create_foreign_table(
        "items", columns, hash_fields="v, people.v, other", primary_key="_id"
    )
    for statement in [
        "UPDATE items SET v = 'x'",
        "UPDATE items SET v = NULL",
        "UPDATE items SET people = jsonb_set(people, '{0,v}', '\"x\"')",
        "UPDATE items SET people = jsonb_build_array(people -> 1, people -> 0)",
        "UPDATE items SET _extra = '{\"other\": 5}'",
        'UPDATE items SET whole = whole || \'{"v": "x"}\'',
        "INSERT INTO items (_id, v) VALUES (2, 'x')",
        "INSERT INTO items (_id, people) SELECT 2, people FROM items",
    ]:
        with raises("object_not_in_prerequisite_state", "hash_fields"):
            keyed_pg.execute_sql(statement)
    assert list(mongo.items.find()) == [document]

    assert keyed_pg.fetch_value("UPDATE items SET n = 2, v = v RETURNING v") == compute_hash("a")
    keyed_pg.execute_sql("""
        UPDATE items SET people = jsonb_set(people, '{0,n}', '1');
        UPDATE items SET _extra = _extra || '{"added": 1}';
        UPDATE items SET whole = whole || '{"added": 2}';
        INSERT INTO items (_id, n, people) SELECT 1, 3, people FROM items""")
    changes = {"n": 3, "added": 2, "people": [{"v": "b", "n": 1}, {"v": "c"}]}
    assert list(mongo.items.find()) == [document | changes]


def test_id_missing_key_and_mistyped_entries_are_rejected(pg, mongo):
    mongo.items.insert_one({"_id": 1, "email": "a"})
    with raises("invalid_parameter_value", '"_id" cannot be excluded or hashed'):
        pg.create_foreign_table("items", "_id integer", hash_fields="email, _id.a")
    pg.create_foreign_table("items", "_id integer, email text", hash_fields="email")
    statements = [
        "SELECT mongo_cdc.sync_table('items', 'copy', options => '{options}')",
        "SELECT mongo_cdc.sync_database('mongo', '{database}', options => '{options}')",
        "SELECT mongo_cdc.changes('mongo', '{database}', 'items', options => '{options}')",
        "IMPORT FOREIGN SCHEMA {database} FROM SERVER mongo INTO pg_temp"
        " OPTIONS (hash_fields '{entry}')",
    ]

    def execute_statement(statement, entry):
        options = json.dumps({"hash_fields": entry})
        pg.execute_sql(statement.format(database=mongo.name, options=options, entry=entry))

    for statement in ["TABLE items", *statements]:
        with raises("fdw_option_name_not_found", 'requires the user mapping option "hash_key"'):
            execute_statement(statement, "email")
    set_hash_key(pg, "ADD", KEY)
    for statement in statements:
        with raises(
            "fdw_invalid_attribute_value", '"hash_fields" matches no.*similar field "email"'
        ):
            execute_statement(statement, "Email")


def test_updates_are_hashed_and_new_key_resyncs(keyed_pg, mongo):
    pg = keyed_pg
    mongo.items.insert_one(
        {"_id": 1, "v": "a", "tags": ["a"], "user": {"v": "a"}, "card": {"a": 1}}
    )
    columns = '_id integer, v text, tags text[], "user" jsonb, "user.v" text, card text'
    start_sync(pg, "items", columns, hash_fields="v, tags, user.v, card")
    for update in [
        {"$set": {"v": "b"}},
        {"$set": {"user.v": "c"}},
        {"$set": {"card.b": 2}},
        {"$push": {"tags": "d"}},
        {"$set": {"tags.0": "e", "user.n": 1}},
    ]:
        mongo.items.update_one({}, update)
        assert list_differences(pg) == []
        assert_tables_equal(pg, "items")
    with sync_paused(pg):
        mongo.items.update_one({}, {"$set": {"user.v": "f"}, "$push": {"tags": "g"}})
        mongo.items.update_one({}, {"$unset": {"card.a": ""}})
    assert_tables_equal(pg, "items")
    assert pg.fetch_value("SELECT v FROM copy") == compute_hash("b")

    set_hash_key(pg, "SET", "second key")
    assert list_differences(pg) == []
    assert pg.fetch_value("SELECT v FROM copy") == compute_hash("b", "second key")
    with raises("fdw_option_name_not_found", "hash_key"):
        pg.execute_sql(
            "ALTER USER MAPPING FOR CURRENT_USER SERVER mongo"
            " OPTIONS (DROP hash_key, ADD tls_certificate_key_file_password 'third key')"
        )
    pg.execute_sql("""
        DROP USER MAPPING FOR CURRENT_USER SERVER mongo;
        CREATE USER MAPPING FOR PUBLIC SERVER mongo OPTIONS (hash_key 'fourth key')""")
    assert list_differences(pg) == []
    assert pg.fetch_value("SELECT v FROM copy") == compute_hash("b", "fourth key")
    assert not any(f"{number} key" in pg.read_log() for number in ("second", "third", "fourth"))


def test_hashing_field_of_running_sync_retypes_column_and_is_inherited(keyed_pg, mongo):
    pg = keyed_pg
    for collection in mongo.items, mongo.others:
        collection.insert_one({"_id": 1, "pin": 1234})
    sync_database(pg, mongo, {}, collections="items")
    wait_for_sync(pg)
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"hash_fields": "pin"})
    sync_database(pg, mongo, {}, collections="others")
    assert list_differences(pg) == []
    for table in "items", "others":
        rows = pg.execute_sql(f"SELECT pin, _extra FROM copy.{table}")
        assert rows == [(compute_hash("1234"), None)]


def test_child_tables_have_hashes(keyed_pg, mongo):
    mongo.items.insert_one({"_id": 1, "people": [{"v": "a"}]})
    sync_database(keyed_pg, mongo, {"hash_fields": "people.v", "max_unwind_depth": 1})
    wait_for_sync(keyed_pg)
    mongo.items.update_one({}, {"$push": {"people": {"v": "b"}}})
    assert list_differences(keyed_pg) == []
    hashes = keyed_pg.fetch_column("SELECT v FROM copy.items__people ORDER BY people_index")
    assert hashes == [compute_hash("a"), compute_hash("b")]


@pytest.mark.on("sharded")
def test_events_with_hashed_shard_key_are_rejected(keyed_pg, deployment, mongo):
    pg = keyed_pg
    deployment.client.admin.command("enableSharding", mongo.name)
    deployment.client.admin.command("shardCollection", mongo.items.full_name, key={"user.v": 1})
    mongo.items.insert_one({"_id": 1, "user": {"v": "a"}, "other": "a"})
    query = "SELECT * FROM mongo_cdc.changes('mongo', %s, 'items', %s, options => %s)"
    token = pg.execute_sql(query, mongo.name, None, {})[0][0]
    start_sync(pg, "items", '_id integer, "user" jsonb', hash_fields="user.v")
    mongo.items.insert_one({"_id": 2, "user": {"v": SECRET}, "other": "a"})

    wait_until(lambda: "part of a shard key" in (get_status(pg, "last_error") or ""))
    assert SECRET.encode().hex() not in str(pg.execute_sql("TABLE mongo_cdc.checkpoints")).lower()
    wait_until(lambda: pg.execute_sql(query, mongo.name, token, {"hash_fields": "other"})[0][2])
    for entry in "user", "user.v":
        with raises("feature_not_supported", "part of a shard key"):
            pg.execute_sql(query, mongo.name, token, {"hash_fields": entry})


def test_temporary_files_have_no_clear_values(private_pg, mongo):
    pg = private_pg
    mongo.items.insert_many(
        {"_id": i, "v": SECRET, "n": i, "padding": CONTROL + "." * 4000} for i in range(3000)
    )
    columns = f"_id integer, v text, n integer, {EXTRA}"
    pg.create_foreign_table("items", columns, hash_fields="v", batch_size=100)
    with pg.transaction():
        # The write makes the open cursor spool its documents, and the join spills its rows.
        pg.execute_sql("DECLARE reader CURSOR FOR TABLE items; FETCH reader")
        pg.execute_sql("INSERT INTO items (_id) VALUES (-1); SELECT count(*) FROM items")
        pg.execute_sql("SET LOCAL work_mem = '64kB'; SET LOCAL enable_nestloop = off")
        pg.execute_sql("""
            SET LOCAL enable_hashjoin = off;
            CREATE FUNCTION count_files(reversed text) RETURNS bigint LANGUAGE sql AS $$
                SELECT count(*) FROM pg_ls_tmpdir()
                WHERE position(convert_to(reverse(reversed), 'UTF8')
                    IN pg_read_binary_file('base/pgsql_tmp/' || name)) > 0 $$""")
        counts = pg.execute_sql(
            """WITH updated AS (
                UPDATE items SET n = -n, _extra = _extra FROM generate_series(1, 3) g
                WHERE n = g RETURNING count_files(%s), count_files(%s))
            TABLE updated""",
            *(text[::-1] for text in (SECRET, CONTROL)),  # The server logs the statement.
        )
        assert [(secret > 0, control > 0) for secret, control in counts] == [(False, True)] * 3
        assert max(pg.fetch_column("SELECT size FROM pg_ls_tmpdir()")) > 4_000_000
        assert find_files_containing(pg.server.directory, SECRET) == []
        rows = pg.execute_sql("FETCH ALL reader")
        assert [row[:3] for row in rows] == [(i, compute_hash(SECRET), i) for i in range(1, 3000)]
    assert mongo.items.count_documents({"v": SECRET}) == 3000
    assert mongo.items.count_documents({"n": {"$lt": 0}}) == 3


@on_replica_set_and_standalone
def test_undo_log_is_encrypted_and_recovery_needs_same_key(private_pg, deployment, mongo):
    pg = private_pg
    documents = [{"_id": i, "v": SECRET, "n": i, "people": [{"v": SECRET}]} for i in range(3)]
    mongo.items.insert_many(documents)
    mongo.items.create_index("n", unique=True)
    mongo.unhashed.insert_one({"_id": 1, "v": CONTROL})
    pg.create_foreign_table("unhashed", "_id integer")
    columns = "_id integer, n integer, people jsonb"
    pg.create_foreign_table("items", columns, hash_fields="v, people.v", sink_max_retries=0)
    rollback_writes = "CALL mongo_cdc.rollback_writes('mongo')"

    def execute_failing_writes():
        begin_deferred_transaction(pg, deployment)
        pg.execute_sql("""
            DELETE FROM unhashed;
            WITH deleted AS (DELETE FROM items WHERE _id = 0)
            UPDATE items SET people = jsonb_set(people, '{0,n}', '1') WHERE _id > 0;
            INSERT INTO items (_id, n) VALUES (10, 10), (11, 1)""")

    execute_failing_writes()
    with raises("unique_violation"):
        pg.execute_sql("COMMIT")
    assert list(mongo.items.find().sort("_id")) == documents

    # The second update command belongs to the undo. It fails, so the log remains.
    execute_failing_writes()
    with fail_point(deployment, mode={"skip": 1}, failCommands=["update"], errorCode=13):
        with raises("unique_violation", "rollback_writes"):
            pg.execute_sql("COMMIT")
    undo_directory = pg.server.data / "pgsql_tmp_mongo_cdc_undo"
    assert len(find_files_containing(undo_directory, CONTROL)) == 1
    assert find_files_containing(pg.server.directory, SECRET) == []

    for option in "SET hash_key 'second key'", "DROP hash_key":
        pg.execute_sql(f"ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS ({option})")
        with raises("object_not_in_prerequisite_state", "could not decrypt undo log"):
            pg.execute_sql(rollback_writes)
    set_hash_key(pg, "ADD", KEY)
    with pg.open_session() as other:
        other.execute_sql(rollback_writes)
    assert list(mongo.items.find().sort("_id")) == documents
    assert list(mongo.unhashed.find()) == [{"_id": 1, "v": CONTROL}]


@on_replica_set_and_standalone
def test_write_errors_have_no_clear_values(keyed_pg, mongo):
    pg = keyed_pg
    mongo.items.insert_many({"_id": i, "v": SECRET, "n": i} for i in range(2))
    mongo.items.create_index([("v", 1), ("n", 1)], unique=True)
    mongo.items.create_index([("location", "2dsphere")])
    pg.create_foreign_table("items", "_id integer, n integer, location jsonb", hash_fields="v")
    for assignment, condition, pattern in [
        ("n = 1", "unique_violation", "index: v_1_n_1"),
        ("""location = '{"type": "Invalid"}'""", "fdw_error", "MongoDB error 16755"),
    ]:
        with raises(condition, rf"(?s)\A(?!.*{SECRET}).*_id 0.*{pattern}"):
            pg.execute_sql(f"UPDATE items SET {assignment} WHERE _id = 0")
    assert SECRET not in pg.read_log()


def test_data_directory_wal_and_log_have_no_clear_values(private_pg, deployment, mongo):
    pg = private_pg
    hashed = {"hash_fields": "v, people.v, card"}
    expected_hash = compute_hash(SECRET)
    has_changelog = deployment.version >= (6, 0)
    if has_changelog:
        create_collection_with_images(deployment, mongo, "items")

    def build_document(key, n=0):
        masked = {"v": SECRET, "people": [{"v": SECRET}], "card": {SECRET: SECRET}}
        return {"_id": key, "n": n, "control": CONTROL} | masked

    def count_rows(table):
        return pg.fetch_value(f"SELECT count(*) FROM {table}")

    mongo.items.insert_many([build_document(1), build_document(2, n="mismatch")])
    pg.create_foreign_table("strict", "_id integer, v integer", collection="items", **hashed)
    with raises("data_exception", expected_hash[:20]):
        pg.execute_sql("TABLE strict")
    changes = "mongo_cdc.changes('mongo', %s, 'items', %s, options => %s)"
    token = pg.fetch_value(f"SELECT resume_token FROM {changes}", mongo.name, None, hashed)

    # Advisory lock 1 blocks the snapshots into "blocked", so that changes go to the backlog.
    pg.execute_sql("""
        CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
            WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.05); END LOOP;
            RETURN NEW;
        END';
        CREATE TABLE blocked (_id integer PRIMARY KEY, v text, n integer);
        CREATE TRIGGER wait_for_lock BEFORE INSERT ON blocked
            FOR EACH ROW EXECUTE FUNCTION wait_for_lock();
        ALTER TABLE blocked ENABLE ALWAYS TRIGGER wait_for_lock""")
    parking = hashed | {"on_error": "park", "scan_ignore_delete_enabled": True}
    columns = "_id integer, v text, n integer"
    create_sync(pg, "parked_source", columns, "parked", sync=parking, collection="items")
    flattened = hashed | {"scan_flatten_nested_columns_enabled": True, "metadata_list": "document"}
    sync_database(pg, mongo, flattened, "inferred", "items")
    names = ["parked", "inferred"]
    if has_changelog:
        changelog = hashed | {"mode": "changelog", "scan_full_changelog": True}
        sync_database(pg, mongo, changelog, "log", "items")
        names.append("log")
    for name in names:
        wait_for_sync(pg, name)

    # A lock on the table keeps the widening of _id, and so its deferred changes, pending.
    with pg.open_session() as reader, reader.transaction():
        reader.execute_sql("SELECT count(*) FROM inferred.items")
        if has_changelog:
            reader.execute_sql("SELECT count(*) FROM log.items")
        mongo.items.insert_many([build_document("text key"), build_document(3, n="mismatch")])
        mongo.items.update_one(
            {"_id": 1}, {"$set": {"v": SECRET + "2", "people.0.v": SECRET + "2"}}
        )
        mongo.items.update_one({"_id": 1}, {"$set": {"v": SECRET, "card.other": SECRET}})
        wait_until(lambda: count_rows("mongo_cdc.sync_deferred_changes") >= len(names) - 1)
    for name in names:
        wait_for_sync(pg, name)
    assert pg.fetch_column("SELECT DISTINCT document ->> 'v' FROM mongo_cdc.rejects") == [
        expected_hash
    ]
    assert pg.fetch_column("SELECT DISTINCT v FROM inferred.items") == [expected_hash]
    if has_changelog:
        hashes = pg.fetch_column("SELECT DISTINCT v FROM log.items")
        assert sorted(hashes) == sorted([expected_hash, compute_hash(SECRET + "2")])

    # The backlog of a sync that ignores deletes has the last version of a deleted document.
    mongo.large.insert_many(build_document(i) | {"padding": "." * 1000} for i in range(3000))
    pg.execute_sql("SELECT pg_advisory_lock(1)")
    chunked = parking | {"scan_incremental_snapshot_chunk_size_mb": 1}
    create_sync(pg, "large", columns, "blocked", sync=chunked)
    wait_until(lambda: get_status(pg, "state", "blocked"), equals="snapshot")
    mongo.large.insert_one(build_document(-1))
    mongo.large.delete_one({"_id": -1})
    wait_until(lambda: count_rows("mongo_cdc.sync_backlog"))
    pg.execute_sql("SELECT pg_advisory_unlock(1)")
    wait_for_sync(pg, "blocked")
    assert pg.execute_sql("SELECT v, count(*) FROM blocked GROUP BY v") == [(expected_hash, 3001)]

    pg.execute_sql("CREATE TABLE events (event jsonb); CREATE SCHEMA imported")
    for event_format in "mongodb", "debezium":
        options = hashed | {"format": event_format}
        pg.execute_sql(
            f"INSERT INTO events SELECT event FROM {changes}", mongo.name, token, options
        )
    assert count_rows(f"events WHERE event::text ~ '{expected_hash}'") >= 8
    pg.execute_sql(f"""
        IMPORT FOREIGN SCHEMA {mongo.name} LIMIT TO (items) FROM SERVER mongo INTO imported
            OPTIONS (hash_fields '{hashed["hash_fields"]}',
                scan_flatten_nested_columns_enabled 'on');
        ANALYZE imported.items""")
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('inferred')") == []

    pg.server.stop()
    assert find_files_containing(pg.server.directory, SECRET) == []
    assert KEY not in pg.server.read_log()
    control_files = " ".join(find_files_containing(pg.server.directory, CONTROL))
    assert "pg_wal/" in control_files and "base/" in control_files
