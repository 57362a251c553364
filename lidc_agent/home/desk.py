"""What owners ask about their jobs. An agent that is not a job's home points to the one that is."""

from collections.abc import Callable

from lidc_agent.channel.callee import Asked
from lidc_agent.channel.caller import Moved
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home import lifecycle
from lidc_agent.home.explainer import Explainer
from lidc_agent.home.intake import Intake
from lidc_agent.home.liaison import Liaison
from lidc_agent.home.lifecycle import Job
from lidc_agent.home.placer import Placer
from lidc_agent.home.records import Records
from lidc_agent.host.tasks import Changes
from lidc_agent.lake.files import reader
from lidc_agent.lake.store import Store
from lidc_agent.net.name import text_of
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import jobs, placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Explanation, LogPage, LogPosition, OfJob, Status, Statuses
from lidc_agent.protocol.request import STATUS, Submission, check_job_id, home_tag

PAGE = 200
# What this agent's runner knows of a user's job.
Provisional = Callable[[str, Principal], Status | None]


class Desk:
    def __init__(
        self,
        node: Node,
        records: Records,
        intake: Intake,
        placer: Placer,
        explainer: Explainer,
        liaison: Liaison,
        lake: Store,
        provisional: Provisional,
    ) -> None:
        self._node = node
        self._records = records
        self._intake = intake
        self._placer = placer
        self._explainer = explainer
        self._liaison = liaison
        self._lake = lake
        self._provisional = provisional
        self._announcements = Changes()
        node.on_change.append(lambda cluster: self._announcements.notify())
        node.callee.serve(jobs.SUBMIT, self._submit)
        node.callee.serve(jobs.OFFERS, self._offers)
        node.callee.serve(jobs.WATCH, self._watch)
        node.callee.serve(jobs.CANCEL, self._cancel)
        node.callee.serve(jobs.LOGS, self._logs)
        node.callee.serve(jobs.WHY, self._why)
        node.callee.serve(jobs.JOBS, self._jobs)

    def _status(self, job: Job) -> Status:
        reason = self._liaison.holdups.get(job.id, job.reason)
        if job.waiting and (line := self._placer.line_of(job.id)):
            reason = line.reason
        elif job.attempt and not job.final:
            runner = self._node.view.clusters.get(job.attempt.runner)
            if runner is None or not runner.usable:
                reason = f"{job.reason}, which is out of touch; after an hour it counts as lost"
        org = job.owner.org.name
        return Status(
            job.id,
            job.request.app_label,
            job.state,
            reason[:4000],
            str(job.attempt.runner) if job.attempt else None,
            job.exit_code,
            job.attempts,
            result=job.result and str(DataName(org, job.result)),
            outputs=tuple(str(DataName(org, f"{job.result}/{path}"))[:4096] for path in job.outputs),
            submitted_at=job.submitted_at,
        )

    async def _owned(self, job_id: str, user: Principal) -> Job:
        me = self._node.me
        if user.org == me.org and job_id.startswith(home_tag(me)):
            job = self._records.get(job_id)
            if job and job.owner == user:
                return job
        elif home := self._node.view.home_of(job_id, user.org):
            if not home.usable:
                raise Unreachable(f"the job's home, {home.principal}, is not answering")
            await self._node.reach(home.principal)
            raise Moved(home.identity.certs)
        raise LidcError(f"{user} has no job {job_id}; `lidc jobs` lists yours")

    async def _submit(self, asked: Asked[Submission]) -> Status:
        return self._status(await self._intake.submit(asked))

    async def _offers(self, asked: Asked[jobs.AppQuery]) -> jobs.Offers:
        app = asked.body.app
        # Its cluster may have joined or started this very second.
        await self._announcements.until(lambda: self._node.view.offering(app), HOLD_S)
        return jobs.Offers(tuple(self._intake.offers(app, asked.body.version)))

    async def _watch(self, asked: Asked[jobs.Watch]) -> Status:
        job_id = check_job_id(text_of(asked.interest.name[len(STATUS)]))
        home = self._node.view.home_of(job_id, asked.by.org)
        if home and home.liveness.state != "alive" and (status := self._provisional(job_id, asked.by)):
            return status
        job, seen = await self._owned(job_id, asked.by), asked.body

        def current() -> Status:
            return self._status(self._records.get(job_id) or job)

        def changed() -> bool:
            status = current()
            return status.state in jobs.FINAL or (status.state, status.reason) != (seen.state, seen.reason)

        await self._records.changes.until(changed, HOLD_S, job_id)
        return current()

    async def _cancel(self, asked: Asked[OfJob]) -> Status:
        job = await self._owned(asked.body.job, asked.by)
        job = self._records.apply(job.id, lifecycle.Cancelled())
        if job.to_stop:
            # Usually the processes are gone by the time that this is answered.
            await self._records.changes.until(lambda: not self._may_run(job.id), HOLD_S, job.id)
        return self._status(job)

    def _may_run(self, job_id: str) -> bool:
        job = self._records.get(job_id)
        return bool(job and job.attempt and job.attempt.phase != "ended")

    async def _logs(self, asked: Asked[LogPosition]) -> LogPage:
        job, position = await self._owned(asked.body.job, asked.by), asked.body
        attempt = job.attempt
        if attempt and attempt.phase in ("accepted", "queued", "started"):
            number = attempt.id.number
            wanted = placement.LogRange(attempt.id, position.offset if position.attempt == number else 0)
            try:
                tail = await self._node.call(attempt.runner, placement.TAIL, wanted, timeout_s=2)
            except LidcError as error:
                if self._may_run(job.id):
                    raise Unreachable(f"the log is still at its runner: {error}") from None
                return await self._logs(asked)
            return LogPage(number, tail.content[: jobs.LOG_PAGE_BYTES])
        if job.log is None:
            return LogPage(position.attempt, final=job.final)
        number = int(job.log.rpartition("/")[2].removesuffix(".log"))
        offset = position.offset if position.attempt == number else 0
        listing = self._lake.find(DataName(job.owner.org.name, job.log), job.owner).listing
        size = max(0, min(jobs.LOG_PAGE_BYTES, listing.size_bytes - offset))
        content = await reader(listing, self._lake.locate)(offset, size)
        return LogPage(number, content, job.final and offset + size >= listing.size_bytes)

    async def _why(self, asked: Asked[OfJob]) -> Explanation:
        job = await self._owned(asked.body.job, asked.by)
        line = self._placer.line_of(job.id)
        return Explanation(
            self._status(job), job.history, await self._explainer.of_line(line) if line else ()
        )

    async def _jobs(self, asked: Asked[jobs.Page]) -> Statuses:
        page = self._records.owned_by(asked.by, asked.body.after, PAGE)
        return Statuses(
            tuple(self._status(job) for _, job in page), page[-1][0] if len(page) == PAGE else None
        )
