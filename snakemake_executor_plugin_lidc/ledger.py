"""Remembers which job made each local file, so that a later step reads it from the lake and needs no upload."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from snakemake_executor_plugin_lidc.model import OWN_FOLDER, ancestors, normal


@dataclass(frozen=True)
class Origin:
    # As job:ID/FILE.
    name: str
    fingerprint: str
    # The files that the same job made and did not declare.
    side_files: Sequence[str] = ()


class Ledger:
    """It keeps a small file for each path, so it outlasts the run. These calls block."""

    def __init__(self) -> None:
        self._folder = Path(OWN_FOLDER, "origins").absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._of_this_run: dict[str, Origin] = {}

    def add(self, path: str, name: str, side_files: Sequence[str] = ()) -> None:
        self._of_this_run[path] = Origin(name, fingerprint(path), side_files)

    def confirm(self, paths: Iterable[str]) -> None:
        """Store the origins of files that Snakemake has accepted. It has touched them, so they look changed."""
        for path in map(normal, paths):
            if origin := self._of_this_run.get(path):
                origin = self._of_this_run[path] = replace(origin, fingerprint=fingerprint(path))
                self._file_of(path).write_text(json.dumps(asdict(origin)))

    def origin_of(self, path: str) -> Origin | None:
        """None unless the file, or a folder that holds it, is as its job made it."""
        for whole in (path, *ancestors(path)):
            origin = self._of_this_run.get(whole) or self._stored(whole)
            if origin and origin.fingerprint == fingerprint(whole):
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
    paths = [path]
    for parent, folders, names in os.walk(path, followlinks=True):
        paths += (os.path.join(parent, name) for name in (*folders, *names))
    marks = []
    for one in sorted(paths):
        with suppress(OSError):
            found = os.stat(one)
            marks.append((one, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return hashlib.sha256(ascii(marks).encode()).hexdigest()[:32]
