"""Reads the partitions, the reservations and the cluster-wide settings from scontrol."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from cachetools import LRUCache

from lidc_agent.backends.slurm import commands
from lidc_agent.backends.slurm.commands import names, number, seconds

_hostlists: LRUCache[str, frozenset[str]] = LRUCache(1024)


@dataclass(frozen=True)
class Access:
    """A partition's AllowAccounts and DenyAccounts, or the like."""

    # None allows all.
    allowed: frozenset[str] | None = None
    denied: frozenset[str] = frozenset()

    def admits(self, held: frozenset[str]) -> bool:
        """Slurm ignores the denied if any are allowed by name."""
        return held.isdisjoint(self.denied) if self.allowed is None else not held.isdisjoint(self.allowed)


@dataclass(frozen=True)
class MemoryCeiling:
    per_node_mib: int | None = None
    per_cpu_mib: int | None = None


@dataclass(frozen=True)
class PartitionSettings:
    is_default: bool = False
    is_up: bool = True
    max_time_s: int | None = None
    default_time_s: int | None = None
    min_nodes: int = 1
    max_nodes: int | None = None
    max_cpus_per_node: int | None = None
    memory: MemoryCeiling = MemoryCeiling()
    # The QOS whose limits hold for every job in it.
    qos: str = ""
    accounts: Access = Access()
    qoses: Access = Access()
    groups: Access = Access()
    needs_reservation: bool = False


@dataclass(frozen=True)
class Reservation:
    nodes: frozenset[str]
    starts_at: int
    ends_at: int
    is_maintenance: bool
    # Fewer than its nodes have, if it takes only some of their cores.
    cpus: int


@dataclass(frozen=True)
class ClusterSettings:
    name: str = ""
    version: tuple[int, ...] = ()
    memory: MemoryCeiling = MemoryCeiling()
    # Of AccountingStorageEnforce: associations, limits and qos.
    enforced: frozenset[str] = frozenset()
    has_accounting: bool = False


async def partitions() -> dict[str, PartitionSettings]:
    return parse_partitions(await commands.run("scontrol", "--oneliner", "--all", "show", "partition"))


def parse_partitions(out: str) -> dict[str, PartitionSettings]:
    return {
        found["PartitionName"]: PartitionSettings(
            is_default=found.get("Default") == "YES",
            is_up=found.get("State") == "UP",
            max_time_s=seconds(found.get("MaxTime", "")),
            default_time_s=seconds(found.get("DefaultTime", "")),
            min_nodes=number(found.get("MinNodes", "")) or 1,
            max_nodes=number(found.get("MaxNodes", "")),
            max_cpus_per_node=number(found.get("MaxCPUsPerNode", "")),
            memory=_memory(found),
            qos=found.get("QoS", "").replace("N/A", "").lower(),
            accounts=_access(found, "Accounts"),
            qoses=_access(found, "Qos"),
            groups=_access(found, "Groups"),
            needs_reservation=found.get("ReqResv") == "YES",
        )
        for found in commands.records(out)
        if "PartitionName" in found
    }


async def reservations() -> tuple[Reservation, ...]:
    """Our jobs use no reservation, so every one keeps them off its nodes."""
    found = []
    for record in commands.records(await commands.run("scontrol", "--oneliner", "show", "reservation")):
        starts_at, ends_at = number(record.get("StartTime", "")), number(record.get("EndTime", ""))
        flags, hostlist = names(record.get("Flags", "")), record.get("Nodes", "(null)")
        cpus = re.search(r"\bcpu=(\d+)", record.get("TRES", ""))
        # Slurm may put our jobs into a magnetic one, and goes on listing one that has ended while it has jobs.
        holds = "magnetic" not in flags and (ends_at or 0) > time.time()
        if holds and starts_at and ends_at and cpus and hostlist not in ("", "(null)"):
            if "time_float" in flags:  # It moves with the clock. Whole minutes change less often.
                starts_at, ends_at = starts_at // 60 * 60, ends_at // 60 * 60
            found.append(
                Reservation(await _hosts(hostlist), starts_at, ends_at, "maint" in flags, int(cpus[1]))
            )
    return tuple(found)


async def cluster() -> ClusterSettings:
    out = await commands.run("scontrol", "show", "config")
    found = dict(re.findall(r"^(\w+) *= (.*)$", out, re.MULTILINE))
    return ClusterSettings(
        found.get("ClusterName", ""),
        tuple(map(int, re.findall(r"\d+", found.get("SLURM_VERSION", ""))[:2])),
        _memory(found),
        names(found.get("AccountingStorageEnforce", "")),
        "slurmdbd" in found.get("AccountingStorageType", ""),
    )


async def _hosts(hostlist: str) -> frozenset[str]:
    """Expand `n[01-16]`. scontrol does that without asking the controller."""
    if hostlist not in _hostlists:
        _hostlists[hostlist] = frozenset(
            (await commands.run("scontrol", "show", "hostnames", hostlist)).split()
        )
    return _hostlists[hostlist]


def _memory(found: Mapping[str, str]) -> MemoryCeiling:
    return MemoryCeiling(*(number(found.get(key, "")) or None for key in ("MaxMemPerNode", "MaxMemPerCPU")))


def _access(found: Mapping[str, str], subject: str) -> Access:
    allowed = found.get(f"Allow{subject}", "ALL")
    return Access(None if allowed == "ALL" else names(allowed), names(found.get(f"Deny{subject}", "")))
