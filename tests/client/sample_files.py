"""Apps, files and sheets for the tests of `--each`. They work in the current folder."""

from pathlib import Path

import pytest

from lidc_agent.client.batches.each import read_samples
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer, Param
from lidc_agent.protocol.resources import Resources


def app(**params: Param) -> Offer:
    return Offer("app", "", bytes(32), params, Resources(1, 1))


BLAST = app(query=Param("file"), reference=Param("file"), eValue=Param("float", optional=True))
READS = app(reads=Param("files"))
MATES = app(r1=Param("file"), r2=Param("file"))
MATE_LISTS = app(r1=Param("files"), r2=Param("files", optional=True))


def touch(names):
    for path in map(Path, names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def no_warning(line):
    assert not line.startswith("warning: "), line


def ignore(line):
    pass


def read(*each, offer=BLAST, given=("REFERENCE",), warn=no_warning, columns=()):
    return read_samples(each, offer, given, warn, columns)


def sheet(content, **options):
    Path("s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read("s.csv", **options)


def refusal(reader, *args, **options):
    with pytest.raises(UsageError) as caught:
        reader(*args, **{"warn": ignore} | options)
    return str(caught.value).replace(f"{Path.cwd()}/", "")


def brief(samples):
    return [
        (s.name, *(" ".join(values).replace(f"{Path.cwd()}/", "") for values in s.params.values()))
        for s in samples
    ]
