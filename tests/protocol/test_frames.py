import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedling.foundation import FedlingError, Refusal
from fedling.protocol import Broker, Keys, Topics, frames
from fedling.protocol.keys import seal
from fedling.protocol.messages import Reply
from fedling.protocol.traffic import publish_bytes

KEYS = Keys(bytes(range(32)), bytes(range(32, 64)))
CONTEXT = frames.context("fedling/u/a", b"epoch123", b"session1")
FRAME = frames.signed_frame(KEYS, CONTEXT, Reply(7), [b"payload"])


def opened(frame, context=CONTEXT, key=KEYS.verifying_key):
    signed = frames.parse(frame)
    if not isinstance(signed, frames.Signed):
        raise Refusal("not a message")
    signed.verify(key, context)
    return signed


def test_a_signed_message_comes_back():
    assert (opened(FRAME).message, opened(FRAME).parts) == (Reply(7), (b"payload",))


def test_a_reply_that_is_signed_as_other_messages_are_is_refused():
    body = FRAME[66:]
    with pytest.raises(Refusal, match="signed by its hash"):
        opened(bytes([1, 0]) + KEYS.sign(CONTEXT + body) + body)


def test_no_bit_of_a_message_can_change():
    for bit in range(8 * len(FRAME)):
        changed = bytearray(FRAME)
        changed[bit // 8] ^= 1 << bit % 8
        with pytest.raises(Refusal):
            opened(bytes(changed))


@pytest.mark.parametrize(
    "context",
    [
        ("fedling/u/b", b"epoch123", b"session1"),
        ("fedling/d/a", b"epoch123", b"session1"),
        ("fedling/u/a", b"epoch124", b"session1"),
        ("fedling/u/a", b"epoch123", b"session2"),
    ],
)
def test_a_message_is_bound_to_its_sender_direction_epoch_and_session(context):
    with pytest.raises(Refusal, match="signature"):
        opened(FRAME, frames.context(*context))


def test_another_version_is_named_beside_ours():
    with pytest.raises(Refusal, match=r"version 9.*version 1"):
        frames.parse(b"\x09" + FRAME[1:])


@given(st.integers(0, 4), st.binary(max_size=200))
def test_noise_is_only_ever_refused(kind, noise):
    for frame in (noise, bytes([1, kind]) + noise, FRAME[:66] + noise, FRAME[:66] + b"\x91" * 100_000):
        with pytest.raises(Refusal):
            opened(frame)


def test_only_the_recipient_opens_a_sealed_result_and_only_in_its_context():
    sealed = seal(b"my update", KEYS.sealing_key, b"exchange 1")
    assert b"my update" not in sealed
    assert KEYS.unseal(sealed, b"exchange 1") == b"my update"
    for keys, context in ((Keys.generate(), b"exchange 1"), (KEYS, b"exchange 2")):
        with pytest.raises(Refusal):
            keys.unseal(sealed, context)


def test_keys_are_kept_for_their_owner_alone_and_never_shown(tmp_path):
    keys = Keys.kept_in(tmp_path / "key")
    assert Keys.kept_in(tmp_path / "key") == keys
    assert (tmp_path / "key").stat().st_mode & 0o077 == 0
    assert repr(keys.signing_secret) not in repr(keys)


@given(st.text(min_size=1, max_size=64).filter(str.isprintable))
def test_any_name_stays_one_topic_level(name):
    topic = Topics().up(name)
    assert topic.count("/") == 2 and not set(topic) & set("+#")
    assert Topics().sender(topic) == name


@pytest.mark.parametrize(
    "topic", ["fedling/d/a", "other/u/a", "fedling/u/", "fedling/u/%61", "fedling/u/%0A"]
)
def test_other_topics_have_no_sender(topic):
    assert Topics().sender(topic) is None


@pytest.mark.parametrize(("body", "header"), [(127, 2), (128, 3), (16_383, 3), (16_384, 4)])
def test_packet_sizes_follow_the_standards_table_of_lengths(body, header):
    assert publish_bytes("t", body - 5) == header + body


def test_broker_addresses():
    assert Broker.on_loopback("mqtt://localhost") == Broker("localhost", 1883)
    assert str(Broker.on_loopback("mqtt://[::1]:99/a/b/")) == "mqtt://[::1]:99/a/b"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("127.0.0.1:1883", "no broker address"),
        ("mqtt://127.0.0.1:x", "no broker address"),
        ("mqtt://broker.example", "loopback"),
        ("mqtt://127.0.0.1/a/+", "prefix"),
    ],
)
def test_bad_broker_addresses_are_refused_before_any_connection(url, cause):
    with pytest.raises(FedlingError, match=cause):
        Broker.on_loopback(url)
