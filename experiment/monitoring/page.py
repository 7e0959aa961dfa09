"""The one page: served, it asks for its data; as a report, it holds its data, scripts and style."""

import base64
import functools
import gzip
import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ..pages import render
from ..run_folder import Summary
from .run_view import RunView

_HERE = Path(__file__).parent
_TEMPLATE = _HERE / "dashboard.html.jinja"
_OWN_SCRIPTS = ("text.js", "charts.js", "devices.js", "dashboard.js")


def script_files() -> dict[str, Path]:
    """Plotly.js comes from its makers' Python package, which need not be imported for that."""
    plotly = importlib.util.find_spec("plotly")
    if not (plotly and plotly.origin):
        raise ModuleNotFoundError(name="plotly")
    library = Path(plotly.origin).parent / "package_data/plotly.min.js"
    return {"plotly.js": library} | {name: _HERE / name for name in _OWN_SCRIPTS}


def render_live_page() -> str:
    return render(_TEMPLATE, stored=None, statuses=(), scripts=script_files())


def render_page(views: Sequence[RunView], ending_with: Summary | None = None) -> str:
    """A file that needs nothing else, and whose policy lets no script run but its own."""
    statuses = [view.status(ending_with) for view in views]
    stored = [
        {"status": status, "curves": view.curves(), "devices": view.devices(status)}
        for view, status in zip(views, statuses, strict=True)
    ]
    # JSON's own escape for "<" keeps any text from ending the element that holds it.
    data = msgspec.json.encode(stored).decode().replace("<", r"\u003c")
    scripts = [(_HERE / name).read_text(encoding="utf-8") for name in _OWN_SCRIPTS]
    plotly, plotly_hash = _packed_plotly()
    hashes = [plotly_hash, *(_policy_hash(script.encode()) for script in scripts)]
    return render(_TEMPLATE, stored=data, statuses=statuses, scripts=scripts, plotly=plotly, hashes=hashes)


@functools.cache
def _packed_plotly() -> tuple[str, str]:
    """Compressed, since it is most of a report; and the hash of what the page unpacks."""
    script = script_files()["plotly.js"].read_bytes()
    return base64.b64encode(gzip.compress(script, 4, mtime=0)).decode(), _policy_hash(script)


def _policy_hash(script: bytes) -> str:
    return base64.b64encode(hashlib.sha256(script).digest()).decode()
