"""Chooses which files of a folder are sent: applies --exclude and --include, and refuses a folder with secrets."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from shlex import quote

from lidc_agent.errors import LidcError
from lidc_agent.lake.secrets import secret_kind
from lidc_agent.protocol.data import MAX_FILES, OWN_PREFIX
from lidc_agent.protocol.lake import Selection

MAX_SECRETS_NAMED = 5


@dataclass
class Selected:
    """Paths relative to the folder."""

    files: list[str] = field(default_factory=list)
    empty_folders: list[str] = field(default_factory=list)


def select(root: Path, selection: Selection) -> Selected:
    """Blocks."""
    try:
        return _select(root, selection)
    except OSError as error:
        raise LidcError(f"cannot read {error.filename or root}: {error.strerror}") from None


def _select(root: Path, selection: Selection) -> Selected:
    selected = Selected()
    secrets: dict[str, str] = {}
    real_root = os.path.realpath(root)
    # A pattern may begin with the folder as it was typed, as in `--exclude data/.env`.
    excluded, included = (_Patterns(globs, root) for globs in (selection.exclude, selection.include))
    for path, item in _walk(str(root), "", excluded):
        if item is None:
            selected.empty_folders.append(path)
        else:
            selected.files.append(path)
            if not included.cover(path) and (kind := _secret_kind(item, f"{real_root}/{path}")):
                secrets[path] = kind
        if len(selected.files) + len(selected.empty_folders) > MAX_FILES:
            raise LidcError(f"{root} holds over {MAX_FILES:,} files; pack them into an archive")
    if secrets:
        raise LidcError(_refusal(root, secrets))
    return selected


class _Patterns:
    """As in .gitignore, a glob with no '/' matches a name at any depth, and a matched folder covers all in it."""

    def __init__(self, globs: Sequence[str], root: Path) -> None:
        self._names: list[str] = []
        self._paths: list[list[str]] = []
        for glob in globs:
            glob = glob.rstrip("/")
            if "/" not in glob:
                self._names.append(glob)
                continue
            for start in ("", f"{root}/", f"{root.name}/", f"{root.absolute()}/"):
                self._paths.append(glob.removeprefix("./").removeprefix(start).lstrip("/").split("/"))

    def cover(self, path: str) -> bool:
        if not (self._names or self._paths):
            return False
        parts = path.split("/")
        return any(fnmatchcase(part, glob) for glob in self._names for part in parts) or any(
            _begins_with(parts, globs) for globs in self._paths
        )


def _begins_with(parts: list[str], globs: list[str]) -> bool:
    # How many of the parts the globs so far can have matched.
    reached = {0}
    for glob in globs:
        if glob == "**" and reached:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], glob)}
    return bool(reached)


def _walk(folder: str, prefix: str, excluded: _Patterns) -> Iterator[tuple[str, os.DirEntry[str] | None]]:
    """Yield each file with its entry, and each folder in which nothing is left with None."""
    is_empty = True
    with os.scandir(folder) as items:
        for item in items:
            path = prefix + item.name
            if item.name.startswith(OWN_PREFIX) or excluded.cover(path):
                continue
            is_empty = False
            if not item.is_dir():
                yield path, item
            elif item.is_symlink():
                raise LidcError(
                    f"{item.path} is a link to a folder; send that folder by itself, copy it in, "
                    f"or leave it out with --exclude {quote(path)}"
                )
            else:
                yield from _walk(item.path, f"{path}/", excluded)
    if is_empty and prefix:
        yield prefix.rstrip("/"), None


def _secret_kind(item: os.DirEntry[str], place: str) -> str | None:
    """A link counts by its own name and by that of its target."""
    size_bytes = item.stat().st_size
    if not item.is_symlink():
        return secret_kind(place, size_bytes)
    if kind := secret_kind(os.path.realpath(place), size_bytes):
        return f"a link to {kind}"
    return secret_kind(place, size_bytes)


def _refusal(root: Path, secrets: dict[str, str]) -> str:
    paths = sorted(secrets)
    named = ", ".join(f"{path} ({secrets[path]})" for path in paths[:MAX_SECRETS_NAMED])
    if len(paths) > MAX_SECRETS_NAMED:
        named += f", and {len(paths) - MAX_SECRETS_NAMED:,} more"
    return (
        f"the folder {root} holds what looks secret, so nothing was sent: {named}. "
        f"Leave a file or folder out with --exclude {quote(paths[0])}, or send it with --include {quote(paths[0])}"
    )
