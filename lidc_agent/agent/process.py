"""Runs an agent as a process on a real machine, with real sockets and signals."""

import asyncio
import errno
import gc
import logging
import resource
import signal
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from lidc_agent.agent import http, login
from lidc_agent.agent.settings_reload import NotReloaded
from lidc_agent.agent.spare_room import SpareRoom
from lidc_agent.agent.wiring import Agent
from lidc_agent.errors import LidcError
from lidc_agent.folder.backend import make_backend
from lidc_agent.folder.layout import Folder, make_private
from lidc_agent.folder.profile import addresses_of
from lidc_agent.host.allocator import reuse_buffers
from lidc_agent.host.clock import Host
from lidc_agent.host.tasks import Tasks, concurrently
from lidc_agent.interop.attachment import NfdAttachment
from lidc_agent.interop.guests import Guests
from lidc_agent.interop.service import Interop
from lidc_agent.net.sockets import TlsNetwork, listen_unix

log = logging.getLogger(__name__)


async def serve(folder: Folder) -> None:
    """Run until SIGTERM or SIGINT. SIGHUP reloads the settings. The caller holds the folder's lock."""
    with suppress(
        ValueError, OSError
    ):  # A landmark or a super-peer has a connection from each of many peers.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    # Each job makes thousands of short-lived objects, and the default of 700 would collect many times for each.
    gc.set_threshold(10_000)
    reuse_buffers()
    stopping, reloading = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloading.set)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    (spare := SpareRoom(folder.state)).release_if_full()
    async with concurrently([spare.keep()]):
        try:
            while await _run(folder, stopping, reloading):
                log.info("starting again")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise LidcError(f"the disk of {folder.state} is full; make room on it, and start again") from None
    log.info("stopped; running jobs go on, and the next start resumes watching them")


async def _run(folder: Folder, stopping: asyncio.Event, reloading: asyncio.Event) -> bool:
    """Returns whether to start again."""
    certificate = folder.state / "tls.pem"
    folder.keystore.write_tls_certificate(certificate)
    network = TlsNetwork(certificate, folder.keystore.key_path("agent"), folder.settings.ndn.nfd)
    backend = make_backend(folder)
    isolation = backend.isolation()
    log.log(logging.INFO if isolation.level == "ok" else logging.WARNING, "%s", isolation.text)
    folder.remember_isolation(isolation.text)
    folder.remember_settings()
    async with AsyncExitStack() as running:
        ports = http.bind(folder, running)
        agent = Agent(folder, Host(), network, backend, ports.url)
        await agent.start()
        running.push_async_callback(agent.stop)
        http.serve_on_demand(ports, folder, agent, running)
        make_private(folder.socket.parent)
        running.callback(await listen_unix(folder.socket, agent.overlay.endpoint.forwarder.attach))
        if folder.settings.login:
            account_of = partial(login.account_of, groups=folder.settings.login.groups)
            running.callback(
                await login.listen(folder, partial(agent.overlay.listener.accept, account_of=account_of))
            )
        overlay = agent.overlay
        guests = Guests(folder, overlay.credential, overlay.invitations, overlay.host, agent.unfinished_of)
        nfd = NfdAttachment(
            overlay.endpoint, overlay.credential, overlay.announcer, overlay.listener, overlay.host
        )
        await Interop(overlay.endpoint, overlay.rpc, overlay.view, guests, nfd, folder).start(running)
        apps = ", ".join(map(str, agent.overlay.announcer.profile.apps)) or "no apps"
        where = ", ".join(addresses_of(folder)) or "no address (it only dials out)"
        log.info("%s is running at %s, and offers %s", agent.overlay.me, where, apps)
        tasks = Tasks()
        running.push_async_callback(tasks.close)
        tasks.start(_reload_when_asked(agent, reloading))
        signalled = asyncio.create_task(stopping.wait())
        running.callback(signalled.cancel)
        endings: list[asyncio.Future[Any]] = [signalled, agent.ended]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    if agent.ended.done() and (reason := agent.ended.result()):
        raise LidcError(f"{reason}; to use this one instead, stop the other, and run `lidc restore` here")
    return not stopping.is_set()


async def _reload_when_asked(agent: Agent, asked: asyncio.Event) -> None:
    while True:
        await asked.wait()
        asked.clear()
        try:
            await agent.reload_settings()
        except NotReloaded:
            pass  # It has been logged.
        except (LidcError, OSError) as error:
            log.warning("lidc.toml was reloaded only in part: %s", error)
