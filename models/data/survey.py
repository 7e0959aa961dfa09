"""Settling, on the coordinator, what the task file leaves unsaid about the data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...foundation import FedlingError
from ..examples import Signature, TargetSpec
from .arrays import open_archive
from .errors import fault
from .files import data_files, kind_of
from .header import LABEL_NAMES, Header, find_header
from .rows import Field
from .settings import DataSettings, Schema
from .spelling import MISSING, label_key, label_number, name_key, tidy
from .table import label_columns, read_columns
from .text import no_vocabulary, public_words

_Names = tuple[str, ...]


class Shapes(NamedTuple):
    """What the data says about the model that it needs. None where it cannot say."""

    input_shapes: tuple[tuple[int, ...], ...] | None
    outputs: int | None  # classes where the labels are text or whole numbers, else values to predict
    values: int | None = None  # values to predict, for a regression on labels that may be whole numbers


class _Columns(NamedTuple):
    features: tuple[_Names, ...]
    label: _Names


def resolve_schema(settings: DataSettings, signature: Signature) -> Schema:
    """Names and classes that the task omits come from `test`, else from `train` if it is on this machine."""
    _check_apart(settings)
    files = _sample_files(settings)
    if not settings.public and (text := next((file for file in files if kind_of(file) == "text"), None)):
        raise no_vocabulary(text)
    columns = _columns(settings, files)
    if not columns.features and settings.test:  # an .npz names no columns
        columns = _columns(settings, _train_files(settings))
    tables = Path(settings.train or "").suffix.lower() in (".csv", ".tsv") or (settings.label and not files)
    if tables and not columns.features:
        raise FedlingError(
            "[data]: devices must agree on the order of their columns, and no table here shows it. "
            "List the model's columns as `features`, or add a `test` file."
        )
    window = _window(settings, columns.features, signature)
    return Schema(
        features=columns.features,
        label=columns.label,
        target_classes=_target_classes(settings, files, columns, signature),
        decimal=settings.decimal,
        window=window,
        stride=settings.stride,
        group=settings.group,
        user=settings.user,
        words=public_words(Path(settings.public), signature) if settings.public else (),
        standardize=settings.standardize,
        holdout=settings.holdout,
    )


def peek(settings: DataSettings) -> Shapes:
    """Input shapes and the number of outputs, for a model that has yet to be sized."""
    files = [file for file in _sample_files(settings) if kind_of(file) != "text"]
    columns = _columns(settings, files)
    shapes = tuple((len(names),) for names in columns.features)
    values, arrays = len(columns.label), ["y"]
    if files and kind_of(files[0]) == "arrays":
        with open_archive(files[0]) as archive:
            shapes = tuple(archive.shape(name)[1:] or (1,) for name in archive.numbered("x"))
            arrays = archive.numbered("y")
            values = prod(archive.shape(arrays[0])[1:][-1:]) if arrays else 0
    if settings.window:
        shapes = tuple((settings.window, *shape) if len(shape) == 1 else shape for shape in shapes)
    outputs = len(next(filter(None, _lists(settings.classes, "classes")), ())) or values
    if values == 1 and not settings.classes:
        labels = _count_labels(_label_fields(files, columns, columns.label[:1], arrays[:1]))
        numbers = [label_number(key) for key in labels]
        if None in numbers or set(labels) == {"-1", "1"}:
            outputs = len(labels)
        elif all(key.isdecimal() and len(key) <= 5 for key in labels):
            outputs = max(2, max(map(int, labels)) + 1) if labels else 0
    return Shapes(shapes or None, outputs or None, values or None)


def _sample_files(settings: DataSettings) -> list[Path]:
    return data_files(Path(settings.test)) if settings.test else _train_files(settings)


def _train_files(settings: DataSettings) -> list[Path]:
    return data_files(Path(settings.train)) if settings.train and Path(settings.train).exists() else []


def _check_apart(settings: DataSettings) -> None:
    train = Path(settings.train).resolve() if settings.train else None
    for key, path in (("test", settings.test), ("public", settings.public)):
        own = Path(path).resolve() if path else None
        if train and own and (train in own.parents or (key == "public" and train.is_relative_to(own))):
            raise FedlingError(
                f"[data]: `{key}` ({path}) overlaps the devices' data in `train`. Move it out."
            )


def _lists(items: Sequence[str | int | tuple[str | int, ...]], key: str) -> tuple[_Names, ...]:
    """A list of names, or a list of such lists, as the latter."""
    nested = [item for item in items if isinstance(item, tuple)]
    if nested and len(nested) != len(items):
        raise FedlingError(f"[data]: `{key}` mixes names and lists. Give names alone, or lists alone.")
    lists = tuple(tuple(map(str, names)) for names in nested or ([items] if items else []))
    for names in lists:
        counts = Counter(map(label_key if key == "classes" else tidy, names))
        if counts and max(counts.values()) > 1:
            raise FedlingError(f"[data]: `{key}` lists {counts.most_common(1)[0][0]!r} twice. Remove one.")
    return lists


def _headers(files: Sequence[Path], expected: Sequence[str]) -> Iterator[Header]:
    return filter(None, (find_header(file, expected) for file in files if kind_of(file) == "table"))


def _columns(settings: DataSettings, files: Sequence[Path]) -> _Columns:
    features = _lists(settings.features, "features")
    label = settings.label_names
    header = next(_headers(files, [*chain(*features), *(label or LABEL_NAMES)]), None)
    if header is None:
        if files and all(kind_of(file) == "table" for file in files):
            raise fault(files[0], "empty: it holds no examples", "Add data, or check the path.")
        return _Columns(features, label)
    label = label or (header.default_label(list(chain(*features))),)
    taken = set(map(header.position, label))
    if not features:
        others = {name_key(name or "") for name in (*settings.ignore, settings.user, settings.group)}
        names = [name for name in header.default_features(taken) if name_key(name) not in others]
        for name in settings.ignore:
            header.position(name)
        if not names:
            raise fault(header.path, "no column is left for the model's input", "Add feature columns.")
        features = (tuple(names),)
    return _Columns(features, label)


def _window(settings: DataSettings, features: tuple[_Names, ...], signature: Signature) -> int | None:
    """The task's window, or the one that makes the columns fill the model's inputs."""
    if features and len(features) != len(signature.inputs):
        raise FedlingError(
            f"[data]: `features` needs one list of columns for each of the model's inputs "
            f"({', '.join(spec.name for spec in signature.inputs)}), as in [['a', 'b'], ['c']]."
        )
    window = settings.window
    for names, spec in zip(features, signature.inputs, strict=False):
        if len(names) == prod(spec.shape):
            continue
        window = window or (spec.shape[0] if len(spec.shape) > 1 else 1)
        if window * len(names) != prod(spec.shape) or (len(spec.shape) > 1 and spec.shape[0] != window):
            raise FedlingError(
                f"[data]: the model's input {spec.name!r} has the shape {spec.shape}, but the data gives "
                f"{f'windows of {window} rows and ' if window > 1 else ''}{len(names)} columns "
                f"({', '.join(names[:30])}{', ...' if len(names) > 30 else ''}). "
                "Choose the columns with `features` or `ignore`, or change `window` or the model."
            )
    sizes = [prod(spec.shape) for spec in signature.inputs]
    if window and window > 1 and [len(names) for names in features] == sizes:
        raise FedlingError("[data]: `window` is set, but the model takes single rows. Remove it.")
    if not window and settings.stride and (features or len(signature.inputs[0].shape) < 2):
        raise FedlingError("[data]: `stride` is set, but the model takes no windows. Remove it.")
    return window or (signature.inputs[0].shape[0] if settings.stride else None)


def _target_classes(
    settings: DataSettings, files: Sequence[Path], columns: _Columns, signature: Signature
) -> tuple[_Names, ...]:
    targets = signature.targets
    labelled = [index for index, target in enumerate(targets) if _class_count(target)]
    given = _lists(settings.classes, "classes")
    if given and len(given) != len(labelled):
        raise FedlingError(
            f"[data]: `classes` has {len(given)} list(s) of labels, but the model has {len(labelled)} "
            "output(s) that choose a class. Give one list for each."
        )
    names = label_columns(files[0], columns.label, signature) if files and columns.label else None
    classes: list[_Names] = [()] * len(targets)
    for index, listed in zip(labelled, given or [()] * len(labelled), strict=True):
        target = targets[index]
        if len(listed) > _class_count(target):
            raise FedlingError(
                f"[data]: `classes` lists {len(listed)} labels, but the model's output {target.name!r} has "
                f"{_class_count(target)} classes. Change one to match the other."
            )
        arrays = [*(["y"] if len(targets) == 1 else []), target.name, f"y{index}"]
        fields = _label_fields(files, columns, names[index] if names else (), arrays)
        classes[index] = listed or _found_classes(list(fields), target)
    return tuple(classes) if any(classes) else ()


def _class_count(target: TargetSpec) -> int:
    return 0 if target.kind == "value" else 2 if target.kind == "binary" else target.classes


def _label_fields(
    files: Sequence[Path], columns: _Columns, names: _Names, arrays: Sequence[str]
) -> Iterator[Field]:
    """One output's labels in each file, where they are one to a row."""
    if len(names) == 1:
        for header in _headers(files, [*chain(*columns.features), *columns.label]):
            yield from read_columns(header, [(names, str)])
    for file in files:
        if kind_of(file) == "arrays":
            with open_archive(file) as archive:
                field = next((archive.field(name) for name in arrays if archive.find(name)), None)
            if field and field.values.size == len(field.values):
                yield field.as_text()


def _count_labels(fields: Iterator[Field] | Sequence[Field]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for field in fields:
        for text, count in zip(field.texts or (), np.bincount(field.values.ravel()).tolist(), strict=True):
            if (key := label_key(text)) not in MISSING:
                counts[key] += count
    return counts


def _found_classes(fields: Sequence[Field], target: TargetSpec) -> _Names:
    """Text labels in alphabetical order. Numbers need no names, unless they count from 1 or are -1 and 1."""
    counts, wanted = _count_labels(fields), _class_count(target)
    words = [key for key in counts if label_number(key) is None]
    if not words:
        from_one = tuple(str(number + 1) for number in range(min(wanted, len(counts) + 1)))
        usual = [from_one, ("-1", "1")] if target.ignored_class is None else []
        return next((names for names in usual if set(names) == set(counts) and len(names) == wanted), ())
    if len(counts) == wanted:
        spellings = {label_key(text): tidy(text) for f in fields[::-1] for text in (f.texts or ())[::-1]}
        return tuple(spellings[key] for key in sorted(counts))
    cause = f"the data has {len(counts)} different labels, but the model has {wanted} classes"
    fix = "Correct the labels or the model, or list every label, in order, as `classes` in [data]."
    hint = f"The labels are: {', '.join(sorted(counts)[:20])}."
    if len(counts) > wanted:
        rarest = min(words, key=counts.__getitem__)
        for field in fields:
            bad = np.array([label_key(text) == rarest for text in field.texts or ()])[field.values]
            if bad.any():
                raise field.fault(bad, f"{cause}, and this is the rarest", fix, hint)
    raise fault(fields[0].path, cause, fix, at=fields[0].title, hint=hint)
