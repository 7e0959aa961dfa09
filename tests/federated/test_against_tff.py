"""The real coordinator and devices, against what benchmarks/tff_reference.py recorded of TFF."""

import dataclasses
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from fedling.edge_client import LocalWork
from support.fleets import Fleet

TFF = json.loads(Path(__file__).with_name("tff_vectors.json").read_text())
MODEL = f"""
import keras, numpy
def build():
    layers = [keras.layers.Dense(7, "tanh"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((5,)), *layers])
    model.set_weights(list(map(numpy.array, {TFF["start"]})))
    model.compile(loss="sparse_categorical_crossentropy")
    return model
"""
EPOCHS = {"local_epochs": TFF["epochs"]}


class InOrder:
    permutation = staticmethod(np.arange)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("fedsgd", {"algorithm": "fedsgd"}),
        ("fedavg", EPOCHS),
        ("fedprox", EPOCHS | {"proximal": TFF["mu"]}),
        ("fedadam", EPOCHS | {"server_optimizer": "adam", "server_learning_rate": TFF["adam_rate"]}),
    ],
)
def test_ten_rounds_give_tffs_weights(tmp_path, monkeypatch, name, keys):
    def perform(_self, work, client):
        if getattr(work, "proximal", None):  # TFF 0.87 adds mu * (start - weights), against the paper's sign
            work = msgspec.structs.replace(work, proximal=-work.proximal)
        return work.run(dataclasses.replace(client, rng=InOrder))

    monkeypatch.setattr(LocalWork, "perform", perform)
    (tmp_path / "train").mkdir()
    for number, (x, y) in enumerate(TFF["data"]):
        np.savez(tmp_path / f"train/{number}.npz", x=x, y=y)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "task.toml").write_text('[model]\nsource = "model.py:build"\n[data]\ntrain = "train"\n')
    training = {
        "rounds": TFF["rounds"],
        "batch_size": TFF["batch"],
        "learning_rate": TFF["rate"],
        "quorum": 1,
    }
    fleet = Fleet(
        tmp_path, training=training | keys, compression={"preset": "none"}, aggregation={"rule": "mean"}
    )
    np.testing.assert_allclose(fleet.run().weights, TFF["weights"][name], atol=1e-4, rtol=0)
    assert all(
        np.abs(fleet.weights - other).max() > 1e-2 for key, other in TFF["weights"].items() if key != name
    )
