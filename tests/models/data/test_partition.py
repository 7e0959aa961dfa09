import pickle

import numpy as np
import pytest

from fedling.foundation import FedlingError
from fedling.models.data import DataSettings, device_sources, resolve_schema
from fedling.models.examples import InputSpec, Signature, TargetSpec

SIGNATURE = Signature((InputSpec("in", (1,), "float32"),), (TargetSpec("out", (10,), "one_hot", 10),))


def fleet(train, seed=0, **keys):
    """Each device's inputs, which in these tests number the rows."""
    settings = DataSettings(train=str(train), **keys)
    schema = resolve_schema(settings, SIGNATURE)
    sources = pickle.loads(pickle.dumps(device_sources(settings, seed)))
    return {
        name: one.read(schema, SIGNATURE).x[0].ravel().astype(int).tolist() for name, one in sources.items()
    }


@pytest.fixture
def digits(tmp_path):
    rows = np.arange(2000)
    np.savez(tmp_path / "all.npz", x=rows, y=rows % 10, writer=rows // 500)
    return tmp_path / "all.npz"


@pytest.mark.parametrize(
    ("keys", "fewest", "most"),
    [
        ({"split": "iid"}, 9.5, 10),
        ({"split": "dirichlet", "alpha": 100}, 9.5, 10),
        ({"split": "dirichlet", "alpha": 0.001}, 1, 2),
        ({"split": "shards"}, 1.5, 2),
    ],
)
def test_every_row_goes_to_one_device_with_the_asked_skew(digits, keys, fewest, most):
    devices = fleet(digits, devices=20, **keys)
    assert len(devices) == 20 and all(devices.values())
    assert sorted(row for rows in devices.values() for row in rows) == list(range(2000))
    assert fewest <= np.mean([len({row % 10 for row in rows}) for rows in devices.values()]) <= most
    assert devices != fleet(digits, seed=1, devices=20, **keys)
    assert devices == fleet(digits, devices=20, **keys)


def test_users_become_devices(digits, tmp_path):
    assert fleet(digits, user="writer")["2"] == list(range(1000, 1500))
    assert len(fleet(digits, user="writer", devices=3)) == 3
    long = "n" * 70
    users = ["ann", "1", " ann ", "1.0", '"1,000"', long + "a", long + "b", f"{1:.18e}"]
    (tmp_path / "u.csv").write_text("a,y,Who\n" + "".join(f"{i},0,{u}\n" for i, u in enumerate(users)))
    devices = fleet(tmp_path / "u.csv", user="who")
    assert (devices["ann"], devices["1"], devices["1,000"], len(devices)) == ([0, 2], [1, 3, 7], [4], 5)
    assert max(map(len, devices)) == 64


def test_a_folder_has_a_device_for_each_file_or_folder(tmp_path):
    (tmp_path / "bob").mkdir()
    for row, name in enumerate(["ann.csv", "bob/1.csv", "bob/2.csv", ".hidden.csv"]):
        (tmp_path / name).write_text(f"a,y\n{row},0\n")
    assert fleet(tmp_path) == {"ann": [0], "bob": [1, 2]}
    (tmp_path / "bob.csv").write_text("a,y\n9,0\n")
    with pytest.raises(FedlingError, match="same device name"):
        fleet(tmp_path)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"split": "user"}, "needs `user`"),
        ({"user": "author"}, "no array is called 'author'"),
        ({"user": "writer", "devices": 5}, "only 4"),
        ({"devices": 2001}, "cannot be split"),
    ],
)
def test_an_impossible_split_is_refused(digits, keys, cause):
    with pytest.raises(FedlingError, match=cause):
        fleet(digits, **keys)
