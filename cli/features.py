"""The commands that stand in files of their own."""

from .audit import audit
from .bench import bench
from .fleet import fleet, service
from .keyboard_command import keyboard
from .ledger import ledger
from .peer import peer
from .suspects import readmit, suspects

FEATURES = (ledger, peer, bench, fleet, service, keyboard, suspects, readmit, audit)
