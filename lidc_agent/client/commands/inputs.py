"""Works out from `[PATH=]SOURCE` what is sent, and where the job sees it. These calls block."""

import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from lidc_agent.apps.references import base_name, output_of
from lidc_agent.apps.values import quote
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.lake import Reference

# A job sees the cluster's own folders here, or its image's.
SYSTEM_FOLDERS = frozenset(
    ("bin", "sbin", "lib", "lib32", "lib64", "usr", "etc", "opt", "dev", "proc", "sys")
)


@dataclass(frozen=True)
class Input:
    # Normalised. It is relative if it is in the current folder and was typed so, and absolute otherwise.
    path: str
    # An absolute local path, or a name in the lake.
    source: str


def is_in_lake(source: str) -> bool:
    return DataName.is_reference(source) or output_of(source) is not None


def split(text: str) -> tuple[str | None, str]:
    """PATH, if there is one, and SOURCE. A file or a name that has '=' in it is a source."""
    path, equals, source = text.partition("=")
    if not equals or os.path.lexists(os.path.expanduser(text)) or text.startswith(("lake:", "job:", "/ndn/")):
        return None, text
    if not (path and source):
        raise UsageError(f"--input {quote(text)} is not PATH=SOURCE")
    return path, source


def find(path: str | None, source: str) -> list[Input]:
    if not source:
        raise UsageError("an input is empty")
    if is_in_lake(source):
        return [Input(_place(path, base_name(Reference(source)), in_folder=False), source)]
    local = os.path.expanduser(source)
    is_pattern = not os.path.lexists(local) and glob.has_magic(local)
    matches = sorted(glob.glob(local, recursive=True)) if is_pattern else [local]
    if not (matches and os.path.exists(matches[0])):
        raise LidcError(f"the input {quote(source)} {'matches no file' if is_pattern else 'does not exist'}")
    return [Input(_place(path, match, is_pattern), os.path.realpath(match)) for match in matches]


def without_repeats(inputs: Iterable[Input]) -> list[Input]:
    """Leave out an input that is there twice, or that comes with a folder which holds it."""
    found = {(os.path.abspath(one.path), one.source): one for one in inputs}

    def comes_with_folder(path: str, source: str) -> bool:
        pairs = zip(PurePosixPath(path).parents, PurePosixPath(source).parents, strict=False)
        return any(
            (str(above), str(folder)) in found
            and os.path.relpath(path, above) == os.path.relpath(source, folder)
            for above, folder in pairs
        )

    return [one for key, one in found.items() if is_in_lake(one.source) or not comes_with_folder(*key)]


def is_system_path(path: str) -> bool:
    return path.startswith("/") and path.lstrip("/").partition("/")[0] in SYSTEM_FOLDERS


def _place(path: str | None, typed: str, in_folder: bool) -> str:
    if path is None:
        path = typed
    elif in_folder or path.endswith("/"):
        path = os.path.join(path, os.path.basename(typed.rstrip("/")))
    path = os.path.normpath(os.path.expanduser(path))
    if path.partition("/")[0] == "..":
        path = os.path.abspath(path)
    if is_system_path(path):
        raise UsageError(
            f"a job sees the cluster's own /{path.split('/')[1]}, so no input can be at {quote(path)}; "
            f"give it another path, as in --input {os.path.basename(path)}={path}"
        )
    return path
