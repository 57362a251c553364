"""Issues and checks HTTP tokens. We store a token's digest and its user's certificates, and never the token."""

from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.identity import Chain
from lidc_agent.protocol.tokens import HttpToken, NewToken
from lidc_agent.trust.chain import Identity, format_time, verify_chain
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.revocations import Revocations
from lidc_agent.trust.store import TokenStore

PREFIX = "lidc_"
MAX_PER_USER = 100
LINK_S = 300


class Bearer(Model, frozen=True):
    token: HttpToken
    # The user's certificates. Revoking them also ends the token.
    certs: Chain
    # Only for a sign-in link's token: the lifetime of the token that it is exchanged for.
    opens_s: int = 0
    # The Unix account that first used it without TLS.
    account: int | None = None

    @property
    def identity(self) -> Identity:
        return verify_chain(self.certs)


class Bearers:
    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._store = TokenStore(database)
        self._host = host
        self._audit = Audit(database, host)

    def mint(self, user: Identity, wanted: NewToken) -> tuple[HttpToken, str]:
        now, name = self._host.now(), user.principal.name
        secret = PREFIX + self._host.secret(32).hex()
        digest = _digest(secret)
        until = int(min(now + (LINK_S if wanted.for_link else wanted.valid_s), user.not_after))
        token = HttpToken(digest.hex()[:12], name, until, wanted.admin, wanted.note)
        bearer = Bearer(token, user.certs, wanted.valid_s if wanted.for_link else 0)
        with self._database.transaction():
            self._store.delete_expired(now)
            if self._store.count(name) >= MAX_PER_USER:
                raise LidcError(
                    f"{user.principal} has {MAX_PER_USER} tokens, which is the limit; `lidc token rm` withdraws one"
                )
            self._store.add(digest, token.id, name, until, encode(bearer))
            if not wanted.for_link:
                told = f"{token.id} made{', as an admin' if token.admin else ''}, until {format_time(until)}"
                self._audit.record("token", user.principal, told)
        return token, secret

    def check(self, secret: str, revocations: Revocations, for_link: bool = False) -> Bearer:
        body = self._store.get(_digest(secret))
        bearer = decode(body, Bearer) if body else None
        if bearer is None or bool(bearer.opens_s) != for_link:
            raise Untrusted("the token is not one of this agent's, or has expired or been withdrawn")
        if self._host.now() >= bearer.token.expires_at:
            raise Untrusted(f"the token expired at {format_time(bearer.token.expires_at)}")
        if cause := revocations.against(bearer.identity):
            raise Untrusted(cause)
        return bearer

    def bind(self, secret: str, bearer: Bearer, account: int) -> None:
        self._store.update(_digest(secret), encode(replace(bearer, account=account)))

    def exchange(self, secret: str, revocations: Revocations) -> str:
        """Swaps a link's token for a lasting one. A link shows in `ps` and the browser's history, so it works once."""
        link = self.check(secret, revocations, for_link=True)
        wanted = NewToken(link.opens_s, admin=link.token.admin, note=link.token.note)
        with self._database.transaction():
            self._store.delete(_digest(secret))
            return self.mint(link.identity, wanted)[1]

    def of(self, user: str | None) -> list[Bearer]:
        """The user's tokens that have not expired or, with None, everyone's."""
        return [decode(body, Bearer) for body in self._store.unexpired(user, self._host.now())]

    def withdraw(self, token_id: str, user: str | None) -> None:
        with self._database.transaction():
            body = self._store.pop(token_id, user)
            if body is None:
                raise LidcError(f"there is no token {token_id}; `lidc token ls` lists them")
            self._audit.record("token", decode(body, Bearer).identity.principal, f"{token_id} withdrawn")


def _digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
