"""Where a line looks for room. In a small overlay: everywhere at once.

In a large one: first at the clusters of our zone that have room; then, through our super-peer, in the other zones; and
meanwhile at ever more clusters directly, so that a super-peer which is down or lies only costs time.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from lidc_agent.errors import LidcError
from lidc_agent.home.scheduler.demands import open_reservation, sign_demand
from lidc_agent.home.scheduler.queue import Queue
from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.match import Objection
from lidc_agent.matching.policy import Book
from lidc_agent.matching.preference import Candidate
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Refer, Reservation

NEAR, FETCHED_AHEAD = 3, 2
REFER_AGAIN_S, WIDEN_EVERY_S = 10.0, 1.0


class Search:
    def __init__(self, node: Node, descriptions: TermsCache, policies: Callable[[], Book]) -> None:
        self._node = node
        self._descriptions = descriptions
        self._policies = policies

    def clusters(self, line: Queue, holders: Sequence[Principal] = ()) -> list[Cluster]:
        """`holders` have the job's data, and so are worth a look wherever they are."""
        view = self._node.view
        if view.layout.flat or line.ads[0].request.gang:
            return view.offering(line.ads[0].app)
        line.shortlist.update(line.ads[0], self._node, self._descriptions, self._policies)
        met = (
            view.clusters.get(peer)
            for peer, _ in (*line.refusals, *line.verdicts, *filter(None, [line.called_to]))
        )
        holding = (cluster for cluster, _ in line.shortlist.likely if cluster.principal in holders)
        found = (*filter(None, met), *islice(holding if holders else (), NEAR))
        return list(dict.fromkeys([*found, *self._with_room(line), *line.shortlist.asked]))

    def goes_on(self, line: Queue, candidates: list[Candidate]) -> bool:
        """Whether there are clusters that it should judge before it asks any."""
        unjudged = any((cluster.principal, 0) not in line.fits for cluster in self._with_room(line))
        return unjudged and not any(candidate.free for candidate in candidates)

    async def refer(
        self, line: Queue, candidates: list[Candidate]
    ) -> tuple[int, Principal, Reservation] | None:
        """To the far clusters that the job would rather have than any of ours with room."""
        node, view = self._node, self._node.view
        head = view.super_peer(view.layout.zone_of(node.me))
        if head is None or line.called_to or monotonic() - line.referred_at < REFER_AGAIN_S:
            return None
        least = max((candidate.rank for candidate in candidates if candidate.free), default=-math.inf)
        far = [
            cluster
            for cluster, rank in line.shortlist.likely
            if rank > least and cluster.usable and not view.is_near(cluster.principal)
            if cluster.principal not in line.misled_by
            if not all(
                isinstance(line.verdicts.get((cluster.principal, n)), Objection)
                for n in range(len(line.sizes))
            )
        ]
        self._descriptions.fetch_ahead(far[:FETCHED_AHEAD])
        with suppress(LidcError):
            for start in range(0, len(far), placement.MAX_AMONG):
                among = tuple(tag(cluster.principal) for cluster in far[start : start + placement.MAX_AMONG])
                for option in range(len(line.sizes)):
                    demand, wire = sign_demand(node, line, option)
                    answer = await node.rpc.call(
                        head, placement.REFER, Refer(wire, among, True), (), placement.REFER_S
                    )
                    if answer.reservation:
                        runner, reservation = open_reservation(node, answer.reservation, demand)
                        if tag(runner) in among:
                            return option, runner, reservation
        line.referred_at = monotonic() if far else line.referred_at
        return None

    def widen(self, line: Queue) -> float:
        """Returns how long to wait before looking again; 0 if there is more to look at now."""
        if self._node.view.layout.flat:
            return math.inf
        if line.has_enough_demand() or not line.shortlist.has_more:
            return REFER_AGAIN_S
        if monotonic() - line.widened_at < WIDEN_EVERY_S:
            return WIDEN_EVERY_S
        line.widened_at = monotonic()
        line.shortlist.widen()
        return 0

    def _with_room(self, line: Queue) -> list[Cluster]:
        found = (
            cluster
            for cluster, _ in line.shortlist.likely
            if cluster.capacity and cluster.usable and (cluster.principal, 0) not in line.verdicts
            if any(cluster.capacity.fits_now(size.resources) for size in line.sizes)
        )
        return list(islice(found, NEAR))
