"""Tells how a job's results came about, and which --require goes with them to later jobs."""

from lidc_agent.home.batches import Batches
from lidc_agent.home.job import Job
from lidc_agent.home.records import Records
from lidc_agent.lake.permits import Right
from lidc_agent.lake.service import Lake
from lidc_agent.lake.store import NotFound
from lidc_agent.matching.rules import all_of
from lidc_agent.protocol.data import JOBS
from lidc_agent.protocol.jobs import Input, Provenance
from lidc_agent.protocol.terms import Rule


class Provenances:
    def __init__(self, records: Records, batches: Batches, lake: Lake) -> None:
        self._records = records
        self._batches = batches
        self._lake = lake
        lake.finder.require_of = self._require_of_path

    async def of(self, job: Job) -> Provenance:
        inputs = {
            param: tuple([await self._input(right) for right in rights])
            for param, rights in job.rights_by_param.items()
        }
        batch = self._batches.get(job.batch or "", job.owner)
        series = batch.series if batch else b""
        return Provenance(job.request, inputs, job.app_version, job.app_digest, job.installation, series)

    def require_of(self, maker: str) -> Rule | None:
        """What a job with no --require of its own inherits by reading the outputs of this job or batch."""
        if job := self._records.get(maker):
            # A sample is named by its batch, so that the next step's jobs are alike and share a queue.
            expr, name = self._require(job), job.batch or job.id
        else:
            members = map(self._records.get, self._batches.jobs(maker, "Pending", "Running", "Completed"))
            expr, name = all_of(self._require(job) for job in members if job), maker
        return Rule(expr, name=f"job:{name}") if expr else None

    def _require(self, job: Job) -> str:
        inherited = job.inherited_require
        return inherited.expr if inherited else job.request.require

    def _require_of_path(self, path: str) -> Rule | None:
        """Results lie under jobs/JOB/. A batch's are under jobs/BATCH/all/, or for one sample jobs/BATCH/JOB/."""
        top, maker, inner, *_ = *path.split("/"), "", ""
        if top != JOBS:
            return None
        return self.require_of(inner if self._records.get(inner) else maker)

    async def _input(self, right: Right) -> Input:
        manifest, checksum = right.manifest, f"dataset:{right.manifest.digest.hex()}"
        if not manifest.folder:
            try:
                content = await self._lake.exchange.held(right)
            except NotFound:
                content = None
            if content:
                checksum = content.listing.entries[0].checksum
        return Input(str(manifest.name), manifest.size_bytes, checksum)
