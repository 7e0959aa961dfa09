"""Reading .npz files. Nothing in them is ever unpickled."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from ..examples import Signature
from .errors import fault
from .files import MAX_FILE_BYTES, check_size, check_values, reading
from .header import WEIGHT_NAME
from .rows import Field, Rows
from .settings import Schema

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, TokenError)
_SAVE = "Write it with numpy.savez(path, x=inputs, y=labels)."


@dataclass(frozen=True)
class Archive:
    """An open .npz file, whose arrays are checked before they are loaded."""

    path: Path
    zip_file: zipfile.ZipFile

    @property
    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self.zip_file.namelist() if name.endswith(".npy")]

    def find(self, name: str) -> str | None:
        alike = [own for own in self.names if own.lower() == name.lower()]
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def numbered(self, letter: str) -> list[str]:
        """`x` alone, or `x0`, `x1` and so on."""
        names: list[str] = []
        while name := self.find(f"{letter}{len(names)}"):
            names.append(name)
        return [letter] if self.find(letter) else names

    def fields(self, letter: str, model_names: Sequence[str]) -> tuple[Field, ...]:
        """An array for each of the model's inputs (`x`) or outputs (`y`)."""
        usual = [f"{letter}{index}" for index in range(len(model_names))]
        choices = [[letter], model_names, usual] if len(usual) == 1 else [model_names, usual]
        names = next((names for names in choices if all(map(self.find, names))), None)
        return tuple(map(self.field, names or (usual if len(usual) > 1 else [letter])))

    def shape(self, name: str) -> tuple[int, ...]:
        """From the array's header alone. An array that is unusable or too large is refused."""
        with self._open(name) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.kind not in "biufUS" or not shape:
            cause = "does not hold rows of real numbers or text"
            if dtype.hasobject:
                cause = "holds Python objects, which are never loaded"
            fix = "Save rows of equal length, converted with .astype('float32') or .astype(str)."
            raise fault(self.path, cause, fix, at=f"array {name!r}")
        values = prod(max(size, 1) for size in shape)
        check_values(self.path, values)
        check_size(self.path, values * dtype.itemsize, MAX_FILE_BYTES)
        return shape

    def field(self, name: str) -> Field:
        self.shape(name)  # before memory is set aside for it
        with self._open(name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8")
        field = Field(self.path, (name,), array)
        return field.as_text() if array.dtype.kind == "U" else field

    def _open(self, name: str) -> IO[bytes]:
        own = self.find(name)
        if own is None:
            hint = f"It holds: {', '.join(self.names[:20]) or 'nothing'}."
            fix = f"Save one under that name, as in numpy.savez(path, {name}=...)."
            raise fault(self.path, f"no array is called {name!r}", fix, hint=hint)
        return self.zip_file.open(f"{own}.npy")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with reading(path), path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as zip_file:
                check_size(path, sum(member.file_size for member in zip_file.infolist()), MAX_FILE_BYTES)
                yield Archive(path, zip_file)
        except (*_DAMAGE, OSError):
            raise fault(path, "empty, damaged or not an .npz file", _SAVE) from None


def read_arrays(path: Path, schema: Schema, signature: Signature) -> Rows | None:
    """None for a file whose arrays have no rows."""
    with open_archive(path) as archive:
        x = archive.fields("x", [spec.name for spec in signature.inputs])
        y = archive.fields("y", [spec.name for spec in signature.targets])
        weight = archive.field(WEIGHT_NAME) if archive.find(WEIGHT_NAME) else None
        user = archive.field(schema.user) if schema.user and archive.find(schema.user) else None
        group = archive.field(schema.group) if schema.group else None
    rows = len(x[0].values)
    for field in filter(None, (*x, *y, weight, user, group)):
        if len(field.values) != rows:
            cause = f"has {len(field.values)} rows, but {x[0].title} has {rows}"
            raise fault(path, cause, "Give every array one row per example.", at=field.title)
    return Rows(x, y, weight, user, group) if rows else None
