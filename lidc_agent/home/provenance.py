"""Tells how a job's results came about."""

from lidc_agent.home.batches.service import Batches
from lidc_agent.home.job import JobRecord
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.catalog import NotFound
from lidc_agent.lake.service import Lake
from lidc_agent.protocol.jobs import Input, Provenance


class Provenances:
    def __init__(self, batches: Batches, lake: Lake) -> None:
        self._batches = batches
        self._lake = lake

    async def of(self, job: JobRecord) -> Provenance:
        inputs = {
            param: tuple([await self._input(right) for right in rights])
            for param, rights in job.rights_by_param.items()
        }
        batch = self._batches.get(job.batch or "", job.owner)
        series = batch.series if batch else b""
        return Provenance(job.request, inputs, job.app_version, job.app_digest, job.installation, series)

    async def _input(self, right: Right) -> Input:
        manifest, checksum = right.manifest, f"dataset:{right.manifest.digest.hex()}"
        if not manifest.folder:
            try:
                content = await self._lake.copies.held(right)
            except NotFound:
                content = None
            if content:
                checksum = content.listing.entries[0].checksum
        return Input(str(manifest.name), manifest.size_bytes, checksum)
