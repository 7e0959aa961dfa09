"""Where a run starts: its assets and its first state."""

import os

from ..experiment.preparation import Prepared
from ..experiment.run_folder import Checkpoint
from ..federated import LearningProcess, layout_of
from ..federated.assets import Assets
from ..quantization import RoundInfo


def first_checkpoint(prepared: Prepared, process: LearningProcess, fingerprint: dict[str, str]) -> Checkpoint:
    export, training = prepared.export, prepared.task.training
    origin, weights = process.distributor.origin(
        export.weights, layout_of(export.bundle), export.fresh, training.seed
    )
    assets = Assets.of(export.bundle.to_bytes(), origin, prepared.preprocessing)
    state = process.initialize(weights, assets.setting(lambda: RoundInfo(1, training.rounds, 1.0)))
    return Checkpoint(run=os.urandom(8), fingerprint=fingerprint, assets=assets.blobs, states=[state])
