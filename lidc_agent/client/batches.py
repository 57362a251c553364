"""Running a batch: submitting each sample as soon as its files are up, and fetching each as it completes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from lidc_agent.apps.references import expand, output_of
from lidc_agent.client import datasets, fetching, following, submitting
from lidc_agent.client.planning import Batch
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.protocol.batches import PLAN, Member
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import DataName, Listing
from lidc_agent.protocol.jobs import FINAL
from lidc_agent.protocol.request import Request, Sample

T = TypeVar("T")
AT_ONCE = 4


class Run:
    def __init__(self, session: Session, batch: Batch) -> None:
        self._session = session
        self._batch = batch
        self.roster = following.Roster(session, batch.id)
        # By sample: the job that stands for it in this run.
        self.jobs: dict[str, str] = {}
        self.done_before = 0
        self.advice = ""
        # Why the first of its jobs waits, while none runs.
        self.held_up = ""
        # Why submitting stopped, and by sample, why its results could not be fetched.
        self.error: LidcError | None = None
        self.unfetched: dict[str, LidcError] = {}
        self._shared: dict[object, asyncio.Future[Any]] = {}

    async def begin(self) -> None:
        await self._session.call(PLAN, self._batch.plan)
        await self.roster.update()

    async def submit(self, changed: Callable[[], None] = lambda: None) -> None:
        """The first refusal stops it, since the cause is seldom one sample's own."""
        left = iter(self._batch.requests.items())

        async def work() -> None:
            for name, request in left:
                try:
                    if self.error is None:
                        self.jobs[name] = await self._submit(name, request)
                        changed()
                except LidcError as error:
                    self.error = self.error or LidcError(f"sample {name}: {error}")

        try:
            await asyncio.gather(*(work() for _ in range(AT_ONCE)))
        finally:
            await _cancel(self._shared.values())

    async def complete(self, out: Path, changed: Callable[[], None]) -> list[Path]:
        """Submit, and follow until every job has ended. Returns the samples' folders."""
        submitting_task, turns = asyncio.create_task(self.submit()), asyncio.Semaphore(AT_ONCE)
        fetches: dict[str, asyncio.Task[None]] = {}

        async def fetch(member: Member) -> None:
            async with turns:
                try:
                    await fetching.fetch_sample(self._session, member, out)
                except LidcError as error:
                    self.unfetched[member.sample] = error

        try:
            while True:
                submitted = submitting_task.done()
                if not await self._session.patiently(
                    partial(self.roster.update, not (submitted and self._ended()))
                ):
                    await self._ask_why()
                for name in self.jobs.keys() - fetches.keys():
                    member = self.roster.members.get(name)
                    if (
                        member
                        and member.job
                        and (member.job.id, member.job.state) == (self.jobs[name], "Completed")
                    ):
                        fetches[name] = asyncio.create_task(fetch(member))
                changed()
                if submitted and self._ended():
                    await asyncio.gather(submitting_task, *fetches.values())
                    return [
                        out / name
                        for name in self._batch.requests
                        if name in fetches and name not in self.unfetched
                    ]
        finally:
            await _cancel([submitting_task, *fetches.values()])

    async def _ask_why(self) -> None:
        jobs = [
            member.job
            for member in self.roster.members.values()
            if member.job and member.job.state not in FINAL
        ]
        self.held_up = ""
        if jobs and all(job.state == "Pending" for job in jobs):
            with suppress(LidcError):
                self.held_up = (await following.status(self._session, jobs[0].id)).reason

    def _ended(self) -> bool:
        return all(member.job is None or member.job.state in FINAL for member in self.roster.members.values())

    async def _submit(self, name: str, request: Request) -> str:
        session, batch, params = self._session, self._batch, dict[str, list[str]]()
        uploads: list[tuple[Path, DataName, Listing]] = []
        read: list[str] = []
        for param, declared, value in submitting.file_values(batch.offer, request):
            if submitting.is_local(declared, value):
                path = Path(value).expanduser()
                listing = await self._once(path, partial(datasets.read_listing, session, path))
                uploads.append((path, datasets.upload_name(session, path, listing), listing))
                value = str(uploads[-1][1])
            elif DataName.is_reference(value) and param in request.params:
                value = str(batch.rights[value].manifest.name)  # All samples read one version.
            else:
                read += (
                    str(batch.rights[r.name].manifest.name)
                    for r in expand(declared, value)
                    if r.name in batch.rights
                )
                read += _makers(batch, value)
                value = await submitting.reference(session, declared, value)
            if param in request.params:
                params.setdefault(param, []).append(value)
        request = replace(
            request, params=request.params | {param: tuple(values) for param, values in params.items()}
        )
        mark, member = _mark(request, read), self.roster.members.get(name)
        if member and member.job and not request.no_cache and _stands(member, mark):
            self.done_before += member.job.state == "Completed"
            return member.job.id
        for path, upload, listing in uploads:
            await self._once(upload, partial(datasets.put, session, path, upload, listing))
        status = await submitting.send(session, request, Sample(batch.id, name, mark))
        self.advice = self.advice or status.advice
        return status.id

    async def _once(self, key: object, work: Callable[[], Awaitable[T]]) -> T:
        """A file that many samples share is read once, and sent once."""
        if key not in self._shared:
            self._shared[key] = asyncio.ensure_future(work())
        found: T = await asyncio.shield(self._shared[key])
        return found


def _makers(batch: Batch, value: str) -> list[str]:
    """What `job:BATCH` stands for changes when that batch is run again."""
    earlier, inner = output_of(value) or ("", "")
    jobs = batch.makers.get(earlier, {})
    return [jobs.get(inner.partition("/")[0], "")] if jobs and inner else list(jobs.values())


def _mark(request: Request, read: list[str]) -> bytes:
    """The first half is what decides the result, and the second also has the size and the like."""
    params = sorted((key.lower(), values) for key, values in request.params.items())
    result = sha256(ascii((params, read, request.require, sorted(request.attrs.items()))).encode())
    return result.digest()[:16] + sha256(encode(replace(request, params={}, no_cache=False))).digest()[:16]


def _stands(member: Member, mark: bytes) -> bool:
    """A job that still waits is replaced if its size has changed, which may be why it waited."""
    state = member.job and member.job.state
    return (
        member.mark == mark
        if state == "Pending"
        else state in ("Running", "Completed") and member.mark[:16] == mark[:16]
    )


async def _cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    for task in (tasks := list(tasks)):
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
