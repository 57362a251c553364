"""One agent's part in the overlay, as the home and the runner use it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from lidc_agent.errors import Unreachable
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Network
from lidc_agent.overlay.admission import Admission
from lidc_agent.overlay.announcer import Announcer
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.listener import Listener
from lidc_agent.overlay.prober import Prober
from lidc_agent.overlay.records import Record
from lidc_agent.overlay.renewal import Renewal
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.rtt_sampler import RttSampler
from lidc_agent.overlay.store import RecordStore
from lidc_agent.overlay.superpeer import SuperPeer
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol import admin
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.gossip import (
    Absence,
    Capacity,
    Extension,
    Introduction,
    Position,
    Profile,
    Revocation,
    Rotation,
    Succession,
)
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc.callee import Asked, Callee
from lidc_agent.rpc.caller import Caller
from lidc_agent.rpc.transfers import Transfers
from lidc_agent.trust.invitations import Invitations
from lidc_agent.trust.keystore import Keystore

FAREWELL_S = 2.0
# A large overlay's layout is worked out at multiples of this by the clock, so that agents change over together.
LAYOUT_EVERY_S = 5.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 15.0


class Node:
    def __init__(self, keystore: Keystore, database: Database, network: Network, host: Host) -> None:
        self.me = keystore.identity("agent").principal
        self.audit = Audit(database, host)
        self._keystore = keystore
        self._tasks = Tasks()
        self.host = host
        self._distrusted: set[str] = set()
        self.invitations = invitations = Invitations(database, host)
        self.view = View(self.me, host, invitations.issued)
        self._store = RecordStore(database, host)
        # Before anything is served or signed, so that what was revoked stays so.
        self._stored = self._store.load(self.view, host.now())
        self.renewal = Renewal(keystore, self.view, invitations, self.audit, host)
        self.renewal.renew_here()
        self.credential = me = keystore.credential("agent")
        self.endpoint = Endpoint(host, self.me.prefix)
        self.transfers = Transfers(self.endpoint, self.me, host)
        self.callee = Callee(self.endpoint, self.transfers, me, self.view.keyring, host)
        self._caller = Caller(self.endpoint, self.transfers, me, host)
        self._links = Links(self.endpoint, network, self.view, me, host)
        self._gossip = Gossip(self.view, self._store, self._links, self._caller, self.callee, me, host)
        self._prober = Prober(self.view, self._links, self._gossip, self._caller, self.callee, self.me, host)
        self.rpc = Rpc(self.view, self._links, self._prober, self._caller, self.callee, self.transfers, host)
        self.super_peer = SuperPeer(self.view, self.rpc.call, self.callee, self.me)
        self._rtt_sampler = RttSampler(self.view, self._links, self._gossip, self._prober, self.me, host)
        self._laid_out: object = None
        self._head: Principal | None = None
        admission = Admission(self.view, self._gossip, me, keystore, invitations, self.audit, host)
        self.listener = Listener(
            self.endpoint, self.view, self._links, self._gossip, me, admission, self.audit, host
        )
        self.announcer = Announcer(self._gossip, self.view, self._store)
        self._links.on_change = self._prober.probe_soon
        self._gossip.on_news = self._learnt
        self._gossip.on_silence = self._prober.probe_soon
        self._prober.on_change = self._liveness_changed
        self.callee.check_caller = lambda caller: self.view.check_not_blocked(caller.org)
        self.callee.on_refusal = self.audit.refusal
        self.renewal.serve(self.callee, lambda peer, held: self.rpc.call(peer, admin.RENEW_FOR, held))
        self.callee.serve(admin.ROUTE, self._route)
        self.callee.serve(admin.DIAL_BACK, self._dial_back)

    @property
    def has_left(self) -> bool:
        return self._gossip.left

    async def lay_out(self) -> None:
        self._laid_out = self.view.summary.everyone
        self.view.set_layout(await asyncio.to_thread(self.view.next_layout()))

    def start(self, profile: Profile) -> None:
        stored, self._stored = self._stored, []
        for part in (self._links, self._prober, self.super_peer):
            part.start()
        if self.me in self.view.clusters:
            self.view.clusters[self.me].liveness.answered(monotonic(), 0)
        # Our admin may have declared something while we were down. The rest, peers have or will fetch.
        ours = (
            r for r in stored if r.origin.org == self.me.org and not isinstance(r.body, Profile | Position)
        )
        self._gossip.spread(stored if self.view.layout.flat else list(ours))
        self.announce(profile)
        self._follow_super_peer()
        self._tasks.start(self._rtt_sampler.run())
        self._tasks.start(self.renewal.keep_renewing(self._take_certificate))

    async def close(self) -> None:
        for part in (
            self._tasks,
            self.rpc,
            self.super_peer,
            self._prober,
            self._gossip,
            self._links,
            self.endpoint,
        ):
            await part.close()
        self.audit.flush()

    def restore(self) -> None:
        self._gossip.restore()
        self.announce(self.profile)

    def learn(self, wires: Sequence[bytes]) -> None:
        """Records that came with a call. They are on disk when this returns."""
        self.announcer.learn(wires)

    def block(self, keys: frozenset[str]) -> None:
        if changed := keys ^ self.view.blocked:
            self.view.block(keys)
            self._distrust(changed)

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
                elif self.view.layout.flat:
                    self._prober.probe_soon(peer)
                self._changed(cluster)
        self.listener.expel()
        self.view.trust_changed.emit(keys)

    def _take_certificate(self) -> None:
        if (held := self._keystore.identity("agent")).certs != self.credential.identity.certs:
            self.credential.identity = held
            self._gossip.announce_again()

    def announce(self, body: Profile | Capacity) -> None:
        self.announcer.announce(body)

    @property
    def profile(self) -> Profile:
        return self.announcer.profile

    async def leave(self) -> None:
        """Say goodbye, and forget the overlay. Our own users and jobs are not affected."""
        self._gossip.left = True
        self.announce(self.profile)
        await self._gossip.flush(FAREWELL_S)
        ours = (r for r in self.view.records.values() if r.origin.org == self.me.org)
        kept = [record for record in ours if isinstance(record.body, Revocation | Rotation | Succession)]
        self._store.set_left(True, kept)
        self.view.forget()
        self.view.accept_all((record.wire for record in kept), self.host.now())
        self._links.drop()
        self._gossip.announce_again()
        self.announce(self.profile)

    def need(self, peers: Callable[[], Iterable[Principal]]) -> None:
        """These are watched, so that their silence is known first hand."""
        self._prober.needed = peers

    def backoff(self, peer: Principal) -> Callable[[], Awaitable[None]]:
        """Pauses that grow, for a call that must be repeated. One is cut short when the peer comes back."""
        pause_s = FIRST_PAUSE_S

        async def pause() -> None:
            nonlocal pause_s
            returns = self.rpc._returns[peer]
            await self.rpc._returned.until(lambda: self.rpc._returns[peer] != returns, pause_s, peer)
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

        return pause

    async def _route(self, asked: Asked[Principal]) -> admin.Certified:
        await self._links.reach(asked.body)
        if asked.body not in self.view.clusters:
            raise Unreachable(f"{asked.body} is not in the overlay")
        return admin.Certified(self.view.clusters[asked.body].identity.certs)

    async def _dial_back(self, asked: Asked[Nothing]) -> admin.DialledBack:
        reached = await self._links.can_dial(asked.by)
        return admin.DialledBack(self.host.now(), reached)

    def _learnt(self, record: Record) -> None:
        body = record.body
        if isinstance(body, Extension):
            return
        if not isinstance(body, Capacity | Absence | Introduction):
            self._tasks.start(self._follow_layout(), "layout")
        if isinstance(body, Revocation | Rotation | Succession):
            self._distrust([record.origin.org.key])
        if isinstance(body, Revocation | Rotation | Succession | Introduction | Position):
            return
        cluster = self.view.subject_of(record)
        if cluster.principal == self.me:
            cluster.liveness.answered(monotonic(), 0)
        elif not isinstance(body, Profile):
            self._prober.heard(cluster, alive=not self.view.is_absent(cluster.principal))
        elif self.view.layout.flat or cluster.liveness.state == "dead":
            self._prober.probe_soon(cluster.principal)
        self._changed(cluster)

    async def _follow_layout(self) -> None:
        view = self.view
        while self._laid_out != view.summary.everyone:
            await asyncio.sleep(
                0.05 if view.layout.flat else LAYOUT_EVERY_S - self.host.now() % LAYOUT_EVERY_S
            )
            before = view.layout.zone_of(self.me).name
            await self.lay_out()
            self._prober.review()
            if view.layout.zone_of(self.me).name != before:
                self._gossip.announce_again(Capacity)
            self._follow_super_peer()

    def _follow_super_peer(self) -> None:
        """A new one may have news that its predecessor never passed on."""
        head, before = self.view.super_peer(self.view.layout.zone_of(self.me)), self._head
        self._head = head
        if head and head not in (before, self.me):
            self._gossip.sync_with(self.view.clusters[head].identity)

    def _liveness_changed(self, cluster: Cluster) -> None:
        if cluster.liveness.state == "alive":
            self.rpc.peer_returned(cluster.principal)
        self._follow_super_peer()
        self._changed(cluster)

    def _changed(self, cluster: Cluster) -> None:
        self.view.cluster_changed.emit(cluster)
