"""The commands and their options."""

import itertools
import logging
from pathlib import Path
from typing import Any

import click

from .features import FEATURES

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
_broker = click.option(
    "--broker", metavar="URL", help="Without enrolment, on this machine: mqtt://127.0.0.1:1883."
)
_FILE = click.Path(path_type=Path, dir_okay=False)
_fleet = click.option(
    "--fleet", type=_FOLDER, metavar="DIR", help="The folder that `fedling fleet init` made."
)
_identity = click.option("--identity", type=_FILE, help="The file that `fedling fleet enroll` wrote.")
_once = click.option(
    "--once", is_flag=True, help="Exit when the run finishes, instead of waiting for the next."
)
_wait = click.option("--wait", is_flag=True, help="Keep trying if the broker is not up yet.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedling")
def fedling() -> None:
    """Federated learning for small devices: Keras in, TFLite on the device, tiny updates over MQTT."""


for command in FEATURES:
    fedling.add_command(command)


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
@click.option("--broker", metavar="URL", help="Run in real time, through this broker on loopback.")
@click.option("--cores", type=click.IntRange(1, 1024), help="For the devices' work.  [default: all]")
@click.option("--scheduler", metavar="ADDRESS", help="Do that work on this Dask cluster instead.")
def simulate(task: Path, out: Path, broker: str | None, cores: int | None, scheduler: str | None) -> None:
    """Run a task on virtual devices, in memory."""
    from ..experiment import load_task
    from ..firmware_sim import run_locally, simulate
    from .display import progress, show_summary

    logging.getLogger("fedling.edge_client").setLevel(logging.CRITICAL)  # the coordinator reports for them
    if broker and (cores or scheduler):
        raise click.UsageError("--cores and --scheduler are for a simulation in memory.")
    loaded = load_task(task)
    with progress(loaded) as on_round:
        if broker:
            summary = run_locally(loaded, out, broker=broker, on_round=on_round)
        else:
            summary = simulate(loaded, out, on_round=on_round, cores=cores, scheduler=scheduler)
    show_summary(summary, out, modelled=loaded.simulation.is_modelled)


@fedling.command()
@_task
@_out
@_fleet
@_broker
@click.option("--bundle", type=_FILE, help="The task's exported bundle. Serving it needs no TensorFlow.")
@click.option("--stay", is_flag=True, help="After the run, keep handing its model to devices that come.")
@_wait
def serve(task: Path, out: Path, **options: Any) -> None:
    """Run a task on real devices."""
    from contextlib import ExitStack

    from ..coordinator import serve
    from ..experiment import Summary, load_task
    from .display import progress, show_summary

    loaded = load_task(task)
    with ExitStack() as display:

        def on_finish(summary: Summary) -> None:
            display.close()
            show_summary(summary, out)

        serve(loaded, out, on_round=display.enter_context(progress(loaded)), on_finish=on_finish, **options)


@fedling.command()
@_task
@click.argument("run", type=_FOLDER)
def finish(task: Path, run: Path) -> None:
    """Write the Keras and TFLite files for a run's last round."""
    from ..experiment import finish
    from .display import show_summary

    show_summary(finish(task, run), run)


@fedling.command()
@click.argument("run", type=_FOLDER)
@click.argument("round", type=int, required=False)
def rollback(run: Path, round: int | None) -> None:
    """Take a stopped run back to an earlier round, or list the rounds that it has kept."""
    from ..experiment import RunFolder

    folder = RunFolder(run)
    if round is None:
        folder.check_has_rounds()
        click.echo(f"Kept rounds: {', '.join(map(str, folder.earlier.kept()))}.")
        return
    folder.roll_back(round)
    click.echo(
        f"{run} is back at round {round}. `fedling serve` hands that model out, and trains on from it."
    )


@fedling.command()
@click.option(
    "--data", type=_PATH, required=True, help="This device's file or folder. It is re-read as it grows."
)
@click.option("--state", type=_FOLDER, required=True, help="Where the device keeps its model.")
@_identity
@_broker
@click.option("--name", help="This device's name, with --broker.")
@click.option(
    "--require",
    default="charging,cool",
    show_default=True,
    metavar="LIST",
    help="Train only while these hold: charging, cool, idle, unmetered. Or 'nothing'.",
)
@click.option(
    "--max-celsius",
    type=click.FloatRange(20, 150),
    default=75.0,
    show_default=True,
    help="What is still cool.",
)
@_once
@_wait
@click.option(
    "--allow", type=_FILE, multiple=True, metavar="FILE.py", help="Do the client work that it defines."
)
@click.option("--with-parent", is_flag=True, hidden=True)
def device(require: str, max_celsius: float, with_parent: bool, **options: Any) -> None:
    """Be a device: train on local data for the fleet's coordinator."""
    from ..edge_client import Policy, run_device
    from ..foundation import end_with_parent

    if with_parent:
        end_with_parent()
    conditions = [word for word in require.lower().replace(",", " ").split() if word != "nothing"]
    run_device(policy=Policy(conditions, max_celsius), **options)


@fedling.command()
@_identity
@_broker
@click.option("--number", type=click.IntRange(1, 64), help="This worker's number, with --broker.")
@_once
@_wait
def worker(**options: Any) -> None:
    """Add up a shard of each round's updates for the coordinator."""
    from ..coordinator import run_worker

    run_worker(**options)


@fedling.command()
@_fleet
@click.option("--port", type=click.IntRange(1, 65535), help="Of the embedded broker.  [default: 1883]")
def broker(fleet: Path | None, port: int | None) -> None:
    """Run Mosquitto for a fleet, or else the embedded broker on 127.0.0.1."""
    import threading

    from ..coordinator import embedded_broker, run_broker

    if fleet and port:
        raise click.UsageError("A fleet's port is set by `fedling fleet init`.")
    if fleet:
        run_broker(fleet)
    with embedded_broker(port or 1883) as url:
        click.echo(f"Broker at {url}. Ctrl-C stops it.")
        threading.Event().wait()


@fedling.command()
def zoo() -> None:
    """List the ready-made models."""
    from ..models.zoo import ZOO

    for model in ZOO.values():
        click.echo(f"{model.name:<12} {model.summary}")
