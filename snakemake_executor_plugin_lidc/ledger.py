"""Remembers which job made each local file, so that a later step reads it from the lake and needs no upload."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from snakemake_executor_plugin_lidc.model import OWN_FOLDER, ancestors, normal


@dataclass(frozen=True)
class Origin:
    # As job:ID/FILE.
    name: str
    fingerprint: str
    # Its inode, and the last time that anything in it changed. With these, one file of a folder is checked alone.
    inode: int
    changed_ns: int
    # The files that the same job made and did not declare.
    side_files: Sequence[str] = ()


class Ledger:
    """It keeps a small file for each path, so it outlasts the run. These calls block."""

    def __init__(self) -> None:
        self._folder = Path(OWN_FOLDER, "origins").absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._of_this_run: dict[str, Origin] = {}

    def add(self, path: str, name: str, side_files: Sequence[str] = ()) -> None:
        self._of_this_run[path] = _origin(path, name, side_files)

    def confirm(self, paths: Iterable[str]) -> None:
        """Store the origins of files that Snakemake has accepted. It has touched them, so they look changed."""
        for path in map(normal, paths):
            if (origin := self._of_this_run.get(path)) and os.path.exists(path):
                origin = self._of_this_run[path] = _origin(path, origin.name, origin.side_files)
                self._file_of(path).write_text(json.dumps(asdict(origin)))

    def origin_of(self, path: str) -> Origin | None:
        """None unless the file, or a folder that holds it, is as its job made it."""
        for whole in (path, *ancestors(path)):
            origin = self._of_this_run.get(whole) or self._stored(whole)
            if origin and _is_unchanged(path, whole, origin):
                return replace(origin, name=origin.name + path.removeprefix(whole))
        return None

    def is_of_this_run(self, path: str) -> bool:
        return any(whole in self._of_this_run for whole in (path, *ancestors(path)))

    def _stored(self, path: str) -> Origin | None:
        with suppress(OSError, ValueError, TypeError):
            return Origin(**json.loads(self._file_of(path).read_text()))
        return None

    def _file_of(self, path: str) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def fingerprint(path: str) -> str:
    """It changes whenever a file does, or anything in a folder."""
    marks = [(one, found.st_ino, found.st_size, found.st_ctime_ns) for one, found in _stats(path)]
    return hashlib.sha256(ascii(marks).encode()).hexdigest()[:32]


def size_of(path: str) -> int:
    return sum(found.st_size for _, found in _stats(path))


def _origin(path: str, name: str, side_files: Sequence[str]) -> Origin:
    changed_ns = max(found.st_ctime_ns for _, found in _stats(path))
    return Origin(name, fingerprint(path), os.stat(path).st_ino, changed_ns, side_files)


def _is_unchanged(path: str, whole: str, origin: Origin) -> bool:
    """`path` is `whole` or is in it."""
    if path == whole:
        return fingerprint(path) == origin.fingerprint
    try:
        folders = [os.stat(one) for one in ancestors(path) if len(one) >= len(whole)]
        stats = [os.stat(path), *folders, *(found for _, found in _stats(path))]
    except OSError:
        return False
    return folders[-1].st_ino == origin.inode and all(one.st_ctime_ns <= origin.changed_ns for one in stats)


def _stats(path: str) -> Iterator[tuple[str, os.stat_result]]:
    paths = [path]
    for parent, folders, names in os.walk(path, followlinks=True):
        paths += (os.path.join(parent, name) for name in (*folders, *names))
    for one in sorted(paths):
        with suppress(OSError):
            yield one, os.stat(one)
