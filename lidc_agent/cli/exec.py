"""`lidc exec`: runs the user's own command on whichever cluster takes it."""

import asyncio
import fcntl
import os
import re
import stat
import sys
import termios
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.jobs import check_writable, show_job
from lidc_agent.cli.output import overwrite_option, show, tell
from lidc_agent.cli.request import read_job, size_options, submit_options
from lidc_agent.cli.streams import show_streams
from lidc_agent.client.commands import inputs, submitting
from lidc_agent.client.commands.command import Command
from lidc_agent.client.commands.samples import read_sweeps
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.results import fetching
from lidc_agent.client.session import Session
from lidc_agent.errors import InTheWay, LidcError, UsageError
from lidc_agent.host.tasks import concurrently
from lidc_agent.protocol.conda import PLATFORMS
from lidc_agent.protocol.jobs import Status
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.request import COMMAND_APP, Request

# A job that has not started by then says why.
EXPLAIN_AFTER_S = 1.5
MOST_PATHS_TOLD = 10
_NO_STDIN = (
    "a job gets no stdin, and there is data on ours. If the command reads it, put it in a file and write "
    "--input FILE --shell 'COMMAND <FILE'; if not, add </dev/null"
)
_HINTS = {
    126: "the program could not be run; check its execute bit and its #! line",
    127: "a program was not found there; bring it with --conda, --image or --input",
}


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, metavar="-- COMMAND [ARG]...")
@click.option("--shell", metavar="TEXT", help="Run this in bash, with errexit and pipefail.")
@click.option(
    "--input",
    "sources",
    metavar="[PATH=]SOURCE",
    multiple=True,
    help="A file, a folder, a pattern, lake:… or job:…. The job has a copy at the path that you type.",
)
@click.option(
    "--output",
    "outputs",
    metavar="PATH",
    multiple=True,
    help="What comes back. Default: all that is new or changed.",
)
@click.option("--env", metavar="KEY=VALUE", multiple=True, help="Set a variable.")
@click.option(
    "--conda",
    metavar="SPEC|FILE",
    multiple=True,
    help="Bring this software: packages such as samtools=1.21, an environment.yml, or a lock.",
)
@click.option("--conda-platform", type=click.Choice(PLATFORMS), help="Default: that of most clusters.")
@click.option("--image", metavar="REF", help="Run it in this container image.")
@click.option(
    "--sweep", "sweeps", metavar="KEY=V1,V2", multiple=True, help="A job for each value, which is {KEY}."
)
@size_options
@submit_options
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    callback=check_writable,
    help="Where the outputs go. Default: the current folder.",
)
@overwrite_option
@click.option("--detach", is_flag=True, help="Print the job's id, and return.")
def exec(
    argv: tuple[str, ...],
    shell: str | None,
    sources: tuple[str, ...],
    outputs: tuple[str, ...],
    env: tuple[str, ...],
    conda: tuple[str, ...],
    conda_platform: str | None,
    image: str | None,
    sweeps: tuple[str, ...],
    each: tuple[str, ...],
    columns: tuple[str, ...],
    exclude: tuple[str, ...],
    include: tuple[str, ...],
    out: Path,
    overwrite: bool,
    detach: bool,
    as_json: bool,
    **typed: Any,
) -> None:
    """Run your own command as if in this folder, show its output, and fetch what it writes.

    With --each or --sweep, {COLUMN} and {KEY} stand for a job's values, and its outputs go in a folder of its name.
    After Ctrl-C the job goes on.
    """
    variables = dict(map(_variable, env))
    command = Command(
        argv,
        shell,
        list(map(inputs.split, sources)),
        outputs,
        variables,
        image,
        exclude,
        conda,
        conda_platform,
    )
    request, selection = read_job(COMMAND_APP, (), **typed), Selection(exclude, include)
    if columns and not each:
        raise UsageError("--column names a column of a sheet; give the sheet with --each")
    if _has_data_on_stdin():
        raise UsageError(_NO_STDIN)
    if each or sweeps:
        from lidc_agent.cli import batch

        plan = partial(
            submitting.plan,
            request=request,
            command=command,
            each=each,
            columns=columns,
            sweeps=read_sweeps(sweeps),
            selection=selection,
        )
        planner = batch.Planner(request, selection, plan)
        batch.submit_batch(planner, as_json) if detach else batch.run_batch(planner, out, overwrite, as_json)
    elif detach:
        found = in_session(lambda session: _submit(session, request, command, selection, None))
        show_job(found, as_json) if as_json else show(found.id)
    else:
        _run(request, command, selection, out, overwrite, as_json)


def _has_data_on_stdin() -> bool:
    """Nothing is read. A file that has been read in part belongs to a loop around us, as in `while read`."""
    with suppress(OSError):
        found = os.fstat(0)
        if stat.S_ISREG(found.st_mode):
            return found.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        if stat.S_ISFIFO(found.st_mode):
            return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f'--env {text} has no value; to pass on your own, write --env {text}="${text}"')
    return name, value


async def _submit(
    session: Session, request: Request, command: Command, selection: Selection, out: Path | None
) -> Status:
    await submission.warn_of_mistakes(session, request.require, request.rank, request.attrs)
    return await submitting.submit(session, request, command, selection, out)


def _run(
    request: Request, command: Command, selection: Selection, out: Path, overwrite: bool, as_json: bool
) -> None:
    job_id, inexact = "", None

    async def work(session: Session) -> tuple[Status, list[Path]]:
        nonlocal job_id, inexact
        job_id = (await _submit(session, request, command, selection, None if overwrite else out)).id
        tell(f"Submitted job {job_id}")
        async with concurrently([_explain_waits(session, job_id)]):
            inexact = await show_streams(session, job_id, stdout_to_stderr=as_json)
        found = await queries.ended(session, job_id)
        if _has_data_on_stdin():  # The program that writes it was slow to start.
            raise UsageError(_NO_STDIN)
        return found, await fetching.fetch_job(session, found, out, overwrite)

    try:
        found, paths = in_session(work)
    except (KeyboardInterrupt, LidcError) as error:
        if job_id and not isinstance(error, InTheWay):
            tell(
                f"The job is kept: `lidc logs -f {job_id}`, then `lidc fetch {job_id} --out {out}`; "
                f"or `lidc cancel {job_id}`."
            )
        raise
    if as_json:
        show_job(found, as_json)
    if found.state != "Completed":
        if found.partial:
            tell(f"`lidc fetch {job_id} --partial` gets the files that it left.")
        tell(f"lidc: job {job_id} {'failed' if found.state == 'Failed' else 'ended'}: {_cause(found)}")
        sys.exit(1)
    more = f" and {len(paths) - MOST_PATHS_TOLD:,} more" if len(paths) > MOST_PATHS_TOLD else ""
    fetched = f"; fetched {', '.join(map(str, paths[:MOST_PATHS_TOLD]))}{more}" if paths else ""
    tell(f"C{found.reason[1:]}{fetched}")
    if inexact:
        raise LidcError(inexact)


async def _explain_waits(session: Session, job_id: str) -> None:
    """Tell each new reason for which the job waits, but keep quiet about one that passes at once."""
    latest, told = "", ""

    async def watch() -> None:
        nonlocal latest
        async for found in queries.changes(session, job_id):
            latest = found.reason if found.state == "Pending" else ""

    async with concurrently([watch()]):
        while True:
            await asyncio.sleep(EXPLAIN_AFTER_S)
            if latest and told != (told := re.sub(r"[\d,]+", "", latest)):
                tell(f"Pending: {latest}")


def _cause(found: Status) -> str:
    """The runner's advice is about an admin's app, and about a log that has just been shown."""
    reason = re.sub(r"; (its log may say why|if the job needs a program.*)", "", found.reason)
    hint = _HINTS.get(found.exit_code or 0)
    return f"{reason}; {hint}" if hint else reason
