"""A replica set whose secondary serves the reads, and can be made to lag."""

from contextlib import contextmanager

from .checks import wait_until
from .mongodb import MongoDB, fail_point


@contextmanager
def lagging_replica_set(workspace):
    """A primary and a secondary without a vote, so that majority writes need no replication."""
    replica_set = MongoDB.replica_set(workspace, name="lagging")
    secondary = replica_set.add_member("--oplogSize=100", votes=0, priority=0)
    hosts = f"{replica_set.hosts},{secondary.address}"
    replica_set.uri = f"mongodb://{hosts}/?replicaSet=lagging&readPreference=secondary"
    yield replica_set
    for node in replica_set.nodes:
        node.kill()


@contextmanager
def replication_paused(deployment):
    """The secondary has every earlier write, and none of those made inside the block."""
    secondary = deployment.nodes[1]
    markers = deployment.client.replication.markers
    replicated_markers = secondary.client.replication.markers
    marker_id = markers.insert_one({}).inserted_id
    wait_until(lambda: replicated_markers.find_one(marker_id))

    def get_last_applied(node):
        return node.client.admin.command("isMaster")["lastWrite"]["opTime"]["ts"].time

    with fail_point(secondary, "rsSyncApplyStop"):
        # The fail point takes effect after the batch in progress.
        wait_until(lambda: get_last_applied(deployment.nodes[0]) > get_last_applied(secondary) + 1)
        yield
