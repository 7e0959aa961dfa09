"""Placing devices in clusters, and giving each new cluster a model."""

import logging
from collections import Counter
from collections.abc import Mapping

import msgspec
import numpy as np

from ..experiment.run_folder import Checkpoint
from ..federated.clustering import MAX_CLUSTERS, find_centres

log = logging.getLogger(__name__)


def with_devices(
    checkpoint: Checkpoint, sketches: Mapping[str, np.ndarray], by_hardware: bool, count: int | None
) -> Checkpoint:
    """The first devices' data decides the clusters for good. New hardware starts one from the largest."""
    centres = checkpoint.centres
    if by_hardware:
        classes = Counter(float(sketch[0]) for sketch in sketches.values())
        centres = [*centres, *([code] for code, _ in classes.most_common() if [code] not in centres)][
            :MAX_CLUSTERS
        ]
        places = {
            name: centres.index(s.tolist()) if s.tolist() in centres else 0 for name, s in sketches.items()
        }
    else:
        centres = centres or find_centres(np.array(list(sketches.values())), count).tolist()
        places = {
            name: int(np.linalg.norm(np.array(centres) - s, axis=1).argmin()) for name, s in sketches.items()
        }
    if len(centres) != len(checkpoint.centres):
        log.info("The devices form %d clusters.", len(centres))
    states = [*checkpoint.states, *[checkpoint.state] * (len(centres) - len(checkpoint.states))]
    return msgspec.structs.replace(
        checkpoint, centres=centres, cluster_of=checkpoint.cluster_of | places, states=states
    )
