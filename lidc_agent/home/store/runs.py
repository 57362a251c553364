"""What this home has measured: how long its jobs ran, and how fast data moved to each cluster."""

from lidc_agent.host.storage import Database
from lidc_agent.matching.forecast import Run
from lidc_agent.protocol.codec import decode, encode

KEPT_PER_APP = 200


class RunStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def runs(self, app: str) -> list[Run]:
        rows = self._database.execute("SELECT body FROM runs WHERE app = ? ORDER BY number", app)
        return [decode(body, Run) for (body,) in rows]

    def add(self, app: str, run: Run) -> None:
        self._database.execute("INSERT INTO runs VALUES (NULL, ?, ?)", app, encode(run))
        oldest = "SELECT number FROM runs WHERE app = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?2"
        self._database.execute(f"DELETE FROM runs WHERE app = ?1 AND number <= ({oldest})", app, KEPT_PER_APP)

    def rates(self) -> dict[str, float]:
        """Bytes a second, by the cluster's uid."""
        return dict(self._database.execute("SELECT cluster, bytes_per_s FROM rates"))

    def set_rate(self, cluster_uid: str, bytes_per_s: float) -> None:
        self._database.execute("REPLACE INTO rates VALUES (?, ?)", cluster_uid, bytes_per_s)
