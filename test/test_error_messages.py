"""Common configuration mistakes raise errors with an actionable hint."""

import pytest

from support import find_free_port, raises
from support.mongodb import Node

SYNC_QUERY = "SELECT mongo_cdc.sync_database('mongo', %s, name => 'store')"
PASSWORD = "hunter2"


@pytest.fixture
def store(pg, mongo):
    mongo.orders.insert_one({"_id": 1})
    return mongo.name


def set_server_uri(pg, uri):
    pg.execute_sql("ALTER SERVER mongo OPTIONS (SET uri %s)", uri)


@pytest.mark.parametrize("pg_server", ["postgres_without_preload"], indirect=True)
def test_missing_preload_hints_at_catch_up(pg, store):
    pg.execute_sql(SYNC_QUERY, store)
    assert "shared_preload_libraries and restart" in pg.notices[-1]
    with raises(match=r"HINT.*shared_preload_libraries.*CALL mongo_cdc.catch_up\('store'\)"):
        pg.execute_sql("SELECT mongo_cdc.wait('store')")
    pg.execute_sql("CALL mongo_cdc.catch_up('store')")
    assert pg.fetch_column(f"SELECT _id FROM {store}.orders") == [1]


def test_wrong_password_or_auth_source_has_hint(pg, mongo, store, deployment):
    mongo.command("createUser", "app", pwd=PASSWORD, roles=["read"])
    mapping = "ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS "
    pg.execute_sql(mapping + "(username 'app', password %s)", PASSWORD)
    with raises("invalid_password", "HINT.*authSource.*admin"):
        pg.execute_sql(SYNC_QUERY, store)
    set_server_uri(pg, f"{deployment.uri}&authSource={store}")
    pg.execute_sql(SYNC_QUERY, store)
    pg.execute_sql(mapping + "(SET password 'wrong')")
    with raises("invalid_password", "HINT.*password in the user mapping"):
        pg.execute_sql("SELECT mongo_cdc.collections('mongo')")


def test_unreachable_host_has_hint(pg):
    address = f"127.0.0.1:{find_free_port()}"
    set_server_uri(pg, f"mongodb://{address}")
    with raises("08001", f"{address}: Connection refused.*HINT.*running.*access list.*hosts"):
        pg.execute_sql(SYNC_QUERY, "store")


@pytest.mark.on("replica_set", "standalone")
def test_wrong_replica_set_name_has_hint(pg, deployment):
    set_server_uri(pg, f"mongodb://{deployment.hosts}/?replicaSet=other")
    with raises("08001", "HINT.*replicaSet is the set's name, or omit it"):
        pg.execute_sql(SYNC_QUERY, "store")


def test_uninitiated_replica_set_hints_at_rs_initiate(pg, workspace):
    node = Node(workspace, "mongod", ["--replSet=rs0"])
    node.wait_until_ready()
    for options in "", "?replicaSet=rs0&serverSelectionTimeoutMS=100":
        set_server_uri(pg, f"mongodb://{node.address}/{options}")
        with raises("08001", r"HINT.*rs\.initiate\(\)"):
            pg.execute_sql(SYNC_QUERY, "store")
    node.kill()


@pytest.mark.on("standalone")
def test_standalone_source_hints_at_replica_set(pg, store):
    with raises("object_not_in_prerequisite_state", r"HINT.*--replSet.*rs\.initiate\(\)"):
        pg.execute_sql(SYNC_QUERY, store)


def test_atlas_uri_with_password_is_rejected_without_leaking_it(extension_pg):
    uri_suffix = "cluster0.invalid/?retryWrites=true&w=majority"
    uri = f"mongodb+srv://app:{PASSWORD}@{uri_suffix}"
    with raises("fdw_invalid_attribute_value", "USER MAPPING.*username 'app'") as option_error:
        extension_pg.create_server("atlas", uri=uri)
    assert f"OPTIONS (uri 'mongodb+srv://{uri_suffix}')" in option_error.diag.message_hint
    with raises("undefined_object", "HINT.*CREATE SERVER") as name_error:
        extension_pg.execute_sql("SELECT mongo_cdc.sync_database(%s, 'store')", uri)
    assert PASSWORD not in option_error.text + name_error.text + extension_pg.read_log()


def test_percent_encoded_credentials_in_uri_have_hint(extension_pg):
    with raises("fdw_invalid_attribute_value", "no percent-encoding"):
        extension_pg.create_server("s", uri="mongodb://me%40corp:p%40ss@db.invalid/")


def test_import_error_names_unreadable_collection(pg, mongo):
    mongo.base.insert_one({"n": 0})
    mongo.command("create", "broken", viewOn="base", pipeline=[{"$set": {"n": {"$ln": "$n"}}}])
    with raises(match=f'sampling collection "{mongo.name}.broken"'):
        pg.execute_sql(f"IMPORT FOREIGN SCHEMA {mongo.name} FROM SERVER mongo INTO public")


def test_missing_server_or_user_mapping_has_hint(extension_pg, deployment):
    with raises("undefined_object", "HINT.*CREATE SERVER"):
        extension_pg.execute_sql(SYNC_QUERY, "store")
    create = "CREATE SERVER mongo FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (uri %s)"
    extension_pg.execute_sql(create, deployment.uri)
    with raises("undefined_object", "HINT.*CREATE USER MAPPING FOR postgres SERVER mongo"):
        extension_pg.execute_sql(SYNC_QUERY, "store")


@pytest.mark.parametrize(
    "statement, hint",
    [
        ("SELECT mongo_cdc.sync_database('mnogo', 'DB')", 'meant "mongo"'),
        ("SELECT mongo_cdc.sync_database('mongo', 'DB', collections => 'ordres')", 'is "orders"'),
        ("SELECT mongo_cdc.sync_database('mongo', 'DB', collections => 'a, b')", r'with "\|"'),
        ("SELECT mongo_cdc.describe('mongo', 'DB', 'Orders')", 'is "orders"'),
        ("IMPORT FOREIGN SCHEMA DB LIMIT TO (ordres) FROM SERVER mongo INTO public", 'is "orders"'),
        ("SELECT mongo_cdc.wait('store')", "no sync in this database"),
        ("ALTER SERVER mongo OPTIONS (url 'x')", 'meant "uri"'),
        ("ALTER SERVER mongo OPTIONS (database 'x')", 'meant "default_database"'),
        ("CREATE FOREIGN TABLE t () SERVER mongo OPTIONS (colection 'x')", 'meant "collection"'),
        (
            """SELECT mongo_cdc.sync_database('mongo', 'DB', options => '{"on_eror": "park"}')""",
            'meant "on_error"',
        ),
    ],
)
def test_misspelled_name_suggests_closest_match(pg, store, statement, hint):
    with raises(match=f"HINT.*{hint}"):
        pg.execute_sql(statement.replace("DB", store))


def test_misspelled_sync_name_suggests_closest_match(pg, store):
    pg.execute_sql(SYNC_QUERY, store)
    for sync_name in "stroe", "Store", f"{store}.orders", "é" * 100_000:
        with raises("undefined_object", 'HINT.*meant "store"'):
            pg.execute_sql("SELECT mongo_cdc.wait(%s)", sync_name)


def test_nonexistent_namespace_raises_notice_with_closest_match(pg, store):
    pg.execute_sql(SYNC_QUERY, store.upper())
    assert f'nearest name is "{store}"' in pg.notices[-1] and "drop_sync" in pg.notices[-1]
    pg.create_foreign_table("ordres", "_id integer")
    for query in "TABLE ordres", f"SELECT mongo_cdc.changes('mongo', '{store}', 'ordres')":
        pg.notices.clear()
        pg.execute_sql(query)
        assert 'nearest name is "orders"' in pg.notices[-1]


@pytest.mark.parametrize(
    "call",
    [
        "sync_table('orders', 'copy', %s)",
        "sync_database('mongo', 'store', %s)",
        "sync_database('mongo', 'store', 'copy', %s)",
        "sync_database('mongo', 'store', 'copy', '.*', %s)",
    ],
)
def test_options_in_wrong_argument_position_hint_at_named_notation(pg, store, call):
    pg.create_foreign_table("orders", "_id integer")
    with raises("invalid_parameter_value", "HINT.*options =>"):
        pg.execute_sql(f"SELECT mongo_cdc.{call}", '{"on_error": "park"}')


def test_wait_in_creating_transaction_hints_at_commit(pg, store):
    with raises("object_not_in_prerequisite_state", "HINT.*COMMIT"):
        pg.execute_sql(f"{SYNC_QUERY}; SELECT mongo_cdc.wait('store')", store)


def test_misconfigured_table_does_not_break_information_schema(pg, deployment, mongo):
    pg.create_server("no_default", uri=deployment.uri)
    pg.create_foreign_table("no_database", "_id integer", server="no_default")
    pg.create_foreign_table("pattern", "_id integer", collection=f"{mongo.name}.*")
    assert pg.execute_sql("""SELECT table_name, is_insertable_into FROM information_schema.tables
        WHERE table_type = 'FOREIGN' ORDER BY 1""") == [("no_database", "YES"), ("pattern", "NO")]
    with raises(match="specifies no MongoDB database"):
        pg.execute_sql("INSERT INTO no_database VALUES (1)")
