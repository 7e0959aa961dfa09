"""`fedling dashboard` and `fedling report`: looking at runs, going on or finished."""

import os
import re
from pathlib import Path

import click

from .options import FILE, FOLDER, json_option, print_json
from .running import DASHBOARD_PORT

_runs = click.argument("runs", nargs=-1, required=True, type=FOLDER, metavar="RUN...")
_SECRET = "FEDLING_DASHBOARD_SECRET"


@click.command()
@_runs
@click.option("--port", type=click.IntRange(0, 65535), default=DASHBOARD_PORT, help="0 is any free one.")
@click.option(
    "--host",
    default="127.0.0.1",
    help=f"Beyond loopback the address holds a secret: {_SECRET}, or else a new one.",
)
@click.option("--wait", is_flag=True, help="Allow a run that has not begun yet.")
def dashboard(runs: tuple[Path, ...], port: int, host: str, wait: bool) -> None:
    """Watch runs in a browser, live and side by side. Prometheus can scrape /metrics."""
    import secrets
    import threading

    from ..experiment.monitoring import dashboard
    from ..foundation import FedlingError
    from ..foundation.local_site import is_loopback

    secret = os.environ.get(_SECRET) or ("" if is_loopback(host) else secrets.token_urlsafe(16))
    if secret and not re.fullmatch(r"[A-Za-z0-9_-]{16,200}", secret):
        raise FedlingError(f"{_SECRET} must be 16 to 200 letters, digits, '-' and '_'.")
    with dashboard(runs, port, host=host, secret=secret, wait=wait) as url:
        click.echo(f"Dashboard at {url}\nCtrl-C stops it.")
        threading.Event().wait()


@click.command()
@_runs
@click.option("--html", type=FILE, help="Also write the dashboard's view of them as this one file.")
@click.option("--tensorboard", is_flag=True, help="Also write each run's scalars into RUN/tensorboard.")
@json_option
def report(runs: tuple[Path, ...], html: Path | None, tensorboard: bool, as_json: bool) -> None:
    """Say how runs stand, side by side."""
    from ..experiment.monitoring import export_scalars, open_runs, render_page
    from ..foundation import FedlingError, write_atomically
    from .display import show_runs

    if html and html.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"{html} does not end in .html", param_hint="--html")
    views = open_runs(runs)
    statuses = [view.status() for view in views]
    for view, status in zip(views, statuses, strict=True):
        if status.unreadable:
            raise FedlingError(f"In {view.path}: {' '.join(status.unreadable)}")
    written = [export_scalars(view.path) for view in views if tensorboard]
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(html, render_page(views).encode())
        written.append(html)
    if as_json:
        print_json(statuses)
        return
    show_runs(statuses)
    if written:
        click.echo(f"\nWrote {', '.join(map(str, written))}.")
