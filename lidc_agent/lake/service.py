"""The parts of a lake, put together, and its quick answers to users: open, list, share and remove."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.steady import SteadyClock
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.access import permits
from lidc_agent.lake.access.delegations import ActiveDelegations
from lidc_agent.lake.access.permit_cache import PermitCache
from lidc_agent.lake.access.sharing import changed, narrows
from lidc_agent.lake.access.withdrawal_sync import WithdrawalSync
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.blobs import Blobs
from lidc_agent.lake.catalog import Catalog, NotFound
from lidc_agent.lake.contents import Contents
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.integrity import Integrity
from lidc_agent.lake.lineage import Lineage
from lidc_agent.lake.pins import Pins
from lidc_agent.lake.public import Public
from lidc_agent.lake.resolve import Resolver
from lidc_agent.lake.space import Space
from lidc_agent.lake.transfer import Exchange
from lidc_agent.lake.upload import Putting
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.lake import After, Change, Datasets, Described, Located, Named, Reference
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import Identity
from lidc_agent.units import parse_duration, parse_size

log = logging.getLogger(__name__)

PAGE = 1000
TIDY_EVERY_S = 60.0
TOLD_HOLDERS = 4


class Lake:
    def __init__(
        self,
        node: Node,
        database: Database,
        folder: Folder,
        policies: Callable[[], Book],
        announce: Callable[[], None],
        lineage: Lineage,
    ) -> None:
        """`announce` is called when `withdrawals.latest` has changed."""
        self.options = options = folder.settings.lake
        self.lineage = lineage
        self.delegations = ActiveDelegations()
        self._node = node
        self._folder = folder
        self._tasks = Tasks()
        blobs = Blobs(folder.lake, folder.storage)
        space = Space(folder.lake, node.me, parse_size(options.cache) if options.cache else None, policies)
        self.contents = contents = Contents(blobs, space, database, node.me, node.host)
        self.clock = SteadyClock(database, node.host)
        self.catalog = catalog = Catalog(contents, database, node.credential, self.clock, lineage)
        self.integrity = integrity = Integrity(catalog, contents, node.me)
        self.holders = holders = Holders(node, database)
        self.withdrawals = withdrawals = Withdrawals(node, database, announce)
        pins = Pins(database, contents)
        self._permits = PermitCache(database, pins, withdrawals, node.host)
        self._withdrawal_sync = WithdrawalSync(node, withdrawals, contents, self._permits, pins)
        self.resolver = resolver = Resolver(node, catalog, holders, self._permits, withdrawals, policies)
        self.exchange = Exchange(node, catalog, contents, holders, withdrawals, integrity, self.delegations)
        self.copies = self.fetcher = self.exchange
        self.cache = contents
        self.issuer = resolver
        self.putting = Putting(
            node, pins, catalog, contents, resolver, holders, self.exchange, self._roots_of
        )
        Public(node, catalog, contents, resolver)
        node.rpc.serve(lake.OPEN, self._open)
        node.rpc.serve(lake.LIST, self._list)
        node.rpc.serve(lake.SHARE, self._share)
        node.rpc.serve(lake.REMOVE, self._remove)

    def start(self) -> None:
        self.clock.save()
        self._tasks.start(self._withdrawal_sync.review())
        self._tasks.start(self._tidy())

    async def close(self) -> None:
        await self._tasks.close()
        await self.putting.close()
        await self._withdrawal_sync.close()
        await self.integrity.close()

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_EVERY_S)
            try:
                self.clock.save()
                if self.options.keep_results:
                    await self.catalog.expire(parse_duration(self.options.keep_results))
                await self.contents.tidy()
                self.holders.tidy()
                self._permits.tidy()
                await self._withdrawal_sync.review()
                self.withdrawals.tidy()
            except (LidcError, OSError) as error:
                log.warning("the lake could not be tidied: %s", error)

    def _roots_of(self, user: Identity) -> list[Path]:
        """Whoever holds the key in the agent's own folder can already read all that the agent can."""
        keystore = self._folder.keystore
        if keystore.has("user") and keystore.identity("user").key.der == user.key.der:
            return [Path("/")]
        return [Path(root).resolve() for root in self.options.in_place]

    async def _open(self, asked: Asked[Named]) -> Located:
        node, reference = self._node, Reference(asked.body.name)
        right = await self.resolver.right(reference, asked.by, asked.proof)
        nearest = self.holders.nearest(right.origin, self.holders.of(right))
        holders = [
            peer for place, peer in enumerate(nearest) if place < TOLD_HOLDERS - 1 or peer == right.origin
        ]
        for holder in holders:
            self._tasks.start(node.rpc.reach(holder), holder)
        if holders:
            node.rpc.expect(holders[0], right.manifest.size_bytes)
            await self._tasks.join(holders[0], HOLD_S)
        origin, *others = (node.view.clusters[peer].identity.certs for peer in (right.origin, *holders))
        return Located(permits.delegate(right, asked.by, node.credential, node.host), origin, tuple(others))

    async def _list(self, asked: Asked[After]) -> Datasets:
        found = self.catalog.owned_by(asked.by, asked.body.path, PAGE)
        if len(found) == PAGE:
            return Datasets(tuple(found), found[-1].manifest.path)
        return Datasets((*found, *self.putting.copies_of(asked.by)))

    async def _share(self, asked: Asked[Change]) -> Described:
        name = DataName.parse(asked.body.name)
        kept = self.catalog.owned(name, asked.by, "shared or restricted")
        access = changed(kept.access, asked.body, self._node.view, self.resolver)
        with self.withdrawals.making(name.path) if narrows(kept.access, access) else nullcontext():
            self.catalog.set_access(name.path, asked.by, access)
        return Described(kept.manifest, access)

    async def _remove(self, asked: Asked[Named]) -> Nothing:
        name = DataName.parse(asked.body.name)
        try:
            with self.withdrawals.making(name.path):
                contents = tuple(self.catalog.remove(name, asked.by))
        except NotFound:
            if any(name.covers(copy.manifest.name) for copy in self.putting.copies_of(asked.by)):
                raise LidcError(
                    f"{name.short} is a pinned copy; `lidc data unpin {name.short}` lets it go"
                ) from None
            raise
        self._tasks.start(self.contents.discard(contents), contents)
        await self._tasks.join(contents, HOLD_S)
        return Nothing()
