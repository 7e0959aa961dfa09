"""The live dashboard's addresses."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...foundation import FedlingError, PathLike
from ...foundation.local_site import HttpRequest, HttpResponse, Route, file_route, local_site
from .page import render_live_page, script_files
from .run_view import RunView, open_runs

LINGER_S = 3.0  # at the end, so that an open page still learns how its runs ended


@contextmanager
def dashboard(
    runs: Sequence[PathLike], port: int = 0, *, host: str = "127.0.0.1", secret: str = "", wait: bool = False
) -> Iterator[str]:
    """Serve these runs for the length of the block, and yield the address. Port 0 is any free one.

    With `wait`, a run need not have begun. A `host` beyond loopback takes a `secret`, which begins each path.
    """
    watched, page = _Watched(open_runs(runs, wait=wait)), render_live_page().encode()
    routes: dict[str, Route] = {
        "GET /": lambda _: HttpResponse(page, "text/html; charset=utf-8"),
        **{f"GET /{name}": file_route(path) for name, path in script_files().items()},
        "GET /runs": watched.statuses,
        "GET /curves": watched.curves,
        "GET /devices": watched.devices,
        "GET /metrics": watched.metrics,
    }
    with local_site(routes, port, host=host, secret=secret) as url:
        yield url
        if time.monotonic() - watched.polled_at_s < 2 * LINGER_S:
            time.sleep(LINGER_S)


class _Watched:
    """Answers one request at a time, since a view is for one thread."""

    def __init__(self, views: Sequence[RunView]) -> None:
        from .prometheus import exposition  # whose library a peer's install lacks

        self._views, self._lock = {str(number): view for number, view in enumerate(views)}, threading.Lock()
        self._exposition, self.polled_at_s = exposition, -math.inf

    def statuses(self, _: HttpRequest) -> HttpResponse:
        with self._lock:
            self.polled_at_s = time.monotonic()
            return HttpResponse.json(
                [{"status": view.status(), "stamps": view.stamps()} for view in self._views.values()]
            )

    def curves(self, request: HttpRequest) -> HttpResponse:
        with self._lock:
            return HttpResponse.json(self._chosen(request).curves())

    def devices(self, request: HttpRequest) -> HttpResponse:
        view = self._chosen(request)
        with self._lock:
            return HttpResponse.json(view.devices(view.status()))

    def metrics(self, _: HttpRequest) -> HttpResponse:
        with self._lock:
            return self._exposition([view.status() for view in self._views.values()])

    def _chosen(self, request: HttpRequest) -> RunView:
        if (view := self._views.get(request.query.get("run", "0"))) is None:
            raise FedlingError(f"Runs are numbered from 0 to {len(self._views) - 1}.")
        return view
