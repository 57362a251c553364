"""From what a user typed to a job: check it, upload its files, and send the compute Interest."""

import asyncio
import os
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.params import check_file, check_request, find_param
from lidc_agent.client import datasets
from lidc_agent.client.following import status
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.protocol import jobs
from lidc_agent.protocol.codec import Malformed, decode, encode
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import Status, Verdicts
from lidc_agent.protocol.offer import FILE_TYPES, Offer
from lidc_agent.protocol.request import Request, Submission, check_job_id, job_id, request_name
from lidc_agent.trust.replay import WINDOW_S

TRIES = 4


async def submit(session: Session, request: Request) -> Status:
    _check_limits(request)
    if request.params:
        params = dict(request.params)
        for param in await _checked_files(session, request):
            params[param] = tuple([await _reference(session, value) for value in params[param]])
        request = replace(request, params=params)
    home, request_id = (await session.agent()).principal, session.host.secret(16)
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
    )
    tries = 0
    while True:
        try:
            return await session.call(jobs.SUBMIT, submission, request_name(request))
        except Unreachable as error:
            # The same request id makes the same job, so asking again is safe.
            if (tries := tries + 1) == TRIES:
                maybe = job_id(home, session.me.key.public.der, request_id)
                raise Unreachable(f"{error}; if the job was taken, its id is {maybe}") from None
            await asyncio.sleep(0.25 * tries)


async def dry_run(session: Session, request: Request) -> Verdicts:
    """Uploads nothing."""
    _check_limits(request)
    files = await _checked_files(session, request)
    names = {param: tuple(_base_name(param, value) for value in request.params[param]) for param in files}
    return await session.call(jobs.DRY_RUN, replace(request, params=request.params | names))


def _check_limits(request: Request) -> None:
    for what, text in (("--require", request.require), ("--rank", request.rank)):
        if len(text) > 4096:
            raise UsageError(f"{what} is longer than 4,096 characters")
    try:
        decode(encode(request), Request)
    except (UnicodeEncodeError, OverflowError, TypeError):
        raise UsageError(
            "a parameter or attribute is not UTF-8 text, a boolean or a number of 64 bits"
        ) from None
    except Malformed as error:
        raise UsageError(
            "a request may have 64 parameters of up to 1,000 values, and 64 attributes named by letters, digits "
            f"and '_'; a value may have 4,096 characters ({str(error).rpartition(' - ')[2]})"
        ) from None


async def _checked_files(session: Session, request: Request) -> list[str]:
    errors = []
    for offer in (await session.call(jobs.OFFERS, jobs.AppQuery(request.app, request.version))).offers:
        try:
            return await asyncio.to_thread(_check_locally, offer, request)
        except LidcError as error:
            errors.append(error)
    raise errors[0]


def _check_locally(offer: Offer, request: Request) -> list[str]:
    """Refuse what the home would, before any upload. Returns the parameters that are files."""
    types = {typed: offer.params[name].type for typed in request.params if (name := find_param(offer, typed))}
    files = [typed for typed, kind in types.items() if kind in FILE_TYPES]
    names = {param: tuple(_base_name(param, value) for value in request.params[param]) for param in files}
    check_request(offer, request.params | names)
    for param in files:
        for value in filter(_is_local, request.params[param]):
            path, wants_folder = Path(value).expanduser(), types[param] == "dir"
            if not path.exists():
                raise LidcError(
                    f"parameter {param!r}: there is no {'folder' if wants_folder else 'file'} {value!r}"
                )
            if path.is_dir() != wants_folder:
                kinds = "a folder, and {} is a file" if wants_folder else "a file, and {} is a folder"
                raise UsageError(f"parameter {param!r} of {offer} takes {kinds.format(repr(value))}")
            check_file(offer, param, value, path)
    return files


def _is_local(value: str) -> bool:
    return not (DataName.is_reference(value) or value.startswith("job:"))


def _base_name(param: str, value: str) -> str:
    if not value:
        raise UsageError(f"parameter {param!r} is empty; it needs a file's name")
    if DataName.is_reference(value):
        return DataName.parse(value).base
    return Path(os.path.abspath(Path(value).expanduser())).name


async def _reference(session: Session, value: str) -> str:
    if DataName.is_reference(value):
        return value
    if _is_local(value):
        return str((await datasets.upload(session, Path(value).expanduser())).name)
    earlier, _, file = value.removeprefix("job:").partition("/")
    found = await status(session, check_job_id(earlier))
    if found.result is None:
        raise LidcError(f"job {found.id} is {found.state}, and has no outputs to read")
    result = DataName.parse(found.result)
    return str(DataName(result.org, f"{result.path}/{file}".rstrip("/")))
