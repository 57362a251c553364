"""Calls and transfers between this agent and any other in the overlay, by the other's name."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import Host
from lidc_agent.host.retry import retrying
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.net.name import Name, generic
from lidc_agent.net.packet import Data, Interest
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.prober import Prober
from lidc_agent.overlay.rate_meter import RateMeter
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol import admin
from lidc_agent.protocol.calls import A, Call, Nothing, Q, Ticket
from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc.callee import Asked, Callee
from lidc_agent.rpc.caller import TIMEOUT_S, Caller, call_prefix
from lidc_agent.rpc.pipeline import Span
from lidc_agent.rpc.transfers import Transfers

if TYPE_CHECKING:
    from tenacity import AsyncRetrying

# A transfer of this size gets a connection of its own, so that probes and grants do not queue behind it.
BULK_BYTES = 2**20


class Rpc:
    def __init__(
        self,
        view: View,
        links: Links,
        prober: Prober,
        caller: Caller,
        callee: Callee,
        transfers: Transfers,
        host: Host,
    ) -> None:
        self.me = view.me
        self.transfers = transfers
        self.rate_meter = RateMeter()
        self.replays = callee.replays
        self.serve_stock_clients = callee.serve_stock_clients
        self.open_item = callee.open_item
        self.refuse = callee.refuse
        self._view = view
        self._links = links
        self._prober = prober
        self._caller = caller
        self._callee = callee
        self._host = host
        self._tasks = Tasks()
        # How often each peer has been found alive again.
        self._returns: Counter[Principal] = Counter()
        self._returned = Changes()
        prober.liveness_changed.connect(self._liveness_changed)
        self.serve(admin.WIDEN, self._widen)

    async def close(self) -> None:
        await self._tasks.close()

    def serve(self, call: Call[Q, A], handler: Callable[[Asked[Q]], Awaitable[A]]) -> None:
        """The handler refuses by raising LidcError, or Unreachable to have the caller try again."""
        self._callee.serve(call, handler)

    async def call(
        self, peer: Principal, call: Call[Q, A], request: Q, name: Name = (), timeout_s: float = TIMEOUT_S
    ) -> A:
        await self._links.reach(peer)
        if peer not in self._view.clusters or self._view.has_barred(peer):
            raise Unreachable(f"{peer} is not in the overlay")
        cluster, hop = self._view.clusters[peer], self._links.first_hop(peer)
        try:
            answer = await self._caller.call(cluster.identity, call, request, name, timeout_s)
        except Unreachable:
            self._links.missed(peer, hop)
            self._prober.probe_soon(peer)  # The link may be half-open, and only missed probes replace it.
            if refusal := self.refusal(peer):
                raise Unreachable(f"cannot reach {peer}: {refusal}") from None
            raise
        self._prober.answered(cluster)
        return answer

    def sign_for(self, peer: Principal, call: Call[Q, A], body: Model) -> bytes:
        """Sign one item of a batch call, so that the peer can later show it to others."""
        return self._caller.sign_item(call_prefix(peer) + generic(call.verb), body)

    async def reach(self, peer: Principal) -> None:
        await self._links.reach(peer)

    async def pass_on(self, interest: Interest, agent: Principal) -> Data | None:
        """Forward a stock NDN client's unsealed Interest to another agent, and return its answer."""
        await self._links.reach(agent)
        return await self._callee.pass_on(interest, agent)

    def refusal(self, peer: Principal) -> str:
        """Why the peer refuses our links, if that is why it cannot be used."""
        refusal = "" if self._view.is_usable(peer) else self._links.refusal(peer)
        # A peer that has no address cannot be dialled, so only its profile tells.
        cluster = self._view.clusters.get(peer)
        return refusal or (cluster.version_mismatch if cluster and not cluster.profile.left else "")

    def has_gone(self, peer: Principal) -> bool:
        """Whether it is no use to call again: the peer is unknown, has left, or is barred."""
        return peer not in self._view.clusters or bool(self._view.has_gone(peer))

    def retrying(
        self,
        peer: Principal,
        errors: type[Exception] | tuple[type[Exception], ...] = LidcError,
        give_up: Callable[[], bool] = lambda: False,
    ) -> "AsyncRetrying":
        """For a call that must be repeated until it is answered. A pause is cut short when the peer comes back."""

        async def sleep(pause_s: float) -> None:
            returns = self._returns[peer]
            await self._returned.until(lambda: self._returns[peer] != returns, pause_s, peer)

        return retrying(self._host.random, errors, give_up=give_up, sleep=sleep)

    def _liveness_changed(self, cluster: Cluster) -> None:
        if cluster.liveness.state == "alive":
            self._returns[cluster.principal] += 1
            self._returned.notify(cluster.principal)

    async def keep_trying(
        self,
        peer: Principal,
        work: Callable[[], Awaitable[None]],
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Like `retrying`, for the calls that every job makes. Setting up retries costs more than such a call."""
        try:
            await work()
        except LidcError as error:
            failure = error
        else:
            return
        async for retry in self.retrying(peer, give_up=give_up):
            with retry:
                if retry.retry_state.attempt_number == 1:
                    raise failure
                await work()

    def expect(self, holder: Principal, size_bytes: int) -> None:
        """Prepare to fetch that many bytes. A large transfer moves to a link of its own as soon as that is open."""
        if size_bytes >= BULK_BYTES and holder != self.me:
            self._tasks.start(self._open_bulk(holder), ("bulk", holder))

    async def fetch(
        self, holder: Principal, ticket: Ticket, spans: Sequence[Span]
    ) -> AsyncGenerator[bytes, None]:
        size_bytes, cluster = sum(size for _, size in spans), self._view.clusters.get(holder)
        self.expect(holder, size_bytes)
        with self.rate_meter.measuring(
            holder, size_bytes, (cluster and self._view.rtt_ms(cluster)) or 0
        ) as count:
            async with aclosing(self.transfers.fetch(holder, ticket, spans)) as pieces:
                async for piece in pieces:
                    count(len(piece))
                    yield piece

    async def _open_bulk(self, holder: Principal) -> None:
        await self._links.reach(holder, "bulk")
        if not self._links.is_direct(holder, "bulk"):
            with suppress(LidcError):
                await self.call(holder, admin.WIDEN, Nothing())

    async def _widen(self, asked: Asked[Nothing]) -> Nothing:
        self._tasks.start(self._links.reach(asked.by, "bulk"), ("widen", asked.by))
        return Nothing()
