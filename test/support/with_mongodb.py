"""Runs the command in its arguments with MONGO_CDC_TEST_URI set to a temporary replica set."""

import os
import subprocess
import sys

from . import MongoDB, Workspace

if __name__ == "__main__":
    with Workspace() as workspace:
        os.environ["MONGO_CDC_TEST_URI"] = MongoDB.replica_set(workspace).uri
        sys.exit(subprocess.call(sys.argv[1:]))
