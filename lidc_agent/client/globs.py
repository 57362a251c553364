"""The paths that a glob matches, with `**` and `{a,b}`."""

import glob
import os
import re
from bisect import bisect_left
from fnmatch import fnmatchcase

from lidc_agent.apps.values import quote
from lidc_agent.errors import UsageError

MAX_ALTERNATIVES = 10_000
MAGIC = re.compile(r"[*?[{]")
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")


class Globs:
    def __init__(self, root: str) -> None:
        self.root = root
        self._listings: dict[str, list[str]] = {}

    def absolute(self, path: str) -> str:
        return os.path.abspath(os.path.join(self.root, os.path.expanduser(path)))

    def matches(self, pattern: str, folders: bool = False) -> list[str]:
        """Absolute, in natural order, and at least one."""
        found = {self.absolute(path) for one in _alternatives(pattern) for path in self._glob(one)}
        if not (kept := [path for path in found if os.path.isdir(path) == folders]):
            raise UsageError(
                f"no {'folder' if folders else 'file'} matches {quote(pattern)}; "
                f"check the spelling, and that a relative path starts from {self.root}"
            )
        return sorted(kept, key=natural)

    def _glob(self, pattern: str) -> list[str]:
        if os.path.lexists(self.absolute(pattern)):
            return [pattern]
        folder, base = os.path.split(pattern)
        prefix = MAGIC.split(base)[0]
        if MAGIC.search(folder) or not prefix:
            return glob.glob(os.path.expanduser(pattern), root_dir=self.root, recursive=True)
        # A sheet may have `reads/NAME_*` in every row, and listing the folder for each would be quadratic.
        if folder not in self._listings:
            listed = glob.glob("*", root_dir=self.absolute(folder), include_hidden=True)
            self._listings[folder] = sorted(listed)
        names = self._listings[folder]
        near = names[bisect_left(names, prefix) : bisect_left(names, prefix + "\U0010ffff")]
        return [os.path.join(folder, name) for name in near if fnmatchcase(name, base)]


def natural(path: str) -> tuple[list[str | int], str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split("([0-9]+)", path))], path


def _alternatives(pattern: str) -> list[str]:
    if len(pattern) > 4096 or "\0" in pattern:
        raise UsageError(f"{quote(pattern)} is too long for a path, or has a NUL character")
    done, left = [], [pattern]
    while left:
        if found := _BRACES.search(one := left.pop()):
            left += [one[: found.start()] + choice + one[found.end() :] for choice in found[1].split(",")]
        else:
            done.append(one)
        if len(done) + len(left) > MAX_ALTERNATIVES:
            raise UsageError(f"the braces of {quote(pattern)} make over {MAX_ALTERNATIVES:,} patterns; use *")
    return done
