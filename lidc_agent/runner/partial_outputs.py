"""Chooses which of the files that a failed or cancelled attempt left go home. These calls block.

They are for finding out what went wrong, as from a tool's own log. So small files near the top come first.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import NamedTuple

from msgspec.structs import replace

from lidc_agent.backends.interface import Workspace
from lidc_agent.errors import LidcError
from lidc_agent.lake import files
from lidc_agent.lake.steps import Steps
from lidc_agent.protocol.data import MAX_DEPTH, MAX_FILES, OWN_PREFIX, Entry, Listing, path_problem
from lidc_agent.protocol.placement import MAX_PARTIAL_BYTES, MAX_PARTIAL_FILES, Ending
from lidc_agent.runner import outputs
from lidc_agent.runner.unchanged import Unchanged
from lidc_agent.units import format_size

_NAMES_IN_NOTE = 5
# Such as tool.log, slurm-7.out, stderr.txt, log_2.txt and logs/align.
_LOG = re.compile(r"(^|[/._-])(logs?|std(out|err))($|[/._-])|\.(out|err)$", re.I)


class _File(NamedTuple):
    path: str
    found: os.stat_result
    # The open folder that holds it, until the walk goes on.
    folder: int


def describe(
    workspace: Workspace, opener: files.Opener, ending: Ending, patterns: Sequence[str] | None
) -> Steps[Ending]:
    """Add the files to the ending. Links and unchanged inputs are passed over.

    With `patterns`, only those outputs and the logs go. An admin's app may keep a licence or a database in its folder.
    """
    unchanged = Unchanged(workspace)
    sizes = {
        file.path: file.found.st_size
        for file in _walk(workspace)
        if not unchanged.has_file(file.path, file.found)
    }
    withheld = 0
    if patterns is not None:
        named = outputs.matches(workspace, patterns)
        shown = {path: size for path, size in sizes.items() if _LOG.search(path) or _is_among(path, named)}
        sizes, withheld = shown, len(sizes) - len(shown)
    entries: list[Entry] = []
    for path in sorted(_chosen(sizes)):
        with suppress(OSError, LidcError):
            entries += (yield from files.list_files([path], opener)).entries
    listing = Listing(True, tuple(entries)) if entries else None
    left_out = sizes.keys() - {entry.path for entry in entries}
    notes = (
        _note(sorted(left_out, key=lambda p: (-sizes[p], p))),
        withheld and f"files that are neither the app's outputs nor logs stay at the cluster: {withheld:,}",
    )
    return replace(ending, partial=listing, partial_note="; ".join(note for note in notes if note))


def _is_among(path: str, named: set[outputs.Parts]) -> bool:
    parts = tuple(path.split("/"))
    return any(parts[:depth] in named for depth in range(len(parts) + 1))


def remove_others(workspace: Workspace, kept: Listing | None) -> None:
    """The home may be slow to collect, and until then the rest would take up the disk."""
    paths = {entry.path for entry in kept.entries} if kept else set()
    for file in _walk(workspace):
        if file.path not in paths:
            with suppress(OSError):
                os.unlink(file.path.rpartition("/")[2], dir_fd=file.folder)


def _chosen(sizes: dict[str, int]) -> list[str]:
    def can_go(path: str) -> bool:
        is_reserved = any(part.startswith(OWN_PREFIX) for part in path.split("/"))
        return sizes[path] <= MAX_PARTIAL_BYTES and not (is_reserved or path_problem(path))

    nearest = sorted(filter(can_go, sizes), key=lambda path: (path.count("/"), sizes[path], path))
    smallest = sorted(nearest[:MAX_PARTIAL_FILES], key=sizes.__getitem__)
    totals = accumulate(map(sizes.__getitem__, smallest))
    return [path for path, total in zip(smallest, totals, strict=True) if total <= MAX_PARTIAL_BYTES]


def _note(left_out: list[str]) -> str:
    if not left_out:
        return ""
    # repr() spells out control characters, and bytes that are not UTF-8.
    shown = [repr(path)[1:-1][:100] for path in left_out[:_NAMES_IN_NOTE]]
    more = f" and {len(left_out) - len(shown):,} more" if len(left_out) > len(shown) else ""
    limits = f"{format_size(MAX_PARTIAL_BYTES)} in {MAX_PARTIAL_FILES:,} readable files"
    return f"not kept: {', '.join(shown)}{more}; the limit is {limits}"


def _walk(workspace: Workspace) -> Iterator[_File]:
    """The regular files in the working folder. It goes by open folders, so no link can lead it elsewhere."""
    visits_left = MAX_FILES

    def below(name: str, parent: int | None, prefix: str) -> Iterator[_File]:
        nonlocal visits_left
        with suppress(OSError):
            folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            try:
                with os.scandir(folder) as listing:
                    entries = {e.name: e.stat(follow_symlinks=False) for e in islice(listing, visits_left)}
                visits_left -= len(entries)
                for inner, found in entries.items():
                    if stat.S_ISREG(found.st_mode):
                        yield _File(prefix + inner, found, folder)
                    elif stat.S_ISDIR(found.st_mode) and prefix.count("/") < MAX_DEPTH:
                        yield from below(inner, folder, f"{prefix}{inner}/")
            finally:
                os.close(folder)

    return below(str(workspace.work), None, "")
