"""One-time invitations. A token proves the inviter's org to its holder, and its holder to the inviter."""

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

PREFIX = "lidc1-"
_CHECK_BYTES = 4

Kind = Literal["org", "cluster", "user"]


class Invitation(Model, frozen=True):
    kind: Kind
    expires_at: Count
    # The cluster or user that it is for. An org chooses its own name.
    name: Label | None = None


class Token(Model, frozen=True, array_like=True):
    kind: Kind
    # The SHA-256 of the inviting agent's key: the secret is shown to that agent and no other.
    agent_key: bytes
    addresses: Addresses
    secret: Nonce

    def __repr__(self) -> str:
        return "Token(…)"

    @staticmethod
    def of_socket(path: str) -> "Token":
        """On a login node the kernel vouches for the user, so there is no secret, and no key to expect."""
        return Token("user", b"", (path,), bytes(16))

    def to_text(self) -> str:
        body = encode(self)
        return PREFIX + b32encode(body + sha256(body).digest()[:_CHECK_BYTES]).decode().rstrip("=").lower()

    @staticmethod
    def parse(text: str) -> "Token":
        """Mail and chat wrap long lines, so white space anywhere is dropped."""
        text = "".join(text.split()).strip("'\"`<>").upper()
        if not text.startswith(PREFIX.upper()):
            raise UsageError(f"that is not a token: one begins with {PREFIX!r} and comes from `lidc invite`")
        text = text[len(PREFIX) :]
        try:
            raw = b32decode(text + "=" * (-len(text) % 8))
            body, check = raw[:-_CHECK_BYTES], raw[-_CHECK_BYTES:]
            if sha256(body).digest()[:_CHECK_BYTES] == check:
                return decode(body, Token)
        except (ValueError, Malformed):
            pass
        raise UsageError("the token is cut short or was changed in copying; copy all of it again")


class _Issued(Model, frozen=True):
    certs: Chain


class Invitations:
    """What this agent has handed out. Only a digest of each secret is kept."""

    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._host = host

    def create(self, invitation: Invitation, agent: Identity, addresses: Addresses) -> Token:
        secret = self._host.secret(16)
        self._database.execute(
            "INSERT INTO invitations VALUES (?, ?, NULL)", sha256(secret).digest(), encode(invitation)
        )
        return Token(invitation.kind, sha256(agent.key.der).digest(), addresses, secret)

    @contextmanager
    def redeeming(self, secret: bytes, key: bytes) -> Iterator[Invitation]:
        """Spend an invitation on a key, unless the block fails. That key may come again, for a lost answer."""
        digest = sha256(secret).digest()
        row = self._database.execute(
            "SELECT body, used_by FROM invitations WHERE digest = ?", digest
        ).fetchone()
        if row is None:
            raise LidcError("this agent does not know the token; ask for a new one")
        invitation = decode(row[0], Invitation)
        if row[1] not in (None, key):
            raise LidcError("the token has already been used, and works only once; ask for a new one")
        if self._host.now() > invitation.expires_at:
            raise LidcError(f"the token expired at {format_time(invitation.expires_at)}; ask for a new one")
        with self._database.transaction():
            self._database.execute("UPDATE invitations SET used_by = ? WHERE digest = ?", key, digest)
            yield invitation

    def remember(self, identity: Identity) -> None:
        """Keep a chain that we issued, for stock NDN clients, which sign without sending theirs."""
        self._database.execute(
            "REPLACE INTO chains VALUES (?, ?)",
            names.encode(identity.key_name),
            encode(_Issued(identity.certs)),
        )

    def withdraw(self, kind: Kind, name: str) -> None:
        """Also those that are spent, since the key that spent one may come again."""
        for digest, body in self._database.execute("SELECT digest, body FROM invitations").fetchall():
            if (invitation := decode(body, Invitation)).kind == kind and invitation.name == name:
                self._database.execute("DELETE FROM invitations WHERE digest = ?", digest)

    def all_issued(self) -> list[Identity]:
        rows = self._database.execute("SELECT body FROM chains")
        return [Identity.claimed(decode(body, _Issued).certs) for (body,) in rows]

    def issued(self, key_name: names.Name) -> Chain:
        body = self._database.value("SELECT body FROM chains WHERE key_name = ?", names.encode(key_name))
        return decode(body, _Issued).certs if body else ()
