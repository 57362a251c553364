"""Fetches what failed or cancelled jobs left in their working folders.

No record is written beside these files, so nothing takes them for results later, and they replace no results.
"""

import asyncio
from pathlib import Path

from lidc_agent.client import datasets
from lidc_agent.client.jobs.queries import batch, status
from lidc_agent.client.results.fetching import AT_ONCE, Fetched
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import for_each
from lidc_agent.protocol.batches import SampleStatus
from lidc_agent.protocol.data import DataName, path_problem
from lidc_agent.protocol.jobs import Status
from lidc_agent.trust.keys import Untrusted

# A job is Cancelled at once, and its files come when its runner has stopped it.
STOPPING_PATIENCE_S, ASK_EVERY_S = 60.0, 0.25
_UNSUCCESSFUL = ("Failed", "Cancelled")


async def fetch(session: Session, job_id: str, out: Path, overwrite: bool = False) -> Fetched:
    """For a batch, each sample that failed or was cancelled gets its own folder."""
    found = await status(session, job_id)
    if found.samples:
        return await _fetch_batch(session, job_id, out, overwrite)
    if found.state == "Completed":
        raise LidcError(f"job {job_id} has completed; `lidc fetch {job_id}` gets its results")
    if found.state not in _UNSUCCESSFUL:
        raise LidcError(f"job {job_id} is {found.state}; its files come home only after it has ended")
    if found.parts:
        raise LidcError(f"{job_id} is a gang, and each part has its own files: {', '.join(found.parts)}")
    return Fetched(found, await _fetch_job(session, found, out, overwrite))


async def _fetch_batch(session: Session, batch_id: str, out: Path, overwrite: bool) -> Fetched:
    found, entries = await batch(session, batch_id)
    fetched = Fetched(found)

    async def fetch_one(entry: SampleStatus) -> None:
        assert entry.job
        try:
            if "/" in entry.sample or path_problem(entry.sample):
                raise Untrusted(f"the sample {entry.sample!r} cannot have a folder")
            paths = await _fetch_job(session, entry.job, out / entry.sample, overwrite)
            fetched.paths += paths
        except Unreachable:
            raise
        except LidcError as error:
            fetched.errors[entry.sample] = error

    if not (failed := [entry for entry in entries if entry.job and entry.job.state in _UNSUCCESSFUL]):
        raise LidcError(f"no sample of batch {batch_id} has failed or been cancelled")
    await for_each(failed, fetch_one, AT_ONCE)
    fetched.paths.sort()
    return fetched


async def _fetch_job(session: Session, job: Status, folder: Path, overwrite: bool) -> list[Path]:
    until = monotonic() + STOPPING_PATIENCE_S
    while job.is_stopping and not job.provisional:
        if monotonic() > until:
            raise LidcError(f"{job.cluster} has not yet handed over what job {job.id} left; try again later")
        await asyncio.sleep(ASK_EVERY_S)
        job = await status(session, job.id)
    if job.provisional:
        raise Unreachable(f"what job {job.id} left comes from its home, which is out of touch")
    if job.partial_note:
        session.display.note(f"job {job.id}: {job.partial_note}")
    if job.partial is None:
        return []
    name, holder = DataName.parse(job.partial), await session.holder(job.id)
    try:
        await datasets.locate(session, name, holder)
    except Unreachable:
        raise
    except LidcError as error:
        raise LidcError(f"what job {job.id} left has expired or been removed: {error}") from None
    return await datasets.get(session, name, folder, holder, datasets.OtherVersions(session, name, overwrite))
