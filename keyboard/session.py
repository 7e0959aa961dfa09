"""All that stands behind the keyboard's page: the model, the stored text, the device and a practice fleet."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from ..edge_client.policy import EligibilityCheck
from ..foundation import FedlingError, write_atomically
from ..models.keyboard import Keyboard
from ..models.keyboard.suggestions import Suggestion
from ..protocol import Broker, Identity, Keys
from .device import ActivityLog, KeyboardDevice, forget_training
from .typed_text import TypedText

if TYPE_CHECKING:
    from .practice import PracticeRun

DEVICE_FOLDER = "device"
PRACTICE_NAME = "this-keyboard"
PracticeChoice = Literal["continue", "anew", "stop"]


class Suggestions(msgspec.Struct):
    """The words that the keyboard offers next, and which model offered them."""

    offers: list[Suggestion]
    round: int | None  # of the fleet's model; None for the run folder's


class PracticeView(msgspec.Struct):
    """What the page shows of a practice run's progress."""

    round: int
    top3: float | None
    finished: bool
    trouble: str


class SessionView(msgspec.Struct):
    """The state that the keyboard's page polls for and draws."""

    can_practise: bool
    practice: PracticeView | None
    name: str | None  # of the device
    only_masked: bool  # its identity file requires secure aggregation
    willing: bool
    device: ActivityLog | None
    messages: int
    revision: int  # of the stored text, so that every open page notices a change
    file: str


class KeyboardSession:
    """The keyboard app behind its page: its model, stored text and device. Any thread may use it."""

    def __init__(self, keyboard: Keyboard | None, state: Path, run: Path | None, task: Path | None) -> None:
        """With a `task`, it can start a practice fleet."""
        self.text = TypedText(state / "typed.txt")
        self._device_folder = state / DEVICE_FOLDER
        self._switched_off = state / "training-off"  # an empty file, so that the choice outlasts a restart
        self._finished, self._run, self._task = keyboard, run, task
        self._revision = 0
        self._device: KeyboardDevice | None = None
        self._practice: PracticeRun | None = None
        self._taught: Keyboard | None = None  # the one that knows the stored text
        self._typing, self._changing = threading.Lock(), threading.Lock()  # a change may take seconds

    def join(self, who: Identity, policy: EligibilityCheck) -> None:
        self._start(KeyboardDevice(who, self.text, self._device_folder, policy))

    def suggest(self, text: str) -> Suggestions:
        with self._typing:
            keyboard, round = self._finished, None
            if self._device and self._device.model.ready:
                keyboard, round = self._device.model.keyboard(), self._device.model.round
            if keyboard and keyboard is not self._taught:
                keyboard.forget()
                keyboard.learn(self.text.messages)
                self._taught = keyboard
            return Suggestions(keyboard.offers(text) if keyboard else [], round)

    def send(self, text: str) -> None:
        with self._typing:
            before, message = self.text.messages, self.text.add(text)
            self._revision += 1
            if self._taught:
                self._taught.learn([message])
            was_edited = self.text.messages[:-1] != before
        if was_edited:
            self._unlearn()
        if device := self._device:
            device.heed()

    def erase(self, message: str | None) -> None:
        self.text.erase(message)
        self._unlearn()

    def _unlearn(self) -> None:
        """Drop all that was derived from the text as it was."""
        with self._changing:
            with self._typing:
                self._revision += 1
                if self._taught:
                    self._taught.forget()
                self._taught = None
            if self._device:
                self._device.forget()
            if self._practice or not self._device:  # a fleet may have been joined before
                forget_training(self._device_folder)

    def take_part(self, willing: bool) -> None:
        if device := self._device:
            device.willing = willing
            device.heed()
        try:
            if willing:
                self._switched_off.unlink(missing_ok=True)
            else:
                write_atomically(self._switched_off)
        except OSError as error:
            raise FedlingError(f"This choice will not outlast a restart: {error.strerror}.") from None

    def practise(self, choice: PracticeChoice) -> None:
        from ..experiment import load_task
        from .practice import PracticeRun

        if self._task is None:
            raise FedlingError("A practice fleet needs the run's task. Name it with --task.")
        with self._changing:
            self._leave()
            if choice != "stop":
                practice = PracticeRun(load_task(self._task), self._run if choice == "continue" else None)
                self._practice = practice
                who = Identity(PRACTICE_NAME, Keys.generate(), Broker.on_loopback(practice.broker))
                self._start(KeyboardDevice(who, self.text, practice.folder / DEVICE_FOLDER))

    def view(self) -> SessionView:
        device, practice, file = self._device, self._practice, self.text.file
        progress = practice and PracticeView(
            practice.round, practice.metrics.get("top3"), practice.finished, practice.trouble
        )
        return SessionView(
            can_practise=self._task is not None,
            practice=progress,
            name=device and device.who.name,
            only_masked=bool(device and device.who.floor.secure_aggregation),
            willing=not device or device.willing,
            device=device and device.activity_log,
            revision=self._revision,
            messages=len(self.text.messages),
            file=str("~" / file.relative_to(Path.home()) if file.is_relative_to(Path.home()) else file),
        )

    def close(self) -> None:
        with self._changing:
            self._leave()

    def _start(self, device: KeyboardDevice) -> None:
        device.willing = not self._switched_off.exists()
        device.start()
        with self._typing:
            self._device = device

    def _leave(self) -> None:
        with self._typing:
            device, practice, self._device, self._practice = self._device, self._practice, None, None
        if device:
            device.stop()
        if practice:
            practice.close()
