"""Writes a `Graph` as the .tflite file that the stock interpreter loads.

The file is ten times larger than the graph even when compressed, so it is made on the device. The
`flatbuffers` package does not come with tflite-runtime, and the few tables needed are written here.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import BUILTINS, Floats, Graph, Integers, grows, per_row

_TYPES = {"float32": 0, "int32": 2, "bool": 6}
_SCHEMA_VERSION = 3


class _Data(list[int]):
    """int32 values in a byte vector."""


class _Writer:
    """A table is a tuple of fields in the schema's order, and a vector a list. Every scalar takes a word."""

    def __init__(self) -> None:
        self.words: list[int] = [0, int.from_bytes(b"TFL3", "little")]
        self.blobs: list[tuple[int, bytes]] = []  # where each is referred to; they follow the words
        self._vtables: dict[int, int] = {}

    def refer(self, slot: int, value: Any) -> None:
        if type(value) is bytes:
            self.words[slot] = 0
            self.blobs.append((slot, value))
        else:
            start = self._table(value) if type(value) is tuple else self._vector(value)
            self.words[slot] = 4 * (start - slot)

    def _table(self, fields: tuple[Any, ...]) -> int:
        words, count = self.words, len(fields)
        if count not in self._vtables:
            self._vtables[count] = len(words)
            halves = [4 + 2 * count, 4 + 4 * count, *range(4, 4 + 4 * count, 4), 0]
            words += [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=False)]
        start = len(words)
        words.append(4 * (start - self._vtables[count]))
        words += fields
        for slot, field in enumerate(fields, start + 1):
            if type(field) is float:
                words[slot] = struct.unpack("<i", struct.pack("<f", field))[0]
            elif type(field) is not int:
                self.refer(slot, field)
        return start

    def _vector(self, items: list[Any]) -> int:
        words = self.words
        if type(items) is _Data:
            words += [0] * (3 - len(words) % 4)
        start = len(words)
        words.append(len(items) * (4 if type(items) is _Data else 1))
        words += items
        if items and type(items[0]) is tuple:
            for slot, item in enumerate(items, start + 1):
                self.refer(slot, item)
        return start


class Flatbuffer:
    """A graph as a .tflite file, laid out once. `for_rows` fills in the sizes that depend on the batch."""

    def __init__(self, graph: Graph, constants: Sequence[bytes]) -> None:
        writer = _Writer()
        writer.refer(0, _model(graph, constants))
        words = np.array(writer.words, np.int64)
        self._open = np.flatnonzero(grows(np.abs(words)))
        self._sizes = np.array([per_row(int(size)) for size in words[self._open]], np.int64).reshape(-1, 2)
        self._tail: list[bytes] = []
        end = 4 * len(words)
        for slot, blob in writer.blobs:
            padding = (12 - end) % 16  # kernels want their constants on 16-byte boundaries
            words[slot] = end + padding - 4 * slot
            self._tail += [bytes(padding) + struct.pack("<I", len(blob)), blob, b"\0"]  # strings end in 0
            end += padding + 4 + len(blob) + 1
        self._tail.append(bytes(128))  # XNNPACK may read a little past a constant's end
        self._words = words.astype("<i4")

    def for_rows(self, rows: int) -> bytes:
        words = self._words.copy()
        words[self._open] = self._sizes @ (rows, 1)
        return b"".join([words.tobytes(), *self._tail])


def _model(graph: Graph, constants: Sequence[bytes]) -> tuple[Any, ...]:
    buffers: list[tuple[Any, ...]] = [()]
    tensors: list[tuple[Any, ...]] = []
    for leaf in graph.leaves:
        if isinstance(leaf, Integers):
            tensors.append((list(leaf.shape), _TYPES["int32"], len(buffers)))
            buffers.append((_Data(leaf.values),))
        elif isinstance(leaf, Floats):
            data = constants[leaf.constant]
            if leaf.axes:
                data = np.frombuffer(data, "<f4").reshape(leaf.stored).transpose(leaf.axes).tobytes()
            tensors.append((list(leaf.shape), _TYPES["float32"], len(buffers)))
            buffers.append((data,))
        else:
            tensors.append((list(leaf.shape), _TYPES[leaf.dtype]))
    used: dict[str, int] = {}
    steps = []
    for operator, operands in graph.wiring():
        step = (used.setdefault(operator.builtin, len(used)), operands, [len(tensors)])
        options = BUILTINS[operator.builtin].options
        steps.append((*step, options, operator.options) if options else step)
        tensors.append((list(operator.shape), _TYPES[operator.dtype]))
    codes = [(min(code, 127), b"", version, code) for code, _, version in map(BUILTINS.__getitem__, used)]
    subgraph = (tensors, graph.inputs, list(graph.outputs), steps)
    return (_SCHEMA_VERSION, codes, [subgraph], b"", buffers)
