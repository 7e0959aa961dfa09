"""The secure sum's two halves, joined directly, with honest and cheating coordinators."""

import itertools

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedling.foundation import Refusal
from fedling.privacy import VectorShape, masks, neighbours, shamir
from fedling.privacy.encrypted_sum import EncryptedSum, KeyHolder
from fedling.privacy.modular_vector import Limbs
from fedling.privacy.neighbours import MaskingGraph, least_summed
from fedling.privacy.secagg_client import STEPS, SecAggClient
from fedling.privacy.secagg_messages import AdvertisedKey, CohortKeys, bound, read, write
from fedling.privacy.secagg_server import SecAggServer, TooFew
from fedling.privacy.wrapping import InvalidSum, wrapped_share
from fedling.protocol import Broker, Identity, Keys
from fedling.protocol.identity import issue_card
from fedling.protocol.peer_certificates import PeerCertificates

FLEET, SHAPE = Keys.generate(), VectorShape(500, 5, 3)


def authenticator(name, issuer=FLEET):
    keys = Keys.generate()
    card = issue_card(issuer, name, keys)
    return PeerCertificates(Identity(name, keys, Broker("127.0.0.1", 1), FLEET.verifying_key, card))


class Cohort:
    def __init__(self, size, shape=SHAPE, least=3):
        rng, self.shape = np.random.default_rng(size), shape
        self.values = {
            f"d{n}": (rng.integers(-9, 9, shape.narrow), rng.integers(-(2**50), 2**50, shape.wide))
            for n in range(size)
        }
        self.server = SecAggServer(authenticator("@coordinator"), b"terms", shape)
        self.devices = {
            name: SecAggClient(
                authenticator(name), b"terms", lambda _, values=values: shape.of(*values), least
            )
            for name, values in self.values.items()
        }
        for name, device in self.devices.items():
            self.server.take_offer(name, device.offer)
        self.turns, self.answers = self.server.turns(), {step: {} for step in STEPS}

    def run(self, leaving=(), until=None):
        """`leaving` gives the step that each such device does not live to take."""
        leaving = dict(leaving)
        for turn in self.turns:
            if turn.step == until:
                return turn
            for name in (name for name in turn.names if leaving.get(name) != turn.step):
                self.answers[turn.step][name] = self.devices[name].take(turn.step, turn.payload(name))
                turn.take(name, self.answers[turn.step][name])
        return self.server.total()

    def assert_is_the_sum(self, total, names):
        narrow, wide = (sum(self.values[name][kind] for name in names) for kind in (0, 1))
        assert not ((total.signed()[0] - narrow) % 2**self.shape.bits).any()
        assert total.signed()[1].tolist() == wide.tolist()


@settings(max_examples=25)
@given(st.data(), st.integers(3, 16), st.sampled_from([2, 5, 8, 13, 32]))
def test_it_equals_the_plain_sum_whenever_up_to_a_third_drop_out(data, size, bits):
    cohort = Cohort(size, VectorShape(101, bits, 2))
    steps = data.draw(st.lists(st.sampled_from(STEPS), max_size=min(size // 3, size - 3)))
    leaving = dict(zip(cohort.devices, steps, strict=False))
    summed = [name for name in cohort.devices if leaving.get(name) not in ("deal", "mask")]
    cohort.assert_is_the_sum(cohort.run(leaving), summed)
    assert cohort.server.summed == sorted(summed)


@pytest.mark.parametrize("step", STEPS)
def test_with_one_more_gone_nothing_can_be_unmasked(step):
    cohort = Cohort(12)
    cohort.run({f"d{n}": step for n in range(4)})
    cohort = Cohort(12)
    with pytest.raises(TooFew, match="7 devices were left of the 8"):
        cohort.run({f"d{n}": step for n in range(5)})
    assert len(cohort.answers["reveal"]) == (7 if step == "reveal" else 0)


@pytest.mark.slow
def test_several_groups_give_the_sum():
    cohort = Cohort(210)
    leaving = dict(zip(list(cohort.devices)[:50], itertools.cycle(STEPS)))
    total = cohort.run(leaving)
    cohort.assert_is_the_sum(total, cohort.server.summed)


@pytest.mark.parametrize("reach", [0, neighbours.RING_REACH])
def test_the_ring_hides_each_groups_own_sum(monkeypatch, reach):
    monkeypatch.setattr(neighbours, "MAX_GROUP", 6)
    monkeypatch.setattr(neighbours, "RING_REACH", reach)
    cohort, total = Cohort(12), SHAPE.zeros()
    cohort.assert_is_the_sum(cohort.run(), cohort.values)
    secrets = dict(cohort.server._secrets())
    for name, place in cohort.server._places.items():
        if place % 2:
            total.add(SHAPE.unpack(cohort.answers["mask"][name]))
            total.add(masks.own_mask(secrets[place], cohort.server._context, SHAPE), -1)
            total.add(SHAPE.of(*cohort.values[name]), -1)
    assert total.signed()[0].any() == bool(reach)


@given(st.integers(3, 5000))
def test_neighbours_are_mutual_and_few_and_thresholds_are_majorities(size):
    graph = MaskingGraph(size)
    for place in (0, size // 2, size - 1):
        assert all(place in graph.neighbours_of(other) for other in graph.neighbours_of(place))
        assert len(graph.neighbours_of(place)) < 208
        assert 2 * graph.threshold(graph.group_of(place)) > len(graph.group_of(place))


def test_a_third_dropping_out_seldom_leaves_a_group_short():
    for size in (201, 400, 401, 810, 1000, 9801, 10_000):
        graph = MaskingGraph(size)
        groups = [graph.group_of(first) for first in range(graph.groups)]
        short = [
            stats.hypergeom.cdf(graph.threshold(g) - 1, size, least_summed(size), len(g)) for g in groups
        ]
        broken = [stats.hypergeom.sf(graph.threshold(g) - 1, size, size // 4, len(g)) for g in groups]
        assert sum(short) < (0.002 if size <= 1000 else 0.015) and sum(broken) < 1e-14


def test_what_a_device_sends_is_uniform_and_new_each_time():
    sent = []
    for _ in range(2):
        cohort = Cohort(3, VectorShape(20_000, 5, 1))
        cohort.run(until="confirm")
        sent.append(cohort.shape.unpack(cohort.answers["mask"]["d0"]).narrow)
    for lanes in (sent[0], (sent[0] - sent[1]) % 32):
        assert stats.chisquare(np.bincount(lanes, minlength=32)).pvalue > 1e-9


def test_a_device_takes_each_step_once_so_never_gives_both_shares():
    cohort = Cohort(9)
    turn = cohort.run(until="confirm")
    place = read(list[int], turn.payload("d0"))
    cohort.devices["d0"].take("confirm", write(place))
    with pytest.raises(Refusal, match="out of turn"):
        cohort.devices["d0"].take("confirm", write(place[1:]))
    with pytest.raises(Refusal, match="out of turn"):
        cohort.devices["d1"].take("mask", write({}))


def test_devices_told_of_different_survivors_reveal_nothing():
    cohort = Cohort(9)
    cohort.run(until="confirm")
    places, signatures = cohort.server._places, {}
    for name, place in places.items():
        survivors = range(9) if place < 5 else range(1, 9)
        signatures[place] = cohort.devices[name].take("confirm", write(list(survivors)))
    for name, place in places.items():
        own_camp = {p: s for p, s in signatures.items() if (p < 5) == (place < 5)}
        with pytest.raises(Refusal):
            cohort.devices[name].take("reveal", write(own_camp if place % 2 else signatures))


@pytest.mark.parametrize("step", ["mask", "confirm"])
def test_a_device_is_not_isolated_by_claiming_that_the_others_left(step):
    cohort = Cohort(9)
    payload = msgspec.msgpack.decode(cohort.run(until=step).payload("d0"))
    own = cohort.server._places["d0"]
    few = dict(list(payload.items())[:4]) if step == "mask" else [own, *[p for p in payload if p != own][:4]]
    with pytest.raises(Refusal, match="only 5 devices are left"):
        cohort.devices["d0"].take(step, write(few))


def test_a_swapped_masking_key_is_noticed():
    cohort = Cohort(4)
    packets = msgspec.msgpack.decode(cohort.run(until="mask").payload("d0"))
    next(iter(packets.values()))[0] = Keys.generate().sealing_key
    with pytest.raises(Refusal, match="forged"):
        cohort.devices["d0"].take("mask", write(packets))


IMPOSTORS = {
    "invented": lambda: (authenticator("x", Keys.generate()), b"terms"),
    "the coordinator": lambda: (authenticator("@coordinator"), b"terms"),
    "shown another model": lambda: (authenticator("x"), b"other terms"),
    "one device twice": lambda: (authenticator("d1"), b"terms"),
}


@pytest.mark.parametrize("impostor", IMPOSTORS)
def test_a_cohort_holds_only_distinct_enrolled_devices_with_the_same_model(impostor):
    cohort, (who, terms) = Cohort(3), IMPOSTORS[impostor]()
    offers = [read(tuple[AdvertisedKey, int], device.offer)[0] for device in cohort.devices.values()]
    offers.append(AdvertisedKey.of(who, Keys.generate().sealing_key, terms))
    with pytest.raises(Refusal, match=r"no enrolled device|not laid out"):
        cohort.devices["d0"].take("deal", write(CohortKeys(4, [bound(offers)], dict(enumerate(offers)))))
    cohort.devices["d1"].take("deal", write(CohortKeys(3, [bound(offers[:3])], dict(enumerate(offers[:3])))))


def test_a_device_refuses_a_cohort_that_is_too_small():
    Cohort(7, least=5).run()
    with pytest.raises(Refusal, match="too small to keep 5"):
        Cohort(6, least=5).run()


def test_shares_give_the_secret_at_the_threshold_and_below_it_are_uniform():
    secret = shamir.new_secret()
    shares = shamir.split(secret, 6, 4)
    for holders in itertools.combinations(range(6), 4):
        assert shamir.combine(holders, [shares[h] for h in holders]) == secret
    guesses = shamir.combine([0, 1, 2], shamir.split(bytes(20_000), 6, 4)[:3])
    assert stats.kstest(np.frombuffer(guesses, "<u2") / shamir.PRIME, "uniform").pvalue > 1e-9


@pytest.mark.parametrize("bits", [5, 13, 32])
def test_an_encrypted_sum_equals_the_plain_sum(bits):
    cohort, holder = Cohort(7, VectorShape(9000, bits, 4)), KeyHolder()
    device, server = (EncryptedSum(holder.public_key, cohort.shape, 7) for _ in range(2))
    for values in cohort.values.values():
        server.add(device.encrypt(cohort.shape.of(*values)))
    for junk in (b"junk", write([b"junk"]), write([])):
        with pytest.raises(Refusal):
            server.add(junk)
    assert not server._context.has_secret_key()
    cohort.assert_is_the_sum(server.lanes_of(holder.decrypt(server.payload())), cohort.values)


def test_limbs_add_up_numbers_of_very_different_scale():
    values, limbs = np.array([[1e-12, -3e25, 0.1, 7], [3e-12, 1e25, -0.3, -7]]), Limbs(4, -72)
    assert limbs.join(limbs.split(values[0]) + limbs.split(values[1])) == pytest.approx(
        values.sum(0), rel=1e-9
    )


def test_wrap_around_is_estimated_from_the_residues_and_noise_is_unsound():
    rng = np.random.default_rng(0)
    true = np.rint(rng.normal(0, 22, 400_000)).astype(int)
    wrapped = wrapped_share((true + 64) % 128 - 64, 7)
    assert wrapped == pytest.approx(np.mean((true < -64) | (true > 63)), rel=0.15)
    with pytest.raises(InvalidSum):
        wrapped_share(rng.integers(-64, 64, 5000), 7)
