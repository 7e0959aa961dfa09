"""Versioned JSON files, for what people copy between machines and other programs read."""

from pathlib import Path
from typing import TypeVar

import msgspec

from .atomic_file import write_atomically
from .errors import FedlingError, check_version

T = TypeVar("T")
MAX_BYTES = 512 * 2**20


class _Head(msgspec.Struct):
    fedling: str
    format: int


def write_json(path: Path, kind: str, version: int, value: msgspec.Struct, *, private: bool = False) -> None:
    fields = {"fedling": kind, "format": version} | msgspec.to_builtins(value)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(fields)), b"\n", private=private)


def read_json(path: Path, kind: str, version: int, schema: type[T]) -> T:
    """Earlier versions must fit the `schema` too. Its errors never quote the file, which may hold secrets."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES)
        head = msgspec.json.decode(text, type=_Head)
        if head.fedling != kind:
            raise FedlingError(f"{path} is not a Fedling {kind} file.")
        check_version(path, head.format, version)
        return msgspec.json.decode(text, type=schema)
    except OSError as error:
        raise FedlingError(f"{path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise FedlingError(f"{path} is damaged, or is not a Fedling {kind} file.") from None
