"""`fedling fleet`: setting up and looking after a real fleet."""

import functools
import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .options import FILE, FOLDER, json_option, print_json

_TEXT = click.File(encoding="utf-8-sig", errors="replace")
_folder = click.argument("folder", type=FOLDER, metavar="DIR")
_key = click.option("--key", type=FILE, help="The enrolment key.  [default: DIR/enrolment.key]")
_days = click.option(
    "--days", type=click.IntRange(1, 36_500), default=1825, help="How long certificates last."
)
_out = click.option("--out", type=FOLDER, help="For the identity files.  [default: DIR/identities]")


def _login(command: Callable[..., None]) -> Callable[..., None]:
    """The options of a login to an existing broker, passed on as one."""

    @click.option("--username", help="For an existing broker.")
    @click.option(
        "--password-file", type=_TEXT, help="Holds the password on its first line. '-' is standard input."
    )
    @click.option("--certificate", type=_TEXT, help="A client certificate for an existing broker, as PEM.")
    @click.option("--private-key", type=_TEXT, help="That certificate's key, as PEM.")
    @functools.wraps(command)
    def with_login(
        username: str | None, password_file: Any, certificate: Any, private_key: Any, **others: Any
    ) -> None:
        from ..protocol import Login

        if bool(certificate) != bool(private_key) or (password_file and not username):
            raise click.UsageError(
                "--certificate goes with --private-key, and --password-file with --username."
            )
        pem = [file and file.read(2**20) for file in (certificate, private_key)]
        password = password_file and password_file.readline(2**16).rstrip("\n")
        command(login=Login(pem[0], pem[1], username, password), **others)

    return with_login


def _floor(command: Callable[..., None]) -> Callable[..., None]:
    """The options of a device's privacy floor, passed on as one."""

    @click.option(
        "--require-secure-aggregation",
        "secure_aggregation",
        is_flag=True,
        help="The devices decline any round without it.",
    )
    @click.option(
        "--min-summed",
        type=click.IntRange(3, 50),
        help="And any secure sum of fewer devices than this.  [default: 5]",
    )
    @click.option(
        "--require-epsilon",
        "epsilon",
        type=click.FloatRange(0, 100, min_open=True),
        help="The most that each spends in its life, by noise that it adds itself.",
    )
    @click.option(
        "--require-delta",
        "delta",
        type=click.FloatRange(1e-12, 0.1),
        help="Of that guarantee.  [default: 1e-06]",
    )
    @functools.wraps(command)
    def with_floor(**options: Any) -> None:
        from ..protocol import Floor

        given = {key: value for key in Floor.__struct_fields__ if (value := options.pop(key))}
        if ("min_summed" in given and "secure_aggregation" not in given) or (
            "delta" in given and "epsilon" not in given
        ):
            raise click.UsageError(
                "--min-summed goes with --require-secure-aggregation, "
                "and --require-delta with --require-epsilon."
            )
        command(floor=Floor(**given), **options)

    return with_floor


def _host_in_url(_context: click.Context, _option: click.Parameter, host: str | None) -> str | None:
    """Checked here, since the broker's certificate names it and so it cannot be changed later."""
    if host is None:
        return None
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if re.fullmatch(r"[\w.-]+", host, re.ASCII):
            return host
        raise click.BadParameter(
            "give a name in ASCII or an address alone, as in hub.local. The port is --port."
        ) from None
    if address.is_unspecified:
        raise click.BadParameter(f"no device can connect to {host}. Give this machine's name or address.")
    return f"[{host}]" if address.version == 6 else host


@click.group()
def fleet() -> None:
    """Enrol, revoke and watch real devices."""


@fleet.command()
@_folder
@click.option(
    "--host",
    callback=_host_in_url,
    help="The name or address by which devices reach the fleet's own broker.  [default: 127.0.0.1]",
)
@click.option("--port", type=click.IntRange(1, 65535), help="Of that broker.  [default: 8883]")
@click.option(
    "--listen", metavar="ADDRESS", help="Where it listens.  [default: everywhere, unless --host is loopback]"
)
@click.option("--broker", metavar="URL", help="Use an existing broker: mqtts://, wss://, mqtt:// or ws://.")
@click.option("--authority", type=_TEXT, help="The certificate that vouches for it.  [default: the system's]")
@click.option("--prefix", help="Of the fleet's topics.  [default: fedling]")
@click.option("--keepalive", type=click.IntRange(1, 65535), default=120, metavar="SECONDS")
@_login
@_key
@_days
def init(
    folder: Path,
    host: str | None,
    port: int | None,
    listen: str | None,
    broker: str | None,
    authority: Any,
    prefix: str | None,
    keepalive: int,
    login: Any,
    key: Path | None,
    days: int,
) -> None:
    """Make a fleet. That is its keys, its certificate authority and its broker's configuration."""
    import msgspec

    from ..coordinator import Fleet
    from ..protocol import Broker

    if (broker and (host or port or listen)) or (authority and not broker):
        raise click.UsageError(
            "--host, --port and --listen are for the fleet's own broker; --authority is for --broker."
        )
    address = Broker.parse(broker or f"mqtts://{host or '127.0.0.1'}:{port or 8883}", prefix)
    address = msgspec.structs.replace(
        address, keepalive_s=keepalive, authority=authority and authority.read(2**20), login=login
    )
    Fleet.create(folder, address, existing_broker=bool(broker), listen=listen, key=key, days=days)
    click.echo(f"Made the fleet in {folder}, for the broker at {address}.")
    if address.is_local and not broker:
        click.echo("Only this machine can reach that address. For other devices, make a fleet with --host.")
    click.echo(f"{key or folder / 'enrolment.key'} can enrol devices. Keep it safe; no service needs it.")


@fleet.command()
@_folder
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--count", type=click.IntRange(1, 1_000_000), help="Enrol this many, as NAME-1, NAME-2 and so on."
)
@click.option("--workers", type=click.IntRange(1, 64), help="Enrol this many more aggregation workers.")
@_floor
@_out
@_login
@_key
@_days
def enroll(
    folder: Path, names: tuple[str, ...], count: int | None, workers: int | None, **options: Any
) -> None:
    """Write an identity file for each new device."""
    from ..coordinator import Fleet

    if (count and len(names) != 1) or not (names or workers):
        raise click.UsageError("Give the devices' names, or one name and --count, or --workers.")
    opened = Fleet.open(folder)
    new = opened.numbered(f"{names[0]}-", count) if count else list(names)
    _show_files(opened.enroll(new + opened.numbered("@worker-", workers or 0), **options))


@fleet.command()
@_folder
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everyone", is_flag=True, help="Every device and worker that is not revoked.")
@_out
@_login
@_key
@_days
def renew(folder: Path, names: tuple[str, ...], everyone: bool, **options: Any) -> None:
    """Issue new identity files. With no name, renew the broker and the coordinator."""
    from ..coordinator import Fleet

    opened = Fleet.open(folder)
    chosen = [*names, *(opened.enrolled() if everyone else ())]
    if everyone and not chosen:
        raise click.UsageError(f"{folder} has no device or worker to renew.")
    _show_files(opened.renew(chosen, **options))


def _show_files(files: list[Path]) -> None:
    listed = ", ".join(map(str, files)) if len(files) <= 3 else f"{files[0]} and {len(files) - 1:,} more"
    click.echo(f"Wrote {listed}. Each holds secret keys, and belongs on one machine.")


@fleet.command()
@_folder
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--unlisted", is_flag=True, help="Allow names that another copy of the folder enrolled.")
@_key
def revoke(folder: Path, names: tuple[str, ...], unlisted: bool, key: Path | None) -> None:
    """Bar devices at once, and for good. Run it where the broker and the coordinator run."""
    from ..coordinator import Fleet

    Fleet.open(folder).revoke(names, key=key, unlisted=unlisted)
    click.echo(f"Revoked {', '.join(names)}.")


@fleet.command()
@_folder
@click.option("--wait", "wait_s", type=click.FloatRange(0, 3600), default=3.0, metavar="SECONDS")
@json_option
def status(folder: Path, wait_s: float, as_json: bool) -> None:
    """Show who is online. Each has its hardware, version, bytes and last error."""
    from ..coordinator import Fleet, fleet_status

    devices = fleet_status(folder, wait_s)
    if as_json:
        return print_json(devices)
    from .fleet_table import show_fleet

    show_fleet(devices, Fleet.open(folder).expiring())
