"""Spreads signed records. New ones are pushed, and probes compare digests to find any that a push has missed.

A small overlay floods along a few standing links. In a large one, an agent tells its zone's super-peer, which tells
the zone; what is for everyone it also tells the other super-peers. So news takes three hops over open links, and
capacity never leaves its zone.
"""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from lidc_agent.errors import LidcError
from lidc_agent.grouping.survey import LANDMARKS
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.rate_limit import RateLimit
from lidc_agent.overlay.records import Announcement, Record, announce, key_of, report_absence
from lidc_agent.overlay.store import RecordStore
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import MEDIUM_BYTES, Nothing
from lidc_agent.protocol.gossip import (
    BUCKETS,
    COMPARE,
    MAX_RECORD_BYTES,
    PUSH,
    SYNC,
    Absence,
    BucketDigests,
    Capacity,
    Known,
    Probed,
    Profile,
    Records,
    Revocation,
    Rotation,
    Succession,
)
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc.callee import Asked, Callee
from lidc_agent.rpc.caller import Caller
from lidc_agent.trust.chain import Credential, Identity

# Capacity is only a hint, so a stream of short jobs is announced a few times a second and no more.
CAPACITY_EVERY_S = 0.25
# A drop in free capacity is announced this late, so that starting the job comes first. A rise is announced at once.
CAPACITY_AFTER_S = 0.03
# A super-peer batches its zone's capacities for this long. Otherwise each change would cost a call to every member.
GATHER_S = 1.0
MAX_SYNC_ROUNDS = 64
# With no more records than this, listing them all is cheaper than first asking which buckets differ.
LISTED_WHOLE = 128
# In a large overlay some news is always on its way, so a difference must last before it is looked into.
DIFFERS_FOR_S = 4.0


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


def known_to(view: View, buckets: Collection[int]) -> Known:
    wanted = set(buckets)
    return Known(
        {key: record.version for key, record in view.records.items() if record.bucket in wanted},
        tuple(buckets),
    )


class Gossip:
    def __init__(
        self,
        view: View,
        store: RecordStore,
        links: Links,
        caller: Caller,
        callee: Callee,
        me: Credential,
        host: Host,
    ) -> None:
        self.learnt: Signal[Record] = Signal()
        self.push_failed: Signal[Principal] = Signal()
        self.left = store.left
        self._view = view
        self._store = store
        self._links = links
        self._caller = caller
        self._me = me
        self._host = host
        self._tasks = Tasks()
        self._boot = store.next_boot()
        self._sequence = 0
        # Announcements from before a restart stay valid, so a restart alone sends nothing outside the zone.
        earlier = (r for r in view.records.values() if r.signer and r.signer.certs == me.identity.certs)
        self._own: dict[type, Announcement] = {
            type(r.body): r.body for r in earlier if isinstance(r.body, Announcement)
        }
        self._capacity = Capacity()
        self._outgoing: dict[Principal, dict[bytes, Record]] = {}
        self._gathered: dict[bytes, Record] = {}
        self._differs_since: float | None = None
        self._rate_limit = RateLimit(me.principal)
        callee.serve(PUSH, self._pushed)
        callee.serve(COMPARE, self._compared)
        callee.serve(SYNC, self._synced)

    async def close(self) -> None:
        await self._tasks.close()

    def restore(self) -> None:
        """Take in what a command such as `lidc join` has stored."""
        self.left = self._store.left
        self.spread(self._store.load(self._view, self._host.now()))

    def announce(self, body: Announcement) -> None:
        if isinstance(body, Capacity):
            self._capacity = body
            if body != self._own.get(Capacity):
                self._tasks.start(self._announce_capacity(), "capacity")
        elif body != self._own.get(type(body)):
            self._publish(body)

    def announce_again(self, kind: type[Announcement] | None = None) -> None:
        for body in sorted(self._own.values(), key=lambda body: not isinstance(body, Profile)):
            if kind in (None, type(body)):
                self._publish(body)

    def report_absence(self, peer: Principal) -> None:
        if capacity := self._view.records.get(key_of(peer, Capacity)):
            self.learn([report_absence(self._me, capacity)])

    def learn(self, wires: Iterable[bytes], source: Principal | None = None) -> bool:
        """Take in records, and tell whether any was news."""
        records = []
        for wire in wires:
            if self._rate_limit.admits(wire, monotonic()):
                for record in self._view.accept_all([wire], self._host.now()):
                    self._rate_limit.count(record)
                    records.append(record)
        self._store.save(records)
        self.spread(records, source)
        return bool(records)

    def compare(self, peer: Identity, theirs: Probed) -> None:
        ours, near = self._view.summary, self._view.is_near(peer.principal)
        if ours.everyone == theirs.everyone and (ours.zone == theirs.zone or not near):
            self._differs_since = None if near else self._differs_since
        elif (
            self._view.layout.flat
            or monotonic() - (self._differs_since or monotonic()) > DIFFERS_FOR_S
            or not near
        ):
            self._differs_since = None
            self.sync_with(peer)
        else:
            self._differs_since = self._differs_since or monotonic()

    def sync_with(self, peer: Identity) -> None:
        self._tasks.start(self._sync(peer), ("sync", peer.principal))

    async def flush(self, timeout_s: float) -> None:
        await asyncio.gather(*(self._tasks.join(("push", peer), timeout_s) for peer in list(self._outgoing)))

    def _publish(self, body: Announcement) -> None:
        self._sequence += 1
        wire = announce(self._me, body, (self._boot, self._sequence))
        if len(wire) > MAX_RECORD_BYTES:
            raise LidcError(
                f"this cluster's apps and attributes take over {MAX_RECORD_BYTES // 1024} KiB to announce"
            )
        self._own[type(body)] = body
        self.learn([wire])

    async def _announce_capacity(self) -> None:
        if (
            isinstance(told := self._own.get(Capacity), Capacity)
            and self._capacity.free_cpus < told.free_cpus
        ):
            await asyncio.sleep(CAPACITY_AFTER_S)
        while self._capacity != self._own.get(Capacity):
            self._publish(self._capacity)
            await asyncio.sleep(CAPACITY_EVERY_S)

    def spread(self, records: list[Record], source: Principal | None = None) -> None:
        me = self._me.principal
        for record in records:
            if (
                isinstance(record.body, Announcement)
                and record.origin == me
                and (
                    record.version > (self._boot, self._sequence)
                    or (source and record.body not in self._own.values())
                )
            ):
                # Our own record from before our state was lost or restored. Peers ignore us until we pass its version.
                self._boot = self._store.next_boot(above=record.version[0])
                self._tasks.start(self._soon_again(None), "outbid")
            elif isinstance(record.body, Absence) and record.prefix == me.prefix and self._view.is_absent(me):
                self._boot = (
                    self._store.next_boot(record.version[0]) if record.version[0] > self._boot else self._boot
                )
                self._tasks.start(self._soon_again(Capacity), "refute")
            self.learnt.emit(record)
        standing = self._links.standing() if records else []
        for record in records:
            for peer in self._targets(record, source, standing):
                if peer not in (source, me) and (peer != record.origin or isinstance(record.body, Absence)):
                    self._send(peer, record)

    def _targets(
        self, record: Record, source: Principal | None, standing: list[Principal]
    ) -> list[Principal]:
        view, me, body = self._view, self._me.principal, record.body
        own = view.layout.zone_of(me)
        # A cluster that is reported absent gets the report, so that it can refute it.
        subject = [view.subject_of(record).principal] if isinstance(body, Absence) else []
        head = view.super_peer(own)
        if view.layout.flat:
            return standing + subject
        # These cannot wait on a super-peer that may be down too, and a goodbye is said only once.
        goodbye = isinstance(body, Profile) and body.left
        urgent = goodbye or isinstance(body, Revocation | Rotation | Succession | Absence)
        ring = standing if head is None or urgent else []
        if head != me:
            # A newcomer's zone is a guess, and may be far away. It is about to dial the landmarks anyway.
            new = isinstance(body, Profile) and record.origin == me and me not in view.layout.groups
            marks = [view.layout.by_tag[key] for key in view.layout.dialable[:LANDMARKS]] if new else []
            return [*ring, *marks, *([head] if head else [])]
        if isinstance(body, Capacity):
            self._gathered[record.key] = record
            self._tasks.start(self._pass_on_gathered(), "gather")
            return []
        members = [peer for peer in own.ring if view.is_usable(peer)]
        from_afar = (
            source is not None
            and not view.is_near(source)
            and source == view.super_peer(view.layout.zone_of(source))
        )
        others = () if isinstance(body, Absence) or from_afar else view.layout.zones
        return [*members, *subject, *filter(None, map(view.super_peer, others))]

    async def _pass_on_gathered(self) -> None:
        while self._gathered:
            gathered, self._gathered = self._gathered, {}
            for peer in filter(self._view.is_usable, self._view.layout.zone_of(self._me.principal).ring):
                for record in gathered.values():
                    if peer not in (record.origin, self._me.principal):
                        self._send(peer, record)
            await asyncio.sleep(GATHER_S)

    def _send(self, peer: Principal, record: Record) -> None:
        self._outgoing.setdefault(peer, {})[record.key] = record
        if ("push", peer) not in self._tasks:
            self._tasks.start(self._push(peer), ("push", peer))

    async def _soon_again(self, kind: type[Announcement] | None) -> None:
        await asyncio.sleep(CAPACITY_EVERY_S)
        self.announce_again(kind)

    async def _push(self, peer: Principal) -> None:
        try:
            await self._links.reach(peer)
            while (waiting := self._outgoing[peer]) and peer in self._view.clusters:
                records = batch(waiting.values())
                for key in list(islice(waiting, len(records.records))):
                    del waiting[key]
                await self._caller.call(self._view.clusters[peer].identity, PUSH, records)
        except LidcError:
            self.push_failed.emit(peer)
        finally:
            del self._outgoing[peer]

    async def _sync(self, peer: Identity) -> None:
        view = self._view
        with suppress(LidcError):
            await self._links.reach(peer.principal)
            buckets = list(range(BUCKETS if view.is_near(peer.principal) else BUCKETS - 1))
            if len(view.records) > LISTED_WHOLE:
                theirs = (await self._caller.call(peer, COMPARE, Nothing())).digests
                buckets = [bucket for bucket in buckets if theirs[bucket] != view.buckets[bucket]]
            for _ in range(MAX_SYNC_ROUNDS if buckets else 0):
                answer = await self._caller.call(peer, SYNC, known_to(view, buckets))
                if self.left or not (self.learn(answer.records, peer.principal) and answer.more):
                    return

    async def _pushed(self, asked: Asked[Records]) -> Nothing:
        if not self.left:
            self.learn(asked.body.records, asked.by)
        return Nothing()

    async def _compared(self, asked: Asked[Nothing]) -> BucketDigests:
        return BucketDigests(tuple(self._view.buckets))

    async def _synced(self, asked: Asked[Known]) -> Records:
        theirs, buckets = asked.body.versions, set(asked.body.buckets or range(BUCKETS))
        wanted = (record for record in self._view.records.values() if record.bucket in buckets)
        return batch(
            record for record in wanted if record.key not in theirs or theirs[record.key] < record.version
        )
