"""What a user asks of the lake that takes long: a put, from their disk or in place, and a pinned copy."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake import files
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.holders import Holders
from lidc_agent.lake.pins import Pins
from lidc_agent.lake.resolve import Resolver
from lidc_agent.lake.space import Account
from lidc_agent.lake.steps import stepwise
from lidc_agent.lake.transfer import Exchange, Meter
from lidc_agent.matching.data_rules import may_hold_copy, public_description
from lidc_agent.matching.rules import expression
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import DataName, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Awaited, Described, Pin, Put, Read, Reference, Stored
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import Identity

MAX_AT_ONCE_PER_USER = 64
# How long an outcome waits for its user to ask.
OUTCOME_S = 30.0


class _Work(Meter):
    total_bytes = 0
    outcome: Manifest | LidcError | None = None


class Putting:
    def __init__(
        self,
        node: Node,
        pins: Pins,
        catalog: Catalog,
        contents: Contents,
        resolver: Resolver,
        holders: Holders,
        exchange: Exchange,
        roots_of: Callable[[Identity], Sequence[Path]],
    ) -> None:
        """`roots_of` gives the folders under which a user may publish in place."""
        self._node = node
        self._pins = pins
        self._catalog = catalog
        self._contents = contents
        self._resolver = resolver
        self._holders = holders
        self._exchange = exchange
        self._roots_of = roots_of
        self._tasks = Tasks()
        self._under_way: Counter[Principal] = Counter()
        self._works: dict[tuple[Principal, bytes], _Work] = {}
        node.rpc.serve(
            lake.PUT, lambda asked: self._begin(asked.by, asked.body.id, partial(self._put, asked))
        )
        node.rpc.serve(
            lake.PIN, lambda asked: self._begin(asked.by, asked.body.id, partial(self._pin, asked))
        )
        node.rpc.serve(lake.AWAIT_PUT, self._await)

    async def close(self) -> None:
        await self._tasks.close()

    def copies_of(self, user: Principal) -> list[Described]:
        return [Described(pin.manifest, lake.Access(pinned=True), copy=True) for pin in self._pins.all(user)]

    async def _begin(
        self, user: Principal, work_id: bytes, do: Callable[[_Work], Awaitable[Manifest]]
    ) -> Stored:
        async def run(work: _Work) -> None:
            try:
                work.outcome = await do(work)
            except LidcError as error:
                work.outcome = error.with_traceback(None)
            finally:
                self._under_way[user] -= 1
                asyncio.get_running_loop().call_later(OUTCOME_S, self._works.pop, key)

        if (key := (user, work_id)) not in self._works:
            if self._under_way[user] >= MAX_AT_ONCE_PER_USER:
                raise Unreachable(f"{user} already has {MAX_AT_ONCE_PER_USER} uploads under way")
            self._under_way[user] += 1
            self._works[key] = _Work()
            self._tasks.start(run(self._works[key]), key)
        return await self._outcome(key)

    async def _await(self, asked: Asked[Awaited]) -> Stored:
        return await self._outcome((asked.by, asked.body.id))

    async def _outcome(self, key: tuple[Principal, bytes]) -> Stored:
        await self._tasks.join(key, HOLD_S / 2)
        if (work := self._works.get(key)) is None:
            raise Unreachable("the upload was cut off by a restart of the agent")
        if isinstance(work.outcome, LidcError):
            raise work.outcome
        if work.outcome is None and key not in self._tasks:
            raise LidcError(f"{self._node.me} had an internal error; see its log")
        return Stored(work.outcome, work.done_bytes, work.total_bytes)

    async def _put(self, asked: Asked[Put], work: _Work) -> Manifest:
        user, put, name = asked.by, asked.body, DataName.parse(asked.body.name)
        name.check_fit_for(user)
        if put.require:
            expression(put.require, "--require")
        self._catalog.check_writable(name.path, user)
        if put.source is None:
            content = await self._in_place(put, asked.signer, work)
        else:
            pull = partial(self._node.transfers.fetch, user, put.source.ticket, via=asked.face)
            work.total_bytes = put.source.listing.size_bytes
            content = await self._contents.receive(Account.of(user), put.source.listing, pull, work.add)
        return self._catalog.record(name.path, user, content, put.require)

    async def _in_place(self, put: Put, user: Identity, work: _Work) -> Content:
        path, roots = await asyncio.to_thread(Path("/", put.in_place).resolve), self._roots_of(user)
        if not any(path.is_relative_to(root) for root in roots) or path == path.parent:
            allowed = f"only under {', '.join(map(str, roots))}" if roots else "nothing"
            raise LidcError(
                f"{self._node.me} lets {user.principal} publish {allowed} in place; "
                "its admin can add the folder to `in_place` under [lake] in lidc.toml"
            )
        steps = files.list_path(
            path, put.selection, files.beneath(path), lambda size: setattr(work, "total_bytes", size)
        )
        return self._contents.in_place(user.principal, await stepwise(steps, work.add), str(path))

    async def _pin(self, asked: Asked[Pin], work: _Work) -> Manifest:
        user, name, reference = asked.by, DataName.parse(asked.body.name), Reference(asked.body.name)
        if not asked.body.pinned and (manifest := self._pins.remove(user, name)):
            return manifest
        right = await self._resolver.right(reference, user, asked.proof)
        if right.origin == self._node.me:
            kept = self._catalog.owned(name, user, "pinned or unpinned")
            self._catalog.set_access(name.path, user, replace(kept.access, pinned=asked.body.pinned))
            return kept.manifest
        if not asked.body.pinned:
            raise LidcError(f"{user} has pinned no copy of {name.short} at {self._node.me}")
        view, me = self._node.view, self._node.me
        ours = view.clusters[me]
        here = public_description(
            me, ours.profile, self._node.host.now(), view.rtt_ms(ours), view.layout.groups.get(me)
        )
        if not may_hold_copy(here, right.permit.rules, user):
            raise LidcError(
                f"{name.short} may not go to {self._node.me}: it requires {right.permit.rules[0].expr[:500]}"
            )

        async def sources() -> tuple[Read, list[Principal]]:
            return Read(right.wire), self._holders.of(right)

        work.total_bytes = right.manifest.size_bytes
        account = Account(right.origin, user.org, user.name)
        content = await self._exchange.fetch(right, account, sources, work)
        await self._contents.charge(content.id, account)
        self._pins.add(user, right, content.id)
        self._holders.note(right.origin, right.manifest.digest, self._node.me)
        return right.manifest
