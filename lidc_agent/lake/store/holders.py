"""The table of which clusters have been seen with a copy of which content."""

from collections.abc import Iterable

from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.identity import Principal

# A sighting is accurate to the hour, so that most need no write.
_RENEW_AFTER_S = 3600


class HolderStore:
    def __init__(self, database: Database, host: Host) -> None:
        self.transaction = database.transaction
        self._execute = database.execute
        self._host = host
        # Rises whenever the table changes, so that a reader knows when to read it again.
        self.version = 0

    def add(self, origin: Principal, digest: bytes, cluster: Principal) -> None:
        upsert = (
            "INSERT INTO holders VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET seen_at = ?4 WHERE seen_at < ?4 - ?5"
        )
        values = origin.uid, digest, encode(cluster), self._host.now(), _RENEW_AFTER_S
        self.version += self._execute(upsert, *values).rowcount

    def latest(self, origin: Principal, digest: bytes, limit: int) -> Iterable[Principal]:
        query = "SELECT cluster FROM holders WHERE keeper = ? AND digest = ? ORDER BY seen_at DESC LIMIT ?"
        return [decode(wire, Principal) for (wire,) in self._execute(query, origin.uid, digest, limit)]

    def remove_older_than(self, age_s: float) -> None:
        query = "DELETE FROM holders WHERE seen_at < ?"
        self.version += self._execute(query, self._host.now() - age_s).rowcount
