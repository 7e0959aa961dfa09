"""The fleet's certificate authority, for mutual TLS with its own broker."""

import datetime
import ipaddress
from collections.abc import Iterable
from functools import cached_property

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ...protocol import Login

_PEM = serialization.Encoding.PEM
# A Pi has no clock until it has a network, and would otherwise find the broker's certificate not yet valid.
_BEGINNING = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# An expired list of revocations locks everyone out. RFC 5280 gives this date for "never".
_NEVER = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.UTC)
_USES = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")


class Authority(msgspec.Struct, frozen=True, dict=True):
    """A fleet's certificate authority, as PEM text: it issues and revokes TLS certificates."""

    certificate: str
    private_key: str

    def __repr__(self) -> str:
        return "Authority(...)"

    @classmethod
    def create(cls, name: str) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        builder = _builder(name, key, _named(name), _NEVER, is_authority=True)
        return cls(builder.sign(key, hashes.SHA256()).public_bytes(_PEM).decode(), _key_text(key))

    @cached_property
    def _key(self) -> ec.EllipticCurvePrivateKey:
        key = serialization.load_pem_private_key(self.private_key.encode(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return key

    @cached_property
    def _subject(self) -> x509.Name:
        return x509.load_pem_x509_certificate(self.certificate.encode()).subject

    def issue(self, name: str, expires: datetime.datetime, host: str | None = None) -> tuple[Login, int]:
        """A certificate with its key, and its serial number. Only one with a `host` can be the broker's."""
        key = ec.generate_private_key(ec.SECP256R1())
        use = ExtendedKeyUsageOID.SERVER_AUTH if host else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = (
            _builder(name, key, self._subject, expires, is_authority=False)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False
            )
        )
        if host:
            builder = builder.add_extension(x509.SubjectAlternativeName([_host_name(host)]), critical=False)
        certificate = builder.sign(self._key, hashes.SHA256())
        return Login(certificate.public_bytes(_PEM).decode(), _key_text(key)), certificate.serial_number

    def revocation_list(self, serial_numbers: Iterable[int]) -> bytes:
        revoked = [x509.RevokedCertificateBuilder(number, _BEGINNING).build() for number in serial_numbers]
        builder = x509.CertificateRevocationListBuilder(self._subject, _BEGINNING, _NEVER, [], revoked)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _builder(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    expires: datetime.datetime,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    uses = {use: use == "digital_signature" and not is_authority for use in _USES}
    usage = x509.KeyUsage(
        **uses, key_cert_sign=is_authority, crl_sign=is_authority, encipher_only=False, decipher_only=False
    )
    return (
        x509.CertificateBuilder(
            issuer, _named(name), key.public_key(), x509.random_serial_number(), _BEGINNING, expires
        )
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_text(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
