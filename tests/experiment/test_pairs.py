"""Every pair of features either trains, or is refused with the reason when the task is loaded."""

import itertools
import math
import shutil
from pathlib import Path

import pytest

from fedling.experiment import load_task
from fedling.firmware_sim import simulate
from fedling.foundation import FedlingError
from support.fleets import write_task

ON_DEVICES = {"test": None, "holdout": 0.25}
FEATURES = {
    "masks": {"privacy": {"secure_aggregation": True}},
    "encryption": {"privacy": {"key_holder": "d1"}},
    "central noise": {"privacy": {"epsilon": 50}},
    "local noise": {"privacy": {"epsilon": 50, "noise": "local"}},
    "gossip": {"topology": {"kind": "gossip"}},
    "robust rule": {"aggregation": {"rule": "foolsgold_krum"}},
    "median": {"aggregation": {"rule": "median"}},
    "attackers": {"simulation": {"attack": "label_flip", "attackers": 0.2}},
    "garbage": {"simulation": {"attack": "garbage", "attackers": 0.2}},
    "fedsgd": {"training": {"algorithm": "fedsgd"}},
    "fedprox": {"training": {"proximal": 0.1}},
    "own algorithm": {"training": {"algorithm": "q_fair.py:q_fair"}},
    "adam": {"training": {"server_optimizer": "adam", "server_weight_decay": 0.1}},
    "agnostic": {"training": {"weighting": "agnostic"}},
    "buffer": {"training": {"buffer": 3}},
    "wait_for": {"training": {"wait_for": 0.7}},
    "clusters": {"training": {"clusters": "data"}, "data": ON_DEVICES},
    "personal": {"training": {"local_layers": ["classes"], "fine_tune_epochs": 1}, "data": ON_DEVICES},
    "no test file": {"data": ON_DEVICES},
    "standardize": {"data": {"standardize": True}},
    "float32": {"compression": {"preset": "none"}},
    "dropout": {"compression": {"dropout": 0.25}},
    "budget": {"compression": {"round_budget_bytes": 20_000}},
    "no wire": {"simulation": {"wire": False}},
    "modelled": {"simulation": {"hardware": "pi-4", "links": "3g", "lost_messages": 0.05}},
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    task = write_task(tmp_path_factory.mktemp("pairs") / "task", devices=6, rounds=3)
    shutil.copy(Path(__file__).parents[2] / "examples/own_algorithm/q_fair.py", task.parent)
    return task


@pytest.mark.slow
@pytest.mark.parametrize("pair", list(itertools.combinations(FEATURES, 2)), ids=" + ".join)
def test_a_pair_trains_or_is_refused_at_load(task, tmp_path, monkeypatch, pair):
    # The finished files do not depend on the features, and would take most of the time.
    monkeypatch.setattr(
        "fedling.experiment.finishing.final_files", lambda *_, **__: {"model.int8.tflite": b""}
    )
    monkeypatch.setattr("fedling.experiment.finishing.tflite_metrics", lambda *_: {})
    first, second = (FEATURES[name] for name in pair)
    try:
        loaded = load_task(task, **{key: first.get(key, {}) | second.get(key, {}) for key in first | second})
    except FedlingError as refusal:
        assert "cannot be used with" in str(refusal) or "belongs to" in str(refusal)
        return
    summary = simulate(loaded, tmp_path / "run", cores=1)
    assert summary.rounds == 3 and math.isfinite(summary.metrics["loss"])
