"""The HTTP servers, put together: the API with the dashboard, and the port for monitoring."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Container
from contextlib import AsyncExitStack
from functools import partial
from itertools import islice

from aiohttp import web

from lidc_agent.tes.service import Tes
from lidc_agent.web import batches, guard
from lidc_agent.web.callers import Callers
from lidc_agent.web.control import ControlRoutes
from lidc_agent.web.data import DataRoutes
from lidc_agent.web.jobs import JobRoutes
from lidc_agent.web.monitoring import Monitoring
from lidc_agent.web.openapi import document
from lidc_agent.web.overlay import OverlayRoutes
from lidc_agent.web.pages import Pages
from lidc_agent.web.parts import Parts
from lidc_agent.web.refusals import json_response
from lidc_agent.web.tes import TesRoutes

MAX_CONNECTIONS = 512
HANDSHAKE_S, KEEP_ALIVE_S = 5.0, 75.0
# aiohttp logs a request that it cannot parse, with the line that it stopped at, and that may hold a token.
_UNHEARD = logging.Logger("aiohttp", logging.CRITICAL + 1)


async def serve(
    parts: Parts, api: socket.socket | None, tls: ssl.SSLContext | None, monitor: socket.socket | None
) -> None:
    """Until it is cancelled."""
    monitoring = Monitoring(parts)
    callers = Callers(parts)
    async with AsyncExitStack() as running:
        running.push_async_callback(callers.close)
        tes = Tes(parts.tes_tasks, parts.folder, parts.host, callers.session_of)
        running.push_async_callback(tes.close)
        await tes.start()
        if monitor:
            app = _with_probes(monitoring)
            app.router.add_get("/metrics", monitoring.metrics, name="metrics")
            await _listen(app, monitor, None, (), running)
        if api:
            await _listen(await _api(parts, monitoring, callers, tes), api, tls, callers.busy, running)
        await asyncio.Event().wait()


def _with_probes(monitoring: Monitoring) -> web.Application:
    app = web.Application(middlewares=[guard.told_failures(monitoring.observe)])
    app.on_response_prepare.append(guard.add_headers)
    app.router.add_get("/healthz", monitoring.live, name="healthz")
    app.router.add_get("/readyz", monitoring.ready, name="readyz")
    return app


async def _api(parts: Parts, monitoring: Monitoring, callers: Callers, tes: Tes) -> web.Application:
    app = _with_probes(monitoring)
    data = DataRoutes(callers, parts.folder.lake)
    app.middlewares.append(guard.own_site_only(parts.folder.settings.http.url))
    await asyncio.to_thread(data.delete_leftovers)
    routes = [
        *JobRoutes(callers).routes,
        *batches.ROUTES,
        *data.routes,
        *OverlayRoutes(parts).routes,
        *ControlRoutes(parts).routes,
    ]
    for route in routes:
        resource = app.router.add_resource(route.pattern, name=route.name)
        for method in (route.method, "HEAD") if "Range" in route.headers else (route.method,):
            resource.add_route(method, partial(route.answer, callers))
    TesRoutes(parts, callers, tes).add_to(app)
    described = document(routes)
    pages = await asyncio.to_thread(Pages, parts, callers)

    async def openapi(request: web.Request) -> web.Response:
        return json_response(described)

    async def metrics(request: web.Request) -> web.Response:
        callers.bearer(request)
        return await monitoring.metrics(request)

    app.router.add_get("/openapi.json", openapi, name="openapi")
    app.router.add_get("/metrics", metrics, name="metrics")
    app.router.add_get("/", pages.file, name="dashboard")
    app.router.add_post("/dashboard/sign-in", pages.sign_in, name="sign_in")
    app.router.add_post("/dashboard/sign-out", pages.sign_out, name="sign_out")
    app.router.add_get("/dashboard/{file}", pages.file, name="dashboard_file")
    return app


async def _listen(
    app: web.Application,
    port: socket.socket,
    tls: ssl.SSLContext | None,
    busy: Container[object],
    running: AsyncExitStack,
) -> None:
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        shutdown_timeout=0.5,
        access_log=None,
        logger=_UNHEARD,
        auto_decompress=False,
        # A dataset's path of 1,024 characters takes up to 12 KiB once it is percent-encoded.
        max_line_size=2**15,
        keepalive_timeout=KEEP_ALIVE_S,
    )
    await runner.setup()
    running.push_async_callback(runner.cleanup)
    server = runner.server
    assert server

    def make_room() -> None:
        """Close the oldest unauthenticated connections, so that they cannot lock users out."""
        present = [connection for connection in server.connections if connection.transport]
        idle = (connection for connection in present if connection not in busy)
        for connection in islice(idle, max(0, len(present) - MAX_CONNECTIONS)):
            connection.force_close()

    def connected() -> web.RequestHandler:
        loop.call_later(0.01, make_room)  # By then it is counted, and so are those that came with it.
        return server()

    loop = asyncio.get_running_loop()
    listener = await loop.create_server(
        connected, sock=port, ssl=tls, ssl_handshake_timeout=HANDSHAKE_S if tls else None
    )
    running.callback(listener.close)
