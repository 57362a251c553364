"""The parts of the agent that the web layer reads. Whatever it does for a user goes through that user's session."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from typing import TypeVar

from lidc_agent.folder.layout import Folder
from lidc_agent.home.service import Home
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.overlay.view import View
from lidc_agent.runner.service import Runner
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
    home: Home
    runner: Runner
    bearers: Bearers

    async def survey(self, read: Callable[[Database], T]) -> T:
        """For a query over a whole table, which must stay off the event loop."""

        def work() -> T:
            with closing(self.folder.database()) as database:
                return read(database)

        return await asyncio.to_thread(work)
