"""Fair share among orgs or users, by dominant resource and weight. No I/O and no clock.

A party's *service* is its dominant share divided by its weight, summed over the time in which any party waits. The
party with the least service goes first. A party that begins to wait starts level with the others, so idle time earns
no credit, and using an idle cluster costs nothing.

What a party holds now is charged as if it lasted one more typical job. Otherwise, when many slots come free at once,
the same party would get them all.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from lidc_agent.protocol.resources import Resources

Party = TypeVar("Party", bound=Hashable)
# How much an ended job still counts towards the typical length, after each later one.
_MEMORY = 0.99


class Shares(Generic[Party]):
    """The service that each party has had."""

    def __init__(self) -> None:
        self.total = Resources()
        self._claims: dict[Hashable, tuple[Party, Resources, float]] = {}
        self._held: dict[Party, Resources] = {}
        self._weights: dict[Party, float] = {}
        self._service: defaultdict[Party, float] = defaultdict(float)
        self._waiting: set[Party] = set()
        self._at = 0.0
        # Lengths are weighted by themselves, so that a reservation of milliseconds counts for nothing.
        self._lengths_s, self._squares = 1.0, 1.0

    def hold(
        self, claim: Hashable, party: Party, resources: Resources, now: float, weight: float = 1
    ) -> None:
        if claim not in self._claims:
            self._advance(now)
            self._weights[party] = weight
            self._claims[claim] = party, resources, now
            self._held[party] = self._held.get(party, Resources()) + resources

    def release(self, claim: Hashable, now: float) -> None:
        if claim in self._claims:
            self._advance(now)
            party, resources, since = self._claims.pop(claim)
            if (left := self._held.pop(party) - resources).cpu:
                self._held[party] = left
            self._lengths_s = _MEMORY * self._lengths_s + (now - since) + 1e-9
            self._squares = _MEMORY * self._squares + (now - since) ** 2

    def contend(self, weights: Mapping[Party, float], now: float) -> None:
        """These are the parties that wait now."""
        self._advance(now)
        if stayed := self._waiting & weights.keys():
            level = min(self._service[party] for party in stayed)
            for party in weights.keys() - stayed:
                self._service[party] = max(self._service[party], level)
        else:
            self._service.clear()
        self._waiting = set(weights)
        self._weights.update(weights)

    def turn(self, party: Party) -> float:
        """Return the party's sort key. The lowest goes first."""
        return self._service[party] + self._rate(party) * self._squares / self._lengths_s

    def dominant(self, held: Resources) -> float:
        total = self.total
        pairs = (held.cpu, total.cpu), (held.memory_mib, total.memory_mib), (held.gpu, total.gpu)
        return max((part / whole for part, whole in pairs if whole), default=0)

    def _rate(self, party: Party) -> float:
        return self.dominant(self._held.get(party, Resources())) / self._weights.get(party, 1)

    def _advance(self, now: float) -> None:
        for party in self._held if self._waiting else ():
            self._service[party] += self._rate(party) * (now - self._at)
        self._at = now
