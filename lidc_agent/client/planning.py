"""From `--each` to a request for every sample. All are checked before anything is sent."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.apps.params import find_param
from lidc_agent.apps.references import expand, output_of
from lidc_agent.client import datasets, following
from lidc_agent.client.each import read_samples
from lidc_agent.client.sample import Sample, refuse
from lidc_agent.client.session import Session
from lidc_agent.client.submitting import check_limits, check_locally, file_values, is_local
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.lake.permits import Right
from lidc_agent.matching.offers import check_kinds
from lidc_agent.protocol import jobs
from lidc_agent.protocol.batches import PLAN, Plan
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.offer import FILE_TYPES, Offer
from lidc_agent.protocol.request import SETTING_FIELDS, Request, with_setting

AT_ONCE = 16


@dataclass(frozen=True)
class Batch:
    id: str
    plan: Plan
    offer: Offer
    requests: dict[str, Request]
    # The datasets that they read, by name as typed or as the app has it.
    rights: dict[str, Right]
    # By the id of each batch whose outputs they take, and by sample: the job that makes them.
    makers: dict[str, dict[str, str]]


async def plan(session: Session, request: Request, each: Sequence[str]) -> Batch:
    check_limits(request)
    offers = (await session.call(jobs.OFFERS, jobs.AppQuery(request.app, request.version))).offers
    key = _key(request, each, offers)
    known = await session.call(PLAN, Plan(key))
    if known.edition and not request.no_cache:
        offers = tuple(offer for offer in offers if offer.edition == known.edition)
        if not offers:
            raise LidcError(
                f"batch {known.id} began with a version of {request.app} that no cluster offers now; "
                "to run all its samples again on another, add --no-cache"
            )
    errors = []
    for offer in offers:
        warnings: list[str] = []
        try:
            rows = await asyncio.to_thread(_rows, offer, request, each, warnings)
        except LidcError as error:
            errors.append((error, warnings))
            continue
        for warning in warnings:
            session.display.note(f"warning: {warning}")
        rights, makers = await _look_up(session, offer, rows)
        requests = {sample.name: row for sample, row in rows}
        planned = Plan(key, str(offer), offer.edition, tuple(requests))
        return Batch(known.id, planned, offer, requests, rights, makers)
    first, warnings = errors[0]
    for warning in warnings:  # A column that was ignored may be the parameter that is missing.
        session.display.note(f"warning: {warning}")
    raise first


def _key(request: Request, each: Sequence[str], offers: Sequence[Offer]) -> bytes:
    """The same app, parameters and sheet are the same batch, however the sizes or the sheet's rows change."""

    def placed(text: str) -> str:
        return os.path.realpath(path) if os.path.exists(path := os.path.expanduser(text)) else text

    files = {name.lower() for o in offers for name, param in o.params.items() if param.type in FILE_TYPES}
    params = sorted(
        (key.lower(), list(map(placed, values) if key.lower() in files else values))
        for key, values in request.params.items()
    )
    sources = [
        placed(value) if os.path.isfile(os.path.expanduser(value)) else (os.getcwd(), value) for value in each
    ]
    return sha256(ascii((request.app_label.lower(), params, sources)).encode()).digest()


def _rows(
    offer: Offer, request: Request, each: Sequence[str], warnings: list[str]
) -> list[tuple[Sample, Request]]:
    rows, checked = [], set[tuple[str, str]]()
    problems: dict[str, list[str]] = {}
    samples = read_samples(each, offer, request.params.keys(), warnings.append)
    for sample in samples:
        shared = {
            key: values
            for key, values in request.params.items()
            if find_param(offer, key) not in sample.params
        }
        row = replace(request, params=shared | sample.params, edition=offer.edition)
        try:
            for key, text in sample.settings.items():
                row = with_setting(replace(row, **{SETTING_FIELDS.get(key, key): None}), key, text)
            check_limits(row)
            check_locally(offer, row, checked)
        except LidcError as error:
            problems.setdefault(str(error), []).append(sample.place)
        rows.append((sample, row))
    _refuse(problems, len(samples))
    return rows


async def _look_up(
    session: Session, offer: Offer, rows: list[tuple[Sample, Request]]
) -> tuple[dict[str, Right], dict[str, dict[str, str]]]:
    wanted: dict[tuple[str, str], list[str]] = {}
    for sample, row in rows:
        for param, declared, value in file_values(offer, row):
            for reference in [] if is_local(declared, value) else expand(declared, value):
                wanted.setdefault((param, reference.name), []).append(sample.place)
    left, rights, problems = iter(wanted.items()), dict[str, Right](), dict[str, list[str]]()
    batches: set[str] = set()

    async def look() -> None:
        for (param, name), places in left:
            try:
                if output := output_of(name):
                    if output[0] not in batches and (await following.status(session, output[0])).samples:
                        batches.add(output[0])
                else:
                    rights[name], _ = await datasets.locate(session, DataName.parse(name))
                    check_kinds(offer, {param: [rights[name].manifest]})
            except LidcError as error:
                problems.setdefault(str(error), []).extend(places)
                if isinstance(error, Unreachable):
                    return

    await asyncio.gather(*(look() for _ in range(AT_ONCE)))
    _refuse(problems, len(rows))
    return rights, {
        batch: {m.sample: m.job.id for m in (await following.batch(session, batch))[1] if m.job}
        for batch in batches
    }


def _refuse(problems: dict[str, list[str]], count: int) -> None:
    """What is wrong with every row is told once: its cause is on the command line or in the header."""
    refuse(
        [
            line
            for problem, places in problems.items()
            for line in (
                [problem] if len(places) == count > 1 else [f"{place}: {problem}" for place in places]
            )
        ]
    )
