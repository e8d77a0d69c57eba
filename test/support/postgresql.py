"""A private installation of PostgreSQL with the extension, its servers, and sessions on them."""

import os
import re
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

import psycopg2
import psycopg2.extensions
import psycopg2.extras

from .checks import wait_until
from .workspace import ROOT, Command, Server, Workspace, fetch_dependency, run

SETTINGS = {
    "listen_addresses": "",
    "shared_preload_libraries": "mongo_cdc_fdw",
    "wal_level": "logical",
    "max_worker_processes": "48",
    "max_replication_slots": "20",
    "shared_buffers": "64MB",
    "fsync": "off",
    "jit": "off",
    "timezone": "UTC",
    "log_timezone": "UTC",
    "log_checkpoints": "off",
    "log_line_prefix": "%m [%p] %b: ",
}
BUILD_DIRECTORY = ROOT / os.environ.get("BUILD_DIR", ".")
IGNORED_FILES = shutil.ignore_patterns("bitcode", "doc", "locale", "man", "pgxs", "terminfo", "*.a")
CRASH_PATTERN = re.compile(
    r"\(PID (\d+)\) was terminated by (?:signal|exception).*|^TRAP: .*|PANIC: .*"
    r"|ERROR: \w+Sanitizer.*|: runtime error: .*",
    re.MULTILINE,
)

psycopg2.extensions.register_adapter(dict, psycopg2.extras.Json)


def get_sanitizer_prefix() -> list[str]:
    """AddressSanitizer must be loaded before the program, which was not built with it."""
    if not os.environ.get("SANITIZE"):
        return []
    runtime = run(["cc", "-print-file-name=libasan.so"])
    return ["env", f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0:abort_on_error=1"]


class Installation:
    """A copy of PostgreSQL in a new prefix; the server finds its files relative to its binary."""

    def __init__(self, workspace: Workspace, build_directory: Path = BUILD_DIRECTORY) -> None:
        self.workspace = workspace
        self.pg_config = os.environ.get("PG_CONFIG", "pg_config")
        self.prefix = workspace.create_directory("prefix")
        self.bindir = self.relocate_path(self.get_config_path("bindir"))
        self.pg_regress = self.get_config_path("pgxs").parents[1] / "test/regress/pg_regress"

        for name in ("bindir", "pkglibdir", "sharedir"):
            source = self.get_config_path(name)
            shutil.copytree(source, self.relocate_path(source), symlinks=True, ignore=IGNORED_FILES)
        self.is_conda = (self.get_config_path("bindir").parent / "conda-meta").is_dir()
        if self.is_conda:
            self.rewrite_conda_prefix(self.get_config_path("bindir").parent)
        self.install_extension(build_directory)

    def install_extension(self, build_directory: Path = BUILD_DIRECTORY) -> None:
        make = ["make", "-s", "-C", str(build_directory)]
        run([*make, "install", f"PG_CONFIG={self.pg_config}", f"DESTDIR={self.prefix}"])
        run(["chmod", "-R", "a+rX", self.prefix])

    def install_pgvector(self) -> None:
        """Copies conda-forge's build of pgvector into this conda-forge installation."""
        major = re.findall(r"\d+", run([self.pg_config, "--version"]))[0]
        source_config = fetch_dependency("pgvector", major) / "pg_config"
        for name, pattern in ("pkglibdir", "vector.so"), ("sharedir", "extension/vector*"):
            source = Path(run([source_config, f"--{name}"]))
            destination = self.relocate_path(self.get_config_path(name))
            for file in source.glob(pattern):
                shutil.copy(file, destination / file.relative_to(source))

    def get_config_path(self, name: str) -> Path:
        return Path(run([self.pg_config, f"--{name}"]))

    def relocate_path(self, path: Path) -> Path:
        return self.prefix / path.relative_to("/")

    def rewrite_conda_prefix(self, old: Path) -> None:
        """Patches the NUL-padded absolute paths below `old` in conda-forge's binaries."""
        padded_path = re.escape(bytes(old)) + b"[/a-z]*\\0{%d}(?=\\0)" % len(bytes(self.prefix))
        for program in self.bindir.iterdir():
            if not program.is_symlink():
                patched = re.sub(
                    padded_path,
                    lambda path: bytes(self.prefix) + path[0].rstrip(b"\0"),
                    program.read_bytes(),
                )
                program.write_bytes(patched)


class PostgreSQL(Server):
    """A running server with trust authentication on a Unix socket in a private directory."""

    stop_signal = signal.SIGINT
    kill_signal = signal.SIGQUIT

    def __init__(self, installation: Installation, encoding: str = "UTF8", **settings: str) -> None:
        super().__init__(installation.workspace, "postgresql")
        self.bindir = installation.bindir
        self.data = self.directory / "data"
        self.killed: set[int] = set()
        initdb = [f"{self.bindir}/initdb", "--no-sync", "--auth=trust", "--username=postgres"]
        initdb += [f"--encoding={encoding}", "--locale=C", str(self.data)]
        run(self.workspace.wrap_unprivileged(initdb), cwd=self.directory)
        location = {"port": str(self.port), "unix_socket_directories": str(self.directory)}
        self.settings = SETTINGS | location | settings
        self.configure()
        self.start()

    def configure(self) -> None:
        with (self.data / "postgresql.conf").open("a") as configuration:
            for name, value in self.settings.items():
                print(f"{name} = '{value}'", file=configuration)

    def run(self, program: str, *arguments: str | Path) -> str:
        """Runs one of PostgreSQL's programs against this server, in its directory."""
        command: Command = [*get_sanitizer_prefix(), self.bindir / program, *arguments]
        return run(
            self.workspace.wrap_unprivileged(command),
            cwd=self.directory,
            env=self.get_client_environment(),
        )

    def copy_base_backup(self, primary: "PostgreSQL", *options: str) -> None:
        """Stops this server, and replaces its data directory with a copy of that of `primary`."""
        self.stop()
        shutil.rmtree(self.data)
        source = [f"--host={primary.directory}", f"--port={primary.port}"]
        speed_options = ["--checkpoint=fast", "--no-sync"]
        self.run("pg_basebackup", *source, *speed_options, *options, "--pgdata", self.data)
        self.configure()

    def become_standby_of(self, primary: "PostgreSQL") -> None:
        self.copy_base_backup(primary, "--write-recovery-conf")
        self.start()

    def upgrade_from(self, old: "PostgreSQL") -> None:
        """Runs pg_upgrade from `old` and starts this server. Both must be stopped."""
        bindirs = [f"--old-bindir={old.bindir}", f"--new-bindir={self.bindir}"]
        ports = [f"--old-port={old.port}", f"--new-port={self.port}"]
        datadirs = [f"--old-datadir={old.data}", f"--new-datadir={self.data}"]
        self.run("pg_upgrade", "--no-sync", *bindirs, *ports, *datadirs)
        self.start()

    def build_command(self) -> Command:
        command: Command = [self.bindir / "postgres", "-D", self.data]
        return self.workspace.wrap_unprivileged([*get_sanitizer_prefix(), *command])

    def is_accepting_connections(self) -> bool:
        self.require_running()
        with suppress(psycopg2.OperationalError), self.connect() as session:
            return bool(session.fetch_value("SELECT true"))
        return False

    def wait_until_ready(self) -> None:
        wait_until(self.is_accepting_connections, timeout=120)

    def connect(self, database: str = "postgres", user: str = "postgres") -> "Session":
        return Session(self, database, user)

    def get_client_environment(self, database: str = "postgres") -> dict[str, str]:
        """Returns environment variables that connect libpq clients to this server only."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        server = {"PGHOST": str(self.directory), "PGPORT": str(self.port)}
        return inherited | server | {"PGUSER": "postgres", "PGDATABASE": database}

    def create_database(self, name: str, options: str = "") -> "Session":
        with self.connect() as session:
            session.execute_sql(f'CREATE DATABASE "{name}" TEMPLATE template0 {options}')
        return self.connect(name)

    def drop_database(self, name: str) -> None:
        """Drops the database `name`, even if a worker holds one of its replication slots."""

        def try_drop() -> bool:
            session.execute_sql(
                "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots"
                " WHERE database = %s",
                name,
            )
            with suppress(psycopg2.errors.ObjectInUse):
                session.execute_sql(f'DROP DATABASE IF EXISTS "{name}" WITH (FORCE)')
                return True
            return False

        with self.connect() as session:
            wait_until(try_drop)

    def list_child_pids(self) -> list[int]:
        """Returns the PIDs of the postmaster's children."""
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children")
        return list(map(int, children.read_text().split()))

    def crash(self, pid: int) -> None:
        """Sends SIGKILL to the server process `pid` and waits until crash recovery ends."""
        offset = self.log_file.stat().st_size
        if pid not in self.list_child_pids():
            raise ProcessLookupError(f"{pid} is not a process of this server")
        self.killed.add(pid)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: "reinitializing" in self.read_log(offset))
        self.wait_until_ready()

    def list_unexpected_crashes(self, offset: int = 0) -> list[str]:
        matches = CRASH_PATTERN.finditer(self.read_log(offset))
        return [line[0] for line in matches if int(line[1] or 0) not in self.killed]


class Session:
    """An autocommit connection that reconnects on the first use after a disconnect."""

    def __init__(self, server: PostgreSQL, database: str, user: str) -> None:
        self.server, self.database, self.user = server, database, user
        self.notices: list[str] = []
        self.log_offset = server.log_file.stat().st_size
        self.reconnect()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    def reconnect(self) -> None:
        self.generation = (self.server.pid, len(self.server.killed))
        self.connection = psycopg2.connect(
            host=str(self.server.directory),
            port=self.server.port,
            dbname=self.database,
            user=self.user,
            client_encoding="UTF8",
            options="-c statement_timeout=90s",
        )
        self.connection.autocommit = True
        self.connection.notices = self.notices

    def cursor(self) -> Any:
        if self.connection.closed or self.generation != (self.server.pid, len(self.server.killed)):
            self.reconnect()
        return self.connection.cursor()

    def execute_sql(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        """Returns the rows of the last statement. A dict in `parameters` is sent as JSON."""
        with self.cursor() as cursor:
            cursor.execute(statement, parameters or None)
            return [] if cursor.description is None else list(cursor.fetchall())

    def fetch_column(self, statement: str, *parameters: Any) -> list[Any]:
        return [value for (value,) in self.execute_sql(statement, *parameters)]

    def fetch_value(self, statement: str, *parameters: Any) -> Any:
        """Returns the value of a result with exactly one row and one column."""
        (value,) = self.fetch_column(statement, *parameters)
        return value

    @contextmanager
    def transaction(self, mode: str = "") -> Iterator[None]:
        self.execute_sql(f"BEGIN {mode}")
        try:
            yield
        except BaseException:
            self.execute_sql("ROLLBACK")
            raise
        self.execute_sql("COMMIT")

    def open_session(self, user: str | None = None) -> "Session":
        """Opens another session in the same database."""
        return Session(self.server, self.database, user or self.user)

    def read_log(self) -> str:
        """Returns the server log since this session started."""
        return self.server.read_log(self.log_offset)

    def format_options(self, options: dict[str, Any]) -> str:
        quote = self.cursor().mogrify
        items = [f'"{name}" ' + quote("%s", [str(v)]).decode() for name, v in options.items()]
        return f"OPTIONS ({', '.join(items)})" if items else ""

    def create_server(
        self, name: str, mapping: dict[str, str] | None = None, **options: Any
    ) -> None:
        """Creates a foreign server and the current user's mapping."""
        self.execute_sql(
            f"CREATE SERVER {name} FOREIGN DATA WRAPPER mongo_cdc_fdw"
            f" {self.format_options(options)}"
        )
        mapping_options = self.format_options(mapping or {})
        self.execute_sql(f"CREATE USER MAPPING FOR CURRENT_USER SERVER {name} {mapping_options}")

    def create_foreign_table(
        self, name: str, columns: str, server: str = "mongo", **options: Any
    ) -> None:
        self.execute_sql(
            f"CREATE FOREIGN TABLE {name} ({columns}) SERVER {server}"
            f" {self.format_options(options)}"
        )
