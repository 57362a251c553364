"""When a job would finish at each cluster: the wait, the inputs that it lacks, and the run. Learnt from our jobs."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lidc_agent.home.job import Attempt, Estimate, JobRecord, Size
from lidc_agent.home.scheduler.queue import Queue, Spot
from lidc_agent.host.recent import Recent
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.matching.forecast import Forecast, Run
from lidc_agent.matching.preference import Candidate, is_sooner, just_sooner
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Moved
from lidc_agent.protocol.resources import Resources

KEPT_RUNS, KEPT_APPS = 200, 256
# Until a transfer has been measured. One that is both smaller and quicker than these shows only the round trips.
USUAL_BYTES_PER_S, MEASURABLE_BYTES, MEASURABLE_S = 50e6, 2**20, 5.0


@dataclass(frozen=True)
class _Out:
    """A job of ours that holds room at a cluster."""

    app: str
    sizes: dict[str, int]
    resources: Resources
    digests: frozenset[bytes]
    lacking_bytes: int
    since: float
    started: bool


class Estimator:
    def __init__(self, node: Node, database: Database, lake: Lake) -> None:
        self._node = node
        self._database = database
        self._lake = lake
        self._rates: dict[str, float] = dict(database.execute("SELECT cluster, bytes_per_s FROM rates"))
        # With the number of runs that have come since each was made.
        self._forecasts: Recent[str, tuple[Forecast | None, int]] = Recent(KEPT_APPS)
        self._out: dict[Principal, dict[str, _Out]] = {}
        self._at: dict[str, Principal] = {}

    def follow(self, job: JobRecord) -> None:
        if before := self._at.pop(job.id, None):
            del self._out[before][job.id]
        if (attempt := job.attempt) and not job.final:
            self._at[job.id] = attempt.runner
            self._out.setdefault(attempt.runner, {})[job.id] = _Out(
                self._app(job),
                _sizes(job),
                attempt.size.resources,
                frozenset(right.manifest.digest for right in job.rights),
                attempt.estimate.lacking_bytes,
                attempt.since,
                attempt.phase == "started",
            )

    def ran(self, job: JobRecord, attempt: Attempt, ran_s: float) -> None:
        app, execute = self._app(job), self._database.execute
        run = Run(attempt.runner.uid, _sizes(job), attempt.size.resources, ran_s)
        execute("INSERT INTO runs VALUES (NULL, ?, ?)", app, encode(run))
        oldest = "SELECT number FROM runs WHERE app = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?2"
        execute(f"DELETE FROM runs WHERE app = ?1 AND number <= ({oldest})", app, KEPT_RUNS)
        forecast, since = self._forecasts.pop(app, (None, 0))
        # A fit takes milliseconds, so it is made again only for a long run, a new cluster, or a tenth more runs.
        if forecast and ran_s < 1 and forecast.has_tried(run.cluster) and 10 * since < forecast.runs:
            self._forecasts[app] = forecast, since + 1

    def moved(self, cluster: Principal, moved: Moved, final: bool) -> None:
        if moved.took_s >= MEASURABLE_S or (moved.size_bytes >= MEASURABLE_BYTES and moved.took_s > 0):
            rate = min(max(moved.size_bytes / moved.took_s, 1e3), 1e11)
            self._rates[cluster.uid] = rate = math.sqrt(rate * self._rates.get(cluster.uid, rate))
            if final:
                self._database.execute("REPLACE INTO rates VALUES (?, ?)", cluster.uid, rate)

    def holders(self, job: JobRecord) -> list[Principal]:
        """Of its largest input."""
        largest = max(job.rights, key=lambda right: right.manifest.size_bytes, default=None)
        return (
            self._lake.holders.of(largest)
            if largest and largest.manifest.size_bytes >= MEASURABLE_BYTES
            else []
        )

    def estimates(self, job: JobRecord, spots: Iterable[Spot]) -> dict[Spot, Estimate]:
        """With no wait."""
        inputs = {r.manifest.digest: (r.manifest.size_bytes, self._lake.holders.of(r)) for r in job.rights}
        forecast, sizes, found = self._forecast(self._app(job)), _sizes(job), {}
        for cluster, option in spots:
            size = job.sizes[option]
            absent = {d: n for d, (n, holders) in inputs.items() if cluster not in holders}
            outs = self._out.get(cluster, {}).items() if absent else ()
            staging = [out for other, out in outs if not out.started and other != job.id]
            lacking = sum(
                n for digest, n in absent.items() if not any(digest in out.digests for out in staging)
            )
            run_s = (
                min(forecast.run_s(cluster.uid, sizes, size.resources), size.runtime_s or math.inf)
                if forecast
                else None
            )
            transfer_s = lacking / self._rate(cluster) if lacking else 0.0
            if sum(absent.values()) >= MEASURABLE_BYTES:
                # It waits for, or shares the path with, what is on its way.
                transfer_s += self._staging_s(cluster, staging)
            found[cluster, option] = Estimate(
                0.0, lacking, transfer_s, run_s, forecast.runs if forecast else 0
            )
        return found

    def is_at(self, cluster: Principal) -> bool:
        """Whether a job of ours is there."""
        return bool(self._out.get(cluster))

    def wait_s(self, cluster: Principal, size: Size, estimate: Estimate, ahead: int) -> float | None:
        """At a full cluster, until the room of one of our own jobs is free. Of other orgs' jobs nothing is known."""
        ends = sorted(self._ends_s(cluster, size))
        return ends[ahead % len(ends)] + ahead // len(ends) * estimate.total_s if ends else None

    def weigh(
        self, line: Queue, job: JobRecord, candidates: list[Candidate], waiting: Callable[[], int]
    ) -> tuple[list[Candidate], float]:
        """Times the candidates, and passes over those with room if full ones would finish sooner.

        Also returns how long that judgement stands.
        """
        estimates, line.passed_over = self.estimates(job, line.fits), set()
        timed = {
            (c.cluster, c.option): dataclasses.replace(c, takes_s=estimates[c.cluster, c.option].total_s)
            for c in candidates
        }
        roomy = {
            spot: c
            for spot, c in timed.items()
            if c.free or c.queue_wait_s is not None or spot == line.called_to
        }
        if roomy and not line.queued_at:
            finish_s, rank = min(c.finish_s for c in roomy.values()), max(c.rank for c in roomy.values())
            full = timed.keys() - roomy.keys() | set(filter(line.is_busy, line.refusals))
            better = {
                spot: found
                for spot, found in estimates.items()
                if spot in full and is_sooner(found.total_s, finish_s) and line.our_rank(spot) >= rank
            }
            if better and self._is_worth_waiting(job, finish_s, better, waiting()):
                sooner, line.passed_over = min(better, key=lambda spot: better[spot].total_s)[0], set(roomy)
                line.verdicts |= dict.fromkeys(
                    roomy, f"it has room, but {sooner} should finish the job sooner"
                )
                return [c for spot, c in timed.items() if spot not in roomy], max(1, finish_s / 10)
        return list(timed.values()), math.inf

    def _is_worth_waiting(
        self, job: JobRecord, finish_s: float, better: dict[Spot, Estimate], waiting: int
    ) -> bool:
        """Whether full clusters would finish all that many jobs before this one finishes where there is room."""
        if not ((forecast := self._forecast(self._app(job))) and forecast.is_sure):
            return False
        finished: dict[Principal, float] = {}
        for (cluster, option), found in better.items():
            ends = self._ends_s(cluster, job.sizes[option])
            count = sum(max(0, just_sooner(finish_s) - end) // max(found.total_s, 0.001) for end in ends)
            finished[cluster] = max(count, finished.get(cluster, 0))
        return sum(finished.values()) >= waiting

    def advice(self, job: JobRecord) -> str:
        size = job.attempt.size if job.attempt else job.sizes[0]
        forecast = self._forecast(self._app(job)) if size.resources.cpu > 1 else None
        return forecast.advice(job.request.app, size.resources.cpu) if forecast else ""

    def _rate(self, cluster: Principal) -> float:
        if cluster.uid in self._rates:
            return self._rates[cluster.uid]
        return statistics.median(self._rates.values()) if self._rates else USUAL_BYTES_PER_S

    def _staging_s(self, cluster: Principal, staging: list[_Out]) -> float:
        """Until the inputs of these have all come. What is overdue is expected to take as long again."""
        done_at = -math.inf
        for out in sorted(staging, key=lambda out: out.since):
            done_at = max(done_at, out.since) + out.lacking_bytes / self._rate(cluster)
        return abs(done_at - self._node.host.now()) if staging else 0.0

    def _ends_s(self, cluster: Principal, size: Size) -> list[float]:
        """A job that is overdue is expected to take as long again, so nothing waits for it without end."""
        outs, ends = self._out.get(cluster, {}).values(), []
        staging_s = self._staging_s(cluster, [out for out in outs if not out.started])
        for out in outs:
            if size.resources.fits(out.resources) and (forecast := self._forecast(out.app)):
                run_s = forecast.run_s(cluster.uid, out.sizes, out.resources)
                since_s = self._node.host.now() - out.since
                ends.append(abs(run_s - since_s) if out.started else run_s + staging_s)
        return ends

    def _app(self, job: JobRecord) -> str:
        """Where the user brings the code, one user's runs say nothing of another's."""
        name, clusters = job.request.app.lower(), self._node.view.offering(job.request.app)[:1]
        brought = any(
            o.user_code for cluster in clusters for o in cluster.profile.apps if o.name.lower() == name
        )
        return f"{name} {job.owner.name}" if brought else name

    def _forecast(self, app: str) -> Forecast | None:
        if app not in self._forecasts:
            rows = self._database.execute("SELECT body FROM runs WHERE app = ? ORDER BY number", app)
            runs = [decode(body, Run) for (body,) in rows]
            self._forecasts[app] = Forecast(runs) if runs else None, 0
        return self._forecasts[app][0]


def _sizes(job: JobRecord) -> dict[str, int]:
    return {param.lower(): sum(m.size_bytes for m in found) for param, found in job.manifests.items()}
