"""Works out what a sandboxed job may see: the system, the installed programs and `binds`, but no secrets.

The search is too slow to do for each job. So its result is cached until a folder near the top of the search
changes, or until the agent next checks its apps.
"""

import glob
import os
import stat
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Generic, TypeVar

from lidc_agent.apps.command import program
from lidc_agent.apps.definition import App
from lidc_agent.backends import mentions
from lidc_agent.backends.installed import SYSTEM, Installed

# How far a shown folder is searched for other agents' folders and backups. /etc is searched to its end.
SEARCH_DEPTH, SEARCH_ENTRIES, SEARCH_ENTRIES_PER_FOLDER = 4, 20_000, 1000
WATCHED_FOLDERS = 32
FRESH_S = 30.0
_ETC, _OPT = Path("/etc"), Path("/opt")
# Parts of an installation that are large, and where nobody keeps an agent.
_NOT_SEARCHED = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pkgs", "conda-meta", "man")

T = TypeVar("T")


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    # The real paths inside the source that are hidden from the job.
    covered: tuple[Path, ...]
    # It is from `binds`, so a job must not start without it.
    is_required: bool = False

    @cached_property
    def covers(self) -> list[tuple[str, str]]:
        """What is covered, each with the path at which the job would have seen it."""
        real = os.path.realpath(self.source)
        return [(str(secret), str(self.target / secret.relative_to(real))) for secret in self.covered]


@dataclass(frozen=True)
class View:
    # Outer ones first.
    mounts: tuple[Mount, ...]
    links: tuple[tuple[Path, str], ...]
    # The app's command or settings name a path that exists on the machine, and that a job does not see.
    names_unseen_path: bool = False

    @cached_property
    def readable(self) -> list[str]:
        """Landlock cannot hide a path inside an allowed folder. So list every sibling along the way to that path."""
        return [
            str(path)
            for mount in self.mounts
            for path in _around(Path(os.path.realpath(mount.source)), mount.covered)
        ]


@dataclass(frozen=True)
class _Cached(Generic[T]):
    found: T
    # Each searched folder's time of change, taken before it was read.
    stamps: dict[Path, int]
    at: float

    def is_current(self, most_age_s: float) -> bool:
        return monotonic() - self.at <= most_age_s and all(_stamp(p) == at for p, at in self.stamps.items())


class Visibility:
    def __init__(self, hidden: Sequence[Path]) -> None:
        """`hidden` are the agent's own folders."""
        self._hidden = hidden
        self._views: dict[object, _Cached[View]] = {}
        self._secrets: dict[Path, _Cached[list[Path]]] = {}

    def of(self, app: App, setup: Sequence[str], refresh: bool = False) -> View:
        path = app.site.env.get("PATH", os.pathsep.join(os.get_exec_path()))
        paths_in_env = tuple(value for value in app.site.env.values() if "/" in value)
        key = path, app.command, app.wraps, app.site.binds, app.network, paths_in_env, tuple(setup)
        most_age_s = FRESH_S if refresh else float("inf")
        kept = self._views.get(key)
        if kept is None or not kept.is_current(most_age_s):
            kept = self._views[key] = self._look(app, path, (*paths_in_env, *setup), most_age_s)
        return kept.found

    def _look(self, app: App, path: str, texts: Sequence[str], most_age_s: float) -> _Cached[View]:
        stamps = {
            Path(entry): _stamp(Path(entry)) for entry in path.split(os.pathsep) if os.path.isabs(entry)
        }
        words = [word for item in app.command for word in ((item,) if isinstance(item, str) else item)]
        python = [sys.executable] if any("{python}" in word for word in words) else []
        installed = Installed(path, [program(app), words[0], *python])
        hidden = [Path(os.path.realpath(folder)) for folder in self._hidden]

        def secrets_in(folder: Path) -> list[Path]:
            kept = self._secrets.get(folder)
            if kept is None or not kept.is_current(most_age_s):
                kept = self._secrets[folder] = _search(folder)
            stamps.update(kept.stamps)
            return kept.found

        def mount(source: Path, target: Path, is_required: bool = False) -> Mount:
            real = Path(os.path.realpath(source))
            searched = Path("/usr/local") if real == Path("/usr") else real
            is_searched = searched.name not in _NOT_SEARCHED and searched != Path("/sys")
            secrets = {*hidden, *secrets_in(_ETC), *(secrets_in(searched) if is_searched else ())}
            inside = {secret for secret in secrets if secret.is_relative_to(real)}
            covered = sorted(secret for secret in inside if inside.isdisjoint(secret.parents))
            return Mount(source, target, tuple(covered), is_required)

        mounts = [mount(folder, folder) for folder in SYSTEM]
        resolver = [Path(os.path.realpath("/etc/resolv.conf"))] if app.network else []
        for needed in sorted({*installed.paths, *resolver}):
            # `access` ignores the agent's capabilities. A job has none, and would fail on a path beyond its reach.
            if not _is_shown(needed, mounts) and os.access(needed, os.F_OK):
                mounts.append(mount(needed, needed))
        bound = [(Path(source), Path(target)) for source, target in binds(app)]
        links = [
            (link, target)
            for link, target in sorted(installed.links.items())
            if not _is_shown(link, mounts) and not any(link.is_relative_to(place) for _, place in bound)
        ]
        for source, place in bound:
            # bubblewrap cannot mount through a link, so the mount goes where the link leads.
            is_linked = any(place.is_relative_to(link) for link, _ in links)
            mounts.append(mount(source, Path(os.path.realpath(place)) if is_linked else place, True))
        mounts.sort(key=lambda found: len(found.target.parts))
        unseen = any(_is_unseen(word, mounts) for word in mentions.in_command((*words, *texts)).words)
        return _Cached(View(tuple(mounts), tuple(links), unseen), stamps, monotonic())


def binds(app: App) -> list[tuple[str, str]]:
    """The site's read-only extras, as (source, where the program sees it)."""
    return [(bind.partition(":")[0], bind.rpartition(":")[2]) for bind in app.site.binds]


def _is_shown(path: Path, mounts: Iterable[Mount]) -> bool:
    return any(
        path.is_relative_to(mount.target) and not any(map(path.is_relative_to, mount.covered))
        for mount in mounts
    )


def _is_unseen(word: str, mounts: Sequence[Mount]) -> bool:
    if not word.startswith("/") or "\0" in word or word.startswith(("/dev/", "/proc/")):
        return False
    if len(Path(word).parts) < 3 or _is_shown(Path(os.path.realpath(word)), mounts):
        return False
    # The name of a database stands for the files that begin with it.
    return os.path.exists(word) or bool(glob.glob(f"{glob.escape(word)}.*"))


def _search(top: Path) -> _Cached[list[Path]]:
    """Finds agents' folders and backups. In /etc and /opt, also all else that other accounts cannot read."""
    secrets = [top] if _is_agents(str(top), stat.S_IFDIR) else []
    stamps: dict[Path, int] = {}
    hides_private = top in (_ETC, _OPT)
    left, seen = deque([(top, 1)]), 0
    while left and (seen < SEARCH_ENTRIES or top == _ETC):
        folder, depth = left.popleft()
        stamp, before = _stamp(folder), len(secrets)
        for entry in _entries(folder, None if top == _ETC else SEARCH_ENTRIES_PER_FOLDER):
            seen += 1
            with suppress(OSError):
                mode = entry.stat(follow_symlinks=False).st_mode
                if stat.S_ISLNK(mode):
                    continue
                if (hides_private and not mode & stat.S_IROTH) or _is_agents(entry.path, mode):
                    if os.access(entry.path, os.R_OK):
                        secrets.append(Path(entry.path))
                elif stat.S_ISDIR(mode) and (
                    top == _ETC or (depth < SEARCH_DEPTH and entry.name not in _NOT_SEARCHED)
                ):
                    left.append((Path(entry.path), depth + 1))
        if len(stamps) < WATCHED_FOLDERS or len(secrets) > before:
            stamps[folder] = stamp
    return _Cached(secrets, stamps, monotonic())


def _is_agents(path: str, mode: int) -> bool:
    """Whether this is an agent's or a user's folder, a copy of its keys or state, or a backup."""
    if stat.S_ISDIR(mode):
        marks = ("lidc.toml", "root.key", "agent.key", "user.key", "agent.db")
        return any(os.path.lexists(os.path.join(path, mark)) for mark in marks)
    if stat.S_ISREG(mode) and (path.endswith(".tar") or not mode & stat.S_IROTH):
        with open(path, "rb") as file:
            return file.read(12) == b"lidc-backup\0"
    return False


def _around(path: Path, covered: Sequence[Path]) -> Iterator[Path]:
    inside = [secret for secret in covered if secret.is_relative_to(path)]
    if not inside:
        yield path
    elif path not in inside:
        names = {secret.relative_to(path).parts[0] for secret in inside}
        # Skip symlinks, since Landlock would apply the rule to their targets.
        for entry in (entry for entry in _entries(path) if not entry.is_symlink()):
            yield from _around(Path(entry.path), inside if entry.name in names else ())


def _entries(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most))
    except OSError:
        return []


def _stamp(folder: Path) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0
