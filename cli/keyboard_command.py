"""`fedling keyboard`."""

from pathlib import Path

import click


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
def keyboard(run: Path) -> None:
    """Type with a finished run's model suggesting three words."""
    from .keyboard import type_with

    type_with(run)
