import importlib.metadata
import json
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedling.cli.entry import EXTRAS
from fedling.models import Export
from support.processes import fedling, free_port


def fails_with(result, *words):
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert all(str(word) in result.stderr for word in words), result.stderr


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import fedling.cli", {"numpy"}),
        (
            "import fedling.edge_client",
            {"tensorflow", "keras", "matplotlib", "jinja2", "rich", "amqtt", "platformdirs", "http.server"},
        ),
    ],
)
def test_help_and_the_device_import_nothing_heavy(statement, unwanted):
    modules = subprocess.check_output(
        [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(modules.split())


def test_every_package_of_an_extra_is_traced_back_to_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    packages_of = importlib.metadata.packages_distributions()
    always = {"fedling", *(Requirement(one).name for one in project["dependencies"])}
    for extra in project["optional-dependencies"].keys() - {"dev"}:
        required = map(Requirement, project["optional-dependencies"][extra])
        names = {canonicalize_name(one.name) for one in required if not one.marker or one.marker.evaluate()}
        traced = {canonicalize_name(name) for module in EXTRAS[extra] for name in packages_of[module]}
        assert traced == names - always


def test_a_device_install_names_an_extra_that_is_enough_to_simulate(task, tmp_path, start):
    absent = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS['server'] + EXTRAS['coordinator']}))"
    command = start("simulate", task, "--out", tmp_path / "run", setup=absent)
    assert command.process.wait() == 1
    assert "pip install '.[coordinator]'" in command.output and "Traceback" not in command.output


def test_a_closed_terminal_ends_a_command_in_order(start):
    # The tests may themselves run under nohup.
    broker = start("broker", "--port", free_port(), before=("env", "--default-signal=HUP"))
    broker.says("Broker at")
    broker.process.send_signal(signal.SIGHUP)
    assert broker.process.wait() == 128 + signal.SIGHUP and "Stopped." in broker.output


def test_export_writes_a_file_that_opens(task, tmp_path):
    result = fedling("export", task, "--out", tmp_path / "new/model.fedling")
    assert result.returncode == 0 and "11,703 parameters" in result.stdout
    assert Export.load(tmp_path / "new/model.fedling").bundle.parameters == 13 * 100 + 101 * 100 + 101 * 3


def test_bad_files_end_a_command_with_their_name_and_no_traceback(task, tmp_path):
    def simulate():
        return fedling("simulate", task, "--out", tmp_path / "run")

    fails_with(
        fedling("simulate", tmp_path / "no.toml", "--out", tmp_path / "run"), "no.toml", "fedling init"
    )
    fails_with(fedling("keyboard", tmp_path), "no model.tflite")
    fails_with(fedling("simulate", task, "--out", task / "run"), task)
    device = ("device", "--state", tmp_path / "state", "--broker", "mqtt://127.0.0.1:1", "--name")
    fails_with(fedling(*device, "a", "--data", tmp_path / "no.csv"), "no.csv")
    fails_with(fedling(*device, "a\nb", "--data", task.parent / "test.npz"), "cannot name a device")

    np.savez(task.parent / "train/d2.npz", x=np.zeros((5, 7)), y=np.zeros(5))
    fails_with(simulate(), "d2.npz")
    (task.parent / "train/d2.npz").write_bytes(b"not an archive")
    fails_with(simulate(), "d2.npz")
    (task.parent / "train/d2.npz").unlink()
    task.write_text(task.read_text().replace('"mlp"\nsize = 0.5', '"gone.keras"'))
    fails_with(simulate(), "gone.keras")
    (task.parent / "gone.keras").write_text("not a model")
    fails_with(simulate(), "gone.keras")
    assert not (tmp_path / "run/summary.json").exists()


def test_a_keyboard_learns_its_users_text_and_suggests_from_the_tflite_file(tmp_path):
    (tmp_path / "train").mkdir()
    for name in "ab":
        (tmp_path / f"train/{name}.txt").write_text(
            "Red fox runs home. Blue whale swims deep, secret. " * 150
        )
    (tmp_path / "words.txt").write_text("red\nfox\nruns\nhome\nblue\nwhale\nswims\ndeep\nrust\n")
    (tmp_path / "task.toml").write_text(
        '[model]\nsource = "keyboard"\nsize = 0.25\noutputs = 20\n'
        '[data]\ntrain = "train"\npublic = "words.txt"\n'
        "[training]\nrounds = 40\n"
    )
    result = fedling("simulate", tmp_path, "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert "secret" not in (tmp_path / "run/vocabulary.txt").read_text()
    # One word in nine is unknown, and so a miss.
    assert json.loads((tmp_path / "run/summary.json").read_text())["metrics"]["top3"] == pytest.approx(
        8 / 9, abs=0.005
    )

    (tmp_path / "run/model.keras").unlink()
    lines = fedling("keyboard", tmp_path / "run", input="Red fox\nhome. BLUE whale\n").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["runs", "swims"] and len(lines[0].split()) == 3

    from fedling.models import Keyboard

    assert Keyboard(tmp_path / "run").suggest("Red fox Ru") == ["runs", "rust"]


def test_enroll_writes_the_floor_that_its_options_ask_for(tmp_path):
    from fedling.coordinator import Fleet
    from fedling.protocol import Broker, Floor, Identity

    Fleet.create(tmp_path, Broker("127.0.0.1", 8883))
    assert fedling("fleet", "enroll", tmp_path, "a", "--min-summed=4").returncode == 2
    fedling("fleet", "enroll", tmp_path, "a", "--require-secure-aggregation", "--require-epsilon=3")
    assert Identity.load(tmp_path / "identities/a.json").floor == Floor(secure_aggregation=True, epsilon=3)


def test_serve_refuses_a_task_that_has_no_coordinator(task, tmp_path):
    task.write_text(task.read_text() + '[topology]\nkind = "gossip"\n')
    fails_with(fedling("serve", task, "--out", tmp_path / "run"), "fedling peer")
