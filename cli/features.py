"""The commands that stand in files of their own."""

from .audit import audit
from .bench import bench
from .fleet import fleet, service
from .keyboard_command import keyboard
from .suspects import readmit, suspects

FEATURES = (bench, fleet, service, keyboard, suspects, readmit, audit)
