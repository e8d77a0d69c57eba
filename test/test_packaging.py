"""Version metadata and make installcheck, which packagers rely on."""

import json
import re
import subprocess

from support import ROOT


def find_first_match(pattern, file):
    return re.search(pattern, (ROOT / file).read_text(), re.MULTILINE)[1]


def test_release_version_is_consistent_across_files(extension_pg):
    meta = json.loads((ROOT / "META.json").read_text())
    release = meta["version"]
    assert meta["provides"]["mongo_cdc_fdw"]["version"] == release
    assert find_first_match(r"^## (\S+)", "CHANGELOG.md") == release
    assert find_first_match(r"\((.*?)\)", "debian/changelog") == release
    version_query = "SELECT extversion FROM pg_extension WHERE extname = 'mongo_cdc_fdw'"
    assert extension_pg.fetch_value(version_query) == release.rpartition(".")[0]


def test_installcheck_starts_temporary_mongodb(installation, new_postgres, tmp_path):
    environment = new_postgres().get_client_environment()
    environment.pop("MONGO_CDC_TEST_URI", None)
    command = ["make", "installcheck", "REGRESS=lookup", f"REGRESS_OPTS=--outputdir={tmp_path}"]
    command += [f"PG_CONFIG={installation.pg_config}"]
    assert subprocess.call(command, cwd=ROOT, env=environment) == 0
