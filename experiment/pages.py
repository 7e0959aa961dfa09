"""Self-contained HTML pages with plots. Their libraries load only when a page is made."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..foundation import byte_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_plot(x_label: str, y_label: str, *, width_in: float = 5.0, height_in: float = 3.2) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure((width_in, height_in), layout="constrained").add_subplot()
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_svg(axes: "Axes") -> str:
    import matplotlib

    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedling"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def render(template: Path, **values: Any) -> str:
    """Fill a template, which may extend `page.html.jinja`. Text in `values` is escaped."""
    import jinja2

    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["bytes"] = byte_size
    return environment.get_template(template.name).render(values)
