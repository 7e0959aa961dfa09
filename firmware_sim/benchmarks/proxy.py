"""A TCP proxy on loopback that counts bytes, and can be a slow link that breaks."""

import contextlib
import socket
import threading
import time

from ...protocol import Traffic


class CountingProxy:
    """A TCP proxy to a `port` on loopback. It counts bytes, and may limit each direction's rate."""

    def __init__(self, port: int, bytes_per_s: float | None = None) -> None:
        """The rate holds for each connection and direction."""
        self._target, self._bytes_per_s = port, bytes_per_s
        self._server = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port: int = self._server.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.traffic, self.segments = Traffic(), 0
        self._lock = threading.Lock()
        self._open: list[socket.socket] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def break_connections(self) -> None:
        while self._open:
            with contextlib.suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._target))
                except ConnectionRefusedError:
                    near.close()
                    continue
                self._open += near, far
                for source, sink, direction in ((near, far, "up"), (far, near, "down")):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink, direction), daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        with source, contextlib.suppress(OSError):
            try:
                while data := source.recv(2048 if self._bytes_per_s else 65536):
                    with self._lock:
                        setattr(self.traffic, direction, getattr(self.traffic, direction) + len(data))
                        self.segments += 1
                    sink.sendall(data)
                    if self._bytes_per_s:
                        time.sleep(len(data) / self._bytes_per_s)
            finally:
                sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> "CountingProxy":
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.break_connections()
