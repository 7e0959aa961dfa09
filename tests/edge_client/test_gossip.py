"""Peers without a coordinator, in memory: the real state machines and the real bytes."""

import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedling.edge_client.gossip import GossipPlan, run_peer
from fedling.edge_client.gossip.graph import neighbours_at
from fedling.edge_client.gossip.recorder import GossipRecorder
from fedling.edge_client.gossip.replica_store import ReplicaStore
from fedling.experiment import RunFolder, load_task, prepare
from fedling.experiment.ledger_check import verify_ledger
from fedling.firmware_sim.gossip import GossipSimulation
from fedling.firmware_sim.virtual_network import VirtualNetwork
from fedling.foundation import FedlingError, Refusal
from fedling.ledger.entries import Fork
from fedling.models.data import device_sources, feature_moments, scaling_from
from fedling.protocol import Keys
from fedling.protocol.identity import issue_card
from fedling.quantization import Model
from support.fleets import Fleet, write_task
from support.peers import GOSSIP, Peers

SMALL = {"size": 0.15}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    path = write_task(tmp_path_factory.mktemp("gossip"), devices=8, rounds=12, extra=GOSSIP)
    return load_task(path, model=SMALL, gossip={"rewire_every": 3})


def names(count):
    return tuple(sorted(f"p{number}" for number in range(count)))


def links(graph):
    return {(name, other) for name, others in graph.items() for other in others}


@given(st.integers(1, 80), st.sampled_from([2, 4, 8]), st.integers(1, 100))
def test_the_graph_is_mutual_connected_and_of_one_degree(size, count, round):
    graph = neighbours_at(round, names(size), count, 10, b"run")
    assert links(graph) == {(b, a) for a, b in links(graph) if a != b}
    degrees = {len(others) for others in graph.values()}
    assert degrees == {min(count, size - 1)} or (size <= 2 * count and max(degrees) <= count)
    reached = {"p0"}
    for _ in range(size):
        reached |= {other for name in reached for other in graph[name]}
    assert len(reached) == size


def test_neighbours_change_slowly():
    first, same, later = (links(neighbours_at(round, names(200), 4, 10, b"run")) for round in (1, 10, 11))
    assert first == same and 0.45 < len(first & later) / len(first) < 0.55
    assert len(first - links(neighbours_at(1, names(200)[1:], 4, 10, b"run"))) <= 24


def test_peers_agree_learn_as_a_coordinator_does_and_hold_one_ledger(task):
    peers = Peers(task).run()
    central = Fleet(task, topology={"kind": "central"}, gossip={"rewire_every": 10}).run()
    assert min(peers.accuracies()) > central.accuracy - 0.05 > 0.75
    replicas = [
        {key: chain.packed for key, chain in peer.replica.chains.items()} for peer in peers.peers.values()
    ]
    assert all(replica == replicas[0] for replica in replicas)
    assert [len(chain) for chain in replicas[0].values()] == [13] * 8
    assert all(len(step.entry.credits) == 4 for _, step in peers.steps if step.entry.round)


def test_rounding_never_moves_the_average_and_averaging_brings_peers_together(task):
    peers = Peers(task, aggregation={"rule": "mean"}, gossip={"closing_rounds": 10}).run()
    before, after = (
        np.array([step.learned.state.weights for _, step in peers.steps if step.entry.round == round])
        for round in (2, 12)
    )
    np.testing.assert_allclose(after.mean(axis=0), before.mean(axis=0), atol=1e-5)
    assert after.std(axis=0).mean() < 0.5 * before.std(axis=0).mean()  # to within the rounding


def test_peers_come_to_the_scaling_of_all_their_rows(task):
    peers = Peers(task, absent=["d7"], data={"standardize": True}).run(3)
    peers.start("d7")
    plan, signature = peers.run().plan, peers.plan.assets.bundle.signature
    read = [peers.sources[f"d{number}"].read(plan.prepared.schema, signature) for number in range(7)]
    true = scaling_from(sum(feature_moments(rows, signature) for rows in read), signature)
    for peer in peers.peers.values():
        np.testing.assert_allclose(plan.scaling(peer.start.state).inputs, true.inputs, atol=0.01)


def test_peers_join_and_leave_and_a_broker_is_lost(task):
    peers = Peers(task, brokers=2, absent=["d7"]).run(5)
    peers.start("d7")
    peers.run(7).kill("d1"), peers.kill("d2"), peers.network.stop_broker(0)
    assert min(peers.run().accuracies()) > 0.75
    assert peers.network.now_s < 30  # no deadline was waited for
    rounds = [step.entry.round for name, step in peers.steps if name == "d7"]
    assert rounds[1] >= 5 and rounds[-1] == 12  # it took up the others' model instead of starting over


@pytest.mark.parametrize("fault", ["lossy", "a mute peer", "a mute broker", "forged"])
def test_a_run_ends_whatever_the_brokers_do(task, fault):
    rng, begun = random.Random(0), []

    def route(sender, message, _receiver):
        payload, is_direct = message.payload, "/g/" in message.topic
        if begun and (fault, sender.name) == ("a mute peer", "d3"):
            return
        if begun and (fault, message.broker) == ("a mute broker", 0):
            return
        if fault == "forged" and is_direct and rng.random() < 0.1:
            place = rng.randrange(len(payload))
            payload = payload[:place] + bytes([payload[place] ^ 1]) + payload[place + 1 :]
        copies = rng.choices([0, 1, 2], [1, 8, 1])[0] if fault == "lossy" and is_direct else 1
        for _ in range(copies):
            yield 0.01, payload

    peers = Peers(task, route, brokers=2).run(3)
    begun.append(True)
    if fault == "a mute peer":
        del peers.peers["d3"]  # it hangs, and leaves no will
    assert min(peers.run().accuracies()) > 0.75
    assert not any(peer.replica.exposed for peer in peers.peers.values())


def test_large_models_travel_in_chunks_that_the_broker_cannot_read(task):
    seen = []

    def route(_sender, message, _receiver):
        seen.append(message.payload)
        yield 0, message.payload

    changes = {"model": {"size": 0.6}, "compression": {"preset": "none"}, "training": {"rounds": 2}}
    peers = Peers(task, route, absent=["d3", "d4", "d5", "d6", "d7"], **changes).run()
    weights = peers.steps[0][1].learned.state.model.weights
    assert weights.nbytes > 1.5 * max(map(len, seen)) and weights[:16].tobytes() not in b"".join(seen)
    assert all(len(step.entry.credits) == 2 for _, step in peers.steps if step.entry.round)


def test_a_peer_that_signs_two_histories_is_exposed_to_all_and_left_out(task, tmp_path):
    peers = Peers(task).run(3)
    liar = peers.peers["d3"]
    last, keys = liar.replica.own.last, peers.identities["d3"].keys
    other = msgspec.structs.replace(last, examples=10**6).signed(keys, peers.plan.run)
    told = peers.peers["d5"].replica
    chain = told.chain_of(liar.replica.own.signer)
    chain.packed.clear()
    chain.last, chain.loose = None, {}
    for packed in (*liar.replica.own.packed[:-1], other.packed):  # d5 alone is shown the other history
        told.add(chain, packed)
    liar.replica.take = lambda *_: False  # it does not give itself up
    del peers.peers["d3"]
    peers.run()
    assert all(peer.replica.exposed == {keys.verifying_key} for peer in peers.peers.values())
    assert not any(
        one.name == "d3" for _, step in peers.steps if step.entry.round == 12 for one in step.entry.credits
    )
    ReplicaStore(tmp_path, peers.identities["d0"].keys, peers.plan.run).writer(peers.peers["d0"].replica)(
        None
    )
    report = verify_ledger(tmp_path)
    assert (report.valid, report.problems, report.exposed) == (False, [], ["d3"])
    assert {credit.name for credit in report.credits} == peers.peers.keys()


@pytest.mark.parametrize("fault", ["not finite", "not as named"])
def test_a_bad_model_is_left_out_and_its_neighbours_go_on(task, fault):
    peers = Peers(task, compression={"preset": "none"}, training={"rounds": 5}).run(1)
    liar = peers.peers["d3"]
    step, publish = liar.learner.step, liar._neighbours.publish

    def spoiled(state, round, theirs):
        model = Model(np.full_like(state.weights, np.nan))
        return replace(step(state, round, {}), state=msgspec.structs.replace(state, model=model))

    if fault == "not finite":
        liar.learner.step = spoiled
    else:
        liar._neighbours.publish = lambda entry, model, sums: publish(entry, Model(2 * model.weights), sums)
    peers.run().kill("d3")
    last = [step for name, step in peers.steps if step.entry.round == 5 and name != "d3"]
    assert any("d3" in step.refused for step in last)
    assert not any(credit.name == "d3" for step in last for credit in step.entry.credits)
    assert min(peers.accuracies()) > 0.5


def test_an_honest_peer_cannot_be_framed(task):
    peers = Peers(task).run(2)
    replica, victim = peers.peers["d0"].replica, peers.peers["d1"].replica.own
    changed = msgspec.structs.replace(victim.last, examples=1)
    of_another_run = changed.signed(peers.identities["d1"].keys, b"another")
    for other in (victim.packed[-2], victim.packed[-1], changed.packed, of_another_run.packed):
        with pytest.raises(Refusal):
            replica.take((), [Fork(victim.signer, victim.packed[-1], other)])
    assert not replica.exposed


def test_a_peer_that_lost_its_folder_goes_on_with_its_old_chain(task):
    peers = Peers(task).run(5)
    before = list(peers.kill("d2").replica.own.packed)
    peers.run(10).start("d2")
    peers.run()
    assert peers.peers["d2"].replica.own.packed[: len(before)] == before
    assert not any(peer.replica.exposed for peer in peers.peers.values())


@pytest.mark.parametrize("kept", [None, 2, 3])
def test_a_peer_whose_own_chain_is_cut_stops_before_it_signs(task, tmp_path, kept):
    keys = Keys.kept_in(tmp_path / "peer.key")
    absent = [f"d{number}" for number in range(2, 8)]
    peers = Peers(
        task,
        absent=absent,
        enrol=lambda who: msgspec.structs.replace(who, keys=keys) if who.name == "d0" else who,
    ).run(3)
    folder, replica, plan = RunFolder(tmp_path), peers.peers["d0"].replica, peers.plan
    ReplicaStore(tmp_path, keys, plan.run).writer(replica)(None)
    GossipRecorder(folder, plan, plan.fingerprint, None).commit(round=2, head=replica.own.at(3).head)
    file = tmp_path / "ledger.jsonl"
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:kept])) if kept else file.unlink()
    with pytest.raises(FedlingError, match="Restore it"):
        run_peer(task, tmp_path, name="d0", brokers=["mqtt://127.0.0.1:1"])


def test_a_peer_with_more_rounds_than_the_others_ends_when_they_have(task):
    peers = Peers(task, absent=[f"d{number}" for number in range(2, 8)], training={"rounds": 3})
    peers.plan = GossipPlan(prepare(load_task(task, training={"rounds": 9})), 8)
    last = peers.start("d2")
    peers.run()
    assert last.start.round == 4


def test_a_peer_that_comes_back_alone_ends_only_if_its_ledger_shows_that_all_have(task, caplog):
    peers = Peers(task, absent=[f"d{number}" for number in range(2, 8)], training={"rounds": 3}).run(1)
    start = peers.peers["d0"].start
    chains = [(name, chain.packed) for name, chain in peers.run().peers["d1"].replica.chains.items()]
    peers.kill("d0"), peers.kill("d1")
    for entries, ends in ((2, False), (None, True)):
        peer = peers.start("d0", start)
        peer.replica.take([(name, packed[:entries]) for name, packed in chains], ())
        peers.network.run(lambda peer=peer: peer.finished, peers.network.now_s + 2000)
        assert peer.finished == ends
        peers.kill("d0")
    assert caplog.text.count(f"set [training] rounds = {start.round}") == 1


def test_only_enrolled_peers_that_are_not_revoked_take_part(task):
    fleet, other = Keys.generate(), Keys.generate()

    def enrol(identity):
        issuer = other if identity.name == "d0" else fleet
        card = issue_card(issuer, identity.name, identity.keys)
        return msgspec.structs.replace(
            identity, fleet_key=None if issuer is other else fleet.verifying_key, card=card
        )

    peers = Peers(task, enrol=enrol, absent=[f"d{number}" for number in range(2, 8)], training={"rounds": 3})
    peers.peers.clear()
    for name in ("d2", "d3", "d4"):
        peers.start(name, revoked=lambda: {"d1"})
    peers.run()
    used = {credit.name for name, step in peers.steps if name in peers.peers for credit in step.entry.credits}
    assert used == {"d2", "d3", "d4"}


def gossip(task, out, on_round=None, **changes):
    task = load_task(task, **changes)
    sources, plan = device_sources(task.data, 0), GossipPlan(prepare(task), 8)
    gossip = GossipSimulation(plan, sources, RunFolder(out), {}, on_round)
    gossip.run_in_memory(VirtualNetwork())
    gossip.close()
    return RunFolder(out).history()


def test_a_simulation_resumes_and_its_ledger_goes_on(task, tmp_path):
    losses = {"lost_peers": 0.25, "late_peers": 0.125, "brokers": 2, "lost_brokers": 1}
    assert len(gossip(task, tmp_path, lambda record: record.round == 7, gossip=losses)) == 7
    history = gossip(task, tmp_path, gossip=losses)
    assert [record.round for record in history] == list(range(1, 13))
    assert (history[0].updates, history[-1].updates) == (7, 6)
    assert history[-1].measurements["peers_worst_accuracy"] > 0.75
    assert verify_ledger(tmp_path).valid


def test_a_robust_rule_holds_where_the_mean_does_not(task, tmp_path):
    attack = {"simulation": {"attack": "noise", "attackers": 0.125, "attack_strength": 100}}
    history = gossip(task, tmp_path, aggregation={"rule": "multi_krum"}, **attack)
    assert history[-1].measurements["peers_mean_accuracy"] > 0.75
    (tmp_path / "mean").mkdir()
    with pytest.raises(FedlingError, match="non-finite"):
        gossip(task, tmp_path / "mean", aggregation={"rule": "mean"}, **attack)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"gossip": {"neighbours": 3}}, "multiple of 2"),
        ({"gossip": {"lost_brokers": 1}}, "leave no broker"),
        ({"training": {"server_optimizer": "adam"}}, "there is no server"),
        ({"topology": {"kind": "central"}}, "would do nothing"),
    ],
)
def test_what_gossip_cannot_do_is_refused_with_the_reason(task, changes, words):
    with pytest.raises(FedlingError, match=words):
        load_task(task, **changes)
