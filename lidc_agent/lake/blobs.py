"""Stores each distinct file once under blobs/, named by its hashes. These calls block, so run them in a thread."""

import errno
import io
import os
import shutil
import threading
from collections.abc import Container, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, cast

from cachetools import LRUCache

from lidc_agent.errors import LidcError
from lidc_agent.host.formats import steps_after
from lidc_agent.host.storage import Storage
from lidc_agent.lake.files import Source, good_bytes, good_chunks, joined, open_file, set_time
from lidc_agent.lake.partial import PartialCopy, find_missing
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.data import CHUNK_BYTES, Entry, Listing
from lidc_agent.trust.keys import Untrusted

# The errors which mean that a file is lost. Others, such as too many open files, say nothing about it.
_LOST = (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.EIO)
# A file above this size is not hashed again while its inode, size and times are the same as at its last good check.
ALWAYS_HASHED_BYTES, REMEMBERED_FILES = 2**16, 32_768


class Damaged(Untrusted):
    """A stored file is no longer what its listing says."""


def blob_of(entry: Entry) -> bytes:
    return sha256(entry.chunks).digest()


def is_sound_blob(path: Path) -> bool:
    """Whether the file is there, and has the content that its name stands for."""
    chunks = sha256()
    try:
        with open_file(str(path)) as raw, io.BufferedReader(cast(io.FileIO, raw)) as file:
            while chunk := file.read(CHUNK_BYTES):
                chunks.update(sha256(chunk).digest())
    except OSError as error:
        if error.errno not in _LOST:
            raise
        return False
    return chunks.hexdigest() == path.name


def _make_folders(root: Path) -> None:
    for name in ("blobs", "incoming"):
        (root / name).mkdir(mode=0o700, exist_ok=True)


# A released step is never edited, and each is safe to take again after a crash.
MIGRATIONS = (_make_folders,)


def migrate(root: Path, storage: Storage) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    mark = root / "format"
    if not (found := mark.read_bytes().strip() if mark.exists() else b"0").isdigit():
        raise LidcError(f"{mark} should hold the number of the lake's format, and is damaged")
    for number, step in steps_after(int(found), MIGRATIONS, root):
        step(root)
        storage.write(mark, b"%d\n" % number)
    _make_folders(root)  # They may have been removed with the files in them.


class Blobs:
    def __init__(self, root: Path, storage: Storage) -> None:
        self._blobs = root / "blobs"
        self._incoming = root / "incoming"
        self._storage = storage
        self._linking = threading.Lock()
        self._sound: LRUCache[bytes, int] = LRUCache(REMEMBERED_FILES)
        self._remembering = threading.Lock()
        migrate(root, storage)

    def path(self, entry: Entry) -> str:
        return f"{self._blobs}/{blob_of(entry).hex()}"

    def open(self, entry: Entry) -> BinaryIO:
        return open_file(self.path(entry))

    def find_missing(self, content: int, listing: Listing, usable: Container[bytes]) -> Steps[PartialCopy]:
        """Find what must be fetched. Intact blobs among `usable` are skipped, and so are duplicates in the listing."""
        folder = f"{self._incoming}/{content}"
        seen = set()

        def is_needed(entry: Entry) -> Steps[bool]:
            if (blob := blob_of(entry)) in seen:
                return False
            seen.add(blob)
            return blob not in usable or (yield from good_bytes(entry, self.open)) != entry.size_bytes

        return find_missing(
            listing, lambda e: f"{folder}/{blob_of(e).hex()}", is_needed, not self.has_incoming(content)
        )

    def damaged(self, listing: Listing, afresh: bool) -> Steps[list[Entry]]:
        """The files that are gone or not as listed. Raises OSError if one cannot be judged."""
        found = []
        for entry in listing.entries:
            yield 0
            blob, stamp = blob_of(entry), self._stamp(entry)
            with self._remembering:
                if not afresh and stamp is not None and self._sound.get(blob) == stamp:
                    continue
                self._sound.pop(blob, None)
            if (yield from self._is_sound(entry)):
                self._remember(entry, stamp)
            else:
                found.append((entry, stamp))
        # A file may have been repaired while the others were read. A new link changes its stamp too, so read it again.
        damaged = []
        for entry, stamp in found:
            if self._stamp(entry) == stamp or not (yield from self._is_sound(entry)):
                damaged.append(entry)
        return damaged

    def _is_sound(self, entry: Entry) -> Steps[bool]:
        good_size = 0
        try:
            with self.open(entry) as file:
                for chunk in good_chunks(entry, file):
                    good_size += len(chunk)
                    yield len(chunk)
                return good_size == entry.size_bytes == os.fstat(file.fileno()).st_size
        except OSError as error:
            if error.errno not in _LOST:
                raise
            return False

    def _stamp(self, entry: Entry) -> int | None:
        """A value that changes with every write. It includes the ctime, which no program can set back."""
        try:
            found = os.stat(self.path(entry))
        except OSError:
            return None
        return hash((found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))

    def _remember(self, entry: Entry, stamp: int | None) -> None:
        if stamp is not None and entry.size_bytes > ALWAYS_HASHED_BYTES:
            with self._remembering:
                self._sound[blob_of(entry)] = stamp

    def has_incoming(self, content: int) -> bool:
        return os.path.exists(f"{self._incoming}/{content}")

    def adopt(self, content: int, incoming: PartialCopy) -> Steps[None]:
        """Sync the files of a finished transfer, and move them from incoming/ to blobs/."""
        for entry in incoming.entries:
            self._storage.sync(incoming.place(entry))
            yield entry.size_bytes
        for entry in incoming.entries:
            # Only the agent can enter the lake, but a job under another account may be given a link.
            os.chmod(path := incoming.place(entry), 0o444)
            os.replace(path, self.path(entry))
            self._remember(entry, self._stamp(entry))  # Each chunk was checked as it came.
            yield 0
        if incoming.entries:
            self._storage.sync(self._blobs)
        try:
            os.rmdir(f"{self._incoming}/{content}")
        except OSError:
            self.drop_incoming(content)

    def drop_incoming(self, content: int) -> None:
        shutil.rmtree(f"{self._incoming}/{content}", ignore_errors=True)

    def delete(self, blobs: Iterable[bytes]) -> Steps[None]:
        for blob in blobs:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._blobs}/{blob.hex()}")
            yield 0

    def stage(self, listing: Listing, source: Source, target: Path, link: bool, verify: bool) -> Steps[None]:
        """Put the files at `target`. With `link` they are hard links to the blobs, where the disk allows that."""
        os.makedirs(folder := str(target if listing.folder else target.parent), exist_ok=True)
        for inner in listing.empty_folders:
            os.makedirs(joined(target, inner), exist_ok=True)
            yield 0
        for entry in listing.entries:
            path, good = joined(target, entry.path), 0
            if folder != os.path.dirname(path):
                os.makedirs(folder := os.path.dirname(path), exist_ok=True)
            with suppress(FileNotFoundError):
                os.unlink(path)
            try:
                file = source(entry)
            except OSError as error:
                raise Damaged(f"{entry.path or 'the file'} cannot be read: {error.strerror}") from None
            with file:
                if link and not entry.executable and self._link(entry, file, path):
                    good = ((yield from good_bytes(entry, self.open)) or 0) if verify else entry.size_bytes
                else:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with open(os.open(path, flags, 0o777 if entry.executable else 0o666), "wb") as copy:
                        for chunk in good_chunks(entry, file, verify):
                            good += copy.write(chunk)
                            yield len(chunk)
                    set_time(path, entry)
            if good != entry.size_bytes:
                raise Damaged(
                    f"{entry.path or 'the file'} does not match its hash, so it has changed or is damaged"
                )

    def _link(self, entry: Entry, file: BinaryIO, path: str) -> bool:
        """Hard links share one modification time, so we can set it only while no other job has a link to the blob."""
        with self._linking, suppress(OSError):
            blob = os.fstat(file.fileno())
            on_time = entry.modified_ns is None or blob.st_mtime_ns // 10**9 == entry.modified_ns // 10**9
            if blob.st_size != entry.size_bytes or not (on_time or blob.st_nlink == 1):
                return False
            if blob.st_nlink == 1:
                set_time(self.path(entry), entry)
            os.link(self.path(entry), path)
            return True
        return False
