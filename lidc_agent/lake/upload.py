"""Handles `lidc data put`: receives a user's files, or publishes files that are already on the agent's disk."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.lake import files
from lidc_agent.lake.catalog import Catalog
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.operations import Operation, Operations
from lidc_agent.lake.space import Account
from lidc_agent.lake.steps import stepwise
from lidc_agent.matching.rules import expression
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import lake
from lidc_agent.protocol.data import DataName, Manifest
from lidc_agent.protocol.lake import Put
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.chain import Identity


class Uploads:
    def __init__(
        self,
        rpc: Rpc,
        operations: Operations,
        catalog: Catalog,
        contents: Contents,
        roots_of: Callable[[Identity], Sequence[Path]],
    ) -> None:
        """`roots_of` gives the folders under which a user may publish in place."""
        self._rpc = rpc
        self._catalog = catalog
        self._contents = contents
        self._roots_of = roots_of
        operations.serve(lake.PUT, self._put)

    async def _put(self, asked: Asked[Put], operation: Operation) -> Manifest:
        user, put = asked.by, asked.body
        name = DataName.parse(put.name)
        name.check_fit_for(user)
        if put.require:
            expression(put.require, "--require")
        self._catalog.check_writable(name.path, user)
        if put.source is None:
            content = await self._in_place(put, asked.signer, operation)
        else:
            pull = partial(self._rpc.transfers.fetch, user, put.source.ticket, via=asked.face)
            operation.total_bytes = put.source.listing.size_bytes
            content = await self._contents.receive(Account.of(user), put.source.listing, pull, operation.add)
        return self._catalog.record(name.path, user, content, put.require)

    async def _in_place(self, put: Put, user: Identity, operation: Operation) -> Content:
        path = await asyncio.to_thread(Path("/", put.in_place).resolve)
        roots = self._roots_of(user)
        if not any(path.is_relative_to(root) for root in roots) or path == path.parent:
            allowed = f"only under {', '.join(map(str, roots))}" if roots else "nothing"
            raise LidcError(
                f"{self._rpc.me} lets {user.principal} publish {allowed} in place; "
                "its admin can add the folder to `in_place` under [lake] in lidc.toml"
            )
        steps = files.list_path(
            path, put.selection, files.beneath(path), lambda size: setattr(operation, "total_bytes", size)
        )
        return self._contents.in_place(user.principal, await stepwise(steps, operation.add), str(path))
