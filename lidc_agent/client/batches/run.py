"""Runs a batch: submits each sample once its files are uploaded, and fetches its results when it ends."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from itertools import islice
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
from lidc_agent.host.tasks import Tasks, concurrently, for_each
from lidc_agent.protocol.batches import PLAN, REUSE, BatchPlan, Reuse, Row, SampleStatus
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.jobs import FINAL, MAX_SUBMITTED_AT_ONCE, State, Status
from lidc_agent.protocol.request import Request, SampleRef

# Of samples whose files are being sent or fetched, and of samples on their way to the home.
AT_ONCE, SUBMITTED_AT_ONCE = 4, 2 * MAX_SUBMITTED_AT_ONCE
# A batch that has waited this long, with no job running, says why.
EXPLAIN_AFTER_S = 0.8


class BatchRun:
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
        # For each sample: its request with lake names, and that request's fingerprint.
        self._rows = rows
        self.tracker = queries.SampleTracker(session, batch_id)
        # For each sample: the id of its job, which may be reused from an earlier run.
        self.jobs: dict[str, str] = {}
        self.done_before = 0
        # For each earlier batch of this command: how many of its unfinished jobs this batch does not need.
        self.unneeded: dict[str, int] = {}
        self.advice = ""
        # Why some sample's job has no copy at the home's standby.
        self.warning = ""
        # The pending reason of the batch's first job, while none of its jobs is running.
        self.pending_reason = ""
        # The error that stopped submission, and for each sample, the error that stopped its fetch.
        self.error: LidcError | None = None
        self.unfetched: dict[str, LidcError] = {}
        # The samples that completed and wrote nothing.
        self.without_outputs: list[str] = []
        # How many samples are in each state. The state is None until a sample has this run's job.
        self.counts: Counter[str | None] = Counter({None: len(rows)})
        self._states: dict[str, State | None] = dict.fromkeys(rows)
        # The samples whose jobs wait or run, also if another run of the command submitted them.
        self._unfinished: dict[str, str] = {}
        self._just_submitted: list[str] = []

    @staticmethod
    async def begin(session: Session, batch: Batch) -> "BatchRun":
        """Hash the inputs and register the batch. The rows and their files' contents identify it. Uploads nothing."""
        uploads = Uploads(session, batch.selection)
        offer = batch.offer
        rows = {}
        await uploads.read(
            path for row in batch.requests.values() for path in submission.local_paths(offer, row)
        )
        for name, typed in batch.requests.items():
            request = await submission.with_lake_names(session, offer, _with_versions(batch, typed), uploads)
            rows[name] = request, _fingerprint(batch, request, _read_by_name(batch, typed))
        marks = tuple(Row(name, mark) for name, (_, mark) in rows.items())
        afresh = any(request.no_cache for request in batch.requests.values())
        first = next(iter(batch.requests.values()))
        plan = BatchPlan(
            batch.series,
            session.host.secret(16),
            str(offer),
            offer.edition,
            marks,
            afresh,
            first.name,
            first.labels,
        )
        planned = await session.call(PLAN, plan)
        while planned.id is None:
            planned = await session.call(PLAN, plan)
        if planned.upgraded:
            session.display.note(
                f"The program behind {offer} has changed, so the samples that it made run again."
            )
        run = BatchRun(session, batch, planned.id, uploads, rows)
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
                problems[0]
                + (f". {len(problems) - 1:,} more samples have the same problem" if problems[1:] else "")
            )

    async def submit(self, changed: Callable[[], None] = lambda: None) -> None:
        """Submit the samples that have no job. Stop at the first refusal, whose cause usually affects all samples."""

        upload_slots = asyncio.Semaphore(AT_ONCE)

        async def submit_one(name: str) -> None:
            try:
                if paths := submission.local_paths(self._batch.offer, self._batch.requests[name]):
                    async with upload_slots:
                        if self.error is None:
                            await self._uploads.send(paths)
                if self.error is None:
                    self.jobs[name] = await self._submit(name)
                    self._just_submitted.append(name)
                    changed()
            except LidcError as error:
                self.error = self.error or LidcError(f"sample {name}: {error}")

        try:
            await for_each(
                [name for name in self._rows if name not in self.jobs], submit_one, SUBMITTED_AT_ONCE
            )
        finally:
            await self._uploads.close()

    async def complete(self, out: Path, changed: Callable[[], None], overwrite: bool = False) -> list[Path]:
        """Submit, and follow until every job has ended. Returns the folders of the samples that have outputs."""
        submitting_task = asyncio.create_task(self.submit())
        fetch_slots = asyncio.Semaphore(AT_ONCE)
        fetches: dict[str, asyncio.Task[None]] = {}
        with_outputs: set[str] = set()

        async def fetch(entry: SampleStatus) -> None:
            async with fetch_slots:
                try:
                    if await fetching.fetch_sample(self._session, entry, out, overwrite):
                        with_outputs.add(entry.sample)
                    elif entry.job and entry.job.state == "Completed":
                        self.without_outputs.append(entry.sample)
                except LidcError as error:
                    self.unfetched[entry.sample] = error

        explaining = Tasks()
        submitted = False
        try:
            while True:
                if submitting_task.done() and not submitted:
                    submitted = True
                    await self._session.retrying(self.tracker.update)
                for name in self._count_changes():
                    if name not in fetches:
                        fetches[name] = asyncio.create_task(fetch(self.tracker.samples[name]))
                changed()
                if submitted and not self._unfinished:
                    break
                if self._unfinished and not self.counts["Running"]:
                    explaining.start(self._explain(changed), "reason")
                else:
                    explaining.cancel("reason")
                await self._next_update(None if submitted else submitting_task)
            # Another run of the command may have replaced a sample's job since we submitted it.
            for name in [name for name in self.jobs if name not in fetches]:
                fetches[name] = asyncio.create_task(fetch(self.tracker.samples[name]))
            await asyncio.gather(submitting_task, *fetches.values())
            return [out / name for name in self._rows if name in with_outputs]
        finally:
            await explaining.close()
            for task in (submitting_task, *fetches.values()):
                task.cancel()
            await asyncio.gather(submitting_task, *fetches.values(), return_exceptions=True)

    async def _next_update(self, submitting: asyncio.Task[None] | None) -> None:
        """Return after the tracker's next update, or when the last sample has been submitted."""
        async with concurrently([self._session.retrying(partial(self.tracker.update, True))]) as [updating]:
            awaited = [updating, submitting] if submitting else [updating]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            if updating.done():
                updating.result()

    def _count_changes(self) -> list[str]:
        """Bring the counts up to date, and return the changed samples whose jobs have ended."""
        names, self._just_submitted = [*self.tracker.take_changed(), *self._just_submitted], []
        ended = []
        for name in names:
            job = self.tracker.samples[name].job
            self._unfinished.pop(name, None)
            if job and job.state not in FINAL:
                self._unfinished[name] = job.id
            # Until the tracker shows this run's job, it may show one that failed in an earlier run.
            state = job.state if job and job.id == self.jobs.get(name) else None
            self.counts[self._states[name]] -= 1
            self.counts[state] += 1
            self._states[name] = state
            if state in FINAL:
                ended.append(name)
        return ended

    async def _explain(self, changed: Callable[[], None]) -> None:
        """Keep `pending_reason` at that of the batch's first waiting job."""
        try:
            while self._unfinished:
                await asyncio.sleep(EXPLAIN_AFTER_S)
                for job_id in list(islice(self._unfinished.values(), 1)):
                    async for found in queries.changes(self._session, job_id):
                        self.pending_reason = found.reason if found.state == "Pending" else ""
                        changed()
        except LidcError:
            pass  # The tracker meets the same error, and reports it.
        finally:
            self.pending_reason = ""

    async def _reuse(self, nonce: bytes) -> None:
        start: int | None = 0
        while start is not None:
            reused = await self._session.call(REUSE, Reuse(self.tracker.batch, nonce, start))
            start, self.unneeded = reused.next, reused.unneeded
        await self.tracker.update()
        for name, entry in self.tracker.samples.items():
            if entry.job and not entry.needs_job:
                self.jobs[name] = entry.job.id
                self.done_before += entry.job.state == "Completed"

    async def _submit(self, name: str) -> str:
        batch = self._batch
        request, mark = self._rows[name]
        headers = batch.samples[name].headers
        columns = {key: header[:200] for key, header in headers.items() if key in ("time", "mem")}
        status = await submission.send(
            self._session, request, SampleRef(self.tracker.batch, name, mark, columns)
        )
        self.advice = self.advice or status.advice
        self.warning = self.warning or status.warning
        return status.id


async def submit_all(session: Session, batch: Batch) -> Status:
    """Submit the samples that have no job yet, and return the batch's status."""
    run = await BatchRun.begin(session, batch)
    await run.submit()
    if run.error:
        raise LidcError(
            f"{run.error}. Batch {run.tracker.batch} has {len(run.jobs):,} samples in; the same call submits the rest"
        )
    return replace(await queries.status(session, run.tracker.batch), warning=run.warning)


def _with_versions(batch: Batch, request: Request) -> Request:
    """Pin each named dataset to one version, so that all samples read the same data."""
    params: dict[str, tuple[str, ...]] = {}
    for param, _, value in submission.file_values(batch.offer, request):
        if param in request.params:
            versioned = str(batch.rights[value].manifest.name) if DataName.is_reference(value) else value
            params[param] = (*params.get(param, ()), versioned)
    return replace(request, params=request.params | params)


def _read_by_name(batch: Batch, request: Request) -> list[str]:
    """Resolve the inputs whose names do not fix their content: defaults, accessions and `job:BATCH`."""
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
    """Return the ids of the jobs behind `job:BATCH`. They change when a sample of that batch is run again."""
    earlier, inner = output_of(value) or ("", "")
    jobs = batch.makers.get(earlier, {})
    return [jobs.get(inner.partition("/")[0], "")] if jobs and inner else list(jobs.values())


def _fingerprint(batch: Batch, request: Request, read: list[str]) -> bytes:
    """Hash a sample's request, so that the home can tell whether an earlier job can be reused.

    The first 16 bytes cover what decides the result. The last 16 cover what only affects scheduling, such as the
    size. The batch id in `job:BATCH/SAMPLE/FILE` is in the second half, because two batches can share the job that
    makes that file.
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
    rest = sha256(encode(replace(request.unnamed, params={}, no_cache=False)) + "".join(awaited).encode())
    return result.digest()[:16] + rest.digest()[:16]
