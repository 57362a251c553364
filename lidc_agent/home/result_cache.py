"""The result cache: a job that has been run before, or is being run now, is not run again.

The key is the app's digest, the values as that app reads them, and the inputs' contents. A file's base name is among
the values, since a program may name its outputs after it.

A result is stored with its maker's installation digest of the installed program and site settings. Before it is
reused, the maker is asked for that installation digest again, and meanwhile the job is not placed. If the maker is
down, the job runs elsewhere. Only if no other cluster could run it does the last installation digest that was
heard count. A result's files and its log are checked against their hashes too, and a damaged one is made again.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256

from lidc_agent.errors import UsageError
from lidc_agent.home.events import CacheHit
from lidc_agent.home.installations import Answer, Installations
from lidc_agent.home.job import JobRecord
from lidc_agent.home.scheduler.queue import ads_of
from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.service import Lake
from lidc_agent.matching.match import would_send
from lidc_agent.matching.offers import choose_offer, offers_for
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.data import JOBS, RESULTS
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer


@dataclass(frozen=True)
class _Entry:
    """A stored result. In the database its key is the request's key, followed by the installation digest."""

    key: bytes
    installation: bytes
    job: str
    maker: Principal
    app_digest: bytes


class ResultCache:
    def __init__(
        self,
        node: Node,
        database: Database,
        records: JobStore,
        descriptions: TermsCache,
        lake: Lake,
        policies: Callable[[], Book],
        place: Callable[[JobRecord], None],
    ) -> None:
        """`place` is called for a job that was held back for results which turned out to be outdated."""
        self._node = node
        self._database = database
        self._jobs = records
        self._descriptions = descriptions
        self._store = lake.catalog
        self._integrity = lake.integrity
        self._integrity.result_dropped.connect(self._forget)
        self._shared = lake.options.share_results
        self._policies = policies
        self._place = place
        self._tasks = Tasks()
        self._installations = Installations(node, database)
        # By waiting job: the results that its check is about, and those that an earlier check ruled out.
        self._checking: dict[str, list[_Entry]] = {}
        self._outdated: dict[str, set[_Entry]] = {}
        # Of the jobs that have not ended. A job has a key for each definition of its app that would take it.
        self._keys: dict[str, list[bytes]] = {}
        self._waiting: dict[bytes, dict[str, None]] = {}
        self._running: dict[bytes, dict[str, tuple[Principal, Principal]]] = {}

    async def close(self) -> None:
        await self._tasks.close()
        await self._installations.close()

    def follow(self, job: JobRecord) -> list[str]:
        """Returns the waiting jobs to look at again, since their twin has been granted or has ended."""
        if job.awaits or not job.request.is_plain:
            return []
        if not job.waiting:
            self._outdated.pop(job.id, None)
        if job.waiting or (job.id not in self._keys and not job.final):
            offers = (
                o for cluster in self._node.view.offering(job.request.app) for o in cluster.profile.apps
            )
            keys = self._keys.get(job.id) or _keys(job, offers)
        else:
            keys = self._keys.get(job.id, [])
        self._keys[job.id] = keys
        if job.final or not keys:
            del self._keys[job.id]
        running = (job.owner, job.attempt.runner) if job.attempt and not job.final else None
        twins: dict[str, None] = {}
        for key in keys:
            waiting, runs = self._waiting.setdefault(key, {}), self._running.setdefault(key, {})
            waiting.pop(job.id, None)
            if runs.pop(job.id, None) != running:
                twins |= waiting
            runs |= {job.id: running} if running else {}
            waiting |= {job.id: None} if job.waiting and not job.request.no_cache else {}
            if not (waiting or runs):
                del self._waiting[key], self._running[key]
        return list(twins)

    def remember(
        self, job: JobRecord, runner: Principal, app_digest: bytes, installation: bytes | None
    ) -> None:
        """Before the job is Completed; the entry counts only once it is."""
        cluster = self._node.view.clusters.get(runner)
        offers = (offer for offer in cluster.profile.apps if offer.digest == app_digest) if cluster else ()
        for key in _keys(job, offers):
            self._installations.note(runner, app_digest, installation)
            if installation:
                self._write(job, _Entry(key, installation, job.id, runner, app_digest))

    def try_reuse(self, job: JobRecord) -> bool:
        """Whether the cache may complete a waiting job. If so, this has begun to find out."""
        if job.id not in self._checking:
            outdated = self._outdated.get(job.id, ())
            if entries := [entry for entry in self._entries(job) if entry not in outdated]:
                self._checking[job.id] = entries
                self._tasks.start(self._check(job.id, entries))
        return job.id in self._checking

    async def checked(self, job: JobRecord) -> JobRecord:
        """The job after a short wait for its check, so that the answer to a submission can say that it is cached."""

        def is_settled() -> bool:
            return job.id not in self._checking or (self._jobs.get(job.id) or job).final

        # A batch's rows would wait one after another, and nobody reads their answers.
        if job.id in self._checking and not job.sample:
            await self._jobs.changes.until(is_settled, HOLD_S, job.id)
            return self._jobs.get(job.id) or job
        return job

    def twin_of(self, job: JobRecord) -> str | None:
        """Why a waiting job is not placed, if that is since the same has run or is running."""
        if entries := self._checking.get(job.id):
            return f"asking {entries[0].maker} whether a cached result still holds"
        for key in () if job.request.no_cache else self._keys.get(job.id, ()):
            for other, (owner, runner) in self._running.get(key, {}).items():
                usable = owner == job.owner or self._shared
                if usable and self._accepts(job, runner) and self._would_run(job, key):
                    twin = f"job {other}" if owner == job.owner else "another job"
                    return f"waiting for the result of {twin}, which is the same, on {runner}"
        return None

    def _entries(self, job: JobRecord) -> Iterator[_Entry]:
        """The results that would answer the job, if their makers' software is as it was."""
        query = "SELECT key, job FROM results WHERE key > ?1 AND key <= ?2 AND (?3 OR owner = ?4) ORDER BY owner != ?4"
        for key in () if job.request.no_cache else self._keys.get(job.id, ()):
            rows = self._database.execute(
                query, key, key + b"\xff" * 32, self._shared, job.owner.uid
            ).fetchall()
            for stored, earlier_id in rows:
                earlier = self._jobs.get(earlier_id)
                if earlier and earlier.cluster and self._is_usable(job, earlier, key):
                    offers = self._node.view.clusters[earlier.cluster].profile.apps
                    offer, _ = choose_offer(offers, job.request, job.manifests)
                    yield _Entry(key, stored[len(key) :], earlier_id, earlier.cluster, offer.digest)

    def _is_usable(self, job: JobRecord, earlier: JobRecord, key: bytes) -> bool:
        """Its maker must suit the job, and must still choose that definition and not a newer one."""
        maker = earlier.cluster
        return (
            earlier.state == "Completed"
            and not (earlier.result and not self._store.version(earlier.result))
            and maker is not None
            and self._accepts(job, maker)
            and _key(job, self._node.view.clusters[maker].profile.apps) == key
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
            self._place(job)
        self._jobs.changes.notify(job_id)
        for error in filter(None, errors):
            raise error

    async def _is_sound(self, entry: _Entry) -> bool:
        """A log that its owner removed, or that expired, does not count against the result."""
        if (earlier := self._jobs.get(entry.job)) is None:
            return False
        log = earlier.log if earlier.log and self._store.version(earlier.log) else None
        return all([await self._integrity.check(path) for path in (earlier.result, log) if path])

    def _forget(self, job_id: str) -> None:
        self._database.execute("DELETE FROM results WHERE job = ?", job_id)

    def _holds(self, job: JobRecord, entry: _Entry, answer: Answer) -> bool:
        if not answer.is_down:
            return answer.installation == entry.installation
        runs_elsewhere = any(
            cluster.usable
            and cluster.principal != entry.maker
            and _key(job, cluster.profile.apps)
            and self._accepts(job, cluster.principal)
            for cluster in self._node.view.offering(job.request.app)
        )
        return not runs_elsewhere and self._installations.was_latest(
            entry.maker, entry.app_digest, entry.installation
        )

    def _write(self, job: JobRecord, entry: _Entry) -> None:
        row = entry.key + entry.installation, job.owner.uid, entry.maker.uid, job.id
        self._database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", *row)

    def _take(self, job_id: str, entry: _Entry) -> None:
        # The job may have ended, the result been removed, or a policy or an app changed, during the checks.
        job, earlier = self._jobs.get(job_id), self._jobs.get(entry.job)
        if not (job and job.waiting and earlier and self._is_usable(job, earlier, entry.key)):
            return
        maker, own = entry.maker, earlier.owner == job.owner
        kept = self._store.version(earlier.result) if earlier.result else None
        # Another user's log may show their names for things.
        logged = self._store.version(earlier.log) if earlier.log and own else None
        result = f"{JOBS}/{job.id}/0/{RESULTS}" if kept else None
        log = f"{JOBS}/{job.id}/0.log" if logged else None
        with self._database.transaction():
            for path, version in ((result, kept), (log, logged)):
                if path and version:
                    self._store.alias(path, job.owner, version, job.inherited)
            self._write(job, entry)
        source = f"job {earlier.id}" if own else "an earlier job"
        self._jobs.apply(job.id, CacheHit(maker, source, result, log, earlier))

    def _would_run(self, job: JobRecord, key: bytes) -> bool:
        """Whether a cluster that the job accepts would now choose that definition, and not a newer one."""
        return any(
            _key(job, cluster.profile.apps) == key and self._accepts(job, cluster.principal)
            for cluster in self._node.view.offering(job.request.app)
        )

    def _accepts(self, job: JobRecord, maker: Principal) -> bool:
        view, book = self._node.view, self._policies()
        if maker not in view.clusters or view.has_barred(maker):
            return False
        seen = self._descriptions.last_known(view.clusters[maker])
        ads = ads_of(job.owner, job.request, job.sizes, job.rules, view, book)
        guards = book(maker.org).guards
        return bool(guards) and any(would_send(ad, seen, guards) for ad in ads)


def _keys(job: JobRecord, offers: Iterable[Offer]) -> list[bytes]:
    distinct = {offer.digest: offer for offer in offers_for(offers, job.request) if offer.cache}
    return [key for offer in distinct.values() if (key := _key(job, [offer]))]


def _key(job: JobRecord, offers: Sequence[Offer]) -> bytes | None:
    """For the one of these that a runner would choose."""
    try:
        offer, values = choose_offer(offers, job.request, job.manifests)
    except UsageError:
        return None
    contents = sorted((param.lower(), [m.digest for m in found]) for param, found in job.manifests.items())
    return sha256(repr((offer.digest, sorted(values.items()), contents)).encode()).digest()
