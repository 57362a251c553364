"""Keeps the agent connected to a site's NFD, with its prefixes registered there."""

import asyncio
import logging
from collections.abc import Callable
from urllib.parse import quote

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import Changes
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.management import NfdClient
from lidc_agent.net.name import Name, generic
from lidc_agent.net.sockets import dial_plain
from lidc_agent.overlay.announcer import Announcer
from lidc_agent.overlay.listener import Listener
from lidc_agent.protocol.data import DATA
from lidc_agent.protocol.request import COMPUTE, STATUS
from lidc_agent.trust.chain import Credential

log = logging.getLogger(__name__)

REVIEW_EVERY_S = 1.0
# NFD tries only the cheapest route. Any agent can forward a signed request but not a guest's, so an agent that takes
# guests must be the cheaper one.
WITHOUT_GUEST_COST = 1


class NfdAttachment:
    def __init__(
        self, endpoint: Endpoint, me: Credential, announcer: Announcer, listener: Listener, host: Host
    ) -> None:
        self._nfd = NfdClient(endpoint, me, host)
        self._me = me
        self._announcer = announcer
        self._listener = listener

    async def run(self, address: str, attach: Callable[[Face], None], has_guest: bool) -> None:
        """NFD forgets a face's prefixes when the face closes, so they are registered again on each new one."""
        self._listener.serve_through_nfd()
        face: Face | None = None
        registered: set[Name] = set()
        closed = Changes()
        problem = ""
        while True:
            try:
                if face is None or face.closed:
                    face = await dial_plain(address)
                    attach(face)
                    face.on_close.append(lambda _: closed.notify())
                    registered.clear()
                    problem = problem or "new"
                await self._update(face, registered, has_guest)
                if problem:
                    log.info("attached to NFD at %s", address)
                problem = ""
            except LidcError as error:
                if str(error) != problem:
                    problem = str(error)
                    log.warning("cannot attach to NFD, and will keep trying: %s", problem)
            await closed.next(None, REVIEW_EVERY_S)
            await asyncio.sleep(0.1)

    async def _update(self, face: Face, registered: set[Name], has_guest: bool) -> None:
        own = self._me.principal.prefix
        # Our own name goes first, in case NFD refuses the rest.
        for prefix in sorted(registered ^ self._prefixes(), key=lambda name: (name != own, name)):
            cost = WITHOUT_GUEST_COST if prefix == COMPUTE and not has_guest else 0
            await self._nfd.command(face, "unregister" if prefix in registered else "register", prefix, cost)
            registered ^= {prefix}

    def _prefixes(self) -> set[Name]:
        """A cluster that is leaving takes no new jobs, but still answers for those that it has."""
        if self._announcer.has_left:
            return set()
        me, profile = self._me.principal, self._announcer.profile
        keys = (certificate.name[:-2] for certificate in self._me.identity.chain[1:])
        names = {me.prefix, STATUS, DATA + generic(me.org.name), *keys}
        labels = {label for app in profile.apps for label in (app.name, str(app))}
        offered = {COMPUTE, *(COMPUTE + generic(f"app={quote(label, safe='@')}") for label in labels)}
        return names if profile.leaving else names | offered
