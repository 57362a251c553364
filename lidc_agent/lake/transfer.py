"""Fetches a dataset from the nearest cluster that holds it, and stages it as a job's input."""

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
from lidc_agent.lake.access.permits import Right
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.blobs import Damaged
from lidc_agent.lake.cache import Cache
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.copies import LocalCopies
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.partial import blaming, from_any, read_from, reporting_damage
from lidc_agent.lake.space import Account
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Ticket
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.lake import Opened, Read
from lidc_agent.rpc.pipeline import Span
from lidc_agent.rpc.transfers import IDLE_S
from lidc_agent.units import format_size

log = logging.getLogger(__name__)

LOGGED_BYTES = 2**16
# Returns the permit to show to a holder, and the clusters besides the origin that may hold a copy.
Sources = Callable[[], Awaitable[tuple[Read, Sequence[Principal]]]]


@dataclass
class Meter:
    """The progress of fetching one dataset."""

    holder: Principal | None = None
    done_bytes: int = 0
    # What has crossed the network, and how long that took.
    moved_bytes: int = 0
    moved_s: float = 0.0

    def add(self, size_bytes: int) -> None:
        self.done_bytes += size_bytes


class Fetcher:
    def __init__(
        self,
        rpc: Rpc,
        copies: LocalCopies,
        contents: Contents,
        cache: Cache,
        holders: Holders,
        withdrawals: Withdrawals,
    ) -> None:
        self._rpc = rpc
        self._copies = copies
        self._contents = contents
        self._cache = cache
        self._holders = holders
        self._withdrawals = withdrawals
        self._fetching = KeyedLocks()

    async def fetch_to_pin(self, right: Right, user: Principal, meter: Meter) -> Content:
        """Fetch a copy that counts against the user's own quota."""

        async def sources() -> tuple[Read, list[Principal]]:
            return Read(right.wire), self._holders.of(right)

        account = Account(right.origin, user.org, user.name)
        content = await self.fetch(right, account, sources, meter)
        await self._cache.charge(content.id, account)
        self._holders.note(right.origin, right.manifest.digest, self._rpc.me)
        return content

    async def stage(
        self, right: Right, org: Org, sources: Sources, meter: Meter, target: Path, link: bool
    ) -> None:
        """Put a job's input at `target`. Jobs that want the same one wait for one transfer."""
        await self._copies.check_constraint(right)
        async with self._fetching.hold((right.origin, right.manifest.digest)):
            held = await self._copies.held(right)
            content = held or await self.fetch(right, Account(right.origin, org), sources, meter)
            if right.origin != self._rpc.me and content.listing.times_digest != right.manifest.times_digest:
                content = await self._with_origins_times(content, right, org, sources)
        try:
            await self._contents.stage(content, target, link, verify=held is not None)
        except Damaged:
            if right.origin == self._rpc.me:
                await self._copies.explain_damage(right, content)
                raise
            content = await self.fetch(right, Account(right.origin, org), sources, meter)
            await self._contents.stage(content, target, link, verify=True)

    async def _with_origins_times(self, copy: Content, right: Right, org: Org, sources: Sources) -> Content:
        """Refresh a copy's modification times, if the origin is up. Only the listing is fetched."""

        async def origin_alone() -> tuple[Read, Sequence[Principal]]:
            return (await sources())[0], ()

        if self._holders.nearest(right.origin, ()):
            with suppress(LidcError), self._cache.using(copy.id):
                return await self.fetch(right, Account(right.origin, org), origin_alone, Meter())
        return copy

    async def fetch(self, right: Right, account: Account, sources: Sources, meter: Meter) -> Content:
        manifest = right.manifest

        async def attempt(holder: Principal) -> Content:
            async def ask(suspect: bool = False) -> Opened:
                current = read if monotonic() - asked_at < IDLE_S else (await sources())[0]
                return await self._rpc.call(holder, lake.READ, replace(current, suspect=suspect))

            # The origin checks access again, so a copy from it is valid as of its latest withdrawal.
            as_of = max(
                right.permit.withdrawals, self._withdrawals.announced(holder) if holder == right.origin else 0
            )
            self._rpc.expect(holder, manifest.size_bytes)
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

        read, others = await sources()
        asked_at = monotonic()
        holders = self._holders.nearest(right.origin, others)
        return await from_any((holder for holder in holders if holder != self._rpc.me), attempt)

    async def _timed(
        self, meter: Meter, holder: Principal, ticket: Ticket, spans: Sequence[Span]
    ) -> AsyncGenerator[bytes, None]:
        began = monotonic() - meter.moved_s
        async with aclosing(self._rpc.fetch(holder, ticket, spans)) as pieces:
            async for piece in pieces:
                meter.moved_bytes += len(piece)
                meter.moved_s = monotonic() - began
                yield piece
