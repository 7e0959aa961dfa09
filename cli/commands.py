"""The commands and their options."""

import itertools
import logging
from pathlib import Path

import click

from .bench import bench

_PATH = click.Path(path_type=Path)
_FOLDER = click.Path(path_type=Path, file_okay=False)
_task = click.argument("task", type=_PATH)
_out = click.option(
    "--out",
    type=_FOLDER,
    required=True,
    metavar="RUN",
    help="The run's folder. If it holds an unfinished run, that resumes.",
)
_broker = click.option("--broker", required=True, metavar="URL", help="As in mqtt://127.0.0.1:1883.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedling")
def fedling() -> None:
    """Federated learning for small devices: Keras in, TFLite on the device, tiny updates over MQTT."""


fedling.add_command(bench)


@fedling.command()
@click.argument("name", type=click.Choice(["keyboard", "activity"]), default="keyboard")
@click.option("--out", type=_FOLDER, metavar="RUN", help="The run's folder.  [default: a new one in runs/]")
@click.option("--rounds", type=click.IntRange(min=1), help="Fewer for a quick look, more for a better model.")
def demo(name: str, out: Path | None, rounds: int | None) -> None:
    """Run a broker, a coordinator and devices on this machine."""
    from ..firmware_sim import demo_task, run_locally
    from .display import progress, show_summary
    from .keyboard import show_demo_keyboard

    candidates = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    out = out or next(path for path in candidates if not (path / "summary.json").exists())
    task = demo_task(name, out, rounds)
    with progress(task) as on_round:
        summary = run_locally(task, out, on_round=on_round)
    show_summary(summary, out)
    if name == "keyboard":
        show_demo_keyboard(task, summary, out)


@fedling.command()
@click.argument("folder", type=_FOLDER, metavar="DIR")
def init(folder: Path) -> None:
    """Write a commented task that runs as it is."""
    import shlex

    from ..experiment import init

    task = init(folder)
    click.echo(f"Wrote {task}, model.py and sample data. Next:")
    click.echo(f"  {shlex.join(['fedling', 'simulate', str(task), '--out', str(folder / 'run')])}")


@fedling.command()
@_task
@click.option(
    "--out", type=click.Path(path_type=Path, dir_okay=False), required=True, help="The file to write."
)
def export(task: Path, out: Path) -> None:
    """Build a task's bundle and check it against Keras."""
    from ..experiment import export
    from ..foundation import byte_size

    bundle = export(task, out).bundle
    click.echo(
        f"Wrote {out}: {bundle.parameters:,} parameters, and graphs of {byte_size(len(bundle.to_bytes()))} "
        "whose gradients match Keras's."
    )


@fedling.command()
@_task
@_out
def simulate(task: Path, out: Path) -> None:
    """Run a task on virtual devices, in memory."""
    from ..experiment import load_task
    from ..firmware_sim import simulate
    from .display import progress, show_summary

    logging.getLogger("fedling.edge_client").setLevel(logging.CRITICAL)  # the coordinator reports for them
    loaded = load_task(task)
    with progress(loaded) as on_round:
        summary = simulate(loaded, out, on_round=on_round)
    show_summary(summary, out)


@fedling.command()
@_task
@_out
@_broker
def serve(task: Path, out: Path, broker: str) -> None:
    """Run a task on real devices."""
    from ..coordinator import serve
    from ..experiment import load_task
    from .display import progress, show_summary

    loaded = load_task(task)
    with progress(loaded) as on_round:
        summary = serve(loaded, out, broker=broker, on_round=on_round)
    show_summary(summary, out)


@fedling.command()
@click.option(
    "--data", type=_PATH, required=True, help="This device's file or folder. It is re-read as it grows."
)
@click.option("--state", type=_FOLDER, required=True, help="Where the device keeps its key and its model.")
@_broker
@click.option("--name", required=True, help="This device's name in the fleet.")
@click.option("--once", is_flag=True, help="Exit when the run finishes, instead of waiting for the next.")
@click.option("--wait", is_flag=True, help="Keep trying if the broker is not up yet.")
@click.option("--with-parent", is_flag=True, hidden=True)
def device(
    data: Path, state: Path, broker: str, name: str, once: bool, wait: bool, with_parent: bool
) -> None:
    """Be a device: train on local data for the broker's coordinator."""
    from ..edge_client import run_device
    from ..foundation import end_with_parent

    if with_parent:
        end_with_parent()
    run_device(data, state, broker=broker, name=name, once=once, wait=wait)


@fedling.command()
@click.option("--port", type=click.IntRange(1, 65535), default=1883, show_default=True)
def broker(port: int) -> None:
    """Run the embedded MQTT broker on 127.0.0.1."""
    import threading

    from ..coordinator import embedded_broker

    with embedded_broker(port) as url:
        click.echo(f"Broker at {url}. Ctrl-C stops it.")
        threading.Event().wait()


@fedling.command()
@click.argument("run", type=_PATH)
def keyboard(run: Path) -> None:
    """Type with a finished run's model suggesting three words."""
    from .keyboard import type_with

    type_with(run)


@fedling.command()
def zoo() -> None:
    """List the ready-made models."""
    from ..models.zoo import ZOO

    for model in ZOO.values():
        click.echo(f"{model.name:<12} {model.summary}")
