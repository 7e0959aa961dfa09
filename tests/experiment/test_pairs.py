"""Every pair of features either learns, or is refused with the reason when the task is loaded."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedling.experiment import load_task
from fedling.firmware_sim import simulate
from fedling.foundation import FedlingError
from fedling.models import TfliteModel

DEVICES = 8  # the fewest among which the sums behind `standardize` are bounded against a liar
ON_DEVICES = {"test": None, "holdout": 0.25}
FEATURES = {
    "masks": {"privacy": {"secure_aggregation": True}},
    "encryption": {"privacy": {"key_holder": "d1"}},
    "central noise": {"privacy": {"epsilon": 100}},  # with masks, the devices each add a share of it
    "local noise": {"privacy": {"epsilon": 100, "noise": "local"}},
    "gossip": {"topology": {"kind": "gossip"}},
    "robust rule": {"aggregation": {"rule": "foolsgold_krum"}},
    "median": {"aggregation": {"rule": "median"}},
    "attackers": {"simulation": {"attack": "label_flip", "attackers": 1 / DEVICES}},
    "garbage": {"simulation": {"attack": "garbage", "attackers": 1 / DEVICES}},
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

# No task has both of these: they are two values of one key, or one includes the other.
NOT_PAIRS = [
    ("central noise", "local noise"),
    ("robust rule", "median"),
    ("attackers", "garbage"),
    ("fedsgd", "own algorithm"),
    ("clusters", "no test file"),
    ("personal", "no test file"),
]

NOISY = ["central noise", "local noise"]
PRIVATE = ["masks", "encryption", *NOISY]
ROBUST = ["robust rule", "median"]
# Each feature on the left is refused with each in the middle, in a message that has the words on the right.
REFUSALS = [
    (["masks"], ["encryption"], "two ways to hide"),
    (PRIVATE, [*ROBUST, "agnostic", "clusters"], "each device's own result"),
    (PRIVATE, ["gossip"], "whole models"),
    (PRIVATE, ["buffer"], "one cohort"),
    (PRIVATE, ["dropout"], "shared rotation"),
    (PRIVATE, ["budget"], "one size of update"),
    (NOISY, ["own algorithm"], "no known bound"),
    (NOISY, ["wait_for"], "displace"),
    (NOISY, ["personal"], "from round to round"),
    (["gossip"], ["own algorithm", "agnostic", "buffer", "wait_for"], "coordinator's work"),
    (["gossip"], ["clusters", "dropout", "budget"], "coordinator's work"),
    (["gossip"], ["adam"], "no server"),
    (["gossip"], ["personal"], "whole models"),
    (["gossip"], ["no wire"], "only by messages"),
    (["gossip"], ["modelled"], "coordinator's devices"),
    (ROBUST, ["agnostic"], "unusual devices"),
    (["fedsgd"], ["fedprox"], "one step"),
    (["own algorithm"], ["buffer"], "late answer"),
    (["buffer"], ["wait_for"], "buffer is full"),
    (["buffer"], ["clusters"], "one model"),
    (["buffer"], ["dropout"], "earlier sub-model"),
    (["buffer"], ["budget"], "spans rounds"),
    (["buffer"], ["no wire"], "no device is late"),
    (["personal"], ["dropout"], "missing units"),
    (["float32"], ["dropout", "budget"], 'belongs to preset = "auto"'),
    (["budget"], ["no wire"], "counts messages"),
    (["no wire"], ["modelled"], "act on messages"),
]
REFUSED = {pair: words for left, right, words in REFUSALS for pair in itertools.product(left, right)}
ALL_PAIRS = list(itertools.combinations(FEATURES, 2))
ACCEPTED = [pair for pair in ALL_PAIRS if pair not in REFUSED and pair not in NOT_PAIRS]

# Each class is a cloud around its own centre, so far from the others that a trained model gets nearly every
# row right. The classes are equally common, so the majority class scores 1/6. An untrained model may get a
# whole cloud or two right by luck. To pass the bar, a model must know at least five of the six.
CLASSES, BAR = 6, 0.75
CENTRES = np.tile(2 * np.eye(CLASSES), 2)
ROUNDS, NOISY_ROUNDS = 3, 10  # noise comes with a short clip, and so with short steps

# Nothing sees a garbage update inside a hidden sum, as docs/threat-model.md says. Such a run must still end.
UNDEFENDED = [("masks", "garbage"), ("encryption", "garbage")]


def labelled_rows(count, seed):
    rng = np.random.default_rng(seed)
    y = rng.permutation(count) % CLASSES
    return {"x": rng.normal(CENTRES[y], 0.4).astype(np.float32), "y": y}


TEST_ROWS = labelled_rows(300, seed=DEVICES)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    (folder / "train").mkdir()
    for index in range(DEVICES):
        np.savez(folder / "train" / f"d{index}.npz", **labelled_rows(96 + 6 * index, seed=index))
    np.savez(folder / "test.npz", **TEST_ROWS)
    shutil.copy(Path(__file__).parents[2] / "examples/own_algorithm/q_fair.py", folder)
    (folder / "task.toml").write_text(
        '[model]\nsource = "mlp"\nsize = 0.5\n[data]\ntrain = "train"\ntest = "test.npz"\n'
        f"[training]\ndevices_per_round = {DEVICES}\nlearning_rate = 0.4\n"
    )
    return folder / "task.toml"


@pytest.fixture(scope="module")
def alone(task):
    return {name: load_task(task, **changes) for name, changes in FEATURES.items()}


def both(pair):
    first, second = (FEATURES[name] for name in pair)
    return {table: first.get(table, {}) | second.get(table, {}) for table in first | second}


def accuracy_of_finished_model(run):
    (scores,) = TfliteModel(run / "model.tflite").predict(TEST_ROWS["x"])
    return np.mean(scores.argmax(axis=1) == TEST_ROWS["y"])


def test_a_pair_is_left_out_only_if_it_is_the_same_task_as_one_of_its_features():
    assert {pair for pair in ALL_PAIRS if both(pair) in map(FEATURES.get, pair)} == set(NOT_PAIRS)


@pytest.mark.parametrize("pair", REFUSED, ids=" + ".join)
def test_a_pair_in_the_table_is_refused_at_load_with_its_reason(task, pair):
    with pytest.raises(FedlingError, match=REFUSED[pair]):
        load_task(task, **both(pair))


@pytest.mark.parametrize("pair", ACCEPTED, ids=" + ".join)
def test_any_other_pair_loads_and_differs_from_each_feature_alone(task, alone, pair):
    assert load_task(task, **both(pair)) not in map(alone.get, pair)


@pytest.mark.slow
@pytest.mark.parametrize("pair", ACCEPTED, ids=" + ".join)
def test_an_accepted_pair_learns(task, tmp_path, monkeypatch, pair):
    is_noisy = pair[0] in NOISY or pair[1] in NOISY
    # The run's own score will do, unless it has noise added or devices could earn it by training alone.
    score_is_noisy = is_noisy and "no test file" in pair
    needs_model = score_is_noisy or "personal" in pair
    if not needs_model:  # the finished files would take most of the time
        monkeypatch.setattr(
            "fedling.experiment.finishing.final_files", lambda *_, **__: {"model.int8.tflite": b""}
        )
        monkeypatch.setattr("fedling.experiment.finishing.tflite_metrics", lambda *_: {})
    changes, rounds = both(pair), NOISY_ROUNDS if is_noisy else ROUNDS
    if pair == ("local noise", "adam"):  # Adam's steps have a fixed length, and most of each is then noise
        rounds *= 2
    changes["training"] = changes.get("training", {}) | {"rounds": rounds}
    summary = simulate(load_task(task, **changes), tmp_path / "run", cores=1)
    assert summary.rounds == rounds and np.isfinite(summary.metrics["loss"])
    if pair in UNDEFENDED:
        return
    if not score_is_noisy:
        assert summary.metrics["accuracy"] > BAR
    if needs_model:
        assert accuracy_of_finished_model(tmp_path / "run") > BAR


@pytest.mark.slow
@pytest.mark.parametrize("data", [{}, ON_DEVICES, {"standardize": True}], ids=["test", "holdout", "scaled"])
def test_the_untrained_model_is_far_below_the_bar(task, tmp_path, data):
    frozen = load_task(task, data=data, training={"rounds": 1, "learning_rate": 1e-9})
    summary = simulate(frozen, tmp_path / "run", cores=1)
    assert max(summary.metrics["accuracy"], accuracy_of_finished_model(tmp_path / "run")) < BAR / 2
