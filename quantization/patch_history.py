"""The earlier versions that the coordinator can still patch from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .grid import ModelBasis
from .published_model import Model, apply_patch, make_partial_patch, make_patch

MAX_HISTORY_BYTES = 128 * 1024 * 1024


@dataclass(frozen=True)
class Patch:
    """The bytes that turn one version of the model into another, with the digests of both."""

    base: bytes  # the digest of the model that it applies to; empty for a snapshot
    content: bytes
    result: bytes  # the digest of the model that it gives


class PatchHistory:
    """Keeps the versions that devices hold, and makes the patch from each to the latest model."""

    def __init__(self, basis: ModelBasis, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._basis = basis
        self._max_bytes = max_bytes
        self._bases: dict[bytes, Model] = {}  # without their weights, oldest first
        self._target: Model | None = None
        self._patches: dict[tuple[bytes, float], Patch] = {}

    def advance(self, target: Model, held: Iterable[bytes]) -> None:
        """Aim at a new model, and forget versions that no device holds or that no longer fit."""
        if self._target is not None and self._target.digest == target.digest:
            return
        held = set(held if self._bases else ())
        self._bases = {name: base for name, base in self._bases.items() if name in held}
        self._keep(target)
        self._target = target
        self._patches = {(target.digest, math.inf): Patch(target.digest, b"", target.digest)}

    def patch_from(self, held: bytes, max_bytes: float = math.inf) -> Patch:
        """For a device that holds `held`. If the whole patch is too long, one that goes part of the way."""
        target, basis = self._target, self._basis
        assert target is not None
        name = held if held in self._bases or held == target.digest else b""
        base = self._bases.get(name)
        if (name, math.inf) not in self._patches:
            self._patches[name, math.inf] = Patch(name, make_patch(base, target, basis), target.digest)
        if len((whole := self._patches[name, math.inf]).content) <= max(max_bytes, 0):
            return whole
        if (name, max_bytes) not in self._patches:
            content = make_partial_patch(base, target, basis, max(int(max_bytes), 0))
            self._keep(result := apply_patch(base, content, basis))
            self._patches[name, max_bytes] = Patch(name, content, result.digest)
        return self._patches[name, max_bytes]

    def _keep(self, model: Model) -> None:
        if model.grid or model.trail:
            self._bases[model.digest] = Model(np.zeros(0), model.grid, model.trail)
        while sum(base.grid.levels.nbytes for base in self._bases.values() if base.grid) > self._max_bytes:
            del self._bases[next(iter(self._bases))]
