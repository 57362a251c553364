"""Copies our job records to a standby: another agent of our org, which can take the jobs over if we are lost."""

from contextlib import closing

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.failover.takeover import Takeover
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.lake.access.permits import right_of
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol import recovery
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob, Status
from lidc_agent.protocol.placement import Delegated, InputId
from lidc_agent.protocol.recovery import JOBS_AT_ONCE, JobChanges, page_of
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted


class Replication:
    def __init__(
        self, rpc: Rpc, view: View, jobs: JobStore, takeover: Takeover, inputs: Inputs, setting: str | bool
    ) -> None:
        """`setting` is the standby's name, True to choose one, or False for none."""
        self.standby_changed: Signal[Principal | None] = Signal()
        self._rpc = rpc
        self._view = view
        self._jobs = jobs
        self._takeover = takeover
        self._epochs = takeover.epochs
        self._inputs = inputs
        self._may_choose = setting is True
        self._tasks = Tasks()
        self._progress = Changes()
        # Our own announcement from before a restart remembers the choice.
        me = view.me
        earlier = view.clusters[me].profile.standby if me in view.clusters else None
        name = earlier if setting is True else setting
        self.standby = Principal(me.org, "agent", name) if name and name != me.name else None
        self._profiles_seen: object = None
        # The sequence number of the last change that the standby has. None until it has told us.
        self._copied_through: int | None = None
        self._standby_boot: object = None
        self._problem = ""
        rpc.serve(recovery.DELEGATE, self._delegate_upload)
        view.cluster_changed.connect(self._cluster_changed)

    async def close(self) -> None:
        await self._tasks.close()

    def send(self) -> None:
        """Begin to send whatever has changed."""
        if self._choose() and "send" not in self._tasks:
            self._tasks.start(self._send(), "send")

    async def confirm(self, job: JobRecord, status: Status) -> Status:
        """Wait a moment for a new job to reach the standby. The status says if it has not."""
        if not await self.has_copied(job.id) and not self._obstacle():
            return replace(status, copying=True)
        problem = self._obstacle()
        if self.standby and not (problem or job.final) and job.uploads:
            try:
                uploads = await self._rpc.call(
                    self.standby, recovery.REPLICATE_UPLOADS, OfJob(job.id), timeout_s=2
                )
                status = replace(status, copying=not (uploads.done or uploads.problem))
                problem = uploads.problem
            except LidcError as error:
                problem = str(error)
        if not problem:
            return status
        text = f"{self._view.me} has the only copy of the job for now; its standby {self.standby} has none: {problem}"
        return replace(status, warning=text[:2000])

    async def has_copied(self, job_id: str) -> bool:
        if self.standby is None:
            return True
        sequence = self._jobs.sequence_of(job_id)

        def is_copied() -> bool:
            return (self._copied_through or 0) >= sequence

        await self._progress.until(lambda: is_copied() or self._obstacle(), HOLD_S)
        return is_copied()

    def _obstacle(self) -> str:
        if self.standby and not self._view.is_usable(self.standby):
            return self._view.has_gone(self.standby) or "it is not answering"
        return self._problem if self.standby else ""

    def _choose(self) -> Principal | None:
        """A standby is kept for as long as it is in the overlay, so that all copies are in one place."""
        view, me = self._view, self._view.me
        if not self._may_choose or (self.standby and not self._rpc.has_gone(self.standby)):
            return self.standby
        if self.standby is None and self._profiles_seen == view.profiles_taken:
            return None
        self._profiles_seen = view.profiles_taken
        ours = [c for p, c in view.clusters.items() if p.org == me.org and p != me and not view.has_gone(p)]
        # Only an agent with an issuing key can retire us, so those come first.
        best = min(ours, key=lambda c: (not c.profile.issuer, not c.usable, c.principal.name), default=None)
        chosen = best.principal if best else None
        if chosen != self.standby:
            self.standby = chosen
            self._copied_through = None
            self._problem = ""
            self.standby_changed.emit(chosen)
        return chosen

    def _cluster_changed(self, cluster: Cluster) -> None:
        if cluster.principal.org != self._view.me.org or not (
            self._jobs.last_sequence() or self._epochs.epoch
        ):
            return
        boot = cluster.principal, cluster.boot
        if cluster.principal == self.standby and boot != self._standby_boot:
            # A standby that has started again may have lost what it had.
            self._standby_boot = boot
            self._copied_through = None
        self._progress.notify()
        self.send()

    async def _send(self) -> None:
        async for retry in self._rpc.retrying(self.standby or self._view.me):
            with retry:
                while await self._send_page():
                    pass

    async def _send_page(self) -> bool:
        """Return whether there was anything to send."""
        standby, changed = self._choose(), self._next_page()
        if standby is None or changed is None:
            return False
        try:
            if self._copied_through is None:
                await self._takeover.reclaim(standby)
            copied = await self._rpc.call(standby, recovery.REPLICATE, changed)
            if standby == self.standby:
                self._copied_through = copied.through
                self._problem = ""
        except LidcError as error:
            self._problem = str(error)
            raise
        finally:
            self._progress.notify()
        return True

    def _next_page(self) -> JobChanges | None:
        """A page with no jobs asks the standby how far it has come."""
        epoch, instance = self._epochs.epoch, self._epochs.instance
        if self._copied_through is None:
            return JobChanges(epoch, 0, 0, (), instance)
        with closing(self._jobs.changed_since(self._copied_through, JOBS_AT_ONCE)) as rows:
            page = page_of(rows)
        if not page.through:
            return None
        return JobChanges(epoch, self._copied_through, page.through, page.jobs, instance, page.removed)

    async def _delegate_upload(self, asked: Asked[InputId]) -> Delegated:
        wanted, job = asked.body, self._jobs.get(asked.body.attempt.job)
        wires = job.inputs.get(wanted.param, ()) if job else ()
        wire = wires[wanted.index] if wanted.index < len(wires) else b""
        if not (job and wire and asked.by == self.standby and right_of(wire) in job.uploads):
            raise Untrusted(f"{asked.by} is not the standby for that input")
        return self._inputs.delegate_to_standby(right_of(wire), asked.by)
