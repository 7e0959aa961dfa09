import contextlib
import random
import tracemalloc

import msgspec
import numpy as np
import pytest

from fedling.foundation import Refusal, decoder_of, unpack
from fedling.quantization import (
    IMPORTANCE,
    Float32Codec,
    Layout,
    RawUpdate,
    RoundInfo,
    UpdateCodec,
    auto,
    update_codec,
)
from fedling.quantization.baselines import EightBit, EliasGamma, Float16, Qsgd, SparseTernary, TopK
from fedling.quantization.pruning import Carried, Sampled

LAYOUT = Layout(((40, 30), (30,), (3, 8, 12), ()))
CODECS = [
    Float32Codec(),
    Sampled(8),
    Carried(6),
    Float16(),
    EightBit(),
    Qsgd(8),
    TopK(20),
    SparseTernary(20),
    EliasGamma(2.0),
]


def an_update(seed=0):
    rng = np.random.default_rng(seed)
    update = rng.laplace(size=LAYOUT.size).astype(np.float32)
    update[:1200] += 2 * np.outer(rng.normal(size=40), rng.normal(size=30)).ravel()
    return update


def sent(codec, update, rng, layout=LAYOUT):
    return codec.decode(codec.encode(RawUpdate(update), layout, rng), layout).to_dense(layout.size)


def test_every_codec_is_tested_and_survives_the_wire():
    assert {type(codec) for codec in CODECS} == set(update_codec.CODECS.values())
    assert [decoder_of(UpdateCodec).decode(msgspec.msgpack.encode(codec)) for codec in CODECS] == CODECS


@pytest.mark.parametrize("fields", [None, [], "x", [[1]], [True, 8], [1.0, 8], [1], [1, 1000], [1, "8"]])
def test_a_malformed_codec_is_refused(fields):
    with pytest.raises(Refusal, match="malformed"):
        unpack(decoder_of(UpdateCodec), msgspec.msgpack.encode(fields))


def test_two_codecs_cannot_share_a_tag():
    class Twin(update_codec.TaggedCodec, frozen=True, tag=1):
        pass

    with pytest.raises(TypeError, match="Twin has the same tag as Sampled"):
        update_codec.register(Twin)


@pytest.mark.parametrize(
    "codec", [Sampled(8), Sampled(8, importance=1), Qsgd(8), EliasGamma(4.0), EightBit()], ids=repr
)
def test_random_rounding_is_unbiased(codec):
    update, rng = an_update(), np.random.default_rng(1)
    errors = np.array([sent(codec, update, rng) - update for _ in range(400)])
    # Unbiased errors average out as 1 / n; a bias would stay.
    assert (errors.mean(axis=0) ** 2).mean() < 1.3 * (errors**2).mean() / 400


@pytest.mark.parametrize("columns", [16, 35, 64, 200])
def test_rotated_pruning_is_unbiased_for_faint_spiky_and_empty_rows(columns):
    rng, layout = np.random.default_rng(0), Layout(((8, columns),))
    rows = rng.normal(size=(8, columns)) * np.array([[0], [0.01], [0.1], [0.3], [1], [5], [0], [0]])
    rows[6, 3], rows[7] = 2, 0.05
    update = rows.astype(np.float32).ravel()
    errors = np.array([sent(Sampled(0, rank=0), update, rng, layout) - update for _ in range(1500)])
    assert not errors[:, :columns].any()
    assert (np.abs(errors.mean(axis=0)) <= 4.5 * errors.std(axis=0) / 1500**0.5).all()


def test_rotated_pruning_adds_under_half_the_noise_of_random_rounding_for_fewer_bytes():
    rng, grouped, flat = np.random.default_rng(0), Layout(((400, 64),)), Layout(((400 * 64,),))
    update = rng.normal(size=flat.size).astype(np.float32)
    codecs = (Sampled(8, rank=0), grouped), (Sampled(9), flat)
    sizes = [len(codec.encode(RawUpdate(update), layout, rng)) for codec, layout in codecs]
    noise = [((sent(codec, update, rng, layout) - update) ** 2).sum() for codec, layout in codecs]
    assert sizes[0] < sizes[1] and noise[0] < noise[1] / 2


@pytest.mark.parametrize("codec", [codec for codec in CODECS if codec.carries_error], ids=repr)
def test_what_is_carried_forward_is_sent_in_the_end(codec):
    update, rng, carried = an_update(), np.random.default_rng(1), 0
    for _ in range(600):
        carried = carried + update
        carried -= sent(codec, carried, rng)
    assert np.linalg.norm(carried) < 0.1 * np.linalg.norm(600 * update)


@pytest.mark.parametrize("participation", [0.01, 1.0])
@pytest.mark.parametrize("scale", [2.0**-60, 2.0**40])
def test_auto_sends_the_same_at_any_scale(participation, scale):
    codec = auto().uplink(LAYOUT, RoundInfo(20, 100, participation))
    assert codec.carries_error == (participation == 1)
    plain, scaled = (
        sent(codec, an_update() * np.float32(s), np.random.default_rng(0)) / s for s in (1, scale)
    )
    np.testing.assert_allclose(scaled, plain, atol=1e-3)


def test_low_rank_terms_remove_more_error_for_fewer_bytes():
    rng, layout = np.random.default_rng(0), Layout(((300, 200),))
    update = (rng.normal(size=(300, 2)) @ rng.normal(size=(2, 200))).astype(np.float32).ravel()
    sizes, errors = {}, {}
    for rank in (0, 4):
        sizes[rank] = len(Carried(6, rank).encode(RawUpdate(update), layout, rng))
        errors[rank] = np.linalg.norm(sent(Carried(6, rank), update, rng, layout) - update)
    assert sizes[4] < sizes[0] / 3 and errors[4] < errors[0] / 3


def test_each_importance_score_favours_its_own_layer():
    rng, layout = np.random.default_rng(0), Layout(((5000,), (5000,), (5000,)))
    update = rng.normal(size=layout.size).astype(np.float32) * np.repeat(np.float32([1, 0.01, 1]), 5000)
    trained = RawUpdate(update, lambda: np.repeat(np.float32([1, 1, 100]), 5000))
    kept = {}
    for number, name in enumerate(IMPORTANCE):
        codec = Sampled(12, importance=number)
        kept[name] = layout.means(codec.decode(codec.encode(trained, layout, rng), layout).values != 0)
    assert kept["attention"][1] > 5 * kept["magnitude"][1]
    assert kept["sensitivity"][2] > 5 * kept["sensitivity"][0]


def test_elias_gamma_spends_the_bits_of_its_definition():
    update = np.zeros(LAYOUT.size, np.float32)
    update[4::5][:64] = 3  # runs of 5 take 5 bits, magnitudes of 3 take 3, and signs take 1
    coded = EliasGamma(1.0).encode(RawUpdate(update), LAYOUT, np.random.default_rng(0))
    assert sum(map(len, msgspec.msgpack.decode(coded))) == 64 * 9 // 8


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_an_update_of_zeros_is_fine(codec):
    assert np.abs(sent(codec, np.zeros(LAYOUT.size, np.float32), np.random.default_rng(0))).max() < 1e-20


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_mutated_updates_are_refused_or_fit_and_never_take_much_memory(codec):
    coded, rng = codec.encode(RawUpdate(an_update()), LAYOUT, np.random.default_rng(0)), random.Random(0)
    tracemalloc.start()
    for _ in range(400):
        mutant = bytearray(coded[: rng.choice([None, None, rng.randrange(1, len(coded))])])
        for _ in range(rng.randrange(1, 4)):
            mutant[rng.randrange(rng.choice([min(24, len(mutant)), len(mutant)]))] = rng.randrange(256)
        with contextlib.suppress(Refusal), np.errstate(all="ignore"):
            assert codec.decode(bytes(mutant), LAYOUT).to_dense(LAYOUT.size).shape == (LAYOUT.size,)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1_000_000


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_what_is_left_is_the_update_less_what_arrives(codec):
    coded, left = codec.encode_leaving(RawUpdate(an_update()), LAYOUT, np.random.default_rng(0))
    np.testing.assert_allclose(
        left + codec.decode(coded, LAYOUT).to_dense(LAYOUT.size), an_update(), atol=1e-5
    )
