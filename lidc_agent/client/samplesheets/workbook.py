"""The rows of an Excel workbook, with each cell as the text that its author saw."""

import io
import re
import warnings
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lidc_agent.client.samplesheets.grid import Row
from lidc_agent.client.samplesheets.number_formats import shown_number
from lidc_agent.errors import UsageError

# A small workbook can unpack to gigabytes. These hold 10,000 samples with a hundred columns.
MAX_UNPACKED_BYTES = 64 * 2**20
MAX_CELLS = 4_000_000


def read_workbook(path: Path, content: bytes) -> dict[str, list[Row]]:
    """The worksheets that are not hidden, by title."""
    try:
        with ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise _too_large(path)
            warnings.simplefilter("ignore")  # They are about styles and extensions, which we do not read.
            return _worksheets(path, content, archive)
    except UsageError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise UsageError(
            f"{path}: cannot be read as an .xlsx workbook ({type(error).__name__}); "
            "save it again with no password, or as CSV UTF-8"
        ) from None


def _too_large(path: Path) -> UsageError:
    return UsageError(f"{path}: the workbook is too large once unpacked; save the samples' worksheet as CSV")


def _worksheets(path: Path, content: bytes, archive: ZipFile) -> dict[str, list[Row]]:
    from openpyxl import load_workbook  # Slow to import, and only workbooks need it.

    # openpyxl gives a cell's formula or its saved value, but not both.
    values, formulas = (
        load_workbook(io.BytesIO(content), read_only=True, data_only=saved, keep_links=False)
        for saved in (True, False)
    )
    # A program that writes formulas without working them out saves 0 for each, and asks Excel to calculate.
    uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    sheets = dict[str, list[Row]]()
    cell_count = 0
    for sheet, written in zip(values.worksheets, formulas.worksheets, strict=True):
        if sheet.sheet_state == "visible":
            rows = sheets[sheet.title] = []
            for line, pair in enumerate(zip(_cells(sheet), _cells(written), strict=True), 1):
                if (cell_count := cell_count + max(1, len(pair[0]))) > MAX_CELLS:
                    raise _too_large(path)
                if any((row := _row(line, *pair, uncalculated)).cells):
                    rows.append(row)
            _fill_merged(rows, sheet, archive)
    return sheets


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs record a size that is too small, which would drop rows.
    yield from sheet.iter_rows()


def _row(line: int, saved: tuple[Any, ...], written: tuple[Any, ...], uncalculated: bool) -> Row:
    cells = []
    flaws = {}
    numbers = {}
    unlike_shown = set()
    for index, (cell, source) in enumerate(zip(saved, written, strict=True)):
        text = "" if cell.value is None else _text(cell.value, cell.number_format).strip()
        # A formula whose result is empty text has the type "str".
        unsaved = (cell.value is None and cell.data_type != "str") or (uncalculated and cell.value == 0)
        if source.data_type == "f" and unsaved:
            text, flaws[index] = (
                "=",
                "has a formula with no saved value; open the workbook in Excel and save it",
            )
        elif cell.data_type == "e":
            flaws[index] = f"has the error {text}; correct the cell"
        elif isinstance(cell.value, date) and _is_partial_date(cell.number_format):
            flaws[index] = (
                f"has the date {text}, which Excel may have made of text such as SEPT2 or 1-2; "
                "format the column as Text and type the value again"
            )
        elif type(cell.value) in (int, float) and not text.endswith("%"):
            numbers[index] = text
            if (shown := shown_number(text, cell.number_format)) is None:
                unlike_shown.add(index)
            text = shown or text
        cells.append(text)
    return Row(line, cells, flaws, is_delimited=False, numbers=numbers, unlike_shown=unlike_shown)


def _codes(number_format: str) -> str:
    """A format's letters, less its quoted text, colours and locale."""
    return re.sub(r'"[^"]*"|\\.|\[(?![hms]+\])[^]]*\]', "", number_format.lower())


def _is_partial_date(number_format: str) -> bool:
    return not {"d", "y"} <= set(_codes(number_format))


def _text(value: object, number_format: str) -> str:
    match value:
        case bool():
            return "TRUE" if value else "FALSE"
        case int() | float() if "%" in _codes(number_format):
            # A parameter may want 95 or 0.95, so it is left to refuse the percent sign.
            return f"{value * 100:.15g}%"
        case float():
            return f"{value:.15g}"  # Excel's own precision, which hides the noise in 0.1 + 0.2.
        case datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00")
        case time():
            return _clock(value.hour * 3600 + value.minute * 60 + value.second, _codes(number_format))
        case timedelta():
            return _clock(round(value.total_seconds()), _codes(number_format))
    return str(value)


def _clock(total_s: int, codes: str) -> str:
    """Excel takes a typed 1:30 for hours, and Slurm for minutes. We give it as shown, so that it is refused."""
    hours, minutes, seconds = total_s // 3600, total_s // 60 % 60, total_s % 60
    if "s" not in codes and not seconds:
        return f"{hours}:{minutes:02}"
    return f"{hours}:{minutes:02}:{seconds:02}"


def _fill_merged(rows: list[Row], sheet: Any, archive: ZipFile) -> None:
    """A cell merged down a column shows its value in every row, but only the first row holds it."""
    from openpyxl.utils import column_index_from_string

    # openpyxl lists merged cells only when it holds the whole worksheet, at any size that the file claims.
    ranges = re.findall(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"', archive.read(sheet._worksheet_path))
    places = {row.line: place for place, row in enumerate(rows)}
    for letters, first, last in ranges:
        index = column_index_from_string(letters.decode()) - 1
        place = places.get(int(first), len(rows))
        for below in range(place + 1, len(rows)):
            if (row := rows[below]).line > int(last) or row.cell(index):
                break
            row.copy_cell(index, rows[place])
