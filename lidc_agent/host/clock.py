"""Time and randomness. Timers and durations use the event loop's clock, which never jumps."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


class Host:
    def __init__(self) -> None:
        self.random = random.Random()

    def now(self) -> float:
        """Wall-clock seconds: for certificates, freshness and records, never for ordering."""
        return time.time()

    def utc_offset_s(self) -> int:
        return time.localtime().tm_gmtoff

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """Run `work`, whose result depends only on `key` and is immutable. The simulator shares it between machines."""
        return work()

    def secret(self, size: int) -> bytes:
        return os.urandom(size)


def monotonic() -> float:
    return asyncio.get_running_loop().time()
