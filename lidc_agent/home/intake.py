"""Takes a user's compute Interest, and turns it into a job or says what is wrong with it."""

import asyncio
from collections.abc import Callable, Iterable

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_file, find_param
from lidc_agent.channel.callee import Asked
from lidc_agent.errors import LidcError, UsageError, suggestion
from lidc_agent.home.lifecycle import Job, Size
from lidc_agent.home.records import Records
from lidc_agent.lake.store import Dataset, Store
from lidc_agent.matching.ads import JOB_ATTRIBUTES, check_not_built_in
from lidc_agent.matching.offers import choose_offer
from lidc_agent.matching.policy import Book
from lidc_agent.matching.rules import expression
from lidc_agent.net.face import Scope
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Note
from lidc_agent.protocol.offer import FILE_TYPES, Offer
from lidc_agent.protocol.request import Request, Submission, job_id, read_request, request_id
from lidc_agent.trust.chain import format_time
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.replay import WINDOW_S

MAX_INPUT_FILES = 2000


class Intake:
    def __init__(self, node: Node, records: Records, lake: Store, policies: Callable[[], Book]) -> None:
        self._node = node
        self._records = records
        self._lake = lake
        self._policies = policies
        self.closed = False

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

    async def submit(self, asked: Asked[Submission]) -> Job:
        me, now, body, signature = self._node.me, self._node.host.now(), asked.body, asked.interest.signature
        assert signature
        if body.home != me.uid and (body.home or asked.face.scope != Scope.LOCAL):
            raise Untrusted(f"the request does not name {me} as its home")
        new_id = job_id(me, asked.signer.key.der, request_id(body, signature.covered))
        if job := self._records.get(new_id):
            return job  # A retransmission or a replay.
        if self.closed:
            raise LidcError(f"{me} is leaving the overlay, and takes no new job until it has")
        _check_fresh(body.expires_at, signature.time_s, now)
        request = read_request(asked.interest.name, body)
        check_constraints(request)
        offer, inputs = self._validate(request, asked.by)
        if inputs:
            await asyncio.to_thread(self._check_files, offer, inputs)
            offer, inputs = self._validate(request, asked.by)  # A dataset may have been removed meanwhile.
            if job := self._records.get(new_id):
                return job
        sizes = sizes_of(request, offer)
        job = Job(
            new_id,
            asked.by,
            request,
            asked.proof,
            sizes,
            {param: tuple(dataset.signed for dataset in found) for param, found in inputs.items()},
            now,
            history=(Note(now, f"submitted by {asked.by} at {me}, for {'; or '.join(map(str, sizes))}"),),
        )
        self._records.add(job, [dataset for found in inputs.values() for dataset in found])
        return job

    def _validate(self, request: Request, user: Principal) -> tuple[Offer, dict[str, list[Dataset]]]:
        errors = []
        for offer in self.offers(request.app, request.version):
            try:
                inputs = self._resolve(offer, request, user)
                choose_offer(
                    [offer], request, {p: [d.manifest for d in found] for p, found in inputs.items()}
                )
                return offer, inputs
            except LidcError as error:
                errors.append(error)
        raise errors[0]

    def _resolve(self, offer: Offer, request: Request, user: Principal) -> dict[str, list[Dataset]]:
        files = {
            typed: values
            for typed, values in request.params.items()
            if (name := find_param(offer, typed)) and offer.params[name].type in FILE_TYPES
        }
        if sum(map(len, files.values())) > MAX_INPUT_FILES:
            raise UsageError(f"a job may name {MAX_INPUT_FILES:,} files; pass a folder instead")
        for typed, values in files.items():
            if stray := [value for value in values if not DataName.is_reference(value)]:
                raise UsageError(
                    f"parameter {typed!r}: {stray[0][:200]!r} is not in the lake; "
                    "a request names a file as lake:ORG/PATH or /ndn/k8s/data/ORG/PATH"
                )
        return {
            typed: [self._lake.find(DataName.parse(v), user) for v in values]
            for typed, values in files.items()
        }

    def _check_files(self, offer: Offer, inputs: dict[str, list[Dataset]]) -> None:
        for param, found in inputs.items():
            for dataset in found:
                if not dataset.listing.folder:
                    path = self._lake.locate(dataset.listing.entries[0])
                    check_file(offer, param, dataset.manifest.name.base, path)


def check_constraints(request: Request) -> None:
    check_not_built_in(request.attrs, JOB_ATTRIBUTES)
    for flag, text in (("--require", request.require), ("--rank", request.rank)):
        if text:
            expression(text, flag)


def sizes_of(request: Request, offer: Offer) -> tuple[Size, ...]:
    return tuple(
        dict.fromkeys(Size(one.resources(offer.resources), one.runtime(offer)) for one in request.options)
    )


def _check_fresh(expires_at: int | None, signed_at: float | None, now: float) -> None:
    if expires_at is None:
        if signed_at is None:
            raise Untrusted("the request needs `expires_at` in its parameters, or a SignatureTime")
        expires_at = int(signed_at) + WINDOW_S
    if not now <= expires_at <= now + 2 * WINDOW_S:
        raise Untrusted(
            f"the request is good until {format_time(expires_at)}, and the clock here says {format_time(now)}; "
            "if it is not an old request, one of the two clocks is wrong"
        )


def _distinct(offers: Iterable[Offer]) -> list[Offer]:
    found: list[Offer] = []
    for offer in offers:
        if offer not in found:
            found.append(offer)
    return found
