"""Finds the identity behind a signature, and checks it: chain, validity, schema and signature."""

from collections.abc import Callable

from cachetools import LRUCache

from lidc_agent.net.name import Name
from lidc_agent.net.packet import Signature
from lidc_agent.protocol.identity import Chain, Org
from lidc_agent.trust.chain import Identity, verify_chain
from lidc_agent.trust.keys import Untrusted

MAX_IDENTITIES = 8192


class UnknownKey(Untrusted):
    """We do not have the signer's certificates. It should send the call again with them."""


class NotMember(Untrusted):
    def __init__(self, org: Org) -> None:
        super().__init__(
            f"{org.name} ({org.key[:23]}…) is not a member of this overlay; it needs an invitation"
        )


class Keyring:
    def __init__(
        self,
        is_member: Callable[[Org], bool],
        stored: Callable[[Name], Chain],
        revoked: Callable[[Identity], str | None] = lambda identity: None,
    ) -> None:
        """`stored` gives the chain that this agent issued for a key name, if it did."""
        self._is_member = is_member
        self._stored = stored
        self._revoked = revoked
        self._known: LRUCache[Name, Identity] = LRUCache(MAX_IDENTITIES)

    def member(self, certs: Chain, now: float) -> Identity:
        identity = verify_chain(certs)
        self.admit(identity, now)
        return identity

    def signer(self, name: Name, signature: Signature, certs: Chain, now: float) -> Identity:
        """Return the member that signed, given the part of the name that the schema covers."""
        identity = verify_chain(certs) if certs else self._find(signature.key_locator)
        self.admit(identity, now)
        identity.check_may_sign(name)
        identity.verify(signature)
        return identity

    def admit(self, identity: Identity, now: float) -> None:
        if not self._is_member(identity.principal.org):
            raise NotMember(identity.principal.org)
        identity.check_valid(now)
        if cause := self._revoked(identity):
            raise Untrusted(f"{cause}; ask the admin of {identity.principal.org.name} for a new invitation")
        if identity.not_after >= self._known.get(identity.key_name, identity).not_after:
            self._known[identity.key_name] = identity

    def _find(self, locator: Name) -> Identity:
        """A key locator names a certificate or, two components shorter, a key."""
        for key_name in (locator[:-2], locator):
            # A revoked key may have been certified again since, so we ask the signer for its certificates.
            if key_name in self._known and not self._revoked(self._known[key_name]):
                return self._known[key_name]
            if certs := self._stored(key_name):
                return verify_chain(certs)
        raise UnknownKey("the signing key is not known here; send its certificates with the request")
