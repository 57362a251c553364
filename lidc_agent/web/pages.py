"""The dashboard's files, and the exchange of a link's token for the page's own."""

from pathlib import Path

from aiohttp import web

from lidc_agent.web.models import Secret
from lidc_agent.web.parts import Parts
from lidc_agent.web.refusals import json_response, refused_as
from lidc_agent.web.routes import read_body

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With trusted types, the browser itself refuses to make markup of a string.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


class Pages:
    def __init__(self, parts: Parts) -> None:
        """Blocks."""
        self._parts = parts
        paths = Path(__file__).with_name("static").iterdir()
        self._files = {
            path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in paths if path.suffix in _TYPES
        }

    async def file(self, request: web.Request) -> web.Response:
        if (found := self._files.get(request.match_info.get("file", "index.html"))) is None:
            raise web.HTTPNotFound
        headers = {"Content-Security-Policy": _POLICY}
        return web.Response(body=found[0], content_type=found[1], charset="utf-8", headers=headers)

    async def sign_in(self, request: web.Request) -> web.Response:
        link = await read_body(request, Secret)
        with refused_as(401):
            return json_response(
                Secret(self._parts.bearers.exchange(link.token, self._parts.view.revocations))
            )
