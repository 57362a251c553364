"""Serves the client that was published with the LIDC paper. It has no certificate, so the agent signs as a guest."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AsyncExitStack
from hashlib import sha256
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.session import Session, over_socket
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.ndn import Guest
from lidc_agent.host.clock import Host
from lidc_agent.matching.rules import expression
from lidc_agent.net.address import plain_address
from lidc_agent.net.name import encode, generic
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.protocol import jobs, lake
from lidc_agent.protocol.identity import GUEST, Principal
from lidc_agent.protocol.offer import FILE_TYPES, Offer
from lidc_agent.protocol.request import (
    COMPUTE,
    Request,
    app_request,
    check_job_id,
    job_id,
    with_params,
    with_setting,
)
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.invitations import Invitations
from lidc_agent.units import parse_mib

OF_STATUS = COMPUTE + generic("status")
NAMED_OUTPUTS = 3
_NO_GUESTS = b"this agent takes no guests here; its admin can add one under [ndn] in lidc.toml"
_Short = Annotated[str, Meta(max_length=200)]


class _Asked(msgspec.Struct, frozen=True):
    application: _Short = ""
    sample_experiment: _Short = ""
    # In GiB.
    mem: _Short | int | None = None
    cpu: _Short | int | None = None
    job_name: _Short = ""


def is_guest_request(interest: Interest) -> bool:
    return interest.name[:-1] in (COMPUTE, OF_STATUS) and interest.parameters.startswith(b"{")


class Guests:
    """The guests in lidc.toml. Each listening address has at most one."""

    def __init__(
        self,
        folder: Folder,
        me: Credential,
        invitations: Invitations,
        host: Host,
        unfinished: Callable[[Principal], int],
    ) -> None:
        self._folder = folder
        self._me = me
        self._invitations = invitations
        self._host = host
        self._unfinished = unfinished
        self._gateways: dict[str, Gateway] = {}

    def open(self, running: AsyncExitStack) -> None:
        for index, guest in enumerate(self._folder.settings.ndn.guests):
            with self._folder.settings_file.at("ndn", "guests", index):
                self._gateways[plain_address(guest.at)] = gateway = self._gateway(guest)
            running.push_async_callback(gateway.session.close)

    def are_taken_at(self, address: str) -> bool:
        return address in self._gateways

    async def answer(self, interest: Interest, address: str) -> Data:
        gateway = self._gateways.get(address)
        return make_data(interest.name, await gateway.answer(interest) if gateway else _NO_GUESTS, self._me)

    def _gateway(self, guest: Guest) -> "Gateway":
        name = GUEST + guest.name
        user = Principal(self._me.principal.org, "user", name)
        if any(issued.principal == user for issued in self._invitations.all_issued()):
            raise LidcError(
                f"{name} is a real user, whose results a guest could then read; choose another name"
            )
        expression(guest.require or "true", "require")

        def certify() -> Credential:
            # It is valid from the start of our own certificate, so that revoking the guest outlasts a restart.
            return self._folder.keystore.acting_as(
                name, self._host.now(), self._me.identity.chain[0].not_before
            )

        session = Session(certify(), over_socket(self._folder), self._host)
        return Gateway(guest, session, certify, self._unfinished)


class Gateway:
    """Turns the paper's JSON requests into ordinary calls by one guest."""

    def __init__(
        self,
        guest: Guest,
        session: Session,
        certify: Callable[[], Credential],
        unfinished: Callable[[Principal], int],
    ) -> None:
        self.session = session
        self._guest = guest
        self._certify = certify
        self._unfinished = unfinished
        self._submitting = asyncio.Lock()

    async def answer(self, interest: Interest) -> bytes:
        """JSON or, as from the paper's gateway, the plain text of an error."""
        try:
            asked = msgspec.json.decode(interest.parameters, type=_Asked)
            if self.session.me.identity.is_due(self.session.host.now()):
                self.session.me.identity = self._certify().identity
            if interest.name[:-1] == OF_STATUS:
                return msgspec.json.encode(await self._status(asked))
            async with self._submitting:
                name = await self._submit(asked, sha256(encode(interest.name)).digest())
            return msgspec.json.encode({"message": "Job created successfully", "name": name})
        except (LidcError, ValueError, RecursionError, msgspec.DecodeError) as error:
            return str(error)[:1000].encode(errors="replace")

    async def _submit(self, asked: _Asked, request_id: bytes) -> str:
        session, guest = self.session, self._guest
        apps = {name.lower(): app for name, app in guest.apps.items()}
        if (app := apps.get(asked.application.lower())) is None:
            raise LidcError(f"`application` must be one of: {', '.join(guest.apps)}")
        request = app_request(app)
        offer = (await session.call(jobs.OFFERS, jobs.AppQuery(request.app, request.version))).offers[0]
        mem = f"{asked.mem}GiB" if re.fullmatch(r"[0-9.]+", str(asked.mem)) else asked.mem
        for key, text in (("cpu", asked.cpu), ("mem", mem)):
            request = request if text is None else with_setting(request, key, str(text))
        size = request.resources(offer.resources)
        if size.cpu > guest.cpu or size.memory_mib > parse_mib(guest.mem):
            raise LidcError(f"a guest's job may have {guest.cpu} CPUs and {guest.mem}")
        if self._unfinished(session.me.principal) >= guest.jobs:
            repeated = job_id((await session.agent()).principal, session.me.key.public.der, request_id)
            try:
                return (await queries.status(session, repeated)).id
            except LidcError:
                raise LidcError(f"guests may have {guest.jobs} unfinished jobs; try again later") from None
        request = replace(
            _with_sample(request, offer, asked.sample_experiment),
            cpu=size.cpu,
            memory_mib=size.memory_mib,
            require=guest.require or f'TARGET.Org == "{session.me.principal.org.name}"',
        )
        # A guest cannot cancel, so a job that could never start would keep its place for good.
        takers = await session.call(jobs.MATCHING_CLUSTERS, jobs.DryRun(replace(request, params={})))
        if not takers.clusters:
            raise LidcError(f"no cluster that guests may use now takes {offer} with {size}")
        return (await submission.send(session, request, request_id=request_id)).id

    async def _status(self, asked: _Asked) -> dict[str, str]:
        if not asked.job_name:
            raise LidcError("`job_name` is required")
        found = await queries.status(self.session, check_job_id(asked.job_name))
        if found.state != "Completed" or found.result is None:
            return {"status": found.state, "reason": found.reason[:1000]}
        # A guest has no key that a result could be sealed to.
        await self.session.call(
            lake.SHARE, lake.Change(found.result.rpartition("/v=")[0] or found.result, public=True)
        )
        names = ", ".join(found.outputs[:NAMED_OUTPUTS]) or found.result
        return {"message": f"Job completed successfully. Result available at {names}", "status": found.state}


def _with_sample(request: Request, offer: Offer, sample: str) -> Request:
    """Use `sample` as the app's first required parameter. It cannot name a dataset; only the app's own rule can."""
    if not sample:
        return request
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", sample):
        raise LidcError("`sample_experiment` may have only letters, digits, '.', '_' and '-'")
    for name, param in offer.params.items():
        if not param.optional and param.default is None and (param.accession or param.type not in FILE_TYPES):
            return with_params(request, [(name, sample)])
    raise LidcError(f"{offer} takes no `sample_experiment`")
