"""Serves public files to any NDN program, by the usual convention: a metadata packet, then signed segments."""

import asyncio
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.public_relay import PublicRelay
from lidc_agent.net import name as names
from lidc_agent.net import tlv
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.packet import Data, Interest, make_data
from lidc_agent.protocol.data import CHUNK_BYTES, DATA, DataName
from lidc_agent.trust.chain import Credential

METADATA = tlv.element(names.KEYWORD, b"metadata")
# Leaves room for the longest name, a signature and a link's headers.
SEGMENT_BYTES = 7000
SEGMENT_FRESH_MS, METADATA_FRESH_MS = 3_600_000, 10
CACHED_CHUNKS = 8


class _Wanted(NamedTuple):
    dataset: DataName
    # None for the metadata.
    segment: int | None


class PublicFiles:
    def __init__(
        self,
        endpoint: Endpoint,
        catalog: Catalog,
        contents: Contents,
        relay: PublicRelay,
        me: Credential,
        host: Host,
    ) -> None:
        self._catalog = catalog
        self._contents = contents
        self._relay = relay
        self._me = me
        self._host = host
        self._chunks: LRUCache[bytes, bytes] = LRUCache(CACHED_CHUNKS)
        self._reading = asyncio.Lock()
        endpoint.serve(DATA, self._serve)
        relay.certificates.publish(me.identity)

    async def _serve(self, interest: Interest, face: Face) -> Data | None:
        try:
            wanted = _read(interest)
            if found := await self._catalog.public(wanted.dataset):
                return await self._produce(wanted, *found)
            if (
                interest.hint == self._me.principal.prefix
            ):  # Another agent forwarded it, so it goes no further.
                return None
            return await self._relay.pass_on(interest, wanted.dataset)
        except (LidcError, OSError):
            return None

    async def _produce(self, wanted: _Wanted, version: int, content: Content) -> Data | None:
        size = content.listing.size_bytes
        versioned = replace(wanted.dataset, version=version).name
        first = names.numbered(names.SEGMENT, 0)
        if wanted.segment is None:
            self._relay.certificates.publish(self._me.identity)
            name = (
                *wanted.dataset.name,
                METADATA,
                *names.numbered(names.VERSION, int(self._host.now() * 1000)),
                *first,
            )
            return make_data(name, names.encode(versioned), self._me, first, METADATA_FRESH_MS)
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
        return make_data(name, b"".join(pieces), self._me, final, SEGMENT_FRESH_MS)

    async def _chunk(self, content: Content, number: int) -> bytes:
        """Read and verify one chunk. We are about to sign it, and a file that is published in place can change."""
        [entry] = content.listing.entries
        offset = number * CHUNK_BYTES
        digest = entry.digest_at(offset)
        async with self._reading:
            if digest not in self._chunks:
                chunk = await self._contents.reader(content)(
                    offset, min(CHUNK_BYTES, entry.size_bytes - offset)
                )
                if (await asyncio.to_thread(sha256, chunk)).digest() != digest:
                    raise LidcError("the file has changed")
                self._chunks[digest] = chunk
            return self._chunks[digest]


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
