"""What each cluster says to a job: to one that waits, and to one that is only tried."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cache

from msgspec.structs import replace

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_request
from lidc_agent.errors import UsageError
from lidc_agent.home.job import Estimate, Size
from lidc_agent.home.scheduler.queue import Queue, Spot, ads_of
from lidc_agent.home.scheduler.search import Search
from lidc_agent.home.scheduler.shortlist import Shortlist
from lidc_agent.home.scheduler.terms import TermsCache, seen_by_user
from lidc_agent.home.submit import Submissions, check_constraints, sizes_of
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.changes import smallest_change
from lidc_agent.matching.explaining import explain
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.policy import Book
from lidc_agent.matching.preference import Candidate
from lidc_agent.matching.rules import expression
from lidc_agent.matching.vocabulary import vocabulary
from lidc_agent.overlay.layout import FLAT_UP_TO
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.jobs import Declared, DryRun, MatchingClusters, Verdict, Verdicts
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.callee import Asked

# Finding a change takes up to some hundred matches.
MAX_CHANGES = 50


class Explainer:
    def __init__(
        self, node: Node, intake: Submissions, descriptions: TermsCache, policies: Callable[[], Book]
    ) -> None:
        self._node = node
        self._intake = intake
        self._descriptions = descriptions
        self._policies = policies
        node.rpc.serve(jobs.DRY_RUN, self._dry_run)
        node.rpc.serve(jobs.MATCHING_CLUSTERS, self._takers)
        node.rpc.serve(jobs.DECLARED, self._declared)

    async def of_line(self, line: Queue, estimates: Mapping[Spot, Estimate]) -> tuple[Verdict, ...]:
        """Objections are made anew, so that their values are of this minute."""
        told: dict[Spot, Objection | Candidate | str] = dict(line.verdicts)
        for (peer, option), verdict in line.verdicts.items():
            if isinstance(verdict, Objection) and (cluster := self._node.view.clusters.get(peer)):
                told[peer, option] = self._judge(line, cluster, option)
        return await asyncio.to_thread(self._worded, line, told, estimates)

    def _judge(self, line: Queue, cluster: Cluster, option: int) -> Objection | Candidate | str:
        return line.judge(
            cluster, option, self._descriptions.of(cluster), self._policies()(cluster.principal.org)
        )

    def _worded(
        self, line: Queue, told: dict[Spot, Objection | Candidate | str], estimates: Mapping[Spot, Estimate]
    ) -> tuple[Verdict, ...]:
        verdicts, changes = [], 0
        for (peer, option), found in sorted(told.items(), key=lambda item: (str(item[0][0]), item[0][1])):
            if isinstance(found, Objection):
                verdict, guards = explain(found), self._policies()(peer.org).guards
                if changes < MAX_CHANGES and (change := smallest_change(found, guards)):
                    verdict, changes = replace(verdict, change=change), changes + 1
            elif isinstance(found, Candidate):
                verdict = Verdict(str(peer), self._prospect(line, found))
            else:
                verdict = Verdict(str(peer), found[:4000], "cluster")
            size = str(line.sizes[option]) if len(line.sizes) > 1 else ""
            verdicts.append(replace(verdict, size=size, estimate=str(estimates.get((peer, option), ""))))
        return tuple(verdicts)

    def _prospect(self, line: Queue, candidate: Candidate) -> str:
        cluster = self._node.view.clusters.get(candidate.cluster)
        wanted = line.sizes[candidate.option].resources
        # What it shows to us alone is left out of the capacity that it gossips.
        capacity = cluster.capacity if cluster else None
        if candidate.free:
            room = "has room now"
        elif candidate.queue_wait_s is not None:
            room = "can queue it"
        elif capacity and capacity.could_fit(wanted):
            room = "is full now"
        else:
            room = "tells whether it has room only when asked for it"
        has_private = line.fits[candidate.cluster, candidate.option][0].terms.has_private
        return f"matches, and {room}" + "; it also has private rules, which only it can check" * has_private

    async def _dry_run(self, asked: Asked[DryRun]) -> Verdicts:
        request, rules = asked.body.request, asked.body.rules
        for rule in rules:
            expression(rule.expr, "a dataset's constraint")
        check_constraints(request)
        offers = self._intake.offers(request.app, request.version)
        sizes = sizes_of(request, next((o for o in offers if not _refusal([o], request)), offers[0]))
        ads = ads_of(asked.by, request, sizes, rules, self._node.view, self._policies())
        line = Queue(b"", None, sizes, ads, shortlist=Shortlist(width=FLAT_UP_TO))
        clusters = Search(self._node, self._descriptions, self._policies).clusters(line)
        await self._descriptions.refresh(clusters)
        told = {
            (cluster.principal, option): _refusal(
                select(cluster.profile.apps, request.app, request.version), request
            )
            or self._judge(line, cluster, option)
            for cluster in clusters
            for option in range(len(sizes))
        }
        return Verdicts(await asyncio.to_thread(self._worded, line, told, {}))

    async def _takers(self, asked: Asked[DryRun]) -> MatchingClusters:
        """Of all zones. What the request leaves unsaid of its size is the least that a job can have."""
        view, book, request = self._node.view, self._policies(), asked.body.request
        check_constraints(request)
        if not asked.body.any_app:
            self._intake.offers(request.app, request.version)
        clusters = [cluster for peer, cluster in view.clusters.items() if book(peer.org).send]
        await self._descriptions.refresh(clusters)

        @cache
        def ad_for(app: str) -> JobAd:
            size = Size(request.resources(Resources(1, 1)), request.runtime_s or 1)
            return ads_of(asked.by, replace(request, app=app), [size], asked.body.rules, view, book)[0]

        takers = []
        for cluster in clusters:
            apps, peer = cluster.profile.apps, cluster.principal
            if not isinstance(seen := self._descriptions.of(cluster), str):
                offers = apps if asked.body.any_app else select(apps, request.app, request.version)
                fits = (match(ad_for(offer.name), seen, book(peer.org).guards) for offer in offers)
                if node := next((fit for fit in fits if not isinstance(fit, Objection)), None):
                    takers.append(seen_by_user(peer, node, cluster.position))
        return MatchingClusters(
            tuple(takers), sum(self._descriptions.is_coming(cluster.principal) for cluster in clusters)
        )

    async def _declared(self, asked: Asked[Nothing]) -> Declared:
        clusters = [cluster for cluster in self._node.view.clusters.values() if not cluster.profile.left]
        await self._descriptions.refresh(c for c in clusters if self._node.view.is_near(c.principal))
        seen = (found for found in map(self._descriptions.of, clusters) if not isinstance(found, str))
        shown = [alternative.attributes for one in seen for alternative in one.terms.alternatives]
        return Declared(vocabulary([*(cluster.profile.attributes for cluster in clusters), *shown]))


def _refusal(offers: list[Offer], request: Request) -> str | None:
    errors = []
    for offer in offers:
        try:
            check_request(offer, request.params)
            return None
        except UsageError as error:
            errors.append(str(error))
    return errors[0] if errors else f"it does not offer {request.app_label}"
