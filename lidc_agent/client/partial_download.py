"""Brings a dataset onto the user's disk without destroying what is there.

It arrives in a hidden folder beside its place, which a later try takes up again. Once all of it is verified and synced,
each file is renamed into place. An existing file is replaced only if the caller's `Policy` knows its content.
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


class Policy(Protocol):
    """Which of the files in a folder lidc may change."""

    # Every file may be replaced.
    overwrite: bool

    async def replaceable(self, paths: Sequence[str]) -> Replaceable:
        """Asked about the paths at which a file with other content lies."""

    def refusal(self, target: Path, paths: Sequence[str]) -> InTheWay: ...

    def before_landing(self, entries: Sequence[Entry], written: Collection[str]) -> Collection[str]:
        """The entries that are not `written` are there already. Returns those of them that are lidc's. Blocks."""

    def after_landing(self) -> None: ...


class Landing:
    def __init__(self, target: Path, content: Manifest | Listing, policy: Policy) -> None:
        self._target = target
        self._policy = policy
        self._beside = target if content.folder else target.parent
        token = sha256(content.digest + os.fsencode(target.name)).hexdigest()[:16]
        self._draft = self._beside / f"{OWN_PREFIX}{token}"
        # How each file that was found replaceable looked then, so that an edit during the transfer is noticed.
        self._checked: dict[str, object] = {}

    def __enter__(self) -> Self:
        self._beside.mkdir(parents=True, exist_ok=True)
        if not self._take():  # It is someone else's, or another program is using it.
            self._draft = Path(tempfile.mkdtemp(prefix=OWN_PREFIX, dir=self._beside))
            self._lock = os.open(self._draft / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        broke_off = error is not None and (isinstance(error, Unreachable) or not isinstance(error, Exception))
        os.close(self._lock)
        if not (broke_off and (self._draft / "new").exists()):
            shutil.rmtree(self._draft, ignore_errors=True)

    async def find_missing(self, listing: Listing) -> PartialCopy:
        """Find what is still to come, and refuse now if it could not be put in place."""
        draft = await stepwise(self._survey(listing))
        await self._check_replaceable(draft.entries)
        return draft

    async def finish(self, listing: Listing, draft: PartialCopy) -> list[Path]:
        await stepwise(_synced(draft))
        await self._check_replaceable(draft.entries)
        return await asyncio.to_thread(self._move_in, listing, draft)

    def _survey(self, listing: Listing) -> Steps[PartialCopy]:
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
        new = self._draft / "new"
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
        """Those in whose place a file lies, unless it has been checked and has not changed since."""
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

    def _move_in(self, listing: Listing, draft: PartialCopy) -> list[Path]:
        entries = [entry for entry in listing.entries if not _is_reserved(entry.path)]
        ours = self._policy.before_landing(entries, {entry.path for entry in draft.entries})
        folders = [self._target / folder for folder in _folders(listing)]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        for entry in draft.entries:
            os.replace(draft.place(entry), self._place(entry))
        # An index that came out the same as before must not be left older than its new BAM.
        for entry in (entry for entry in entries if entry.path in ours):
            with suppress(PermissionError):
                files.set_time(self._place(entry), entry)
        for folder in (*folders, self._beside) if draft.entries else ():
            Storage().sync(folder)
        self._policy.after_landing()
        empty = (path for path in listing.empty_folders if not _is_reserved(path))
        return [self._target / path for path in (*(entry.path for entry in entries), *empty)]

    def _place(self, entry: Entry) -> str:
        return files.joined(self._target, entry.path)

    def _take(self) -> bool:
        with suppress(FileExistsError):
            self._draft.mkdir(mode=0o700)
        found = self._draft.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            return False
        self._lock = os.open(self._draft / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            return False
        return True


def not_among(root: Path, allowed: Replaceable) -> Steps[list[str]]:
    """The paths whose files have none of the checksums that are allowed for them. A link or a pipe has none."""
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
    """For a message."""
    more = f" and {len(paths) - MAX_NAMED:,} more" if len(paths) > MAX_NAMED else ""
    return ", ".join(files.joined(root, path) for path in paths[:MAX_NAMED]) + more


def _synced(draft: PartialCopy) -> Steps[None]:
    """Otherwise a power cut could leave an empty file under a result's name."""
    for entry in draft.entries:
        files.set_time(draft.place(entry), entry)
        Storage().sync(draft.place(entry))
        yield entry.size_bytes


def _is_reserved(path: str) -> bool:
    """A job must not be able to forge the record of which files lidc wrote."""
    return f"/{OWN_PREFIX}" in f"/{path.lower()}"


def _folders(listing: Listing) -> list[str]:
    """Each after the one that holds it."""
    leaves = {entry.path.rpartition("/")[0] for entry in listing.entries}.union(listing.empty_folders) - {""}
    return sorted({folder for leaf in leaves for folder in _with_parents(leaf) if not _is_reserved(folder)})


def _with_parents(path: str) -> Iterable[str]:
    return (path[:at] for at, character in enumerate(f"{path}/") if character == "/")
