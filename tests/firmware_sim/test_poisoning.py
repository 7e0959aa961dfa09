import json

import numpy as np
import pytest
from click.testing import CliRunner

from fedling.cli.commands import fedling
from fedling.coordinator import Training
from fedling.experiment import RunFolder, load_task, prepare
from fedling.experiment.suspects import read_suspects, readmit
from fedling.experiment.task.settings.simulation import CHOICES
from fedling.firmware_sim import run_locally, simulate
from fedling.firmware_sim.attacks.adversary import ATTACKS, Adversary
from fedling.firmware_sim.attacks.goals import mistaken, triggered, with_flipped_labels
from fedling.firmware_sim.audit.poisoning import poisoning_table
from fedling.firmware_sim.direct_transport import DirectTransport
from fedling.firmware_sim.executor import Executor
from fedling.foundation import FedlingError
from fedling.models.data import device_sources
from fedling.models.examples import Examples, InputSpec, Signature, TargetSpec
from support.fleets import labelled_rows, write_task


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    return load_task(write_task(tmp_path_factory.mktemp("ten"), devices=10, rounds=12))


def attacked(task, attack, share=0.2, strength=None, wire=True, **aggregation):
    keys = {"attack": attack, "attackers": share, "attack_strength": strength, "wire": wire}
    return load_task(task, simulation=keys, aggregation=aggregation)


def liars(task):
    return Adversary(task, device_sources(task.data, 0)).names


def trained(task, folder=None, on_round=None):
    training = Training(prepare(task), task.process(), folder and RunFolder(folder), {}, on_round)
    DirectTransport(training, device_sources(task.data, 0), Executor()).run()
    return training


def dropped(run):
    return {name for name, one in read_suspects(run).items() if one.standing == "dropped"}


def test_a_task_can_name_every_attack():
    assert CHOICES["simulation", "attack"] == ["none", *ATTACKS]


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"simulation": {"attack": "noise"}}, "needs attackers"),
        ({"simulation": {"attackers": 0.2}}, "need an attack"),
        ({"simulation": {"attack": "signflip", "attackers": 0.2}}, "sign_flip"),
        ({"simulation": {"attack": "noise", "attackers": 0.99}}, "none of the 10 devices honest"),
        ({"aggregation": {"rule": "median", "tolerate": 0.2}}, "tolerate belongs"),
        ({"aggregation": {"rule": "krum"}, "training": {"weighting": "agnostic"}}, "robust rule"),
    ],
)
def test_settings_that_make_no_sense_are_refused(ten, tmp_path, tables, words):
    with pytest.raises(FedlingError, match=words):
        simulate(load_task(ten, **tables), tmp_path)


@pytest.mark.parametrize("attack", ["sign_flip", "scale", "noise", "garbage"])
def test_the_attackers_are_dropped_and_no_one_else(ten, attack):
    task = attacked(ten, attack, rule="foolsgold_krum")
    training = trained(task)
    assert training.anomaly_scores.dropped() == liars(task)
    assert training.recorder.last.invited == 8 and training.recorder.last.metrics["accuracy"] > 0.85


def test_the_default_ignores_a_climber_but_drops_nobody(ten):
    task = attacked(ten, "sign_flip", 0.1, 1e6)
    default, unguarded = trained(task), trained(load_task(task, aggregation={"drop": False}))
    assert {name for name, one in default.anomaly_scores.suspects.items() if one.score == 1} == liars(task)
    assert default.recorder.last.invited == 10
    assert default.recorder.last.metrics["loss"] < 0.9 * unguarded.recorder.last.metrics["loss"]


def test_scoring_leaves_a_clean_run_as_it_was(ten):
    runs = [trained(load_task(ten, aggregation={"drop": drop})) for drop in (None, False, True)]
    assert len({run.checkpoint.state.model.digest for run in runs}) == 1


def test_honest_devices_with_one_or_two_classes_each_are_not_dropped(ten, tmp_path):
    np.savez(tmp_path / "all.npz", **labelled_rows(900, np.random.default_rng(0)))
    data = {"train": str(tmp_path / "all.npz"), "split": "shards", "devices": 12}
    training = trained(load_task(ten, data=data, training={"rounds": 30}, aggregation={"drop": True}))
    assert not training.anomaly_scores.dropped()


def test_an_operator_readmits_while_the_run_goes_on_and_a_rollback_readmits_nobody(ten, tmp_path):
    task, invited = attacked(ten, "scale", rule="median"), []
    once, forever = sorted(liars(task))

    def operate(record):
        invited.append(record.invited)
        if record.round == 5:
            readmit(tmp_path, [once])
            readmit(tmp_path, [forever], trust=True)

    trained(task, tmp_path, operate)
    assert invited[4:6] == [8, 10] and invited[-1] == 9
    assert dropped(tmp_path) == {once} and read_suspects(tmp_path)[forever].standing == "trusted"
    folder = RunFolder(tmp_path)
    folder.roll_back(folder.earlier.kept()[0])
    invited.clear()
    trained(task, tmp_path, lambda record: invited.append(record.invited))
    assert set(invited) == {9}
    trained(load_task(task, aggregation={"drop": False}), tmp_path)
    assert not dropped(tmp_path)


def test_the_commands_list_and_readmit(ten, tmp_path):
    task = attacked(ten, "noise", rule="krum")
    trained(task, tmp_path)

    def command(*words):
        return CliRunner().invoke(fedling, list(map(str, words)))

    listed = json.loads(command("suspects", tmp_path, "--json").output)["devices"]
    assert {one["name"] for one in listed if one["standing"] == "dropped"} == liars(task)
    assert command("suspects", tmp_path).output.count("far longer") == 2
    mistyped = command("readmit", tmp_path, min(liars(task)), "nobody")
    assert "'nobody' is not under suspicion" in str(mistyped.exception) and dropped(tmp_path) == liars(task)
    assert command("readmit", tmp_path, "--all").output == "Readmitted 2 devices.\n"
    assert not dropped(tmp_path)
    (tmp_path / "suspicion.json").write_text("{")
    assert "damaged" in str(command("suspects", tmp_path).exception)


def test_goals_change_only_the_labels_that_count():
    signature = Signature(
        (InputSpec("words", (4,), "int32", ids=9),), (TargetSpec("next", (4,), "class_id", 9, 0),)
    )
    y = np.int32([[3, 3, 5, 0], [5, 7, 0, 0], [3, 3, 5, 7]])
    known = Examples((np.ones((3, 4), np.int32),), (y,))
    assert mistaken(known, signature).poisoned(known).y[0].tolist() == [[5, 5, 5, 0], [5, 5, 5, 7]]
    stamped = triggered(known, signature).poisoned(known)
    assert stamped.y[0].tolist() == np.where(y, 5, 0).tolist() and (stamped.x[0] == [8, 1, 1, 1]).all()
    assert with_flipped_labels(known, signature).y[0][0].tolist() == [5, 5, 3, 0]


def test_the_table_shows_failures_beside_what_holds_and_resumes(ten, tmp_path):
    keys = {"attacks": ["inflate", "sybil"], "rules": ["mean", "foolsgold"], "cache": tmp_path}
    table = poisoning_table(ten, **keys)
    assert table.cell("inflate", "mean").score < 0.5 and table.rows()[1]["mean"].endswith("✗")
    assert table.cell("sybil", "mean").success > 0.5 > 0.1 > table.cell("sybil", "foolsgold").success
    assert table.cell("none", "mean").held
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert poisoning_table(ten, **keys) == table
    assert stamps == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("attack", ATTACKS)
def test_each_attack_changes_the_model_alike_with_and_without_messages(ten, tmp_path, attack):
    short = load_task(ten, training={"rounds": 3}, aggregation={"rule": "trimmed_mean"})
    task = attacked(short, attack, 0.3)
    direct = trained(task).checkpoint.state.model.digest
    assert direct != trained(short).checkpoint.state.model.digest
    assert direct.hex() == simulate(task, tmp_path).model_hash


@pytest.mark.slow
def test_stragglers_hold_up_every_round_unless_it_need_not_wait(ten, tmp_path):
    task = attacked(load_task(ten, training={"rounds": 3}), "straggler")
    assert simulate(task, tmp_path / "all").elapsed_s > 3 * 0.89 * task.training.deadline_s
    assert (
        simulate(load_task(task, training={"wait_for": 0.7}), tmp_path / "most").elapsed_s
        < 1.1 * task.training.deadline_s
    )


@pytest.mark.slow
def test_attackers_are_dropped_over_a_real_broker_and_a_full_quorum_goes_on(ten, tmp_path, mosquitto):
    task = attacked(load_task(ten, training={"quorum": 1}), "sign_flip", rule="foolsgold_krum")
    summary = run_locally(task, tmp_path / "run", broker=mosquitto.url)
    assert dropped(tmp_path / "run") == liars(task)
    assert summary.model_hash == trained(task).checkpoint.state.model.digest.hex()
