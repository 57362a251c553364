"""Maps failures to HTTP statuses."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from aiohttp import web

from lidc_agent.errors import LidcError, NoRoom, Unreachable, UsageError
from lidc_agent.web.models import Problem


class Refusal(Exception):
    """An error with the HTTP status to answer with."""

    def __init__(self, status: int, cause: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers or {}

    @staticmethod
    def of(error: LidcError, otherwise: int = 422) -> "Refusal":
        if isinstance(error, Unreachable):
            return Refusal(503, str(error), {"Retry-After": "2"})
        return Refusal(
            400 if isinstance(error, UsageError) else 507 if isinstance(error, NoRoom) else otherwise,
            str(error),
        )

    def response(self) -> web.Response:
        cause = str(self).encode(errors="replace").decode()
        return json_response(Problem(cause), self.status, self.headers)


@contextmanager
def refused_as(status: int) -> Iterator[None]:
    """For calls whose refusal can mean only one thing."""
    try:
        yield
    except LidcError as error:
        raise Refusal.of(error, status) from None


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    content = msgspec.json.encode(body) + b"\n"
    return web.Response(body=content, status=status, headers=headers, content_type="application/json")
