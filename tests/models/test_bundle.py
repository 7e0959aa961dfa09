import lzma
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from fedling.foundation import FedlingError, Refusal
from fedling.models import bundle as bundle_module
from fedling.models.bundle import Bundle, Export
from fedling.models.graph import ROWS, per_row


def test_a_bundle_survives_the_wire(small_export):
    bundle = small_export.bundle
    assert Bundle.from_bytes(bundle.to_bytes()) == bundle
    assert bundle.size == bundle.trainable_size == bundle.parameters == 7 * 20 + 21 * 20 + 21 * 3


@given(st.integers(0, 10**8), st.integers(-(2**31), 2**31))
def test_a_size_is_read_back_as_it_depends_on_the_rows(slope, rest):
    assert per_row(slope * ROWS + rest) == (slope, rest)


def test_damage_anywhere_is_refused(small_export):
    data = small_export.bundle.to_bytes()
    for position in range(len(data)):
        with pytest.raises(Refusal):
            Bundle.from_bytes(data[:position])
        try:
            read = Bundle.from_bytes(data[:position] + bytes([data[position] ^ 0x10]) + data[position + 1 :])
        except Refusal:
            continue
        assert read == small_export.bundle  # the compressor's last bytes have slack
    with pytest.raises(Refusal):
        Bundle.from_bytes(data + b"\0")


def test_another_format_is_named(small_export):
    data = small_export.bundle.to_bytes()
    with pytest.raises(Refusal, match="format 9"):
        Bundle.from_bytes(data[:3] + b"\x09" + data[4:])


def test_decompression_is_bounded(small_export, monkeypatch):
    monkeypatch.setattr(bundle_module, "_MAX_BYTES", 10_000)
    plain = bytes(1_000_000)
    bomb = lzma.compress(plain, lzma.FORMAT_RAW, filters=bundle_module._LZMA)
    with pytest.raises(Refusal, match="too large"):
        Bundle.from_bytes(small_export.bundle.to_bytes()[:4] + zlib.crc32(plain).to_bytes(4, "little") + bomb)


def with_train_graph(bundle, **changes):
    return replace(bundle, graphs=bundle.graphs | {"train": replace(bundle.graphs["train"], **changes)})


def with_first_operator(bundle, **changes):
    first, *rest = bundle.graphs["train"].operators
    return with_train_graph(bundle, operators=(replace(first, **changes), *rest))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda b: replace(b, graphs={}),
        lambda b: replace(b, constants=()),
        lambda b: replace(b, tensors=b.tensors[1:]),
        lambda b: replace(b, batch_size=0),
        lambda b: replace(b, batch_size=2**40),
        lambda b: replace(b, sums_size=1),
        lambda b: replace(b, metric_names=("loss",)),
        lambda b: with_train_graph(b, operands=(-1, *b.graphs["train"].operands[1:])),
        lambda b: with_train_graph(b, steps=(10**6, *b.graphs["train"].steps[1:])),
        lambda b: with_train_graph(b, outputs=(10**6,)),
        lambda b: with_first_operator(b, builtin="CUSTOM"),
        lambda b: with_first_operator(b, shape=(2**20, 2**20)),
    ],
)
def test_an_intact_but_inconsistent_bundle_is_refused(small_export, spoil):
    with pytest.raises(Refusal):
        Bundle.from_bytes(spoil(small_export.bundle).to_bytes())


def test_an_export_is_saved_and_loaded(small_export, tmp_path):
    small_export.save(tmp_path / "model")
    loaded = Export.load(tmp_path / "model")
    assert (loaded.bundle, loaded.fresh) == (small_export.bundle, small_export.fresh)
    np.testing.assert_array_equal(loaded.weights, small_export.weights)


def test_a_bad_export_file_is_named(small_export, tmp_path):
    path = tmp_path / "model"
    with pytest.raises(FedlingError, match="model: cannot read"):
        Export.load(path)
    with pytest.raises(FedlingError, match="cannot write"):
        small_export.save(path / "nowhere")
    small_export.save(path)
    data = path.read_bytes()
    for damaged in (b"", data[:-1], data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]):
        path.write_bytes(damaged)
        with pytest.raises(FedlingError, match="model: not a usable export"):
            Export.load(path)
