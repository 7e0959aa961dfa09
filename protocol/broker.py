"""Where the broker is, how to log in, and which topics on it are this fleet's."""

import ipaddress
import os
import re
import ssl
from typing import IO, Annotated, Any, Literal, cast
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from ..foundation import FedlingError
from .topics import Topics

Scheme = Literal["mqtt", "mqtts", "ws", "wss"]
_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}


class Login(msgspec.Struct, frozen=True, omit_defaults=True):
    """A client's credentials for a broker. Certificates and keys are PEM text."""

    certificate: str | None = None
    private_key: str | None = None
    username: str | None = None
    password: str | None = None

    def __repr__(self) -> str:
        return "Login(...)"


class _Context(ssl.SSLContext):
    expected_host: str | None = None

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = self.expected_host or options.get("server_hostname")
        return super().wrap_socket(*arguments, **options)


class Broker(msgspec.Struct, frozen=True, omit_defaults=True):
    """An MQTT broker's address, with the login and the topic prefix to use on it."""

    host: Annotated[str, Meta(min_length=1)]
    port: Annotated[int, Meta(ge=1, le=65535)]
    prefix: str = Topics().prefix
    scheme: Scheme = "mqtt"
    path: str = ""  # of a WebSocket
    keepalive_s: Annotated[int, Meta(ge=1, le=65535)] = 120
    authority: str | None = None  # the certificate that vouches for the broker. Without one, the system's do
    login: Login = Login()
    certified_as: str | None = None  # the host that its certificate names, if it is a mirror of that one

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        path = self.path or ("" if self.topics == Topics() else f"/{self.prefix}")
        return f"{self.scheme}://{host}:{self.port}{path}"

    @property
    def topics(self) -> Topics:
        return Topics(self.prefix)

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def tls_context(self) -> ssl.SSLContext:
        context = _Context(ssl.PROTOCOL_TLS_CLIENT)
        context.expected_host = self.certified_as
        try:
            if self.authority:
                context.load_verify_locations(cadata=self.authority)
            else:
                context.load_default_certs()
            if self.login.certificate:
                # ssl reads keys only from files, and this one is never on a disk.
                with _file_in_memory() as file:
                    print(self.login.certificate, self.login.private_key, sep="\n", file=file, flush=True)
                    context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except (ssl.SSLError, TypeError):
            raise FedlingError(
                f"The certificates for {self} are unusable. They must be PEM text, and a key must match its "
                "certificate and have no passphrase."
            ) from None
        return context

    def beside(self, url: str, *, mirror: bool = False) -> "Broker":
        """Another broker that takes this one's login. A `mirror` also shows this one's certificate."""
        other = Broker.parse(url, self.prefix)
        if self.uses_tls and not other.uses_tls:
            raise FedlingError(f"{self} has TLS and {other} has none. Write it with mqtts:// or wss://.")
        place = {key: getattr(other, key) for key in ("host", "port", "scheme", "path")}
        return msgspec.structs.replace(self, **place, certified_as=self.host if mirror else None)

    @classmethod
    def parse(cls, url: str, prefix: str | None = None) -> "Broker":
        """`SCHEME://HOST:PORT/PATH`. The path is a WebSocket's, or else the topics' prefix."""
        try:
            parts = urlsplit(url.strip())
            port = parts.port or _PORTS[parts.scheme]
        except (ValueError, KeyError):
            parts = port = None
        if parts is None or port is None or not re.fullmatch(r"[\w.:-]+", parts.hostname or "", re.ASCII):
            raise FedlingError("That is no broker address. Write it as mqtt://127.0.0.1:1883.")
        if parts.username is not None:
            raise FedlingError("A broker's address may not hold a login, which logs would show.")
        websocket = parts.scheme.startswith("ws")
        prefix = prefix or (not websocket and parts.path.strip("/")) or Topics().prefix
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)*", prefix, re.ASCII):
            raise FedlingError(
                f"The topic prefix {prefix!r} may hold letters, digits, '_', '.', '-' and '/'."
            )
        path = (parts.path or "/mqtt") if websocket else ""
        return cls(str(parts.hostname), port, prefix, cast(Scheme, parts.scheme), path)

    @classmethod
    def on_loopback(cls, url: str) -> "Broker":
        """For nodes that are not enrolled. They trust their peers, so they stay on this machine."""
        broker = cls.parse(url)
        if not broker.is_local:
            raise FedlingError(
                f"The broker {broker.host} is not on this machine. Without enrolled identities anyone "
                "who reaches a broker can join or lead its fleet, so only loopback addresses are accepted. "
                "`fedling fleet init` sets up a real fleet."
            )
        return broker


def _file_in_memory() -> IO[str]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("login"), "w")
    import tempfile  # for Pythons that were built for an old C library, such as conda's

    return tempfile.TemporaryFile("w", dir="/dev/shm")
