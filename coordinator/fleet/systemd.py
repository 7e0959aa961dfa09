"""Hardened systemd units for a device, the broker, the coordinator and a worker."""

import os
import pwd
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...foundation import FedlingError, write_atomically
from ...protocol import Identity
from ...protocol.identity import STAFF_MARK, WORKERS
from .folder import Fleet

SYSTEM_UNITS = Path("/etc/systemd/system")
HIDDEN = "/tmp"  # by PrivateTmp

# What each role's command and unit need as a service.
_FLAGS = {"device": ["--wait"], "broker": [], "serve": ["--wait", "--stay"], "worker": ["--wait"]}
_SETTINGS = {
    "device": ["CPUWeight=20", "IOSchedulingClass=idle", "OOMScoreAdjust=500"],
    "broker": ["LimitNOFILE=1048576"],
}

# The interpreter generates code at run time, so MemoryDenyWriteExecute would stop it.
_UNIT = """\
[Unit]
Description=Fedling {role}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User={user}
ExecStart={command}
Restart=always
RestartSec=10
Environment=XDG_CACHE_HOME=/tmp KERAS_HOME=/tmp/keras MPLCONFIGDIR=/tmp/matplotlib
{more}
UMask=0077
ProtectSystem=strict
ProtectHome=read-only
PrivateTmp=yes
PrivateDevices=yes
NoNewPrivileges=yes
CapabilityBoundingSet=
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM

[Install]
WantedBy=multi-user.target
"""


@dataclass(frozen=True)
class Service:
    """A `fedling` command as a systemd unit, with its user and the paths that it needs."""

    role: str
    words: Sequence[str]  # after `fedling`
    writable: Path | None
    readable: Sequence[Path]
    user: pwd.struct_passwd
    name: str

    @classmethod
    def of(cls, role: str, words: Sequence[str], values: Mapping[str, Any], user: str | None) -> "Service":
        """`values` are the command's parsed arguments. What can be checked before the first start is."""
        title = "coordinator" if role == "serve" else role
        if path := values.get("identity"):
            who = Identity.load(path).name
            title = who.removeprefix(STAFF_MARK) if who in WORKERS else title
        elif path := values.get("fleet"):
            Fleet.open(path)
        else:
            option = "--identity" if "identity" in values else "--fleet"
            raise FedlingError(f"A service is for an enrolled fleet. Give it {option}.")
        keys = ("identity", "fleet", "data", "task", "bundle")
        named = (*map(values.get, keys), *values.get("allow", ()))
        readable = [Path(path).absolute() for path in named if path]
        for path in readable:
            if not path.exists():
                raise FedlingError(f"{path} does not exist.")
        words = [*words, *(flag for flag in _FLAGS[role] if flag not in words)]
        return cls(role, words, _writable(role, values), readable, _account(user), f"fedling-{title}.service")

    def write(self, folder: Path) -> Path:
        command = " ".join(
            _quoted(word).replace("$", "$$")
            for word in (sys.executable, "-P", "-m", "fedling.cli", *self.words)
        )
        more = [f"ReadWritePaths={_quoted(str(self.writable))}"] if self.writable else []
        more += _SETTINGS.get(self.role, [])
        text = _UNIT.format(role=self.role, user=self.user.pw_name, command=command, more="\n".join(more))
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / self.name, text.encode())
        return folder / self.name


def _writable(role: str, values: Mapping[str, Any]) -> Path | None:
    """The one folder that the service may write to. A worker has none."""
    folder = Path(values["fleet"], "broker") if role == "broker" else values.get("state") or values.get("out")
    return Path(folder).absolute() if folder else None


def _account(user: str | None) -> pwd.struct_passwd:
    name = user or os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise FedlingError(f"This machine has no user called {name!r}.") from None


def install(service: Service) -> None:
    if not os.access(SYSTEM_UNITS, os.W_OK):
        raise FedlingError("Installing a service needs root. Run this with sudo, or give --write-to.")
    for word in service.words:
        if (path := Path(word.partition("=")[2] or word)).is_relative_to(HIDDEN):
            raise FedlingError(
                f"{path} is in /tmp, which a service cannot see and a restart clears. Move it."
            )
    if service.writable and not service.writable.exists():
        service.writable.mkdir(mode=0o700, parents=True)
        os.chown(service.writable, service.user.pw_uid, service.user.pw_gid)
    for test, paths in (
        ("-x", [sys.executable]),
        ("-r", service.readable),
        ("-w", filter(None, [service.writable])),
    ):
        for path in paths:
            if not _holds_for(service.user, ["test", test, str(path)]):
                raise FedlingError(
                    f"The user {service.user.pw_name} cannot use {path}. Change its owner, or --user."
                )
    service.write(SYSTEM_UNITS)
    for words in (["daemon-reload"], ["enable", service.name], ["restart", service.name]):
        result = subprocess.run(["systemctl", *words], capture_output=True, text=True)
        if result.returncode:
            raise FedlingError(f"systemctl {' '.join(words)} failed: {result.stderr.strip()}")


def _holds_for(user: pwd.struct_passwd, command: list[str]) -> bool:
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    switch: dict[str, Any] = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
    return subprocess.run(command, **(switch if os.geteuid() == 0 else {})).returncode == 0


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise FedlingError(f"{word!r} holds a control character, which a unit file cannot.")
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
