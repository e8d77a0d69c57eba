"""A loopback TCP proxy that delays, suspends and closes connections."""

import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

from .workspace import find_free_port


def _start_thread(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


class Proxy:
    """Forwards to a loopback port. `delay` is the round-trip time that it adds, in seconds."""

    def __init__(self, target_port: int, delay: float = 0) -> None:
        self.target_port = target_port
        self.delay = delay
        self.port = find_free_port()
        # Without directConnection, a driver discovers the node's address and bypasses the proxy.
        self.uri = f"mongodb://127.0.0.1:{self.port}/?directConnection=true"
        self.connections: set[socket.socket] = set()
        self.connection_count = 0
        # Byte strings that are replaced, in any data that is received at once.
        self.replacements: dict[bytes, bytes] = {}
        self._forwarding = threading.Event()
        self._forwarding.set()
        self._interception: tuple[bytes, threading.Event, threading.Event] | None = None
        self._listener = socket.create_server(("127.0.0.1", self.port))
        _start_thread(self._accept)

    def __enter__(self) -> "Proxy":
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.close_connections()

    def close_connections(self) -> None:
        """Closes the open connections. New connections are still accepted."""
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Buffers all traffic during the block and delivers it afterwards."""
        self._forwarding.clear()
        try:
            yield
        finally:
            self._forwarding.set()

    @contextmanager
    def delay_message(self, marker: bytes) -> Iterator[threading.Event]:
        """Delays the first message that contains `marker`; sets the yielded event on arrival."""
        intercepted, released = threading.Event(), threading.Event()
        self._interception = marker, intercepted, released
        try:
            yield intercepted
        finally:
            self._interception = None
            released.set()

    def _await_release(self, data: bytes) -> None:
        if interception := self._interception:
            marker, intercepted, released = interception
            if marker in data and not intercepted.is_set():
                intercepted.set()
                released.wait()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                _start_thread(self._serve, self._listener.accept()[0])
                self.connection_count += 1

    def _serve(self, client: socket.socket) -> None:
        self.connections.add(client)
        with suppress(OSError), client:
            with socket.create_connection(("127.0.0.1", self.target_port)) as server:
                _start_thread(self._forward, server, client)
                self._forward(client, server)
        self.connections.discard(client)

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        """Receives and sends on separate threads, so that `delay` does not limit throughput."""
        in_flight: queue.Queue[tuple[float, bytes]] = queue.Queue()

        def receive() -> None:
            with suppress(OSError):
                while data := source.recv(1 << 20):
                    in_flight.put((time.monotonic() + self.delay / 2, data))
            in_flight.put((0, b""))

        _start_thread(receive)
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for send_time, data in iter(in_flight.get, (0, b"")):
                time.sleep(max(0, send_time - time.monotonic()))
                self._forwarding.wait()
                self._await_release(data)
                for original, replacement in self.replacements.items():
                    data = data.replace(original, replacement)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
