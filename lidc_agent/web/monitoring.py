"""The probes and the metrics. Every label takes its values from a fixed list, so none names a user, a job or a peer."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from aiohttp import web
from prometheus_client import (
    CollectorRegistry,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lidc_agent.errors import LidcError
from lidc_agent.home.pending_reasons import Cause
from lidc_agent.home.store.jobs import count_by_state
from lidc_agent.host.storage import Database
from lidc_agent.matching.store import UsageStore
from lidc_agent.protocol.control import UsageQuery, UsageTotal
from lidc_agent.protocol.jobs import STATES
from lidc_agent.protocol.resources import Resources
from lidc_agent.units import MIB
from lidc_agent.web.parts import Parts, release
from lidc_agent.web.refusals import Refusal

_DIRECTIONS = ("given", "received")


class Monitoring(Collector):
    """Serves the liveness and readiness probes, and the Prometheus metrics."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._version = release()
        self._one_scrape = asyncio.Lock()
        self._states: Mapping[str, float] = {}
        self._totals: dict[str, UsageTotal] = {}
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._requests = Histogram(
            "lidc_http_request_seconds",
            "HTTP requests, by the route's name and the status's class.",
            ("route", "status"),
            buckets=(0.01, 0.1, 1, 10),
            registry=self._registry,
        )

    def observe(self, route: str, status: int, took_s: float) -> None:
        self._requests.labels(route, f"{status // 100}xx").observe(took_s)

    async def live(self, request: web.Request) -> web.Response:
        """Answer as long as the event loop runs. A restart would fix no other problem."""
        return web.Response(text="ok\n")

    async def ready(self, request: web.Request) -> web.Response:
        """A full, leaving or retired agent is still ready, since peers must reach it. Anyone may
        ask, so name nobody.
        """
        parts = self._parts
        if parts.view.revocations.against(parts.credential.identity):
            raise Refusal(503, "this agent's certificate is revoked")
        try:
            parts.credential.identity.check_valid(parts.host.now())
        except LidcError:
            raise Refusal(503, "this agent's certificate is not valid now") from None
        if not self._parts.folder.socket.exists():
            raise Refusal(503, "this agent's local socket is not there")
        try:
            self._parts.jobs.last_sequence()
        except LidcError:
            raise Refusal(503, "this agent's database cannot be read") from None
        if parts.supply().is_out_of_service:
            raise Refusal(503, "this agent's backend can run no job; `lidc doctor` says why")
        return web.Response(text="ok\n")

    async def metrics(self, request: web.Request) -> web.Response:
        async with self._one_scrape:
            await self._parts.read_in_thread(self._count)
            content = generate_latest(self._registry)
        return web.Response(
            body=content, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    def _count(self, database: Database) -> None:
        self._states = count_by_state(database)
        self._totals = {
            total.direction: total for total in UsageStore(database, self._parts.host).report(UsageQuery())
        }

    def collect(self) -> Iterator[Metric]:
        parts = self._parts
        reasons = parts.pending_reasons()
        held = parts.held()
        view = parts.view
        now = parts.host.now()
        causes = get_args(Cause)
        yield _gauge("info", "The release.", "version", {self._version: 1})
        yield _gauge(
            "jobs", "Jobs of this agent's users.", "state", {s: self._states.get(s, 0) for s in STATES}
        )
        waiting = {cause: sum(one.jobs for one in reasons if one.cause == cause) for cause in causes}
        yield _gauge("waiting_jobs", "Jobs of this agent's users that are held up.", "cause", waiting)
        ages = {
            cause: max((now - one.since for one in reasons if one.cause == cause), default=0)
            for cause in causes
        }
        yield _gauge("oldest_waiting_seconds", "Since the oldest of those was submitted.", "cause", ages)
        others = (cluster for peer, cluster in view.clusters.items() if peer != parts.view.me)
        states = Counter(
            "left" if view.has_gone(c.principal) else c.liveness.state if view.is_near(c.principal) else "far"
            for c in others
        )
        counts = {state: states[state] for state in ("alive", "suspect", "dead", "left", "far")}
        yield _gauge("peers", "Other clusters. Those in other zones are far.", "state", counts)
        yield GaugeMetricFamily("lidc_attempts", "Attempts that hold room on this cluster.", len(held))
        capacity = view.clusters[parts.view.me].capacity
        offered = sum(
            (shape.size * shape.nodes for shape in (capacity.shapes if capacity else ())), Resources()
        )
        sums = {"offered": offered, "held": sum((resources for _, resources in held), Resources())}
        yield _gauge("cpus", "Of this cluster.", "kind", {kind: r.cpu for kind, r in sums.items()})
        yield _gauge(
            "memory_bytes", "Of this cluster.", "kind", {kind: r.memory_mib * MIB for kind, r in sums.items()}
        )
        yield _gauge("gpus", "Of this cluster.", "kind", {kind: r.gpu for kind, r in sums.items()})
        for unit in ("cpu", "gpu"):
            used = CounterMetricFamily(
                f"lidc_usage_{unit}_seconds", "By ended attempts.", labels=["direction"]
            )
            for direction in _DIRECTIONS:
                total = self._totals.get(direction)
                used.add_metric([direction], 3600 * getattr(total, f"{unit}_hours") if total else 0)
            yield used
        expiry = parts.credential.identity.not_after
        yield GaugeMetricFamily("lidc_certificate_expiry_timestamp_seconds", "Of this agent's own.", expiry)


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"lidc_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
