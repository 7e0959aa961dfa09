import random

import pytest

from fedling.foundation import Refusal
from fedling.protocol import frames
from fedling.protocol.messages import Reply
from fedling.protocol.transfers import MAX_ACTIVE_TRANSFERS, WINDOW_CHUNKS, Transfers

PARTS = (b"small", random.Random(0).randbytes(1_000_000), b"", bytes(200_000))


def head(sender, parts=PARTS, exchange=1):
    return frames.Signed(Reply(exchange), tuple(sender.offer("peer", parts)), b"", b"")


def relay(sender, receiver, lose=lambda: False, chunks=10_000):
    """Carry wants and chunks until the message is whole, or `chunks` have arrived."""
    now_s, arrived = 0.0, 0
    for _ in range(10_000):
        wants = receiver.take_frames()
        if not wants:
            now_s = receiver.wake_at_s
            receiver.tick(now_s)
        for _, frame in wants:
            if not lose():
                sender.serve("peer", frames.parse(frame))
        for _, frame in sender.take_frames():
            assert len(frame) <= 2 + 32 * 1024
            if not lose():
                arrived += 1
                if (delivery := receiver.add("peer", frames.parse(frame), now_s)) or arrived == chunks:
                    return delivery, arrived
    raise AssertionError("the transfer stalled")


@pytest.mark.parametrize("loss", [0, 0.4])
def test_a_large_message_arrives_whole(loss):
    sender, receiver, rng = Transfers(), Transfers(), random.Random(1)
    assert receiver.begin("peer", head(sender), 2_000_000, 0) is None
    delivery, chunks = relay(sender, receiver, lambda: rng.random() < loss)
    assert delivery.parts == PARTS
    assert chunks == 31 + 2  # the zeros repeat one chunk


def test_a_new_invitation_keeps_the_chunks_already_fetched():
    sender, receiver = Transfers(), Transfers()
    receiver.begin("peer", head(sender), 2_000_000, 0)
    relay(sender, receiver, chunks=20)
    receiver.take_frames()
    receiver.begin("peer", head(sender, (b"other", PARTS[1]), 2), 2_000_000, 0)
    delivery, chunks = relay(sender, receiver)
    assert (delivery.message, delivery.parts[1], chunks) == (Reply(2), PARTS[1], 11)


def test_a_forged_chunk_is_refused_and_spoils_nothing():
    sender, receiver = Transfers(), Transfers()
    receiver.begin("peer", head(sender), 2_000_000, 0)
    with pytest.raises(Refusal, match="no part"):
        receiver.add("peer", frames.Chunk(b"x" * 32768), 0)
    assert relay(sender, receiver)[0].parts == PARTS


def test_an_oversized_message_is_refused_before_any_of_it_is_fetched():
    receiver = Transfers()
    with pytest.raises(Refusal, match="larger"):
        receiver.begin("peer", head(Transfers()), 500_000, 0)
    assert receiver.take_frames() == []


def test_many_senders_are_paced_below_a_brokers_queue():
    receiver, signed = Transfers(), head(Transfers())
    for peer in range(1000):
        receiver.begin(str(peer), signed, 2_000_000, 0)
    in_flight = sum(len(frames.parse(frame).hashes) for _, frame in receiver.take_frames())
    assert MAX_ACTIVE_TRANSFERS <= in_flight <= MAX_ACTIVE_TRANSFERS * WINDOW_CHUNKS < 1000
    receiver.tick(receiver.wake_at_s)  # all of them stall, so others get their turn
    assert min(int(peer) for peer, _ in receiver.take_frames()) == MAX_ACTIVE_TRANSFERS


def test_a_peer_cannot_ask_for_the_same_chunks_without_end():
    sender = Transfers()
    hashes = head(sender).parts[1]
    for _ in range(1000):
        sender.serve("peer", frames.Want(hashes))
    assert len(sender.take_frames()) < 20 * len(hashes)
