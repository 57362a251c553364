"""Failure detection for one peer, from our own probes alone. No I/O and no clock.

    suspect ──answer──▶ alive ──miss──▶ suspect ──misses for DEAD_AFTER_S──▶ dead ──answer──▶ alive

Only an answer to our own signed probe counts as life, so replaying a peer's packets keeps nothing alive.
"""

from collections import deque
from typing import Literal

PROBE_EVERY_S = 2.0
# With many peers the period stretches, so that an idle agent's cost stays level.
PROBES_PER_S = 3.0
RETRY_S = 0.5
DEAD_AFTER_S = 3.0
DEAD_AFTER_MISSES = 3
LONGEST_BACKOFF_S = 30.0
RTT_SAMPLES = 8


class Liveness:
    def __init__(self, now: float) -> None:
        self.state: Literal["alive", "suspect", "dead"] = "suspect"
        self.silent_since: float | None = now
        self._misses = 0
        self._rtts_ms: deque[float] = deque(maxlen=RTT_SAMPLES)

    @property
    def rtt_ms(self) -> float | None:
        """The least of the recent samples: queues and busy processors only ever add to the path's time."""
        return min(self._rtts_ms, default=None)

    def answered(self, rtt_ms: float) -> None:
        self.state, self.silent_since, self._misses = "alive", None, 0
        self._rtts_ms.append(rtt_ms)

    def missed(self, now: float) -> None:
        self._misses += 1
        if self.silent_since is None:
            self.silent_since = now
        gone = self._misses >= DEAD_AFTER_MISSES and now - self.silent_since >= DEAD_AFTER_S
        self.state = "dead" if gone else "suspect"

    def next_probe_s(self, now: float, peers: int) -> float:
        period = max(PROBE_EVERY_S, peers / PROBES_PER_S)
        if self.silent_since is None:
            return period
        if self.state == "suspect":
            return RETRY_S
        return max(period, min((now - self.silent_since) / 2, LONGEST_BACKOFF_S))
