"""A simulated machine's clock and randomness."""

import random
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from lidc_agent.host.clock import Host, monotonic

T = TypeVar("T")
# 2030-01-01 12:00 UTC.
EPOCH = 1_893_499_200


class SimHost(Host):
    def __init__(self, seed: str, shared: dict[Hashable, Any] | None = None) -> None:
        self._shared = {} if shared is None else shared
        self.random = random.Random(seed)
        self.skew_s = 0.0

    def now(self) -> float:
        return EPOCH + monotonic() + self.skew_s

    def utc_offset_s(self) -> int:
        return 0

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = work()
        found: T = self._shared[key]
        return found

    def secret(self, size: int) -> bytes:
        return self.random.randbytes(size)
