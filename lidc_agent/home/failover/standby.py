"""As a standby: the copies of other homes' jobs, and of their uploads. Only their own home changes them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

from lidc_agent.errors import LidcError
from lidc_agent.home.job import JobRecord
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.access.permits import right_of
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account
from lidc_agent.lake.transfer import Meter
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import recovery
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import OfJob, Page
from lidc_agent.protocol.lake import Read
from lidc_agent.protocol.placement import AttemptId, InputId
from lidc_agent.protocol.recovery import JobChanges, Replicas, Replicated, UploadReplication, page_of
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.keys import Untrusted


class Standby:
    def __init__(self, node: Node, database: Database, lake: Lake) -> None:
        self._node = node
        self._database = database
        self._lake = lake
        self._tasks = Tasks()
        self._problems: dict[str, str] = {}
        node.rpc.serve(recovery.REPLICATE, self._copy)
        node.rpc.serve(recovery.FETCH_REPLICAS, self._reclaim)
        node.rpc.serve(recovery.REPLICATE_UPLOADS, self._copy_uploads)
        node.view.cluster_changed.connect(self._cluster_changed)

    async def close(self) -> None:
        await self._tasks.close()

    def get(self, job_id: str) -> JobRecord | None:
        body = self._database.value("SELECT body FROM copies WHERE id = ?", job_id)
        return decode(body, JobRecord) if body else None

    def hand_over(self, home: Principal) -> Iterator[tuple[JobRecord, Callable[[], object]]]:
        """Each job, the oldest first, with what deletes its copy. What is held for it stays."""
        for job in filter(None, map(self.get, self._ids(home))):
            yield job, partial(self._database.execute, "DELETE FROM copies WHERE id = ?", job.id)

    def _ids(self, home: Principal, where: str = "1") -> list[str]:
        query = f"SELECT id FROM copies WHERE home = ? AND {where} ORDER BY rowid"
        return [row[0] for row in self._database.execute(query, home.uid)]

    def _drop(self, home: Principal) -> None:
        with self._database.transaction():
            for job_id in self._ids(home):
                self._lake.catalog.release(job_id)
            self._database.execute("DELETE FROM copies WHERE home = ?", home.uid)
            self._database.set_counter(f"copied from {home.uid}", 0)

    def _cluster_changed(self, cluster: Cluster) -> None:
        home, me = cluster.principal, self._node.me
        if home.org == me.org and home != me and self._database.counter(f"copied from {home.uid}"):
            self._tasks.start(self._look_after(cluster), home)

    async def _look_after(self, cluster: Cluster) -> None:
        home, me = cluster.principal, self._node.me
        granter = self._node.view.successions.granter(home)
        if granter not in (home, me) or (granter == home and cluster.profile.left):
            self._drop(home)
        pause = self._node.backoff(home)
        while cluster.usable and (lacking := self._ids(home, "lacks_inputs")):
            for job_id in lacking:
                if cluster.usable:
                    await self._await(home, job_id)
            await pause()

    async def _copy(self, asked: Asked[JobChanges]) -> Replicated:
        home, changed, database = asked.by, asked.body, self._database
        epoch, through = f"epoch of {home.uid}", f"copied from {home.uid}"
        if self._node.view.successions.granter(home) != home or changed.epoch < database.counter(epoch):
            raise Untrusted(f"{home} has been retired or restored")
        jobs = [decode(body, JobRecord) for body in changed.jobs]
        if any(job.owner.org != home.org for job in jobs):
            raise Untrusted(f"those are not jobs of {home}")
        with database.transaction():
            if changed.instance != database.counter(instance := f"instance of {home.uid}"):
                for name, value in {instance: changed.instance, epoch: changed.epoch, through: 0}.items():
                    database.set_counter(name, value)
            if changed.after == database.counter(through) and jobs:
                for job, body in zip(jobs, changed.jobs, strict=True):
                    self._keep(home, job, body)
                database.set_counter(through, changed.through)
        if any(job.uploads for job in jobs) and home in self._node.view.clusters:
            self._cluster_changed(self._node.view.clusters[home])
        return Replicated(database.counter(through))

    async def _reclaim(self, asked: Asked[Page]) -> Replicas:
        query = "SELECT rowid, body FROM copies WHERE home = ? AND rowid > ? ORDER BY rowid"
        with closing(self._database.execute(query, asked.by.uid, asked.body.after)) as rows:
            return Replicas(*page_of(rows))

    def _keep(self, home: Principal, job: JobRecord, body: bytes) -> None:
        self._database.execute(
            "INSERT INTO copies VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET home = ?2, lacks_inputs = lacks_inputs AND ?3, body = ?4",
            *(job.id, home.uid, bool(job.uploads) and not job.final, body),
        )
        if job.final:
            self._problems.pop(job.id, None)
            self._lake.catalog.release(job.id)

    def _lacks_inputs(self, job_id: str) -> bool:
        return bool(self._database.value("SELECT lacks_inputs FROM copies WHERE id = ?", job_id))

    async def _copy_uploads(self, asked: Asked[OfJob]) -> UploadReplication:
        job_id = asked.body.job
        if self._lacks_inputs(job_id):
            await self._await(asked.by, job_id, HOLD_S / 2)
        return UploadReplication(not self._lacks_inputs(job_id), self._problems.pop(job_id, ""))

    async def _await(self, home: Principal, job_id: str, timeout_s: float | None = None) -> None:
        self._tasks.start(self._fetch(home, job_id), job_id)
        await self._tasks.join(job_id, timeout_s)

    async def _fetch(self, home: Principal, job_id: str) -> None:
        lake, job = self._lake, self.get(job_id)

        async def sources(wire: bytes, wanted: InputId) -> tuple[Read, Sequence[Principal]]:
            lent = await self._node.rpc.call(home, recovery.DELEGATE, wanted)
            return Read(wire, lent.delegation), lent.holders

        if job is None:
            return
        uploads = {right.wire for right in job.uploads if right.origin != self._node.me}
        places = {w: (p, n) for p, wires in job.inputs.items() for n, w in enumerate(wires) if w in uploads}
        try:
            for wire, place in places.items():
                right, wanted = right_of(wire), InputId(AttemptId(job_id, 0), *place)
                account = Account(right.origin, job.owner.org, job.owner.name)
                content = lake.contents.find(right.origin, right.manifest.digest)
                if content is None:
                    content = (
                        await lake.fetcher.fetch(right, account, partial(sources, wire, wanted), Meter())
                    ).id
                if not self._lacks_inputs(job_id):
                    return
                lake.catalog.hold(job_id, content)
            self._database.execute("UPDATE copies SET lacks_inputs = 0 WHERE id = ?", job_id)
            self._problems.pop(job_id, None)
        except LidcError as error:
            self._problems[job_id] = str(error)[:1000]
