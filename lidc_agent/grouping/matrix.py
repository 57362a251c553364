"""Reads a matrix of round-trip times from CSV or plain text, in the layouts that people and spreadsheets save."""

import csv
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lidc_agent.errors import LidcError
from lidc_agent.units import UNITS_MS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_HOSTS, MAX_BYTES = 2000, 64 * 2**20
_UNMEASURED = ("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "inf", "-1")
_TIME = re.compile(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(us|ms|s)?")

# A row's line number, and its cells.
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Matrix:
    names: list[str]
    # 0 where nothing was measured.
    times_ms: list[list[float]]

    def rtt_ms(self, one: int, other: int) -> float | None:
        """A round trip is the same from both ends, so two figures for it are averaged."""
        there, back = self.times_ms[one][other], self.times_ms[other][one]
        return (there + back) / 2 if there and back else there or back or None

    def rtts_ms(self) -> "NDArray[np.float64]":
        """The same for all pairs, with NaN for None."""
        import numpy as np

        there = np.where(times := np.array(self.times_ms), times, np.nan)
        return np.asarray((np.fmax(there, there.T) + np.fmin(there, there.T)) / 2)


def read_matrix(path: Path, unit: str = "ms") -> Matrix:
    if path.stat().st_size > MAX_BYTES:
        raise LidcError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        return _matrix(_rows(path.read_text(encoding="utf-8-sig").splitlines()), unit)
    except UnicodeDecodeError:
        raise LidcError(f"{path}: not UTF-8 text; save it again as CSV in UTF-8") from None
    except (LidcError, csv.Error) as error:
        raise LidcError(f"{path}: {error}") from None


def _rows(lines: list[str]) -> list[_Row]:
    """The separator is the first of these that most lines have; a comma comes late, since it may be a decimal one."""
    kept = [
        (number, line) for number, line in enumerate(lines, 1) if line.strip(" ") and line.lstrip()[:1] != "#"
    ]
    separator = next((s for s in "\t;|," if 2 * sum(s in line for _, line in kept) > len(kept)), " ")
    cells = csv.reader(
        (line.strip() if separator == " " else line for _, line in kept),
        delimiter=separator,
        skipinitialspace=True,
    )
    rows = [(number, [cell.strip() for cell in row]) for (number, _), row in zip(kept, cells, strict=False)]
    grid = [row for _, row in rows]
    if _is_bare_square(grid[1:] if grid and any(grid[0]) and not _has_times(grid[0]) else grid):
        return rows
    rows = [(number, row) for number, row in rows if any(row)]
    while rows and not any(row[0] for _, row in rows) and _width(rows) > len(rows):
        rows = [(number, row[1:]) for number, row in rows]
    return rows


def _is_bare_square(grid: list[list[str]]) -> bool:
    """Times alone, with no margin. An empty row or column of it is a host's, as at the tip of a triangle."""
    return (
        len(grid) > 1
        and all(len(row) == len(grid) and all(map(_is_time, row)) for row in grid)
        and all(any(grid[edge]) or any(row[edge] for row in grid) for edge in (0, -1))
    )


def _width(rows: list[_Row]) -> int:
    return max(index for _, row in rows for index, cell in enumerate(row, 1) if cell)


def _is_time(cell: str) -> bool:
    return cell.lower() in _UNMEASURED or bool(_TIME.fullmatch(cell.lower()))


def _has_times(row: list[str]) -> bool:
    return any(cell and _is_time(cell) for cell in row)


def _matrix(rows: list[_Row], unit: str) -> Matrix:
    first = next((index for index, (_, row) in enumerate(rows) if _has_times(row)), None)
    if first is None:
        raise LidcError("it has no times; it should be a square table, with a row and a column for each host")
    while first and _is_unmeasured_host(rows, first - 1):
        first -= 1
    above, body = [row for _, row in rows[:first]], rows[first:]
    if _is_numbering(body, above[-1] if above else []):
        above, body = [body[0][1]], body[1:]
    header = [cell for cell in above[-1] if cell] if above else []
    while (
        any(last := body[-1][1])
        and not _has_times(last)
        and last[0] not in header
        and (header or len(last) == 1)
    ):
        body.pop()  # A note below the table.
    count = len(body)
    if count > MAX_HOSTS:
        raise LidcError(f"it has {count:,} rows, and the limit is {MAX_HOSTS:,} hosts")
    labelled = 2 * sum(not _is_time(row[0]) for _, row in body) > count or (
        bool(above) and [row[0] for _, row in body] == header[-count:]
    )
    columns = header[-count:] if len(header) in (count, count + 1) and count > 1 else None
    names = [row[0] for _, row in body] if labelled else columns or [str(number) for number in range(count)]
    if twice := [name for name, times in Counter(names).items() if times > 1 or not name]:
        raise LidcError(f"two rows have the name {twice[0]!r}" if twice[0] else "a row has no name")
    # A triangle may stop short of the diagonal.
    lengths = {len(row) - labelled for _, row in body}
    if (width := _width(body) - labelled) > count or max(lengths) < count - (len(lengths) > 1):
        raise LidcError(
            f"it has {count} rows and {width} columns of times; it needs a row and a column for each host"
        )
    if columns and len(header) > count and not (labelled and above[-1][0]):
        raise LidcError(f"it names {len(header)} columns and has {count} rows; it needs a row for each host")
    times = [_times(number, row[labelled:], count, unit) for number, row in body]
    order = _column_order(names, columns) if labelled and columns else range(count)
    return Matrix(names, [[row[column] for column in order] for row in times])


def _is_unmeasured_host(rows: list[_Row], index: int) -> bool:
    """Whether a row above the first times is the table's all the same, as the first of a lower triangle is."""
    name, *cells = rows[index][1]
    if any(cells):
        return False
    if not name or any(name in row[1:] or (row[0] == name and any(row[1:])) for _, row in rows[:index]):
        return True
    # With no header, it is told from a title by the square that it completes.
    return len(cells) == len(rows) - index


def _is_numbering(rows: list[_Row], above: list[str]) -> bool:
    """Whether the first row names the hosts by numbers, as a data frame's does.

    In a symmetric table of times the first row repeats the first column too, so that alone proves nothing.
    """
    corner, head = rows[0][1][0], [cell for cell in rows[0][1] if cell]
    if sum(map(bool, above)) == len(rows) > 2:
        return False
    if head in ([str(n + start) for n in range(len(rows) - 1)] for start in (0, 1)):
        return True
    names = [row[0] for _, row in rows[1:]]
    if len(rows) <= 2 or head[-len(names) :] != names:
        return False
    if not all(map(_is_time, names)):
        return not (corner and _is_time(corner))
    diagonal = any(any(row[index : index + 1]) for index, (_, row) in enumerate(rows))
    return all(map(str.isdigit, names)) and (not _is_time(corner) if corner else diagonal)


def _column_order(names: list[str], columns: list[str]) -> list[int]:
    index = {name.casefold(): column for column, name in enumerate(columns)}
    if stray := [name for name in names if name.casefold() not in index]:
        raise LidcError(f"the row {stray[0][:80]!r} has no column of that name")
    return [columns.index(name) if name in columns else index[name.casefold()] for name in names]


def _times(number: int, cells: list[str], count: int, unit: str) -> list[float]:
    times = [0.0] * count
    for column, cell in enumerate(cells):
        if found := _TIME.fullmatch(cell.lower()):
            times[column] = float(found[1].replace(",", ".")) * UNITS_MS[found[2] or unit]
        if not (math.isfinite(times[column]) if found else cell.lower() in _UNMEASURED):
            raise LidcError(
                f"line {number}: {cell[:40]!r} is not a time; leave a cell empty if it was not measured"
            )
    return times
