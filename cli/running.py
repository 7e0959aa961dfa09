"""What `demo`, `simulate` and `serve` share: showing a run as it goes, and its result."""

import contextlib
import functools
import logging
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import logs
from .options import json_option, print_json

if TYPE_CHECKING:
    from ..experiment import RoundRecord, Summary, Task

log = logging.getLogger(__name__)

DASHBOARD_PORT = 8642


@dataclass
class RunDisplay:
    """Shows a run as it goes (progress bar, dashboard, TensorBoard), and then its summary."""

    as_json: bool
    dashboard: bool
    tensorboard: bool
    _whole_command: contextlib.ExitStack
    _while_training: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _among_parties: bool = False

    def begin(self, task: "Task", run: Path) -> "Callable[[RoundRecord], None]":
        """Returns the run's `on_round`."""
        from ..experiment.monitoring import following_scalars
        from .display import console, progress

        self._among_parties = task.topology.kind in ("vertical", "transfer")
        stack = self._whole_command.enter_context(self._while_training)
        followers: list[Callable[[RoundRecord], object]] = []
        if self.tensorboard:
            followers.append(stack.enter_context(following_scalars(run)))
        if self.dashboard:
            log.info("Dashboard at %s", self._serve_dashboard(run))
        elif console.is_terminal:
            log.info("To watch it: %s", shlex.join(["fedling", "dashboard", "--wait", str(run)]))
        if self.as_json:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        followers.append(_log_round if logs.is_structured() else stack.enter_context(progress(task)))

        def on_round(record: "RoundRecord") -> None:
            for follow in followers:
                follow(record)

        return on_round

    def end(self, summary: "Summary", run: Path, *, modelled: bool = False) -> None:
        from .display import show_party, show_summary

        self._while_training.close()
        if logs.is_structured():
            fields = {"event": "finished", "run": str(run), "rounds": summary.rounds}
            log.info("The run has finished.", extra={"fields": fields})
        if self.as_json:
            print_json(summary)
        elif self._among_parties:
            show_party(summary, run)
        else:
            show_summary(summary, run, modelled=modelled)

    def _serve_dashboard(self, run: Path) -> str:
        from ..experiment.monitoring import dashboard
        from ..foundation import FedlingError

        with contextlib.suppress(FedlingError):  # another run has the usual port
            return self._whole_command.enter_context(dashboard([run], DASHBOARD_PORT, wait=True))
        return self._whole_command.enter_context(dashboard([run], wait=True))


def shown(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options for watching a run, and passes them on as `showing`."""

    @click.option("--dashboard", is_flag=True, help="Serve the dashboard on loopback while it runs.")
    @click.option("--tensorboard", is_flag=True, help="Write scalars into RUN/tensorboard as it goes.")
    @json_option
    @functools.wraps(command)
    def with_showing(as_json: bool, dashboard: bool, tensorboard: bool, **others: Any) -> None:
        with contextlib.ExitStack() as stack:
            command(showing=RunDisplay(as_json, dashboard, tensorboard, stack), **others)

    return with_showing


def _log_round(record: "RoundRecord") -> None:
    from ..experiment.monitoring.curves import scalars

    fields: dict[str, Any] = {"event": "round", "round": record.round, "elapsed_s": record.elapsed_s}
    for name, value in scalars(record):
        group, _, key = name.partition("/")
        fields.setdefault(group, {})[key] = value
    log.info("Round %d has finished.", record.round, extra={"fields": fields})
