"""Keys for signing, and for encrypting between two parties. They use P-256, which every NDN library verifies."""

import hmac
from functools import cached_property
from hashlib import sha256

from cachetools import LRUCache
from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host

# RFC 6979: a signature depends on no randomness, so a simulated run repeats to the byte.
_ECDSA = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_NONCE_BYTES = 12
_SHARED_SECRETS = 4096


class Untrusted(LidcError):
    """A signature, a certificate or a sealed message failed its check."""


class PublicKey:
    def __init__(self, der: bytes) -> None:
        self.der = der

    @cached_property
    def curve_key(self) -> ec.EllipticCurvePublicKey:
        try:
            key = serialization.load_der_public_key(self.der)
        except (ValueError, UnsupportedAlgorithm):
            raise Untrusted("a public key is malformed") from None
        if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
            raise Untrusted("a public key is not on the curve P-256")
        return key

    @property
    def fingerprint(self) -> str:
        return "sha256:" + sha256(self.der).hexdigest()

    def verify(self, signature: bytes, covered: bytes) -> None:
        try:
            self.curve_key.verify(signature, covered, _ECDSA)
        except InvalidSignature:
            raise Untrusted("the signature is wrong: the message was altered or forged") from None


class PrivateKey:
    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self.curve_key = key
        self.public = PublicKey(
            key.public_key().public_bytes(
                serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
            )
        )
        self._shared: LRUCache[bytes, bytes] = LRUCache(_SHARED_SECRETS)

    @staticmethod
    def generate(host: Host) -> "PrivateKey":
        return _from_secret(host.secret(40))

    def derive(self, purpose: str) -> "PrivateKey":
        """Derives a key that is always the same for one purpose. It reveals nothing about this key."""
        return _from_secret(hmac.digest(self.to_pem(), purpose.encode(), "sha512"))

    @staticmethod
    def from_pem(pem: bytes) -> "PrivateKey":
        try:
            key = serialization.load_pem_private_key(pem, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise Untrusted("not a P-256 private key in PEM form")
        return PrivateKey(key)

    def to_pem(self) -> bytes:
        return self.curve_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def sign(self, covered: bytes) -> bytes:
        return self.curve_key.sign(covered, _ECDSA)

    def message_key(self, other: PublicKey, salt: bytes, purpose: bytes) -> bytes:
        """A key for one message, which both ends can derive. Revealing it opens that message alone."""
        if other.der not in self._shared:
            self._shared[other.der] = self.curve_key.exchange(ec.ECDH(), other.curve_key)
        return HKDF(hashes.SHA256(), 32, salt, purpose).derive(self._shared[other.der])


def _from_secret(secret: bytes) -> PrivateKey:
    # 64 bits beyond the order's length make the bias of the remainder negligible (FIPS 186-5, A.2.1).
    return PrivateKey(ec.derive_private_key(int.from_bytes(secret) % (_ORDER - 1) + 1, ec.SECP256R1()))


def seal(key: bytes, plaintext: bytes, host: Host) -> bytes:
    nonce = host.secret(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plaintext, None)


def unseal(key: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        raise Untrusted("the message is sealed for someone else, or was altered") from None
