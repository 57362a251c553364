"""Runs every check in order. A check that cannot run is reported as a finding, and the others still run."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress

from lidc_agent.backends.interface import Finding
from lidc_agent.client.session import Session
from lidc_agent.doctor import folder as own
from lidc_agent.doctor import peers, trial
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import addresses_of
from lidc_agent.host.clock import Host
from lidc_agent.net.sockets import dial_plain
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW


async def findings(folder: Folder) -> AsyncIterator[Finding]:
    try:
        is_agent = not folder.settings.agents
        for finding in own.settings(folder):
            yield finding
    except LidcError as error:
        yield Finding("settings", "problem", str(error))
        return
    for finding in (*own.certificates(folder, time.time()), *(own.storage(folder) if is_agent else ())):
        yield finding
    own_checks = [("backend", trial.backend), ("nfd", _nfd), ("standby", _standbys)]
    for subject, check in own_checks * is_agent + [("agent", _running)]:
        try:
            async for finding in check(folder):
                yield finding
        except (LidcError, OSError) as error:
            yield Finding(subject, "problem", str(error))


async def _nfd(folder: Folder) -> AsyncIterator[Finding]:
    if nfd := folder.settings.ndn.nfd:
        (await dial_plain(nfd)).close()
        yield Finding("nfd", "ok", f"{nfd} takes connections")


async def _standbys(folder: Folder) -> AsyncIterator[Finding]:
    with suppress(LidcError):  # A damaged database or key is a finding already.
        for finding in own.standbys(folder, Host()):
            yield finding


async def _running(folder: Folder) -> AsyncIterator[Finding]:
    is_agent = not folder.settings.agents
    if is_agent and not folder.agent_is_running():
        for finding in own.port(folder):
            if not folder.agent_is_running():  # It may have been started a moment ago.
                yield finding
        yield Finding(
            "agent", "warning", "not running, so peers and the clock are unchecked; start `lidc agent`"
        )
        return
    user = Session.of(folder)
    try:
        seen = await user.call(OVERVIEW, Nothing())
    finally:
        await user.close()
    yield Finding("agent", "ok", f"{seen.agent} answers")
    for warning in seen.warnings:
        yield Finding("trust", "warning", warning)
    if is_agent:
        admin = Session.of(folder, "agent")
        try:
            for finding in await peers.findings(admin, seen, addresses_of(folder)):
                yield finding
        finally:
            await admin.close()
