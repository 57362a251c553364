"""The overlay as this agent tells it to its users: `lidc peers`, `lidc apps` and `lidc groups`."""

import asyncio
from collections.abc import Callable, Iterable

from lidc_agent.agent.policies import Policies
from lidc_agent.grouping.hierarchy import hierarchy
from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.service import Overlay
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.jobs import ClusterView, Groups, Overview, Within
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.callee import Asked


class Overviews:
    def __init__(
        self,
        overlay: Overlay,
        policies: Policies,
        descriptions: TermsCache,
        problems: Callable[[], Iterable[str | None]],
    ) -> None:
        self._overlay = overlay
        self._policies = policies
        self._descriptions = descriptions
        self._problems = problems
        overlay.rpc.serve(jobs.OVERVIEW, self._overview)
        overlay.rpc.serve(jobs.GROUPS, self._groups)

    async def _overview(self, asked: Asked[Nothing]) -> Overview:
        overlay, view = self._overlay, self._overlay.view
        near = [cluster for peer, cluster in view.clusters.items() if view.is_near(peer)]
        up, _ = await asyncio.gather(overlay.super_peer.reported_liveness(), self._descriptions.refresh(near))
        problems = [*self._problems(), *self._policies.problems]
        warnings = [*self._policies.warnings, view.revocations.against(overlay.credential.identity)]
        return Overview(
            overlay.me,
            tuple(self._describe(cluster, up.get(tag(peer))) for peer, cluster in view.clusters.items()),
            *(tuple(text[:4000] for text in texts if text) for texts in (problems, warnings)),
        )

    def _describe(self, cluster: Cluster, said_to_be_up: bool | None) -> ClusterView:
        view, peer, seen = self._overlay.view, cluster.principal, self._descriptions.of(cluster)
        policy, shapes = self._policies()(peer.org), cluster.capacity.shapes if cluster.capacity else ()
        shown = [] if isinstance(seen, str) else [node.size for nodes in seen.alternatives for node in nodes]
        size = max(shown or (shape.size for shape in shapes), key=Resources.amounts, default=Resources())
        free = max(
            (free for shape in shapes for free in shape.free), key=Resources.amounts, default=Resources()
        )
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
            free.capped(size),
            bool(policy.send),
            policy.accept is not None,
            cluster.barred
            or namesake
            or self._overlay.rpc.refusal(peer)
            or ("leaving" if cluster.profile.leaving and not cluster.profile.left else ""),
            view.layout.groups.get(peer),
            estimated=cluster.liveness.rtt_ms is None,
            shut=bool(policy.send) and not isinstance(seen, str) and seen.terms.gate is None,
            nodes=min(sum(shape.nodes for shape in shapes), 2**53),
            protocol=cluster.profile.protocol,
            version=cluster.profile.version,
            features=cluster.profile.features,
        )

    async def _groups(self, asked: Asked[Within]) -> Groups:
        view, layout = self._overlay.view, self._overlay.view.layout
        tree = layout.tree
        if asked.body.ms:
            found = await asyncio.to_thread(hierarchy, layout.places, asked.body.ms)
            tree = [
                [[[layout.by_tag[key] for key in site] for site in group] for group in zone] for zone in found
            ]
        return Groups(
            tuple(tuple(tuple(tuple(map(str, site)) for site in group) for group in zone) for zone in tree),
            tuple(str(head) for head in map(view.super_peer, layout.zones) if head),
            tuple(str(peer) for peer in layout.by_tag.values() if peer not in layout.groups),
        )
