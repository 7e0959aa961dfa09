"""Checking values and converting them to the shapes and types that a model takes."""

from dataclasses import replace
from math import prod

import numpy as np

from ...foundation import did_you_mean
from ..examples import InputSpec, TargetSpec
from .errors import DataError, fault
from .files import check_values
from .rows import Field
from .spelling import MISSING, label_key, label_number, parse_number

Shape = tuple[int, ...]

_LIST_CLASSES = "List every label, in order, as `classes` in [data]."


def fits(found: Shape, wanted: Shape) -> bool:
    """Whether a reshape is harmless: it only adds or drops axes of size 1, flattens or unflattens."""
    ours, theirs = ([size for size in shape if size != 1] for shape in (found, wanted))
    return ours == theirs or (prod(found) == prod(wanted) and 1 in (len(ours), len(theirs)))


def fit_input(field: Field, spec: InputSpec) -> np.ndarray:
    if not fits(field.values.shape[1:], spec.shape):
        raise _wrong_shape(field, f"input {spec.name!r}", spec.shape)
    field = _numbers(field)
    values = field.values
    if spec.ids:
        cause = f"not a whole number from 0 to {spec.ids - 1}, as the embedding of {spec.name!r} needs"
        field.require(_whole(values, 0, spec.ids), cause, "Renumber the values, or enlarge the embedding.")
    elif spec.dtype == "int32":
        cause = f"not a whole 32-bit number, as input {spec.name!r} needs"
        field.require(_whole(values, -(2**31), 2**31), cause, "Correct it, or give the model a float input.")
    return _shaped(values, spec.shape, spec.dtype)


def fit_target(field: Field, spec: TargetSpec, classes: tuple[str, ...]) -> np.ndarray:
    found = field.values.shape[1:]
    if spec.kind in ("value", "binary"):
        if not fits(found, spec.shape):
            raise _wrong_shape(field, f"output {spec.name!r}", spec.shape)
        if spec.kind == "value":
            return _shaped(_numbers(field).values, spec.shape, "float32")
        several = spec.shape[-1:] not in ((), (1,)) and field.texts is None  # independent labels, as 0 or 1
        values = _label_numbers(field, () if several else classes)
        field.require((values >= 0) & (values <= 1), "a yes-or-no label is not from 0 to 1", _LIST_CLASSES)
        return _shaped(values, spec.shape, "float32")
    shape = spec.shape if spec.kind == "class_id" else spec.shape[:-1]
    if fits(found, shape):
        ids = _label_numbers(field, classes)
        known = _whole(ids, 0, spec.classes)
        if spec.kind == "class_id" and spec.ignored_class is not None:
            known |= ids == spec.ignored_class
        cause = f"unknown label: the model's classes are numbered 0 to {spec.classes - 1}"
        field.require(known, cause, f"Correct it. Or: {_LIST_CLASSES}")
        ids = _shaped(ids, shape, "int32")
        if spec.kind == "class_id":
            return ids
        check_values(field.path, ids.size * spec.classes)
        return (ids[..., None] == np.arange(spec.classes)).astype(np.float32)
    if not fits(found, (*shape, spec.classes)):
        raise _wrong_shape(field, f"output {spec.name!r}", spec.shape)
    shares = _shaped(_numbers(field).values, (*shape, spec.classes), "float32")
    good = (shares >= 0) & (np.abs(shares.sum(axis=-1, keepdims=True) - 1) < 0.02)
    if spec.kind == "class_id":
        good &= (shares == 0) | (shares == 1)
    field.require(good, "the row is not one-hot", "Give its class a 1 and the others 0.")
    return shares if spec.kind == "one_hot" else shares.argmax(axis=-1).astype(np.int32)


def fit_weight(field: Field, target: TargetSpec) -> np.ndarray:
    """One weight per row, or one per position of a sequence target."""
    positions = target.shape if target.kind == "class_id" else target.shape[:-1]
    found = field.values.shape[1:]
    if prod(found) != 1 and not fits(found, positions):
        raise _wrong_shape(field, "sample weights", positions)
    field = _numbers(field)
    field.require(field.values >= 0, "a sample weight is negative", "Use 0 to leave a row out.")
    return _shaped(field.values, () if prod(found) == 1 else positions, "float32")


def _label_numbers(field: Field, classes: tuple[str, ...]) -> np.ndarray:
    """Each label's place in `classes`, or the label itself where it is a class number."""
    named = all(parse_number(name) is None for name in classes)
    if field.texts is None and (named or field.values.dtype == bool):
        return _numbers(field).values
    field = field.as_text()
    places = {label_key(name): place for place, name in enumerate(classes)}
    keys = [label_key(text) for text in field.texts or ()]
    numbers = np.array([places.get(key) if classes else label_number(key) for key in keys], np.float64)
    unknown = np.isnan(numbers)[field.values]
    if not unknown.any():
        return numbers[field.values]
    key = keys[field.values.flat[unknown.argmax()]]
    if key in MISSING:
        raise field.fault(unknown, "a label is missing", "Fill it in or delete the row.")
    if not classes:
        raise field.fault(unknown, "unknown label: the task has class numbers and no names", _LIST_CLASSES)
    fix = "Correct it, or list every label as `classes` in [data]."
    raise field.fault(unknown, "unknown label", fix, did_you_mean(key, classes))


def _numbers(field: Field) -> Field:
    """The field with finite numbers that float32 can hold."""
    if field.texts is not None:
        numbers = np.array([parse_number(text) for text in field.texts], np.float64)[field.values]
        field.require(~np.isnan(numbers), "not a number", "Save numbers, not text.")
        field = replace(field, values=numbers, texts=None)
    values, largest = field.values, float(np.finfo(np.float32).max)
    if values.dtype.kind == "f" and not -largest <= float(values.min()) <= float(values.max()) <= largest:
        field.require(~np.isnan(values), "a value is missing", "Fill it in or delete the row.")
        good = np.abs(values, dtype=np.longdouble) <= largest
        field.require(good, "a number is infinite or too large", "Correct it or delete the row.")
    return field


def _whole(values: np.ndarray, low: int, high: int) -> np.ndarray:
    values = values.astype(np.float64, copy=False)
    return (values >= low) & (values < high) & (values == np.floor(values))


def _shaped(values: np.ndarray, shape: Shape, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(values, dtype).reshape(len(values), *shape)


def _wrong_shape(field: Field, what: str, wanted: Shape) -> DataError:
    found = field.values.shape[1:]
    if field.lines is not None:
        cause = f"each row gives {prod(found)} value(s), but the model's {what} has the shape {wanted}"
        return fault(field.path, cause, "Check `features`, `label` and `window` in [data].", at=field.title)
    cause = f"each row has the shape {found}, but the model's {what} has the shape {wanted}"
    if sorted(n for n in found if n != 1) == sorted(n for n in wanted if n != 1):
        fix = "Reorder the axes with numpy.transpose."
    elif len(wanted) > 1 and found == wanted[1:]:
        fix = f"To cut the rows into windows, set window = {wanted[0]} in [data]."
    else:
        fix = "Change the array or the model, and keep the first axis for examples."
    return fault(field.path, cause, fix, at=field.title)
