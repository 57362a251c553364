"""The attributes by which a job and a cluster see each other."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from lidc_agent.classad import Ad
from lidc_agent.errors import UsageError
from lidc_agent.protocol.gossip import Capacity, Profile
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources

JOB_ATTRIBUTES = (
    *("Owner", "Org", "Cluster", "App"),
    *("RequestCpus", "RequestMemory", "RequestDisk", "RequestGpus", "RequestRuntime"),
)
CLUSTER_ATTRIBUTES = (
    *("Owner", "Org", "Cluster", "Group", "RttMs", "LocalHour"),
    *("Cpus", "Memory", "Disk", "Gpus", "MaxRuntime"),
)
_JOB_FIXED = frozenset(name.lower() for name in JOB_ATTRIBUTES)
_CLUSTER_FIXED = frozenset(name.lower() for name in CLUSTER_ATTRIBUTES)


def check_not_built_in(names: Iterable[str], built_in: Iterable[str]) -> None:
    fixed = {name.lower(): name for name in built_in}
    for name in names:
        if name.lower() in fixed:
            raise UsageError(f"the attribute {fixed[name.lower()]} is built in, and cannot be set")


@dataclass(frozen=True)
class JobAd:
    owner: Principal
    home: Principal
    request: Request
    resources: Resources
    runtime_s: int | None

    @cached_property
    def ad(self) -> Ad:
        return Ad(
            {name: value for name, value in self.request.attrs.items() if name.lower() not in _JOB_FIXED}
            | ({"RequestRuntime": self.runtime_s} if self.runtime_s else {})
            | {
                "Owner": self.owner.name,
                "Org": self.owner.org.name,
                "Cluster": str(self.home),
                "App": self.request.app,
                "RequestCpus": self.resources.cpu,
                "RequestMemory": self.resources.memory_mib,
                "RequestDisk": self.resources.disk_mib * 1024,
                "RequestGpus": self.resources.gpu,
            }
        )


def cluster_ad(
    cluster: Principal,
    profile: Profile,
    capacity: Capacity,
    wanted: Resources,
    rtt_ms: float | None,
    now: float,
) -> Ad:
    """`Cpus` and its kin describe the largest node that the job fits on."""
    sizes = [shape.size for shape in capacity.shapes if wanted.fits(shape.size)]
    size = max(sizes, key=lambda size: (size.cpu, size.memory_mib), default=Resources())
    return Ad(
        {name: value for name, value in profile.attributes.items() if name.lower() not in _CLUSTER_FIXED}
        | ({} if rtt_ms is None else {"RttMs": rtt_ms})
        | ({"MaxRuntime": profile.max_runtime_s} if profile.max_runtime_s else {})
        | {
            "Org": cluster.org.name,
            "Cluster": str(cluster),
            "LocalHour": int((now + profile.utc_offset_s) // 3600 % 24),
            "Cpus": size.cpu,
            "Memory": size.memory_mib,
            "Disk": size.disk_mib * 1024,
            "Gpus": size.gpu,
        }
    )
