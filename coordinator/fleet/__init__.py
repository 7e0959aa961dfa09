"""A real fleet: its folder, its certificates, its broker and who is online."""

from .folder import Fleet
from .mosquitto import run_broker
from .status import DeviceStatus, fleet_status
