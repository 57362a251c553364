"""A standby's copies of other homes' job records. A job that its home has removed has an empty one."""

from contextlib import AbstractContextManager, closing

from lidc_agent.home.job import JobRecord
from lidc_agent.host.storage import Database
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.recovery import Replicas, page_of


class ReplicaStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def transaction(self) -> AbstractContextManager[None]:
        return self._database.transaction()

    def get(self, job_id: str) -> JobRecord | None:
        body = self._database.value("SELECT body FROM copies WHERE id = ?", job_id)
        return decode(body, JobRecord) if body else None

    def ids(self, home: Principal, lacking_inputs: bool = False) -> list[str]:
        """The oldest first."""
        condition = "AND lacks_inputs" if lacking_inputs else ""
        rows = self._database.execute(
            f"SELECT id FROM copies WHERE home = ? {condition} ORDER BY rowid", home.uid
        )
        return [job_id for (job_id,) in rows]

    def page(self, home: Principal, after: int) -> Replicas:
        query = "SELECT rowid, id, body FROM copies WHERE home = ? AND rowid > ? ORDER BY rowid"
        with closing(self._database.execute(query, home.uid, after)) as rows:
            return page_of(rows)

    def save(self, home: Principal, job: JobRecord, body: bytes) -> None:
        self._database.execute(
            "INSERT INTO copies VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET home = ?2, lacks_inputs = lacks_inputs AND ?3, body = ?4",
            *(job.id, home.uid, bool(job.uploads) and not job.final, body),
        )

    def mark_removed(self, home: Principal, job_id: str) -> None:
        self._database.execute("REPLACE INTO copies VALUES (?, ?, 0, x'')", job_id, home.uid)

    def lacks_inputs(self, job_id: str) -> bool:
        return bool(self._database.value("SELECT lacks_inputs FROM copies WHERE id = ?", job_id))

    def mark_inputs_copied(self, job_id: str) -> None:
        self._database.execute("UPDATE copies SET lacks_inputs = 0 WHERE id = ?", job_id)

    def delete(self, job_id: str) -> None:
        self._database.execute("DELETE FROM copies WHERE id = ?", job_id)

    def delete_all(self, home: Principal) -> None:
        self._database.execute("DELETE FROM copies WHERE home = ?", home.uid)
        self.set_copied_through(home, 0)

    def copied_through(self, home: Principal) -> int:
        """The sequence number of that home's last change that is here."""
        return self._database.counter(f"copied from {home.uid}")

    def set_copied_through(self, home: Principal, sequence: int) -> None:
        self._database.set_counter(f"copied from {home.uid}", sequence)

    def epoch_of(self, home: Principal) -> int:
        return self._database.counter(f"epoch of {home.uid}")

    def note_database(self, home: Principal, instance: int, epoch: int) -> None:
        """A home with a new or restored database numbers its changes anew, so copying begins again."""
        if instance != self._database.counter(f"instance of {home.uid}"):
            self._database.set_counter(f"instance of {home.uid}", instance)
            self._database.set_counter(f"epoch of {home.uid}", epoch)
            self.set_copied_through(home, 0)
