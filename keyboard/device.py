"""The ordinary device, run beside a keyboard and watched, so that its user can see what it does."""

import logging
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..edge_client.agent import KEY_FILE, TRAINING_NICENESS
from ..edge_client.application import LocalModel
from ..edge_client.client_update import Declined
from ..edge_client.device import Device
from ..edge_client.error_feedback import ErrorFeedback
from ..edge_client.local_work import LocalWork, StaleBase
from ..edge_client.policy import EligibilityCheck, watching
from ..edge_client.state_folder import StateFolder
from ..federated import Order, StoreModel
from ..federated.private.spec import ProtocolStep
from ..foundation import FedlingError
from ..protocol import Identity, MqttDriver, Traffic
from ..protocol.messages import Invite
from ..protocol.node import Action, Connected, Disconnected, Event, Paused, Publish, Received
from .typed_text import TypedText

log = logging.getLogger(__name__)

SHOWN_ROUNDS = 6


class RoundNote(msgspec.Struct):
    """What the device did in one round, in words for its user."""

    round: int
    did: str
    sent_bytes: int = 0  # from its beginning until the next note's


class ActivityLog(msgspec.Struct):
    """What the keyboard's page shows of its device: its connection, its traffic and its latest rounds."""

    connected: bool = False
    activity: str = ""
    trouble: str = ""  # why the device has stopped
    updates: int = 0
    bytes: Traffic = msgspec.field(default_factory=Traffic)  # whole MQTT packets
    turns: tuple[RoundNote, ...] = ()  # the latest first


class _LoggedWork(LocalWork):
    def __init__(self, name: str, text: TypedText, folder: StateFolder, activity_log: ActivityLog) -> None:
        super().__init__(name, text, folder)
        self._activity_log = activity_log

    def answer(self, run: bytes, invite: Invite, *arguments: Any, **options: Any) -> Any:
        activity_log, answer = self._activity_log, super().answer(run, invite, *arguments, **options)
        if isinstance(answer, StaleBase):
            return answer
        if isinstance(answer, Declined):
            note = RoundNote(invite.round, f"Declined, as {answer.reason}")
        elif isinstance((order := Order.from_bytes(invite.order)).work, ProtocolStep):
            return answer  # the later steps of a hidden sum count towards the note of its first
        elif isinstance(order.work, StoreModel):
            note = RoundNote(invite.round - 1, "Received the model")  # it has the number of the round to come
        else:
            did = "Trained on your text" if order.is_training else "Measured on your text"
            protocol = order.privacy and order.privacy.protocol
            if protocol in ("masked", "encrypted"):
                did += f", {protocol}"
            note = RoundNote(invite.round, did)
            activity_log.updates += order.is_training
        activity_log.turns = (note, *activity_log.turns)[:SHOWN_ROUNDS]
        return answer


class _LoggedDevice(Device):
    def __init__(self, work: LocalWork, identity: Identity, activity_log: ActivityLog) -> None:
        super().__init__(work, identity)
        self._activity_log = activity_log

    def handle(self, event: Event, now_s: float) -> list[Action]:
        activity_log, actions = self._activity_log, super().handle(event, now_s)
        before = activity_log.bytes.up
        match event:
            case Connected():
                activity_log.connected = True
                activity_log.bytes.count_connection(self.address)
            case Disconnected():
                activity_log.connected = False
            case Received(topic, payload):
                activity_log.bytes.count_down(topic, len(payload))
        for action in actions:
            if isinstance(action, Publish) and activity_log.connected:
                activity_log.bytes.count_up(action.topic, len(action.payload))
        if activity_log.turns:
            activity_log.turns[0].sent_bytes += activity_log.bytes.up - before
        activity_log.activity = self.activity
        return actions


class KeyboardDevice:
    """A device that trains on typed text between `start` and `stop`. Use it from one thread at a time."""

    def __init__(
        self, who: Identity, text: TypedText, state: Path, policy: EligibilityCheck = lambda: None
    ) -> None:
        state.mkdir(parents=True, exist_ok=True)
        self.who, self.model = who.with_keys_in(state / KEY_FILE), LocalModel(state)
        self.activity_log = ActivityLog()
        self.willing = True  # its user's switch
        self._text, self._state, self._policy = text, state, policy
        self._pause_reason: str | None = None
        self._driver: MqttDriver | None = None
        self._running, self._heeding = ExitStack(), threading.Lock()

    def start(self) -> None:
        work = _LoggedWork(self.who.name, self._text, StateFolder(self._state), self.activity_log)
        device = _LoggedDevice(work, self.who, self.activity_log)
        driver = MqttDriver(self.who.broker, [device], wait=True, job_niceness=TRAINING_NICENESS)
        self._driver, self.activity_log.trouble = driver, ""
        self._running.enter_context(watching(self._policy, self._policy_changed))
        thread = threading.Thread(target=self._run, args=(driver,), name="fedling-device", daemon=True)
        thread.start()
        self._running.callback(thread.join)
        self._running.callback(driver.stop)

    def stop(self) -> None:
        self._running.close()

    def forget(self) -> None:
        """Drop what was derived from the text, in memory and on disk, and join again."""
        self.stop()
        try:
            forget_training(self._state)
        finally:
            self.start()

    def heed(self) -> None:
        """Call it when `willing` or the text has changed."""
        with self._heeding:
            reason = self._pause_reason
            if not self._text.messages:
                reason = "it has no text yet"  # declining instead would cost the fleet's rounds their quorum
            if not self.willing:
                reason = "its user has switched training off"
            if self._driver:
                self._driver.tell(Paused(reason))

    def _policy_changed(self, reason: str | None) -> None:
        self._pause_reason = reason
        self.heed()

    def _run(self, driver: MqttDriver) -> None:
        try:
            driver.run()
        except FedlingError as error:
            log.error("%s", error)
            self.activity_log.trouble = str(error)
        except Exception:
            self.activity_log.trouble = "The device has failed. The terminal says why."
            raise
        finally:
            self.activity_log.connected = False


def forget_training(state: Path) -> None:
    """Take from a stopped device's folder all that came from its data: unsent residuals and own weights."""
    folder = StateFolder(state)
    if stored := folder.load_model():
        folder.save(replace(stored, own=None, tuned=None), ErrorFeedback())
        stored = folder.load_model()
    if not stored or stored.own is not None or stored.tuned is not None:  # it is damaged, or the disk is full
        folder.model_file.unlink(missing_ok=True)
    for residual in state.glob("remainder-*"):
        residual.unlink()
