"""Every run keeps a ledger, and no change to it goes unnoticed."""

import json
import shutil

import msgspec
import pytest
from click.testing import CliRunner

from fedling.cli.ledger import ledger
from fedling.coordinator import Training
from fedling.coordinator.workers.worker import Worker
from fedling.edge_client import LocalWork
from fedling.edge_client.gossip.replica_store import ReplicaStore
from fedling.edge_client.state_folder import StateFolder
from fedling.experiment import RunFolder, load_task, prepare
from fedling.experiment.ledger_check import verify_ledger
from fedling.firmware_sim.direct_transport import DirectTransport
from fedling.firmware_sim.executor import Executor
from fedling.firmware_sim.virtual_network import IN_MEMORY
from fedling.foundation import FedlingError, StoredFormat
from fedling.ledger.file import KEPT_HEADS, ChainFile, keep_head, read_heads
from fedling.ledger.writer import LedgerRound, LedgerWriter
from fedling.models.data import device_sources
from fedling.protocol import Identity, Keys
from fedling.protocol.identity import issue_card
from support.fleets import Fleet, write_task
from support.peers import Peers

ROWS = {f"d{number}": 70 + 9 * number for number in range(4)}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return load_task(write_task(tmp_path_factory.mktemp("task"), rounds=4), model={"size": 0.15})


@pytest.fixture(scope="module")
def finished(task, tmp_path_factory):
    run, state = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("state")
    fleet = Fleet(task, folder=RunFolder(run))
    fleet.network.kill(fleet.devices["d2"])
    fleet.start_device("d2", LocalWork("d2", fleet.sources["d2"], StateFolder(state)))
    fleet.run()
    return run, state, fleet._keys


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True)


def rewrite(run, keys, change):
    """As a coordinator could, which holds the key and the checkpoint."""
    file, entries = ChainFile(run / "ledger.jsonl"), []
    for entry in change(list(file.entries())):
        entry = msgspec.structs.replace(entry, previous=entries[-1].hash if entries else b"")
        entries.append(entry.signed(keys, (entries[0] if entries else entry).opening.run))
    file.path.unlink(), (run / "checkpoint").unlink()
    file.append(entries)


def test_credit_is_each_devices_share_of_the_examples(finished):
    report = verify_ledger(finished[0], [finished[1]])
    assert (report.valid, report.rounds, report.notes) == (True, 4, [])
    assert {c.name: (c.updates, c.signed, c.examples) for c in report.credits} == {
        name: (4, 4, 4 * rows) for name, rows in ROWS.items()
    }
    assert [c.share for c in report.credits] == pytest.approx(
        sorted((n / 334 for n in ROWS.values()), reverse=True)
    )
    assert verify_ledger(finished[0], [report.head]).valid


def damaged(lines, step):
    whole = b"".join(lines)
    for place in range(0, len(whole), step):
        yield whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
    for place in range(len(lines)):
        yield b"".join(lines[:place] + lines[place + 1 :])
        yield b"".join(lines[: place + 1] + lines[place:])
        yield b"".join(lines[:place])
        for other in range(place):
            swapped = list(lines)
            swapped[place], swapped[other] = lines[other], lines[place]
            yield b"".join(swapped)


@pytest.mark.parametrize("step", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_any_changed_removed_repeated_or_reordered_entry_is_found(run, step):
    for content in damaged(lines_of(run / "ledger.jsonl"), step):
        (run / "ledger.jsonl").write_bytes(content)
        assert verify_ledger(run).problems, content


def test_the_same_holds_for_a_peers_replica(task, tmp_path):
    peers = Peers(task, topology={"kind": "gossip"}, training={"rounds": 2}).run()
    for name in ("d0", "d1"):
        (tmp_path / name).mkdir()
        books = ReplicaStore(tmp_path / name, peers.identities[name].keys, peers.plan.run)
        books.writer(peers.peers[name].replica)(None)
    report = verify_ledger(tmp_path / "d0", [tmp_path / "d1"])
    assert (report.valid, report.chains, report.entries) == (True, 4, 12)
    for path in (tmp_path / "d0/ledger.jsonl", min((tmp_path / "d0/replicas").glob("*.jsonl"))):
        lines = lines_of(path)
        for content in damaged(lines, 29):
            path.write_bytes(content)
            assert verify_ledger(tmp_path / "d0").problems, content
        path.write_bytes(b"".join(lines))
    path.unlink()
    assert "is missing" in verify_ledger(tmp_path / "d0").problems[0]


def test_a_devices_head_finds_what_the_coordinator_cut_or_rewrote(finished, run):
    _, state, keys = finished
    rewrite(run, keys, lambda entries: entries[:-1])
    assert verify_ledger(run).valid
    assert "tail was cut" in verify_ledger(run, [state]).problems[0]
    shutil.copytree(finished[0], run, dirs_exist_ok=True)
    rewrite(
        run,
        keys,
        lambda entries: [msgspec.structs.replace(e, credits=e.credits and e.credits[1:]) for e in entries],
    )
    assert verify_ledger(run).valid
    assert "rewritten" in verify_ledger(run, [state / "ledger-head"]).problems[0]


@pytest.mark.parametrize("forgery", ["again", "did not sign"])
def test_a_coordinator_cannot_sign_for_a_device(finished, run, forgery):
    def change(entries):
        first = entries[-1].credits[0]
        forged = first if forgery == "again" else msgspec.structs.replace(first, update=bytes(32))
        credits = (first, forged) if forgery == "again" else (forged,)
        return [*entries[:-1], msgspec.structs.replace(entries[-1], credits=credits)]

    rewrite(run, finished[2], change)
    assert forgery in verify_ledger(run).problems[0]


def test_a_ledger_of_another_fleet_is_refused(finished):
    assert (
        "not of this fleet" in verify_ledger(finished[0], fleet_key=Keys.generate().verifying_key).problems[0]
    )


@pytest.mark.parametrize("how", ["workers", "buffer", "clusters", "chunks", "no wire", "secure"])
def test_every_kind_of_run_records_the_updates_that_it_counted(task, tmp_path, how):
    changes = {
        "buffer": {"training": {"buffer": 3}},
        "clusters": {"training": {"clusters": "data"}, "data": {"test": None, "holdout": 0.2}},
        "chunks": {"model": {"size": 0.6}, "compression": {"preset": "none"}},
        "secure": {"privacy": {"secure_aggregation": True}},
    }.get(how, {})
    if how == "no wire":
        training = Training(prepare(task), task.process(), RunFolder(tmp_path), {})
        DirectTransport(training, device_sources(task.data, 0), Executor()).run()
    else:
        fleet, keys = Fleet(task, folder=RunFolder(tmp_path), **changes), Keys.generate()
        if how == "workers":
            card = issue_card(keys, "@worker-1", keys)
            fleet.network.connect(Worker(Identity("@worker-1", keys, IN_MEMORY, card=card)))
        training = fleet.run().training
    report = verify_ledger(tmp_path)
    assert report.valid, report.problems
    assert sum(credit.updates for credit in report.credits) == training.checkpoint.updates >= 12
    assert all(credit.signed == (0 if how == "no wire" else credit.updates) for credit in report.credits)


def test_a_private_run_names_nobody(task, tmp_path):
    Fleet(task, folder=RunFolder(tmp_path), privacy={"epsilon": 8.0}).run()
    report, entries = verify_ledger(tmp_path), list(ChainFile(tmp_path / "ledger.jsonl").entries())
    assert (report.valid, report.credits) == (True, []) and len(entries) > 1
    assert all((entry.credits, entry.signers) == (None, ()) for entry in entries)


def test_undone_rounds_stay_in_the_ledger_and_earn_nothing(finished, task, run):
    RunFolder(run).roll_back(2)
    assert [credit.updates for credit in verify_ledger(run).credits] == [2] * 4
    with (run / "ledger.jsonl").open("ab") as file:
        file.write(b'{"number":6,"prev')  # a power cut
    Fleet(task, folder=RunFolder(run), training={"rounds": 3}).run()
    report = verify_ledger(run, [finished[1]])
    assert (report.valid, report.entries, report.rounds) == (True, 7, 3)
    assert [credit.updates for credit in report.credits] == [3] * 4


def test_a_run_does_not_go_on_from_a_cut_ledger_but_does_without_one(task, run):
    (run / "ledger.jsonl").write_bytes(b"".join(lines_of(run / "ledger.jsonl")[:-1]))
    with pytest.raises(FedlingError, match="cut short"):
        Fleet(task, folder=RunFolder(run))
    (run / "ledger.jsonl").unlink()
    Fleet(task, folder=RunFolder(run), training={"rounds": 5}).run()
    report = verify_ledger(run)
    assert report.valid and report.notes == ["The ledger begins after round 4."]


def test_the_command_reports_and_fails(run):
    result = CliRunner().invoke(ledger, ["verify", str(run)])
    assert result.exit_code == 0 and "is valid" in result.output and "29.0%" in result.output
    result = CliRunner().invoke(ledger, ["verify", str(run), "--json", "--head", f"9:{'0' * 32}"])
    assert result.exit_code == 1 and "tail was cut" in json.loads(result.output)["problems"][0]
    with pytest.raises(FedlingError, match="gives no head"):
        verify_ledger(run, [run])


def test_a_run_does_not_go_on_from_a_ledger_that_is_damaged_anywhere(run):
    head = RunFolder(run).checkpoint().head
    for content in damaged(lines_of(run / "ledger.jsonl"), 97):
        (run / "ledger.jsonl").write_bytes(content)
        with pytest.raises(FedlingError, match="damaged or cut short"):
            LedgerWriter(run, 4, head)


def enter(run, rounds, keys, fleet=None):
    card = issue_card(fleet or keys, "@coordinator", keys)
    identity = Identity("@coordinator", keys, IN_MEMORY, fleet and fleet.verifying_key, card)
    writer = LedgerWriter(run, rounds[0] - 1, None)
    return [writer.enter(b"run", round, LedgerRound(identity, {}, [b"model"], ())) for round in rounds]


def test_entries_under_a_new_key_need_something_to_vouch_for_them(finished, run):
    enter(run, [5], Keys.generate())
    assert "key changes" in verify_ledger(run, [finished[1]]).problems[0]
    (run / "checkpoint").unlink()
    report = verify_ledger(run, [finished[1]])
    assert "key changes" in report.problems[0] and not report.credits
    assert verify_ledger(run, [report.head]).valid


def test_a_fleet_vouches_for_its_own_renewed_key_alone(tmp_path):
    fleet = Keys.generate()
    enter(tmp_path, [1], Keys.generate(), fleet), enter(tmp_path, [2], Keys.generate(), fleet)
    assert verify_ledger(tmp_path).valid
    enter(tmp_path, [3], Keys.generate(), Keys.generate())
    assert "key changes" in verify_ledger(tmp_path).problems[0]


@pytest.mark.parametrize("told", [b"run", b"another"])
def test_a_device_keeps_the_head_that_a_rewrite_displaced(tmp_path, told):
    keys, file = Keys.generate(), tmp_path / "ledger.jsonl"
    for head in (heads := enter(tmp_path, range(1, 21), keys)):
        keep_head(tmp_path, head, told)
    assert verify_ledger(tmp_path, [tmp_path]).valid
    file.write_bytes(b"".join(lines_of(file)[:-2]))
    for head in enter(tmp_path, range(19, 60), keys):
        keep_head(tmp_path, head, b"run")
    held, report = read_heads(tmp_path / "ledger-head"), verify_ledger(tmp_path, [tmp_path])
    assert heads[-1] in held[told] and len(held[b"run"]) == KEPT_HEADS
    assert report.valid == (told == b"another")
    assert "rewritten" in (report.problems or report.notes)[0]


def test_a_head_that_names_no_run_is_read(run):
    (run / "ledger-head").write_text(f"fedling head 2\n{verify_ledger(run).head}\n")
    assert verify_ledger(run, [run]).valid


def test_a_hosts_ledger_is_at_most_one_round_behind_its_checkpoint(tmp_path):
    enter(tmp_path, [1, 2], Keys.generate())
    checkpoint = StoredFormat("party checkpoint", 1, dict)
    checkpoint.write(tmp_path / "checkpoint", {"rounds": [{"round": 3}]})
    assert verify_ledger(tmp_path).valid and LedgerWriter(tmp_path, 3, None).head
    checkpoint.write(tmp_path / "checkpoint", {"rounds": [{"round": 4}]})
    assert "tail was cut" in verify_ledger(tmp_path).problems[0]
    with pytest.raises(FedlingError, match="cut short"):
        LedgerWriter(tmp_path, 4, None)
