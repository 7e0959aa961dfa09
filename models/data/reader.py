"""From a file or folder to the examples that a model takes."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from ..examples import Examples, InputSpec, Signature, TargetSpec, concatenate
from .arrays import read_arrays
from .errors import DataError, fault
from .files import check_values, data_files, kind_of
from .fitting import fit_input, fit_target, fit_weight
from .rows import Field, Rows
from .settings import Schema
from .table import read_table
from .text import read_text
from .windows import user_names, window_rows

_Spec = TypeVar("_Spec", InputSpec, TargetSpec)


class FileExamples(NamedTuple):
    """The examples in one file and, if it names users, whose each is."""

    examples: Examples | None  # None for a file that gives none yet
    users: tuple[list[str], np.ndarray] | None = None  # names, and each example's place among them


def read_examples(path: Path, schema: Schema, signature: Signature) -> Examples:
    """Every example in a file or folder, unscaled and with nothing held out."""
    return join(path, schema, (read_file(file, schema, signature).examples for file in data_files(path)))


def read_file(path: Path, schema: Schema, signature: Signature, *, growing: bool = False) -> FileExamples:
    match kind_of(path):
        case "text":
            return FileExamples(read_text(path, schema, signature, growing=growing))
        case "table":
            rows = read_table(path, schema, signature, growing=growing)
        case "arrays":
            rows = read_arrays(path, schema, signature)
    return FileExamples(None) if rows is None else _examples(path, rows, schema, signature)


def join(path: Path, schema: Schema, files: Iterable[Examples | None]) -> Examples:
    """The examples of several files. One may be empty, as a new log is, but not all."""
    parts = [part for part in files if part is not None]
    if not parts:
        raise no_examples(path, schema)
    shape = max((p.sample_weight.shape[1:] for p in parts if p.sample_weight is not None), default=())
    for index, part in enumerate(parts):
        if part.sample_weight is not None and part.sample_weight.shape[1:] != shape:
            weight = np.multiply.outer(part.sample_weight, np.ones(shape, np.float32))
            parts[index] = replace(part, sample_weight=weight)
    return concatenate(parts)


def no_examples(path: Path, schema: Schema, at: str = "") -> DataError:
    if schema.window:
        cause = f"empty, or no recording has the {schema.window} rows of one window"
        return fault(path, cause, "Add rows, or check `window` and `group` in [data].", at=at)
    return fault(path, "empty: it holds no examples", "Add data, or check the path.", at=at)


def _examples(path: Path, rows: Rows, schema: Schema, signature: Signature) -> FileExamples:
    """Values are checked row by row, so that errors name the file's rows, and only then cut into windows."""
    window = schema.window or 1
    inputs = [_per_row(field, spec, window) for field, spec in zip(rows.x, signature.inputs, strict=True)]
    windowed = tuple(inputs) != signature.inputs
    targets = [
        _per_row(field, spec, window if windowed else 1)
        for field, spec in zip(rows.y, signature.targets, strict=True)
    ]
    x = tuple(map(fit_input, rows.x, inputs))
    y = tuple(map(fit_target, rows.y, targets, map(schema.classes_of, range(len(targets)))))
    weight = rows.weight and fit_weight(rows.weight, targets[0])
    users = rows.user and user_names(rows.user)
    if not windowed:
        return FileExamples(Examples(x, y, weight), users)

    order, starts = window_rows(len(x[0]), window, schema.stride or window, users and users[1], rows.group)
    if not len(starts):
        return FileExamples(None)
    check_values(path, len(starts) * sum(prod(s.shape) for s in (*signature.inputs, *signature.targets)))
    spans = np.lib.stride_tricks.sliding_window_view(order.astype(np.int32), window)[starts]
    last = spans[:, -1]

    def cut(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return values[last] if values.shape[1:] == shape else values[spans].reshape(len(spans), *shape)

    examples = Examples(
        tuple(map(cut, x, (spec.shape for spec in signature.inputs))),
        tuple(map(cut, y, (spec.shape for spec in signature.targets))),
        None if weight is None else weight[last if targets[0] == signature.targets[0] else spans],
    )
    return FileExamples(examples, users and (users[0], users[1][last]))


def _per_row(field: Field, spec: _Spec, window: int) -> _Spec:
    """What one row must supply when `spec` takes a window of rows; otherwise `spec` itself."""
    values, wanted = prod(field.values.shape[1:]), prod(spec.shape)
    if window == 1 or values == wanted:
        return spec
    if isinstance(spec, InputSpec):
        if len(spec.shape) == 1 and values * window == wanted:
            return msgspec.structs.replace(spec, shape=(values,))
    elif spec.kind == "one_hot" and len(spec.shape) == 1:
        return spec
    return msgspec.structs.replace(spec, shape=spec.shape[1:]) if spec.shape[:1] == (window,) else spec
