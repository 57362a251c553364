"""The dashboard's files, and signing in and out."""

from importlib import resources
from pathlib import Path

from aiohttp import web

from lidc_agent.web.callers import Callers
from lidc_agent.web.models import Secret
from lidc_agent.web.parts import Parts
from lidc_agent.web.refusals import json_response, refused_as
from lidc_agent.web.routes import read_body

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The page is drawn by Vue. This is its release file, which the package trame-client carries.
_VUE = "module/vue3-www/vue.global.js"
# With trusted types, the browser itself refuses to make markup of a string. Vue makes a policy for `innerHTML`, which
# the page never uses.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types vue"
)


class Pages:
    def __init__(self, parts: Parts, callers: Callers) -> None:
        """Blocks."""
        self._parts = parts
        self._callers = callers
        paths = Path(__file__).with_name("static").iterdir()
        self._files = {
            path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in paths if path.suffix in _TYPES
        }
        self._files["vue.js"] = resources.files("trame_client").joinpath(_VUE).read_bytes(), _TYPES[".js"]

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

    async def sign_out(self, request: web.Request) -> web.Response:
        self._parts.bearers.withdraw(self._callers.bearer(request).token.id, None)
        return web.Response(status=204)
