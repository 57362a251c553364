"""Submits a job: checks the request, uploads its local files, and sends it to the agent."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.params import check_file, check_request
from lidc_agent.apps.references import base_name, expand, is_accession, output_of
from lidc_agent.client import datasets
from lidc_agent.client.jobs.queries import resolve, status
from lidc_agent.client.jobs.uploads import Uploads, sent_name
from lidc_agent.client.lake_patterns import with_matches
from lidc_agent.client.results.result_folder import check_room
from lidc_agent.client.retry import retry_unreachable
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.lake.access.permits import as_inherited, checked_rules
from lidc_agent.lake.selection import select
from lidc_agent.matching.offers import offers_for
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.codec import Malformed, decode, encode
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import DryRun, Status, Verdicts
from lidc_agent.protocol.lake import WHOLE_FOLDER, Selection
from lidc_agent.protocol.offer import FILE_TYPES, Offer, Param
from lidc_agent.protocol.request import (
    MAX_INPUT_FILES,
    MAX_REQUEST_BYTES,
    Request,
    SampleRef,
    Submission,
    home_tag,
    is_job_id,
    job_id,
    request_name,
)
from lidc_agent.protocol.sets import MAX_PARTS
from lidc_agent.trust.replay import WINDOW_S
from lidc_agent.units import format_size

TRIES = 4
RETRY_PAUSE_S = 0.75
# Room for the fields that a submission adds to its request.
_SUBMISSION_BYTES = 2048


async def submit(
    session: Session, request: Request, selection: Selection = WHOLE_FOLDER, out: Path | None = None
) -> Status:
    """With `out`, refuse now if the job's outputs would replace files of the user's there."""
    check_limits(request := await with_matches(session, request))
    if not (request.params or (out and out.exists())):
        return await send(session, request)
    [request] = await with_full_ids(session, [request])
    offer = await _checked_offer(session, request, selection)
    uploads = Uploads(session, selection)
    if out:
        await check_room(out, known_outputs(offer, request))
    paths = local_paths(offer, request)
    await uploads.read(paths)
    request = await with_lake_names(session, offer, request, uploads)
    try:
        await uploads.send(paths)
    finally:
        await uploads.close()
    return await send(session, request)


async def send(
    session: Session,
    request: Request,
    sample: SampleRef | None = None,
    request_id: bytes = b"",
    retry_of: str | None = None,
) -> Status:
    """Submit a request whose files are in the lake. Sending the same `request_id` again gives the same job."""
    agent, epoch = await session.home()
    request_id = request_id or session.host.secret(16)
    home = agent.principal
    submission = Submission(
        request_id,
        int(session.host.now()) + WINDOW_S,
        home.uid,
        request.params,
        request.runtime_s,
        request.retries,
        request.require,
        request.rank,
        request.attrs,
        request.alternatives,
        request.no_cache,
        request.edition,
        sample,
        request.lease_s,
        request.retry_failed,
        epoch,
        request.gang,
        request.framework,
        request.features,
        request.nodes,
        request.name,
        request.labels,
        request.max_memory_mib,
        retry_of,
    )

    async def ask() -> Status:
        while True:
            answer = await session.submit(agent, request_name(request), submission)
            if not answer.copying:  # Otherwise the home is still copying the job to its standby.
                session.warn(answer.warning)
                return answer

    # The same request id makes the same job, so asking again is safe.
    failures = count(1)
    try:
        return await retry_unreachable(
            ask, lambda _: next(failures) < TRIES, RETRY_PAUSE_S, session.host.random
        )
    except Unreachable as error:
        maybe = job_id(home, session.me.key.public.der, request_id)
        raise Unreachable(f"{error}; if the job was taken, its id is {maybe}") from None


async def dry_run(session: Session, request: Request, selection: Selection = WHOLE_FOLDER) -> Verdicts:
    """Ask what each cluster would say to the request. Nothing is uploaded."""
    check_limits(request := await with_matches(session, request))
    [request] = await with_full_ids(session, [request])
    offer = await _checked_offer(session, request, selection)
    rights = []
    makers: dict[str, None] = {}
    for _, declared, value in file_values(offer, request):
        if output := output_of(value):
            makers[output[0]] = None
        elif not is_local(declared, value):
            rights += [
                (await datasets.locate(session, DataName.parse(r.name)))[0] for r in expand(declared, value)
            ]
    rules = checked_rules(rights)
    if not request.require:
        passed = [
            (await session.call_home(maker, jobs.PASSES_ON, jobs.OfJob(maker))).rule for maker in makers
        ]
        if inherited := as_inherited([*(right.permit.makers_require for right in rights), *passed]):
            rules += (inherited,)
    trial = DryRun(replace(request, params=request.params | _base_names(offer, request)), rules)
    return await session.call(jobs.DRY_RUN, trial)


async def warn_of_mistakes(
    session: Session, require: str, rank: str, attrs: Mapping[str, object] | None
) -> None:
    """Warn of unknown attributes and wrong types. For a dataset's constraint `attrs` is None: jobs may have any."""
    if require or rank:
        # The expression language is slow to import, and most jobs do not use it.
        from lidc_agent.matching.rules import expression
        from lidc_agent.matching.vocabulary import find_mistakes, vocabulary

        declared = (await session.call(jobs.DECLARED, Nothing())).kinds
        own = None if attrs is None else vocabulary([attrs])
        for flag, text in (("--require", require), ("--rank", rank)):
            for mistake in find_mistakes(
                expression(text or "true", flag).text, "MY", declared, own, "no cluster declares"
            ):
                session.display.note(f"warning: {flag}: {mistake}")


def check_limits(request: Request) -> None:
    if request.gang and request.gang.query.most > MAX_PARTS:
        raise UsageError(f"a gang has at most {MAX_PARTS} parts")
    for what, text in (("--require", request.require), ("--rank", request.rank)):
        if len(text) > 4096:
            raise UsageError(f"{what} is longer than 4,096 characters")
    for param, values in request.params.items():
        if len(values) > MAX_INPUT_FILES:
            raise UsageError(
                f"a job may name {MAX_INPUT_FILES:,} files, and {param!r} has {len(values):,}; pass a folder instead"
            )
    try:
        decode(encode(request), Request)
    except (UnicodeEncodeError, OverflowError, TypeError):
        raise UsageError(
            "a parameter or attribute is not UTF-8 text, a boolean or a number of 64 bits"
        ) from None
    except Malformed as error:
        raise UsageError(
            f"a request may have 64 parameters of up to {MAX_INPUT_FILES:,} values, and 64 attributes named by "
            f"letters, digits and '_'; a value may have 4,096 characters ({str(error).rpartition(' - ')[2]})"
        ) from None


def file_values(offer: Offer, request: Request) -> Iterator[tuple[str, Param, str]]:
    """Each value of each file parameter, with the app's defaults for those that are not given."""
    for name, declared in offer.params.items():
        if declared.type in FILE_TYPES:
            given = [
                (typed, v)
                for typed, values in request.params.items()
                if typed.lower() == name.lower()
                for v in values
            ]
            for typed, value in given or ([] if declared.default is None else [(name, declared.default)]):
                yield typed, declared, value


def is_local(declared: Param, value: str) -> bool:
    """Whether the value names a local path. If it is also a valid accession, an existing file wins."""
    return not expand(declared, value) or (is_accession(declared, value) and os.path.lexists(value))


def local_paths(offer: Offer, request: Request) -> list[Path]:
    values = file_values(offer, request)
    return [Path(os.path.expanduser(value)) for _, declared, value in values if is_local(declared, value)]


def known_outputs(offer: Offer, request: Request) -> tuple[str, ...]:
    """The paths that the job will write if it completes. A gang's are in a folder for each part."""
    if request.gang:
        return ()
    return request.params.get("output", ()) if offer.runs_commands else offer.outputs


def check_locally(
    offer: Offer, request: Request, selection: Selection, checked: set[tuple[str, str]]
) -> None:
    """Make the home's checks before anything is uploaded. Files in `checked` have passed already. Blocks."""
    files = sum(len(expand(declared, value)) or 1 for _, declared, value in file_values(offer, request))
    if files > MAX_INPUT_FILES:
        raise UsageError(
            f"a job may name {MAX_INPUT_FILES:,} files, and this names {files:,}; pass a folder instead"
        )
    check_request(offer, request.params | _base_names(offer, request))
    given = Counter(
        (param, os.path.abspath(os.path.expanduser(value)) if is_local(declared, value) else value)
        for param, declared, value in file_values(offer, request)
        if declared.type == "files"
    )
    for param, value in (key for key, times in given.items() if times > 1):
        raise UsageError(f"parameter {param!r} of {offer}: {value!r} is given twice")
    check_files(offer, request, selection, checked)


def check_files(offer: Offer, request: Request, selection: Selection, checked: set[tuple[str, str]]) -> None:
    for param, declared, value in file_values(offer, request):
        if is_local(declared, value) and (param, value) not in checked:
            path, wants_folder = Path(os.path.expanduser(value)), declared.type == "dir"
            if not path.exists():
                hint = ", and that is not an accession" if declared.accession else ""
                raise LidcError(
                    f"parameter {param!r}: there is no {'folder' if wants_folder else 'file'} {value!r}{hint}"
                )
            wants_folder = path.is_dir() if declared.type == "paths" else wants_folder
            if path.is_dir() != wants_folder:
                kinds = "a folder, and {} is a file" if wants_folder else "a file, and {} is a folder"
                raise UsageError(f"parameter {param!r} of {offer} takes {kinds.format(repr(value))}")
            if wants_folder:
                select(path, selection)
            check_file(offer, param, value, path)
            checked.add((param, value))


async def with_full_ids(session: Session, requests: Sequence[Request]) -> list[Request]:
    """Complete the ids in the `job:` inputs of requests for one app. A signed request must mean one thing for ever."""

    def short_id(value: str) -> str:
        typed = value.removeprefix("job:").partition("/")[0]
        return typed if value.startswith("job:") and not is_job_id(typed) else ""

    if not any(short_id(v) for request in requests for values in request.params.values() for v in values):
        return list(requests)
    offers = (
        await session.call_shared(jobs.OFFERS, jobs.AppQuery(requests[0].app, requests[0].version))
    ).offers
    files = {
        key.lower() for offer in offers for key, param in offer.params.items() if param.type in FILE_TYPES
    }
    full_ids: dict[str, str] = {}

    async def completed(key: str, value: str) -> str:
        if not (key.lower() in files and (typed := short_id(value))):
            return value
        if typed not in full_ids:
            full_ids[typed] = await resolve(session, typed)
        return f"job:{full_ids[typed]}{value.removeprefix(f'job:{typed}')}"

    async def completed_in(request: Request) -> Request:
        params = {}
        for key, values in request.params.items():
            params[key] = tuple([await completed(key, value) for value in values])
        return replace(request, params=params)

    return [await completed_in(request) for request in requests]


async def with_lake_names(session: Session, offer: Offer, request: Request, uploads: Uploads) -> Request:
    """Replace the request's local paths by their lake names. `uploads` must have read those files."""
    params: dict[str, list[str]] = {}
    for param, declared, value in file_values(offer, request):
        if param in request.params:
            local = is_local(declared, value)
            name = (
                str(uploads.name_of(Path(os.path.expanduser(value))))
                if local
                else await _reference(session, value)
            )
            params.setdefault(param, []).append(name)
    request = replace(
        request, params=request.params | {param: tuple(names) for param, names in params.items()}
    )
    if len(encode(request)) > MAX_REQUEST_BYTES - _SUBMISSION_BYTES:
        raise UsageError(
            f"the request's values and file names have over {format_size(MAX_REQUEST_BYTES)}; pass a folder instead"
        )
    return request


async def _reference(session: Session, value: str) -> str:
    """Turn `job:ID/FILE` into a lake name if that job has another home, since a home waits only for its own jobs."""
    if not (output := output_of(value)) or output[0].startswith(home_tag((await session.agent()).principal)):
        return value
    found = await status(session, output[0])
    if found.result is None:
        raise LidcError(
            f"job {found.id} is {found.state} at another agent; only there can a job wait for its outputs"
        )
    result = DataName.parse(found.result)
    return str(DataName(result.org, f"{result.path}/{output[1]}".rstrip("/")))


async def _checked_offer(session: Session, request: Request, selection: Selection) -> Offer:
    errors = []
    for offer in offers_for(
        (await session.call_shared(jobs.OFFERS, jobs.AppQuery(request.app, request.version))).offers, request
    ):
        try:
            await asyncio.to_thread(check_locally, offer, request, selection, set())
            return offer
        except LidcError as error:
            errors.append(error)
    raise errors[0] if errors else LidcError(f"no cluster offers {request.app_label}")


def _base_names(offer: Offer, request: Request) -> dict[str, tuple[str, ...]]:
    names: dict[str, tuple[str, ...]] = {}
    for param, declared, value in file_values(offer, request):
        if not value:
            raise UsageError(f"parameter {param!r} is empty; it needs a file's name")
        if param in request.params:
            local = [sent_name(Path(os.path.expanduser(value)))] if is_local(declared, value) else []
            names[param] = (*names.get(param, ()), *(local or map(base_name, expand(declared, value))))
    return names
