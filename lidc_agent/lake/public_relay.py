"""Forwards a stock NDN client's request for a public file to the agent that has it, and caches the segments."""

import asyncio
from contextlib import suppress
from functools import partial

from cachetools import LRUCache, TTLCache

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import KeyedLocks, concurrently
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.orgs import OrgLabels
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, Interest, parse_data
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Named
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import Identity

CACHED_SEGMENTS, KNOWN_ORIGINS = 2048, 1024
ORIGIN_STANDS_S, ASK_S, MAX_SEARCHES = 10.0, 2.0, 16


class Certificates:
    """Serves the certificates that a reader needs to verify signed segments."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._certificates: dict[Name, Data] = {}

    def publish(self, signer: Identity) -> None:
        for certificate in signer.chain:
            if (key := certificate.name[:-2]) not in self._certificates:
                self._endpoint.serve(key, partial(self._certificate, key))
            elif self._certificates[key].name == certificate.name:
                continue
            self._certificates[key] = parse_data(certificate.wire)

    async def _certificate(self, key: Name, interest: Interest, face: Face) -> Data | None:
        data = self._certificates[key]
        matched = data.name[: len(interest.name)] if interest.can_be_prefix else data.name
        return data if matched == interest.name else None


class PublicRelay:
    def __init__(
        self, rpc: Rpc, view: View, catalog: Catalog, orgs: OrgLabels, certificates: Certificates
    ) -> None:
        self.certificates = certificates
        self._rpc = rpc
        self._view = view
        self._catalog = catalog
        self._orgs = orgs
        self._searching = KeyedLocks()
        self._searches = 0
        self._origins: TTLCache[DataName, Principal] = TTLCache(KNOWN_ORIGINS, ORIGIN_STANDS_S, monotonic)
        self._segments: LRUCache[tuple[Principal, Name], Data] = LRUCache(CACHED_SEGMENTS)
        rpc.serve(lake.PUBLISHES, self._publishes)

    async def pass_on(self, interest: Interest, dataset: DataName) -> Data | None:
        origin = await self._origin(dataset)
        if cached := self._segments.get((origin, interest.name)):
            return cached
        if not (cluster := self._view.clusters.get(origin)):
            return None
        self.certificates.publish(cluster.identity)
        if (data := await self._rpc.pass_on(interest, origin)) and data.name == interest.name:
            cluster.identity.verify(data.signature)
            self._segments[origin, data.name] = data
        return data

    async def _origin(self, dataset: DataName) -> Principal:
        async with self._searching.hold(dataset):
            if (origin := self._origins.get(dataset)) is None:
                self._origins[dataset] = origin = await self._search(dataset)
        if origin == self._rpc.me:
            raise LidcError("no cluster publishes it")
        return origin

    async def _search(self, dataset: DataName) -> Principal:
        """Returns this agent if no other has the file. Anyone can ask for any name, so few searches run at once."""
        org = self._orgs.find(dataset.org)
        if self._searches >= MAX_SEARCHES:
            raise LidcError("too many searches are under way")

        async def ask(peer: Principal) -> Principal:
            await self._rpc.call(peer, lake.PUBLISHES, Named(str(dataset)), timeout_s=ASK_S)
            return peer

        peers = (peer for peer in self._view.clusters if peer.org == org and peer != self._rpc.me)
        self._searches += 1
        try:
            async with concurrently(map(ask, filter(self._view.is_usable, peers))) as asking:
                for answer in asyncio.as_completed(asking):
                    with suppress(LidcError):
                        return await answer
            return self._rpc.me
        finally:
            self._searches -= 1

    async def _publishes(self, asked: Asked[Named]) -> Nothing:
        if not await self._catalog.public(DataName.parse(asked.body.name)):
            raise LidcError(f"{self._rpc.me} publishes no such file")
        return Nothing()
