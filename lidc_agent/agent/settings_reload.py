"""Reads lidc.toml again while the agent runs. Unlike apps and policies, it is read only when the admin asks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import base_profile
from lidc_agent.folder.settings_changes import changed_keys, flattened, reloaded
from lidc_agent.host.audit import Audit

log = logging.getLogger(__name__)


class NotReloaded(LidcError):
    """lidc.toml has a mistake, so the old settings stay."""


async def reload_settings(folder: Folder, audit: Audit, apply: Callable[[], Awaitable[None]], by: str) -> str:
    """`apply` passes the folder's new settings on to the parts of the agent. `by` is empty for a signal."""
    written = Folder(folder.root, folder.storage)
    try:
        await asyncio.to_thread(
            base_profile, written
        )  # It finds the mistakes that reading the settings does not.
    except (LidcError, OSError) as error:
        text = f"not reloaded, so the old settings stay: {error}"
        raise NotReloaded(_report(audit, logging.WARNING, text, by)) from None
    before = flattened(folder.settings)
    folder.settings, folder.settings_file = reloaded(folder.settings, written.settings), written.settings_file
    await apply()
    folder.remember_settings()
    in_force = flattened(folder.settings)
    applied, waiting = changed_keys(before, in_force), changed_keys(in_force, flattened(written.settings))
    text = f"reloaded; {'now in force: ' + ', '.join(applied) if applied else 'nothing new is in force'}"
    if waiting:
        text += f"; restart the agent for: {', '.join(waiting)}"
    return _report(audit, logging.WARNING if waiting else logging.INFO, text, by)


def _report(audit: Audit, level: int, text: str, by: str) -> str:
    log.log(level, "lidc.toml %s", text)
    with suppress(Unwritable):  # A smaller cache may be the admin's way out of a full disk.
        audit.record("settings", "lidc.toml", f"{text}; by {by}" if by else text)
    return f"lidc.toml {text}"
