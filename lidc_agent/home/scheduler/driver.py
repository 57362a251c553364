"""Runs the scheduler: feeds it events, and carries out its actions."""

import asyncio
from contextlib import suppress

from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.home.events import GangGranted, Granted, InputsLost
from lidc_agent.home.job import Attempt
from lidc_agent.home.scheduler import actions, events
from lidc_agent.home.scheduler.decide import Scheduler
from lidc_agent.home.scheduler.gangs import parts_of
from lidc_agent.home.scheduler.matcher import Matcher
from lidc_agent.home.scheduler.offers import Offers
from lidc_agent.home.scheduler.queue import Queue
from lidc_agent.home.scheduler.reserve import TIMEOUT_S, Reserver
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import WRITE_AGAIN_S, Changes, Tasks
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.placement import CallBack, Wanted
from lidc_agent.rpc.callee import Asked

# While a super-peer looks, the terms of the likeliest clusters are fetched.
PREFETCHED = 2


class SchedulerDriver:
    def __init__(
        self,
        scheduler: Scheduler,
        rpc: Rpc,
        jobs: JobStore,
        matcher: Matcher,
        reserver: Reserver,
        offers: Offers,
    ) -> None:
        self._scheduler = scheduler
        self._rpc = rpc
        self._jobs = jobs
        self._view = matcher.view
        self._terms = matcher.terms
        self._reserver = reserver
        self._offers = offers
        self._tasks = Tasks()
        self._events: list[events.Event] = []
        self._timers: dict[Queue, asyncio.TimerHandle] = {}
        self._decided = Changes()
        self._view.cluster_changed.connect(self._cluster_changed)
        self._terms.fetched.connect(self._cluster_changed)
        rpc.serve(placement.CALL_BACK, self._called_back)

    async def close(self) -> None:
        await self._tasks.close()
        for timer in self._timers.values():
            timer.cancel()

    def tell(self, event: events.Event) -> None:
        """The scheduler handles the event soon, together with others that come meanwhile."""
        self._events.append(event)
        if "decide" not in self._tasks:
            self._tasks.start(self._decide_soon(), "decide")

    def decide(self, *batch: events.Event) -> None:
        """Handle these events, and all earlier ones, now."""
        earlier, self._events = self._events, []
        for action in self._scheduler.handle([*earlier, *batch], monotonic()):
            self._carry_out(action)
        self._decided.notify()

    async def _decide_soon(self) -> None:
        self.decide()

    def _cluster_changed(self, cluster: Cluster) -> None:
        self.tell(events.ClusterChanged(cluster))

    async def _called_back(self, asked: Asked[CallBack]) -> Wanted:
        # The call may have overtaken that cluster's answer to our last request.
        await self._decided.until(lambda: not self._scheduler.is_asking(asked.by), HOLD_S)
        cluster = self._view.clusters.get(asked.by)
        wanted = self._scheduler.called_back(cluster, asked.body, monotonic()) if cluster else Wanted()
        self.decide()
        return wanted

    def _carry_out(self, action: actions.Action) -> None:
        match action:
            case actions.Request():
                self._tasks.start(self._answer(action))
            case actions.Release():
                self._tasks.start(self._reserver.release(action))
            case actions.AuditRefusal(owner, text):
                self._jobs.audit.refusal(owner, text)
            case actions.ReasonChanged(queue):
                self._jobs.changes.notify_where(lambda job_id: job_id in queue.jobs)
            case actions.SetTimer(queue, at):
                if earlier := self._timers.pop(queue, None):
                    earlier.cancel()
                if at is not None:
                    loop = asyncio.get_running_loop()
                    self._timers[queue] = loop.call_at(at, self.tell, events.TimerFired(queue))

    async def _answer(self, request: actions.Request) -> None:
        try:
            reply = await self._perform(request)
        except Unwritable:
            await asyncio.sleep(WRITE_AGAIN_S)
            reply = events.Reply(request.queue)
        self.tell(reply)

    async def _perform(self, request: actions.Request) -> events.Reply:
        match request:
            case actions.FetchTerms(_, clusters, patient):
                await self._terms.refresh(clusters, TIMEOUT_S if patient else 0)
            case actions.Reserve():
                return await self._reserver.reserve(request)
            case actions.Refer(clusters=clusters):
                self._tasks.start(self._terms.refresh(clusters[:PREFETCHED]))
                return await self._reserver.refer(request)
            case actions.Prolong():
                return await self._reserver.prolong(request)
            case actions.Withdraw(queue, attempt):
                return events.Confirmed(queue, await self._withdraw(attempt))
            case actions.OfferToFramework(queue, job, fit, slot):
                return events.Confirmed(queue, await self._offers.offer(job, fit, slot))
            case actions.ChooseSet(queue, search, run):
                return events.SetChosen(queue, search, await asyncio.to_thread(run))
            case actions.Commit(_, changes):
                await self._commit(changes)
            case actions.GrantGang(_, job, slots):
                me = self._view.me
                first_home = self._view.successions.home_of(job.id, me.org) or me
                parts = parts_of(job, first_home, slots, self._jobs.now())
                granted = GangGranted(tuple(part.id for part, _ in parts), ", ".join(map(str, slots)))
                self._jobs.grant_gang(job.id, granted, parts)
                await self._jobs.caught_up()
        return events.Reply(request.queue)

    async def _commit(self, changes: dict[str, Granted | InputsLost]) -> None:
        # A twin of one of these jobs may just have been granted. The result cache then takes the job out of its queue.
        await self._jobs.caught_up()
        applied = []
        try:
            with self._jobs.transaction():
                for job_id, event in changes.items():
                    before = self._jobs[job_id]
                    if self._scheduler.queue_of(job_id) and self._jobs.apply(job_id, event) is not before:
                        applied.append(job_id)
        except Unwritable:
            applied = []
            raise
        finally:
            unused = [changes[job_id] for job_id in changes if job_id not in applied]
            if grants := [event for event in unused if isinstance(event, Granted)]:
                self._carry_out(actions.Release(grants[0].runner, [grant.slot for grant in grants]))
        await self._jobs.caught_up()

    async def _withdraw(self, attempt: Attempt) -> bool:
        """Only the runner's report makes the job ours again, so wait for that."""
        job_id = attempt.id.job
        with suppress(LidcError):
            await self._rpc.call(attempt.runner, placement.WITHDRAW, attempt.id, timeout_s=TIMEOUT_S)
            await self._jobs.changes.until(
                lambda: not self._jobs[job_id].queued, placement.RESERVATION_S, job_id
            )
        return self._jobs[job_id].waiting
