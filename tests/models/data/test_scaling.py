import msgspec
import numpy as np
import pytest

from fedling.foundation import FedlingError
from fedling.models.data import Scaling, feature_moments, moments_size, scaling_from
from fedling.models.examples import Examples, InputSpec, Signature

SIGNATURE = Signature((InputSpec("site", (1,), "int32", 9), InputSpec("sensor", (5, 3), "float32")), ())


def test_summed_moments_give_the_pooled_mean_and_deviation():
    x = np.random.default_rng(0).normal([1e5, 0, 518.67], [2, 1e-6, 0], (3000, 5, 3)).astype(np.float32)
    pooled = Examples((np.ones((3000, 1), np.int32), x), ())
    parts = [feature_moments(pooled.take(part), SIGNATURE) for part in (slice(0), slice(7), slice(7, None))]
    assert {len(part) for part in parts} == {moments_size(SIGNATURE)}
    scaling = msgspec.msgpack.decode(
        msgspec.msgpack.encode(scaling_from(sum(parts), SIGNATURE)), type=Scaling
    )
    site, (mean, deviation) = scaling.arrays()
    exact = x.reshape(-1, 3).astype(np.float64)
    assert site is None
    np.testing.assert_allclose(mean, exact.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(deviation, [*exact.std(axis=0)[:2], 1], rtol=1e-5)
    scaled = scaling.apply(pooled)
    assert scaled.x[0] is pooled.x[0] and scaled.x[1].dtype == np.float32
    np.testing.assert_allclose(scaled.x[1].std(axis=(0, 1)), [1, 1, 0], atol=1e-3)


def test_sums_over_no_rows_are_refused():
    with pytest.raises(FedlingError, match="standardize"):
        scaling_from(np.zeros(moments_size(SIGNATURE)), SIGNATURE)
