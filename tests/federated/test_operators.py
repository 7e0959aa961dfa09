import numpy as np
import pytest

from fedling.federated import (
    Adagrad,
    Adam,
    Contribution,
    Evaluate,
    LocalSgd,
    Momentum,
    PlacementError,
    Yogi,
    fed_adam,
    fed_avg,
    federated_broadcast,
    federated_map,
    federated_mean,
    federated_sum,
    federated_value,
    federated_zip,
)
from fedling.quantization import Delta, Layout, Model

MODEL = federated_value(Model(np.zeros(2, np.float32)))


def drive(computation, contributions):
    collect = computation.send(None)
    accumulator = collect.aggregator.zero(collect.state, Layout(((2,),)))
    for name, one in enumerate(contributions):
        accumulator.accumulate(str(name), one)
    with pytest.raises(StopIteration) as end:
        computation.send(accumulator.report())
    return end.value.value.value


def test_sum_and_mean_bring_client_values_to_the_server():
    results = federated_map(LocalSgd(0.1), federated_broadcast(MODEL))
    cohort = [
        Contribution(n, np.array([n, 1.0]), Delta.dense(np.float32([n, -1])), np.zeros(0)) for n in (1, 3)
    ]
    assert drive(federated_sum(results), cohort).tolist() == [4, 2]
    assert drive(federated_mean(results), cohort).tolist() == [2.5, -1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: federated_broadcast(MODEL.value), "unplaced Model"),
        (lambda: federated_broadcast(federated_broadcast(MODEL)), "at SERVER, but was given one at CLIENTS"),
        (lambda: federated_map(Evaluate(), MODEL), "at CLIENTS, but was given one at SERVER"),
        (lambda: federated_map(print, federated_broadcast(MODEL)), "No Python crosses the wire"),
        (lambda: federated_broadcast(MODEL).value, "Aggregate it first"),
        (lambda: federated_sum(MODEL).send(None), "at CLIENTS"),
        (lambda: federated_sum(federated_broadcast(MODEL)).send(None), "nothing to aggregate"),
        (lambda: federated_zip([MODEL, federated_broadcast(MODEL)]), "first value is at SERVER"),
        (lambda: federated_zip([federated_broadcast(MODEL)] * 2), "one broadcast model"),
        (lambda: federated_map(Evaluate(), federated_broadcast(federated_value(1.0))), "needs a model"),
        (lambda: federated_broadcast(federated_value(print)), "Only a model or numbers"),
    ],
)
def test_placement_mistakes_are_named(mistake, message):
    with pytest.raises(PlacementError, match=message):
        mistake()


def steps(optimizer, updates):
    state, total = {}, 0
    for update in updates:
        state, change = optimizer.step(state, update)
        total += change
    return total


@pytest.mark.parametrize("name", ["momentum", "adam", "adagrad"])
def test_server_optimizers_match_kerass(name):
    import keras

    ours, theirs = {
        "momentum": (Momentum(0.5), keras.optimizers.SGD(0.5, 0.9)),
        "adam": (Adam(0.1, 0.9, 0.99, 1e-3), keras.optimizers.Adam(0.1, 0.9, 0.99, 1e-3)),
        "adagrad": (Adagrad(0.1, 1e-9), keras.optimizers.Adagrad(0.1, 0.0, 1e-18)),
    }[name]
    updates = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    weights = keras.Variable(np.zeros(5, np.float32))
    for update in updates:
        theirs.apply([keras.ops.convert_to_tensor(-update)], [weights])
    np.testing.assert_allclose(steps(ours, updates), weights.numpy(), atol=1e-5)


def test_yogi_forgets_additively():
    state, _ = Yogi(beta_2=0.5).step({}, np.array([2.0, 2.0]))
    state, _ = Yogi(beta_2=0.5).step(state, np.array([0.5, 3.0]))
    assert state["squares"].tolist() == [2 - 0.5 * 0.25, 2 + 0.5 * 9]


def test_fed_adam_is_fed_avg_with_another_last_stage():
    assert fed_adam(LocalSgd(0.1), 0.03) == fed_avg(LocalSgd(0.1), Adam(0.03))
