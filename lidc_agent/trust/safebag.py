"""A key with its certificate, in the form that `ndnsec import` reads."""

from base64 import encodebytes

from cryptography.hazmat.primitives import serialization

from lidc_agent.net.tlv import element
from lidc_agent.trust.chain import Credential

SAFE_BAG, ENCRYPTED_KEY = 128, 129


def safe_bag(credential: Credential, passphrase: bytes) -> bytes:
    key = credential.key.curve_key.private_bytes(
        serialization.Encoding.DER,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(passphrase),
    )
    return encodebytes(element(SAFE_BAG, credential.identity.certs[0] + element(ENCRYPTED_KEY, key)))
