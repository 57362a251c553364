"""Tracks which clusters probably have a copy of a dataset. It is only a hint, since a holder may evict its copy."""

from collections.abc import Iterable, Sequence

from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.cache import UNUSED_FOR_S
from lidc_agent.lake.store.holders import HolderStore
from lidc_agent.matching.preference import TIE_FACTOR, TIE_MS
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import MAX_HOLDERS

MAX_KNOWN = 64
UNKNOWN_RTT_MS = 1e6


class Holders:
    def __init__(self, view: View, store: HolderStore) -> None:
        self._view = view
        self._store = store

    @property
    def version(self) -> int:
        """What `of` returns stays the same for as long as this does."""
        return self._store.version

    def note(self, origin: Principal, digest: bytes, cluster: Principal) -> None:
        if cluster != origin and cluster in self._view.clusters:
            self._store.add(origin, digest, cluster)

    def note_all(self, rights: Sequence[Right], cluster: Principal) -> None:
        if rights:
            with self._store.transaction():
                for right in rights:
                    self.note(right.origin, right.manifest.digest, cluster)

    def of(self, right: Right) -> list[Principal]:
        """The origin first, then the clusters that used the dataset most recently."""
        others = (
            peer for digest in right.digests for peer in self._store.latest(right.origin, digest, MAX_KNOWN)
        )
        return list(dict.fromkeys([right.origin, *others]))

    def told(self, right: Right) -> tuple[Principal, ...]:
        """The holders to tell another agent about. It knows the origin from the permit."""
        return tuple(filter(self._view.is_usable, self.of(right)[1:]))[:MAX_HOLDERS]

    def nearest(self, origin: Principal, others: Iterable[Principal]) -> list[Principal]:
        """The holders that are up, nearest first. A copy wins a near tie with the origin, which spreads the load."""
        view = self._view

        def distance(peer: Principal) -> tuple[bool, float]:
            cluster = view.clusters[peer]
            rtt_ms = view.rtt_ms(cluster)
            if peer == view.me:
                rtt_ms = -1.0
            elif rtt_ms is None:
                rtt_ms = UNKNOWN_RTT_MS
            if peer == origin != view.me:
                rtt_ms = rtt_ms * TIE_FACTOR + TIE_MS
            return cluster.liveness.state == "suspect", rtt_ms

        return sorted(filter(view.is_usable, dict.fromkeys((*others, origin))), key=distance)

    def tidy(self) -> None:
        self._store.remove_older_than(UNUSED_FOR_S)
