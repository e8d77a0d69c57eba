"""MongoDB deployments: a standalone, a replica set, a sharded cluster."""

import itertools
import os
import secrets
import shutil
import signal
import socket
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from pymongo import MongoClient
from pymongo.collection import Collection
from pymongo.errors import ConnectionFailure, OperationFailure

from .checks import wait_until
from .workspace import Command, Server, Workspace, fetch_dependency, run

KEY_NOT_FOUND = 211

TEST_PARAMETERS = (
    "--setParameter=enableTestCommands=1",
    "--setParameter=diagnosticDataCollectionEnabled=false",
)


@cache
def get_mongodb_bindir() -> Path:
    return fetch_dependency("mongodb", os.environ.get("MONGODB_VERSION", ""))


class Node(Server):
    """One mongod or mongos, with a directly connected client."""

    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL

    def __init__(
        self, workspace: Workspace, program: str, arguments: Sequence[str], cache_gb: float = 0.25
    ) -> None:
        super().__init__(workspace, program)
        self.program = program
        self.address = f"127.0.0.1:{self.port}"
        self.arguments = ["--bind_ip=127.0.0.1", f"--port={self.port}", "--nounixsocket"]
        self.arguments += [*TEST_PARAMETERS, *arguments]
        if program == "mongod":
            self.arguments += [f"--dbpath={self.directory}", f"--wiredTigerCacheSizeGB={cache_gb}"]
            self.arguments += ["--setParameter=periodicNoopIntervalSecs=1"]
        self.client = MongoClient(self.address, directConnection=True, connect=False)
        self.launch()

    def build_command(self) -> Command:
        return [get_mongodb_bindir() / self.program, *self.arguments]

    def is_listening(self) -> bool:
        self.require_running()
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.port)) == 0

    def wait_until_ready(self) -> None:
        wait_until(self.is_listening, timeout=120)

    def is_primary(self) -> bool:
        try:
            return self.running and bool(self.client.admin.command("isMaster")["ismaster"])
        except ConnectionFailure:
            return False
        except OperationFailure as error:
            # A restarted node cannot check the client's cluster time until it has loaded its keys.
            if error.code != KEY_NOT_FOUND:
                raise
            return False


class MongoDB:
    """A deployment, with its `uri`, a `client`, its `nodes` and, if it is sharded, its `shards`."""

    def __init__(self, nodes: list[Node], set_name: str = "") -> None:
        self.nodes = nodes
        self.shards: list[MongoDB] = []
        self.hosts = ",".join(node.address for node in nodes)
        self.seed_list = f"{set_name}/{self.hosts}"
        self.uri = f"mongodb://{self.hosts}/" + (f"?replicaSet={set_name}" if set_name else "")
        self.client = self.connect()

    def connect(self, **options: Any) -> MongoClient:
        """Returns a client with majority write concern, so change streams see its writes."""
        return MongoClient(self.uri, connect=False, **({"w": "majority"} | options))

    @classmethod
    def standalone(cls, workspace: Workspace, *arguments: str) -> "MongoDB":
        node = Node(workspace, "mongod", arguments)
        node.wait_until_ready()
        return cls([node])

    @classmethod
    def replica_set(
        cls,
        workspace: Workspace,
        *arguments: str,
        size: int = 1,
        name: str = "rs0",
        oplog_mb: int = 512,
        cache_gb: float = 0.25,
    ) -> "MongoDB":
        arguments += (f"--replSet={name}", f"--oplogSize={oplog_mb}")
        nodes = [Node(workspace, "mongod", arguments, cache_gb) for _ in range(size)]
        for node in nodes:
            node.wait_until_ready()
        configuration = {
            "_id": name,
            "configsvr": "--configsvr" in arguments,
            "members": [{"_id": i, "host": node.address} for i, node in enumerate(nodes)],
            "settings": {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500},
        }
        nodes[0].client.admin.command("replSetInitiate", configuration)
        deployment = cls(nodes, name)
        deployment.wait_for_primary()
        return deployment

    @classmethod
    def sharded(
        cls, workspace: Workspace, shards: int = 2, require_authentication: bool = False
    ) -> "ShardedCluster":
        return ShardedCluster(workspace, shards, require_authentication)

    def add_member(self, *arguments: str, **settings: Any) -> Node:
        """Starts a node with `arguments` and adds it to the replica set with member `settings`."""
        admin = self.client.admin
        configuration = admin.command("replSetGetConfig")["config"]
        arguments += (f"--replSet={configuration['_id']}",)
        node = Node(self.nodes[0].workspace, "mongod", arguments)
        node.wait_until_ready()
        configuration["version"] += 1
        configuration["members"].append({"_id": len(self.nodes), "host": node.address} | settings)
        admin.command("replSetReconfig", configuration)
        wait_until(lambda: node.client.admin.command("isMaster")["secondary"], timeout=120)
        self.nodes.append(node)
        return node

    def wait_for_primary(self) -> Node:
        """Waits for a writable node and returns it."""
        primary: Node = wait_until(lambda: next(filter(Node.is_primary, self.nodes), None))
        return primary

    def start_stopped_nodes(self) -> None:
        """Starts the stopped nodes and waits for a primary."""
        for shard in self.shards:
            shard.start_stopped_nodes()
        stopped_nodes = [node for node in self.nodes if not node.running]
        for node in stopped_nodes:
            node.start()
        if stopped_nodes:
            self.wait_for_primary()

    def create_backup(self) -> Callable[[], None]:
        """Copies the files of a one-node replica set, and returns a function that restores them."""
        (node,) = self.nodes
        backup_directory = node.workspace.create_directory("backup")
        with node.suspend():
            shutil.copytree(node.directory, backup_directory, dirs_exist_ok=True)

        def restore_backup() -> None:
            node.kill()
            shutil.rmtree(node.directory)
            shutil.move(backup_directory, node.directory)
            self.start_stopped_nodes()

        return restore_backup

    def kill(self) -> None:
        """Kills every process of the deployment."""
        for node in self.nodes:
            node.kill()
        for shard in self.shards:
            shard.kill()

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(self.client.server_info()["versionArray"][:2])

    def count_open_cursors(self, database: str) -> int:
        pipeline = [
            {"$currentOp": {"idleCursors": True, "allUsers": True}},
            {"$match": {"cursor": {"$exists": True}, "ns": {"$regex": f"^{database}\\."}}},
        ]
        return len(list(self.client.admin.aggregate(pipeline)))


class ShardedCluster(MongoDB):
    """A cluster whose shards are named shard0, shard1 and so on. The balancer is off."""

    def __init__(
        self, workspace: Workspace, shard_count: int, require_authentication: bool
    ) -> None:
        self.workspace = workspace
        self.shard_numbers = itertools.count()
        self.node_arguments: list[str] = []
        self.credentials: dict[str, Any] = {}
        if require_authentication:
            key_file = workspace.create_directory("key") / "key"
            key_file.write_text(secrets.token_hex())
            key_file.chmod(0o600)
            self.node_arguments.append(f"--keyFile={key_file}")
        self.config = MongoDB.replica_set(
            workspace, "--configsvr", *self.node_arguments, name="config"
        )
        configdb = f"--configdb={self.config.seed_list}"
        router = Node(workspace, "mongos", [configdb, *self.node_arguments])
        super().__init__([router])
        router.wait_until_ready()
        if require_authentication:
            self.client.admin.command("createUser", "root", pwd="root", roles=["root"])
            self.credentials = {"username": "root", "password": "root"}
            self.client = self.connect(**self.credentials)
        for _ in range(shard_count):
            self.add_shard()
        self.client.admin.command("balancerStop")

    def add_shard(self, populate: Callable[[MongoClient], None] | None = None) -> str:
        """Starts a replica set, adds it to the cluster and returns its shard name.

        `populate` receives a client of the replica set before that becomes a shard.
        """
        name = f"shard{next(self.shard_numbers)}"
        arguments = ["--shardsvr", *self.node_arguments]
        shard = MongoDB.replica_set(self.workspace, *([] if populate else arguments), name=name)
        if populate:
            populate(shard.client)
            shard.nodes[0].kill()
            shard.nodes[0].arguments += arguments
            shard.start_stopped_nodes()
        self.client.admin.command("addShard", shard.seed_list)
        self.shards.append(shard)
        return name

    def remove_shard(self, name: str) -> MongoDB:
        """Removes the shard `name`, which must be empty, and returns its running replica set."""
        wait_until(lambda: self.client.admin.command("removeShard", name)["state"], "completed", 90)
        (shard,) = (shard for shard in self.shards if shard.seed_list.startswith(f"{name}/"))
        self.shards.remove(shard)
        return shard

    def disable_resharding_delays(self) -> None:
        """By default, reshardCollection and its variants take at least five minutes."""
        with self.config.connect(**self.credentials) as client:
            for delay in "MinimumOperationDuration", "DelayBeforeRemainingOperationTimeQuery":
                client.admin.command("setParameter", check=False, **{f"resharding{delay}Millis": 0})

    def kill(self) -> None:
        super().kill()
        self.config.kill()


@contextmanager
def fail_point(
    server: MongoDB | Node, name: str = "failCommand", mode: Any = "alwaysOn", **data: Any
) -> Iterator[None]:
    """Enables the fail point `name` during the block; `data` is its configuration."""
    server.client.admin.command("configureFailPoint", name, mode=mode, data=data)
    try:
        yield
    finally:
        server.client.admin.command("configureFailPoint", name, mode="off")


@cache
def get_tool_path(name: str) -> Path:
    """Returns the path of the MongoDB database tool `name`, such as mongorestore."""
    return fetch_dependency("mongo-tools") / name


def mongoimport(deployment: MongoDB, collection: Collection, file: Path) -> None:
    namespace = [f"--db={collection.database.name}", f"--collection={collection.name}"]
    run(
        [
            get_tool_path("mongoimport"),
            f"--host={deployment.wait_for_primary().address}",
            *namespace,
            file,
        ]
    )
