"""A gossip peer as a state machine: it joins, learns round by round, and stays until the others are done."""

import enum
import logging
import math
import statistics
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from ...federated import LearningState
from ...foundation import FedlingError, Refusal
from ...ledger.entries import CHAIN_NAME_BYTES, Credit, Entry, Opening, next_entry
from ...protocol import Identity
from ...protocol.messages import LATE
from ...protocol.node import Action, Connected, Disconnected, Done, Event, Job, Paused, Received, Timer
from .endpoint import PeerEndpoint
from .graph import neighbours_at
from .learner import GossipPlan, Learner, LocalRound, NeighbourModel
from .messages import Entries, Follow, Heads
from .neighbours import MAX_UNANSWERED, Neighbours, Taken
from .replica import Replica

log = logging.getLogger(__name__)

SETTLE_S = 1.5  # peers that start together all begin with the same neighbours
QUIET_WAIT_S = 3.0
POLL_S = 0.1
MAX_STALENESS = 2  # rounds, of a late neighbour's model that is still averaged


class Phase(enum.Enum):
    """The states of a gossip peer, each with the words that its user is shown."""

    GATHERING = "waiting for peers"
    RECALLING = "asking for its own chain"  # so that a lost or restored folder cannot make it sign twice
    WAITING = "waiting for neighbours"
    WORKING = "training"
    CLOSING = "completing the ledger"


@dataclass(frozen=True)
class PeerRound:
    """A round that a peer has finished, or its start."""

    entry: Entry
    learned: LocalRound
    refused: dict[str, str] = field(default_factory=dict)  # why, by neighbour
    decoded: dict[str, NeighbourModel | None] = field(default_factory=dict)


@dataclass(frozen=True)
class PeerState:
    """Where a peer's next round starts: its model, its last round and that round's ledger entry."""

    state: LearningState
    round: int = 0
    parent: int = 0  # its entry


# Given the peer as a round begins, returns what stores that round before anyone hears of it.
Keeper = Callable[["Peer"], Callable[[PeerRound], None]]


class Peer:
    """A gossip learner as a state machine: each round it averages with its neighbours and trains."""

    def __init__(
        self,
        identity: Identity,
        plan: GossipPlan,
        learner: Learner,
        start: PeerState | None = None,
        *,
        expected: int | None = None,
        revoked: Callable[[], Set[str]] = frozenset,
        keeper: Keeper = lambda _peer: lambda _step: None,
        on_step: Callable[["Peer", PeerRound], None] = lambda _peer, _step: None,
    ) -> None:
        """It begins once `expected` peers are present, itself among them, or when another has begun."""
        self.name, self.learner = identity.name, learner
        self.start = start or PeerState(learner.first_state())
        self._identity, self._plan, self._keeper, self._on_step = identity, plan, keeper, on_step
        self._expected = expected or plan.task.training.wait_for_devices or plan.task.gossip.neighbours + 1
        self.endpoint = PeerEndpoint(identity, plan.run, revoked)
        self.replica = Replica(identity, plan.checked, plan.rounds)
        self._neighbours = Neighbours(plan, self.endpoint, self.replica)
        self._deadline_s, self._patience_s = plan.task.training.deadline_s, self._neighbours.patience_s
        self.phase, self.address, self.finished = Phase.GATHERING, self.endpoint.address, False
        self._jobs: list[Action] = []
        self._since_s = self._look_at_s = math.inf  # when the phase began or last got on, and its next timer
        self._seen: object = None  # what the neighbours were last chosen by
        self._chosen: tuple[str, ...] = ()
        self._is_wanted = self._said_waiting = self._said_alone = False
        self._pulled_s = -math.inf  # when the unanswered request for entries went
        self._recalled: set[str] = set()
        self._pulls = self._quiet_pulls = self._recalls = 0

    @property
    def wake_at_s(self) -> float:
        return min(self.endpoint.wake_at_s, self._neighbours.wake_at_s, self._look_at_s)

    def stop(self) -> None:
        """A round in hand is left to finish."""

    def handle(self, event: Event, now_s: float) -> list[Action]:
        endpoint, neighbours = self.endpoint, self._neighbours
        match event:
            case Received():
                try:
                    self._receive(event, now_s)
                except Refusal as refusal:
                    endpoint.refusals.note(f"a message on {event.topic}", refusal, now_s)
            case Connected() | Disconnected():
                endpoint.link_changed(event, now_s)
                neighbours.ask_again(now_s)
                self._since_s = min(self._since_s, now_s)
            case Timer():
                endpoint.tick(now_s)
                neighbours.tick(now_s)
            case Paused(reason):
                self.learner.pause = reason
            case Done(step):
                self._finish(step, now_s)
        if self.phase is Phase.GATHERING:
            self._gather(now_s)
        if self.phase is Phase.RECALLING:
            self._recall(now_s)
        elif self.phase is Phase.WAITING:
            self._wait(now_s)
        elif self.phase is Phase.CLOSING:
            self._close(now_s)
        for name, frame in neighbours.transfers.take_frames():
            endpoint.relay(name, frame)
        jobs, self._jobs = self._jobs, []
        return [*endpoint.take_outbox(), *jobs]

    def _receive(self, event: Received, now_s: float) -> None:
        if (incoming := self.endpoint.receive(event, now_s)) is None:
            return
        name, message = incoming.name, incoming.message
        if isinstance(message, Heads):
            self.endpoint.send(name, self.replica.missing_from(message))
        elif self.endpoint.contacts[name].signer.key in self.replica.exposed:
            return
        self._is_wanted |= isinstance(message, Heads | Follow)
        self._neighbours.hear(incoming, now_s)
        if isinstance(message, Entries):
            news = self.replica.take(message.chains, message.forks)
            self._quiet_pulls = 0 if news else self._quiet_pulls + 1
            if news and message.more:
                self.endpoint.send(name, self.replica.heads(only_own=self.phase is Phase.RECALLING))
                self._pulled_s = now_s
            else:
                self._recalled.add(name)
                self._pulled_s = -math.inf
            if self.phase is Phase.CLOSING and news:
                self._since_s, self._look_at_s = now_s, now_s + POLL_S
        if self.replica.own.fork:
            raise FedlingError(
                f"{self.name!r} has signed two histories of this run, so the others leave it out. "
                "One identity was used twice. Renew the identity, and start in a new folder."
            )

    def _enter(self, phase: Phase, now_s: float) -> None:
        self.phase, self._since_s, self._seen = phase, now_s, None
        self._look_at_s = math.inf if phase is Phase.WORKING else now_s

    def _members(self) -> list[str]:
        """The others that can still take part."""
        endpoint, exposed, round = self.endpoint, self.replica.exposed, self.start.round
        return [
            name
            for name in endpoint.present - self._neighbours.silent - endpoint.revoked()
            if not 0 < endpoint.contacts[name].hello.done < round
            and endpoint.contacts[name].signer.key not in exposed
        ]

    def _choose(self) -> bool:
        """Choose the neighbours for the next round. Returns whether anything had changed."""
        seen = self.endpoint.changes, len(self._neighbours.silent), len(self.replica.exposed)
        if seen == self._seen:
            return False
        settings, members = self._plan.task.gossip, tuple(sorted((self.name, *self._members())))
        graph = neighbours_at(
            self.start.round + 1, members, settings.neighbours, settings.rewire_every, self._plan.run
        )
        self._seen, self._chosen = seen, graph[self.name]
        return True

    def _gather(self, now_s: float) -> None:
        present, round, waited_s = len(self.endpoint.present) + 1, self.start.round, now_s - self._since_s
        is_ready = present >= self._expected or round >= self._plan.rounds
        if present > 1 and (self._is_wanted or (round and waited_s >= self._deadline_s)):
            self._enter(Phase.RECALLING, now_s)
        elif is_ready and self._seen is None:
            self._seen, self._look_at_s = True, now_s + SETTLE_S
        elif is_ready and now_s >= self._look_at_s:
            self._enter(Phase.RECALLING, now_s)
        elif not is_ready:
            if waited_s >= QUIET_WAIT_S and not self._said_waiting:
                log.info("Waiting for %d peers; %d present.", self._expected, present)
                self._said_waiting = True
            if waited_s >= self._deadline_s and self._end_if_last():
                return
            times_s = self._since_s + QUIET_WAIT_S, self._since_s + self._deadline_s
            self._seen = None
            self._look_at_s = min((at_s for at_s in times_s if at_s > now_s), default=math.inf)

    def _recall(self, now_s: float) -> None:
        is_due = now_s >= self._look_at_s
        self._choose()
        missing = [name for name in self._chosen if name not in self._recalled]
        if not missing or (is_due and self._recalls == MAX_UNANSWERED):
            self._work(self.start.round, {}, now_s, opening=Opening.of(self._identity, self._plan.run))
        elif is_due:
            for name in missing:
                self.endpoint.send(name, self.replica.heads(only_own=True), everywhere=self._recalls > 0)
            self._recalls, self._look_at_s = self._recalls + 1, now_s + self._patience_s

    def _wait(self, now_s: float) -> None:
        neighbours, round = self._neighbours, self.start.round
        if self._choose():
            neighbours.follow(self._chosen, round, now_s)
        rounds = [feed.round for feed in neighbours.feeds.values()]
        is_late, arrived = now_s >= self._since_s + self._deadline_s, [one for one in rounds if one >= round]
        if arrived and (len(arrived) == len(rounds) or is_late):
            # The lower median, so that a minority cannot talk it into skipping rounds.
            ahead = min(statistics.median_low(rounds), self._plan.rounds)
            self._pull(now_s)
            target = ahead if ahead > round + 1 else round + 1
            self._work(target, neighbours.take(ahead if ahead > round + 1 else round), now_s)
            return
        if is_late:  # alone, it would only drift away from the others
            if self._end_if_last():
                return
            log.warning("Round %d: no neighbour has answered. Waiting on.", round + 1)
            neighbours.silent.clear()
            self.endpoint.greet_all()
            self._since_s, self._seen = now_s, None
            self._wait(now_s)
        self._look_at_s = self._since_s + self._deadline_s

    def _end_if_last(self) -> bool:
        """Finish if all the others are known to have. If they may yet come back, say once how to stop."""
        endpoint, round = self.endpoint, self.start.round
        if not round or self._members():
            return False
        done = {name: contact.hello.done > 0 for name, contact in endpoint.contacts.items()}
        for chain in self.replica.chains.values():
            if chain.fork or (chain.last and chain.last.round >= self._plan.rounds):
                done[chain.signer.name] = True
            done.setdefault(chain.signer.name, False)
        others = done.keys() - endpoint.revoked() - {self.name}
        if others and all(done[name] for name in others):
            log.warning("All the other peers have finished, so this one ends with round %d.", round)
            self.finished, self._look_at_s = True, math.inf
        elif not self._said_alone:
            log.warning(
                "No other peer is training. If they have finished, stop this one, set [training] rounds = %d "
                "and start it again: it then writes its model.",
                round,
            )
            self._said_alone = True
        return self.finished

    def _pull(self, now_s: float) -> None:
        """From each neighbour in turn. Two at once would both send the same entries."""
        if self._chosen and now_s >= self._pulled_s + self._patience_s:
            self._pulls, self._pulled_s = self._pulls + 1, now_s
            self.endpoint.send(self._chosen[self._pulls % len(self._chosen)], self.replica.heads())

    def _work(self, round: int, taken: Taken, now_s: float, opening: Opening | None = None) -> None:
        start, last, keep = self.start, self.replica.own.last, self._keeper(self)
        learn = self.learner.step if round == start.round + 1 else self.learner.catch_up

        def work() -> PeerRound:
            decoded, refused = {}, {}
            for name, (held, arrivals) in taken.items():
                try:
                    if theirs := self._neighbours.decoded(name, held, arrivals):
                        decoded[name] = theirs
                except Refusal as refusal:
                    decoded[name], refused[name] = None, str(refusal)
            used = {n: one for n, one in decoded.items() if one and one.round >= round - 1 - MAX_STALENESS}
            learned = LocalRound(start.state) if opening else learn(start.state, round, used)
            credits = tuple(Credit(name, one.model.digest) for name, one in sorted(used.items()))
            models, more = (learned.state.model.digest,), {"examples": learned.examples, "opening": opening}
            entry = next_entry(last, round, start.parent, models, credits=credits, **more)
            entry = entry.signed(self._identity.keys, self._plan.run)
            late = dict.fromkeys(taken.keys() - used.keys(), LATE)
            step = PeerRound(entry, learned, late | refused, decoded)
            keep(step)
            return step

        self._enter(Phase.WORKING, now_s)
        self._jobs.append(Job(work))

    def _finish(self, step: PeerRound, now_s: float) -> None:
        state, entry, neighbours = step.learned.state, step.entry, self._neighbours
        self.start = PeerState(state, entry.round, entry.number)
        self.replica.add(self.replica.own, entry.packed)
        neighbours.publish(entry, state.model, state.own.get("moments"))
        for name, theirs in step.decoded.items():
            neighbours.settle(name, theirs, now_s)
        for name, why in step.refused.items():
            self.endpoint.refusals.note(f"{name!r} in round {entry.round}", why, now_s)
        if entry.round % self._plan.task.gossip.rewire_every == 0:
            neighbours.silent.clear()
        self._enter(Phase.CLOSING if entry.round >= self._plan.rounds else Phase.WAITING, now_s)
        if self.phase is Phase.CLOSING:
            neighbours.follow((), entry.round, now_s)
            self._quiet_pulls = 0
        self._on_step(self, step)

    def _close(self, now_s: float) -> None:
        """Pull until the replica holds every member's last round. Then serve, until theirs do."""
        endpoint, chains, rounds = self.endpoint, self.replica.chains, self._plan.rounds
        if now_s < self._look_at_s:
            return
        self._choose()
        contacts = [endpoint.contacts[name] for name in self._members()]
        lasts = (
            getattr(chains.get(contact.signer.key[:CHAIN_NAME_BYTES]), "last", None) for contact in contacts
        )
        is_whole = self._quiet_pulls >= len(self._chosen) and all(
            last and last.round >= rounds for last in lasts
        )
        waited_s = now_s - self._since_s
        if is_whole and not endpoint.done:
            endpoint.done = self.start.round
            endpoint.greet_all()
        if waited_s >= self._deadline_s or (
            endpoint.done and all(contact.hello.done for contact in contacts)
        ):
            self.finished = True
        elif not is_whole:
            self._pull(now_s)
        self._look_at_s = now_s + min(max(POLL_S, waited_s / 2), self._patience_s)
