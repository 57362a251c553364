"""From what a user typed to a job: check it, upload its files, and send the compute Interest."""

import asyncio
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.params import check_file, check_request
from lidc_agent.apps.references import base_name, expand, is_accession, output_of
from lidc_agent.client import datasets
from lidc_agent.client.following import status
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.lake.permits import checked_rules
from lidc_agent.matching.offers import offers_for
from lidc_agent.matching.rules import expression
from lidc_agent.matching.vocabulary import slips, vocabulary
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.codec import Malformed, decode, encode
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import Status, Trial, Verdicts
from lidc_agent.protocol.offer import FILE_TYPES, Offer, Param
from lidc_agent.protocol.request import (
    Request,
    Sample,
    Submission,
    home_tag,
    job_id,
    request_name,
)
from lidc_agent.protocol.sets import MAX_PARTS
from lidc_agent.trust.replay import WINDOW_S

TRIES = 4


async def submit(session: Session, request: Request) -> Status:
    check_limits(request)
    if request.params:
        params: dict[str, tuple[str, ...]] = {}
        for param, declared, value in file_values(await _checked_offer(session, request), request):
            if param in request.params:
                params[param] = (*params.get(param, ()), await reference(session, declared, value))
        request = replace(request, params=request.params | params)
    return await send(session, request)


async def send(
    session: Session, request: Request, sample: Sample | None = None, request_id: bytes = b""
) -> Status:
    """Its files are in the lake by now. One key's requests with the same `request_id` are one job."""
    (agent, epoch), request_id = await session.home(), request_id or session.host.secret(16)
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
    )
    tries = 0
    while True:
        try:
            found = await session.call_holder(agent, jobs.SUBMIT, submission, request_name(request))
            if not found.copying:
                session.warn(found.warning)
                return found
        except Unreachable as error:
            # The same request id makes the same job, so asking again is safe.
            if (tries := tries + 1) == TRIES:
                maybe = job_id(home, session.me.key.public.der, request_id)
                raise Unreachable(f"{error}; if the job was taken, its id is {maybe}") from None
            await asyncio.sleep(0.25 * tries)


async def dry_run(session: Session, request: Request) -> Verdicts:
    """Uploads nothing."""
    check_limits(request)
    offer, rights = await _checked_offer(session, request), []
    for _, declared, value in file_values(offer, request):
        for named in [] if is_local(declared, value) or output_of(value) else expand(declared, value):
            rights.append((await datasets.locate(session, DataName.parse(named.name)))[0])
    trial = Trial(
        replace(request, params=request.params | _base_names(offer, request)), checked_rules(rights)
    )
    return await session.call(jobs.DRY_RUN, trial)


async def warn_of_slips(
    session: Session, require: str, rank: str, attrs: Mapping[str, object] | None
) -> None:
    """`attrs` is None for a dataset's constraint, which is for jobs with any."""
    if require or rank:
        declared, own = (
            (await session.call(jobs.DECLARED, Nothing())).kinds,
            None if attrs is None else vocabulary([attrs]),
        )
        for flag, text in (("--require", require), ("--rank", rank)):
            for slip in slips(
                expression(text or "true", flag).text, "MY", declared, own, "no cluster declares"
            ):
                session.display.note(f"warning: {flag}: {slip}")


def check_limits(request: Request) -> None:
    if request.gang and request.gang.query.most > MAX_PARTS:
        raise UsageError(f"a gang has at most {MAX_PARTS} parts")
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
    """A file of that name comes before an accession."""
    return not expand(declared, value) or (is_accession(declared, value) and os.path.lexists(value))


def check_locally(offer: Offer, request: Request, checked: set[tuple[str, str]]) -> None:
    """Refuse what the home would, before any upload. `checked` has the files that have passed. Blocks."""
    check_request(offer, request.params | _base_names(offer, request))
    for param, declared, value in file_values(offer, request):
        if is_local(declared, value) and (param, value) not in checked:
            path, wants_folder = Path(value).expanduser(), declared.type == "dir"
            if not path.exists():
                hint = ", and that is not an accession" * bool(declared.accession)
                raise LidcError(
                    f"parameter {param!r}: there is no {'folder' if wants_folder else 'file'} {value!r}{hint}"
                )
            if path.is_dir() != wants_folder:
                kinds = "a folder, and {} is a file" if wants_folder else "a file, and {} is a folder"
                raise UsageError(f"parameter {param!r} of {offer} takes {kinds.format(repr(value))}")
            check_file(offer, param, value, path)
            checked.add((param, value))


async def reference(session: Session, declared: Param, value: str) -> str:
    """What stands for a file in the request. Only a job's own home can wait for its outputs."""
    if is_local(declared, value):
        return str((await datasets.upload(session, Path(value).expanduser())).name)
    if not (output := output_of(value)) or output[0].startswith(home_tag((await session.agent()).principal)):
        return value
    found = await status(session, output[0])
    if found.result is None:
        raise LidcError(
            f"job {found.id} is {found.state} at another agent; only there can a job wait for its outputs"
        )
    result = DataName.parse(found.result)
    return str(DataName(result.org, f"{result.path}/{output[1]}".rstrip("/")))


async def _checked_offer(session: Session, request: Request) -> Offer:
    errors = []
    for offer in offers_for(
        (await session.call(jobs.OFFERS, jobs.AppQuery(request.app, request.version))).offers, request
    ):
        try:
            await asyncio.to_thread(check_locally, offer, request, set())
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
            local = (
                [Path(os.path.abspath(Path(value).expanduser())).name] if is_local(declared, value) else []
            )
            names[param] = (*names.get(param, ()), *(local or map(base_name, expand(declared, value))))
    return names
