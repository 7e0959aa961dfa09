"""Sums under BFV encryption, with TenSEAL. A key pair serves one sum, and only its holder has the secret."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ..foundation import Refusal
from .modular_vector import ModularVector, VectorShape
from .secagg_messages import read, write

# 120 bits of modulus, where 128-bit security allows 218. The noise leaves room for 2**12 terms.
_SLOTS, _PRIME_BITS, _PLAIN_MODULUS = 8192, [40, 40, 40], 576_460_752_303_210_497
_SLOT_BITS = 58
MAX_ENCRYPTED_TERMS = 2048
MAX_CIPHERTEXT_BYTES = 270_000
MAX_KEY_BYTES = 500_000
_Ciphertexts = list[Annotated[bytes, Meta(min_length=1, max_length=MAX_CIPHERTEXT_BYTES)]]


def _tenseal() -> Any:
    try:
        import tenseal
    except ModuleNotFoundError:
        raise Refusal("it lacks TenSEAL, which `pip install '.[encryption]'` adds") from None
    return tenseal


def _opened(reader: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return reader(*arguments, **options)
    except (ValueError, RuntimeError):
        raise Refusal("its key or ciphertext is malformed") from None


class KeyHolder:
    """The device's side that makes a sum's key pair, and alone can decrypt the total."""

    def __init__(self) -> None:
        tenseal = _tenseal()
        self._context = tenseal.context(
            tenseal.SCHEME_TYPE.BFV, _SLOTS, _PLAIN_MODULUS, coeff_mod_bit_sizes=_PRIME_BITS, n_threads=1
        )
        self.public_key: bytes = self._context.serialize(
            save_secret_key=False, save_galois_keys=False, save_relin_keys=False
        )

    def decrypt(self, payload: bytes) -> bytes:
        vectors = (
            _opened(_tenseal().bfv_vector_from, self._context, one) for one in read(_Ciphertexts, payload)
        )
        return b"".join(np.array(_opened(vector.decrypt), "<i8").tobytes() for vector in vectors)


class EncryptedSum:
    """Encrypts vectors under a public key, and adds their ciphertexts.

    Lanes are cut into digits, and several share a slot, each with room to carry.
    """

    def __init__(self, public_key: bytes, shape: VectorShape, terms: int) -> None:
        self._context = _opened(_tenseal().context_from, public_key, n_threads=1)
        self._shape, self._total = shape, []
        self._width = shape.bits + terms.bit_length()
        self._places = np.uint64(self._width) * np.arange(_SLOT_BITS // self._width, dtype=np.uint64)
        self._cuts = np.arange(0, 64, shape.bits, dtype=np.uint64)
        self._digits = shape.narrow + shape.wide * len(self._cuts)
        self.ciphertexts = -(-self._digits // (len(self._places) * _SLOTS))

    def encrypt(self, lanes: ModularVector) -> bytes:
        digits = np.zeros(self.ciphertexts * _SLOTS * len(self._places), np.uint64)
        digits[: self._digits] = np.append(lanes.narrow, lanes.wide[:, None] >> self._cuts)
        digits &= np.uint64(2**self._shape.bits - 1)
        slots = (digits.reshape(-1, _SLOTS, len(self._places)) << self._places).sum(axis=2)
        return write(
            [_opened(_tenseal().bfv_vector, self._context, row.tolist()).serialize() for row in slots]
        )

    def add(self, payload: bytes) -> None:
        vectors = [
            _opened(_tenseal().bfv_vector_from, self._context, one) for one in read(_Ciphertexts, payload)
        ]
        if [vector.size() for vector in vectors] != [_SLOTS] * self.ciphertexts:
            raise Refusal("its ciphertexts are misshapen")
        pairs = zip(vectors, self._total, strict=False)
        self._total = [_opened(vector.add_, total) for vector, total in pairs] or vectors

    def payload(self) -> bytes:
        """The total, for the key's holder."""
        return write([vector.serialize() for vector in self._total])

    def lanes_of(self, decrypted: bytes) -> ModularVector:
        if len(decrypted) != 8 * _SLOTS * self.ciphertexts:
            raise Refusal("its decrypted sum is misshapen")
        slots = (np.frombuffer(decrypted, "<i8") % _PLAIN_MODULUS).astype(np.uint64)
        digits = (slots[:, None] >> self._places & np.uint64(2**self._width - 1)).ravel()[: self._digits]
        narrow, wide = np.split(digits, [self._shape.narrow])
        return self._shape.of(narrow, (wide.reshape(-1, len(self._cuts)) << self._cuts).sum(axis=1))
