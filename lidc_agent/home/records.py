"""The durable record of each job. Every change goes through here, and is on disk before anyone hears of it."""

import logging
from collections.abc import Callable, Iterable, Iterator

from lidc_agent.home.job import Job
from lidc_agent.home.lifecycle import Event, Granted, step
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Changes
from lidc_agent.lake.store import Store
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.identity import Principal

log = logging.getLogger(__name__)


class Records:
    def __init__(self, database: Database, lake: Store, audit: Audit, host: Host) -> None:
        self.on_change: Callable[[Job], None] = lambda job: None
        # Called within the transaction, with whether the job is new.
        self.on_write: Callable[[Job, bool], None] = lambda job, is_new: None
        self.changes = Changes()
        self._database = database
        self._lake = lake
        self._audit = audit
        self._host = host

    def get(self, job_id: str) -> Job | None:
        body = self._database.value("SELECT body FROM jobs WHERE id = ?", job_id)
        return decode(body, Job) if body else None

    def unsettled_ids(self) -> list[str]:
        return [
            row[0] for row in self._database.execute("SELECT id FROM jobs WHERE NOT settled ORDER BY number")
        ]

    def unsettled(self) -> Iterator[Job]:
        return filter(None, map(self.get, self.unsettled_ids()))

    def owned_by(self, owner: Principal, after: int, limit: int) -> list[tuple[int, Job]]:
        rows = self._database.execute(
            "SELECT number, body FROM jobs WHERE owner = ? AND number > ? ORDER BY number LIMIT ?",
            owner.uid,
            after,
            limit,
        )
        return [(number, decode(body, Job)) for number, body in rows]

    def add(self, job: Job, needs: Iterable[str]) -> None:
        """`needs` are the paths in the lake that must stay until it ends."""
        with self._database.transaction():
            self._database.execute(
                "INSERT INTO jobs VALUES (NULL, ?, ?, 0, ?)", job.id, job.owner.uid, encode(job)
            )
            self._lake.need(job.id, needs)
            self.on_write(job, True)
        self.on_change(job)

    def apply(self, job_id: str, event: Event) -> Job:
        before = self.get(job_id)
        assert before
        job = step(before, event, self._host.now())
        if job is not before:
            with self._database.transaction():
                self._database.execute(
                    "UPDATE jobs SET settled = ?, body = ? WHERE id = ?", job.settled, encode(job), job.id
                )
                if isinstance(event, Granted):
                    told = f"job {job.id} to {event.runner}: {job.request.app_label}, {event.size.resources}"
                    self._audit.record("granted", job.owner, told)
                if job.final and job.inputs:
                    self._lake.release(job.id)
                self.on_write(job, False)
            if job.final and not before.final:
                log.info("job %s of %s: %s", job.id, job.owner, job.reason)
            self.changes.notify(job.id)
            self.on_change(job)
        return job
