"""Typed values as MessagePack, for the wire and for versioned files. Nothing is ever pickled."""

import hashlib
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from .atomic_file import write_atomically
from .errors import FedlingError, Refusal, check_version

T = TypeVar("T")
_ARRAY_EXTENSION = 1


def unpack(decoder: "msgspec.msgpack.Decoder[T]", content: bytes) -> T:
    """Decode bytes from another node."""
    try:
        return decoder.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"it is malformed ({str(error)[:120]})") from None


def decoder_of(schema: Any) -> "msgspec.msgpack.Decoder[Any]":
    """For a schema that holds a class with a `from_wire` of its own, such as an update codec."""
    return msgspec.msgpack.Decoder(schema, dec_hook=_from_wire)


def _from_wire(kind: Any, value: Any) -> Any:
    return kind.from_wire(value) if hasattr(kind, "from_wire") else value


def digest(*pieces: Any) -> bytes:
    """The short name of some content: the first 8 bytes of its SHA-256."""
    running = hashlib.sha256()
    for piece in pieces:
        running.update(piece)
    return running.digest()[:8]


def _pack_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        fields = (value.dtype.str, value.shape, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return msgspec.msgpack.Ext(_ARRAY_EXTENSION, msgspec.msgpack.encode(fields))
    raise TypeError(f"A {type(value).__name__} cannot be stored. Keep state as numbers, text and arrays.")


def _unpack_array(_code: int, content: memoryview) -> np.ndarray:
    dtype, shape, raw = msgspec.msgpack.decode(content, type=tuple[str, tuple[int, ...], bytes])
    return np.frombuffer(raw, dtype).reshape(shape)


def pack(value: Any) -> bytes:
    """MessagePack, with arrays."""
    return msgspec.msgpack.encode(value, enc_hook=_pack_array)


def unpack_arrays(schema: type[T], content: bytes) -> T:
    """The inverse of `pack`."""
    return unpack(msgspec.msgpack.Decoder(schema, ext_hook=_unpack_array, dec_hook=_from_wire), content)


@dataclass(frozen=True)
class StoredFormat(Generic[T]):
    """A kind of file: a line with its name, version and CRC-32, then one value of type `schema`.

    Earlier versions must fit the `schema` too.
    """

    name: str
    version: int
    schema: type[T]

    def write(self, path: Path, value: T, *, private: bool = False, durable: bool = True) -> None:
        body = pack(value)
        head = f"fedling {self.name} {self.version} {zlib.crc32(body):08x}\n".encode()
        write_atomically(path, head, body, private=private, durable=durable)

    def read(self, path: Path) -> T:
        head, _, body = path.read_bytes().partition(b"\n")
        found = re.fullmatch(rb"fedling %b (\d{1,9}) %08x" % (self.name.encode(), zlib.crc32(body)), head)
        if not found:
            raise FedlingError(f"{path} is damaged, or is not a Fedling {self.name} file.")
        check_version(path, int(found[1]), self.version)
        return unpack_arrays(self.schema, body)
