"""The keyboard in a browser."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..edge_client.agent import identity_of
from ..edge_client.policy import EligibilityCheck
from ..foundation import FedlingError, locked
from ..foundation.local_site import HttpRequest, HttpResponse, Route, file_route, local_site
from ..models.keyboard import Keyboard
from .session import DEVICE_FOLDER, KeyboardSession, PracticeChoice


@contextmanager
def keyboard_page(
    run: Path | None,
    *,
    state: Path | None = None,
    task: Path | None = None,
    identity: Path | None = None,
    broker: str | None = None,
    name: str | None = None,
    policy: EligibilityCheck = lambda: None,
    port: int = 0,
) -> Iterator[tuple[str, KeyboardSession]]:
    """Serve the page until the block ends. Yields its address and what stands behind it."""
    who = identity_of(identity, broker, name) if identity or broker or name else None
    if who and task:
        raise FedlingError("--task is for a practice fleet, and this keyboard joins a real one.")
    # Never by default, lest text that was typed to try the keyboard out should train a real fleet.
    if who and not state:
        raise FedlingError("A keyboard that joins a fleet needs --state, a folder for its text and model.")
    if not (who or run):
        raise FedlingError("Name a finished run's folder, or a fleet to join with --identity or --broker.")
    if task and not task.exists():
        raise FedlingError(f"{task}: no such file or folder.")
    keyboard = run and Keyboard(run)
    if run and not (who or task):
        beside = (folder / "task.toml" for folder in (run, run.absolute().parent))
        task = next(filter(Path.is_file, beside), None)
    state = state or _default_state()
    with (
        locked(state, "keyboard"),
        # Locking also removes what a crash left half written, which erasing would miss.
        locked(state / DEVICE_FOLDER, "device"),
        closing(KeyboardSession(keyboard, state.absolute(), run, task)) as session,
        local_site(_routes(session), port, secret=secrets.token_urlsafe(16)) as url,
    ):
        if who:
            session.join(who, policy)
        yield url, session


def _default_state() -> Path:
    """Not in the run's folder, which is copied and shared."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "fedling/keyboard")


def _routes(session: KeyboardSession) -> dict[str, Route]:
    def command(do: Callable[[Any], None], schema: Any) -> Route:
        def route(request: HttpRequest) -> HttpResponse:
            do(request.json(schema))
            return HttpResponse.json(session.view())

        return route

    here = Path(__file__)
    return {
        "GET /": file_route(here.with_suffix(".html")),
        "GET /page.js": file_route(here.with_suffix(".js")),
        "GET /view": lambda _: HttpResponse.json(session.view()),
        "GET /messages": lambda _: HttpResponse.json(session.text.messages),
        "POST /suggest": lambda request: HttpResponse.json(session.suggest(request.json(str))),
        "POST /send": command(session.send, str),
        "POST /erase": command(session.erase, str),
        "POST /erase-all": command(lambda _: session.erase(None), None),
        "POST /take-part": command(session.take_part, bool),
        "POST /practise": command(session.practise, PracticeChoice),
    }
