"""Datasets between agents: serving what we hold, and getting a copy from the nearest who has one."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import KeyedLocks
from lidc_agent.lake import files
from lidc_agent.lake.access.delegations import ActiveDelegations
from lidc_agent.lake.access.permits import Right, check_read
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.blobs import Damaged
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.integrity import Integrity
from lidc_agent.lake.partial import blaming, from_any, read_from, reporting_damage
from lidc_agent.lake.space import Account
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Ticket
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.lake import Opened, Read
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.pipeline import Span
from lidc_agent.rpc.transfers import IDLE_S
from lidc_agent.trust.keys import Untrusted
from lidc_agent.units import format_size

log = logging.getLogger(__name__)

LOGGED_BYTES = 2**16
# Gives what to show a holder, and who besides the origin may be one.
Sources = Callable[[], Awaitable[tuple[Read, Sequence[Principal]]]]


@dataclass
class Meter:
    """How the fetching of one dataset goes."""

    holder: Principal | None = None
    done_bytes: int = 0
    # What has crossed the network, and how long that took.
    moved_bytes: int = 0
    moved_s: float = 0.0

    def add(self, size_bytes: int) -> None:
        self.done_bytes += size_bytes


class Exchange:
    def __init__(
        self,
        node: Node,
        catalog: Catalog,
        contents: Contents,
        holders: Holders,
        withdrawals: Withdrawals,
        integrity: Integrity,
        delegations: ActiveDelegations,
    ) -> None:
        self._delegations = delegations
        self._node = node
        self._catalog = catalog
        self._contents = contents
        self._holders = holders
        self._withdrawals = withdrawals
        self._integrity = integrity
        self._fetching = KeyedLocks()
        node.rpc.serve(lake.READ, self._read)
        node.rpc.serve(lake.USER_READ, self._read)

    def has(self, right: Right) -> bool:
        return right.origin == self._node.me or any(
            self._contents.find(right.origin, d) for d in right.digests
        )

    async def held(self, right: Right) -> Content | None:
        """An origin looks again at who may read it. Another holder goes by the permit, unless that is void."""
        if right.origin == self._node.me:
            dataset = await self._catalog.find(right.manifest.name, right.permit.user)
            return dataset.content if dataset.manifest.digest == right.manifest.digest else None
        if self._withdrawals.voids(right):
            return None
        for digest, inner in zip(right.digests, ("", right.permit.inner), strict=False):
            if number := self._contents.find(right.origin, digest):
                self._contents.touch(number)
                self._withdrawals.note_copy(number, right, right.permit.withdrawals)
                with suppress(LidcError):
                    return (await self._contents.load(number)).part(inner)
        return None

    async def stage(
        self, right: Right, org: Org, sources: Sources, meter: Meter, target: Path, link: bool
    ) -> None:
        """Put a job's input at `target`. Jobs that want the same one wait for one transfer."""
        async with self._fetching.hold((right.origin, right.manifest.digest)):
            held = await self.held(right)
            content = held or await self.fetch(right, Account(right.origin, org), sources, meter)
            if right.origin != self._node.me and content.listing.times_digest != right.manifest.times_digest:
                content = await self._with_origins_times(content, right, org, sources)
        try:
            await self._contents.stage(content, target, link, verify=held is not None)
        except Damaged:
            if right.origin == self._node.me:
                if not content.root:
                    await self._integrity.require_sound(right.manifest, content, afresh=True, wait_s=None)
                raise
            content = await self.fetch(right, Account(right.origin, org), sources, meter)
            await self._contents.stage(content, target, link, verify=True)

    async def _with_origins_times(self, copy: Content, right: Right, org: Org, sources: Sources) -> Content:
        """The files were touched since this copy was made. Only the listing is fetched, as the bytes are here."""

        async def origin_alone() -> tuple[Read, Sequence[Principal]]:
            return (await sources())[0], ()

        if self._node.view.is_usable(right.origin):
            with suppress(LidcError), self._contents.using(copy.id):
                return await self.fetch(right, Account(right.origin, org), origin_alone, Meter())
        return copy

    async def fetch(self, right: Right, account: Account, sources: Sources, meter: Meter) -> Content:
        node, manifest = self._node, right.manifest

        async def attempt(holder: Principal) -> Content:
            async def ask(suspect: bool = False) -> Opened:
                current = read if monotonic() - asked_at < IDLE_S else (await sources())[0]
                return await node.rpc.call(holder, lake.READ, replace(current, suspect=suspect))

            # The origin looks again at who may read, so what it gives is good also under an earlier permit.
            as_of = max(
                right.permit.withdrawals, self._withdrawals.announced(holder) if holder == right.origin else 0
            )
            node.rpc.expect(holder, manifest.size_bytes)
            listing, pull = await read_from(manifest, holder, ask, partial(self._timed, meter))
            meter.holder, meter.done_bytes = holder, 0
            before = meter.moved_bytes
            try:
                with blaming(manifest, holder):
                    async with reporting_damage(partial(ask, suspect=True)):
                        content = await self._contents.receive(account, listing, pull, meter.add)
                self._withdrawals.note_copy(content.id, right, as_of)
                return content
            finally:
                if (moved := meter.moved_bytes - before) >= LOGGED_BYTES:
                    log.info("fetched %s of %s from %s", format_size(moved), manifest.name.short, holder)

        (read, others), asked_at = await sources(), monotonic()
        holders = self._holders.nearest(right.origin, others)
        return await from_any((holder for holder in holders if holder != node.me), attempt)

    async def _timed(
        self, meter: Meter, holder: Principal, ticket: Ticket, spans: Sequence[Span]
    ) -> AsyncGenerator[bytes, None]:
        began = monotonic() - meter.moved_s
        async with aclosing(self._node.rpc.fetch(holder, ticket, spans)) as pieces:
            async for piece in pieces:
                meter.moved_bytes, meter.moved_s = meter.moved_bytes + len(piece), monotonic() - began
                yield piece

    async def _read(self, asked: Asked[Read]) -> Opened:
        node, granter = self._node, self._node.view.successions.granter
        right, delegation = check_read(asked.body, asked.by, node.view.keyring, granter, node.host.now())
        if (
            delegation
            and delegation.job
            and granter(right.permit.agent) == node.me
            and delegation not in self._delegations
        ):
            raise Untrusted(f"{asked.by} holds no grant for that dataset")
        name = right.manifest.name.short
        if (content := await self.held(right)) is None:
            raise LidcError(f"{node.me} no longer has {name}")
        listing, source = content.listing, self._contents.source(content)
        if right.origin == node.me and not content.root:
            await self._integrity.require_sound(right.manifest, content, afresh=asked.body.suspect)
        elif missing := await asyncio.to_thread(files.first_missing, listing, source):
            cause = "since it was published in place" if content.root else "in its lake"
            raise LidcError(f"{files.joined(name, missing.path)} has changed or gone at {node.me}, {cause}")
        if right.origin == node.me:
            self._holders.note(node.me, right.manifest.digest, asked.by)
        return Opened(
            listing, node.transfers.offer(asked.by, listing.size_bytes, files.reader(listing, source))
        )
