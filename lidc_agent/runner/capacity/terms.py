"""What this cluster offers each org: the terms that it shows, and the limits that enforce them."""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from lidc_agent.host.recent import Recent
from lidc_agent.matching import showing
from lidc_agent.matching.ads import Description, JobAd, NodeAd
from lidc_agent.matching.explaining import explain, sentence
from lidc_agent.matching.hours import minute_of_week
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.policy import Book
from lidc_agent.matching.rules import guard_of
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.gossip import Capacity, Profile, Shape
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.placement import Refusal
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import TERMS, Gate, Terms, Unisolated
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.capacity.ledger import Limits

# Whether a job may leave its org is for its home to say.
_SENT = (guard_of(Gate()),)
REMEMBERED_ORGS = 256


class OfferedTerms:
    def __init__(
        self,
        node: Node,
        policies: Callable[[], Book],
        profile: Callable[[], Profile],
        unisolated: Callable[[], Unisolated | None],
    ) -> None:
        """`profile` is the cluster as it is, whatever is shown."""
        self._node = node
        self._policies = policies
        self._profile = profile
        self._unisolated = unisolated
        self._shapes: tuple[Shape, ...] = ()
        self._size = Resources()
        self._basis: object = None
        self._edition = 0
        # Worked out once for each org that asks, until what they rest on changes.
        self._offers: Recent[Org, tuple[object, Terms, Limits | None]] = Recent(REMEMBERED_ORGS)
        node.rpc.serve(TERMS, self._asked)

    def announce(self, capacity: Capacity, size: Resources) -> None:
        self._size = size
        book, profile, self._shapes = self._policies(), self._profile(), capacity.shapes
        basis = (
            book,
            profile.attributes,
            profile.max_runtime_s,
            size,
            self._unisolated(),
            {shape.size for shape in capacity.shapes},
        )
        if basis != self._basis:
            self._basis, self._edition = basis, self._edition + 1
        self._node.announce(replace(showing.public_capacity(capacity, book.public), terms=self._edition))

    def limits(self, org: Org) -> Limits | None:
        return self._offer(org)[1]

    def judge(self, job: JobAd, whole: bool) -> NodeAd | Refusal:
        """Whether the job could run here if the cluster were empty. Unless `whole`, by its app and size alone."""
        if self._node.profile.leaving and job.home != self._node.me:
            return Refusal("it is leaving the overlay")
        if not (job.resources.cpu and job.resources.memory_mib):
            return Refusal("a job must ask for a CPU and some memory")
        node, profile, terms = self._node, self._profile(), self._offer(job.home.org)[0]
        if terms.gate and not whole:
            terms = replace(terms, gate=Gate(terms.gate.apps))
            if terms.unisolated and terms.unisolated.user:  # It may be hers. The grant will say.
                terms = replace(terms, unisolated=None)
        home = node.view.clusters.get(job.home)
        job = dataclasses.replace(job, group=node.view.layout.groups.get(job.home))
        minute = minute_of_week(node.host.now(), profile.utc_offset_s)
        found = match(
            job,
            Description(
                node.me,
                terms,
                profile.apps,
                minute,
                node.view.rtt_ms(home) if home else None,
                node.view.layout.groups.get(node.me),
                profile.features,
            ),
            _SENT,
        )
        return Refusal(sentence(explain(found))) if isinstance(found, Objection) else found

    def _offer(self, org: Org) -> tuple[Terms, Limits | None]:
        book, profile = self._policies(), self._profile()
        accept = book(org).accept
        # The book, which is new at each edit: an `Accept` that shows 1 equals one that shows true.
        unisolated = self._unisolated()
        basis = book, profile, unisolated, self._size, [(shape.size, shape.nodes) for shape in self._shapes]
        if org not in self._offers or self._offers[org][0] != basis:
            limits = None
            if accept:
                totals = showing.totals(accept, self._shapes)
                limits = Limits(accept.quota, accept.user_quota, accept.share or 1, totals)
            terms = showing.terms_of(accept, profile, self._shapes, self._size)
            if accept and unisolated:
                is_hers = unisolated.user is not None and unisolated.user.org == org
                terms = replace(terms, unisolated=unisolated if is_hers else replace(unisolated, user=None))
            self._offers[org] = basis, terms, limits
        return self._offers[org][1:]

    async def _asked(self, asked: Asked[Nothing]) -> Terms:
        return showing.announced(self._offer(asked.by.org)[0])
