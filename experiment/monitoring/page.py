"""The one page: served, it asks for its data; as a report, it holds its data, scripts and style."""

import base64
import functools
import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ..pages import render
from ..run_folder import Summary
from .run_view import RunView

_HERE = Path(__file__).parent


def script_files() -> dict[str, Path]:
    """Plotly.js comes from its makers' Python package, which need not be imported for that."""
    plotly = importlib.util.find_spec("plotly")
    if not (plotly and plotly.origin):
        raise ModuleNotFoundError(name="plotly")
    own = ("text.js", "charts.js", "devices.js", "dashboard.js")
    return {"plotly.js": Path(plotly.origin).parent / "package_data/plotly.min.js"} | {
        name: _HERE / name for name in own
    }


def render_live_page() -> str:
    return render("monitoring/dashboard.html.jinja", stored=None, statuses=(), scripts=script_files())


def render_page(views: Sequence[RunView], ending_with: Summary | None = None) -> str:
    """A file that needs nothing else, and whose policy lets no script run but its own."""
    statuses = [view.status(ending_with) for view in views]
    stored = [
        {"status": status, "curves": view.curves(), "devices": view.devices(status)}
        for view, status in zip(views, statuses, strict=True)
    ]
    # JSON's own escape for "<" keeps any text from ending the element that holds it.
    data = msgspec.json.encode(stored).decode().replace("<", r"\u003c")
    return render(
        "monitoring/dashboard.html.jinja", stored=data, statuses=statuses, scripts=_hashed_scripts()
    )


@functools.cache
def _hashed_scripts() -> dict[str, str]:
    texts = (path.read_text(encoding="utf-8") for path in script_files().values())
    return {base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(): text for text in texts}
