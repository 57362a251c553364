"""Works out from nodes, pods and quotas how much room is left for our jobs. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from kubernetes.utils.quantity import parse_quantity
from msgspec.structs import replace

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import ComputeNode, Supply
from lidc_agent.backends.kubernetes import objects
from lidc_agent.backends.kubernetes.manifest import AGENT_LABEL, ATTEMPT_LABEL
from lidc_agent.backends.kubernetes.objects import Amounts, Pod, Quota, Scope, Taint
from lidc_agent.backends.options import KubernetesOptions, Toleration
from lidc_agent.protocol.partitions import NO_BOOKING, Booking, Partition, grouped
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.units import MIB

# Amounts by Kubernetes' names, in thousandths.
Milli = Counter[str]


def supply(
    options: KubernetesOptions,
    most: Resources,
    agent: str,
    nodes: Iterable[objects.Node] | None,
    all_pods: Iterable[Pod],
    namespace_pods: Iterable[Pod],
    quotas: Iterable[Quota],
    bookings: Iterable[Booking] = (),
) -> Supply:
    """`nodes` is None without the right to see them: then the quota or `most` counts as one node."""
    others = [
        pod for pod in namespace_pods if not pod.ended and pod.metadata.labels.get(AGENT_LABEL) != agent
    ]
    total, most_attempts = _total(options, most, quotas, others)
    pools = {_pool(booking): options.under(booking) for booking in (NO_BOOKING, *bookings)}
    every_pool = frozenset(pools)
    found, placed, problem = (
        [ComputeNode(size.resources, Resources(), every_pool) for size in options.scales_to],
        set(),
        None,
    )
    if nodes is not None:
        taken: defaultdict[str, Milli] = defaultdict(Counter)
        for pod in (pod for pod in all_pods if pod.spec.node_name and not pod.ended):
            taken[pod.spec.node_name].update(_of_pod(pod, "requests"))
            if pod.metadata.labels.get(AGENT_LABEL) == agent:
                placed.add(pod.metadata.labels.get(ATTEMPT_LABEL, ""))
        for node in nodes:
            if in_pools := frozenset(name for name, its in pools.items() if is_usable(node, its)):
                whole = _milli(node.status.allocatable)
                free = whole - taken[node.metadata.name]
                room = _resources(free, options) if free["pods"] else Resources()
                found.append(ComputeNode(_resources(whole, options), room, in_pools))
        if not found:
            problem = "no node is ready, schedulable and matched by `node_selector` and `tolerations`"
    elif total.size.cpu < UNLIMITED.cpu and total.size.memory_mib < UNLIMITED.memory_mib:
        size = total.size if total.size.gpu < UNLIMITED.gpu else replace(total.size, gpu=0)
        found.append(ComputeNode(size, size, every_pool))
    else:
        problem = (
            "the agent may not list nodes and pods, and no ResourceQuota bounds CPU and memory; "
            "set `cpu` and `mem` under [resources]"
        )
    return Supply(tuple(found), frozenset(placed), total, most_attempts, options.queue, problem=problem)


@dataclass(frozen=True)
class Pools:
    """The nodes that each policy's `node_selector` leaves to its org."""

    by_selector: Mapping[str, Partition]

    @staticmethod
    def of(supply: Supply) -> "Pools":
        names = frozenset[str]().union(*(node.partitions for node in supply.nodes))
        sized = [(node.size.capped(supply.most_per_attempt), node.partitions) for node in supply.nodes]
        return Pools(
            {name: Partition(grouped((size, 1) for size, its in sized if name in its)) for name in names}
        )

    def partitions(self, app: App, booking: Booking) -> Mapping[str, Partition]:
        return {_pool(booking): self.by_selector.get(_pool(booking), Partition())}


def _pool(booking: Booking) -> str:
    return ",".join(f"{key}={value}" for key, value in booking.node_selector)


def is_usable(node: objects.Node, options: KubernetesOptions) -> bool:
    labels = node.metadata.labels
    return (
        options.node in (None, node.metadata.name)
        and not node.spec.unschedulable
        and node.status.condition("Ready") is not None
        and labels.get("kubernetes.io/os", "linux") == "linux"
        and all(labels.get(key) == value for key, value in options.node_selector.items())
        and all(
            taint.effect == "PreferNoSchedule" or any(_tolerates(t, taint) for t in options.tolerations)
            for taint in node.spec.taints
        )
    )


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )


def _total(
    options: KubernetesOptions, most: Resources, quotas: Iterable[Quota], others: list[Pod]
) -> tuple[ComputeNode, int | None]:
    """Others' use is summed from their pods: the quota's own count includes ours, and lags behind them."""
    size = free = most
    counts = []
    fields = {"cpu": (0, 1000), "memory": (1, 1000 * MIB), options.gpu_resource: (3, 1000)}
    ours = Pod(spec=objects.PodSpec(priority_class_name=options.priority_class or ""))
    for quota in (quota for quota in quotas if _covers(quota, ours, timed=None)):
        covered = [pod for pod in others if _covers(quota, pod, pod.spec.active_deadline_seconds is not None)]
        for key, hard in _milli(quota.spec.hard).items():
            kind, name = key.split(".", 1) if key.startswith(("requests.", "limits.")) else ("requests", key)
            if key in ("pods", "count/pods"):
                counts.append(max(0, hard // 1000 - len(covered)))
            elif name in fields:
                index, unit = fields[name]
                used = sum(_of_pod(pod, kind)[name] for pod in covered)
                size = size.capped(_only(index, hard // unit))
                free = free.capped(_only(index, max(0, hard - used) // unit))
    return ComputeNode(size, free), min(counts, default=None)


def _only(index: int, amount: int) -> Resources:
    return Resources(*(amount if at == index else rest for at, rest in enumerate(UNLIMITED.amounts())))


def _covers(quota: Quota, pod: Pod, timed: bool | None) -> bool:
    """Our own pods may or may not have a deadline, so for them `timed` is None and both kinds of quota count."""

    def holds(scope: Scope) -> bool:
        priority = pod.spec.priority_class_name
        by_priority = {
            "In": priority in scope.values,
            "NotIn": priority not in scope.values,
            "Exists": bool(priority),
            "DoesNotExist": not priority,
        }
        return {
            "PriorityClass": by_priority.get(scope.operator, False),
            "Terminating": timed is not False,
            "NotTerminating": timed is not True,
            "NotBestEffort": True,
        }.get(scope.scope_name, False)

    return all(map(holds, [*map(Scope, quota.spec.scopes), *quota.spec.scope_selector.match_expressions]))


def _of_pod(pod: Pod, kind: str) -> Milli:
    """As the scheduler counts: sidecars run throughout, and each other init container runs by itself."""

    def of(amounts: Amounts) -> Milli:
        return _milli(getattr(amounts, kind))

    running: Milli = Counter()
    peak: Milli = Counter()
    for container in pod.spec.init_containers:
        if container.restart_policy == "Always":
            running += of(container.resources)
        else:
            peak |= running + of(container.resources)
    for container in pod.spec.containers:
        running += of(container.resources)
    return (running | peak | of(pod.spec.resources)) + _milli(pod.spec.overhead) + Counter(pods=1000)


def _milli(quantities: Mapping[str, str]) -> Milli:
    return Counter({name: _thousandths(text) for name, text in quantities.items()})


@lru_cache(maxsize=4096)
def _thousandths(text: str) -> int:
    amount: Decimal = parse_quantity(text)  # type: ignore[no-untyped-call]
    return math.ceil(amount * 1000)


def _resources(amounts: Milli, options: KubernetesOptions) -> Resources:
    """A job's files are on the shared volume, so a node sets no bound on disk."""
    gpus = amounts[options.gpu_resource] // 1000
    return Resources(amounts["cpu"] // 1000, amounts["memory"] // (1000 * MIB), UNLIMITED.disk_mib, gpus)
