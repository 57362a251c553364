"""Converts a cell's text to the value of a parameter or a size."""

import os
import re

from lidc_agent.apps.references import is_accession
from lidc_agent.apps.values import quote
from lidc_agent.client.samples.globs import MAGIC, Globs
from lidc_agent.errors import UsageError
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.offer import FILE_TYPES, Param


def param_values(key: str, param: Param, cell: str, globs: Globs) -> list[str]:
    if param.type in FILE_TYPES:
        return _files(cell, param, globs)
    if param.type == "int":
        return [_whole(cell)]
    return [_with_point(key, cell) if param.type == "float" else cell]


def size_value(key: str, cell: str) -> str:
    """A bare number for a time or an amount of memory stays bare, and is refused as on the command line."""
    return _whole(cell) if key in ("cpu", "gpu") else _with_point(key, cell)


def _whole(cell: str) -> str:
    """A data frame writes `4.0` for 4 in a column that has gaps, and R writes `1e+05` for 100000."""
    if found := re.fullmatch(r"([1-9])e\+([01][0-9])", cell):
        return found[1] + "0" * int(found[2])
    return cell[:-2] if re.fullmatch(r"[+-]?[0-9]+[.,]0", cell) else cell


def _with_point(key: str, cell: str) -> str:
    if re.match(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}(?![0-9eE,.])", cell):
        ways = " or ".join(quote(cell.replace(",", mark)) for mark in (".", ""))
        raise UsageError(f"{key}: the comma in {quote(cell)} may mark decimals or thousands; write {ways}")
    return cell.replace(",", ".") if re.fullmatch(r"[+-]?[0-9]*,[0-9][^,.]*", cell) else cell


def _files(cell: str, param: Param, globs: Globs) -> list[str]:
    if DataName.is_reference(cell) or cell.startswith("job:"):
        return [cell]
    if os.path.lexists(path := globs.absolute(cell)):
        return [path]
    cell = cell.replace("\\", "/")
    if param.type == "files" and MAGIC.search(cell):
        return globs.matches(cell)
    return [cell if is_accession(param, cell) else globs.absolute(cell)]
