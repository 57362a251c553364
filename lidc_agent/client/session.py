"""A connection to an agent, over which one credential makes calls."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any, TypeVar, cast

from lidc_agent.client.feed import Feed
from lidc_agent.client.progress import Display
from lidc_agent.client.retry import retry_unreachable
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.folder.layout import Folder
from lidc_agent.host.batcher import Batcher
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Network, Scope
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, Interest
from lidc_agent.net.sockets import LoginNetwork, dial_unix
from lidc_agent.protocol.admin import RENEW, ROUTE, Certified
from lidc_agent.protocol.calls import A, Call, Nothing, Q
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.feed import FOLLOW, LONG_HOLD_S, Follow, News, Question
from lidc_agent.protocol.identity import Chain, Principal, Role
from lidc_agent.protocol.jobs import (
    EPOCH,
    MAX_SUBMITTED_AT_ONCE,
    SUBMIT,
    SUBMIT_MANY,
    SealedSubmissions,
    Status,
)
from lidc_agent.protocol.request import Submission
from lidc_agent.rpc.caller import TIMEOUT_S, Caller, Incompatible, Moved, Refused, error_of
from lidc_agent.rpc.handshake import greet
from lidc_agent.rpc.proofs import seal_request
from lidc_agent.rpc.transfers import Transfers
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.keystore import Keystore

# A script may run us right after `lidc agent &`. We wait this long for the agent to take its lock, and then to answer.
LOCK_WAIT_S, START_WAIT_S = 1.5, 30.0
# Waits and transfers survive a restart of the agent, or a break in the network, that lasts up to this long.
PATIENCE_S = 600.0
RETRY_PAUSE_S = 0.5
MAX_MOVES = 4
# Submissions share a call up to this size, so that the home can check them all in time.
SUBMITTED_AT_ONCE_BYTES = 64 * 2**10

T = TypeVar("T")
Dial = Callable[[Endpoint], Awaitable[tuple[Face, Identity]]]


class Session:
    """Calls an agent as one user or admin. It connects at the first call, and again if the connection breaks."""

    def __init__(
        self,
        me: Credential,
        dial: Dial,
        host: Host,
        keystore: Keystore | None = None,
        display: Display | None = None,
        settle_s: float = 0.0,
    ) -> None:
        """With a `keystore`, a user's certificate is renewed when it is due."""
        self._keystore = keystore
        self.me = me
        self.host = host
        self.display = display or Display()
        # A file is sent only once it has not changed for this long. The Python API leaves it at 0, since a program
        # knows when it has finished writing.
        self.settle_s = settle_s
        self._dial = dial
        self._endpoint = Endpoint(host)
        self.transfers = Transfers(self._endpoint, me.principal, host)
        self._caller = Caller(self._endpoint, self.transfers, me, host)
        # Well under what an agent takes from one user at once.
        self.uploads = asyncio.Semaphore(16)
        # Held while a conda environment is solved or sent.
        self.environments = asyncio.Lock()
        # Until when we take it that some cluster runs commands of a kind.
        self.allowed_until: dict[tuple[object, ...], float] = {}
        self._connecting = asyncio.Lock()
        self._link: tuple[Face, Identity] | None = None
        self._warned = ""
        self._epoch: tuple[object, int] = None, 0
        self._homes: dict[str, Identity] = {}
        self._feeds: dict[Principal, Feed] = {}
        self._shared_calls = Batcher(self._call_for_all, sys.maxsize)
        self._submissions = Batcher(self._send_submissions, MAX_SUBMITTED_AT_ONCE, SUBMITTED_AT_ONCE_BYTES)

    @staticmethod
    def of(
        folder: Folder,
        role: Role = "user",
        via: str | None = None,
        display: Display | None = None,
        settle_s: float = 0.0,
    ) -> "Session":
        """Connect to the folder's own agent or, from a user's folder, to one of the agents that it lists."""
        remote = via or folder.agents  # First, so that a folder which is not set up says so.
        host = Host()
        me = folder.keystore.credential(role)
        if remote:
            dial = over_network(folder, via, me, LoginNetwork(), host)
            return Session(me, dial, host, folder.keystore, display, settle_s)
        return Session(me, over_socket(folder), host, None, display, settle_s)

    async def close(self) -> None:
        for feed in list(self._feeds.values()):
            await feed.close()
        await self._shared_calls.close()
        await self._submissions.close()
        await self._endpoint.close()

    async def agent(self) -> Identity:
        """Connect, unless still connected."""
        async with self._connecting:
            if self._link is None or self._link[0].closed:
                self._link = face, _ = await self._dial(self._endpoint)
                face.scope, face.wide = Scope.PEER, True
                self._endpoint.forwarder.fib.add((), face)
                await self._renew(self._link[1])
            return self._link[1]

    async def _renew(self, agent: Identity) -> None:
        held = self.me.identity
        if self._keystore and held.is_due(self.host.now()) and agent.principal.org == held.principal.org:
            with suppress(LidcError, OSError):  # There are months left to try again.
                renewed = await self._caller.call(agent, RENEW, Certified(held.certs))
                self.me.identity = self._keystore.take_renewal("user", renewed.certs)

    async def call(self, call: Call[Q, A], request: Q, name: Name = ()) -> A:
        agent = await self.agent()
        if agent.principal.org != self.me.principal.org:
            raise LidcError(
                f"{agent.principal} is another org's agent, which can only pass on questions about a job"
            )
        # An admin has her agent's own name, so by name alone she would ask herself for the pieces of an answer.
        via = self._link[0] if self._link and agent.principal == self.me.principal else None
        return await self._caller.call(agent, call, request, name, via=via)

    async def home(self) -> tuple[Identity, int]:
        """Return our agent and its epoch. The epoch is read once per connection, since a restore drops connections."""
        agent, link = await self.agent(), self._link
        if self._epoch[0] is not link:
            self._epoch = link, (await self.call_shared(EPOCH, Nothing())).number
        return agent, self._epoch[1]

    async def call_shared(self, call: Call[Q, A], request: Q) -> A:
        """For a call that changes nothing. Tasks that ask the same at the same moment share one call."""
        return cast(A, await self._shared_calls.submit((call, request), None))

    async def _call_for_all(self, asked: tuple[Call[Any, Any], Any], askers: list[None]) -> list[object]:
        return [await self.call(*asked)] * len(askers)

    async def submit(self, home: Identity, name: Name, submission: Submission) -> Status:
        """Send a submission once. Those that are ready at the same moment share a call."""
        answer = await self._submissions.submit(home, (name, submission), len(encode(submission)))
        if isinstance(answer, LidcError):
            raise answer
        return answer

    async def _send_submissions(
        self, home: Identity, requests: list[tuple[Name, Submission]]
    ) -> list[Status | LidcError]:
        if len(requests) == 1:  # Its compute Interest can be the call, which saves a signature.
            [(name, submission)] = requests
            return [await self.call_holder(home, SUBMIT, submission, name)]
        sealed = tuple(seal_request(name, submission, self.me, self.host) for name, submission in requests)
        reply = await self.call_holder(home, SUBMIT_MANY, SealedSubmissions(sealed))
        return [answer.job or error_of(answer.error, answer.code) for answer in reply.answers]

    async def call_home(self, job_id: str, call: Call[Q, A], request: Q, name: Name = ()) -> A:
        return (await self.ask_about(job_id, call, request, name))[1]

    async def ask_about(
        self, job_id: str, call: Call[Q, A], request: Q, name: Name = ()
    ) -> tuple[Identity, A]:
        """Ask about a job, following redirects. Its home answers or, while the home is lost, its runner or standby."""
        agent = await self.agent()
        for _ in range(MAX_MOVES):
            try:
                answer = await self._caller.call(agent, call, request, name)
            except Moved as moved:
                agent = self.agent_with(moved.certs)
            else:
                if agent.principal.org == self.me.principal.org:
                    self._homes[job_id.partition("-")[0]] = agent
                else:
                    self._homes.pop(job_id.partition("-")[0], None)
                return agent, answer
        raise Unreachable(f"the agents do not yet agree on who answers for job {job_id}")

    async def wait_for(self, question: Question) -> Status | None:
        """Wait for news of a job, in its home's change feed. None means "ask with the usual call"."""
        ours, home = await self.agent(), (await self.holder(question.job)).principal
        if home.org != self.me.principal.org:
            return None
        if home not in self._feeds:
            self._feeds[home] = Feed(home, partial(self._follow, home), self._endpoint, self.host)
        try:
            return await self._feeds[home].ask(question)
        except Unreachable:
            if home == ours.principal:
                raise
            return None  # Our own agent may know who answers in place of the home.

    async def _follow(self, home: Principal, request: Follow) -> News:
        known = (await self.agent(), *self._homes.values())
        identity = next((agent for agent in known if agent.principal == home), None)
        if identity is None:
            raise Unreachable(f"{home} no longer answers for our jobs")
        return await self._caller.call(identity, FOLLOW, request, timeout_s=LONG_HOLD_S + TIMEOUT_S)

    def agent_with(self, certs: Chain) -> Identity:
        identity = verify_chain(certs)
        identity.check_valid(self.host.now())
        if identity.principal.role != "agent":
            raise Untrusted(f"{identity.principal} is not an agent")
        return identity

    async def holder(self, job_id: str | None) -> Identity:
        """Return the agent that has a job's results, if we have asked about that job. Otherwise return our own."""
        return self._homes.get((job_id or "").partition("-")[0]) or await self.agent()

    async def call_peer(self, peer: Principal, call: Call[Q, A], request: Q) -> A:
        """For an admin, who holds the agent's key: ask another agent in its name."""
        return await self._caller.call(verify_chain((await self.call(ROUTE, peer)).certs), call, request)

    async def call_holder(self, holder: Identity, call: Call[Q, A], request: Q, name: Name = ()) -> A:
        """Call an agent of any org, through our own agent."""
        await self.agent()
        return await self._caller.call(holder, call, request, name)

    async def express(self, interest: Interest) -> Data:
        await self.agent()
        return await self._endpoint.express(interest)

    def warn(self, text: str) -> None:
        """Show the first warning only, so that a sample sheet does not repeat it for every row."""
        if text and not self._warned:
            self.display.note(f"warning: {text}")
        self._warned = self._warned or text

    async def retrying(self, ask: Callable[[], Awaitable[T]]) -> T:
        """Repeat `ask` for up to PATIENCE_S while the agent cannot be reached, and tell the user once."""
        deadline = monotonic() + PATIENCE_S
        told = False

        def should_retry(error: Unreachable) -> bool:
            nonlocal told
            if monotonic() > deadline:
                return False
            if not told:
                self.display.note(f"{error}; trying again")
            told = True
            return True

        return await retry_unreachable(ask, should_retry, RETRY_PAUSE_S, self.host.random)

    async def call_at(self, agent: Identity, call: Call[Q, A], request: Q) -> A:
        if agent.principal.org != self.me.principal.org:
            return await self.call(call, request)
        return await self.call_holder(agent, call, request)


def over_network(folder: Folder, via: str | None, me: Credential, network: Network, host: Host) -> Dial:
    async def connect(endpoint: Endpoint, address: str) -> tuple[Face, Identity]:
        greeted = await greet(network, endpoint, address, host)
        try:
            ours = greeted.listener.principal.org == me.principal.org
            if not (via or ours):
                raise Unreachable(f"{address} is {greeted.listener.principal}, which is not of our org")
            welcome = await greeted.link(me, "command")
        except BaseException:
            greeted.face.close()
            raise
        if ours and folder.agents:
            folder.learn_agents(welcome.addresses)
        return greeted.face, greeted.listener

    async def dial(endpoint: Endpoint) -> tuple[Face, Identity]:
        errors: list[LidcError] = []
        for address in (via,) if via else folder.agents:
            try:
                return await connect(endpoint, address)
            except Incompatible as error:  # Another of the org's agents may have our version.
                errors.append(error)
            except Refused:
                raise
            except LidcError as error:
                errors.append(error)
        if errors and all(isinstance(error, Incompatible) for error in errors):
            raise errors[0]
        causes = "; ".join(map(str, errors))
        raise Unreachable(f"cannot reach an agent ({causes}); ask its admin whether it is running")

    return dial


def over_socket(folder: Folder) -> Dial:
    async def dial(endpoint: Endpoint) -> tuple[Face, Identity]:
        began = monotonic()

        def may_be_starting(error: Unreachable) -> bool:
            return monotonic() - began <= (START_WAIT_S if folder.agent_is_running() else LOCK_WAIT_S)

        try:
            face = await retry_unreachable(partial(dial_unix, folder.socket), may_be_starting, 0.02, Random())
        except Unreachable:
            raise Unreachable(f"no agent is running on {folder.root}; start one with `lidc agent`") from None
        endpoint.forwarder.attach(face)
        return face, folder.keystore.identity("agent")

    return dial
