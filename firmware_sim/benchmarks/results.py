"""The bandwidth benchmark's results as a table, CSV, JSON and a page with plots."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ...experiment.pages import as_svg, new_plot, render
from ...foundation import PathLike, byte_size, duration, write_atomically
from ...foundation.spreadsheets import as_text
from ..devices.links import LINKS
from .bandwidth import Comparison
from .methods import METHODS, OURS
from .sweep import CurvePoint, MethodResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def write_results(comparisons: Sequence[Comparison], out: PathLike) -> None:
    records = [_record(comparison, result) for comparison in comparisons for result in comparison.results]
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, list(max(records, key=len)))
    writer.writeheader()
    for record in records:
        writer.writerow(
            {key: as_text(cell) if isinstance(cell, str) else cell for key, cell in record.items()}
        )

    sections = []
    for comparison in comparisons:
        draw(axes := new_plot("", "", width_in=8, height_in=4), comparison)
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        sections.append((comparison, as_svg(axes), result_rows(comparison, links=True)))
    files = {
        "results.csv": sheet.getvalue().encode(),
        "results.json": msgspec.json.format(
            msgspec.json.encode({"format": 1, "results": records, "comparisons": comparisons})
        ),
        "report.html": render(
            Path(__file__).with_name("bandwidth.html.jinja"), sections=sections, links=LINKS
        ).encode(),
    }
    for name, content in files.items():
        write_atomically(Path(out, name), content)


def result_rows(comparison: Comparison, *, links: bool = False) -> list[dict[str, str]]:
    """A row of text for each method."""
    rows = []
    for result in comparison.results:
        end = result.end
        savings = (comparison.saving(result, first_download=counted) for counted in (True, False))
        saving, later_saving = ("-" if ratio is None else f"{ratio:.1f}" for ratio in savings)
        row = {
            "method": _label(result),
            "rounds": str(end.round) if end and result.reached else "never",
            comparison.metric: _score(end, comparison.seeds) if end else "diverged",
            "up": byte_size(end.up_bytes) if end else "-",
            "down": byte_size(end.down_bytes) if end else "-",
            "times fewer": saving,
            "after first download": later_saving,
        }
        if links:
            row |= {name: duration(end.modelled_s[name]) if end and result.reached else "-" for name in LINKS}
        rows.append(row)
    return rows


def draw(axes: "Axes", comparison: Comparison) -> None:
    """The score against bytes. A dot marks where a method reaches the target."""
    for index, result in enumerate(comparison.results):
        ours = result.method == OURS
        (line,) = axes.plot(
            [point.bytes / 1e6 for point in result.curve],
            [point.score for point in result.curve],
            color=f"C{list(METHODS).index(result.method)}",
            linestyle=("-", "--", ":", "-.")[index % 4 if ours else 0],
            linewidth=2.5 if ours else 1.2,
            label=_label(result).replace("$", r"\$"),
        )
        if result.reached and result.end:
            axes.plot(result.end.bytes / 1e6, result.end.score, "o", color=line.get_color())
    axes.axhline(comparison.target, color="grey", linewidth=0.8, linestyle="--")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("MB over MQTT, up and down, all devices")
    axes.set_ylabel(comparison.metric, parse_math=False)


def _score(end: CurvePoint, seeds: int) -> str:
    return f"{end.score:.4f}" + (f" ± {end.spread:.4f}" if seeds > 1 else "")


def _label(result: MethodResult) -> str:
    return f"{result.method} ({result.setting})" if result.setting else result.method


def _record(comparison: Comparison, result: MethodResult) -> dict[str, Any]:
    record = {
        "variant": comparison.variant,
        "method": result.method,
        "setting": result.setting,
        "metric": comparison.metric,
        "target": comparison.target,
        "reached": result.reached,
        "times_fewer": comparison.saving(result),
        "times_fewer_after_first_download": comparison.saving(result, first_download=False),
    }
    if end := result.end:
        record |= msgspec.structs.asdict(end) | {
            f"modelled_s_{name}": s for name, s in end.modelled_s.items()
        }
    return record
