"""Runs a batch: submits each sample as soon as its files are up, and fetches each as it ends."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.references import expand, output_of
from lidc_agent.client.batches.plan import Batch
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.jobs.uploads import Uploads
from lidc_agent.client.results import fetching
from lidc_agent.client.results.result_folder import check_room
from lidc_agent.client.session import Session
from lidc_agent.errors import InTheWay, LidcError
from lidc_agent.host.tasks import for_each
from lidc_agent.protocol.batches import PLAN, REUSE, BatchPlan, Reuse, Row, SampleStatus
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import FINAL
from lidc_agent.protocol.request import Request, SampleRef

AT_ONCE = 4


class Run:
    """One run of a command. Make it with `begin`."""

    def __init__(
        self,
        session: Session,
        batch: Batch,
        batch_id: str,
        uploads: Uploads,
        rows: dict[str, tuple[Request, bytes]],
    ) -> None:
        self._session = session
        self._batch = batch
        self._uploads = uploads
        # By sample: its request as it is sent, and its mark.
        self._rows = rows
        self.roster = queries.Roster(session, batch_id)
        # By sample: the job that stands for it in this run.
        self.jobs: dict[str, str] = {}
        self.done_before = 0
        # Earlier batches of the same command, each with how many of its jobs go on though this one does not need them.
        self.unneeded: dict[str, int] = {}
        self.advice = ""
        # Why the first of its jobs waits, while none runs.
        self.held_up = ""
        # Why submitting stopped, and by sample, why its results could not be fetched.
        self.error: LidcError | None = None
        self.unfetched: dict[str, LidcError] = {}
        # The samples that completed and wrote nothing.
        self.without_outputs: list[str] = []

    @staticmethod
    async def begin(session: Session, batch: Batch) -> "Run":
        """Read every file first, since the rows and their contents decide which batch this is. Sends no file."""
        uploads, offer, rows = Uploads(session, batch.selection), batch.offer, {}
        await uploads.read(
            path for row in batch.requests.values() for path in submission.local_paths(offer, row)
        )
        for name, typed in batch.requests.items():
            request = await submission.with_lake_names(session, offer, _with_versions(batch, typed), uploads)
            rows[name] = request, _mark(batch, request, _read_by_name(batch, typed))
        marks = tuple(Row(name, mark) for name, (_, mark) in rows.items())
        afresh = any(request.no_cache for request in batch.requests.values())
        plan = BatchPlan(batch.series, session.host.secret(16), str(offer), offer.edition, marks, afresh)
        planned = await session.call(PLAN, plan)
        while planned.id is None:
            planned = await session.call(PLAN, plan)
        if planned.upgraded:
            session.display.note(
                f"The program behind {offer} has changed, so the samples that it made run again."
            )
        run = Run(session, batch, planned.id, uploads, rows)
        await run._reuse(plan.nonce)
        return run

    async def check_room(self, out: Path) -> None:
        """Refuse before any job runs if its outputs would replace files of the user's."""
        problems = []
        for name in (name for name in self._rows if name not in self.jobs):
            try:
                await check_room(out / name, submission.known_outputs(self._batch.offer, self._rows[name][0]))
            except InTheWay as error:
                problems.append(f"sample {name}: {error}")
        if problems:
            raise InTheWay(
                problems[0] + (f". So it is with {len(problems) - 1:,} more" if problems[1:] else "")
            )

    async def submit(self, changed: Callable[[], None] = lambda: None) -> None:
        """The first refusal stops it, since the cause is seldom one sample's own."""

        async def submit_one(name: str) -> None:
            try:
                if self.error is None:
                    self.jobs[name] = await self._submit(name)
                    changed()
            except LidcError as error:
                self.error = self.error or LidcError(f"sample {name}: {error}")

        try:
            await for_each([name for name in self._rows if name not in self.jobs], submit_one, AT_ONCE)
        finally:
            await self._uploads.close()

    async def complete(self, out: Path, changed: Callable[[], None], overwrite: bool = False) -> list[Path]:
        """Submit, and follow until every job has ended. Returns the folders of the samples that have outputs."""
        submitting_task, turns = asyncio.create_task(self.submit()), asyncio.Semaphore(AT_ONCE)
        fetches: dict[str, asyncio.Task[None]] = {}
        with_outputs: set[str] = set()

        async def fetch(member: SampleStatus) -> None:
            async with turns:
                try:
                    if await fetching.fetch_sample(self._session, member, out, overwrite):
                        with_outputs.add(member.sample)
                    elif member.job and member.job.state == "Completed":
                        self.without_outputs.append(member.sample)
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
                    member = self.roster.members[name]
                    # Until the roster shows this run's job, it may show one that failed in an earlier run.
                    is_current = submitted or (member.job and member.job.id == self.jobs[name])
                    if is_current and member.job and member.job.state in FINAL:
                        fetches[name] = asyncio.create_task(fetch(member))
                changed()
                if submitted and self._ended():
                    await asyncio.gather(submitting_task, *fetches.values())
                    return [out / name for name in self._rows if name in with_outputs]
        finally:
            for task in (submitting_task, *fetches.values()):
                task.cancel()
            await asyncio.gather(submitting_task, *fetches.values(), return_exceptions=True)

    async def _reuse(self, nonce: bytes) -> None:
        start: int | None = 0
        while start is not None:
            reused = await self._session.call(REUSE, Reuse(self.roster.batch, nonce, start))
            start, self.unneeded = reused.next, reused.unneeded
        await self.roster.update()
        for name, member in self.roster.members.items():
            if member.job and not member.needs_job:
                self.jobs[name] = member.job.id
                self.done_before += member.job.state == "Completed"

    async def _ask_why(self) -> None:
        jobs = [
            member.job
            for member in self.roster.members.values()
            if member.job and member.job.state not in FINAL
        ]
        self.held_up = ""
        if jobs and all(job.state == "Pending" for job in jobs):
            with suppress(LidcError):
                self.held_up = (await queries.status(self._session, jobs[0].id)).reason

    def _ended(self) -> bool:
        return all(member.job is None or member.job.state in FINAL for member in self.roster.members.values())

    async def _submit(self, name: str) -> str:
        batch, (request, mark) = self._batch, self._rows[name]
        await self._uploads.send(submission.local_paths(batch.offer, batch.requests[name]))
        headers = batch.samples[name].headers
        columns = {key: header[:200] for key, header in headers.items() if key in ("time", "mem")}
        status = await submission.send(
            self._session, request, SampleRef(self.roster.batch, name, mark, columns)
        )
        self.advice = self.advice or status.advice
        return status.id


def _with_versions(batch: Batch, request: Request) -> Request:
    """All samples read one version of each dataset that the user names."""
    params: dict[str, tuple[str, ...]] = {}
    for param, _, value in submission.file_values(batch.offer, request):
        if param in request.params:
            versioned = str(batch.rights[value].manifest.name) if DataName.is_reference(value) else value
            params[param] = (*params.get(param, ()), versioned)
    return replace(request, params=request.params | params)


def _read_by_name(batch: Batch, request: Request) -> list[str]:
    """What stands behind the inputs whose names do not fix their content: defaults, accessions and `job:BATCH`."""
    read: list[str] = []
    for param, declared, value in submission.file_values(batch.offer, request):
        if not (
            submission.is_local(declared, value) or (DataName.is_reference(value) and param in request.params)
        ):
            datasets = (reference.name for reference in expand(declared, value))
            read += (str(batch.rights[name].manifest.name) for name in datasets if name in batch.rights)
            read += _makers(batch, value)
    return read


def _makers(batch: Batch, value: str) -> list[str]:
    """A sample of an earlier batch gets another job when it is run again."""
    earlier, inner = output_of(value) or ("", "")
    jobs = batch.makers.get(earlier, {})
    return [jobs.get(inner.partition("/")[0], "")] if jobs and inner else list(jobs.values())


def _mark(batch: Batch, request: Request, read: list[str]) -> bytes:
    """The first half is what decides the result. The second has what may keep a job waiting, such as its size.

    Two batches can share the job that makes an input, so the id in `job:BATCH/SAMPLE/FILE` is in the second half.
    """
    awaited = []

    def without_batch(value: str) -> str:
        earlier, _, inner = value.removeprefix("job:").partition("/")
        if not (value.startswith("job:") and inner.partition("/")[0] in batch.makers.get(earlier, {})):
            return value
        awaited.append(earlier)
        return f"job:/{inner}"

    files = {param for param, _, _ in submission.file_values(batch.offer, request)}
    params = sorted(
        (key.lower(), tuple(map(without_batch, values)) if key in files else values)
        for key, values in request.params.items()
    )
    result = sha256(ascii((params, read, request.require, sorted(request.attrs.items()))).encode())
    rest = sha256(encode(replace(request, params={}, no_cache=False)) + "".join(awaited).encode())
    return result.digest()[:16] + rest.digest()[:16]
