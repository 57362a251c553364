"""Fetches the results of a job or a batch, and moves aside older results that could be mistaken for them."""

import asyncio
import os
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
from lidc_agent.protocol.request import COMMAND_APP
from lidc_agent.trust.keys import Untrusted

AT_ONCE = 4


@dataclass
class Fetched:
    """What a fetch wrote, and what it could not."""

    # The job or batch, as it was when its results were fetched.
    job: Status
    paths: list[Path] = field(default_factory=list)
    # By sample: why its results could not be fetched.
    errors: dict[str, LidcError] = field(default_factory=dict)


async def fetch(session: Session, job_id: str, out: Path, overwrite: bool = False) -> Fetched:
    """Fetch a job's outputs. For a batch, fetch those of each completed sample into its own folder."""
    found = await status(session, job_id)
    if found.samples:
        return await _fetch_batch(session, job_id, out, overwrite)
    paths = await fetch_job(session, found, out, overwrite)
    if found.state != "Completed":
        hint = f"; `lidc fetch {job_id} --partial` gets the files that it left" if found.partial else ""
        raise LidcError(f"job {job_id} has no results: it is {found.state} ({found.reason}){hint}")
    return Fetched(found, paths)


async def fetch_sample(session: Session, entry: SampleStatus, out: Path, overwrite: bool) -> list[Path]:
    if "/" in entry.sample or path_problem(entry.sample):
        raise Untrusted(f"the sample {entry.sample!r} cannot have a folder")
    return await fetch_job(session, entry.job, out / entry.sample, overwrite) if entry.job else []


async def fetch_job(session: Session, job: Status, folder: Path, overwrite: bool) -> list[Path]:
    """Fetch a job's outputs if it completed. However it ended, move aside the stale outputs of earlier jobs."""
    if job.provisional and job.state == "Completed":
        session.display.note("The job's home is out of touch, so these are its runner's outputs.")
        return await datasets.get_from_runner(
            session, job.id, folder, ResultFolder(folder, Record.of(job, None), overwrite)
        )
    if job.provisional or job.state not in FINAL:
        return []
    records = await asyncio.to_thread(read_records, folder) if os.path.isdir(folder) else []
    has_earlier = any(record.job != job.id for record in records)
    if not (job.result or has_earlier):
        return []
    record = Record.of(job, await session.call_home(job.id, PROVENANCE, OfJob(job.id)))
    paths = []
    if job.result:
        policy = ResultFolder(folder, record, overwrite)
        holder = await session.holder(job.id)
        paths = await datasets.get(session, DataName.parse(job.result), folder, holder, policy)
    if has_earlier:
        completed = job.state == "Completed"
        for note in await set_aside(folder, lambda old, path: _is_stale(old, path, record, completed)):
            session.display.note(note)
    return paths


async def _fetch_batch(session: Session, batch_id: str, out: Path, overwrite: bool) -> Fetched:
    found, entries = await batch(session, batch_id)
    fetched = Fetched(found)
    paths: dict[str, list[Path]] = {}

    async def fetch_one(entry: SampleStatus) -> None:
        try:
            paths[entry.sample] = await fetch_sample(session, entry, out, overwrite)
        except Unreachable:
            raise
        except LidcError as error:
            fetched.errors[entry.sample] = error

    await for_each(entries, fetch_one, AT_ONCE)
    if not any(entry.job and entry.job.state == "Completed" for entry in entries):
        raise LidcError(f"batch {batch_id} has no results: {found.reason}")
    fetched.paths = [path for entry in entries for path in paths.get(entry.sample, ())]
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
    if not completed and new.app.lower() == COMMAND_APP:
        return is_same_command
    if not completed:
        # The same input files are enough: had the new job completed, it would have replaced the old one's files.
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
