"""The attacks succeed where there is something to find, and find nothing where there is not."""

import json
import stat

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from scipy import ndimage

from fedling.cli.audit import audit as audit_command
from fedling.experiment import load_task
from fedling.firmware_sim.audit import audit
from fedling.firmware_sim.audit.defences import CONTROL, DEFENCES, auditable, defences_for
from fedling.firmware_sim.audit.findings import Finding, LeakScore
from fedling.firmware_sim.audit.membership import separation
from fedling.firmware_sim.audit.poisoning import poisoning_table
from fedling.firmware_sim.audit.report import notes
from fedling.firmware_sim.audit.search import SearchSpace, image_shape
from fedling.firmware_sim.audit.subject import ATTACKERS, KEPT, OUTSIDE, AuditedTask
from fedling.firmware_sim.audit.watching import watch
from fedling.firmware_sim.demo_tasks import write_demo_task
from fedling.foundation import FedlingError
from fedling.models.data import Schema
from support.fleets import write_task

UPDATE_TRIALS = ["gradient_inversion", "typed_words", "update_membership"]
HOSTILE = "<script>$x^$"


def write_rows(folder, draw, extra, devices=6):
    rng = np.random.default_rng(0)
    (folder / "train").mkdir(parents=True)
    for index in range(devices):
        x, y = draw(rng)
        np.savez(folder / "train" / f"d{index}.npz", x=x.astype(np.float32), y=y)
    (folder / "task.toml").write_text(f'[data]\ntrain = "train"\n{extra}')
    return folder / "task.toml"


def blots(rng, rows=60):
    """Pictures that are each their own, on top of their class's pattern."""
    patterns, y = np.random.default_rng(1).standard_normal((3, 10, 10)), rng.integers(3, size=rows)
    return 2 * ndimage.gaussian_filter(rng.standard_normal((rows, 10, 10)) + 0.5 * patterns[y], (0, 1, 1)), y


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    extra = (
        f'classes = ["{HOSTILE}", "b", "c"]\n[model]\nsource = "mlp"\nsize = 0.5\n'
        "[training]\nrounds = 20\ndevices_per_round = 6\nbatch_size = 8\n"
    )
    return write_rows(tmp_path_factory.mktemp("images"), blots, extra)


@pytest.fixture(scope="module")
def subject(images):
    return AuditedTask(auditable(load_task(images))[0])


def scores(found, trial):
    return next(finding.scores for finding in found.findings if finding.trial == trial)


def seen(subject, defence, rows=8, round=1):
    return watch(subject, defence.applied_to(subject.task, 2.0), round, rows, swapped=defence is CONTROL)


def true_step(subject, view):
    rng, trainer = np.random.default_rng(0), view.assets.trainer
    gradients = [trainer.gradients(view.weights, rows, rng)[0] for rows in view.victims.values()]
    return -subject.task.training.learning_rate * np.mean(gradients, axis=0)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_a_devices_rows_are_dealt_into_parts_that_share_none(subject):
    parts = [subject.rows("d0", part).x[0] for part in (KEPT, OUTSIDE, ATTACKERS)]
    assert [len(part) for part in parts] == [42, 9, 9]
    assert len(np.unique(np.concatenate(parts), axis=0)) == 60


@pytest.mark.parametrize("round", [1, 3])
def test_a_float32_view_is_the_step_on_the_rows_that_it_names(subject, round):
    for view in seen(subject, DEFENCES["float32"], round=round).singles:
        assert not view.is_sum
        np.testing.assert_allclose(view.update, true_step(subject, view), atol=1e-6)


def test_each_observer_sees_what_its_defence_lets_through(subject):
    masked, central, shared, local = (
        seen(subject, DEFENCES[name]) for name in ("secure_sum", "central", "shared", "local")
    )
    assert masked.singles == shared.singles == [] and len(masked.total.victims) == 6

    def likeness(view):
        return cosine(view.update, view.rotation.sent_part(true_step(subject, view)))

    assert likeness(seen(subject, DEFENCES["exact_sum"]).total) > 0.999
    assert likeness(masked.total) > 0.6 and likeness(central.singles[0]) > 0.95
    assert max(map(likeness, (central.total, shared.total, local.singles[0]))) < 0.15


@pytest.fixture(scope="module")
def report(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit")
    trials = [*UPDATE_TRIALS, "model_inversion"]
    defences = ["float32", "central", "local"]
    return audit(
        images, out, trials=trials, defences=defences, rows=[8], epsilon=0.1, steps=300, cores=1
    ), out


def test_rows_are_rebuilt_from_updates_unless_the_device_adds_noise(report):
    found = scores(report[0], "gradient_inversion")
    assert found["float32"].value > 0.8 and found["central"].value > found["central"].baseline + 0.2
    assert found["float32"].more["picked out"] > 0.9
    assert all(found[name].value < found[name].baseline + 0.12 for name in ("local", "control"))
    members = scores(report[0], "update_membership")
    assert members["float32"].value > 0.95
    assert max(members["local"].value, members["control"].value) < 0.8


def test_model_inversion_finds_the_classes_of_a_trained_model_alone(report):
    found = scores(report[0], "model_inversion")["float32"]
    assert found.value > 0.5 and abs(found.baseline) < 0.3


def test_the_files_hold_the_findings_and_users_text_stays_text(report):
    found, out = report
    stored, page = json.loads((out / "audit.json").read_text()), (out / "audit.html").read_text()
    assert (stored["fedling"], stored["format"]) == ("audit", 1)
    assert stored["findings"][0]["scores"]["float32"]["value"] == found.findings[0].scores["float32"].value
    assert "Typed words does not suit this task: the task&#39;s data is not text." in page
    assert "data:image/png" in page and "&lt;script&gt;$x^$" in page and "<script" not in page
    assert stat.S_IMODE((out / "audit.html").stat().st_mode) == 0o600


def test_a_model_that_memorizes_gives_its_rows_away(tmp_path):
    extra = '[model]\nsource = "mlp"\nsize = 0.5\n[training]\nrounds = 15\nlocal_epochs = 20\n'
    task = write_rows(tmp_path, lambda rng: (rng.standard_normal((60, 40)), rng.integers(4, size=60)), extra)
    found = audit(task, tmp_path / "out", trials=["model_membership"], defences=["float32"], cores=1)
    members = scores(found, "model_membership")
    assert members["float32"].value > 0.85
    assert members["control"].leak == 0


def test_a_defence_that_the_task_cannot_have_is_reported_with_the_reason(task, tmp_path):
    changed = load_task(task, aggregation={"rule": "median"}, simulation={"links": "lte-m"})
    found = audit(changed, tmp_path, trials=["update_membership"], defences=["compressed", "secure_sum"])
    assert set(scores(found, "update_membership")) == {"compressed", "control"}
    assert "cannot be used with" in found.defences[1].refused
    assert found.defences[0].is_tasks_own and found.set_aside == ["[simulation]"]


def test_the_report_claims_no_more_rows_and_no_other_epsilon_than_were_tried(task, tmp_path):
    private = load_task(task, privacy={"epsilon": 2}, training={"local_steps": 2, "batch_size": 8})
    for epsilon, is_own in ((None, True), (50, False)):
        options = {"trials": ["update_membership"], "defences": ["central"], "rows": [1000]}
        found = audit(private, tmp_path, epsilon=epsilon, **options)
        assert found.findings[0].rows == 16 and found.defences[0].is_tasks_own == is_own


@pytest.mark.parametrize(
    ("values", "doubt"),
    [
        ({"float32": 0.9, "local": 0.5, "control": 0.5}, None),
        ({"float32": 0.55, "local": 0.5, "control": 0.5}, "even float32 is within chance"),
        ({"float32": 0.63, "local": 0.5, "control": 0.62}, "even float32 is within chance"),
        ({"local": 0.5, "control": 0.5}, "without float32"),
        ({"float32": 0.9, "control": 0.9}, "the control scores too"),
    ],
)
def test_a_trial_that_cannot_tell_defences_apart_says_so(report, values, doubt):
    found = Finding(
        trial="", title="A trial", scores={name: LeakScore(v, 0.5, 0.1) for name, v in values.items()}
    )
    said = [line for line in notes(msgspec.structs.replace(report[0], findings=[found])) if "A trial" in line]
    assert [doubt in line for line in said] == ([True] if doubt else [])


def test_a_poisoning_table_gives_the_true_share_of_attackers_and_says_if_it_cannot_fail(task):
    table = poisoning_table(task, attacks=["backdoor"], rules=["clipped_mean"])
    assert table.rows()[1]["Attack"] == "backdoor, 25%" and "untrained" not in table.legend  # one of four
    idle = load_task(task, training={"learning_rate": 1e-6, "rounds": 1})
    assert "Even the untrained" in poisoning_table(idle, attacks=["none"], rules=["clipped_mean"]).legend


def test_a_task_is_always_among_its_defences(task):
    for privacy, names in (
        ({}, ["compressed"]),
        ({"epsilon": 1}, ["central", "central_released"]),
        ({"epsilon": 1, "secure_aggregation": True}, ["shared"]),
        ({"epsilon": 1, "secure_aggregation": True, "noise": "local"}, ["own"]),
    ):
        loaded = load_task(task, privacy=privacy)
        assert [name for name, one in defences_for(loaded).items() if one.is_in(loaded)] == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": ["typed_word"]}, "Did you mean 'typed_words'"),
        ({"defences": ["locale"]}, "Did you mean 'local'"),
        ({"epsilon": float("nan")}, "epsilon"),
        ({"rules": ["kram"]}, "Did you mean 'krum'"),
        ({"trials": ["typed_words"], "attacks": ["scale"]}, "for the poisoning trial"),
        ({"trials": ["poisoning"], "epsilon": 1.0}, "for the trials of leaks"),
        ({"rows": [0]}, "1 or more"),
        ({"watched_round": 7}, "the task has 6"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(task, tmp_path, options, message):
    with pytest.raises(FedlingError, match=message):
        audit(task, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command_prints_the_poisoning_table_or_says_why_not(task, tmp_path):
    arguments = [str(task), "--out", str(tmp_path), "--trial", "poisoning", "--attack", "sign_flip"]
    arguments += ["--rule", "mean", "--rule", "median"]
    printed = CliRunner().invoke(audit_command, [*arguments, "--json"], catch_exceptions=False).stdout
    cells = {(cell["attack"], cell["rule"]): cell for cell in json.loads(printed)["poisoning"]["cells"]}
    score = cells["sign_flip", "mean"]["score"]
    assert score < cells["none", "mean"]["score"]
    assert f"{100 * score:.1f} ✗" in CliRunner().invoke(audit_command, arguments).stdout
    assert f"{100 * score:.1f} ✗" in (tmp_path / "audit.html").read_text()

    untested = load_task(task, data={"test": None})
    assert "rows to judge by" in audit(untested, tmp_path, trials=["poisoning"]).findings[0].unsuited


def test_one_device_is_too_few(tmp_path):
    with pytest.raises(FedlingError, match="two devices"):
        audit(write_task(tmp_path / "task", devices=1), tmp_path / "out")


def test_separation_is_the_share_of_pairs_in_order_and_its_margin_holds_chance():
    rng = np.random.default_rng(0)
    members, outsiders = rng.integers(1, 6, 30), rng.integers(0, 5, 20)
    pairs = np.sign(members[:, None] - outsiders).mean() / 2 + 0.5
    assert separation(members, outsiders).value == pytest.approx(pairs)
    chance = [separation(rng.random(40), rng.random(40)) for _ in range(600)]
    assert 0.92 < np.mean([abs(score.value - 0.5) < score.margin for score in chance]) < 0.98


def test_a_window_is_matched_wherever_in_time_it_was_rebuilt():
    windows = np.random.default_rng(0).standard_normal((2000, 20, 3))
    basis = SearchSpace.around(windows, Schema(), 0)
    alike, fitted = basis.matches(windows[:2], np.roll(windows[1:9], 7, axis=1))
    assert alike[0] < 0.6 and alike[1] > 0.99
    np.testing.assert_array_equal(fitted[1], windows[1])


def test_pictures_are_told_from_windows_and_tables():
    assert image_shape((784,), Schema()) == image_shape((28, 28), Schema()) == (28, 28, 1)
    assert image_shape((32, 24, 3), Schema()) == (32, 24, 3)
    assert not any([image_shape((128, 6), Schema()), image_shape((16,), Schema())])
    assert not image_shape((12, 12), Schema(window=12))


@pytest.mark.slow
def test_the_demo_keyboards_updates_give_away_its_words(tmp_path):
    task = write_demo_task("keyboard", tmp_path / "task")
    trials = ["gradient_inversion", "typed_words"]
    found = audit(
        task, tmp_path, trials=trials, defences=["float32", "compressed", "exact_sum", "local"], rows=[8]
    )
    words = scores(found, "typed_words")
    assert min(words["float32"].value, words["compressed"].value) > 0.9 > 2 * words["float32"].baseline
    assert words["local"].leak < 0.1 and words["control"].leak == 0 < words["control"].margin < 0.1
    assert words["exact_sum"].value < 0.6 and words["exact_sum"].more["anyone's"] > 0.9
    assert "hides who typed what" in (tmp_path / "audit.html").read_text()
    assert "whole numbers" in found.findings[0].unsuited
    assert "</mark>" in (tmp_path / "audit.html").read_text()


@pytest.mark.slow
def test_a_users_regression_with_state_and_dropout_is_inverted(tmp_path):
    (tmp_path / "model.py").write_text(
        "import keras\nfrom keras import layers\n"
        "def build():\n"
        "    model = keras.Sequential([keras.Input((12, 2)), layers.Conv1D(16, 3),\n"
        "        layers.BatchNormalization(), layers.ReLU(), layers.Flatten(),\n"
        "        layers.Dense(32, activation='relu'), layers.Dropout(0.05), layers.Dense(1)])\n"
        "    model.compile(loss='mse')\n"
        "    return model\n"
    )
    extra = '[model]\nsource = "model.py:build"\n[training]\nrounds = 2\nlearning_rate = 0.01\n'
    task = write_rows(
        tmp_path, lambda rng: (rng.standard_normal((40, 12, 2)), rng.standard_normal(40)), extra
    )
    trials = ["gradient_inversion", "model_inversion"]
    found = audit(task, tmp_path, trials=trials, defences=["float32"], rows=[1], steps=300)
    rebuilt = scores(found, "gradient_inversion")
    assert rebuilt["float32"].value > 0.8 > rebuilt["control"].value
    assert "class" in found.findings[1].unsuited


def test_an_audit_waits_for_every_device_whose_update_it_attacks(task):
    assert auditable(load_task(task))[1] == []
    audited, set_aside = auditable(load_task(task, training={"wait_for": 0.5}))
    assert (audited.training.wait_for, set_aside) == (1, ["wait_for"])
