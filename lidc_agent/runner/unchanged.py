"""Tells which of the inputs that were copied into a job's working folder are still as they were. These calls block."""

import os
from collections.abc import Mapping

import msgspec

from lidc_agent.backends.interface import Workspace
from lidc_agent.host.storage import Storage

# Outside the folders that the job can write to.
_RECORD = "staged"
_Mark = tuple[int, int, int]
_FOLDER: _Mark = 0, 0, 0


def record(workspace: Workspace, storage: Storage) -> None:
    """Call this before the launch. It is synced, since the outputs may be listed only after a power cut."""
    marks = {}
    for parent, folders, files in os.walk(workspace.work):
        inner = os.path.relpath(parent, workspace.work)
        for name in folders:
            marks[os.path.normpath(f"{inner}/{name}")] = _FOLDER
        for name in files:
            marks[os.path.normpath(f"{inner}/{name}")] = _mark(os.lstat(f"{parent}/{name}"))
    storage.write(workspace.root / _RECORD, msgspec.msgpack.encode(marks))


class Unchanged:
    """Empty for a job that had no inputs in its working folder."""

    def __init__(self, workspace: Workspace) -> None:
        path = workspace.root / _RECORD
        self._marks: Mapping[str, _Mark] = (
            msgspec.msgpack.decode(path.read_bytes(), type=dict[str, _Mark]) if path.exists() else {}
        )

    def has_file(self, path: str, found: os.stat_result) -> bool:
        return self._marks.get(path) == _mark(found)

    def has_folder(self, path: str) -> bool:
        return self._marks.get(path) == _FOLDER


def _mark(found: os.stat_result) -> _Mark:
    """A copy has the time of the user's file, so any write to it changes that."""
    return found.st_size, found.st_mtime_ns, found.st_ino
