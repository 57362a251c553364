"""Watches a cluster's nodes, pods and quotas, and keeps its supply up to date."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lidc_agent.backends import machine
from lidc_agent.backends.interface import Supply
from lidc_agent.backends.kubernetes import capacity
from lidc_agent.backends.kubernetes.api import Api
from lidc_agent.backends.kubernetes.mirror import Mirror
from lidc_agent.backends.kubernetes.objects import Node, Object, Pod, Quota
from lidc_agent.backends.options import KubernetesOptions
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.protocol.resources import Resources

log = logging.getLogger(__name__)

# Counting a large cluster's pods takes a while, and gets at most this share of the time.
COUNTING_SHARE = 0.1
_UNASKED = Supply(problem="Kubernetes has not answered yet")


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
        unfinished = "status.phase!=Succeeded,status.phase!=Failed"
        self._all_pods = Mirror(api, "/api/v1/pods", Pod, fieldSelector=unfinished)
        self.supply = _UNASKED
        self.attributes = machine.attributes(system="Linux")

    @property
    def sees_nodes(self) -> bool:
        return not (self.nodes.forbidden or self._all_pods.forbidden)

    async def start(
        self, pod_changed: Callable[[Pod | None], None], changed: Callable[[], None], wait_s: float
    ) -> None:
        def stale(item: Object | None) -> None:
            self._stale.set()

        def in_namespace(pod: Pod | None) -> None:
            self._stale.set()
            pod_changed(pod)

        self._tasks.start(self.pods.run(in_namespace))
        for mirror in (self.nodes, self._quotas, self._all_pods):
            self._tasks.start(mirror.run(stale))
        self._tasks.start(self._count(changed))
        await self._counts.until(lambda: self.supply is not _UNASKED, wait_s)

    async def close(self) -> None:
        await self._tasks.close()

    async def _count(self, changed: Callable[[], None]) -> None:
        mirrors: tuple[Mirror[Any], ...] = (self.pods, self.nodes, self._quotas, self._all_pods)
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
            )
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
