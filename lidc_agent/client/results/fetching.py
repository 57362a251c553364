"""Fetches the results of a job or a batch, and moves aside earlier results that would pass for them."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from lidc_agent.client import datasets
from lidc_agent.client.jobs.queries import batch, status
from lidc_agent.client.results.result_folder import Record, ResultFolder, read_records, set_aside
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.tasks import for_each
from lidc_agent.protocol.batches import SampleStatus
from lidc_agent.protocol.data import DataName, path_problem
from lidc_agent.protocol.jobs import FINAL, PROVENANCE, OfJob, Status
from lidc_agent.trust.keys import Untrusted

AT_ONCE = 4


@dataclass
class Fetched:
    # The job or batch, as it was when its results were fetched.
    job: Status
    paths: list[Path] = field(default_factory=list)
    # By sample: why its results could not be fetched.
    errors: dict[str, LidcError] = field(default_factory=dict)


async def fetch(session: Session, job_id: str, out: Path, overwrite: bool = False) -> Fetched:
    """Of a batch: the results of the samples that have completed, each in its folder."""
    found = await status(session, job_id)
    if found.samples:
        return await _fetch_batch(session, job_id, out, overwrite)
    paths = await fetch_job(session, found, out, overwrite)
    if found.state != "Completed":
        raise LidcError(f"job {job_id} has no results: it is {found.state} ({found.reason})")
    return Fetched(found, paths)


async def fetch_sample(session: Session, member: SampleStatus, out: Path, overwrite: bool) -> list[Path]:
    if "/" in member.sample or path_problem(member.sample):
        raise Untrusted(f"the sample {member.sample!r} cannot have a folder")
    return await fetch_job(session, member.job, out / member.sample, overwrite) if member.job else []


async def fetch_job(session: Session, job: Status, folder: Path, overwrite: bool) -> list[Path]:
    """Make the folder show how the job ended. Only a completed job has outputs."""
    if job.provisional and job.state == "Completed":
        session.display.note("The job's home is out of touch, so these are its runner's outputs.")
        return await datasets.salvage(
            session, job.id, folder, ResultFolder(folder, Record.of(job, None), overwrite)
        )
    if job.provisional or job.state not in FINAL:
        return []
    has_earlier = any(record.job != job.id for record in await asyncio.to_thread(read_records, folder))
    if not (job.result or has_earlier):
        return []
    record, paths = Record.of(job, await session.call_home(job.id, PROVENANCE, OfJob(job.id))), []
    if job.result:
        policy, holder = ResultFolder(folder, record, overwrite), await session.holder(job.id)
        paths = await datasets.get(session, DataName.parse(job.result), folder, holder, policy)
    if has_earlier:
        completed = job.state == "Completed"
        for note in await set_aside(folder, lambda old, path: _is_stale(old, path, record, completed)):
            session.display.note(note)
    return paths


async def _fetch_batch(session: Session, batch_id: str, out: Path, overwrite: bool) -> Fetched:
    found, members = await batch(session, batch_id)
    fetched, paths = Fetched(found), dict[str, list[Path]]()

    async def fetch_one(member: SampleStatus) -> None:
        try:
            paths[member.sample] = await fetch_sample(session, member, out, overwrite)
        except Unreachable:
            raise
        except LidcError as error:
            fetched.errors[member.sample] = error

    await for_each(members, fetch_one, AT_ONCE)
    if not any(member.job and member.job.state == "Completed" for member in members):
        raise LidcError(f"batch {batch_id} has no results: {found.reason}")
    fetched.paths = [path for member in members for path in paths.get(member.sample, ())]
    return fetched


def _is_stale(old: Record, path: str, new: Record, completed: bool) -> bool:
    """Whether an earlier job's output, which the new job has not replaced, would be taken for the new job's."""
    if old.job == new.job or old.submitted_at > new.submitted_at:
        return False
    if (old.app.lower(), old.sample) != (new.app.lower(), new.sample):
        return False
    # One folder may hold several steps of a pipeline, and all may be the same app, such as `script`.
    if old.outputs[path].checksum in _checksums(new):
        return False
    is_same_command = old.series == new.series if new.sample else _values(old) == _values(new)
    if not completed:
        # With other values too: the new job would have replaced the old one's files, had it completed.
        return is_same_command or _input_names(old) == _input_names(new)
    # Runs of one command on the same files may be meant to add up, as when their outputs are named by the time.
    return is_same_command and (new.sample is not None or _checksums(old) != _checksums(new))


def _input_names(record: Record) -> dict[str, list[str]]:
    return {
        param.lower(): [DataName.parse(read.name).base for read in each]
        for param, each in record.inputs.items()
    }


def _values(record: Record) -> dict[str, list[str]]:
    """Its parameters, with base names for its files."""
    params = {param.lower(): list(values) for param, values in record.request.get("params", {}).items()}
    return params | _input_names(record)


def _checksums(record: Record) -> set[str]:
    return {read.checksum for each in record.inputs.values() for read in each}
