"""SecAgg's masks: X25519 and HKDF-SHA256 give a key, and ChaCha20 stretches it over a vector."""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ..foundation import Refusal
from .modular_vector import ModularVector, VectorShape


def derive(secret: bytes, purpose: bytes, context: bytes) -> bytes:
    return HKDF(SHA256(), 32, context, b"fedling " + purpose).derive(secret)


def agree(own: X25519PrivateKey, public: bytes, purpose: bytes, context: bytes) -> bytes:
    try:
        return derive(own.exchange(X25519PublicKey.from_public_bytes(public)), purpose, context)
    except ValueError:
        raise Refusal("a key of the cohort is unusable") from None


def masking_key(secret: bytes, context: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive(secret, b"masking key", context))


def own_mask(secret: bytes, context: bytes, shape: VectorShape) -> ModularVector:
    return _stretched(derive(secret, b"own mask", context), shape)


def pair_mask(own: X25519PrivateKey, public: bytes, context: bytes, shape: VectorShape) -> ModularVector:
    """The one of a pair with the lower place adds it, and the other takes it away."""
    return _stretched(agree(own, public, b"pair mask", context), shape)


def _stretched(key: bytes, shape: VectorShape) -> ModularVector:
    zeros = bytes(8 * shape.wide + shape.narrow * shape.dtype.itemsize)
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
    narrow = np.frombuffer(memoryview(stream)[8 * shape.wide :], shape.dtype)
    return ModularVector(shape, narrow, np.frombuffer(stream, "<u8", shape.wide))
