"""One row a device, from what the coordinator saw of it, the history and the list of suspects."""

import heapq
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from ..live import MAX_DEVICE_ROWS, DeviceRow
from ..run_folder import RoundRecord
from ..suspects import Suspect


class DeviceTableRow(msgspec.Struct, array_like=True, gc=False):
    """One device in the dashboard's table. The page takes the fields in this order."""

    name: str
    state: str = ""
    hardware: str = ""
    up_bytes: int | None = None
    down_bytes: int | None = None
    last_round: int | None = None
    refusals: int = 0
    last_refusal: str = ""
    clipped: int = 0
    suspicion: float = 0.0
    suspected_of: str = ""


def device_table(
    seen: Iterable[DeviceRow], history: Sequence[RoundRecord], suspects: Mapping[str, Suspect], *, live: bool
) -> list[DeviceTableRow]:
    """The most troubled first. Unless the run is `live`, nobody knows who is online."""
    rows = {device.name: DeviceTableRow(*msgspec.structs.astuple(device)) for device in seen}
    for row in () if live else rows.values():
        row.state = "revoked" if row.state == "revoked" else ""

    def row_of(name: str) -> DeviceTableRow:
        return rows.get(name) or rows.setdefault(name, DeviceTableRow(name))

    for record in history:
        for name, why in record.refused.items():
            row = row_of(name)
            row.refusals, row.last_refusal = row.refusals + 1, f"Round {record.round}: {why}"
        for name in record.clipped:
            row_of(name).clipped += 1
    for name, suspect in suspects.items():
        row = row_of(name)
        row.suspicion = round(suspect.score, 2)
        if row.suspicion and suspect.reason:
            row.suspected_of = f"{suspect.standing.capitalize()}: {suspect.reason}"
        if suspect.standing == "dropped" and row.state != "revoked":
            row.state = "dropped"
    return heapq.nsmallest(MAX_DEVICE_ROWS, rows.values(), lambda row: (-row.suspicion, -row.refusals))
