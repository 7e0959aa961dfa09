"""A fleet's folder, and what an operator does to it: create, enrol, renew and revoke."""

import datetime
import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ...foundation import (
    FedlingError,
    PathLike,
    did_you_mean,
    locked,
    read_json,
    write_atomically,
    write_json,
)
from ...protocol import Broker, Identity, Keys, Login
from ...protocol.floor import Floor
from ...protocol.identity import COORDINATOR, OPERATOR, STAFF_MARK, WORKERS, issue_card
from .broker_files import write_access_rules, write_broker_files
from .certificates import Authority
from .registry import Enrolment, Registry, Revocations

log = logging.getLogger(__name__)

DEFAULT_DAYS = 5 * 365
BROKER = "@broker"
_NO_LOGIN, _NO_FLOOR = Login(), Floor()
_WRITERS = 32  # each file waits for the disk, which serves many such waits as one
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")  # as a file's name, a certificate's and a topic level


class _Settings(msgspec.Struct, frozen=True):
    fleet_key: bytes
    broker: Broker
    listen: str | None  # the address of the fleet's own Mosquitto, empty for all; None with another broker
    needs_login: bool


class _EnrolmentKey(msgspec.Struct, frozen=True):
    keys: Keys
    authority: Authority | None


@dataclass(frozen=True)
class Fleet:
    """An operator's folder for one fleet: its settings, who is enrolled, and their identity files."""

    path: Path
    settings: _Settings

    @classmethod
    def open(cls, path: PathLike) -> "Fleet":
        if not Path(path, "fleet.json").exists():
            raise FedlingError(f"{path} is no fleet's folder. `fedling fleet init DIR` makes one.")
        return cls(Path(path), read_json(Path(path, "fleet.json"), "fleet", 1, _Settings))

    @classmethod
    def create(
        cls,
        path: PathLike,
        broker: Broker,
        *,
        existing_broker: bool = False,
        listen: str | None = None,
        key: PathLike | None = None,
        days: int = DEFAULT_DAYS,
    ) -> "Fleet":
        """`broker` is where devices will find the fleet's own Mosquitto.

        Or it is an existing broker, with the coordinator's login. The enrolment key goes to `key`, or else
        into the folder.
        """
        path, key_file = Path(path), Path(key or Path(path, "enrolment.key"))
        if (path.exists() and any(path.iterdir())) or key_file.exists():
            raise FedlingError(
                f"{key_file if key_file.exists() else path} is in use. A fleet needs a new folder and key."
            )
        keys, login = Keys.generate(), broker.login
        authority = (
            None if existing_broker else Authority.create(f"Fedling fleet {keys.verifying_key[:4].hex()}")
        )
        if authority:
            broker = msgspec.structs.replace(broker, scheme="mqtts", authority=authority.certificate)
            listen = _checked_address(listen or (broker.host if broker.is_local else ""))
        broker.tls_context()  # refuses unusable certificates now
        public = msgspec.structs.replace(broker, login=_NO_LOGIN)
        fleet = cls(
            path, _Settings(keys.verifying_key, public, listen if authority else None, login != _NO_LOGIN)
        )
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(key_file, "enrolment key", 1, _EnrolmentKey(keys, authority), private=True)
        Registry({}).save(path)
        fleet.revocations().save(frozenset())
        fleet._issue(fleet._own_names(), key_file, days, login, None)
        write_json(path / "fleet.json", "fleet", 1, fleet.settings)
        return fleet

    @property
    def has_own_broker(self) -> bool:
        return self.settings.listen is not None

    def identity(self, name: str) -> Identity:
        """The coordinator's or the operator's."""
        return Identity.load(self._file_of(name))

    def registry(self) -> Registry:
        return Registry.load(self.path)

    def revocations(self) -> Revocations:
        return Revocations(self.path)

    def enrolled(self) -> list[str]:
        """The devices and workers that are not revoked."""
        return sorted(self.registry().members.keys() - self._own_names() - self.revocations()())

    def numbered(self, stem: str, count: int) -> list[str]:
        """The first free names that are the stem and a number."""
        taken = self._taken()
        names = (f"{stem}{number}" for number in itertools.count(1))
        return list(itertools.islice((name for name in names if name.lower() not in taken), count))

    def expiring(self, within_days: int = 90) -> dict[str, datetime.date]:
        soon, revoked = datetime.date.today() + datetime.timedelta(within_days), self.revocations()()
        ends = {name: entry.expires for name, entry in self.registry().members.items() if name not in revoked}
        return {name: end for name, end in ends.items() if end and end <= soon}

    def enroll(
        self,
        names: Sequence[str],
        *,
        out: PathLike | None = None,
        key: PathLike | None = None,
        days: int = DEFAULT_DAYS,
        login: Login = _NO_LOGIN,
        floor: Floor = _NO_FLOOR,
    ) -> list[Path]:
        """Write an identity file for each new device or worker. Either all are enrolled, or none."""
        try:
            floor = msgspec.convert(msgspec.to_builtins(floor), Floor)
        except msgspec.ValidationError as error:
            raise FedlingError(f"That is no floor: {error}.") from None
        taken = self._taken()
        for name in names:
            if not _NAME.fullmatch(name) and name not in WORKERS:
                raise FedlingError(
                    f"{name[:80]!r} cannot name a device. Use up to 64 letters, digits, '.', '_' and '-', "
                    "and begin with a letter or digit."
                )
            if name.lower() in taken:
                raise FedlingError(
                    f"The name {name!r} is taken. `fedling fleet renew` replaces an identity, "
                    "and a revoked name is never used again."
                )
            if (file := self._file_of(name, out)).exists():
                raise FedlingError(
                    f"{file} exists already. Choose another name, or another folder with --out."
                )
            taken.add(name.lower())
        return self._issue(names, key, days, login, out, floor)

    def renew(
        self,
        names: Sequence[str] = (),
        *,
        out: PathLike | None = None,
        key: PathLike | None = None,
        days: int = DEFAULT_DAYS,
        login: Login = _NO_LOGIN,
    ) -> list[Path]:
        """New identity files for these devices or, with none, for the broker, coordinator and operator."""
        self._check_enrolled(names)
        if revoked := self.revocations()().intersection(names):
            raise FedlingError(f"{min(revoked)!r} is revoked. Enrol the device under a new name.")
        if not names and login == _NO_LOGIN and not self.has_own_broker:
            login = self.identity(COORDINATOR).broker.login
        return self._issue(list(dict.fromkeys(names)) or self._own_names(), key, days, login, out)

    def revoke(self, names: Sequence[str], *, key: PathLike | None = None, unlisted: bool = False) -> None:
        """A running coordinator and broker see it at once. `unlisted` allows names enrolled elsewhere."""
        self._check_enrolled([name for name in names if not (unlisted and _NAME.fullmatch(name))])
        secret = self._secret(key) if key or (self.path / "enrolment.key").exists() else None
        with locked(self.path, "fleet command"):
            revocations = self.revocations()
            revocations.save(revocations().union(names))
            self._write_broker_files(secret)

    def _taken(self) -> set[str]:
        """In lower case, since identity files may pass through a drive that ignores case."""
        return {name.lower() for name in (*self.registry().members, *self.revocations()())}

    def _own_names(self) -> list[str]:
        return [COORDINATOR, OPERATOR, *([BROKER] if self.has_own_broker else [])]

    def _check_enrolled(self, names: Iterable[str]) -> None:
        known = self.registry().members.keys() - self._own_names()
        for name in set(names) - known:
            hint = did_you_mean(name, sorted(known)) if known else ""
            raise FedlingError(f"No device called {name!r} is enrolled in {self.path}. {hint}".strip())

    def _secret(self, key: PathLike | None) -> _EnrolmentKey:
        path = Path(key or self.path / "enrolment.key")
        if not path.exists():
            raise FedlingError(
                f"This needs the fleet's enrolment key, and {path} does not exist. Name it with --key."
            )
        secret = read_json(path, "enrolment key", 1, _EnrolmentKey)
        if secret.keys.verifying_key != self.settings.fleet_key:
            raise FedlingError(f"{path} is the enrolment key of another fleet.")
        return secret

    def _issue(
        self,
        names: Sequence[str],
        key: PathLike | None,
        days: int,
        login: Login,
        out: PathLike | None,
        floor: Floor = _NO_FLOOR,
    ) -> list[Path]:
        secret = self._secret(key)
        self._check_login(login)
        expires = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days)
        with locked(self.path, "fleet command"):
            registry, identities = self.registry(), []
            for name in names:
                entry = registry.members.setdefault(name, Enrolment(0, None, [], floor))
                entry.serial += 1
                if secret.authority:
                    host = self.settings.broker.host if name == BROKER else None
                    login, number = secret.authority.issue(name, expires, host)
                    entry.expires, entry.certificates = expires.date(), [*entry.certificates, hex(number)]
                keys, broker = Keys.generate(), msgspec.structs.replace(self.settings.broker, login=login)
                card = issue_card(secret.keys, name, keys, entry.serial)
                identities.append(Identity(name, keys, broker, self.settings.fleet_key, card, entry.floor))
            files = [self._file_of(name, out) for name in names]
            for folder in {file.parent for file in files}:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # First, so that no certificate exists that could not be revoked.
            registry.save(self.path)
            with ThreadPoolExecutor(_WRITERS) as writers:
                list(writers.map(_save, identities, files))
            self._write_broker_files(secret)
        return files

    def _check_login(self, login: Login) -> None:
        if self.has_own_broker and login != _NO_LOGIN:
            raise FedlingError(
                "This fleet's own broker takes the certificates that it issues, and no other login."
            )
        if self.settings.needs_login and login == _NO_LOGIN:
            raise FedlingError("This fleet's broker needs a login. Give --username or --certificate.")
        broker = msgspec.structs.replace(self.settings.broker, login=login)
        if login.certificate and not broker.uses_tls:
            raise FedlingError(f"A certificate needs TLS, and {broker} has none. Use mqtts:// or wss://.")
        if login.certificate:
            broker.tls_context()
        if login.password and not (broker.uses_tls or broker.is_local):
            log.warning("%s has no TLS, so the password will cross the network readably.", broker)

    def _file_of(self, name: str, out: PathLike | None = None) -> Path:
        if name == BROKER:
            return self.path / "broker" / "broker.pem"
        if name in (COORDINATOR, OPERATOR):
            return self.path / f"{name.removeprefix(STAFF_MARK)}.json"
        return Path(out or self.path / "identities", f"{name}.json")

    def _write_broker_files(self, secret: _EnrolmentKey | None) -> None:
        if self.settings.listen is None:
            return
        revoked, members, revocation_list = self.revocations()(), self.registry().members, None
        if secret and secret.authority:
            numbers = (
                int(text, 16) for name in revoked & members.keys() for text in members[name].certificates
            )
            revocation_list = secret.authority.revocation_list(numbers)
        write_broker_files(self.path / "broker", self.settings.broker, self.settings.listen, revocation_list)
        write_access_rules(self.path / "broker", self.settings.broker.prefix, members, revoked)


def _save(identity: Identity, file: Path) -> None:
    if identity.name == BROKER:  # Mosquitto takes only the certificate and its key
        login = identity.broker.login
        write_atomically(file, f"{login.certificate}{login.private_key}".encode(), private=True)
    else:
        identity.save(file)


def _checked_address(listen: str) -> str:
    if not re.fullmatch(r"[\w.:-]*", listen, re.ASCII):
        raise FedlingError(f"{listen!r} is no address to listen on.")
    return "127.0.0.1" if listen == "localhost" else listen
