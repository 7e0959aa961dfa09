"""`fedling bench`: measurements, side by side with their baselines."""

import functools
import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from .options import FOLDER, json_option, print_json, task_argument


def _measuring(command: Callable[..., object]) -> Callable[..., None]:
    """With --json, what the command returns is printed in place of its tables."""

    @json_option
    @functools.wraps(command)
    def measuring(as_json: bool, **others: Any) -> None:
        from .display import console

        console.quiet = as_json
        measured = command(**others)
        if as_json:
            print_json(measured)

    return measuring


@click.group()
def bench() -> None:
    """Measure bytes, speed and scale."""


@bench.command()
@task_argument
@click.option(
    "--out",
    type=FOLDER,
    default="runs/bandwidth",
    help="For the results, and for the finished trials that let a sweep resume.",
)
@click.option("--method", "methods", multiple=True, metavar="NAME", help="Race only these against float32.")
@click.option("--seeds", type=click.IntRange(1, 100), default=3)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=150,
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
@click.option("--scheduler", metavar="ADDRESS", help="Run the trials on this Dask cluster instead.")
@_measuring
def bandwidth(
    task: Path, out: Path, methods: tuple[str, ...], vary: tuple[str, ...], **options: Any
) -> object:
    """Count the MQTT bytes that each method needs to reach float32's accuracy."""
    from ..firmware_sim.benchmarks import METHODS, compare, result_rows, write_results
    from .display import console, table

    if bad := [text for text in vary if not text.partition("=")[2] or "." not in text.partition("=")[0]]:
        raise click.BadParameter(f"write {bad[0]!r} as in training.local_epochs=1,2", param_hint="--vary")
    swept = {key: values.split(",") for key, _, values in (text.partition("=") for text in vary)}
    comparisons = compare(task, out, methods=methods or tuple(METHODS), vary=swept, **options)
    write_results(comparisons, out)
    for comparison in comparisons:
        title = f"{comparison.variant}: " if comparison.variant else ""
        tuned = ", ".join(f"{key} = {rate:g}" for key, rate in comparison.tuned.items())
        console.print(
            f"\n{title}bytes until {comparison.metric} reaches {comparison.target:.4g}, with {tuned}"
        )
        rows = result_rows(comparison)
        results = table(*rows[0])
        for row in rows:
            results.add_row(*row.values())
        console.print(results)
    console.print(f"\nWrote report.html, results.csv and results.json in {out}.", soft_wrap=True)
    return json.loads((out / "results.json").read_bytes())


@bench.command()
@click.argument("sources", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--flower",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    metavar="PYTHON",
    help="The Python of an environment with flwr and tensorflow, to measure Flower too.",
)
@click.option("--steps-only", is_flag=True, help="Leave out whole rounds and start-up.")
@_measuring
def speed(sources: tuple[str, ...], flower: Path | None, steps_only: bool) -> object:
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
    steps = table("ms a step", "LiteRT", "Keras", "Keras XLA", "speed-up")
    sizes = table("model", "parameters", "graphs", "peak memory", "export", "cached")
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
    measured = {
        "steps": [asdict(row) | {"speedup": row.speedup} for row in timed],
        "mean_speedup": mean_speedup(timed),
    }
    if steps_only:
        return measured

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
    return measured | {"rounds": costs, "start_up": started}


@bench.command()
@_measuring
def codec() -> object:
    """Time encoding and decoding one update."""
    from ..firmware_sim.benchmarks.codec_time import codec_times
    from .display import console, table

    rows = table("codec", "parameters", "encode ms", "decode ms", "both", "bits a parameter")
    for row in (timed := codec_times()):
        figures = (row.encode_ms, row.decode_ms, row.encode_ms + row.decode_ms, row.bits_a_parameter)
        rows.add_row(row.codec, f"{row.parameters:,}", *(f"{figure:.3g}" for figure in figures))
    console.print(rows)
    return timed


@bench.command()
@task_argument
@click.option("--rounds", type=click.IntRange(min=1), default=50)
@_measuring
def wire(task: Path, rounds: int) -> object:
    """Check simulated bytes against a proxy in front of Mosquitto, and measure what TLS adds."""
    from ..firmware_sim.benchmarks.wire import wire_bytes
    from .display import console, table

    logging.getLogger("fedling.edge_client").setLevel(logging.CRITICAL)
    measured, rows = wire_bytes(task, rounds), table("bytes", "up", "down", "beside the row above")
    for name, traffic, other in (
        ("simulated", measured.simulated, None),
        ("at the proxy", measured.plain, measured.simulated),
        ("enrolled, as counted", measured.enrolled, None),
        ("enrolled, at the proxy with TLS", measured.tls, measured.enrolled),
    ):
        rows.add_row(
            name,
            f"{traffic.up:,}",
            f"{traffic.down:,}",
            f"{traffic.total / other.total - 1:+.2%}" if other else "",
        )
    console.print(rows)
    return measured


@bench.command()
@click.option("--devices", type=click.IntRange(10, 60_000), default=10_000, help="Connected at once.")
@click.option("--rounds", type=click.IntRange(10, 100_000), default=2000, help="Of the long run.")
@_measuring
def scale(devices: int, rounds: int) -> object:
    """Load one coordinator, through Mosquitto with mutual TLS. A round has a tenth of the devices."""
    from ..firmware_sim.benchmarks.scale import endurance, large_intake, load_test
    from ..firmware_sim.benchmarks.wire import idle
    from ..foundation import byte_size
    from .display import console, table

    logging.getLogger("fedling.edge_client").setLevel(logging.CRITICAL)
    rows = table("devices come", "an update", "intake: updates a CPU-second")
    for row in (intake := large_intake()):
        rows.add_row(row.case, byte_size(row.update_bytes), f"{row.updates_per_cpu_s:,.0f}")
    console.print(rows, "")

    rows = table(
        "connected", "updates", "of invited", "a round", "updates a CPU-second, all told", "peak memory"
    )
    for result in (crowds := load_test(devices, (max(devices // 100, 1), devices // 10))):
        counts = (
            result.connected,
            sum(r.updates for r in result.rounds),
            sum(r.invited for r in result.rounds),
        )
        round_s, peak = result.rounds[-1].wall_s, byte_size(result.rounds[-1].peak_bytes)
        rows.add_row(
            *(f"{count:,}" for count in counts), f"{round_s:.2f} s", f"{result.updates_per_cpu_s:,.0f}", peak
        )
    console.print(rows, "")

    run, day = endurance(rounds), idle()
    memory, on_device = (
        " to ".join(map(byte_size, pair)) for pair in (run.resident_bytes, run.device_resident_bytes)
    )
    console.print(
        f"{run.rounds:,} rounds of 10 devices with trivial training: {1000 * run.round_s:.1f} ms a round.\n"
        f"Memory from a tenth of the way to the end: coordinator {memory}, device {on_device}.\n"
        f"Earlier checkpoints kept: {run.checkpoint_files}. Retained messages: {run.retained_messages}.\n"
        f"An idle device's day with TLS: {byte_size(day.tls_bytes)}, "
        f"or {byte_size(day.with_headers_bytes)} with modelled TCP and IP headers."
    )
    return {
        "intake": intake,
        "crowds": [asdict(one) | {"updates_per_cpu_s": one.updates_per_cpu_s} for one in crowds],
        "endurance": run,
        "idle_day": asdict(day) | {"with_headers_bytes": day.with_headers_bytes},
    }
