"""Which clusters are thought to have a copy of what. It is a hint: a holder may drop its copy at any time."""

from collections.abc import Iterable, Sequence

from lidc_agent.host.storage import Database
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.contents import UNUSED_FOR_S
from lidc_agent.matching.preference import TIE_FACTOR, TIE_MS
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import MAX_HOLDERS

MAX_KNOWN = 64
_RENEW_AFTER_S = 3600


class Holders:
    def __init__(self, node: Node, database: Database) -> None:
        self._node = node
        self._database = database

    def note(self, origin: Principal, digest: bytes, cluster: Principal) -> None:
        if cluster != origin and cluster in self._node.view.clusters:
            self._database.execute(
                "INSERT INTO holders VALUES (?1, ?2, ?3, ?4) "
                "ON CONFLICT DO UPDATE SET seen_at = ?4 WHERE seen_at < ?4 - ?5",
                origin.uid,
                digest,
                encode(cluster),
                self._node.host.now(),
                _RENEW_AFTER_S,
            )

    def note_all(self, rights: Sequence[Right], cluster: Principal) -> None:
        if rights:
            with self._database.transaction():
                for right in rights:
                    self.note(right.origin, right.manifest.digest, cluster)

    def of(self, right: Right) -> list[Principal]:
        """The origin, and then the latest to have used it."""
        query = "SELECT cluster FROM holders WHERE keeper = ? AND digest = ? ORDER BY seen_at DESC LIMIT ?"
        rows = (
            row
            for d in right.digests
            for row in self._database.execute(query, right.origin.uid, d, MAX_KNOWN)
        )
        return list(dict.fromkeys([right.origin, *(decode(wire, Principal) for (wire,) in rows)]))

    def told(self, right: Right) -> tuple[Principal, ...]:
        """Those to name to another agent, which knows the origin from the permit."""
        return tuple(filter(self._node.view.is_usable, self.of(right)[1:]))[:MAX_HOLDERS]

    def nearest(self, origin: Principal, others: Iterable[Principal]) -> list[Principal]:
        """Those that are up. A copy that is about as near as the origin comes first, which spreads the load."""
        view = self._node.view

        def distance(peer: Principal) -> tuple[bool, float]:
            cluster = view.clusters[peer]
            rtt_ms = 1e6 if (found := view.rtt_ms(cluster)) is None else found
            lead = -1.0 if peer == view.me else rtt_ms * TIE_FACTOR + TIE_MS if peer == origin else rtt_ms
            return cluster.liveness.state == "suspect", lead

        return sorted(filter(view.is_usable, dict.fromkeys((*others, origin))), key=distance)

    def tidy(self) -> None:
        self._database.execute("DELETE FROM holders WHERE seen_at < ?", self._node.host.now() - UNUSED_FOR_S)
