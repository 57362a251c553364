"""The rows of a sheet that is saved as text."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from lidc_agent.client.samplesheets.grid import Row
from lidc_agent.errors import UsageError


def read_lines(path: Path, content: bytes) -> list[str]:
    """Excel writes UTF-8 or UTF-16 with a byte-order mark, and its plain CSV in Windows-1252."""
    from bs4.dammit import UnicodeDammit  # Slow to import, and only sheets need it.

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise UsageError(f"{path}: neither text nor an .xlsx workbook; save it as CSV UTF-8 or as .xlsx")
    return io.StringIO(text, newline=None).readlines()


def separators(lines: list[str]) -> str:
    """Return the separators that the sheet may use. Excel lets a first line such as `sep=|` name one."""
    stated = re.match(r'"?sep=([^\w"\n])', lines[0], re.I) if lines else None
    return stated[1] if stated else ",;\t"


def text_rows(path: Path, lines: list[str], separator: str, strict: bool) -> Iterator[Row]:
    """Split lines into cells. Pass `strict=False` when the separator is a guess, so that a bad quote is no error."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    done = 0
    try:
        for cells in reader:
            # A quote left open swallows the rows below. Within one line, loose quoting does no harm.
            if strict and reader.line_num > done + 1:
                list(csv.reader(lines[done : reader.line_num], reader.dialect, strict=True))
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(done + 1, cells)
            done = reader.line_num
    except csv.Error:
        if strict:
            raise UsageError(
                f"{path}, line {done + 1}: a quote is not closed, or a cell is too long; correct the cell"
            ) from None
