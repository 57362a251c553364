"""Between files on a disk and a listing with its stream of bytes. Disk work is kept off the event loop."""

import asyncio
import os
import stat
from bisect import bisect_right
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from lidc_agent.channel.transfers import Reader
from lidc_agent.errors import LidcError
from lidc_agent.protocol.data import CHUNK_BYTES, MAX_FILES, Entry, Listing, path_problem
from lidc_agent.trust.keys import Untrusted


def list_path(path: Path) -> Listing:
    """Hash a user's file or folder. Links to files are followed: a user may send what they can read."""
    try:
        return list_files(path, _walk(path)) if path.is_dir() else Listing(False, (_entry(path, ""),))
    except OSError as error:
        raise LidcError(f"cannot read {error.filename or path}: {error.strerror}") from None


def list_files(root: Path, files: Iterable[Path]) -> Listing:
    entries: list[Entry] = []
    for file in sorted(set(files)):
        relative = file.relative_to(root).as_posix()
        if problem := path_problem(relative):
            raise LidcError(f"cannot take the file {relative!r}: {problem}")
        if len(entries) == MAX_FILES:
            raise LidcError(f"a dataset may hold {MAX_FILES:,} files; pack them into an archive")
        entries.append(_entry(file, relative))
    return Listing(True, tuple(entries))


def reader(listing: Listing, locate: Callable[[Entry], Path]) -> Reader:
    """Read the listed files as one stream."""
    starts = list(accumulate((entry.size_bytes for entry in listing.entries), initial=0))

    def read(offset: int, size: int) -> bytes:
        parts, end = [], offset + size
        while offset < end:
            index = bisect_right(starts, offset) - 1
            wanted = min(end, starts[index + 1]) - offset
            with _open_regular(locate(listing.entries[index])) as file:
                parts.append(os.pread(file.fileno(), wanted, offset - starts[index]).ljust(wanted, b"\0"))
            offset += wanted
        return b"".join(parts)

    return lambda offset, size: asyncio.to_thread(read, offset, size)


async def write_verified(
    listing: Listing, segments: AsyncGenerator[bytes, None], locate: Callable[[Entry], Path]
) -> None:
    """Write a stream out as the listed files. No chunk is written before its hash has been checked."""
    pending = bytearray()
    batch: list[tuple[Entry, int, bytes]] = []
    batch_bytes = 0
    async with aclosing(segments):
        for entry in listing.entries:
            for offset in range(0, entry.size_bytes or 1, CHUNK_BYTES):
                size = min(CHUNK_BYTES, entry.size_bytes - offset)
                while len(pending) < size:
                    if (segment := await anext(segments, None)) is None:
                        raise Untrusted("the data is shorter than its manifest says")
                    pending += segment
                batch.append((entry, offset, bytes(pending[:size])))
                del pending[:size]
                batch_bytes += size + 1024
                if batch_bytes >= CHUNK_BYTES:
                    await asyncio.to_thread(_write, batch, locate)
                    batch, batch_bytes = [], 0
    if batch:
        await asyncio.to_thread(_write, batch, locate)


def _write(batch: Sequence[tuple[Entry, int, bytes]], locate: Callable[[Entry], Path]) -> None:
    for entry, offset, chunk in batch:
        index = offset // CHUNK_BYTES * 32
        if chunk and sha256(chunk).digest() != entry.chunks[index : index + 32]:
            raise Untrusted(
                f"{entry.path or 'the file'} does not match its hash; it changed while it was sent"
            )
        path = locate(entry)
        if offset == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_NOFOLLOW | (os.O_APPEND if offset else os.O_CREAT | os.O_TRUNC)
        with open(os.open(path, flags, 0o777 if entry.executable else 0o666), "wb") as file:
            file.write(chunk)


def _walk(root: Path) -> Iterator[Path]:
    for path in root.iterdir():
        if path.is_dir() and path.is_symlink():
            raise LidcError(f"{path} is a link to a folder; send that folder by itself, or copy it in")
        yield from _walk(path) if path.is_dir() else (path,)


def _entry(path: Path, name: str) -> Entry:
    chunks, size = [], 0
    with _open_regular(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            chunks.append(sha256(chunk).digest())
            size += len(chunk)
        return Entry(name, size, b"".join(chunks), bool(os.fstat(file.fileno()).st_mode & stat.S_IXUSR))


def _open_regular(path: Path) -> BinaryIO:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe must not wait for a writer.
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise LidcError(f"{path} is not a regular file")
    return open(descriptor, "rb")
