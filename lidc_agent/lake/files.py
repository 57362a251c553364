"""Reads files: hashes them into a listing, verifies them against one, and serves them as one stream of bytes."""

import asyncio
import errno
import os
import stat
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.lake.selection import select
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.data import CHUNK_BYTES, MAX_FILES, Entry, Listing, path_problem
from lidc_agent.protocol.lake import WHOLE_FOLDER, Selection
from lidc_agent.rpc.transfers import Reader

# Opens a file by its path in a listing.
Opener = Callable[[str], BinaryIO]
Source = Callable[[Entry], BinaryIO]

_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class Changed(LidcError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} changed while it was read or sent; wait until nothing writes to it")
        self.path = path


def joined(root: Path | str, path: str) -> str:
    return f"{root}/{path}" if path else str(root)


def open_file(path: str, flags: int = 0, folder: int | None = None) -> BinaryIO:
    # Opening a pipe must not wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    return open(descriptor, "rb", buffering=0)


def following(root: Path) -> Opener:
    """For a user's own files. Links are followed: a user may send what they can read."""
    return lambda path: open_file(joined(root, path))


def beneath(root: Path | str) -> Opener:
    """For files that someone else can change. `root` is a real path, and no link is followed, in it or below it."""

    def opener(path: str) -> BinaryIO:
        whole = joined(root, path)
        *folders, name = whole.split("/")[1:]
        folder = os.open("/", _PASS_THROUGH)
        try:
            for part in folders:
                above, folder = folder, os.open(part, _PASS_THROUGH, dir_fd=folder)
                os.close(above)
            return open_file(name, os.O_NOFOLLOW, folder)
        except OSError as error:
            linked = error.errno in (errno.ELOOP, errno.ENOTDIR)
            cause = "it is a link, or is inside a linked folder" if linked else error.strerror
            raise OSError(error.errno, cause, whole) from None
        finally:
            os.close(folder)

    return opener


def by_path(opener: Opener) -> Source:
    return lambda entry: opener(entry.path)


def set_time(path: str | Path, entry: Entry) -> None:
    if entry.modified_ns is not None:
        os.utime(path, ns=(entry.modified_ns, entry.modified_ns), follow_symlinks=False)


def list_path(
    path: Path,
    selection: Selection = WHOLE_FOLDER,
    opener: Opener | None = None,
    sized: Callable[[int], None] | None = None,
) -> Steps[Listing]:
    """Hash a file or folder. `sized` is first told how much that is."""
    opener = opener or following(path)
    try:
        selected = select(path, selection) if path.is_dir() else None
        if sized:
            sized(
                sum(os.stat(joined(path, inner)).st_size for inner in (selected.files if selected else [""]))
            )
        if selected:
            return (yield from list_files(selected.files, opener, selected.empty_folders))
        return (yield from list_file(opener))
    except Changed as error:
        raise Changed(joined(path, error.path)) from None
    except OSError as error:
        raise LidcError(f"cannot read {error.filename or path}: {error.strerror}") from None


def list_file(opener: Opener, path: str = "") -> Steps[Listing]:
    return Listing(False, (replace((yield from _entry(path, opener)), path=""),))


def list_start(opener: Opener, most_bytes: int) -> Steps[Listing]:
    """List the first bytes of a file that may still be growing, such as a log."""
    with opener("") as file:
        size_bytes = min(os.fstat(file.fileno()).st_size, most_bytes)
        return Listing(False, (Entry("", size_bytes, (yield from _hash_chunks("", file, size_bytes))),))


def list_files(paths: Iterable[str], opener: Opener, empty_folders: Iterable[str] = ()) -> Steps[Listing]:
    entries, ordered, empty = [], sorted(set(paths)), sorted(set(empty_folders))
    if len(ordered) + len(empty) > MAX_FILES:
        raise LidcError(f"a dataset may hold {MAX_FILES:,} files; pack them into an archive")
    for path in (*ordered, *empty):
        if problem := path_problem(path):
            raise LidcError(f"cannot take the file {path!r}: {problem}")
    for path in ordered:
        entries.append((yield from _entry(path, opener)))
    return Listing(True, tuple(entries), tuple(empty))


def unchanged(root: Path) -> Source:
    """For a user's own files. Raises Changed for one that has been written or removed since it was listed."""

    def source(entry: Entry) -> BinaryIO:
        path = joined(root, entry.path)
        try:
            file = open_file(path)
        except OSError:
            raise Changed(path) from None
        found = os.fstat(file.fileno())
        if (found.st_size, _time_of(found)) != (entry.size_bytes, entry.modified_ns):
            file.close()
            raise Changed(path)
        return file

    return source


def check_unchanged(listing: Listing, root: Path) -> None:
    for file in map(unchanged(root), listing.entries):
        file.close()


def good_chunks(entry: Entry, file: BinaryIO, verify: bool = True) -> Iterator[bytes]:
    """The file's chunks, up to the first that is not as listed."""
    for offset in range(0, entry.size_bytes, CHUNK_BYTES):
        size = min(CHUNK_BYTES, entry.size_bytes - offset)
        chunk = os.pread(file.fileno(), size, offset)
        if len(chunk) < size or (verify and sha256(chunk).digest() != entry.digest_at(offset)):
            return
        yield chunk


def good_bytes(entry: Entry, source: Source) -> Steps[int | None]:
    """How much of the file, from its start, is as listed. None if it cannot be read, or is too long."""
    good = 0
    yield 0
    try:
        with source(entry) as file:
            if os.fstat(file.fileno()).st_size > entry.size_bytes:
                return None
            for chunk in good_chunks(entry, file):
                good += len(chunk)
                yield len(chunk)
    except OSError:
        return None
    return good


def first_missing(listing: Listing, source: Source) -> Entry | None:
    """The first file that is gone or too short. Only sizes are checked."""
    for entry in listing.entries:
        try:
            with source(entry) as file:
                if os.fstat(file.fileno()).st_size < entry.size_bytes:
                    return entry
        except OSError:
            return entry
    return None


def reader(listing: Listing, source: Source) -> Reader:
    """Read the listed files as one stream."""
    starts = array("q", accumulate((entry.size_bytes for entry in listing.entries), initial=0))

    def read(offset: int, size: int) -> bytes:
        parts, end = [], offset + size
        while offset < end:
            index = bisect_right(starts, offset) - 1
            wanted = min(end, starts[index + 1]) - offset
            with source(listing.entries[index]) as file:
                parts.append(os.pread(file.fileno(), wanted, offset - starts[index]).ljust(wanted, b"\0"))
            offset += wanted
        return b"".join(parts)

    return lambda offset, size: asyncio.to_thread(read, offset, size)


def _entry(path: str, opener: Opener) -> Steps[Entry]:
    with opener(path) as file:
        before = os.fstat(file.fileno())
        chunks = yield from _hash_chunks(path, file, before.st_size)
        after = os.fstat(file.fileno())
        # Files in /proc, and some on network disks, have more in them than their size says.
        has_more = bool(os.pread(file.fileno(), 1, before.st_size))
    if has_more or (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise Changed(path)
    return Entry(path, before.st_size, chunks, bool(before.st_mode & stat.S_IXUSR), _time_of(before))


def _hash_chunks(path: str, file: BinaryIO, size_bytes: int) -> Steps[bytes]:
    hashes = []
    for offset in range(0, size_bytes, CHUNK_BYTES):
        wanted = min(CHUNK_BYTES, size_bytes - offset)
        if len(chunk := os.pread(file.fileno(), wanted, offset)) < wanted:
            raise Changed(path)
        hashes.append(sha256(chunk).digest())
        yield wanted
    return b"".join(hashes)


def _time_of(found: os.stat_result) -> int:
    """A listing holds 64 bits, which reach the year 2262."""
    return max(-(2**63), min(found.st_mtime_ns, 2**63 - 1))
