"""The datasets that were put at this agent: their names and versions, who may read them, and when they expire."""

from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.host.signal import Signal
from lidc_agent.host.steady import SteadyClock
from lidc_agent.lake.cache import Cache
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.lineage import Lineage
from lidc_agent.lake.space import Account
from lidc_agent.lake.store.datasets import DatasetStore, Version
from lidc_agent.protocol.data import JOBS, UPLOADS, DataName, Entry, Listing, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Access, Described
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.signed import sign_manifest

# What failed jobs left is kept this long, and a user's oldest goes sooner if she has more than this.
KEEP_PARTIAL_S, PARTIAL_BYTES_PER_USER = 7 * 86400, 2 * 2**30


class NotFound(LidcError):
    """The dataset does not exist or the user may not read it. The message does not reveal which."""


@dataclass(frozen=True)
class Dataset:
    """A version, or a file or folder inside one."""

    signed: bytes
    manifest: Manifest
    content: Content
    whole: Version


class Catalog:
    def __init__(
        self,
        store: DatasetStore,
        contents: Contents,
        cache: Cache,
        me: Credential,
        clock: SteadyClock,
        lineage: Lineage,
    ) -> None:
        self._store = store
        self._contents = contents
        self._cache = cache
        self._me = me
        self._clock = clock
        self._lineage = lineage
        # With the path of a log that its job's record need no longer keep.
        self.short_log_stored: Signal[str] = Signal()

    async def store_short_log(self, name: DataName, user: Principal) -> None:
        """A short log stays in its job's record until its owner names it as a dataset. This then stores it."""
        log = self._lineage.short_log(name.path, user)
        if log is None:
            return

        async def pull(spans: object) -> AsyncGenerator[bytes, None]:
            yield log.text

        listing = Listing(False, (Entry("", len(log.text), sha256(log.text).digest()),))
        content = await self._contents.receive(Account.of(user), listing, pull, reuse=False)
        self.record(name.path, user, content, log.require)
        self.short_log_stored.emit(name.path)

    def version(self, path: str, number: int | None = None) -> Version | None:
        """By default the newest."""
        return self._store.version(path, number)

    async def find(self, name: DataName, user: Principal, proven: bool = True) -> Dataset:
        """Unless it is `proven` that this user is asking, only what their whole org may read is found."""
        if proven:
            await self.store_short_log(name, user)
        whole = self._containing(name)
        if whole and _may_read(whole, user, proven):
            inner = name.path[len(whole.manifest.path) + 1 :]
            content = (await self._contents.load(whole.content)).part(inner)
            if content and not inner:
                return Dataset(whole.signed, whole.manifest, content, whole)
            if content:
                manifest = Manifest.of(
                    content.listing, name.path, whole.manifest.version, whole.manifest.owner
                )
                return Dataset(sign_manifest(self._me, manifest), manifest, content, whole)
        raise self._not_found(name, user)

    async def public(self, name: DataName) -> tuple[int, Content] | None:
        """The version and content of a single file that anyone may read."""
        if not ((whole := self._containing(name)) and whole.access.public):
            return None
        content = (await self._contents.load(whole.content)).part(name.path[len(whole.manifest.path) + 1 :])
        return (whole.manifest.version, content) if content and not content.listing.folder else None

    def owned(self, name: DataName, owner: Principal, verb: str) -> Version:
        whole = self._containing(name)
        if whole is None or not _may_read(whole, owner, True):
            raise self._not_found(name, owner)
        if whole.manifest.owner != owner:
            raise LidcError(
                f"{name.short} belongs to {whole.manifest.owner}, and can be {verb} only by its owner"
            )
        if whole.manifest.path != name.path or name.version is not None:
            raise LidcError(
                f"only a whole dataset can be {verb}, with all its versions: {name.org}/{whole.manifest.path}"
            )
        return whole

    def owned_by(self, owner: Principal, after: str, limit: int) -> list[Described]:
        return self._store.owned_by(owner, after, limit)

    def check_writable(self, path: str, owner: Principal) -> None:
        parts = path.split("/")
        for above in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            if self._store.owner_uid(above):
                raise LidcError(f"{path} would lie inside the dataset {above}; choose another name")
        if self._store.has_any_under(path):
            raise LidcError(f"other datasets lie under {path}; choose another name")
        if self._store.owner_uid(path) not in (None, owner.uid):
            raise LidcError(f"the name {path} belongs to another user; choose another")

    def record(self, path: str, owner: Principal, content: Content, require: str | None = None) -> Manifest:
        """Changed content makes a new version. A number is never used twice for a name, even after it was removed."""
        return self._record(Manifest.of(content.listing, path, 0, owner), content.id, require)

    def alias(self, path: str, owner: Principal, version: Version, require: str) -> None:
        self._record(replace(version.manifest, path=path, owner=owner), version.content, require)

    def _record(self, manifest: Manifest, content: int, require: str | None) -> Manifest:
        path, owner = manifest.path, manifest.owner
        self.check_writable(path, owner)
        newest = self.version(path)
        access = newest.access if newest else Access()
        same = newest if newest and newest.manifest.digest == manifest.digest else None
        with self._store.transaction():
            self.set_access(path, owner, access if require is None else replace(access, require=require))
            number = same.manifest.version if same else self._store.last_number(path) + 1
            manifest = replace(manifest, version=number)
            signed = sign_manifest(self._me, manifest)
            self._store.save_version(manifest, signed, content, same.content if same else None)
        return manifest

    def set_access(self, path: str, owner: Principal, access: Access) -> None:
        can_expire = _is_of_jobs(path) and not access.pinned
        self._store.save_access(path, owner, access, self._clock.stamp() if can_expire else None)

    def need(self, job: str, paths: Iterable[str]) -> None:
        """Keep these datasets until `release`. `jobs/ID` stands for all outputs of that job, or of that batch."""
        for path in paths:
            self._store.need(job, path)

    def uses_job(self, job: str) -> bool:
        """Whether results or logs of that job or batch are here, or another job waits for them."""
        path = f"{JOBS}/{job}"
        return self._store.has_any_under(path) or bool(self._store.needed_by(path))

    def hold(self, job: str, content: int) -> None:
        """Keep a copy of another agent's data until `release`."""
        self._store.hold(job, content)

    def release(self, job: str) -> None:
        self._store.release(job, self._clock.stamp())

    def remove(self, name: DataName, owner: Principal) -> list[int]:
        """Returns the contents to discard."""
        if self.owned(name, owner, "removed").access.pinned:
            raise LidcError(f"{name.short} is pinned; first run `lidc data unpin {name.short}`")
        if job := self._needed_by(name.path):
            raise LidcError(f"{name} is an input of job {job}, which has not ended")
        return self._remove(name.path)

    async def expire(self, after_s: float) -> None:
        before = self._clock.now() - after_s
        for path in self._store.unused_since(before):
            # It may have been used while an earlier one was being deleted.
            if self._store.is_unused_since(path, before) and not self._needed_by(path):
                await self._cache.discard(self._remove(path))

    async def expire_partial_outputs(self) -> None:
        """Nobody asked for these to be kept, so they expire whatever `keep_results` says."""
        before, due = self._clock.now() - KEEP_PARTIAL_S, []
        kept_bytes: Counter[Principal] = Counter()
        for manifest, used_at in self._store.partial_outputs():
            kept_bytes[manifest.owner] += manifest.size_bytes
            is_due = used_at < before or kept_bytes[manifest.owner] > PARTIAL_BYTES_PER_USER
            if is_due and not self._needed_by(manifest.path):
                due.append(manifest.path)
        if due:
            with self._store.transaction():
                contents = [content for path in due for content in self._remove(path)]
            await self._cache.discard(contents)

    def drop_results_using(self, blobs: Iterable[bytes], on_drop: Callable[[str], None]) -> list[str]:
        """Remove the results and logs that have one of these files, unless they are pinned. Returns their paths.

        Their files stay in the cache, so that an admin can still save the undamaged ones.
        """
        paths = self._store.unpinned_results_using(blobs)
        with self._store.transaction():
            for path in paths:
                self._remove(path)
                on_drop(path)
        return paths

    def _needed_by(self, path: str) -> str | None:
        needed_as = [path]
        if path.startswith(f"{JOBS}/"):
            maker = path.split("/")[1]
            needed_as += (f"{JOBS}/{name}" for name in (maker, *self._lineage.batches_of(maker)))
        return next(filter(None, map(self._store.needed_by, needed_as)), None)

    def _remove(self, path: str) -> list[int]:
        return self._store.remove(path, keep_number=not _is_of_jobs(path))

    def _containing(self, name: DataName) -> Version | None:
        parts = name.path.split("/") if name.org == self._me.principal.org.name else []
        found = (self.version("/".join(parts[:depth]), name.version) for depth in range(len(parts), 0, -1))
        return next(filter(None, found), None)

    def _not_found(self, name: DataName, user: Principal) -> NotFound:
        return NotFound(
            f"{name.short} is not in the lake of {self._me.principal}, or {user} may not read it; "
            "`lidc data ls` lists yours"
        )


def _is_of_jobs(path: str) -> bool:
    return path.partition("/")[0] in (JOBS, UPLOADS)


def _may_read(version: Version, user: Principal, proven: bool) -> bool:
    access = version.access
    return (
        access.public
        or (user.org in access.orgs and not user.is_guest)
        or (proven and user in (version.manifest.owner, *access.users))
    )
