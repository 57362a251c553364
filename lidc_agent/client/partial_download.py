"""Downloads a dataset onto the user's disk without destroying what is there.

The files arrive in a hidden folder beside their destination, where a later try can resume. Once all are verified and
synced, each is renamed into place. An existing file is replaced only if the caller's `ReplacePolicy` allows it.
"""

import asyncio
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Protocol, Self

from lidc_agent.errors import InTheWay, Unreachable
from lidc_agent.host.storage import Storage
from lidc_agent.lake import files
from lidc_agent.lake.partial import PartialCopy, find_missing
from lidc_agent.lake.steps import Steps, stepwise
from lidc_agent.protocol.data import OWN_PREFIX, Entry, Listing, Manifest

MAX_NAMED = 5
# By path, the checksums that a file may have if it is to be replaced.
Replaceable = Mapping[str, Collection[str]]


class ReplacePolicy(Protocol):
    """Decides which existing files a download may replace."""

    # Every file may be replaced.
    overwrite: bool

    async def replaceable(self, paths: Sequence[str]) -> Replaceable:
        """Return the checksums that the existing files at these paths may have, if they are to be replaced."""

    def refusal(self, target: Path, paths: Sequence[str]) -> InTheWay: ...

    def before_move(self, entries: Sequence[Entry], written: Collection[str]) -> Collection[str]:
        """Called before the `written` entries are renamed into place. The other entries already exist with the right
        content. Returns those of them that lidc wrote. Blocks.
        """

    def after_move(self) -> None: ...


class PartialDownload:
    """One download in its hidden folder. Use it as a context manager, which locks the folder and cleans it up."""

    def __init__(self, target: Path, content: Manifest | Listing, policy: ReplacePolicy) -> None:
        self._target = target
        self._policy = policy
        self._beside = target if content.folder else target.parent
        tag = sha256(content.digest + os.fsencode(target.name)).hexdigest()[:16]
        self._hidden = self._beside / f"{OWN_PREFIX}{tag}"
        # The inode, size and ctime of each file when we checked it, so that an edit during the transfer is noticed.
        self._checked: dict[str, object] = {}

    def __enter__(self) -> Self:
        self._beside.mkdir(parents=True, exist_ok=True)
        if not self._lock_hidden():  # It is someone else's, or another program is using it.
            self._hidden = Path(tempfile.mkdtemp(prefix=OWN_PREFIX, dir=self._beside))
            self._lock = os.open(self._hidden / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        broke_off = error is not None and (isinstance(error, Unreachable) or not isinstance(error, Exception))
        os.close(self._lock)
        if not (broke_off and (self._hidden / "new").exists()):
            shutil.rmtree(self._hidden, ignore_errors=True)

    async def find_missing(self, listing: Listing) -> PartialCopy:
        """Work out what is still to be downloaded. Fail now if it could not be moved into place."""
        copy = await stepwise(self._scan(listing))
        await self._check_replaceable(copy.entries)
        return copy

    async def finish(self, listing: Listing, copy: PartialCopy) -> list[Path]:
        await stepwise(_synced(copy))
        await self._check_replaceable(copy.entries)
        return await asyncio.to_thread(self._move_in, listing, copy)

    def _scan(self, listing: Listing) -> Steps[PartialCopy]:
        def is_needed(entry: Entry) -> Steps[bool]:
            if _is_reserved(entry.path):
                return False
            there = yield from files.good_bytes(
                entry, lambda e: files.open_file(self._place(e), os.O_NOFOLLOW)
            )
            return there != entry.size_bytes

        for folder in _folders(listing):
            if os.path.islink(path := files.joined(self._target, folder)):
                raise InTheWay(f"{path} is a link, and nothing is written through one; choose another folder")
            if os.path.isfile(path):
                raise InTheWay(f"{path} is a file, and a folder of that name is to come; move it away")
        new = self._hidden / "new"
        return (
            yield from find_missing(listing, lambda e: files.joined(new, e.path), is_needed, not new.exists())
        )

    async def _check_replaceable(self, entries: Sequence[Entry]) -> None:
        occupied = await asyncio.to_thread(self._occupied, entries)
        if not occupied or self._policy.overwrite:
            return
        known = await self._policy.replaceable([entry.path for entry in occupied])
        # Another fetch of the same results may have been first.
        allowed = {entry.path: {entry.checksum, *known.get(entry.path, ())} for entry in occupied}
        if foreign := await stepwise(not_among(self._target, allowed)):
            raise self._policy.refusal(self._target, foreign)

    def _occupied(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the entries whose destination holds a file that we have not checked, or that has changed since."""
        occupied = []
        for entry in entries:
            with suppress(FileNotFoundError):
                found = os.lstat(path := self._place(entry))
                if stat.S_ISDIR(found.st_mode):
                    raise InTheWay(f"{path} is a folder, and a file of that name is to come; move it away")
                stamp = found.st_ino, found.st_size, found.st_ctime_ns
                if self._checked.get(entry.path) != stamp:
                    self._checked[entry.path] = stamp
                    occupied.append(entry)
        return occupied

    def _move_in(self, listing: Listing, copy: PartialCopy) -> list[Path]:
        entries = [entry for entry in listing.entries if not _is_reserved(entry.path)]
        ours = self._policy.before_move(entries, {entry.path for entry in copy.entries})
        folders = [self._target / folder for folder in _folders(listing)]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        for entry in copy.entries:
            os.replace(copy.place(entry), self._place(entry))
        # An index that came out the same as before must not be left older than its new BAM.
        for entry in (entry for entry in entries if entry.path in ours):
            with suppress(PermissionError):
                files.set_time(self._place(entry), entry)
        for folder in (*folders, self._beside) if copy.entries else ():
            Storage().sync(folder)
        self._policy.after_move()
        empty = (path for path in listing.empty_folders if not _is_reserved(path))
        return [self._target / path for path in (*(entry.path for entry in entries), *empty)]

    def _place(self, entry: Entry) -> str:
        return files.joined(self._target, entry.path)

    def _lock_hidden(self) -> bool:
        with suppress(FileExistsError):
            self._hidden.mkdir(mode=0o700)
        found = self._hidden.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            return False
        self._lock = os.open(self._hidden / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            return False
        return True


def not_among(root: Path, allowed: Replaceable) -> Steps[list[str]]:
    """Return the paths whose files have none of their allowed checksums. Links and pipes are always returned."""
    foreign = []
    for path, checksums in allowed.items():
        try:
            listing = yield from files.list_file(
                partial(files.open_file, flags=os.O_NOFOLLOW), files.joined(root, path)
            )
        except (OSError, files.Changed):
            foreign.append(path)
        else:
            if listing.entries[0].checksum not in checksums:
                foreign.append(path)
    return foreign


def named(root: Path, paths: Sequence[str]) -> str:
    """List the first few paths, for a message."""
    more = f" and {len(paths) - MAX_NAMED:,} more" if len(paths) > MAX_NAMED else ""
    return ", ".join(files.joined(root, path) for path in paths[:MAX_NAMED]) + more


def _synced(copy: PartialCopy) -> Steps[None]:
    """Sync the files before the rename. Otherwise a power cut could leave an empty file under a result's name."""
    for entry in copy.entries:
        files.set_time(copy.place(entry), entry)
        Storage().sync(copy.place(entry))
        yield entry.size_bytes


def _is_reserved(path: str) -> bool:
    """A job must not be able to forge the record of which files lidc wrote."""
    return f"/{OWN_PREFIX}" in f"/{path.lower()}"


def _folders(listing: Listing) -> list[str]:
    """Return the listing's folders, parents first."""
    leaves = {entry.path.rpartition("/")[0] for entry in listing.entries}.union(listing.empty_folders) - {""}
    return sorted({folder for leaf in leaves for folder in _with_parents(leaf) if not _is_reserved(folder)})


def _with_parents(path: str) -> Iterable[str]:
    return (path[:at] for at, character in enumerate(f"{path}/") if character == "/")
