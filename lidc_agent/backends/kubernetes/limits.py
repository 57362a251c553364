"""What a namespace's LimitRanges allow one pod to ask for. No I/O.

Our pod has one container, so limits for a container and for a pod are alike. Its requests equal its limits, which
meets any `maxLimitRequestRatio`.
"""

import math
from collections.abc import Iterable
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from lidc_agent.backends.kubernetes.objects import LimitRange
from lidc_agent.protocol.resources import UNLIMITED, Resources
from lidc_agent.units import MIB

_SCRATCH = "ephemeral-storage"
# A pod keeps only its log on its node's own disk.
_SCRATCH_BYTES = 1024 * MIB


class PodLimits:
    def __init__(self, ranges: Iterable[LimitRange], gpu_resource: str) -> None:
        self._gpu = gpu_resource
        self._limits = [
            limit for each in ranges for limit in each.spec.limits or () if limit.type in ("Container", "Pod")
        ]

    @property
    def most(self) -> Resources:
        return Resources(
            self._max("cpu", 1), self._max("memory", MIB), UNLIMITED.disk_mib, self._max(self._gpu, 1)
        )

    def amounts(self, wanted: Resources) -> dict[str, str]:
        """The container's requests and limits. A job that asks for less than a minimum gets the minimum."""
        amounts = {
            "cpu": str(max(Decimal(wanted.cpu), self._min("cpu"))),
            "memory": f"{self.memory_mib(wanted)}Mi",
        }
        # A maximum is also the default, so a job that named no GPUs would be given that many.
        if wanted.gpu or any(self._gpu in limit.max | limit.default for limit in self._limits):
            amounts[self._gpu] = str(wanted.gpu)
        # Where it is bounded, a pod that does not name it can be refused.
        if any(_SCRATCH in limit.min | limit.max | limit.max_limit_request_ratio for limit in self._limits):
            scratch = min(_SCRATCH_BYTES, self._max(_SCRATCH, 1))
            amounts[_SCRATCH] = str(max(scratch, math.ceil(self._min(_SCRATCH))))
        return amounts

    def memory_mib(self, wanted: Resources) -> int:
        return max(wanted.memory_mib, math.ceil(self._min("memory") / MIB))

    def _max(self, name: str, unit: int) -> int:
        maxima = (int(_amount(limit.max[name]) / unit) for limit in self._limits if name in limit.max)
        return min([UNLIMITED.cpu, *maxima])

    def _min(self, name: str) -> Decimal:
        return max((_amount(limit.min.get(name, "0")) for limit in self._limits), default=Decimal())


def _amount(text: str) -> Decimal:
    amount: Decimal = parse_quantity(text)  # type: ignore[no-untyped-call]
    return amount
