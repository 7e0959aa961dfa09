"""Mosquitto's configuration and access rules for one fleet."""

from collections.abc import Iterable
from pathlib import Path

from ...foundation import write_atomically
from ...protocol import Broker
from ...protocol.frames import MAX_FRAME_BYTES
from ...protocol.identity import COORDINATOR, OPERATOR, WORKERS

CONFIGURATION = "mosquitto.conf"

_CONFIGURATION = """\
# Written once by `fedling fleet init`, and yours to edit. Paths start at this folder.
listener {port} {listen}

# Mutual TLS. A certificate's name is its holder's user name and client id, so none can evict another.
cafile authority.crt
certfile broker.pem
keyfile broker.pem
crlfile revoked.crl
tls_version tlsv1.3
require_certificate true
use_identity_as_username true
use_username_as_clientid true
allow_anonymous false
acl_file acl

# The coordinator repeats whatever is lost, so nothing needs to outlive the broker.
persistence false
persistent_client_expiration 1h
max_packet_size {max_packet_bytes}
max_queued_messages 100000
max_queued_bytes {max_queued_bytes}
max_inflight_messages 200
set_tcp_nodelay true
sys_interval 0

log_dest stderr
log_type error
log_type notice
connection_messages false
"""


def write_broker_files(folder: Path, broker: Broker, listen: str, revocation_list: bytes | None) -> None:
    """Without the enrolment key there is no `revocation_list`, and the access rules alone bar a device."""
    if not (folder / CONFIGURATION).exists():
        limits = {"max_packet_bytes": MAX_FRAME_BYTES + 1024, "max_queued_bytes": 256 * 2**20}
        text = _CONFIGURATION.format(port=broker.port, listen=listen, **limits).replace(" \n", "\n")
        write_atomically(folder / "authority.crt", (broker.authority or "").encode())
        write_atomically(folder / CONFIGURATION, text.encode())
    if revocation_list:
        write_atomically(folder / "revoked.crl", revocation_list)


def write_access_rules(folder: Path, prefix: str, enrolled: Iterable[str], revoked: Iterable[str]) -> None:
    def rules(kind: str, **topics: str) -> list[str]:
        return [
            f"{kind} {access} {prefix}/{topic}"
            for access, listed in topics.items()
            for topic in listed.split()
        ]

    lines = ["# Rewritten by Fedling whenever a device is revoked."]
    lines += rules("pattern", read="run call d/%u", write="u/%u r/%u")
    lines += rules("pattern", read="p/+ g/%u/+", write="p/%u g/+/%u")  # gossip
    workers = sorted(WORKERS.intersection(enrolled).difference(revoked))
    lines += rules("pattern", write=" ".join(f"w/{name}/%u" for name in workers))
    lines += [f"user {COORDINATOR}", *rules("topic", read="u/+", write="run d/+")]
    lines += [f"user {OPERATOR}", *rules("topic", read="r/+", write="call")]
    for name in workers:
        lines += [f"user {name}", *rules("topic", read=f"w/{name}/+", write="d/+")]
    for name in sorted(revoked):
        lines += [f"user {name}", "topic deny #"]
    write_atomically(folder / "acl", "".join(f"{line}\n" for line in lines).encode())
