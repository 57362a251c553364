"""Fetching the results of a job or a batch."""

from pathlib import Path

from lidc_agent.client import datasets
from lidc_agent.client.following import batch, status
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.protocol.batches import Member
from lidc_agent.protocol.data import DataName, path_problem
from lidc_agent.trust.keys import Untrusted


async def fetch(session: Session, job_id: str, out: Path) -> list[Path]:
    """Of a batch: the results of the samples that have completed, each in its folder."""
    found = await status(session, job_id)
    if found.samples:
        done = [m for m in (await batch(session, job_id))[1] if m.job and m.job.state == "Completed"]
        if not done:
            raise LidcError(f"batch {job_id} has no results: {found.reason}")
        if len(done) < found.samples:
            session.display.note(f"Not all have results; {found.reason}")
        return [path for member in done for path in await fetch_sample(session, member, out)]
    if found.state != "Completed":
        raise LidcError(f"job {job_id} has no results: it is {found.state} ({found.reason})")
    if found.provisional:
        session.display.note("The job's home is out of touch, so these are its runner's outputs.")
        return await datasets.salvage(session, job_id, out)
    if found.result is None:
        return []
    return await datasets.get(session, DataName.parse(found.result), out, await session.holder(job_id))


async def fetch_sample(session: Session, member: Member, out: Path) -> list[Path]:
    if "/" in member.sample or path_problem(member.sample):
        raise Untrusted(f"the sample {member.sample!r} cannot have a folder")
    if not (member.job and member.job.result):
        return []
    return await datasets.get(
        session, DataName.parse(member.job.result), out / member.sample, await session.holder(member.job.id)
    )
