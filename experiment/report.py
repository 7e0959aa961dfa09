"""A run's report: its results, its learning curves and whom it refused."""

from collections import Counter

from .monitoring import RunView, render_page
from .pages import as_svg, new_plot, render
from .run_folder import RoundRecord, RunFolder, Summary

MAX_REFUSAL_ROWS = 50


def write_report(folder: RunFolder, summary: Summary) -> None:
    """Of a run whose history is whole, and which is about to store this summary."""
    folder.write("report.html", render_page([RunView(folder.path)], summary).encode())


def render_report(name: str, summary: Summary, history: list[RoundRecord]) -> str:
    refusals = Counter(item for record in history for item in record.refused.items())
    return render(
        "report.html.jinja",
        name=name,
        summary=summary,
        plots=_plots(summary, history),
        refusals=refusals.most_common(MAX_REFUSAL_ROWS),
    )


def _plots(summary: Summary, history: list[RoundRecord]) -> list[str]:
    evaluated = [record for record in history if record.metrics]
    rounds = [record.round for record in evaluated]

    def series(metric: str) -> list[float]:
        return [float("nan") if (value := r.metrics.get(metric)) is None else value for r in evaluated]

    loss = new_plot("round", "loss")
    loss.plot(
        [r.round for r in history],
        [r.train_loss or float("nan") for r in history],
        label="while training",
        alpha=0.5,
    )
    loss.plot(rounds, series("loss"), ".-", label=f"on {summary.evaluated_on}")
    plots = [loss]
    if metrics := [metric for metric in summary.metrics if metric != "loss"]:
        megabytes = [record.bytes.total / 1e6 for record in evaluated]
        for x_label, x in (("round", rounds), ("MB over MQTT, up and down, all devices", megabytes)):
            plots.append(axes := new_plot(x_label, "metric"))
            for metric in metrics:
                axes.plot(x, series(metric), ".-", label=metric.replace("$", r"\$"))
    traffic = new_plot("round", "MB so far")
    for direction in ("down", "up"):
        traffic.plot(
            [r.round for r in history], [getattr(r.bytes, direction) / 1e6 for r in history], label=direction
        )
    for axes in (*plots, traffic):
        axes.legend(frameon=False)
        axes.locator_params(axis="x", integer=axes.get_xlabel() == "round")
    plots.append(traffic)
    if summary.spread:
        plots.append(axes := new_plot(f"{summary.spread.metric} on a device's own data", "devices"))
        scores, counts = zip(*summary.spread.histogram, strict=True)
        axes.vlines(scores, 0, counts, linewidth=4)
        axes.locator_params(axis="y", integer=True)
    return list(map(as_svg, plots))
