"""Who is enrolled and who is revoked. They are two files, since two machines may keep them."""

import datetime
import logging
from pathlib import Path

import msgspec

from ...foundation import FedlingError, read_json, write_json
from ...protocol.floor import Floor

log = logging.getLogger(__name__)


class Enrolment(msgspec.Struct):
    """What the fleet has issued to one name."""

    serial: int  # of its latest card
    expires: datetime.date | None  # its latest certificate, if this fleet issued one
    certificates: list[str]  # the serial numbers of all of them
    floor: Floor = Floor()  # which a renewed identity keeps


class Registry(msgspec.Struct):
    """Every name that the fleet has enrolled, as stored in `registry.json`."""

    members: dict[str, Enrolment]

    @classmethod
    def load(cls, fleet: Path) -> "Registry":
        return read_json(fleet / "registry.json", "registry", 1, cls)

    def save(self, fleet: Path) -> None:
        write_json(fleet / "registry.json", "registry", 1, self)


class _Revoked(msgspec.Struct):
    names: list[str]


class Revocations:
    """The revoked names in `revoked.json`. Call it to get them as they stand on disk at that moment."""

    def __init__(self, fleet: Path) -> None:
        self._path = fleet / "revoked.json"
        self._stamp: tuple[int, ...] | None = None
        self._names = frozenset[str]()

    def __call__(self) -> frozenset[str]:
        try:
            status = self._path.stat()
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
        except OSError:
            stamp = ()
        if stamp != self._stamp:
            is_first, self._stamp = self._stamp is None, stamp
            try:
                self._names = frozenset(read_json(self._path, "revocations", 1, _Revoked).names)
            except FedlingError as error:
                if is_first:
                    raise
                log.warning("%s Keeping the revocations as they were.", error)
        return self._names

    def save(self, names: frozenset[str]) -> None:
        write_json(self._path, "revocations", 1, _Revoked(sorted(names)))
