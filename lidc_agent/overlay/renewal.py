"""Renews certificates at half their life, with this agent's issuing key or else through another agent of its org."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol.admin import RENEW, RENEW_FOR, Certified
from lidc_agent.protocol.identity import Chain, Role
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import Identity, format_time, verify_chain
from lidc_agent.trust.invitations import Invitations
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.keystore import Keystore

log = logging.getLogger(__name__)

LOOK_EVERY_S = 600.0
_OWN: tuple[Role, ...] = ("agent", "user")


class Renewal:
    """The part that needs no network, and so can run before the agent signs anything."""

    def __init__(
        self, keystore: Keystore, view: View, invitations: Invitations, audit: Audit, host: Host
    ) -> None:
        self._keystore = keystore
        self._view = view
        self._invitations = invitations
        self._audit = audit
        self._host = host

    @property
    def issuer(self) -> Identity | None:
        """Our issuing certificate, unless it has expired or been revoked."""
        if not self._keystore.has("issuer"):
            return None
        issuer = self._keystore.identity("issuer")
        return (
            None if self._view.revocations.against(issuer) or issuer.not_after < self._host.now() else issuer
        )

    def renew_here(self) -> None:
        """Renew what is due. Also move certificates under our own issuer, so that they outlive our inviter's."""
        for role in filter(self._keystore.has, _OWN):
            held = self._keystore.identity(role)
            # A pod's keys come from its Secret at each start, with the certificates of their first day.
            if (kept := self._invitations.issued(held.key_name)) and verify_chain(
                kept
            ).not_after > held.not_after:
                held = self._keystore.take_renewal(role, kept)
            issuer = self.issuer
            moves = issuer and held.chain[1].key.der != issuer.key.der
            if (
                issuer
                and (moves or held.is_due(self._host.now()))
                and not self._view.revocations.against(held)
            ):
                held = self._keystore.take_renewal(role, self.issue(held))
            self._invitations.remember(held)

    async def renew_due(self, renew: Callable[[Identity], Awaitable[Chain]]) -> None:
        self.renew_here()
        for role in filter(self._keystore.has, _OWN):
            if (held := self._keystore.identity(role)).is_due(self._host.now()):
                self._invitations.remember(self._keystore.take_renewal(role, await renew(held)))

    def issue(self, held: Identity) -> Chain:
        certs = self._keystore.renew(held, self._host.now())
        renewed = Identity.claimed(certs)
        self._invitations.remember(renewed)
        self._audit.record("renewed", held.principal, f"until {format_time(renewed.not_after)}")
        return certs

    def check_due(self, certs: Chain) -> Identity:
        held = self._view.keyring.member(certs, self._host.now())
        if held.principal.org != self._view.org or not held.is_due(self._host.now()):
            raise LidcError(
                f"the certificate of {held.principal} belongs to another org, or is not due for renewal"
            )
        return held


class RenewalService:
    """Keeps our own certificates renewed, and renews those of our org's users and agents when they ask."""

    def __init__(self, renewal: Renewal, rpc: Rpc, view: View) -> None:
        self._renewal = renewal
        self._rpc = rpc
        self._view = view
        rpc.serve(RENEW, self._user_asked)
        rpc.serve(RENEW_FOR, self._agent_asked)

    async def run(self, renewed: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S / 60)
            try:
                await self._renewal.renew_due(self._renewed)
            except (LidcError, OSError) as error:
                log.warning("a certificate could not be renewed: %s", error)
            renewed()
            await asyncio.sleep(LOOK_EVERY_S)

    async def _renewed(self, held: Identity) -> Chain:
        if self._renewal.issuer:
            return self._renewal.issue(held)
        for peer, cluster in list(self._view.clusters.items()):
            if peer.org == self._view.org and cluster.usable and cluster.profile.issuer:
                with suppress(LidcError):
                    return (await self._rpc.call(peer, RENEW_FOR, Certified(held.certs))).certs
        raise LidcError(f"no agent of {self._view.org.name} with an issuing key answers")

    async def _user_asked(self, asked: Asked[Certified]) -> Certified:
        held = self._renewal.check_due(asked.body.certs)
        if held.principal != asked.by:
            raise Untrusted("a user can renew only their own certificate")
        if held.chain[0].enrolled and asked.face.account != held.principal.name:
            raise Untrusted(f"{held.principal} was enrolled on a login node, and is renewed only there")
        return Certified(await self._renewed(held))

    async def _agent_asked(self, asked: Asked[Certified]) -> Certified:
        held = self._renewal.check_due(asked.body.certs)
        if not self._renewal.issuer or not (held.principal == asked.by or held.principal.role == "user"):
            raise LidcError(f"the certificate of {held.principal} cannot be renewed here")
        return Certified(self._renewal.issue(held))
