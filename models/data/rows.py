"""A file's values before they are fitted to a model, each still able to say where it came from."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .errors import DataError, fault


@dataclass(frozen=True)
class Field:
    """One array of an .npz file, or some columns of a table."""

    path: Path
    names: tuple[str, ...]
    values: np.ndarray
    texts: tuple[str, ...] | None = None  # for text: its distinct values, which `values` index
    lines: np.ndarray | None = None  # for a table: each row's line in the file

    @property
    def title(self) -> str:
        kind = "array" if self.lines is None else "column" if len(self.names) == 1 else "columns"
        return f"{kind} {', '.join(map(repr, self.names[:8]))}{', ...' if len(self.names) > 8 else ''}"

    def as_text(self) -> "Field":
        if self.texts is not None:
            return self
        distinct, codes = np.unique(self.values, return_inverse=True)
        return replace(
            self, values=codes.reshape(self.values.shape), texts=tuple(map(str, distinct.tolist()))
        )

    def fault(self, bad: np.ndarray, cause: str, fix: str, hint: str = "") -> DataError:
        """An error at the first value that `bad` marks."""
        index = tuple(map(int, np.unravel_index(int(bad.argmax()), self.values.shape)))
        value = self.values[index].item()
        if self.lines is None:
            at = f"row {index[0]}, {self.names[0]}[{', '.join(map(str, index))}]"
        else:
            at = f"row {self.lines[index[0]]}, column {self.names[index[1] if index[1:] else 0]!r}"
        found = value if self.texts is None else self.texts[value]
        return fault(self.path, cause, fix, at=at, found=found, hint=hint)

    def require(self, good: np.ndarray, cause: str, fix: str) -> None:
        if not good.all():
            raise self.fault(~good, cause, fix)


@dataclass(frozen=True)
class Rows:
    """A file's unconverted values: a field for each model input and output, all of one length."""

    x: tuple[Field, ...]
    y: tuple[Field, ...]
    weight: Field | None = None
    user: Field | None = None
    group: Field | None = None
