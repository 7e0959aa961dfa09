"""A live run on this machine for one more device to join, slow enough to watch. Nothing of it is kept."""

import logging
import shutil
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from ..coordinator import embedded_broker
from ..experiment import RunFolder, Task, load_task
from ..experiment.run_folder import RoundRecord
from ..firmware_sim.local_fleet import run_locally
from ..foundation import FedlingError

log = logging.getLogger(__name__)

ROUND_S = 0.7  # at the least
DELIVER_EVERY = 3


class _Ended(Exception):
    """Raised through the run, which would otherwise go on to write its finished files."""


class PracticeRun:
    """A throwaway fleet of virtual devices on this machine, for the keyboard to join."""

    def __init__(self, task: Task, run: Path | None) -> None:
        """The task's devices train a copy of `run` for as many rounds again, or else a new model."""
        self.round, self.metrics = 0, dict[str, float | None]()
        self.trouble, self.finished = "", False
        self._ending, self._due_s = threading.Event(), 0.0
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedling-")))
            (copy := self.folder / "run").mkdir()
            if run:
                RunFolder(run).check_has_rounds()
                for name in ("checkpoint", "history.jsonl"):
                    if (run / name).exists():
                        shutil.copyfile(run / name, copy / name)
                self.round = max((record.round for record in RunFolder(run).history()), default=0)
            self._last_round = self.round + task.training.rounds
            training = {"rounds": self._last_round, "deliver_every": DELIVER_EVERY, "patience": None}
            task = load_task(task, training=training, simulation={"wire": True})
            self.broker = stack.enter_context(embedded_broker())
            thread = threading.Thread(target=self._run, args=(task, copy), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._ending.set)
            self._open = stack.pop_all()

    def close(self) -> None:
        """It waits for the round in hand."""
        self._open.close()

    def _run(self, task: Task, out: Path) -> None:
        try:
            run_locally(task, out, broker=self.broker, on_round=self._pace)
        except _Ended:
            pass
        except FedlingError as error:
            log.error("%s", error)
            self.trouble = str(error)
        finally:
            self.finished = True

    def _pace(self, record: RoundRecord) -> None:
        self.round, self.metrics = record.round, record.metrics or self.metrics
        if self._ending.wait(self._due_s - time.monotonic()) or record.round == self._last_round:
            raise _Ended
        self._due_s = time.monotonic() + ROUND_S
