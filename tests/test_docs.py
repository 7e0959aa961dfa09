"""Every command, program and task file that the docs show is run, page by page, in an empty folder."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from fedling.cli.commands import fedling
from fedling.experiment import Task, load_task
from support.processes import free_port

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# CI itself runs `make test`, and tests/test_installed.py runs the rest of these.
RUN_ELSEWHERE = re.compile(r"^(make |source \.venv|fedling keyboard runs/).*$", re.MULTILINE)
SHORTER = {
    "bandwidth": "--seeds 1 --rounds 5 --method fedling",
    "wire": "--rounds 5",
    "scale": "--devices 100 --rounds 20",
    "speed": "--steps-only maintenance",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(command, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        assert process.wait(900) == 0, (folder / "log").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:sh|python)")], ids=lambda page: page.name
)
def test_what_a_page_shows_runs(page, tmp_path, program):
    program("mosquitto")
    script = RUN_ELSEWHERE.sub("", "".join(blocks(page, "sh"))).replace("1883", str(free_port()))
    # The fleet stays on loopback, services are written but not installed, and benchmarks are cut short.
    script = script.replace("hub.local", f"127.0.0.1 --port {free_port()}")
    script = re.sub(r"^sudo (fedling service .*)$", r"\1 --write-to units", script, flags=re.MULTILINE)
    for command, options in SHORTER.items():
        script = re.sub(
            rf"^(fedling bench {command}\b[^#\n]*)", rf"\1 {options} ", script, flags=re.MULTILINE
        )
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run(["bash", "-e", "-c", script], tmp_path)
    run([sys.executable, "-c", "".join(blocks(page, "python"))], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_task_files_load(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for block in blocks(page, "toml"):
        assert msgspec.convert({"model": {"source": "mlp"}} | tomllib.loads(block), Task)


def test_every_key_and_command_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    keys = [key.name for table in msgspec.structs.fields(Task) for key in msgspec.structs.fields(table.type)]
    assert [key for key in keys if not re.search(rf"[` ]{key}[` ]", text)] == []
    assert [name for name in fedling.commands if f"`fedling {name}" not in text] == []


@pytest.mark.parametrize("task", sorted((ROOT / "benchmarks").glob("*.toml")), ids=lambda task: task.name)
def test_the_benchmark_tasks_load(task):
    assert load_task(task).data.test
