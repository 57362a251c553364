"""`lidc submit` and `lidc run`."""

import sys
from pathlib import Path
from typing import Any, NoReturn

import click
from msgspec.structs import replace

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.jobs import follow, next_steps, out_option, show_job
from lidc_agent.cli.output import overwrite_option, show, show_json, tell
from lidc_agent.cli.request import job_options, read_job, submit_options
from lidc_agent.cli.verdicts import show_verdicts, verdict_json
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.results import fetching
from lidc_agent.client.session import Session
from lidc_agent.errors import InTheWay, LidcError, UsageError
from lidc_agent.protocol.jobs import DryRun, Status, Verdicts
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.request import Request

LOG_TAIL_LINES = 10


class _JobCommand(click.Command):
    """A command that explains how to write an app's parameter when the user types it as an option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if error.option_name == "--dry-run":
                ctx.fail(f"{error.format_message()} `lidc submit` has it.")
            written = f"{error.option_name.lstrip('-')}=VALUE"
            ctx.fail(f"{error.format_message()} A parameter of the app is written {written}.")


@click.command(cls=_JobCommand)
@job_options
@submit_options
@click.option(
    "--dry-run", is_flag=True, help="Only show what each cluster would say. Exits 1 if none matches."
)
def submit(
    as_json: bool,
    dry_run: bool,
    each: tuple[str, ...],
    columns: tuple[str, ...],
    exclude: tuple[str, ...],
    include: tuple[str, ...],
    **typed: Any,
) -> None:
    """Submit a job, and print its id.

    APP is a name such as BLAST or BLAST@2.12, or a compute name such as
    '/ndn/k8s/compute/mem=4&cpu=2&app=BLAST&query=q.fa&reference=r.fa'. A file is lake:ORG/PATH[@VERSION], a full
    NDN name, job:ID/FILE, or else a local path.

    With --count it is a gang: a part runs on each cluster of a set, and --rank is of the set.
    """
    request, selection = read_job(**typed), Selection(exclude, include)
    _check_columns(each, columns)
    if each:
        from lidc_agent.cli import batch

        command = batch.Planner.of_app(request, each, columns, selection)
        if dry_run:
            _end_dry_run(request, *batch.try_batch(command, as_json), as_json)
        batch.submit_batch(command, as_json)
        return

    async def work(session: Session) -> Status | Verdicts:
        await submission.warn_of_mistakes(session, request.require, request.rank, request.attrs)
        if dry_run:
            return await submission.dry_run(session, request, selection)
        return await submission.submit(session, request, selection)

    found = in_session(work)
    if isinstance(found, Verdicts):
        _end_dry_run(request, found, {}, as_json)
    if as_json:
        show_job(found, as_json)
    else:
        show(found.id)
    _tell_advice(found)


@click.command(cls=_JobCommand)
@job_options
@submit_options
@out_option
@overwrite_option
def run(
    as_json: bool,
    out: Path | None,
    overwrite: bool,
    each: tuple[str, ...],
    columns: tuple[str, ...],
    exclude: tuple[str, ...],
    include: tuple[str, ...],
    **typed: Any,
) -> None:
    """Submit a job, follow it, fetch its outputs into a folder, and print their paths.

    Takes what `lidc submit` takes. After Ctrl-C the job goes on.
    """
    request, selection, job_id = read_job(**typed), Selection(exclude, include), ""
    errors: list[str] = []
    _check_columns(each, columns)
    if each:
        from lidc_agent.cli import batch

        batch.run_batch(batch.Planner.of_app(request, each, columns, selection), out, overwrite, as_json)
        return

    async def work(session: Session) -> tuple[Status, list[Path]]:
        nonlocal job_id
        await submission.warn_of_mistakes(session, request.require, request.rank, request.attrs)
        submitted = await submission.submit(session, request, selection, None if overwrite else out)
        tell(f"Submitted job {(job_id := submitted.id)}")
        _tell_advice(submitted)
        found = await follow(session, job_id)
        if found.state != "Completed":
            errors.extend(await queries.last_errors(session, job_id, LOG_TAIL_LINES))
        else:
            # A program that succeeds may have warned of something that bears on its results.
            for line in await queries.log_tail(session, job_id, LOG_TAIL_LINES):
                tell(f"  | {line}")
            tell(f"Completed: {found.reason}" if found.cached else f"C{found.reason[1:]}")
        return found, await fetching.fetch_job(session, found, out or Path(job_id), overwrite)

    try:
        found, paths = in_session(work)
    except (KeyboardInterrupt, LidcError) as error:
        if job_id and not isinstance(error, InTheWay):
            tell(
                f"The job is kept: `lidc wait {job_id}`, then `lidc fetch {job_id}`; or `lidc cancel {job_id}`."
            )
        raise
    if as_json:
        show_job(found, as_json)
    for path in () if as_json else paths:
        show(path)
    if found.state != "Completed":
        for line in errors:
            tell(f"  | {line}")
        verb = "failed" if found.state == "Failed" else "ended"
        tell(f"lidc: job {job_id} {verb}: {found.reason}. {next_steps(found)}")
        sys.exit(1)
    if not paths:
        tell("The job made no outputs.")


def _check_columns(each: tuple[str, ...], columns: tuple[str, ...]) -> None:
    if columns and not each:
        raise UsageError("--column names a column of a sheet; give the sheet with --each")


def _end_dry_run(request: Request, found: Verdicts, more: dict[str, object], as_json: bool) -> NoReturn:
    if as_json:
        show_json({"clusters": list(map(verdict_json, found.clusters))} | more)
    else:
        show_verdicts(found.clusters)
    sys.exit(all(verdict.side for verdict in found.clusters) or not _has_set(request))


def _has_set(request: Request) -> bool:
    if request.gang is None:
        return True
    from lidc_agent.client.cluster_sets import find

    query, trial = request.gang.query, DryRun(replace(request, params={}, gang=None))
    found = in_session(lambda session: find(session, query, trial, 5))
    tell(f"Its set: {', '.join(found.clusters) or 'none meets its conditions'}.")
    return bool(found.clusters)


def _tell_advice(found: Status) -> None:
    if found.advice:
        tell(f"hint: {found.advice}")
