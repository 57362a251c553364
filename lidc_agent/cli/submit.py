"""`lidc submit` and `lidc run`."""

import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from lidc_agent.cli.completion import app_names, parameters
from lidc_agent.cli.connect import in_session
from lidc_agent.cli.jobs import follow, out_option, show_job
from lidc_agent.cli.output import dir_option, json_option, show, show_json, tell
from lidc_agent.cli.verdicts import show_verdicts, verdict_json
from lidc_agent.client import fetching, following, submitting
from lidc_agent.client.session import Session
from lidc_agent.client.typed import as_gang, typed_request
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.protocol.jobs import Status, Trial, Verdicts
from lidc_agent.protocol.request import Request

LOG_TAIL_LINES = 10
_OPTIONS = (
    click.argument("app", shell_complete=app_names),
    click.argument("params", nargs=-1, metavar="[KEY=VALUE]...", shell_complete=parameters),
    click.option("--cpu", metavar="N", help="CPUs. Default: the app's."),
    click.option("--mem", metavar="SIZE", help="Memory, such as 4GiB. Default: the app's."),
    click.option("--disk", metavar="SIZE", help="Scratch disk."),
    click.option("--gpu", metavar="N", help="GPUs."),
    click.option("--time", metavar="TIME", help="The limit on run time, such as 90m."),
    click.option(
        "--or", "others", metavar="SIZE", multiple=True, help="Another size that will do: cpu=4,mem=32GiB."
    ),
    click.option("--require", metavar="EXPR", multiple=True, help="Such as 'TARGET.Region == \"EU\"'."),
    click.option("--attr", metavar="KEY=VALUE", multiple=True, help="An attribute of the job, for policies."),
    json_option,
    dir_option,
)
# These do not bear on whether a cluster takes the job.
_PLACING_OPTIONS = (
    click.option("--rank", metavar="EXPR", help="Prefer the cluster for which this is highest."),
    click.option("--retries", metavar="N", help="Further attempts after a cluster fails. Default: 3."),
    click.option("--retry-failed", is_flag=True, help="Use the retries also when the program fails."),
    click.option("--lease", metavar="TIME", help="How long its cluster may be out of touch. Default: 1h."),
)
_SET_OPTIONS = (
    click.option("--count", metavar="N[..M]", help="How many clusters are in the set."),
    click.option(
        "--such-that", metavar="EXPR", multiple=True, help="For the set, such as 'sum(Cpus) >= 200'."
    ),
    click.option("--within", metavar="TIME", help="The longest round trip in the set, such as 20ms."),
    click.option("--apart", metavar="TIME", help="Every round trip in the set is longer than this."),
)
_start_option = click.option("--start-within", metavar="TIME", help="For all parts of a gang. Default: 10m.")
_each_option = click.option(
    "--each",
    metavar="SHEET",
    multiple=True,
    help="A job for each row of a sample sheet, or each sample of a pattern: 'query=reads/*.fa'.",
)
_cache_option = click.option("--no-cache", is_flag=True, help="Run it even if its result is already known.")


class _JobCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            written = f"{error.option_name.lstrip('-')}=VALUE"
            ctx.fail(f"{error.format_message()} A parameter of the app is written {written}.")


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _placing_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_PLACING_OPTIONS):
        command = option(command)
    return command


def set_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SET_OPTIONS):
        command = option(command)
    return command


def all_of(texts: tuple[str, ...]) -> str:
    return texts[0] if len(texts) == 1 else " && ".join(f"({text})" for text in texts)


def read_job(
    app: str,
    params: tuple[str, ...],
    require: tuple[str, ...],
    attr: tuple[str, ...],
    others: tuple[str, ...],
    rank: str | None = None,
    no_cache: bool = False,
    retry_failed: bool = False,
    count: str | None = None,
    such_that: tuple[str, ...] = (),
    within: str | None = None,
    apart: str | None = None,
    start_within: str | None = None,
    **settings: str | None,
) -> Request:
    values: dict[str, list[str]] = {}
    for key, value in map(split_pair, params):
        values.setdefault(key, []).append(value)
    attrs = {key: _attribute(value) for key, value in map(split_pair, attr)}
    request = typed_request(
        app,
        values,
        settings,
        all_of(require),
        rank,
        attrs,
        map(_alternative, others),
        not no_cache,
        retry_failed,
    )
    return as_gang(request, count, all_of(such_that) or None, within, apart, start_within)


def _alternative(text: str) -> dict[str, str]:
    words = re.split(r"[,;&\s]+(?=[A-Za-z]+\s*=)", text.strip(",; "))
    if not all("=" in word for word in words):
        raise UsageError(f"--or {text[:100]!r} is not a size; write it like cpu=4,mem=32GiB")
    return {key.strip(): value for key, value in map(split_pair, words)}


def split_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        hint = (
            "a sample sheet goes after --each"
            if text.lower().endswith((".csv", ".tsv"))
            else "write it with no space at the '='; for several files, repeat the key, and put a pattern in quotes"
        )
        raise UsageError(f"{text!r} is not KEY=VALUE; {hint}")
    return key, value


def _attribute(text: str) -> str | int | float | bool:
    """A bare word is a string; quotes make one of a number."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]*\.[0-9]+([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return text[1:-1] if re.fullmatch('".*"', text) else text


@click.command(cls=_JobCommand)
@job_options
@_placing_options
@_each_option
@_cache_option
@set_options
@_start_option
@click.option(
    "--dry-run", is_flag=True, help="Only show what each cluster would say. Exits 1 if none matches."
)
def submit(as_json: bool, dry_run: bool, each: tuple[str, ...], **typed: Any) -> None:
    """Submit a job, and print its id.

    APP is a name such as BLAST or BLAST@2.12, or a compute name such as
    '/ndn/k8s/compute/mem=4&cpu=2&app=BLAST&query=q.fa&reference=r.fa'. A file is lake:ORG/PATH[@VERSION], a full
    NDN name, job:ID/FILE, or else a local path.

    With --count it is a gang: a part runs on each cluster of a set, and --rank is of the set.
    """
    request = read_job(**typed)
    if each and not dry_run:
        from lidc_agent.cli.batch import submit_batch

        submit_batch(request, each, as_json)
        return

    async def work(session: Session) -> Status | Verdicts:
        await submitting.warn_of_slips(session, request.require, request.rank, request.attrs)
        if each:
            from lidc_agent.client.planning import plan

            rows = (await plan(session, request, each)).requests
            tell(f"All {len(rows):,} samples are in order. For the first:")
            return await submitting.dry_run(session, next(iter(rows.values())))
        return await (
            submitting.dry_run(session, request) if dry_run else submitting.submit(session, request)
        )

    found = in_session(work)
    if isinstance(found, Verdicts):
        if as_json:
            show_json({"clusters": list(map(verdict_json, found.clusters))})
        else:
            show_verdicts(found.clusters)
        sys.exit(all(verdict.side for verdict in found.clusters) or not _has_set(request))
    if as_json:
        show_job(found, as_json)
    else:
        show(found.id)
    _tell_advice(found)


@click.command(cls=_JobCommand)
@job_options
@_placing_options
@_each_option
@_cache_option
@set_options
@_start_option
@out_option
def run(as_json: bool, out: Path | None, each: tuple[str, ...], **typed: Any) -> None:
    """Submit a job, follow it, fetch its outputs into a folder, and print their paths.

    Takes what `lidc submit` takes. After Ctrl-C the job goes on.
    """
    request, job_id = read_job(**typed), ""
    if each:
        from lidc_agent.cli.batch import run_batch

        run_batch(request, each, out, as_json)
        return

    async def work(session: Session) -> tuple[Status, list[Path]]:
        nonlocal job_id
        await submitting.warn_of_slips(session, request.require, request.rank, request.attrs)
        submitted = await submitting.submit(session, request)
        tell(f"Submitted job {(job_id := submitted.id)}")
        _tell_advice(submitted)
        found = await follow(session, job_id)
        if found.state == "Completed":
            tell(f"Completed: {found.reason}" if found.cached else f"C{found.reason[1:]}")
            return found, await fetching.fetch(session, job_id, out or Path(job_id))
        await _tell_log_tail(session, job_id)
        return found, []

    try:
        found, paths = in_session(work)
    except (KeyboardInterrupt, LidcError):
        if job_id:
            tell(
                f"The job is kept: `lidc wait {job_id}`, then `lidc fetch {job_id}`; or `lidc cancel {job_id}`."
            )
        raise
    if as_json:
        show_job(found, as_json)
    for path in () if as_json else paths:
        show(path)
    if found.state != "Completed":
        tell(f"lidc: job {job_id} {'failed' if found.state == 'Failed' else 'ended'}: {found.reason}")
        sys.exit(1)


def _has_set(request: Request) -> bool:
    if request.gang is None:
        return True
    from lidc_agent.client.finding import find

    query, trial = request.gang.query, Trial(replace(request, params={}, gang=None))
    found = in_session(lambda session: find(session, query, trial, 5))
    tell(f"Its set: {', '.join(found.clusters) or 'none meets its conditions'}.")
    return bool(found.clusters)


def _tell_advice(found: Status) -> None:
    if found.advice:
        tell(f"hint: {found.advice}")


async def _tell_log_tail(session: Session, job_id: str) -> None:
    pages: deque[bytes] = deque(maxlen=2)
    with suppress(LidcError):
        async for page in following.logs(session, job_id, follow=False):
            pages.append(page)
    for line in b"".join(pages).decode(errors="replace").splitlines()[-LOG_TAIL_LINES:]:
        tell(f"  | {line[:300]}")
