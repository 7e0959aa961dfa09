import io
import zipfile

import numpy as np
import pytest

from fedling.models.data import DataError, Schema, read_examples
from fedling.models.examples import InputSpec, Signature, TargetSpec

IMAGE = InputSpec("image", (2, 3, 1), "float32")
CLASS = TargetSpec("kind", (), "class_id", 3)
X = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)


def read(tmp_path, inputs=(IMAGE,), target=CLASS, classes=(), **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return read_examples(
        tmp_path / "data.npz", Schema(target_classes=(classes,)), Signature(inputs, (target,))
    )


@pytest.mark.parametrize("x", [X, X[..., None], X.reshape(2, 6), np.asfortranarray(X.astype(">f8"))])
def test_harmless_shapes_and_types_are_converted(tmp_path, x):
    found = read(tmp_path, X=x, y=[0, 2]).x[0]
    assert found.dtype == np.float32 and found.flags.c_contiguous
    assert np.array_equal(found, X[..., None])


@pytest.mark.parametrize(
    ("target", "classes", "y", "expected"),
    [
        (CLASS, (), [[2.0], [0.0]], [2, 0]),
        (CLASS, (), [[0, 0, 1], [1, 0, 0]], [2, 0]),
        (CLASS, ("a", "b", "c"), [" C", "a"], [2, 0]),
        (CLASS, ("a", "b", "c"), [b"c", b"a"], [2, 0]),
        (CLASS, ("a", "b", "c"), [2, 0], [2, 0]),
        (CLASS, ("1", "2", "3"), [3.0, 1.0], [2, 0]),
        (TargetSpec("t", (2,), "class_id", 3, -1), (), [[1, -1], [0, 2]], [[1, -1], [0, 2]]),
        (TargetSpec("t", (2,), "class_id", 3), ("1", "2", "3"), [[1, 2], [2, 3]], [[0, 1], [1, 2]]),
        (TargetSpec("t", (3,), "one_hot", 3), (), [2, 0], [[0, 0, 1], [1, 0, 0]]),
        (TargetSpec("t", (3,), "one_hot", 3), ("1", "2", "3"), np.eye(3)[:2], [[1, 0, 0], [0, 1, 0]]),
        (TargetSpec("t", (1,), "binary"), (), [True, False], [[1], [0]]),
        (TargetSpec("t", (1,), "binary"), ("0", "1"), [True, False], [[1], [0]]),
        (TargetSpec("t", (1,), "binary"), ("no", "yes"), ["Yes", "no"], [[1], [0]]),
        (TargetSpec("t", (1,), "value"), (), [1.5, -2], [[1.5], [-2]]),
    ],
)
def test_labels_become_what_the_loss_wants(tmp_path, target, classes, y, expected):
    found = read(tmp_path, target=target, classes=classes, x=X, y=y).y[0]
    assert found.tolist() == expected
    assert found.dtype == (np.int32 if target.kind == "class_id" else np.float32)


@pytest.mark.parametrize("names", [("x0", "x1", "y0"), ("image", "site", "kind")])
def test_several_inputs_go_by_number_or_name(tmp_path, names):
    inputs = (IMAGE, InputSpec("site", (1,), "int32", ids=4))
    examples = read(tmp_path, inputs, **dict(zip(names, (X, [3.0, 1.0], [0, 1]), strict=True)))
    assert examples.x[1].tolist() == [[3], [1]]
    with pytest.raises(DataError, match=r"row 1.*from 0 to 3"):
        read(tmp_path, inputs, **dict(zip(names, (X, [3, 4], [0, 1]), strict=True)))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X}, "no array is called 'y'"),
        ({"x": X, "y": [0]}, "has 1 rows, but array 'x' has 2"),
        ({"x": X[:0], "y": []}, "empty"),
        ({"x": X.transpose(0, 2, 1), "y": [0, 1]}, r"shape \(3, 2\).*transpose"),
        ({"x": np.where(X == 10, np.nan, X), "y": [0, 1]}, r"row 1, x\[1, 1, 1\]: a value is missing"),
        ({"x": np.where(X == 10, np.inf, X).astype(np.float16), "y": [0, 1]}, "infinite"),
        ({"x": X * 1e300, "y": [0, 1]}, "too large"),
        ({"x": X * 1j, "y": [0, 1]}, "real numbers"),
        ({"x": X, "y": [0, 3]}, r"y\[1\]: unknown label"),
        ({"x": X, "y": [0, 0.5]}, "unknown label"),
        ({"x": X, "y": ["cat", "dog"]}, "`classes`"),
        ({"x": X, "y": [[1, 0, 0], [1, 1, 0]]}, "row 1.*not one-hot"),
        ({"x": X, "y": np.array([0, None])}, "Python objects"),
        ({"x": X, "y": [0, 1], "sample_weight": [1, -1]}, "negative"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, **arrays)


def test_a_damaged_file_is_refused_or_read_truly(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, x=X, y=[0, 1])
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x0C]) + whole[place + 1 :]):
            path.write_bytes(content)
            try:
                examples = read_examples(path, Schema(), Signature((IMAGE,), (CLASS,)))
            except DataError:
                refused += 1
            else:
                assert np.array_equal(examples.x[0][..., 0], X) and examples.y[0].tolist() == [0, 1]
    assert refused > len(whole)


def test_an_enormous_array_is_refused_from_its_header(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (10**12, 6)}
    )
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(DataError, match="the limit is"):
        read_examples(tmp_path / "bomb.npz", Schema(), Signature((IMAGE,), (CLASS,)))
