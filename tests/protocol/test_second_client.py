"""The documented protocol is the real one: a client that shares no code reads the vectors and joins a run."""

import base64
import json
import os
import queue
from pathlib import Path

import numpy as np
import paho.mqtt.client as paho
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from msgspec.msgpack import decode, encode

from fedling.edge_client import LocalWork
from fedling.protocol import Broker, Identity, Keys, frames
from support import second_client as client
from support.fleets import write_task

VECTORS = json.loads((Path(__file__).parents[2] / "docs/test-vectors.json").read_text())
PACKETS = [(packet["topic"], bytes.fromhex(packet["payload"])) for packet in VECTORS["packets"]]
SECRETS = {
    name: {use: bytes.fromhex(key) for use, key in keys.items()} for name, keys in VECTORS["secrets"].items()
}


def test_a_second_client_reads_and_reproduces_the_vectors():
    (_, _, epoch, key, _, _, _, _, card), _ = decode(PACKETS[0][1][66:])
    client.verified(PACKETS[0][1], key, "fedling/run")
    client.check_card(bytes.fromhex(VECTORS["fleet_key"]), "@coordinator", key, card)
    digests, updates, session = [], [], b""
    for topic, frame in PACKETS[1:]:
        if topic == "fedling/u/d0":
            message, parts = decode(frame[66:])
            assert client.signed(SECRETS["d0"]["signing"], topic, epoch, message, parts) == frame
            if message[0] == 1:
                session = message[2]
                continue
            opener = X25519PrivateKey.from_private_bytes(SECRETS["@coordinator"]["sealing"])
            result = client.SUITE.decrypt(
                parts[0], opener, encode(["fedling result", 1, topic, epoch, message[1]])
            )
            updates.append(model.update(decode(result)[2]))  # noqa: F821
        elif (
            topic == "fedling/d/d0"
            and (opened := client.verified(frame, key, topic, epoch, session))[0][0] == 3
        ):
            invite, (patch, *sent) = opened
            if sent:
                model, assets = client.Model(*sent[:2]), b"".join(map(client.digest, sent))
            digests.append(model.patch(patch))
            assert client.digest(assets + digests[-1]) == invite[4]
    assert [digest.hex() for digest in digests] == VECTORS["model_digests"]
    assert model.levels[model.size :].any()  # the vectors exercise low-rank terms
    np.testing.assert_allclose(updates[0][:8], VECTORS["first_update"]["start"], atol=1e-6)
    assert updates[0].sum() == pytest.approx(VECTORS["first_update"]["sum"], abs=1e-4)
    (outputs,) = model.run("predict", 2, VECTORS["last_model"]["x"])
    np.testing.assert_allclose(outputs, VECTORS["last_model"]["outputs"], atol=1e-6)


def test_fedling_still_reads_the_vectors():
    class NoData:
        def read(self, *_):
            raise EOFError

    work, digests = LocalWork("d0", NoData()), []
    work.act_as(Identity("pi", Keys.generate(), Broker("127.0.0.1", 1883)))
    for signed in (frames.parse(frame) for _, frame in PACKETS):
        if type(signed.message).__name__ == "Invite":
            with pytest.raises(EOFError):
                work.answer(bytes(8), signed.message, signed.parts, bool)
            digests.append(work.held[1].hex())
    assert digests == VECTORS["model_digests"]


def be_a_device(fleet, x, y):
    identity, inbox = json.loads(fleet.identity_file("d0").read_text()), queue.SimpleQueue()
    secret = base64.b64decode(identity["keys"]["signing_secret"])
    own_key = Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()
    card = [field if isinstance(field, int) else base64.b64decode(field) for field in identity["card"]]
    link = paho.Client(paho.CallbackAPIVersion.VERSION2)
    link.tls_set_context(fleet.identity("d0").broker.tls_context())
    link.on_message = lambda _link, _data, message: inbox.put((message.topic, message.payload))
    link.connect("127.0.0.1", fleet.port)
    link.subscribe([("fedling/run", 1), ("fedling/d/d0", 1)])
    link.loop_start()
    up, session, rng = "fedling/u/d0", os.urandom(8), np.random.default_rng(0)
    while True:
        topic, frame = inbox.get(timeout=120)
        if topic == "fedling/run":
            (_, _, epoch, key, sealing_key, _, _, finished, their_card), _ = decode(frame[66:])
            client.verified(frame, key, topic)
            client.check_card(base64.b64decode(identity["fleet_key"]), "@coordinator", key, their_card)
            if finished:
                return link.disconnect()
            link.publish(
                up,
                client.signed(secret, up, epoch, [1, own_key, session, 1, 1, [[], b"", 0], False, card]),
                1,
            )
        elif (opened := client.verified(frame, key, topic, epoch, session))[0][0] == 3:
            invite, (patch, *assets) = opened
            model = client.Model(*assets[:2]) if assets else model  # noqa: F821
            if patch:
                model.patch(patch)
            work, (codec, *_), *_ = decode(invite[6])
            result = [0, b""]
            if work[0] == "score":
                result = [0, bytes(8 * 101)]
            if work[0] == "sgd":
                *changes, loss = model.run("train", len(x), x, y, np.ones(len(x)), work[1])
                update = client.simplest_update(
                    -np.concatenate([c.ravel() for c in changes]), min(codec[1], 4), rng
                )
                result = [len(x), np.array([loss[0] * len(x), len(x)], "<f8").tobytes(), update, b""]
            info = encode(["fedling result", 1, up, epoch, invite[1]])
            sealed = client.SUITE.encrypt(
                encode(result), X25519PublicKey.from_public_bytes(sealing_key), info
            )
            link.publish(up, client.signed(secret, up, epoch, [4, invite[1]], [sealed]), 1)


def test_a_second_client_trains_a_model_over_mutual_tls(tmp_path, real_fleet):
    task = write_task(tmp_path / "task", devices=1, rounds=40, extra="batch_size = 70\n")
    fleet, data = real_fleet(task).start_broker(), np.load(task.parent / "train/d0.npz")
    coordinator = fleet.serve()
    be_a_device(fleet, data["x"], data["y"])
    coordinator.succeeds()
    assert fleet.summary()["updates"] == 40 and fleet.summary()["metrics"]["accuracy"] > 0.7
