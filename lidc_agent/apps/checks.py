"""Named checks: the built-in ones, and those that other packages add through an entry point.

A check is a function of one value: a `str` for a string parameter, a `Path` for a file. To refuse, it
raises ValueError with words that follow the value's name, such as "is not FASTA: it is empty".
"""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lidc_agent.apps.fasta import check_fasta, check_fasta_or_gzip
from lidc_agent.errors import LidcError, UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "lidc_agent.checks"


class _Check(NamedTuple):
    run: Callable[[Any], object]
    types: tuple[str, ...] = ("string", "file", "files")


def _check_sra(accession: str) -> None:
    run = r"[SED]RR[0-9]{6,10}"
    if re.fullmatch(run, accession):
        return
    if re.fullmatch(run, accession.strip().upper()):
        raise ValueError(f"is not an SRA run accession; write it as {accession.strip().upper()}")
    if re.fullmatch(r"(?:[SED]R[APSX]|PRJ[A-Z]{2}|SAM[A-Z]{1,2}|GS[EM])[0-9]+", accession):
        raise ValueError("is a study, sample or experiment; give one of its SRA runs (SRR, ERR or DRR)")
    raise ValueError("is not an SRA run accession: SRR, ERR or DRR and 6 to 10 digits, such as SRR1237994")


_BUILT_IN = {
    "fasta": _Check(check_fasta, ("file", "files")),
    "fasta-or-gzip": _Check(check_fasta_or_gzip, ("file", "files")),
    "sra": _Check(_check_sra, ("string",)),
}


def require(name: str, param_type: str) -> None:
    """Make sure that an app of this cluster can rely on the check."""
    _added.cache_clear()  # It may have been installed since the agent started.
    check = _find(name)
    if check is None:
        known = ", ".join(sorted({*_BUILT_IN, *_added()}))
        raise LidcError(f"no check named {name!r} is installed; there are {known}")
    if param_type not in check.types:
        raise LidcError(f"the check {name!r} is for parameters of type {' or '.join(check.types)}")


def run(name: str, param_type: str, value: str | Path, shown: str) -> None:
    """Skips a check that is not installed here: the cluster that offers the app has it, and runs it."""
    check = _find(name)
    if check is None or param_type not in check.types:
        return
    try:
        check.run(value)
    except ValueError as error:
        raise UsageError(f"{shown} {error}") from None
    except OSError as error:
        raise UsageError(f"{shown} cannot be read: {error.strerror or error}") from None
    except Exception as error:
        # Another package's bug must refuse the request, not let it through or stop the agent.
        raise UsageError(f"{shown} could not be checked: the check {name!r} failed with {error!r}") from error


def _find(name: str) -> _Check | None:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name not in _added():
        return None
    try:
        return _Check(_added()[name].load())
    except Exception as error:
        raise UsageError(f"the check {name!r} is installed but cannot be loaded: {error!r}") from error


@cache
def _added() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
