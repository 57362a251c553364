"""Moving files between the user's disk and the lake. A transfer that breaks off goes on from where it was."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from lidc_agent.client.display import Bar
from lidc_agent.client.landing import Landing
from lidc_agent.client.session import PATIENCE_S, Session
from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.clock import monotonic
from lidc_agent.lake import files
from lidc_agent.lake.drafts import Pull, blaming, fill, from_any, read_from
from lidc_agent.lake.permits import Right, right_of
from lidc_agent.lake.steps import stepwise
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import Call, Ticket
from lidc_agent.protocol.data import UPLOADS, DataName, Listing, Manifest, path_problem
from lidc_agent.protocol.identity import Chain
from lidc_agent.protocol.jobs import OfJob
from lidc_agent.protocol.lake import After, Awaited, Described, Located, Named, Opened, Pin, Put, Stored
from lidc_agent.protocol.recovery import SALVAGE
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.signed import verify_manifest

T = TypeVar("T")
Work = TypeVar("Work", Put, Pin)


async def read_listing(session: Session, path: Path) -> Listing:
    with session.display.bar(f"reading {path.name}") as bar:
        return await stepwise(files.list_path(path, sized=bar.size), bar.add)


async def put(
    session: Session, path: Path, name: DataName, listing: Listing | None = None, require: str | None = None
) -> Manifest:
    """The agent fetches from us what it does not yet have from this user."""
    name.check_fit_for(session.me.principal)
    agent = await session.agent()
    listing = listing or await read_listing(session, path)
    read = files.reader(listing, files.by_path(files.following(path)))

    async def attempt(bar: Bar) -> Manifest:
        ticket = session.transfers.offer(agent.principal, listing.size_bytes, read)
        request = Put(session.host.secret(16), str(name), Opened(listing, ticket), require=require)
        try:
            return await _stored(session, lake.PUT, request, bar, ticket)
        except Unreachable:
            if gone := await asyncio.to_thread(
                files.first_missing, listing, files.by_path(files.following(path))
            ):
                raise LidcError(f"{files.joined(path, gone.path)} changed while it was sent") from None
            raise

    async with session.uploads:
        return await _persist(session, f"sending {path.name}", attempt)


async def publish(session: Session, path: Path, name: DataName, require: str | None = None) -> Manifest:
    """The agent reads the files where they are, on its own disk."""
    request = Put(session.host.secret(16), str(name), None, os.path.abspath(path), require)
    return await _persist(session, f"reading {path.name}", partial(_stored, session, lake.PUT, request))


async def pin(session: Session, name: DataName, pinned: bool = True) -> Manifest:
    async def attempt(bar: Bar) -> Manifest:
        return await _stored(session, lake.PIN, Pin(session.host.secret(16), str(name), pinned), bar)

    return await _persist(session, f"copying {name.base}", attempt)


def upload_name(session: Session, path: Path, listing: Listing) -> DataName:
    """It follows from the content, so that a job's input is sent only once."""
    base, user = Path(os.path.abspath(path)).name, session.me.principal
    if problem := path_problem(base):
        raise LidcError(f"cannot send {str(path)!r} under its name: {problem}")
    return DataName(user.org.name, f"{UPLOADS}/{user.name}/{listing.digest.hex()[:16]}/{base}")


async def upload(session: Session, path: Path) -> Manifest:
    listing = await read_listing(session, path)
    return await put(session, path, upload_name(session, path, listing), listing)


async def locate(session: Session, name: DataName, agent: Identity | None = None) -> tuple[Right, Located]:
    located = await session.call_at(agent or await session.agent(), lake.OPEN, Named(str(name)))
    right = right_of(located.read.permit)
    if not name.covers(verify_manifest(right.permit.manifest, session.agent_with(located.keeper)).name):
        raise Untrusted(f"what came for {name} is not what its manifest says")
    return right, located


async def get(session: Session, name: DataName, target: Path, agent: Identity | None = None) -> list[Path]:
    """Write a file to `target`, or a folder's files into it. Nothing appears there until all is verified."""

    async def attempt(bar: Bar) -> list[Path]:
        nonlocal name
        right, located = await locate(session, name, agent)
        manifest = right.manifest
        name = manifest.name  # A newer version must not take its place halfway.
        bar.total = manifest.size_bytes
        path = target / name.base if not manifest.folder and target.is_dir() else target

        async def fetch(certs: Chain) -> list[Path]:
            holder = session.agent_with(certs)
            ask = partial(session.call_holder, holder, lake.USER_READ, located.read)
            listing, pull = await read_from(manifest, holder.principal, ask, session.transfers.fetch)
            with blaming(manifest, holder.principal):
                return await _land(landing, listing, pull, bar)

        with _landing(path, manifest) as landing:
            return await from_any(located.holders, fetch)

    return await _persist(session, f"fetching {target.name or name.base}", attempt)


async def salvage(session: Session, job_id: str, target: Path) -> list[Path]:
    """A job's outputs straight from its runner, while its home is out of touch."""

    async def attempt(bar: Bar) -> list[Path]:
        runner, opened = await session.ask_about(job_id, SALVAGE, OfJob(job_id))
        if not opened.listing.folder:
            raise Untrusted(f"{runner.principal} listed the outputs wrongly")
        bar.total = opened.listing.size_bytes
        with _landing(target, opened.listing) as landing:
            pull = partial(session.transfers.fetch, runner.principal, opened.ticket)
            return await _land(landing, opened.listing, pull, bar)

    return await _persist(session, f"fetching {target.name}", attempt)


@contextmanager
def _landing(path: Path, content: Manifest | Listing) -> Iterator[Landing]:
    try:
        with Landing(path, content) as landing:
            yield landing
    except OSError as error:
        raise LidcError(f"cannot write to {path}: {error.strerror}") from None


async def _land(landing: Landing, listing: Listing, pull: Pull, bar: Bar) -> list[Path]:
    draft = await stepwise(landing.survey(listing))
    bar.done = bar.total - draft.missing_bytes
    await fill(draft, pull, bar.add)
    return await asyncio.to_thread(landing.finish, listing, draft)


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
        stored = await session.call(lake.AWAIT_PUT, Awaited(request.id))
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
