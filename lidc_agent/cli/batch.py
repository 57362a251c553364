"""`--each`: many jobs under one id, with one display of progress and a summary of what failed."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.job_tables import name_rows, time_rows
from lidc_agent.cli.output import show, show_json, show_table, tell
from lidc_agent.client.batches.plan import Batch, plan
from lidc_agent.client.batches.run import BatchRun
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.jobs.job import job_of
from lidc_agent.client.progress import Bar
from lidc_agent.client.samples.sample import Sample
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import concurrently
from lidc_agent.protocol.batches import SampleStatus, tally
from lidc_agent.protocol.jobs import FINAL, Status, Verdicts
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.request import Request

# How often to print progress when there is no terminal.
LINE_EVERY_S = 10.0
MOST_FAILURES_TOLD = 20
# How many samples, and how many lines of each log, a summary shows.
MOST_TOLD = 5


@dataclass(frozen=True)
class Planner:
    """What the user typed, and how to make a batch of that."""

    request: Request
    selection: Selection
    plan: Callable[[Session], Awaitable[Batch]]

    @staticmethod
    def of_app(
        request: Request, each: Sequence[str], columns: Sequence[str], selection: Selection
    ) -> "Planner":
        return Planner(request, selection, lambda session: plan(session, request, each, columns, selection))


def try_batch(planner: Planner, as_json: bool) -> tuple[Verdicts, dict[str, object]]:
    """For --dry-run: shows every sample, and returns what the clusters say to the first, with the samples as JSON."""

    async def work(session: Session) -> tuple[Batch, Verdicts]:
        batch = await _plan(session, planner)
        return batch, await submission.dry_run(
            session, next(iter(batch.requests.values())), planner.selection
        )

    batch, verdicts = in_session(work)
    for line in () if as_json else _grouping(list(batch.samples.values())):
        show(line)
    tell(f"All {len(batch.samples):,} samples are in order. For the first:")
    return verdicts, {
        "samples": {name: sample.params | sample.settings for name, sample in batch.samples.items()}
    }


def submit_batch(planner: Planner, as_json: bool) -> None:
    async def work(session: Session) -> tuple[Status, list[SampleStatus]]:
        run = await _begin(session, planner)
        with session.display.bar("submitting", len(run.tracker.samples)) as bar:
            await run.submit(lambda: bar.count(len(run.jobs), f"{len(run.jobs):,} of {bar.total:,} samples"))
        _tell_hints(run)
        if run.error:
            raise LidcError(
                f"{run.error}. {len(run.jobs):,} samples are in; the same command submits the rest"
            )
        return await run.tracker.summary()

    found, members = in_session(work)
    show_batch(found, members, as_json) if as_json else show(found.id)


def run_batch(planner: Planner, out: Path | None, overwrite: bool, as_json: bool) -> None:
    runs: list[BatchRun] = []
    errors: list[str] = []

    async def work(session: Session) -> tuple[list[Path], Status, list[SampleStatus]]:
        runs.append(run := await _begin(session, planner, None if overwrite else out))
        with session.display.bar("samples", len(run.tracker.samples)) as bar:

            def changed() -> None:
                counts = run.counts
                bar.count(
                    sum(counts[state] for state in FINAL), tally(counts) + _wait(run, counts["Running"])
                )

            async with concurrently([] if sys.stderr.isatty() else [_tell_progress(bar)]):
                folders = await run.complete(out or Path(run.tracker.batch), changed, overwrite)
        found, members = await run.tracker.summary()
        await _tell_logs(session, members)
        for first in _failed(members)[:1]:
            lines = await queries.last_errors(session, first.job.id, MOST_TOLD) if first.job else []
            errors.extend(f"  {first.sample} | {line}" for line in lines)
        return folders, found, members

    try:
        folders, found, members = in_session(work)
    except (KeyboardInterrupt, LidcError):
        for run in runs:
            tell(
                f"The batch is kept: the same command goes on with it, and `lidc cancel {run.tracker.batch}` ends it."
            )
        raise
    [run] = runs
    if as_json:
        show_batch(found, members, as_json)
    for folder in () if as_json else folders:
        show(folder)
    _tell_hints(run)
    noted = [member for member in members if member.note]
    for member in noted[:MOST_TOLD]:
        tell(f"  {member.sample}: {member.note}")
    if len(noted) > MOST_TOLD:
        tell(
            f"  {len(noted) - MOST_TOLD:,} more samples have such notes; `lidc status {found.id} --json` has them"
        )
    if silent := sorted(run.without_outputs):
        tell(f"Completed with no outputs: {', '.join(silent[:MOST_TOLD])}{_and_more(silent, MOST_TOLD)}")
    if found.advice:
        tell(f"hint: {found.advice}")
    tell(found.reason.partition(";")[0])
    failures = [f"{m.sample}: {m.job.reason} (job {m.job.id})" for m in _failed(members) if m.job]
    failures += [
        f"{name}: its results could not be fetched: {error}" for name, error in run.unfetched.items()
    ]
    for line in failures[:MOST_FAILURES_TOLD]:
        tell(f"  {line}")
    if len(failures) > MOST_FAILURES_TOLD:
        tell(f"  and {len(failures) - MOST_FAILURES_TOLD:,} more; `lidc status {found.id}` lists them")
    for line in errors:
        tell(line)
    if any(member.job and member.job.partial for member in members):
        tell(f"`lidc fetch {found.id} --partial` gets the files that the failed samples left.")
    if run.error:
        tell(f"lidc: {run.error}")
    if run.error or run.unfetched or found.state != "Completed":
        tell("`lidc logs JOB` shows a job's output. The same command does only what is missing.")
        sys.exit(1)


def show_batch(found: Status, members: Sequence[SampleStatus], as_json: bool) -> None:
    if as_json:
        samples = {member.sample: member.job and asdict(job_of(member.job)) for member in members}
        show_json(asdict(job_of(found)) | {"samples": samples})
        return
    details = [("app", found.app), ("state", found.state), ("reason", found.reason), *time_rows(found)]
    show_table(
        [
            ("batch", found.id),
            *name_rows(found),
            *details,
            *([("hint", found.advice)] if found.advice else []),
        ]
    )
    rows = [
        (m.sample, m.job.id, m.job.state, m.job.reason[:200])
        if m.job
        else (m.sample, None, None, "has no job")
        for m in members
        if not (m.job and m.job.state == "Completed")
    ]
    if rows:
        show()
        show_table([("SAMPLE", "JOB", "STATE", "REASON"), *rows])


async def _plan(session: Session, planner: Planner) -> Batch:
    request = planner.request
    await submission.warn_of_mistakes(session, request.require, request.rank, request.attrs)
    return await planner.plan(session)


async def _begin(session: Session, planner: Planner, out: Path | None = None) -> BatchRun:
    """Start a run. With `out`, refuse if its outputs would replace the user's files there."""
    batch = await _plan(session, planner)
    run, samples = await BatchRun.begin(session, batch), list(batch.samples.values())
    if out:
        await run.check_room(out)
    tell(
        f"Batch {run.tracker.batch}: {len(samples):,} sample{'' if len(samples) == 1 else 's'} on {batch.offer}"
    )
    for line in _grouping(samples[:MOST_TOLD]):
        tell(f"  {line}")
    if len(samples) > MOST_TOLD:
        tell(
            f"  and {len(samples) - MOST_TOLD:,} more"
            + ("" if samples[0].shown else "; `lidc submit --dry-run` shows them all")
        )
    for earlier, count in run.unneeded.items():
        tell(
            f"The earlier batch {earlier} goes on, with {count:,} unfinished that this one does not need; "
            f"`lidc cancel {earlier}` ends them."
        )
    return run


def _grouping(samples: Sequence[Sample]) -> list[str]:
    """A line for each sample, with the files and values that are its own."""
    here, width = os.getcwd() + "/", max(len(sample.name) for sample in samples)
    lines = []
    for sample in samples:
        own = {
            key: " ".join(value.removeprefix(here) for value in values)
            for key, values in ({} if sample.shown else sample.params).items()
        }
        words = (f"{key}={text}" for key, text in (own | sample.settings).items())
        lines.append(
            "  ".join([sample.name.ljust(width), *filter(None, [sample.shown[:200]]), *words]).rstrip()
        )
    return lines


async def _tell_progress(bar: Bar) -> None:
    """With no terminal, print the bar's text every LINE_EVERY_S if it has changed."""
    told = ""
    while True:
        await asyncio.sleep(LINE_EVERY_S)
        if bar.text != told:
            told = bar.text
            tell(told)


async def _tell_logs(session: Session, members: Sequence[SampleStatus]) -> None:
    """Show the logs of completed samples, since a program that succeeds may still warn about its results."""
    logged = [
        member for member in members if member.job and member.job.state == "Completed" and member.logged
    ]
    for member in logged[:MOST_TOLD]:
        assert member.job
        for line in await queries.log_tail(session, member.job.id, MOST_TOLD):
            tell(f"  {member.sample} | {line}")
    if len(logged) > MOST_TOLD:
        tell(f"  {len(logged) - MOST_TOLD:,} more samples printed something; `lidc logs JOB` shows it")


def _and_more(names: Sequence[str], told: int) -> str:
    return f" and {len(names) - told:,} more" if len(names) > told else ""


def _wait(run: BatchRun, running: int) -> str:
    """Return why the batch waits, if none of its jobs is running."""
    return "" if running or not run.pending_reason else f"; {run.pending_reason[:300]}"


def _failed(members: Sequence[SampleStatus]) -> list[SampleStatus]:
    return [member for member in members if member.job and member.job.state == "Failed"]


def _tell_hints(run: BatchRun) -> None:
    if run.done_before:
        tell(f"{run.done_before:,} had completed before, and did not run again")
    if run.advice:
        tell(f"hint: {run.advice}")
