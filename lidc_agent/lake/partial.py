"""Writes the files of an upload or a download as they arrive.

Each chunk is written only after its hash has been checked, and what was written stays. So a transfer that broke off
can resume, from the same holder or from another.
"""

import asyncio
import inspect
import os
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TypeVar

from lidc_agent.errors import InTheWay, LidcError, NoRoom, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import finished
from lidc_agent.lake.files import good_bytes, open_file
from lidc_agent.lake.steps import Progress, Steps
from lidc_agent.protocol.calls import Ticket
from lidc_agent.protocol.data import CHUNK_BYTES, Entry, Listing, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Opened
from lidc_agent.rpc.pipeline import Span
from lidc_agent.rpc.transfers import IDLE_S
from lidc_agent.trust.keys import Untrusted

H = TypeVar("H")
T = TypeVar("T")
# A listing's files, end to end, form one stream of bytes. A Pull yields the given spans of that stream.
Pull = Callable[[Sequence[Span]], AsyncGenerator[bytes, None]]

BATCH_BYTES = 2 * 2**20
WRITEBACK_BYTES = 8 * 2**20


@dataclass
class PartialCopy:
    # Where an entry is written.
    place: Callable[[Entry], str]
    # All files to be written, those that are unfinished, and by path how many good bytes each of those has.
    entries: list[Entry] = field(default_factory=list)
    gaps: list[Entry] = field(default_factory=list)
    begun: dict[str, int] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)

    @property
    def missing_bytes(self) -> int:
        return sum(size for _, size in self.spans)


def find_missing(
    listing: Listing, place: Callable[[Entry], str], is_needed: Callable[[Entry], Steps[bool]], fresh: bool
) -> Steps[PartialCopy]:
    """Find what must still be fetched. Unless the copy is `fresh`, the bytes already on disk are verified first."""
    incoming, end = PartialCopy(place), 0
    for entry in listing.entries:
        end += entry.size_bytes
        if not (yield from is_needed(entry)):
            continue
        incoming.entries.append(entry)
        good = None if fresh else (yield from good_bytes(entry, lambda e: open_file(place(e), os.O_NOFOLLOW)))
        if good == entry.size_bytes:
            continue
        incoming.gaps.append(entry)
        if good:
            incoming.begun[entry.path] = good
        start = end - entry.size_bytes + (good or 0)
        if incoming.spans and sum(incoming.spans[-1]) == start:
            start = incoming.spans.pop()[0]
        incoming.spans.append((start, end - start))
    return incoming


async def fill(incoming: PartialCopy, pull: Pull, progress: Progress) -> None:
    """Fetch the missing bytes. A thread verifies and writes one batch while the next arrives."""
    loop = asyncio.get_running_loop()
    with closing(_writer(incoming)) as writer:

        def write(pieces: list[bytes]) -> None:
            if inspect.getgeneratorstate(writer) == inspect.GEN_CREATED:
                next(writer)
            for piece in pieces:
                writer.send(piece)

        batch: list[bytes] = []
        batch_bytes = 0
        left = incoming.missing_bytes
        # With nothing to come, there may still be empty files to make.
        writing = None if left else loop.run_in_executor(None, write, [])
        try:
            if left:
                async with aclosing(pull(incoming.spans)) as pieces:
                    async for piece in pieces:
                        batch.append(piece)
                        batch_bytes += len(piece)
                        left -= len(piece)
                        progress(len(piece))
                        if batch_bytes >= BATCH_BYTES or not left:
                            if writing:
                                await finished(writing)
                            writing = loop.run_in_executor(None, write, batch)
                            batch, batch_bytes = [], 0
        finally:
            if writing:
                await finished(writing)
        if left:
            raise Untrusted("the data is shorter than its manifest says")


async def read_from(
    manifest: Manifest,
    holder: Principal,
    ask: Callable[[], Awaitable[Opened]],
    fetch: Callable[[Principal, Ticket, Sequence[Span]], AsyncGenerator[bytes, None]],
) -> tuple[Listing, Pull]:
    opened, opened_at = await ask(), monotonic()
    if (opened.listing.digest, opened.listing.size_bytes) != (manifest.digest, manifest.size_bytes):
        raise Untrusted(f"the copy of {manifest.name.short} at {holder} does not match its manifest")

    async def pull(spans: Sequence[Span]) -> AsyncGenerator[bytes, None]:
        # Checking a large partial copy, or waiting for a turn, may have outlasted the ticket.
        ticket = opened.ticket if monotonic() - opened_at < IDLE_S / 2 else (await ask()).ticket
        async with aclosing(fetch(holder, ticket, spans)) as pieces:
            async for piece in pieces:
                yield piece

    return opened.listing, pull


@contextmanager
def blaming(manifest: Manifest, holder: Principal) -> Iterator[None]:
    try:
        yield
    except Untrusted as error:
        raise Untrusted(f"{manifest.name.short} from {holder}: {error}") from None


@asynccontextmanager
async def reporting_damage(report: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Tell the holder if a chunk fails its hash. A disk can corrupt a file silently, so only a reader may notice.

    `report` repeats the read with `suspect` set. An origin that then finds the damage refuses, and says what to do.
    """
    try:
        yield
    except Untrusted:
        try:
            await report()
        except Unreachable:
            pass
        except LidcError as refusal:
            raise Untrusted(str(refusal)) from None
        raise


async def from_any(holders: Iterable[H], attempt: Callable[[H], Awaitable[T]]) -> T:
    """Try each holder in turn. If all fail, the error is Unreachable if any of them may still come back."""
    errors: list[LidcError] = []
    for holder in holders:
        try:
            return await attempt(holder)
        except (NoRoom, InTheWay):
            raise
        except LidcError as error:
            errors.append(error)
    kind = Unreachable if not errors or any(isinstance(e, Unreachable) for e in errors) else LidcError
    raise kind("; ".join(str(error)[:500] for error in errors[:4]) or "no cluster that holds it is up")


def _writer(incoming: PartialCopy) -> Generator[None, bytes, None]:
    piece, folder = memoryview(b""), ""
    for entry in incoming.gaps:
        path, start = incoming.place(entry), incoming.begun.get(entry.path, 0)
        if folder != os.path.dirname(path):
            os.makedirs(folder := os.path.dirname(path), exist_ok=True)
        if not start and os.path.lexists(path):
            os.unlink(path)  # It may have been made read-only.
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(path, flags, 0o777 if entry.executable else 0o666), "wb") as file:
            file.seek(start)
            unflushed = start
            for offset in range(start, entry.size_bytes, CHUNK_BYTES):
                parts, digest, wanted = [], sha256(), min(CHUNK_BYTES, entry.size_bytes - offset)
                while wanted:
                    piece = piece or memoryview((yield))
                    part, piece = piece[:wanted], piece[wanted:]
                    digest.update(part)
                    parts.append(part)
                    wanted -= len(part)
                if digest.digest() != entry.digest_at(offset):
                    raise Untrusted(
                        f"{entry.path or 'the file'} does not match its hash, so it has changed or is damaged"
                    )
                file.writelines(parts)
                if offset - unflushed >= WRITEBACK_BYTES:
                    _start_writeback(file.fileno(), unflushed, offset - unflushed)
                    unflushed = offset
    yield


def _start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Let the disk work while more arrives, so that the sync at the end has little left to wait for.

    Python has no sync_file_range. On Linux this advice also starts writing dirty pages, and leaves them in the cache.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
