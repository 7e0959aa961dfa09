import msgspec
import pytest

from fedling.coordinator import Fleet
from fedling.foundation import FedlingError
from fedling.protocol import Broker, Identity


def test_a_python_without_memfd_create_reads_the_certificate_and_its_key(tmp_path, monkeypatch):
    Fleet.create(tmp_path / "fleet", Broker("127.0.0.1", 8883)).enroll(["a", "b"])
    own, other = (Identity.load(tmp_path / f"fleet/identities/{name}.json").broker for name in "ab")
    monkeypatch.delattr("os.memfd_create", raising=False)
    own.tls_context()
    mismatched = msgspec.structs.replace(own.login, private_key=other.login.private_key)
    with pytest.raises(FedlingError, match="must match"):
        msgspec.structs.replace(own, login=mismatched).tls_context()
