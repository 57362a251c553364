"""Answers `lidc peers`, `lidc apps` and `lidc groups` from this agent's view of the overlay."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from lidc_agent.agent.policies import Policies
from lidc_agent.grouping.bandwidth import divided, pair_rates
from lidc_agent.grouping.hierarchy import WITHIN_MS, hierarchy
from lidc_agent.home.allowances import Allowances
from lidc_agent.home.scheduler.matcher import Matcher
from lidc_agent.home.validation import sizes_of
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.explaining import explain, sentence
from lidc_agent.matching.match import Objection, match
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.superpeer import SuperPeer
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.overview import GROUPS, OVERVIEW, ClusterView, Groups, Link, Overview, Within
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources, roomiest
from lidc_agent.protocol.terms import Allowance
from lidc_agent.rpc.callee import Asked

MOST_LINKS = 10_000
MAX_REFUSAL_CHARS = 300


class Notices(NamedTuple):
    """What the admin should know about this agent. Empty entries are left out."""

    problems: list[str | None]
    warnings: list[str | None]


class Overviews:
    """Serves the overview and groups calls."""

    def __init__(
        self,
        rpc: Rpc,
        view: View,
        super_peer: SuperPeer,
        policies: Policies,
        matcher: Matcher,
        notices: Callable[[], Notices],
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._super_peer = super_peer
        self._policies = policies
        self._matcher = matcher
        self._descriptions = matcher.terms
        self._allowances = Allowances(rpc, matcher.terms)
        self._notices = notices
        rpc.serve(OVERVIEW, self._overview)
        rpc.serve(GROUPS, self._groups)

    async def _overview(self, asked: Asked[Nothing]) -> Overview:
        view = self._view
        near = [cluster for peer, cluster in view.clusters.items() if view.is_near(peer)]
        up, _ = await asyncio.gather(self._super_peer.reported_liveness(), self._descriptions.settle(near))
        allowances = await self._allowances.of(near, asked.by)
        ads: dict[bytes, JobAd] = {}

        def default_job(offer: Offer) -> JobAd:
            if offer.digest not in ads:
                request = Request(offer.name, offer.version)
                [ads[offer.digest]] = self._matcher.ads(asked.by, request, sizes_of(request, offer), ())
            return ads[offer.digest]

        return Overview(
            view.me,
            tuple(
                self._describe(cluster, up.get(tag(peer)), allowances.get(peer), default_job)
                for peer, cluster in view.clusters.items()
            ),
            *(tuple(text[:4000] for text in texts if text) for texts in self._notices()),
        )

    def _describe(
        self,
        cluster: Cluster,
        said_to_be_up: bool | None,
        allowance: Allowance | None,
        default_job: Callable[[Offer], JobAd],
    ) -> ClusterView:
        view = self._view
        peer = cluster.principal
        seen = self._descriptions.of(cluster)
        policy = self._policies()(peer.org)
        shapes = cluster.capacity.shapes if cluster.capacity else ()
        shown = [] if isinstance(seen, str) else [node.size for nodes in seen.alternatives for node in nodes]
        size = max(shown or (shape.size for shape in shapes), key=Resources.amounts, default=Resources())
        free = roomiest(free for shape in shapes for free in shape.free)
        known = None if isinstance(seen, str) else seen
        if not cluster.usable and self._descriptions.has_known(peer):
            known = self._descriptions.last_known(cluster)
        state = cluster.liveness.state
        if said_to_be_up is not None and not view.is_near(peer):
            state = "alive" if said_to_be_up else "dead"
        namesake = f"not the {peer.org.name} that we know" if peer.org in self._policies.conflicts else ""
        return ClusterView(
            peer,
            "left" if view.has_gone(peer) else state,
            cluster.profile.apps,
            view.rtt_ms(cluster),
            size if cluster.capacity else Resources(),
            free.capped(size).capped(allowance.left if allowance else size),
            bool(policy.send),
            policy.accept is not None,
            cluster.barred
            or namesake
            or self._rpc.refusal(peer)
            or ("leaving" if cluster.profile.leaving and not cluster.profile.left else ""),
            view.layout.groups.get(peer),
            estimated=cluster.liveness.rtt_ms is None,
            shut=bool(policy.send and known and known.terms.gate is None),
            nodes=min(sum(shape.nodes for shape in shapes), 2**53),
            protocol=cluster.profile.protocol,
            version=cluster.profile.version,
            features=cluster.profile.features,
            pause=cluster.profile.pause,
            used_quota=allowance.used_quota if allowance else "",
            refusals=self._refusals(cluster, state != "dead", default_job),
            has_told_room=cluster.capacity is not None,
        )

    def _refusals(
        self, cluster: Cluster, is_up: bool, default_job: Callable[[Offer], JobAd]
    ) -> dict[str, str] | None:
        """What `submit --dry-run` would say of each app that the cluster would not run."""
        seen, offers, peer = self._descriptions.of(cluster), cluster.profile.apps, cluster.principal
        if isinstance(seen, str):
            # We fetch the terms of a cluster in another zone only when a job may go there.
            is_unasked = is_up and not (self._view.is_near(peer) or self._view.has_gone(peer))
            return None if is_unasked else {str(offer): seen[:MAX_REFUSAL_CHARS] for offer in offers}
        guards = self._policies()(peer.org).guards
        answers = {str(offer): match(default_job(offer), seen, guards) for offer in offers}
        return {
            app: sentence(explain(answer))[:MAX_REFUSAL_CHARS]
            for app, answer in answers.items()
            if isinstance(answer, Objection)
        }

    async def _groups(self, asked: Asked[Within]) -> Groups:
        view, layout = self._view, self._view.layout
        within_ms, least_mbps = asked.body.ms, asked.body.least_mbps
        positions = {
            tag(peer): view.clusters[peer].position for peer in layout.groups if peer in view.clusters
        }
        rates = pair_rates({key: position.rates_mbps for key, position in positions.items() if position})

        def regroup() -> list[list[list[list[Principal]]]]:
            zones = hierarchy(layout.places, within_ms or WITHIN_MS)
            if least_mbps:
                zones = [
                    [part for group in zone for part in divided(group, rates, least_mbps)] for zone in zones
                ]
            return [
                [[[layout.by_tag[key] for key in site] for site in group] for group in zone] for zone in zones
            ]

        tree = await asyncio.to_thread(regroup) if within_ms or least_mbps else layout.tree
        slowest = sorted(rates.items(), key=lambda item: item[1])[:MOST_LINKS]
        return Groups(
            tuple(tuple(tuple(tuple(map(str, site)) for site in group) for group in zone) for zone in tree),
            tuple(str(head) for head in map(view.super_peer, layout.zones) if head),
            tuple(
                str(peer)
                for peer in layout.by_tag.values()
                if peer not in layout.groups and peer not in layout.aged
            ),
            tuple(Link(str(layout.by_tag[a]), str(layout.by_tag[b]), mbps) for (a, b), mbps in slowest),
        )
