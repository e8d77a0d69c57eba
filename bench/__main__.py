"""Starts both servers, runs the chosen cases and prints their tables. "make bench" calls this."""

import argparse
import os
import sys
import traceback
from contextlib import contextmanager
from typing import Iterator

from support import Installation, MongoDB, PostgreSQL, SetupError, Workspace

from . import report, scaling
from .cases import (  # noqa: F401 (register cases)
    capture,
    child_tables,
    memory,
    read,
    snapshot,
    stream,
    widening,
    write,
)
from .environment import Environment, Sizes
from .extended import arrays, documents, interfaces, loads  # noqa: F401
from .peers import comparison  # noqa: F401
from .report import Case
from .scaling import ScaledCase

FULL = Sizes(documents=1_000_000, events=200_000, runs=3)
QUICK = Sizes(documents=100_000, events=20_000, runs=1)
# Durable, as in production, and with enough shared buffers to cache the data.
SETTINGS = {"fsync": "on", "shared_buffers": "1GB", "max_wal_size": "8GB"}


def parse_arguments() -> tuple[list[Case | ScaledCase], Sizes]:
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--quick", action="store_true")
    for size in vars(FULL):
        parser.add_argument(f"--{size}", type=int)
    arguments = parser.parse_args()

    by_name: dict[str, list[Case | ScaledCase]] = {}
    for case in report.CASES + scaling.CASES:
        for name in {*case.measure.__module__.split(".")[1:], case.name}:
            by_name.setdefault(name, []).append(case)
    if unknown := set(arguments.rows) - set(by_name):
        parser.error(
            f"no case is named {', '.join(unknown)}; valid names: {' '.join(sorted(by_name))}"
        )
    # A scaled case takes minutes, so it runs only if it is selected.
    selected_cases = [case for name in arguments.rows for case in by_name[name]] or [
        case for case in by_name["cases"] if not isinstance(case, ScaledCase)
    ]

    defaults = vars(QUICK if arguments.quick else FULL)
    if all(isinstance(case, ScaledCase) for case in selected_cases):
        defaults["runs"] = 1
    sizes = Sizes(**{size: vars(arguments)[size] or defaults[size] for size in defaults})
    sizes.events = min(sizes.events, sizes.documents)
    return selected_cases, sizes


def main() -> int:
    selected_cases, sizes = parse_arguments()
    rows: list[list[str]] = []
    scaled_rows: list[list[str]] = []
    failed: list[str] = []

    @contextmanager
    def create_environment(name: str) -> Iterator[Environment]:
        """A failure is reported, and the other cases still run."""
        print(f"{name} ...", file=sys.stderr)
        with postgres.create_database(name) as pg:
            try:
                yield Environment(deployment, pg, sizes)
            except Exception:
                print(traceback.format_exc(limit=-2), pg.read_log()[-1500:], file=sys.stderr)
                failed.append(name)
        postgres.wait_until_ready()
        postgres.drop_database(name)
        deployment.client.drop_database(name)

    with Workspace() as workspace:
        deployment = MongoDB.replica_set(workspace, oplog_mb=4096, cache_gb=4)
        postgres = PostgreSQL(Installation(workspace), "UTF8", **SETTINGS)
        for case in selected_cases:
            if isinstance(case, ScaledCase):
                for row in case.measure_rows(
                    create_environment, sizes.documents / FULL.documents, sizes.runs
                ):
                    scaled_rows.append(row)
                    print(*row, sep=" | ", file=sys.stderr)
                continue
            with create_environment(case.name) as environment:
                rows.append(case.format_row(case.measure(environment)))
                print(*rows[-1], sep=" | ", file=sys.stderr)
        with postgres.connect() as pg:
            version = pg.fetch_value("SHOW server_version").split()[0]
        print(
            f"\nPostgreSQL {version}, MongoDB {deployment.client.server_info()['version']},"
            f" {os.cpu_count()} cores; {sizes.documents:,} documents, {sizes.events:,} events;"
            f" runs per median: {sizes.runs}"
        )
    for headings, body in (report.HEADINGS, rows), (scaling.HEADINGS, scaled_rows):
        if body:
            print(f"\n{report.format_table(headings, body)}")
    if failed:
        print(f"\nFAILED: {' '.join(dict.fromkeys(failed))}")
    return 1 if failed else 0


try:
    sys.exit(main())
except SetupError as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(130)
