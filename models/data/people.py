"""A party's table: one row for each person, with an id, some columns and perhaps a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...foundation import digest
from ..examples import Examples, InputSpec, Signature
from .errors import fault
from .files import kind_of
from .fitting import fit_input, fit_target, fit_weight
from .header import LABEL_NAMES, Header, find_header
from .ids import first_rows, id_keys
from .settings import DataSettings, Schema
from .spelling import MISSING, name_key
from .survey import resolve_schema
from .table import Wanted, read_columns, read_table

MAX_PEOPLE = 2_000_000


@dataclass(frozen=True)
class Columns:
    """Which columns of a party's table are the id, the features and the label."""

    header: Header
    id: str
    features: tuple[str, ...]
    label: tuple[str, ...]

    def settings(self, data: DataSettings) -> DataSettings:
        """Those that find this table's classes. Any column will do as the feature."""
        path = str(self.header.path)
        return DataSettings(train=path, label=self.label, features=(self.id,), classes=data.classes)


@dataclass(frozen=True)
class People:
    """A party's table once it is read, with one row for each distinct id."""

    ids: list[str]  # as they are written
    keys: list[str]  # as they are matched
    x: np.ndarray
    y: np.ndarray  # zero where there is no label
    weight: np.ndarray | None
    labelled: np.ndarray
    classes: tuple[str, ...]
    repeats: int  # rows that were left out, as they say what an earlier one does

    def examples(self, rows: np.ndarray, x: np.ndarray) -> Examples:
        """The labels of these rows, with `x` as their input."""
        return Examples((x,), (self.y[rows],), None if self.weight is None else self.weight[rows])

    @property
    def digest(self) -> str:
        arrays = (self.x, self.y, self.labelled, *(() if self.weight is None else (self.weight,)))
        return digest("\0".join(self.keys).encode(), *(array.tobytes() for array in arrays)).hex()


def find_columns(
    path: Path,
    id: str,
    features: Sequence[str],
    ignore: Sequence[str] | None,
    data: DataSettings,
    *,
    labels: bool,
) -> Columns:
    """Without `features`, they are all columns but the id, the label and those to `ignore`.

    With None for `ignore`, every column beside the `features` is ignored.
    """
    if kind_of(path) != "table":
        raise fault(path, "a party's data is a table with a column of ids", "Save it as .csv or .tsv.")
    named = data.label_names
    header = find_header(path, [id, *features, *(named or LABEL_NAMES)])
    if header is None:
        raise fault(path, "empty: it holds no people", "Add rows, or check the path.")
    if not header.has(id):
        fix = "Name the column of ids as `id` in [parties]."
        raise fault(path, f"no column is called {id!r}", fix, hint=header.listing)
    label = (named or (header.default_label([id, *features]),)) if labels else ()
    taken = {header.position(name) for name in (id, *label, *(ignore or ()))}
    for name in features:
        if header.position(name) in taken:
            raise fault(path, f"{name!r} is the id, the label or ignored", "Remove it from `features`.")
    rest = [] if ignore is None else header.default_features(taken)
    for name in features or rest:
        if name_key(name) in map(name_key, named):
            fix = "Only the host has labels. List the column under this party's `ignore`, or rename it."
            raise fault(path, f"the label {name!r} would be one of this party's features", fix)
    return Columns(header, id, tuple(features or rest), label)


def read_people(
    columns: Columns,
    data: DataSettings,
    exact_ids: bool,
    spec: InputSpec | None,
    head: Signature | None = None,
) -> People:
    """`spec` is the encoder's input, and `head` has the target. A row may leave its label empty."""
    path, label = columns.header.path, columns.label if head else ()
    wanted: list[Wanted] = [([columns.id], str), *(([name], str) for name in label)]
    if spec:
        wanted.append((columns.features, np.float32 if spec.dtype == "float32" else np.float64))
    if not (fields := read_columns(columns.header, wanted, data.decimal)):
        raise fault(path, "empty: it holds no people", "Add rows, or check the path.")
    ids, rows = fields[0], len(fields[0].values)
    assert ids.texts is not None and ids.lines is not None
    if rows > MAX_PEOPLE:
        raise fault(path, f"it has {rows:,} rows, and the limit is {MAX_PEOPLE:,}", "Use fewer people.")
    x = fit_input(fields[-1], spec) if spec else np.zeros((rows, 0), np.float32)
    labelled = np.zeros(rows, bool)
    for field in fields[1 : 1 + len(label)]:
        labelled |= np.array([name_key(text) not in MISSING for text in field.texts or ()])[field.values]
    y, weight, classes = np.zeros((rows, 0), np.float32), None, ()
    if head and labelled.any():
        found, classes = _labels(columns, data, head, set(ids.lines[labelled].tolist()))
        y, weight = _spread(found.y[0], labelled), found.sample_weight
        weight = None if weight is None else _spread(weight, labelled)
    keys = id_keys(ids, exact_ids)
    kept = first_rows(ids, keys, [x, y, labelled, *(() if weight is None else (weight,))])
    return People(
        [ids.texts[code].strip() for code in ids.values[kept].tolist()],
        [keys[row] for row in kept.tolist()],
        x[kept],
        y[kept],
        None if weight is None else weight[kept],
        labelled[kept],
        classes,
        rows - len(kept),
    )


def _labels(
    columns: Columns, data: DataSettings, head: Signature, lines: set[int]
) -> tuple[Examples, tuple[str, ...]]:
    target, one_input = head.targets[0], Signature((InputSpec(columns.id, (1,), "float32"),), head.targets)
    classes = resolve_schema(columns.settings(data), one_input).classes
    schema = Schema(label=columns.label, decimal=data.decimal)
    rows = read_table(columns.header.path, schema, Signature((), head.targets), only_lines=lines)
    assert rows
    weight = rows.weight and fit_weight(rows.weight, target)
    return Examples((), (fit_target(rows.y[0], target, classes),), weight), classes


def _spread(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    spread = np.zeros((len(where), *values.shape[1:]), values.dtype)
    spread[where] = values
    return spread
