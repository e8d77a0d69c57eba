"""Temporary MongoDB and PostgreSQL servers for the tests, the benchmark and the demo."""

from .checks import raises, wait_until
from .mongodb import MongoDB, fail_point, mongoimport
from .postgresql import Installation, PostgreSQL, Session
from .proxy import Proxy
from .workspace import (
    ROOT,
    SHARED_DATA,
    SetupError,
    Workspace,
    find_free_port,
    get_private_megabytes,
)

__all__ = [
    "ROOT",
    "SHARED_DATA",
    "Installation",
    "MongoDB",
    "PostgreSQL",
    "Proxy",
    "Session",
    "SetupError",
    "Workspace",
    "fail_point",
    "find_free_port",
    "mongoimport",
    "get_private_megabytes",
    "raises",
    "wait_until",
]
