"""The earlier checkpoints that a run keeps for rolling back: a few, and sparser the older they are."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

MAX_KEPT = 16


@dataclass(frozen=True)
class EarlierRounds:
    """A folder of past checkpoints, each named by its round."""

    path: Path

    def file(self, round: int) -> Path:
        return self.path / str(round)

    def kept(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.glob("*") if path.name.isdecimal())

    def add(self, checkpoint: Path, round: int) -> None:
        """Rounds from this one on are of a course that was rolled back, and go."""
        self.path.mkdir(exist_ok=True)
        kept = self.kept()
        staying = thinned([*(number for number in kept if number < round), round])
        for number in set(kept) - set(staying[:-1]):
            self.file(number).unlink()
        try:
            os.link(checkpoint, self.file(round))
        except OSError:  # as on a FAT drive
            with contextlib.suppress(OSError):
                shutil.copyfile(checkpoint, self.file(round))


def thinned(rounds: list[int]) -> list[int]:
    """Drops the round whose gap would be the smallest for its age."""
    while len(rounds) > MAX_KEPT:
        inner = range(1, len(rounds) - 1)
        del rounds[
            min(inner, key=lambda n: (rounds[n + 1] - rounds[n - 1]) / (rounds[-1] - rounds[n + 1] + 1))
        ]
    return rounds
