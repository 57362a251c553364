"""Takes jobs over after a home was retired or restored, and asks the runners what has become of them."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable, Unwritable
from lidc_agent.home.events import GrantFound, Recovered, SearchEnded
from lidc_agent.home.failover.adoption import Adoption
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.job import Attempt, JobRecord, Size
from lidc_agent.home.scheduler.matcher import Matcher
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import recovery
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import SUBMIT, Note, Page
from lidc_agent.protocol.placement import AttemptId, Ending, Grant
from lidc_agent.protocol.recovery import AttemptQuery
from lidc_agent.protocol.request import COMPUTE, read_request
from lidc_agent.rpc.caller import call_prefix
from lidc_agent.rpc.proofs import open_proof
from lidc_agent.trust.keys import Untrusted

ASKED_AT_ONCE, MARKED_PER_COMMIT = 32, 500
# Time for the agent to learn which runners are up.
SETTLE_S = 3.0
# The longest that a job with retries waits for a runner that seems to be up, but does not answer.
ROUND_S = 60.0
# If runners remember several endings of one job, the highest of these counts.
_PRECEDENCE = {"failed": 3, "succeeded": 2, "cancelled": 1}


class Takeover:
    def __init__(
        self,
        rpc: Rpc,
        matcher: Matcher,
        jobs: JobStore,
        epochs: Epochs,
        adoption: Adoption,
        database: Database,
    ) -> None:
        self.epochs = epochs
        self._rpc = rpc
        self._view = matcher.view
        self._policies = matcher.policies
        self._jobs = jobs
        self._adoption = adoption
        self._database = database
        self._tasks = Tasks()
        self._asking = asyncio.Semaphore(ASKED_AT_ONCE)
        # The missing jobs, each with how long it waits for every runner to answer.
        self._missing: dict[str, float] = {}
        # We believe a runner about how an attempt ended only if we know that it was granted that attempt.
        self._granted: dict[str, set[tuple[AttemptId, Principal]]] = {}
        self._endings: dict[str, tuple[Principal, Ending]] = {}
        # Pairs of a lost home and a runner that has listed all its attempts from there.
        self._answered: set[tuple[Principal, Principal]] = set()
        self._taken_over: set[Principal] = set()
        self._began = 0.0

    async def close(self) -> None:
        await self._tasks.close()

    def mark_restored_jobs(self) -> None:
        """At the first start after a restore, before anything is done for any job. It is safe to repeat."""
        if not self._database.counter("restoring"):
            return
        job_ids = self._jobs.unsettled_ids()
        recovered = Recovered(f"{self._view.me} was restored from a backup", self.epochs.epoch)
        for start in range(0, len(job_ids), MARKED_PER_COMMIT):
            with self._jobs.transaction():
                for job_id in job_ids[start : start + MARKED_PER_COMMIT]:
                    self._jobs.apply(job_id, recovered)
        self._database.set_counter("restoring", 0)

    def review(self) -> None:
        """Begin a takeover, if we have succeeded another home."""
        if set(self.epochs.predecessors()) - self._taken_over:
            self._began = monotonic()
            self._tasks.start(insist(self._recover), "recover")

    def watch(self, job: JobRecord) -> None:
        if job.missing:
            self._missing[job.id] = job.lease_s if job.spares or not job.retries else 0
            self._granted.setdefault(job.id, set()).update((a.id, a.runner) for a in job.spares)
        else:
            self._granted.pop(job.id, None)
            self._missing.pop(job.id, None)
            self._endings.pop(job.id, None)

    async def reclaim(self, standby: Principal) -> None:
        """After a restore, the standby may have jobs that came after the backup."""
        epoch, after = self.epochs.epoch, 0
        while self._database.counter("reclaimed") != epoch:
            page = await self._rpc.call(standby, recovery.FETCH_REPLICAS, Page(after))
            for job in (decode(body, JobRecord) for body in page.jobs):
                if self.epochs.covers(job.id) and self._is_unknown(job.id):
                    self._add(job, f"{self._view.me} was restored, and took the job back from {standby}")
                    self._tasks.start(insist(self._recover), "recover")
            with self._jobs.transaction():
                for job_id in page.removed:
                    if self.epochs.covers(job_id) and self._is_unknown(job_id):
                        self._jobs.remove(job_id)
            if (after := page.through) == 0:
                self._database.set_counter("reclaimed", epoch)

    async def claim(self, key: AttemptId, runner: Principal) -> None:
        """Take up an attempt that we have no record of, if its runner can show that a predecessor granted it."""
        if loss := self.epochs.loss:
            raise Unreachable(loss)
        job = self._jobs.get(key.job)
        if job and not job.final and job.attempt_at(key, runner):
            return
        epoch = self.epochs.charge(key.job).epoch
        if not (epoch and self.epochs.covers(key.job)) or self._view.has_gone(runner):
            return
        if set(self.epochs.predecessors()) - self._taken_over:
            raise Unreachable(f"{self._view.me} is still taking its predecessor's jobs over")
        if (job and job.final) or self._jobs.was_removed(key.job):
            return
        try:
            proof = await self._rpc.call(runner, recovery.SHOW_GRANT, key)
            signer, _, grant = open_proof(
                proof, Grant, call_prefix(runner), self._view.keyring, self._jobs.now()
            )
            by = signer.principal
            if (
                by.role != "agent"
                or self._view.successions.granter(by) != self._view.me
                or grant.attempt != key
            ):
                raise Untrusted("the grant is not our predecessor's")
            if grant.epoch < epoch:
                self._take_up(grant, runner)
        except (Unreachable, Unwritable):
            raise
        except LidcError as error:
            self._jobs.audit.refusal(runner, f"its claim to job {key.job}: {error}")

    def _take_up(self, grant: Grant, runner: Principal) -> None:
        key, now, known = grant.attempt, self._jobs.now(), self._jobs.get(grant.attempt.job)
        if known:
            size = Size(grant.resources, grant.runtime_s, known.request.nodes or 1)
        else:
            user, interest, body = open_proof(grant.request, SUBMIT.request, COMPUTE, self._view.keyring, now)
            request = read_request(interest.name, body).needing(grant.needs)
            size = Size(grant.resources, grant.runtime_s, request.nodes or 1)
            note = Note(now, "its record was rebuilt from a grant")
            job = JobRecord(
                key.job, user.principal, request, grant.request, (size,), grant.inputs, now, history=(note,)
            )
            self._add(
                replace(job, sample=None if grant.part else body.sample, part=grant.part),
                "its home had lost its record",
            )
        attempt = Attempt(key, runner, grant.reservation, size, "accepted", since=now, inputs=grant.inputs)
        self._jobs.apply(key.job, GrantFound(attempt))

    def _is_unknown(self, job_id: str) -> bool:
        return not (self._jobs.get(job_id) or self._jobs.was_removed(job_id))

    def _add(self, job: JobRecord, reason: str) -> None:
        self.watch(self._adoption.adopt(job, reason))

    async def _take_over(self, home: Principal) -> None:
        """Turn our copies of that home's jobs into our own. The files that are held for them stay."""
        replicas = self._adoption.replicas
        for number, job_id in enumerate(replicas.ids(home), 1):
            with self._jobs.transaction():
                job, is_unknown = replicas.get(job_id), self._is_unknown(job_id)
                if job and is_unknown:
                    self._add(job, f"{home} was retired, and {self._view.me} took the job over")
                elif is_unknown:
                    self._jobs.remove(job_id)
                replicas.delete(job_id)
            if not number % 50:
                await asyncio.sleep(0)

    async def _recover(self) -> None:
        view, counter = self._view, self._database.counter
        while homes := self.epochs.predecessors():
            for home in homes:
                if home not in self._taken_over:
                    await self._take_over(home)
                    self._taken_over.add(home)
            epoch = max(view.successions.charge(home).epoch for home in homes)
            if counter("counted") == epoch and not self._missing:
                return
            partners = (p for p in view.clusters if self._policies()(p.org).send and not view.has_gone(p))
            unanswered = [(home, p) for p in partners for home in homes if (home, p) not in self._answered]
            for pair in (pair for pair in unanswered if view.is_usable(pair[1])):
                self._tasks.start(self._ask_runner(*pair), pair)
            waited_s = monotonic() - self._began
            if waited_s >= SETTLE_S and (
                waited_s >= ROUND_S or not any(view.is_usable(p) for _, p in unanswered)
            ):
                await self._end_searches(waited_s if unanswered else float("inf"))
                if not unanswered:
                    self._database.set_counter("counted", epoch)
            await asyncio.sleep(1 if waited_s < ROUND_S else 15)

    async def _end_searches(self, waited_s: float) -> None:
        for number, job_id in enumerate(list(self._missing), 1):
            job = self._jobs.get(job_id) if self._missing.get(job_id, float("inf")) <= waited_s else None
            # If all runners have answered and the job still has a spare, lease renewal is about to confirm that.
            if job and (waited_s < float("inf") or not job.spares or monotonic() - self._began > job.lease_s):
                self._jobs.apply(job_id, SearchEnded(*self._endings.get(job_id, (None, None))))
            if not number % 50:
                await asyncio.sleep(0)

    async def _ask_runner(self, home: Principal, runner: Principal) -> None:
        query = AttemptQuery(home, self._view.successions.charge(home).wires)
        with suppress(LidcError):
            async with self._asking:
                while True:
                    page = await self._rpc.call(runner, recovery.LIST_ATTEMPTS, query)
                    for counted in page.attempts:
                        if counted.ending is None:
                            await self.claim(counted.attempt, runner)
                        elif (counted.attempt, runner) in self._granted.get(counted.attempt.job, ()):
                            self._note(counted.attempt.job, runner, counted.ending)
                    if page.next is None or (query.after and page.next.job < query.after.job):
                        break
                    query = replace(query, after=page.next)
            self._answered.add((home, runner))

    def _note(self, job_id: str, runner: Principal, ending: Ending) -> None:
        known = self._endings[job_id][1].outcome if job_id in self._endings else ""
        if _PRECEDENCE.get(ending.outcome, 0) > _PRECEDENCE.get(known, 0):
            self._endings[job_id] = runner, ending
