"""After a retirement or a restore: taking the jobs over, and finding out from the runners what became of them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable, Unwritable
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.events import GrantFound, Recovered, SearchEnded
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.failover.standby import Standby
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import Attempt, JobRecord, Size
from lidc_agent.home.lifecycle import step
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import recovery
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import SUBMIT, Note, Page
from lidc_agent.protocol.placement import GRANT, AttemptId, Ending, Grant
from lidc_agent.protocol.recovery import AttemptQuery
from lidc_agent.protocol.request import COMPUTE, read_request
from lidc_agent.rpc.callee import open_proof
from lidc_agent.rpc.caller import call_prefix
from lidc_agent.trust.keys import Untrusted

ASKED_AT_ONCE = 32
# Time for the agent to learn who is up, and the longest that a job with retries waits for a runner that seems to be.
SETTLE_S, ROUND_S = 3.0, 60.0
_TELLING = {"failed": 3, "succeeded": 2, "cancelled": 1}


class Takeover:
    def __init__(
        self,
        node: Node,
        database: Database,
        records: JobStore,
        authority: Epochs,
        copies: Standby,
        batches: Batches,
        inputs: Inputs,
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._database = database
        self._jobs = records
        self._epochs = authority
        self._copies = copies
        self._batches = batches
        self._inputs = inputs
        self._policies = policies
        self._tasks = Tasks()
        self._asking = asyncio.Semaphore(ASKED_AT_ONCE)
        # The missing jobs, each with how long it waits for every runner to answer.
        self._missing: dict[str, float] = {}
        # Only a runner that is known to have been granted an attempt is believed about its end.
        self._granted: dict[str, set[tuple[AttemptId, Principal]]] = {}
        self._endings: dict[str, tuple[Principal, Ending]] = {}
        self._answered: set[tuple[Principal, Principal]] = set()
        self._taken_over: set[Principal] = set()
        self._began = 0.0

    async def close(self) -> None:
        await self._tasks.close()

    def after_restore(self) -> None:
        """Before any job is followed."""
        if self._database.counter("restoring"):
            with self._database.transaction():
                for job_id in self._jobs.unsettled_ids():
                    self._jobs.apply(
                        job_id,
                        Recovered(f"{self._node.me} was restored from a backup", self._epochs.epoch),
                    )
                self._database.set_counter("restoring", 0)

    def review(self) -> None:
        """We may have succeeded another home."""
        if set(self._epochs.predecessors()) - self._taken_over:
            self._began = monotonic()
            self._tasks.start(insist(self._recover), "recover")

    def follow(self, job: JobRecord) -> None:
        if job.missing:
            self._missing[job.id] = job.lease_s if job.spares or not job.retries else 0
            self._granted.setdefault(job.id, set()).update((a.id, a.runner) for a in job.spares)
        else:
            self._granted.pop(job.id, None)
            self._missing.pop(job.id, None)
            self._endings.pop(job.id, None)

    async def reclaim(self, standby: Principal) -> None:
        """After a restore, the standby may have jobs that came after the backup."""
        epoch, after = self._epochs.epoch, 0
        while self._database.counter("reclaimed") != epoch:
            page = await self._node.rpc.call(standby, recovery.FETCH_REPLICAS, Page(after))
            for job in (decode(body, JobRecord) for body in page.jobs):
                if self._epochs.covers(job.id) and not self._jobs.get(job.id):
                    self._add(job, f"{self._node.me} was restored, and took the job back from {standby}")
                    self._tasks.start(insist(self._recover), "recover")
            if (after := page.through) == 0:
                self._database.set_counter("reclaimed", epoch)

    async def claim(self, key: AttemptId, runner: Principal) -> None:
        """Take up an attempt that we have no record of, if the runner can show that a predecessor granted it."""
        node, epoch, job = self._node, self._epochs.charge(key.job).epoch, self._jobs.get(key.job)
        if not (epoch and self._epochs.covers(key.job)) or node.view.has_gone(runner):
            return
        if set(self._epochs.predecessors()) - self._taken_over:
            raise Unreachable(f"{node.me} is still taking its predecessor's jobs over")
        if job and (job.final or job.attempt_at(key, runner)):
            return
        try:
            proof = await node.rpc.call(runner, recovery.SHOW_GRANT, key)
            signer, _, grant = open_proof(
                proof, GRANT, call_prefix(runner), node.view.keyring, node.host.now()
            )
            by = signer.principal
            if by.role != "agent" or node.view.successions.granter(by) != node.me or grant.attempt != key:
                raise Untrusted("the grant is not our predecessor's")
            if grant.epoch < epoch:
                self._take_up(grant, runner)
        except (Unreachable, Unwritable):
            raise
        except LidcError as error:
            node.audit.refusal(runner, f"its claim to job {key.job}: {error}")

    def _take_up(self, grant: Grant, runner: Principal) -> None:
        key, size, now = grant.attempt, Size(grant.resources, grant.runtime_s), self._node.host.now()
        if not self._jobs.get(key.job):
            user, interest, body = open_proof(grant.request, SUBMIT, COMPUTE, self._node.view.keyring, now)
            request = read_request(interest.name, body).needing(grant.needs)
            told = Note(now, "its record was made anew from a grant")
            job = JobRecord(
                key.job, user.principal, request, grant.request, (size,), grant.inputs, now, history=(told,)
            )
            self._add(
                replace(job, sample=None if grant.part else body.sample, part=grant.part),
                "its home had lost its record",
            )
        self._jobs.apply(
            key.job, GrantFound(Attempt(key, runner, grant.reservation, size, "accepted", since=now))
        )

    def _add(self, job: JobRecord, reason: str, also: Callable[[], object] = tuple) -> None:
        needs: set[str] = set()
        if job.final and (job.result or job.log):
            job = replace(job, reason=f"{job.reason[:3000]}; its files were lost with its home")
        with suppress(LidcError):  # It may be running, with the input that has gone.
            needs = set() if job.final else self._inputs.needs(job)
        job = step(job, Recovered(reason, self._epochs.charge(job.id).epoch), self._node.host.now())

        def adopt() -> None:
            also()
            self._batches.adopt(job)

        self._jobs.add(job, needs, adopt)

    async def _take_over(self, home: Principal) -> None:
        for number, (job, drop_copy) in enumerate(self._copies.hand_over(home), 1):
            if self._jobs.get(job.id):
                drop_copy()
                continue
            self._add(job, f"{home} was retired, and {self._node.me} took the job over", drop_copy)
            if not number % 50:
                await asyncio.sleep(0)

    async def _recover(self) -> None:
        view, counter = self._node.view, self._database.counter
        while homes := self._epochs.predecessors():
            for home in homes:
                if home not in self._taken_over:
                    await self._take_over(home)
                    self._taken_over.add(home)
            epoch = max(view.successions.charge(home).epoch for home in homes)
            if counter("counted") == epoch and not self._missing:
                return
            partners = (p for p in view.clusters if self._policies()(p.org).send and not view.has_gone(p))
            owing = [(home, p) for p in partners for home in homes if (home, p) not in self._answered]
            for pair in (pair for pair in owing if view.is_usable(pair[1])):
                self._tasks.start(self._count(*pair), pair)
            waited_s = monotonic() - self._began
            if waited_s >= SETTLE_S and (waited_s >= ROUND_S or not any(view.is_usable(p) for _, p in owing)):
                await self._give_up_looking(waited_s if owing else float("inf"))
                if not owing:
                    self._database.set_counter("counted", epoch)
            await asyncio.sleep(1 if waited_s < ROUND_S else 15)

    async def _give_up_looking(self, waited_s: float) -> None:
        for number, job_id in enumerate(list(self._missing), 1):
            job = self._jobs.get(job_id) if self._missing.get(job_id, float("inf")) <= waited_s else None
            # A spare that is at a runner which answers is about to be found.
            if job and (waited_s < float("inf") or not job.spares or monotonic() - self._began > job.lease_s):
                self._jobs.apply(job_id, SearchEnded(*self._endings.get(job_id, (None, None))))
            if not number % 50:
                await asyncio.sleep(0)

    async def _count(self, home: Principal, runner: Principal) -> None:
        census = AttemptQuery(home, self._node.view.successions.charge(home).wires)
        with suppress(LidcError):
            async with self._asking:
                while True:
                    page = await self._node.rpc.call(runner, recovery.LIST_ATTEMPTS, census)
                    for counted in page.attempts:
                        if counted.ending is None:
                            await self.claim(counted.attempt, runner)
                        elif (counted.attempt, runner) in self._granted.get(counted.attempt.job, ()):
                            self._note(counted.attempt.job, runner, counted.ending)
                    if page.next is None or (census.after and page.next.job < census.after.job):
                        break
                    census = replace(census, after=page.next)
            self._answered.add((home, runner))

    def _note(self, job_id: str, runner: Principal, ending: Ending) -> None:
        known = self._endings[job_id][1].outcome if job_id in self._endings else ""
        if _TELLING.get(ending.outcome, 0) > _TELLING.get(known, 0):
            self._endings[job_id] = runner, ending
