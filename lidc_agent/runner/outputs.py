"""Finds the outputs in a job's working folder. These calls block, so run them in a thread.

Patterns match as in bash with `globstar`. Links are followed only within the working folder. The job may
have seen that folder under another path, and may have pointed a link at the agent's keys, so links are
resolved here one part at a time and never by the kernel.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.interface import Workspace
from lidc_agent.errors import LidcError
from lidc_agent.protocol.data import MAX_DEPTH, MAX_FILES, path_problem
from lidc_agent.runner import globbing
from lidc_agent.runner.unchanged import Unchanged

# A path below the working folder.
Parts = tuple[str, ...]
# As many as Linux follows.
_MAX_LINKS = 40
# Links to folders can make a small tree look endless.
_MAX_VISITS = 10 * MAX_FILES


class LeftOut(Exception):
    """Says why a path cannot be an output."""


@dataclass
class Outputs:
    # Sizes in bytes, by path.
    files: dict[str, int] = field(default_factory=dict)
    empty_folders: set[str] = field(default_factory=set)
    # Reasons, by path.
    left_out: dict[str, str] = field(default_factory=dict)


def find(workspace: Workspace, patterns: Iterable[str]) -> Outputs:
    """A pattern with no wildcard must match. A folder comes with all that it holds.

    An input that was copied into the working folder, and has not changed, comes only if a pattern is its name.
    For a job with steps it comes like any other file.
    """
    search = _Search(workspace)
    named: list[Parts] = []
    for written in patterns:
        # As in a shell, a name that only looks like a pattern still stands for itself.
        alternatives = globbing.expand_braces(written)
        is_name = search.exists(written) and not any(map(search.has_match, alternatives))
        for pattern in [re.sub(r"[*?[\\]", r"\\\g<0>", written)] if is_name else alternatives:
            matched = set(search.match(pattern))
            if not globbing.has_wildcard(pattern):
                if not matched:
                    raise LidcError(f"it did not write the output {pattern}; see `lidc logs`")
                named += matched
            for path in matched:
                search.collect(path, is_named=not globbing.has_wildcard(pattern))
    found = search.found
    for name in ("/".join(path) for path in named):
        if name in found.left_out and not found.files:
            raise LidcError(f"the output {name} is {found.left_out[name]}; write or copy a file there")
    for name in sorted((*found.files, *found.empty_folders)):
        if problem := path_problem(name):
            # As bytes, a Latin-1 letter shows as \xe9, which a shell's $'...' understands.
            shown = repr(os.fsencode(name))[1:]
            raise LidcError(
                f"the name of its output {shown[:1200]} cannot be used: {problem}; "
                "have the job rename that file, or pack it into an archive with tar"
            )
    return found


def matches(workspace: Workspace, patterns: Iterable[str]) -> set[Parts]:
    """The files and folders that these patterns name so far. A pattern that cannot be matched gives none."""
    search, found = _Search(workspace), set[Parts]()
    for pattern in patterns:
        with suppress(LidcError, OSError):
            found.update(path for one in globbing.expand_braces(pattern) for path in search.match(one))
    return found


def resolve(workspace: Workspace, path: Iterable[str], start: Parts = ()) -> tuple[Parts, os.stat_result]:
    """Follow `path` from the real folder `start`, to a path with no link in it. Raises LeftOut."""
    # `reached` begins at the workspace, since a link may go up and come back by way of ../work.
    reached, ahead, links = [workspace.work.name, *start], list(path)[::-1], 0
    while ahead:
        part = ahead.pop()
        if part == ".." and reached:
            reached.pop()
            continue
        if not reached and part != workspace.work.name:
            raise LeftOut(_outside(workspace, part))
        reached.append(part)
        whole = os.path.join(workspace.root, *reached)
        if not stat.S_ISLNK(_lstat(whole).st_mode):
            continue
        if (links := links + 1) > _MAX_LINKS:
            raise LeftOut("a link in a loop")
        target = PurePosixPath(os.readlink(whole))
        reached.pop()
        if target.is_absolute():
            reached, target = [], _from_workspace(workspace, target)
        ahead += reversed(target.parts)
    if not reached:
        raise LeftOut(_outside(workspace))
    return tuple(reached[1:]), _lstat(os.path.join(workspace.root, *reached))


def _from_workspace(workspace: Workspace, target: PurePosixPath) -> PurePosixPath:
    if workspace.mirror_mark.exists():
        return PurePosixPath(workspace.work.name, *target.parts[1:])
    for root in (workspace.root.absolute(), workspace.root.resolve(), INSIDE.root):
        if target.is_relative_to(root):
            return target.relative_to(root)
    raise LeftOut(_outside(workspace))


def _outside(workspace: Workspace, folder: str = "") -> str:
    return "a link to an input" if folder == workspace.inputs.name else "a link out of the working folder"


def _lstat(path: str) -> os.stat_result:
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise LeftOut("a broken link") from None
        raise


class _Search:
    """A `path` is the name under which the user gets a file. A `real` path is where it is, with links resolved."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._visits = 0
        self._unchanged = Unchanged(workspace)
        self._takes_inputs = workspace.mirror_mark.exists()
        self._named: Parts = ()
        self.found = Outputs()

    def exists(self, name: str) -> bool:
        try:
            resolve(self._workspace, name.split("/"))
        except LeftOut:
            return False
        return True

    def has_match(self, pattern: str) -> bool:
        return next(self.match(pattern), None) is not None

    def match(self, pattern: str) -> Iterator[Parts]:
        # Braces can leave an empty part, or make a path that the app's file could not have named.
        parts = tuple(part for part in pattern.split("/") if part not in ("", "."))
        return self._match(parts, (), ()) if parts else iter(())

    def collect(self, path: Parts, is_named: bool = False) -> None:
        self._named = path if is_named else ()
        try:
            real_parent, _ = resolve(self._workspace, path[:-1])
        except LeftOut as reason:
            self.found.left_out["/".join(path)] = str(reason)
        else:
            self._collect(path, (real_parent,))

    def _match(self, pattern: Parts, path: Parts, real: Parts) -> Iterator[Parts]:
        if not pattern:
            yield path
            return
        first, rest = pattern[0], pattern[1:]
        if first == "**":
            # `out/**` takes `out` itself. A bare `**` does not take the working folder, and so is `*`.
            yield from self._match(rest if rest or path else ("*",), path, real)
            for entry in self._entries(real, path) if rest else ():
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    yield from self._match(pattern, (*path, entry.name), (*real, entry.name))
            return
        for name in self._names(first, real, path):
            if not rest:
                yield (*path, name)
                continue
            try:
                inner, found = resolve(self._workspace, [name], real)
            except LeftOut:
                # Nothing behind the link can be looked at. If it was asked for by name, the user is told.
                if not any(map(globbing.has_wildcard, pattern)):
                    yield (*path, name, *map(globbing.unescape, rest))
                elif not globbing.has_wildcard(first):
                    yield (*path, name)
            else:
                if stat.S_ISDIR(found.st_mode):
                    yield from self._match(rest, (*path, name), inner)

    def _names(self, pattern: str, real: Parts, path: Parts) -> list[str]:
        if globbing.has_wildcard(pattern):
            matches = globbing.name_matcher(pattern)
            return [entry.name for entry in self._entries(real, path) if matches(entry.name)]
        name = globbing.unescape(pattern)
        exists = name != ".." and os.path.lexists(os.path.join(self._workspace.work, *real, name))
        return [name] if exists else []

    def _collect(self, path: Parts, folders: tuple[Parts, ...]) -> None:
        """`folders` are the real ones that we have come through, and the last of them holds `path`."""
        name = "/".join(path)
        try:
            real, found = resolve(self._workspace, path[-1:], folders[-1])
        except LeftOut as reason:
            self.found.left_out[name] = str(reason)
            return
        if self._unchanged.has_file(name, found) and path != self._named and not self._takes_inputs:
            return
        if stat.S_ISREG(found.st_mode):
            self.found.files[name] = found.st_size
            if len(self.found.files) > MAX_FILES:
                raise LidcError(f"it has more than {MAX_FILES:,} outputs; pack them into an archive")
        elif not stat.S_ISDIR(found.st_mode):
            self.found.left_out[name] = "not a regular file"
        elif any(folder[: len(real)] == real for folder in folders):
            self.found.left_out[name] = "a link in a loop"
        else:
            entries = self._entries(real, path)
            for entry in entries:
                self._collect((*path, entry.name), (*folders, real))
            is_empty = all(f"{name}/{entry.name}" in self.found.left_out for entry in entries)
            if is_empty and (self._takes_inputs or not self._unchanged.has_folder(name)):
                self.found.empty_folders.add(name)

    def _entries(self, real: Parts, path: Parts) -> list[os.DirEntry[str]]:
        with os.scandir(os.path.join(self._workspace.work, *real)) as listing:
            entries = list(listing)
        self._visits += len(entries)
        if self._visits > _MAX_VISITS or len(path) > 4 * MAX_DEPTH:
            raise LidcError("its folders are too many or too deep to search; pack them into an archive")
        return entries
