"""What this cluster offers each org: the terms that it shows, and the limits that enforce them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from cachetools import LRUCache
from msgspec.structs import replace

from lidc_agent.apps.catalog import select
from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend, NodeLimits, partitions_by_app
from lidc_agent.classad import AbsTime
from lidc_agent.host.clock import Host
from lidc_agent.matching import showing
from lidc_agent.matching.ads import Description, JobAd, NodeAd
from lidc_agent.matching.explaining import explain, sentence
from lidc_agent.matching.hours import cluster_time
from lidc_agent.matching.match import Objection, match
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.rules import guard_of
from lidc_agent.overlay.announcer import Announcer
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.gossip import Capacity, Profile, Shape
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.partitions import NO_BOOKING, Booking, Partition
from lidc_agent.protocol.placement import Refusal, Room
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import Gate, Terms, Unisolated
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.attempt import Work
from lidc_agent.runner.capacity.ledger import Limits

# The job's home has already checked that the job may leave its org, so our match lets every job leave.
_SENT = (guard_of(Gate()),)
REMEMBERED_ORGS = 256


class OfferedTerms:
    def __init__(
        self,
        view: View,
        announcer: Announcer,
        host: Host,
        policies: Callable[[], PolicySet],
        profile: Callable[[], Profile],
        backend: Backend,
        apps: Callable[[], Sequence[App]],
    ) -> None:
        """`profile` gives the whole cluster, before the policy hides any of it."""
        self._view = view
        self._announcer = announcer
        self._host = host
        self._policies = policies
        self._profile = profile
        self._backend = backend
        self._apps = apps
        # For each booking and app. Empty if the backend has no partitions.
        self._partitions: dict[Booking, dict[str, Mapping[str, Partition]] | None] = {}
        self._node_limits: NodeLimits | None = None
        self._reviewed: object = None
        self._shapes: tuple[Shape, ...] = ()
        self._nodes: list[tuple[Resources, int]] = []
        self._last_judged: tuple[Terms, object, NodeAd | Refusal] | None = None
        self._size = Resources()
        self._basis: object = None
        self._edition = 0
        # Computed once for each org that asks, and again when anything that they depend on changes.
        self._offers: LRUCache[Org, tuple[object, Terms, Limits | None]] = LRUCache(REMEMBERED_ORGS)

    def resupply(self, limits: NodeLimits | None) -> None:
        self._node_limits = limits
        self._review()

    def _review(self) -> None:
        """Work out again what each app can get, if that may have changed."""
        basis = apps, limits, bookings = self._apps(), self._node_limits, self._policies().bookings
        if basis != self._reviewed:
            self._reviewed = basis
            self._backend.expect(bookings)
            self._partitions = (
                {one: partitions_by_app(apps, limits, one) for one in bookings} if limits else {}
            )

    def booking(self, org: Org) -> Booking:
        accept = self._policies()(org).accept
        return accept.booking if accept else NO_BOOKING

    def no_longer_takes(self, work: Work) -> str | None:
        """Why an attempt that has not started should go back, although it was accepted."""
        accept, owner, pause = self._policies()(work.owner.org).accept, work.owner, self._profile().pause
        if accept is None:
            return f"it no longer accepts jobs from {owner.org.name}"
        guard = guard_of(accept.gate)
        if owner.name.lower() in guard.barred:
            return f"its admin has barred {owner}"
        if guard.apps is not None and work.app.lower() not in guard.apps:
            return f"it no longer lets {owner.org.name} run {work.app}"
        if accept.booking != work.booking:
            return f"its admin has changed where the jobs of {owner.org.name} run"
        now = self._host.now()
        if pause and (work.runtime_s is None or now + work.runtime_s > pause.starts_at):
            return f"its nodes are {pause.describe(now)}"
        return None

    def partitions_for(self, org: Org, room: Room) -> frozenset[str] | None:
        """The names of the partitions that could take such a job. None if it can have any node."""
        by_app = self._partitions.get(self.booking(org)) if self._partitions else None
        if by_app is None:
            return None
        job = room.resources, room.nodes, room.runtime_s, self._host.now()
        partitions = by_app.get(room.app, {})
        return frozenset(name for name, partition in partitions.items() if not partition.obstacle(*job))

    def announce(self, capacity: Capacity, size: Resources) -> None:
        self._review()
        self._size = size
        self._shapes = capacity.shapes
        self._nodes = [(shape.size, shape.nodes) for shape in capacity.shapes]
        policy_set, profile = self._policies(), self._profile()
        basis = (
            policy_set,
            profile.attributes,
            profile.max_runtime_s,
            profile.default_runtime_s,
            self._partitions,
            profile.pause,
            size,
            self._unisolated(),
            {shape.size for shape in capacity.shapes},
        )
        if basis != self._basis:
            self._basis = basis
            self._edition += 1
        if profile.pause and profile.pause.starts_at <= self._host.now():
            capacity = Capacity(tuple(replace(shape, free=()) for shape in capacity.shapes))
        self._announcer.announce(
            replace(showing.public_capacity(capacity, policy_set.public), terms=self._edition)
        )

    def limits(self, org: Org) -> Limits | None:
        return self._offer(org)[1]

    def offers(self, app: str, version: str | None) -> bool:
        return bool(select(self._announcer.profile.apps, app, version))

    def would_refuse(self, home: Principal, room: Room) -> bool:
        """Whether the policy now in force would refuse room that was given earlier."""
        request = Request(room.app, nodes=room.nodes if room.nodes > 1 else None)
        job = JobAd(home, home, request, room.resources, room.runtime_s)
        return isinstance(self.judge(job, whole=False), Refusal)

    def judge(self, job: JobAd, whole: bool) -> NodeAd | Refusal:
        """Whether the job could run here if the cluster were empty. Unless `whole`, by its app and size alone."""
        if self._announcer.profile.leaving and job.home != self._view.me:
            return Refusal("it is leaving the overlay")
        if not (job.resources.cpu and job.resources.memory_mib):
            return Refusal("a job must ask for a CPU and some memory")
        view, profile, terms = self._view, self._profile(), self._offer(job.home.org)[0]
        home = view.clusters.get(job.home)
        now = cluster_time(self._host.now(), profile.utc_offset_s)
        place = now, view.rtt_ms(home) if home else None, view.layout.groups.get(view.me)
        home_group = view.layout.groups.get(job.home)
        # The jobs of a batch differ only in their parameters, of which a policy sees just a command's software.
        alike = encode(replace(job.request, params={})), job.owner, job.home, job.resources, job.runtime_s
        key = (
            *alike,
            job.groups,
            job.data,
            job.request.images,
            job.request.uses_conda,
            whole,
            place,
            now.offset_s,
            home_group,
        )
        if self._last_judged and self._last_judged[0] is terms and self._last_judged[1] == key:
            return self._last_judged[2]
        found = self._match(dataclasses.replace(job, group=home_group), terms, whole, *place)
        self._last_judged = terms, key, found
        return found

    def _match(
        self, job: JobAd, terms: Terms, whole: bool, now: AbsTime, rtt_ms: float | None, group: str | None
    ) -> NodeAd | Refusal:
        if terms.gate and not whole:
            terms = replace(terms, gate=Gate(terms.gate.apps))
            # The job may be that user's. Only the grant tells.
            if terms.unisolated and terms.unisolated.user:
                terms = replace(terms, unisolated=None)
        profile = self._profile()
        description = Description(self._view.me, terms, profile.apps, now, rtt_ms, group, profile.features)
        found = match(job, description, _SENT)
        return Refusal(sentence(explain(found))) if isinstance(found, Objection) else found

    def _offer(self, org: Org) -> tuple[Terms, Limits | None]:
        policy_set, profile = self._policies(), self._profile()
        # Compare the policy set, which is a new object after each edit. An `Accept` would not do, since 1 == true.
        self._review()
        unisolated = self._unisolated()
        basis = policy_set, profile, unisolated, self._size, self._nodes, self._partitions
        known = self._offers.get(org)
        if known is None or known[0] != basis:
            accept = policy_set(org).accept
            limits = None
            if accept:
                totals = showing.totals(accept, self._shapes)
                limits = Limits(accept.quota, accept.user_quota, accept.share or 1, totals)
            partitions = self._partitions.get(self.booking(org))
            terms = showing.terms_of(accept, profile, self._shapes, self._size, partitions)
            if accept and unisolated:
                is_hers = unisolated.user is not None and unisolated.user.org == org
                terms = replace(terms, unisolated=unisolated if is_hers else replace(unisolated, user=None))
            self._offers[org] = known = basis, terms, limits
        return known[1:]

    def _unisolated(self) -> Unisolated | None:
        return self._backend.unisolated(self._apps())

    async def show(self, asked: Asked[Nothing]) -> Terms:
        return showing.announced(self._offer(asked.by.org)[0])
