"""What the rest of the agent may do with gossip: announce this cluster, and pass in records that came with a call."""

from collections.abc import Sequence

from msgspec import structs

from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.store import RecordStore
from lidc_agent.overlay.view import View
from lidc_agent.protocol.gossip import Capacity, Profile


class Announcer:
    def __init__(self, gossip: Gossip, view: View, store: RecordStore) -> None:
        # Our own profile, as it was last announced.
        self.profile = Profile()
        self._gossip = gossip
        self._view = view
        self._store = store

    @property
    def has_left(self) -> bool:
        return self._gossip.left

    def announce(self, body: Profile | Capacity) -> None:
        """Tell the other agents, unless nothing has changed."""
        if isinstance(body, Profile):
            says_goodbye = self.has_left and len(self._view.clusters) > 1
            self._gossip.announce(structs.replace(body, left=says_goodbye))
            self.profile = body
        else:
            self._gossip.announce(body)

    def learn(self, wires: Sequence[bytes]) -> None:
        """Take in signed records. They are on disk when this returns."""
        if wires:
            self._gossip.learn(wires)
            self._store.flush()
