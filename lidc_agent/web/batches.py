"""Routes for many jobs: submit a batch, list its samples, and wait for several jobs."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from lidc_agent.apps.values import quote
from lidc_agent.client import lake_patterns
from lidc_agent.client.batches.each import lake_patterns_in
from lidc_agent.client.batches.plan import plan_samples
from lidc_agent.client.batches.rows import samples_of, series_of
from lidc_agent.client.batches.run import submit_all
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.samples.patterns import read_patterns
from lidc_agent.client.samples.sample import Sample
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError
from lidc_agent.host.tasks import concurrently
from lidc_agent.protocol.batches import MAX_SAMPLES
from lidc_agent.protocol.lake import WHOLE_FOLDER
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request
from lidc_agent.web import models
from lidc_agent.web.jobs import job_model, request_of
from lidc_agent.web.models import RequestModel, ResponseModel, Value
from lidc_agent.web.refusals import refused_as
from lidc_agent.web.routes import Asked, Route

MAX_AWAITED = 1000
MAX_BATCH_BYTES = 8 * 2**20


class NewBatch(models.Details, frozen=True):
    """Give either `samples`, with each one's own parameters, or `each`, with patterns on `job:` and `lake:`."""

    samples: Annotated[dict[str, dict[str, Value | list[Value]]], Meta(max_length=MAX_SAMPLES)] = {}
    each: Annotated[list[str], Meta(max_length=64)] = []


class Batch(ResponseModel, frozen=True):
    """A sample that has not been submitted is null. The samples' jobs lack their `outputs`."""

    batch: models.Job
    samples: dict[str, models.Job | None]


class Awaited(RequestModel, frozen=True):
    jobs: Annotated[list[str], Meta(min_length=1, max_length=MAX_AWAITED)]
    until: Annotated[Literal["all", "any"], Meta(description="How many of them must have ended.")] = "all"
    wait: Annotated[int, Meta(ge=1, le=60, description="The most seconds to wait.")] = 60


class Ended(ResponseModel, frozen=True):
    """Those of the jobs that have ended, in the order in which they were given."""

    jobs: list[models.Job]


async def _submit(asked: Asked) -> Batch:
    session, given = asked.caller.session, asked.body
    request = request_of(asked.request.rel_url.raw_path.removeprefix("/v1/batches"), given)
    if bool(given.samples) == bool(given.each):
        raise UsageError("give either `samples` or `each`")
    if len(patterns := lake_patterns_in(given.each)) < len(given.each):
        raise UsageError(
            "each value of `each` is a pattern such as KEY=job:BATCH/*/FILE or KEY=lake:ORG/PATH/*"
        )
    names = await lake_patterns.list_names(session, patterns)

    def read(offer: Offer, warn: Callable[[str], None]) -> list[Sample]:
        samples = (
            read_patterns(given.each, offer, request.params.keys(), warn, names)
            if given.each
            else samples_of(given.samples, offer)
        )
        for params in (request.params, *(sample.params for sample in samples)):
            _refuse_local_files(offer, Request(request.app, params=params))
        return samples

    series = series_of(request, list(map(lake_patterns.without_maker, given.each)) or sorted(given.samples))
    batch = await plan_samples(session, request, lambda _: series, read, WHOLE_FOLDER)
    submitted = await submit_all(session, batch)
    return await _batch(session, submitted.id, submitted.warning)


def _refuse_local_files(offer: Offer, request: Request) -> None:
    """They would be read from the agent's disk."""
    for param, declared, value in submission.file_values(offer, request):
        if submission.is_local(declared, value):
            raise UsageError(f"parameter {param!r}: {quote(value)} is not in the lake; write lake:ORG/PATH")


async def _samples(asked: Asked) -> Batch:
    session = asked.caller.session
    with refused_as(404):
        return await _batch(session, await queries.resolve(session, asked.request.match_info["id"]))


async def _batch(session: Session, batch_id: str, warning: str = "") -> Batch:
    found, entries = await queries.batch(session, batch_id)
    samples = {entry.sample: job_model(entry.job) if entry.job else None for entry in entries}
    return Batch(job_model(replace(found, warning=warning)), samples)


async def _wait(asked: Asked) -> Ended:
    session, given = asked.caller.session, asked.body
    until = asyncio.FIRST_COMPLETED if given.until == "any" else asyncio.FIRST_EXCEPTION
    with refused_as(404):
        job_ids = [await queries.resolve(session, text) for text in given.jobs]
        async with concurrently([queries.ended(session, job_id) for job_id in job_ids]) as waits:
            await asyncio.wait(waits, timeout=given.wait, return_when=until)
            return Ended([job_model(wait.result()) for wait in waits if wait.done()])


ROUTES = [
    Route(
        "POST",
        "/v1/batches/ndn/k8s/compute/{name}",
        "submit_batch",
        "Submit a job for each sample. The same request again does only what is missing.",
        _submit,
        Batch,
        body=NewBatch,
        body_bytes=MAX_BATCH_BYTES,
        status=201,
        refusals={422: "The request is understood, and refused."},
    ),
    Route("GET", "/v1/batches/{id}", "batch", "A batch, and the job of each sample.", _samples, Batch),
    Route("POST", "/v1/wait", "wait", "Wait for several jobs to end.", _wait, Ended, body=Awaited),
]
