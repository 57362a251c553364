"""Builds a request for each sample of a batch, and checks them all before anything is sent."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.apps.params import find_param
from lidc_agent.apps.references import expand, output_of
from lidc_agent.client import datasets
from lidc_agent.client.batches.each import lake_patterns_in, read_samples
from lidc_agent.client.jobs import queries
from lidc_agent.client.jobs.submission import (
    check_files,
    check_limits,
    check_locally,
    file_values,
    is_local,
    with_full_ids,
)
from lidc_agent.client.lake_patterns import list_names, with_matches, without_maker
from lidc_agent.client.samples.mate_params import mate_problem
from lidc_agent.client.samples.sample import Sample, refuse_by_place
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.host.tasks import for_each
from lidc_agent.lake.access.permits import Right
from lidc_agent.matching.offers import check_kinds
from lidc_agent.protocol import jobs
from lidc_agent.protocol.batches import LATEST_BATCH, LatestBatch, Series
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.lake import WHOLE_FOLDER, Selection
from lidc_agent.protocol.offer import FILE_TYPES, Offer
from lidc_agent.protocol.request import SETTING_FIELDS, Request, with_setting

AT_ONCE = 16


@dataclass(frozen=True)
class Batch:
    """The checked requests of one `--each` command, before anything is uploaded."""

    # Identifies the command. Running it again makes another batch of the same series.
    series: bytes
    offer: Offer
    selection: Selection
    # Both are keyed by the sample's name.
    samples: dict[str, Sample]
    requests: dict[str, Request]
    # Our right to read each input dataset, keyed by the name that the user or the app's default gave.
    rights: dict[str, Right]
    # For inputs that are outputs of earlier batches: batch id -> sample -> the job that makes the output.
    makers: dict[str, dict[str, str]]


async def plan(
    session: Session,
    request: Request,
    each: Sequence[str],
    columns: Sequence[str] = (),
    selection: Selection = WHOLE_FOLDER,
) -> Batch:
    in_lake = await list_names(session, lake_patterns_in(each))

    def read(offer: Offer, warn: Callable[[str], None]) -> list[Sample]:
        return read_samples(each, offer, request.params.keys(), warn, columns, in_lake)

    return await plan_samples(session, request, partial(_series_key, request, each), read, selection)


async def plan_samples(
    session: Session,
    request: Request,
    series_of: Callable[[Sequence[Offer]], bytes],
    read: Callable[[Offer, Callable[[str], None]], list[Sample]],
    selection: Selection,
) -> Batch:
    """`read` gives the samples for one definition of the app. It may block, and is given a function for warnings."""
    check_limits(request := await with_matches(session, request))
    offers = (await session.call(jobs.OFFERS, jobs.AppQuery(request.app, request.version))).offers
    series = series_of(offers)
    errors = []
    latest = LatestBatch() if request.no_cache else await session.call(LATEST_BATCH, Series(series))
    # Only jobs of the same edition can be reused, so the last run's is tried first.
    for offer in sorted(offers, key=lambda offer: offer.edition != latest.edition):
        notes: list[str] = []
        try:
            samples = await asyncio.to_thread(read, offer, notes.append)
            rows = await asyncio.to_thread(_rows, offer, request, samples, selection)
        except LidcError as error:
            errors.append((error, notes))
            continue
        for note in (*notes, *_edition_notes(offer, offers[0], latest)):
            session.display.note(note)
        request, *requests = await with_full_ids(session, [request, *(row for _, row in rows)])
        rows = list(zip(samples, requests, strict=True))
        rights, makers = await _look_up(session, offer, request, rows)
        by_name = {sample.name: sample for sample in samples}
        return Batch(series, offer, selection, by_name, {s.name: row for s, row in rows}, rights, makers)
    first, notes = errors[0]
    for note in notes:  # A column that was ignored may be the parameter that is missing.
        session.display.note(note)
    raise first


def _edition_notes(offer: Offer, newest: Offer, latest: LatestBatch) -> list[str]:
    if latest.batch and latest.edition != offer.edition:
        return [
            f"{offer} is not as it was for batch {latest.batch}, so none of that batch's results is reused."
        ]
    if latest.batch and offer.version != newest.version:
        return [f"Staying on {offer}, as batch {latest.batch} did; --no-cache runs every sample on {newest}."]
    return []


def _series_key(request: Request, each: Sequence[str], offers: Sequence[Offer]) -> bytes:
    """Identify a series by its app, parameters and sheet. Changing the sizes or the sheet's rows keeps the series."""

    def placed(text: str) -> str:
        return os.path.realpath(path) if os.path.exists(path := os.path.expanduser(text)) else text

    files = {name.lower() for o in offers for name, param in o.params.items() if param.type in FILE_TYPES}
    params = sorted(
        (key.lower(), list(map(placed, values) if key.lower() in files else values))
        for key, values in request.params.items()
    )
    sources = [
        placed(value) if os.path.isfile(os.path.expanduser(value)) else (os.getcwd(), without_maker(value))
        for value in each
    ]
    return sha256(ascii((request.app_label.lower(), params, sources)).encode()).digest()


def _rows(
    offer: Offer, request: Request, samples: list[Sample], selection: Selection
) -> list[tuple[Sample, Request]]:
    rows = []
    checked: set[tuple[str, str]] = set()
    problems: dict[str, list[str]] = {}
    # Check the command line's files even if every row overrides them: a mistake there shows that the user meant
    # something else.
    check_files(offer, request, selection, checked)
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
            check_locally(offer, row, selection, checked)
            # The sheet or pattern has been checked by itself, but the command line may give the other mate.
            if shared and (problem := mate_problem(offer, _by_own_names(offer, row))):
                raise UsageError(problem)
        except LidcError as error:
            problems.setdefault(str(error), []).append(sample.place)
        rows.append((sample, row))
    refuse_by_place(problems, len(samples))
    return rows


def _by_own_names(offer: Offer, request: Request) -> dict[str, tuple[str, ...]]:
    return {find_param(offer, key) or key: values for key, values in request.params.items()}


async def _look_up(
    session: Session, offer: Offer, request: Request, rows: list[tuple[Sample, Request]]
) -> tuple[dict[str, Right], dict[str, dict[str, str]]]:
    wanted: dict[tuple[str, str], list[str]] = {}
    for sample, row in rows:
        for param, declared, value in file_values(offer, row):
            for reference in [] if is_local(declared, value) else expand(declared, value):
                wanted.setdefault((param, reference.name), []).append(sample.place)
    for param, declared, value in file_values(offer, request):
        if param in request.params and not is_local(declared, value):
            for reference in expand(declared, value):
                wanted.setdefault((param, reference.name), ["the command line"])
    rights: dict[str, Right] = {}
    problems: dict[str, list[str]] = {}
    batches: set[str] = set()

    async def look(item: tuple[str, str]) -> None:
        param, name = item
        try:
            if output := output_of(name):
                if output[0] not in batches and (await queries.status(session, output[0])).samples:
                    batches.add(output[0])
            else:
                rights[name], _ = await session.retrying(
                    partial(datasets.locate, session, DataName.parse(name))
                )
                check_kinds(offer, {param: [rights[name].manifest]})
        except Unreachable:
            raise
        except LidcError as error:
            problems.setdefault(str(error), []).extend(wanted[item])

    await for_each(wanted, look, AT_ONCE)
    refuse_by_place(problems, len(rows))
    return rights, {
        batch: {m.sample: m.original or m.job.id for m in (await queries.batch(session, batch))[1] if m.job}
        for batch in batches
    }
