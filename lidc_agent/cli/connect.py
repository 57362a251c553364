"""Opens the folder and the session that the command line names."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from lidc_agent.cli.progress import Terminal
from lidc_agent.client.session import Session
from lidc_agent.folder.layout import Folder
from lidc_agent.host.allocator import reuse_buffers
from lidc_agent.protocol.admin import RELOAD
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Role

T = TypeVar("T")
SETTLE_S = 0.5


def chosen_folder() -> Folder:
    return Folder(click.get_current_context().meta.get("dir"))


def in_session(work: Callable[[Session], Awaitable[T]], role: Role = "user") -> T:
    async def run() -> T:
        via = click.get_current_context().meta.get("via")
        session = Session.of(chosen_folder(), role, via, Terminal(), SETTLE_S)
        try:
            return await work(session)
        finally:
            await session.close()

    reuse_buffers()
    return asyncio.run(run())


def reload_agent(folder: Folder) -> bool:
    """Tell the agent to reload its folder now. Returns whether an agent is running."""
    if running := folder.agent_is_running():
        in_session(lambda session: session.call(RELOAD, Nothing()), "agent")
    return running
