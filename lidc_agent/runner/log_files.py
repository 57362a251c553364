"""Reads an attempt's log and its two streams. These calls block, so run them in a thread.

A pod can write to the folder of its streams, so only regular files are read, and no link is followed.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from lidc_agent.backends.interface import Exit, Workspace
from lidc_agent.errors import LidcError
from lidc_agent.lake import files
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.data import Listing
from lidc_agent.protocol.jobs import STREAMS, LogFile, Stream
from lidc_agent.protocol.placement import MAX_LOG_BYTES, SHORT_LOG_BYTES, Ending, LogBytes, StreamCopy
from lidc_agent.units import format_size

ALL: tuple[LogFile, ...] = ("log", *STREAMS)


def path_of(workspace: Workspace, name: LogFile) -> Path:
    return workspace.log if name == "log" else workspace.streams / name


def open_log(workspace: Workspace, name: LogFile) -> BinaryIO:
    return files.open_file(str(path_of(workspace, name)), os.O_NOFOLLOW)


def read_log(workspace: Workspace, offset: int, size: int, name: LogFile = "log") -> bytes:
    try:
        with open_log(workspace, name) as file:
            return os.pread(file.fileno(), size, offset)
    except OSError:
        return b""


def tail(workspace: Workspace, name: LogFile, offset: int, size: int) -> LogBytes:
    size = max(0, min(size, MAX_LOG_BYTES - offset))
    if name == "log" or not _is_merged(workspace):
        return LogBytes(read_log(workspace, offset, size, name))
    return LogBytes(read_log(workspace, offset, size) if name == "stderr" else b"", is_merged=True)


def served_bytes(workspace: Workspace, names: Iterable[LogFile]) -> int:
    """How much `tail` has to give of these files."""
    wanted = set(names)
    if wanted != {"log"} and _is_merged(workspace):
        wanted = {"log" for name in wanted if name != "stdout"}
    return sum(min(_size_of(workspace, name), MAX_LOG_BYTES) for name in wanted)


def has_overlong_log(workspace: Workspace) -> bool:
    return any(_size_of(workspace, name) > MAX_LOG_BYTES for name in ALL)


def describe(workspace: Workspace, ended: Exit, ending: Ending) -> Steps[Ending]:
    """Add the log and the streams to the ending."""
    log, text = None, b""
    with suppress(OSError, LidcError):
        log, text = yield from _listed(workspace, "log")
    ending = replace(ending, log=log, log_text=text)
    if _is_merged(workspace):
        return ending
    cut = "the cluster's disk could not be written to" if ended.is_log_cut else ""
    streams: dict[Stream, StreamCopy] = {}
    for name in STREAMS:
        try:
            listing, text = yield from _listed(workspace, name)
        except (OSError, LidcError):
            # An attempt that never started has no such files.
            cut = "its file at the cluster could not be read" if log else cut
            continue
        if listing == log and listing:
            streams[name] = StreamCopy()
        elif listing:
            streams[name] = StreamCopy(text) if text else StreamCopy(listing=listing)
    if has_overlong_log(workspace):
        cut = f"the log reached its limit of {format_size(MAX_LOG_BYTES)}"
    return replace(ending, streams=streams, streams_cut=cut)


def still_there(workspace: Workspace, ending: Ending) -> Ending:
    """The ending without the log files that have gone since it was described."""

    def has_gone(name: LogFile) -> bool:
        listing = ending.listing_of(name)
        return bool(listing and _size_of(workspace, name) < listing.size_bytes)

    if not any(map(has_gone, ALL)):
        return ending
    streams = {
        name: copy
        for name, copy in (ending.streams or {}).items()
        if copy.text or not has_gone(name if copy.listing else "log")
    }
    return replace(
        ending,
        log=None if has_gone("log") else ending.log,
        streams=streams if ending.streams is not None or has_gone("log") else None,
        streams_cut="its file was removed from the cluster before it was collected",
    )


def _listed(workspace: Workspace, name: LogFile) -> Steps[tuple[Listing | None, bytes]]:
    """The file's listing unless it is empty, and its text if it is short."""
    listing = yield from files.list_start(lambda _: open_log(workspace, name), MAX_LOG_BYTES)
    if not 0 < listing.size_bytes <= SHORT_LOG_BYTES:
        return listing if listing.size_bytes else None, b""
    text = read_log(workspace, 0, listing.size_bytes, name)
    return listing, text if sha256(text).digest() == listing.entries[0].chunks else b""


def _size_of(workspace: Workspace, name: LogFile) -> int:
    """Opens the file, because NFS may answer a `stat` from its cache."""
    try:
        with open_log(workspace, name) as file:
            return os.fstat(file.fileno()).st_size
    except OSError:
        return 0


def _is_merged(workspace: Workspace) -> bool:
    """The streams' files are made before the program starts, so the log is looked at first."""
    if not _size_of(workspace, "log"):
        return False
    try:
        names = os.listdir(workspace.streams)
    except OSError:
        return True
    return "merged" in names or not names
