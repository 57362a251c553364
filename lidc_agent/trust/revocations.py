"""Tracks revoked users and clusters and replaced root keys, and checks certificates against them."""

from lidc_agent.protocol.gossip import Revocation
from lidc_agent.protocol.identity import Chain, Org, Principal
from lidc_agent.trust.certificate import DAY_S
from lidc_agent.trust.chain import Identity, verify_chain
from lidc_agent.trust.keys import Untrusted

# A certificate from an agent whose clock is this far ahead is covered too.
_SKEW_S = 3600


class Revocations:
    """A revocation covers the certificates that start no later than a given time.

    A renewed certificate keeps its start, so renewing does not escape a revocation.
    """

    def __init__(self) -> None:
        self._through: dict[Principal, int] = {}
        # By org: its roots, the newest first, and the earlier roots' issuers that stay good.
        self._rotations: dict[Org, tuple[Identity, frozenset[str]]] = {}

    def __bool__(self) -> bool:
        return bool(self._through or self._rotations)

    def add(self, org: Org, revocation: Revocation) -> None:
        self._through[Principal(org, revocation.role, revocation.name)] = revocation.through

    def rotate(self, signer: Identity, kept: tuple[str, ...]) -> None:
        """Records that an org has replaced its root. `signer` is an issuer under the new root."""
        org, root = signer.principal.org, verify_chain(signer.certs[1:])
        if org in self._rotations and not self._descends(root):
            raise Untrusted(f"that root does not follow from the present one of {org.name}")
        self._rotations[org] = root, frozenset(kept)

    def root(self, org: Org) -> Identity | None:
        """The org's present root, or None if it still has its first."""
        return self._rotations[org][0] if org in self._rotations else None

    def has_revoked(self, principal: Principal) -> bool:
        return principal in self._through

    def earliest_start(self, principal: Principal, now: float) -> int:
        """The start for a new certificate: a day ago for the sake of slow clocks, but after any revocation."""
        return max(int(now) - DAY_S, self._through.get(principal, 0) + 1)

    def revocation_of(self, principal: Principal, now: float) -> Revocation:
        assert principal.role in ("agent", "user")
        return Revocation(
            principal.role,
            principal.name,
            max(int(now) - DAY_S + _SKEW_S, self.earliest_start(principal, now)),
        )

    def covers(self, certs: Chain) -> str | None:
        """Why this chain is revoked, or None if it is not."""
        return self.against(verify_chain(certs)) if self and certs else None

    def against(self, identity: Identity) -> str | None:
        org = identity.principal.org
        for certificate in identity.chain if self._through else ():
            for subject in certificate.revocable_as:
                if certificate.not_before <= self._through.get(subject, -1):
                    own = subject == identity.principal
                    return f"{subject} was revoked" + (
                        "" if own else f", and {identity.principal} depends on it"
                    )
        if org in self._rotations and not self._descends(identity):
            issuers = {c.key.fingerprint for c in identity.chain if c.subject.role == "issuer"}
            if not issuers & self._rotations[org][1]:
                return f"{identity.principal} was certified under a root that {org.name} has replaced"
        return None

    def _descends(self, identity: Identity) -> bool:
        root = self._rotations[identity.principal.org][0]
        return any(c.subject.role == "root" and c.key.der == root.key.der for c in identity.chain)
