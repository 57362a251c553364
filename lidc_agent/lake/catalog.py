"""The datasets that this agent keeps: their names and versions, who may read them, and how long they stay."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.host.steady import SteadyClock
from lidc_agent.host.storage import Database
from lidc_agent.lake.contents import Content, Contents
from lidc_agent.lake.lineage import Lineage
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.data import JOBS, UPLOADS, DataName, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Access, Described
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.signed import sign_manifest, unverified


class NotFound(LidcError):
    """What is missing and what is someone else's get the same answer."""


@dataclass(frozen=True)
class Version:
    signed: bytes
    manifest: Manifest
    content: int
    access: Access


@dataclass(frozen=True)
class Dataset:
    """A version, or a file or folder inside one."""

    signed: bytes
    manifest: Manifest
    content: Content
    whole: Version


class Catalog:
    def __init__(
        self, contents: Contents, database: Database, me: Credential, clock: SteadyClock, lineage: Lineage
    ) -> None:
        self.lineage = lineage
        self._contents = contents
        self._database = database
        self._me = me
        self._clock = clock

    def version(self, path: str, number: int | None = None) -> Version | None:
        """By default the newest."""
        row = self._database.execute(
            "SELECT manifest, content, access FROM versions JOIN datasets USING (path) WHERE path = ? "
            "AND version = coalesce(?, version) AND content IS NOT NULL ORDER BY version DESC LIMIT 1",
            path,
            number,
        ).fetchone()
        return Version(row[0], unverified(row[0], Manifest), row[1], decode(row[2], Access)) if row else None

    async def find(self, name: DataName, user: Principal, proven: bool = True) -> Dataset:
        """A user who is not `proven` to be asking counts only as one of their org."""
        whole = self._around(name)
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
        if not ((whole := self._around(name)) and whole.access.public):
            return None
        content = (await self._contents.load(whole.content)).part(name.path[len(whole.manifest.path) + 1 :])
        return (whole.manifest.version, content) if content and not content.listing.folder else None

    def owned(self, name: DataName, owner: Principal, verb: str) -> Version:
        whole = self._around(name)
        if whole is None or not _may_read(whole, owner, True):
            raise self._not_found(name, owner)
        if whole.manifest.owner != owner:
            raise LidcError(f"{name.short} belongs to {whole.manifest.owner}, who alone can have it {verb}")
        if whole.manifest.path != name.path or name.version is not None:
            raise LidcError(
                f"only a whole dataset can be {verb}, with all its versions: {name.org}/{whole.manifest.path}"
            )
        return whole

    def owned_by(self, owner: Principal, after: str, limit: int) -> list[Described]:
        rows = self._database.execute(
            "SELECT manifest, access, root, max(version) FROM datasets JOIN versions USING (path) "
            "JOIN contents ON id = content WHERE owner = ? AND path > ? GROUP BY path ORDER BY path LIMIT ?",
            owner.uid,
            after,
            limit,
        )
        return [
            Described(unverified(wire, Manifest), decode(access, Access), root)
            for wire, access, root, _ in rows
        ]

    def check_writable(self, path: str, owner: Principal) -> None:
        parts, value = path.split("/"), self._database.value
        for above in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            if value("SELECT 1 FROM datasets WHERE path = ?", above):
                raise LidcError(f"{path} would lie inside the dataset {above}; choose another name")
        # '0' is the character after '/'.
        if value("SELECT 1 FROM datasets WHERE path > ?1 || '/' AND path < ?1 || '0'", path):
            raise LidcError(f"other datasets lie under {path}; choose another name")
        if value("SELECT owner FROM datasets WHERE path = ?", path) not in (None, owner.uid):
            raise LidcError(f"the name {path} belongs to another user; choose another")

    def record(self, path: str, owner: Principal, content: Content, require: str | None = None) -> Manifest:
        """Changed content makes a new version. A number is never used twice for a name, even after it was removed."""
        return self._record(Manifest.of(content.listing, path, 0, owner), content.id, require)

    def alias(self, path: str, owner: Principal, version: Version, require: str) -> None:
        self._record(replace(version.manifest, path=path, owner=owner), version.content, require)

    def _record(self, manifest: Manifest, content: int, require: str | None) -> Manifest:
        path, owner = manifest.path, manifest.owner
        self.check_writable(path, owner)
        execute, newest = self._database.execute, self.version(path)
        access = newest.access if newest else Access()
        with self._database.transaction():
            self.set_access(path, owner, access if require is None else replace(access, require=require))
            if newest and newest.manifest.digest == manifest.digest:
                manifest = replace(manifest, version=newest.manifest.version)
                self._contents.keep(newest.content, -1)
            else:
                number = (
                    self._database.value("SELECT max(version) FROM versions WHERE path = ?", path) or 0
                ) + 1
                manifest = replace(manifest, version=number)
            signed = sign_manifest(self._me, manifest)
            execute("REPLACE INTO versions VALUES (?, ?, ?, ?)", path, manifest.version, signed, content)
            self._contents.keep(content)
        return manifest

    def set_access(self, path: str, owner: Principal, access: Access) -> None:
        used_at = self._clock.stamp() if _is_of_jobs(path) and not access.pinned else None
        self._database.execute(
            "REPLACE INTO datasets VALUES (?, ?, ?, ?)", path, owner.uid, encode(access), used_at
        )

    def need(self, job: str, paths: Iterable[str]) -> None:
        """They stay until `release`. `jobs/ID` stands for whatever that job, or a job of that batch, leaves."""
        for path in paths:
            self._database.execute("INSERT OR IGNORE INTO needs VALUES (?, ?)", job, path)

    def hold(self, job: str, content: int) -> None:
        """Likewise a copy of another agent's data."""
        with self._database.transaction():
            if self._database.execute("INSERT OR IGNORE INTO holds VALUES (?, ?)", job, content).rowcount:
                self._contents.keep(content)

    def release(self, job: str) -> None:
        for (path,) in self._database.execute(
            "DELETE FROM needs WHERE job = ? RETURNING path", job
        ).fetchall():
            self._database.execute(
                "UPDATE datasets SET used_at = ? WHERE path = ? AND used_at IS NOT NULL",
                self._clock.stamp(),
                path,
            )
        held = self._database.execute("DELETE FROM holds WHERE job = ? RETURNING content", job)
        for (content,) in held.fetchall():
            self._contents.keep(content, -1)

    def remove(self, name: DataName, owner: Principal) -> list[int]:
        """Returns the contents to discard."""
        if self.owned(name, owner, "removed").access.pinned:
            raise LidcError(f"{name.short} is pinned; first run `lidc data unpin {name.short}`")
        if job := self._needed_by(name.path):
            raise LidcError(f"{name} is an input of job {job}, which has not ended")
        return self._remove(name.path)

    async def expire(self, after_s: float) -> None:
        old, before = "SELECT path FROM datasets WHERE used_at < ?", self._clock.now() - after_s
        for (path,) in self._database.execute(old, before).fetchall():
            if self._database.value(f"{old} AND path = ?", before, path) and not self._needed_by(path):
                await self._contents.discard(self._remove(path))

    def drop_results_using(self, blobs: Iterable[bytes], on_drop: Callable[[str], None]) -> list[str]:
        """Remove the results and logs that have one of these files, unless they are pinned. Returns their paths.

        Their files stay as an unused copy does, so that an admin can still save the sound ones.
        """
        execute, uses = self._database.execute, "SELECT content FROM blob_uses WHERE blob = ?"
        contents = {content for blob in blobs for (content,) in execute(uses, blob)}
        # Only a pinned dataset under jobs/ has no `used_at`.
        query = (
            "SELECT DISTINCT path FROM versions JOIN datasets USING (path) WHERE path GLOB ? "
            "AND used_at IS NOT NULL AND content IN (SELECT value FROM json_each(?))"
        )
        paths = [path for (path,) in execute(query, f"{JOBS}/*", str(sorted(contents)))]
        with self._database.transaction():
            for path in paths:
                self._remove(path)
                on_drop(path)
        return paths

    def _needed_by(self, path: str) -> str | None:
        needed_as = [path]
        if path.startswith(f"{JOBS}/"):
            maker = path.split("/")[1]
            needed_as += (f"{JOBS}/{name}" for name in (maker, *self.lineage.batches_of(maker)))
        jobs = (self._database.value("SELECT job FROM needs WHERE path = ?", name) for name in needed_as)
        return next(filter(None, jobs), None)

    def _remove(self, path: str) -> list[int]:
        execute = self._database.execute
        with self._database.transaction():
            rows = execute("DELETE FROM versions WHERE path = ? RETURNING version, content", path).fetchall()
            execute("DELETE FROM datasets WHERE path = ?", path)
            if not _is_of_jobs(path):
                execute("INSERT INTO versions VALUES (?, ?, x'', NULL)", path, max(row[0] for row in rows))
            contents = [content for _, content in rows if content]
            for content in contents:
                self._contents.keep(content, -1)
        return contents

    def _around(self, name: DataName) -> Version | None:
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
