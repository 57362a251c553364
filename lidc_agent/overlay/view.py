"""This agent's view of the overlay: the newest valid record of each kind, and what follows from them.

A member is our own org, or an org that a member has introduced. Only members' records are kept.
"""

import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import xor

from lidc_agent.errors import LidcError
from lidc_agent.grouping.survey import Place, estimate
from lidc_agent.host.clock import Host
from lidc_agent.host.signal import Signal
from lidc_agent.net import name as names
from lidc_agent.overlay.layout import Layout, Zone, tag
from lidc_agent.overlay.liveness import Liveness
from lidc_agent.overlay.records import AGENT_PREFIX, Record, key_of
from lidc_agent.overlay.successions import Successions
from lidc_agent.protocol.gossip import (
    BUCKETS,
    MAX_EXTENSIONS_PER_CLUSTER,
    Absence,
    Capacity,
    Extension,
    Introduction,
    Position,
    Probed,
    Profile,
    Revocation,
    Rotation,
    Succession,
    Version,
)
from lidc_agent.protocol.identity import Chain, Org, Principal
from lidc_agent.protocol.request import home_tag
from lidc_agent.protocol.versions import PROTOCOL_VERSION, upgrade_advice
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keyring import Keyring
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.revocations import Revocations

log = logging.getLogger(__name__)

MAX_MEMBERS = 4096
MAX_INTRODUCED_PER_ORG = 1024
MAX_CLUSTERS_PER_ORG = 256
MAX_REVOKED_PER_ORG = 10_000
# A cluster that has announced nothing for this long has no part in the layout until it is back.
AGES_OUT_AFTER_S = 7 * 86400


@dataclass(eq=False, slots=True)
class Cluster:
    identity: Identity
    profile: Profile
    version: Version
    liveness: Liveness = field(default_factory=Liveness)
    # Only of a cluster in our own zone, with the number of its start.
    capacity: Capacity | None = None
    boot: int = 0
    position: Position | None = None
    # The keys of its extension records.
    extensions: set[bytes] = field(default_factory=set)
    # Why we do not use it: it is revoked or retired, or its org is blocked.
    barred: str = ""

    @property
    def principal(self) -> Principal:
        return self.identity.principal

    @property
    def usable(self) -> bool:
        return not (self.profile.left or self.barred) and self.liveness.state != "dead"

    @property
    def version_mismatch(self) -> str:
        """Who must upgrade, if it does not answer and its last profile was of another protocol."""
        if self.profile.protocol == PROTOCOL_VERSION or self.liveness.state == "alive":
            return ""
        return upgrade_advice("by its last announcement, it", self.profile.protocol)

    @property
    def place(self) -> Place | None:
        return Place(self.position.landmarks, self.position.others) if self.position else None


def _last_announced(cluster: Cluster) -> float:
    """A cluster that has no dated position, such as one that died under 0.1.0, counts from when it was certified."""
    return (cluster.position and cluster.position.announced_at) or cluster.identity.not_before


class View:
    def __init__(
        self, me: Principal, host: Host, issued: Callable[[names.Name], Chain] = lambda name: ()
    ) -> None:
        self.me, self.org = me, me.org
        self._host = host
        self._issued = issued
        self.keyring = Keyring(
            lambda org: org in self.members, self._certs_of, lambda who: self.revocations.against(who)
        )
        # Keys of orgs. Their records are still kept and passed on: others may be members through them.
        self.blocked: frozenset[str] = frozenset()
        self.profiles_taken = 0
        # A cluster's announcements or liveness have changed.
        self.cluster_changed: Signal[Cluster] = Signal()
        # Someone has been revoked, blocked, retired or restored. It carries the keys of their orgs.
        self.trust_changed: Signal[set[str]] = Signal()
        self.forget()

    def forget(self) -> None:
        # Each member, with the orgs that introduced it.
        self.members: dict[Org, list[Org]] = {self.org: []}
        self.clusters: dict[Principal, Cluster] = {}
        # In the order first learnt, so every record comes after those that it needs.
        self.records: dict[bytes, Record] = {}
        self.buckets = [0] * BUCKETS
        self.layout = Layout([])
        # By zone: the super-peer that it last said it has.
        self.acting: dict[str, Principal] = {}
        self.revocations = Revocations()
        self.successions = Successions()
        self._routes: dict[str, dict[Principal, Cluster]] = {}
        self._by_prefix: dict[names.Name, Cluster] = {}
        self._introduced: Counter[Org] = Counter()
        self._cluster_count: Counter[Org] = Counter()
        self._revoked: Counter[Org] = Counter()

    @property
    def summary(self) -> Probed:
        return Probed(reduce(xor, self.buckets[:-1]), self.buckets[-1])

    def offering(self, app: str) -> list[Cluster]:
        """The next hops of /ndn/k8s/compute/app=<app>, dead ones included."""
        return [cluster for cluster in self._routes.get(app.lower(), {}).values() if not cluster.barred]

    def is_usable(self, peer: Principal) -> bool:
        return peer in self.clusters and self.clusters[peer].usable

    def is_near(self, peer: Principal) -> bool:
        """Whether it is in our zone, so that we receive its capacity announcements."""
        return self.layout.flat or self.layout.zone_of(peer) is self.layout.zone_of(self.me)

    def super_peer(self, zone: Zone) -> Principal | None:
        if self.layout.flat:
            return None
        acting = self.acting.get(zone.name)
        told = acting in zone.heads and zone is not self.layout.zone_of(self.me)
        return next(filter(self.is_usable, zone.heads[zone.heads.index(acting) if told else 0 :]), None)

    def rtt_ms(self, cluster: Cluster) -> float | None:
        """As measured from here, or else as the two positions suggest."""
        if (measured := cluster.liveness.rtt_ms) is not None or self.me not in self.clusters:
            return measured
        mine, its = self.clusters[self.me].place, cluster.place
        return estimate((tag(self.me), tag(cluster.principal)), mine, its) if mine and its else None

    def next_layout(self) -> Callable[[], Layout]:
        """Return a function that computes the layout and may run in a thread.

        Clusters that only we have blocked are included, so that all agents get the same layout.
        """
        present = [
            c
            for c in self.clusters.values()
            if not (c.profile.left or self.revocations.against(c.identity))
            if not self.successions.retirement(c.principal)
        ]
        stamps = {cluster: _last_announced(cluster) for cluster in present}
        # By the records and not by our clock, so that all agents agree. The newest may be from a clock that is wrong.
        latest = min(heapq.nlargest(2, stamps.values()), default=0)
        since = min(latest, self._host.now()) - AGES_OUT_AFTER_S
        aged = tuple(cluster.principal for cluster in present if stamps[cluster] < since)

        def work() -> Layout:
            current = [cluster for cluster in present if stamps[cluster] >= since]
            return Layout([(c.principal, bool(c.profile.addresses), c.place) for c in current], aged)

        return partial(self._host.once, ("layout", self.summary.everyone, frozenset(aged)), work)

    def set_layout(self, layout: Layout) -> None:
        self.layout = layout
        for record in [record for record in self.records.values() if record.bucket == BUCKETS - 1]:
            cluster = self._by_prefix[record.prefix]
            if not self.is_near(cluster.principal):
                self._drop(record.key)
                cluster.capacity = None
                if cluster.liveness.state == "alive" and cluster.liveness.answered_at is None:
                    cluster.liveness = Liveness()

    def subject_of(self, record: Record) -> Cluster:
        """The cluster that an announcement or an absence is about."""
        return self._by_prefix[record.prefix]

    def is_absent(self, peer: Principal) -> bool:
        absence, capacity = (self.records.get(key_of(peer, kind)) for kind in (Absence, Capacity))
        return bool(absence and capacity and absence.version >= capacity.version)

    def has_barred(self, peer: Principal) -> str:
        return self.clusters[peer].barred if peer in self.clusters else self.successions.retirement(peer)

    def has_gone(self, peer: Principal) -> str:
        """Why it is gone for good, if it is."""
        left = peer in self.clusters and self.clusters[peer].profile.left
        return self.has_barred(peer) or ("it left the overlay" if left else "")

    def check_not_blocked(self, org: Org) -> None:
        if org.key in self.blocked:
            raise Untrusted(f"the admin of {self.org.name} has blocked {org.name}")

    def block(self, keys: frozenset[str]) -> None:
        self.blocked = keys
        for cluster in self.clusters.values():
            self._judge(cluster)

    def home_of(self, job_id: str, org: Org) -> Cluster | None:
        """A job's home is always of its owner's org, so no other org can claim its tag."""
        if first := self.successions.home_of(job_id, org):
            return self.clusters.get(self.successions.granter(first))
        wanted = job_id.partition("-")[0]
        return next((c for p, c in self.clusters.items() if p.org == org and home_tag(p) == wanted), None)

    def path_from(self, org: Org) -> list[bytes]:
        """The fewest introductions that lead from an org to ours, in that order; none if there is no way."""
        introductions: defaultdict[Org, list[Record]] = defaultdict(list)
        for record in self.records.values():
            if isinstance(record.body, Introduction):
                introductions[record.body.org].append(record)
        paths: dict[Org, list[bytes]] = {self.org: []}
        reached = [self.org]
        for guest in reached:
            for record in introductions[guest]:
                if record.origin.org not in paths:
                    paths[record.origin.org] = [record.wire, *paths[guest]]
                    reached.append(record.origin.org)
        return paths.get(org, [])

    def standing_of(self, org: Org) -> str:
        """How an org came to be a member, for an admin to judge its key by."""
        found = [
            (r.origin.org.name, r.body) for r in self.records.values() if isinstance(r.body, Introduction)
        ]
        inviters = [by for by, body in found if body.org == org and not body.in_return]
        guests = [by for by, body in found if body.org == org and body.in_return]
        return f"introduced by {', '.join(inviters)}" if inviters else f"the inviter of {', '.join(guests)}"

    def accept_all(self, wires: Iterable[bytes], now: float) -> list[Record]:
        """Return the records that were news. One that is not valid is dropped alone."""
        news = []
        for wire in wires:
            try:
                news.append(self.accept(wire, now))
            except LidcError as error:
                log.debug("dropped a record: %s", error)
        return [record for record in news if record]

    def accept(self, wire: bytes, now: float) -> Record | None:
        """Take a record in. Returns None for one that is not news, and raises for one that is not valid."""
        record = self._host.once(wire, partial(Record, wire))
        return record if self._take(record, now) else None

    def _take(self, record: Record, now: float) -> bool:
        held, body = self.records.get(record.key), record.body
        if held and held.version >= record.version:
            return False
        if isinstance(body, Capacity | Position | Absence | Extension):
            cluster = self._by_prefix.get(record.prefix)
            if cluster is None:
                raise Untrusted("a record is about a cluster that has announced no profile")
            if not (isinstance(body, Position | Extension) or self.is_near(cluster.principal)):
                return False
        at = body.issued_at if isinstance(body, Introduction | Succession) else now
        signer = record.verify(self.keyring, at)
        match body:
            case Introduction():
                self._introduce(signer.principal.org, body.org)
            case Revocation() | Rotation():
                self._declare(signer, body, held is None, now)
                # Move it to the end. Records that its subject signed earlier must be replayed before it.
                self._drop(record.key)
            case Succession():
                self.successions.add(record, body)
                for cluster in (c for peer, c in self.clusters.items() if peer.org == signer.principal.org):
                    self._judge(cluster)
            case Profile():
                self._set_profile(signer, body, record)
            case Position():
                self.subject_of(record).position = body
            case Capacity():
                cluster = self.subject_of(record)
                cluster.capacity, cluster.boot = body, record.version[0]
            case Extension():
                self._add_extension(self.subject_of(record), record.key)
            case Absence() if record.inner:
                self._take(record.inner, now)
        if replaced := self.records.get(record.key):
            self.buckets[record.bucket] ^= replaced.mark
        self.buckets[record.bucket] ^= record.mark
        self.records[record.key] = record
        return True

    def _drop(self, key: bytes) -> None:
        if record := self.records.pop(key, None):
            self.buckets[record.bucket] ^= record.mark

    def _introduce(self, by: Org, org: Org) -> None:
        if self._introduced[by] >= MAX_INTRODUCED_PER_ORG:
            raise LidcError(f"{by.name} has introduced {MAX_INTRODUCED_PER_ORG:,} orgs, which is the limit")
        if org not in self.members and len(self.members) >= MAX_MEMBERS:
            raise LidcError(f"the overlay has {MAX_MEMBERS:,} members, which is the limit")
        self._introduced[by] += 1
        self.members.setdefault(org, []).append(by)

    def _add_extension(self, cluster: Cluster, key: bytes) -> None:
        """The signer's own view refuses it too, so it is never sent, and all agents hold the same ones."""
        if key not in cluster.extensions and len(cluster.extensions) >= MAX_EXTENSIONS_PER_CLUSTER:
            raise LidcError(
                f"{cluster.principal} has {MAX_EXTENSIONS_PER_CLUSTER} extension records, which is the limit"
            )
        cluster.extensions.add(key)

    def _declare(self, signer: Identity, body: Revocation | Rotation, first: bool, now: float) -> None:
        org = signer.principal.org
        if isinstance(body, Rotation):
            self.revocations.rotate(signer, body.kept)
        elif body.through > now:
            raise Untrusted("a revocation cannot cover certificates that are issued in the future")
        elif first and self._revoked[org] >= MAX_REVOKED_PER_ORG:
            raise LidcError(f"{org.name} has revoked {MAX_REVOKED_PER_ORG:,} names, which is the limit")
        else:
            self._revoked[org] += first
            self.revocations.add(org, body)
        for cluster in (c for peer, c in self.clusters.items() if peer.org == org):
            self._judge(cluster)

    def _judge(self, cluster: Cluster) -> None:
        """Work out whether it is barred. A revoked cluster's records are dropped, so that its name can be reused."""
        revoked, peer = self.revocations.against(cluster.identity), cluster.principal
        blocked = "our admin has blocked its org" if peer.org.key in self.blocked else ""
        cluster.barred = revoked or blocked or self.successions.retirement(peer)
        for kind in (Profile, Position, Capacity, Absence) if revoked else ():
            self._drop(key_of(peer, kind))
        while revoked and cluster.extensions:
            self._drop(cluster.extensions.pop())

    def _set_profile(self, signer: Identity, profile: Profile, record: Record) -> None:
        principal = signer.principal
        cluster = self.clusters.get(principal)
        if cluster is None:
            if self._cluster_count[principal.org] >= MAX_CLUSTERS_PER_ORG:
                raise LidcError(
                    f"{principal.org.name} has {MAX_CLUSTERS_PER_ORG} clusters, which is the limit"
                )
            self._cluster_count[principal.org] += 1
            cluster = self.clusters[principal] = self._by_prefix[record.prefix] = Cluster(
                signer, profile, record.version
            )
        for app in {offer.name.lower() for offer in cluster.profile.apps} & self._routes.keys():
            self._routes[app].pop(principal, None)
            if not self._routes[app]:
                del self._routes[app]
        cluster.identity, cluster.profile, cluster.version = signer, profile, record.version
        self.profiles_taken += 1
        self._judge(cluster)
        for offer in () if profile.left else profile.apps:
            self._routes.setdefault(offer.name.lower(), {})[principal] = cluster

    def _certs_of(self, key_name: names.Name) -> Chain:
        cluster = self._by_prefix.get(key_name[:AGENT_PREFIX])
        return (
            cluster.identity.certs
            if cluster and cluster.identity.key_name == key_name
            else self._issued(key_name)
        )
