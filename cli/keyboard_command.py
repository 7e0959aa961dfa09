"""`fedling keyboard`."""

import os
import stat
import sys
from pathlib import Path
from typing import Any

import click

from .options import FILE


@click.command()
@click.argument("run", type=click.Path(path_type=Path), required=False)
@click.option("--port", type=click.IntRange(0, 65535), help="Of the page, on 127.0.0.1.  [default: any]")
@click.option(
    "--state",
    type=click.Path(path_type=Path, file_okay=False),
    help="Where typed text is kept.  [default: ~/.local/state/fedling/keyboard]",
)
@click.option(
    "--task",
    type=click.Path(path_type=Path),
    help="The run's task, for a practice fleet.  [default: task.toml in or beside RUN]",
)
@click.option("--identity", type=FILE, help="Join the fleet that wrote this file. RUN is then optional.")
@click.option("--broker", metavar="URL", help="Join a run without enrolment, on this machine.")
@click.option("--name", help="This device's name, with --broker.")
@click.option(
    "--require",
    metavar="LIST",
    help="In a fleet, train only while these hold, as for `fedling device`.  [default: charging,cool]",
)
def keyboard(run: Path | None, require: str | None, **options: Any) -> None:
    """Serve a keyboard page that suggests words and can join a live run.

    Given only RUN and a pipe or a file as its input, it prints three words for each line instead.
    """
    from .keyboard import serve_keyboard, suggest_for_lines

    given = {name: value for name, value in options.items() if value is not None}
    if run and not given and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
        suggest_for_lines(run)
    else:
        serve_keyboard(run, require, given)
