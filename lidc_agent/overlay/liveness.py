"""Failure detection for one peer. No I/O and no clock.

    suspect ──answer──▶ alive ──miss──▶ suspect ──misses, and others cannot reach it either──▶ dead ──answer──▶ alive

We probe only a few peers. The others count as alive when they announce, and as dead when someone reports their
absence. Such reports never outweigh our own probes, and only an answer to us clears `silent_since`.
"""

from typing import Literal

PROBE_EVERY_S = 1.5
RETRY_S = 0.1
DEAD_AFTER_S, DEAD_AFTER_MISSES = 3.0, 3
# If no helper answers either, the fault may be ours. If helpers reach it and we cannot, it is still of no use to us.
ALONE_AFTER_S, USELESS_AFTER_S = 8.0, 15.0
# A peer in another zone is watched by its own zone, and we often have to dial it first. This allows for several dials.
FAR_AFTER_S = 30.0
LONGEST_BACKOFF_S = 30.0
RTT_SAMPLES = 8


class Liveness:
    __slots__ = ("_doubted_since", "_rtts_ms", "answered_at", "denials", "misses", "silent_since", "state")

    def __init__(self) -> None:
        self.state: Literal["alive", "suspect", "dead"] = "suspect"
        self.silent_since: float | None = None
        self.answered_at: float | None = None
        # Our own misses in a row, and the helpers that have since failed to reach it.
        self.misses = self.denials = 0
        self._doubted_since = 0.0
        self._rtts_ms: tuple[float, ...] = ()

    @property
    def rtt_ms(self) -> float | None:
        """The least of the recent samples: queues and busy processors only ever add to the path's time."""
        return min(self._rtts_ms, default=None)

    @property
    def timeout_s(self) -> float:
        return 1.5 if not self._rtts_ms else min(1.5, 0.5 + 2 * max(self._rtts_ms) / 1000)

    def answered(self, now: float, rtt_ms: float | None = None) -> None:
        self.state = "alive"
        self.silent_since = None
        self.answered_at = now
        self.misses = self.denials = 0
        if rtt_ms is not None:
            self._rtts_ms = (*self._rtts_ms[1 - RTT_SAMPLES :], rtt_ms)

    def rerouted(self, rtt_ms: float) -> None:
        self._rtts_ms = (rtt_ms,)

    def missed(self, sent_at: float, now: float, helpers: int, near: bool = True) -> None:
        self.misses += 1
        if self.silent_since is None:
            self.silent_since = self._doubted_since = sent_at
        doubted_s, patience_s = now - self._doubted_since, USELESS_AFTER_S if near else FAR_AFTER_S
        # A lone helper must fail twice, since one lost packet makes it fail once.
        confirmed = self.denials >= (2 if helpers else 0) or doubted_s >= ALONE_AFTER_S
        gone = (near and confirmed and doubted_s >= DEAD_AFTER_S) or now - self.silent_since >= patience_s
        self.state = (
            "dead" if self.state == "dead" or (gone and self.misses >= DEAD_AFTER_MISSES) else "suspect"
        )

    def checked(self, now: float, reached: bool) -> None:
        """Record the result of a probe that another peer made for us."""
        if self.misses:
            self.denials = 0 if reached else self.denials + 1
            self._doubted_since = now if reached else self._doubted_since

    def heard(self, now: float, alive: bool) -> None:
        if alive and not self.misses:
            self.state = "alive"
        elif not alive and (
            self.answered_at is None or self.misses or now - self.answered_at > PROBE_EVERY_S
        ):
            self.state = "dead"

    def next_probe_s(self, now: float, near: bool = True) -> float:
        if self.state != "dead":
            hurried = self.misses and (near or self.misses < DEAD_AFTER_MISSES)
            return RETRY_S if hurried else PROBE_EVERY_S
        return max(PROBE_EVERY_S, min((now - (self.silent_since or now)) / 2, LONGEST_BACKOFF_S))
