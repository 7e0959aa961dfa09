"""The earlier versions that the coordinator can still patch from."""

from collections.abc import Container

import numpy as np

from .grid import Space
from .published_model import Model, make_patch

MAX_HISTORY_BYTES = 128 * 1024 * 1024


class PatchHistory:
    def __init__(self, space: Space, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._space = space
        self._max_bytes = max_bytes
        self._bases: dict[bytes, Model] = {}  # without their weights, oldest first
        self._target: Model | None = None
        self._patches: dict[bytes, bytes] = {}

    def advance(self, target: Model, held: Container[bytes]) -> None:
        """Aim at a new model, and forget versions that no device holds or that no longer fit."""
        if self._target is not None and self._target.digest == target.digest:
            return
        self._bases = {name: base for name, base in self._bases.items() if name in held}
        if target.grid or target.trail:
            self._bases[target.digest] = Model(np.zeros(0), target.grid, target.trail)
        while sum(base.grid.levels.nbytes for base in self._bases.values() if base.grid) > self._max_bytes:
            del self._bases[next(iter(self._bases))]
        self._target, self._patches = target, {target.digest: b""}

    def patch_from(self, held: bytes) -> tuple[bytes, bytes]:
        """The base to name and the patch, for a device that holds `held`. An empty base means a snapshot."""
        assert self._target is not None
        base = held if held in self._bases or held in self._patches else b""
        if base not in self._patches:
            self._patches[base] = make_patch(self._bases.get(base), self._target, self._space)
        return base, self._patches[base]
