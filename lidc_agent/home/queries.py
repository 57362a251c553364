"""What owners ask about their jobs. An agent that is not a job's home points to the one that is."""

from collections.abc import Callable

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.events import Cancelled
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.failover.reads import FailoverReads, Witness
from lidc_agent.home.failover.replication import Replication
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.provenance import Provenances
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.scheduler.driver import Placer
from lidc_agent.home.scheduler.explain import Explainer
from lidc_agent.home.status import Statuses
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.submit import Submissions
from lidc_agent.host.tasks import Changes
from lidc_agent.lake.service import Lake
from lidc_agent.net.name import text_of
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import jobs, placement
from lidc_agent.protocol.batches import SAMPLE_STATUSES, SampleStatus, SampleStatuses, Since
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.data import JOBS
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Explanation, LogPage, LogPosition, OfJob, Status
from lidc_agent.protocol.lake import Opened
from lidc_agent.protocol.recovery import OPEN_OUTPUTS
from lidc_agent.protocol.request import STATUS, Submission, check_job_id
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.caller import Moved

PAGE = 200
# A follower hears only of a job's end sooner than this, so a short job costs it one answer.
GATHER_S = 0.1


class Queries:
    def __init__(
        self,
        node: Node,
        records: JobStore,
        batches: Batches,
        intake: Submissions,
        inputs: Inputs,
        placer: Placer,
        explainer: Explainer,
        statuses: Statuses,
        lake: Lake,
        authority: Epochs,
        copier: Replication,
        stand_in: FailoverReads,
        witness: Witness,
        results: ResultCache,
    ) -> None:
        self._node = node
        self._jobs = records
        self._results = results
        self._batches = batches
        self._intake = intake
        self._inputs = inputs
        self._placer = placer
        self._explainer = explainer
        self._statuses = statuses
        self._lake = lake
        self._epochs = authority
        self._copier = copier
        self._stand_in = stand_in
        self._witness = witness
        self._provenances = Provenances(batches, lake)
        self._announcements = Changes()
        node.view.cluster_changed.connect(lambda cluster: self._announcements.notify())
        node.rpc.serve(jobs.SUBMIT, self._submit)
        node.rpc.serve(jobs.EPOCH, self._epoch)
        node.rpc.serve(jobs.OFFERS, self._offers)
        node.rpc.serve(jobs.WATCH, self._watch)
        node.rpc.serve(jobs.CANCEL, self._cancel)
        node.rpc.serve(jobs.LOGS, self._logs)
        node.rpc.serve(jobs.WHY, self._why)
        node.rpc.serve(jobs.PROVENANCE, self._provenance)
        node.rpc.serve(jobs.PASSES_ON, self._passes_on)
        node.rpc.serve(jobs.JOBS, self._list)
        node.rpc.serve(jobs.LATEST, self._latest)
        node.rpc.serve(OPEN_OUTPUTS, self._salvage)
        node.rpc.serve(SAMPLE_STATUSES, self._members)

    async def _owned(self, job_id: str, user: Principal) -> JobRecord | None:
        """None for a batch."""
        me = self._node.me
        if user.org == me.org and self._epochs.covers(job_id):
            job = self._jobs.get(job_id)
            if (job and job.owner == user) or (not job and self._batches.get(job_id, user)):
                return job
        elif home := self._node.view.home_of(job_id, user.org):
            if home.principal == me:
                raise Unreachable(self._epochs.loss)
            if not home.usable:
                raise Unreachable(f"the job's home, {home.principal}, is not answering")
            await self._node.rpc.reach(home.principal)
            raise Moved(home.identity.certs)
        raise LidcError(f"{user} has no job {job_id}; `lidc jobs` lists yours")

    def _status(self, job_id: str, told: Callable[[JobRecord], Status]) -> Status:
        job = self._jobs.get(job_id)
        return told(job) if job else self._batches.status(job_id)

    async def _submit(self, asked: Asked[Submission]) -> Status:
        job = await self._results.checked(await self._intake.submit(asked))
        status = replace(self._statuses.brief(job), advice=self._statuses.advice(job))
        return await self._copier.assured(job, status)

    async def _epoch(self, asked: Asked[Nothing]) -> jobs.Epoch:
        return jobs.Epoch(self._epochs.epoch)

    async def _offers(self, asked: Asked[jobs.AppQuery]) -> jobs.Offers:
        app = asked.body.app
        # Its cluster may have joined or started this very second.
        await self._announcements.until(lambda: self._node.view.offering(app), HOLD_S)
        return jobs.Offers(tuple(self._intake.offers(app, asked.body.version)))

    async def _watch(self, asked: Asked[jobs.Watch]) -> Status:
        job_id = check_job_id(text_of(asked.interest.name[len(STATUS)]))
        if status := await self._stand_in.status(job_id, asked):
            return status
        await self._owned(job_id, asked.by)
        seen = asked.body

        def ended() -> bool:
            return self._status(job_id, self._statuses.brief).state in jobs.FINAL

        def changed() -> bool:
            status = self._status(job_id, self._statuses.brief)
            return status.state in jobs.FINAL or (status.state, status.reason) != (seen.state, seen.reason)

        if seen.state:
            await self._jobs.changes.until(ended, GATHER_S, job_id)
            await self._jobs.changes.until(changed, HOLD_S - GATHER_S, job_id)
        return self._status(job_id, self._statuses.full)

    async def _cancel(self, asked: Asked[OfJob]) -> Status:
        job_id = asked.body.job
        if await self._owned(job_id, asked.by) is None:
            await self._batches.cancel(job_id, asked.by)
            self._inputs.ended(job_id)
        elif self._jobs.apply(job_id, Cancelled()).to_stop:
            # Usually the processes are gone by the time that this is answered.
            await self._jobs.changes.until(lambda: not self._may_run(job_id), HOLD_S, job_id)
        await self._copier.has_copied(job_id)
        return self._status(job_id, self._statuses.brief)

    async def _salvage(self, asked: Asked[OfJob]) -> Opened:
        if not await self._stand_in.is_here(asked.body.job, asked):
            raise Unreachable(
                f"no runner answers for job {asked.body.job} now; its results come from its home"
            )
        return self._witness.outputs(asked.body.job, asked.by)

    def _may_run(self, job_id: str) -> bool:
        job = self._jobs.get(job_id)
        return bool(job and job.attempt and job.attempt.phase != "ended")

    async def _logs(self, asked: Asked[LogPosition]) -> LogPage:
        if await self._stand_in.is_here(asked.body.job, asked):
            return await self._witness.log(asked.body, asked.by)
        job, position = await self._owned(asked.body.job, asked.by), asked.body
        if job is None:
            raise LidcError(f"{position.job} is a batch; `lidc jobs` lists the id of each sample's job")
        if job.parts:
            raise LidcError(f"{job.id} is a gang, and each part has its own log: {', '.join(job.parts)}")
        attempt = job.attempt
        if attempt and attempt.phase in ("accepted", "queued", "started"):
            number = attempt.id.number
            wanted = placement.LogRange(attempt.id, position.offset if position.attempt == number else 0)
            try:
                tail = await self._node.rpc.call(attempt.runner, placement.TAIL, wanted, timeout_s=2)
            except LidcError as error:
                if self._may_run(job.id):
                    raise Unreachable(f"the log is still at its runner: {error}") from None
                return await self._logs(asked)
            return LogPage(number, tail.content[: jobs.LOG_PAGE_BYTES])
        if job.log is None:
            return LogPage(position.attempt, final=job.final)
        number = int(job.log.rpartition("/")[2].removesuffix(".log"))
        offset = position.offset if position.attempt == number else 0
        if (stored := self._lake.catalog.version(job.log)) is None:
            raise LidcError(f"the log of job {job.id} has been removed, or was damaged and dropped")
        whole = stored.manifest.size_bytes
        if position.last_bytes is not None:
            offset = max(0, whole - position.last_bytes)
        content = await self._lake.contents.load(stored.content)
        await self._lake.integrity.require_sound(stored.manifest, content, wait_s=None)
        read = self._lake.contents.reader(content)
        size = max(0, min(jobs.LOG_PAGE_BYTES, whole - offset))
        return LogPage(number, await read(offset, size), job.final and offset + size >= whole)

    async def _why(self, asked: Asked[OfJob]) -> Explanation:
        """A batch is explained by the first of its jobs that waits."""
        job_id = asked.body.job
        own = await self._owned(job_id, asked.by)
        job = own or next(map(self._jobs.get, self._batches.jobs(job_id, "Pending")), None)
        line = job and self._placer.line_of(job.id)
        clusters = (
            await self._explainer.of_line(line, self._statuses.in_line(job, line)) if job and line else ()
        )
        return Explanation(self._status(job_id, self._statuses.full), own.history if own else (), clusters)

    async def _provenance(self, asked: Asked[OfJob]) -> jobs.Provenance:
        if (job := await self._owned(asked.body.job, asked.by)) is None:
            raise LidcError(f"{asked.body.job} is a batch, and not a job")
        return await self._provenances.of(job)

    async def _passes_on(self, asked: Asked[OfJob]) -> jobs.Passed:
        await self._owned(asked.body.job, asked.by)
        return jobs.Passed(self._lake.lineage.require_of(f"{JOBS}/{asked.body.job}"))

    async def _list(self, asked: Asked[jobs.Page]) -> jobs.Statuses:
        page = self._jobs.owned_by(asked.by, asked.body.after, PAGE)
        found = tuple(self._statuses.brief(job) for _, job in page)
        return jobs.Statuses(found, page[-1][0] if len(page) == PAGE else None)

    async def _latest(self, asked: Asked[jobs.Latest]) -> jobs.LatestJobs:
        limit = asked.body.limit
        page = self._jobs.latest(asked.by, asked.body.state, asked.body.before, limit + 1)
        return jobs.LatestJobs(
            tuple(self._statuses.brief(replace(job, outputs=())) for _, job in page[:limit]),
            {state: self._jobs.count(state, asked.by) for state in jobs.STATES},
            page[limit - 1][0] if len(page) > limit else None,
        )

    async def _members(self, asked: Asked[Since]) -> SampleStatuses:
        batch, turn = asked.body.batch, asked.body.turn
        if await self._owned(batch, asked.by):
            raise LidcError(f"{batch} is a job, and not a batch")
        if asked.body.wait:
            await self._jobs.changes.until(lambda: self._batches.since(batch, turn, 1), HOLD_S, batch)
        rows, members = self._batches.since(batch, turn, PAGE), []
        for _, name, place, job_id in rows:
            if job := self._jobs.get(job_id or ""):
                status = replace(self._statuses.brief(replace(job, outputs=())), batch=batch)
                members.append(
                    SampleStatus(
                        name, place, status, self._batches.has_lost_results(job), bool(job.log), job.note
                    )
                )
            else:
                members.append(SampleStatus(name, place))
        return SampleStatuses(tuple(members), rows[-1][0] if rows else turn, len(rows) == PAGE)
