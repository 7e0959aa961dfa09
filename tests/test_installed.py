"""Fedling as users get it: built, installed away from the checkout, and run in full."""

import functools
import json
import os
import platform
import re
import select
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from fedling.coordinator import serve
from fedling.edge_client.state_folder import StateFolder
from fedling.experiment import load_task
from fedling.firmware_sim import bigram_baseline, demo_task, simulate
from support.fleets import write_task
from support.processes import fedling, wait_for

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = tuple(extra for extra in PROJECT["optional-dependencies"] if extra != "dev")
PYTHONS = {"oldest": "3.11", "newest": "3.14"}
# Tests from the rest of the suite that use the libraries which the demo does not.
LIBRARY_TESTS = (
    "test_fedling_still_reads_the_vectors",  # cryptography, msgspec
    "test_epsilon_with_sampling_equals_an_independent_calculation_as_the_fleet_shrinks",  # dp-accounting
    "test_clusters_are_found_beat_one_model_and_take_in_a_late_device",  # SciPy
    "test_the_report_needs_nothing_else_and_keeps_text_as_text",  # Jinja, Plotly
    "test_every_method_races_and_a_second_sweep_only_reads_the_first",  # Matplotlib, multiprocessing
    "test_the_cpu_of_an_exited_child_counts",  # psutil
    "test_prometheus_reads_the_runs_figures",
    "test_tensorflow_reads_each_scalar_once_after_a_resume",  # tensorboardX
    "test_an_encrypted_sum_equals_the_plain_sum",  # TenSEAL
    "test_a_host_may_hold_labels_alone",  # PyNaCl
    "test_a_dask_cluster_changes_nothing",
)
APPLICATION = """
import sys, numpy
from fedling.edge_client import LocalModel
test = numpy.load(sys.argv[2])
print((LocalModel(sys.argv[1]).predict(test["x"])[0].argmax(axis=1) == test["y"]).mean())
"""


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own."""
    copy = tmp_path_factory.mktemp("source") / "fedling"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
        call("git", *command.split(), cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    call(sys.executable, "-m", "build", "--outdir", dist := tmp_path_factory.mktemp("dist"), repository)
    return next(dist.glob("*.whl"))


def install(folder, *requirement, python=sys.executable):
    """A new environment, without even pip in it. Returns its folder of packages."""
    call(python, "-m", "venv", "--without-pip", folder)
    call(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", *requirement)
    return next(folder.glob("lib/*/site-packages"))


@pytest.mark.parametrize(("source", "demo"), [("wheel", "keyboard"), ("git", "activity")])
def test_an_installed_copy_runs_a_demo_beside_a_users_own_modules(source, demo, wheel, repository, tmp_path):
    packages = install(
        tmp_path / "env", "--no-deps", wheel if source == "wheel" else f"git+file://{repository}"
    )
    # TensorFlow is borrowed. The checkout is not, since a path file does not run those that it leads to.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("models", "protocol", "cli"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a module of the user was imported')")
    where = call(
        tmp_path / "env/bin/python", "-c", "import fedling.models as m; print(m.__file__)", cwd=tmp_path
    )
    assert where.startswith(str(packages))
    call(tmp_path / "env/bin/fedling", "demo", demo, "--rounds", 3, cwd=tmp_path)
    assert json.loads((tmp_path / "runs" / demo / "summary.json").read_text())["updates"] == 30
    call(tmp_path / "env/bin/fedling", "init", "mine", cwd=tmp_path)


def type_in_terminal(command, keys, cwd):
    """What a command shows on a terminal, given these keys at its prompt."""
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command, cwd=cwd, env=os.environ | {"TERM": "xterm"}, **streams)
    shown = bytearray()

    def screen():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return shown.decode(errors="replace")

    try:
        wait_for(lambda: ">" in screen(), screen)
        os.write(ours, keys)
        wait_for(lambda: screen() and process.poll() is not None, screen)
        assert process.returncode == 0, screen()
        return screen()
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def find_python(version):
    return call(ROOT / ".ci/python", version).strip()


def uv_pip(*arguments, **options):
    return call(sys.executable, "-m", "uv", "pip", *arguments, "--quiet", **options)


def requirements(extras):
    """What pyproject.toml asks of this machine, for Fedling with these extras."""
    lines = PROJECT["dependencies"] + [
        line for name in extras for line in PROJECT["optional-dependencies"][name]
    ]
    for one in map(Requirement, lines):
        if one.name == "fedling":
            yield from requirements(one.extras)
        elif not one.marker or one.marker.evaluate():
            yield one


def lower_bounds(extras):
    bounds = {}
    for one in requirements(extras):
        (bound,) = (Version(part.version) for part in one.specifier if part.operator in (">=", "~=", "=="))
        bounds[one.name] = max(bound, bounds.get(one.name, bound))
    return [f"{name}=={bound}" for name, bound in bounds.items()]


def unpinned(packages, version):
    """The installed packages whose versions are not those that constraints.txt gives that Python."""
    pins = map(Requirement, CONSTRAINTS.read_text().splitlines()[1:])
    pinned = {
        canonicalize_name(pin.name): pin.specifier
        for pin in pins
        if not pin.marker or pin.marker.evaluate({"python_version": version})
    }
    found = {canonicalize_name(one.name): one.version for one in distributions(path=[str(packages)])}
    return {name for name in found if name not in pinned or found[name] not in pinned[name]}


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """Installs the wheel with the oldest or newest versions that it allows. Returns its folder `bin`."""

    @functools.cache
    def environment(end, *extras):
        folder, version = tmp_path_factory.mktemp(end), PYTHONS[end]
        call(find_python(version), "-m", "venv", "--without-pip", folder)
        wanted = [f"fedling[{','.join(extras)}] @ {wheel.as_uri()}"]
        if extras == EXTRAS:
            wanted += ["grimp", "hypothesis", "playwright", "pytest"]
        pins = CONSTRAINTS.read_text()
        if end == "oldest":
            wanted += lower_bounds(extras)
        elif not extras:  # only TensorFlow holds numpy back, and a device has none
            pins = re.sub(r"^numpy==.*", "", pins, flags=re.MULTILINE)
        # uv keeps the versions that its output file already has, wherever `wanted` allows them.
        (versions := folder / "versions.txt").write_text(pins)
        target = ("--python", folder / "bin/python", "--only-binary", ":all:")
        uv_pip("compile", "-", *target, "--output-file", versions, input="\n".join(wanted))
        uv_pip("install", *target, "--requirements", versions)
        if end == "newest":
            packages = folder / f"lib/python{version}/site-packages"
            assert unpinned(packages, version) == ({"fedling"} if extras else {"fedling", "numpy"})
        return folder / "bin"

    return environment


def test_the_tested_pythons_are_the_ends_of_those_that_are_allowed():
    allowed = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(100)))
    assert {"oldest": allowed[0], "newest": allowed[-1]} == PYTHONS


@pytest.mark.parametrize("end", PYTHONS)
def test_at_each_end_every_module_imports_and_the_demo_runs(end, environment, tmp_path):
    programs = environment(end, *EXTRAS)
    packages = next(programs.parent.glob("lib/*/site-packages"))
    files = [
        file.relative_to(packages) for file in packages.glob("fedling/**/*.py") if file.stem != "__main__"
    ]
    modules = [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files]
    assert "fedling.edge_client" in modules
    call(programs / "python", "-c", f"import {', '.join(modules)}", cwd=tmp_path)
    call(programs / "fedling", "demo", "--rounds", 3, cwd=tmp_path)
    assert json.loads((tmp_path / "runs/keyboard/summary.json").read_text())["updates"] == 30
    words = call(programs / "fedling", "keyboard", "runs/keyboard", input="of the\n", cwd=tmp_path)
    assert len(words.split()) == 3
    shown = type_in_terminal(
        [programs / "fedling", "keyboard", "runs/keyboard"], b"of the \t\r\x04", tmp_path
    )
    assert f"of the {words.split()[0]}" in shown


@pytest.mark.parametrize("end", PYTHONS)
def test_at_each_end_the_tests_of_each_library_pass(end, environment, tmp_path):
    options = ("-q", "-rp", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests")
    chosen = ("-k", " or ".join(LIBRARY_TESTS), ROOT / "tests")
    output = call(environment(end, *EXTRAS) / "pytest", *options, *chosen, cwd=tmp_path)
    assert set(re.findall(r"^PASSED \S+::(\w+)", output, re.MULTILINE)) == set(LIBRARY_TESTS), output


@pytest.mark.parametrize("end", PYTHONS)
def test_devices_of_both_ends_hold_the_very_model_of_a_coordinator_at_either(
    end, environment, task, tmp_path, real_fleet
):
    """Whatever both sides derive from a seed, such as rotations and masks, must not depend on a version."""
    fleet = real_fleet(task).start_broker()
    pythons = dict(zip(fleet.names, [environment(one) / "python" for one in PYTHONS] * 2, strict=True))
    for name, python in pythons.items():
        fleet.start_device(name, python=python)
    # Without TensorFlow, the oldest coordinator has the oldest numpy.
    hub = environment(end, "server") if end == "oldest" else environment(end, *EXTRAS)
    call(sys.executable, "-m", "fedling.cli", "export", task, "--out", bundle := tmp_path / "bundle")

    # A fleet that comes often gets low-rank terms in its model. One that comes rarely rotates its updates.
    for run, cohort, masked in (("often", 4, "false"), ("rarely", 1, "false"), ("masked", 4, "true")):
        settings = f"wait_for_devices = 4\n[privacy]\nsecure_aggregation = {masked}\n"
        task.write_text(write_task(tmp_path / run, cohort, rounds=20, extra=settings).read_text())
        fleet.run = tmp_path / run / "run"
        fleet.serve("--bundle", bundle, python=hub / "python").succeeds()
        summary = fleet.summary()
        assert (summary["updates"], summary["refused"]) == (20 * cohort, 0)
        assert summary["metrics"]["accuracy"] > 0.8
        for name, device in fleet.devices.items():
            assert StateFolder(fleet.state(name)).load_model().model.digest.hex() == summary["model_hash"]
            assert "hash" not in device.output  # no patch ever missed it

    for name in fleet.names[:2]:
        accuracy = call(
            pythons[name], "-c", APPLICATION, fleet.state(name), task.parent / "test.npz", cwd=tmp_path
        )
        assert float(accuracy) == pytest.approx(summary["metrics"]["accuracy"], abs=0.005)


def test_a_device_install_is_small_and_trains_the_keyboard_in_little_memory(tmp_path, mosquitto, start):
    # The hub's Python has other pins than the device's.
    call(find_python("3.14"), "-m", "venv", hub := tmp_path / "hub")
    call(ROOT / "deploy/make_wheels", hub / "bin/python", tmp_path / "wheels", platform.machine())
    places = {"PYTHON": find_python("3.11"), "PREFIX": str(tmp_path / "env"), "BIN": str(tmp_path)}
    assert "0.1.0" in call("sh", tmp_path / "wheels/install", env=os.environ | places)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    assert unpinned(packages, "3.11") == {"fedling"}
    assert not list(packages.glob("tensorflow*")) and not list(packages.glob("keras*"))
    assert sum(path.stat().st_size for path in packages.rglob("*")) < 150e6

    task = load_task(
        demo_task("keyboard", tmp_path / "task"), training={"rounds": 20, "devices_per_round": 1}
    )
    data = max(Path(task.data.train).iterdir(), key=lambda path: path.stat().st_size)
    options = ("--data", data, "--state", tmp_path / "state", "--broker", mosquitto.url, "--name", "pi")
    device = start("device", *options, python=tmp_path / "env/bin/python")
    status, mapped = Path(f"/proc/{device.process.pid}/status"), []

    def read(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", status.read_text())[1])

    run = serve(
        task, tmp_path / "run", broker=mosquitto.url, on_round=lambda _: mapped.append(read("RssFile"))
    )
    assert run.updates == 20
    # How much of each shared library is mapped depends on the kernel's page cache, by 10 MB or so, and the
    # kernel may take pages back after the peak.
    peak, libraries = read("VmHWM"), max(mapped)
    assert peak - libraries < 60e6
    assert peak < 110e6


def test_the_demo_beats_the_bigram_and_keeps_up_with_float32_on_a_25th_of_the_bytes(tmp_path):
    result = fedling("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    run = tmp_path / "runs/keyboard"
    summary, bigram = json.loads((run / "summary.json").read_text()), bigram_baseline(run)
    assert all(summary["metrics"][name] > bigram[name] for name in ("top1", "top3"))
    assert f"{bigram['top3']:.1%}" in result.stdout
    assert "States" in fedling("keyboard", run, input="of the United\n").stdout.split()

    plain = simulate(load_task(run, compression={"preset": "none"}), tmp_path / "plain")
    assert plain.bytes.total > 25 * sum(summary["bytes"].values())
    assert summary["metrics"]["top3"] > plain.metrics["top3"] - 0.01
