"""Listens for other NDN software, and routes its requests: to a guest's gateway, or on to the job's own home."""

from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from functools import partial
from ipaddress import ip_address

from lidc_agent.folder.layout import Folder
from lidc_agent.folder.ndn import prefix_of
from lidc_agent.host.tasks import Tasks
from lidc_agent.interop.attachment import NfdAttachment
from lidc_agent.interop.guests import Guests, is_guest_request
from lidc_agent.interop.registry import Registry
from lidc_agent.net.address import plain_address
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.fair_queue import oldest_of_the_largest
from lidc_agent.net.name import text_of
from lidc_agent.net.packet import Data, Interest
from lidc_agent.net.sockets import listen_plain
from lidc_agent.net.stream import StreamFace
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import Envelope
from lidc_agent.protocol.codec import Malformed, Model, decode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.request import COMPUTE, STATUS, home_tag

MAX_PROGRAMS = 256


class _Homed(Model, frozen=True):
    """Only the `home` field of a request. That home validates the rest."""

    home: str = ""


class Interop:
    def __init__(
        self, endpoint: Endpoint, rpc: Rpc, view: View, guests: Guests, nfd: NfdAttachment, folder: Folder
    ) -> None:
        self._endpoint = endpoint
        self._rpc = rpc
        self._view = view
        self._guests = guests
        self._nfd = nfd
        self._folder = folder
        self._addresses: dict[Face, str] = {}
        self._programs: dict[Face, str] = {}

    async def start(self, running: AsyncExitStack) -> None:
        options, file = self._folder.settings.ndn, self._folder.settings_file
        Registry(self._endpoint, list(map(prefix_of, options.register)), self._is_local)
        self._rpc.serve_stock_clients(self._route)
        self._guests.open(running)
        for index, address in enumerate(map(plain_address, options.listen)):
            with file.at("ndn", "listen", index):
                running.callback(await listen_plain(address, partial(self._accept, address)))
        if options.nfd is not None:
            tasks = Tasks()
            running.push_async_callback(tasks.close)
            address = plain_address(options.nfd)
            tasks.start(
                self._nfd.run(address, partial(self._attach, address), self._guests.are_taken_at(address))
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
        self._endpoint.forwarder.attach(face)

    def _is_local(self, face: Face) -> bool:
        host = self._programs.get(face)
        return face.scope == Scope.LOCAL or (host is not None and (not host or ip_address(host).is_loopback))

    def _route(self, interest: Interest, face: Face) -> Awaitable[Data | None] | None:
        if face.scope in (Scope.OPEN, Scope.LOCAL) and is_guest_request(interest):
            return self._guests.answer(interest, self._addresses.get(face, ""))
        if face.scope == Scope.OPEN and not interest.hint and (home := self._home_of(interest)):
            return self._rpc.pass_on(interest, home)
        return None

    def _home_of(self, interest: Interest) -> Principal | None:
        """Many agents register the same prefixes, so NFD may bring us a request for another home."""
        name, view = interest.name, self._view
        with suppress(Malformed):
            parameters = interest.parameters or b"\x80"
            if decode(parameters, Envelope).sealed is not None or interest.signature is None:
                return None
            if name[: len(COMPUTE)] == COMPUTE:
                uid = decode(parameters, _Homed).home
                homes = (peer for peer in view.clusters if peer.uid == uid)
            else:
                tag = text_of(name[len(STATUS)]).partition("-")[0] if name[: len(STATUS)] == STATUS else None
                # Look only in the signer's org, since another org could give its cluster a name with the same tag.
                key = interest.signature.key_locator
                homes = (
                    p
                    for p in view.clusters
                    if key[: len(p.org.prefix)] == p.org.prefix and home_tag(p) == tag
                )
            return next((peer for peer in homes if peer != view.me and view.is_usable(peer)), None)
        return None
