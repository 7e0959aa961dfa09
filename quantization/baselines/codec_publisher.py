"""How the baselines send the model down: by an update codec, used in the other direction."""

from dataclasses import dataclass

import numpy as np

from ..grid import ModelBasis
from ..layout import Layout
from ..model_publisher import Memory, ModelPublisher, ServerStep
from ..origin import encode_origin
from ..published_model import Model, UpdateLog, with_updates
from ..update_codec import RawUpdate, UpdateCodec


@dataclass(frozen=True)
class CodecPublisher(ModelPublisher):
    """A publisher that codes the whole model each round or, with error feedback, what devices lack."""

    codec: UpdateCodec

    def origin(
        self, weights: np.ndarray, layout: Layout, fresh: tuple[bool, ...], seed: int
    ) -> tuple[bytes, np.ndarray]:
        encode = encode_origin if self.codec.carries_error else super().origin
        return encode(weights, layout, fresh, seed)

    def first(self, weights: np.ndarray, basis: ModelBasis) -> tuple[Memory, Model]:
        if self.codec.carries_error:
            start = np.append(basis.origin, weights[basis.layout.size :])
            return {}, Model(start, trail=UpdateLog(self.codec, (), cumulative=True))
        return {}, self._towards(weights, None, basis, 0)

    def publish(
        self, memory: Memory, previous: Model, stepped: ServerStep, basis: ModelBasis
    ) -> tuple[Memory, Model]:
        start = previous if self.codec.carries_error else None
        return {}, self._towards(stepped.weights, start, basis, stepped.info.round)

    def _towards(self, weights: np.ndarray, start: Model | None, basis: ModelBasis, seed: int) -> Model:
        layout = basis.layout
        missing = (weights - start.weights if start else weights)[: layout.size]
        coded = self.codec.encode(RawUpdate(missing), layout, np.random.default_rng(seed))
        log = UpdateLog(
            self.codec, (*(start.trail.updates if start and start.trail else ()), coded), start is not None
        )
        return Model(with_updates(start, self.codec, [coded], weights[layout.size :], layout), trail=log)
