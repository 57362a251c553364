"""Jobs that wait at their home, and the choice of which cluster to ask. No I/O.

Jobs that every cluster would treat alike share a line, so a thousand of them cost one match and one
refusal. Lines are placed independently: one that is stuck blocks no other.

Jobs in a runner's own queue have a line too, which looks for a cluster that can start them at once.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.errors import UsageError
from lidc_agent.home.job import JobRecord, Size
from lidc_agent.home.scheduler.shortlist import Shortlist
from lidc_agent.home.scheduler.terms import stamp
from lidc_agent.matching.ads import Description, JobAd, NodeAd
from lidc_agent.matching.explaining import explain, sentence
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.offers import choose_offer
from lidc_agent.matching.policy import Book, Policy
from lidc_agent.matching.preference import Candidate, rank_of
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.gossip import Capacity
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Refusal, Room
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.terms import Rule

# A waiting line leaves its demand at this many full clusters; others are asked when they announce room.
MAX_BUSY = 8
LARGE_INPUT_BYTES = 2**20
_SHOWN = 3

QueueKey = tuple[bytes, Principal | None]
# A cluster, and which of the job's sizes.
Spot = tuple[Principal, int]


@dataclass(frozen=True)
class Remembered:
    """A refusal stands until it expires, or the cluster restarts or changes its apps or terms."""

    refusal: Refusal
    until: float
    stamp: object


@dataclass(eq=False)
class Queue:
    kind: bytes
    # The runner in whose queue these jobs are.
    queued_at: Principal | None
    sizes: tuple[Size, ...]
    ads: tuple[JobAd, ...]
    # By id, with the time of submission.
    jobs: OrderedDict[str, float] = field(default_factory=OrderedDict)
    refusals: dict[Spot, Remembered] = field(default_factory=dict)
    # Where it has been called back, and room is kept for it whatever the announcements say.
    called_to: Spot | None = None
    misled_by: set[Principal] = field(default_factory=set)
    verdicts: dict[Spot, Objection | str] = field(default_factory=dict)
    # Where it last matched, and how.
    fits: dict[Spot, tuple[Description, NodeAd]] = field(default_factory=dict)
    # Those with room that it does not take, since a full one would finish it sooner.
    passed_over: set[Spot] = field(default_factory=set)
    audited: set[tuple[Spot, str, str, object]] = field(default_factory=set)
    shortlist: Shortlist = field(default_factory=Shortlist)
    # When super-peers last found no room for it.
    referred_at: float = -math.inf
    widened_at: float = -math.inf
    reason: str = "looking for a cluster"
    stirred: bool = False
    # Clusters that have failed these jobs. They are passed over until then, if another would do.
    failed_at: frozenset[Principal] = frozenset()
    shuns_until: float = -math.inf
    shunned: frozenset[Principal] = frozenset()

    @property
    def key(self) -> QueueKey:
        return self.kind, self.queued_at

    @property
    def owner(self) -> Principal:
        return self.ads[0].owner

    def refusal(self, cluster: Cluster, option: int, monotonic: float) -> Refusal | None:
        found = self.refusals.get((cluster.principal, option))
        return found.refusal if found and found.until > monotonic and found.stamp == stamp(cluster) else None

    def is_busy(self, spot: Spot) -> bool:
        """Whether it was refused there for want of room, and so has left its demand."""
        return spot in self.refusals and self.refusals[spot].refusal.busy

    def is_hopeful(self, spot: Spot) -> bool:
        return spot not in self.refusals or self.is_busy(spot)

    def busy_clusters(self) -> set[Principal]:
        return {spot[0] for spot in self.refusals if self.is_busy(spot)}

    def has_enough_demand(self) -> bool:
        return len(self.busy_clusters()) >= MAX_BUSY

    def judge(
        self, cluster: Cluster, option: int, seen: Description | str, policy: Policy
    ) -> Candidate | Objection | str:
        """The match, but for the cluster's private rules: it as a candidate, or why it is none."""
        job, peer, capacity = self.ads[option], cluster.principal, cluster.capacity
        if isinstance(seen, str):
            return seen
        if peer == self.queued_at:
            return "the job is in its queue"
        if peer in self.shunned:
            return "it has failed this job, which now waits a while for another cluster"
        node = match(job, seen, policy.guards)
        if isinstance(node, Objection):
            return node
        capacity = capacity or Capacity()
        self.fits[peer, option] = seen, node
        return Candidate(
            peer,
            capacity.fits_now(job.resources) and cluster.liveness.state == "alive",
            rank_of(job.request.rank, job.ad, node.ad),
            seen.rtt_ms,
            peer == job.home,
            capacity.queue_wait_s if capacity.queue_places and self.queued_at is None else None,
            option,
            seen.group is not None and seen.group == job.group,
        )

    def shun(self, now: float) -> bool:
        """After it has been judged with none shunned. Returns whether it must be judged again."""
        hopeful = filter(self.is_hopeful, self.fits)
        if now < self.shuns_until and any(peer not in self.failed_at for peer, _ in hopeful):
            self.shunned = self.failed_at
        return bool(self.shunned)

    def is_for(self, spot: Spot, room: Room) -> bool:
        """Whether that is the demand which it would leave there."""
        job, (_, node) = self.ads[spot[1]], self.fits[spot]
        mine = job.app, job.resources, job.runtime_s or node.max_runtime_s, self.queued_at is not None
        return mine == (room.app, room.resources, room.runtime_s, room.at_once) and (
            room.user in ("", job.owner.name) and room.framework == job.request.framework
        )

    def our_rank(self, spot: Spot) -> float:
        job = self.ads[spot[1]]
        return rank_of(job.request.rank, job.ad, self.fits[spot][1].ad)

    def its_rank(self, spot: Spot) -> float:
        seen, node = self.fits[spot]
        return rank_of(seen.terms.rank, node.ad, self.ads[spot[1]].ad)

    def summary(self) -> str:
        if not self.verdicts:
            return f"waiting: no cluster offers {self.ads[0].request.app_label} now"
        busy = list(filter(self.is_busy, self.verdicts))
        first: dict[Principal, Objection | str] = {}
        for spot in (*busy, *self.verdicts):
            first.setdefault(spot[0], self.verdicts[spot])
        shown = "; ".join(
            f"{peer}: {(told if isinstance(told, str) else sentence(explain(told)))[:1000]}"
            for peer, told in list(first.items())[:_SHOWN]
        )
        more = f"; and {len(first) - _SHOWN} more, see `lidc why`" if len(first) > _SHOWN else ""
        return f"{'waiting for room' if busy else 'waiting for a cluster that will take it'}. {shown}{more}"


def ads_of(
    owner: Principal, request: Request, sizes: Sequence[Size], rules: tuple[Rule, ...], view: View, book: Book
) -> tuple[JobAd, ...]:
    groups = book.groups_of(owner.name)
    return tuple(
        JobAd(
            owner,
            view.me,
            request,
            size.resources,
            size.runtime_s,
            groups,
            view.layout.groups.get(view.me),
            rules,
        )
        for size in sizes
    )


def kind_of(job: JobRecord, clusters: Iterable[Cluster]) -> bytes:
    """Parameters matter only in which clusters' definitions of the app refuse them, and in where large inputs lie."""
    refusing = sorted(peer.uid for peer in app_objections(job, clusters))
    alike = replace(job.request, params={}, retries=None, no_cache=False, lease_s=None, retry_failed=False)
    origins = sorted(
        {right.origin.uid for right in job.rights if right.manifest.size_bytes >= LARGE_INPUT_BYTES}
    )
    facts = (
        job.owner.uid if job.request.is_plain else job.id,
        job.sizes,
        refusing,
        job.rules,
        origins,
        sorted({peer.uid for peer in job.failed_at}),
    )
    return sha256(encode(alike) + repr(facts).encode()).digest()


def app_objections(job: JobRecord, clusters: Iterable[Cluster]) -> dict[Principal, str]:
    inputs = job.manifests
    objections, judged = {}, dict[tuple[bytes, ...], str]()
    for cluster in clusters:
        digests = tuple(offer.digest for offer in cluster.profile.apps)
        if digests not in judged:
            try:
                choose_offer(cluster.profile.apps, job.request, inputs)
                judged[digests] = ""
            except UsageError as error:
                judged[digests] = str(error)
        if judged[digests]:
            objections[cluster.principal] = judged[digests]
    return objections
