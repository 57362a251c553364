"""The faces that other NDN software comes by, and where its requests go."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from ipaddress import ip_address

from lidc_agent.client.session import Session, over_socket
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.ndn import Guest, prefix_of
from lidc_agent.host.tasks import Tasks
from lidc_agent.interop.attachment import stay_attached
from lidc_agent.interop.guests import Reception, is_papers
from lidc_agent.interop.registry import Registry
from lidc_agent.matching.rules import expression
from lidc_agent.net.address import plain_address
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.fair_queue import oldest_of_the_largest
from lidc_agent.net.name import text_of
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.net.sockets import listen_plain
from lidc_agent.net.stream import StreamFace
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.calls import Envelope
from lidc_agent.protocol.codec import Malformed, Model, decode
from lidc_agent.protocol.identity import GUEST, Principal
from lidc_agent.protocol.request import COMPUTE, STATUS, home_tag
from lidc_agent.trust.chain import Credential

MAX_PROGRAMS = 256
_NO_GUESTS = b"this agent takes no guests here; its admin can add one under [ndn] in lidc.toml"


class _Homed(Model, frozen=True):
    """Whatever else is wrong with a request, its home can say."""

    home: str = ""


class Interop:
    def __init__(self, node: Node, folder: Folder, unfinished: Callable[[Principal], int]) -> None:
        self._node = node
        self._folder = folder
        self._unfinished = unfinished
        self._addresses: dict[Face, str] = {}
        self._programs: dict[Face, str] = {}
        self._receptions: dict[str, Reception] = {}

    async def start(self, running: AsyncExitStack) -> None:
        node, options, file = self._node, self._folder.settings.ndn, self._folder.settings_file
        Registry(node.endpoint, list(map(prefix_of, options.register)), self._is_local)
        node.callee.divert = self._divert
        for index, guest in enumerate(options.guests):
            with file.at("ndn", "guests", index):
                self._receptions[plain_address(guest.at)] = reception = self._reception(guest)
            running.push_async_callback(reception.session.close)
        for index, address in enumerate(map(plain_address, options.listen)):
            with file.at("ndn", "listen", index):
                running.callback(await listen_plain(address, partial(self._accept, address)))
        if options.nfd is not None:
            node.listener.serve_through_nfd()
            running.push_async_callback((tasks := Tasks()).close)
            address = plain_address(options.nfd)
            tasks.start(
                stay_attached(node, address, partial(self._attach, address), address in self._receptions)
            )

    def _reception(self, guest: Guest) -> Reception:
        node, keystore, name = self._node, self._folder.keystore, GUEST + guest.name
        if any(
            issued.principal == Principal(node.me.org, "user", name)
            for issued in node.invitations.all_issued()
        ):
            raise LidcError(
                f"{name} is a real user, whose results a guest could then read; choose another name"
            )
        expression(guest.require or "true", "require")

        def certify() -> Credential:
            # From the start of our own certificate, so that a revocation of the guest outlasts a restart.
            return keystore.acting_as(name, node.host.now(), node.credential.identity.chain[0].not_before)

        return Reception(
            guest, Session(certify(), over_socket(self._folder), node.host), certify, self._unfinished
        )

    def _accept(self, address: str, face: StreamFace) -> None:
        if len(self._programs) >= MAX_PROGRAMS:
            oldest_of_the_largest({program: program.party for program in self._programs}).close()
        self._programs[face] = face.peer_host()
        face.on_close.append(self._programs.__delitem__)
        self._attach(address, face)

    def _attach(self, address: str, face: Face) -> None:
        self._addresses[face] = address
        face.on_close.append(self._addresses.__delitem__)
        self._node.endpoint.forwarder.attach(face)

    def _is_local(self, face: Face) -> bool:
        host = self._programs.get(face)
        return face.scope == Scope.LOCAL or (host is not None and (not host or ip_address(host).is_loopback))

    def _divert(self, interest: Interest, face: Face) -> Awaitable[Data | None] | None:
        if face.scope in (Scope.OPEN, Scope.LOCAL) and is_papers(interest):
            return self._receive_guest(interest, self._receptions.get(self._addresses.get(face, "")))
        if face.scope == Scope.OPEN and not interest.hint and (home := self._home_of(interest)):
            return self._pass_on(interest, home)
        return None

    async def _receive_guest(self, interest: Interest, reception: Reception | None) -> Data:
        content = await reception.answer(interest) if reception else _NO_GUESTS
        return make_data(interest.name, content, self._node.credential)

    def _home_of(self, interest: Interest) -> Principal | None:
        """Many agents register the same prefixes, so NFD may bring us a request for another home."""
        name, view = interest.name, self._node.view
        with suppress(Malformed):
            parameters = interest.parameters or b"\x80"
            if decode(parameters, Envelope).sealed is not None or interest.signature is None:
                return None
            if name[: len(COMPUTE)] == COMPUTE:
                uid = decode(parameters, _Homed).home
                homes = (peer for peer in view.clusters if peer.uid == uid)
            else:
                tag = text_of(name[len(STATUS)]).partition("-")[0] if name[: len(STATUS)] == STATUS else None
                # Of the signer's org, since another could give its cluster a name with the same tag.
                key = interest.signature.key_locator
                homes = (
                    p
                    for p in view.clusters
                    if key[: len(p.org.prefix)] == p.org.prefix and home_tag(p) == tag
                )
            return next((peer for peer in homes if peer != view.me and view.is_usable(peer)), None)
        return None

    async def _pass_on(self, interest: Interest, home: Principal) -> Data | None:
        await self._node.rpc.reach(home)
        return await self._node.callee.pass_on(interest, home)
