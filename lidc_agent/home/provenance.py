"""Handles requests for how a job's results came about, and for the --require that they pass on to later jobs."""

from lidc_agent.errors import LidcError
from lidc_agent.home.lookup import Lookup
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.catalog import NotFound
from lidc_agent.lake.service import Lake
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.data import JOBS
from lidc_agent.protocol.jobs import PASSES_ON, PROVENANCE, Input, OfJob, Passed, Provenance
from lidc_agent.rpc.callee import Asked


class Provenances:
    def __init__(self, rpc: Rpc, lookup: Lookup, lake: Lake) -> None:
        self._lookup = lookup
        self._lake = lake
        rpc.serve(PROVENANCE, self._provenance)
        rpc.serve(PASSES_ON, self._passes_on)

    async def _provenance(self, asked: Asked[OfJob]) -> Provenance:
        job = await self._lookup.owned(asked.body.job, asked.by)
        if job is None:
            raise LidcError(f"{asked.body.job} is a batch, and not a job")
        inputs = {
            param: tuple([await self._input(right) for right in rights])
            for param, rights in job.rights_by_param.items()
        }
        batch = self._lookup.batches.get(job.batch or "", job.owner)
        series = batch.series if batch else b""
        return Provenance(job.request, inputs, job.app_version, job.app_digest, job.installation, series)

    async def _passes_on(self, asked: Asked[OfJob]) -> Passed:
        await self._lookup.owned(asked.body.job, asked.by)
        return Passed(self._lake.lineage.require_of(f"{JOBS}/{asked.body.job}"))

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
