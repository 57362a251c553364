"""The result cache's index: which job's result answers a request.

A row's key is the request's key, followed by the installation digest of the cluster that made the result.
"""

from collections.abc import Callable

from lidc_agent.home.job import JobRecord
from lidc_agent.host.storage import Database
from lidc_agent.protocol.identity import Principal


class ResultStore:
    def __init__(self, database: Database, is_shared: Callable[[], bool]) -> None:
        self._is_shared = is_shared
        self._database = database

    @property
    def shared(self) -> bool:
        """Whether one user's results may answer another's request."""
        return self._is_shared()

    def find(self, key: bytes, owner: Principal) -> list[tuple[bytes, str]]:
        """Pairs of an installation digest and a job id. The owner's own jobs come first."""
        rows = self._database.execute(
            "SELECT key, job FROM results WHERE key > ?1 AND key <= ?2 AND (?3 OR owner = ?4) ORDER BY owner != ?4",
            *(key, key + b"\xff" * 32, self.shared, owner.uid),
        )
        return [(stored[len(key) :], job_id) for stored, job_id in rows]

    def add(self, key: bytes, installation: bytes, maker: Principal, job: JobRecord) -> None:
        row = key + installation, job.owner.uid, maker.uid, job.id
        self._database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", *row)

    def forget(self, job_id: str) -> None:
        self._database.execute("DELETE FROM results WHERE job = ?", job_id)
