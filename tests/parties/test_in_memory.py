import csv
import logging
import random
import shutil

import keras
import msgspec
import numpy as np
import pytest

from fedling.experiment import load_task
from fedling.experiment.ledger_check import verify_ledger
from fedling.firmware_sim import simulate
from fedling.firmware_sim.parties import run_in_memory
from fedling.foundation import FedlingError
from fedling.models import TfliteModel
from fedling.parties import Party, alignment, host
from fedling.parties.checkpoint import read_checkpoint
from fedling.parties.requests import REQUESTS, BatchStep
from fedling.parties.results import PartyRecorder
from fedling.parties.vertical import noisy_labels
from support.parties import X, Y, parties_of, train, weights, write_table, write_transfer, write_vertical


@pytest.fixture
def vertical(tmp_path):
    return write_vertical(tmp_path / "task")


@pytest.fixture(params=[write_vertical, write_transfer])
def either(request, tmp_path):
    return request.param(tmp_path / "task")


def predictions(run):
    with (run / "predictions.csv").open() as file:
        return {int(row["id"]): row for row in csv.DictReader(file)}


def test_joint_predictions_need_every_party_and_are_the_joined_keras_models(vertical, tmp_path):
    summary = simulate(vertical, run := tmp_path / "run")
    found = predictions(run)
    assert summary.measurements["shared_people"] == 380
    assert {n: row["unknown_to"] for n, row in found.items() if not row["output_1"]} == dict.fromkeys(
        range(490, 500), "phone"
    )
    scores = np.array([float(found[n]["output_1"]) for n in range(400, 490)])
    assert np.mean((scores > 0.5) == Y[400:490]) > 0.85  # any two parties' columns allow 0.8
    inputs = [X[400:490, 2:4], X[400:490, :2], X[400:490, 4:]]
    np.testing.assert_allclose(keras.saving.load_model(run / "model.keras")(inputs)[:, 1], scores, atol=5e-3)
    folders = run / "parties/shop", run, run / "parties/phone"
    parts = [
        TfliteModel(own / "encoder.tflite").predict(x)[0] for own, x in zip(folders, inputs, strict=True)
    ]
    np.testing.assert_allclose(
        TfliteModel(run / "head.tflite").predict(np.hstack(parts))[0][:, 1], scores, atol=5e-3
    )


@pytest.mark.slow
def test_own_encoders_and_a_head_with_a_named_output_are_joined(vertical, tmp_path):
    (vertical.parent / "own.py").write_text(
        "import keras\n"
        "def head():\n"
        "    x = keras.Input((12,))\n"
        "    model = keras.Model(x, keras.layers.Dense(2, 'softmax', name='shop')(x))\n"
        "    model.compile(loss={'shop': 'categorical_crossentropy'}, metrics={'shop': ['accuracy']})\n"
        "    return model\n"
    )
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(4)]).save(vertical.parent / "encoder.keras")
    tables = {name: {"file": f"{name}.csv", "encoder": "encoder.keras"} for name in ("bank", "shop", "phone")}
    task = load_task(vertical, model={"source": "own.py:head", "size": 1}, parties={"tables": tables})
    simulate(task, tmp_path / "run")
    joined = keras.saving.load_model(tmp_path / "run/model.keras")
    assert joined.evaluate(np.hsplit(X[400:], 3), np.eye(2)[Y[400:]], verbose=0)[1] > 0.85


def test_a_table_is_blinded_once_for_training_and_prediction(vertical, tmp_path, monkeypatch):
    sizes, blind = [], alignment.Answerer
    monkeypatch.setattr(alignment, "Answerer", lambda ids: sizes.append(len(ids)) or blind(ids))
    train(vertical, tmp_path, training={"rounds": 1})
    assert sorted(sizes) == [480, 490] and len(predictions(tmp_path)) == 100


def test_a_host_may_hold_labels_alone(vertical, tmp_path):
    write_table(vertical.parent / "bank.csv", range(400), X[:, :0], (X[:, 2] > X[:, 4]).astype(int))
    last = train(vertical, tmp_path / "run")["bank"]
    assert last.encoder is None
    assert last.metrics["accuracy"] > 0.8  # either party alone allows 0.75


def test_a_party_without_labels_gains_a_model_through_the_shared_people(tmp_path):
    task = write_transfer(tmp_path / "task")
    simulate(task, run := tmp_path / "run")
    (outputs,) = TfliteModel(run / "parties/shop/model.tflite").predict(
        X[400:, :2] @ [[0.6, -0.8], [0.8, 0.6]]
    )
    assert np.mean(outputs.argmax(axis=1) == (X[400:, 0] > 0)) > 0.9
    assert (run / "head.tflite").read_bytes() == (run / "parties/shop/head.tflite").read_bytes()


def test_lost_repeated_and_late_messages_and_crashes_do_not_change_the_result(either, tmp_path, caplog):
    rng, expected = random.Random(1), weights(train(either, tmp_path / "calm"))

    def route(_sender, message, _receiver):
        copies = 1 if message.retain else rng.choices((0, 1, 2), (2, 7, 1))[0]
        return [(rng.choice((0.01, 0.01, 7)), message.payload) for _ in range(copies)]

    with caplog.at_level(logging.WARNING):
        assert weights(train(either, tmp_path / "rough", route, simulation={"crashes": 0.9})) == expected
    assert "started anew" in caplog.text


def test_a_host_that_died_before_its_commit_resumes_to_the_same_result(either, tmp_path):
    expected, run = weights(train(either, tmp_path / "whole")), tmp_path / "run"

    def die(record):
        if record.round == 3:
            raise KeyboardInterrupt
        shutil.copy(run / "checkpoint", tmp_path / "earlier")

    with pytest.raises(KeyboardInterrupt):
        train(either, run, on_round=die)
    shutil.copy(tmp_path / "earlier", run / "checkpoint")
    assert (read_checkpoint(run).round, read_checkpoint(run / "parties/shop").round) == (2, 3)
    assert weights(train(either, run)) == expected


def test_what_the_host_sends_depends_only_on_the_noisy_labels(vertical, tmp_path, monkeypatch):
    def gradients(run):
        sent, seal = [], host.seal
        with monkeypatch.context() as patch:
            patch.setattr(host, "seal", lambda content, *rest: sent.append(content) or seal(content, *rest))
            last = train(vertical, tmp_path / run)["bank"]
        requests = [REQUESTS.decode(content).request for content in sent]
        return [request.gradient for request in requests if isinstance(request, BatchStep)], last.head.weights

    bank = parties_of(vertical, tmp_path / "look")[1]
    changed = noisy_labels(bank) != bank.people.y
    assert 0.08 < changed.mean() < 0.17  # a quarter is replaced, and half of those by the other class
    before, head = gradients("before")
    labels = Y.copy()
    labels[np.array(bank.people.keys, int)[changed]] ^= 1
    write_table(vertical.parent / "bank.csv", range(400), X[:, :2], labels)
    after, other_head = gradients("after")
    assert len(before) > 50
    assert after == before
    assert not np.array_equal(head, other_head)


def test_the_broker_sees_no_request_and_compression_saves_bytes(vertical, tmp_path):
    payloads = []
    coded = train(vertical, tmp_path / "a", lambda _, m, __: payloads.append(m.payload) or [(0, m.payload)])
    assert b"batch_size" not in b"".join(payloads)  # which the first request names
    assert (
        coded["bank"].bytes.total
        < train(vertical, tmp_path / "b", compression={"preset": "none"})["bank"].bytes.total
    )


def test_first_weights_of_a_real_party_are_its_secret(vertical, tmp_path):
    first = [Party(load_task(vertical), "shop", tmp_path).begin(b"", X[0], 1).rounds[0] for _ in range(2)]
    assert abs(np.corrcoef([own.encoder.weights for own in first])[0, 1]) < 0.3


def test_a_finished_run_predicts_from_new_tables_but_trains_only_on_its_own(vertical, tmp_path):
    before = weights(train(vertical, run := tmp_path / "run"))
    first = predictions(run)
    write_table(vertical.parent / "phone.csv", range(450, 500), X[:, 4:])
    assert weights(train(vertical, run)) == before
    again = predictions(run)
    assert [n for n in sorted(again) if again[n]["output_1"]] == list(range(450, 500))
    assert float(again[460]["output_1"]) == pytest.approx(float(first[460]["output_1"]), abs=1e-5)
    with pytest.raises(FedlingError, match=r"'phone' cannot go on.*the table changed"):
        train(vertical, run, training={"rounds": 5})


def test_a_lost_folder_is_named_and_no_other_is_overwritten(vertical, tmp_path):
    train(vertical, run := tmp_path / "run")
    kept = (run / "parties/shop/checkpoint").read_bytes()
    (run / "parties/phone/checkpoint").unlink()
    with pytest.raises(FedlingError, match=r"'phone' cannot go on.*does not hold round 4"):
        train(vertical, run)
    for name in ("checkpoint", "predictions.csv"):
        (run / name).unlink()
    with pytest.raises(FedlingError, match=r"'shop' cannot go on.*another run"):
        train(vertical, run)
    assert (run / "parties/shop/checkpoint").read_bytes() == kept


def test_parties_whose_tasks_differ_are_told_where(vertical, tmp_path):
    parties = parties_of(vertical, tmp_path / "run")
    parties[0] = parties_of(vertical, tmp_path / "run", training={"seed": 1})[0]
    with pytest.raises(FedlingError, match=r"'shop' cannot go on.*differ in: \[training\] seed"):
        run_in_memory(parties)


def test_members_must_agree_on_the_classes_though_the_host_has_no_labels(tmp_path):
    task = write_transfer(tmp_path / "task")
    text = task.read_text().replace('host = "bank"', 'host = "shop"') + 'phone = "phone.csv"\n'
    task.write_text(text.replace("classes = [0, 1]", ""))
    changes = {"model": {"outputs": 2}, "training": {"rounds": 1}}

    def label(name, yes, no):
        write_table(task.parent / f"{name}.csv", range(400), X[:, :2], np.where(X[:, 0] > 0, yes, no))

    label("bank", "yes", "no")
    label("phone", "default", "paid")  # in alphabetical order, these are the other way round
    with pytest.raises(FedlingError, match=r"differ in: \[data\] classes.*even one without labels"):
        train(task, tmp_path / "inverted", **changes)
    label("phone", "yes", "no")
    train(task, tmp_path / "listed", data={"classes": ["yes", "no"]}, **changes)
    assert read_checkpoint(tmp_path / "listed").classes == ("yes", "no")
    label("bank", 1, 0)
    label("phone", 1, 0)
    assert train(task, tmp_path / "numbered", **changes)["shop"].round == 1


def test_ids_of_another_kind_are_reported_by_party(vertical, tmp_path):
    write_table(vertical.parent / "shop.csv", range(500), X[:, 2:4], spell="C-{}".format)
    with pytest.raises(FedlingError, match="'shop' holds 0, 'phone' holds 400, so 0 are shared"):
        train(vertical, tmp_path / "run")


def test_an_id_is_no_formula_in_the_predictions(vertical, tmp_path):
    (vertical.parent / "new.csv").write_text("c1,id,note,c0\n1,=1+1,x,2\n")
    train(vertical, tmp_path / "run", training={"rounds": 1})
    assert (tmp_path / "run/predictions.csv").read_text().splitlines()[1] == "'=1+1,,,shop phone"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"training": {"proximal": 0.1}}, r"\[training\] proximal cannot be used"),
        ({"data": {"train": "x.csv"}}, r"named in \[parties.tables\]"),
        ({"parties": {"alignment": 2}}, 'belongs to .* "transfer"'),
        ({"parties": {"host": "bnak"}}, "host must name the party that holds the labels: shop, bank, phone"),
        ({"parties": {"tables": {"bank": "a.csv"}}}, "2 to 32 parties"),
        ({"parties": {"tables": {"bank": "a.csv", "../x": "b.csv"}}}, "cannot name a party"),
        ({"topology": {"kind": "central"}}, r"\[parties\] tables belongs to"),
    ],
)
def test_a_task_that_parties_cannot_run_is_refused_when_it_is_loaded(vertical, changes, cause):
    with pytest.raises(FedlingError, match=cause):
        load_task(vertical, **changes)


def test_the_host_keeps_a_ledger_whose_head_the_others_hold(tmp_path):
    task = write_vertical(tmp_path / "task")
    train(task, tmp_path / "run", on_round=lambda record: record.round == 2)
    train(task, tmp_path / "run")
    host, *others = sorted(
        (party.folder.path for party in parties_of(task, tmp_path / "run")),
        key=lambda path: not (path / "ledger.jsonl").exists(),
    )
    report = verify_ledger(host, others)
    assert report.valid and (others[0] / "ledger-head").read_text().split()[-1] == report.head
    assert [(one.name, one.signed) for one in report.credits] == [("phone", 4), ("shop", 4)]


@pytest.mark.parametrize("names_head", [True, False])
def test_a_host_that_dies_before_its_checkpoint_credits_the_round_once(tmp_path, monkeypatch, names_head):
    task, run, store = write_vertical(tmp_path / "task"), tmp_path / "run", PartyRecorder.store

    def dying(recorder, checkpoint):
        if checkpoint.head and checkpoint.round == 3:
            raise KeyboardInterrupt
        store(recorder, checkpoint)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PartyRecorder, "store", dying)
        train(task, run)
    assert [one.signed for one in verify_ledger(run).credits] == [2, 2]
    if not names_head:  # as 0.1.0 left it
        msgspec.structs.replace(read_checkpoint(run), head=None).write(run)
    assert weights(train(task, run)) == weights(train(task, tmp_path / "unbroken"))
    report = verify_ledger(run)
    assert report.valid and [(one.name, one.signed) for one in report.credits] == [("phone", 4), ("shop", 4)]
    ledger = run / "ledger.jsonl"
    ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[:-1]))
    assert "tail was cut" in verify_ledger(run).problems[0]
