"""The result cache: a job that has been run before, or is being run now, is not run again.

The key is the app's digest, the values as that app reads them, and the inputs' contents. A file's base name is among
the values, since a program may name its outputs after it.

An admin may upgrade the program behind an app, so a result is stored with its maker's installation digest. Before the
result is reused, the maker is asked for its digest again, and meanwhile the job is not placed. If the maker is down,
the job runs elsewhere. Only if no other cluster could run it do we go by the last digest that we heard.

A result's files and its log are also checked against their hashes, and a damaged result is made again.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.errors import UsageError
from lidc_agent.home.events import CacheHit
from lidc_agent.home.installations import Answer, Installations
from lidc_agent.home.job import AttemptLog, JobRecord
from lidc_agent.home.scheduler.matcher import Matcher
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.store.results import ResultStore
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.service import Lake
from lidc_agent.matching.offers import choose_offer, offers_for
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import JOBS, RESULTS
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer


@dataclass(frozen=True)
class _Entry:
    key: bytes
    installation: bytes
    job: str
    maker: Principal
    app_digest: bytes


@dataclass
class _Twins:
    """The unfinished jobs that have one key, and so would give the same result."""

    waiting: dict[str, None] = field(default_factory=dict)
    # Each with its owner and its runner.
    running: dict[str, tuple[Principal, Principal]] = field(default_factory=dict)

    def update(self, job: JobRecord) -> list[str]:
        """Return the waiting jobs that the change concerns."""
        self.waiting.pop(job.id, None)
        before = self.running.pop(job.id, None)
        if job.attempt and not job.final:
            self.running[job.id] = job.owner, job.attempt.runner
        concerned = list(self.waiting) if self.running.get(job.id) != before else []
        if job.waiting and not job.request.no_cache:
            self.waiting[job.id] = None
        return concerned


class ResultCache:
    def __init__(
        self, store: ResultStore, jobs: JobStore, matcher: Matcher, installations: Installations, lake: Lake
    ) -> None:
        self._store = store
        self._jobs = jobs
        self._matcher = matcher
        self._view = matcher.view
        self._installations = installations
        self._catalog = lake.catalog
        self._integrity = lake.integrity
        self._tasks = Tasks()
        # By waiting job: the results that are being checked for it, and those that an earlier check ruled out.
        self._checking: dict[str, list[_Entry]] = {}
        self._outdated: dict[str, set[_Entry]] = {}
        # By unfinished job. It has a key for each definition of its app that would take it.
        self._keys: dict[str, list[bytes]] = {}
        self._twins: dict[bytes, _Twins] = {}
        self._integrity.result_dropped.connect(store.forget)

    async def close(self) -> None:
        await self._tasks.close()

    def update(self, job: JobRecord) -> None:
        """When a job is granted or ends, the waiting jobs that are the same must be looked at again."""
        if job.awaits or not job.request.is_plain:
            return
        if not job.waiting:
            self._outdated.pop(job.id, None)
        keys = self._keys.pop(job.id, [])
        if not keys and not job.final:
            keys = _keys(
                job, (offer for c in self._view.offering(job.request.app) for offer in c.profile.apps)
            )
        if keys and not job.final:
            self._keys[job.id] = keys
        for key in keys:
            twins = self._twins.setdefault(key, _Twins())
            for twin_id in twins.update(job):
                self._jobs.revisit(twin_id)
                self._jobs.changes.notify(twin_id)
            if not (twins.waiting or twins.running):
                del self._twins[key]

    def keys_of(self, job_id: str) -> list[bytes]:
        """Jobs that share one of these are twins, and should not be granted together."""
        return self._keys.get(job_id, []) if not self._jobs[job_id].request.no_cache else []

    def holds_back(self, job: JobRecord) -> bool:
        """Whether the job should not be placed for now, since a result for it exists or is being made."""
        if not job.waiting:
            return False
        if job.id not in self._checking:
            outdated = self._outdated.get(job.id, ())
            if entries := [entry for entry in self._entries(job) if entry not in outdated]:
                self._checking[job.id] = entries
                self._tasks.start(self._check(job.id, entries))
        return self.reason_to_wait(job) is not None

    def remember(
        self, job: JobRecord, runner: Principal, app_digest: bytes, installation: bytes | None
    ) -> None:
        """Add a job's result, in the transaction that completes the job."""
        cluster = self._view.clusters.get(runner)
        offers = (offer for offer in cluster.profile.apps if offer.digest == app_digest) if cluster else ()
        for key in _keys(job, offers):
            self._installations.note(runner, app_digest, installation)
            if installation:
                self._store.add(key, installation, runner, job)

    async def checked(self, job: JobRecord) -> JobRecord:
        """The job after a short wait for its check, so that the answer to a submission can say that it is cached."""

        def is_settled() -> bool:
            return job.id not in self._checking or (self._jobs.get(job.id) or job).final

        # A batch's rows would wait one after another, and nobody reads their answers.
        if job.id in self._checking and not job.sample:
            await self._jobs.changes.until(is_settled, HOLD_S, job.id)
            return self._jobs.get(job.id) or job
        return job

    def reason_to_wait(self, job: JobRecord) -> str | None:
        if entries := self._checking.get(job.id):
            return f"asking {entries[0].maker} whether a cached result still holds"
        for key in self._usable_keys(job):
            for twin_id, (owner, runner) in self._twins[key].running.items() if key in self._twins else ():
                is_readable = owner == job.owner or self._store.shared
                if is_readable and self._matcher.would_send(job, runner) and self._would_run(job, key):
                    twin = f"job {twin_id}" if owner == job.owner else "another job"
                    return f"waiting for the result of {twin}, which is the same, on {runner}"
        return None

    def _usable_keys(self, job: JobRecord) -> list[bytes]:
        return [] if job.request.no_cache else self._keys.get(job.id, [])

    def _entries(self, job: JobRecord) -> Iterator[_Entry]:
        """The results that would answer the job, if their makers' software has not changed."""
        for key in self._usable_keys(job):
            for installation, earlier_id in self._store.find(key, job.owner):
                earlier = self._jobs.get(earlier_id)
                if earlier and earlier.cluster and self._is_usable(job, earlier, key):
                    offers = self._view.clusters[earlier.cluster].profile.apps
                    offer, _ = choose_offer(offers, job.request, job.manifests)
                    yield _Entry(key, installation, earlier_id, earlier.cluster, offer.digest)

    def _is_usable(self, job: JobRecord, earlier: JobRecord, key: bytes) -> bool:
        """A cached result is reused only while an allowed cluster still offers the same version of the app."""
        maker = earlier.cluster
        return (
            earlier.state == "Completed"
            and (earlier.owner == job.owner or self._store.shared)
            and not (earlier.result and not self._catalog.version(earlier.result))
            and maker is not None
            and self._matcher.would_send(job, maker)
            and _key(job, self._view.clusters[maker].profile.apps) == key
        )

    async def _check(self, job_id: str, entries: list[_Entry]) -> None:
        async def ask(maker: Principal, app_digest: bytes) -> None:
            answer = await self._installations.ask(maker, app_digest)
            for entry in (
                entry for entry in entries if (entry.maker, entry.app_digest) == (maker, app_digest)
            ):
                job = self._jobs.get(job_id)
                if job and job.waiting and self._holds(job, entry, answer) and await self._is_sound(entry):
                    self._take(job_id, entry)

        # Side by side, so that a maker which is down does not delay the result of another.
        subjects = dict.fromkeys((entry.maker, entry.app_digest) for entry in entries)
        errors = await asyncio.gather(*(ask(*subject) for subject in subjects), return_exceptions=True)
        del self._checking[job_id]
        if (job := self._jobs.get(job_id)) and job.waiting:
            self._outdated.setdefault(job_id, set()).update(entries)
            self._jobs.revisit(job_id)
        self._jobs.changes.notify(job_id)
        for error in filter(None, errors):
            raise error

    async def _is_sound(self, entry: _Entry) -> bool:
        """A log that its owner removed, or that expired, does not count against the result."""
        if (earlier := self._jobs.get(entry.job)) is None:
            return False
        log = earlier.latest_log
        paths = [earlier.log_path(log.number, name) for name in log.files] if log else []
        stored = filter(self._catalog.version, paths)
        return all([await self._integrity.check(path) for path in (earlier.result, *stored) if path])

    def _holds(self, job: JobRecord, entry: _Entry, answer: Answer) -> bool:
        if not answer.is_down:
            return answer.installation == entry.installation
        runs_elsewhere = any(
            cluster.usable
            and cluster.principal != entry.maker
            and _key(job, cluster.profile.apps)
            and self._matcher.would_send(job, cluster.principal)
            for cluster in self._view.offering(job.request.app)
        )
        return not runs_elsewhere and self._installations.was_latest(
            entry.maker, entry.app_digest, entry.installation
        )

    def _take(self, job_id: str, entry: _Entry) -> None:
        # The job may have ended, the result been removed, or a policy or an app changed, during the checks.
        job, earlier = self._jobs.get(job_id), self._jobs.get(entry.job)
        if not (job and job.waiting and earlier and self._is_usable(job, earlier, entry.key)):
            return
        maker, own = entry.maker, earlier.owner == job.owner
        kept = self._catalog.version(earlier.result) if earlier.result else None
        result = f"{JOBS}/{job.id}/0/{RESULTS}" if kept else None
        source = f"job {earlier.id}" if own else "an earlier job"
        with self._jobs.transaction():
            if result and kept:
                self._catalog.alias(result, job.owner, kept, job.inherited)
            # Another user's log may show their names for things.
            log, short_logs = self._copy_log(earlier, job) if own else (None, {})
            self._store.add(entry.key, entry.installation, maker, job)
            self._jobs.apply(job.id, CacheHit(maker, source, result, earlier, log, short_logs))

    def _copy_log(self, earlier: JobRecord, job: JobRecord) -> tuple[AttemptLog | None, dict[str, bytes]]:
        """Give the job names of its own for the earlier one's log and streams."""
        log, short_logs = earlier.latest_log, {}
        if log is None or not (earlier.log_text or (earlier.log and self._catalog.version(earlier.log))):
            return None, {}
        for name in log.files:
            old, new = earlier.log_path(log.number, name), job.log_path(0, name)
            if old in earlier.short_logs:
                short_logs[new] = earlier.short_logs[old]
            elif version := self._catalog.version(old):
                self._catalog.alias(new, job.owner, version, job.inherited)
        return replace(log, number=0, ordinal=0), short_logs

    def _would_run(self, job: JobRecord, key: bytes) -> bool:
        """Whether a cluster that the job accepts would now choose that definition, and not a newer one."""
        return any(
            _key(job, cluster.profile.apps) == key and self._matcher.would_send(job, cluster.principal)
            for cluster in self._view.offering(job.request.app)
        )


def _keys(job: JobRecord, offers: Iterable[Offer]) -> list[bytes]:
    distinct = {offer.digest: offer for offer in offers_for(offers, job.request) if offer.cache}
    return [key for offer in distinct.values() if (key := _key(job, [offer]))]


def _key(job: JobRecord, offers: Sequence[Offer]) -> bytes | None:
    """The key under the definition that a runner with these offers would choose."""
    try:
        offer, values = choose_offer(offers, job.request, job.manifests)
    except UsageError:
        return None
    contents = sorted((param.lower(), [m.digest for m in found]) for param, found in job.manifests.items())
    return sha256(repr((offer.digest, sorted(values.items()), contents)).encode()).digest()
