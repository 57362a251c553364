"""The connection to a site's NFD, and the prefixes that we keep registered there."""

import asyncio
import logging
from collections.abc import Callable
from urllib.parse import quote

from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import Changes
from lidc_agent.net.face import Face
from lidc_agent.net.management import Commander
from lidc_agent.net.name import Name, generic
from lidc_agent.net.sockets import dial_plain
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.data import DATA
from lidc_agent.protocol.request import COMPUTE, STATUS

log = logging.getLogger(__name__)

REVIEW_EVERY_S = 1.0
# NFD tries only the cheapest route, and any agent can pass on a signed request, but not a guest's.
WITHOUT_GUEST_COST = 1


def prefixes(node: Node) -> set[Name]:
    """A cluster that is leaving takes no new job, and still answers for those that it has."""
    if node.has_left:
        return set()
    keys = (certificate.name[:-2] for certificate in node.credential.identity.chain[1:])
    names = {node.me.prefix, STATUS, DATA + generic(node.me.org.name), *keys}
    labels = {label for app in node.profile.apps for label in (app.name, str(app))}
    offered = {COMPUTE, *(COMPUTE + generic(f"app={quote(label, safe='@')}") for label in labels)}
    return names if node.profile.leaving else names | offered


async def stay_attached(node: Node, address: str, attach: Callable[[Face], None], has_guest: bool) -> None:
    """NFD forgets a face's prefixes when that closes, and all when it restarts."""
    commander, problem = Commander(node.endpoint, node.credential, node.host), ""
    face, held, closed = None, set[Name](), Changes()
    while True:
        try:
            if face is None or face.closed:
                attach(face := await dial_plain(address))
                face.on_close.append(lambda _: closed.notify())
                held, problem = set(), problem or "new"
            # Our own name first, in case NFD refuses the rest.
            for prefix in sorted(held ^ prefixes(node), key=lambda name: (name != node.me.prefix, name)):
                cost = WITHOUT_GUEST_COST * (prefix == COMPUTE and not has_guest)
                await commander.command(face, "unregister" if prefix in held else "register", prefix, cost)
                held ^= {prefix}
            if problem:
                log.info("attached to NFD at %s", address)
            problem = ""
        except LidcError as error:
            if str(error) != problem:
                log.warning("cannot attach to NFD, and will keep trying: %s", problem := str(error))
        await closed.next(None, REVIEW_EVERY_S)
        await asyncio.sleep(0.1)
