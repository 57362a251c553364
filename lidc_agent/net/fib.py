"""The forwarding table: which faces lead to a name prefix."""

from dataclasses import dataclass

from lidc_agent.net.face import Face
from lidc_agent.net.name import Name


@dataclass(frozen=True)
class Hop:
    face: Face
    # The face leads to a relay, not to the producer. A relay never passes on to another relay.
    relayed: bool


class Fib:
    def __init__(self) -> None:
        self._hops: dict[Name, list[Hop]] = {}
        self._prefixes: dict[Face, set[Name]] = {}

    def add(self, prefix: Name, face: Face, relayed: bool = False) -> None:
        """Direct hops come before relays, and the newest first among each."""
        if face.closed:
            return
        self.remove(prefix, face)
        hops = self._hops.setdefault(prefix, [])
        hops.insert(0, Hop(face, relayed))
        hops.sort(key=lambda hop: hop.relayed)
        self._prefixes.setdefault(face, set()).add(prefix)

    def remove(self, prefix: Name, face: Face) -> None:
        self._prefixes.get(face, set()).discard(prefix)
        if hops := [hop for hop in self._hops.pop(prefix, []) if hop.face is not face]:
            self._hops[prefix] = hops

    def remove_face(self, face: Face) -> None:
        for prefix in self._prefixes.pop(face, ()):
            self.remove(prefix, face)

    def lookup(self, name: Name) -> list[Hop]:
        """The hops of the longest matching prefix."""
        for length in range(len(name), -1, -1):
            if hops := self._hops.get(name[:length]):
                return hops
        return []

    def demote(self, name: Name, face: Face) -> None:
        """Try this face last from now on."""
        self.lookup(name).sort(key=lambda hop: (hop.relayed, hop.face is face))
