"""Answers the lake's questions about the jobs that made its results. It only reads, so it can exist before the lake."""

from lidc_agent.home.job import JobRecord
from lidc_agent.host.storage import Database
from lidc_agent.lake.lineage import ShortLog
from lidc_agent.matching.rules import all_of
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.data import JOBS
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.terms import Rule


class JobLineage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def batches_of(self, job_id: str) -> tuple[str, ...]:
        job = self._job(job_id)
        return job.batches if job else ()

    def short_log(self, path: str, owner: Principal) -> ShortLog | None:
        is_log = path.startswith(f"{JOBS}/") and path.endswith((".log", ".stdout", ".stderr"))
        job = self._job(path.split("/")[1]) if is_log else None
        text = job.short_logs.get(path) if job and job.owner == owner else None
        return ShortLog(text, job.inherited) if job and text else None

    def require_of(self, path: str, sample: str = "") -> Rule | None:
        """Results lie under jobs/JOB/. A batch's are under jobs/BATCH/all/, or for one sample jobs/BATCH/JOB/."""
        top, maker, inner, *_ = *path.split("/"), "", ""
        if top != JOBS:
            return None
        if job := self._job(inner) or self._job(maker):
            # A sample is named by its batch, so that the next step's jobs are alike and share a queue.
            expr, name = _require(job), job.batch or job.id
        elif job := self._job_of(maker, sample):
            expr, name = _require(job), maker
        else:
            expr, name = all_of(map(_require, self._samples(maker))), maker
        return Rule(expr, name=f"job:{name}") if expr else None

    def _job(self, job_id: str) -> JobRecord | None:
        body = self._database.value("SELECT body FROM jobs WHERE id = ?", job_id)
        return decode(body, JobRecord) if body else None

    def _job_of(self, batch_id: str, sample: str) -> JobRecord | None:
        job_id = self._database.value(
            "SELECT job FROM samples WHERE batch = ? AND name = ?", batch_id, sample
        )
        return self._job(job_id) if job_id else None

    def _samples(self, batch_id: str) -> list[JobRecord]:
        rows = self._database.execute(
            "SELECT body FROM samples JOIN jobs ON id = job "
            "WHERE batch = ? AND samples.state IN ('Pending', 'Running', 'Completed') ORDER BY place",
            batch_id,
        )
        return [decode(body, JobRecord) for (body,) in rows]


def _require(job: JobRecord) -> str:
    inherited = job.inherited_require
    return inherited.expr if inherited else job.request.require
