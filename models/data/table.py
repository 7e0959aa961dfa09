"""Reading .csv and .tsv files, a block of rows at a time."""

import csv
from collections.abc import Iterator, Sequence, Set
from itertools import chain, compress, islice, repeat
from math import prod
from pathlib import Path

import numpy as np

from ..examples import Signature
from .errors import DataError, fault
from .files import check_values, read_lines
from .header import LABEL_NAMES, WEIGHT_NAME, Header, find_header
from .rows import Field, Rows
from .settings import Schema
from .spelling import MISSING, could_be_thousands, decimal_mark, name_key, parse_number

_BLOCK_CELLS = 16_384
_SUMMARIES = ("total", "totals", "grand total", "sum")

# Column names, and whether they hold numbers or (one column) text.
Wanted = tuple[Sequence[str], type[np.floating] | type[str]]
_Lines = Sequence[int]
_Columns = Sequence[Sequence[str]]


def read_table(
    path: Path,
    schema: Schema,
    signature: Signature,
    *,
    growing: bool = False,
    only_lines: Set[int] | None = None,
) -> Rows | None:
    """None for a file that has no rows yet."""
    if len(schema.features) != len(signature.inputs):
        fix = "List them as `features` in [data], or give the task a `test` table that has them."
        raise fault(path, "the task does not say which columns the model takes", fix)
    features = list(chain(*schema.features))
    header = find_header(path, [*features, *(schema.label or LABEL_NAMES)], growing=growing)
    if header is None:
        return None
    labels = label_columns(path, schema.label or (header.default_label(features),), signature)
    wanted: list[Wanted] = [
        (names, np.float32 if spec.dtype == "float32" else np.float64)
        for names, spec in zip(schema.features, signature.inputs, strict=True)
    ]
    for names, target in zip(labels, signature.targets, strict=True):
        wanted.append((names, str if len(names) == 1 and target.kind != "value" else np.float32))
    extras: dict[str, Wanted] = {}
    if header.has(WEIGHT_NAME):
        extras["weight"] = [WEIGHT_NAME], np.float32
    if schema.user and header.has(schema.user):
        extras["user"] = [schema.user], str
    if schema.group:
        extras["group"] = [schema.group], str
    fields = read_columns(
        header, [*wanted, *extras.values()], schema.decimal, growing=growing, only_lines=only_lines
    )
    if not fields:
        return None
    inputs, outputs = len(signature.inputs), len(wanted)
    named = dict(zip(extras, fields[outputs:], strict=True))
    return Rows(tuple(fields[:inputs]), tuple(fields[inputs:outputs]), **named)


def label_columns(path: Path, label: tuple[str, ...], signature: Signature) -> list[tuple[str, ...]]:
    """Deal the label columns out to the model's outputs, in order."""
    if len(signature.targets) == 1:
        return [label]
    widths = [prod(t.shape[-1:]) if t.kind in ("value", "binary") else 1 for t in signature.targets]
    if len(label) == len(widths):
        widths = [1] * len(label)
    if len(label) != sum(widths):
        cause = f"the model's outputs need {sum(widths)} label columns, not {len(label)}"
        raise fault(path, cause, "List them as `label` in [data], in the order of the outputs.")
    names = iter(label)
    return [tuple(islice(names, width)) for width in widths]


def read_columns(
    header: Header,
    wanted: Sequence[Wanted],
    decimal: str | None = None,
    *,
    growing: bool = False,
    only_lines: Set[int] | None = None,
) -> list[Field]:
    """A field for each of `wanted`, or none at all when the table has no rows."""
    positions = [[header.position(name) for name in names] for names, _ in wanted]
    numeric = [p for own, (_, kind) in zip(positions, wanted, strict=True) if kind is not str for p in own]
    texts: list[dict[str, int]] = [{} for _ in wanted]
    parts: list[list[np.ndarray]] = [[] for _ in wanted]
    line_parts: list[np.ndarray] = []
    rows = 0
    blocks = _blocks(header, growing)
    for lines, columns in blocks if only_lines is None else _only(blocks, only_lines):
        rows += len(lines)
        check_values(header.path, rows * len(numeric))
        line_parts.append(np.array(lines, np.int32))
        decimal = decimal or _find_decimal(header, lines, columns, numeric)
        for (names, kind), own, codes, part in zip(wanted, positions, texts, parts, strict=True):
            if issubclass(kind, str):
                part.append(np.array([codes.setdefault(c, len(codes)) for c in columns[own[0]]], np.int32))
            else:
                cells = list(chain.from_iterable(columns[position] for position in own))
                part.append(_numbers(header.path, names, lines, cells, decimal or ".", kind))
    if not rows:
        return []
    all_lines = np.concatenate(line_parts)
    return [
        Field(header.path, tuple(names), np.concatenate(part), tuple(codes) or None, all_lines)
        for (names, _), codes, part in zip(wanted, texts, parts, strict=True)
    ]


def _blocks(header: Header, growing: bool) -> Iterator[tuple[_Lines, _Columns]]:
    """Line numbers and columns of cells, without empty rows, comments and repeats of the header."""
    source = islice(read_lines(header.path, growing=growing), header.line, None)
    block_rows = max(32, _BLOCK_CELLS // len(header.names))
    line = header.line + 1
    last: tuple[_Lines, _Columns] | None = None
    while block := list(islice(source, block_rows)):
        lines, columns, used = _plain_block(header, block, line) or _any_block(header, block, source, line)
        line += used
        if lines:
            yield (last := (lines, columns))
    if last:
        *above, bottom = (name_key(cell).rstrip(":") for cell in last[1][0])
        if bottom in _SUMMARIES and bottom not in above:
            raise fault(header.path, "the last row sums up the others", "Delete it.", at=f"row {last[0][-1]}")


def _only(blocks: Iterator[tuple[_Lines, _Columns]], kept: Set[int]) -> Iterator[tuple[_Lines, _Columns]]:
    for lines, columns in blocks:
        if any(flags := [line in kept for line in lines]):
            yield list(compress(lines, flags)), [list(compress(column, flags)) for column in columns]


def _plain_block(header: Header, block: list[str], line: int) -> tuple[_Lines, _Columns, int] | None:
    """The fast way, for lines without quotes that are each a full row of data."""
    separator, width = header.separator, len(header.names)
    joined = separator.join(block)
    if '"' in joined or set(map(str.count, block, repeat(separator))) != {width - 1}:
        return None
    cells = joined.split(separator)
    last = list(map(str.strip, cells[width - 1 :: width]))
    if not {"", header.names[-1].casefold()}.isdisjoint(map(str.casefold, set(last))):
        return None
    return range(line, line + len(block)), [*(cells[p::width] for p in range(width - 1)), last], len(block)


def _any_block(
    header: Header, block: list[str], rest: Iterator[str], line: int
) -> tuple[_Lines, _Columns, int]:
    """Also gives the number of lines used, since a quoted cell may run on into `rest`."""
    reader = csv.reader(chain(block, rest), delimiter=header.separator, skipinitialspace=True, strict=True)
    width, not_data = len(header.names), ("", header.names[-1].casefold())
    lines: list[int] = []
    rows: list[list[str]] = []
    while reader.line_num < len(block):
        number = line + reader.line_num
        try:
            row = next(reader)
        except csv.Error as error:
            cause = f"a cell is badly quoted or too long: {error}"
            fix = 'Close the quotation mark, and write "" for one inside a quoted cell.'
            raise fault(header.path, cause, fix, at=f"row {number}") from None
        if (len(row) == width and row[-1].strip().casefold() not in not_data) or _holds_data(
            header, row, number
        ):
            lines.append(number)
            rows.append(row)
    return lines, list(zip(*rows, strict=False)), reader.line_num


def _holds_data(header: Header, row: list[str], line: int) -> bool:
    width = len(header.names)
    if not "".join(row).strip(" \t\xa0\x1a\ufeff") or (len(row) < width and row[0].startswith("#")):
        return False
    if len(row) < width:
        at = f"row {line}"
        cause = f"a value is missing: the row has {len(row)} of the header's {width} cells"
        raise fault(header.path, cause, "Complete the row or delete it.", at=at, found=row)
    if "".join(row[width:]).strip():
        cause = f"the row has {len(row)} cells, but the header names {width}"
        fix = (
            "Name every column, and put quotes round a cell that holds the separator (a decimal comma, say)."
        )
        raise fault(header.path, cause, fix, at=f"row {line}", found=row)
    return any(name_key(cell) != name_key(name) for cell, name in zip(row, header.names, strict=False))


def _find_decimal(header: Header, lines: _Lines, columns: _Columns, numeric: list[int]) -> str | None:
    """The file's decimal mark, or None while it has shown only whole numbers."""
    marked = [p for p in numeric if "." in (joined := "".join(columns[p])) or "," in joined]
    mark = decimal_mark(chain.from_iterable(columns[position] for position in marked))
    if mark:
        return mark
    for position in marked:
        for line, cell in zip(lines, columns[position], strict=True):
            # Semicolons are the separator of the places where a point groups thousands.
            if ("," in cell or header.separator == ";") and could_be_thousands(cell):
                raise fault(
                    header.path,
                    "a number's mark could be a decimal mark or a thousands separator",
                    'Say which in [data]: decimal = "," or decimal = ".".',
                    at=f"row {line}, column {header.names[position]!r}",
                    found=cell,
                )
    return "." if marked else None


def _numbers(
    path: Path, names: Sequence[str], lines: _Lines, cells: list[str], mark: str, kind: type[np.floating]
) -> np.ndarray:
    """Rows of numbers from `cells`, which run column by column."""
    joined = "\0".join(cells)
    try:
        if "_" in joined or (mark == "," and "." in joined):  # which float() would read in Python's way
            raise ValueError
        plain = cells if mark == "." else joined.replace(",", ".").split("\0")
        values = np.fromiter(map(float, plain), np.float64, len(cells))
    except ValueError:
        values = np.array([parse_number(cell, mark) for cell in cells], np.float64)
    values = values.reshape(len(names), len(lines)).T
    good = np.abs(values) <= np.finfo(np.float32).max
    if not good.all():
        row, column = map(int, np.argwhere(~good)[0])
        at = f"row {lines[row]}, column {names[column]!r}"
        raise _not_a_number(path, at, cells[column * len(lines) + row], mark)
    return values.astype(kind, order="C")


def _not_a_number(path: Path, at: str, cell: str, mark: str) -> DataError:
    if name_key(cell) in MISSING:
        cause, fix = "a value is missing", "Fill it in or delete the row."
    elif parse_number(cell, mark) is not None or "inf" in name_key(cell)[:4]:
        cause, fix = "a number is infinite or too large", "Correct it or delete the row."
    elif parse_number(cell, "," if mark == "." else ".") is not None:
        cause, fix = f"the decimal mark is {mark!r}, but not here", "Write all numbers with the same mark."
    else:
        cause = "not a number"
        fix = "Write a plain number. If the model does not take this column, list it as `ignore` in the task."
    return fault(path, cause, fix, at=at, found=cell)
