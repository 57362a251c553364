"""Sees each accepted attempt through: stage, launch, follow, and report until the home has everything."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.apps.command import image_of
from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Backend, Exit, Task, Workspace
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.steps import stepwise
from lidc_agent.matching.usage import Usage
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.placement import AttemptId, Outcome, Report
from lidc_agent.runner import workspace as folders
from lidc_agent.runner.attempts import Attempt, Attempts, Work
from lidc_agent.runner.reservations import Reservations
from lidc_agent.runner.staging import Staging

log = logging.getLogger(__name__)

_STOPPED = Exit("cancelled", "stopped at its home's request")


class Execution:
    def __init__(
        self,
        node: Node,
        attempts: Attempts,
        backend: Backend,
        work: Path,
        apps: Callable[[], Sequence[App]],
        reservations: Reservations,
        staging: Staging,
        usage: Usage,
    ) -> None:
        self._node = node
        self._attempts = attempts
        self._backend = backend
        self._work = work
        self._apps = apps
        self._reservations = reservations
        self._staging = staging
        self._usage = usage
        self._tasks = Tasks()
        self.live: dict[AttemptId, Attempt] = {}
        self._following: set[AttemptId] = set()

    async def close(self) -> None:
        await self._tasks.close()

    def workspace(self, attempt: AttemptId) -> Workspace:
        return Workspace(self._work / f"{attempt.job}-{attempt.number}")

    def start(self, attempt: Attempt) -> None:
        self.live[attempt.id] = attempt
        self._tasks.start(self._run(attempt.id))

    async def stop(self, attempt: AttemptId, handed_back: bool = False) -> None:
        if attempt in self.live and self.live[attempt].phase in ("accepted", "launched"):
            self._update(attempt, stopping=True, handed_back=handed_back)
            self._tasks.cancel(("stage", attempt))
            if attempt in self._following:
                await self._backend.cancel(self.workspace(attempt))

    async def withdraw(self, attempt: AttemptId) -> None:
        if attempt in self._following:
            await self._backend.cancel(self.workspace(attempt), unless_started=True)

    def _update(self, attempt: AttemptId, **changes: object) -> None:
        changed = replace(self.live[attempt], **changes)
        self._attempts.save(changed)
        self.live[attempt] = changed

    async def _run(self, key: AttemptId) -> None:
        work, workspace = self.live[key].work, self.workspace(key)
        assert work
        if self.live[key].phase != "ended":
            ended = await self._launch(key, work) if self.live[key].phase == "accepted" else None
            ended = ended or await self._follow(key)
            if self.live[key].handed_back and ended.outcome == "cancelled":
                # Only one that was never launched is sure not to have started, and so costs no retry.
                verdict: Outcome = "withdrawn" if self.live[key].phase == "accepted" else "lost"
                ended = dataclasses.replace(ended, outcome=verdict, reason="it is leaving the overlay")
            ran_s = min(max(ended.ran_s, 0), work.runtime_s or 2**32)
            if ran_s:
                self._usage.add(
                    "given", key, self.live[key].home, work.owner, work.app, work.resources, ran_s
                )
            self._reservations.release(key, ran=True)
            ending = await stepwise(folders.describe(workspace, work.outputs, ended))
            home, outputs = self.live[key].home, ending.outputs
            cached = outputs is not None and await self._staging.cache_outputs(home, workspace, outputs)
            self._update(
                key, phase="ended", ending=replace(ending, ran_s=ran_s, app=work.digest, cached=cached)
            )
            log.info("job %s of %s ended here: %s", key.job, work.owner, ending.reason)
        self._tasks.cancel(("news", key))
        await self._report(key)
        await self._backend.forget(workspace)
        await asyncio.to_thread(folders.remove, workspace)
        told = self.live[key].ending
        outcome = told and replace(told, outputs=None, log=None)
        self._update(key, phase="settled", work=replace(work, values={}, inputs={}, certs=()), ending=outcome)
        del self.live[key]

    async def _launch(self, key: AttemptId, work: Work) -> Exit | None:
        """Return how the attempt ended, if that was before it could be launched."""
        app = next((app for app in self._apps() if app.offer.digest == work.digest), None)
        if app is None:
            return Exit("lost", f"its owner changed or withdrew {work.app} before the job started")
        failures: list[Exit] = []

        async def stage() -> None:
            try:
                image_of(app, work.values)
                moved = await self._staging.stage(
                    self.live[key],
                    app,
                    self.workspace(key),
                    lambda how, moved: self._tell(key, staging=how, moved=moved),
                )
                self.live[key] = replace(self.live[key], staging="", moved=moved)
            except UsageError as error:
                failures.append(Exit("failed", str(error)))
            except (LidcError, OSError) as error:
                failures.append(Exit("lost", f"the inputs could not be staged: {error}"))

        if not self.live[key].stopping:
            self._tasks.start(stage(), ("stage", key))
            await self._tasks.join(("stage", key))
        if self.live[key].stopping or failures:
            return failures[0] if failures else _STOPPED
        self._update(key, phase="launched")
        await self._backend.launch(
            Task(self.workspace(key), app, work.values, work.resources, work.runtime_s, str(work.owner))
        )
        return None

    def _tell(self, key: AttemptId, **news: object) -> None:
        self.live[key] = replace(self.live[key], **news)
        self._tasks.start(self._report(key), ("news", key))

    async def _follow(self, key: AttemptId) -> Exit:
        began = monotonic()
        started_at: list[float] = []

        def started() -> None:
            if self.live[key].queued:
                self._reservations.waited(monotonic() - began)
            started_at.append(monotonic())
            self._tell(key, started=True, queued="")

        self._following.add(key)
        try:
            if self.live[key].stopping:
                await self._backend.cancel(self.workspace(key))
            ended = await self._backend.wait(
                self.workspace(key), started, lambda why: self._tell(key, queued=why[:1000])
            )
            seen_s = monotonic() - started_at[0] if started_at else 0
            return ended if ended.ran_s else dataclasses.replace(ended, ran_s=seen_s)
        finally:
            self._following.discard(key)

    async def _report(self, key: AttemptId) -> None:
        """Tell the home the latest news, until it has heard that; of an ending, until it has the results."""
        home = self.live[key].home
        pause = self._node.backoff(home)
        while not self._node.view.has_gone(home):
            attempt = self.live[key]
            try:
                report = Report(
                    key, attempt.ending, attempt.started, attempt.queued, attempt.staging, attempt.moved
                )
                noted = await self._node.call(home, placement.REPORT, report)
            except LidcError as error:
                log.debug("could not report on job %s: %s", key.job, error)
            else:
                if noted.done and attempt.ending is None:
                    await self.stop(key)
                if noted.done or (attempt.ending is None and self.live[key] == attempt):
                    return
            await pause()
            if ending := attempt.ending:
                left = await asyncio.to_thread(folders.still_there, self.workspace(key), ending)
                if left != ending:
                    self._update(key, ending=left)
