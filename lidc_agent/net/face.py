"""A face: one end of something that carries packets to and from a forwarder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import Protocol

from lidc_agent.net.fair_queue import FairQueue
from lidc_agent.net.packet import MAX_PACKET_BYTES, MAX_WIDE_PACKET_BYTES, Packet


class Scope(IntEnum):
    """How far a face's Interests may go."""

    STRANGER = 0  # Not proven yet: only the handshake, under /localhop.
    OPEN = 1  # NFD or any NDN program, which proves nothing: to us and to local programs, and no further.
    PEER = 2  # Another agent: to us, and on to our direct links.
    USER = 3  # A user's program, over TLS: also by way of relays.
    LOCAL = 4  # A program on the Unix socket.
    SELF = 5


class Face(ABC):
    scope = Scope.STRANGER
    # It may carry Data beyond the standard size, which is only ever sent in answer to an Interest for as much.
    wide = False
    # It leads to other NDN software, with caches and routes of its own.
    foreign = False
    # It leads to an NFD on another machine, which ignores names under /localhost.
    is_remote_nfd = False
    # The key that the other end proved in the TLS handshake, as DER, on faces that we dialled.
    tls_key: bytes | None = None
    # On a login node's socket: who the kernel says has connected, and that account's name once it is let in.
    uid: int | None = None
    account: str | None = None

    def __init__(self) -> None:
        self.closed = False
        self.used_at = 0.0
        # Whose limits it counts against: where a stranger connects from, and then who it has proven to be.
        self.party: Hashable = self
        # A forwarder's faces share one.
        self.fair_queue = FairQueue()
        self.on_packet: Callable[[Face, Packet, bytes], None] = lambda *_: None
        self.on_close: list[Callable[[Face], None]] = []

    def attach(self, receive: Callable[["Face", Packet, bytes], None], fair_queue: FairQueue) -> None:
        """Deliver packets to a forwarder from now on. A face exists first, since the network creates it."""
        self.on_packet = receive
        self.fair_queue = fair_queue

    @abstractmethod
    def send(self, packet: Packet, token: bytes = b"") -> None: ...

    @property
    def congested(self) -> bool:
        return False

    @property
    def most_bytes(self) -> int:
        return MAX_WIDE_PACKET_BYTES if self.wide else MAX_PACKET_BYTES

    async def drained(self) -> None:
        """Wait until little is left to be sent."""
        return

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for callback in self.on_close:
                callback(self)


class Network(Protocol):
    """How a process reaches others: TLS over TCP, or the simulator's links."""

    async def dial(self, address: str) -> Face:
        """Raises Unreachable. The face delivers nothing until the caller next awaits."""

    async def listen(self, address: str, accept: Callable[[Face], None]) -> Callable[[], None]:
        """Return the function that stops listening."""
