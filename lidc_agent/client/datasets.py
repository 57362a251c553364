"""Moving files between the user's disk and the lake. A transfer that breaks off goes on from where it was."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lidc_agent.client.partial_download import Landing, Policy, Replaceable, named
from lidc_agent.client.progress import Bar
from lidc_agent.client.session import PATIENCE_S, Session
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
    """The agent fetches from us what it does not yet have from this user."""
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
        concurrently([_persist(session, f"sending {path.name}", attempt)]) as [sending],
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
    """The agent reads the files where they are, on its own disk."""
    request = Put(session.host.secret(16), str(name), None, str(path.absolute()), require, selection)
    return await _persist(session, f"reading {path.name}", partial(_stored, session, lake.PUT, request))


async def pin(session: Session, name: DataName, pinned: bool = True) -> Manifest:
    async def attempt(bar: Bar) -> Manifest:
        return await _stored(session, lake.PIN, Pin(session.host.secret(16), str(name), pinned), bar)

    return await _persist(session, f"copying {name.base}", attempt)


async def locate(session: Session, name: DataName, agent: Identity | None = None) -> tuple[Right, Located]:
    located = await session.call_at(agent or await session.agent(), lake.OPEN, Named(str(name)))
    right = right_of(located.read.permit)
    if not name.covers(verify_manifest(right.permit.manifest, session.agent_with(located.origin)).name):
        raise Untrusted(f"what came for {name} is not what its manifest says")
    return right, located


class OtherVersions:
    """The landing policy of `data get`: a file may be replaced if another version of the dataset has its content."""

    def __init__(self, session: Session, name: DataName, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self._session = session
        self._name = name

    async def replaceable(self, paths: Sequence[str]) -> Replaceable:
        known: dict[str, set[str]] = {path: set() for path in paths}
        newest, _ = await locate(self._session, replace(self._name, version=None))
        for version in range(newest.manifest.version, 0, -1)[:VERSIONS_COMPARED]:
            with suppress(LidcError):  # It may have been removed, or lack this part.
                right, located = await locate(self._session, replace(self._name, version=version))
                listing, _ = await from_any(located.holders, partial(_open, self._session, right, located))
                for entry in listing.entries:
                    known.get(entry.path, set()).add(entry.checksum)
        return known

    def refusal(self, target: Path, paths: Sequence[str]) -> InTheWay:
        return InTheWay(
            f"{self._name.short} would replace {named(target, paths)}, which is in none of its recent versions, "
            "so nothing was written. Give another path, or --overwrite to replace what is there"
        )

    def before_landing(self, entries: Sequence[Entry], written: Collection[str]) -> Collection[str]:
        return {entry.path for entry in entries if entry.path not in written}

    def after_landing(self) -> None:
        pass


async def get(
    session: Session,
    name: DataName,
    target: Path,
    agent: Identity | None = None,
    policy: Policy | None = None,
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
                return await _land(landing, listing, pull, bar)

        with _landing(path, manifest, policy) as landing:
            return await from_any(located.holders, fetch)

    return await _persist(session, f"fetching {target.name or name.base}", attempt)


async def salvage(session: Session, job_id: str, target: Path, policy: Policy) -> list[Path]:
    """A job's outputs straight from its runner, while its home is out of touch."""

    async def attempt(bar: Bar) -> list[Path]:
        runner, opened = await session.ask_about(job_id, OPEN_OUTPUTS, OfJob(job_id))
        if not opened.listing.folder:
            raise Untrusted(f"{runner.principal} listed the outputs wrongly")
        bar.total = opened.listing.size_bytes
        with _landing(target, opened.listing, policy) as landing:
            pull = partial(session.transfers.fetch, runner.principal, opened.ticket)
            return await _land(landing, opened.listing, pull, bar)

    return await _persist(session, f"fetching {target.name}", attempt)


async def _open(session: Session, right: Right, located: Located, certs: Chain) -> tuple[Listing, Pull]:
    holder = session.agent_with(certs)
    ask = partial(session.call_holder, holder, lake.USER_READ, located.read)
    return await read_from(right.manifest, holder.principal, ask, session.transfers.fetch)


@contextmanager
def _landing(path: Path, content: Manifest | Listing, policy: Policy) -> Iterator[Landing]:
    try:
        with Landing(path, content, policy) as landing:
            yield landing
    except OSError as error:
        raise LidcError(f"cannot write to {path}: {error.strerror}") from None


async def _land(landing: Landing, listing: Listing, pull: Pull, bar: Bar) -> list[Path]:
    draft = await landing.find_missing(listing)
    bar.done = bar.total - draft.missing_bytes
    await fill(draft, pull, bar.add)
    return await landing.finish(listing, draft)


async def listed(session: Session) -> list[Described]:
    page = await session.call(lake.LIST, After())
    found = list(page.datasets)
    while page.next:
        page = await session.call(lake.LIST, After(page.next))
        found += page.datasets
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


async def _persist(session: Session, label: str, attempt: Callable[[Bar], Awaitable[T]]) -> T:
    """Once it has begun, a transfer outlasts a restart of the other end."""
    with session.display.bar(label) as bar:
        best, moved_at = 0, monotonic()
        while True:
            try:
                return await attempt(bar)
            except Unreachable as error:
                if bar.done > best:
                    best, moved_at = bar.done, monotonic()
                    session.display.note(f"{error}; trying again")
                if not best or monotonic() - moved_at > PATIENCE_S:
                    raise
            await asyncio.sleep(0.5)
