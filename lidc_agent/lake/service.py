"""Assembles the lake from its parts, and runs its periodic clean-up."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.settings import LakeOptions
from lidc_agent.host.clock import Host
from lidc_agent.host.steady import SteadyClock
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.access.delegations import ActiveDelegations
from lidc_agent.lake.access.issuer import PermitIssuer, PermitServer
from lidc_agent.lake.access.permit_cache import PermitCache
from lidc_agent.lake.access.withdrawal_sync import WithdrawalSync
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.blobs import Blobs
from lidc_agent.lake.cache import Cache
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.commands import DataCommands
from lidc_agent.lake.contents import Contents
from lidc_agent.lake.copies import LocalCopies, ReadServer
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.integrity import Integrity
from lidc_agent.lake.lineage import Lineage
from lidc_agent.lake.operations import Operations
from lidc_agent.lake.orgs import OrgLabels
from lidc_agent.lake.pinning import Pinning
from lidc_agent.lake.public import PublicFiles
from lidc_agent.lake.public_relay import Certificates, PublicRelay
from lidc_agent.lake.resolve import Resolver
from lidc_agent.lake.space import Space
from lidc_agent.lake.store.contents import ContentStore
from lidc_agent.lake.store.datasets import DatasetStore
from lidc_agent.lake.store.holders import HolderStore
from lidc_agent.lake.store.permits import PermitStore
from lidc_agent.lake.store.pins import PinStore
from lidc_agent.lake.store.withdrawals import WithdrawalStore
from lidc_agent.lake.transfer import Fetcher
from lidc_agent.lake.upload import Uploads
from lidc_agent.matching.policy import PolicySet
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import lake
from lidc_agent.trust.chain import Credential, Identity
from lidc_agent.units import parse_duration

log = logging.getLogger(__name__)

TIDY_EVERY_S = 60.0


class Lake:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        endpoint: Endpoint,
        credential: Credential,
        host: Host,
        database: Database,
        folder: Folder,
        policies: Callable[[], PolicySet],
        announce: Callable[[], None],
        lineage: Lineage,
    ) -> None:
        """`announce` is called when `withdrawals.latest` has changed."""
        self.lineage = lineage
        self.clock = SteadyClock(database, host)
        self._folder = folder
        self._tasks = Tasks()

        # What is stored here.
        blobs = Blobs(folder.lake, folder.storage)
        space = Space(folder.lake, view.me, lambda: self.options.cache_bytes, policies)
        content_store = ContentStore(database, host)
        datasets = DatasetStore(database, content_store)
        pins = PinStore(database, content_store)
        self.cache = cache = Cache(blobs, space, content_store)
        self.contents = contents = Contents(blobs, space, cache, content_store, view.me)
        self.catalog = catalog = Catalog(datasets, contents, cache, credential, self.clock, lineage)
        self.integrity = Integrity(catalog, contents, view.me)

        # Who may read it.
        orgs = OrgLabels(view, policies)
        self.delegations = ActiveDelegations()
        self.withdrawals = withdrawals = Withdrawals(
            WithdrawalStore(database), view, credential, host, announce
        )
        self.issuer = PermitIssuer(catalog, withdrawals, lineage, credential, host)
        self._permits = PermitCache(PermitStore(database), pins, withdrawals, view.keyring, host)
        self._withdrawal_sync = WithdrawalSync(rpc, view, withdrawals, cache, self._permits, pins)

        # How it moves between agents.
        self.holders = holders = Holders(view, HolderStore(database, host))
        self.resolver = Resolver(rpc, view, self.issuer, holders, self._permits, orgs)
        self.copies = LocalCopies(view.me, catalog, contents, withdrawals, self.integrity)
        self.fetcher = Fetcher(rpc, self.copies, contents, cache, holders, withdrawals)
        PermitServer(rpc, view, catalog, self.issuer, holders, host)
        ReadServer(rpc, view, self.copies, holders, self.delegations, host)
        relay = PublicRelay(rpc, view, catalog, orgs, Certificates(endpoint))
        PublicFiles(endpoint, catalog, contents, relay, credential, host)

        # What users ask for.
        self._commands = DataCommands(rpc, catalog, cache, withdrawals, pins, orgs)
        self._operations = Operations(rpc)
        self._operations.serve(lake.PIN, Pinning(view, catalog, self.resolver, self.fetcher, pins, host).pin)
        Uploads(rpc, self._operations, catalog, contents, self._roots_of)

    @property
    def options(self) -> LakeOptions:
        return self._folder.settings.lake

    def start(self) -> None:
        self.clock.save()
        self._tasks.start(self._withdrawal_sync.review())
        self._tasks.start(self._tidy())

    async def close(self) -> None:
        for part in (
            self._tasks,
            self.resolver,
            self._commands,
            self._operations,
            self._withdrawal_sync,
            self.integrity,
        ):
            await part.close()

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_EVERY_S)
            try:
                self.clock.save()
                if self.options.keep_results:
                    await self.catalog.expire(parse_duration(self.options.keep_results))
                await self.catalog.expire_partial_outputs()
                await self.cache.tidy()
                self.holders.tidy()
                self._permits.tidy()
                await self._withdrawal_sync.review()
                self.withdrawals.tidy()
            except (LidcError, OSError) as error:
                log.warning("could not clean up the lake: %s", error)

    def _roots_of(self, user: Identity) -> list[Path]:
        """Whoever holds the key in the agent's own folder can already read all that the agent can."""
        keystore = self._folder.keystore
        if keystore.has("user") and keystore.identity("user").key.der == user.key.der:
            return [Path("/")]
        return [Path(root).resolve() for root in self.options.in_place]
