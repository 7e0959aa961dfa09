"""What docs/architecture.md claims of the source as a whole."""

import ast
import collections
import graphlib
import tomllib
from pathlib import Path

import grimp

from support.fleets import write_task

ROOT = Path(__file__).parent.parent
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]


def test_no_module_imports_itself_even_through_others():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "fedling.coordinator.rounds" in imports["fedling.coordinator.training"]
    graphlib.TopologicalSorter(imports).prepare()  # which raises an error that names any cycle


def test_no_two_classes_share_a_name():
    files = collections.defaultdict(list)
    for package in PACKAGES:
        for file in (ROOT / package.removeprefix("fedling.")).rglob("*.py"):
            for node in ast.parse(file.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    files[node.name].append(file.name)
    assert "Coordinator" in files and not {name: found for name, found in files.items() if len(found) > 1}


def test_a_device_trains_without_the_servers_code(tmp_path, mosquitto, start):
    task = write_task(tmp_path / "task", devices=1, rounds=2)
    blocked = ["fedling.experiment", "fedling.coordinator", "fedling.firmware_sim", "tensorflow"]
    device = start(
        *("device", "--data", task.parent / "train/d0.npz", "--state", tmp_path / "state"),
        *("--broker", mosquitto.url, "--name", "d0", "--require", "nothing", "--once"),
        setup=f"import sys; sys.modules.update(dict.fromkeys({blocked}))",
    )
    coordinator = start("serve", task, "--out", tmp_path / "run", "--broker", mosquitto.url)
    device.succeeds()
    coordinator.succeeds()
    assert "Round 2: trained on 70 examples" in device.output
