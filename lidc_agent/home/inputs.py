"""Gets a permit for each of a job's inputs, waits for inputs that do not exist yet, and lets runners read them."""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial

from msgspec.structs import replace

from lidc_agent.apps.references import output_of
from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.events import InputsLost, InputsReady
from lidc_agent.home.job import Awaited, JobRecord
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.lake.access.permits import PERMIT_S, Right, as_inherited, checked_rules, delegate, right_of
from lidc_agent.lake.catalog import NotFound
from lidc_agent.lake.service import Lake
from lidc_agent.matching.offers import choose_offer, offers_for
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.data import JOBS, DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import MAX_HOLDERS, Reference
from lidc_agent.protocol.placement import Delegated, InputId
from lidc_agent.protocol.terms import Rule
from lidc_agent.trust.chain import Credential
from lidc_agent.units import format_duration

Permits = dict[str, tuple[bytes, ...]]
ASK_ORIGINS_EVERY_S = 3.0
MANY_OUTPUTS = 100
# Among the ids of what jobs wait for, this stands for any dataset's origin.
_ORIGINS = "origins"


class Inputs:
    def __init__(
        self, view: View, jobs: JobStore, batches: Batches, lake: Lake, credential: Credential, host: Host
    ) -> None:
        self._view = view
        self._jobs = jobs
        self._batches = batches
        self._lake = lake
        self._credential = credential
        self._host = host
        self._tasks = Tasks()
        # The jobs that wait, by the id of a job or batch and then by sample. An empty sample stands for the whole.
        self._waiting: dict[str, dict[str, dict[str, None]]] = {}
        self._woken: set[str] = set()

    async def close(self) -> None:
        await self._tasks.close()

    async def resolve(
        self, references: Mapping[str, tuple[Reference, ...]], user: Principal, proof: Proof, in_batch: bool
    ) -> tuple[Permits, tuple[Awaited, ...]]:
        """Return the permits, and the inputs to wait for. Those have empty permits."""
        every = dict.fromkeys(reference for each in references.values() for reference in each)
        named = [reference for reference in every if not output_of(reference.name)]
        found = await self._lake.resolver.rights(named, user, proof)
        rights: dict[Reference, Right] = {r: right for r, right in found.items() if isinstance(right, Right)}
        outputs = [reference for reference in every if reference not in found]
        # Finding many would outlast the user's call, so the job is stored first.
        for reference in outputs[:MANY_OUTPUTS]:
            if right := await self._output_now(reference.name, user, in_batch):
                rights[reference] = right
        checked_rules(rights.values())
        wires = {
            param: tuple(rights[r].wire if r in rights else b"" for r in each)
            for param, each in references.items()
        }
        awaited = (
            Awaited(param, index, reference.name, reference.by_app, str(found.get(reference, ""))[:1000])
            for param, each in references.items()
            for index, reference in enumerate(each)
            if reference not in rights
        )
        return wires, tuple(awaited)

    def needs(self, job: JobRecord) -> set[str]:
        """The paths in our lake that must stay for it. Raises if one has gone since it was found."""
        paths = {f"{JOBS}/{earlier}" for earlier in job.awaited_jobs}
        for right in (right for right in job.rights if right.origin == self._view.me):
            paths.add(path := right.manifest.path.removesuffix(f"/{right.permit.inner}"))
            if not self._lake.catalog.version(path, right.manifest.version):
                raise LidcError(f"{right.manifest.name.short} has just been removed")
        return paths

    def problem(self, job: JobRecord) -> str | None:
        """Why one of its inputs will never be had."""
        view, lake = self._view, self._lake
        for right in job.rights:
            name = right.manifest.name.short
            if right.has_expired(lake.clock.now()):
                return f"it waited so long that its permit to read {name} ran out"
            if view.successions.retirement(right.origin) and not (
                lake.copies.has(right) or lake.holders.told(right)
            ):
                return f"its input {name} was only at {right.origin}, which has been retired"
        return None

    def inherited_require(self, job: JobRecord) -> Rule | None:
        """The --require of the jobs whose outputs a new job reads, whether or not they have ended."""
        # In a chain by sample, reading the whole earlier batch for each job would take quadratic time.
        only_sample: dict[str, str] = {}
        for one in (one for one in job.awaits if one.job):
            only_sample[one.job] = one.sample if only_sample.get(one.job, one.sample) == one.sample else ""
        awaited = (
            self._lake.lineage.require_of(f"{JOBS}/{maker}", only) for maker, only in only_sample.items()
        )
        return as_inherited([*(right.permit.makers_require for right in job.rights), *awaited])

    def delegate(self, job: JobRecord, wanted: InputId, runner: Principal) -> Delegated:
        """Let the runner read one input for as long as its attempt lasts, and say which clusters have it."""
        me, right = self._view.me, right_of(job.inputs[wanted.param][wanted.index])
        read = delegate(right, runner, self._credential, self._host, job.id, wanted.attempt.number)
        holders = []
        if job.recovered:  # The input's origin may be the home that was lost.
            standby = self._view.clusters[me].profile.standby
            if self._lake.copies.has(right):
                holders.append(me)
            if standby and right in job.uploads:
                holders.append(Principal(me.org, "agent", standby))
        return Delegated(read.delegation, (*holders, *self._lake.holders.told(right))[:MAX_HOLDERS])

    def delegate_to_standby(self, upload: Right, standby: Principal) -> Delegated:
        return Delegated(delegate(upload, standby, self._credential, self._host).delegation, (self._view.me,))

    def await_inputs(self, job: JobRecord) -> None:
        self._wake([job.id])

    def wake_dependents(self, job: JobRecord) -> None:
        self.wake_waiting_for(job.id)
        for batch_id in job.batches:
            if job.sample and (waiting := self._waiting.get(batch_id)) is not None:
                self._wake(waiting.pop(job.sample.name, ()))
                if not waiting or self._batches.has_ended(batch_id):
                    self.wake_waiting_for(batch_id)

    def wake_waiting_for(self, awaited: str) -> None:
        for job_ids in self._waiting.pop(awaited, {}).values():
            self._wake(job_ids)

    def _register(self, job_id: str, awaited: str, sample: str = "") -> None:
        self._waiting.setdefault(awaited, {}).setdefault(sample, {})[job_id] = None

    def _wake(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            self._woken.add(job_id)
            self._tasks.start(self._supply(job_id), job_id)

    async def _supply(self, job_id: str) -> None:
        while job_id in self._woken:
            self._woken.remove(job_id)
            await insist(partial(self._look_at, job_id))

    async def _look_at(self, job_id: str) -> None:
        job = self._jobs.get(job_id)
        if not job or job.final or job.missing or not job.awaits:
            return
        try:
            samples: dict[str, list[str]] = {}
            for awaited in job.awaits:
                if awaited.job:
                    samples.setdefault(awaited.job, []).append(awaited.sample)
            # Each is looked at, so that the job fails as soon as any of them has.
            unended = [
                maker for maker, some in samples.items() if not self._has_ended(maker, some, job.owner)
            ]
            for maker in unended:
                for sample in samples[maker]:
                    self._register(job_id, maker, sample)
            if not unended:
                await self._complete(job)
            elif len(job.awaits) > MANY_OUTPUTS:
                # A merge is woken by each of its inputs, and each look takes time for all of them.
                await asyncio.sleep(len(job.awaits) / 1000)
        except Unwritable:
            raise
        except LidcError as error:
            self._jobs.apply(job_id, InputsLost(str(error)))

    async def _complete(self, job: JobRecord) -> None:
        inputs = {param: list(wires) for param, wires in job.inputs.items()}
        datasets = {
            awaited: Reference(awaited.text, awaited.by_app) for awaited in job.awaits if not awaited.job
        }
        if (found := await self._find_again(job, list(datasets.values()))) is None:
            self._register(job.id, _ORIGINS)
            self._tasks.start(self._ask_origins_again(), _ORIGINS)
            return
        for awaited in job.awaits:
            await asyncio.sleep(0)
            right = (
                found[datasets[awaited]]
                if awaited in datasets
                else await self._output(awaited.text, job.owner)
            )
            if right is None:
                self._register(job.id, awaited.job, awaited.sample)  # Its batch is being run again.
                return
            inputs[awaited.param][awaited.index] = right.wire
        supplied = {param: tuple(wires) for param, wires in inputs.items()}
        checked_rules(replace(job, inputs=supplied).rights)
        self._check_app(job, supplied)
        self._jobs.apply(job.id, InputsReady(supplied))

    def _check_app(self, job: JobRecord, inputs: Permits) -> None:
        """Raise if the app cannot take these inputs after all. If no cluster has the app just now, the job waits."""
        offers = [offer for cluster in self._view.offering(job.request.app) for offer in cluster.profile.apps]
        if offers_for(offers, job.request):
            choose_offer(offers, job.request, replace(job, inputs=inputs).manifests)

    async def _find_again(self, job: JobRecord, references: list[Reference]) -> dict[Reference, Right] | None:
        """None while an origin is still silent."""
        if references and self._lake.clock.now() - job.submitted_at > PERMIT_S:
            raise LidcError(
                f"it has waited {format_duration(PERMIT_S)} for the origin of {references[0].name}"
            )
        found = await self._lake.resolver.rights(references, job.owner, job.proof)
        rights = {reference: right for reference, right in found.items() if isinstance(right, Right)}
        return rights if len(rights) == len(found) else None

    async def _ask_origins_again(self) -> None:
        """The more jobs wait, the longer the pause, so that asking stays a small part of the agent's work."""
        await asyncio.sleep(ASK_ORIGINS_EVERY_S + len(self._waiting.get(_ORIGINS, {}).get("", ())) / 100)
        self.wake_waiting_for(_ORIGINS)

    def _has_ended(self, earlier: str, samples: list[str], user: Principal) -> bool:
        """Whether that job, or these samples of that batch, have completed. Raises if they never will."""
        job = self._jobs.get(earlier)
        if job and job.owner == user:
            what, state, reason = "job", job.state, job.reason
        elif self._batches.store.get(earlier, user):
            if all(samples):
                return self._batches.have_completed(earlier, samples)
            status = self._batches.status(earlier)
            what, state, reason = "batch", status.state, status.reason
        else:
            self._jobs.check_not_removed(earlier)
            raise LidcError(f"{user} has no job {earlier} at {self._view.me}; `lidc jobs` lists yours")
        if state in ("Failed", "Cancelled"):
            raise LidcError(f"{what} {earlier} is {state}, and has no outputs to read: {reason[:1000]}")
        return state == "Completed"

    async def _output_now(self, text: str, user: Principal, in_batch: bool) -> Right | None:
        """A batch's job is taken even if its sample of another batch has failed. It then fails, and the rest run."""
        earlier, inner = output_of(text) or ("", "")
        try:
            return await self._output(text, user)
        except Unwritable:
            raise
        except LidcError:
            store = self._batches.store
            if in_batch and store.get(earlier, user) and store.mark_of(earlier, inner.partition("/")[0]):
                return None
            raise

    async def _output(self, text: str, user: Principal) -> Right | None:
        earlier, inner = output_of(text) or ("", "")
        job, sample = self._jobs.get(earlier), inner.partition("/")[0]
        if not self._has_ended(earlier, [sample], user):
            return None
        if (
            result := job.result if job else await self._batches.combined_results(earlier, user, sample)
        ) is None:
            raise LidcError(f"job {earlier} has no outputs to read")
        try:
            dataset = await self._lake.catalog.find(
                DataName(user.org.name, f"{result}/{inner}".rstrip("/")), user
            )
        except NotFound:
            if job and self._lake.catalog.version(result):
                raise LidcError(
                    f"job {earlier} has no output {inner!r}; it has {', '.join(job.outputs[:10])}"
                ) from None
            if job:
                raise LidcError(
                    f"the outputs of job {earlier} have been removed, or were damaged and dropped; run it again"
                ) from None
            maker = self._jobs.get(self._batches.store.job_of(earlier, sample) or "")
            made = ", ".join(maker.outputs[:10]) if maker else ""
            raise LidcError(
                f"{earlier}/{sample} has no output {inner.partition('/')[2]!r}; it has {made or 'none'}"
            ) from None
        await self._lake.integrity.require_sound(dataset.manifest, dataset.content)
        return self._lake.issuer.permit(dataset, user, self._view.me)
