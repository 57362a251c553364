"""Measures the files that jobs have deleted but keep open. They fill a disk, and no folder lists them.

Scratch files are often of this kind: C's `tmpfile` and Python's `TemporaryFile` make them. Only the processes of
this machine are seen, and only on Linux.
"""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lidc_agent.backends.interface import Workspace


def bytes_held(workspaces: Iterable[Workspace]) -> Counter[Workspace]:
    """Blocks. A sandbox has its own paths for a job's folders, so we recognise them by their inodes."""
    owners: dict[tuple[int, int], Workspace] = {}
    for workspace in workspaces:
        for folder in (workspace.work, workspace.tmp):
            with suppress(OSError):
                owners[_inode(folder.stat())] = workspace
    held, counted = Counter[Workspace](), set()
    for path, found in _open_and_deleted():
        for parent in path.parents:
            with suppress(OSError):
                if (owner := owners.get(_inode(parent.stat()))) and _inode(found) not in counted:
                    counted.add(_inode(found))
                    held[owner] += found.st_blocks * 512
    return held


def _open_and_deleted() -> Iterator[tuple[Path, os.stat_result]]:
    """Each with its former path, by way of the root folder of the process that holds it."""
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            target = os.readlink(link)
            if target.endswith(" (deleted)") and (found := os.stat(link)).st_nlink == 0:
                yield Path(link).parent.parent / "root" / target.lstrip("/"), found


def _inode(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino
