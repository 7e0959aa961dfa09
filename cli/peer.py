"""`fedling peer`."""

import importlib.util
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import FILE, FOLDER, print_json, task_argument
from .running import RunDisplay, shown

if TYPE_CHECKING:
    from ..experiment import RoundRecord, Task

log = logging.getLogger(__name__)


@click.command()
@task_argument
@click.option(
    "--out", type=FOLDER, required=True, metavar="RUN", help="This peer's own folder. It resumes from it."
)
@click.option("--identity", type=FILE, help="The file that `fedling fleet enroll` wrote.")
@click.option("--name", help="This peer's name, with --broker on this machine.")
@click.option(
    "--broker", "brokers", multiple=True, metavar="URL", help="A broker. In gossip, give as many as you like."
)
@click.option(
    "--mirror", "mirrors", multiple=True, metavar="URL", help="Gossip: a copy of the fleet's own broker."
)
@click.option(
    "--data", type=click.Path(path_type=Path), help="Its file or folder.  [default: its part of the task's]"
)
@click.option(
    "--fleet", type=FOLDER, metavar="DIR", help="Gossip: heed its revocations. Parties: be the enrolled host."
)
@click.option(
    "--bundle", type=FILE, help="Gossip: the task's exported bundle, so that it needs no TensorFlow."
)
@click.option("--require", metavar="LIST", help="Gossip: as for `fedling device`.  [default: charging,cool]")
@click.option("--wait", is_flag=True, help="Keep trying if no broker is up yet.")
@shown
def peer(task: Path, out: Path, showing: RunDisplay, brokers: tuple[str, ...], **options: Any) -> None:
    """Be a gossip peer, or a party to vertical or transfer learning."""
    from ..experiment import load_task

    loaded = load_task(task)
    if loaded.topology.kind not in ("vertical", "transfer"):
        _gossip(loaded, out, showing, brokers, **options)
        return
    for_gossip = [options.pop(key) for key in ("mirrors", "bundle", "require")]
    if any(for_gossip) or len(brokers) > 1:
        raise click.UsageError("--mirror, --bundle, --require and a second --broker are for gossip.")
    from ..parties import run_party

    on_round = showing.begin(loaded, out)
    showing.end(run_party(loaded, out, broker=next(iter(brokers), None), on_round=on_round, **options), out)


def _gossip(
    task: "Task",
    out: Path,
    showing: RunDisplay,
    brokers: tuple[str, ...],
    fleet: Path | None,
    require: str | None,
    **options: Any,
) -> None:
    from ..edge_client.gossip import run_peer
    from ..edge_client.policy import Policy, conditions_in

    if fleet:
        from ..coordinator.fleet.registry import Revocations

        options["revoked"] = revoked = Revocations(fleet)
        revoked()  # a missing or damaged list stops it here
    options["policy"] = Policy(conditions_in(require))
    if importlib.util.find_spec("rich") or showing.dashboard or showing.tensorboard:
        showing.end(run_peer(task, out, brokers=brokers, on_round=showing.begin(task, out), **options), out)
        return
    summary = run_peer(task, out, brokers=brokers, on_round=_say, **options)  # on a device's install
    done = f"Finished round {summary.rounds}. The model is {out / 'model.tflite'}."
    print_json(summary) if showing.as_json else click.echo(done)


def _say(record: "RoundRecord") -> None:
    metrics = "".join(f"  {name} {value:.4g}" for name, value in record.metrics.items() if value is not None)
    log.info("round %d  %d of %d neighbours%s", record.round, record.updates, record.invited, metrics)
