"""The parts of the agent that the web layer reads. Whatever it does for a user goes through that user's session."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from typing import TypeVar

from lidc_agent.backends.interface import Supply
from lidc_agent.folder.layout import Folder
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.pending_reasons import PendingReasons
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Org
from lidc_agent.protocol.resources import Resources
from lidc_agent.runner.oversight import Oversight
from lidc_agent.runner.pausing import Pausing
from lidc_agent.tes.store import TaskStore
from lidc_agent.trust.bearers import Bearers
from lidc_agent.trust.chain import Credential

T = TypeVar("T")


def release() -> str:
    try:
        return metadata.version("lidc-agent")
    except metadata.PackageNotFoundError:  # It runs from a copy of the source.
        return "unknown"


@dataclass(frozen=True)
class Parts:
    folder: Folder
    view: View
    credential: Credential
    host: Host
    jobs: JobStore
    epochs: Epochs
    pending_reasons: PendingReasons
    # What each attempt on this cluster holds, with its org.
    held: Callable[[], list[tuple[Org, Resources]]]
    supply: Callable[[], Supply]
    bearers: Bearers
    tes_tasks: TaskStore
    oversight: Oversight
    pausing: Pausing
    # Takes `USER@ORG` or an org, whether to bar it, and who asks. Returns what was done.
    set_barred: Callable[[str, bool, str], Awaitable[str]]
    # Takes who asks. Returns what is now in force.
    reload_settings: Callable[[str], Awaitable[str]]

    async def read_in_thread(self, read: Callable[[Database], T]) -> T:
        """Run a slow query in a thread, on a connection of its own."""

        def work() -> T:
            with closing(self.folder.database()) as database:
                return read(database)

        return await asyncio.to_thread(work)
