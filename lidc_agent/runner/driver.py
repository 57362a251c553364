"""Sees each accepted attempt through: stage, launch, follow, and report until the home has everything."""

import asyncio
import dataclasses
import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.command import image_of
from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend, Exit, Task, Workspace
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.lake.steps import stepwise
from lidc_agent.matching.usage import Usage
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.placement import MAX_LOG_BYTES, AttemptId, Outcome, Report
from lidc_agent.protocol.request import JOB_ID
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.capacity.reservations import Reservations
from lidc_agent.runner.disks import Disks
from lidc_agent.runner.executors import Executors
from lidc_agent.runner.installations import Installations
from lidc_agent.runner.staging import Staging
from lidc_agent.runner.store import Attempt, AttemptStore, Work
from lidc_agent.units import format_size

log = logging.getLogger(__name__)

_STOPPED = Exit("cancelled", "stopped at its home's request")
_TOO_TALKATIVE = Exit(
    "failed", f"it was stopped for a log of over {format_size(MAX_LOG_BYTES)}; write to an output"
)
CHECK_LOGS_EVERY_S = 2.0
# A job that ends sooner has its start and its end told in one report.
NEWS_AFTER_S = 0.05
# How long results wait for a home that does not answer. Meanwhile their owner can fetch them from here.
KEEP_RESULTS_S = 30 * 86400


class Execution:
    def __init__(
        self,
        node: Node,
        attempts: AttemptStore,
        backend: Backend,
        work: Path,
        apps: Callable[[], Sequence[App]],
        reservations: Reservations,
        staging: Staging,
        usage: Usage,
        executors: Executors,
        installations: Installations,
        disks: Disks,
    ) -> None:
        self._node = node
        self._attempts = attempts
        self._backend = backend
        self._work = work
        self._apps = apps
        self._reservations = reservations
        self._staging = staging
        self._usage = usage
        self._installations = installations
        self._disks = disks
        self._executors, executors.stop = executors, self.stop
        self._tasks = Tasks()
        self.live: dict[AttemptId, Attempt] = {}
        self._following: dict[AttemptId, None] = {}

    async def close(self) -> None:
        await self._tasks.close()

    def workspace(self, attempt: AttemptId) -> Workspace:
        return Workspace(self._work / f"{attempt.job}-{attempt.number}")

    def start(self, attempt: Attempt) -> None:
        self.live[attempt.id] = attempt
        self._tasks.start(self._run(attempt.id))

    async def stop(self, attempt: AttemptId, cause: str = "") -> None:
        """With a `cause`, it is this cluster's wish."""
        if attempt in self.live and self.live[attempt].phase in ("accepted", "launched"):
            # It is stopped even if the write fails, since that may be what makes room. The caller then asks again.
            self.live[attempt] = replace(self.live[attempt], stopping=True, cause=cause)
            self._tasks.cancel(("stage", attempt))
            try:
                self._update(attempt)
            finally:
                if attempt in self._following:
                    await self._backend.cancel(self.workspace(attempt))

    def strays(self) -> list[Workspace]:
        """Of attempts that began after the backup from which this agent was restored."""
        known = set(map(self.workspace, self.live))
        found = (
            Workspace(path)
            for path in sorted(self._work.glob("*"))
            if re.fullmatch(rf"{JOB_ID}-\d+", path.name)
        )
        return [workspace for workspace in found if workspace not in known]

    async def clear_away(self, stray: Workspace) -> None:
        await self._backend.cancel(stray)
        await self._backend.wait(stray, lambda: None, lambda why: None)
        await self._backend.forget(stray)
        await asyncio.to_thread(folders.remove, stray)

    async def withdraw(self, attempt: AttemptId) -> None:
        if attempt in self._following:
            await self._backend.cancel(self.workspace(attempt), unless_started=True)

    def _update(self, attempt: AttemptId, **changes: object) -> None:
        changed = replace(self.live[attempt], **changes)
        self._attempts.save(changed)
        self.live[attempt] = changed

    async def _write(self, attempt: AttemptId, **changes: object) -> None:
        await insist(partial(self._update, attempt, **changes))

    async def _run(self, key: AttemptId) -> None:
        work, workspace = self.live[key].work, self.workspace(key)
        assert work
        if self.live[key].phase != "ended":
            if work.framework and self.live[key].phase == "launched":
                await insist(
                    partial(self.stop, key, "its agent restarted, which ends the way to its framework")
                )
            ended = await self._launch(key, work) if self.live[key].phase == "accepted" else None
            if ended is None:
                self._disks.watch(workspace, work.resources.disk_mib)
                ended = await self._disks.judge(workspace, await self._follow(key))
            self._executors.ended(key)
            if self.live[key].cause and ended.outcome == "cancelled":
                # Only one that was never launched is sure not to have started, and so costs no retry.
                verdict: Outcome = "withdrawn" if self.live[key].phase == "accepted" else "lost"
                ended = dataclasses.replace(ended, outcome=verdict, reason=self.live[key].cause)
            ran_s = min(max(ended.ran_s, 0), work.runtime_s or 2**32)
            if ran_s:
                used = self.live[key].home, work.owner, work.app, work.resources, ran_s
                await insist(partial(self._usage.add, "given", key, *used))
            self._reservations.release(key, ran=True)
            ending = await stepwise(folders.describe(workspace, work.outputs, ended))
            home, outputs = self.live[key].home, ending.outputs
            cached = outputs is not None and await self._staging.cache_outputs(home, workspace, outputs)
            # A note says that a background process was stopped, which another run might have let finish.
            if ending.outcome == "succeeded" and self._is_cached(work) and not ended.note:
                ending = replace(ending, installation=await self._installations.after(work.digest, workspace))
            ending = replace(
                ending, ran_s=ran_s, app=work.digest, app_version=work.app_version, cached=cached
            )
            await self._write(key, phase="ended", ending=ending)
            log.info("job %s of %s ended here: %s", key.job, work.owner, ending.reason)
        self._tasks.cancel(("news", key))
        await self._report(key)
        await self._backend.forget(workspace)
        await asyncio.to_thread(folders.remove, workspace)
        told = self.live[key].ending
        outcome = told and replace(told, outputs=None, log=None, log_text=b"")
        kept = replace(work, values={}, inputs={}, certs=(), request_id=b"", grant=None)
        await self._write(key, phase="settled", work=kept, ending=outcome)
        del self.live[key]

    def _is_cached(self, work: Work) -> bool:
        return any(app.offer.cache and app.offer.digest == work.digest for app in self._apps())

    async def _launch(self, key: AttemptId, work: Work) -> Exit | None:
        """Return how the attempt ended, if that was before it could be launched."""
        app = next((app for app in self._apps() if app.offer.digest == work.digest), None)
        if app is None:
            # It was never launched, so this costs no retry.
            return Exit("withdrawn", f"its owner changed or withdrew {work.app} before the job started")
        failures: list[Exit] = []

        async def stage() -> None:
            try:
                await self._staging.prepare(self.workspace(key))
            except OSError as error:
                # No fault of the job's, and it was never launched, so this costs no retry.
                self._disks.failed(cause := f"its work folder cannot be written ({error.strerror})")
                failures.append(Exit("withdrawn", cause))
                return
            try:
                image_of(app, work.values)
                moved = await self._staging.stage(
                    self.live[key],
                    app,
                    self.workspace(key),
                    lambda how, moved: self._tell(key, staging=how, moved=moved),
                )
                self.live[key] = replace(self.live[key], staging="", moved=moved)
                await self._installations.before(app, self.workspace(key))
            except UsageError as error:
                failures.append(Exit("failed", str(error)))
            except (LidcError, OSError) as error:
                failures.append(Exit("lost", f"the inputs could not be staged: {error}"))

        def commit() -> None:
            if not (self.live[key].stopping or failures):
                self._update(key, phase="launched")

        if not self.live[key].stopping:
            self._tasks.start(stage(), ("stage", key))
            await self._tasks.join(("stage", key))
        await insist(commit)
        if self.live[key].phase != "launched":
            return failures[0] if failures else _STOPPED
        site = dataclasses.replace(
            app.site, env={**app.site.env, **(work.part.variables if work.part else {})}
        )
        if work.framework:
            try:
                self._executors.open(
                    key, self.live[key].home, work, await self._backend.open_channel(self.workspace(key))
                )
            except OSError as error:
                return Exit("lost", f"no way to the executor could be made: {error}")
        await self._backend.launch(
            Task(
                self.workspace(key),
                dataclasses.replace(app, site=site),
                work.values,
                work.resources,
                work.runtime_s,
                str(work.owner),
            )
        )
        return None

    def _tell(self, key: AttemptId, **news: object) -> None:
        self.live[key] = replace(self.live[key], **news)
        self._tasks.start(self._report_soon(key), ("news", key))

    async def _report_soon(self, key: AttemptId) -> None:
        await asyncio.sleep(NEWS_AFTER_S)
        await self._report(key)

    async def _follow(self, key: AttemptId) -> Exit:
        began = monotonic()
        started_at: list[float] = []

        def started() -> None:
            if self.live[key].queued:
                self._reservations.waited(monotonic() - began)
            started_at.append(monotonic())
            self._tell(key, started=True, queued="")

        self._following[key] = None
        self._tasks.start(self._watch_logs(), "logs")
        try:
            if self.live[key].stopping:
                await self._backend.cancel(self.workspace(key))
            ended = await self._backend.wait(
                self.workspace(key), started, lambda why: self._tell(key, queued=why[:1000])
            )
            if ended.outcome == "cancelled" and not self.live[key].stopping:
                overlong = await asyncio.to_thread(folders.has_overlong_log, self.workspace(key))
                ended = dataclasses.replace(_TOO_TALKATIVE, ran_s=ended.ran_s) if overlong else ended
            seen_s = monotonic() - started_at[0] if started_at else 0
            return ended if ended.ran_s else dataclasses.replace(ended, ran_s=seen_s)
        finally:
            del self._following[key]

    async def _watch_logs(self) -> None:
        while self._following:
            await asyncio.sleep(CHECK_LOGS_EVERY_S)
            workspaces = filter(folders.has_overlong_log, list(map(self.workspace, self._following)))
            for workspace in await asyncio.to_thread(list, workspaces):
                await self._backend.cancel(workspace)

    async def _report(self, key: AttemptId) -> None:
        """Tell the home the latest news, until it has heard that; of an ending, until it has the results."""
        view, first, heard_at = self._node.view, self.live[key].home, monotonic()
        pause = self._node.backoff(first)
        while not view.has_gone(home := view.successions.granter(first)):
            attempt = self.live[key]
            try:
                report = Report(
                    key, attempt.ending, attempt.started, attempt.queued, attempt.staging, attempt.moved
                )
                noted = await self._node.rpc.call(home, placement.REPORT, report)
            except LidcError as error:
                log.debug("could not report on job %s: %s", key.job, error)
                if monotonic() - heard_at > KEEP_RESULTS_S:
                    return
            else:
                heard_at = monotonic()
                if noted.done and attempt.ending is None:
                    await insist(partial(self.stop, key))
                if noted.done or (attempt.ending is None and self.live[key] == attempt):
                    return
            await pause()
            if ending := attempt.ending:
                left = await asyncio.to_thread(folders.still_there, self.workspace(key), ending)
                if left != ending:
                    await self._write(key, ending=left)
