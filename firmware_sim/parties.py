"""A vertical or transfer task with all its parties in this process: the real nodes and the real bytes."""

import random
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from ..coordinator import embedded_broker
from ..experiment import OnRound, RoundRecord, Summary, Task
from ..foundation import FedlingError, PathLike, locked
from ..parties import Host, Party, finish, member_node
from ..parties.party import simulated_secret
from ..parties.running import unenrolled, watched
from ..protocol import Broker, MqttDriver, Node
from ..protocol.node import Publish
from .virtual_fleet import MAX_STALL_DAYS
from .virtual_network import IN_MEMORY, Route, VirtualNetwork

_LATENCY_S = 0.01
_TURNS_A_ROUND = 50  # a crash comes within about so many events of its round's start


def simulate_parties(
    task: Task, out: PathLike, *, on_round: OnRound | None = None, scheduler: str | None = None
) -> Summary:
    """`out` is the host's folder, and holds the others' in `parties/`."""
    if scheduler:
        raise FedlingError("Parties take turns, so they cannot use a scheduler.")
    return _with_parties(task, Path(out), run_in_memory, on_round)


def run_parties_locally(
    task: Task, out: PathLike, *, broker: str | None = None, on_round: OnRound | None = None
) -> Summary:
    """The same through a broker on loopback."""
    if task.simulation.is_modelled:
        raise FedlingError("Parties lose messages and crash only in memory. Leave out the broker.")

    def drive(parties: list[Party], note: OnRound) -> None:
        with ExitStack() as stack:
            address = Broker.on_loopback(broker or stack.enter_context(embedded_broker()))
            MqttDriver(address, [_node(party, address, note) for party in parties]).run()

    return _with_parties(task, Path(out), drive, on_round)


def simulated_party(task: Task, name: str, out: Path) -> Party:
    secret = simulated_secret(task.training.seed, name)
    return Party(task, name, _folder(task, name, out), secret=secret)


def run_in_memory(parties: list[Party], on_round: OnRound | None = None, route: Route | None = None) -> None:
    """With `crashes`, each party but the host is killed and started again with that chance in each round."""
    settings, rng = parties[0].task.simulation, random.Random(parties[0].task.training.seed)
    crashes: dict[Party, int] = {}  # the turn at which each is due
    rounds = turns = 0

    def lossy(_sender: Node, message: Publish, _receiver: Node) -> Iterable[tuple[float, bytes]]:
        is_lost = not message.retain and rng.random() < settings.lost_messages
        return () if is_lost else ((_LATENCY_S, message.payload),)

    def plan_crashes() -> None:
        for party in parties:
            if not party.is_host and rng.random() < settings.crashes:
                crashes[party] = turns + rng.randrange(_TURNS_A_ROUND)

    def count_round(record: RoundRecord) -> bool | None:
        nonlocal rounds
        rounds += 1
        plan_crashes()
        return on_round and on_round(record)

    def is_due() -> bool:
        nonlocal turns
        turns += 1
        return host.finished or any(turn <= turns for turn in crashes.values())

    network = VirtualNetwork(route or (lossy if settings.lost_messages else None))
    nodes = {party: _node(party, IN_MEMORY, count_round) for party in parties}
    host = next(node for party, node in nodes.items() if party.is_host)
    for node in nodes.values():
        network.connect(node)
    plan_crashes()
    while not host.finished:
        rounds_before, limit_s = rounds, network.now_s + MAX_STALL_DAYS * 86_400
        network.run(is_due, limit_s)
        if network.now_s >= limit_s and rounds == rounds_before:
            raise FedlingError(
                f"No round finished in {MAX_STALL_DAYS} modelled days. Lower [simulation] lost_messages."
            )
        for party in [party for party, turn in crashes.items() if turn <= turns]:
            del crashes[party]
            network.kill(nodes[party])
            nodes[party] = _node(party, IN_MEMORY, None)
            network.connect(nodes[party])


def _folder(task: Task, name: str, out: Path) -> Path:
    return out if name == task.parties.host else out / "parties" / name


def _node(party: Party, broker: Broker, on_round: OnRound | None) -> Node:
    identity = unenrolled(party, broker)
    if party.is_host:
        return Host(party, identity, on_round=on_round)
    return member_node(party, identity, rng=random.Random(party.name))


def _with_parties(
    task: Task, out: Path, drive: Callable[[list[Party], OnRound], None], on_round: OnRound | None
) -> Summary:
    with ExitStack() as stack:
        parties = []
        for name in sorted(task.parties.tables, key=lambda name: name != task.parties.host):
            stack.enter_context(locked(_folder(task, name, out), "party"))
            parties.append(simulated_party(task, name, out))
        drive(parties, stack.enter_context(watched(task, out, on_round)))
        for party in parties[1:]:
            finish(party)
        return finish(parties[0], parties[1:])
