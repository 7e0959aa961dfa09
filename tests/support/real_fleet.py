"""An enrolled fleet of real processes around the real Mosquitto, all on loopback."""

import json
import socket

import msgspec

from fedling.coordinator import Fleet
from fedling.protocol import Broker, Identity

from .processes import free_port, wait_for


class RealFleet:
    def __init__(self, start, task, folder, **broker):
        self.start, self.task, self.folder, self.run = start, task, folder / "fleet", folder / "run"
        self.port, self.names = free_port(), sorted(path.stem for path in (task.parent / "train").iterdir())
        self.fleet = Fleet.create(self.folder, Broker("127.0.0.1", self.port, **broker))
        self.fleet.enroll(self.names)
        self.devices = {}

    def start_broker(self):
        wait_for(lambda: not self._listens(), "the last broker's end")
        self.broker = self.start("broker", "--fleet", self.folder)
        wait_for(self._listens, lambda: f"the broker: {self.broker.output}")
        return self

    def identity_file(self, name):
        return self.folder / "identities" / f"{name}.json"

    def identity(self, name):
        return Identity.load(self.identity_file(name))

    def state(self, name):
        return self.folder.parent / f"state-{name}"

    def data(self, name):
        return self.task.parent / "train" / f"{name}.npz"

    def reroute(self, name, port):
        identity = self.identity(name)
        broker = msgspec.structs.replace(identity.broker, port=port)
        msgspec.structs.replace(identity, broker=broker).save(self.identity_file(name))

    def start_device(self, name, *options, **how):
        files = (
            "--identity",
            self.identity_file(name),
            "--data",
            self.data(name),
            "--state",
            self.state(name),
        )
        self.devices[name] = self.start("device", *files, "--require=nothing", "--wait", *options, **how)
        return self.devices[name]

    def start_devices(self, *options):
        for name in self.names:
            self.start_device(name, *options)
        return self

    def serve(self, *options, **how):
        return self.start("serve", self.task, "--out", self.run, "--fleet", self.folder, *options, **how)

    def history(self):
        path = self.run / "history.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return {(record := json.loads(line))["round"]: record for line in lines}

    def reaches(self, round):
        wait_for(lambda: round in self.history(), f"round {round}")

    def summary(self):
        """Of a finished run, checked: no round is missing and no update is counted twice."""
        summary, history = json.loads((self.run / "summary.json").read_text()), self.history()
        assert list(history) == list(range(1, summary["rounds"] + 1))
        assert summary["updates"] == sum(record["updates"] for record in history.values())
        assert all(
            r["updates"] + len(r["refused"]) == r["invited"] <= len(self.names) for r in history.values()
        )
        return summary

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
