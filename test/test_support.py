"""Tests of the test harness in support/."""

import os
import signal
import socket
import time
from contextlib import suppress

import pymongo
import pytest

from support import wait_until


@pytest.mark.on("standalone", "replica_set", "three_node_replica_set", "sharded")
def test_deployment_keeps_data_after_crash(deployment, mongo):
    mongo.items.insert_one({"_id": 1})
    mongo.client.admin.command("fsync")
    deployment.wait_for_primary().kill()
    deployment.start_stopped_nodes()
    assert deployment.connect()[mongo.name].items.find_one() == {"_id": 1}


def test_only_injected_crashes_are_expected(new_postgres):
    server = new_postgres()
    with server.connect() as session:
        server.crash(session.fetch_value("SELECT pg_backend_pid()"))
        assert server.list_unexpected_crashes() == []
        pid = session.fetch_value("SELECT pg_backend_pid()")
        os.kill(pid, signal.SIGKILL)
        assert len(wait_until(server.list_unexpected_crashes)) == 1
        server.killed.add(pid)


def test_proxy_delays_suspends_and_closes_connections(proxy):
    with pymongo.MongoClient(proxy.uri, socketTimeoutMS=500) as client:
        proxy.delay = 0.05
        started = time.monotonic()
        client.admin.command("ping")
        assert time.monotonic() - started >= 0.05
        with proxy.suspend(), pytest.raises(pymongo.errors.NetworkTimeout):
            client.admin.command("ping")

    # Use a raw socket, because a driver may detect the disconnect and silently reconnect.
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as connection:

        def is_accepted():
            for accepted in proxy.connections.copy():
                with suppress(OSError):
                    if accepted.getpeername() == connection.getsockname():
                        return True

        wait_until(is_accepted)
        proxy.close_connections()
        assert connection.recv(1) == b""


def test_secured_server_requires_authentication(secured):
    assert "admin" in secured.client.list_database_names()
    with pytest.raises(pymongo.errors.OperationFailure):
        secured.connect().admin.list_collection_names()
