"""A folder of TOML files that take effect as they are saved. A broken edit leaves the last good one in force."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from lidc_agent.errors import LidcError

log = logging.getLogger(__name__)
T = TypeVar("T")


def toml_files(folder: Path) -> list[Path]:
    """Editors' hidden copies are passed over."""
    return sorted(path for path in folder.glob("*.[tT][oO][mM][lL]") if not path.name.startswith((".", "#")))


class Watched(Generic[T]):
    def __init__(self, folder: Path, read: Callable[[Path], T]) -> None:
        self._folder = folder
        self._read = read
        self._stamps: dict[Path, object] = {}
        # None for a file that has never been good.
        self.files: dict[Path, T | None] = {}
        self.problems: dict[Path, str] = {}

    def refresh(self, strict: bool = False) -> bool:
        """Read what has changed, and tell whether anything has. Blocks; readers meanwhile see the old state."""
        stamps = {path: _stamp(path) for path in toml_files(self._folder)}
        if stamps == self._stamps:
            return False
        files = {path: self.files.get(path) for path in stamps}
        problems = {path: self.problems[path] for path in stamps if path in self.problems}
        for path in (path for path in stamps if stamps[path] != self._stamps.get(path)):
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


def _stamp(path: Path) -> object:
    try:
        found = path.stat()
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
