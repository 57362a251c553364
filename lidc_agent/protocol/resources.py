"""Amounts of CPU, memory, disk and GPU: what a job asks for, and what a node has."""

from operator import add, le, sub

from lidc_agent.protocol.codec import Count, Model
from lidc_agent.units import MIB, format_size


class Resources(Model, frozen=True):
    cpu: Count = 0
    memory_mib: Count = 0
    disk_mib: Count = 0
    gpu: Count = 0

    def amounts(self) -> tuple[int, int, int, int]:
        return self.cpu, self.memory_mib, self.disk_mib, self.gpu

    def fits(self, room: "Resources") -> bool:
        return all(map(le, self.amounts(), room.amounts()))

    def capped(self, most: "Resources") -> "Resources":
        return Resources(*map(min, self.amounts(), most.amounts()))

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(*map(add, self.amounts(), other.amounts()))

    def __mul__(self, times: int) -> "Resources":
        return Resources(*(amount * times for amount in self.amounts()))

    def __sub__(self, other: "Resources") -> "Resources":
        """No amount goes below zero."""
        return Resources(*map(sub, self.amounts(), other.capped(self).amounts()))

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


# More than any cluster has, for an amount that has no bound.
UNLIMITED = Resources(2**48, 2**48, 2**48, 2**48)
