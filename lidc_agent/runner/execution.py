"""Hands a staged attempt to the backend, and follows it there until it exits."""

import asyncio
from dataclasses import replace

from lidc_agent.backends.interface import Backend, Exit, Task, Workspace
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.protocol.placement import MAX_LOG_BYTES
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.capacity.allocator import Allocator
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.events import Event, Exited, Launched, Queued, Started
from lidc_agent.runner.executors import Executors
from lidc_agent.runner.log_files import has_overlong_log
from lidc_agent.runner.store import AttemptStore
from lidc_agent.units import format_size

_LOG_TOO_LONG = f"it was stopped for a log of over {format_size(MAX_LOG_BYTES)}; write to an output"
CHECK_LOGS_EVERY_S = 2.0


class Execution:
    def __init__(
        self,
        attempts: AttemptStore,
        backend: Backend,
        allocator: Allocator,
        disks: Disks,
        executors: Executors,
    ) -> None:
        self._attempts = attempts
        self._backend = backend
        self._allocator = allocator
        self._disks = disks
        self._executors = executors
        self._tasks = Tasks()
        self._followed: dict[Workspace, None] = {}

    async def close(self) -> None:
        await self._tasks.close()

    async def launch(self, attempt: Attempt) -> Event | None:
        app, work = attempt.app, attempt.work
        assert app
        if work.part:
            app = replace(app, site=replace(app.site, env={**app.site.env, **work.part.variables}))
        if work.framework:
            try:
                self._executors.open(attempt, await self._backend.open_channel(attempt.workspace))
            except OSError as error:
                return Exited(Exit("lost", f"the channel to the executor could not be opened: {error}"))
        task = Task(
            attempt.workspace,
            app,
            work.values,
            work.resources,
            work.runtime_s,
            str(work.owner),
            work.nodes,
            work.booking,
        )
        try:
            await self._backend.launch(task)
        finally:
            # Even a launch that raised may have started the program, so it must never be due again.
            self._attempts.apply(attempt.id, Launched())
        return None

    async def follow(self, attempt: Attempt) -> Event:
        workspace = attempt.workspace
        self._disks.watch(workspace, attempt.work.room.total.disk_mib)
        self._followed[workspace] = None
        self._tasks.start(self._limit_logs(), "logs")
        try:
            exit = await self._wait(attempt)
        finally:
            del self._followed[workspace]
        used = exit.used
        is_unexplained = exit.outcome == "cancelled" and not self._attempts.live[attempt.id].stopping
        if is_unexplained and await asyncio.to_thread(has_overlong_log, workspace):
            exit = replace(exit, outcome="failed", reason=_LOG_TOO_LONG)
        exit = replace(await self._disks.judge(workspace, exit), used=used)
        self._executors.ended(attempt.id)
        return Exited(exit)

    async def cancel(self, attempt: Attempt) -> None:
        await self._backend.cancel(attempt.workspace)

    async def withdraw(self, attempt: Attempt) -> None:
        await self._backend.cancel(attempt.workspace, unless_started=True)

    async def _wait(self, attempt: Attempt) -> Exit:
        key, began_at = attempt.id, monotonic()
        started_at: float | None = None

        def started() -> None:
            nonlocal started_at
            started_at = started_at or monotonic()
            if self._attempts.live[key].queued:
                self._allocator.note_queue_wait(monotonic() - began_at)
            self._attempts.apply(key, Started())

        def queued(reason: str) -> None:
            self._attempts.apply(key, Queued(reason))

        exit = await self._backend.wait(attempt.workspace, started, queued)
        if exit.ran_s or started_at is None:
            return exit
        return replace(exit, ran_s=monotonic() - started_at)

    async def _limit_logs(self) -> None:
        while self._followed:
            await asyncio.sleep(CHECK_LOGS_EVERY_S)
            overlong = filter(has_overlong_log, list(self._followed))
            for workspace in await asyncio.to_thread(list, overlong):
                await self._backend.cancel(workspace)
