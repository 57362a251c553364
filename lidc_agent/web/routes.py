"""A route of the API, declared once: the server checks requests by it, and the OpenAPI document is made from it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
from aiohttp import web

from lidc_agent.protocol.request import MAX_REQUEST_BYTES
from lidc_agent.units import format_size
from lidc_agent.web.callers import Caller, Callers
from lidc_agent.web.models import RequestModel
from lidc_agent.web.refusals import Refusal, json_response

G = TypeVar("G", bound=msgspec.Struct)

# A client that sends or takes nothing for this long is cut off.
STALL_S = 60.0


@dataclass(frozen=True)
class Asked:
    """A request that has been authenticated and parsed."""

    request: web.Request
    caller: Caller
    # Of the route's own models.
    query: Any
    body: Any


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    name: str
    summary: str
    # Returns a model, or a response of its own.
    handler: Callable[[Asked], Awaitable[object]]
    reply: object
    query: type[RequestModel] = RequestModel
    body: type[RequestModel] | Literal["bytes"] | None = None
    status: int = 200
    # Besides those that any route may answer with.
    refusals: dict[int, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    # The media type of an answer that is not JSON.
    stream: str = ""
    body_bytes: int = MAX_REQUEST_BYTES

    @property
    def pattern(self) -> str:
        """An NDN name has slashes."""
        return self.path.replace("{name}", "{name:(?s:.+)}").replace("{path}", "{path:(?s:.+)}")

    async def answer(self, callers: Callers, request: web.Request) -> web.StreamResponse:
        async with callers.admit(request) as caller:
            check_encoding(request)
            query = read_query(request, self.query)
            body = (
                await read_body(request, self.body, self.body_bytes) if isinstance(self.body, type) else None
            )
            reply = await self.handler(Asked(request, caller, query, body))
            return reply if isinstance(reply, web.StreamResponse) else json_response(reply, self.status)


def check_encoding(request: web.Request) -> None:
    """Refuse a URL that is not UTF-8. Replacing its bad bytes would change a parameter, or merge
    two datasets' names.
    """
    try:
        unquote_to_bytes(request.raw_path).decode()
    except UnicodeError:
        raise Refusal(400, "the path or the query is not UTF-8; percent-encode text as UTF-8") from None


def read_query(request: web.Request, model: type[G]) -> G:
    lists = {one.name for one in msgspec.structs.fields(model) if one.default_factory is list}
    given: dict[str, str | list[str]] = {}
    for key in dict.fromkeys(request.query):
        values = request.query.getall(key)
        if len(values) > 1 and key not in lists:
            raise Refusal(400, "the query gives a key twice")
        given[key] = values if key in lists else values[0]
    try:
        return msgspec.convert(given, model, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        takes = ", ".join(model.__struct_fields__) or "none"
        raise Refusal(400, f"the query is wrong: {str(error)[:300]}; this route takes {takes}") from None


async def read_body(request: web.Request, model: type[G], most_bytes: int = MAX_REQUEST_BYTES) -> G:
    content = bytearray()
    while piece := await next_piece(request):
        content += piece
        if len(content) > most_bytes:
            raise Refusal(413, f"a request's body may have {format_size(most_bytes)}")
    try:
        return msgspec.json.decode(content or b"{}", type=model)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        takes = ", ".join(model.__struct_fields__)
        raise Refusal(
            400, f"the body is wrong: {str(error)[:300]}; send a JSON object with {takes}"
        ) from None


async def next_piece(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(STALL_S):
            return await request.content.readany()
    except TimeoutError:
        raise Refusal(408, f"no more of the body came for {STALL_S:.0f} seconds") from None
    except (web.RequestPayloadError, ConnectionError):
        raise Refusal(400, "the body broke off, or is wrongly framed") from None


async def send_piece(
    callers: Callers, request: web.Request, response: web.StreamResponse, piece: bytes
) -> None:
    callers.bearer(request)
    async with asyncio.timeout(STALL_S):
        await response.prepare(request)
        await response.write(piece)
