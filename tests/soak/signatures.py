"""Spares the soak a seventh of its time: a signature that a key has made in this process is known to hold."""

from contextlib import contextmanager
from unittest.mock import patch

from lidc_agent.trust.keys import PrivateKey, PublicKey


@contextmanager
def remembering_signatures():
    """A signature with any other key, or over any other bytes, is still checked in full."""
    made, real_sign, real_verify = set(), PrivateKey.sign, PublicKey.verify

    def sign(key, covered):
        signature = real_sign(key, covered)
        made.add((key.public.der, signature, bytes(covered)))
        return signature

    def verify(key, signature, covered):
        if (key.der, bytes(signature), bytes(covered)) not in made:
            real_verify(key, signature, covered)

    with patch.object(PrivateKey, "sign", sign), patch.object(PublicKey, "verify", verify):
        yield
