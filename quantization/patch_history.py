"""The earlier versions that the coordinator can still patch from."""

from collections.abc import Container

from .layout import Layout
from .published_model import Grid, Model, make_patch

MAX_HISTORY_BYTES = 128 * 1024 * 1024


class PatchHistory:
    def __init__(self, layout: Layout, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._layout = layout
        self._max_bytes = max_bytes
        self._grids: dict[bytes, Grid] = {}  # oldest first
        self._target: Model | None = None
        self._patches: dict[bytes, bytes] = {}

    def advance(self, target: Model, held: Container[bytes]) -> None:
        """Aim at a new model, and forget versions that no device holds or that no longer fit."""
        if self._target is not None and self._target.digest == target.digest:
            return
        self._grids = {name: grid for name, grid in self._grids.items() if name in held}
        if target.grid is not None:
            self._grids[target.digest] = target.grid
        while sum(grid.levels.nbytes for grid in self._grids.values()) > self._max_bytes:
            del self._grids[next(iter(self._grids))]
        self._target, self._patches = target, {target.digest: b""}

    def patch_from(self, held: bytes) -> tuple[bytes, bytes]:
        """The base to name and the patch, for a device that holds `held`. An empty base means a snapshot."""
        assert self._target is not None
        base = held if held in self._grids or held in self._patches else b""
        if base not in self._patches:
            self._patches[base] = make_patch(self._grids.get(base), self._target, self._layout)
        return base, self._patches[base]
