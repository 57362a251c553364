"""One agent's part in the overlay, as the home and the runner use it."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing

from msgspec import structs

from lidc_agent.channel.callee import Asked, Callee
from lidc_agent.channel.caller import TIMEOUT_S, Caller
from lidc_agent.channel.transfers import Transfers
from lidc_agent.errors import Unreachable
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Network
from lidc_agent.net.name import Name
from lidc_agent.overlay.archive import Archive
from lidc_agent.overlay.door import Door
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.prober import Prober
from lidc_agent.overlay.renewal import Renewal
from lidc_agent.overlay.view import Cluster, Record, View
from lidc_agent.protocol import admin
from lidc_agent.protocol.calls import A, Call, Nothing, Q, Ticket
from lidc_agent.protocol.gossip import Capacity, Introduction, Profile, Revocation, Rotation
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.invitations import Invitations
from lidc_agent.trust.keystore import Keystore

# A transfer of this size gets a connection of its own, so that probes and grants do not queue behind it.
BULK_BYTES = 2**20
FAREWELL_S = 2.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 15.0


class Node:
    def __init__(self, keystore: Keystore, database: Database, network: Network, host: Host) -> None:
        self.me = keystore.identity("agent").principal
        self.audit = Audit(database, host)
        self._keystore = keystore
        self._tasks = Tasks()
        self.host = host
        # Called with a cluster whose announcements or liveness have changed.
        self.on_change: list[Callable[[Cluster], None]] = []
        # Called when someone has been revoked or blocked, with the keys of their orgs.
        self.on_distrust: list[Callable[[set[str]], None]] = []
        self._distrusted: set[str] = set()
        invitations = Invitations(database, host)
        self.view = View(self.me.org, invitations.issued)
        self._archive = Archive(database, host)
        # Before anything is served or signed, so that what was revoked stays so.
        self._stored = self._archive.load(self.view, host.now(), monotonic())
        self.renewal = Renewal(keystore, self.view, invitations, self.audit, host)
        self.renewal.renew_here()
        self.credential = me = keystore.credential("agent")
        self.endpoint = Endpoint(host, self.me.prefix)
        self.transfers = Transfers(self.endpoint, self.me, host)
        self.callee = Callee(self.endpoint, self.transfers, me, self.view.keyring, host)
        self._caller = Caller(self.endpoint, self.transfers, me, host)
        self._links = Links(self.endpoint, network, self.view, me, host)
        self._gossip = Gossip(self.view, self._archive, self._links, self._caller, self.callee, me, host)
        self._prober = Prober(self.view, self._links, self._gossip, self._caller, self.callee, host)
        self.door = Door(
            self.endpoint, self.view, self._links, self._gossip, me, keystore, invitations, self.audit, host
        )
        self.profile = Profile()
        self._returns: Counter[Principal] = Counter()
        self._returned = Changes()
        self._links.on_change = self._prober.probe_soon
        self._gossip.on_news = self._learnt
        self._prober.on_change = self._liveness_changed
        self.callee.check_caller = lambda caller: self.view.check_not_blocked(caller.org)
        self.callee.on_refusal = self.audit.refusal
        self.renewal.serve(self.callee, lambda peer, held: self.call(peer, admin.RENEW_FOR, held))
        self.callee.serve(admin.ROUTE, self._route)
        self.callee.serve(admin.DIAL_BACK, self._dial_back)

    def start(self, profile: Profile) -> None:
        self._links.start()
        self.profile = profile
        self._gossip.spread(self._stored)
        self._stored = []
        self.restore()
        self._tasks.start(self.renewal.keep_renewing(self._take_certificate))

    async def close(self) -> None:
        for part in (self._tasks, self._prober, self._gossip, self._links, self.endpoint):
            await part.close()
        self.audit.flush()

    def restore(self) -> None:
        self._gossip.restore()
        self.announce(self.profile)

    def block(self, keys: frozenset[str]) -> None:
        if before := keys ^ self.view.blocked:
            self.view.block(keys)
            self._distrust(before)

    def review_trust(self) -> None:
        """For jobs that were taken up after a start."""
        self._distrust(self.view.blocked)

    def _distrust(self, keys: Iterable[str]) -> None:
        """Our trust in these orgs has changed. What follows is done once for a batch of records."""
        self._distrusted.update(keys)
        self._tasks.start(self._shut_out(), "shut out")

    async def _shut_out(self) -> None:
        keys, self._distrusted = self._distrusted, set()
        for peer, cluster in self.view.clusters.items():
            if peer.org.key in keys and peer != self.me:
                if cluster.barred:
                    self._links.drop(peer)
                self._prober.probe_soon(peer)
                self._changed(cluster)
        self.door.expel()
        for callback in self.on_distrust:
            callback(keys)

    def _take_certificate(self) -> None:
        if (held := self._keystore.identity("agent")).certs != self.credential.identity.certs:
            self.credential.identity = held
            self._gossip.announce_again()

    def announce(self, body: Profile | Capacity) -> None:
        if isinstance(body, Profile):
            self._gossip.announce(
                structs.replace(body, left=self._gossip.left and len(self.view.clusters) > 1)
            )
            self.profile = body
        else:
            self._gossip.announce(body)

    async def leave(self) -> None:
        """Say goodbye, and forget the overlay. Our own users and jobs are not affected."""
        self._gossip.left = True
        self.announce(self.profile)
        await self._gossip.flush(FAREWELL_S)
        ours = (r for r in self.view.records.values() if r.origin.org == self.me.org)
        kept = [record for record in ours if isinstance(record.body, Revocation | Rotation)]
        self._archive.set_left(True, kept)
        self.view.forget()
        self.view.accept_all((record.wire for record in kept), self.host.now())
        self._links.drop()
        self._gossip.announce_again()
        self.announce(self.profile)

    async def reach(self, peer: Principal) -> None:
        await self._links.reach(peer)

    async def call(
        self, peer: Principal, call: Call[Q, A], request: Q, name: Name = (), timeout_s: float = TIMEOUT_S
    ) -> A:
        await self._links.reach(peer)
        if peer not in self.view.clusters or self.view.has_barred(peer):
            raise Unreachable(f"{peer} is not in the overlay")
        return await self._caller.call(self.view.clusters[peer].identity, call, request, name, timeout_s)

    def backoff(self, peer: Principal) -> Callable[[], Awaitable[None]]:
        """Pauses that grow, for a call that must be repeated. One is cut short when the peer comes back."""
        pause_s = FIRST_PAUSE_S

        async def pause() -> None:
            nonlocal pause_s
            returns = self._returns[peer]
            await self._returned.until(lambda: self._returns[peer] != returns, pause_s, peer)
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

        return pause

    async def fetch(self, holder: Principal, ticket: Ticket) -> AsyncGenerator[bytes, None]:
        if ticket.size_bytes >= BULK_BYTES:
            await self._links.reach(holder, "bulk")
        async with aclosing(self.transfers.fetch(holder, ticket)) as segments:
            async for segment in segments:
                yield segment

    async def _route(self, asked: Asked[Principal]) -> admin.Certified:
        await self._links.reach(asked.body)
        if asked.body not in self.view.clusters:
            raise Unreachable(f"{asked.body} is not in the overlay")
        return admin.Certified(self.view.clusters[asked.body].identity.certs)

    async def _dial_back(self, asked: Asked[Nothing]) -> admin.DialledBack:
        reached = await self._links.can_dial(asked.by)
        return admin.DialledBack(self.host.now(), reached)

    def _learnt(self, record: Record) -> None:
        if isinstance(record.body, Introduction):
            return
        if isinstance(record.body, Revocation | Rotation):
            self._distrust([record.origin.org.key])
            return
        cluster = self.view.clusters[record.origin]
        if record.origin == self.me:
            cluster.liveness.answered(0)
        elif isinstance(record.body, Profile):
            self._prober.probe_soon(record.origin)
        self._changed(cluster)

    def _liveness_changed(self, cluster: Cluster) -> None:
        if cluster.liveness.state == "alive":
            self._returns[cluster.principal] += 1
            self._returned.notify(cluster.principal)
        self._changed(cluster)

    def _changed(self, cluster: Cluster) -> None:
        for callback in self.on_change:
            callback(cluster)
