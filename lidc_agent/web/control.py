"""Routes for the admin: what runs here, ending it, pausing, barring and reloading. Also usage by attempt."""

from collections.abc import Awaitable, Callable

import msgspec

from lidc_agent.matching.store import UsageStore
from lidc_agent.protocol.control import (
    AttemptsHere,
    CancelHere,
    HereFilter,
    HerePage,
    Pause,
    PauseState,
    UsageQuery,
)
from lidc_agent.web import control_models as models
from lidc_agent.web.parts import Parts
from lidc_agent.web.refusals import Refusal
from lidc_agent.web.routes import Asked, Route

_REFUSALS = {403: "The token is not an admin's.", 422: "The request is understood, and refused."}


class ControlRoutes:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        here, pause = models.Attempts, models.PauseState
        self.routes = [
            _route("GET /v1/here", "What runs, waits and ran here.", self._here, here, query=models.HerePage),
            _route("POST /v1/here/cancel", "End jobs here.", self._cancel, here, body=models.CancelHere),
            _route("GET /v1/pause", "Whether this cluster is paused.", self._paused, pause),
            _route("POST /v1/pause", "Start no job for a while.", self._pause, pause, body=models.NewPause),
            _route("POST /v1/resume", "End the pause.", self._resume, pause),
            _route("POST /v1/deny", "Bar an org or a user.", self._deny, models.Done, body=models.Whom),
            _route("POST /v1/allow", "Lift the bar on a user.", self._allow, models.Done, body=models.Whom),
            _route("POST /v1/reload", "Read lidc.toml again.", self._reload, models.Done),
            Route(
                "GET",
                "/v1/usage/jobs",
                "usage_jobs",
                "A row for each ended attempt: of your jobs, or for an admin, all.",
                self._usage,
                models.AttemptUsages,
                models.UsagePage,
            ),
        ]

    async def _here(self, asked: Asked) -> models.Attempts:
        query: models.HerePage = asked.query
        page = HerePage(_filter(query, ()), query.limit, query.before or None)
        found = await self._parts.oversight.page(page)
        while found.next and not found.attempts:
            found = await self._parts.oversight.page(msgspec.structs.replace(page, before=found.next))
        return _attempts(found)

    async def _cancel(self, asked: Asked) -> models.Attempts:
        body: models.CancelHere = asked.body
        order = CancelHere(_filter(body, tuple(body.ids)), body.reason)
        return _attempts(await self._parts.oversight.cancel(order, _who(asked)))

    async def _paused(self, asked: Asked) -> models.PauseState:
        return _pause_state(self._parts.pausing.state())

    async def _pause(self, asked: Asked) -> models.PauseState:
        body: models.NewPause = asked.body
        starts_at, ends_at = (None if at is None else int(at) for at in (body.starts_at, body.ends_at))
        return _pause_state(self._parts.pausing.pause(Pause(starts_at, ends_at, body.reason), _who(asked)))

    async def _resume(self, asked: Asked) -> models.PauseState:
        self._parts.pausing.resume(_who(asked))
        return _pause_state(self._parts.pausing.state())

    async def _deny(self, asked: Asked) -> models.Done:
        return models.Done(await self._parts.set_barred(asked.body.name, True, _who(asked)))

    async def _allow(self, asked: Asked) -> models.Done:
        return models.Done(await self._parts.set_barred(asked.body.name, False, _who(asked)))

    async def _reload(self, asked: Asked) -> models.Done:
        return models.Done(await self._parts.reload_settings(_who(asked)))

    async def _usage(self, asked: Asked) -> models.AttemptUsages:
        page: models.UsagePage = asked.query
        user = None if asked.caller.token.admin else str(asked.caller.session.me.principal)
        query = UsageQuery((), page.since, page.until or None, page.after)
        found = await self._parts.read_in_thread(
            lambda database: UsageStore(database, self._parts.host).attempts(query, user)
        )
        return models.AttemptUsages(
            [models.AttemptUsage(**msgspec.structs.asdict(row)) for row in found.rows], found.next
        )


def require_admin(asked: Asked) -> None:
    if not asked.caller.token.admin:
        raise Refusal(403, "this takes an admin's token, from `lidc token create --admin`")


def _route(
    request: str,
    summary: str,
    handler: Callable[[Asked], Awaitable[object]],
    reply: object,
    query: type[models.RequestModel] = models.RequestModel,
    body: type[models.RequestModel] | None = None,
) -> Route:
    async def for_admins(asked: Asked) -> object:
        require_admin(asked)
        return await handler(asked)

    method, path = request.split()
    name = handler.__name__.strip("_")
    name = "cancel_here" if name == "cancel" else name
    return Route(
        method, path, name, f"{summary} For an admin.", for_admins, reply, query, body, refusals=_REFUSALS
    )


def _who(asked: Asked) -> str:
    return f"{asked.caller.session.me.principal} with the token {asked.caller.token.id}"


def _filter(given: models.HereFilter, jobs: tuple[str, ...]) -> HereFilter:
    states = (given.state,) if given.state else ()
    return HereFilter(jobs, states, given.app, given.org, given.user, given.backend_id, given.since or None)


def _attempts(found: AttemptsHere) -> models.Attempts:
    return models.Attempts(
        [msgspec.convert(row.flat(), models.Attempt) for row in found.attempts], found.next
    )


def _pause_state(state: PauseState) -> models.PauseState:
    pause = state.pause or Pause()
    return models.PauseState(state.has_begun, pause.starts_at, pause.ends_at, pause.reason, state.attempts)
