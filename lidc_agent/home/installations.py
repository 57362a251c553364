"""Asks a cluster for its installation digest of an app, which changes when its admin upgrades the program.

The result cache must know that at once, and an announcement would come too late.
"""

from dataclasses import dataclass

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.single_flight import SingleFlight
from lidc_agent.host.storage import Database
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.installations import INSTALLATION, InstallationQuery, Installed

# Long enough for two runs of the slowest setup lines that a cluster allows.
PATIENCE_S = 75.0


@dataclass(frozen=True)
class Answer:
    installation: bytes | None = None
    is_down: bool = False


class Installations:
    def __init__(self, rpc: Rpc, view: View, database: Database, host: Host) -> None:
        self._rpc = rpc
        self._view = view
        self._host = host
        self._database = database
        self._rounds = SingleFlight(self._call)

    async def close(self) -> None:
        await self._rounds.close()

    async def ask(self, cluster: Principal, app_digest: bytes) -> Answer:
        """Jobs that ask at about the same time share one call."""
        return await self._rounds.ask((cluster, app_digest))

    def note(self, cluster: Principal, app_digest: bytes, installation: bytes | None) -> None:
        """Keep the latest that was heard, for when the cluster is down."""
        if not self.was_latest(cluster, app_digest, installation):
            self._database.set_counter(_counter(cluster, app_digest), _abridged(installation))

    def was_latest(self, cluster: Principal, app_digest: bytes, installation: bytes | None) -> bool:
        return self._database.counter(_counter(cluster, app_digest)) == _abridged(installation)

    async def _call(self, subject: tuple[Principal, bytes]) -> Answer:
        cluster, app_digest = subject
        query, deadline = InstallationQuery(app_digest, self._host.secret(16)), monotonic() + PATIENCE_S
        installed = Installed(pending=True)

        def give_up() -> bool:
            return monotonic() > deadline or not self._view.is_usable(cluster)

        try:
            # A silent cluster may only be busy, or be restarting for the very upgrade that we ask about.
            async for retry in self._rpc.retrying(cluster, Unreachable, give_up):
                with retry:
                    while installed.pending and monotonic() < deadline:
                        installed = await self._rpc.call(cluster, INSTALLATION, query)
        except Unreachable:
            return Answer(is_down=not self._view.is_usable(cluster))
        except LidcError:
            return Answer()
        seen = self._view.clusters.get(cluster)
        announced = {offer.digest for offer in seen.profile.apps} if seen else set()
        # A definition that we have yet to hear of may be the one that a job would get.
        installation = installed.installation if announced.issuperset(installed.definitions) else None
        self.note(cluster, app_digest, installation)
        return Answer(installation)


def _counter(cluster: Principal, app_digest: bytes) -> str:
    return f"installation of {app_digest.hex()} at {cluster.uid}"


def _abridged(installation: bytes | None) -> int:
    """As much as fits in one of the database's counters."""
    return int.from_bytes(installation[:7]) + 1 if installation else 0
