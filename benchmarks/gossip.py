"""Gossip beside central training, as docs/gossip.md reports it.

python benchmarks/gossip.py MOTIONSENSE_TASK OUT [--seeds 3] [--case NAME ...]

The task is one that make_tasks.py writes. Results are kept in OUT, so a stopped run goes on.
"""

import argparse
import contextlib
import json
import math
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from fedling.coordinator import Training
from fedling.coordinator.fleet.mosquitto import find_mosquitto
from fedling.edge_client.gossip import GossipPlan
from fedling.experiment import RunFolder, Task, export, load_task, prepare
from fedling.experiment.ledger_check import verify_ledger
from fedling.firmware_sim.direct_transport import DirectTransport
from fedling.firmware_sim.executor import Executor
from fedling.firmware_sim.gossip import GossipSimulation
from fedling.firmware_sim.virtual_network import VirtualNetwork
from fedling.foundation import FedlingError
from fedling.models.data import device_sources

ROUNDS = 60
LOSSES = {"gossip": {"lost_peers": 0.2, "brokers": 2, "lost_brokers": 1}}
FEW = {
    "training": {"local_steps": 20, "schedule": "cosine"}
}  # five uneven peers are noisy at a constant rate
ATTACKS = {
    "sign_flip": {"attack": "sign_flip"},
    "noise": {"attack": "noise"},
    "loud noise": {"attack": "noise", "attack_strength": 100},
}
# Peers, how they run, and changes to the task.
CASES = {
    "central 200": (200, "central", {}),
    "gossip 200": (200, "virtual", {}),
    "gossip 200, losses": (200, "virtual", LOSSES),
    "central 20": (20, "central", {}),
    "gossip 20": (20, "virtual", {}),
    "central 5": (5, "central", FEW),
    "real 5": (5, "real", FEW),
    "real 5, losses": (5, "real with losses", FEW),
    **{
        f"{label} 20, {rule}": (
            20,
            "virtual",
            {"simulation": attack | {"attackers": 0.1}, "gossip": {"neighbours": 8}}
            | {"aggregation": {"rule": rule}},
        )
        for label, attack in ATTACKS.items()
        for rule in ("mean", "clipped_mean", "multi_krum")
    },
}


def task_for(base: Path, peers: int, seed: int, kind: str, changes: dict) -> Task:
    tables = msgspec.to_builtins(load_task(base))
    task = load_task(
        base,
        model={"size": 0.5},
        data={
            "train": tables["data"]["train"],
            "user": None,
            "split": "dirichlet",
            "alpha": 1.0,
            "devices": peers,
        },
        training={"rounds": ROUNDS, "devices_per_round": peers, "learning_rate": 0.1, "local_steps": 8}
        | {"seed": seed, "evaluate_every": ROUNDS},
        topology={"kind": kind},
    )
    return load_task(task, **changes)


def central(task: Task) -> dict:
    """Every device in every round, so that both train equally much."""
    training = Training(prepare(task), task.process(), None, {})
    DirectTransport(training, device_sources(task.data, task.training.seed), Executor()).run()
    assert training.recorder.last
    return {"accuracy": training.recorder.last.metrics["accuracy"]}


def virtual(task: Task, out: Path) -> dict:
    sources = device_sources(task.data, task.training.seed)
    gossip = GossipSimulation(GossipPlan(prepare(task), len(sources)), sources, RunFolder(out), {})
    try:
        gossip.run_in_memory(VirtualNetwork())
    except FedlingError as error:
        print(error)
        return dict.fromkeys(("accuracy", "worst", "model", "ledger", "membership"), math.nan)
    gossip.close()
    measured = RunFolder(out).history()[-1].measurements
    return {"accuracy": measured["peers_mean_accuracy"], "worst": measured["peers_worst_accuracy"]} | {
        purpose: measured[f"{purpose}_bytes_a_peer_round"] for purpose in ("model", "ledger", "membership")
    }


def real(task: Task, out: Path, losses: bool) -> dict:
    """`fedling peer` processes on two Mosquittos. Half way, one of each may be killed."""
    tables = {
        name: {k: v for k, v in keys.items() if v not in (None, (), [])}
        for name, keys in msgspec.to_builtins(task).items()
    }
    lines = (
        f"[{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items())
        for name, keys in tables.items()
    )
    (out / "task.toml").write_text("".join(lines))
    export(task, out / "bundle")
    names = sorted(device_sources(task.data, task.training.seed))
    with contextlib.ExitStack() as stack:

        def start(*command: object) -> subprocess.Popen:
            log = stack.enter_context((out / "log").open("a"))
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = one.getsockname()[1], other.getsockname()[1]
        brokers = [start(find_mosquitto(), "-p", port) for port in ports]  # on loopback alone
        command = sys.executable, "-m", "fedling.cli", "peer", out, f"--bundle={out / 'bundle'}", "--wait"
        options = "--require=nothing", *(f"--broker=mqtt://127.0.0.1:{port}" for port in ports)
        peers = {name: start(*command, *options, f"--name={name}", f"--out={out / name}") for name in names}
        if losses:
            while len(RunFolder(out / names[-1]).history()) < ROUNDS // 2 and peers[names[-1]].poll() is None:
                time.sleep(0.02)
            peers.pop(names[-1]).kill()
            brokers[0].kill()
        if any([peer.wait(900) for peer in peers.values()]):  # noqa: C419
            raise SystemExit(f"A peer failed. See {out / 'log'}.")
    assert all(verify_ledger(out / name, [out / names[0]]).valid for name in peers)
    scores = [json.loads((out / name / "summary.json").read_text())["metrics"]["accuracy"] for name in peers]
    return {"accuracy": statistics.mean(scores), "worst": min(scores)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--case", action="append", choices=list(CASES))
    options = parser.parse_args()
    for case in options.case or CASES:
        (peers, how, changes), results = CASES[case], []
        for seed in range(options.seeds):
            folder = options.out / f"{case} seed {seed}"
            if not (kept := folder / "result.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                task = task_for(
                    options.task, peers, seed, "central" if how == "central" else "gossip", changes
                )
                began_s = time.process_time()
                if how == "central":
                    result = central(task)
                else:
                    result = (
                        virtual(task, folder) if how == "virtual" else real(task, folder, "losses" in how)
                    )
                kept.write_text(json.dumps(result | {"cpu_s": time.process_time() - began_s}))
            results.append(json.loads(kept.read_text()))
        means = {key: round(statistics.fmean(result[key] for result in results), 4) for key in results[0]}
        print(case, means, [round(result["accuracy"], 4) for result in results], flush=True)


if __name__ == "__main__":
    main()
