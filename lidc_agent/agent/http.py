"""The agent's HTTP ports. They are bound at the start, and the server is loaded when someone first connects.

That saves the server's memory and import time at an agent that nobody asks over HTTP. The server also drives TES tasks,
so it is loaded at once if some are unfinished.
"""

import asyncio
import socket
import ssl
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

from lidc_agent.agent.wiring import Agent
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.tasks import Tasks
from lidc_agent.net.address import WILDCARDS, join_address, split_address


@dataclass(frozen=True)
class Ports:
    """The bound sockets. `url` is empty if there is no API."""

    api: socket.socket | None
    monitor: socket.socket | None
    tls: ssl.SSLContext | None
    url: str


def bind(folder: Folder, running: AsyncExitStack) -> Ports:
    options = folder.settings.http
    tls = _tls(folder)
    api = monitor = None
    url = ""
    if isinstance(options.listen, str):
        api = running.enter_context(_bind_again(options.listen, folder.http_url))
        host = split_address(options.listen)[0]
        address = join_address(socket.gethostname() if host in WILDCARDS else host, api.getsockname()[1])
        url = (options.url or f"{'https' if tls else 'http'}://{address}").rstrip("/")
    if options.monitor:
        monitor = running.enter_context(_bind(*split_address(options.monitor), "monitor"))
    return Ports(api, monitor, tls, url)


def serve_on_demand(bound: Ports, folder: Folder, agent: Agent, running: AsyncExitStack) -> None:
    if bound.url:
        folder.remember_http_url(bound.url)
    api, monitor = bound.api, bound.monitor
    loop = asyncio.get_running_loop()
    tasks = Tasks()
    ports = [port for port in (api, monitor) if port]

    def stop_watching() -> None:
        for port in ports:
            loop.remove_reader(port.fileno())
        ports.clear()

    async def serve() -> None:
        # If the server cannot start, callers are refused, and not left waiting.
        with api or nullcontext(), monitor or nullcontext():
            await asyncio.to_thread(import_module, "lidc_agent.web.server")
            from lidc_agent.web import parts, server

            given = parts.Parts(
                folder,
                agent.overlay.view,
                agent.overlay.credential,
                agent.overlay.host,
                agent.home.jobs,
                agent.home.epochs,
                agent.home.pending_reasons,
                agent.runner.held,
                agent.runner.supply,
                agent.tokens.bearers,
                agent.tes_tasks,
                agent.runner.oversight,
                agent.runner.pausing,
                agent.set_barred,
                agent.reload_settings,
            )
            await server.serve(given, api, bound.tls, monitor)

    def first_connection() -> None:
        stop_watching()
        tasks.start(serve())

    running.push_async_callback(tasks.close)
    running.callback(stop_watching)
    for port in ports:
        loop.add_reader(port.fileno(), first_connection)
    if agent.tes_tasks.unfinished():
        first_connection()


def _bind_again(address: str, earlier: str | None) -> socket.socket:
    """For port 0, the last run's port is tried first, so that scripts and open pages outlast a restart."""
    host, port = split_address(address)
    if earlier and not port:
        with suppress(LidcError, ValueError):
            return _bind(host, urlsplit(earlier).port or 0, "listen")
    return _bind(host, port, "listen")


def _bind(host: str, port: int, key: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=128)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise LidcError(
            f"cannot serve HTTP on {join_address(host, port)}: {cause}; change `{key}` under [http] in lidc.toml"
        ) from None


def _tls(folder: Folder) -> ssl.SSLContext | None:
    options = folder.settings.http
    if not (options.listen and options.certificate and options.key):
        return None
    certificate, key = (folder.root / Path(name).expanduser() for name in (options.certificate, options.key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        cause = "they are not a PEM certificate and its unencrypted key"
        raise LidcError(
            f"cannot use {certificate} and {key} for HTTPS: "
            f"{cause if isinstance(error, ssl.SSLError) else error.strerror}"
        ) from None
    return context
