"""Keeps a copy of our jobs at a standby: another agent of our org, which can take them over if we are lost."""

from collections.abc import Awaitable, Callable
from contextlib import closing

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.lake.access.permits import delegate, right_of
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import recovery
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob, Status
from lidc_agent.protocol.placement import Delegated, InputId
from lidc_agent.protocol.recovery import JOBS_AT_ONCE, JobChanges, page_of
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted


class Replication:
    def __init__(self, node: Node, records: JobStore, authority: Epochs, wanted: str | bool) -> None:
        """`wanted` is the setting: a cluster's name, any, or none."""
        self.on_choice: Callable[[], None] = lambda: None
        self.reclaim: Callable[[Principal], Awaitable[None]] | None = None
        self._node = node
        self._jobs = records
        self._epochs = authority
        self._wanted = wanted
        self._tasks = Tasks()
        self._progress = Changes()
        # Our announcement from before a restart remembers the choice.
        earlier = node.view.clusters[node.me].profile.standby if node.me in node.view.clusters else None
        name = earlier if wanted is True else wanted
        self.standby = Principal(node.me.org, "agent", name) if name and name != node.me.name else None
        self._looked_at: object = None
        self._through: int | None = None
        self._heard: object = None
        self._problem = ""
        node.rpc.serve(recovery.DELEGATE, self._lend)
        node.view.cluster_changed.connect(self._cluster_changed)

    async def close(self) -> None:
        await self._tasks.close()

    def send(self) -> None:
        """Whatever has changed."""
        if self._choose() and "send" not in self._tasks:
            self._tasks.start(self._send(), "send")

    async def assured(self, job: JobRecord, status: Status) -> Status:
        """Waits a moment for the job to be at the standby, and tells how that stands."""
        if not await self.has_copied(job.id) and not self._hindrance():
            return replace(status, copying=True)
        problem = self._hindrance()
        if self.standby and not (problem or job.final) and job.uploads:
            try:
                uploads = await self._node.rpc.call(
                    self.standby, recovery.REPLICATE_UPLOADS, OfJob(job.id), timeout_s=2
                )
                status = replace(status, copying=not (uploads.done or uploads.problem))
                problem = uploads.problem
            except LidcError as error:
                problem = str(error)
        if not problem:
            return status
        told = f"{self._node.me} has the only copy of the job for now; its standby {self.standby} has none: {problem}"
        return replace(status, warning=told[:2000])

    async def has_copied(self, job_id: str) -> bool:
        if self.standby is None:
            return True
        turn = self._jobs.turn_of(job_id)
        await self._progress.until(lambda: (self._through or 0) >= turn or self._hindrance(), HOLD_S)
        return (self._through or 0) >= turn

    def _hindrance(self) -> str:
        if self.standby and not self._node.view.is_usable(self.standby):
            return self._node.view.has_gone(self.standby) or "it is not answering"
        return self._problem if self.standby else ""

    def _choose(self) -> Principal | None:
        """It stays while it is in the overlay, so that all copies are in one place."""
        view, me = self._node.view, self._node.me
        settled = self.standby and self.standby in view.clusters and not view.has_gone(self.standby)
        if (
            self._wanted is not True
            or settled
            or (not self.standby and self._looked_at == view.profiles_taken)
        ):
            return self.standby
        self._looked_at = view.profiles_taken
        ours = [c for p, c in view.clusters.items() if p.org == me.org and p != me and not view.has_gone(p)]
        # Only one with an issuing key can retire us.
        best = min(ours, key=lambda c: (not c.profile.issuer, not c.usable, c.principal.name), default=None)
        if (chosen := best.principal if best else None) != self.standby:
            self.standby, self._through, self._problem = chosen, None, ""
            self.on_choice()
        return self.standby

    def _cluster_changed(self, cluster: Cluster) -> None:
        """A standby that has started anew may have lost what it had."""
        if cluster.principal.org == self._node.me.org and (self._jobs.turn_of_last() or self._epochs.epoch):
            mark = cluster.principal, cluster.boot
            if cluster.principal == self.standby and mark != self._heard:
                self._heard, self._through = mark, None
            self._progress.notify()
            self.send()

    async def _send(self) -> None:
        pause = self._node.backoff(self.standby or self._node.me)
        while (standby := self._choose()) and (changed := self._next()):
            try:
                if self.reclaim and self._through is None:
                    await self.reclaim(standby)
                through = (await self._node.rpc.call(standby, recovery.REPLICATE, changed)).through
            except LidcError as error:
                self._problem = str(error)
                self._progress.notify()
                await pause()
            else:
                if standby == self.standby:
                    self._through, self._problem = through, ""
                    self._progress.notify()

    def _next(self) -> JobChanges | None:
        """With no jobs, it asks how far the standby has come."""
        epoch, instance = self._epochs.epoch, self._epochs.instance
        if self._through is None:
            return JobChanges(epoch, 0, 0, (), instance)
        with closing(self._jobs.changed_since(self._through, JOBS_AT_ONCE)) as rows:
            bodies, through = page_of(rows)
        return JobChanges(epoch, self._through, through, bodies, instance) if bodies else None

    async def _lend(self, asked: Asked[InputId]) -> Delegated:
        wanted, job = asked.body, self._jobs.get(asked.body.attempt.job)
        wire = next(iter(job.inputs.get(wanted.param, ())[wanted.index :]), b"") if job else b""
        if not (job and wire and asked.by == self.standby and right_of(wire) in job.uploads):
            raise Untrusted(f"{asked.by} is not the standby for that input")
        return Delegated(
            delegate(right_of(wire), asked.by, self._node.credential, self._node.host).delegation,
            (self._node.me,),
        )
