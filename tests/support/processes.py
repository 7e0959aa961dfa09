"""Real processes and sockets for tests, all on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

PATIENCE_S = float(os.environ.get("FEDLING_TEST_PATIENCE_S", 120))


def wait_for(condition, what="the condition", timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fedling(*arguments, **options):
    command = [sys.executable, "-m", "fedling.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


class Command:
    def __init__(self, arguments, log, python=sys.executable, before=(), setup=None):
        """`before` is a program that runs Python. `setup` is Python that runs before the command."""
        self._log = log
        entry = ["-c", f"{setup}\nfrom fedling.cli import main\nmain()"] if setup else ["-m", "fedling.cli"]
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*map(str, before), python, *entry, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def says(self, text):
        wait_for(
            lambda: text in self.output or self.process.poll() is not None,
            lambda: f"{text!r} in {self.output}",
        )
        assert text in self.output, self.output

    def succeeds(self):
        assert self.process.wait(300) == 0, self.output

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Mosquitto:
    def __init__(self, program, folder):
        self.port = free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._program, self._config = program, folder / "mosquitto.conf"

    def start(self, settings=""):
        self._config.write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\n"
            f"set_tcp_nodelay true\nuser root\n{settings}"
        )
        self._process = subprocess.Popen([self._program, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_for(self._listens, "Mosquitto")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def restart(self, settings=""):
        self.stop()
        self.start(settings)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
