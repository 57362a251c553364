"""Spreads records: news is pushed along standing links, and probes reveal what a push has missed."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from lidc_agent.channel.callee import Asked, Callee
from lidc_agent.channel.caller import Caller
from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.archive import Archive
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.view import Record, View, announce
from lidc_agent.protocol.calls import MEDIUM_BYTES, Nothing
from lidc_agent.protocol.gossip import MAX_RECORD_BYTES, PUSH, SYNC, Capacity, Known, Profile, Records
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.chain import Credential, Identity

# Capacity is only a hint, so a stream of short jobs is announced a few times a second and no more.
CAPACITY_EVERY_S = 0.25
MAX_SYNC_ROUNDS = 64


def batch(records: Iterable[Record]) -> Records:
    """As many of the records as one message holds."""
    wires: list[bytes] = []
    size = 0
    for record in records:
        if len(wires) == 256 or size > MEDIUM_BYTES - 2 * MAX_RECORD_BYTES:
            return Records(tuple(wires), more=True)
        wires.append(record.wire)
        size += len(record.wire)
    return Records(tuple(wires))


def known_to(view: View) -> Known:
    return Known({key: record.version for key, record in view.records.items()})


class Gossip:
    def __init__(
        self,
        view: View,
        archive: Archive,
        links: Links,
        caller: Caller,
        callee: Callee,
        me: Credential,
        host: Host,
    ) -> None:
        self.on_news: Callable[[Record], None] = lambda record: None
        self.left = archive.left
        self._view = view
        self._archive = archive
        self._links = links
        self._caller = caller
        self._me = me
        self._host = host
        self._tasks = Tasks()
        self._boot, self._sequence = archive.next_boot(), 0
        self._own: dict[type, Profile | Capacity] = {}
        self._capacity = Capacity()
        self._outgoing: dict[Principal, dict[bytes, Record]] = {}
        callee.serve(PUSH, self._pushed)
        callee.serve(SYNC, self._synced)

    async def close(self) -> None:
        await self._tasks.close()

    def restore(self) -> None:
        """Take in what the last run, or `lidc join`, has stored."""
        self.left = self._archive.left
        self.spread(self._archive.load(self._view, self._host.now(), monotonic()))

    def announce(self, body: Profile | Capacity) -> None:
        if isinstance(body, Capacity):
            self._capacity = body
            self._tasks.start(self._announce_capacity(), "capacity")
        elif body != self._own.get(Profile):
            self._publish(body)

    def announce_again(self) -> None:
        for body in list(self._own.values()):
            self._publish(body)

    def learn(self, wires: Iterable[bytes], source: Principal | None = None) -> bool:
        """Take in records, and tell whether any was news."""
        records = self._view.accept_all(wires, self._host.now(), monotonic())
        self._archive.save(records)
        self.spread(records, source)
        return bool(records)

    def sync_with(self, peer: Identity) -> None:
        self._tasks.start(self._sync(peer), ("sync", peer.principal))

    async def flush(self, timeout_s: float) -> None:
        await asyncio.gather(*(self._tasks.join(("push", peer), timeout_s) for peer in list(self._outgoing)))

    def _publish(self, body: Profile | Capacity) -> None:
        self._sequence += 1
        wire = announce(self._me, body, (self._boot, self._sequence))
        if len(wire) > MAX_RECORD_BYTES:
            raise LidcError(
                f"this cluster's apps and attributes take over {MAX_RECORD_BYTES // 1024} KiB to announce"
            )
        self._own[type(body)] = body
        if record := self._view.accept(wire, self._host.now(), monotonic()):
            self._archive.save([record])
            self.spread([record])

    async def _announce_capacity(self) -> None:
        while self._capacity != self._own.get(Capacity):
            self._publish(self._capacity)
            await asyncio.sleep(CAPACITY_EVERY_S)

    def spread(self, records: list[Record], source: Principal | None = None) -> None:
        standing = self._links.standing() if records else []
        for record in records:
            if record.origin == self._me.principal and record.version > (self._boot, self._sequence):
                # From before our state was lost or restored: outbid it, or peers would ignore us.
                self._boot = self._archive.next_boot(above=record.version[0])
                self._tasks.start(self._outbid(), "outbid")
            self.on_news(record)
            for peer in standing:
                if peer not in (source, record.origin):
                    self._outgoing.setdefault(peer, {})[record.key] = record
                    self._tasks.start(self._push(peer), ("push", peer))

    async def _outbid(self) -> None:
        await asyncio.sleep(CAPACITY_EVERY_S)
        self.announce_again()

    async def _push(self, peer: Principal) -> None:
        try:
            with suppress(LidcError):
                await self._links.reach(peer)
                while (waiting := self._outgoing[peer]) and peer in self._view.clusters:
                    records = batch(waiting.values())
                    for key in list(islice(waiting, len(records.records))):
                        del waiting[key]
                    await self._caller.call(self._view.clusters[peer].identity, PUSH, records)
        finally:
            del self._outgoing[peer]

    async def _sync(self, peer: Identity) -> None:
        with suppress(LidcError):
            for _ in range(MAX_SYNC_ROUNDS):
                answer = await self._caller.call(peer, SYNC, known_to(self._view))
                if self.left or not (self.learn(answer.records, peer.principal) and answer.more):
                    return

    async def _pushed(self, asked: Asked[Records]) -> Nothing:
        if not self.left:
            self.learn(asked.body.records, asked.by)
        return Nothing()

    async def _synced(self, asked: Asked[Known]) -> Records:
        theirs = asked.body.versions
        return batch(
            r for key, r in self._view.records.items() if key not in theirs or theirs[key] < r.version
        )
