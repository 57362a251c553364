"""Readers, checks and seeds for sample sheets, workbooks and sweeps."""

import io
import traceback
from datetime import date, time
from functools import cache
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile

from openpyxl import Workbook

from lidc_agent.client.commands import samples
from lidc_agent.client.samplesheets import table
from lidc_agent.errors import UsageError


def sheets():
    plain = 'sample,input\r\na,"b, c"\r\n\r\nd,e\r\n'
    return [
        plain.encode(),
        plain.replace(",", "\t").encode("utf-16"),
        b"[Header]\nDate;today\n[Data]\nSample;Input\n1;2\n# 3;4\n",
        b"A title\n\n| sample | input |\n|---|---|\n| a | b |\n",
    ]


def read_sheet(data, name="s.csv"):
    with patch.object(table, "_content", lambda path: data):
        return table.read_table(Path(name), lambda title: title.lower() in ("sample", "input"), len)


def check_sheet(found, data):
    lines = [row.line for row in (found.header, *found.rows)]
    assert found.rows and lines == sorted(set(lines))
    assert all(any(row.cells) and len(row.cells) <= len(found.titles) for row in found.rows)


WORKSHEET, STYLES = "xl/worksheets/sheet1.xml", "xl/styles.xml"


@cache
def _workbook_parts():
    book, saved = Workbook(), io.BytesIO()
    for row in (["Run 7"], ["sample", "input"], [7, 0.25], ["b", date(2030, 1, 2)], [None, time(1, 30)]):
        book.active.append(row)
    book.active["A3"].number_format, book.active["B3"].number_format = '"S"000', "#,##0.0%;[Red]-0"
    book.active.merge_cells("A4:A5")
    book.save(saved)
    with ZipFile(saved) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def workbooks():
    return [_workbook_parts()[WORKSHEET], _workbook_parts()[STYLES]]


def read_workbook(data):
    """It is one part of a workbook, since damage to the whole would hardly ever pass the zip file's checksums."""
    saved, part = io.BytesIO(), STYLES if b"<styleSheet" in data else WORKSHEET
    with ZipFile(saved, "w") as archive:
        for name, content in (_workbook_parts() | {part: data}).items():
            archive.writestr(name, content)
    try:
        return read_sheet(saved.getvalue(), "s.xlsx")
    except UsageError as refusal:
        # Any error is made a refusal, since openpyxl has none of its own. One in our code is still a finding.
        cause = refusal.__context__
        if cause and "lidc_agent" in Path(traceback.extract_tb(cause.__traceback__)[-1].filename).parts:
            raise cause from None
        raise


SWEEPS = ("k=11,13,15", "K = a b, c,|mode=x")


def read_sweeps(text):
    return samples.read_sweeps(text.split("|"))


def check_sweeps(sweeps, data):
    assert len(sweeps) == 1 + data.count(b"|")
    assert all(key == key.lower() and values for key, values in sweeps.items())
    assert not any("," in value for values in sweeps.values() for value in values)
