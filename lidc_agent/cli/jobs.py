"""Commands on jobs that have been submitted."""

import codecs
import os
import re
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import click

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.filters import Filters, filter_options, here_options
from lidc_agent.cli.job_tables import asked_rows, name_rows, show_jobs, time_rows
from lidc_agent.cli.output import (
    confirm,
    dir_option,
    json_option,
    local_time,
    overwrite_option,
    plain,
    show,
    show_json,
    show_table,
    tell,
    via_option,
)
from lidc_agent.cli.verdicts import show_verdicts, verdict_json
from lidc_agent.client.jobs import queries
from lidc_agent.client.jobs.filters import cancel_all, unfinished
from lidc_agent.client.jobs.job import job_of
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.protocol.jobs import FINAL, WHY, OfJob, Status, Stream
from lidc_agent.protocol.request import is_job_id
from lidc_agent.units import format_duration, format_size

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def _job_ids(context: click.Context, param: click.Parameter, begun: str) -> "list[CompletionItem]":
    from lidc_agent.cli.completion import job_ids

    return job_ids(context, param, begun)


def check_writable(context: click.Context, param: click.Parameter, out: Path | None) -> Path | None:
    """Check the output folder now, so that the user does not find out after the job has run."""
    folder = out or Path()
    nearest = next(path for path in (folder, *folder.parents, Path()) if os.path.exists(path))
    if not (context.resilient_parsing or (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK))):
        cause = "you may not write there" if nearest.is_dir() else "it is a file"
        raise LidcError(f"the outputs cannot go into {nearest.absolute()}: {cause}; give another --out")
    return out


def _full_id(context: click.Context, param: click.Parameter, text: str) -> str:
    """Click reads the options before the arguments, so --dir and --via are known by now."""
    if context.resilient_parsing or is_job_id(text):
        return text
    queries.short_id(text)
    return in_session(lambda session: queries.resolve(session, text))


id_argument = click.argument("job_id", metavar="ID", callback=_full_id, shell_complete=_job_ids)
ids_argument = click.argument("ids", nargs=-1, metavar="[ID]...", shell_complete=_job_ids)
yes_option = click.option("--yes", is_flag=True, help="With a filter: do not ask first.")
# Not the current folder: the cluster chooses the outputs' names, and one could be `.profile`.
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    callback=check_writable,
    help="Where the outputs go. Default: a folder named by the job's id.",
)


def _estimates(found: Status) -> list[tuple[str, str | None]]:
    finish = "" if found.expected_at is None else f"to finish at {local_time(found.expected_at)} "
    return [("expected", finish + found.estimate or None), ("hint", found.advice or None)]


def _usage(found: Status) -> list[tuple[str, str | None]]:
    peak_bytes, cpu_s = found.peak_memory_bytes, found.cpu_seconds
    return [
        ("peak memory", None if peak_bytes is None else format_size(peak_bytes)),
        ("CPU time", None if cpu_s is None else f"{cpu_s:.2f}s" if cpu_s < 60 else format_duration(cpu_s)),
    ]


def next_steps(failed: Status) -> str:
    """What to type to find out why a job failed."""
    if not failed.attempts or failed.parts:
        return f"Next: `lidc why {failed.id}` shows its history."
    files = f", and `lidc fetch {failed.id} --partial` gets the files that it left" if failed.partial else ""
    return f"Next: `lidc logs {failed.id}` shows all that it printed{files}."


def show_job(found: Status, as_json: bool) -> None:
    if found.samples:
        from lidc_agent.cli.batch import show_batch

        show_batch(*in_session(lambda session: queries.batch(session, found.id)), as_json)
        return
    if as_json:
        show_json(asdict(job_of(found)))
        return
    state = f"{found.state} (provisional)" if found.provisional else found.state
    rows = [
        ("job", found.id),
        *name_rows(found),
        ("app", found.app),
        ("state", state),
        ("cluster", found.cluster),
    ]
    details = [("reason", found.reason), ("exit code", found.exit_code), ("attempts", found.attempts)]
    details += [("cached", "yes" if found.cached else None), ("batch", found.batch), ("sample", found.sample)]
    details += [("retry of", found.retry_of), ("retried as", found.retried_as)]
    details += [*asked_rows(found), *time_rows(found)]
    details += _usage(found)
    details += [*_estimates(found), *((f"part {index}", part) for index, part in enumerate(found.parts))]
    show_table(
        [
            row
            for row in (*rows, *details, *(("output", name) for name in found.outputs))
            if row[1] is not None
        ]
    )


async def follow(session: Session, job_id: str) -> Status:
    """Show a job's changes. Updates that differ only in numbers share one bar or, with no terminal,
    print every 10 s.
    """
    shape, told_at = "", 0.0
    with ExitStack() as showing:
        bar = None
        async for found in queries.changes(session, job_id):
            line = f"{found.state}: {found.reason}"
            if found.state in FINAL and not found.provisional:
                continue
            if shape != (shape := re.sub(r"[\d,]+", "", line)):
                showing.close()
                bar, told_at = None, 0.0
            if percent := re.search(r"(\d{1,3}) % of", line):
                bar = bar or showing.enter_context(session.display.bar(found.state, 100))
                bar.count(int(percent[1]), found.reason)
            if not (bar and sys.stderr.isatty()) and (not told_at or monotonic() - told_at >= 10):
                tell(line)
                told_at = monotonic()
    return found


@click.command()
@id_argument
@json_option
@via_option
@dir_option
def status(job_id: str, as_json: bool) -> None:
    """Show a job's state, with the reason for it; or a batch's, with the samples that have not completed."""
    show_job(in_session(lambda session: queries.status(session, job_id)), as_json)


@click.command()
@id_argument
@json_option
@via_option
@dir_option
def wait(job_id: str, as_json: bool) -> None:
    """Wait until a job has ended. Exits 0 if it completed, and 1 if not."""
    found = in_session(lambda session: follow(session, job_id))
    show_job(found, as_json)
    sys.exit(found.state != "Completed")


@click.command()
@ids_argument
@filter_options
@here_options
@click.option("--reason", metavar="TEXT", help="With --here: what the jobs' owners read in `lidc why`.")
@yes_option
@json_option
@via_option
@dir_option
def cancel(ids: tuple[str, ...], reason: str | None, yes: bool, as_json: bool, **given: Any) -> None:
    """Cancel jobs or batches, by their ids or by filters. Exits 1 if one that you name had completed or failed.

    With --here, the admin ends any org's jobs on this cluster. They may run elsewhere, but do not come back.
    """
    filters = Filters(**given)
    if filters.here:
        from lidc_agent.cli.here import cancel_here

        cancel_here(filters.of_cluster(ids), reason, yes, as_json)
        return
    if reason:
        raise UsageError("--reason goes with --here")
    if ids and filters != Filters():
        raise UsageError("give ids or filters, and not both; --batch takes a batch's id")
    _cancel_named(ids, as_json) if ids else _cancel_matching(filters, yes, as_json)


def _cancel_named(texts: tuple[str, ...], as_json: bool) -> None:
    async def work(session: Session) -> list[Status]:
        # All are looked up first, so that a mistake in one cancels nothing.
        job_ids = dict.fromkeys([await queries.resolve(session, text) for text in texts])
        for job_id in job_ids if len(job_ids) > 1 else ():
            await queries.status(session, job_id)
        return [await queries.cancel(session, job_id) for job_id in job_ids]

    for text in texts:
        queries.short_id(text)
    try:
        found = in_session(work)
    except LidcError as error:
        from lidc_agent.cli.here import others_jobs

        if theirs := others_jobs(texts):
            hint = f"to end another user's job on this cluster, run `lidc cancel --here {' '.join(theirs)}`"
            raise LidcError(f"{error}; {hint}") from None
        raise
    show_job(found[0], as_json) if len(texts) == 1 else show_jobs(found, as_json)
    ended = [job for job in found if job.state != "Cancelled"]
    for job in ended:
        tell(f"lidc: {'the job' if len(texts) == 1 else job.id} had already ended")
    sys.exit(bool(ended))


def _cancel_matching(filters: Filters, yes: bool, as_json: bool) -> None:
    if filters == Filters():
        raise UsageError("name the jobs, or give a filter; `--state Running --state Pending` means all")
    wanted = in_session(filters.of_user)
    chosen = in_session(lambda session: unfinished(session, wanted))
    if chosen and not yes:
        confirm(f"This cancels {len(chosen):,} job{'' if len(chosen) == 1 else 's'}")
    cancelled = in_session(lambda session: cancel_all(session, chosen, wanted.batch))
    show_jobs(cancelled, as_json)
    tell(f"Cancelled {len(cancelled):,}." if chosen else "No job that runs or waits passes that filter.")


@click.command()
@id_argument
@click.option("-f", "--follow", "live", is_flag=True, help="Go on until the job ends.")
@click.option("--stdout", is_flag=True, help="Only its standard output, byte for byte.")
@click.option("--stderr", is_flag=True, help="Only its standard error.")
@click.option(
    "--attempt", type=click.IntRange(1), metavar="N", help="That attempt's, and not the latest one's."
)
@via_option
@dir_option
def logs(job_id: str, live: bool, stdout: bool, stderr: bool, attempt: int | None) -> None:
    """Print what a job's program has printed. On a terminal, control codes are shown as text.

    With --stdout or --stderr, it exits 1 if part of the stream was lost.
    """
    if stdout and stderr:
        raise UsageError("give --stdout or --stderr; with neither, you get both")
    stream: Stream | None = "stdout" if stdout else "stderr" if stderr else None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    async def copy(session: Session) -> None:
        async for page in queries.logs(session, job_id, live, stream=stream, attempt=attempt):
            if sys.stdout.isatty():
                page = "".join(c if c in "\n\r\t" else plain(c) for c in decoder.decode(page)).encode()
            click.echo(page, nl=False)

    in_session(copy)


@click.command()
@id_argument
@out_option
@overwrite_option
@click.option(
    "--partial",
    is_flag=True,
    help="Get what a failed or cancelled job left, by default into the folder ID.partial.",
)
@json_option
@via_option
@dir_option
def fetch(job_id: str, out: Path | None, overwrite: bool, partial: bool, as_json: bool) -> None:
    """Fetch a completed job's outputs into a folder, or a batch's into a folder for each sample.

    Without --partial, it exits 1 unless every sample has completed and was fetched.
    """
    from lidc_agent.client.results import fetching, partial_outputs

    get, folder = (partial_outputs.fetch, f"{job_id}.partial") if partial else (fetching.fetch, job_id)
    fetched = in_session(lambda session: get(session, job_id, out or Path(folder), overwrite))
    if as_json:
        show_json([str(path) for path in fetched.paths])
    for path in () if as_json else fetched.paths:
        show(path)
    for sample, error in fetched.errors.items():
        tell(f"lidc: sample {sample}: {error}")
    if partial:
        tell(
            "These files are not results, and may be incomplete." if fetched.paths else "No files were kept."
        )
        sys.exit(bool(fetched.errors))
    if fetched.job.state != "Completed":
        tell(f"lidc: not all have results; {fetched.job.reason}. `lidc status {job_id}` lists the rest")
    if fetched.errors or fetched.job.state != "Completed":
        sys.exit(1)
    if not fetched.paths:
        tell(f"The {'batch' if fetched.job.samples else 'job'} made no outputs.")


@click.command()
@id_argument
@json_option
@via_option
@dir_option
def why(job_id: str, as_json: bool) -> None:
    """Show a job's history and, if it is waiting, why each cluster has not taken it."""
    told = in_session(lambda session: session.call_home(job_id, WHY, OfJob(job_id)))
    if as_json:
        history = [{"at": note.at, "text": note.text} for note in told.history]
        clusters = list(map(verdict_json, told.clusters))
        show_json(asdict(job_of(told.job)) | {"history": history, "clusters": clusters})
        return
    found = told.job
    brief = told.clusters and not found.samples
    show(
        f"{'Batch' if found.samples else 'Job'} {job_id} is {found.state}"
        + ("." if brief else f": {found.reason}")
    )
    for label, text in _estimates(found):
        if text:
            show(f"{label.capitalize()}: {text}")
    if told.history:
        show()
        show_table([(local_time(note.at), note.text) for note in told.history])
    if told.clusters:
        show()
        show_verdicts(told.clusters)


@click.command()
@filter_options
@here_options
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@json_option
@dir_option
def jobs(limit: int | None, as_json: bool, **given: Any) -> None:
    """List the jobs that you have submitted at this agent, the newest last.

    With --here, the admin sees what runs, waits and ran on this cluster, for every org.
    """
    filters = Filters(**given)
    if filters.here:
        from lidc_agent.cli.here import list_here

        list_here(filters.of_cluster(), limit, as_json)
        return

    async def work(session: Session) -> list[Status]:
        return await queries.all_jobs(session, await filters.of_user(session), limit, with_files=as_json)

    show_jobs(found := in_session(work), as_json)
    if not (found or as_json):
        no_jobs = "You have no jobs yet; `lidc apps` lists what you can run."
        tell(no_jobs if filters == Filters() else "No job passes that filter.")
