"""Handles `lidc data ls`, `share` and `rm`."""

from contextlib import nullcontext

from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.access.sharing import changed, narrows
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.cache import Cache
from lidc_agent.lake.catalog import Catalog, NotFound
from lidc_agent.lake.orgs import OrgLabels
from lidc_agent.lake.store.pins import PinStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.lake import After, Change, Datasets, Described, Named
from lidc_agent.rpc.callee import Asked

PAGE = 1000


class DataCommands:
    def __init__(
        self,
        rpc: Rpc,
        catalog: Catalog,
        cache: Cache,
        withdrawals: Withdrawals,
        pins: PinStore,
        orgs: OrgLabels,
    ) -> None:
        self._catalog = catalog
        self._cache = cache
        self._withdrawals = withdrawals
        self._pins = pins
        self._orgs = orgs
        self._tasks = Tasks()
        rpc.serve(lake.LIST, self._list)
        rpc.serve(lake.SHARE, self._share)
        rpc.serve(lake.REMOVE, self._remove)

    async def close(self) -> None:
        await self._tasks.close()

    async def _list(self, asked: Asked[After]) -> Datasets:
        found = self._catalog.owned_by(asked.by, asked.body.path, PAGE)
        if len(found) == PAGE:
            return Datasets(tuple(found), found[-1].manifest.path)
        pinned = (
            Described(pin.manifest, lake.Access(pinned=True), copy=True) for pin in self._pins.all(asked.by)
        )
        return Datasets((*found, *pinned))

    async def _share(self, asked: Asked[Change]) -> Described:
        name = DataName.parse(asked.body.name)
        await self._catalog.store_short_log(name, asked.by)
        kept = self._catalog.owned(name, asked.by, "shared or restricted")
        access = changed(kept.access, asked.body, self._orgs)
        with self._withdrawals.withdrawing(name.path) if narrows(kept.access, access) else nullcontext():
            self._catalog.set_access(name.path, asked.by, access)
        return Described(kept.manifest, access)

    async def _remove(self, asked: Asked[Named]) -> Nothing:
        name = DataName.parse(asked.body.name)
        await self._catalog.store_short_log(name, asked.by)
        try:
            with self._withdrawals.withdrawing(name.path):
                contents = tuple(self._catalog.remove(name, asked.by))
        except NotFound:
            if any(name.covers(pin.manifest.name) for pin in self._pins.all(asked.by)):
                raise LidcError(
                    f"{name.short} is a pinned copy; release it with `lidc data unpin {name.short}`"
                ) from None
            raise
        self._tasks.start(self._cache.discard(contents), contents)
        await self._tasks.join(contents, HOLD_S)
        return Nothing()
