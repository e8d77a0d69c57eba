"""End-to-end tests of the demo."""

import os
import subprocess
import sys

import pytest

from support import ROOT

PASSWORD = "p%@:/#+1"


def run_demo(uri="", database=""):
    result = subprocess.run(
        [sys.executable, ROOT / "demo/demo.py"],
        env=os.environ | {"DEMO_URI": uri, "DEMO_DATABASE": database},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    return result.returncode, " ".join(result.stdout.split())


def test_demo_shows_replicated_rows_and_columns():
    status, output = run_demo()
    assert status == 0, output
    before, after = output.split("The rows follow.")
    assert "2 | ben | new | 15.00 | {books,express}" in before
    assert "2 | ben | shipped" in after and "4 | chi | new" in after and "3 | ada" not in after
    assert "2 | ben | 18.25 | Gift wrap | 1 | 3.25" in after
    assert "1 | shipped | 4.5 | double precision" in after


@pytest.mark.parametrize("uri_password", ["p%25%40%3A%2F%23%2B1", PASSWORD])
def test_demo_copies_user_database_without_modifying_it(deployment, mongo, uri_password):
    mongo.command("createUser", "reader", pwd=PASSWORD, roles=["read"])
    mongo.parcels.insert_many({"_id": n} for n in range(123))
    before = mongo.command("dbHash")["md5"]
    status, output = run_demo(f"mongodb://reader:{uri_password}@{deployment.hosts}/{mongo.name}")
    assert status == 0, output
    assert "parcels" in output and " 123 " in output
    assert uri_password not in output and PASSWORD not in output
    assert mongo.command("dbHash")["md5"] == before


def test_wrong_password_is_reported_and_not_printed(deployment):
    status, output = run_demo(f"mongodb://reader:wrong-secret@{deployment.hosts}", "store")
    assert status != 0
    assert "could not log in" in output and "wrong-secret" not in output


@pytest.mark.parametrize(
    "uri", ["app:top-secret@db.invalid", "mongodb://app:top-secret@db.invalid"]
)
def test_incomplete_arguments_print_usage(uri):
    status, output = run_demo(uri)
    assert status != 0
    assert "Usage: make demo" in output and "top-secret" not in output
