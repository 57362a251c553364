"""Works out what a job can get in each partition, as Slurm would. No I/O.

A job's time and size are bounded by the partition, by its QOS, by the job's QOS and by the association. Of the last
three, the first that sets a limit decides it. A reservation closes its nodes to jobs that would still be running.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import ComputeNode
from lidc_agent.backends.slurm.accounting import PER_JOB, Accounting, Association, JobLimits, Qos
from lidc_agent.backends.slurm.configuration import (
    ClusterSettings,
    MemoryCeiling,
    PartitionSettings,
    Reservation,
)
from lidc_agent.backends.slurm.nodes import Node
from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.partitions import NO_BOOKING, Booking, Closure, Partition, grouped, shortest
from lidc_agent.protocol.request import MAX_NODES
from lidc_agent.protocol.resources import UNLIMITED, Resources

# Of one partition. Its nodes with later reservations count as closing with the last of these.
MAX_CLOSURES = 4
# From this version on, AllowAccounts and DenyAccounts cover an account's children.
_HIERARCHICAL_ACCESS = (23, 2)
_TRES = ("cpu", "mem", "", "gres/gpu")
_MAINTENANCE = "reserved for maintenance"


class Target(Model, frozen=True):
    """Where jobs are submitted, and under which account. Whatever is empty is left to Slurm."""

    partitions: tuple[str, ...] = ()
    account: str = ""
    qos: str = ""

    def under(self, booking: Booking) -> "Target":
        return Target(
            booking.partitions or self.partitions, booking.account or self.account, booking.qos or self.qos
        )


class Route(NamedTuple):
    """How one job is submitted."""

    partitions: tuple[str, ...]
    runtime_s: int | None
    asks_for_memory: bool = True


@dataclass(frozen=True)
class Site:
    """What Slurm has told us of itself."""

    settings: ClusterSettings = field(default_factory=ClusterSettings)
    partitions: Mapping[str, PartitionSettings] = field(default_factory=dict)
    reservations: tuple[Reservation, ...] = ()
    # None if Slurm enforces nothing, or if sacctmgr does not answer.
    accounting: Accounting | None = None
    nodes: Mapping[str, Node] = field(default_factory=dict)
    # The agent's Unix groups.
    groups: frozenset[str] = frozenset()

    def named(self, target: Target) -> tuple[str, ...]:
        """The target's partitions, or else the default one."""
        return target.partitions or tuple(name for name, found in self.partitions.items() if found.is_default)


@dataclass(frozen=True)
class SlurmLimits:
    site: Site
    target: Target
    # Closes every node, as when the controller is down.
    closure: Closure | None = None
    # Those of the policies.
    bookings: frozenset[Booking] = frozenset()
    _known: dict[Target, dict[str, Partition]] = field(default_factory=dict, compare=False)

    def partitions(self, app: App, booking: Booking = NO_BOOKING) -> Mapping[str, Partition]:
        found = self._of(self.target_of(app, booking))
        # The nodes of one job share the nodes' network, which an app for users' own code is not given unasked.
        if app.offer.user_code and not (app.network or app.allows_mpi):
            return {name: replace(partition, max_nodes=1) for name, partition in found.items()}
        return found

    def target_of(self, app: App, booking: Booking) -> Target:
        """An app's own partition never takes a job out of those to which its org's policy confines it."""
        target, own = self.target.under(booking), app.site.partition
        if own and (own in booking.partitions or not booking.partitions):
            return replace(target, partitions=(own,))
        return target

    def route(
        self, target: Target, size: Resources, nodes: int, runtime_s: int | None, now: float
    ) -> Route | None:
        """Only the partitions that can run the job, since Slurm reports just one's reason. None if there is none."""
        partitions = self._of(target)
        fitting = [key for key, one in partitions.items() if not one.obstacle(size, nodes, runtime_s, now)]
        if not fitting:
            return None
        first = _name(fitting[0])
        default_s = self.site.partitions[first].default_time_s
        if (
            not runtime_s
            and default_s
            and any(default_s > (partitions[k].max_runtime_s or default_s) for k in fitting)
        ):
            # Slurm would give it the first partition's DefaultTime, even where that is over a limit.
            return self.route(target, size, nodes, partitions[fitting[0]].default_runtime_s, now)
        has_memory = self._has_real_memory(first)
        names = (
            name for name in dict.fromkeys(map(_name, fitting)) if self._has_real_memory(name) == has_memory
        )
        return Route(tuple(names), runtime_s, has_memory)

    def compute_node(self, name: str, node: Node) -> ComputeNode:
        return ComputeNode(node.size, node.free, self._keys_of[name])

    def problems(self) -> list[str]:
        """For the admin: the partitions that are named, and cannot be used."""
        names = self.site.named(self.target)
        if not names:
            return ["Slurm has no default partition; set `partition` under [slurm] to one from `sinfo`"]
        own = [self._problem(name, self.target) for name in names]
        booked = (self.target.under(booking) for booking in self.bookings)
        others = {self._problem(name, target) for target in booked for name in self.site.named(target)}
        return [
            *filter(None, own),
            *sorted(f"for a policy's [accept.slurm], {text}" for text in others - {"", *own}),
        ]

    def is_usable(self) -> bool:
        targets = (self.target.under(booking) for booking in (NO_BOOKING, *self.bookings))
        return any(not self._problem(name, target) for target in targets for name in self.site.named(target))

    def _problem(self, name: str, target: Target) -> str:
        if name not in self.site.partitions:
            return f"Slurm has no partition {name}; set `partition` to those in `sinfo`"
        if not self.site.partitions[name].is_up:
            return f"Slurm's partition {name} is not up"
        refusal = self._refusal(name, target)
        return refusal and f"Slurm's partition {name} cannot be used: {refusal}"

    def _of(self, target: Target) -> dict[str, Partition]:
        """By key. A partition whose nodes close at different times has a key for each time."""
        if target not in self._known:
            names = (name for name in self.site.named(target) if name in self.site.partitions)
            self._known[target] = {
                key: self._partition(name, target, nodes, closure)
                for name in names
                for key, (nodes, closure) in self._by_closure(name).items()
            }
        return self._known[target]

    def _partition(self, name: str, target: Target, nodes: list[str], closure: Closure | None) -> Partition:
        settings = self.site.partitions[name]
        limits, flags = self._limits(name, target)
        own_time_s = None if "partitiontimelimit" in flags else settings.max_time_s
        max_time_s = shortest(own_time_s, limits.get(("MaxWall", "")))
        ceiling = settings.memory if settings.memory != MemoryCeiling() else self.site.settings.memory
        per_node = _amounts(limits, "MaxTRESPerNode").capped(
            replace(UNLIMITED, cpu=settings.max_cpus_per_node or UNLIMITED.cpu)
        )
        most = _amounts(limits, *PER_JOB)
        sizes = (_within(self.site.nodes[node].size.capped(per_node).capped(most), ceiling) for node in nodes)
        least = Resources(*(limits.get(("MinTRES", tres), 0) for tres in _TRES))
        if not settings.is_up:
            closure = Closure("closed by its admin")
        elif self._refusal(name, target):
            closure = Closure("closed to its agent's Slurm account, which its admin must mend")
        return Partition(
            grouped((size, 1) for size in sizes),
            max_time_s,
            shortest(settings.default_time_s or settings.max_time_s, max_time_s),
            max(settings.min_nodes, limits.get(("MinTRES", "node"), 1)),
            min(
                settings.max_nodes or MAX_NODES, *(limits.get((kind, "node"), MAX_NODES) for kind in PER_JOB)
            ),
            least if least != Resources() else None,
            most if most != UNLIMITED else None,
            closure,
        ).closed(self.closure)

    def _by_closure(self, name: str) -> dict[str, tuple[list[str], Closure | None]]:
        """For each time at which some of the partition's nodes close: those that are open until then."""
        members = {
            node: self._closures.get(node) for node, its in self.site.nodes.items() if name in its.partitions
        }
        by_start = {closure.starts_at: closure for closure in members.values() if closure}
        never = [node for node, closure in members.items() if closure is None]
        found: dict[str, tuple[list[str], Closure | None]] = {name: (never, None)} if never else {}
        for start in reversed(sorted(by_start)[:MAX_CLOSURES]):
            nodes = [
                node for node, closure in members.items() if closure is None or closure.starts_at >= start
            ]
            found[f"{name} {start}"] = nodes, by_start[start]
        return found

    @cached_property
    def _closures(self) -> dict[str, Closure]:
        """The next closure of each node that has one."""
        nodes = self.site.nodes
        found: dict[str, Closure] = {}
        for reservation in sorted(self.site.reservations, key=lambda one: one.starts_at):
            ours = reservation.nodes & nodes.keys()
            if reservation.is_maintenance or reservation.cpus >= sum(nodes[name].size.cpu for name in ours):
                state = _MAINTENANCE if reservation.is_maintenance else "reserved for others"
                found = (
                    dict.fromkeys(ours, Closure(state, reservation.starts_at, reservation.ends_at)) | found
                )
        # PrivateData can hide the reservation itself.
        return {name: Closure(_MAINTENANCE) for name, node in nodes.items() if node.is_in_maintenance} | found

    @cached_property
    def _keys_of(self) -> dict[str, frozenset[str]]:
        keys = dict.fromkeys(self.site.nodes, frozenset[str]())
        for name in frozenset[str]().union(*(node.partitions for node in self.site.nodes.values())):
            for key, (nodes, _) in self._by_closure(name).items():
                keys.update({node: keys[node] | {key} for node in nodes})
        return keys

    def _has_real_memory(self, name: str) -> bool:
        return all(node.has_real_memory for node in self.site.nodes.values() if name in node.partitions)

    def _booking(self, name: str, target: Target) -> tuple[str, Association | None, str]:
        """The account, association and QOS that a job would get. Those that are not known are empty."""
        accounting = self.site.accounting
        account, qos = target.account.lower(), target.qos.lower()
        if accounting is None:
            return account, None, qos
        account = account or accounting.default_account
        found = accounting.associations.get((account, name.lower())) or accounting.associations.get(
            (account, "")
        )
        if found and not qos:
            qos = found.default_qos or (min(found.qoses) if len(found.qoses) == 1 else "normal")
        return account, found, qos

    def _refusal(self, name: str, target: Target) -> str:
        """Why Slurm would start no job of the target in this partition."""
        site, settings = self.site, self.site.partitions[name]
        account, association, qos = self._booking(name, target)
        if settings.needs_reservation:
            return "it takes only jobs with a reservation"
        if "root" not in site.groups and not settings.groups.admits(site.groups):
            return "AllowGroups has none of the agent's groups"
        if site.accounting is None:
            return ""
        if association is None:
            return f"the agent has no association with the account {account or '(none)'} there"
        is_hierarchical = site.settings.version >= _HIERARCHICAL_ACCESS
        if not settings.accounts.admits(
            site.accounting.lineage(account) if is_hierarchical else frozenset([account])
        ):
            return f"it does not allow the account {account}"
        if "qos" in site.settings.enforced and qos not in association.qoses:
            return f"the account {account} may not use the QOS {qos}"
        return "" if settings.qoses.admits(frozenset([qos])) else f"it does not allow the QOS {qos}"

    def _limits(self, name: str, target: Target) -> tuple[JobLimits, frozenset[str]]:
        """The limits in force, and the flags of the job's QOS."""
        accounting = self.site.accounting
        _, association, qos = self._booking(name, target)
        if accounting is None or association is None:
            return {}, frozenset()
        of_job, of_partition = (
            accounting.qoses.get(one, Qos()) for one in (qos, self.site.partitions[name].qos)
        )
        if "limits" not in self.site.settings.enforced:
            return {}, of_job.flags
        weaker, stronger = (of_partition, of_job) if "overpartqos" in of_job.flags else (of_job, of_partition)
        return {**association.limits, **weaker.limits, **stronger.limits}, of_job.flags


def _name(key: str) -> str:
    return key.partition(" ")[0]


def _amounts(limits: JobLimits, *kinds: str) -> Resources:
    return Resources(*(min(limits.get((kind, tres), UNLIMITED.cpu) for kind in kinds) for tres in _TRES))


def _within(size: Resources, ceiling: MemoryCeiling) -> Resources:
    """Under MaxMemPerCPU, Slurm gives a job more CPUs so that it can have its memory."""
    most_mib = ceiling.per_node_mib or (ceiling.per_cpu_mib or size.memory_mib) * size.cpu
    return replace(size, memory_mib=min(size.memory_mib, most_mib))
