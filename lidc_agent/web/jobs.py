"""Routes for jobs: submit, status, cancel, logs, why, and the list."""

import asyncio
from contextlib import suppress
from hashlib import sha256
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec.structs import replace

from lidc_agent.client.jobs import filters, queries, retries, submission
from lidc_agent.client.jobs.request import build_request
from lidc_agent.client.lake_patterns import with_matches
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError
from lidc_agent.protocol import jobs
from lidc_agent.protocol.jobs import FINAL, LOG_PAGE_BYTES, LogPosition, OfJob, Status
from lidc_agent.protocol.request import Request
from lidc_agent.web import models
from lidc_agent.web.callers import Callers
from lidc_agent.web.refusals import json_response, refused_as
from lidc_agent.web.routes import Asked, Route, send_piece

T = TypeVar("T")

_JOB = "/ndn/k8s/status/{id}"


class JobRoutes:
    def __init__(self, callers: Callers) -> None:
        self._callers = callers
        self.routes = [
            Route(
                "POST",
                "/ndn/k8s/compute/{name}",
                "submit",
                "Submit a job.",
                self._submit,
                models.Job,
                body=models.Details,
                status=201,
                refusals={422: "The request is understood, and refused."},
                headers={"Idempotency-Key": "Repeating a request with the same key gives the same job."},
            ),
            Route(
                "GET",
                _JOB,
                "status",
                "A job's state, with the reason.",
                self._status,
                models.Job,
                models.Waiting,
            ),
            Route(
                "POST",
                f"{_JOB}/cancel",
                "cancel",
                "Cancel a job, unless it has ended.",
                self._cancel,
                models.Job,
            ),
            Route(
                "GET",
                f"{_JOB}/logs",
                "logs",
                "What a job's program has printed.",
                self._logs,
                None,
                models.LogPart,
                refusals={409: "It has no log of its own, or that has been removed."},
                stream="text/plain",
            ),
            Route(
                "GET", f"{_JOB}/why", "why", "A job's history, and what it waits for.", self._why, models.Why
            ),
            Route(
                "GET", "/v1/jobs", "jobs", "Your jobs at this agent.", self._list, models.Jobs, models.JobPage
            ),
            Route(
                "POST",
                "/v1/jobs/cancel",
                "cancel_jobs",
                "Cancel several jobs.",
                self._cancel_many,
                models.CancelledJobs,
                body=models.ChosenJobs,
                refusals={413: "The body is too large."},
            ),
            Route(
                "POST",
                "/v1/jobs/retry",
                "retry",
                "Submit failed or cancelled jobs again.",
                self._retry,
                models.RetriedJobs,
                body=models.Retry,
                refusals={413: "The body is too large."},
            ),
        ]

    async def _submit(self, asked: Asked) -> web.Response:
        request = request_of(asked.request.rel_url.raw_path, asked.body)
        submission.check_limits(request)
        request_id = b""
        if key := asked.request.headers.get("Idempotency-Key"):
            told = msgspec.json.encode(request, order="sorted")
            request_id = sha256(told + key.encode(errors="surrogateescape")).digest()
        request = await with_matches(asked.caller.session, request)
        [request] = await submission.with_full_ids(asked.caller.session, [request])
        # Never `submit`, which would take a file parameter for a path on this machine's disk.
        found = await submission.send(asked.caller.session, request, request_id=request_id)
        return json_response(job_model(found), 201, {"Location": _JOB.format(id=found.id)})

    async def _status(self, asked: Asked) -> models.Job:
        session, job_id = await _subject(asked)
        with refused_as(404):
            found = await queries.status(session, job_id)
            if asked.query.wait and found.state not in FINAL:
                found = await _ended_within(session, job_id, asked.query.wait)
        return job_model(found)

    async def _cancel(self, asked: Asked) -> models.Job:
        with refused_as(404):
            return job_model(await queries.cancel(*await _subject(asked)))

    async def _logs(self, asked: Asked) -> web.StreamResponse:
        (session, job_id) = await _subject(asked)
        request = asked.request
        response = web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"})
        with refused_as(404):
            await queries.status(session, job_id)
        with refused_as(409):
            stream, attempt = asked.query.stream or None, asked.query.attempt
            start = LogPosition(job_id, file=stream or "log", ordinal=attempt)
            start = await _last(session, start, asked.query.tail)
            await send_piece(self._callers, request, response, b"")
            async for page in queries.logs(
                session, job_id, asked.query.follow, start, stream, attempt or None
            ):
                await send_piece(self._callers, request, response, page)
        return response

    async def _why(self, asked: Asked) -> models.Why:
        session, job_id = await _subject(asked)
        with refused_as(404):
            told = await session.call_home(job_id, jobs.WHY, OfJob(job_id))
        verdicts = [_like(models.Verdict, verdict, reason=verdict.text) for verdict in told.clusters]
        return models.Why(job_model(told.job), [_like(models.Event, note) for note in told.history], verdicts)

    async def _list(self, asked: Asked) -> models.Jobs:
        session, query = asked.caller.session, asked.query
        before = None if query.before is msgspec.UNSET else query.before
        with refused_as(404):
            wanted = await _filter_of(session, query)
            wanted = replace(wanted, search=query.search.strip())
            page = await session.call(jobs.LATEST, jobs.Latest(query.limit, wanted, before, with_counts=True))
        return models.Jobs(list(map(job_model, page.jobs)), page.counts, page.next, page.matching, page.newer)

    async def _cancel_many(self, asked: Asked) -> models.CancelledJobs:
        session = asked.caller.session
        with refused_as(404):
            wanted = await _filter_unless_named(session, asked.body)
            if wanted:
                found = await filters.cancel_all(
                    session, await filters.unfinished(session, wanted), wanted.batch
                )
            else:
                named = [
                    await queries.status(session, await queries.resolve(session, one))
                    for one in asked.body.ids
                ]
                found = [await queries.cancel(session, job.id) for job in named]
        return models.CancelledJobs(list(map(job_model, found)))

    async def _retry(self, asked: Asked) -> models.RetriedJobs:
        session, size = asked.caller.session, retries.read_size(msgspec.structs.asdict(asked.body))
        with refused_as(404):
            wanted = await _filter_unless_named(session, asked.body)
            job_ids = await (
                retries.matching(session, wanted) if wanted else retries.named(session, asked.body.ids)
            )
        retried = await retries.retry(session, job_ids, size)
        return models.RetriedJobs(list(map(job_model, retried.jobs)), retried.errors)


def request_of(name: str, given: models.Details) -> Request:
    return build_request(
        name,
        given.params,
        {"nodes": given.nodes, "max_mem": given.max_mem},
        given.require,
        given.rank,
        given.attrs,
        (),
        given.cache,
        given.retry_failed,
        given.name,
        given.labels,
    )


async def _filter_of(session: Session, given: models.JobFilters) -> jobs.JobFilter:
    app, name, batch = (
        None if text is msgspec.UNSET else text for text in (given.app, given.name, given.batch)
    )
    since = None if given.since is msgspec.UNSET else given.since
    return await filters.build_filter(session, given.state, app, name, given.label, batch, since)


async def _filter_unless_named(session: Session, given: models.ChosenJobs) -> jobs.JobFilter | None:
    wanted = await _filter_of(session, given)
    if given.ids and wanted != jobs.EVERY_JOB:
        raise UsageError("give `ids` or filters, and not both")
    return None if given.ids else wanted


async def _ended_within(session: Session, job_id: str, wait_s: float) -> Status:
    """The first final status, even a provisional one, or else the status when the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            async for found in queries.changes(session, job_id, only_end=True):
                if found.state in FINAL:
                    return found
    return await queries.status(session, job_id)


async def _last(session: Session, start: LogPosition, size_bytes: int) -> LogPosition:
    """Where a log's last bytes begin; for 0, its start. No message tells a log's size, so it is searched for."""
    job_id = start.job
    page = await session.call_home(job_id, jobs.LOGS, start)
    attempt, number, full, empty = page.attempt, 0, -1, None
    while size_bytes and (len(page.content) == LOG_PAGE_BYTES or (number and not page.content)):
        full, empty = (number, empty) if page.content else (full, number)
        if empty == full + 1:
            return LogPosition(job_id, attempt, (full + 1) * LOG_PAGE_BYTES - size_bytes)
        number = 2 * full + 1 if empty is None else (full + empty) // 2
        page = await session.call_home(
            job_id, jobs.LOGS, replace(start, attempt=attempt, offset=number * LOG_PAGE_BYTES)
        )
        if page.attempt != attempt or number > 2**20:
            return LogPosition(job_id)
    end = number * LOG_PAGE_BYTES + len(page.content)
    return LogPosition(job_id, attempt, max(0, end - size_bytes) if size_bytes else 0)


async def _subject(asked: Asked) -> tuple[Session, str]:
    with refused_as(404):
        return asked.caller.session, await queries.resolve(
            asked.caller.session, asked.request.match_info["id"]
        )


def _like(model: type[T], source: msgspec.Struct, **more: object) -> T:
    return msgspec.convert(msgspec.structs.asdict(source) | more, model)


def job_model(status: Status) -> models.Job:
    return _like(models.Job, status, command=status.command)
