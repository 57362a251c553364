"""Verifies a chain of certificates from a key to its org's root.

Every name of an org contains the fingerprint of its root key, so we need no stored trust anchor to check a chain.
This module does not decide whether that org is a member or a partner.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import pairwise

from lidc_agent.net.name import Name, to_uri
from lidc_agent.net.packet import Signature
from lidc_agent.protocol.identity import Chain, Principal
from lidc_agent.trust.certificate import LIFETIME_S, Certificate
from lidc_agent.trust.keys import PrivateKey, PublicKey, Untrusted
from lidc_agent.trust.schema import may_sign


@dataclass(frozen=True, eq=False)
class Identity:
    principal: Principal
    key: PublicKey
    certificate: Name
    certs: Chain
    not_before: float
    not_after: float
    chain: tuple[Certificate, ...]

    @staticmethod
    def claimed(certs: Chain) -> "Identity":
        """Parses a chain without verifying it. Rely on the result only for chains from our own folder."""
        chain = [Certificate.parse(wire) for wire in certs]
        if not chain:
            raise Untrusted("no certificate was given")
        period = max(c.not_before for c in chain), min(c.not_after for c in chain)
        return Identity(chain[0].subject, chain[0].key, chain[0].name, certs, *period, tuple(chain))

    @cached_property
    def key_name(self) -> Name:
        return self.certificate[:-2]

    def check_valid(self, now: float) -> None:
        if not self.not_before <= now <= self.not_after:
            raise Untrusted(
                f"the certificate of {self.principal} is valid from {format_time(self.not_before)} to "
                f"{format_time(self.not_after)}, and the clock here says {format_time(now)}"
            )

    def is_due(self, now: float) -> bool:
        """Whether the certificate should be renewed, because half of its lifetime has passed."""
        return self.chain[0].not_after - now < LIFETIME_S[self.principal.role] / 2

    def verify(self, signature: Signature) -> None:
        if self.key_name not in (locator := signature.key_locator, locator[:-2]):
            raise Untrusted(f"the message is not signed by {self.principal}")
        self.key.verify(signature.value, signature.covered)

    def check_may_sign(self, name: Name) -> None:
        if not may_sign(name, self.certificate):
            raise Untrusted(f"{self.principal} may not sign {to_uri(name)[:200]}")


@dataclass(eq=False)
class Credential:
    """An identity whose private key we hold. A renewal replaces the identity, and keeps the key."""

    identity: Identity
    key: PrivateKey

    @property
    def principal(self) -> Principal:
        return self.identity.principal

    @property
    def key_locator(self) -> Name:
        return self.identity.certificate

    def sign(self, covered: bytes) -> bytes:
        return self.key.sign(covered)


@lru_cache(maxsize=4096)
def verify_chain(certs: Chain) -> Identity:
    """Check every signature and the schema. Validity depends on the time: see `check_valid`."""
    identity = Identity.claimed(certs)
    chain = identity.chain
    root = chain[-1]
    if root.subject.role != "root" or root.key.fingerprint != root.subject.org.key:
        raise Untrusted(f"the certificates of {identity.principal} do not lead to its org's root key")
    for certificate, signer in pairwise(chain):
        # A root may certify the next root. The schema cannot say that, because Light VerSec allows no cycles.
        succeeds = certificate.subject == signer.subject == root.subject
        if not (succeeds or may_sign(certificate.name, signer.name)):
            raise Untrusted(f"the {signer.subject.role} key of {signer.subject} may not certify that key")
        signer.key.verify(certificate.signature.value, certificate.signature.covered)
    root.key.verify(root.signature.value, root.signature.covered)
    return identity


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(min(max(seconds, 0), 2**37), UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
