"""Who bears which HTTP token. Only a token's digest is kept, with the certificates that it stands on."""

from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.identity import Chain
from lidc_agent.protocol.tokens import NewToken, Token
from lidc_agent.trust.chain import Identity, format_time, verify_chain
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.revocations import Revocations

PREFIX = "lidc_"
MAX_PER_USER = 100
LINK_S = 300


class Bearer(Model, frozen=True):
    token: Token
    # Whatever revokes these ends the token.
    certs: Chain
    # Of a link's token: how long the one that it is exchanged for is good.
    opens_s: int = 0
    # The Unix account that first used it without TLS.
    account: int | None = None

    @property
    def identity(self) -> Identity:
        return verify_chain(self.certs)


class Bearers:
    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._host = host
        self._audit = Audit(database, host)

    def mint(self, user: Identity, wanted: NewToken) -> tuple[Token, str]:
        now, name = self._host.now(), user.principal.name
        secret = PREFIX + self._host.secret(32).hex()
        digest = _digest(secret)
        until = int(min(now + (LINK_S if wanted.for_link else wanted.valid_s), user.not_after))
        token = Token(digest.hex()[:12], name, until, wanted.admin, wanted.note)
        bearer = Bearer(token, user.certs, wanted.valid_s * wanted.for_link)
        with self._database.transaction():
            self._database.execute("DELETE FROM tokens WHERE expires_at <= ?", now)
            if self._database.value("SELECT count(*) FROM tokens WHERE user = ?", name) >= MAX_PER_USER:
                raise LidcError(
                    f"{user.principal} has {MAX_PER_USER} tokens, which is the limit; `lidc token rm` withdraws one"
                )
            row = digest, token.id, name, until, encode(bearer)
            self._database.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", *row)
            if not wanted.for_link:
                told = f"{token.id} made{', as an admin' * token.admin}, until {format_time(until)}"
                self._audit.record("token", user.principal, told)
        return token, secret

    def check(self, secret: str, revocations: Revocations, for_link: bool = False) -> Bearer:
        body = self._database.value("SELECT body FROM tokens WHERE digest = ?", _digest(secret))
        bearer = decode(body, Bearer) if body else None
        if bearer is None or bool(bearer.opens_s) != for_link:
            raise Untrusted("the token is not one of this agent's, or has expired or been withdrawn")
        if self._host.now() >= bearer.token.expires_at:
            raise Untrusted(f"the token expired at {format_time(bearer.token.expires_at)}")
        if cause := revocations.against(bearer.identity):
            raise Untrusted(cause)
        return bearer

    def bind(self, secret: str, bearer: Bearer, account: int) -> None:
        body = encode(replace(bearer, account=account))
        self._database.execute("UPDATE tokens SET body = ? WHERE digest = ?", body, _digest(secret))

    def exchange(self, secret: str, revocations: Revocations) -> str:
        """A link shows in the list of processes and in the browser's history, so its token works only once."""
        link = self.check(secret, revocations, for_link=True)
        wanted = NewToken(link.opens_s, admin=link.token.admin, note=link.token.note)
        with self._database.transaction():
            self._database.execute("DELETE FROM tokens WHERE digest = ?", _digest(secret))
            return self.mint(link.identity, wanted)[1]

    def of(self, user: str | None) -> list[Bearer]:
        """With None, everyone's."""
        rows = self._database.execute(
            "SELECT body FROM tokens WHERE user = coalesce(?, user) AND expires_at > ? ORDER BY rowid",
            *(user, self._host.now()),
        )
        return [decode(body, Bearer) for (body,) in rows]

    def withdraw(self, token_id: str, user: str | None) -> None:
        query = "DELETE FROM tokens WHERE id = ? AND user = coalesce(?, user) RETURNING body"
        with self._database.transaction():
            if not (rows := self._database.execute(query, token_id, user).fetchall()):
                raise LidcError(f"there is no token {token_id}; `lidc token ls` lists them")
            self._audit.record(
                "token", decode(rows[0][0], Bearer).identity.principal, f"{token_id} withdrawn"
            )


def _digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
