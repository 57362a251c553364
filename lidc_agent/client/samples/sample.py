"""A sample of a batch, and the rules for its name, which is also its results folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from unicodedata import normalize

from lidc_agent.apps.values import MAX_NAME_BYTES, quote
from lidc_agent.errors import Mistakes

MAX_NAMED = 10
_EXTENSIONS = re.compile(r"(?<=.)(\.(?!r\d+\b)[a-z][a-z0-9]{0,7})?(\.(gz|bgz|bz2|xz|zst|zip))?\Z", re.I)
_FOLDER_FORMATS = re.compile(r"(?<=.)\.(zarr|n5|d|raw)\Z", re.I)


@dataclass(frozen=True)
class Sample:
    """The parameters and settings of one job in a batch."""

    # Also the name of its results folder.
    name: str
    # For messages: "samples.csv, line 7 (rice-3)" or "sample rice-3".
    place: str
    params: dict[str, tuple[str, ...]]
    settings: dict[str, str]
    # For each setting, the header of the column that it came from.
    headers: dict[str, str] = field(default_factory=dict)
    # For a user's own command: that command, in place of the parameters.
    shown: str = ""
    # The parameters and settings for which the sheet has a column, whether or not this row has a value.
    columns: frozenset[str] = field(default=frozenset(), compare=False)


def stem(path: str) -> str:
    """Strip the format and compression suffixes only, since other dots tell samples apart: `rice.v2.fq.gz`."""
    return _EXTENSIONS.sub("", base_name(path), count=1)


def folder_stem(path: str) -> str:
    """What follows a dot in a folder's name is seldom a format, so `liver.ctrl` stays whole."""
    return _FOLDER_FORMATS.sub("", base_name(path))


def base_name(path: str) -> str:
    """Return the base name in Unicode NFC, so that names which look the same are equal."""
    return normalize("NFC", os.path.basename(path.rstrip("/")))


def name_problem(name: str, where: str, taken: dict[str, str]) -> str | None:
    """Say why a name cannot be a folder, or else add it to those taken."""
    if name in ("", ".", "..") or re.search(r"[/\\]", name):
        cause = "is not a plain folder name"
    elif re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        cause = "has a control character or is not UTF-8"
    elif len(name.encode()) > MAX_NAME_BYTES:
        cause = f"is longer than {MAX_NAME_BYTES} bytes"
    elif name.lower().startswith(".lidc-"):
        cause = "begins with '.lidc-', as lidc's own files do"
    # On a Mac, names that differ only in case or in how an accent is coded are one folder.
    elif (first := taken.setdefault(normalize("NFC", name).casefold(), where)) != where:
        cause = f"is also that of {first}"
    else:
        return None
    return f"the sample name {quote(name)} {cause}"


def refuse(problems: Sequence[str]) -> None:
    if problems:
        rest = [f"and {len(problems) - MAX_NAMED:,} more"] if len(problems) > MAX_NAMED else []
        raise Mistakes([*problems[:MAX_NAMED], *rest])


def refuse_by_place(problems: dict[str, list[str]], count: int) -> None:
    """Raise for all problems. One that every row has is shown once, since the command line or the header caused it."""
    refuse(
        [
            line
            for problem, places in problems.items()
            for line in (
                [problem] if len(places) == count > 1 else [f"{place}: {problem}" for place in places]
            )
        ]
    )
