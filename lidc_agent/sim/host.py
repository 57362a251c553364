"""A simulated machine's clock, randomness and disk."""

import random
from pathlib import Path

from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.storage import Storage

# 2030-01-01 12:00 UTC.
EPOCH = 1_893_499_200


class SimHost(Host):
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.skew_s = 0.0

    def now(self) -> float:
        return EPOCH + monotonic() + self.skew_s

    def utc_offset_s(self) -> int:
        return 0

    def secret(self, size: int) -> bytes:
        return self.random.randbytes(size)


class SimStorage(Storage):
    """Real files, never flushed: a simulated crash ends an agent, not the machine under it."""

    synchronous = "OFF"

    def sync(self, path: Path) -> None:
        pass
