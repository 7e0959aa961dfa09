import contextlib
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedling.foundation import Refusal
from fedling.quantization import Delta, bit_packing, entropy_coding


@given(
    st.lists(
        st.integers(0, 57).flatmap(lambda w: st.tuples(st.integers(0, 2**w - 1), st.just(w))), max_size=60
    )
)
def test_packed_fields_are_those_of_one_long_integer(fields):
    values, widths = (np.array([field[i] for field in fields], np.uint64) for i in (0, 1))
    number = bits = 0
    for value, width in fields:
        number, bits = number | value << bits, bits + width
    packed = bit_packing.pack(values, widths)
    assert packed == number.to_bytes((bits + 7) // 8, "little")
    assert bit_packing.unpack(b"xy" + packed, widths, 2)[0].tolist() == values.tolist()


@given(
    st.dictionaries(st.integers(0, entropy_coding.MAX_SIZE - 1), st.integers(-(2**24), 2**24).filter(bool))
)
def test_any_sparse_integers_come_back(entries):
    indices = np.array(sorted(entries), np.int64)
    coded = entropy_coding.encode(Delta(indices, np.array([entries[i] for i in indices], np.int32)))
    decoded = entropy_coding.decode(coded, entropy_coding.MAX_SIZE)
    assert dict(zip(decoded.indices.tolist(), decoded.values.tolist(), strict=True)) == entries


@pytest.mark.parametrize("deviation", [0.18, 0.25, 0.4, 0.6, 1, 3, 30])
def test_the_size_is_within_seven_percent_of_the_entropy(deviation):
    integers = np.rint(np.random.default_rng(0).normal(0, deviation, 200_000)).astype(np.int32)
    shares = np.unique(integers, return_counts=True)[1] / len(integers)
    coded = entropy_coding.encode(entropy_coding.nonzero(integers))
    assert 8 * len(coded) < 1.07 * len(integers) * -(shares * np.log2(shares)).sum()
    assert (entropy_coding.decode(coded, len(integers)).to_dense(len(integers)) == integers).all()


def test_entries_past_the_end_and_bombs_are_refused():
    with pytest.raises(Refusal, match="misshapen"):
        entropy_coding.decode(entropy_coding.encode(Delta(np.array([10]), np.array([1]))), 10)
    with pytest.raises(Refusal, match="corrupt"):
        entropy_coding.decode(b"\0" + zlib.compress(bytes(50_000_000), wbits=-15), 60_000_000)


@given(st.binary(max_size=100))
def test_noise_is_refused_or_in_range(noise):
    with contextlib.suppress(Refusal):
        assert all(0 <= index < 500 for index in entropy_coding.decode(noise, 500).indices)
