"""A temporary directory and its server processes, which end when the owning process exits."""

import os
import pwd
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, Sequence

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"

Command = Sequence[str | Path]

# A child's parent-death signal fires when the thread that forked it ends, so one thread forks all.
_forking_thread = ThreadPoolExecutor(max_workers=1)
_allocated_ports: set[int] = set()


class SetupError(Exception):
    """A program is missing or failed; the message says which."""


def run(command: Command, **options: Any) -> str:
    """Runs `command` to completion and returns its standard output."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode != 0:
        raise SetupError(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return str(result.stdout).strip()


def fetch_dependency(*arguments: str) -> Path:
    """Returns the directory of programs that tools/fetch-dependency finds or fetches."""
    return Path(run([ROOT / "tools/fetch-dependency", *arguments]))


def get_private_megabytes(pid: int) -> float:
    with suppress(OSError):
        if match := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(match[1]) / 1024
    return 0


def find_free_port() -> int:
    """Returns an unused loopback port below the ephemeral range; it stays free during a restart."""
    while True:
        port = random.SystemRandom().randrange(10000, 27000)
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port))
            if port not in _allocated_ports:
                _allocated_ports.add(port)
                return port


class Workspace(ExitStack):
    """On leaving the context, stops every server started in it and removes their files.

    Unless `detached`, the servers also receive Ctrl-C, which ends any call that waits for them.
    """

    def __init__(self, detached: bool = False) -> None:
        super().__init__()
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, signal.default_int_handler)
        self.detached = detached
        self.path = Path(tempfile.mkdtemp(prefix="mongo_cdc_fdw."))
        self.path.chmod(0o711)
        self.callback(shutil.rmtree, self.path, ignore_errors=True)
        # PostgreSQL cannot run as root.
        self.account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def create_directory(self, name: str) -> Path:
        """Creates a directory that the servers can write to."""
        path = Path(tempfile.mkdtemp(prefix=f"{name}.", dir=self.path))
        self.chown_to_server_account(path)
        return path

    def chown_to_server_account(self, path: Path) -> None:
        if self.account:
            os.chown(path, self.account.pw_uid, self.account.pw_gid)

    def wrap_unprivileged(self, command: Command) -> Command:
        if not self.account:
            return command
        identity = [f"--reuid={self.account.pw_uid}", f"--regid={self.account.pw_gid}"]
        return ["setpriv", *identity, "--clear-groups", "--pdeathsig=keep", *command]


class Server:
    """One server process, signalled only by its PID."""

    stop_signal: signal.Signals
    kill_signal: signal.Signals

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace = workspace
        self.directory = workspace.create_directory(name)
        self.port = find_free_port()
        self.log_file = self.directory / "log"
        self.log_file.touch()
        self.process: subprocess.Popen[bytes] | None = None
        workspace.callback(self.kill)

    def build_command(self) -> Command:
        raise NotImplementedError

    def wait_until_ready(self) -> None:
        raise NotImplementedError

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self) -> int:
        assert self.process
        return self.process.pid

    def launch(self) -> None:
        command = ["setpriv", f"--pdeathsig={self.kill_signal.name}", *self.build_command()]
        with self.log_file.open("ab") as log:
            self.process = _forking_thread.submit(
                lambda: subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self.directory,
                    start_new_session=self.workspace.detached,
                )
            ).result()

    def require_running(self) -> None:
        if not self.running:
            raise SetupError(f"the server has exited:\n{self.read_log()[-3000:]}")

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def terminate(self, signal_number: signal.Signals, timeout: float = 60) -> None:
        if self.process:
            self.process.send_signal(signal_number)
            self.process.send_signal(signal.SIGCONT)
            self.process.wait(timeout)

    def stop(self, timeout: float = 60) -> None:
        """Shuts down cleanly."""
        self.terminate(self.stop_signal, timeout)

    def kill(self) -> None:
        """Terminates immediately, so that the next start runs crash recovery."""
        self.terminate(self.kill_signal)

    def restart(self) -> None:
        self.stop()
        self.start()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Suspends the process during the block: its sockets stay open, but it does not reply."""
        os.kill(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def read_log(self, offset: int = 0) -> str:
        with self.log_file.open("rb") as log:
            log.seek(offset)
            return log.read().decode(errors="replace")
