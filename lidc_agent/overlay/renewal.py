"""Certificates renew themselves at half their life: by this agent's issuer, or else by another of its org's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.overlay.view import View
from lidc_agent.protocol.admin import RENEW, RENEW_FOR, Certified
from lidc_agent.protocol.identity import Chain, Principal, Role
from lidc_agent.rpc.callee import Asked, Callee
from lidc_agent.trust.chain import Identity, format_time, verify_chain
from lidc_agent.trust.invitations import Invitations
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.keystore import Keystore

log = logging.getLogger(__name__)

LOOK_EVERY_S = 600.0
_OWN: tuple[Role, ...] = ("agent", "user")


class Renewal:
    def __init__(
        self, keystore: Keystore, view: View, invitations: Invitations, audit: Audit, host: Host
    ) -> None:
        self._keystore = keystore
        self._view = view
        self._invitations = invitations
        self._audit = audit
        self._host = host

    def serve(self, callee: Callee, ask: Callable[[Principal, Certified], Awaitable[Certified]]) -> None:
        self._ask = ask
        callee.serve(RENEW, self._user_asked)
        callee.serve(RENEW_FOR, self._agent_asked)

    @property
    def issuer(self) -> Identity | None:
        """Ours, if it still counts."""
        if not self._keystore.has("issuer"):
            return None
        issuer = self._keystore.identity("issuer")
        return (
            None if self._view.revocations.against(issuer) or issuer.not_after < self._host.now() else issuer
        )

    def renew_here(self) -> None:
        """A cluster with an issuer of its own also moves under that, so that revoking its inviter spares it."""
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
                held = self._keystore.take_renewal(role, self._issue(held))
            self._invitations.remember(held)

    async def keep_renewing(self, renewed: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S / 60)
            try:
                self.renew_here()
                for role in filter(self._keystore.has, _OWN):
                    if (held := self._keystore.identity(role)).is_due(self._host.now()):
                        self._invitations.remember(
                            self._keystore.take_renewal(role, await self._renewed(held))
                        )
            except (LidcError, OSError) as error:
                log.warning("a certificate could not be renewed: %s", error)
            renewed()
            await asyncio.sleep(LOOK_EVERY_S)

    def _issue(self, held: Identity) -> Chain:
        certs = self._keystore.renew(held, self._host.now())
        renewed = Identity.claimed(certs)
        self._invitations.remember(renewed)
        self._audit.record("renewed", held.principal, f"until {format_time(renewed.not_after)}")
        return certs

    async def _renewed(self, held: Identity) -> Chain:
        if self.issuer:
            return self._issue(held)
        for peer, cluster in list(self._view.clusters.items()):
            if peer.org == self._view.org and cluster.usable and cluster.profile.issuer:
                with suppress(LidcError):
                    return (await self._ask(peer, Certified(held.certs))).certs
        raise LidcError(f"none of {self._view.org.name}'s agents that have an issuing key answers")

    async def _user_asked(self, asked: Asked[Certified]) -> Certified:
        held = self._due(asked.body.certs)
        if held.principal != asked.by:
            raise Untrusted("a user can renew only their own certificate")
        if held.chain[0].enrolled and asked.face.account != held.principal.name:
            raise Untrusted(f"{held.principal} was enrolled on a login node, and is renewed only there")
        return Certified(await self._renewed(held))

    async def _agent_asked(self, asked: Asked[Certified]) -> Certified:
        held = self._due(asked.body.certs)
        if not self.issuer or not (held.principal == asked.by or held.principal.role == "user"):
            raise LidcError(f"the certificate of {held.principal} cannot be renewed here")
        return Certified(self._issue(held))

    def _due(self, certs: Chain) -> Identity:
        held = self._view.keyring.member(certs, self._host.now())
        if held.principal.org != self._view.org or not held.is_due(self._host.now()):
            raise LidcError(f"the certificate of {held.principal} is not ours to renew now")
        return held
