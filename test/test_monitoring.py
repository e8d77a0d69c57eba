"""Monitoring with pg_monitor and Prometheus, wait events, and the views of a sync's definition."""

import json
import re
import shutil
import signal
import urllib.request
from contextlib import suppress

import pytest

from support import ROOT, raises, wait_until
from support.inbound import ITEMS, create_sync, get_status, start_sync, wait_for_sync
from support.workspace import Server, fetch_dependency, run

PROBLEMS = "SELECT problem FROM mongo_cdc.alerts"


@pytest.fixture
def monitor(pg):
    """A session of a role that is only a member of pg_monitor."""
    role = f"monitor_{pg.database}"
    pg.execute_sql(f"CREATE ROLE {role} LOGIN IN ROLE pg_monitor")
    with pg.open_session(role) as session:
        yield session


def stop_sync_on_document(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", ITEMS)
    mongo.items.insert_one({"_id": 987654, "n": "secret"})
    wait_until(lambda: get_status(pg, "state"), "error")


def test_pg_monitor_sees_syncs_without_document_values(pg, mongo, monitor):
    stop_sync_on_document(pg, mongo)
    assert "secret" in get_status(pg, "last_error")
    assert get_status(monitor, "state, pid > 0, left(last_error, 9), error_hint") == (
        "error",
        True,
        "SQLSTATE ",
        None,
    )
    assert monitor.execute_sql("SELECT sync, state FROM mongo_cdc.targets") == [
        ("copy", "streaming")
    ]
    assert monitor.fetch_column(PROBLEMS) == ["sync failed"]

    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"on_error": "park"})
    wait_for_sync(pg)
    assert monitor.fetch_column(PROBLEMS) == ["rejected documents"]
    for view in "syncs", "checkpoints", "rejects", "sync_options":
        assert monitor.execute_sql(f"TABLE mongo_cdc.{view}") == []
    with raises("insufficient_privilege"):
        monitor.execute_sql("SELECT mongo_cdc.pause('copy')")


def test_error_of_recovered_sync_is_marked(pg, mongo):
    stop_sync_on_document(pg, mongo)
    message = get_status(pg, "last_error")
    mongo.items.delete_one({"_id": 987654})
    wait_for_sync(pg)
    wait_until(
        lambda: get_status(pg, "last_error, error_hint"), (f"recovered from: {message}", None)
    )


def test_missing_collection_is_reported(pg, mongo):
    mongo.items.insert_one({"_id": 1})
    start_sync(pg, "items", ITEMS)
    mongo.items.drop()
    wait_for_sync(pg)
    ((problem, hint),) = pg.execute_sql("SELECT problem, hint FROM mongo_cdc.alerts")
    assert problem == "collection is missing"
    pg.execute_sql(hint[hint.index("SELECT") :])
    assert pg.execute_sql("SELECT FROM mongo_cdc.alerts WHERE target IS NOT NULL") == []


def test_high_lag_is_reported(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    wait_until(lambda: get_status(pg, "pid IS NULL AND num_records_in IS NULL"))
    with pg.transaction():
        pg.execute_sql("SELECT mongo_cdc.resume('copy')")
        pg.execute_sql(
            "UPDATE mongo_cdc.checkpoints"
            " SET cluster_time = now() - interval '6 min', oplog_window = '1 day'"
        )
        assert sorted(pg.fetch_column(PROBLEMS)) == ["high lag", "no worker"]


def test_high_wal_retention_is_reported(new_postgres, deployment, mongo):
    with new_postgres(max_slot_wal_keep_size="16MB").connect() as pg:
        pg.execute_sql(
            "CREATE EXTENSION mongo_cdc_fdw; CREATE TABLE rows (_id integer PRIMARY KEY)"
        )
        pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
        pg.create_foreign_table("items", "_id integer")
        pg.execute_sql("SELECT mongo_cdc.sync_table('rows', 'items', 'copy')")
        wait_for_sync(pg)
        pg.execute_sql("SELECT mongo_cdc.pause('copy')")
        assert pg.fetch_column(PROBLEMS) == []
        pg.execute_sql("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 9000000))")
        assert pg.fetch_column(PROBLEMS) == ["high WAL retention"]


def test_sync_beyond_worker_capacity_warns(new_postgres, deployment, mongo):
    mongo.create_collection("items")
    with new_postgres(max_worker_processes="6").connect() as pg:
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
        pg.create_foreign_table("items", ITEMS)
        warnings = []
        for number in range(5):
            pg.notices.clear()
            pg.execute_sql("SELECT mongo_cdc.sync_table('items', %s)", f"copy_{number}")
            warnings.append("".join(pg.notices))
        assert warnings[:2] == ["", ""]
        assert all("too few background workers for parallel" in text for text in warnings[2:4])
        assert re.search("(?s)cannot start.*max_worker_processes to at least 9", warnings[4])
        wait_until(lambda: pg.fetch_column(PROBLEMS), ["no worker"])


def test_wait_events_have_names(pg, mongo):
    mongo.create_collection("items")
    start_sync(pg, "items", ITEMS)
    has_names = pg.fetch_value("SELECT current_setting('server_version_num')::integer >= 170000")
    query = "SELECT wait_event FROM pg_stat_activity WHERE pid = %s"
    wait_until(
        lambda: pg.fetch_value(query, get_status(pg, "pid")),
        "MongoCdcReply" if has_names else "Extension",
    )


def test_sync_options_shows_values_and_sources(pg, mongo):
    mongo.create_collection("items")
    pg.execute_sql("ALTER SERVER mongo OPTIONS (on_drop 'empty', heartbeat_interval_ms '5s')")
    table_options = {"batch.size": "7", "poll_await_time_ms": "2s", "on_error": "stop"}
    create_sync(pg, "items", ITEMS, sync={"on_error": "park"}, **table_options)
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"poll_max_batch_size": 9})
    rows = pg.execute_sql("SELECT name, target::text, value, source FROM mongo_cdc.sync_options")
    options = {name: details for name, *details in rows}
    assert len(options) == len(rows) and not {"filter", "uri", "connector"} & options.keys()
    expected = {
        "on_error": ["copy", "park", "sync"],
        "batch_size": ["copy", "7", "foreign table"],
        "on_drop": ["copy", "empty", "server"],
        "target_writes": ["copy", "reject", "default"],
        "poll_max_batch_size": [None, "9", "sync"],
        "poll_await_time_ms": [None, "2s", "foreign table"],
        "heartbeat_interval_ms": [None, "5s", "server"],
        "initial_snapshotting_max_threads": [None, "2", "default"],
    }
    assert {name: options[name] for name in expected} == expected


def test_describe_indexes_returns_executable_definitions(pg, mongo):
    document = {"sku": "a", "Day": 1, "tags": ["x"], "maker": {"city": "Oslo"}, "bio": "b"}
    mongo.items.insert_one(document | {"lines": [{"sku": "a", "n": 1}]})
    table = "ON copy.items"
    cases = {
        "unique": ("sku", {"unique": True}, f"CREATE UNIQUE INDEX {table} (sku)"),
        "partial": (
            "bio",
            {"unique": True, "partialFilterExpression": {"Day": 1}},
            f"CREATE INDEX {table} (bio)",
        ),
        "compound": ([("sku", 1), ("Day", -1)], {}, f'CREATE INDEX {table} (sku, "Day" DESC)'),
        "hashed": ([("Day", "hashed")], {}, f'CREATE INDEX {table} ("Day")'),
        "array": ("tags", {}, f"CREATE INDEX {table} USING gin (tags)"),
        "path": ("maker.city", {}, f"CREATE INDEX {table} ((maker ->> 'city'))"),
        "element": ("lines.sku", {}, f"CREATE INDEX {table} USING gin (lines jsonb_path_ops)"),
        "second_element": ("lines.n", {}, "same definition"),
        "compound_array": ([("sku", 1), ("tags", 1)], {}, 'array "tags"'),
        "text": ([("bio", "text")], {}, "text or geospatial"),
        "wildcard": ("maker.$**", {}, "wildcard"),
        "collated": ("Day", {"collation": {"locale": "en", "strength": 2}}, "collation"),
        "unknown": ("it's", {}, 'field "it\'s"'),
    }
    for name, (keys, options, _) in cases.items():
        mongo.items.create_index(keys, name=name, **options)
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'copy', name => 'copy')", mongo.name
    )
    wait_for_sync(pg)
    rows = pg.execute_sql(
        "SELECT index_name, definition, skip_reason FROM mongo_cdc.describe_indexes('copy')"
    )
    assert [row[0] for row in rows] == list(cases)
    for name, definition, skip_reason in rows:
        expected = cases[name][2]
        if expected.startswith("CREATE"):
            assert (definition, skip_reason) == (expected, None)
            pg.execute_sql(definition)
        else:
            assert definition is None and expected in skip_reason


class Exporter(Server):
    stop_signal = kill_signal = signal.SIGKILL

    def __init__(self, session, directory):
        super().__init__(session.server.workspace, "exporter")
        self.session, self.program_directory = session, directory

    def build_command(self):
        server = self.session.server
        source = f"host={server.directory} port={server.port} dbname={self.session.database}"
        return [
            "env",
            f"DATA_SOURCE_NAME={source} user={self.session.user}",
            self.program_directory / "prometheus-postgres-exporter",
            f"--web.listen-address=127.0.0.1:{self.port}",
            f"--extend.query-path={ROOT}/monitoring/postgres_exporter_queries.yml",
            "--disable-default-metrics",
            "--disable-settings-metrics",
        ]

    def fetch_samples(self):
        """Returns the values of the extension's series, or None if the exporter is starting."""
        self.require_running()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(f"http://127.0.0.1:{self.port}/metrics") as response:
            return dict(re.findall(r"(?m)^(mongo_cdc_.*) (\S+)$", response.read().decode()))

    def wait_until_ready(self):
        wait_until(lambda: self.fetch_samples() is not None)


def assert_alerts_fire(directory, samples, expected, test_file):
    """Evaluates the rules on series that keep the values of `samples` for two hours."""
    series = [
        {"series": name, "values": f"{value}+0x120"}
        for name, value in samples.items()
        if value != "NaN"
    ]
    check = {
        "expr": 'count by (alertname, problem) (ALERTS{alertstate="firing"})',
        "eval_time": "2h",
        "exp_samples": [{"labels": labels, "value": 1} for labels in expected],
    }
    rules = str(ROOT / "monitoring/prometheus_rules.yml")
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    test_file.write_text(json.dumps({"rule_files": [rules], "tests": [test]}))
    assert "SUCCESS" in run([directory / "promtool", "test", "rules", test_file])


@pytest.mark.skipif(not shutil.which("apt-get"), reason="the exporter is a Debian package")
def test_prometheus_rules_fire_on_exported_metrics(pg, mongo, monitor, tmp_path):
    directory = fetch_dependency("prometheus")
    exporter = Exporter(monitor, directory)

    def assert_firing(*expected):
        assert_alerts_fire(directory, exporter.fetch_samples(), expected, tmp_path / "test.yml")

    exporter.start()
    try:
        assert_firing('{alertname="MongoCdcMetricsMissing"}')
        stop_sync_on_document(pg, mongo)
        assert_firing('{alertname="MongoCdcProblem", problem="sync failed"}')
        mongo.items.delete_one({"_id": 987654})
        wait_for_sync(pg)
        wait_until(lambda: get_status(pg, "state"), "streaming")
        assert_firing()
        values = {name.split("{")[0]: value for name, value in exporter.fetch_samples().items()}
        assert float(values["mongo_cdc_sync_records_total"]) >= 2
        assert float(values["mongo_cdc_sync_lag_seconds"]) >= 0
        pg.execute_sql("SELECT mongo_cdc.pause('copy')")
        assert_firing('{alertname="MongoCdcSyncPaused"}')
    finally:
        exporter.kill()
