"""Matches jobs against clusters, by the clusters' terms and our own org's policies. No I/O.

A cluster may also have private rules. Only the cluster can check those, when it is asked for a reservation.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

from cachetools import FIFOCache
from msgspec.structs import replace

from lidc_agent.errors import UsageError
from lidc_agent.home.job import JobRecord, Size
from lidc_agent.home.scheduler.queue import Fit, Queue, Target
from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.match import Objection, match, would_send
from lidc_agent.matching.offers import choose_offer
from lidc_agent.matching.opening import reads_the_clock
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.preference import Candidate, rank_of
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.gossip import Capacity
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.terms import Rule

# Smaller inputs move so quickly that their place does not matter.
LARGE_INPUT_BYTES = 2**20
REMEMBERED_OBJECTIONS = 4096


class Match(NamedTuple):
    candidate: Candidate
    fit: Fit


class Matcher:
    def __init__(self, view: View, terms: TermsCache, policies: Callable[[], PolicySet]) -> None:
        self.view = view
        self.terms = terms
        self.policies = policies
        self._app_objections: FIFOCache[Hashable, str] = FIFOCache(REMEMBERED_OBJECTIONS)

    def ads(
        self, owner: Principal, request: Request, sizes: Sequence[Size], rules: tuple[Rule, ...]
    ) -> tuple[JobAd, ...]:
        """One ClassAd for each size. `rules` are what the job's inputs require of a cluster."""
        me = self.view.me
        user_groups, our_group = self.policies().groups_of(owner.name), self.view.layout.groups.get(me)
        return tuple(
            JobAd(owner, me, request, size.resources, size.runtime_s, user_groups, our_group, rules)
            for size in sizes
        )

    def kind_of(self, job: JobRecord) -> bytes:
        """Jobs of one kind share a queue.

        Parameters count in only two ways: which clusters' definitions of the app refuse them, and where the large
        inputs come from.
        """
        refusing = sorted(peer.uid for peer in self.app_objections(job, self.view.offering(job.request.app)))
        request = replace(
            job.request.unnamed,
            params={},
            retries=None,
            no_cache=False,
            lease_s=None,
            retry_failed=False,
            max_memory_mib=None,
        )
        origins = {right.origin.uid for right in job.rights if right.manifest.size_bytes >= LARGE_INPUT_BYTES}
        facts = (
            job.owner.uid if job.request.is_plain else job.id,
            job.sizes,
            refusing,
            job.rules,
            sorted(origins),
            sorted({peer.uid for peer in job.failed_at}),
            job.bars,
            job.request.images,
            job.request.uses_conda,
        )
        return sha256(encode(request) + repr(facts).encode()).digest()

    def match(self, queue: Queue, cluster: Cluster, option: int) -> Match | Objection | str:
        """Return the match, or the reason why there is none."""
        job, peer = queue.ads[option], cluster.principal
        if peer in queue.bars:
            return queue.bars[peer]
        description = self.terms.of(cluster)
        if isinstance(description, str):
            return description
        if peer == queue.queued_at:
            return "the job is in its queue"
        node = match(job, description, self.policies()(peer.org).guards)
        if isinstance(node, Objection):
            return node
        capacity = cluster.capacity or Capacity()
        candidate = Candidate(
            peer,
            free=capacity.fits_now(job.resources) and cluster.liveness.state == "alive",
            rank=rank_of(job.request.rank, job.ad, node.ad),
            rtt_ms=description.rtt_ms,
            own=peer == job.home,
            queue_wait_s=capacity.queue_wait_s if capacity.queue_places and not queue.queued_at else None,
            option=option,
            in_our_group=description.group is not None and description.group == job.group,
        )
        return Match(candidate, Fit(description, node))

    def objection_while_down(self, queue: Queue, target: Target) -> Objection | None:
        """Why a cluster that is down would not take the job if it came back, going by the terms that it last had."""
        peer = target.cluster
        if self.view.is_usable(peer) or peer not in self.view.clusters or not self.terms.has_known(peer):
            return None
        seen = self.terms.last_known(self.view.clusters[peer])
        found = match(queue.ads[target.option], seen, self.policies()(peer.org).guards)
        if not isinstance(found, Objection) or found.cause == "closure":
            return None
        # If only the hour is wrong, it could take the job once it is back.
        return None if found.check and reads_the_clock(found.check) else found

    def would_send(self, job: JobRecord, peer: Principal) -> bool:
        """Whether our side would let the job go to that cluster. The cluster need not be up."""
        if peer not in self.view.clusters or self.view.has_barred(peer):
            return False
        description = self.terms.last_known(self.view.clusters[peer])
        guards = self.policies()(peer.org).guards
        ads = self.ads(job.owner, job.request, job.sizes, job.rules)
        return bool(guards) and any(would_send(ad, description, guards) for ad in ads)

    def app_objections(self, job: JobRecord, clusters: Iterable[Cluster]) -> dict[Principal, str]:
        """The clusters whose definition of the app refuses the job's parameters, each with the reason."""
        objections = {
            cluster.principal: self._app_objection(job, cluster.profile.apps) for cluster in clusters
        }
        return {peer: objection for peer, objection in objections.items() if objection}

    def _app_objection(self, job: JobRecord, offers: tuple[Offer, ...]) -> str:
        key = job.id, bool(job.awaits), *(offer.digest for offer in offers)
        objection = self._app_objections.get(key)
        if objection is None:
            try:
                choose_offer(offers, job.request, job.manifests)
                objection = ""
            except UsageError as error:
                objection = str(error)
            self._app_objections[key] = objection
        return objection
