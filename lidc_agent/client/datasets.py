"""Moves files between the user's disk and the lake. An interrupted transfer resumes where it stopped."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lidc_agent.client.partial_download import PartialDownload, Replaceable, ReplacePolicy, named
from lidc_agent.client.progress import Bar
from lidc_agent.client.retry import retry_unreachable
from lidc_agent.client.session import PATIENCE_S, RETRY_PAUSE_S, Session
from lidc_agent.errors import InTheWay, LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import concurrently
from lidc_agent.lake import files
from lidc_agent.lake.access.permits import Right, right_of
from lidc_agent.lake.partial import Pull, blaming, fill, from_any, read_from
from lidc_agent.lake.steps import stepwise
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Call, Ticket
from lidc_agent.protocol.data import DataName, Entry, Listing, Manifest
from lidc_agent.protocol.identity import Chain
from lidc_agent.protocol.jobs import OfJob
from lidc_agent.protocol.lake import (
    WHOLE_FOLDER,
    After,
    Described,
    Located,
    Named,
    Opened,
    Pin,
    Put,
    PutId,
    Selection,
    Stored,
)
from lidc_agent.protocol.recovery import OPEN_OUTPUTS
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.signed import verify_manifest

T = TypeVar("T")
Work = TypeVar("Work", Put, Pin)
VERSIONS_COMPARED = 10
_AFTER_EVERY_PATH = "\U0010ffff"


async def read_listing(session: Session, path: Path, selection: Selection = WHOLE_FOLDER) -> Listing:
    with session.display.bar(f"reading {path.name}") as bar:
        listing = await stepwise(files.list_path(path, selection, sized=bar.size), bar.add)
    # A small file that is still being written may be hashed and sent between two of its writes.
    age_s = session.host.now() - max((entry.modified_ns or 0 for entry in listing.entries), default=0) / 1e9
    if abs(age_s) < session.settle_s:
        await asyncio.sleep(session.settle_s - max(age_s, 0))
        await asyncio.to_thread(files.check_unchanged, listing, path)
    return listing


async def put(
    session: Session, path: Path, name: DataName, listing: Listing | None = None, require: str | None = None
) -> Manifest:
    """Store a file or folder. The agent pulls from us only the parts that this user has not sent before."""
    name.check_fit_for(session.me.principal)
    agent = await session.agent()
    listing = listing or await read_listing(session, path)
    changed: asyncio.Future[files.Changed] = asyncio.get_running_loop().create_future()
    read_files = files.reader(listing, files.unchanged(path))

    async def read(offset: int, size: int) -> bytes:
        try:
            return await read_files(offset, size)
        except files.Changed as error:
            if not changed.done():
                changed.set_result(error)
            raise

    async def attempt(bar: Bar) -> Manifest:
        ticket = session.transfers.offer(agent.principal, listing.size_bytes, read)
        request = Put(session.host.secret(16), str(name), Opened(listing, ticket), require=require)
        return await _stored(session, lake.PUT, request, bar, ticket)

    # The agent would learn of a changed file only when its requests time out, and not which file it is.
    async with (
        session.uploads,
        concurrently([_resuming(session, f"sending {path.name}", attempt)]) as [sending],
    ):
        either: list[asyncio.Future[Any]] = [sending, changed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if changed.done():
            raise changed.result()
        return sending.result()


async def publish(
    session: Session,
    path: Path,
    name: DataName,
    require: str | None = None,
    selection: Selection = WHOLE_FOLDER,
) -> Manifest:
    """Add files that are on the agent's own disk to the lake, without copying them."""
    request = Put(session.host.secret(16), str(name), None, str(path.absolute()), require, selection)
    return await _resuming(session, f"reading {path.name}", partial(_stored, session, lake.PUT, request))


async def pin(session: Session, name: DataName, pinned: bool = True) -> Manifest:
    async def attempt(bar: Bar) -> Manifest:
        return await _stored(session, lake.PIN, Pin(session.host.secret(16), str(name), pinned), bar)

    return await _resuming(session, f"copying {name.base}", attempt)


async def locate(session: Session, name: DataName, agent: Identity | None = None) -> tuple[Right, Located]:
    located = await session.call_at(agent or await session.agent(), lake.OPEN, Named(str(name)))
    right = right_of(located.read.permit)
    if not name.covers(verify_manifest(right.permit.manifest, session.agent_with(located.origin)).name):
        raise Untrusted(f"what came for {name} is not what its manifest says")
    return right, located


class OtherVersions:
    """Lets `data get` replace a local file only if some version of the dataset has that file's content."""

    def __init__(self, session: Session, name: DataName, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self._session = session
        self._name = name

    async def replaceable(self, paths: Sequence[str]) -> Replaceable:
        known: dict[str, set[str]] = {path: set() for path in paths}
        newest, _ = await locate(self._session, replace(self._name, version=None))
        for version in range(newest.manifest.version, 0, -1)[:VERSIONS_COMPARED]:
            with suppress(LidcError):  # It may have been removed, or lack this part.
                for entry in (await listing_of(self._session, replace(self._name, version=version))).entries:
                    known.get(entry.path, set()).add(entry.checksum)
        return known

    def refusal(self, target: Path, paths: Sequence[str]) -> InTheWay:
        return InTheWay(
            f"{self._name.short} would replace {named(target, paths)}, which is in none of its recent versions, "
            "so nothing was written. Give another path, or --overwrite to replace what is there"
        )

    def before_move(self, entries: Sequence[Entry], written: Collection[str]) -> Collection[str]:
        return {entry.path for entry in entries if entry.path not in written}

    def after_move(self) -> None:
        pass


async def get(
    session: Session,
    name: DataName,
    target: Path,
    agent: Identity | None = None,
    policy: ReplacePolicy | None = None,
) -> list[Path]:
    """Write a file to `target`, or a folder's files into it. Nothing appears there until all is verified."""
    policy = policy or OtherVersions(session, name)

    async def attempt(bar: Bar) -> list[Path]:
        nonlocal name
        right, located = await locate(session, name, agent)
        manifest = right.manifest
        name = manifest.name  # A newer version must not take its place halfway.
        bar.total = manifest.size_bytes
        path = target / name.base if not manifest.folder and target.is_dir() else target

        async def fetch(certs: Chain) -> list[Path]:
            listing, pull = await _open(session, right, located, certs)
            with blaming(manifest, session.agent_with(certs).principal):
                return await _complete(download, listing, pull, bar)

        with _partial_download(path, manifest, policy) as download:
            return await from_any(located.holders, fetch)

    return await _resuming(session, f"fetching {target.name or name.base}", attempt)


async def get_from_runner(session: Session, job_id: str, target: Path, policy: ReplacePolicy) -> list[Path]:
    """Fetch a job's outputs from its runner, for when its home cannot be reached."""

    async def attempt(bar: Bar) -> list[Path]:
        runner, opened = await session.ask_about(job_id, OPEN_OUTPUTS, OfJob(job_id))
        if not opened.listing.folder:
            raise Untrusted(f"{runner.principal} listed the outputs wrongly")
        bar.total = opened.listing.size_bytes
        with _partial_download(target, opened.listing, policy) as download:
            pull = partial(session.transfers.fetch, runner.principal, opened.ticket)
            return await _complete(download, opened.listing, pull, bar)

    return await _resuming(session, f"fetching {target.name}", attempt)


async def _open(session: Session, right: Right, located: Located, certs: Chain) -> tuple[Listing, Pull]:
    holder = session.agent_with(certs)
    ask = partial(session.call_holder, holder, lake.USER_READ, located.read)
    return await read_from(right.manifest, holder.principal, ask, session.transfers.fetch)


@contextmanager
def _partial_download(
    path: Path, content: Manifest | Listing, policy: ReplacePolicy
) -> Iterator[PartialDownload]:
    try:
        with PartialDownload(path, content, policy) as download:
            yield download
    except OSError as error:
        raise LidcError(f"cannot write to {path}: {error.strerror}") from None


async def _complete(download: PartialDownload, listing: Listing, pull: Pull, bar: Bar) -> list[Path]:
    copy = await download.find_missing(listing)
    bar.done = bar.total - copy.missing_bytes
    await fill(copy, pull, bar.add)
    return await download.finish(listing, copy)


async def listing_of(session: Session, name: DataName, agent: Identity | None = None) -> Listing:
    right, located = await locate(session, name, agent)
    return (await from_any(located.holders, partial(_open, session, right, located)))[0]


async def listed(session: Session, prefix: str = "") -> list[Described]:
    """The user's datasets and pinned copies whose paths start so."""
    found: list[Described] = []
    after: str | None = prefix[:-1]
    while after is not None:
        page = await session.call(lake.LIST, After(after))
        found += (one for one in page.datasets if one.manifest.path.startswith(prefix))
        is_past = page.next and page.next[: len(prefix)] > prefix
        # Pinned copies come on the last page.
        after = _AFTER_EVERY_PATH if is_past else page.next or None
    return found


async def _stored(
    session: Session, call: Call[Work, Stored], request: Work, bar: Bar, ticket: Ticket | None = None
) -> Manifest:
    stored = await session.call(call, request)
    while stored.manifest is None:
        bar.done, bar.total = max(bar.done, stored.done_bytes), stored.total_bytes
        if ticket:
            session.transfers.keep(ticket)
        stored = await session.call(lake.AWAIT_PUT, PutId(request.id))
    return stored.manifest


async def _resuming(session: Session, label: str, attempt: Callable[[Bar], Awaitable[T]]) -> T:
    """Run a transfer with a progress bar. If it has made any progress, retry while the other end restarts."""
    with session.display.bar(label) as bar:
        most_done = 0
        progressed_at = monotonic()

        def should_retry(error: Unreachable) -> bool:
            nonlocal most_done, progressed_at
            if bar.done > most_done:
                most_done = bar.done
                progressed_at = monotonic()
                session.display.note(f"{error}; trying again")
            return most_done > 0 and monotonic() - progressed_at <= PATIENCE_S

        return await retry_unreachable(
            partial(attempt, bar), should_retry, RETRY_PAUSE_S, session.host.random
        )
