"""Noise, sampling and accounting, against independent calculations. Their randomness cannot be seeded, so
each statistical test fails by chance less than once in 10**8 runs."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, signal, stats

from fedling.federated import LocalResult, LocalSgd
from fedling.federated.private.dp_mean import DpMean
from fedling.foundation import Refusal
from fedling.privacy.accounting import Accountant
from fedling.privacy.noise import discrete_gaussian, gaussian_delta, noise, poisson_sample
from fedling.privacy.release import BudgetSpent
from fedling.quantization.projection import Projection

FLEET = [f"d{number}" for number in range(400)]
BUNDLE, WORK = SimpleNamespace(size=50_000), LocalSgd(0.1)


def independent_epsilon(releases, delta, step=2e-4):
    """Each release's privacy loss as a histogram, convolved. It shares nothing with dp-accounting."""
    masses, lowest = np.ones(1), 0
    for rate, multiplier in releases:
        edges = np.linspace(-8 * multiplier, 1 + 8 * multiplier, 100_001)
        x, cdf = (edges[1:] + edges[:-1]) / 2, stats.norm(0, multiplier).cdf
        weights = np.diff((1 - rate) * cdf(edges) + rate * cdf(edges - 1))
        loss = np.rint(np.log(1 - rate + rate * np.exp((x - 0.5) / multiplier**2)) / step).astype(int)
        masses = signal.fftconvolve(masses, np.bincount(loss - loss.min(), weights))
        lowest += loss.min()
    losses = step * (lowest + np.arange(len(masses)))
    return optimize.brentq(lambda e: masses @ -np.expm1(np.minimum(e - losses, 0)) - delta, 0, 60)


def spend(books, rounds, online=lambda _: FLEET, size=40):
    releases = []
    for done in range(rounds):
        releases.append(release := books.draw(online(done), size, done + 1, rounds))
        books.debit(release, release.names)
    return releases


@pytest.mark.parametrize("variance", [0.5, 4, 90])
def test_noise_has_the_discrete_gaussians_distribution(variance):
    draws, reach = discrete_gaussian(variance, 400_000), int(3.5 * variance**0.5)
    support = np.arange(-200, 201)
    odds = np.bincount(np.clip(support, -reach, reach) + reach, np.exp(-(support**2) / (2 * variance)))
    seen = np.bincount(np.clip(draws, -reach, reach) + reach)
    assert stats.chisquare(seen, odds / odds.sum() * len(draws)).pvalue > 1e-9
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.011


def test_wide_noise_is_gaussian():
    assert stats.kstest(noise(5000, 200_000) / 5000, "norm").pvalue > 1e-9


def test_a_poisson_sample_has_a_binomial_size():
    sizes = np.array([len(poisson_sample(FLEET, 0.1)) for _ in range(3000)])
    assert sizes.mean() == pytest.approx(40, abs=0.7) and sizes.var() == pytest.approx(36, abs=6)


def test_epsilon_with_sampling_equals_an_independent_calculation_as_the_fleet_shrinks():
    books = Accountant(3, 1e-6, amplified=True, surveys=True)
    releases = spend(books, 12, lambda done: FLEET if done < 6 else FLEET[:150])
    releases.append(survey := books.survey(FLEET, 1000))
    books.debit(survey, survey.names)
    assert sorted({release.rate for release in releases}) == pytest.approx([0.1, 40 / 150, 1])
    expected = independent_epsilon([(release.rate, release.multiplier) for release in releases], 1e-6)
    assert books.epsilon == pytest.approx(expected, rel=2e-3)
    assert 2.97 < books.epsilon <= 3 < books.epsilon_if_seen


def test_without_sampling_devices_take_turns_and_the_most_used_sets_epsilon():
    books = Accountant(2, 1e-5, amplified=False, surveys=False)
    releases = spend(books, 30)
    turns = [sum(name in release.names for release in releases) for name in FLEET]
    assert set(turns) == {3}
    assert books.epsilon == pytest.approx(
        independent_epsilon([(1, releases[0].multiplier)] * 3, 1e-5), rel=2e-3
    )
    assert 1.999 < books.epsilon <= 2
    assert gaussian_delta(2, 3 / releases[0].multiplier ** 2) == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize("amplified", [True, False])
def test_a_spent_budget_stays_spent_across_a_restart(tmp_path, amplified):
    def opened():
        return Accountant(4, 1e-6, amplified=amplified, surveys=False, path=tmp_path / "privacy")

    spend(books := opened(), 10)
    assert opened().epsilon == pytest.approx(books.epsilon, rel=1e-4)
    with pytest.raises(BudgetSpent):
        opened().draw(FLEET, 40, 11, 15)


@pytest.mark.parametrize("amplified", [True, False])
def test_more_rounds_and_absent_devices_are_planned_for(amplified):
    books = Accountant(4, 1e-6, amplified=amplified, surveys=False)
    for round in range(1, 13):
        online = FLEET[: 20 if round < 3 else 17]
        release = books.draw(online, 10, round, 4 if round == 1 else 12)
        books.debit(release, release.names)
        assert amplified or len(release.names) == 10
    assert 3.8 < books.epsilon <= 4


def test_a_device_that_dropped_out_pays_nothing():
    books = Accountant(2, 1e-5, amplified=False, surveys=False)
    release = books.draw(FLEET[:10], 10, 1, 1)
    books.debit(release, FLEET[:4])
    assert books.draw(FLEET[:10], 10, 1, 1).names == FLEET[4:10]


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize("scale", [0, 1e-3, 1e12])
def test_no_update_moves_the_sum_by_more_than_the_sensitivity(hidden, scale):
    mean, rng = (
        DpMean.planned("central", 1.0, 0.5, True, BUNDLE.size, 50, hidden),
        np.random.default_rng(0),
    )
    aimed = mean.projection.restore(np.eye(1, mean.projection.kept)[0], BUNDLE.size)
    for update in (rng.normal(size=BUNDLE.size), np.eye(1, BUNDLE.size)[0], aimed):
        lanes = mean.lanes(WORK, LocalResult(10**6, np.ones(2), scale * update), BUNDLE, rng)
        narrow, wide = lanes.shape.unpack(lanes.pack()).signed()
        assert math.hypot(np.linalg.norm(narrow), wide[1]) <= mean.sensitivity(0)
        mean.check(lanes)
    with pytest.raises(Refusal, match="longer than the clip"):
        mean.check(lanes.shape.of(np.full(lanes.shape.narrow, 5), np.zeros(2)))


@pytest.mark.parametrize(("where", "shares"), [("central", 1), ("shared", 20)])
def test_the_released_noise_is_the_multiplier_times_the_sensitivity(where, shares):
    mean = DpMean.planned(where, 2.0, 0.5, True, BUNDLE.size, 30, True)
    total = mean.shape(WORK, BUNDLE).zeros()
    for _ in range(shares):
        mean.with_noise(total, shares)
    assert stats.kstest(total.signed()[0] / (2 * mean.sensitivity(0)), "norm").pvalue > 1e-9
    assert total.signed()[0].std() == pytest.approx(2 * mean.sensitivity(0), rel=0.06)


@pytest.mark.parametrize("size", [7, 1000, 4099])
def test_a_projection_is_unbiased_and_whole_it_is_a_rotation(size):
    vector = np.random.default_rng(0).standard_cauchy(size).astype(np.float32)
    whole = Projection.keeping(2 * size, size, b"seed")
    assert whole.restore(whole.apply(vector), size) == pytest.approx(
        vector, abs=1e-5 * float(np.abs(vector).max())
    )
    halves = (Projection.keeping(size / 2, size, bytes([a, b])) for a in range(20) for b in range(20))
    mean = np.mean([half.restore(half.apply(vector), size) for half in halves], axis=0)
    assert np.linalg.norm(mean - vector) < 0.15 * np.linalg.norm(vector)
