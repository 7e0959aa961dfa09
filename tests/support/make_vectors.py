"""Records docs/test-vectors.json from a real run. The file changes only with the protocol's version.

cd tests && python -m support.make_vectors
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from fedling.coordinator import Coordinator, Training
from fedling.edge_client import Device, LocalWork
from fedling.experiment import load_task, prepare
from fedling.firmware_sim.virtual_network import IN_MEMORY, VirtualNetwork
from fedling.models.data import device_sources
from fedling.protocol import Identity, Keys
from fedling.protocol.identity import issue_card

from .fleets import labelled_rows, write_task

ROUNDS = 5


def record(task):
    prepared = prepare(load_task(task, model={"size": 0.2}, training={"deliver_every": 0}))
    fleet, *keys = (Keys(bytes([n]) * 32, bytes([n + 1]) * 32) for n in (1, 3, 5))
    coordinator, device = (
        Identity(name, own, IN_MEMORY, fleet.verifying_key, issue_card(fleet, name, own, 1))
        for name, own in zip(("@coordinator", "d0"), keys, strict=True)
    )
    packets, models, changes = [], [], []

    def route(sender, packet, receiver):
        if sender is not receiver:
            packets.append({"topic": packet.topic, "payload": packet.payload.hex()})
        yield 0.001, packet.payload

    def note(_record=None):
        models.append(training.checkpoint.state.model)
        changes.append(training.checkpoint.state.weights)

    training, network = Training(prepared, prepared.task.process(), None, {}, note), VirtualNetwork(route)
    note()
    network.connect(Device(LocalWork("d0", device_sources(prepared.task.data, 0)["d0"]), device))
    network.connect(leader := Coordinator(training, coordinator, 1))
    network.run(lambda: leader.finished)
    rows = labelled_rows(2, np.random.default_rng(0))
    (scores,) = training.assets.trainer.predict(models[-2].weights, (rows["x"],))
    return {
        "fleet_key": fleet.verifying_key.hex(),
        "secrets": {
            who.name: {"signing": who.keys.signing_secret.hex(), "sealing": who.keys.sealing_secret.hex()}
            for who in (coordinator, device)
        },
        "packets": packets,
        "model_digests": [model.digest.hex() for model in models[:-1]],
        "first_update": {
            "start": (changes[1] - changes[0])[:8].tolist(),
            "sum": float((changes[1] - changes[0]).sum()),
        },
        "last_model": {"x": rows["x"].tolist(), "outputs": scores.tolist()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        vectors = record(write_task(Path(folder), devices=1, rounds=ROUNDS))
    (Path(__file__).parents[2] / "docs/test-vectors.json").write_text(json.dumps(vectors, indent=1) + "\n")
