"""Watches a cluster's nodes, pods, quotas and LimitRanges, and keeps its supply up to date."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lidc_agent.backends import machine
from lidc_agent.backends.interface import Supply
from lidc_agent.backends.kubernetes import capacity, pods
from lidc_agent.backends.kubernetes.api import Api
from lidc_agent.backends.kubernetes.limits import PodLimits
from lidc_agent.backends.kubernetes.manifest import AGENT_LABEL, ATTEMPT_LABEL
from lidc_agent.backends.kubernetes.mirror import Mirror
from lidc_agent.backends.kubernetes.objects import LimitRange, Node, Object, Pod, Quota
from lidc_agent.backends.options import KubernetesOptions
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.protocol.partitions import Booking
from lidc_agent.protocol.resources import Resources

log = logging.getLogger(__name__)

# Counting a large cluster's pods takes a while, and gets at most this share of the time.
COUNTING_SHARE = 0.1
_UNASKED = Supply(problem="Kubernetes has not answered yet", runs_images=True)


class Cluster:
    def __init__(self, api: Api, options: KubernetesOptions, most: Resources, agent: str) -> None:
        self._options = options
        self._most = most
        self._agent = agent
        self._tasks = Tasks()
        self._counts = Changes()
        self._stale = asyncio.Event()
        self.pods = Mirror(api, api.path("pods"), Pod)
        self.nodes = Mirror(api, "/api/v1/nodes", Node)
        self._quotas = Mirror(api, api.path("resourcequotas"), Quota)
        self._limit_ranges = Mirror(api, api.path("limitranges"), LimitRange)
        unfinished = "status.phase!=Succeeded,status.phase!=Failed"
        self._all_pods = Mirror(api, "/api/v1/pods", Pod, fieldSelector=unfinished)
        # Those of the policies that choose nodes.
        self._bookings: frozenset[Booking] = frozenset()
        self.supply = _UNASKED
        self.attributes = machine.attributes(system="Linux")

    @property
    def sees_nodes(self) -> bool:
        return not (self.nodes.forbidden or self._all_pods.forbidden)

    @property
    def limits(self) -> PodLimits:
        return PodLimits(self._limit_ranges.items.values(), self._options.gpu_resource)

    def reconfigure(self, options: KubernetesOptions, most: Resources) -> None:
        self._options, self._most = options, most
        self._stale.set()

    async def start(
        self, pod_changed: Callable[[Pod | None], None], changed: Callable[[], None], wait_s: float
    ) -> None:
        def stale(item: Object | None) -> None:
            self._stale.set()

        def in_namespace(pod: Pod | None) -> None:
            self._stale.set()
            pod_changed(pod)

        self._tasks.start(self.pods.run(in_namespace))
        for mirror in (self.nodes, self._quotas, self._limit_ranges, self._all_pods):
            self._tasks.start(mirror.run(stale))
        self._tasks.start(self._count(changed))
        await self._counts.until(lambda: self.supply is not _UNASKED, wait_s)

    def expect(self, bookings: frozenset[Booking]) -> None:
        self._bookings = frozenset(booking for booking in bookings if booking.node_selector)
        self._stale.set()

    async def close(self) -> None:
        await self._tasks.close()

    def _silent_attempts(self) -> frozenset[str]:
        nodes = (
            {} if self.nodes.forbidden else {node.metadata.name: node for node in self.nodes.items.values()}
        )
        return frozenset(
            pod.metadata.labels.get(ATTEMPT_LABEL, "")
            for pod in self.pods.items.values()
            if pod.metadata.labels.get(AGENT_LABEL) == self._agent
            and pods.is_silent(pod, nodes.get(pod.spec.node_name))
        )

    async def _count(self, changed: Callable[[], None]) -> None:
        mirrors: tuple[Mirror[Any], ...] = (
            self.pods,
            self.nodes,
            self._quotas,
            self._limit_ranges,
            self._all_pods,
        )
        while True:
            await self._stale.wait()
            self._stale.clear()
            if not all(mirror.listed or mirror.error for mirror in mirrors):
                continue
            began, nodes = monotonic(), list(self.nodes.items.values())
            supply = await asyncio.to_thread(
                capacity.supply,
                self._options,
                self._most,
                self._agent,
                nodes if self.sees_nodes else None,
                list(self._all_pods.items.values()),
                list(self.pods.items.values()),
                list(self._quotas.items.values()),
                bookings := self._bookings,
            )
            most = self.limits.most
            supply = replace(supply, most_per_attempt=most, runs_images=True, silent=self._silent_attempts())
            if bookings:
                supply = replace(supply, limits=capacity.Pools.of(supply))
            if not (most.cpu and most.memory_mib):
                problem = (
                    "the namespace's LimitRange allows a pod less than 1 CPU, or no memory; raise its `max`"
                )
                supply = replace(supply, nodes=(), problem=problem)
            if errors := [m.error for m in mirrors if m.error and (m is self.pods or not m.forbidden)]:
                supply = replace(supply, nodes=(), problem=str(errors[0]))
            if supply.problem not in (None, self.supply.problem):
                log.warning("%s", supply.problem)
            usable = (node for node in nodes if capacity.is_usable(node, self._options))
            for arch, _ in Counter(
                node.metadata.labels.get("kubernetes.io/arch") for node in usable
            ).most_common(1):
                self.attributes = machine.attributes(arch, "Linux") if arch else self.attributes
            if supply != self.supply:
                self.supply = supply
                changed()
            self._counts.notify()
            await asyncio.sleep(max(0.02, (monotonic() - began) / COUNTING_SHARE))
