"""The options of MongoDB's URI specification, and mistakes that would leave TLS off."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import Proxy, fail_point, find_free_port, raises, wait_until
from support.inbound import record_commands

PING = """SELECT mongo_cdc.command('mongo', 'admin', '{"ping": 1}')"""
CANNOT_CONNECT = "sqlclient_unable_to_establish_sqlconnection"
INVALID_OPTION = "fdw_invalid_attribute_value"


def set_connection_options(pg, options):
    pg.execute_sql("ALTER SERVER mongo OPTIONS (connection_options %s)", options)


@pytest.mark.parametrize(
    "query",
    [
        *(f"appName=a{separator}tls=true" for separator in [";", ",", " ", "?", "&amp;", "", "/"]),
        *(f"{name}=a;tls=true" for name in ["replicaSet", "authSource", "w", "maxPoolSize"]),
        "retryWrites=true;ssl=true",
        "compressors=zlib,tls=true",
        "readPreference=nearest&readPreferenceTags=dc:a,tls=true",
        "appName=a%26tls%3Dtrue",
        "appName=a;tsl=true",
        "appName=a, TLS = 1",
        "appName=a;tls",
        "appName=a tls:true",
        "appName=a;tlsCAFile=authority.crt",
        "tsl=true",
        "tls:true",
        "tls true",
        "tls",
        "tls=",
        "tls=ture",
        "tls==true",
        "tls=true;appName=a",
        "tls=true&tls=false",
        "ssl=true&TLS=false",
    ],
)
def test_malformed_tls_option_is_rejected(extension_pg, query):
    with raises(INVALID_OPTION):
        extension_pg.create_server("mongo", uri=f"mongodb://db.invalid/?{query}")
    with raises(INVALID_OPTION):
        extension_pg.create_server("mongo", hosts="db.invalid", connection_options=query)


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"uri": f"mongodb://db.invalid{suffix}"}
            for suffix in ["/tls=true", "/db&tls=true", "/db;ssl=true", "/db tls=true", "/tsl=1"]
            + ["/db%3Ftls%3Dtrue", "/db,tls:true", "&tls=true", ":27017;tls=true", ",tls=true"]
        ),
        {"hosts": "db.invalid,tls=true"},
        {"hosts": "db.invalid tls"},
        {"hosts": "db.invalid", "default_database": "db?tls=true"},
    ],
    ids=str,
)
def test_option_in_hosts_or_database_is_rejected(extension_pg, options):
    with raises(INVALID_OPTION, match="misplaced connection option.*tls=true"):
        extension_pg.create_server("mongo", **options)


@pytest.mark.parametrize(
    "suffix",
    [
        "?tls=true",
        "/??tls = true",
        "/?appName=a\\&tls=true",
        "/?tls=true&ssl=true",
        "/?tlsDisableOCSPEndpointCheck=true",
    ],
)
def test_unambiguous_tls_option_enables_tls(extension_pg, standalone, suffix):
    extension_pg.create_server("mongo", uri=f"mongodb://{standalone.hosts}{suffix}")
    with raises(CANNOT_CONNECT, match="TLS"):
        extension_pg.execute_sql(PING)


@pytest.mark.parametrize(
    "suffix",
    [
        "tls",
        "?appName=my tls app",
        "?appName=a=b",
        "?appName=a;b%3Dc",
        "?tlsCAFile=/etc/ssl/CN=root.crt",
        "?readPreference=nearest&readPreferenceTags=dc:a,ssl:true",
    ],
)
def test_value_that_resembles_an_option_is_accepted(extension_pg, suffix):
    extension_pg.create_server("mongo", uri=f"mongodb://db.invalid/{suffix}")
    assert not extension_pg.notices


@pytest.mark.parametrize(
    "option",
    """loadBalanced=false timeoutMS=60000 timeoutMS=0 serverMonitoringMode=auto w=majority
    serverMonitoringMode=poll serverSelectionTryOnce=true serverSelectionTryOnce=false
    maxAdaptiveRetries=3 enableOverloadRetargeting=false retryReads=false retryWrites=false
    socketTimeoutMS=0 connectTimeoutMS=0 wTimeoutMS=0""".split(),
)
def test_standard_option_is_accepted_without_notice(pg, option):
    set_connection_options(pg, option)
    assert pg.fetch_value(PING)["ok"] == 1
    assert not pg.notices


@pytest.mark.parametrize(
    "option",
    """w=1 journal=true wTimeoutMS=5 readConcernLevel=majority maxIdleTimeMS=5 maxPoolSize=5
    minPoolSize=1 maxConnecting=2 waitQueueTimeoutMS=5 serverMonitoringMode=stream
    enableOverloadRetargeting=true tlsDisableCertificateRevocationCheck=true""".split(),
)
def test_ignored_option_is_reported_with_reason(extension_pg, option):
    extension_pg.create_server("mongo", uri=f"mongodb://db.invalid/?{option}")
    assert f'"{option.partition("=")[0]}" is ignored\nDETAIL:' in "".join(extension_pg.notices)


@pytest.mark.parametrize(
    "option, reason", [("loadBalanced=true", "mongos"), ("proxyHost=proxy.invalid", "SOCKS5")]
)
def test_unsupported_option_is_rejected_with_reason(extension_pg, option, reason):
    with raises("feature_not_supported", match=reason):
        extension_pg.create_server("mongo", uri=f"mongodb://db.invalid/?{option}")


@pytest.mark.parametrize("option", ["timeoutMS=5s", "retryWrites=maybe"])
def test_invalid_option_value_is_rejected(extension_pg, option):
    with raises(INVALID_OPTION, match=option.replace("=", ".*")):
        extension_pg.create_server("mongo", uri=f"mongodb://db.invalid/?{option}")


def test_retry_writes_false_sends_one_attempt_without_txn_number(pg, deployment, mongo):
    set_connection_options(pg, "retryWrites=false")
    pg.create_foreign_table("items", "_id integer")
    with record_commands(mongo, "items") as commands:
        pg.execute_sql("INSERT INTO items VALUES (1)")
    (insert,) = [command for command in commands if "insert" in command]
    assert "txnNumber" not in insert

    with fail_point(deployment, mode={"times": 1}, failCommands=["insert"], closeConnection=True):
        with raises("transaction_resolution_unknown"):
            pg.execute_sql("INSERT INTO items VALUES (2)")
    with fail_point(deployment, mode={"times": 1}, failCommands=["find"], closeConnection=True):
        assert pg.fetch_column("TABLE items") == [1]


def test_retry_writes_false_still_retries_commit(pg, deployment, mongo):
    set_connection_options(pg, "retryWrites=false")
    pg.create_foreign_table("items", "_id integer")
    failure = {"failCommands": ["commitTransaction"], "closeConnection": True}
    with fail_point(deployment, mode={"times": 1}, **failure):
        pg.execute_sql("INSERT INTO items VALUES (1), (2)")
    assert mongo.items.count_documents({}) == 2


def test_retry_reads_false_sends_one_attempt(pg, deployment, mongo):
    set_connection_options(pg, "retryReads=false")
    pg.create_foreign_table("items", "_id integer")
    with fail_point(deployment, mode={"times": 1}, failCommands=["insert"], closeConnection=True):
        pg.execute_sql("INSERT INTO items VALUES (1)")
    with fail_point(deployment, mode={"times": 1}, failCommands=["find"], closeConnection=True):
        with raises("connection_failure"):
            pg.execute_sql("TABLE items")
    assert pg.fetch_column("TABLE items") == [1]


@pytest.fixture
def create_proxied_table(extension_pg, proxy, mongo):
    def create(options):
        mongo.items.insert_one({"_id": 1})
        extension_pg.create_server(
            "mongo", uri=f"{proxy.uri}&{options}", default_database=mongo.name
        )
        extension_pg.create_foreign_table("items", "_id integer")

    return create


@pytest.mark.parametrize(
    "command, statement, sqlstate",
    [
        (b"find\0", "TABLE items", "query_canceled"),
        (b"insert\0", "INSERT INTO items VALUES (2)", "transaction_resolution_unknown"),
    ],
)
def test_timeout_ms_ends_command_without_retry(
    extension_pg, proxy, create_proxied_table, command, statement, sqlstate
):
    create_proxied_table("timeoutMS=2000")
    with proxy.delay_message(command), raises(sqlstate, match="timeoutMS=2000"):
        extension_pg.execute_sql(statement)
    assert extension_pg.fetch_value(PING)["ok"] == 1


def test_timeout_ms_limits_write_on_server(pg, mongo):
    set_connection_options(pg, "timeoutMS=60000")
    pg.create_foreign_table("items", "_id integer")
    with record_commands(mongo, "items") as commands:
        pg.execute_sql("INSERT INTO items VALUES (1)")
    assert [command["maxTimeMS"] for command in commands if "insert" in command] == [60000]
    pg.execute_sql("BEGIN; INSERT INTO items VALUES (2), (3); DELETE FROM items WHERE _id = 1; END")
    assert mongo.items.distinct("_id") == [2, 3]


def test_timeout_ms_covers_all_retries(extension_pg):
    extension_pg.create_server(
        "mongo", uri=f"mongodb://127.0.0.1:{find_free_port()}/db?timeoutMS=1500"
    )
    extension_pg.create_foreign_table("items", "_id integer", lookup_max_retries=1000)
    extension_pg.execute_sql("SET statement_timeout = '60s'")
    with raises(match="refused"):
        extension_pg.execute_sql("TABLE items")


@pytest.mark.parametrize(
    "options, delay", [("connectTimeoutMS=0", 3.5), ("timeoutMS=0&socketTimeoutMS=100", 0.5)]
)
def test_zero_timeout_waits_for_delayed_reply(
    extension_pg, proxy, create_proxied_table, options, delay
):
    create_proxied_table(options)
    if "socket" in options:
        extension_pg.execute_sql(PING)
    with ThreadPoolExecutor(1) as threads:
        with proxy.suspend():
            future = threads.submit(extension_pg.fetch_value, PING)
            time.sleep(delay)
        assert future.result()["ok"] == 1
    assert proxy.connection_count == 1


def test_socket_timeout_zero_replaces_default(pg):
    """The default of five minutes is too long to wait for, so this reads the debug message."""
    set_connection_options(pg, "socketTimeoutMS=0")
    pg.execute_sql("SET client_min_messages = debug1")
    pg.execute_sql(PING)
    assert "socketTimeoutMS=0," in "".join(pg.notices)


def test_server_selection_try_once_false_waits_for_server(extension_pg, deployment):
    with Proxy(find_free_port()) as proxy, ThreadPoolExecutor(1) as threads:
        extension_pg.create_server("mongo", uri=f"{proxy.uri}&serverSelectionTryOnce=false")
        future = threads.submit(extension_pg.fetch_value, PING)
        wait_until(lambda: proxy.connection_count > 2)
        proxy.target_port = deployment.wait_for_primary().port
        assert future.result()["ok"] == 1


def test_idle_socket_sends_keepalive_within_two_minutes(extension_pg, proxy):
    extension_pg.create_server("mongo", uri=proxy.uri)
    extension_pg.execute_sql(PING)

    def get_keepalive_seconds():
        """The sixth field is "timer type:hundredths of a second", and type 2 is keepalive."""
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        timers = [row[5] for row in rows if row[2] == f"0100007F:{proxy.port:04X}"]
        return [int(timer[3:], 16) / 100 for timer in timers if timer.startswith("02:")]

    assert max(wait_until(get_keepalive_seconds)) <= 120
