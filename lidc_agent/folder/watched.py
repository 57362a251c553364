"""A folder of TOML files that take effect as they are saved. A broken edit leaves the last good one in force."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from lidc_agent.errors import LidcError

log = logging.getLogger(__name__)
T = TypeVar("T")


def toml_files(folder: Path) -> list[Path]:
    return sorted(folder / name for name in _stamps(folder))


class Watched(Generic[T]):
    """The parsed files of one folder, with the problem of each that could not be read."""

    def __init__(self, folder: Path, read: Callable[[Path], T]) -> None:
        self._folder = folder
        self._read = read
        self._stamps: dict[str, object] = {}
        # None for a file that has never been good.
        self.files: dict[Path, T | None] = {}
        self.problems: dict[Path, str] = {}

    def is_edited(self) -> bool:
        return _stamps(self._folder) != self._stamps

    def refresh(self, strict: bool = False) -> bool:
        """Read what has changed, and tell whether anything has. Blocks; readers meanwhile see the old state."""
        if (stamps := _stamps(self._folder)) == self._stamps:
            return False
        files = {path: self.files.get(path) for path in sorted(self._folder / name for name in stamps)}
        problems = {path: self.problems[path] for path in files if path in self.problems}
        for path in (path for path in files if stamps[path.name] != self._stamps.get(path.name)):
            try:
                files[path] = self._read(path)
                problems.pop(path, None)
            except LidcError as error:
                if strict:
                    raise
                meanwhile = (
                    "its last good version stays in force" if files[path] else "the file is not in force"
                )
                problems[path] = f"{str(error).rstrip('.')}; {meanwhile}"
                log.warning("%s", problems[path])
        self._stamps, self.files, self.problems = stamps, files, problems
        return True


def _stamps(folder: Path) -> dict[str, object]:
    """Return a stamp for each file that changes when it is edited. Editors' hidden copies are skipped."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        return {
            e.name: _stamp(e) for e in entries if e.name.lower().endswith(".toml") and e.name[0] not in ".#"
        }
    return {}


def _stamp(entry: os.DirEntry[str]) -> object:
    try:
        found = entry.stat()
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
