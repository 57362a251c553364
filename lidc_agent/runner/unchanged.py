"""Tells which of the inputs that were copied into a job's working folder are still as they were. These calls block."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from lidc_agent.apps.user_command import MOUNTS
from lidc_agent.backends.interface import Workspace
from lidc_agent.host.storage import Storage

# Outside the folders that the job can write to.
_RECORD = "staged"
OUTSIDE = "lidc-outside"
_Mark = tuple[int, int, int]
_FOLDER: _Mark = 0, 0, 0


def record(workspace: Workspace, storage: Storage) -> None:
    """Call this before the launch. It is synced, since the outputs may be listed only after a power cut."""
    marks = _marks(workspace.work, ".")
    if outside := _marks(workspace.root / MOUNTS, OUTSIDE):
        marks |= outside | {OUTSIDE: _FOLDER}
    storage.write(workspace.root / _RECORD, msgspec.msgpack.encode(marks))


def bring_in_outside_writes(workspace: Workspace) -> None:
    """If the job wrote beside inputs from outside its working folder, move those folders into it, as OUTSIDE.

    They then come back with its other outputs. A move keeps the marks, so the unchanged inputs in them stay behind.
    """
    unchanged, mounts = Unchanged(workspace), workspace.root / MOUNTS
    if unchanged.has_folder(OUTSIDE) and any(
        mark != _FOLDER and mark != unchanged.marks.get(path)
        for path, mark in _marks(mounts, OUTSIDE).items()
    ):
        mounts.rename(workspace.work / OUTSIDE)


def _marks(folder: Path, shown_as: str) -> dict[str, _Mark]:
    marks = {}
    for parent, folders, files in os.walk(folder):
        inner = f"{shown_as}/{os.path.relpath(parent, folder)}"
        for name in folders:
            marks[os.path.normpath(f"{inner}/{name}")] = _FOLDER
        for name in files:
            marks[os.path.normpath(f"{inner}/{name}")] = _mark(os.lstat(f"{parent}/{name}"))
    return marks


class Unchanged:
    """Empty for a job that had no inputs in its working folder."""

    def __init__(self, workspace: Workspace) -> None:
        path = workspace.root / _RECORD
        self.marks: Mapping[str, _Mark] = (
            msgspec.msgpack.decode(path.read_bytes(), type=dict[str, _Mark]) if path.exists() else {}
        )

    def has_file(self, path: str, found: os.stat_result) -> bool:
        return self.marks.get(path) == _mark(found)

    def has_folder(self, path: str) -> bool:
        return self.marks.get(path) == _FOLDER


def _mark(found: os.stat_result) -> _Mark:
    """A copy has the time of the user's file, so any write to it changes that."""
    return found.st_size, found.st_mtime_ns, found.st_ino
