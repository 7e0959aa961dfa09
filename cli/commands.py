"""The `fedling` group, and the commands that train a model. The others have files of their own."""

import itertools
import logging
from pathlib import Path
from typing import Any

import click

from . import logs
from .audit import audit
from .bench import bench
from .fleet import fleet
from .keyboard_command import keyboard
from .ledger import ledger
from .monitoring import dashboard, report
from .options import FILE, FOLDER, cores_option, json_option, print_json, task_argument
from .peer import peer
from .running import RunDisplay, shown
from .service import service
from .suspects import readmit, suspects

_PATH = click.Path(path_type=Path)
_out = click.option(
    "--out",
    type=FOLDER,
    required=True,
    metavar="RUN",
    help="The run's folder. If it holds an unfinished run, that resumes.",
)
_broker = click.option(
    "--broker", metavar="URL", help="Without enrolment, on this machine: mqtt://127.0.0.1:1883."
)
_fleet = click.option(
    "--fleet", type=FOLDER, metavar="DIR", help="The folder that `fedling fleet init` made."
)
_identity = click.option("--identity", type=FILE, help="The file that `fedling fleet enroll` wrote.")
_once = click.option(
    "--once", is_flag=True, help="Exit when the run finishes, instead of waiting for the next."
)
_wait = click.option("--wait", is_flag=True, help="Keep trying if the broker is not up yet.")


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True}
)
@click.version_option(package_name="fedling")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar="FEDLING_LOG_FORMAT",
    show_envvar=True,
    help="Of standard error. json is one object a line.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    envvar="FEDLING_LOG_LEVEL",
    show_envvar=True,
)
def fedling(log_format: str, log_level: str) -> None:
    """Federated learning for small devices: Keras in, TFLite on the device, tiny updates over MQTT."""
    logs.set_up(log_format, log_level)


for command in (audit, bench, dashboard, fleet, keyboard, ledger, peer, readmit, report, service, suspects):
    fedling.add_command(command)


@fedling.command()
@click.argument("name", type=click.Choice(["keyboard", "activity"]), default="keyboard")
@click.option("--out", type=FOLDER, metavar="RUN", help="The run's folder.  [default: a new one in runs/]")
@click.option("--rounds", type=click.IntRange(min=1), help="Fewer for a quick look, more for a better model.")
@shown
def demo(name: str, out: Path | None, rounds: int | None, showing: RunDisplay) -> None:
    """Run a broker, a coordinator and devices on this machine."""
    from ..firmware_sim import demo_task, run_locally
    from .keyboard import show_demo_keyboard

    candidates = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    out = out or next(path for path in candidates if not (path / "summary.json").exists())
    task = demo_task(name, out, rounds)
    summary = run_locally(task, out, on_round=showing.begin(task, out))
    showing.end(summary, out)
    if name == "keyboard" and not showing.as_json:
        show_demo_keyboard(task, summary, out)


@fedling.command()
@click.argument("folder", type=FOLDER, metavar="DIR")
@click.option(
    "--template",
    type=click.Choice(["table", "keyboard"]),
    default="table",
    help="A classifier of sensor readings, or next-word prediction with secure aggregation.",
)
def init(folder: Path, template: str) -> None:
    """Write a commented task that runs as it is."""
    from ..experiment.starters.starter import init, next_steps

    click.echo(next_steps(init(folder, template), template))


@fedling.command()
@task_argument
@click.option("--out", type=FILE, required=True, help="The file to write.")
@json_option
def export(task: Path, out: Path, as_json: bool) -> None:
    """Build a task's bundle and check it against Keras."""
    from ..experiment import export
    from ..foundation import byte_size

    bundle = export(task, out).bundle
    bundle_bytes = len(bundle.to_bytes())
    if as_json:
        return print_json({"file": out, "parameters": bundle.parameters, "bundle_bytes": bundle_bytes})
    click.echo(
        f"Wrote {out}: {bundle.parameters:,} parameters, and graphs of {byte_size(bundle_bytes)} "
        "whose gradients match Keras's."
    )


@fedling.command()
@task_argument
@_out
@click.option("--broker", metavar="URL", help="Run in real time, through this broker on loopback.")
@cores_option
@click.option("--scheduler", metavar="ADDRESS", help="Do that work on this Dask cluster instead.")
@shown
def simulate(
    task: Path, out: Path, broker: str | None, cores: int | None, scheduler: str | None, showing: RunDisplay
) -> None:
    """Run a task on virtual devices, in memory."""
    from ..experiment import load_task
    from ..firmware_sim import run_locally, simulate

    logging.getLogger("fedling.edge_client").setLevel(logging.CRITICAL)  # the coordinator reports for them
    if broker and (cores or scheduler):
        raise click.UsageError("--cores and --scheduler are for a simulation in memory.")
    loaded = load_task(task)
    on_round = showing.begin(loaded, out)
    if broker:
        summary = run_locally(loaded, out, broker=broker, on_round=on_round)
    else:
        summary = simulate(loaded, out, on_round=on_round, cores=cores, scheduler=scheduler)
    showing.end(summary, out, modelled=loaded.simulation.is_modelled)


@fedling.command()
@task_argument
@_out
@_fleet
@_broker
@click.option("--bundle", type=FILE, help="The task's exported bundle. Serving it needs no TensorFlow.")
@click.option("--stay", is_flag=True, help="After the run, keep handing its model to devices that come.")
@_wait
@shown
def serve(task: Path, out: Path, showing: RunDisplay, **options: Any) -> None:
    """Run a task on real devices."""
    from ..coordinator import serve
    from ..experiment import load_task

    loaded = load_task(task)
    on_round = showing.begin(loaded, out)
    serve(loaded, out, on_round=on_round, on_finish=lambda summary: showing.end(summary, out), **options)


@fedling.command()
@task_argument
@click.argument("run", type=FOLDER)
@json_option
def finish(task: Path, run: Path, as_json: bool) -> None:
    """Write the Keras and TFLite files for a run's last round."""
    from ..experiment import finish
    from .display import show_summary

    summary = finish(task, run)
    if as_json:
        return print_json(summary)
    show_summary(summary, run)


@fedling.command()
@click.argument("run", type=FOLDER)
@click.argument("round", type=int, required=False)
@json_option
def rollback(run: Path, round: int | None, as_json: bool) -> None:
    """Take a stopped run back to an earlier round. Without ROUND, list the rounds that it has kept."""
    from ..experiment import RunFolder

    folder = RunFolder(run)
    if round is None:
        folder.check_has_rounds()
        text = f"Kept rounds: {', '.join(map(str, folder.earlier.kept()))}."
    else:
        folder.roll_back(round)
        text = f"{run} is back at round {round}. `fedling serve` hands that model out, and trains on from it."
    if as_json:
        return print_json({"kept": folder.earlier.kept(), "back_at": round})
    click.echo(text)


@fedling.command()
@click.option(
    "--data", type=_PATH, required=True, help="This device's file or folder. It is re-read as it grows."
)
@click.option("--state", type=FOLDER, required=True, help="Where the device keeps its model.")
@_identity
@_broker
@click.option("--name", help="This device's name, with --broker.")
@click.option(
    "--require",
    default="charging,cool",
    metavar="LIST",
    help="Train only while these hold: charging, cool, idle, unmetered. Or 'nothing'.",
)
@click.option("--max-celsius", type=click.FloatRange(20, 150), default=75.0, help="What is still cool.")
@_once
@_wait
@click.option(
    "--allow", type=FILE, multiple=True, metavar="FILE.py", help="Do the client work that it defines."
)
@click.option("--with-parent", is_flag=True, hidden=True)
def device(require: str, max_celsius: float, with_parent: bool, **options: Any) -> None:
    """Be a device: train on local data for the fleet's coordinator."""
    from ..edge_client import Policy, run_device
    from ..edge_client.policy import conditions_in
    from ..foundation import end_with_parent

    if with_parent:
        end_with_parent()
    run_device(policy=Policy(conditions_in(require), max_celsius), **options)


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
    """Run an MQTT broker. It is Mosquitto for a fleet, or else the embedded one on 127.0.0.1."""
    import threading

    from ..coordinator import embedded_broker, run_broker

    if fleet and port:
        raise click.UsageError("A fleet's port is set by `fedling fleet init`.")
    if fleet:
        return run_broker(fleet)
    with embedded_broker(port or 1883) as url:
        click.echo(f"Broker at {url}. Ctrl-C stops it.")
        threading.Event().wait()


@fedling.command()
@json_option
def zoo(as_json: bool) -> None:
    """List the ready-made models."""
    from ..models.zoo import ZOO

    if as_json:
        return print_json([{"name": model.name, "summary": model.summary} for model in ZOO.values()])
    for model in ZOO.values():
        click.echo(f"{model.name:<12} {model.summary}")
