"""Checks a pairing that was made from names: separate samples may really be mates, and named mates may not be.

No list of naming schemes is complete, so this also looks inside the files. The first read in each file of a pair has
the same name.
"""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence

from lidc_agent.client.samples.read_marks import Mark, is_fastq
from lidc_agent.client.samples.sample import stem

MAX_LINE_BYTES = 4096
# What two mates share: an archive's run and spot, or Illumina's instrument to its lane, tile, x and y.
_FRAGMENT = re.compile(rb"@([SED]RR[0-9]+\.[0-9]+|\S+(?::[0-9]+){4})")


def find_unmarked_mates(paths: Sequence[str], marks: Mapping[str, Mark]) -> str | None:
    """Say which two files look like a pair, and why. `marks` has the files that are known to be reads."""
    numbers: dict[tuple[str, str], set[int]] = {}
    for path, mark in marks.items():
        numbers.setdefault((os.path.dirname(path), mark.template), set()).add(mark.number)
    lone = {path: m for path, m in marks.items() if len(numbers[os.path.dirname(path), m.template]) == 1}
    unmarked = [path for path in paths if path not in marks]
    return next(_beside_second_reads(unmarked, lone), None) or next(_same_reads([*unmarked, *lone]), None)


def find_false_mates(marks: Mapping[str, Mark]) -> tuple[str, str] | None:
    """Two files that are named as a pair, such as the replicates `wt_1.fq` and `wt_2.fq`, but hold different fragments.

    Only a sequencer's or an archive's names of reads count, since other programs may name two mates apart.
    """
    seen: dict[tuple[str, str], tuple[str, bytes]] = {}
    for path in filter(is_fastq, marks):
        if found := _FRAGMENT.match(_first_read(path)[0]):
            other, fragment = seen.setdefault((os.path.dirname(path), marks[path].pair), (path, found[1]))
            if fragment != found[1]:
                return other, path
    return None


def _beside_second_reads(unmarked: list[str], lone: Mapping[str, Mark]) -> Iterator[str]:
    """Any word that stands where a second read has its mark may mean the first: `a_one.fq` and `a_rev.fq`."""
    seconds = {(os.path.dirname(path), mark.pair): path for path, mark in lone.items() if mark.number == 2}
    for path in unmarked:
        name = stem(path)
        for word in re.finditer(r"[._ -][^._ -]+", name):
            if second := seconds.get((os.path.dirname(path), name[: word.start()] + name[word.end() :])):
                yield f"{second} is named as a second read, and {path} may be its first"


def _same_reads(paths: list[str]) -> Iterator[str]:
    seen: dict[bytes, tuple[str, bytes, bytes]] = {}
    for path in filter(is_fastq, paths):
        header, bases = _first_read(path)
        if not (found := re.match(rb"@(\S+?)(/[12])?\s", header)):
            continue
        other, other_header, other_bases = seen.setdefault(found[1], (path, header, bases))
        # Simulators call the first read of every file `r1`. A sequencer's names have several numbers.
        is_unique = len(re.findall(rb"[0-9]+", found[1])) > 1
        is_tagged = {_mate_tag(header), _mate_tag(other_header)} == {b"1", b"2"}
        is_trimmed_copy = bases in other_bases or other_bases in bases
        if is_tagged or (is_unique and not is_trimmed_copy):
            yield f"{other} and {path} begin with reads of the same name, as mates do"


def _mate_tag(header: bytes) -> bytes | None:
    """Illumina writes `NAME 1:N:0:ACGT`, and used to write `NAME/1`."""
    found = re.search(rb"/([12])\s|\s([12]):[YN]:", header)
    return (found[1] or found[2]) if found else None


def _first_read(path: str) -> tuple[bytes, bytes]:
    """Return the first read's header and bases. Both are empty for an unreadable file, which the upload reports."""
    if not os.path.isfile(path):
        return b"", b""
    try:
        with gzip.open(path) if path.lower().endswith((".gz", ".bgz")) else open(path, "rb") as file:
            return file.readline(MAX_LINE_BYTES), file.readline(MAX_LINE_BYTES).strip()
    except (OSError, EOFError, zlib.error):
        return b"", b""
