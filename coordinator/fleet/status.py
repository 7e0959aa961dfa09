"""Who of a fleet is online, from a roll call."""

import datetime

import msgspec

from ...foundation import PathLike
from ...protocol import MqttDriver
from ...protocol.identity import OPERATOR, STAFF_MARK
from ...protocol.refusal_log import printable
from ...protocol.roll_call import Caller
from .folder import Fleet


class DeviceStatus(msgspec.Struct, frozen=True):
    """One device's row in `fedling fleet status`."""

    name: str
    state: str  # online, offline or revoked
    expires: datetime.date | None
    activity: str = ""
    hardware: str = ""
    version: str = ""
    up_bytes: int | None = None  # since its agent started
    down_bytes: int | None = None
    last_error: str = ""


def fleet_status(fleet: PathLike, wait_s: float = 3.0) -> list[DeviceStatus]:
    """A device that does not answer within `wait_s` is offline. No coordinator need be running."""
    opened = Fleet.open(fleet)
    members, revoked, identity = opened.registry().members, opened.revocations()(), opened.identity(OPERATOR)
    devices = {name for name in (*members, *revoked) if not name.startswith(STAFF_MARK)}
    caller = Caller(identity, devices - revoked, revoked, wait_s)
    MqttDriver(identity.broker, [caller]).run()

    def status(name: str) -> DeviceStatus:
        expires = members[name].expires if name in members else None
        if (report := caller.reports.get(name)) is None:
            return DeviceStatus(name, "revoked" if name in revoked else "offline", expires)
        activity, hardware, version, error = map(
            printable, (report.activity, report.hardware, report.version, report.last_error)
        )
        return DeviceStatus(
            name, "online", expires, activity, hardware, version, report.up_bytes, report.down_bytes, error
        )

    return [status(name) for name in sorted(devices | caller.reports.keys())]
