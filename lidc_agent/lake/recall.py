"""Deletes our copies of datasets that their keepers have withdrawn, and tells other holders what we have withdrawn."""

import logging
from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.contents import Contents
from lidc_agent.lake.permit_cache import PermitCache
from lidc_agent.lake.permits import PERMIT_S, check_permit
from lidc_agent.lake.pins import Pinned, Pins
from lidc_agent.lake.withdrawals import Withdrawals
from lidc_agent.overlay.node import Node
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol import lake
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import MAX_WITHDRAWALS, Reference, Renew, Withdrawn, WithdrawnSince
from lidc_agent.rpc.callee import Asked

log = logging.getLogger(__name__)


class Recall:
    def __init__(
        self, node: Node, withdrawals: Withdrawals, contents: Contents, permits: PermitCache, pins: Pins
    ) -> None:
        self._node = node
        self._withdrawals = withdrawals
        self._contents = contents
        self._permits = permits
        self._pins = pins
        self._tasks = Tasks()
        node.rpc.serve(lake.WITHDRAWN, self._asked)
        node.view.cluster_changed.connect(self._follow)

    async def close(self) -> None:
        await self._tasks.close()

    async def review(self) -> None:
        """Also finishes what was put off, because a keeper was down or a copy in use."""
        for cluster in self._node.view.clusters.values():
            self._follow(cluster)
        await self._contents.discard(self._withdrawals.withdrawn_copies())
        self._tasks.start(self._renew_old_permits(), "permits")

    def _follow(self, cluster: Cluster) -> None:
        keeper = cluster.principal
        if self._is_behind(keeper) and (
            self._contents.has_copies_of(keeper) or self._permits.has_any_of(keeper)
        ):
            self._tasks.start(self._catch_up(keeper), keeper)

    def _is_behind(self, keeper: Principal) -> bool:
        announced = self._withdrawals.announced(keeper)
        usable = keeper != self._node.me and self._node.view.is_usable(keeper)
        return bool(announced) and usable and announced > self._withdrawals.known(keeper)

    async def _catch_up(self, keeper: Principal) -> None:
        try:
            while self._is_behind(keeper):
                await self._read_page(keeper)
                await self._contents.discard(self._withdrawals.withdrawn_copies())
        except (LidcError, OSError) as error:
            log.debug("could not read what %s has withdrawn: %s", keeper, error)

    async def _read_page(self, keeper: Principal) -> None:
        announced, known = self._withdrawals.announced(keeper), self._withdrawals.known(keeper)
        page = (await self._node.rpc.call(keeper, lake.WITHDRAWN, WithdrawnSince(known))).withdrawals
        last = max((withdrawal.number for withdrawal in page), default=known)
        is_last = len(page) < MAX_WITHDRAWALS or last <= known
        if is_last:
            # Before the page is noted, so that a failure here has it all done again.
            for pin in self._pins.all():
                if pin.keeper == keeper:
                    await self._renew(pin)
        self._withdrawals.note(keeper, page, max(last, announced) if is_last else last)

    async def _renew_old_permits(self) -> None:
        """A pinned copy must work while its keeper is down, however long ago it was last used."""
        for pin in self._pins.all():
            right = self._permits.latest(Reference(str(pin.manifest.name)), pin.user)
            is_old = right and right.has_expired(self._node.host.now() + PERMIT_S / 2)
            if is_old and self._node.view.is_usable(pin.keeper):
                with suppress(LidcError):
                    await self._renew(pin)

    async def _renew(self, pin: Pinned) -> None:
        """A pinned copy stays for as long as its user may read the dataset."""
        node, name = self._node, pin.manifest.name
        last = self._permits.latest(reference := Reference(str(name)), pin.user)
        renewed = await node.rpc.call(
            pin.keeper, lake.RENEW_PERMIT, Renew(pin.user, pin.signed_manifest, last.wire if last else b"")
        )
        if not renewed.readable:
            log.info("dropping %s's pinned copy of %s, which its owner has taken back", pin.user, name.short)
            self._pins.remove(pin.user, name)
        elif renewed.permit:
            right = check_permit(renewed.permit, node.view.keyring, node.host.now())
            if (right.keeper, right.permit.user, right.manifest.name) == (pin.keeper, pin.user, name):
                self._permits.add(reference, right)

    async def _asked(self, asked: Asked[WithdrawnSince]) -> Withdrawn:
        return Withdrawn(tuple(self._withdrawals.since(asked.body.number, MAX_WITHDRAWALS)))
