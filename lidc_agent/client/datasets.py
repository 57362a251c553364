"""Moving files between the user's disk and the lake."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.lake.files import list_path, reader, write_verified
from lidc_agent.protocol import data
from lidc_agent.protocol.data import DataName, Listing, Manifest, path_problem
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keys import Untrusted
from lidc_agent.trust.signed import verify_manifest


async def put(session: Session, path: Path, name: DataName, listing: Listing | None = None) -> Manifest:
    """The agent fetches the bytes from us, unless that name already has them."""
    listing = listing or await asyncio.to_thread(list_path, path)
    agent = await session.agent()
    async with session.uploads:
        ticket = session.transfers.offer(
            agent.principal, listing.size_bytes, reader(listing, lambda e: path / e.path)
        )
        stored = await session.call(data.PUT, data.Put(str(name), listing, ticket))
        while stored.manifest is None:
            stored = await session.call(data.AWAIT_PUT, data.Upload(ticket.id))
    return stored.manifest


async def upload(session: Session, path: Path) -> Manifest:
    """Put a job's input under a name that follows from its content, so that it is sent only once."""
    base, user = Path(os.path.abspath(path)).name, session.me.principal
    if problem := path_problem(base):
        raise LidcError(f"cannot send {str(path)!r} under its name: {problem}")
    listing = await asyncio.to_thread(list_path, path)
    name = DataName(user.org.name, f"uploads/{user.name}/{listing.digest.hex()[:16]}/{base}")
    return await put(session, path, name, listing)


async def get(session: Session, name: DataName, target: Path, holder: Identity | None = None) -> list[Path]:
    """Write a file to `target`, or a folder's files into it. Nothing appears there until all is verified."""
    holder = holder or await session.agent()
    opened = await session.call_at(holder, data.OPEN, data.Named(str(name)))
    manifest, listing = verify_manifest(opened.manifest, holder), opened.listing
    if manifest.path != name.path or manifest.digest != listing.digest:
        raise Untrusted(f"what came for {name} is not what its manifest says")
    if not listing.folder and target.is_dir():
        target /= name.base
    try:
        beside = target if listing.folder else target.parent
        beside.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".lidc-", dir=beside))
        try:
            segments = session.transfers.fetch(holder.principal, opened.ticket)
            await write_verified(listing, segments, lambda entry: draft / "new" / entry.path)
            return await asyncio.to_thread(_move_in, listing, draft / "new", target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise LidcError(f"cannot write to {target}: {error.strerror}") from None


async def listed(session: Session) -> list[Manifest]:
    found: list[Manifest] = []
    while True:
        page = await session.call(data.LIST, data.After(found[-1].path if found else ""))
        found += page.manifests
        if not page.more:
            return found


def _move_in(listing: Listing, draft: Path, target: Path) -> list[Path]:
    for entry in listing.entries:
        (target / entry.path).parent.mkdir(parents=True, exist_ok=True)
        (draft / entry.path).replace(target / entry.path)
    return [target / entry.path for entry in listing.entries]
