"""Assembles this agent's part in the overlay, and starts and stops it. Other packages are given only its parts."""

from collections.abc import Callable, Iterable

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
from lidc_agent.overlay.layout_updates import LayoutUpdates
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.listener import Listener
from lidc_agent.overlay.prober import Prober
from lidc_agent.overlay.records import Record
from lidc_agent.overlay.renewal import Renewal, RenewalService
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.rtt_sampler import RttSampler
from lidc_agent.overlay.store import RecordStore
from lidc_agent.overlay.superpeer import SuperPeer
from lidc_agent.overlay.trust_updates import TrustUpdates
from lidc_agent.overlay.view import View
from lidc_agent.protocol import admin
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.gossip import (
    Absence,
    Capacity,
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
from lidc_agent.trust.replay import Replays

FAREWELL_S = 2.0


class Overlay:
    def __init__(
        self,
        keystore: Keystore,
        database: Database,
        network: Network,
        host: Host,
        needed: Callable[[], Iterable[Principal]],
    ) -> None:
        """`needed` gives the peers whose liveness this agent must watch for itself."""
        self.me = keystore.identity("agent").principal
        self.host = host
        self.audit = audit = Audit(database, host)
        self.invitations = invitations = Invitations(database, host)
        self.view = view = View(self.me, host, invitations.issued)
        self._keystore = keystore
        self._tasks = Tasks()

        # Load the stored records before anything is served or signed, so that what was revoked stays revoked.
        self._store = RecordStore(database, host)
        self._stored = self._store.load(view, host.now())
        self.renewal = Renewal(keystore, view, invitations, audit, host)
        self.renewal.renew_here()
        self.credential = me = keystore.credential("agent")

        self.endpoint = endpoint = Endpoint(host, self.me.prefix)
        transfers = Transfers(endpoint, self.me, host)
        replays = Replays(restored_at=database.counter("restored at") / 1000)
        callee = Callee(endpoint, transfers, me, view, replays, audit, host)
        caller = Caller(endpoint, transfers, me, host)
        self._links = links = Links(endpoint, network, view, me, host)
        self._gossip = gossip = Gossip(view, self._store, links, caller, callee, me, host)
        self._prober = prober = Prober(view, links, gossip, caller, callee, host, needed)
        self.rpc = Rpc(view, links, prober, caller, callee, transfers, host)
        self.announcer = Announcer(gossip, view, self._store)
        self.super_peer = SuperPeer(view, self.rpc)
        self._rtt_sampler = RttSampler(view, links, gossip, prober, self.rpc.rate_meter, host)
        self._renewal_service = RenewalService(self.renewal, self.rpc, view)
        admission = Admission(view, gossip, me, keystore, invitations, audit, host)
        self.listener = Listener(endpoint, view, links, gossip, me, admission, audit, host)
        self._layout_updates = LayoutUpdates(view, gossip, prober, host)
        self._trust_updates = TrustUpdates(view, gossip, links, prober, self.listener)

        gossip.learnt.connect(self._learnt)
        prober.liveness_changed.connect(view.cluster_changed.emit)
        self.rpc.serve(admin.ROUTE, self._route)
        self.rpc.serve(admin.DIAL_BACK, self._dial_back)

    async def lay_out(self) -> None:
        await self._layout_updates.compute()

    def start(self, profile: Profile) -> None:
        stored, self._stored = self._stored, []
        for part in (self._links, self._prober, self.super_peer):
            part.start()
        if self.me in self.view.clusters:
            self.view.clusters[self.me].liveness.answered(monotonic(), 0)
        # Our admin may have signed a revocation while we were down. Peers have the other records, or will fetch them.
        ours = (
            r for r in stored if r.origin.org == self.me.org and not isinstance(r.body, Profile | Position)
        )
        self._gossip.spread(stored if self.view.layout.flat else list(ours))
        self.announcer.announce(profile)
        self._layout_updates.follow_super_peer()
        self._tasks.start(self._rtt_sampler.run())
        self._tasks.start(self._renewal_service.run(self._take_certificate))

    async def close(self) -> None:
        for part in (
            self._tasks,
            self._layout_updates,
            self._trust_updates,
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
        self.announcer.announce(self.announcer.profile)

    def block(self, keys: frozenset[str]) -> None:
        self._trust_updates.block(keys)

    def review_trust(self) -> None:
        """Apply the blocks to jobs that were resumed after a start."""
        self._trust_updates.review(self.view.blocked)

    def _take_certificate(self) -> None:
        if (held := self._keystore.identity("agent")).certs != self.credential.identity.certs:
            self.credential.identity = held
            self._gossip.announce_again()

    async def leave(self) -> None:
        """Say goodbye, and forget the overlay. Our own users and jobs are not affected."""
        self._gossip.left = True
        self.announcer.announce(self.announcer.profile)
        await self._gossip.flush(FAREWELL_S)
        ours = (r for r in self.view.records.values() if r.origin.org == self.me.org)
        kept = [record for record in ours if isinstance(record.body, Revocation | Rotation | Succession)]
        self._store.set_left(True, kept)
        self.view.forget()
        self.view.accept_all((record.wire for record in kept), self.host.now())
        self._links.drop()
        self._gossip.announce_again()
        self.announcer.announce(self.announcer.profile)

    async def _route(self, asked: Asked[Principal]) -> admin.Certified:
        await self._links.reach(asked.body)
        if asked.body not in self.view.clusters:
            raise Unreachable(f"{asked.body} is not in the overlay")
        return admin.Certified(self.view.clusters[asked.body].identity.certs)

    async def _dial_back(self, asked: Asked[Nothing]) -> admin.DialledBack:
        reached = await self._links.can_dial(asked.by)
        return admin.DialledBack(self.host.now(), reached)

    def _learnt(self, record: Record) -> None:
        """An announcement shows that its cluster is alive, and a report of absence that it is not."""
        body = record.body
        if not isinstance(body, Profile | Capacity | Absence):
            return
        cluster = self.view.subject_of(record)
        if cluster.principal == self.me:
            cluster.liveness.answered(monotonic(), 0)
        elif not isinstance(body, Profile):
            self._prober.heard(cluster, alive=not self.view.is_absent(cluster.principal))
        elif self.view.layout.flat or cluster.liveness.state == "dead":
            self._prober.probe_soon(cluster.principal)
        self.view.cluster_changed.emit(cluster)
