"""Where a dataset arrives on the user's disk: a hidden folder beside its place, which a later try takes up again."""

import fcntl
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Self

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.lake import files
from lidc_agent.lake.drafts import Draft, survey
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.data import Entry, Listing, Manifest


class Landing:
    def __init__(self, target: Path, content: Manifest | Listing) -> None:
        self._target = target
        self._beside = target if content.folder else target.parent
        self._draft = (
            self._beside / f".lidc-{sha256(content.digest + os.fsencode(target.name)).hexdigest()[:16]}"
        )

    def __enter__(self) -> Self:
        self._beside.mkdir(parents=True, exist_ok=True)
        if not self._take():  # It is someone else's, or another program is using it.
            self._draft = Path(tempfile.mkdtemp(prefix=".lidc-", dir=self._beside))
            self._lock = os.open(self._draft / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        broke_off = error is not None and (isinstance(error, Unreachable) or not isinstance(error, Exception))
        os.close(self._lock)
        if not (broke_off and (self._draft / "new").exists()):
            shutil.rmtree(self._draft, ignore_errors=True)

    def survey(self, listing: Listing) -> Steps[Draft]:
        """Files that are already in their places are left as they are."""

        def is_needed(entry: Entry) -> Steps[bool]:
            there = yield from files.good_bytes(
                entry, lambda e: files.open_file(files.joined(self._target, e.path), os.O_NOFOLLOW)
            )
            return there != entry.size_bytes

        for folder in {parent for entry in listing.entries for parent in _parents(entry.path)}:
            if os.path.islink(path := files.joined(self._target, folder)):
                raise LidcError(
                    f"{path} is a link, and nothing is written through one; choose another folder"
                )
        new = self._draft / "new"
        return (
            yield from survey(
                listing, lambda entry: files.joined(new, entry.path), is_needed, not new.exists()
            )
        )

    def finish(self, listing: Listing, draft: Draft) -> list[Path]:
        for entry in draft.entries:
            (path := self._target / entry.path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft.place(entry), path)
        return [self._target / entry.path for entry in listing.entries]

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


def _parents(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "/"]
