"""Tells a user what her own jobs have used."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.matching.store import UsageStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import control
from lidc_agent.protocol.control import AttemptUsages, UsageQuery, UsageTotals
from lidc_agent.rpc.callee import Asked

T = TypeVar("T")


def serve_own_usage(rpc: Rpc, folder: Folder, host: Host) -> None:
    one_query = asyncio.Lock()

    async def in_thread(read: Callable[[UsageStore], T]) -> T:
        def work() -> T:
            with closing(folder.database()) as database:
                return read(UsageStore(database, host))

        async with one_query:
            return await asyncio.to_thread(work)

    async def totals(asked: Asked[UsageQuery]) -> UsageTotals:
        return UsageTotals(tuple(await in_thread(lambda usage: usage.report(asked.body, str(asked.by)))))

    async def attempts(asked: Asked[UsageQuery]) -> AttemptUsages:
        return await in_thread(lambda usage: usage.attempts(asked.body, str(asked.by)))

    rpc.serve(control.OWN_USAGE, totals)
    rpc.serve(control.OWN_ATTEMPTS, attempts)
