"""Checks a request against the apps on offer, so that a mistake is refused before any job exists."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_file, check_request, find_param
from lidc_agent.apps.references import base_name, references
from lidc_agent.apps.user_command import how_to_offer_commands
from lidc_agent.errors import LidcError, UsageError, suggestion
from lidc_agent.home.inputs import Inputs, Permits
from lidc_agent.home.job import Awaited, Size
from lidc_agent.host.tasks import Changes
from lidc_agent.lake.access.permits import right_of
from lidc_agent.lake.service import Lake
from lidc_agent.matching.ads import JOB_ATTRIBUTES, check_not_built_in
from lidc_agent.matching.offers import check_kinds, offers_for
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.rules import expression
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import jobs
from lidc_agent.protocol.calls import HOLD_S, Proof
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import COMMAND_APP, Request, check_max_memory
from lidc_agent.protocol.sets import MAX_PARTS
from lidc_agent.rpc.callee import Asked
from lidc_agent.sets.formulas import read_conditions, read_rank


class Valid(NamedTuple):
    offer: Offer
    inputs: Permits
    awaits: tuple[Awaited, ...]


class Validator:
    def __init__(
        self, rpc: Rpc, view: View, inputs: Inputs, lake: Lake, policies: Callable[[], PolicySet]
    ) -> None:
        self._view = view
        self._inputs = inputs
        self._lake = lake
        self._policies = policies
        self._announcements = Changes()
        view.cluster_changed.connect(lambda cluster: self._announcements.notify())
        rpc.serve(jobs.OFFERS, self._offers)

    def offers(self, app: str, version: str) -> list[Offer]:
        """The definitions of an app, newest first. If a partner has the app, other members' do not count."""
        clusters = self._view.offering(app)
        partners = [cluster for cluster in clusters if self._policies()(cluster.principal.org).send]
        for group in (partners, clusters):
            if found := _distinct(o for c in group for o in select(c.profile.apps, app, version)):
                return select(found, app, None)
        if app.lower() == COMMAND_APP and not clusters:
            advice, *lines = how_to_offer_commands(self._view.me.org.name)
            raise LidcError(
                f"no cluster offers `command`; {advice} {', then '.join(f'`{x.strip()}`' for x in lines)}"
            )
        known = [o for c in self._view.clusters.values() if not c.profile.left for o in c.profile.apps]
        if clusters:
            versions = sorted({offer.version or "(none)" for offer in select(known, app, None)})
            raise LidcError(
                f"no cluster offers {app}@{version}; the versions on offer are {', '.join(versions)}"
            )
        names = sorted({offer.name for offer in known}, key=str.lower)
        listed = f"the known apps are {', '.join(names[:50])}" if names else "no cluster offers any app yet"
        raise LidcError(f"no cluster offers the app {app!r}; {listed}.{suggestion(app, names)}")

    async def validate(self, request: Request, user: Principal, proof: Proof, in_batch: bool) -> Valid:
        """Find the newest definition that takes the request. If none does, raise the newest one's objection."""
        errors = []
        for offer in offers_for(self.offers(request.app, request.version), request):
            try:
                valid = await self._validate(offer, request, user, proof, in_batch)
            except LidcError as error:
                errors.append(error)
            else:
                await self._check_files(offer, valid.inputs)
                return valid
        if errors:
            raise errors[0]
        raise LidcError(f"no cluster now offers the {request.app} that the batch began with")

    async def _validate(
        self, offer: Offer, request: Request, user: Principal, proof: Proof, in_batch: bool
    ) -> Valid:
        named = references(offer, request.params)
        check_request(
            offer, request.params | {param: tuple(map(base_name, each)) for param, each in named.items()}
        )
        inputs, awaits = await self._inputs.resolve(named, user, proof, in_batch)
        known = {param: [right_of(w).manifest for w in wires if w] for param, wires in inputs.items()}
        check_kinds(offer, {param: manifests for param, manifests in known.items() if manifests})
        return Valid(offer, inputs, awaits)

    async def _check_files(self, offer: Offer, inputs: Permits) -> None:
        """Check the formats of the files that are in our lake. The runner checks them all."""
        for param, wires in inputs.items():
            if not offer.params[find_param(offer, param) or param].check:
                continue
            for right in map(right_of, filter(None, wires)):
                content = None if right.manifest.folder else await self._lake.copies.held(right)
                if content and not content.root:
                    path = self._lake.contents.path(content)
                    await asyncio.to_thread(check_file, offer, param, right.manifest.name.base, path)

    async def _offers(self, asked: Asked[jobs.AppQuery]) -> jobs.Offers:
        app = asked.body.app
        # The app's cluster may have joined or started this very second.
        await self._announcements.until(lambda: self._view.offering(app), HOLD_S)
        return jobs.Offers(tuple(self.offers(app, asked.body.version)))


def check_constraints(request: Request) -> None:
    check_not_built_in(request.attrs, JOB_ATTRIBUTES)
    for flag, text in (("--require", request.require), ("--rank", request.rank)):
        if text:
            expression(text, flag)
    check_max_memory(request)
    if request.nodes and request.framework:
        raise UsageError("an executor runs on one node")
    if gang := request.gang:
        read_conditions(gang.query.such_that)
        read_rank(gang.query.rank)
        if not gang.query.least <= gang.query.most <= MAX_PARTS:
            raise UsageError(f"a gang has from 1 to {MAX_PARTS} parts")
        if request.alternatives or request.framework:
            raise UsageError("all parts of a gang have one size, and are placed by its home")


def sizes_of(request: Request, offer: Offer) -> tuple[Size, ...]:
    sizes = (
        Size(one.resources(offer.resources), one.runtime(offer), one.nodes or 1) for one in request.options
    )
    return tuple(dict.fromkeys(sizes))


def _distinct(offers: Iterable[Offer]) -> list[Offer]:
    found: list[Offer] = []
    for offer in offers:
        if offer not in found:
            found.append(offer)
    return found
