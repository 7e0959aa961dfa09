import numpy as np
import pytest

from fedling.federated import RULES, Contribution, WeightedMean
from fedling.federated.aggregators.anomaly_detection import Screening
from fedling.federated.aggregators.bounded_moments import BoundedMoments
from fedling.federated.aggregators.rules import ROBUST_RULES
from fedling.federated.aggregators.sketch import sketch_of, unit
from fedling.foundation import pack, unpack_arrays
from fedling.models.data import feature_moments, scaling_from
from fedling.models.examples import Examples, InputSpec, Signature
from fedling.quantization import Delta, Layout

LAYOUT = Layout(((100, 30), (7,)), state_size=2)
TRUTH = np.random.default_rng(1).normal(size=LAYOUT.size)


def honest(count, seed=0, noise=1.0):
    return list(TRUTH + noise * np.random.default_rng(seed).normal(size=(count, LAYOUT.size)))


def aggregate(rule, updates, state=None, order=None, weights=None):
    accumulator = RULES[rule](WeightedMean()).zero(state or {}, LAYOUT)
    for row in order or range(len(updates)):
        update = np.float32(updates[row])
        one = Contribution(weights[row] if weights else 50, np.ones(2), Delta.dense(update), update[:2])
        accumulator.accumulate(f"{row:03}", one)
    return accumulator.report()


def along_truth(result):
    return result.update[: LAYOUT.size] @ TRUTH / (TRUTH @ TRUTH)


@pytest.mark.parametrize("rule", ROBUST_RULES)
@pytest.mark.parametrize("count", [1, 2, 3, 10])
@pytest.mark.parametrize("scale", [0, 1e-25, 1, 1e25])
def test_devices_that_agree_get_their_update_at_any_scale(rule, count, scale):
    result = aggregate(rule, [scale * TRUTH] * count)
    np.testing.assert_allclose(result.update, scale * np.append(TRUTH, TRUTH[:2]), atol=1e-4 * scale)


@pytest.mark.parametrize("rule", ROBUST_RULES)
def test_neither_order_nor_a_checkpoint_changes_a_bit(rule):
    state = aggregate(rule, honest(9)).state
    stored = unpack_arrays(dict, pack(state))
    first, second = (
        aggregate(rule, honest(6, 1), state),
        aggregate(rule, honest(6, 1), stored, [4, 2, 5, 0, 3, 1]),
    )
    assert first.update.tobytes() == second.update.tobytes()


@pytest.mark.parametrize("rule", ROBUST_RULES)
@pytest.mark.parametrize("lie", [-1e30, -4])
def test_a_lying_minority_that_reverses_the_mean_does_not_reverse_a_rule(rule, lie):
    updates, weights = honest(14) + [lie * TRUTH] * 6, [50] * 14 + [10**12] * 6
    assert along_truth(aggregate("mean", updates, weights=weights)) < 0
    assert 0.4 < along_truth(aggregate(rule, updates, weights=weights)) < 1.1


@pytest.mark.parametrize("rule", ["median", "trimmed_mean"])
def test_the_middle_of_sparse_updates_is_not_zero_and_moves_nothing_untouched(rule):
    kept = np.random.default_rng(0).random((21, LAYOUT.size)) < 0.02
    updates = kept * TRUTH / 0.02  # unbiased, as `Sampled` is
    assert not np.median(updates, axis=0).any()
    result = aggregate(rule, updates)
    assert along_truth(result) == pytest.approx(1, abs=0.15)
    assert not result.update[: LAYOUT.size][~kept.any(axis=0)].any()


def test_krum_picks_what_its_definition_picks():
    updates = np.array(honest(10)) * np.linspace(0.7, 1.4, 10)[:, None]
    scores = [sum(sorted(np.sum((a - b) ** 2) for b in updates)[1 : 10 - 3 - 1]) for a in updates]
    best = np.argsort(scores)
    np.testing.assert_allclose(aggregate("krum", updates).update[:-2], updates[best[0]], atol=1e-5)
    np.testing.assert_allclose(
        aggregate("multi_krum", updates).update[:-2], updates[best[:7]].mean(0), atol=1e-5
    )


@pytest.mark.parametrize("sybils", [10, 40])
def test_foolsgold_gives_sybils_no_say_however_many_they_are(sybils):
    rng = np.random.default_rng(2)
    aim = rng.normal(size=LAYOUT.size)
    updates = honest(10, noise=2) + list(2 * aim + 0.3 * rng.normal(size=(sybils, LAYOUT.size)))
    result = aggregate("foolsgold", updates)
    assert result.measurements["left_out"] == sybils
    np.testing.assert_allclose(result.update[:-2], np.mean(updates[:10], axis=0), atol=1e-4)


def test_one_cohort_with_a_lying_majority_moves_the_model_a_bounded_way():
    clean = aggregate("median", honest(10))
    result = aggregate("median", honest(3) + [-1e9 * TRUTH] * 7, clean.state)
    assert np.linalg.norm(result.update[:-2]) <= 3.01 * np.linalg.norm(honest(1)[0]) * 1.05


def test_a_sketch_keeps_angles():
    a, b = np.random.default_rng(0).normal(size=(2, 50_001)).astype(np.float32) + 1
    assert unit(sketch_of(a)) @ unit(sketch_of(b)) == pytest.approx(unit(a) @ unit(b), abs=0.06)


def scaling(devices):
    signature = Signature((InputSpec("x", (3,), "float32"),), ())
    accumulator = BoundedMoments(signature).zero({}, LAYOUT)
    for name, (rows, claimed) in enumerate(devices):
        moments = claimed * feature_moments(Examples((rows,), ()), signature)
        accumulator.accumulate(str(name), Contribution(len(rows), moments))
    return scaling_from(accumulator.report().sums, signature).arrays()[0]


@pytest.mark.parametrize(("size", "claimed"), [(1e30, 1), (1e30, 1e12), (0, 1e12)])
def test_feature_scaling_is_exact_among_honest_devices_and_survives_a_liar(size, claimed):
    rng = np.random.default_rng(0)
    devices = [(rng.normal(100 + n / 5, [1, 5, 0.1], (20 + 5 * n, 3)), 1) for n in range(12)]
    pooled = np.concatenate([rows for rows, _ in devices])
    np.testing.assert_allclose(scaling(devices), [pooled.mean(0), pooled.std(0)], rtol=1e-5)
    mean, deviation = scaling([*devices, (np.full((9, 3), size), claimed)])
    assert (abs(mean - pooled.mean(0)) < 1.5 * pooled.std(0)).all()
    assert (abs(np.log2(deviation / pooled.std(0))) < 1.1).all()


def test_to_claim_more_examples_gains_nothing_even_where_a_rule_keeps_mostly_liars():
    updates = honest(9, noise=0.5) + honest(11, 1)
    plain, inflated = (aggregate("multi_krum", updates, weights=[n] * 9 + [50] * 11) for n in (50, 10**9))
    assert plain.update.tobytes() == inflated.update.tobytes()


@pytest.mark.parametrize("rule", ["clipped_mean", "median"])
def test_a_cohort_of_ignored_devices_leaves_the_model_still(rule):
    screening = Screening(RULES[rule](WeightedMean()).zero({}, LAYOUT), LAYOUT.size, list, {"a", "b"})
    for name in "ab":
        screening.accumulate(name, Contribution(5, np.ones(2), Delta.dense(np.float32(TRUTH)), np.ones(2)))
    assert not screening.report().update.any()


def test_foolsgold_krum_learns_from_honest_devices_that_are_alike_beside_one_liar():
    result = aggregate("foolsgold_krum", [*honest(7, noise=0.2), -TRUTH])
    assert along_truth(result) == pytest.approx(1, abs=0.1) and result.measurements["left_out"] >= 1


def test_foolsgold_krum_does_not_follow_sybils_that_are_three_fifths_of_the_fleet():
    rng = np.random.default_rng(2)
    aim = rng.normal(size=LAYOUT.size)
    result = aggregate(
        "foolsgold_krum", honest(8, noise=2) + list(aim + 0.05 * rng.normal(size=(12, LAYOUT.size)))
    )
    assert abs(result.update[: LAYOUT.size] @ aim / (aim @ aim)) < 0.2
