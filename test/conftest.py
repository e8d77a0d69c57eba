"""Fixtures. Servers start on first use and have session scope; databases have test scope."""

import itertools
import threading
from contextlib import ExitStack

import pytest
from pymongo.errors import AutoReconnect

import support
from support import Installation, MongoDB, PostgreSQL, Proxy, Workspace
from support.tls import CertificateAuthority, start_secured_mongodb

_test_numbers = itertools.count(1)
_servers = []
_deployments = []
_interrupted = threading.Event()


def _register(registry, server):
    registry.append(server)
    return server


@pytest.fixture(scope="session")
def workspace():
    with Workspace() as workspace:
        yield workspace


@pytest.fixture(scope="session")
def installation(workspace):
    return Installation(workspace)


@pytest.fixture(scope="session")
def postgres(installation):
    return _register(_servers, PostgreSQL(installation))


@pytest.fixture(scope="session")
def postgres_without_preload(installation):
    return _register(_servers, PostgreSQL(installation, shared_preload_libraries=""))


@pytest.fixture(scope="session")
def replica_set(workspace):
    return _register(_deployments, MongoDB.replica_set(workspace))


@pytest.fixture(scope="session")
def large_cache_replica_set(workspace):
    """MongoDB 8.3 rejects a 16 MB update that the other replica sets' cache cannot hold."""
    return _register(_deployments, MongoDB.replica_set(workspace, cache_gb=1))


@pytest.fixture(scope="session")
def standalone(workspace):
    return _register(_deployments, MongoDB.standalone(workspace))


@pytest.fixture(scope="session")
def three_node_replica_set(workspace):
    return _register(_deployments, MongoDB.replica_set(workspace, size=3))


@pytest.fixture(scope="session")
def sharded(workspace):
    return _register(_deployments, MongoDB.sharded(workspace))


@pytest.fixture(scope="session")
def authority(workspace):
    return CertificateAuthority(workspace)


@pytest.fixture(scope="session")
def secured(authority):
    return start_secured_mongodb(authority)


@pytest.fixture
def register_server():
    """Checks a PostgreSQL server for crashes during the test, and kills it afterwards."""
    with ExitStack() as stack:

        def register(server):
            stack.callback(_servers.remove, server)
            stack.callback(server.kill)
            return _register(_servers, server)

        yield register


@pytest.fixture
def new_postgres(installation, register_server):
    """Starts a server for this test only; the keyword arguments are its settings."""
    return lambda **settings: register_server(PostgreSQL(installation, **settings))


@pytest.fixture
def database_name():
    return f"test_{next(_test_numbers)}"


@pytest.fixture
def deployment(request):
    """The MongoDB that `mongo` and `pg` use: `replica_set`, or the fixture named by a parameter."""
    return request.getfixturevalue(getattr(request, "param", "replica_set"))


@pytest.fixture
def pg_server(request):
    """The PostgreSQL server that `pg` uses: `postgres`, or the fixture named by a parameter."""
    return request.getfixturevalue(getattr(request, "param", "postgres"))


@pytest.fixture
def mongo(deployment, database_name):
    """An empty MongoDB database."""
    yield deployment.client[database_name]
    if _interrupted.is_set():
        return
    deployment.start_stopped_nodes()
    try:
        deployment.client.drop_database(database_name)
    except AutoReconnect:  # A pooled connection to a node that the test restarted.
        deployment.client.drop_database(database_name)


@pytest.fixture
def extension_pg(pg_server, database_name):
    """A session in a new database that has the extension."""
    with pg_server.create_database(database_name) as session:
        session.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        yield session
    if _interrupted.is_set():
        return
    if not pg_server.running:
        pg_server.start()
    pg_server.wait_until_ready()
    pg_server.drop_database(database_name)


@pytest.fixture
def pg(deployment, mongo, extension_pg):
    """A session with the extension and the foreign server "mongo" for the `mongo` database."""
    extension_pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    return extension_pg


@pytest.fixture
def proxy(deployment):
    with Proxy(deployment.wait_for_primary().port) as proxy:
        yield proxy


@pytest.fixture
def shared_data():
    if not support.SHARED_DATA.is_dir():
        pytest.skip("../shared/data is absent")
    return support.SHARED_DATA


@pytest.fixture
def import_collection(deployment, mongo, shared_data):
    """Loads ../shared/data/collections/NAME.json with mongoimport; returns the collection."""

    def load_collection(name):
        support.mongoimport(deployment, mongo[name], shared_data / "collections" / f"{name}.json")
        return mongo[name]

    return load_collection


def pytest_keyboard_interrupt():
    """Skips database cleanup, because SIGINT has also stopped the servers."""
    _interrupted.set()


def pytest_generate_tests(metafunc):
    """Runs a test marked `on(...)` against each deployment named."""
    if marker := metafunc.definition.get_closest_marker("on"):
        metafunc.parametrize("deployment", marker.args, indirect=True)


def pytest_runtest_setup(item):
    for deployment in _deployments:
        deployment.start_stopped_nodes()
    item.log_offsets = {server: server.log_file.stat().st_size for server in _servers}
    item.crashes_reported = set()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Fails a test during which PostgreSQL crashed, and attaches the log to any failure."""
    report = (yield).get_result()
    for server in _servers:
        if not hasattr(item, "log_offsets") or not server.log_file.exists():
            continue
        offset = item.log_offsets.get(server, 0)
        crashes = set(server.list_unexpected_crashes(offset)) - item.crashes_reported
        item.crashes_reported |= crashes
        if crashes and not report.failed:
            report.outcome = "failed"
            report.longrepr = "PostgreSQL crashed: " + "; ".join(crashes)
        if report.failed and (lines := server.read_log(offset).splitlines()):
            # Show the start of a sanitizer report if there is one, otherwise the end of the log.
            first_line = next((n for n, line in enumerate(lines) if "Sanitizer:" in line), -40)
            tail = "\n".join(line[:500] for line in lines[first_line:][:60])
            report.sections.append(("PostgreSQL log", tail))
