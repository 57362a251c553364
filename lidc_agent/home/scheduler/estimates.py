"""Estimates when a job would finish at each cluster: its wait, the transfer of its inputs, and its run.

Everything is learnt from this home's own jobs. Nothing is known of other orgs' jobs.
"""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cachetools import LRUCache

from lidc_agent.home.job import Attempt, Estimate, JobRecord, Size
from lidc_agent.home.scheduler.queue import Queue, Target
from lidc_agent.home.store.active import ActiveJobs
from lidc_agent.home.store.runs import RunStore
from lidc_agent.host.clock import Host
from lidc_agent.lake.holders import Holders
from lidc_agent.matching.forecast import Forecast, Run
from lidc_agent.matching.preference import Candidate, is_sooner, just_sooner
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Moved

CACHED_APPS, CACHED_JOBS, CACHED_FILES = 256, 10_000, 50_000
# Assumed until a transfer has been measured.
USUAL_BYTES_PER_S = 50e6
# A transfer that is both smaller and quicker than these shows only the round trips, and not the rate.
MEASURABLE_BYTES, MEASURABLE_S = 2**20, 5.0


class Timing(NamedTuple):
    candidates: list[Candidate]
    # The targets with room that should not be used, each with the reason.
    passed_over: Mapping[Target, str]
    # How long this judgement stands.
    stands_s: float = math.inf
    # For how many jobs it holds. The rest of the queue may do better to wait for a faster cluster.
    most_jobs: float = math.inf


class _Inputs(NamedTuple):
    bytes_by_param: dict[str, int]
    digests: frozenset[bytes]


class _Copies(NamedTuple):
    """Where a job's inputs are."""

    bytes_by_digest: dict[bytes, int]
    total_bytes: int
    digests_at: dict[Principal, set[bytes]]
    bytes_at: Counter[Principal]


class Estimator:
    def __init__(self, runs: RunStore, active: ActiveJobs, holders: Holders, view: View, host: Host) -> None:
        self._runs = runs
        self._active = active
        self._holders = holders
        self._view = view
        self._host = host
        self._rates = runs.rates()
        # Each with the number of runs that have ended since it was made.
        self._forecasts: LRUCache[str, tuple[Forecast | None, int]] = LRUCache(CACHED_APPS)
        # By the job's id, and whether it still awaits some inputs. Reading a job's permits takes time for each file.
        self._inputs: LRUCache[tuple[str, bool], _Inputs] = LRUCache(CACHED_JOBS)
        # Each with the version of `holders` that it was read from.
        self._copies: LRUCache[tuple[str, bool], tuple[int, _Copies]] = LRUCache(
            CACHED_FILES, lambda cached: min(10 + len(cached[1].bytes_by_digest), CACHED_FILES)
        )

    def note_run(self, job: JobRecord, attempt: Attempt, ran_s: float) -> None:
        app = self._app(job)
        run = Run(attempt.runner.uid, self._inputs_of(job).bytes_by_param, attempt.size.total, ran_s)
        self._runs.add(app, run)
        forecast, since = self._forecasts.pop(app, (None, 0))
        # A fit takes milliseconds. So it is made again only for a long run, a new cluster, or twice as many short runs.
        if forecast and ran_s < 1 and forecast.has_tried(run.cluster) and since < forecast.runs:
            self._forecasts[app] = forecast, since + 1

    def note_transfer(self, cluster: Principal, moved: Moved, final: bool) -> None:
        if moved.took_s >= MEASURABLE_S or (moved.size_bytes >= MEASURABLE_BYTES and moved.took_s > 0):
            rate = min(max(moved.size_bytes / moved.took_s, 1e3), 1e11)
            self._rates[cluster.uid] = math.sqrt(rate * self._rates.get(cluster.uid, rate))
            if final:
                self._runs.set_rate(cluster.uid, self._rates[cluster.uid])

    def holders(self, job: JobRecord) -> list[Principal]:
        """The clusters that have the job's largest input."""
        largest = max(job.rights, key=lambda right: right.manifest.size_bytes, default=None)
        return (
            self._holders.of(largest) if largest and largest.manifest.size_bytes >= MEASURABLE_BYTES else []
        )

    def estimates(self, job: JobRecord, targets: Iterable[Target]) -> dict[Target, Estimate]:
        """For a job that need not wait for room."""
        forecast, sizes = self._forecast(self._app(job)), self._inputs_of(job).bytes_by_param
        found = {}
        for target in targets:
            lacking_bytes, transfer_s = self._transfer(job, target.cluster)
            size, run_s = job.sizes[target.option], None
            if forecast:
                run_s = forecast.run_s(target.cluster.uid, sizes, size.total)
                run_s = min(run_s, size.runtime_s or math.inf)
            found[target] = Estimate(0.0, lacking_bytes, transfer_s, run_s, forecast.runs if forecast else 0)
        return found

    def has_jobs_at(self, cluster: Principal) -> bool:
        return any(self._active.granted_to(cluster))

    def wait_s(self, cluster: Principal, size: Size, estimate: Estimate, ahead: int) -> float | None:
        """At a full cluster: the time until one of our own jobs frees its room, with `ahead` jobs before this."""
        ends_s = sorted(self._ends_s(cluster, size))
        if not ends_s:
            return None
        rounds, place = divmod(ahead, len(ends_s))
        return ends_s[place] + rounds * estimate.total_s

    def weigh(
        self,
        queue: Queue,
        job: JobRecord,
        candidates: list[Candidate],
        count_waiting: Callable[[], int],
    ) -> Timing:
        """Add times to the candidates, and pass over those with room if full clusters would finish sooner."""
        estimates = self.estimates(job, queue.matches.fits)
        timed = {}
        for candidate in candidates:
            target = Target(candidate.cluster, candidate.option)
            timed[target] = dataclasses.replace(candidate, takes_s=estimates[target].total_s)
        with_room = {t: c for t, c in timed.items() if c.free or c.queue_wait_s is not None}
        if with_room and not queue.queued_at:
            finish_s = min(candidate.finish_s for candidate in with_room.values())
            rank = max(candidate.rank for candidate in with_room.values())
            sooner = {
                target: estimate
                for target, estimate in estimates.items()
                if target not in with_room
                and (target in timed or queue.refusals.is_busy(target))
                and is_sooner(estimate.total_s, finish_s)
                and queue.rank_by_job(target) >= rank
            }
            finished = self._finished_before(job, finish_s, sooner) if sooner else 0
            if finished and (surplus := count_waiting() - finished) > 0:
                return Timing(list(timed.values()), {}, most_jobs=surplus)
            if finished:
                soonest = min(sooner, key=lambda target: sooner[target].total_s).cluster
                return Timing(
                    [candidate for target, candidate in timed.items() if target not in with_room],
                    dict.fromkeys(with_room, f"it has room, but {soonest} should finish the job sooner"),
                    max(1, finish_s / 10),
                )
        return Timing(list(timed.values()), {})

    def advice(self, job: JobRecord) -> str:
        size = job.attempt.size if job.attempt else job.sizes[0]
        forecast = self._forecast(self._app(job)) if size.resources.cpu > 1 else None
        return forecast.advice(job.request.app, size.resources.cpu) if forecast else ""

    def _finished_before(self, job: JobRecord, finish_s: float, full: dict[Target, Estimate]) -> float:
        """How many such jobs the full clusters would finish before `finish_s`."""
        forecast = self._forecast(self._app(job))
        if not (forecast and forecast.is_sure):
            return 0
        finished: dict[Principal, float] = {}
        for (cluster, option), estimate in full.items():
            spans_s = (just_sooner(finish_s) - end_s for end_s in self._ends_s(cluster, job.sizes[option]))
            count = sum(max(0, span_s) // max(estimate.total_s, 0.001) for span_s in spans_s)
            finished[cluster] = max(count, finished.get(cluster, 0))
        return sum(finished.values())

    def _transfer(self, job: JobRecord, cluster: Principal) -> tuple[int, float]:
        """The bytes that only this job would bring to the cluster, and the time until all its inputs are there."""
        if not job.inputs:
            return 0, 0.0
        copies = self._copies_of(job)
        there = copies.digests_at.get(cluster, set())
        absent_bytes = copies.total_bytes - copies.bytes_at[cluster]
        if not absent_bytes:
            return 0, 0.0
        staging = [(other, attempt) for other, attempt in self._staging_at(cluster) if other.id != job.id]
        on_their_way = {digest for other, _ in staging for digest in self._inputs_of(other).digests}
        coming_bytes = sum(copies.bytes_by_digest.get(digest, 0) for digest in on_their_way - there)
        lacking_bytes = absent_bytes - coming_bytes
        transfer_s = lacking_bytes / self._rate(cluster)
        if absent_bytes >= MEASURABLE_BYTES:
            # It waits for the transfers that are under way, or shares the path with them.
            transfer_s += self._staging_s(cluster, [attempt for _, attempt in staging])
        return lacking_bytes, transfer_s

    def _staging_at(self, cluster: Principal) -> list[tuple[JobRecord, Attempt]]:
        return [
            (job, attempt) for job, attempt in self._active.granted_to(cluster) if attempt.phase != "started"
        ]

    def _rate(self, cluster: Principal) -> float:
        if cluster.uid in self._rates:
            return self._rates[cluster.uid]
        return statistics.median(self._rates.values()) if self._rates else USUAL_BYTES_PER_S

    def _staging_s(self, cluster: Principal, staging: list[Attempt]) -> float:
        """The time until these attempts have their inputs. What is overdue is expected to take as long again."""
        done_at = -math.inf
        for attempt in sorted(staging, key=lambda attempt: attempt.since):
            done_at = max(done_at, attempt.since) + attempt.estimate.lacking_bytes / self._rate(cluster)
        return abs(done_at - self._host.now()) if staging else 0.0

    def _ends_s(self, cluster: Principal, size: Size) -> list[float]:
        """The times until our jobs there free enough room. An overdue job is expected to take as long again."""
        staging_s = self._staging_s(cluster, [attempt for _, attempt in self._staging_at(cluster)])
        ends_s = []
        for job, attempt in self._active.granted_to(cluster):
            held = attempt.size.resources
            if size.resources.fits(held) and (forecast := self._forecast(self._app(job))):
                run_s = forecast.run_s(cluster.uid, self._inputs_of(job).bytes_by_param, held)
                ran_s = self._host.now() - attempt.since
                ends_s.append(abs(run_s - ran_s) if attempt.phase == "started" else run_s + staging_s)
        return ends_s

    def _app(self, job: JobRecord) -> str:
        """The name under which runs are learnt. If users bring the code, one's runs say nothing of another's."""
        name = job.request.app.lower()
        offers = (offer for cluster in self._view.offering(name)[:1] for offer in cluster.profile.apps)
        is_user_code = any(offer.user_code for offer in offers if offer.name.lower() == name)
        return f"{name} {job.owner.name}" if is_user_code else name

    def _forecast(self, app: str) -> Forecast | None:
        if app not in self._forecasts:
            runs = self._runs.runs(app)
            self._forecasts[app] = Forecast(runs) if runs else None, 0
        return self._forecasts[app][0]

    def _inputs_of(self, job: JobRecord) -> _Inputs:
        if not job.inputs:
            return _Inputs({}, frozenset())
        key = job.id, bool(job.awaits)
        if key not in self._inputs:
            manifests = job.manifests
            self._inputs[key] = _Inputs(
                {param.lower(): sum(m.size_bytes for m in found) for param, found in manifests.items()},
                frozenset(manifest.digest for found in manifests.values() for manifest in found),
            )
        return self._inputs[key]

    def _copies_of(self, job: JobRecord) -> _Copies:
        key, version = (job.id, bool(job.awaits)), self._holders.version
        if key in self._copies and self._copies[key][0] == version:
            return self._copies[key][1]
        rights = {right.manifest.digest: right for right in job.rights}
        sizes = {digest: right.manifest.size_bytes for digest, right in rights.items()}
        copies = _Copies(sizes, sum(sizes.values()), {}, Counter())
        for digest, right in rights.items():
            for holder in self._holders.of(right):
                copies.digests_at.setdefault(holder, set()).add(digest)
                copies.bytes_at[holder] += sizes[digest]
        self._copies[key] = version, copies
        return copies
