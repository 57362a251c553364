"""Readers, checks and seeds for sample sheets and sweeps."""

from pathlib import Path
from unittest.mock import patch

from lidc_agent.client.commands import samples
from lidc_agent.client.samplesheets import table


def sheets():
    plain = 'sample,input\r\na,"b, c"\r\n\r\nd,e\r\n'
    return [
        plain.encode(),
        plain.replace(",", "\t").encode("utf-16"),
        b"[Header]\nDate;today\n[Data]\nSample;Input\n1;2\n# 3;4\n",
        b"A title\n\n| sample | input |\n|---|---|\n| a | b |\n",
    ]


def read_sheet(data):
    with patch.object(table, "_content", lambda path: data):
        return table.read_table(Path("s.csv"), lambda title: title.lower() in ("sample", "input"), len)


def check_sheet(found, data):
    lines = [row.line for row in (found.header, *found.rows)]
    assert found.rows and lines == sorted(set(lines))
    assert all(any(row.cells) and len(row.cells) <= len(found.titles) for row in found.rows)


SWEEPS = ("k=11,13,15", "K = a b, c,|mode=x")


def read_sweeps(text):
    return samples.read_sweeps(text.split("|"))


def check_sweeps(sweeps, data):
    assert len(sweeps) == 1 + data.count(b"|")
    assert all(key == key.lower() and values for key, values in sweeps.items())
    assert not any("," in value for values in sweeps.values() for value in values)
