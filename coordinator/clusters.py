"""Placing devices in clusters, and giving each new cluster a model."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from ..experiment.run_folder import Checkpoint
from ..federated.clustering import MAX_CLUSTERS, find_centres
from .sampling import ClientSampler

log = logging.getLogger(__name__)


def each_cluster(
    checkpoint: Checkpoint, sampler: ClientSampler, unplaced: int | None = None
) -> Iterator[ClientSampler]:
    """A sampler for each, with its share of the devices. Those in no cluster count as of `unplaced`."""
    cluster_of = checkpoint.cluster_of
    if not cluster_of:
        yield sampler
        return
    for cluster, members in enumerate(
        np.bincount(list(cluster_of.values()), minlength=len(checkpoint.states))
    ):
        share = max(1, math.ceil(round(sampler.size * members / len(cluster_of), 6)))
        yield replace(
            sampler, size=share, among=lambda name, own=cluster: cluster_of.get(name, unplaced) == own
        )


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
