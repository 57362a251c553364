"""Public files as any NDN program fetches them: found by their metadata, and read in signed segments."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.recent import Recent
from lidc_agent.host.tasks import KeyedLocks, concurrently
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.resolve import Resolver
from lidc_agent.net import name as names
from lidc_agent.net import tlv
from lidc_agent.net.face import Face
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, Interest, make_data, parse_data
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.data import CHUNK_BYTES, DATA, DataName
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Named
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import Identity

METADATA = tlv.element(names.KEYWORD, b"metadata")
# Leaves room for the longest name, a signature and a link's headers.
SEGMENT_BYTES = 7000
SEGMENT_FRESH_MS, METADATA_FRESH_MS = 3_600_000, 10
CACHED_CHUNKS, CACHED_SEGMENTS, KNOWN_ORIGINS = 8, 2048, 1024
ORIGIN_STANDS_S, ASK_S, MAX_SEARCHES = 10.0, 2.0, 16


class _Wanted(NamedTuple):
    dataset: DataName
    # None for the metadata.
    segment: int | None


class Public:
    def __init__(self, node: Node, catalog: Catalog, contents: Contents, resolver: Resolver) -> None:
        self._node = node
        self._catalog = catalog
        self._contents = contents
        self._resolver = resolver
        self._chunks: Recent[bytes, bytes] = Recent(CACHED_CHUNKS)
        self._reading, self._searching, self._searches = KeyedLocks(), KeyedLocks(), 0
        # Of other agents' datasets.
        self._origins: Recent[DataName, tuple[Principal, float]] = Recent(KNOWN_ORIGINS)
        self._segments: Recent[tuple[Principal, Name], Data] = Recent(CACHED_SEGMENTS)
        self._certificates: dict[Name, Data] = {}
        node.endpoint.serve(DATA, self._serve)
        node.rpc.serve(lake.PUBLISHES, self._publishes)
        self._show(node.credential.identity)

    async def _serve(self, interest: Interest, face: Face) -> Data | None:
        try:
            wanted = _read(interest)
            if found := await self._catalog.public(wanted.dataset):
                return await self._produce(wanted, *found)
            # One with a hint was sent here by another agent, and goes no further.
            return None if interest.hint == self._node.me.prefix else await self._pass_on(interest, wanted)
        except (LidcError, OSError):
            return None

    async def _produce(self, wanted: _Wanted, version: int, content: Content) -> Data | None:
        node, size = self._node, content.listing.size_bytes
        versioned, first = replace(wanted.dataset, version=version).name, names.numbered(names.SEGMENT, 0)
        if wanted.segment is None:
            self._show(node.credential.identity)
            name = (
                *wanted.dataset.name,
                METADATA,
                *names.numbered(names.VERSION, int(node.host.now() * 1000)),
                *first,
            )
            return make_data(name, names.encode(versioned), node.credential, first, METADATA_FRESH_MS)
        if wanted.segment > (last := max(size - 1, 0) // SEGMENT_BYTES):
            return None
        at, pieces = wanted.segment * SEGMENT_BYTES, []
        end = min(at + SEGMENT_BYTES, size)
        while at < end:
            number, offset = divmod(at, CHUNK_BYTES)
            pieces.append((await self._chunk(content, number))[offset : offset + end - at])
            at += len(pieces[-1])
        name = versioned + names.numbered(names.SEGMENT, wanted.segment)
        final = names.numbered(names.SEGMENT, last)
        return make_data(name, b"".join(pieces), node.credential, final, SEGMENT_FRESH_MS)

    async def _chunk(self, content: Content, number: int) -> bytes:
        """Checked, since we sign it, and a file that is published in place can change."""
        [entry], offset = content.listing.entries, number * CHUNK_BYTES
        digest = entry.digest_at(offset)
        async with self._reading.hold(None):
            if digest not in self._chunks:
                chunk = await self._contents.reader(content)(
                    offset, min(CHUNK_BYTES, entry.size_bytes - offset)
                )
                if (await asyncio.to_thread(sha256, chunk)).digest() != digest:
                    raise LidcError("the file has changed")
                self._chunks[digest] = chunk
            self._chunks.move_to_end(digest)
            return self._chunks[digest]

    async def _pass_on(self, interest: Interest, wanted: _Wanted) -> Data | None:
        node, origin = self._node, await self._origin(wanted.dataset)
        if cached := self._segments.get((origin, interest.name)):
            return cached
        await node.rpc.reach(origin)
        if not (cluster := node.view.clusters.get(origin)):
            return None
        self._show(cluster.identity)
        if (data := await node.callee.pass_on(interest, origin)) and data.name == interest.name:
            cluster.identity.verify(data.signature)
            self._segments[origin, data.name] = data
        return data

    async def _origin(self, dataset: DataName) -> Principal:
        async with self._searching.hold(dataset):
            origin, until = self._origins.get(dataset, (self._node.me, 0))
            if monotonic() >= until:
                origin = await self._search(dataset)
                self._origins[dataset] = origin, monotonic() + ORIGIN_STANDS_S
        if origin == self._node.me:
            raise LidcError("no cluster publishes it")
        return origin

    async def _search(self, dataset: DataName) -> Principal:
        """Ourselves if no other has it. Anyone can ask for any name, so few searches run at once."""
        node, org = self._node, self._resolver.org_named(dataset.org)
        if self._searches >= MAX_SEARCHES:
            raise LidcError("too many searches are under way")

        async def ask(peer: Principal) -> Principal:
            await node.rpc.call(peer, lake.PUBLISHES, Named(str(dataset)), timeout_s=ASK_S)
            return peer

        peers = (peer for peer in node.view.clusters if peer.org == org and peer != node.me)
        self._searches += 1
        try:
            async with concurrently(map(ask, filter(node.view.is_usable, peers))) as asking:
                for answer in asyncio.as_completed(asking):
                    with suppress(LidcError):
                        return await answer
            return node.me
        finally:
            self._searches -= 1

    async def _publishes(self, asked: Asked[Named]) -> Nothing:
        if not await self._catalog.public(DataName.parse(asked.body.name)):
            raise LidcError(f"{self._node.me} publishes no such file")
        return Nothing()

    def _show(self, signer: Identity) -> None:
        """Serves the certificates with which a reader can check that agent's segments."""
        for certificate in signer.chain:
            if (key := certificate.name[:-2]) not in self._certificates:
                self._node.endpoint.serve(key, partial(self._certificate, key))
            elif self._certificates[key].name == certificate.name:
                continue
            self._certificates[key] = parse_data(certificate.wire)

    async def _certificate(self, key: Name, interest: Interest, face: Face) -> Data | None:
        data = self._certificates[key]
        return (
            data
            if data.name[: len(interest.name) if interest.can_be_prefix else None] == interest.name
            else None
        )


def _read(interest: Interest) -> _Wanted:
    """NAME[/v=N]/32=metadata, NAME/v=N/seg=K, or a prefix of the first segment."""
    rest, segment, version = list(interest.name[len(DATA) :]), None, None
    if rest and rest[-1][0] == names.SEGMENT:
        segment = names.number_of(rest.pop(), names.SEGMENT)
    elif not interest.can_be_prefix:
        raise LidcError("it names no segment")
    elif rest[-1:] == [METADATA]:
        rest.pop()
    else:
        segment = 0
    if rest and rest[-1][0] == names.VERSION:
        version = names.number_of(rest.pop(), names.VERSION)
    org, *path = map(names.text_of, rest or names.generic(""))
    dataset = DataName.parse(str(DataName(org, "/".join(path), version)))
    if dataset.name != interest.name[: len(dataset.name)] or (
        version is None and interest.name[-1][0] == names.SEGMENT
    ):
        raise LidcError("it is not the name of a dataset")
    return _Wanted(dataset, segment)
