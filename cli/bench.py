"""`fedling bench`: measurements, side by side with their baselines."""

from pathlib import Path

import click


@click.group()
def bench() -> None:
    """Measure bytes or speed beside the alternatives."""


@bench.command()
@click.argument("task", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    default="runs/bandwidth",
    show_default=True,
    help="For the results, and for the finished trials that let a sweep resume.",
)
@click.option("--method", "methods", multiple=True, metavar="NAME", help="Race only these against float32.")
@click.option("--seeds", type=click.IntRange(1, 100), default=3, show_default=True)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=150,
    show_default=True,
    help="float32's rounds, which set the target. Each method gets twice as many.",
)
@click.option("--metric", help="A Keras metric's name.  [default: the model's first]")
@click.option(
    "--vary",
    multiple=True,
    metavar="TABLE.KEY=A,B",
    help="Sweep a key of the task, as in training.local_epochs=1,2 or model.size=0.5,1.",
)
@click.option("--jobs", type=click.IntRange(1, 256), help="Processes.  [default: one for each core]")
def bandwidth(
    task: Path,
    out: Path,
    methods: tuple[str, ...],
    seeds: int,
    rounds: int,
    metric: str | None,
    vary: tuple[str, ...],
    jobs: int | None,
) -> None:
    """Count the MQTT bytes that each method needs to reach float32's accuracy."""
    from ..firmware_sim.benchmarks import METHODS, compare, result_rows, write_results
    from .display import console, table

    if bad := [text for text in vary if not text.partition("=")[2] or "." not in text.partition("=")[0]]:
        raise click.BadParameter(f"write {bad[0]!r} as in training.local_epochs=1,2", param_hint="--vary")
    swept = {key: values.split(",") for key, _, values in (text.partition("=") for text in vary)}
    comparisons = compare(
        task,
        out,
        methods=methods or tuple(METHODS),
        seeds=seeds,
        rounds=rounds,
        metric=metric,
        vary=swept,
        jobs=jobs,
    )
    write_results(comparisons, out)
    for comparison in comparisons:
        title = f"{comparison.variant}: " if comparison.variant else ""
        console.print(f"\n{title}bytes until {comparison.metric} reaches {comparison.target:.4g}")
        rows = result_rows(comparison)
        results = table(*rows[0])
        for row in rows:
            results.add_row(*row.values())
        console.print(results)
    console.print(f"\nWrote report.html, results.csv and results.json in {out}.", soft_wrap=True)


@bench.command()
@click.argument("sources", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--flower",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    metavar="PYTHON",
    help="The Python of an environment with flwr and tensorflow, to measure Flower too.",
)
@click.option("--steps-only", is_flag=True, help="Leave out whole rounds and start-up.")
def speed(sources: tuple[str, ...], flower: Path | None, steps_only: bool) -> None:
    """Time training beside Keras, and rounds beside Flower.

    A MODEL is a zoo name, a .keras file or file.py:function. The default is the whole zoo.
    """
    from ..firmware_sim.benchmarks.round_cost import round_costs, start_up
    from ..firmware_sim.benchmarks.step_time import mean_speedup, step_times
    from ..foundation import byte_size
    from ..models.keras_export import ModelSource
    from ..models.zoo import ZOO
    from .display import console, table

    with console.status("Timing steps"):
        timed = step_times(
            [ModelSource(name if name in ZOO else str(Path(name).absolute())) for name in sources]
        )
    steps, sizes = (
        table("ms a step", "LiteRT", "Keras", "Keras XLA", "speed-up"),
        table("model", "parameters", "graphs", "peak memory", "export", "cached"),
    )
    for row in timed:
        xla = "fails" if row.keras_xla_ms is None else f"{row.keras_xla_ms:.3f}"
        steps.add_row(row.model, f"{row.litert_ms:.3f}", f"{row.keras_ms:.3f}", xla, f"{row.speedup:.1f}")
        sizes.add_row(
            row.model,
            f"{row.parameters:,}",
            byte_size(row.graph_bytes),
            byte_size(row.peak_memory_bytes),
            f"{row.export_s:.1f} s",
            f"{row.cached_export_s:.2f} s",
        )
    steps.add_row("geometric mean", "", "", "", f"{mean_speedup(timed):.1f}")
    console.print(steps, "", sizes)
    if steps_only:
        return

    with console.status("Timing rounds"):
        costs, started = round_costs(flower), start_up()
    rounds = table("system", "device CPU a round", "round time", "device peak memory")
    for cost in costs:
        rounds.add_row(
            cost.system, f"{cost.device_cpu_s:.3g} s", f"{cost.round_s:.3g} s", byte_size(cost.peak_bytes)
        )
    console.print("", rounds)
    console.print(
        f"\nfedling --help: {started.help_s:.2f} s. Device start to connected: {started.connected_s:.2f} s."
    )
