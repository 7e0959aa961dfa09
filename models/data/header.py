"""Finding a table's header row, its separator and its columns."""

import csv
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from ...foundation import did_you_mean
from .errors import fault
from .files import read_lines
from .spelling import name_key, parse_number, tidy

LABEL_NAMES = ("label", "y", "target", "class")
WEIGHT_NAME = "sample_weight"
_NEVER_FEATURES = ("", "unnamed: 0", name_key(WEIGHT_NAME))  # pandas writes its index under the first two
_SEARCHED_LINES = 100


@dataclass(frozen=True)
class Header:
    """A table's row of column names, with its place in the file and its separator."""

    path: Path
    separator: str
    line: int
    names: tuple[str, ...]  # empty for a column without a name, such as the index that pandas writes

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name_key(name), []).append(position)
        return positions

    def has(self, name: str) -> bool:
        return name_key(name) in self._positions

    def position(self, name: str) -> int:
        """Letter case matters only where it alone tells two columns apart."""
        at = f"row {self.line}"
        found = self._positions.get(name_key(name), [])
        if not found:
            hint = did_you_mean(name, filter(None, self.names))
            fix = "Add it to the header, or correct the name in [data]."
            raise fault(self.path, f"no column is called {name!r}", fix, at=at, hint=hint)
        if len(found) > 1:
            found = [position for position in found if self.names[position] == tidy(name)]
        if len(found) != 1:
            raise fault(self.path, f"several columns are called {name!r}", "Rename all but one.", at=at)
        return found[0]

    @property
    def listing(self) -> str:
        return f"The columns are: {', '.join(filter(None, self.names[:30]))}."

    def default_features(self, taken: Container[int]) -> list[str]:
        """The columns that could be a model's input, but for those at the `taken` positions."""
        left = (name for position, name in enumerate(self.names) if position not in taken)
        return [name for name in left if name_key(name) not in _NEVER_FEATURES]

    def default_label(self, features: Sequence[str]) -> str:
        """The one column with a usual name for a label. Beside `x`, a `y` is a coordinate if it can be."""
        taken = set(map(name_key, features))
        found = [name for name in LABEL_NAMES if self.has(name) and name not in taken]
        if "y" in found and self.has("x") and (len(found) > 1 or self.has("z")):
            found.remove("y")
        if len(found) != 1:
            raise fault(
                self.path,
                f"{' and '.join(map(repr, found))} could each be the label" if found else "no label column",
                'Name the column to predict in [data], as in label = "activity".',
                at=f"row {self.line}",
                hint=self.listing,
            )
        return self.names[self.position(found[0])]


def find_header(path: Path, expected: Sequence[str], *, growing: bool = False) -> Header | None:
    """The row near the top that has most of the `expected` names. None for an empty file."""
    keys = set(map(name_key, expected))
    best: tuple[tuple[int, int], Header] | None = None
    data_line = 0
    for number, line in enumerate(islice(read_lines(path, growing=growing), _SEARCHED_LINES), 1):
        splits = [(separator, _names(line, separator)) for separator in ",;\t|"]
        for separator, names in splits:
            known = len(keys.intersection(map(name_key, names)))
            score = (known, len(names))
            if names and (best is None or (score > best[0] and (known or not data_line))):
                best = score, Header(path, separator, number, names)
        if best and not data_line and _is_data(_names(line, best[1].separator), len(best[1].names)):
            data_line = 0 if best[1].line == number and best[0][0] else number
        if best and best[0][0] and data_line:
            break
    if best is None:
        return None
    header = best[1]
    if 0 < data_line <= header.line:
        raise fault(
            path,
            "numbers come before any header row",
            "Begin the file with a row of column names, separated by commas, semicolons or tabs.",
            at=f"row {data_line}",
        )
    return header


def _names(line: str, separator: str) -> tuple[str, ...]:
    try:
        names = [tidy(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return ()
    while names and not names[-1]:
        names.pop()
    if names:
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    return tuple(names)


def _is_data(cells: Sequence[str], width: int) -> bool:
    """Whether a row is as wide as the table and mostly numbers. A note such as `rate,50` is not."""
    numbers = [any(parse_number(cell, mark) is not None for mark in ".,") for cell in cells[:20]]
    return len(cells) >= max(width, 2) and (2 * sum(numbers) > len(numbers) or numbers[0])
