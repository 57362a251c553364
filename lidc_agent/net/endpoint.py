"""This process's own face on its forwarder: express Interests and serve prefixes."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from lidc_agent.errors import Unreachable
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import Tasks
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.forwarder import Forwarder
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, Interest, Nack, Packet, Reason

# A handler gets the Interest and the face that it came by. Returning None sends a Nack.
Handler = Callable[[Interest, Face], Coroutine[Any, Any, Data | None]]

_NACKS: dict[int, str] = {Reason.CONGESTION: "it is overloaded", Reason.DUPLICATE: "the request looped"}


class Nacked(Unreachable):
    def __init__(self, reason: int) -> None:
        super().__init__(_NACKS.get(reason, "there is no route to it"))
        self.reason = reason


class _InnerFace(Face):
    scope, wide = Scope.SELF, True

    def __init__(self, deliver: Callable[[Face, Packet], None]) -> None:
        super().__init__()
        self._deliver = deliver

    def send(self, packet: Packet, token: bytes = b"") -> None:
        if not self.closed:
            self._deliver(self, packet)


class Endpoint:
    def __init__(self, host: Host, region: Name = ()) -> None:
        self.forwarder = Forwarder(host, region)
        self._host = host
        self._tasks = Tasks()
        self._waiting: dict[Name, list[asyncio.Future[Data | Nack]]] = {}
        self._consumer = _InnerFace(self._answered)
        self.forwarder.attach(self._consumer)

    def serve(self, prefix: Name, handler: Handler) -> None:
        def deliver(face: Face, packet: Packet) -> None:
            if isinstance(packet, Interest) and (source := self.forwarder.source_of(packet)):
                # A retransmission of what is being answered needs no answer of its own.
                self._tasks.start(self._produce(face, handler, packet, source), packet.name)

        face = _InnerFace(deliver)
        self.forwarder.attach(face)
        self.forwarder.fib.add(prefix, face)

    async def express(self, interest: Interest, via: Face | None = None) -> Data:
        """Raises Unreachable on a Nack or at the end of the lifetime."""
        answer: asyncio.Future[Data | Nack] = asyncio.get_running_loop().create_future()
        via = None if via is self._consumer else via
        waiting = self._waiting.setdefault(interest.name, [])
        waiting.append(answer)
        try:
            async with asyncio.timeout(interest.lifetime_ms / 1000):
                self.forwarder.express(
                    self._consumer, interest.with_nonce(self._host.random.randbytes(4)), via
                )
                packet = await answer
        except TimeoutError:
            raise Unreachable("it did not answer in time") from None
        finally:
            waiting.remove(answer)
            if not waiting:
                del self._waiting[interest.name]
        if isinstance(packet, Nack):
            raise Nacked(packet.reason)
        return packet

    async def close(self) -> None:
        self.forwarder.close()
        await self._tasks.close()

    def _answered(self, face: Face, packet: Packet) -> None:
        if not isinstance(packet, Interest):
            name = packet.name if isinstance(packet, Data) else packet.interest.name
            while name and name not in self._waiting:  # It was asked for by a prefix.
                name = name[:-1]
            for answer in self._waiting.get(name, ()):
                if not answer.done():
                    answer.set_result(packet)

    async def _produce(self, face: Face, handler: Handler, interest: Interest, source: Face) -> None:
        data = None
        try:
            data = await handler(interest, source)
        finally:
            face.on_packet(face, data or Nack(interest, Reason.NO_ROUTE), b"")
