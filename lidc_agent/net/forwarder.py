"""The NDN forwarder: Interests follow the FIB, and Data and Nacks follow the PIT back.

- An Interest goes to one next hop at a time, and on to the next when that one Nacks or closes.
- Data is taken only from the face that the Interest was sent to.
- Data that is too large for the face that asked becomes a Nack, so that the reader asks for less without waiting.
- A forwarding hint routes an Interest until it reaches the forwarder that the hint names.
- Each face and each party has a quota of pending Interests; past it, or while it is not reading, it is Nacked.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain

from cachetools import FIFOCache
from msgspec.structs import replace

from lidc_agent.host.clock import Host
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.fair_queue import FairQueue
from lidc_agent.net.fib import Fib
from lidc_agent.net.name import Name, generic
from lidc_agent.net.packet import Data, Interest, Nack, Packet, Reason

LOCALHOP = generic("localhop")
_UNFORWARDED = (*LOCALHOP, *generic("localhost"))
MAX_LIFETIME_S = 30.0
MAX_PENDING = 65536
MAX_PENDING_PER_FACE = {
    Scope.STRANGER: 4,
    Scope.OPEN: 2048,
    Scope.PEER: 2048,
    Scope.USER: 1024,
    Scope.LOCAL: 1024,
}
MAX_PENDING_PER_PARTY = 4096
# Once the PIT holds this many Interests, only parties that have few pending may add more.
CROWDED, FEW_PENDING = 16384, 16
# Half of what the next agent accepts from our link, so that one party's relayed Interests cannot crowd out our own.
MAX_RELAYED_PER_PARTY = 1024
REMEMBERED_NONCES = 16384
# Only an Interest of our own leaves with this many hops, so the next agent can tell it from one that we relay.
FIRST_HAND_HOPS = 7
FOREIGN_HOPS = 64


@dataclass(slots=True)
class _Pending:
    interest: Interest
    source: Face
    asked: dict[Face, tuple[Interest, bytes, Hashable]] = field(default_factory=dict)
    tried: list[Face] = field(default_factory=list)
    expiry: asyncio.TimerHandle | None = None


class Forwarder:
    def __init__(self, host: Host, region: Name = ()) -> None:
        self.fib = Fib()
        self.faces: dict[Face, None] = {}
        self._host = host
        self._region = region
        self._loop = asyncio.get_running_loop()
        self._pit: dict[tuple[Name, bool], _Pending] = {}
        self._pending_from: Counter[Face] = Counter()
        self._pending_of: Counter[Hashable] = Counter()
        self._fair_queue = FairQueue()
        self._nonces: FIFOCache[int, None] = FIFOCache(REMEMBERED_NONCES)

    def attach(self, face: Face) -> None:
        self.faces[face] = None
        face.used_at = self._loop.time()
        face.attach(self._receive, self._fair_queue)
        face.on_close.append(self._detach)

    def close(self) -> None:
        for face in list(self.faces):
            face.close()

    def source_of(self, interest: Interest) -> Face | None:
        pending = self._pit.get((interest.name, interest.can_be_prefix))
        return pending.source if pending else None

    def express(self, face: Face, interest: Interest, via: Face | None = None, token: bytes = b"") -> None:
        """Take an Interest from `face`. Our own may name the face to leave by."""
        if not interest.nonce:
            interest = interest.with_nonce(self._host.random.randbytes(4))
        key = interest.name, interest.can_be_prefix
        pending = self._pit.get(key)
        if reason := self._refusal(face, interest):
            face.send(Nack(interest, reason), token)
            return
        # A later Interest never changes the route, or its hint could draw others' Interests to its sender.
        waiting = (
            pending is not None
            and face.scope != Scope.SELF
            and (
                face not in pending.asked
                or (face is not pending.source and interest.hint != pending.interest.hint)
            )
        )
        if pending is None:
            pending = self._pit[key] = _Pending(interest, face)
        if face in pending.asked:
            self._uncount(face, pending.asked[face][2])
        self._pending_from[face] += 1
        self._pending_of[face.party] += 1
        pending.asked[face] = interest, token, face.party
        expires = self._loop.time() + min(interest.lifetime_ms / 1000, MAX_LIFETIME_S)
        if pending.expiry is None or pending.expiry.when() < expires:
            if pending.expiry:
                pending.expiry.cancel()
            pending.expiry = self._loop.call_at(expires, self._expire, pending)
        if waiting and not via:
            return  # Another face asked first, and one answer serves both.
        pending.interest, pending.source, pending.tried = interest, face, []
        if via is None:
            self._forward(pending, Reason.NO_ROUTE)
        elif via.closed:
            self._nack(pending, Reason.NO_ROUTE)
        else:
            self._send(pending, via)

    def _refusal(self, face: Face, interest: Interest) -> Reason | None:
        if face.scope == Scope.STRANGER and (interest.hint or interest.name[:1] != LOCALHOP):
            return Reason.NO_ROUTE
        if interest.hop_limit == 0:
            return Reason.NO_ROUTE
        crowded = len(self._pit) >= CROWDED and face.scope < Scope.LOCAL
        if face.scope != Scope.SELF and (
            face.congested
            or self._pending_from[face] >= MAX_PENDING_PER_FACE[face.scope]
            or self._pending_of[face.party] >= (FEW_PENDING if crowded else MAX_PENDING_PER_PARTY)
            or len(self._pit) >= MAX_PENDING
        ):
            return Reason.CONGESTION
        mark = hash((interest.name, interest.nonce))
        if mark in self._nonces:
            return Reason.DUPLICATE
        self._nonces[mark] = None
        return None

    def _receive(self, face: Face, packet: Packet, token: bytes) -> None:
        face.used_at = self._loop.time()
        if isinstance(packet, Interest):
            self.express(face, packet, token=token)
        elif isinstance(packet, Data):
            self._satisfy(face, packet)
        else:
            pending = self._pit.get((packet.interest.name, packet.interest.can_be_prefix))
            if pending and pending.tried[-1:] == [face] and packet.interest.nonce == pending.interest.nonce:
                self.fib.demote(self._routing_name(pending.interest), face)
                # Two links to one agent bring it the Interest twice.
                repeated = packet.reason == Reason.DUPLICATE and len(pending.tried) > 1
                self._forward(pending, Reason.NO_ROUTE if repeated else packet.reason)

    def _satisfy(self, face: Face, data: Data) -> None:
        prefixes = ((data.name[:end], True) for end in range(len(data.name), 0, -1))
        claimed = False
        for key in chain([(data.name, False)], prefixes):
            if claimed and len(key[0]) < len(data.name):
                return  # Or an Interest for a short prefix would overhear the answers to others.
            pending = self._pit.get(key)
            if pending and face in pending.tried:
                claimed = True
                self._finish(pending)
                for downstream, (interest, token, _) in pending.asked.items():
                    fits = len(data.wire) <= downstream.most_bytes
                    downstream.send(data if fits else Nack(interest, Reason.NO_ROUTE), token)

    def _routing_name(self, interest: Interest) -> Name:
        hint = interest.hint
        arrived = self._region and hint[: len(self._region)] == self._region
        return hint if hint and not arrived else interest.name

    def _forward(self, pending: _Pending, reason: int) -> None:
        interest, source = pending.interest, pending.source
        stays = interest.name[0] in _UNFORWARDED or interest.hop_limit == 1
        greedy = source.scope < Scope.LOCAL and self._pending_of[source.party] > MAX_RELAYED_PER_PARTY
        for hop in self.fib.lookup(self._routing_name(interest)):
            if hop.face in pending.tried or (hop.face is source and source.scope != Scope.SELF):
                continue
            if (stays and hop.face.scope != Scope.SELF) or (hop.relayed and source.scope <= Scope.PEER):
                continue
            if source.scope == Scope.OPEN and hop.face.scope == Scope.PEER:
                continue
            if hop.face.congested or (greedy and hop.face.scope != Scope.SELF):
                reason = Reason.CONGESTION
                continue
            self._send(pending, hop.face)
            return
        self._nack(pending, reason)

    def _send(self, pending: _Pending, face: Face) -> None:
        pending.tried.append(face)
        interest = pending.interest
        if face.scope != Scope.SELF:
            most = FIRST_HAND_HOPS if pending.source.scope == Scope.SELF else FIRST_HAND_HOPS - 1
            hops = min(most, interest.hop_limit - 1) if interest.hop_limit else most
            # Our hops are counted in agents, and an NDN network may have many routers between two.
            far = face.foreign and face.scope == Scope.PEER
            interest = replace(interest, hop_limit=FOREIGN_HOPS if far else max(1, hops))
        face.send(interest)

    def _nack(self, pending: _Pending, reason: int) -> None:
        self._finish(pending)
        for downstream, (interest, token, _) in pending.asked.items():
            downstream.send(Nack(interest, reason), token)

    def _expire(self, pending: _Pending) -> None:
        """A relay that loses an Interest of ours is tried last from now on, even if it forwards our probes."""
        self._finish(pending)
        if pending.source.scope == Scope.SELF and pending.tried:
            self.fib.demote(self._routing_name(pending.interest), pending.tried[-1])

    def _finish(self, pending: _Pending) -> None:
        del self._pit[pending.interest.name, pending.interest.can_be_prefix]
        if pending.expiry:
            pending.expiry.cancel()
        for face, (_, _, party) in pending.asked.items():
            self._uncount(face, party)

    def _uncount(self, face: Face, party: Hashable) -> None:
        self._pending_from[face] -= 1
        if not self._pending_from[face]:
            del self._pending_from[face]
        self._pending_of[party] -= 1
        if not self._pending_of[party]:
            del self._pending_of[party]

    def _detach(self, face: Face) -> None:
        del self.faces[face]
        self.fib.remove_face(face)
        for key, pending in list(self._pit.items()):
            if pending.tried[-1:] == [face] and self._pit.get(key) is pending:
                self._forward(pending, Reason.NO_ROUTE)
