"""Clusters as our org sees them. Their terms are fetched when first needed, and again when they have changed."""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.matching.ads import Description, NodeAd
from lidc_agent.matching.data_rules import public_description
from lidc_agent.matching.hours import minute_of_week
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.codec import Scalar
from lidc_agent.protocol.gossip import Position
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Seen
from lidc_agent.protocol.terms import TERMS, Terms

AFTER_FAILURE_S = 2.0
AT_ONCE = 32
# No announcement tells of a change to the terms of a cluster in another zone.
FAR_TERMS_STAND_S = 120.0


def stamp(cluster: Cluster) -> object:
    """Changes when the cluster restarts, or changes its apps or terms."""
    return cluster.version, cluster.capacity and (cluster.boot, cluster.capacity.terms)


def seen_by_user(cluster: Principal, node: NodeAd, position: Position | None = None) -> Seen:
    return Seen(cluster, cast("dict[str, Scalar | tuple[Scalar, ...]]", dict(node.ad)), position)


@dataclass
class _Known:
    stamp: object
    # Or why there is none.
    seen: Description | str
    at: float


class TermsCache:
    def __init__(self, node: Node, policies: Callable[[], Book]) -> None:
        self.on_fetched: Callable[[Cluster], None] = lambda cluster: None
        self._node = node
        self._policies = policies
        self._tasks = Tasks()
        self._fetching = asyncio.Semaphore(AT_ONCE)
        self._known: dict[Principal, _Known] = {}

    async def close(self) -> None:
        await self._tasks.close()

    def of(self, cluster: Cluster) -> Description | str:
        """Or why there is none."""
        view, peer = self._node.view, cluster.principal
        rtt_ms, group = view.rtt_ms(cluster), view.layout.groups.get(peer)
        if not self._is_up(cluster) or cluster.version_mismatch:
            return view.has_gone(peer) or self._node.rpc.refusal(peer) or "it is not answering"
        if cluster.profile.leaving and peer != view.me:
            return "it is leaving the overlay"
        if not self._policies()(peer.org).send:
            return Description(peer, Terms(), (), 0, rtt_ms)
        known = self._known.get(peer)
        if known is None or known.stamp != stamp(cluster):
            return "its terms have not come yet"
        minute, seen = minute_of_week(self._node.host.now(), cluster.profile.utc_offset_s), known.seen
        if isinstance(seen, Description) and (seen.minute, seen.rtt_ms, seen.group) != (
            minute,
            rtt_ms,
            group,
        ):
            known.seen = Description(
                peer, seen.terms, cluster.profile.apps, minute, rtt_ms, group, cluster.profile.features
            )
        return known.seen

    def public(self, cluster: Cluster) -> Description:
        """By its profile alone, as if it took any job."""
        view, peer = self._node.view, cluster.principal
        rtt_ms, group = view.rtt_ms(cluster), view.layout.groups.get(peer)
        return public_description(peer, cluster.profile, self._node.host.now(), rtt_ms, group)

    def last_known(self, cluster: Cluster) -> Description:
        """For one that need not be up."""
        known, public = self._known.get(cluster.principal), self.public(cluster)
        if known is None or isinstance(known.seen, str):
            return public
        return Description(
            cluster.principal,
            known.seen.terms,
            (),
            public.minute,
            public.rtt_ms,
            public.group,
            public.features,
        )

    def _is_up(self, cluster: Cluster) -> bool:
        return cluster.usable and (cluster.capacity is not None or not self._node.view.layout.flat)

    def is_any_missing(self, peers: Iterable[Principal]) -> bool:
        """Whether one that should have told its terms has failed to."""
        failed = (peer for peer in peers if peer in self._known and isinstance(self._known[peer].seen, str))
        return any(
            self._node.view.clusters[peer].usable for peer in failed if peer in self._node.view.clusters
        )

    def is_coming(self, peer: Principal) -> bool:
        """Whether its terms are being fetched, and have not failed to come before."""
        return peer in self._tasks and (peer not in self._known or self._known[peer].stamp is None)

    def fetch_ahead(self, clusters: list[Cluster]) -> None:
        if clusters:
            self._tasks.start(self.refresh(clusters))

    async def refresh(self, clusters: Iterable[Cluster]) -> None:
        """Waits a moment for answers, but never twice for one slow cluster."""
        begun = []
        for cluster in clusters:
            peer, known = cluster.principal, self._known.get(cluster.principal)
            current = known is not None and known.stamp == stamp(cluster)
            failed = known is not None and isinstance(known.seen, str)
            stands_s = AFTER_FAILURE_S if failed else math.inf if cluster.capacity else FAR_TERMS_STAND_S
            if known and current and monotonic() - known.at < stands_s:
                continue
            if self._is_up(cluster) and self._policies()(peer.org).send:
                self._tasks.start(self._fetch(cluster), peer)
                begun += [] if failed else [peer]
        if begun:
            await asyncio.gather(*(self._tasks.join(peer, HOLD_S) for peer in begun))
        for peer in (peer for peer in begun if peer in self._tasks):
            self._known[peer] = _Known(None, "it is slow to tell its terms", monotonic())

    async def wait_for(self, cluster: Cluster, timeout_s: float) -> None:
        """For one that has reserved, and so is up however long it takes to dial."""
        await self.refresh([cluster])
        await self._tasks.join(cluster.principal, timeout_s)

    async def _fetch(self, cluster: Cluster) -> None:
        seen: Description | str
        asked_at = None
        while asked_at != stamp(cluster):
            asked_at = stamp(cluster)
            try:
                async with self._fetching:
                    terms = await self._node.rpc.call(cluster.principal, TERMS, Nothing())
                seen = Description(cluster.principal, terms, cluster.profile.apps, -1, None)
            except LidcError as error:
                seen = f"its terms could not be read: {str(error)[:1000]}"
        self._known[cluster.principal] = _Known(asked_at, seen, monotonic())
        if isinstance(seen, Description):
            self.on_fetched(cluster)
