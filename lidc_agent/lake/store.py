"""This agent's lake: versioned datasets in the database, and their files once each under blobs/."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from msgspec import structs

from lidc_agent.errors import LidcError
from lidc_agent.host.storage import Database, Storage
from lidc_agent.lake.files import write_verified
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.data import DataName, Entry, Listing, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.signed import sign_manifest, unverified
from lidc_agent.units import format_size

# Left free for the database, so that a full lake refuses data and damages nothing.
HEADROOM_BYTES = 64 * 2**20
# Holds for the paths under ?1: '0' is the character after '/'.
_UNDER = "path > ?1 || '/' AND path < ?1 || '0'"


@dataclass(frozen=True)
class Dataset:
    """A stored dataset, or a file or folder inside one."""

    manifest: Manifest
    signed: bytes
    listing: Listing
    stored_path: str


class Store:
    def __init__(self, root: Path, database: Database, storage: Storage, me: Credential) -> None:
        self._blobs, self._incoming = root / "blobs", root / "incoming"
        self._database = database
        self._storage = storage
        self._me = me
        # Held while blobs are added or deleted, so that none is deleted as another dataset comes to use it.
        self._changing = asyncio.Lock()
        shutil.rmtree(self._incoming, ignore_errors=True)
        for folder in (root, self._blobs, self._incoming):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def locate(self, entry: Entry) -> Path:
        return self._blobs / _blob(entry)

    def find(self, name: DataName, reader: Principal) -> Dataset:
        """What is missing and what is someone else's get the same answer."""
        parts = name.path.split("/")
        for depth in range(len(parts), 0, -1) if name.org == self._me.principal.org.name else ():
            path, inner = "/".join(parts[:depth]), "/".join(parts[depth:])
            row = self._database.execute(
                "SELECT manifest, listing FROM datasets WHERE path = ? AND owner = ? "
                "AND version = coalesce(?, version) ORDER BY version DESC LIMIT 1",
                path,
                reader.uid,
                name.version,
            ).fetchone()
            if row:
                whole = Dataset(unverified(row[0], Manifest), row[0], decode(row[1], Listing), path)
                if found := self._part(whole, inner) if inner else whole:
                    return found
        raise LidcError(
            f"{name} is not in the lake of {self._me.principal}, or {reader} may not read it; "
            "`lidc data ls` lists yours"
        )

    def owned_by(self, owner: Principal, after: str, limit: int) -> list[Manifest]:
        rows = self._database.execute(
            "SELECT manifest, max(version) FROM datasets WHERE owner = ? AND path > ? "
            "GROUP BY path ORDER BY path LIMIT ?",
            owner.uid,
            after,
            limit,
        )
        return [unverified(wire, Manifest) for wire, _ in rows]

    def unchanged(self, path: str, owner: Principal, listing: Listing) -> Manifest | None:
        """Check that the owner may write here, and return the newest version if it has this content."""
        parts = path.split("/")
        for above in ("/".join(parts[:depth]) for depth in range(1, len(parts))):
            if self._database.value("SELECT 1 FROM datasets WHERE path = ?", above):
                raise LidcError(f"{path} would lie inside the dataset {above}; choose another name")
        if self._database.value(f"SELECT 1 FROM datasets WHERE {_UNDER}", path):
            raise LidcError(f"other datasets lie under {path}; choose another name")
        newest = self._newest(path)
        if newest and newest.owner != owner:
            raise LidcError(f"the name {path} belongs to another user; choose another")
        return newest if newest and newest.digest == listing.digest else None

    async def receive(
        self, path: str, owner: Principal, listing: Listing, segments: AsyncGenerator[bytes, None]
    ) -> Manifest:
        """Store a new version. The bytes always have to come: knowing their hashes proves nothing."""
        try:
            if listing.size_bytes + HEADROOM_BYTES > shutil.disk_usage(self._blobs).free:
                raise LidcError(
                    f"the lake of {self._me.principal} has no room for {format_size(listing.size_bytes)}"
                )
            draft = Path(tempfile.mkdtemp(dir=self._incoming))
            try:
                await write_verified(listing, segments, lambda entry: draft / _blob(entry))
                await asyncio.to_thread(self._sync_files, draft)
                async with self._changing:
                    if same := self.unchanged(path, owner, listing):
                        return same
                    await asyncio.to_thread(self._adopt, draft)
                    return self._record(path, owner, listing)
            finally:
                await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
        except OSError as error:
            raise LidcError(
                f"the lake of {self._me.principal} cannot store {path}: {error.strerror}"
            ) from None

    def pin(self, job: str, dataset: Dataset) -> None:
        self._database.execute("INSERT OR IGNORE INTO pins VALUES (?, ?)", job, dataset.stored_path)

    def unpin(self, job: str) -> None:
        self._database.execute("DELETE FROM pins WHERE job = ?", job)

    async def remove(self, name: DataName, owner: Principal) -> None:
        """Delete a dataset with all its versions."""
        async with self._changing:
            path = self.find(name, owner).stored_path
            if path != name.path or name.version is not None:
                raise LidcError(
                    f"only a whole dataset can be removed, with all its versions: {name.org}/{path}"
                )
            if job := self._database.value("SELECT job FROM pins WHERE path = ?", path):
                raise LidcError(f"{name} is an input of job {job}, which has not ended")
            with self._database.transaction():
                used = self._database.execute(
                    "DELETE FROM blob_uses WHERE path = ? RETURNING blob", path
                ).fetchall()
                self._database.execute("DELETE FROM datasets WHERE path = ?", path)
            unused = [
                blob
                for (blob,) in used
                if not self._database.value("SELECT 1 FROM blob_uses WHERE blob = ?", blob)
            ]
            await asyncio.to_thread(self._delete, unused)

    def _newest(self, path: str) -> Manifest | None:
        wire = self._database.value(
            "SELECT manifest FROM datasets WHERE path = ? ORDER BY version DESC LIMIT 1", path
        )
        return unverified(wire, Manifest) if wire else None

    def _record(self, path: str, owner: Principal, listing: Listing) -> Manifest:
        newest = self._newest(path)
        version = newest.version + 1 if newest else 1
        manifest = Manifest(path, version, owner, listing.folder, listing.size_bytes, listing.digest)
        with self._database.transaction():
            self._database.execute(
                "INSERT INTO datasets VALUES (?, ?, ?, ?, ?)",
                path,
                version,
                owner.uid,
                sign_manifest(self._me, manifest),
                encode(listing),
            )
            for entry in listing.entries:
                self._database.execute("INSERT OR IGNORE INTO blob_uses VALUES (?, ?)", _blob(entry), path)
        return manifest

    def _part(self, whole: Dataset, inner: str) -> Dataset | None:
        entries = tuple(
            structs.replace(entry, path=entry.path[len(inner) + 1 :])
            for entry in whole.listing.entries
            if entry.path == inner or entry.path.startswith(inner + "/")
        )
        if not entries:
            return None
        listing = Listing(entries[0].path != "", entries)
        manifest = structs.replace(
            whole.manifest,
            path=f"{whole.stored_path}/{inner}",
            folder=listing.folder,
            size_bytes=listing.size_bytes,
            digest=listing.digest,
        )
        return Dataset(manifest, sign_manifest(self._me, manifest), listing, whole.stored_path)

    def _sync_files(self, draft: Path) -> None:
        for file in draft.iterdir():
            self._storage.sync(file)

    def _adopt(self, draft: Path) -> None:
        for file in list(draft.iterdir()):
            file.chmod(0o400)
            file.replace(self._blobs / file.name)
        self._storage.sync(self._blobs)

    def _delete(self, blobs: list[str]) -> None:
        for blob in blobs:
            (self._blobs / blob).unlink(missing_ok=True)


def _blob(entry: Entry) -> str:
    return sha256(entry.chunks).hexdigest()
