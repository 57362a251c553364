"""Finds the content that a permit names in this lake, and serves it to other agents and to users' programs."""

import asyncio
from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.lake import files
from lidc_agent.lake.access.delegations import ActiveDelegations
from lidc_agent.lake.access.permits import Right, check_read
from lidc_agent.lake.access.withdrawals import Withdrawals
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.integrity import Integrity
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import lake
from lidc_agent.protocol.data import Listing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Opened, Read
from lidc_agent.rpc.callee import Asked
from lidc_agent.rpc.transfers import Reader
from lidc_agent.trust.keys import Untrusted


class LocalCopies:
    def __init__(
        self,
        me: Principal,
        catalog: Catalog,
        contents: Contents,
        withdrawals: Withdrawals,
        integrity: Integrity,
    ) -> None:
        self._me = me
        self._catalog = catalog
        self._contents = contents
        self._withdrawals = withdrawals
        self._integrity = integrity

    def has(self, right: Right) -> bool:
        return right.origin == self._me or any(self._contents.find(right.origin, d) for d in right.digests)

    async def held(self, right: Right) -> Content | None:
        """The origin checks again who may read it. Any other holder trusts the permit, unless that is void."""
        if right.origin == self._me:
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

    async def check_constraint(self, right: Right) -> None:
        """A job is placed by the constraints in its permits, and the owner may have set another since then."""
        if right.origin != self._me:
            return
        name = right.manifest.name
        require = (await self._catalog.find(name, right.permit.user)).whole.access.require
        if require and require not in (rule.expr for rule in right.permit.rules):
            raise LidcError(f"{name.short} has a new --require since this job was submitted; submit it again")

    async def open(self, right: Right, suspect: bool) -> tuple[Listing, Reader]:
        """Check the files before they are served. `suspect` means that a reader has just got a bad chunk."""
        name = right.manifest.name.short
        if (content := await self.held(right)) is None:
            raise LidcError(f"{self._me} no longer has {name}")
        listing, source = content.listing, self._contents.source(content)
        if right.origin == self._me and not content.root:
            await self._integrity.require_sound(right.manifest, content, afresh=suspect)
        elif missing := await asyncio.to_thread(files.first_missing, listing, source):
            cause = "since it was published in place" if content.root else "in its lake"
            raise LidcError(f"{files.joined(name, missing.path)} has changed or gone at {self._me}, {cause}")
        return listing, files.reader(listing, source)

    async def explain_damage(self, right: Right, content: Content) -> None:
        """Check one of our own datasets that failed to stage, and raise an error that says how to repair it."""
        if not content.root:
            await self._integrity.require_sound(right.manifest, content, afresh=True, wait_s=None)


class ReadServer:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        copies: LocalCopies,
        holders: Holders,
        delegations: ActiveDelegations,
        host: Host,
    ) -> None:
        self._rpc = rpc
        self._view = view
        self._copies = copies
        self._holders = holders
        self._delegations = delegations
        self._host = host
        rpc.serve(lake.READ, self._read)
        rpc.serve(lake.USER_READ, self._read)

    async def _read(self, asked: Asked[Read]) -> Opened:
        me, granter = self._view.me, self._view.successions.granter
        right, delegation = check_read(asked.body, asked.by, self._view.keyring, granter, self._host.now())
        we_are_home = granter(right.permit.agent) == me
        if delegation and delegation.job and we_are_home and delegation not in self._delegations:
            raise Untrusted(f"{asked.by} holds no grant for that dataset")
        if delegation and delegation.job:
            await self._copies.check_constraint(right)
        listing, reader = await self._copies.open(right, asked.body.suspect)
        if right.origin == me:
            self._holders.note(me, right.manifest.digest, asked.by)
        return Opened(listing, self._rpc.transfers.offer(asked.by, listing.size_bytes, reader))
