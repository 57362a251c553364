"""Creates an attempt's folder, reads its results, and removes it. These calls block, so run them in a thread."""

import errno
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from lidc_agent.apps.user_command import EVERYTHING, MOUNTS
from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.errors import LidcError
from lidc_agent.host.storage import Storage
from lidc_agent.lake import files
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import Listing
from lidc_agent.protocol.placement import (
    MAX_NOTE_CHARS,
    MAX_OUTPUT_BYTES,
    REPORT,
    SMALL_OUTPUT_BYTES,
    Collectable,
    Ending,
)
from lidc_agent.protocol.request import JOB_ID
from lidc_agent.runner import log_files, outputs, partial_outputs, unchanged
from lidc_agent.units import format_size

_NAMES_IN_NOTE = 5
_DISCARDED = "discarded"
_LOG_BYTES_KEPT = 2**20


def create(workspace: Workspace) -> None:
    workspace.root.mkdir(mode=0o700, parents=True)
    for folder in (workspace.inputs, workspace.work, workspace.tmp):
        folder.mkdir()


def find_all(work_folder: Path) -> list[Workspace]:
    paths = sorted(work_folder.glob("*"))
    return [Workspace(path) for path in paths if re.fullmatch(rf"{JOB_ID}-\d+", path.name)]


def source(workspace: Workspace, part: Collectable) -> files.Source:
    if part == "outputs":
        return files.by_path(_output_opener(workspace))
    if part == "partial":
        return files.by_path(_opener(workspace, workspace.work))
    return lambda entry: log_files.open_log(workspace, part)


def remove(workspace: Workspace) -> None:
    _remove_tree(workspace.root)


def _remove_tree(root: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(root)
    if not root.exists():
        return
    with suppress(OSError):
        root.chmod(0o700)
    for parent, folders, _ in os.walk(root):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                with suppress(OSError):
                    folder.chmod(0o700)  # A program may have left it read-only.
    shutil.rmtree(root, ignore_errors=True)


def discard(workspace: Workspace) -> None:
    """Mark an attempt as stopped for its use of disk. A rename needs no room, and outlasts a restart of the agent."""
    with suppress(FileNotFoundError):
        workspace.work.rename(workspace.root / _DISCARDED)
        Storage().sync(workspace.root)


def is_discarded(workspace: Workspace) -> bool:
    return os.path.lexists(workspace.root / _DISCARDED)


def empty(workspace: Workspace, keep_work: bool = False) -> None:
    """Remove the files of an ended attempt whose outputs nobody wants. Keep its records and the start of its log."""
    others = workspace.root / _DISCARDED, workspace.tmp, workspace.inputs, workspace.root / MOUNTS
    for folder in others if keep_work else (workspace.work, *others):
        with suppress(OSError):
            if not folder.is_symlink():
                folder.chmod(0o700)
                for path in list(folder.iterdir()):
                    if path.is_dir() and not path.is_symlink():
                        _remove_tree(path)
                    else:
                        path.unlink()
    for name in log_files.ALL if is_discarded(workspace) else ():
        path = log_files.path_of(workspace, name)
        with suppress(OSError):
            if path.lstat().st_size > _LOG_BYTES_KEPT:
                with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
                    file.truncate(_LOG_BYTES_KEPT)


@dataclass
class DiskUse:
    size_bytes: int = 0
    # When each of its files was last written or made.
    written_at: list[float] = field(default_factory=list)


def disk_use(workspace: Workspace) -> DiskUse:
    """What the job wrote itself. Every file counts as at least a block, since a disk can also run out of inodes."""
    use = DiskUse()

    def below(*tops: Path) -> Iterable[str]:
        walks = chain.from_iterable(map(os.walk, tops))
        return (os.path.join(parent, name) for parent, folders, names in walks for name in (*folders, *names))

    def size_of(paths: Iterable[str], least_bytes: int = 4096) -> int:
        size_bytes = 0
        for path in paths:
            with suppress(OSError):
                found = os.lstat(path)
                size_bytes += max(found.st_blocks * 512, least_bytes)
                use.written_at.append(found.st_ctime)
        return size_bytes

    # What it prints is kept twice, which is not its doing.
    printed_bytes = max(size_of([str(workspace.log)]), size_of(below(workspace.streams), 1))
    use.size_bytes = printed_bytes + size_of(below(workspace.work, workspace.tmp, workspace.root / MOUNTS))
    return use


def describe(workspace: Workspace, patterns: Sequence[str], ended: Exit) -> Steps[Ending]:
    """Hash the log and, after a success, the outputs. A success without its outputs is a failure."""
    ending = Ending(ended.outcome, ended.reason[:4000], ended.exit_code, out_of_memory=ended.out_of_memory)
    ending = yield from log_files.describe(workspace, ended, ending)
    if ending.log and ended.outcome != "succeeded" and is_discarded(workspace):
        ending = replace(ending, streams_cut="the job was stopped for its use of disk")
    if ended.outcome != "succeeded":
        return ending
    try:
        if set(patterns) >= set(EVERYTHING):
            unchanged.bring_in_outside_writes(workspace)
        found = outputs.find(workspace, patterns)
        listing = yield from _list_outputs(workspace, found)
        note = _note(ended, found.left_out)
        return replace(ending, outputs=listing, note=note, output_bytes=_small_outputs(workspace, listing))
    except (OSError, LidcError) as error:
        return replace(ending, outcome="failed", reason=f"the program succeeded, but {error}"[:4000])


def describe_partial(
    workspace: Workspace, ended: Exit, ending: Ending, outputs: Sequence[str] | None
) -> Steps[Ending]:
    """Add what an attempt that failed or was cancelled has left in its working folder."""
    if is_discarded(workspace):
        return replace(ending, partial_note="its files were removed, because they filled the cluster's disk")
    ending = yield from partial_outputs.describe(
        workspace, _opener(workspace, workspace.work), ending, outputs
    )
    # After a restart, a success is described again. It must not then pass for one with fewer outputs.
    if ended.outcome != "succeeded":
        partial_outputs.remove_others(workspace, ending.partial)
    return ending


def still_there(workspace: Workspace, ending: Ending) -> Ending:
    """The ending without the files that have gone since it was described, as when a scratch disk is purged."""
    ending = log_files.still_there(workspace, ending)
    if ending.partial and files.first_missing(ending.partial, source(workspace, "partial")):
        ending = replace(ending, partial=None, partial_note="its files were removed from the cluster")
    if not (ending.outputs and files.first_missing(ending.outputs, source(workspace, "outputs"))):
        return ending
    reason = "its outputs were removed from the cluster before they were collected"
    return replace(
        ending, outcome="lost", reason=reason, exit_code=None, outputs=None, output_bytes=b"", cached=False
    )


def _opener(workspace: Workspace, inside: Path) -> files.Opener:
    return files.beneath(workspace.root.parent.resolve() / inside.relative_to(workspace.root.parent))


def _output_opener(workspace: Workspace) -> files.Opener:
    """Follows links within the working folder. The file is then opened by a path on which none is followed."""
    open_real = _opener(workspace, workspace.work)

    def opener(path: str) -> BinaryIO:
        with suppress(OSError):
            return open_real(path)
        try:
            real, _ = outputs.resolve(workspace, path.split("/"))
        except outputs.LeftOut as reason:
            raise OSError(errno.ENOENT, f"it is missing, or {reason}", path) from None
        return open_real("/".join(real))

    return opener


def _list_outputs(workspace: Workspace, found: outputs.Outputs) -> Steps[Listing]:
    if (size := sum(found.files.values())) > MAX_OUTPUT_BYTES:
        raise LidcError(
            f"its outputs have {format_size(size)}, over the limit of {format_size(MAX_OUTPUT_BYTES)}"
        )
    listing = yield from files.list_files(found.files, _output_opener(workspace), found.empty_folders)
    if len(encode(listing)) > REPORT.request_bytes - 2**20:
        raise LidcError("the names of its outputs are too long to list; pack them into an archive")
    return listing


def _small_outputs(workspace: Workspace, listing: Listing) -> bytes:
    parts = []
    for entry in listing.entries if listing.size_bytes <= SMALL_OUTPUT_BYTES else ():
        with source(workspace, "outputs")(entry) as file:
            parts.append(file.read(entry.size_bytes))
    return b"".join(parts)


def _note(ended: Exit, left_out: Mapping[str, str]) -> str:
    names = sorted(left_out)
    # repr() spells out control characters, and bytes that are not UTF-8.
    shown = [f"{repr(name)[1:-1][:100]} ({left_out[name]})" for name in names[:_NAMES_IN_NOTE]]
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    omissions = f"left out of the outputs: {', '.join(shown)}{more}" if shown else ""
    return "; ".join(filter(None, (ended.note, omissions)))[:MAX_NOTE_CHARS]
