"""Amounts of CPU, memory, disk and GPU: what a job asks for, and what a node has."""

from collections.abc import Iterable

from lidc_agent.protocol.codec import Count, Model
from lidc_agent.units import MIB, format_size


class Resources(Model, frozen=True):
    cpu: Count = 0
    memory_mib: Count = 0
    disk_mib: Count = 0
    gpu: Count = 0

    def amounts(self) -> tuple[int, int, int, int]:
        return self.cpu, self.memory_mib, self.disk_mib, self.gpu

    # These are written out field by field, since the scheduler calls them hundreds of times for each job.

    def fits(self, room: "Resources") -> bool:
        return (
            self.cpu <= room.cpu
            and self.memory_mib <= room.memory_mib
            and self.disk_mib <= room.disk_mib
            and self.gpu <= room.gpu
        )

    def capped(self, most: "Resources") -> "Resources":
        return self if self.fits(most) else Resources(*map(min, self.amounts(), most.amounts()))

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(
            self.cpu + other.cpu,
            self.memory_mib + other.memory_mib,
            self.disk_mib + other.disk_mib,
            self.gpu + other.gpu,
        )

    def __mul__(self, times: int) -> "Resources":
        return Resources(*(amount * times for amount in self.amounts()))

    def __sub__(self, other: "Resources") -> "Resources":
        """No amount goes below zero."""
        less = other.capped(self)
        return Resources(
            self.cpu - less.cpu,
            self.memory_mib - less.memory_mib,
            self.disk_mib - less.disk_mib,
            self.gpu - less.gpu,
        )

    def __str__(self) -> str:
        parts = [
            f"{self.cpu} CPU{'' if self.cpu == 1 else 's'}",
            f"{format_size(self.memory_mib * MIB)} memory",
        ]
        if self.disk_mib:
            parts.append(f"{format_size(self.disk_mib * MIB)} disk")
        if self.gpu:
            parts.append(f"{self.gpu} GPU{'' if self.gpu == 1 else 's'}")
        return ", ".join(parts)

    def on(self, nodes: int) -> str:
        """Describe a job that has this much on each of its nodes."""
        return str(self) if nodes == 1 else f"{nodes} nodes with {self} each"


def roomiest(rooms: Iterable[Resources]) -> Resources:
    """The one with the most CPUs, but any in which a job could start comes before one with no memory."""
    return max(
        rooms, key=lambda room: (bool(room.cpu and room.memory_mib), room.amounts()), default=Resources()
    )


# More than any cluster has, for an amount that has no bound.
UNLIMITED = Resources(2**48, 2**48, 2**48, 2**48)
