"""Puts the local files that jobs name into the lake. A file that many jobs share is read once, and sent once."""

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path

from lidc_agent.client import datasets
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import for_each
from lidc_agent.lake import files
from lidc_agent.protocol.data import UPLOADS, DataName, Listing, path_problem
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import WHOLE_FOLDER, Selection

READ_AT_ONCE, SENT_AT_ONCE = 4, 8


def sent_name(path: Path) -> str:
    """The name that a job sees. A link keeps its own name, and `.` or `..` has that of the folder that it means."""
    return os.path.basename(os.path.realpath(path)) if path.name in ("", "..") else path.name


def upload_name(user: Principal, listing: Listing, base: str) -> DataName:
    """The name includes the content's digest, so uploading the same file again gives the same dataset."""
    return DataName(user.org.name, f"{UPLOADS}/{user.name}/{listing.digest.hex()[:16]}/{base}")


class Uploads:
    """Uploads the inputs of one command in two steps: `read` hashes and names them, and `send` transfers them."""

    def __init__(self, session: Session, selection: Selection = WHOLE_FOLDER) -> None:
        self._session = session
        self._selection = selection
        self._read: dict[Path, tuple[DataName, Listing]] = {}
        self._sending: dict[DataName, asyncio.Task[None]] = {}

    async def read(self, paths: Iterable[Path]) -> None:
        """Hash the files. Nothing is sent yet, so one that cannot be read or holds a secret costs nothing."""
        unread = [path for path in dict.fromkeys(paths) if path not in self._read]
        with self._session.display.bar("reading", len(unread)) as bar:

            async def read_one(path: Path) -> None:
                listing = await datasets.read_listing(self._session, path, self._selection)
                self._read[path] = self._name(path, listing), listing
                bar.count(bar.done + 1, f"{bar.done + 1:,} of {bar.total:,} inputs")

            await for_each(unread, read_one, READ_AT_ONCE)

    def name_of(self, path: Path) -> DataName:
        return self._read[path][0]

    async def send(self, paths: Iterable[Path]) -> None:
        """Upload files that `read` has hashed."""
        await for_each(paths, self._send_once, SENT_AT_ONCE)

    async def close(self) -> None:
        for task in self._sending.values():
            task.cancel()
        await asyncio.gather(*self._sending.values(), return_exceptions=True)

    def _name(self, path: Path, listing: Listing) -> DataName:
        if problem := path_problem(base := sent_name(path)):
            raise LidcError(f"cannot send {str(path)!r} under its name: {problem}")
        return upload_name(self._session.me.principal, listing, base)

    async def _send_once(self, path: Path) -> None:
        name = self.name_of(path)
        if name not in self._sending:
            self._sending[name] = asyncio.create_task(self._send(path))
        await asyncio.shield(self._sending[name])

    async def _send(self, path: Path) -> None:
        name, listing = self._read[path]
        await datasets.put(self._session, path, name, listing)
        # The agent reads nothing of a file that it already has, so the transfer alone may not show a change.
        await asyncio.to_thread(files.check_unchanged, listing, path)


async def upload(session: Session, path: Path) -> DataName:
    uploads = Uploads(session)
    try:
        await uploads.read([path])
        await uploads.send([path])
    finally:
        await uploads.close()
    return uploads.name_of(path)
