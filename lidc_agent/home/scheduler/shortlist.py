"""In a large overlay: the few clusters that a line deals with itself, and the many that super-peers look through.

The order comes from what clusters announce to everyone. It excludes none, since one may show our org more.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.ads import JobAd
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.policy import Book
from lidc_agent.matching.preference import rank_of
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster

WIDER_BY, MOST_UNLIKELY = 4, 32
ORDER_STANDS_S = 30.0


@dataclass
class Shortlist:
    # With their ranks, the best and nearest first. By their public attributes, the job would go to any of them.
    likely: list[tuple[Cluster, float]] = field(default_factory=list)
    unlikely: list[Cluster] = field(default_factory=list)
    # How many are asked whether or not they are known to have room.
    width: int = 0
    basis: object = None
    ordered_at: float = 0.0

    def update(self, job: JobAd, node: Node, descriptions: TermsCache, policies: Callable[[], Book]) -> None:
        book, basis = policies(), (policies(), node.view.profiles_taken)
        if basis == self.basis and monotonic() - self.ordered_at < ORDER_STANDS_S:
            return
        likely: list[tuple[float, float, int, Cluster]] = []
        unlikely: list[tuple[bool, float, int, Cluster]] = []
        for cluster in node.view.offering(job.app):
            guards, seen = book(cluster.principal.org).guards, descriptions.public(cluster)
            found, rtt_ms = match(job, seen, guards), 1e9 if seen.rtt_ms is None else seen.rtt_ms
            if isinstance(found, Objection):
                unlikely.append((not guards, rtt_ms, len(unlikely), cluster))
            else:
                likely.append((-rank_of(job.request.rank, job.ad, found.ad), rtt_ms, len(likely), cluster))
        self.likely = [(cluster, -rank) for rank, _, _, cluster in sorted(likely)]
        self.unlikely = [cluster for *_, cluster in sorted(unlikely)[:MOST_UNLIKELY]]
        self.basis, self.ordered_at = basis, monotonic()

    @property
    def asked(self) -> list[Cluster]:
        return [*(cluster for cluster, _ in self.likely[: self.width]), *self.unlikely][: self.width]

    @property
    def has_more(self) -> bool:
        return self.width < len(self.likely) + len(self.unlikely)

    def widen(self) -> None:
        self.width += WIDER_BY
