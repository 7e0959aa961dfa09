import json

import msgspec
import pytest

from fedling.coordinator import Fleet
from fedling.experiment import load_task
from fedling.foundation import FedlingError
from fedling.parties import Party, run_party
from fedling.protocol import Broker, Identity
from fedling.protocol.floor import Floor
from support.parties import X, parties_of, train, write_vertical
from support.processes import wait_for

LOOPBACK = "mqtt://127.0.0.1:1"  # never reached


@pytest.mark.slow
def test_enrolled_parties_finish_though_a_member_and_the_host_are_killed(real_fleet, start, tmp_path):
    task = write_vertical(tmp_path / "task")
    task.write_text(task.read_text().replace("rounds = 4", "rounds = 60"))
    for name in ("shop", "phone"):
        (task.parent / "train" / name).mkdir(parents=True)  # the fleet enrols these names
    parties_of(task, tmp_path / "warm")  # exports, so that no process needs TensorFlow
    fleet = real_fleet(task).start_broker()

    def peer(name):
        who = ("--fleet", fleet.folder) if name == "bank" else ("--identity", fleet.identity_file(name))
        return start("peer", task, "--out", fleet.run if name == "bank" else tmp_path / name, *who)

    peers = {name: peer(name) for name in ("shop", "bank", "phone")}
    for name in ("shop", "bank"):
        done = len(fleet.history())
        wait_for(lambda done=done: len(fleet.history()) > done + 1, lambda: peers["bank"].output)
        peers[name].kill()
        assert len(fleet.history()) < 60
        peers[name] = peer(name)
    for own in peers.values():
        own.succeeds()
    summary = json.loads((fleet.run / "summary.json").read_text())
    assert list(fleet.history()) == list(range(1, 61))
    assert summary["metrics"]["accuracy"] > 0.8
    assert len((fleet.run / "predictions.csv").read_text().splitlines()) == 101
    assert [path.name for path in (tmp_path / "shop").glob("*.tflite")] == ["encoder.tflite"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Give the host its fleet's folder"),
        ({"broker": LOOPBACK}, "a broker and a name"),
        ({"broker": LOOPBACK, "name": "shpo"}, "Did you mean 'shop'"),
        ({"broker": LOOPBACK, "name": "shop", "data": "absent.csv"}, "absent.csv: no such file"),
    ],
)
def test_a_party_that_cannot_start_says_why(tmp_path, options, cause):
    with pytest.raises(FedlingError, match=cause):
        run_party(write_vertical(tmp_path / "task"), tmp_path / "run", **options)


def test_a_real_party_resumes_its_own_secret_but_never_a_simulations(tmp_path):
    train(task := write_vertical(tmp_path / "task"), run := tmp_path / "run", training={"rounds": 1})
    for name, folder, seed in (("bank", run, 0), ("shop", run / "parties/shop", 0), ("phone", run, 1)):
        kept = (folder / "checkpoint").read_bytes()
        with pytest.raises(FedlingError, match="holds a simulation, whose secrets follow from"):
            run_party(load_task(task, training={"seed": seed}), folder, name=name, broker=LOOPBACK)
        assert (folder / "checkpoint").read_bytes() == kept
    real = Party(load_task(task), "shop", tmp_path)
    real.begin(b"", X[0], 1).write(tmp_path)
    assert Party(load_task(task), "shop", tmp_path).secret == real.secret


def test_an_identity_that_requires_masking_is_no_party(tmp_path):
    Fleet.create(tmp_path / "fleet", Broker("127.0.0.1", 1)).enroll(["shop"])
    file = tmp_path / "fleet/identities/shop.json"
    msgspec.structs.replace(Identity.load(file), floor=Floor(secure_aggregation=True)).save(file)
    with pytest.raises(FedlingError, match="requires secure aggregation"):
        run_party(write_vertical(tmp_path / "task"), tmp_path / "run", identity=file)
