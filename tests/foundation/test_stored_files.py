import os

import msgspec
import numpy as np
import pytest

from fedling.foundation import FedlingError, StoredFormat, byte_size, locked, write_atomically


class Thing(msgspec.Struct):
    array: np.ndarray
    state: dict


FORMAT = StoredFormat("thing", 1, Thing)


def test_arrays_and_plain_state_come_back(tmp_path):
    FORMAT.write(
        tmp_path / "f", Thing(np.arange(6, dtype="i2").reshape(2, 3).T, {"v": np.zeros(0), "n": np.int64(3)})
    )
    thing = FORMAT.read(tmp_path / "f")
    assert thing.array.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert thing.state["n"] == 3 and thing.state["v"].shape == (0,)


def test_any_changed_byte_is_noticed(tmp_path):
    FORMAT.write(tmp_path / "f", Thing(np.ones(3), {}))
    content = (tmp_path / "f").read_bytes()
    for index in range(len(content)):
        (tmp_path / "f").write_bytes(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
        with pytest.raises(FedlingError):
            FORMAT.read(tmp_path / "f")


def test_a_newer_format_names_both_versions(tmp_path):
    StoredFormat("thing", 2, Thing).write(tmp_path / "f", Thing(np.ones(3), {}))
    with pytest.raises(FedlingError, match=r"version 2.*version 1"):
        FORMAT.read(tmp_path / "f")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_atomically(tmp_path / "f", b"old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "f", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("f", b"old")]


def test_a_folder_has_one_user_at_a_time(tmp_path):
    with (
        locked(tmp_path, "device"),
        pytest.raises(FedlingError, match="Another device"),
        locked(tmp_path, "device"),
    ):
        pass


def test_sizes_read_well():
    assert [byte_size(n) for n in (0, 999, 999.6, 1234567)] == ["0 B", "999 B", "1 kB", "1.23 MB"]
