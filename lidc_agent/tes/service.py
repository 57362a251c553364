"""Takes TES tasks, and drives each from its inputs to its one final state.

A task is stored before its id is returned, and that id is also its job's. What is left to do follows from whether that
job exists and has ended, so a restarted agent needs no special path: inputs that the lake has are not sent again, the
same request makes no second job, and outputs are written again.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from lidc_agent.client import datasets
from lidc_agent.client.commands.submitting import check_allowed
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.results.partial_outputs import ASK_EVERY_S, STOPPING_PATIENCE_S
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import WRITE_AGAIN_S, Changes, Tasks, concurrently, insist
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.data import DataName, Listing
from lidc_agent.protocol.identity import Chain
from lidc_agent.protocol.jobs import FINAL as JOB_FINAL
from lidc_agent.protocol.jobs import Status
from lidc_agent.protocol.request import job_id
from lidc_agent.tes import executor_logs, translation
from lidc_agent.tes.executor_logs import KILLED, rfc3339
from lidc_agent.tes.models import ExecutorLog, State, Task, TaskLog, View
from lidc_agent.tes.staging import Staging, Written
from lidc_agent.tes.store import Row, TaskStore
from lidc_agent.tes.stores.access import Access
from lidc_agent.units import MIB, format_size

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_UNFINISHED_PER_USER = 10_000
# Each unfinished task's document is in memory, also after a restart.
MAX_UNFINISHED_BYTES_PER_USER = 256 * MIB
MAX_PROBLEMS = 20


class Record(Model, frozen=True):
    """What we keep of a task besides its document."""

    # The user's certificates. The task goes on after its token has gone, but not after they are revoked.
    certs: Chain
    request_id: bytes
    created_at: float
    warnings: tuple[str, ...] = ()
    # Once it has ended: its tesTaskLog, as JSON.
    log: bytes = b""


class _Cancelled(Exception):
    """The user has cancelled the task."""


class _Run:
    """What the driver has learnt of one task."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.doing = "its inputs are being read"
        self.job: Status | None = None
        self.executors: list[ExecutorLog] = []
        self.written = Written()


class Tes:
    def __init__(
        self,
        store: TaskStore,
        folder: Folder,
        host: Host,
        session_of: Callable[[Chain], AbstractContextManager[Session]],
    ) -> None:
        """`session_of` raises for a user who has been revoked."""
        self._store = store
        self._folder = folder
        self._host = host
        self._session_of = session_of
        self._staging = Staging(folder.lake / "tes")
        self._drivers = Tasks()
        self._cancels = Changes()
        self._runs: dict[str, _Run] = {}

    async def start(self) -> None:
        await asyncio.to_thread(self._staging.delete_leftovers)
        for task_id in self._store.unfinished():
            self._drivers.start(self._drive(task_id), task_id)

    async def close(self) -> None:
        await self._drivers.close()
        self._staging.close()

    async def create(self, session: Session, certs: Chain, given: Task) -> str:
        user = session.me.principal.name
        task, warnings = await asyncio.to_thread(self._checked, user, given)
        await check_allowed(session, translation.request_of(task, ()))
        request_id = self._host.secret(16)
        task_id = job_id((await session.agent()).principal, session.me.key.public.der, request_id)
        document = msgspec.json.encode(task)
        count, size_bytes = self._store.unfinished_of(user)
        if count >= MAX_UNFINISHED_PER_USER or size_bytes + len(document) > MAX_UNFINISHED_BYTES_PER_USER:
            raise LidcError(
                f"you may have {MAX_UNFINISHED_PER_USER:,} unfinished tasks, whose documents have "
                f"{format_size(MAX_UNFINISHED_BYTES_PER_USER)} in all; wait until some have ended"
            )
        record = Record(certs, request_id, self._host.now(), tuple(warnings))
        tags = {key: value or "" for key, value in (task.tags or {}).items()}
        self._store.add(task_id, user, task.name or "", tags, encode(record), document)
        self._drivers.start(self._drive(task_id), task_id)
        return task_id

    def cancel(self, task_id: str) -> None:
        """A task that has ended stays as it is."""
        self._store.advance(task_id, "CANCELING")
        self._cancels.notify(task_id)

    def shown(self, row: Row, view: View) -> dict[str, Any]:
        found: dict[str, Any] = {"id": row.id, "state": row.state}
        if view == "MINIMAL":
            return found
        record, task = self._load(row.id)
        if record.log:
            told = msgspec.json.decode(record.log, type=TaskLog)
        else:
            run = self._runs.get(row.id) or _Run(task)
            told = _log_of(run, [*record.warnings, run.doing])
        if view == "BASIC":
            task = replace(
                task, inputs=task.inputs and tuple(replace(one, content=None) for one in task.inputs)
            )
            logs = tuple(replace(one, stdout=None, stderr=None) for one in told.logs)
            told = replace(told, logs=logs, system_logs=None)
        times = {"creation_time": rfc3339(record.created_at), "logs": [told]}
        return found | dict(msgspec.to_builtins(task)) | times

    def _checked(self, user: str, given: Task) -> tuple[Task, list[str]]:
        task, warnings = translation.accepted(given)
        access = Access(self._folder, user)
        for one in task.inputs or ():
            if not one.is_inline:
                access.place(one.url or "")
                if one.type == "DIRECTORY" and (one.url or "").startswith("https:"):
                    raise UsageError(
                        f"the input {one.path} cannot be a DIRECTORY, since HTTPS lists no folders"
                    )
        for output in task.outputs or ():
            access.place(output.url, writing=True)
        return task, warnings

    def _load(self, task_id: str) -> tuple[Record, Task]:
        record, document = self._store.contents(task_id)
        return decode(record, Record), msgspec.json.decode(document, type=Task)

    def _is_cancelled(self, task_id: str) -> bool:
        row = self._store.get(task_id)
        return row is not None and row.state == "CANCELING"

    async def _drive(self, task_id: str) -> None:
        record, task = self._load(task_id)
        run = self._runs[task_id] = _Run(task)
        state: State
        try:
            state, notes = await self._carry_out(task_id, record, run)
        except _Cancelled:
            state, notes = "CANCELED", []
        except (LidcError, OSError) as error:
            state, notes = "SYSTEM_ERROR", [str(error)]
        except Exception:
            log.exception("the TES task %s failed", task_id)
            state, notes = "SYSTEM_ERROR", ["the agent had an internal error; see its log"]

        def end() -> None:
            now = self._host.now()
            told = replace(_log_of(run, [*record.warnings, *notes]), end_time=rfc3339(now))
            ended = encode(replace(record, log=msgspec.json.encode(told)))
            # Whoever has been told CANCELING is told CANCELED.
            final = "CANCELED" if self._is_cancelled(task_id) else state
            self._store.end(task_id, final, now, ended, msgspec.json.encode(run.task))

        await insist(end)
        del self._runs[task_id]

    async def _carry_out(self, task_id: str, record: Record, run: _Run) -> tuple[State, list[str]]:
        with self._session_of(record.certs) as session:
            access = Access(self._folder, session.me.principal.name)
            run.job = await _patiently(partial(_job_if_any, session, task_id))
            if run.job is None:
                await self._submit(session, access, task_id, record, run)
            try:
                job = await self._unless_cancelled(
                    task_id, _patiently(partial(self._follow, session, task_id, run))
                )
            except _Cancelled:
                run.job = await _patiently(partial(_stop, session, task_id))
                raise
            if job.state == "Cancelled":
                return "CANCELED", [job.reason]
            if job.attempts:
                with suppress(LidcError):  # A job that never started has no log.
                    count, has_succeeded = len(run.task.executors), job.state == "Completed"
                    run.executors = await _patiently(
                        partial(executor_logs.read, session, task_id, count, has_succeeded)
                    )
            await self._note_input_types(session, run, job)
        results = job.result if job.state == "Completed" else job.partial
        if run.task.outputs and results:
            run.doing = "its outputs are being written"
            # The job may have run for days, so the user is checked again.
            with self._session_of(record.certs) as session:
                writing = self._staging.write_outputs(
                    session, access, task_id, run.task, DataName.parse(results)
                )
                try:
                    run.written = await self._unless_cancelled(task_id, writing)
                except (LidcError, OSError) as error:
                    run.written.problems.append(f"its outputs cannot be written: {error}")
        elif job.state == "Completed":
            run.written.match(run.task, Listing(True))
        outputs = run.task.outputs and tuple(
            replace(one, type=run.written.types.get(index, one.type))
            for index, one in enumerate(run.task.outputs)
        )
        run.task = replace(run.task, outputs=outputs)
        return _final_state(run, job), [job.reason, *run.written.problems[:MAX_PROBLEMS]]

    async def _submit(
        self, session: Session, access: Access, task_id: str, record: Record, run: _Run
    ) -> None:
        home = (await session.agent()).principal
        if job_id(home, session.me.key.public.der, record.request_id) != task_id:
            raise LidcError("the agent's keys were replaced before the task had a job; create it again")
        inputs = await self._unless_cancelled(
            task_id, self._staging.bring_inputs(session, access, task_id, run.task)
        )
        request = translation.request_of(run.task, inputs)
        # A cancel waits for this. Otherwise the job could come into being after we had found none to cancel.
        run.job = await _patiently(partial(submission.send, session, request, request_id=record.request_id))

    async def _follow(self, session: Session, task_id: str, run: _Run) -> Status:
        async for job in queries.changes(session, task_id):
            run.job, run.doing = job, job.reason
            waiting: State = "INITIALIZING" if job.cluster else "QUEUED"
            if job.state not in JOB_FINAL or job.state == "Completed":
                await insist(
                    partial(self._store.advance, task_id, waiting if job.state == "Pending" else "RUNNING")
                )
        return job

    async def _note_input_types(self, session: Session, run: _Run, job: Status) -> None:
        """TES has the server fill in whether each input was a file or a folder."""
        inputs = list(run.task.inputs or ())
        for index, name in enumerate(job.inputs.get("input", ())):
            with suppress(LidcError):
                right, _ = await datasets.locate(session, DataName.parse(name))
                inputs[index] = replace(inputs[index], type="DIRECTORY" if right.manifest.folder else "FILE")
        run.task = replace(run.task, inputs=run.task.inputs and tuple(inputs))

    async def _unless_cancelled(self, task_id: str, work: Coroutine[Any, Any, T]) -> T:
        if self._is_cancelled(task_id):
            work.close()
            raise _Cancelled
        cancelled = self._cancels.until(partial(self._is_cancelled, task_id), None, task_id)
        both: list[Coroutine[Any, Any, Any]] = [work, cancelled]
        async with concurrently(both) as [working, waiting]:
            await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
            if self._is_cancelled(task_id):
                raise _Cancelled
            result: T = working.result()
            return result


async def _patiently(ask: Callable[[], Awaitable[T]]) -> T:
    """The agent that we ask is our own. While it is too busy to answer, or cannot write, the task waits."""
    while True:
        with suppress(Unreachable):
            return await ask()
        await asyncio.sleep(WRITE_AGAIN_S)


async def _job_if_any(session: Session, task_id: str) -> Status | None:
    try:
        return await queries.status(session, task_id)
    except Unreachable:
        raise
    except LidcError:
        return None


async def _stop(session: Session, task_id: str) -> Status:
    """A job is Cancelled at once, but a task is CANCELING until its runner has stopped it."""
    job = await queries.cancel(session, task_id)
    with suppress(TimeoutError):
        async with asyncio.timeout(STOPPING_PATIENCE_S):
            while job.is_stopping:
                await asyncio.sleep(ASK_EVERY_S)
                job = await queries.status(session, task_id)
    return job


def _final_state(run: _Run, job: Status) -> State:
    if job.state == "Completed":
        return "SYSTEM_ERROR" if run.written.problems else "COMPLETE"
    if not run.executors:
        return "SYSTEM_ERROR"
    last, executor = run.executors[-1], run.task.executors[len(run.executors) - 1]
    # An executor that passed its limit of memory or time has failed. One whose node was lost has not.
    has_failed = job.exit_code == last.exit_code and not executor.ignore_error
    is_over_limit = last.exit_code == KILLED and "killed for" in job.reason
    return "EXECUTOR_ERROR" if last.exit_code and (has_failed or is_over_limit) else "SYSTEM_ERROR"


def _log_of(run: _Run, notes: list[str]) -> TaskLog:
    job = run.job
    started_at = job.started_at if job else None
    metadata = {"attempts": str(job.attempts), "cluster": job.cluster or ""} if job else None
    return TaskLog(
        tuple(run.executors),
        tuple(run.written.files),
        metadata,
        rfc3339(started_at) if started_at else None,
        system_logs=tuple(filter(None, notes)),
    )
