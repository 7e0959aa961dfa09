"""Messages, topics, chunks, identities and the MQTT link. `docs/protocol.md` specifies the wire."""

from .broker import Broker, Login
from .floor import Floor
from .identity import Identity
from .keys import Keys
from .mqtt_driver import MqttDriver
from .node import Node
from .topics import Topics
from .traffic import Traffic

__all__ = ["Broker", "Floor", "Identity", "Keys", "Login", "MqttDriver", "Node", "Topics", "Traffic"]
