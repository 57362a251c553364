"""The home's dealings with a runner once a job is granted: the grant, the inputs, the news and the results."""

import asyncio
from collections.abc import Callable
from typing import Literal

from lidc_agent.channel.callee import Asked
from lidc_agent.errors import LidcError
from lidc_agent.home import lifecycle
from lidc_agent.home.lifecycle import Action, Attempt, Job, actions
from lidc_agent.home.placer import Placer
from lidc_agent.home.records import Records
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import Book
from lidc_agent.matching.usage import Usage
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import Listing, Manifest, Opened
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import MAX_OUTPUT_NAMES
from lidc_agent.protocol.placement import AttemptId, Collect, Ending, Grant, InputId, Noted, Refusal, Report
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.signed import unverified
from lidc_agent.units import format_duration

LOST_AFTER_S = 3600.0
AFTER_FAILURE_S = 5.0


class Liaison:
    def __init__(
        self,
        node: Node,
        records: Records,
        placer: Placer,
        lake: Lake,
        usage: Usage,
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._records = records
        self._placer = placer
        self._lake = lake
        self._usage = usage
        self._policies = policies
        self._tasks = Tasks()
        self._out: dict[str, Attempt] = {}
        # By job: what holds up an attempt that has been granted, for its status.
        self.holdups: dict[str, str] = {}
        node.callee.serve(placement.REPORT, self._reported)
        node.callee.serve(placement.INPUT, self._input)

    def start(self) -> None:
        self._tasks.start(self._give_up_on_the_silent())

    async def close(self) -> None:
        await self._tasks.close()

    def runners(self) -> set[Principal]:
        return {attempt.runner for attempt in self._out.values()}

    def follow(self, job: Job) -> None:
        """Do what a job's record calls for."""
        self.holdups.pop(job.id, None)
        if job.attempt and not job.final:
            self._out[job.id] = job.attempt
        else:
            self._out.pop(job.id, None)
        due = actions(job)
        if Action.SEND_GRANT in due and job.attempt:
            self._tasks.start(self._grant(job, job.attempt), ("grant", job.attempt.id))
        for attempt in job.to_stop if Action.SEND_STOP in due else ():
            self._tasks.start(self._stop(attempt), ("stop", attempt.id))

    def _hold_up(self, job_id: str, reason: str) -> None:
        if job_id in self._out:
            self.holdups[job_id] = reason[:2000]
            self._records.changes.notify(job_id)

    async def _grant(self, job: Job, attempt: Attempt) -> None:
        """Anything but a signed decline means "may have started", so the same grant is sent until answered."""
        size, groups = attempt.size, self._policies().groups_of(job.owner.name)
        grant = Grant(
            attempt.id, attempt.reservation, job.proof, size.resources, size.runtime_s, job.inputs, groups
        )
        pause = self._node.backoff(attempt.runner)
        while self._out.get(job.id) == attempt:
            try:
                decision = await self._node.call(attempt.runner, placement.GRANT, grant)
            except LidcError as error:
                self._hold_up(job.id, f"granted to {attempt.runner}, which has not confirmed it: {error}")
                await pause()
                continue
            if decision.refusal is None:
                self._records.apply(job.id, lifecycle.Accepted(attempt.id.number))
            else:
                self._records.apply(job.id, lifecycle.Declined(attempt.id.number, decision.refusal.reason))
                self._placer.avoid(job.id, attempt, decision.refusal)
            return

    async def _stop(self, attempt: Attempt) -> None:
        pause = self._node.backoff(attempt.runner)
        while attempt.runner in self._node.view.clusters and not self._node.view.has_gone(attempt.runner):
            try:
                await self._node.call(attempt.runner, placement.STOP, attempt.id)
                break
            except LidcError:
                await pause()
        self._records.apply(attempt.id.job, lifecycle.Stopped(attempt.id.number))

    def _current(self, attempt_id: AttemptId, runner: Principal) -> Job | None:
        job = self._records.get(attempt_id.job)
        attempt = job and job.attempt
        return (
            job
            if attempt and (attempt.id, attempt.runner) == (attempt_id, runner) and attempt.phase != "ended"
            else None
        )

    async def _input(self, asked: Asked[InputId]) -> Opened:
        """A grant opens that job's inputs, to that runner, while the attempt lasts."""
        wanted = asked.body
        job = self._current(wanted.attempt, asked.by)
        if job is None or job.final or wanted.index >= len(job.inputs.get(wanted.param, ())):
            raise Untrusted(f"{asked.by} holds no grant for that input")
        name = unverified(job.inputs[wanted.param][wanted.index], Manifest).name
        return self._lake.lend(self._lake.store.find(name, job.owner), asked.by)

    async def _reported(self, asked: Asked[Report]) -> Noted:
        report = asked.body
        job = self._current(report.attempt, asked.by)
        if job is None:
            return Noted(done=True)
        if report.started:
            self._records.apply(job.id, lifecycle.Started(report.attempt.number))
        elif report.queued and report.ending is None:
            self._records.apply(job.id, lifecycle.Queued(report.attempt.number, report.queued[:1000]))
        if report.ending is None:
            return Noted()
        key = "collect", report.attempt
        self._tasks.start(self._collect(job, report.attempt, asked.by, report.ending), key)
        await self._tasks.join(key, HOLD_S)
        return Noted(done=self._current(report.attempt, asked.by) is None)

    async def _collect(self, job: Job, attempt: AttemptId, runner: Principal, ending: Ending) -> None:
        """A job is Completed only when its results are here. The runner reports again until they are."""

        async def store(part: Literal["outputs", "log"], listing: Listing | None, path: str) -> str | None:
            if listing is None or not listing.entries:
                return None
            if not self._lake.store.unchanged(path, job.owner, listing):
                ticket = await self._node.call(runner, placement.COLLECT, Collect(attempt, part))
                await self._lake.store.receive(path, job.owner, listing, self._node.fetch(runner, ticket))
            return path

        folder = f"jobs/{job.id}/{attempt.number}"
        outputs = ending.outputs if ending.outcome == "succeeded" and not job.final else None
        try:
            if (outputs and not outputs.folder) or (ending.log and ending.log.folder):
                raise Untrusted("it listed them wrongly")
            if outputs and job.id not in self.holdups:
                self._hold_up(job.id, f"ended on {runner}; bringing its results home")
            log = await store("log", ending.log, f"{folder}.log")
            result = await store("outputs", outputs, folder)
        except Untrusted as error:
            ended = lifecycle.Ended(attempt.number, "lost", f"its results were damaged: {error}")
        except LidcError as error:
            self._hold_up(job.id, f"ended on {runner}, but its results are not home yet: {error}")
            return
        else:
            names = tuple(entry.path for entry in outputs.entries[:MAX_OUTPUT_NAMES]) if outputs else ()
            ended = lifecycle.Ended(
                attempt.number, ending.outcome, ending.reason, ending.exit_code, result, names, log
            )
        assert job.attempt
        if ran_s := min(ending.ran_s, max(0, self._node.host.now() - job.submitted_at)):
            self._usage.add(
                "received", attempt, runner, job.owner, job.request.app, job.attempt.size.resources, ran_s
            )
        self._records.apply(job.id, ended)
        refusal = Refusal(f"it has just given this job up: {ended.reason[:1000]}")
        self._placer.avoid(job.id, job.attempt, refusal, AFTER_FAILURE_S)

    async def _give_up_on_the_silent(self) -> None:
        began = monotonic()
        while True:
            await asyncio.sleep(10)
            for job_id, attempt in list(self._out.items()):
                cluster = self._node.view.clusters.get(attempt.runner)
                since = cluster.liveness.silent_since if cluster else began
                if gone := self._node.view.has_gone(attempt.runner):
                    self._records.apply(job_id, lifecycle.Silent(attempt.id.number, gone))
                elif since is not None and monotonic() - since >= LOST_AFTER_S:
                    reason = f"it was out of touch for {format_duration(LOST_AFTER_S)}"
                    self._records.apply(job_id, lifecycle.Silent(attempt.id.number, reason))
