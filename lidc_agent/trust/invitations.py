"""One-time invitations. The token lets a newcomer recognize the inviting agent, and lets that agent admit it."""

from base64 import b32decode, b32encode
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Literal

from lidc_agent.errors import LidcError, UsageError
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.net import name as names
from lidc_agent.protocol.calls import Nonce
from lidc_agent.protocol.codec import Count, Malformed, Model, decode, encode
from lidc_agent.protocol.gossip import Addresses
from lidc_agent.protocol.identity import Chain, Label
from lidc_agent.trust.chain import Identity, format_time
from lidc_agent.trust.store import InvitationStore

PREFIX = "lidc1-"
_CHECK_BYTES = 4

Kind = Literal["org", "cluster", "user"]


class Invitation(Model, frozen=True):
    kind: Kind
    expires_at: Count
    # The cluster or user that it is for. An org chooses its own name.
    name: Label | None = None


class InvitationToken(Model, frozen=True, array_like=True):
    kind: Kind
    # The SHA-256 of the inviting agent's key: the secret is shown to that agent and no other.
    agent_key: bytes
    addresses: Addresses
    secret: Nonce

    def __repr__(self) -> str:
        return "InvitationToken(…)"

    @staticmethod
    def of_socket(path: str) -> "InvitationToken":
        """On a login node the kernel vouches for the user, so there is no secret, and no key to expect."""
        return InvitationToken("user", b"", (path,), bytes(16))

    def to_text(self) -> str:
        body = encode(self)
        return PREFIX + b32encode(body + sha256(body).digest()[:_CHECK_BYTES]).decode().rstrip("=").lower()

    @staticmethod
    def parse(text: str) -> "InvitationToken":
        """Mail and chat wrap long lines, so white space anywhere is dropped."""
        text = "".join(text.split()).strip("'\"`<>").upper()
        if not text.startswith(PREFIX.upper()):
            raise UsageError(f"that is not a token: one begins with {PREFIX!r} and comes from `lidc invite`")
        text = text[len(PREFIX) :]
        try:
            raw = b32decode(text + "=" * (-len(text) % 8))
            body, check = raw[:-_CHECK_BYTES], raw[-_CHECK_BYTES:]
            if sha256(body).digest()[:_CHECK_BYTES] == check:
                return decode(body, InvitationToken)
        except (ValueError, Malformed):
            pass
        raise UsageError("the token is cut short or was changed in copying; copy all of it again")


class _Issued(Model, frozen=True):
    certs: Chain


class Invitations:
    """The invitations and certificates that this agent has issued. We store only a digest of each secret."""

    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._store = InvitationStore(database)
        self._host = host

    def create(self, invitation: Invitation, agent: Identity, addresses: Addresses) -> InvitationToken:
        secret = self._host.secret(16)
        self._store.add(sha256(secret).digest(), encode(invitation))
        return InvitationToken(invitation.kind, sha256(agent.key.der).digest(), addresses, secret)

    @contextmanager
    def redeeming(self, secret: bytes, key: bytes) -> Iterator[Invitation]:
        """Marks an invitation as used by this key, unless the block raises.

        The same key may use it again, since our answer may have been lost.
        """
        digest = sha256(secret).digest()
        row = self._store.get(digest)
        if row is None:
            raise LidcError("this agent does not know the token; ask for a new one")
        body, used_by = row
        invitation = decode(body, Invitation)
        if used_by not in (None, key):
            raise LidcError("the token has already been used, and works only once; ask for a new one")
        if self._host.now() > invitation.expires_at:
            raise LidcError(f"the token expired at {format_time(invitation.expires_at)}; ask for a new one")
        with self._database.transaction():
            self._store.mark_used(digest, key)
            yield invitation

    def remember(self, identity: Identity) -> None:
        """Stores a chain that we issued. A stock NDN client may sign a request without sending its chain."""
        self._store.save_chain(names.encode(identity.key_name), encode(_Issued(identity.certs)))

    def withdraw(self, kind: Kind, name: str) -> None:
        """Deletes the invitations for this name. Used ones go too, since the key that used one could use it again."""
        for digest, body in self._store.by_digest().items():
            if (invitation := decode(body, Invitation)).kind == kind and invitation.name == name:
                self._store.delete(digest)

    def invited(self, kind: Kind) -> set[str]:
        """The names for which there is an invitation, used or not."""
        found = (decode(body, Invitation) for body in self._store.by_digest().values())
        return {invitation.name for invitation in found if invitation.kind == kind and invitation.name}

    def all_issued(self) -> list[Identity]:
        return [Identity.claimed(decode(body, _Issued).certs) for body in self._store.chains()]

    def issued(self, key_name: names.Name) -> Chain:
        body = self._store.chain(names.encode(key_name))
        return decode(body, _Issued).certs if body else ()
