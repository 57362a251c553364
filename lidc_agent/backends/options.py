"""The [kubernetes] and [slurm] tables of lidc.toml. docs/backends.md explains them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from lidc_agent.protocol.codec import Count
from lidc_agent.protocol.partitions import Booking
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.units import parse_mib

_Places = Annotated[int, Meta(ge=0, le=10_000)]


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SlurmOptions(Table, frozen=True):
    # One or several, with commas. By default, Slurm's default partition.
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    setup: tuple[str, ...] = ()
    apptainer: bool = False
    queue: _Places = 32
    poll: str = "10s"


class Toleration(Table, frozen=True, rename="camel", omit_defaults=True):
    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    toleration_seconds: int | None = None


class NodeSize(Table, frozen=True):
    cpu: Count
    mem: str
    gpu: Count = 0

    @property
    def resources(self) -> Resources:
        return Resources(self.cpu, parse_mib(self.mem), UNLIMITED.disk_mib, self.gpu)


class KubernetesOptions(Table, frozen=True):
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    claim: str = "lidc-lake"
    # Where the claim's volume is on the agent's machine. By default, it is the work folder.
    mounted_at: str | None = None
    # The one node that can mount the claim, if it is ReadWriteOnce.
    node: str | None = None
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    priority_class: str | None = None
    pull_secrets: tuple[str, ...] = ()
    pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    gpu_resource: str = "nvidia.com/gpu"
    cluster_domain: str = "cluster.local"
    queue: _Places = 0
    scales_to: tuple[NodeSize, ...] = ()
    schedule_timeout: str | None = None
    pull_timeout: str = "1m"
    start_timeout: str = "30m"

    def under(self, booking: Booking) -> "KubernetesOptions":
        """With what one org's policy sets."""
        return structs.replace(
            self,
            node_selector=self.node_selector | dict(booking.node_selector),
            priority_class=booking.priority_class or self.priority_class,
        )
