"""Reads other agents' withdrawals and deletes our copies of those datasets. Also serves our own list to them."""

import logging
from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.access.permit_cache import PermitCache
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.cache import Cache
from lidc_agent.lake.store.pins import Pinned, PinStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster, View
from lidc_agent.protocol import lake
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import MAX_WITHDRAWALS, Reference, Renew, Withdrawn, WithdrawnSince
from lidc_agent.rpc.callee import Asked

log = logging.getLogger(__name__)


class WithdrawalSync:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        withdrawals: Withdrawals,
        cache: Cache,
        permits: PermitCache,
        pins: PinStore,
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._withdrawals = withdrawals
        self._cache = cache
        self._permits = permits
        self._pins = pins
        self._tasks = Tasks()
        self._rpc.serve(lake.WITHDRAWN, self._serve_list)
        self._view.cluster_changed.connect(self._follow)

    async def close(self) -> None:
        await self._tasks.close()

    async def review(self) -> None:
        """Catch up with every origin, and retry what failed because an origin was down or a copy was in use."""
        for cluster in self._view.clusters.values():
            self._follow(cluster)
        await self._cache.discard(self._withdrawals.withdrawn_copies())
        self._tasks.start(self._renew_old_permits(), "permits")

    def _follow(self, cluster: Cluster) -> None:
        origin = cluster.principal
        if self._is_behind(origin) and (
            self._cache.has_copies_of(origin) or self._permits.has_any_of(origin)
        ):
            self._tasks.start(self._catch_up(origin), origin)

    def _is_behind(self, origin: Principal) -> bool:
        announced = self._withdrawals.announced(origin)
        usable = origin != self._rpc.me and self._view.is_usable(origin)
        return bool(announced) and usable and announced > self._withdrawals.known(origin)

    async def _catch_up(self, origin: Principal) -> None:
        try:
            while self._is_behind(origin):
                await self._read_page(origin)
                await self._cache.discard(self._withdrawals.withdrawn_copies())
        except (LidcError, OSError) as error:
            log.debug("could not read what %s has withdrawn: %s", origin, error)

    async def _read_page(self, origin: Principal) -> None:
        announced, known = self._withdrawals.announced(origin), self._withdrawals.known(origin)
        page = (await self._rpc.call(origin, lake.WITHDRAWN, WithdrawnSince(known))).withdrawals
        last = max((withdrawal.number for withdrawal in page), default=known)
        is_last = len(page) < MAX_WITHDRAWALS or last <= known
        if is_last:
            # Renew before saving the page, so that the page is read again if a renewal fails.
            for pin in self._pins.all():
                if pin.origin == origin:
                    await self._renew(pin)
        self._withdrawals.note(origin, page, max(last, announced) if is_last else last)

    async def _renew_old_permits(self) -> None:
        """A pinned copy must work while its origin is down, however long ago it was last used."""
        for pin in self._pins.all():
            right = self._permits.latest(Reference(str(pin.manifest.name)), pin.user)
            is_old = right and self._permits.is_due_for_renewal(right)
            if is_old and self._view.is_usable(pin.origin):
                with suppress(LidcError):
                    await self._renew(pin)

    async def _renew(self, pin: Pinned) -> None:
        """A pinned copy stays for as long as its user may read the dataset."""
        name = pin.manifest.name
        reference = Reference(str(name))
        last = self._permits.latest(reference, pin.user)
        renewed = await self._rpc.call(
            pin.origin, lake.RENEW_PERMIT, Renew(pin.user, pin.signed_manifest, last.wire if last else b"")
        )
        if not renewed.readable:
            log.info(
                "dropping %s's pinned copy of %s, which its owner has removed or stopped sharing",
                pin.user,
                name.short,
            )
            self._pins.remove(pin.user, name)
        elif renewed.permit:
            right = self._permits.verify(renewed.permit)
            if (right.origin, right.permit.user, right.manifest.name) == (pin.origin, pin.user, name):
                self._permits.add({reference: right})

    async def _serve_list(self, asked: Asked[WithdrawnSince]) -> Withdrawn:
        return Withdrawn(tuple(self._withdrawals.since(asked.body.number, MAX_WITHDRAWALS)))
