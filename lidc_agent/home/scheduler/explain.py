"""Explains what each cluster says to a job. This is behind `lidc why`, `--dry-run` and `lidc find`."""

import asyncio
from collections.abc import Mapping
from functools import cache

from msgspec.structs import replace

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_request
from lidc_agent.errors import UsageError
from lidc_agent.home.job import Estimate, Size
from lidc_agent.home.scheduler.matcher import Match, Matcher
from lidc_agent.home.scheduler.queue import Queue, QueueKey, Target
from lidc_agent.home.scheduler.search import Search
from lidc_agent.home.scheduler.terms import seen_by_user
from lidc_agent.home.validation import Validator, check_constraints, sizes_of
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.changes import smallest_change
from lidc_agent.matching.explaining import explain
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.rules import expression
from lidc_agent.matching.vocabulary import vocabulary
from lidc_agent.overlay.layout import FLAT_UP_TO, tag
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.jobs import Declared, DryRun, MatchingClusters, Verdict, Verdicts
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.callee import Asked

# For how many clusters we look for a change that would make the job match. Each takes up to a few hundred matches.
MAX_CHANGES = 50


class Explainer:
    def __init__(self, rpc: Rpc, matcher: Matcher, validator: Validator) -> None:
        self._matcher = matcher
        self._view = matcher.view
        self._terms = matcher.terms
        self._policies = matcher.policies
        self._validator = validator
        rpc.serve(jobs.DRY_RUN, self._dry_run)
        rpc.serve(jobs.MATCHING_CLUSTERS, self._matching_clusters)
        rpc.serve(jobs.DECLARED, self._declared)

    async def of_queue(self, queue: Queue, estimates: Mapping[Target, Estimate]) -> tuple[Verdict, ...]:
        """Clusters that objected are matched again, so that the values shown are current."""
        answers: dict[Target, Match | Objection | str] = dict(queue.matches.verdicts)
        for target, verdict in queue.matches.verdicts.items():
            if isinstance(verdict, Objection) and (cluster := self._view.clusters.get(target.cluster)):
                answers[target] = self._matcher.match(queue, cluster, target.option)
            answers[target] = self._matcher.objection_while_down(queue, target) or answers[target]
        return await asyncio.to_thread(self._verdicts, queue, answers, estimates)

    def _verdicts(
        self,
        queue: Queue,
        answers: dict[Target, Match | Objection | str],
        estimates: Mapping[Target, Estimate],
    ) -> tuple[Verdict, ...]:
        verdicts, changes = [], 0
        for target in sorted(answers, key=lambda target: (str(target.cluster), target.option)):
            answer, peer = answers[target], target.cluster
            if isinstance(answer, Objection):
                verdict, guards = explain(answer), self._policies()(peer.org).guards
                if changes < MAX_CHANGES and (change := smallest_change(answer, guards)):
                    verdict = replace(verdict, change=change)
                    changes += 1
            elif isinstance(answer, Match):
                verdict = Verdict(str(peer), self._prospect(queue, answer))
            else:
                verdict = Verdict(str(peer), answer[:4000], "cluster")
            size = str(queue.sizes[target.option]) if len(queue.sizes) > 1 else ""
            verdicts.append(replace(verdict, size=size, estimate=str(estimates.get(target, ""))))
        return tuple(verdicts)

    def _prospect(self, queue: Queue, found: Match) -> str:
        candidate = found.candidate
        cluster = self._view.clusters.get(candidate.cluster)
        capacity = cluster.capacity if cluster else None
        if candidate.free:
            room = "has room now"
        elif candidate.queue_wait_s is not None:
            room = "can queue it"
        elif capacity and capacity.could_fit(queue.sizes[candidate.option].resources):
            room = "is full now"
        else:  # Nodes that a cluster shows to our org alone are left out of the capacity that it announces.
            room = "tells whether it has room only when asked for it"
        if found.fit.description.terms.has_private:
            return f"matches, and {room}; it also has private rules, which only it can check"
        return f"matches, and {room}"

    async def _dry_run(self, asked: Asked[DryRun]) -> Verdicts:
        request, rules = asked.body.request, asked.body.rules
        for rule in rules:
            expression(rule.expr, "a dataset's constraint")
        check_constraints(request)
        offers = self._validator.offers(request.app, request.version)
        sizes = sizes_of(request, next((o for o in offers if not _refusal([o], request)), offers[0]))
        queue = Queue(QueueKey(b"", None), sizes, self._matcher.ads(asked.by, request, sizes, rules))
        clusters = Search(queue, self._matcher, width=FLAT_UP_TO).clusters(monotonic())
        await self._terms.settle(clusters)
        answers = {}
        for cluster in clusters:
            refusal = _refusal(select(cluster.profile.apps, request.app, request.version), request)
            for target in queue.targets_at(cluster.principal):
                answers[target] = refusal or self._matcher.match(queue, cluster, target.option)
        return Verdicts(await asyncio.to_thread(self._verdicts, queue, answers, {}))

    async def _matching_clusters(self, asked: Asked[DryRun]) -> MatchingClusters:
        """The clusters, in any zone, that would take the job. A size that it does not give counts as the smallest."""
        view, policy_set, request = self._view, self._policies(), asked.body.request
        check_constraints(request)
        if not asked.body.any_app:
            self._validator.offers(request.app, request.version)
        clusters = [cluster for peer, cluster in view.clusters.items() if policy_set(peer.org).send]
        await self._terms.settle(clusters)

        @cache
        def ad_for(app: str) -> JobAd:
            size = Size(request.resources(Resources(1, 1)), request.runtime_s or 1)
            return self._matcher.ads(asked.by, replace(request, app=app), [size], asked.body.rules)[0]

        matching = []
        for cluster in clusters:
            apps, peer = cluster.profile.apps, cluster.principal
            if not isinstance(seen := self._terms.of(cluster), str):
                offers = apps if asked.body.any_app else select(apps, request.app, request.version)
                fits = (match(ad_for(offer.name), seen, policy_set(peer.org).guards) for offer in offers)
                if node := next((fit for fit in fits if not isinstance(fit, Objection)), None):
                    matching.append(seen_by_user(peer, node, cluster.position))
        own = view.clusters[view.me].position
        return MatchingClusters(
            tuple(matching),
            sum(self._terms.is_coming(cluster.principal) for cluster in clusters),
            {tag(view.me): own.rates_mbps} if own else {},
        )

    async def _declared(self, asked: Asked[Nothing]) -> Declared:
        clusters = [cluster for cluster in self._view.clusters.values() if not cluster.profile.left]
        await self._terms.settle([c for c in clusters if self._view.is_near(c.principal)])
        seen = (found for found in map(self._terms.of, clusters) if not isinstance(found, str))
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
