"""Links in memory, with delay, bandwidth and partitions. Packets cross them as the bytes that a socket would carry."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable
from contextvars import Context, copy_context

from lidc_agent.errors import Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.net.face import Face
from lidc_agent.net.packet import Packet, unwrap, wrap
from lidc_agent.net.sockets import HANDSHAKE_S

# Bytes that a real link would add: TLS, TCP and IP for each packet, and each end's part of the handshakes.
PACKET_OVERHEAD, DIAL_OVERHEAD = 74, 1500
# Sees (sender, receiver, packet) as a relay would, and returns what is delivered in its place.
Tap = Callable[[str, str, Packet], list[Packet]]


class Wires:
    """All the links of one simulation. Machines are known by the host part of their addresses."""

    def __init__(self) -> None:
        self.rtt_ms: Callable[[str, str], float] = lambda one, other: 10.0
        self.bytes_per_s: Callable[[str, str], float] = lambda sender, receiver: math.inf
        # When each path, which all connections between two machines share, has sent what it was given.
        self.busy_until: dict[tuple[str, str], float] = {}
        self.tap: Tap = lambda sender, receiver, packet: [packet]
        # A packet that is held back for a time is overtaken by later ones.
        self.late_s: Callable[[], float] = lambda: 0.0
        self.contexts: dict[str, Context] = {}
        self.listeners: dict[str, tuple[bytes, Callable[[Face], None]]] = {}
        self.sent: Counter[str] = Counter()
        self.faces: dict[SimFace, None] = {}
        self._cut: set[tuple[str, str]] = set()
        # Machines that have lost power: nothing reaches or leaves them, not even the closing of a connection.
        self.dark: set[str] = set()

    def cut(self, one: str, other: str, one_way: bool = False) -> None:
        """Packets between the two vanish, with no word to either."""
        self._cut |= {(one, other)} if one_way else {(one, other), (other, one)}

    def heal(self) -> None:
        self._cut.clear()

    def is_cut(self, one: str, other: str) -> bool:
        return one in self.dark or other in self.dark or (one, other) in self._cut

    def connect(self, one: str, other: str) -> tuple["SimFace", "SimFace"]:
        near, far = SimFace(self, one, other), SimFace(self, other, one)
        near.other, far.other = far, near
        return near, far


class SimFace(Face):
    other: "SimFace"

    def __init__(self, wires: Wires, machine: str, remote: str) -> None:
        super().__init__()
        self.machine, self.remote = machine, remote
        # That of the process at this end.
        self.context = copy_context()
        self._wires = wires
        # None is the closing of the connection.
        self._flying: deque[bytes | None] = deque()
        wires.faces[self] = None

    def send(self, packet: Packet, token: bytes = b"") -> None:
        for passed in () if self.closed else self._wires.tap(self.machine, self.remote, packet):
            wire = wrap(passed, token)
            assert len(wire) <= self.most_bytes, f"a packet of {len(wire)} bytes"
            self._transmit(wire)

    def close(self) -> None:
        if not self.closed:
            del self._wires.faces[self]
            self._transmit(None)
            super().close()

    def _transmit(self, wire: bytes | None) -> None:
        if wire and self.machine != self.remote:
            self._wires.sent[self.machine] += len(wire) + PACKET_OVERHEAD
        if not self._wires.is_cut(self.machine, self.remote):
            later, theirs = asyncio.get_running_loop().call_later, self.other.context
            delay_s = 0 if self.machine == self.remote else self._delay_s(len(wire or b""))
            if wire and delay_s and (late_s := self._wires.late_s()):
                later(delay_s + late_s, self._deliver, wire, context=theirs)
            else:
                self._flying.append(wire)
                later(delay_s, self._arrive, context=theirs)

    def _delay_s(self, size_bytes: int) -> float:
        wires, path, queue_s = self._wires, (self.machine, self.remote), 0.0
        if (rate := wires.bytes_per_s(*path)) != math.inf:
            queue_s = max(0, wires.busy_until.get(path, 0) - monotonic()) + size_bytes / rate
            wires.busy_until[path] = monotonic() + queue_s
        return queue_s + wires.rtt_ms(*path) / 2 / 1000

    def _arrive(self) -> None:
        self._deliver(self._flying.popleft())

    def _deliver(self, wire: bytes | None) -> None:
        if wire is None:
            self.other.close()
        elif not self.other.closed and (unwrapped := unwrap(wire))[0]:
            self.other.on_packet(self.other, unwrapped[0], unwrapped[1])


class SimNetwork:
    """One machine's way onto the wires. `key` stands in for the one that TLS would prove."""

    def __init__(self, wires: Wires, machine: str, key: bytes = b"") -> None:
        self._wires = wires
        self._machine = machine
        self._key = key

    async def dial(self, address: str) -> Face:
        remote = address.rpartition(":")[0]
        if self._wires.is_cut(self._machine, remote) or self._wires.is_cut(remote, self._machine):
            await asyncio.sleep(HANDSHAKE_S)
            raise Unreachable(f"{address}: no answer")
        await asyncio.sleep(2 * self._wires.rtt_ms(self._machine, remote) / 1000)
        if address not in self._wires.listeners:
            raise Unreachable(f"{address}: connection refused")
        near, far = self._wires.connect(self._machine, remote)
        self._wires.sent.update(dict.fromkeys((self._machine, remote), DIAL_OVERHEAD))
        near.tls_key, accept = self._wires.listeners[address]
        far.context = self._wires.contexts.get(remote, far.context).copy()
        far.context.run(accept, far)
        return near

    async def listen(self, address: str, accept: Callable[[Face], None]) -> Callable[[], None]:
        self._wires.listeners[address] = self._key, accept
        self._wires.contexts[self._machine] = copy_context()

        def stop() -> None:
            del self._wires.listeners[address]

        return stop
