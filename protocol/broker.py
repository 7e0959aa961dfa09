"""Where the broker is, and which topics on it are this fleet's."""

import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ..foundation import FedlingError
from .topics import Topics


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    topics: Topics = field(default_factory=Topics)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        path = "" if self.topics == Topics() else f"/{self.topics.prefix}"
        return f"mqtt://{host}:{self.port}{path}"

    @classmethod
    def on_loopback(cls, url: str) -> "Broker":
        """Parse `mqtt://HOST:PORT/PREFIX`. Nodes that are not enrolled trust their peers, so stay local."""
        try:
            parts = urlsplit(url)
            port = parts.port or 1883
        except ValueError:
            parts = port = None
        if parts is None or port is None or parts.scheme != "mqtt" or not parts.hostname or parts.username:
            raise FedlingError("That is no broker address. Write it as mqtt://127.0.0.1:1883.")
        if not _is_loopback(parts.hostname):
            raise FedlingError(
                f"The broker {parts.hostname} is not on this machine. Without enrolled identities anyone "
                "who reaches a broker can join or lead its fleet, so only loopback addresses are accepted."
            )
        prefix = parts.path.strip("/") or Topics().prefix
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)*", prefix, re.ASCII):
            raise FedlingError(
                f"The topic prefix {prefix!r} may hold letters, digits, '_', '.', '-' and '/'."
            )
        return cls(parts.hostname, port, Topics(prefix))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
