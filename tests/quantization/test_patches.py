import contextlib
import random

import numpy as np
import pytest

from fedling.foundation import Refusal
from fedling.quantization import (
    Layout,
    ModelBasis,
    ModelPublisher,
    Patch,
    PatchHistory,
    RoundInfo,
    ServerStep,
    apply_patch,
    auto,
    decode_origin,
)
from fedling.quantization.baselines import EightBit, Float16, SparseTernary
from fedling.quantization.baselines.codec_publisher import CodecPublisher
from fedling.quantization.origin import encode_origin
from fedling.quantization.published_model import make_patch

LAYOUT = Layout(((300, 100), (100,), (3, 40, 90)), state_size=4)
DOWNLINKS = [
    auto().downlink,
    ModelPublisher(),
    CodecPublisher(Float16()),
    CodecPublisher(EightBit()),
    CodecPublisher(SparseTernary(27)),
]


def walk(downlink, rounds=25, scale=1.0):
    """The models published for weights that drift in a few directions and jitter in all."""
    rng = np.random.default_rng(0)
    weights = (scale * rng.normal(0, 0.1, LAYOUT.size + 4)).astype(np.float32)
    coded, weights = downlink.origin(weights, LAYOUT, (True, False, False), 0)
    basis = ModelBasis(LAYOUT, decode_origin(coded, LAYOUT))
    memory, model = downlink.first(weights, basis)
    drift, models = np.outer(rng.normal(size=300), rng.normal(size=100)).ravel(), [model]
    for number in range(1, rounds + 1):
        change = rng.normal(size=LAYOUT.size)
        change[: len(drift)] += 2 * drift
        change = (scale * 0.001 * change).astype(np.float32)
        weights = weights + np.append(change, np.float32([scale] * 4))
        memory, model = downlink.publish(
            memory, model, ServerStep(weights, change, change, RoundInfo(number, rounds, 1.0)), basis
        )
        models.append(model)
    return basis, models, weights


@pytest.mark.parametrize("downlink", DOWNLINKS, ids=repr)
def test_a_patch_from_any_version_or_none_gives_the_very_same_weights(downlink):
    basis, models, _ = walk(downlink)
    for base in (None, *models[:-1:4]):
        patched = apply_patch(base, make_patch(base, models[-1], basis), basis)
        assert (
            patched.weights.tobytes() == models[-1].weights.tobytes() and patched.digest == models[-1].digest
        )


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_grid_follows_the_weights_cheaply_at_any_scale(scale):
    basis, models, weights = walk(auto().downlink, 60, scale)
    moved, behind = (
        np.linalg.norm((weights - model.weights)[: LAYOUT.size]) for model in (models[0], models[-1])
    )
    assert behind < 0.1 * moved and models[-1].weights[-4:].tolist() == weights[-4:].tolist()
    assert 8 * len(make_patch(models[24], models[25], basis)) < 0.25 * LAYOUT.size


def test_history_is_bounded_and_a_device_that_is_current_gets_no_patch():
    basis, models, _ = walk(auto().downlink)
    history, held = PatchHistory(basis, 5 * models[-1].grid.levels.nbytes), {model.digest for model in models}
    for model in models:
        history.advance(model, held - {models[-3].digest})
    assert history.patch_from(models[-1].digest) == Patch(models[-1].digest, b"", models[-1].digest)
    assert history.patch_from(models[-2].digest).base == models[-2].digest
    snapshot = Patch(b"", make_patch(None, models[-1], basis), models[-1].digest)
    assert (
        history.patch_from(models[-3].digest)
        == history.patch_from(models[5].digest)
        == history.patch_from(b"")
        == snapshot
    )


def test_short_patches_bring_a_device_closer_until_it_is_there():
    basis, models, _ = walk(auto().downlink)
    history, target, held, distances = PatchHistory(basis), models[-1], None, []
    history.advance(target, ())
    while held is None or held.digest != target.digest:
        patch = history.patch_from(held.digest if held else b"", 700)
        held = apply_patch(held, patch.content, basis)
        assert len(patch.content) <= 700 and held.digest == patch.result and len(distances) < 50
        distances.append(np.linalg.norm(held.weights - target.weights))
    assert len(distances) > 3 and distances == sorted(distances, reverse=True)


def test_fresh_weights_travel_as_a_seed_and_learned_ones_nearly_as_they_are():
    weights = np.random.default_rng(0).normal(0.5, 0.1, LAYOUT.size).astype(np.float32) - 0.5
    coded, start = encode_origin(weights, LAYOUT, (True, True, True), 0)
    assert len(coded) < 300 and start[:30_000].std() == pytest.approx(0.1, rel=0.03)
    assert np.abs(decode_origin(coded, LAYOUT) - start).max() < 0.001
    coded, start = encode_origin(weights, LAYOUT, (False, False, False), 0)
    assert (start == weights).all() and np.abs(decode_origin(coded, LAYOUT) - weights).max() < 0.004
    assert 8 * len(coded) < 6.5 * LAYOUT.size


def test_mutated_patches_are_refused_or_give_a_model_of_the_right_size():
    basis, models, _ = walk(auto().downlink, 8)
    patch, rng = make_patch(models[-2], models[-1], basis), random.Random(0)
    for _ in range(600):
        mutant = bytearray(patch)
        mutant[rng.randrange(rng.choice([60, len(patch)]))] = rng.randrange(256)
        with contextlib.suppress(Refusal):
            assert apply_patch(models[-2], bytes(mutant), basis).weights.shape == (LAYOUT.size + 4,)
