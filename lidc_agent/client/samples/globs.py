"""Finds the files that a path or a glob names, as a shell would, with `**` and `{a,b}`.

Unlike a shell, it takes a composed accent and a decomposed one for the same letter. A Mac writes file names
one way and Excel writes cells the other, and nobody can see the difference.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from unicodedata import normalize

from lidc_agent.apps.values import quote
from lidc_agent.errors import UsageError

MAX_ALTERNATIVES = 10_000
MAGIC = re.compile(r"[*?[{]")
BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")


class Globs:
    """Expands patterns relative to one folder, and lists each folder only once."""

    def __init__(self, root: str) -> None:
        self.root = root
        # A sheet may have `reads/NAME_*` in every row, and listing the folder for each would be quadratic.
        self._listings: dict[str, list[tuple[str, str]]] = {}

    def absolute(self, path: str) -> str:
        """The file need not exist. A link keeps its own name, which is the name that the job will see."""
        found = "/"
        for part in self._parts(path):
            found = self._child(found, part)
        return found

    def matches(self, pattern: str, folders: bool = False) -> list[str]:
        """Return the matching paths, absolute and in natural order. Raises if there are none."""
        if not (found := self.find(pattern, folders)):
            raise UsageError(
                f"no {'folder' if folders else 'file'} matches {quote(pattern)}; "
                f"check the spelling, and that a relative path starts from {self.root}"
            )
        return sorted(found, key=natural)

    def find(self, pattern: str, folders: bool = False) -> set[str]:
        found = {path for one in alternatives(pattern) for path in self._glob(one)}
        return {path for path in found if os.path.isdir(path) == folders}

    def _parts(self, path: str) -> tuple[str, ...]:
        return PurePosixPath(self.root, os.path.expanduser(path)).parts[1:]

    def _child(self, folder: str, name: str) -> str:
        path = os.path.join(folder, name)
        if name == "..":
            # If the folder is a link, `..` is the parent of its target, not the folder that holds the link.
            return os.path.realpath(path) if os.path.isdir(folder) else path
        if name.isascii() or os.path.lexists(path):
            return path
        wanted = normalize("NFC", name)
        same = [entry for composed, entry in self._starting(folder, wanted) if composed == wanted]
        return os.path.join(folder, same[0]) if len(same) == 1 else path

    def _glob(self, pattern: str) -> list[str]:
        if os.path.lexists(literal := self.absolute(pattern)):
            return [literal]
        # The root's own name may have brackets in it, so only the pattern's parts are matched.
        typed = PurePosixPath(os.path.expanduser(pattern))
        paths = ["/" if typed.is_absolute() else self.root]
        parts = list(typed.parts[1:] if typed.is_absolute() else typed.parts)
        if parts[-1:] == ["**"]:
            parts.append("*")
        for part in parts:
            paths = list(dict.fromkeys(path for folder in paths for path in self._step(folder, part)))
        return paths

    def _step(self, folder: str, part: str) -> Iterator[str]:
        if part == "**":
            yield from self._descend(folder, ())
        elif MAGIC.search(part):
            part = normalize("NFC", part)
            for composed, entry in self._starting(folder, MAGIC.split(part)[0]):
                if fnmatchcase(composed, part) and (part.startswith(".") or not entry.startswith(".")):
                    yield os.path.join(folder, entry)
        elif os.path.lexists(path := self._child(folder, part)):
            yield path

    def _descend(self, folder: str, above: tuple[object, ...]) -> Iterator[str]:
        """The folder and those below it. A link back to a folder above would never end, so it is skipped."""
        if os.path.isdir(folder) and (this := identity(folder)) not in above:
            yield folder
            for path in self._step(folder, "*"):
                yield from self._descend(path, (*above, this))

    def _starting(self, folder: str, prefix: str) -> list[tuple[str, str]]:
        """Return the folder's entries that start with the prefix, each in Unicode NFC and as it is on the disk."""
        if folder not in self._listings:
            try:
                entries = os.listdir(folder)
            except (OSError, ValueError):
                entries = []
            self._listings[folder] = sorted((normalize("NFC", entry), entry) for entry in entries)
        listing = self._listings[folder]
        return listing[bisect_left(listing, (prefix,)) : bisect_left(listing, (prefix + "\U0010ffff",))]


def identity(path: str) -> object:
    """Equal for two names of one file. A name in the lake, or of a missing file, stands for itself."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def natural(path: str) -> tuple[list[str | int], str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split("([0-9]+)", path))], path


def alternatives(pattern: str) -> list[str]:
    if len(pattern) > 4096 or "\0" in pattern:
        raise UsageError(f"{quote(pattern)} is too long for a path, or has a NUL character")
    done, left = [], [pattern]
    while left:
        one = left.pop()
        if found := BRACES.search(one):
            left += [one[: found.start()] + choice + one[found.end() :] for choice in found[1].split(",")]
        else:
            done.append(one)
        if len(done) + len(left) > MAX_ALTERNATIVES:
            raise UsageError(f"the braces of {quote(pattern)} make over {MAX_ALTERNATIVES:,} patterns; use *")
    return done
