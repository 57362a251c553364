"""Filling an attempt's folder, reading what the program left in it, and clearing it away. All of it blocks."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.errors import LidcError
from lidc_agent.lake import files
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.data import MAX_FILES, Listing
from lidc_agent.protocol.placement import MAX_LOG_BYTES, MAX_OUTPUT_BYTES, REPORT, SHORT_LOG_BYTES, Ending
from lidc_agent.units import format_size


def create(workspace: Workspace) -> None:
    workspace.root.mkdir(mode=0o700, parents=True)
    for folder in (workspace.inputs, workspace.work, workspace.tmp):
        folder.mkdir()


def source(workspace: Workspace, part: Literal["outputs", "log"]) -> files.Source:
    return files.by_path(_opener(workspace, workspace.log if part == "log" else workspace.work))


def remove(workspace: Workspace) -> None:
    with suppress(OSError):
        shutil.rmtree(workspace.root)
    if not workspace.root.exists():
        return
    for parent, folders, _ in os.walk(workspace.root):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                with suppress(OSError):
                    folder.chmod(0o700)  # A program may have left it read-only.
    shutil.rmtree(workspace.root, ignore_errors=True)


def read_log(workspace: Workspace, offset: int, size: int) -> bytes:
    try:
        with open(os.open(workspace.log, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return os.pread(file.fileno(), size, offset)
    except OSError:
        return b""


def has_overlong_log(workspace: Workspace) -> bool:
    with suppress(OSError):
        return workspace.log.lstat().st_size > MAX_LOG_BYTES
    return False


def describe(workspace: Workspace, patterns: Iterable[str], ended: Exit) -> Steps[Ending]:
    """Hash the log and, after a success, the outputs. A success without its outputs is a failure."""
    log, text = None, b""
    with suppress(OSError, LidcError):
        if workspace.log.is_file() and workspace.log.stat().st_size:
            log = yield from files.list_start(_opener(workspace, workspace.log), MAX_LOG_BYTES)
            if log.size_bytes <= SHORT_LOG_BYTES:
                text = read_log(workspace, 0, log.size_bytes)
                text *= sha256(text).digest() == log.entries[0].chunks
    ending = Ending(ended.outcome, ended.reason[:4000], ended.exit_code, log=log, log_text=text)
    if ended.outcome != "succeeded":
        return ending
    try:
        return replace(ending, outputs=(yield from _list_outputs(workspace, patterns)))
    except (OSError, LidcError) as error:
        return replace(ending, outcome="failed", reason=f"the program succeeded, but {error}"[:4000])


def still_there(workspace: Workspace, ending: Ending) -> Ending:
    """The ending, less what has gone since it was described, as when a scratch disk is purged."""

    log = None if ending.log and files.first_missing(ending.log, source(workspace, "log")) else ending.log
    if not (ending.outputs and files.first_missing(ending.outputs, source(workspace, "outputs"))):
        return replace(ending, log=log)
    return Ending(
        "lost",
        "its outputs were removed from the cluster before they were collected",
        log=log,
        ran_s=ending.ran_s,
    )


def _opener(workspace: Workspace, inside: Path) -> files.Opener:
    return files.beneath(workspace.root.parent.resolve() / inside.relative_to(workspace.root.parent))


def _list_outputs(workspace: Workspace, patterns: Iterable[str]) -> Steps[Listing]:
    paths: set[str] = set()
    for path in _outputs(workspace, patterns):
        paths.add(path)
        if len(paths) > MAX_FILES:
            break
    if (size := sum((workspace.work / path).lstat().st_size for path in paths)) > MAX_OUTPUT_BYTES:
        raise LidcError(
            f"its outputs have {format_size(size)}, over the limit of {format_size(MAX_OUTPUT_BYTES)}"
        )
    listing = yield from files.list_files(paths, _opener(workspace, workspace.work))
    if len(encode(listing)) > REPORT.request_bytes - 2**20:
        raise LidcError("the names of its outputs are too long to list; pack them into an archive")
    return listing


def _outputs(workspace: Workspace, patterns: Iterable[str]) -> Iterator[str]:
    for pattern in patterns:
        real_work = workspace.root.resolve() / workspace.work.name
        found = list(workspace.work.glob(pattern))
        if not found and not set(pattern) & set("*?["):
            raise LidcError(f"it did not write the output {pattern}; see `lidc logs`")
        while found:
            path = found.pop()
            relative = path.relative_to(workspace.work)
            if path.is_symlink() or path.resolve() != real_work / relative:
                raise LidcError(f"the output {relative} is a link, and only real files are returned")
            if path.is_dir():
                found.extend(path.iterdir())
            else:
                yield relative.as_posix()
