"""Unsigned integers of varying widths, packed end to end, least significant bit first."""

import numpy as np

from ..foundation import Refusal


def pack(values: np.ndarray, widths: np.ndarray) -> bytes:
    """`values[i]` in `widths[i]` bits. Both are uint64. Widths up to 57 keep a field within 8 bytes."""
    if not len(values):
        return b""
    ends = np.cumsum(widths)
    starts = ends - widths
    word, shift = starts >> np.uint64(6), starts & np.uint64(63)
    # Every word but perhaps the last has a field that starts in it; only its final field can spill over.
    lasts = np.append(np.flatnonzero(word[1:] != word[:-1]), len(word) - 1)
    words = np.zeros(len(lasts) + 1, "<u8")
    words[:-1] = np.bitwise_or.reduceat(values << shift, np.append(0, lasts[:-1] + 1))
    words[1:] |= (values[lasts] >> np.uint64(1)) >> (np.uint64(63) - shift[lasts])
    return words.tobytes()[: (int(ends[-1]) + 7) // 8]


def unpack(packed: bytes, widths: np.ndarray, offset: int = 0) -> tuple[np.ndarray, int]:
    """The inverse of `pack`, reading from byte `offset`. Also gives the offset at which the fields end."""
    ends = np.cumsum(widths)
    size = (int(ends[-1]) + 7) // 8 if len(ends) else 0
    if offset + size > len(packed):
        raise Refusal("its coded integers are cut short")
    starts = ends - widths
    at_every_byte = np.ndarray((size + 1,), "<u8", packed[offset : offset + size] + bytes(8), strides=(1,))
    fields = at_every_byte.copy().take((starts >> np.uint64(3)).view(np.int64)) >> (starts & np.uint64(7))
    return fields & ((np.uint64(1) << widths) - np.uint64(1)), offset + size
