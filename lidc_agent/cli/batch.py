"""`--each`: many jobs under one id, with one display of progress and a summary of what failed."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from time import monotonic

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.output import show, show_json, show_table, tell
from lidc_agent.client import following, submitting
from lidc_agent.client.batches import Run
from lidc_agent.client.job import job_of
from lidc_agent.client.planning import plan
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.protocol.batches import Member, tally
from lidc_agent.protocol.jobs import FINAL, Status
from lidc_agent.protocol.request import Request

# Where there is no terminal to draw on.
LINE_EVERY_S = 10.0
MOST_FAILURES_TOLD = 20


def submit_batch(request: Request, each: Sequence[str], as_json: bool) -> None:
    async def work(session: Session) -> tuple[Status, list[Member]]:
        run = await _begin(session, request, each)
        with session.display.bar("submitting", len(run.roster.members)) as bar:
            await run.submit(lambda: bar.count(len(run.jobs), f"{len(run.jobs):,} of {bar.total:,} samples"))
        _tell_hints(run)
        if run.error:
            raise LidcError(
                f"{run.error}. {len(run.jobs):,} samples are in; the same command submits the rest"
            )
        return await following.batch(session, run.roster.batch)

    found, members = in_session(work)
    show_batch(found, members, as_json) if as_json else show(found.id)


def run_batch(request: Request, each: Sequence[str], out: Path | None, as_json: bool) -> None:
    runs: list[Run] = []

    async def work(session: Session) -> tuple[list[Path], Status, list[Member]]:
        runs.append(run := await _begin(session, request, each))
        told, told_at = "", monotonic()
        with session.display.bar("samples", len(run.roster.members)) as bar:

            def changed() -> None:
                nonlocal told, told_at
                counts = Counter(_state(run, m) for m in run.roster.members.values())
                bar.count(
                    sum(counts[state] for state in FINAL), tally(counts) + _wait(run, counts["Running"])
                )
                if not sys.stderr.isatty() and bar.text != told and monotonic() - told_at >= LINE_EVERY_S:
                    told, told_at = bar.text, monotonic()
                    tell(told)

            folders = await run.complete(out or Path(run.roster.batch), changed)
        return folders, *await following.batch(session, run.roster.batch)

    try:
        folders, found, members = in_session(work)
    except (KeyboardInterrupt, LidcError):
        for run in runs:
            tell(
                f"The batch is kept: the same command goes on with it, and `lidc cancel {run.roster.batch}` ends it."
            )
        raise
    [run] = runs
    if as_json:
        show_batch(found, members, as_json)
    for folder in () if as_json else folders:
        show(folder)
    _tell_hints(run)
    tell(found.reason.partition(";")[0])
    failures = [f"{m.sample}: {m.job.reason} (job {m.job.id})" for m in _failed(members) if m.job]
    failures += [
        f"{name}: its results could not be fetched: {error}" for name, error in run.unfetched.items()
    ]
    for line in failures[:MOST_FAILURES_TOLD]:
        tell(f"  {line}")
    if len(failures) > MOST_FAILURES_TOLD:
        tell(f"  and {len(failures) - MOST_FAILURES_TOLD:,} more; `lidc status {found.id}` lists them")
    if run.error:
        tell(f"lidc: {run.error}")
    if run.error or run.unfetched or found.state != "Completed":
        tell("`lidc logs JOB` shows a job's output. The same command does only what is missing.")
        sys.exit(1)


def show_batch(found: Status, members: Sequence[Member], as_json: bool) -> None:
    if as_json:
        samples = {member.sample: member.job and asdict(job_of(member.job)) for member in members}
        show_json(asdict(job_of(found)) | {"samples": samples})
        return
    show_table([("batch", found.id), ("app", found.app), ("state", found.state), ("reason", found.reason)])
    rows = [
        (m.sample, m.job.id, m.job.state, m.job.reason[:200])
        if m.job
        else (m.sample, None, None, "not submitted")
        for m in members
        if not (m.job and m.job.state == "Completed")
    ]
    if rows:
        show()
        show_table([("SAMPLE", "JOB", "STATE", "REASON"), *rows])


async def _begin(session: Session, request: Request, each: Sequence[str]) -> Run:
    await submitting.warn_of_slips(session, request.require, request.rank, request.attrs)
    batch = await plan(session, request, each)
    await (run := Run(session, batch)).begin()
    tell(
        f"Batch {batch.id}: {len(batch.requests):,} sample{'s' * (len(batch.requests) != 1)} on {batch.offer}"
    )
    return run


def _state(run: Run, member: Member) -> str | None:
    """What an earlier run left does not count until this one has looked at it."""
    return member.job.state if member.job and run.jobs.get(member.sample) == member.job.id else None


def _wait(run: Run, running: int) -> str:
    """While nothing runs, the reason is worth showing."""
    return "" if running or not run.held_up else f"; {run.held_up[:300]}"


def _failed(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if member.job and member.job.state == "Failed"]


def _tell_hints(run: Run) -> None:
    if run.done_before:
        tell(f"{run.done_before:,} had completed before, and did not run again")
    if run.advice:
        tell(f"hint: {run.advice}")
