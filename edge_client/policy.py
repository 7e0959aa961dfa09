"""When a device may train: what its owner requires, and how Linux tells whether that holds."""

import contextlib
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..foundation import FedlingError, PathLike, did_you_mean

CONDITIONS = ("charging", "cool", "idle", "unmetered")
DEFAULT_CONDITIONS = ("charging", "cool")
MAX_CELSIUS = 75.0  # a Pi begins to throttle at 80
COOLING_CELSIUS = 5.0
BUSY_SHARE = 0.25
POLL_S = 2.0

# Why the device may not train now, or None. It is asked every two seconds, on a thread of its own.
EligibilityCheck = Callable[[], str | None]


def conditions_in(listed: str | None) -> Sequence[str]:
    """Those of a `--require` option."""
    if listed is None:
        return DEFAULT_CONDITIONS
    return [word for word in listed.lower().replace(",", " ").split() if word != "nothing"]


class Policy:
    """An `EligibilityCheck` from the system's sensors. A condition that the hardware cannot break holds."""

    def __init__(
        self,
        require: Sequence[str] = DEFAULT_CONDITIONS,
        max_celsius: float = MAX_CELSIUS,
        root: PathLike = "/",
    ) -> None:
        """`root` is where `sys` and `proc` are mounted."""
        for name in set(require) - set(CONDITIONS):
            raise FedlingError(f"There is no condition called {name!r}. {did_you_mean(name, CONDITIONS)}")
        if "unmetered" in require and not shutil.which("nmcli"):
            raise FedlingError(
                "Only NetworkManager knows which links are unmetered, and nmcli is not installed."
            )
        checks = {"charging": self._on_battery, "cool": self._hot, "idle": self._busy, "unmetered": _metered}
        self._checks = [checks[name] for name in require]
        self._root, self._max_celsius = Path(root), max_celsius
        self._was_hot = False
        self._cpu_s: tuple[float, float] | None = None  # all, and that of other programs

    def __call__(self) -> str | None:
        reasons = [check() for check in self._checks]
        return next(filter(None, reasons), None)

    def _on_battery(self) -> str | None:
        for supply in self._root.glob("sys/class/power_supply/*"):
            # The battery of a mouse has the scope "Device".
            if [_text(supply / name) for name in ("type", "status")] == ["Battery", "Discharging"] and (
                _text(supply / "scope") != "Device"
            ):
                return "it is on battery"
        return None

    def _hot(self) -> str | None:
        readings = map(_text, self._root.glob("sys/class/thermal/thermal_zone*/temp"))
        celsius = max((int(text) / 1000 for text in readings if text.isdecimal()), default=0)
        self._was_hot = celsius > self._max_celsius - COOLING_CELSIUS * self._was_hot
        return "it is too hot" if self._was_hot else None

    def _busy(self) -> str | None:
        ticks = [
            int(count) / os.sysconf("SC_CLK_TCK") for count in _text(self._root / "proc/stat").split()[1:8]
        ]
        if not ticks:
            return None
        now = sum(ticks), sum(ticks) - ticks[3] - ticks[4] - time.process_time()  # less idle and waiting
        before, self._cpu_s = self._cpu_s or now, now
        return (
            "other programs are busy" if now[1] - before[1] > BUSY_SHARE * (now[0] - before[0]) > 0 else None
        )


def _metered() -> str | None:
    command = ["nmcli", "--get-values", "GENERAL.METERED", "device", "show"]
    answer = subprocess.run(
        command, capture_output=True, text=True, timeout=10, env=os.environ | {"LC_ALL": "C"}
    )
    if answer.returncode:
        return "NetworkManager does not say whether its link is metered"
    is_metered = any(line.startswith("yes") for line in answer.stdout.splitlines())
    return "its link is metered" if is_metered else None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # a sensor that is absent or asleep
        return ""


@contextlib.contextmanager
def watching(check: EligibilityCheck, on_change: Callable[[str | None], None]) -> Iterator[None]:
    """Report the present state, and then every change until the block ends."""
    ended = threading.Event()

    def look() -> str | None:
        try:
            return check()
        except Exception as error:  # the owner's wishes are unknown, so training waits
            return f"its policy failed with {type(error).__name__}"

    def watch(last: str | None) -> None:
        while not ended.wait(POLL_S):
            if (now := look()) != last:
                on_change(last := now)

    on_change(first := look())
    threading.Thread(target=watch, args=(first,), name="fedling-policy", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
