"""Turns a request's token into a session as its user, over the agent's own socket.

The agent and every runner therefore check an HTTP request just as they check one from the command line.
"""

import asyncio
import os
from base64 import b64decode
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

from aiohttp import web

from lidc_agent.client.session import Session, over_socket
from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.host.tasks import Tasks
from lidc_agent.protocol.identity import Chain
from lidc_agent.protocol.tokens import HttpToken
from lidc_agent.trust.bearers import Bearer
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.keys import Untrusted
from lidc_agent.web.local_accounts import account_at
from lidc_agent.web.parts import Parts
from lidc_agent.web.refusals import Refusal, refused_as

MAX_REQUESTS_PER_USER, MAX_REQUESTS = 32, 256
IDLE_S = 60.0
# Some TES clients can send only Basic. We never ask for it, so no browser learns to send a token by itself.
TES_PREFIX = "/ga4gh/tes/v1/"
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


@dataclass(frozen=True)
class Caller:
    """The token of a request, and the session of its user."""

    token: HttpToken
    session: Session


class Callers:
    """Checks tokens, and keeps a session for each user until it has been idle for a while."""

    def __init__(self, parts: Parts) -> None:
        # The connections on which a user's request is being answered.
        self.busy: set[object] = set()
        self._parts = parts
        self._sessions: dict[tuple[str, float], Session] = {}
        self._requests: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._used: set[tuple[str, float]] = set()
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(session.close() for session in self._sessions.values()))

    def bearer(self, request: web.Request) -> Bearer:
        """Check the request's token. A long response calls this repeatedly, so that it ends if the token is
        withdrawn.
        """
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic" and request.path.startswith(TES_PREFIX):
            with suppress(ValueError):
                scheme, secret = "bearer", b64decode(secret.strip(), validate=True).decode().partition(":")[2]
        if scheme.lower() != "bearer" or not secret.strip():
            raise Refusal(
                401, "send `Authorization: Bearer TOKEN`; `lidc token create` makes one", _CHALLENGE
            )
        try:
            bearer = self._parts.bearers.check(secret.strip(), self._parts.view.revocations)
            if not (request.secure or self._parts.folder.settings.http.url):
                self._check_account(request, secret.strip(), bearer)
            return bearer
        except LidcError as error:
            raise Refusal(401, f"{error}; `lidc token create` makes another", _CHALLENGE) from None

    def _check_account(self, request: web.Request, secret: str, bearer: Bearer) -> None:
        """While the agent is down, another account can take its port and read the tokens that are sent there.

        So a token belongs to the account that first used it. Root and the agent's account can read the keys anyway.
        """
        theirs, ours = request.get_extra_info("peername"), request.get_extra_info("sockname")
        account = account_at(theirs, ours) if theirs and ours else None
        if bearer.account is None:
            if account is not None:
                with suppress(
                    Unwritable
                ):  # An agent whose disk is full still answers, and binds the token once there is room.
                    self._parts.bearers.bind(secret, bearer, account)
        elif account not in (bearer.account, 0, os.geteuid()):
            raise Untrusted("without TLS, a token works only for the Unix account that first used it")

    @asynccontextmanager
    async def admit(self, request: web.Request) -> AsyncIterator[Caller]:
        bearer = self.bearer(request)
        user = bearer.token.user
        if self._requests[user] >= MAX_REQUESTS_PER_USER or self._requests.total() >= MAX_REQUESTS:
            limit = f"{MAX_REQUESTS_PER_USER} requests at once from a user, and {MAX_REQUESTS} in all"
            raise Refusal(429, f"this agent takes {limit}; try again", {"Retry-After": "1"})
        caller = Caller(bearer.token, self._session(bearer.identity))
        self._requests[user] += 1
        self.busy.add(request.protocol)
        try:
            yield caller
        finally:
            self._requests -= Counter([user])
            self.busy.discard(request.protocol)

    @contextmanager
    def session_of(self, certs: Chain) -> Iterator[Session]:
        """For work that goes on after its request has been answered."""
        user = verify_chain(certs)
        if cause := self._parts.view.revocations.against(user):
            raise Untrusted(cause)
        try:
            session = self._session(user)
        except Refusal as error:
            raise LidcError(str(error)) from None
        self._held[user.principal.name] += 1
        try:
            yield session
        finally:
            self._held -= Counter([user.principal.name])

    def _session(self, user: Identity) -> Session:
        key, parts = (user.principal.name, user.chain[0].not_before), self._parts
        self._used.add(key)
        with refused_as(403):
            if key not in self._sessions:
                self._sessions[key] = Session(self._credential(user), over_socket(parts.folder), parts.host)
                self._tasks.start(self._close_when_idle(key))
            elif (me := self._sessions[key].me).identity.is_due(parts.host.now()):
                me.identity = self._credential(user).identity
        return self._sessions[key]

    def _credential(self, user: Identity) -> Credential:
        keystore = self._parts.folder.keystore
        if keystore.has("user") and keystore.identity("user").principal == user.principal:
            return keystore.credential("user")
        return keystore.acting_as(user.principal.name, self._parts.host.now(), user.chain[0].not_before)

    async def _close_when_idle(self, key: tuple[str, float]) -> None:
        while key in self._used or self._requests[key[0]] or self._held[key[0]]:
            self._used.discard(key)
            await asyncio.sleep(IDLE_S)
        await self._sessions.pop(key).close()
