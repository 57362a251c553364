"""The result cache: a job that has been run before, or is being run now, is not run again.

The key is the app's digest, the values as that app reads them, and the inputs' contents. A file's base name is among
the values, since a program may name its outputs after it.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

from lidc_agent.errors import UsageError
from lidc_agent.home.descriptions import Descriptions
from lidc_agent.home.events import Reused
from lidc_agent.home.job import Job
from lidc_agent.home.lines import ads_of
from lidc_agent.home.records import Records
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.matching.match import would_send
from lidc_agent.matching.offers import choose_offer, offers_for
from lidc_agent.matching.policy import Book
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.data import JOBS, RESULTS
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import Offer


class Results:
    def __init__(
        self,
        node: Node,
        database: Database,
        records: Records,
        descriptions: Descriptions,
        lake: Lake,
        policies: Callable[[], Book],
    ) -> None:
        self._node = node
        self._database = database
        self._records = records
        self._descriptions = descriptions
        self._store = lake.store
        self._shared = lake.options.share_results
        self._policies = policies
        # Of the jobs that have not ended. A job has a key for each definition of its app that would take it.
        self._keys: dict[str, list[bytes]] = {}
        self._waiting: dict[bytes, dict[str, None]] = {}
        self._running: dict[bytes, dict[str, tuple[Principal, Principal]]] = {}

    def follow(self, job: Job) -> list[str]:
        """Returns the waiting jobs to look at again, since their twin has been granted or has ended."""
        if job.awaits or not job.request.is_plain:
            return []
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

    def remember(self, job: Job, runner: Principal, app_digest: bytes) -> None:
        """Before the job is Completed; the entry counts only once it is."""
        cluster = self._node.view.clusters.get(runner)
        for key in _keys(
            job, (o for o in (cluster.profile.apps if cluster else ()) if o.digest == app_digest)
        ):
            self._database.execute(
                "REPLACE INTO results VALUES (?, ?, ?, ?)", key, job.owner.uid, runner.uid, job.id
            )

    def reuse(self, job: Job) -> bool:
        """Complete a waiting job from the cache, if it can be."""
        query = "SELECT job FROM results WHERE key = ?1 AND (?2 OR owner = ?3) ORDER BY owner != ?3"
        for key in () if job.request.no_cache else self._keys.get(job.id, ()):
            rows = self._database.execute(query, key, self._shared, job.owner.uid).fetchall()
            for (earlier,) in rows if rows and self._would_run(job, key) else ():
                if (found := self._records.get(earlier)) and self._take(job, found, key):
                    return True
        return False

    def twin_of(self, job: Job) -> str | None:
        """Why a waiting job is not placed, if that is since the same is running."""
        for key in () if job.request.no_cache else self._keys.get(job.id, ()):
            for other, (owner, runner) in self._running.get(key, {}).items():
                usable = owner == job.owner or self._shared
                if usable and self._accepts(job, runner) and self._would_run(job, key):
                    twin = f"job {other}" if owner == job.owner else "another job"
                    return f"waiting for the result of {twin}, which is the same, on {runner}"
        return None

    def _take(self, job: Job, earlier: Job, key: bytes) -> bool:
        maker, own = earlier.cluster, earlier.owner == job.owner
        kept = self._store.version(earlier.result) if earlier.result else None
        if (
            earlier.state != "Completed"
            or maker is None
            or (earlier.result and not kept)
            or not self._accepts(job, maker)
        ):
            return False
        # Another user's log may show their names for things.
        logged = self._store.version(earlier.log) if earlier.log and own else None
        result = f"{JOBS}/{job.id}/0/{RESULTS}" if kept else None
        log = f"{JOBS}/{job.id}/0.log" if logged else None
        with self._database.transaction():
            for path, version in ((result, kept), (log, logged)):
                if path and version:
                    self._store.alias(path, job.owner, version, job.inherited)
            self._database.execute(
                "REPLACE INTO results VALUES (?, ?, ?, ?)", key, job.owner.uid, maker.uid, job.id
            )
        source = f"job {earlier.id}" if own else "an earlier job"
        self._records.apply(job.id, Reused(maker, source, earlier.exit_code, result, earlier.outputs, log))
        return True

    def _would_run(self, job: Job, key: bytes) -> bool:
        """Whether a cluster that the job accepts would now choose that definition, and not a newer one."""
        return any(
            _key(job, cluster.profile.apps) == key and self._accepts(job, cluster.principal)
            for cluster in self._node.view.offering(job.request.app)
        )

    def _accepts(self, job: Job, maker: Principal) -> bool:
        view, book = self._node.view, self._policies()
        if maker not in view.clusters or view.has_barred(maker):
            return False
        seen = self._descriptions.last_known(view.clusters[maker])
        ads = ads_of(job.owner, job.request, job.sizes, job.rules, view, book)
        guards = book(maker.org).guards
        return bool(guards) and any(would_send(ad, seen, guards) for ad in ads)


def _keys(job: Job, offers: Iterable[Offer]) -> list[bytes]:
    distinct = {offer.digest: offer for offer in offers_for(offers, job.request) if offer.cache}
    return [key for offer in distinct.values() if (key := _key(job, [offer]))]


def _key(job: Job, offers: Sequence[Offer]) -> bytes | None:
    """For the one of these that a runner would choose."""
    try:
        offer, values = choose_offer(offers, job.request, job.manifests)
    except UsageError:
        return None
    contents = sorted((param.lower(), [m.digest for m in found]) for param, found in job.manifests.items())
    return sha256(repr((offer.digest, sorted(values.items()), contents)).encode()).digest()
