"""Acts on a revocation, a retirement or a block: closes the links that it affects, and tells the rest of the agent."""

from collections.abc import Iterable

from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.listener import Listener
from lidc_agent.overlay.prober import Prober
from lidc_agent.overlay.records import Record
from lidc_agent.overlay.view import View
from lidc_agent.protocol.gossip import Revocation, Rotation, Succession


class TrustUpdates:
    def __init__(self, view: View, gossip: Gossip, links: Links, prober: Prober, listener: Listener) -> None:
        self._view = view
        self._links = links
        self._prober = prober
        self._listener = listener
        self._tasks = Tasks()
        self._changed_orgs: set[str] = set()
        gossip.learnt.connect(self._learnt)

    async def close(self) -> None:
        await self._tasks.close()

    def block(self, keys: frozenset[str]) -> None:
        """Set which orgs our admin has blocked, by their keys."""
        if changed := keys ^ self._view.blocked:
            self._view.block(keys)
            self.review(changed)

    def review(self, keys: Iterable[str]) -> None:
        """Our trust in these orgs has changed. A task acts on that, once for a whole batch of records."""
        self._changed_orgs.update(keys)
        self._tasks.start(self._enforce(), "enforce")

    def _learnt(self, record: Record) -> None:
        if isinstance(record.body, Revocation | Rotation | Succession):
            self.review([record.origin.org.key])

    async def _enforce(self) -> None:
        view = self._view
        keys, self._changed_orgs = self._changed_orgs, set()
        for peer, cluster in view.clusters.items():
            if peer.org.key in keys and peer != view.me:
                if cluster.barred:
                    self._links.drop(peer)
                elif view.layout.flat:
                    self._prober.probe_soon(peer)
                view.cluster_changed.emit(cluster)
        self._listener.expel()
        view.trust_changed.emit(keys)
