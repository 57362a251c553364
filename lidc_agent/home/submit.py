"""Takes a user's compute Interest, and turns it into a job or says what is wrong with it."""

import asyncio
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_file, check_request, find_param
from lidc_agent.apps.references import base_name, references
from lidc_agent.errors import LidcError, UsageError, suggestion
from lidc_agent.folder.layout import Folder
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.inputs import Inputs, Wires
from lidc_agent.home.job import Awaited, JobRecord, Size
from lidc_agent.home.lifecycle import note_inheritance
from lidc_agent.home.scheduler.driver import Placer
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.lake.access.permits import as_inherited, right_of
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import check_disk
from lidc_agent.matching.ads import JOB_ATTRIBUTES, check_not_built_in
from lidc_agent.matching.offers import check_kinds, choose_offer, offers_for
from lidc_agent.matching.policy import Book
from lidc_agent.matching.rules import expression
from lidc_agent.net.face import Scope
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.data import JOBS
from lidc_agent.protocol.jobs import Note
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request, Submission, job_id, read_request, request_id
from lidc_agent.protocol.sets import MAX_PARTS
from lidc_agent.rpc.callee import Asked
from lidc_agent.sets.formulas import read_conditions, read_rank
from lidc_agent.trust.chain import format_time
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

MAX_UNFINISHED = 250_000


class Submissions:
    def __init__(
        self,
        node: Node,
        records: JobStore,
        authority: Epochs,
        placer: Placer,
        batches: Batches,
        inputs: Inputs,
        lake: Lake,
        folder: Folder,
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._jobs = records
        self._epochs = authority
        self._placer = placer
        self._batches = batches
        self._inputs = inputs
        self._lake = lake
        self._disks = folder.state, folder.lake
        self._policies = policies
        self.closed = False
        inputs.check = self._check_supplied

    def offers(self, app: str, version: str) -> list[Offer]:
        """The definitions of an app, newest first. Where a partner has it, other members' do not count."""
        clusters = self._node.view.offering(app)
        partners = [cluster for cluster in clusters if self._policies()(cluster.principal.org).send]
        for group in (partners, clusters):
            if found := _distinct(o for c in group for o in select(c.profile.apps, app, version)):
                return select(found, app, None)
        known = [o for c in self._node.view.clusters.values() if not c.profile.left for o in c.profile.apps]
        if clusters:
            versions = sorted({offer.version or "(none)" for offer in select(known, app, None)})
            raise LidcError(
                f"no cluster offers {app}@{version}; the versions on offer are {', '.join(versions)}"
            )
        names = sorted({offer.name for offer in known}, key=str.lower)
        listed = f"the known apps are {', '.join(names[:50])}" if names else "no cluster offers any app yet"
        raise LidcError(f"no cluster offers the app {app!r}; {listed}.{suggestion(app, names)}")

    async def submit(self, asked: Asked[Submission]) -> JobRecord:
        me, now, body, signature = self._node.me, self._node.host.now(), asked.body, asked.interest.signature
        assert signature
        if body.home != me.uid and (body.home or asked.face.scope != Scope.LOCAL):
            raise Untrusted(f"the request does not name {me} as its home, which is written {me.uid}")
        if loss := self._epochs.loss:
            raise LidcError(f"{loss}; submit at another of {me.org.name}'s agents")
        new_id = job_id(me, asked.signer.key.der, request_id(body, signature.covered))
        if job := self._jobs.get(new_id):
            return job  # A retransmission or a replay.
        if self.closed:
            raise LidcError(f"{me} is leaving the overlay, and takes no new job until it has")
        self._check_since_restore(body.epoch, _check_fresh(body.expires_at, signature.time_s, now))
        if self._jobs.unfinished >= MAX_UNFINISHED:
            raise LidcError(
                f"{me} has {MAX_UNFINISHED:,} unfinished jobs, which is the limit; wait, or cancel some"
            )
        request = read_request(asked.interest.name, body)
        check_constraints(request)
        for path in self._disks:
            check_disk(
                path, 0, f"{me} takes no job until its admin makes room: the disk of its {path.name} folder"
            )
        offer, inputs, awaits = await self._validate(request, asked)
        sizes = sizes_of(request, offer)
        told = Note(now, f"submitted by {asked.by} at {me}, for {'; or '.join(map(str, sizes))}")
        job = JobRecord(
            new_id,
            asked.by,
            request,
            asked.proof,
            sizes,
            inputs,
            now,
            history=(told,),
            awaits=awaits,
            sample=body.sample,
        )
        awaited = (self._lake.lineage.require_of(f"{JOBS}/{maker}") for maker in job.awaited_jobs)
        job = note_inheritance(
            job, as_inherited([*(r.permit.makers_require for r in job.rights), *awaited]), now
        )
        self._placer.check_room(job)
        await self._check_files(offer, inputs)
        if not self._jobs.get(new_id):
            if standing := body.sample and self._batches.admit(body.sample, request, asked.by):
                return standing
            self._jobs.add(job, self._inputs.needs(job))
        return self._jobs.get(new_id) or job

    def _check_since_restore(self, epoch: int | None, expires_at: int) -> None:
        """The user's clock may be ahead, so whatever could have been taken before the restore is refused."""
        until = self._node.callee.replays.restored_at + 2 * WINDOW_S
        if expires_at <= until if epoch is None else epoch != self._epochs.epoch:
            raise Untrusted(
                "the request may be from before this agent was restored from a backup; make it anew"
                + ", with the agent's epoch" * (epoch is None)
            )

    async def _validate(
        self, request: Request, asked: Asked[Submission]
    ) -> tuple[Offer, Wires, tuple[Awaited, ...]]:
        errors = []
        for offer in offers_for(self.offers(request.app, request.version), request):
            try:
                named = references(offer, request.params)
                check_request(
                    offer,
                    request.params | {param: tuple(map(base_name, each)) for param, each in named.items()},
                )
                inputs, awaits = await self._inputs.resolve(named, asked.by, asked.proof)
                known = {param: [right_of(w).manifest for w in wires if w] for param, wires in inputs.items()}
                check_kinds(offer, {param: found for param, found in known.items() if found})
                return offer, inputs, awaits
            except LidcError as error:
                errors.append(error)
        raise (
            errors[0]
            if errors
            else LidcError(f"no cluster now offers the {request.app} that the batch began with")
        )

    def _check_supplied(self, job: JobRecord, inputs: Wires) -> None:
        """If no cluster has the app just now, the job waits for one."""
        offers = [
            offer for cluster in self._node.view.offering(job.request.app) for offer in cluster.profile.apps
        ]
        if offers_for(offers, job.request):
            choose_offer(offers, job.request, replace(job, inputs=inputs).manifests)

    async def _check_files(self, offer: Offer, inputs: Wires) -> None:
        """Those that are here. The runner checks them all."""
        for param, wires in inputs.items():
            declared = offer.params[find_param(offer, param) or param]
            for right in (right_of(wire) for wire in wires if wire and declared.check):
                if (
                    not right.manifest.folder
                    and (content := await self._lake.copies.held(right))
                    and not content.root
                ):
                    path = self._lake.contents.path(content)
                    await asyncio.to_thread(check_file, offer, param, right.manifest.name.base, path)


def check_constraints(request: Request) -> None:
    check_not_built_in(request.attrs, JOB_ATTRIBUTES)
    for flag, text in (("--require", request.require), ("--rank", request.rank)):
        if text:
            expression(text, flag)
    if gang := request.gang:
        read_conditions(gang.query.such_that)
        read_rank(gang.query.rank)
        if not gang.query.least <= gang.query.most <= MAX_PARTS:
            raise UsageError(f"a gang has from 1 to {MAX_PARTS} parts")
        if request.alternatives or request.framework:
            raise UsageError("all parts of a gang have one size, and are placed by its home")


def sizes_of(request: Request, offer: Offer) -> tuple[Size, ...]:
    return tuple(
        dict.fromkeys(Size(one.resources(offer.resources), one.runtime(offer)) for one in request.options)
    )


def _check_fresh(expires_at: int | None, signed_at: float | None, now: float) -> int:
    """Returns its expiry. A retransmission is signed anew, but keeps its expiry."""
    if expires_at is None:
        if signed_at is None:
            raise Untrusted("the request needs `expires_at` in its parameters, or a SignatureTime")
        expires_at = int(signed_at) + WINDOW_S
    if not now <= expires_at <= now + 2 * WINDOW_S:
        raise Untrusted(
            f"the request is good until {format_time(expires_at)}, and the clock here says {format_time(now)}; "
            "if it is not an old request, one of the two clocks is wrong"
        )
    return expires_at


def _distinct(offers: Iterable[Offer]) -> list[Offer]:
    found: list[Offer] = []
    for offer in offers:
        if offer not in found:
            found.append(offer)
    return found
