"""Runs each script in sql/ through pg_regress, on a server that does not preload the extension."""

import subprocess

import pytest

from support import ROOT

SCRIPTS = sorted(script.stem for script in ROOT.glob("sql/*.sql"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_script(script, installation, postgres_without_preload, replica_set, tmp_path):
    server = postgres_without_preload
    server.wait_until_ready()
    command = [installation.pg_regress, f"--bindir={server.bindir}", f"--outputdir={tmp_path}"]
    result = subprocess.run(
        [*command, "--dbname=contrib_regression", script],
        cwd=ROOT,
        env=server.get_client_environment() | {"MONGO_CDC_TEST_URI": replica_set.uri},
        capture_output=True,
        text=True,
        timeout=300,
    )
    (ROOT / "results").mkdir(exist_ok=True)
    for output in tmp_path.glob("results/*.out"):
        (ROOT / "results" / output.name).write_bytes(output.read_bytes())
    if result.returncode != 0:
        diffs = "".join(file.read_text(errors="replace") for file in tmp_path.glob("*.diffs"))
        message = diffs or result.stdout + result.stderr
        pytest.fail(f"{message}\nThe output is in results/{script}.out", pytrace=False)
