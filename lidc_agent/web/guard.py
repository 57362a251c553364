"""Middleware for every request: refuses other sites' pages, turns errors into responses, and adds security headers."""

import logging
from collections.abc import Callable
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from lidc_agent.errors import LidcError
from lidc_agent.folder.http import is_loopback
from lidc_agent.host.clock import monotonic
from lidc_agent.web.refusals import Refusal

log = logging.getLogger(__name__)

# Only the dashboard's files get a looser policy, so nothing that a user or a peer made can run as a page.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "lidc-agent"
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


def own_site_only(url: str | None) -> Middleware:
    """Refuse requests from other sites' pages. This is defence in depth: with no cookies, they have no token anyway."""
    public = urlsplit(url or "")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        told = request.headers.get("Host", "")
        try:
            host = urlsplit(f"//{told}").hostname or ""
        except ValueError:
            host = ""
        # Without TLS, a site could point its own name at loopback, and so be of the same origin.
        if not (request.secure or is_loopback(host) or host == public.hostname):
            raise Refusal(403, f"this agent is not {told[:100]!r}; behind a proxy, set `url` under [http]")
        own = f"{request.scheme}://{told}", f"{public.scheme}://{public.netloc}"
        if request.headers.get("Origin", own[0]) not in own:
            raise Refusal(403, "another site's page may not use this agent")
        return await handler(request)

    return check


def told_failures(observe: Callable[[str, int, float], None]) -> Middleware:
    @web.middleware
    async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        began = monotonic()
        route = request.match_info.route.name or "other"
        try:
            response = await handler(request)
        except Exception as error:
            response = _refusal(error, request, route).response()
            if request.writer.output_size and request.transport:
                # The response has begun, so break the connection. The client must not take it for complete.
                request.transport.abort()
        observe(route, response.status, monotonic() - began)
        return response

    return answer


def _refusal(error: Exception, request: web.Request, route: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, LidcError):
        return Refusal.of(error)
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = ", ".join(sorted(error.allowed_methods))
        return Refusal(405, f"this route takes {allowed}, and not {request.method}", {"Allow": allowed})
    if isinstance(error, web.HTTPNotFound):
        return Refusal(404, f"there is no route {request.path[:200]!r}; /openapi.json lists the API's")
    if isinstance(error, ConnectionError | TimeoutError):
        return Refusal(408, "the client has gone, or stopped reading")
    log.error("the HTTP route %s failed", route, exc_info=error)
    return Refusal(500, "the agent had an internal error; see its log")
