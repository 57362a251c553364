"""Finds the table in a sheet's file: its header, among titles and comments, and the rows below it."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

from lidc_agent.apps.values import quote
from lidc_agent.client.samplesheets.grid import Row
from lidc_agent.client.samplesheets.text import read_lines, separators, text_rows
from lidc_agent.client.samplesheets.workbook import read_workbook
from lidc_agent.errors import UsageError
from lidc_agent.protocol.batches import MAX_SAMPLES

MAX_BYTES = 16 * 2**20
# A sample may have a row for each lane.
MAX_ROWS = 10 * MAX_SAMPLES
MAX_ROWS_ABOVE_HEADER = 1_000
# An Illumina sample sheet has sections, and the samples are in one of them.
_SECTION = re.compile(r"\[\w+\]")
_DATA_SECTIONS = ("[data]", "[bclconvert_data]")


@dataclass(frozen=True)
class Table:
    """A sheet's header and the rows below it."""

    header: Row
    rows: list[Row]

    @property
    def titles(self) -> list[str]:
        """A column with no header is called by its position, as in `column 3`."""
        width = max(len(row.cells) for row in (self.header, *self.rows))
        return [self.header.cell(index) or f"column {index + 1}" for index in range(width)]


@dataclass(frozen=True)
class _Header:
    """A row that may be the header."""

    row: Row
    # How many of its cells are headers that we know.
    known: int
    commented: bool

    @property
    def width(self) -> int:
        return sum(map(bool, self.row.cells))

    @property
    def rank(self) -> tuple[bool, bool, int, int, int]:
        """The lowest is the best."""
        return not self.known, self.commented, -self.known, self.row.line, -self.width


def read_table(path: Path, is_known: Callable[[str], bool], warn: Callable[[str], None]) -> Table:
    """If no row has a header that `is_known`, the first of the widest rows is taken for the header."""
    content = _content(path)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        header, rows = _from_workbook(path, content, is_known, warn)
    else:
        header, rows = _from_text(path, content, is_known)
    return Table(header, _below(path, header, rows, warn))


def _content(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path}: larger than a sheet's limit of {MAX_BYTES // 2**20} MiB; split it")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None


def _from_text(path: Path, content: bytes, is_known: Callable[[str], bool]) -> tuple[Row, Iterable[Row]]:
    lines = read_lines(path, content)
    headers = {
        separator: header
        for separator in separators(lines)
        if (header := _find_header(text_rows(path, lines, separator, strict=False), is_known))
    }
    if not headers:
        raise _empty(path)
    separator = min(headers, key=lambda one: headers[one].rank)
    return headers[separator].row, text_rows(path, lines, separator, strict=True)


def _from_workbook(
    path: Path, content: bytes, is_known: Callable[[str], bool], warn: Callable[[str], None]
) -> tuple[Row, Iterable[Row]]:
    sheets = read_workbook(path, content)
    headers = {title: header for title, rows in sheets.items() if (header := _find_header(rows, is_known))}
    if not headers:
        raise _empty(path)
    if len(titles := [title for title, header in headers.items() if header.known]) > 1:
        raise UsageError(
            f"{path}: several worksheets could hold the samples: {', '.join(map(quote, titles[:20]))}; "
            "hide the others, or save the one that you mean as CSV UTF-8"
        )
    title = (titles or list(headers))[0]
    if len(headers) > 1:
        warn(f"{path}: reading the worksheet {quote(title)}")
    return headers[title].row, sheets[title]


def _empty(path: Path) -> UsageError:
    return UsageError(f"{path}: the sheet is empty; add a header, and a row for each sample")


def _find_header(rows: Iterable[Row], is_known: Callable[[str], bool]) -> _Header | None:
    candidates = []
    for row in _data_section(list(islice(rows, MAX_ROWS_ABOVE_HEADER))):
        titles = [row.cells[0].lstrip("# "), *row.cells[1:]]
        # A comment is a header, as in `#sample`, only if it begins with one and there is no other.
        if not row.is_comment or is_known(titles[0]):
            known = {title.lower() for title in titles if is_known(title)}
            candidates.append(_Header(Row(row.line, titles), len(known), row.is_comment))
    named = [one for one in candidates if one.known]
    if not named:
        return max(candidates, key=lambda one: one.width, default=None)
    best, *later = [one for one in named if not one.commented] or named
    for one in later:
        # A line such as `Reference,hg38` may stand above the real header, which is wider.
        if one.known >= max(best.known, 2) and one.width > best.width:
            best = one
    return best


def _data_section(rows: list[Row]) -> Iterator[Row]:
    starts = (index + 1 for index, row in enumerate(rows) if row.cells[0].lower() in _DATA_SECTIONS)
    start = next(starts, 0)
    return takewhile(lambda row: not (start and _starts_section(row)), rows[start:])


def _starts_section(row: Row) -> bool:
    return bool(_SECTION.fullmatch(row.cells[0])) and not any(row.cells[1:])


def _below(path: Path, header: Row, rows: Iterable[Row], warn: Callable[[str], None]) -> list[Row]:
    kept, comments, has_sections = [], [], False
    for row in rows:
        if row.line <= header.line:
            has_sections = has_sections or row.cells[0].lower() in _DATA_SECTIONS
        elif has_sections and _starts_section(row):
            break
        elif row.is_comment:
            comments.append(row.line)
        elif row.cells not in (header.cells, ["```"]):
            kept.append(row)
        if len(kept) > MAX_ROWS:
            raise UsageError(f"{path}, line {row.line}: over the limit of {MAX_ROWS:,} rows; split the sheet")
    if comments:
        warn(
            f"warning: {path}: skipping the rows that begin with '#': {len(comments):,}, from line {comments[0]}"
        )
    if not kept:
        raise UsageError(f"{path}: no rows below the header on line {header.line}; add a row for each sample")
    return kept
