"""A cache of each cluster's terms for our org. They are fetched when first needed, and again when they change."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import cast

from lidc_agent.classad import AbsTime
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Tasks
from lidc_agent.matching.ads import Description, NodeAd
from lidc_agent.matching.data_rules import public_description
from lidc_agent.matching.hours import cluster_time
from lidc_agent.matching.policy import PolicySet
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.codec import Scalar
from lidc_agent.protocol.gossip import Position
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Seen
from lidc_agent.protocol.terms import TERMS, Terms

# How soon a cluster that did not answer is asked again.
AFTER_FAILURE_S = 2.0
FETCHED_AT_ONCE = 32
# We hear no announcement when a cluster in another zone changes its terms, so those expire.
FAR_TERMS_STAND_S = 120.0


def stamp(cluster: Cluster) -> object:
    """A value that changes when the cluster restarts, or changes its apps or terms."""
    return cluster.version, cluster.capacity and (cluster.boot, cluster.capacity.terms)


def seen_by_user(cluster: Principal, node: NodeAd, position: Position | None = None) -> Seen:
    return Seen(cluster, cast("dict[str, Scalar | tuple[Scalar, ...]]", dict(node.ad)), position)


@dataclass
class _Entry:
    # None while a slow fetch is still under way.
    stamp: object
    # Or why the terms could not be had.
    description: Description | str
    at: float

    @property
    def has_failed(self) -> bool:
        return isinstance(self.description, str)


class TermsCache:
    def __init__(self, rpc: Rpc, view: View, policies: Callable[[], PolicySet], host: Host) -> None:
        self.fetched: Signal[Cluster] = Signal()
        self._rpc = rpc
        self._view = view
        self._policies = policies
        self._host = host
        self._tasks = Tasks()
        self._fetching = asyncio.Semaphore(FETCHED_AT_ONCE)
        self._entries: dict[Principal, _Entry] = {}

    async def close(self) -> None:
        await self._tasks.close()

    def of(self, cluster: Cluster) -> Description | str:
        """The cluster as our org sees it now, or why no job can go there."""
        view, peer = self._view, cluster.principal
        rtt_ms, group = view.rtt_ms(cluster), view.layout.groups.get(peer)
        if not self._is_up(cluster) or cluster.version_mismatch:
            return view.has_gone(peer) or self._rpc.refusal(peer) or "it is not answering"
        if cluster.profile.leaving and peer != view.me:
            return "it is leaving the overlay"
        now = cluster_time(self._host.now(), cluster.profile.utc_offset_s)
        if not self._policies()(peer.org).send:
            return Description(peer, Terms(), (), now, rtt_ms)
        if self._is_lacking(cluster):
            return "its terms have not come yet"
        entry = self._entries[peer]
        last = entry.description
        if isinstance(last, Description) and (
            (last.time, last.time.offset_s, last.rtt_ms, last.group) != (now, now.offset_s, rtt_ms, group)
        ):
            entry.description = Description(
                peer, last.terms, cluster.profile.apps, now, rtt_ms, group, cluster.profile.features
            )
        return entry.description

    def public(self, cluster: Cluster) -> Description:
        """The cluster by its public profile alone, as if it took any job."""
        peer = cluster.principal
        rtt_ms, group = self._view.rtt_ms(cluster), self._view.layout.groups.get(peer)
        return public_description(peer, cluster.profile, self._host.now(), rtt_ms, group)

    def last_known(self, cluster: Cluster) -> Description:
        """For a cluster that may be down."""
        entry, public = self._entries.get(cluster.principal), self.public(cluster)
        if entry is None or isinstance(entry.description, str):
            return public
        terms = entry.description.terms
        return Description(
            cluster.principal, terms, (), public.time, public.rtt_ms, public.group, public.features
        )

    def has_known(self, peer: Principal) -> bool:
        """Whether `last_known` has that cluster's terms, and not just its public profile."""
        return peer in self._entries and not self._entries[peer].has_failed

    def is_any_missing(self, peers: Iterable[Principal]) -> bool:
        """Whether one of these clusters is up, and yet has failed to send its terms."""
        clusters = self._view.clusters
        failed = (peer for peer in peers if peer in self._entries and self._entries[peer].has_failed)
        return any(clusters[peer].usable for peer in failed if peer in clusters)

    def is_coming(self, peer: Principal) -> bool:
        """Whether its terms are being fetched, and no earlier fetch has failed."""
        return peer in self._tasks and (peer not in self._entries or self._entries[peer].stamp is None)

    def stale(self, clusters: Iterable[Cluster], now: float) -> list[Cluster]:
        """Those whose terms should be fetched."""
        return [cluster for cluster in clusters if self._is_stale(cluster, now)]

    async def refresh(self, clusters: Iterable[Cluster], extra_wait_s: float = 0) -> None:
        """Fetch stale terms. Wait a moment for them, but not for a cluster that was slow or failed last time."""
        stale = self.stale(clusters, monotonic())
        awaited = []
        for cluster in stale:
            self._tasks.start(self._fetch(cluster), cluster.principal)
            entry = self._entries.get(cluster.principal)
            if not (entry and entry.has_failed):
                awaited.append(cluster.principal)
        await asyncio.gather(*(self._tasks.join(peer, HOLD_S) for peer in awaited))
        for peer in awaited:
            if peer in self._tasks:
                self._entries[peer] = _Entry(None, "it is slow to tell its terms", monotonic())
        if extra_wait_s:
            await asyncio.gather(*(self._tasks.join(cluster.principal, extra_wait_s) for cluster in stale))

    async def settle(self, clusters: Collection[Cluster]) -> None:
        """For a question that is answered once: refresh, and use the rest of the moment for terms that changed."""
        deadline = monotonic() + HOLD_S
        await self.refresh(clusters)
        changed = [cluster for cluster in self.stale(clusters, monotonic()) if self._is_lacking(cluster)]
        for cluster in changed:
            self._tasks.start(self._fetch(cluster), cluster.principal)
        left_s = max(0, deadline - monotonic())
        await asyncio.gather(*(self._tasks.join(cluster.principal, left_s) for cluster in changed))

    def _is_lacking(self, cluster: Cluster) -> bool:
        """Whether we have neither its present terms, nor a reason why not."""
        entry = self._entries.get(cluster.principal)
        return entry is None or entry.stamp not in (None, stamp(cluster))

    def _is_up(self, cluster: Cluster) -> bool:
        return cluster.usable and (cluster.capacity is not None or not self._view.layout.flat)

    def _is_stale(self, cluster: Cluster, now: float) -> bool:
        entry = self._entries.get(cluster.principal)
        if entry and entry.stamp == stamp(cluster):
            stands_s = math.inf if cluster.capacity else FAR_TERMS_STAND_S
            if now - entry.at < (AFTER_FAILURE_S if entry.has_failed else stands_s):
                return False
        return self._is_up(cluster) and bool(self._policies()(cluster.principal.org).send)

    async def _fetch(self, cluster: Cluster) -> None:
        description: Description | str
        asked_at = None
        while asked_at != stamp(cluster):
            asked_at = stamp(cluster)
            try:
                async with self._fetching:
                    terms = await self._rpc.call(cluster.principal, TERMS, Nothing())
                description = Description(cluster.principal, terms, cluster.profile.apps, AbsTime(0), None)
            except LidcError as error:
                description = f"its terms could not be read: {str(error)[:1000]}"
        self._entries[cluster.principal] = _Entry(asked_at, description, monotonic())
        if isinstance(description, Description):
            self.fetched.emit(cluster)
