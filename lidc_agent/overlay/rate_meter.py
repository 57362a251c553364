"""Learns how fast data comes from each peer, from the transfers that happen anyway."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median_low

from cachetools import LRUCache

from lidc_agent.host.clock import monotonic
from lidc_agent.protocol.gossip import MAX_RATES
from lidc_agent.protocol.identity import Principal

# A smaller or shorter transfer is over before its window has opened, so it shows the round trip and not the link.
LEAST_BYTES, LEAST_ROUND_TRIPS = 4 * 2**20, 20
# A transfer's rate is the median of its stretches. That leaves out its slow start, and the burst of pieces that had to
# wait for a lost one, which seems faster than the link.
STRETCH_S, MOST_STRETCHES = 1.0, 100
# Other traffic and busy disks only ever slow a transfer, so the best of the latest counts.
KEPT = 5


@dataclass
class _Spell:
    """A time in which data comes from one peer without a break. Transfers that overlap share one."""

    began_at: float
    stretch_began_at: float
    transfers: int = 0
    total_bytes: int = 0
    stretch_bytes: int = 0
    stretches_bytes_per_s: deque[float] = field(default_factory=lambda: deque(maxlen=MOST_STRETCHES))

    def add(self, size_bytes: int) -> None:
        self.total_bytes += size_bytes
        self.stretch_bytes += size_bytes
        if (took_s := monotonic() - self.stretch_began_at) >= STRETCH_S:
            self.stretches_bytes_per_s.append(self.stretch_bytes / took_s)
            self.stretch_began_at, self.stretch_bytes = monotonic(), 0


class RateMeter:
    def __init__(self) -> None:
        self._spells: dict[Principal, _Spell] = {}
        self._samples_mbps: LRUCache[Principal, deque[float]] = LRUCache(MAX_RATES)

    @property
    def rates_mbps(self) -> dict[Principal, float]:
        return {peer: max(samples) for peer, samples in self._samples_mbps.items()}

    @contextmanager
    def measuring(self, peer: Principal, size_bytes: int, rtt_ms: float) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the size of each piece that comes."""
        if size_bytes < LEAST_BYTES:
            yield lambda _: None
            return
        spell = self._spells.setdefault(peer, _Spell(monotonic(), monotonic()))
        spell.transfers += 1
        try:
            yield spell.add
        finally:
            spell.transfers -= 1
            if not spell.transfers:
                self._note(peer, self._spells.pop(peer), rtt_ms)

    def _note(self, peer: Principal, spell: _Spell, rtt_ms: float) -> None:
        took_s = monotonic() - spell.began_at
        if spell.total_bytes >= LEAST_BYTES and took_s > LEAST_ROUND_TRIPS * rtt_ms / 1000:
            bytes_per_s = max(median_low(spell.stretches_bytes_per_s or [0]), spell.total_bytes / took_s)
            self._samples_mbps.setdefault(peer, deque(maxlen=KEPT)).append(bytes_per_s * 8 / 1e6)
