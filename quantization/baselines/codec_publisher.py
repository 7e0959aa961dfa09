"""The baselines' downlink: an update codec, used in the other direction."""

from dataclasses import dataclass

import numpy as np

from ..codecs import AnyUplink
from ..grid import Space
from ..layout import Layout
from ..model_publisher import Downlink, Memory, Progress
from ..origin import encode_origin
from ..published_model import Model, Trail, with_updates
from ..update_codec import Trained


@dataclass(frozen=True)
class CodedDownlink(Downlink):
    """Codes the whole model each round or, with a codec that carries its error, what devices still lack."""

    codec: AnyUplink

    def origin(
        self, weights: np.ndarray, layout: Layout, fresh: tuple[bool, ...], seed: int
    ) -> tuple[bytes, np.ndarray]:
        encode = encode_origin if self.codec.carries_error else super().origin
        return encode(weights, layout, fresh, seed)

    def first(self, weights: np.ndarray, space: Space) -> tuple[Memory, Model]:
        if self.codec.carries_error:
            start = np.append(space.origin, weights[space.layout.size :])
            return {}, Model(start, trail=Trail(self.codec, (), cumulative=True))
        return {}, self._towards(weights, None, space, 0)

    def publish(
        self, memory: Memory, previous: Model, progress: Progress, space: Space
    ) -> tuple[Memory, Model]:
        start = previous if self.codec.carries_error else None
        return {}, self._towards(progress.weights, start, space, progress.pace.round)

    def _towards(self, weights: np.ndarray, start: Model | None, space: Space, seed: int) -> Model:
        layout = space.layout
        missing = (weights - start.weights if start else weights)[: layout.size]
        coded = self.codec.encode(Trained(missing), layout, np.random.default_rng(seed))
        trail = Trail(
            self.codec, (*(start.trail.updates if start and start.trail else ()), coded), start is not None
        )
        return Model(with_updates(start, self.codec, [coded], weights[layout.size :], layout), trail=trail)
