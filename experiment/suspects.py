"""A run's suspected devices on disk. The coordinator and the operator both change the file, in turns.

It is no part of the checkpoint, so that rolling a poisoned run back does not let its attackers in again.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from ..foundation import FedlingError, PathLike, did_you_mean, read_json, write_json
from .run_folder import RunFolder

FILE = "suspicion.json"


_Score = Annotated[float, Meta(ge=0, le=1)]


class Suspect(msgspec.Struct, frozen=True, kw_only=True):
    """A device's anomaly score, the evidence behind it, and whether it has been dropped."""

    score: _Score = 0.0  # its strongest evidence; at 1 it is dropped
    reason: str = ""
    evidence: dict[str, _Score] = {}  # by sign
    round: int = 0  # in which it was last judged
    dropped_in: int | None = None
    trusted: bool = False  # an operator has said never to drop it

    @property
    def standing(self) -> str:
        if self.dropped_in is not None:
            return "dropped"
        return "trusted" if self.trusted else "suspected" if self.score >= 1 else "watched"


class _Stored(msgspec.Struct):
    devices: dict[str, Suspect]


def read_suspects(run: PathLike) -> dict[str, Suspect]:
    """The most suspected first. A device that is not among them has a score of 0."""
    path = Path(run, FILE)
    devices = read_json(path, "suspicion", 1, _Stored).devices if path.exists() else {}
    return dict(
        sorted(devices.items(), key=lambda item: (item[1].dropped_in is None, -item[1].score, item[0]))
    )


@contextmanager
def changing_suspects(run: Path) -> Iterator[dict[str, Suspect]]:
    """What the block leaves in the dict is stored."""
    folder = os.open(run, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        before = read_suspects(run)
        yield (devices := dict(before))
        if devices != before:
            write_json(run / FILE, "suspicion", 1, _Stored(devices))
    finally:
        os.close(folder)


def readmit(run: PathLike, names: Sequence[str], *, trust: bool = False) -> None:
    """Clear these devices' scores. A running coordinator draws them again from its next round.

    With `trust` they are never dropped again.
    """
    RunFolder(Path(run)).check_has_rounds()
    with changing_suspects(Path(run)) as devices:
        for name in names:
            if name not in devices:
                hint = did_you_mean(name, devices) if devices else "No device is."
                raise FedlingError(f"{name!r} is not under suspicion in {run}. {hint}")
            devices[name] = Suspect(round=devices[name].round, trusted=trust)
