import itertools
import math

import numpy as np
import pytest

from fedling.federated import Clipped, Contribution, WeightedMean
from fedling.federated.fixed_point import ExactSum
from fedling.foundation import pack, unpack_arrays
from fedling.quantization import Delta, Layout

LAYOUT = Layout(((50,),), state_size=2)


def contribution(weight, update, state=(0.0, 0.0)):
    return Contribution(weight, np.array([1.0]), Delta.dense(np.float32(update)), np.float32(state))


def aggregate(aggregator, contributions, state=None):
    accumulator = aggregator.zero(state or {}, LAYOUT)
    for name, one in contributions:
        accumulator.accumulate(str(name), one)
    return accumulator.report()


def honest(count=9, scale=1.0):
    rng = np.random.default_rng(0)
    return [
        contribution(int(rng.integers(80, 120)), scale * rng.normal(size=50), rng.normal(size=2) + 5)
        for _ in range(count)
    ]


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("aggregator", [WeightedMean(), Clipped(WeightedMean())])
def test_similar_devices_give_numpys_weighted_mean_at_any_scale(aggregator, scale):
    cohort = honest(scale=scale)
    rows = [np.append(c.update.values, c.state_update).astype(float) for c in cohort]
    expected = np.average(rows, axis=0, weights=[c.weight for c in cohort])
    np.testing.assert_allclose(aggregate(aggregator, enumerate(cohort)).update, expected, rtol=1e-6)


@pytest.mark.parametrize("aggregator", [WeightedMean(), Clipped(WeightedMean())])
def test_neither_order_nor_sharding_changes_a_bit(aggregator):
    cohort = list(enumerate([*honest(2, 1e-4), *honest(2), contribution(3, np.full(50, 7e5))]))
    results = {aggregate(aggregator, order).update.tobytes() for order in itertools.permutations(cohort)}
    assert len(results) == 1
    state = aggregate(aggregator, cohort).state
    results = {aggregate(aggregator, cohort, state).update.tobytes()}
    shards = [aggregator.zero(state, LAYOUT) for _ in range(3)]
    for name, one in cohort:
        shards[name % 2].accumulate(str(name), one)
    for shard in shards[:2]:
        shards[2].merge(unpack_arrays(dict, pack(shard.partial())))
    assert results == {shards[2].report().update.tobytes()}


def test_short_sums_are_exact():
    terms = [1e30, 1e-30, -1e30, 0.1, 5e-324]
    total = ExactSum()
    for term in terms:
        total.add(np.array([term, 1.7e308]))
    assert total.total().tolist() == [math.fsum(terms), np.finfo(float).max]


@pytest.mark.parametrize("first_round", [True, False])
@pytest.mark.parametrize(
    ("examples", "size"), [(100, 1e30), (10**12, 1.0), (10**12, 1e30), (1, 1e9), (10**12, 0.0)]
)
def test_one_device_pulls_no_harder_than_a_few_typical_ones(first_round, examples, size):
    rule, cohort = Clipped(WeightedMean()), honest(19)
    clean = aggregate(rule, enumerate(cohort))
    liar = contribution(examples, np.full(50, size), (size, -size))
    attacked = aggregate(rule, [*enumerate(cohort), ("liar", liar)], None if first_round else clean.state)
    moved = attacked.update - clean.update
    assert np.linalg.norm(moved[:50]) < 0.25 * 50**0.5  # an honest update has length 50**0.5
    assert np.linalg.norm(moved[50:]) < 0.3 * 50**0.5
    assert attacked.measurements["clipped"] == ["liar"]


def test_a_round_in_which_nothing_moved_does_not_freeze_the_next():
    rule = Clipped(WeightedMean())
    still = aggregate(rule, enumerate([contribution(5, np.zeros(50))] * 3))
    assert aggregate(rule, enumerate([contribution(5, np.ones(50))] * 3), still.state).update[0] == 1
