"""A small site for a browser on this machine, closed to other sites' pages. It needs no web framework."""

import errno
import hmac
import ipaddress
import logging
import mimetypes
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

import msgspec

from .errors import FedlingError

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_BODY_BYTES = 64 * 1024
MAX_CONNECTIONS = 32
PATIENCE_S = 10.0  # with a client that has stopped sending or reading
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "connect-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class HttpRequest:
    """What a route is given: the address's query parameters, and the body."""

    query: Mapping[str, str]
    body: bytes

    def json(self, schema: type[T]) -> T:
        try:
            return msgspec.json.decode(self.body, type=schema)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FedlingError(f"The request is malformed: {error}.") from None


@dataclass(frozen=True)
class HttpResponse:
    """What a route answers with. The server adds the security headers."""

    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK

    @classmethod
    def json(cls, value: object) -> "HttpResponse":
        return cls(msgspec.json.encode(value), "application/json")


# By method and path, as in "POST /erase". Each call has its own thread. A FedlingError becomes a 400.
Route = Callable[[HttpRequest], HttpResponse]


def file_route(path: Path) -> Route:
    content_type = f"{mimetypes.guess_type(path)[0]}; charset=utf-8"
    return lambda _: HttpResponse(path.read_bytes(), content_type)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@contextmanager
def local_site(
    routes: Mapping[str, Route], port: int = 0, *, host: str = "127.0.0.1", secret: str = ""
) -> Iterator[str]:
    """Serve `routes` in the background, and yield the address. Port 0 is any free one.

    A `secret` becomes the first part of every path. That keeps out this machine's other users as well, and
    it is required beyond loopback. Pages must therefore use relative addresses.
    """
    if not (secret or is_loopback(host)):
        raise FedlingError(f"{host} can be reached from other machines, so serving there takes a secret.")
    try:
        server = _Server(host, port, routes, f"/{secret}" if secret else "")
    except OSError as error:
        fix = " Choose another with --port." if error.errno == errno.EADDRINUSE else ""
        raise FedlingError(f"Cannot listen on port {port} of {host}: {error.strerror}.{fix}") from None
    except TypeError:  # which is what a socket raises for a name that it cannot encode
        raise FedlingError(f"{host} is not a host's name.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        name = f"[{host}]" if ":" in host else host
        try:
            yield f"http://{name}:{server.server_address[1]}{server.prefix}/"
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    """Not an HTTPServer, which adds only a look-up of its own name, and that stalls without a network."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, routes: Mapping[str, Route], prefix: str) -> None:
        self.routes, self.prefix, self.on_loopback = routes, prefix, is_loopback(host)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # as when a tab is closed
            log.exception("A request failed.")


class _Handler(BaseHTTPRequestHandler):
    server: _Server  # pyright: ignore[reportIncompatibleVariableOverride]
    timeout = PATIENCE_S
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            response = self._refusal() or self._answer()
        except FedlingError as error:
            response = HttpResponse(str(error).encode(errors="replace"), status=HTTPStatus.BAD_REQUEST)
        except (ConnectionError, TimeoutError):
            raise
        except Exception:  # unanswered, the page would take its server for stopped
            log.exception("A request failed.")
            response = HttpResponse(
                b"That failed. The terminal says why.", status=HTTPStatus.INTERNAL_SERVER_ERROR
            )
        self.send_response_only(response.status)
        own = {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Requests may hold a user's text, so none is logged."""

    def _refusal(self) -> HttpResponse | None:
        host, length = self.headers.get("Host", ""), self.headers.get("Content-Length", "0")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        # Another site's name may resolve to loopback (DNS rebinding). Any port will do, for SSH tunnels.
        if self.server.on_loopback and not is_loopback(name):
            return HttpResponse(b"Open this page as localhost or 127.0.0.1.", status=HTTPStatus.FORBIDDEN)
        from_here = self.headers.get("Origin") in (None, f"http://{host}", f"https://{host}")
        if not from_here or self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            return HttpResponse(b"Closed to other sites. Paste the address.", status=HTTPStatus.FORBIDDEN)
        if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_BODY_BYTES):
            why = f"That is too long: the limit is {MAX_BODY_BYTES // 1024} KiB."
            return HttpResponse(why.encode(), status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        # No form can send this type, and another site's script needs a leave that it never gets.
        if self.command == "POST" and self.headers.get_content_type() != "application/json":
            return HttpResponse(b"Send application/json.", status=HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        return None

    def _answer(self) -> HttpResponse:
        path, _, query = self.path.partition("?")
        prefix = self.server.prefix
        route = self.server.routes.get(f"{self.command} {path[len(prefix) :]}")
        if not (hmac.compare_digest(path[: len(prefix)].encode(), prefix.encode()) and route):
            return HttpResponse(b"There is no such page.", status=HTTPStatus.NOT_FOUND)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return route(HttpRequest(dict(parse_qsl(query)), body))
