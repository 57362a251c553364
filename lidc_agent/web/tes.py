"""The routes of GA4GH TES 1.1. The specification describes them, so our OpenAPI document does not."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import zip_longest
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from lidc_agent.tes.models import State, Task, View
from lidc_agent.tes.service import Tes
from lidc_agent.tes.store import Row, TaskStore
from lidc_agent.tes.stores.access import Access, Forbidden
from lidc_agent.tes.translation import BACKEND_PARAMETERS
from lidc_agent.web.callers import TES_PREFIX, Caller, Callers
from lidc_agent.web.models import RequestModel
from lidc_agent.web.parts import Parts, release
from lidc_agent.web.refusals import Refusal, json_response
from lidc_agent.web.routes import check_encoding, read_body, read_query

MAX_TASK_BYTES = 4 * 2**20
# A page ends early once it is this large.
PAGE_BYTES = 8 * 2**20
MAX_TAG_FILTERS = 64

Handler = Callable[[web.Request, Caller], Awaitable[object]]


class _Viewing(RequestModel, frozen=True):
    view: View = "MINIMAL"


class _Listing(_Viewing, frozen=True):
    name_prefix: str = ""
    state: State | Literal[""] = ""
    tag_key: list[str] = []
    tag_value: list[str] = []
    page_size: Annotated[int, Meta(ge=0, lt=2048)] = 0
    page_token: Annotated[str, Meta(pattern=r"\A[0-9]{0,18}\Z")] = ""


class TesRoutes:
    def __init__(self, parts: Parts, callers: Callers, tes: Tes) -> None:
        self._parts = parts
        self._callers = callers
        self._tes = tes
        self._store = parts.tes_tasks

    def add_to(self, app: web.Application) -> None:
        routes: list[tuple[str, str, str, Handler]] = [
            ("GET", "service-info", "tes_service_info", self._service_info),
            ("GET", "tasks", "tes_list", self._list),
            ("POST", "tasks", "tes_create", self._create),
            ("POST", "tasks/{id:[^/:]+}:cancel", "tes_cancel", self._cancel),
            ("GET", "tasks/{id:[^/:]+}", "tes_get", self._get),
        ]
        for method, path, name, handler in routes:
            app.router.add_route(method, TES_PREFIX + path, partial(self._answer, handler), name=name)

    async def _answer(self, handler: Handler, request: web.Request) -> web.Response:
        async with self._callers.admit(request) as caller:
            check_encoding(request)
            return json_response(await handler(request, caller))

    async def _service_info(self, request: web.Request, caller: Caller) -> object:
        me, folder = self._parts.credential.principal, self._parts.folder
        return {
            "id": f"lidc-agent.{me.org.name}.{me.name}",
            "name": f"lidc-agent at {me}",
            "type": {"group": "org.ga4gh", "artifact": "tes", "version": "1.1.0"},
            "organization": {
                "name": me.org.name,
                "url": folder.settings.http.url or str(request.url.origin()),
            },
            "version": release(),
            "storage": [url for url, _ in Access(folder, caller.token.user).stores()],
            "tesResources_backend_parameters": BACKEND_PARAMETERS,
        }

    async def _create(self, request: web.Request, caller: Caller) -> object:
        task = await read_body(request, Task, MAX_TASK_BYTES)
        certs = self._callers.bearer(request).certs
        try:
            return {"id": await self._tes.create(caller.session, certs, task)}
        except Forbidden as error:
            raise Refusal(403, str(error)) from None

    async def _get(self, request: web.Request, caller: Caller) -> object:
        return self._tes.shown(self._own(request, caller), read_query(request, _Viewing).view)

    async def _cancel(self, request: web.Request, caller: Caller) -> object:
        self._tes.cancel(self._own(request, caller).id)
        return {}

    async def _list(self, request: web.Request, caller: Caller) -> object:
        query = read_query(request, _Listing)
        keys, values = query.tag_key, query.tag_value
        if not len(values) <= len(keys) <= MAX_TAG_FILTERS:
            raise Refusal(400, f"give up to {MAX_TAG_FILTERS} of `tag_key`, and no more of `tag_value`")
        tags, size = dict(zip_longest(keys, values, fillvalue="")), query.page_size or 256
        before = int(query.page_token or 2**62)
        found = await self._parts.read_in_thread(
            lambda database: TaskStore(database).latest(
                caller.token.user, before, size + 1, query.name_prefix, query.state, tags
            )
        )
        tasks: list[msgspec.Raw] = []
        size_bytes = 0
        for row in found:
            if len(tasks) == size or size_bytes > PAGE_BYTES:
                return {"tasks": tasks, "next_page_token": str(row.number + 1)}
            if current := self._store.get(row.id):
                tasks.append(msgspec.Raw(msgspec.json.encode(self._tes.shown(current, query.view))))
                size_bytes += len(tasks[-1])
        return {"tasks": tasks}

    def _own(self, request: web.Request, caller: Caller) -> Row:
        row = self._store.get(task_id := request.match_info["id"])
        if row is None or row.user != caller.token.user:
            raise Refusal(404, f"you have no task {task_id[:100]!r} at this agent")
        return row
