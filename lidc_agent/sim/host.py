"""A simulated machine's clock, randomness and disk."""

import random
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.storage import Database, Storage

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


class _SharingDatabase(Database):
    """Stores each gossiped record as a handle to one copy, or a thousand agents would fill gigabytes with theirs."""

    _wires: ClassVar[dict[bytes, bytes]] = {}
    _handles: ClassVar[dict[bytes, bytes]] = {}

    def execute(self, statement: str, *values: object) -> Any:
        if statement.startswith("INSERT INTO records") and isinstance(wire := values[1], bytes):
            handle = self._handles.setdefault(wire, len(self._handles).to_bytes(6))
            self._wires[handle], values = wire, (values[0], handle)
        cursor = super().execute(statement, *values)
        if statement.startswith("SELECT wire FROM records"):
            cursor.row_factory = lambda _, row: (self._wires[row[0]],)
        return cursor


class SimStorage(Storage):
    """Real files, never flushed: a simulated crash ends an agent, not the machine under it."""

    synchronous = "OFF"

    def database(self, path: Path) -> Database:
        return _SharingDatabase(path, self.synchronous)

    def sync(self, path: Path | str) -> None:
        pass
