"""Jobs that wait at their home, and the choice of which cluster to ask. No I/O.

Jobs that every cluster would treat alike share a line, so a thousand of them cost one match and one
refusal. Lines are placed independently: one that is stuck blocks no other.

Jobs in a runner's own queue have a line too, which looks for a cluster that can start them at once.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.classad import Ad
from lidc_agent.errors import UsageError
from lidc_agent.home.lifecycle import Job
from lidc_agent.matching.ads import JobAd, cluster_ad
from lidc_agent.matching.match import (
    Candidate,
    choose_offer,
    job_objection,
    rank_of,
    send_objection,
    size_objection,
)
from lidc_agent.matching.policy import Policy
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Refusal
from lidc_agent.trust.signed import unverified

# A waiting line leaves its demand at this many full clusters; others are asked when they announce room.
MAX_BUSY = 8
_SHOWN = 3

LineKey = tuple[bytes, Principal | None]


@dataclass(frozen=True)
class Remembered:
    """A refusal stands until it expires, or the cluster restarts or changes its apps or terms."""

    refusal: Refusal
    until: float
    stamp: object


def stamp(cluster: Cluster) -> object:
    return cluster.version, cluster.capacity and cluster.capacity.terms


@dataclass
class Line:
    kind: bytes
    # The runner in whose queue these jobs are.
    queued_at: Principal | None
    ad: JobAd
    # By id, with the time of submission.
    jobs: OrderedDict[str, float] = field(default_factory=OrderedDict)
    refusals: dict[Principal, Remembered] = field(default_factory=dict)
    # Clusters that have called back, and hold room for us whatever their announcements say.
    called_by: set[Principal] = field(default_factory=set)
    misled_by: set[Principal] = field(default_factory=set)
    verdicts: dict[Principal, str] = field(default_factory=dict)
    reason: str = "looking for a cluster"
    stirred: bool = False

    @property
    def key(self) -> LineKey:
        return self.kind, self.queued_at

    def refusal(self, cluster: Cluster, monotonic: float) -> Refusal | None:
        found = self.refusals.get(cluster.principal)
        return found.refusal if found and found.until > monotonic and found.stamp == stamp(cluster) else None

    def ad_of(self, cluster: Cluster, now: float) -> Ad:
        assert cluster.capacity
        rtt_ms = cluster.liveness.rtt_ms
        return cluster_ad(
            cluster.principal, cluster.profile, cluster.capacity, self.ad.resources, rtt_ms, now
        )

    def judge(self, job: Job, cluster: Cluster, policy: Policy, now: float) -> Candidate | str:
        """Our side of the match: the cluster as a candidate, or why it is none."""
        if not cluster.usable or cluster.capacity is None:
            return "it has left" if cluster.profile.left else "it is not answering"
        if cluster.principal == self.queued_at:
            return "the job is in its queue"
        ad = self.ad_of(cluster, now)
        objection = (
            send_objection(self.ad, cluster.principal, ad, policy.send)
            or _app_objection(job, cluster)
            or size_objection(job.resources, job.runtime_s, cluster.profile, cluster.capacity)
            or job_objection(self.ad, ad)
        )
        has_room = cluster.principal in self.called_by or cluster.capacity.fits_now(job.resources)
        may_queue = cluster.capacity.queue_places and self.queued_at is None
        return objection or Candidate(
            cluster.principal,
            has_room and cluster.liveness.state == "alive",
            rank_of(job.request.rank, self.ad.ad, ad),
            cluster.liveness.rtt_ms,
            own=cluster.principal == self.ad.home,
            queue_wait_s=cluster.capacity.queue_wait_s if may_queue else None,
        )

    def summary(self) -> str:
        app = self.ad.request.app_label
        if not self.verdicts:
            return f"waiting: no cluster offers {app} now"
        busy = [p for p in self.verdicts if p in self.refusals and self.refusals[p].refusal.busy]
        ordered = [*busy, *(p for p in self.verdicts if p not in busy)]
        shown = "; ".join(f"{cluster}: {self.verdicts[cluster][:1000]}" for cluster in ordered[:_SHOWN])
        more = f"; and {len(ordered) - _SHOWN} more, see `lidc why`" if len(ordered) > _SHOWN else ""
        return f"{'waiting for room' if busy else 'waiting for a cluster that will take it'}. {shown}{more}"


def kind_of(job: Job, clusters: Iterable[Cluster]) -> bytes:
    """Parameters matter only in which clusters' definitions of the app refuse them."""
    refusing = sorted(cluster.principal.uid for cluster in clusters if _app_objection(job, cluster))
    alike = replace(job.request, params={}, retries=None)
    return sha256(
        encode(alike) + encode(job.resources) + repr((job.owner.uid, job.runtime_s, refusing)).encode()
    ).digest()


def _app_objection(job: Job, cluster: Cluster) -> str | None:
    inputs = {param: [unverified(wire, Manifest) for wire in wires] for param, wires in job.inputs.items()}
    try:
        choose_offer(cluster.profile.apps, job.request, inputs)
    except UsageError as error:
        return str(error)
    return None
