"""Acts as another home's standby: keeps copies of its job records, and of the files that its users uploaded."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.job import JobRecord
from lidc_agent.home.store.replicas import ReplicaStore
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.access.permits import right_of
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account
from lidc_agent.lake.transfer import Meter
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol import recovery
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob, Page
from lidc_agent.protocol.lake import Read
from lidc_agent.protocol.placement import AttemptId, InputId
from lidc_agent.protocol.recovery import JobChanges, Replicas, Replicated, UploadReplication
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted


class Standby:
    def __init__(self, rpc: Rpc, view: View, replicas: ReplicaStore, lake: Lake) -> None:
        self._rpc = rpc
        self._view = view
        self._replicas = replicas
        self._lake = lake
        self._tasks = Tasks()
        # By job: why its uploads could not be copied.
        self._problems: dict[str, str] = {}
        rpc.serve(recovery.REPLICATE, self._copy)
        rpc.serve(recovery.FETCH_REPLICAS, self._give_back)
        rpc.serve(recovery.REPLICATE_UPLOADS, self._copy_uploads)
        view.cluster_changed.connect(self._cluster_changed)

    async def close(self) -> None:
        await self._tasks.close()

    def _cluster_changed(self, cluster: Cluster) -> None:
        home, me = cluster.principal, self._view.me
        if home.org == me.org and home != me and self._replicas.copied_through(home):
            self._tasks.start(self._catch_up(cluster), home)

    async def _catch_up(self, cluster: Cluster) -> None:
        """Drop the copies that are no longer ours to keep, and fetch the uploads that the others lack."""
        home = cluster.principal
        granter = self._view.successions.granter(home)
        if granter not in (home, self._view.me) or (granter == home and cluster.profile.left):
            with self._replicas.transaction():
                for job_id in self._replicas.ids(home):
                    self._lake.catalog.release(job_id)
                self._replicas.delete_all(home)
        with suppress(Unreachable):
            async for retry in self._rpc.retrying(home, Unreachable, give_up=lambda: not cluster.usable):
                with retry:
                    for job_id in self._replicas.ids(home, lacking_inputs=True):
                        if cluster.usable:
                            await self._await_uploads(home, job_id)
                    if self._replicas.ids(home, lacking_inputs=True):
                        raise Unreachable("some uploads are still missing")

    async def _copy(self, asked: Asked[JobChanges]) -> Replicated:
        home, changed, replicas = asked.by, asked.body, self._replicas
        if self._view.successions.granter(home) != home or changed.epoch < replicas.epoch_of(home):
            raise Untrusted(f"{home} has been retired or restored")
        jobs = [decode(body, JobRecord) for body in changed.jobs]
        if any(job.owner.org != home.org for job in jobs):
            raise Untrusted(f"those are not jobs of {home}")
        with replicas.transaction():
            replicas.note_database(home, changed.instance, changed.epoch)
            if changed.after == replicas.copied_through(home) and (jobs or changed.removed):
                for job, body in zip(jobs, changed.jobs, strict=True):
                    replicas.save(home, job, body)
                    if job.final:
                        self._problems.pop(job.id, None)
                        self._lake.catalog.release(job.id)
                for job_id in changed.removed:
                    replicas.mark_removed(home, job_id)
                    self._lake.catalog.release(job_id)
                replicas.set_copied_through(home, changed.through)
        if any(job.uploads for job in jobs) and home in self._view.clusters:
            self._cluster_changed(self._view.clusters[home])
        return Replicated(replicas.copied_through(home))

    async def _give_back(self, asked: Asked[Page]) -> Replicas:
        return self._replicas.page(asked.by, asked.body.after)

    async def _copy_uploads(self, asked: Asked[OfJob]) -> UploadReplication:
        job_id = asked.body.job
        if self._replicas.lacks_inputs(job_id):
            await self._await_uploads(asked.by, job_id, HOLD_S / 2)
        return UploadReplication(not self._replicas.lacks_inputs(job_id), self._problems.pop(job_id, ""))

    async def _await_uploads(self, home: Principal, job_id: str, timeout_s: float | None = None) -> None:
        self._tasks.start(self._fetch_uploads(home, job_id), job_id)
        await self._tasks.join(job_id, timeout_s)

    async def _fetch_uploads(self, home: Principal, job_id: str) -> None:
        job = self._replicas.get(job_id)
        if job is None:
            return
        uploads = {right.wire for right in job.uploads if right.origin != self._view.me}
        wanted = {
            wire: InputId(AttemptId(job_id, 0), param, index)
            for param, wires in job.inputs.items()
            for index, wire in enumerate(wires)
            if wire in uploads
        }
        try:
            for wire, input_id in wanted.items():
                right = right_of(wire)
                content = self._lake.contents.find(right.origin, right.manifest.digest)
                if content is None:
                    account = Account(right.origin, job.owner.org, job.owner.name)
                    sources = partial(self._sources, home, wire, input_id)
                    content = (await self._lake.fetcher.fetch(right, account, sources, Meter())).id
                if not self._replicas.lacks_inputs(job_id):
                    return
                self._lake.catalog.hold(job_id, content)
            self._replicas.mark_inputs_copied(job_id)
            self._problems.pop(job_id, None)
        except LidcError as error:
            self._problems[job_id] = str(error)[:1000]

    async def _sources(
        self, home: Principal, wire: bytes, wanted: InputId
    ) -> tuple[Read, Sequence[Principal]]:
        delegated = await self._rpc.call(home, recovery.DELEGATE, wanted)
        return Read(wire, delegated.delegation), delegated.holders
