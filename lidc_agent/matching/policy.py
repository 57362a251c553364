"""Works out the policy for each org: its own file on top of _all.toml, limited by the org policy if there is one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from lidc_agent.matching.rules import Guard, guard_of
from lidc_agent.protocol.gossip import Attributes
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.partitions import NO_BOOKING, Booking
from lidc_agent.protocol.terms import Gate, OrgPolicy, Partner, Quota

# No org can have this name.
ALL = "_all"
S = TypeVar("S", bound=Struct)


class Show(Struct, frozen=True):
    """Attributes that an org sees, and the most that it sees of any node."""

    attributes: Attributes = {}
    cpu: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    gpu: int | None = None
    max_runtime_s: int | None = None


class Accept(Struct, frozen=True):
    """An [accept] table: which of an org's jobs may run here, and within what limits."""

    gate: Gate = Gate()
    quota: Quota = Quota()
    user_quota: Quota = Quota()
    share: float | None = None
    rank: str | None = None
    # Alternatives, of which a job must suit one.
    show: tuple[Show, ...] = (Show(),)
    any_code: bool = False
    booking: Booking = NO_BOOKING


class PolicyFile(Struct, frozen=True):
    """One file. `org` is None for _all.toml."""

    org: Org | None
    send: Gate | None = None
    accept: Accept | None = None
    # The tables that take nothing from _all.toml.
    exempt: tuple[str, ...] = ()
    groups: Mapping[str, tuple[str, ...]] = {}
    blocked: tuple[str, ...] = ()
    # The org's users who may run nothing here.
    barred_users: tuple[str, ...] = ()


@dataclass(frozen=True)
class Policy:
    """The terms in force with one org."""

    # A job must pass each. With none, no job goes.
    send: tuple[Gate, ...] = ()
    accept: Accept | None = None

    @cached_property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(map(guard_of, self.send))


_CLOSED = Policy()


class PolicySet:
    """All the policies of an agent. Call it with an org to get the policy for that org."""

    def __init__(
        self, own: Org, files: Mapping[str, PolicyFile | None], org_policy: OrgPolicy | None = None
    ) -> None:
        """`files` is keyed by name, with None for a broken file. `org_policy` is one that another agent published."""
        self.own, self.org_policy = own, org_policy
        named = {name.lower(): file for name, file in files.items()}
        common, ours = named.get(ALL, PolicyFile(None)), named.get(own.name.lower(), PolicyFile(own))
        self.public = common.accept.show if common and common.accept else (Show(),)
        self.blocked = frozenset(
            (*(common.blocked if common else ()), *(org_policy.blocked if org_policy else ()))
        )
        self.groups = dict(org_policy.groups if org_policy else ours.groups if ours else {})
        self._policies: dict[Org, Policy] = {}
        written = {file.org: file for file in (*files.values(), ours) if file and file.org}
        published = {partner.org: partner.send for partner in org_policy.partners} if org_policy else None
        for org in (written if published is None else published) if common else ():
            file = written.get(org, PolicyFile(org))
            if common and org.key not in self.blocked and named.get(org.name.lower(), file):
                self._policies[org] = self._merged(file, common, published)
        self._members: dict[str, list[str]] = {}
        for group, users in self.groups.items():
            for user in set(map(str.lower, users)):
                self._members.setdefault(user, []).append(group)

    def __call__(self, org: Org) -> Policy:
        """Between orgs the default is no. Our own is open, as far as its file and _all.toml leave it."""
        return self._policies.get(org, _CLOSED)

    @property
    def partners(self) -> list[Org]:
        return [org for org in self._policies if org != self.own]

    @cached_property
    def bookings(self) -> frozenset[Booking]:
        return frozenset(policy.accept.booking for policy in self._policies.values() if policy.accept)

    def groups_of(self, user: str) -> tuple[str, ...]:
        return tuple(self._members.get(user.lower(), ()))

    def as_org_policy(self, version: int) -> OrgPolicy:
        partners = (Partner(org, next(iter(policy.send), None)) for org, policy in self._policies.items())
        return OrgPolicy(version, tuple(partners), self.groups, tuple(sorted(self.blocked)))

    def _merged(
        self, file: PolicyFile, common: PolicyFile, published: Mapping[Org, Gate | None] | None
    ) -> Policy:
        assert file.org
        own = file.org == self.own
        under_send = (None if "send" in file.exempt else common.send) or Gate()
        under_accept = (None if "accept" in file.exempt else common.accept) or Accept()
        local = _gate_over(under_send, file.send or Gate())
        send: tuple[Gate, ...] = (local,) if own or file.send else ()
        if published is not None:
            send = (bound, local) if (bound := published[file.org]) else ()
        accept = _accept_over(under_accept, file.accept or Accept()) if own or file.accept else None
        if accept:
            accept = replace(accept, gate=replace(accept.gate, barred=file.barred_users), any_code=own)
        return Policy(send, accept)


def _over(under: S, over: S) -> S:
    return replace(under, **{key: value for key, value in asdict(over).items() if value is not None})


def _gate_over(under: Gate, over: Gate) -> Gate:
    people = under if over.users is None and over.groups is None else over
    return replace(
        _over(under, over), users=people.users, groups=people.groups, rules=under.rules + over.rules
    )


def _accept_over(under: Accept, over: Accept) -> Accept:
    return replace(
        _over(under, over),
        gate=_gate_over(under.gate, over.gate),
        booking=replace(
            under.booking, **{key: value for key, value in asdict(over.booking).items() if value}
        ),
        quota=_over(under.quota, over.quota),
        user_quota=_over(under.user_quota, over.user_quota),
        show=tuple(
            replace(_over(low, high), attributes=low.attributes | high.attributes)
            for low in under.show
            for high in over.show
        ),
    )
