"""Routes for the overlay: peers, apps and groups; and for this agent: activity, usage and whose token it is."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

import msgspec
from cachetools import TTLCache

from lidc_agent.client.apps import offered
from lidc_agent.client.peers import peer_json
from lidc_agent.grouping.survey import estimate
from lidc_agent.home.pending_reasons import Cause, PendingReason
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.store import UsageStore
from lidc_agent.overlay.layout import Layout, tag
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.overview import GROUPS, OVERVIEW, ClusterView, Overview, Within
from lidc_agent.protocol.resources import Resources
from lidc_agent.web import models
from lidc_agent.web.control import require_admin
from lidc_agent.web.parts import Parts
from lidc_agent.web.routes import Asked, Route

# A user's overview is cached briefly, so that many open pages cost as much as one.
OVERVIEW_CACHED_S = 1.0
MAX_PENDING_REASONS, MAX_NAMED = 100, 5
_STEPS_S = {"minute": 60, "hour": 3600, "day": 86400}
_REASONS: dict[Cause, str] = {
    "busy": "no room now",
    "quota": "our quota is used up for now",
    "hours": "outside the hours in which it may start",
    "queued": "in a cluster's own queue",
    "inputs": "waiting for another job's outputs",
    "down": "down, and might match",
    "paused": "paused, with no end set",
    "refused": "turned down",
    "accept": "the other side's policy says no",
    "size": "no node large enough, or not enough time allowed",
    "job": "the job's or its data's requirements are not met",
    "send": "our policy says no",
    "no-cluster": "no cluster offers the app now",
    "silent": "the runner is out of touch",
}


class OverlayRoutes:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._cached: TTLCache[Principal, Overview] = TTLCache(32, OVERVIEW_CACHED_S, monotonic)
        # Revisions are counted anew at each start.
        self._start = secrets.token_hex(4)
        self._one_query = asyncio.Lock()
        self._drawn: Callable[[Layout], list[models.Group]] = lru_cache(maxsize=1)(_drawn)
        self.routes = [
            Route("GET", "/v1/peers", "peers", "The clusters of the overlay.", self._peers, models.Peers),
            Route("GET", "/v1/groups", "groups", "Who is near whom.", self._groups, models.Groups),
            Route("GET", "/v1/apps", "apps", "The apps on offer.", self._apps, list[models.App]),
            Route(
                "GET",
                "/v1/usage",
                "usage",
                "Hours by org over time: what your jobs have received, or for an admin, all.",
                self._usage,
                models.Usage,
                models.Span,
            ),
            Route(
                "GET",
                "/v1/activity",
                "activity",
                "For an admin: what runs, waits and is stuck.",
                self._activity,
                models.Activity,
            ),
            Route(
                "GET", "/v1/holdups", "holdups", "Why your jobs wait.", self._own_holdups, list[models.Holdup]
            ),
            Route(
                "GET",
                "/v1/changes",
                "changes",
                "Wait until a job changes: one of yours, or for an admin, any user's.",
                self._changes,
                models.Cursor,
                models.Since,
            ),
            Route("GET", "/v1/me", "me", "Whose token this is.", self._me, models.Me),
        ]

    async def _overview(self, asked: Asked) -> Overview:
        session = asked.caller.session
        overview = self._cached.get(session.me.principal)
        if overview is None:
            overview = self._cached[session.me.principal] = await session.call(OVERVIEW, Nothing())
        return overview

    async def _peers(self, asked: Asked) -> models.Peers:
        seen = await self._overview(asked)
        return models.Peers(str(seen.agent), sorted(map(_peer, seen.clusters), key=lambda peer: peer.cluster))

    async def _apps(self, asked: Asked) -> list[models.App]:
        return [_app(*found) for found in offered(await self._overview(asked))]

    async def _groups(self, asked: Asked) -> models.Groups:
        told = await asked.caller.session.call(GROUPS, Within())
        drawn = await asyncio.to_thread(self._drawn, self._parts.view.layout)
        return models.Groups(drawn, told.super_peers, told.unplaced)

    async def _usage(self, asked: Asked) -> models.Usage:
        host, step_s = self._parts.host, _STEPS_S[asked.query.step]
        since = (host.now() // step_s - asked.query.count + 1) * step_s
        user = None if asked.caller.token.admin else str(asked.caller.session.me.principal)
        async with self._one_query:
            periods = await self._parts.read_in_thread(
                lambda database: UsageStore(database, host).over_time(since, step_s, user)
            )
        return models.Usage(since, step_s, [models.Period(*period) for period in periods])

    async def _activity(self, asked: Asked) -> models.Activity:
        require_admin(asked)
        seen = await self._overview(asked)
        held: defaultdict[str, list[Resources]] = defaultdict(list)
        for org, resources in self._parts.held():
            held[org.name].append(resources)
        return models.Activity(
            self._parts.jobs.count("Pending"),
            self._parts.jobs.count("Running"),
            self._holdups(asked, only_own=False),
            {str(runner): count for runner, count in self._parts.jobs.active.count_by_runner().items()},
            [
                models.Load(org, len(each), _amounts(sum(each, Resources())))
                for org, each in sorted(held.items())
            ],
            tuple(filter(None, (self._parts.epochs.loss, *seen.problems, *seen.warnings))),
        )

    async def _own_holdups(self, asked: Asked) -> list[models.Holdup]:
        return self._holdups(asked, only_own=True)

    def _holdups(self, asked: Asked, only_own: bool) -> list[models.Holdup]:
        reasons = self._parts.pending_reasons(asked.caller.session.me.principal, only_own)
        return list(map(_holdup, reasons[:MAX_PENDING_REASONS]))

    async def _changes(self, asked: Asked) -> models.Cursor:
        store = self._parts.jobs
        user = None if asked.caller.token.admin else asked.caller.session.me.principal

        def cursor() -> str:
            return f"{self._start}-{store.revisions[user] if user else store.revisions.total()}"

        await store.changes.until(lambda: cursor() != asked.query.after, asked.query.wait, user)
        return models.Cursor(cursor())

    async def _me(self, asked: Asked) -> models.Me:
        token, user = asked.caller.token, asked.caller.session.me.principal
        return models.Me(str(user), str(self._parts.view.me), token.admin, token.expires_at)


def _amounts(resources: Resources) -> models.Amounts:
    return models.Amounts(resources.cpu, resources.memory_mib, resources.gpu)


def _app(offer: Offer, clusters: list[ClusterView]) -> models.App:
    params = {
        name: models.Parameter(param.type, param.optional, param.default, param.help, list(param.choices))
        for name, param in offer.params.items()
    }
    names = [str(view.cluster) for view in clusters]
    one_of = [list(group) for group in offer.one_of]
    return models.App(offer.name, offer.version or None, offer.description, params, one_of, names)


def _peer(view: ClusterView) -> models.Peer:
    heard = view.size != Resources()
    room = {
        "nodes": view.nodes if heard else None,
        "size": msgspec.structs.asdict(_amounts(view.size)) if heard else None,
        "free": msgspec.structs.asdict(_amounts(view.free)) if heard else None,
    }
    return msgspec.convert(peer_json(view, time.time()) | room, models.Peer)


def _holdup(one: PendingReason) -> models.Holdup:
    causes = [
        models.HoldupCause(
            cause,
            _REASONS[cause],
            sorted(map(str, clusters))[:MAX_NAMED],
            len(clusters),
            one.examples.get(cause),
        )
        for cause, clusters in one.causes.items()
    ]
    first = causes[0]
    return models.Holdup(
        *(first.cause, first.reason, one.is_stuck, one.app, one.jobs, one.since, first.clusters),
        *(causes, one.own_jobs, list(one.own_ids)),
    )


def _drawn(layout: Layout) -> list[models.Group]:
    from lidc_agent.web.atlas import flatten

    groups = [
        (str(zone[0][0][0]), [p for site in group for p in site]) for zone in layout.tree for group in zone
    ]
    tags = [tag(members[0]) for _, members in groups]

    def rtt_ms(one: int, other: int) -> float | None:
        return estimate((tags[one], tags[other]), layout.places[tags[one]], layout.places[tags[other]])

    return [
        models.Group(str(members[0]), zone, list(map(str, members)), *point)
        for (zone, members), point in zip(groups, flatten(len(groups), rtt_ms), strict=True)
    ]
