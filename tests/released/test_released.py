"""What each release left on its users' disks still opens, whole, and goes on.

These tests use only commands, documented calls and documented files. If one fails, mend Fedling: the
releases' folders never change. `make.py` says what is in them.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released.make import (
    ADDED_ROWS,
    DEVICES,
    METER_FLOOR,
    METERS,
    ROUNDS,
    ROWS,
    SIMULATED,
    STOPPED_AT,
    devices,
    fedling,
    fleet_broker,
    peers,
    predictions_on_devices,
    resume_on_loopback,
    running,
)

from fedling.coordinator import embedded_broker
from fedling.edge_client import LocalModel
from fedling.experiment import finish, load_task
from fedling.experiment.ledger_check import verify_ledger
from fedling.experiment.monitoring import open_runs
from fedling.experiment.suspects import read_suspects
from fedling.firmware_sim import simulate
from fedling.models import TfliteModel

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/recorded.json"))
ROUND_OF_RUN = {
    **{f"{task}/run": STOPPED_AT for task in (*SIMULATED, "enrolled", "local-noise", "loopback", "vertical")},
    "peers/pi-1": STOPPED_AT,
    "rolled-back/run": STOPPED_AT - 1,
}
FLOAT_TOLERANCE = 1e-4  # of a probability or a loss, between processors


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def root(request, tmp_path):
    """A copy of a release's folder."""
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture
def recorded(root):
    return json.loads((root / "recorded.json").read_text())


@pytest.fixture
def with_mosquitto(program):
    program("mosquitto")


def json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def history(run):
    return {line["round"]: line for line in json_lines(run / "history.jsonl") if "round" in line}


def summary(run):
    return json.loads((run / "summary.json").read_text())


def examples_credited(run):
    """By device, in the last round."""
    return {name: examples for name, _, examples, _ in json_lines(run / "ledger.jsonl")[-1]["credits"]}


def signing_keys(run):
    """Those that have signed the ledger: a coordinator's, a host's or a peer's."""
    return {entry["opening"][2][1] for entry in json_lines(run / "ledger.jsonl") if entry.get("opening")}


def device_keys(run):
    entries = json_lines(run / "ledger.jsonl")
    return {(name, key) for entry in entries for name, key, _ in entry.get("signers") or ()}


def loss_on_test_file(root, run):
    """Of the run's model.tflite, computed here."""
    _, *rows = csv.reader((root / "test.csv").read_text().splitlines())
    (scores,) = TfliteModel(run / "model.tflite").predict(np.array([row[:-1] for row in rows], float))
    classes = summary(run)["classes"]
    return -np.mean([np.log(score[classes.index(row[-1])]) for score, row in zip(scores, rows, strict=True)])


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=FLOAT_TOLERANCE, err_msg=name)


class Before:
    """A run's past, to compare with the run once it has gone on."""

    def __init__(self, run):
        self.run, self.history, self.keys = run, history(run), signing_keys(run)
        self.ledger, self.head = (run / "ledger.jsonl").read_bytes(), verify_ledger(run).head

    def assert_continued(self):
        now, last = history(self.run), max(self.history)
        assert list(now) == list(range(1, ROUNDS + 1))
        for round, line in self.history.items():
            assert {key: now[round][key] for key in line} == line
        assert summary(self.run)["rounds"] == ROUNDS

        assert (self.run / "ledger.jsonl").read_bytes().startswith(self.ledger)
        added = json_lines(self.run / "ledger.jsonl")[self.ledger.count(b"\n") :]
        trained = {entry["round"] for entry in added if not entry.get("opening")}
        assert trained == set(range(last + 1, ROUNDS + 1))
        assert self.keys == signing_keys(self.run)
        report = verify_ledger(self.run, heads=[self.head])
        assert report.valid, report.problems


def resume(root, task):
    before = Before(run := root / task / "run")
    simulate(root / task, run, cores=1)
    before.assert_continued()
    return run


def serve_on_fleet(root, task, names, out="run"):
    folder = root / task
    with fleet_broker(root), running(*devices(root, task, names)) as wait:
        where = ("--fleet", root / "fleet", "--bundle", root / "model.bundle", "--wait")
        fedling("serve", folder, "--out", folder / out, *where)
        wait()
    return folder / out


def assert_spending_went_on(run):
    """A run that forgot its account would spread the whole budget over the rounds that are left."""
    spent = [line["privacy"] for line in history(run).values()]
    epsilons = [one["epsilon"] for one in spent]
    assert epsilons == sorted(set(epsilons))
    assert epsilons[-1] == pytest.approx(spent[0]["budget_epsilon"], rel=0.02)
    assert spent[-1]["noise_multiplier"] == pytest.approx(spent[0]["noise_multiplier"], rel=0.02)


def test_the_first_release_is_among_them():
    assert "0.1.0" in [folder.name for folder in RELEASES]


@pytest.mark.parametrize("name", ROUND_OF_RUN)
def test_the_dashboard_and_the_ledger_check_read_a_run(root, name):
    run, round = root / name, ROUND_OF_RUN[name]
    (view,) = open_runs([run])
    assert view.status().round == round
    losses = [line["metrics"]["loss"] for line in history(run).values() if line["metrics"]]
    assert list(view.curves()["metrics/loss"].value) == pytest.approx(losses, rel=1e-3)
    report = verify_ledger(run)
    assert (report.valid, report.problems, report.rounds) == (True, [], round)


def test_a_finished_model_predicts_as_it_did(root, recorded):
    (scores,) = TfliteModel(root / "model.tflite").predict(np.array(recorded["rows"]))
    np.testing.assert_allclose(scores, recorded["model.tflite"], atol=FLOAT_TOLERANCE)


@pytest.mark.parametrize("task", ["enrolled", "local-noise", "loopback"])
def test_devices_predict_as_they_did(root, recorded, task):
    assert_close(predictions_on_devices(root, task, recorded["rows"]), recorded["devices"][task])
    for state in (root / task / "state").iterdir():
        model = LocalModel(state)
        assert (model.round, model.classes) == (STOPPED_AT, ("healthy", "overloaded", "worn"))


@pytest.mark.parametrize(
    ("name", "witness"),
    [("enrolled/run", "enrolled/state/pi-2"), ("vertical/run", "vertical/run/parties/shop")],
)
def test_a_kept_head_still_exposes_a_cut_ledger(root, name, witness):
    run, heads = root / name, [root / witness]
    assert verify_ledger(run, heads=heads).valid
    (run / "checkpoint").unlink()
    *kept, _ = (run / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    (run / "ledger.jsonl").write_bytes(b"".join(kept))
    assert verify_ledger(run).valid
    assert not verify_ledger(run, heads=heads).valid


@pytest.mark.slow
def test_finish_writes_the_last_model_and_after_a_rollback_an_earlier_one(root, recorded):
    task, run = root / "enrolled", root / "enrolled/run"
    model_hash, past = summary(run)["model_hash"], history(run)
    assert finish(task, run).model_hash == model_hash
    (scores,) = TfliteModel(run / "model.tflite").predict(np.array(recorded["rows"]))
    np.testing.assert_allclose(scores, recorded["model.tflite"], atol=FLOAT_TOLERANCE)

    fedling("rollback", run, 1)
    assert finish(task, run).rounds == 1
    assert loss_on_test_file(root, run) == pytest.approx(past[1]["metrics"]["loss"], abs=FLOAT_TOLERANCE)
    assert verify_ledger(run).valid


def test_a_rollback_can_be_undone(root):
    run = root / "rolled-back/run"
    undone = history(run / "undone")[STOPPED_AT]
    fedling("rollback", run, STOPPED_AT)
    assert history(run)[STOPPED_AT]["metrics"] == undone["metrics"]
    assert verify_ledger(run).rounds == STOPPED_AT


@pytest.mark.slow
@pytest.mark.parametrize("task", ["gossip", "masked", "rolled-back"])
def test_a_simulation_goes_on_learning(root, task):
    run, last = resume(root, task), ROUND_OF_RUN[f"{task}/run"]
    losses = {round: line["metrics"]["loss"] for round, line in history(run).items()}
    assert losses[last + 1] < losses[last]
    assert loss_on_test_file(root, run) < losses[last]


@pytest.mark.slow
def test_clusters_keep_their_devices_and_models(root):
    before = summary(root / "clustered/run")
    run = resume(root, "clustered")
    assert summary(run)["clusters"] == before["clusters"]
    assert history(run)[STOPPED_AT + 1]["train_loss"] < history(run)[STOPPED_AT]["train_loss"]


@pytest.mark.slow
def test_a_dropped_attacker_stays_out(root):
    run = root / "attacked/run"
    (attacker,) = [name for name, suspect in read_suspects(run).items() if suspect.standing == "dropped"]
    resume(root, "attacked")
    assert len(examples_credited(run)) == 5
    assert attacker not in examples_credited(run)


@pytest.mark.slow
def test_the_bytes_that_devices_moved_today_stay_spent(root):
    def rounds_today(run):
        task = load_task(
            root / "rolled-back", training={"rounds": 30}, compression={"day_budget_bytes": 16_000}
        )
        simulate(task, run, on_round=lambda record: record.elapsed_s > 3600, cores=1)
        return sum(line["elapsed_s"] < 3600 for line in history(run).values())

    run = root / "rolled-back/run"
    forgetful = shutil.copytree(run, run.with_name("forgetful"))
    (forgetful / "budget").unlink()
    assert STOPPED_AT < rounds_today(run) < rounds_today(forgetful)


@pytest.mark.slow
def test_epsilon_spent_under_central_noise_is_carried(root):
    assert_spending_went_on(resume(root, "central-noise"))


@pytest.mark.slow
def test_vertical_parties_predict_as_they_did_and_go_on_learning(root):
    def predictions():
        rows = csv.DictReader((run / "predictions.csv").read_text().splitlines())
        return {row["id"]: float(row["output"]) for row in rows}

    run = root / "vertical/run"
    expected = predictions()
    (run / "predictions.csv").unlink()
    simulate(load_task(root / "vertical", training={"rounds": STOPPED_AT}), run)
    assert_close(predictions(), expected)

    resume(root, "vertical")
    assert history(run)[STOPPED_AT + 1]["train_loss"] < history(run)[STOPPED_AT]["train_loss"]


@pytest.mark.slow
def test_gossip_peers_go_on_with_their_chains(root):
    runs = [root / "peers" / name for name in DEVICES]
    befores = [Before(run) for run in runs]
    with embedded_broker() as broker, running(*peers(root, broker)) as wait:
        wait()
    for run, before in zip(runs, befores, strict=True):
        before.assert_continued()
        report = verify_ledger(run, heads=runs)
        assert (report.valid, report.chains, report.exposed) == (True, len(runs), [])
        assert loss_on_test_file(root, run) < before.history[STOPPED_AT]["metrics"]["loss"]


@pytest.mark.slow
def test_a_served_run_reaches_the_models_that_the_release_reached(root, recorded):
    """That takes the bundle's graphs, Adam's moments, the feature scales and each device's own layer."""
    run = root / "loopback/run"
    before, keys = Before(run), device_keys(run)
    resume_on_loopback(root)
    before.assert_continued()
    assert device_keys(run) == keys
    assert len(keys) == len(DEVICES)
    found = predictions_on_devices(root, "loopback", recorded["rows"])
    assert_close(found, recorded["loopback devices after resuming"])


@pytest.mark.slow
@pytest.mark.usefixtures("with_mosquitto")
def test_enrolled_devices_rejoin_with_their_models_and_added_rows(root, recorded):
    folder = root / "enrolled"
    before, states = Before(folder / "run"), sorted((folder / "state").iterdir())
    LocalModel(folder / "state/pi-3", folder / "readings/pi-3").add_examples(recorded["rows"][:1], ["worn"])
    run = serve_on_fleet(root, "enrolled", DEVICES)

    before.assert_continued()
    assert examples_credited(run) == {"pi-1": ROWS, "pi-2": ROWS, "pi-3": ROWS + ADDED_ROWS + 1}
    assert len({line["first_download_bytes"] for line in history(run).values()}) == 1
    assert loss_on_test_file(root, run) < before.history[STOPPED_AT]["metrics"]["loss"]
    assert [LocalModel(state).round for state in states] == [ROUNDS] * len(DEVICES)
    fedling("ledger", "verify", run, "--fleet", root / "fleet", *(f"--head={state}" for state in states))


@pytest.mark.slow
@pytest.mark.usefixtures("with_mosquitto")
def test_a_devices_error_feedback_enters_its_next_update(root):
    twin, forgetful = (shutil.copytree(root, root.with_name(name)) for name in ("twin", "forgetful"))
    (forgetful / f"enrolled/state/pi-1/remainder-{STOPPED_AT}").unlink()
    kept, kept_again, lost = (
        summary(serve_on_fleet(copy, "enrolled", DEVICES))["model_hash"] for copy in (root, twin, forgetful)
    )
    assert kept == kept_again != lost


@pytest.mark.slow
@pytest.mark.usefixtures("with_mosquitto")
def test_the_run_and_its_devices_carry_their_epsilon_under_local_noise(root):
    before = Before(root / "local-noise/run")
    unspent = shutil.copytree(root, root.with_name("unspent"))
    run = serve_on_fleet(root, "local-noise", METERS)
    before.assert_continued()
    assert history(run)[ROUNDS]["updates"] == len(METERS)
    assert_spending_went_on(run)

    # One round at the task's whole epsilon fits a new meter's floor, but not what is left of an old one's.
    fedling("fleet", "enroll", unspent / "fleet", "meter-3", *METER_FLOOR)
    task = unspent / "local-noise/task.toml"
    task.write_text(task.read_text().replace(f"rounds = {ROUNDS}", "rounds = 1"))
    run = serve_on_fleet(unspent, "local-noise", ["meter-1", "meter-3"], out="another-run")
    assert history(run)[1]["updates"] == 1


@pytest.mark.slow
@pytest.mark.usefixtures("with_mosquitto")
def test_the_fleet_enrols_renews_and_revokes(root):
    def floor_of(name):
        return json.loads((fleet / f"identities/{name}.json").read_text())["floor"]

    fleet, floors = root / "fleet", {}
    for name in ("phone", "meter-1"):
        floors[name] = floor_of(name)
        (fleet / f"identities/{name}.json").unlink()
    fedling("fleet", "renew", fleet, *floors, "pi-1")
    for name, floor in floors.items():
        assert floor_of(name).items() >= floor.items()
    fedling("fleet", "enroll", fleet, "pi-4")
    fedling("fleet", "revoke", fleet, "pi-3")
    for name in ("pi-3", "stolen"):
        with pytest.raises(AssertionError, match="revoked"):
            fedling("fleet", "renew", fleet, name)

    run = serve_on_fleet(root, "enrolled", ["pi-1", "pi-2", "pi-4"])
    assert examples_credited(run).keys() == {"pi-1", "pi-2", "pi-4"}
    fedling("ledger", "verify", run, "--fleet", fleet)
