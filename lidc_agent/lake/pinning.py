"""Handles `lidc data pin` and `unpin`. Pinning another agent's dataset fetches a copy that is never evicted."""

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.operations import Operation
from lidc_agent.lake.resolve import Resolver
from lidc_agent.lake.store.pins import PinStore
from lidc_agent.lake.transfer import Fetcher
from lidc_agent.matching.ads import Description
from lidc_agent.matching.data_rules import may_hold_copy, public_description
from lidc_agent.overlay.view import View
from lidc_agent.protocol.data import DataName, Manifest
from lidc_agent.protocol.lake import Pin, Reference
from lidc_agent.rpc.callee import Asked


class Pinning:
    def __init__(
        self, view: View, catalog: Catalog, resolver: Resolver, fetcher: Fetcher, pins: PinStore, host: Host
    ) -> None:
        self._view = view
        self._catalog = catalog
        self._resolver = resolver
        self._fetcher = fetcher
        self._pins = pins
        self._host = host

    async def pin(self, asked: Asked[Pin], operation: Operation) -> Manifest:
        me, user = self._view.me, asked.by
        name = DataName.parse(asked.body.name)
        if not asked.body.pinned and (manifest := self._pins.remove(user, name)):
            return manifest
        right = await self._resolver.right(Reference(asked.body.name), user, asked.proof)
        if right.origin == me:
            ours = self._catalog.owned(name, user, "pinned or unpinned")
            self._catalog.set_access(name.path, user, replace(ours.access, pinned=asked.body.pinned))
            return ours.manifest
        if not asked.body.pinned:
            raise LidcError(f"{user} has pinned no copy of {name.short} at {me}")
        if not may_hold_copy(self._this_cluster(), right.permit.rules, user):
            raise LidcError(
                f"{name.short} may not go to {me}: it requires {right.permit.rules[0].expr[:500]}"
            )
        operation.total_bytes = right.manifest.size_bytes
        content = await self._fetcher.fetch_to_pin(right, user, operation)
        self._pins.add(user, right, content.id)
        return right.manifest

    def _this_cluster(self) -> Description:
        view = self._view
        cluster, group = view.clusters[view.me], view.layout.groups.get(view.me)
        return public_description(view.me, cluster.profile, self._host.now(), view.rtt_ms(cluster), group)
