"""Spreads the org policy among an org's agents. Each announces its version, and fetches any newer one."""

from lidc_agent.admin.org_policy import OrgPolicyStore
from lidc_agent.host.clock import Host
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.terms import ORG_POLICY, OrgPolicy, SignedOrgPolicy
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust import signed
from lidc_agent.trust.keys import Untrusted


class OrgPolicySync:
    """Serves our org policy to the org's other agents, and fetches theirs."""

    def __init__(self, rpc: Rpc, view: View, store: OrgPolicyStore, host: Host) -> None:
        self._rpc = rpc
        self._view = view
        self._store = store
        self._host = host
        # Our org's clusters that have an org policy. Listed again only when a profile has changed.
        self._holders: list[Cluster] = []
        self._listed_at = -1
        # The version that another of our agents holds, and whose signer we no longer trust.
        self._untrusted_version = 0
        rpc.serve(ORG_POLICY, self._serve)

    @property
    def newest_is_untrusted(self) -> bool:
        return self._untrusted_version > self._store.version

    def peers_with_newer(self, version: int) -> list[Principal]:
        view = self._view
        if self._listed_at != view.profiles_taken:
            self._listed_at = view.profiles_taken
            self._holders = [
                cluster
                for peer, cluster in view.clusters.items()
                if peer.org == view.org and cluster.profile.org_policy_version
            ]
        known = max(version, self._untrusted_version)
        return [c.principal for c in self._holders if c.profile.org_policy_version > known and c.usable]

    async def fetch(self, peer: Principal) -> bool:
        """Return whether the peer's org policy was stored."""
        wire = (await self._rpc.call(peer, ORG_POLICY, Nothing())).wire
        try:
            signer, org_policy = signed.verify(wire, OrgPolicy, self._view.keyring, self._host.now())
        except Untrusted:
            self._untrusted_version = signed.unverified(wire, OrgPolicy).version
            return False
        if signer.principal.org != self._view.org or org_policy.version <= self._store.version:
            return False
        self._store.keep(wire)
        return True

    async def _serve(self, asked: Asked[Nothing]) -> SignedOrgPolicy:
        held = self._store.held
        return SignedOrgPolicy(held.wire if held else b"")
