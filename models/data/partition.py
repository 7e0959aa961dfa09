"""A simulation's devices: a file or folder each, or shares of one file."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from ...foundation import FedlingError
from ..examples import Examples, Signature, TargetSpec
from .arrays import open_archive
from .errors import fault
from .files import data_files, entries, kind_of, reading
from .header import find_header
from .reader import no_examples, read_file
from .settings import DataSettings, Schema
from .source import DataSource
from .table import read_columns
from .windows import user_names

_DEFAULT_DEVICES = 10
_NAME_CHARACTERS = 64
_VALUE_BINS = 10


class Source(Protocol):
    """Anything from which one device's examples can be read."""

    def read(self, schema: Schema, signature: Signature) -> Examples: ...


@dataclass(frozen=True)
class _Split:
    path: Path
    method: str
    devices: int = 0
    alpha: float = 0
    shards: int = 0
    seed: int = 0


@dataclass(frozen=True)
class FilePartition:
    """One device's part of a file. A process parses the file once for all of its shares."""

    split: _Split
    key: str

    def read(self, schema: Schema, signature: Signature) -> Examples:
        with reading(self.split.path):
            status = self.split.path.stat()
        examples, rows = _deal(self.split, schema, signature, (status.st_size, status.st_mtime_ns))
        if self.key not in rows:
            raise no_examples(self.split.path, schema, at="this device's rows")
        return examples.take(rows[self.key])


def device_sources(settings: DataSettings, seed: int) -> dict[str, Source]:
    """Devices by name. Where files or users make the devices, `devices` draws that many of them."""
    if settings.train is None:
        raise FedlingError(
            "[data]: a simulation needs `train`: a folder with a file per device, or one file."
        )
    path = Path(settings.train)
    method = settings.split or ("user" if settings.user else "iid")
    if path.is_dir():
        if settings.split:
            raise FedlingError(f"[data]: `split` divides one file, but {path} is a folder. Remove `split`.")
        sources: Mapping[str, Source] = _folder_sources(path)
    elif method == "user":
        split = _Split(path, method)
        sources = {_short(user): FilePartition(split, user) for user in _users(path, settings.user)}
    else:
        kind_of(path)
        split = _Split(
            path, method, settings.devices or _DEFAULT_DEVICES, settings.alpha, settings.shards, seed
        )
        digits = len(str(split.devices - 1))
        return {f"{index:0{digits}}": FilePartition(split, str(index)) for index in range(split.devices)}
    names, wanted = list(sources), settings.devices or len(sources)
    if wanted > len(names):
        raise FedlingError(f"[data]: `devices` is {wanted}, but {path} has only {len(names)}. Lower it.")
    chosen = np.sort(np.random.default_rng(seed).permutation(len(names))[:wanted])
    return {names[index]: sources[names[index]] for index in chosen}


def _folder_sources(folder: Path) -> dict[str, DataSource]:
    sources: dict[str, DataSource] = {}
    for entry in entries(folder):
        if not data_files(entry):
            raise fault(entry, "this device's folder is empty", "Add data, or remove the folder.")
        name = _short(entry.name if entry.is_dir() else entry.stem)
        if name in sources:
            cause = f"has the same device name as {sources[name].path.name}"
            raise fault(entry, cause, "Rename one, or put both in a folder if they are one device's.")
        sources[name] = DataSource(entry)
    if not sources:
        raise fault(folder, "empty: it holds no devices", "Give it one file or folder for each device.")
    return sources


def _short(name: str) -> str:
    name = name.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    if len(name) <= _NAME_CHARACTERS:
        return name
    return f"{name[: _NAME_CHARACTERS - 17]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _users(path: Path, column: str | None) -> list[str]:
    if column is None:
        raise FedlingError(
            '[data]: split = "user" needs `user`, the column or array that names each row\'s user.'
        )
    match kind_of(path):
        case "text":
            raise fault(path, "text has no users", "Give each user a file, and name their folder as `train`.")
        case "table":
            header = find_header(path, [column])
            fields = read_columns(header, [([column], str)]) if header else []
        case "arrays":
            with open_archive(path) as archive:
                fields = [archive.field(column)]
    if not fields or not len(fields[0].values):
        raise no_examples(path, Schema())
    return user_names(fields[0])[0]


@lru_cache(maxsize=1)
def _deal(
    split: _Split, schema: Schema, signature: Signature, _version: tuple[int, int]
) -> tuple[Examples, dict[str, np.ndarray]]:
    """The file's examples, and each device's rows of them in the file's order."""
    examples, users = read_file(split.path, schema, signature)
    if examples is None:
        raise no_examples(split.path, schema)
    if split.method == "user" and users:
        names, owners = users
    else:
        if schema.holdout and schema.stride and schema.stride < (schema.window or 1):
            fix = 'Use split = "user", or remove `stride` or `holdout`.'
            raise fault(
                split.path, "one device would train on windows that overlap another's held-out ones", fix
            )
        names, owners = list(map(str, range(split.devices))), _owners(split, examples, signature.targets[0])
    ends = np.cumsum(np.bincount(owners, minlength=len(names)))
    parts = np.split(np.argsort(owners, kind="stable"), ends[:-1])
    return examples, {name: rows for name, rows in zip(names, parts, strict=True) if len(rows)}


def _owners(split: _Split, examples: Examples, target: TargetSpec) -> np.ndarray:
    """A device for each example. Every device gets at least one."""
    rows, devices = len(examples), split.devices
    pieces = devices * (split.shards if split.method == "shards" else 1)
    if rows < pieces:
        cause = f"its {rows} examples cannot be split {pieces} ways"
        raise fault(split.path, cause, "Lower `devices` in [data].")
    random = np.random.default_rng(split.seed)
    order, owners = random.permutation(rows), np.empty(rows, np.int64)
    if split.method == "iid":
        owners[order] = np.arange(rows) % devices
        return owners
    labels = (examples.y[0].argmax(axis=-1) if target.kind == "one_hot" else examples.y[0]).reshape(rows, -1)
    if labels.shape[1] != 1:
        raise fault(
            split.path, f'split = "{split.method}" needs one label per example', 'Use "iid" or "user".'
        )
    order = order[np.argsort(labels[order, 0], kind="stable")]
    if split.method == "shards":  # McMahan et al. (2017)
        owners[order] = (random.permutation(pieces) % devices)[np.arange(rows) * pieces // rows]
        return owners
    # Each class is shared out in proportions drawn from a Dirichlet distribution (Yurochkin et al., 2019).
    bins = np.arange(rows) * _VALUE_BINS // rows if target.kind == "value" else labels[order, 0].round()
    for members in np.split(order, np.flatnonzero(np.diff(bins)) + 1):
        counts = random.multinomial(len(members), random.dirichlet(np.full(devices, split.alpha)))
        owners[random.permutation(members)] = np.repeat(np.arange(devices), counts)
    shuffled = random.permutation(rows)
    present, kept = np.unique(owners[shuffled], return_index=True)
    empty = np.setdiff1d(np.arange(devices), present)
    owners[np.delete(shuffled, kept)[: len(empty)]] = empty
    return owners
