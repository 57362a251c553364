"""Finds the marks in a file's name. A mark is text that may be a read number, such as the `R1` of `liver_R1.fq`.

A name can have several marks, as `wt_R1_2.fq` does. This module only finds them and says how far each can be trusted.
`mates` chooses among them, by looking at the other files.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from lidc_agent.client.samples.sample import base_name, stem


class Kind(Enum):
    """How sure we are that a mark is a read number."""

    # Written by a sequencer or an archive: `a_S1_L001_R1_001`, `SRR123_1`.
    CERTAIN = auto()
    # Says that it is a read: `a_R1`, `a.read1`, `a_fwd`. Some people number their replicates `R1` and `R2`.
    READ = auto()
    # A bare number that ends the name of a FASTQ file: `a_1.fq`, `a_1.trimmed.fq`.
    NUMBER = auto()
    # As likely to count something else: `gene_1.fa`, `wt-1.fq`, `mouse_1_liver.fq`, `wtR1.fq`.
    POSSIBLE = auto()
    # Follows a word that says what it counts: `wt_rep_1.fq`.
    COUNTER = auto()
    # Illumina's index reads: `a_I1`.
    INDEX = auto()


SAYS_READ = (Kind.CERTAIN, Kind.READ)


@dataclass(frozen=True)
class Mark:
    """One possible read number in a file's name."""

    kind: Kind
    number: int
    # Where the number, or the word that stands for it, is in the file's base name.
    start: int
    end: int
    # The name with a blank for the number. Only the file's mates have the same.
    template: str
    # The name without the mark.
    pair: str
    # The number comes again further on, as Trim Galore writes it: `a_R1_val_1.fq`.
    echoed: bool = False

    @property
    def sample(self) -> str:
        return _ILLUMINA.sub("", _ECHOED.sub("", self.pair) if self.echoed else self.pair)

    @property
    def lanes(self) -> str:
        """Return a key that is equal for all lanes of one sample.

        Two samples with the same name differ in their `_S` numbers. A file with no lane may be the lanes merged, so
        it gets another key.
        """
        return _ILLUMINA.sub(lambda found: f"{found[1] or ''}\0" if found[3] is None else found[3], self.pair)


# Any abbreviation of "forward" and "reverse" that keeps the first letter, such as `fw`, `for` and `rv`.
_FIRST, _SECOND = "fo?r?w?a?r?d?|l|left|first", "re?v?e?r?s?e?|right|second"
_START, _END = r"(?P<before>^|[._ -])", r"(?![^._ -])"
# The Genome Sequence Archive calls its reads `_f1` and `_r2`.
_LABEL = r"(?P<label>r|i|reads?|mate|pair|pe|end|(?-i:f)(?=1(?![0-9])))"
_LABELLED = re.compile(rf"{_START}{_LABEL}(?P<value>[1-9][0-9]?){_END}", re.I)
_WORD = re.compile(rf"{_START}(?P<value>{_FIRST}|{_SECOND}){_END}", re.I)
# With `P`, it is Trimmomatic's name for the reads that kept their mates.
_BARE = re.compile(rf"{_START}(?P<value>0|[1-9][0-9]{{0,5}})(?P<paired>P)?{_END}")
# Marks that run into the text beside them, or are padded: `a_R1trimmed`, `a_R01`, `aRead1`, `aFwd`.
_PADDED = r"(?P<value>0{0,2}[1-9])(?![0-9])"
_LOOSE_LABEL = re.compile(rf"{_START}(r|reads?|mate|pair|pe|end){_PADDED}", re.I)
_JOINED_LABEL = re.compile(rf"((?<=[a-z0-9])(R|Mate|Pair|PE|End)|(?i:reads?)){_PADDED}")
_JOINED_WORD = re.compile(
    rf"(?P<value>(?i:forward|reverse|fwd|rev(?!erse))|(?=(?<=[a-z0-9])[FR]|[FR][a-z])(?i:{_FIRST}|{_SECOND})(?![a-z]))"
)
# These are so often a part of the sample's name that they count only after every better mark: `KOR1`, `a_01`.
_FAINT = (
    re.compile(rf"(?<=[A-Z])(?<![SEDC]R)R{_PADDED}"),
    re.compile(rf"{_START}(?P<value>0[1-9]|[1-9](?=trim|clean|filt|paired|val))(?![0-9])", re.I),
)

_FASTQ = re.compile(r"\.f(ast)?q\b|_sequence\.txt", re.I)
_UNPAIRED = re.compile(r"un-?paired|[._-](singletons?|orphans?|[12]U)\Z", re.I)
_ACCESSION = re.compile(r"[SED]RR[0-9]+(_pass)?")
_COUNTED = re.compile(rf"{_START}(rep|replicate|lane|day|week|batch|plate|part|chunk|patient|donor)\Z", re.I)
_PROCESSED = re.compile(
    r"([._-](trim(med)?|clean(ed)?|filt(ered)?|paired|dedup|sub(set|sampled)?|(un)?mapped|merged|raw|qc|fastp"
    r"|cutadapt|val|sequence|f(ast)?q|001))*",
    re.I,
)
_ECHO = re.compile(rf"_val_(?P<value>[12]){_END}", re.I)
_ECHOED = re.compile(rf"_val{_END}", re.I)
# Without a lane or a chunk number, `_S1` is more likely the user's own than Illumina's.
_ILLUMINA = re.compile(r"(_S\d+)?_L\d{3}(_\d{3})?(?![^._-])|(_S\d+)_\d{3}(?![^._-])", re.I)


def is_fastq(path: str) -> bool:
    return bool(_FASTQ.search(base_name(path)))


def word_number(word: str) -> int:
    """1 for a word such as `fwd`, 2 for one such as `rev`, and 0 for any other."""
    if re.fullmatch(_FIRST, word, re.I):
        return 1
    return 2 if re.fullmatch(_SECOND, word, re.I) else 0


def read_marks(path: str) -> list[Mark]:
    """The marks by which a file may have a mate. In `wt_1_R2`, the bare number is a part of the sample's name."""
    marks = [mark for mark in find_marks(path) if mark.kind is not Kind.INDEX]
    if marks and marks[-1].kind in SAYS_READ:
        return [mark for mark in marks if mark.kind in SAYS_READ]
    return marks


def find_marks(path: str) -> list[Mark]:
    """Return the name's marks from left to right. A file of reads that lost their mates in trimming has none."""
    name = stem(path)
    fastq = is_fastq(path)
    if _UNPAIRED.search(name):
        return []
    marks = sorted(_marks(name, fastq), key=lambda mark: mark.start)
    if echo := _ECHO.search(name):
        plain = name[: echo.start("value") - 1] + name[echo.end() :]
        before = [m for m in _marks(plain, fastq) if m.end <= echo.start() and m.number == int(echo["value"])]
        if before:
            last = max(before, key=lambda mark: mark.start)
            echoed = replace(last, template=f"{last.template}\0", echoed=True)
            return [echoed, *(mark for mark in marks if mark.start == echo.start("value"))]
    return marks


def _marks(name: str, fastq: bool) -> list[Mark]:
    marks = {mark.start: mark for mark in _delimited_marks(name, fastq)}
    trusted = [mark.start for mark in marks.values() if mark.kind in (*SAYS_READ, Kind.NUMBER)]
    loose = [(_LOOSE_LABEL, 0)]
    if fastq:
        loose += [(_JOINED_LABEL, 0), (_JOINED_WORD, 0), *((one, max(trusted, default=0)) for one in _FAINT)]
    for pattern, start in loose:
        for found in pattern.finditer(name, start):
            label = name[found.start() : found.start("value")].lstrip("._ -").lower()
            marks.setdefault(found.start("value"), _mark(found, Kind.POSSIBLE, label))
    return list(marks.values())


def _mark(found: re.Match[str], kind: Kind, label: str) -> Mark:
    head, tail, value = found.string[: found.start()], found.string[found.end() :], found["value"]
    before = found.groupdict().get("before", "")
    # Text that was joined to the mark takes its separator: a_R1trimmed is of the pair a_trimmed.
    rest = before + tail if tail[:1].isalnum() else tail
    pair = head + rest if head else rest.lstrip("._ -")
    template = f"{head}\0{before}{label}\0{tail}"
    return Mark(kind, word_number(value) or int(value), *found.span("value"), template, pair)


def _delimited_marks(name: str, fastq: bool) -> Iterator[Mark]:
    for found in _LABELLED.finditer(name):
        label = found["label"].lower()
        if label == "i":
            yield _mark(found, Kind.INDEX, "r")
        elif label != "f" or fastq:
            yield _mark(found, Kind.CERTAIN if _is_illumina(found) else Kind.READ, label.replace("f", "r"))
    for found in _BARE.finditer(name):
        if kind := _bare_kind(found, fastq):
            yield _mark(found, kind, found["paired"] or "")
    if fastq:
        for found in _WORD.finditer(name):
            says_read = found["value"].lower() in ("forward", "reverse", "fwd", "rev")
            yield _mark(found, Kind.READ if says_read else Kind.POSSIBLE, "word")


def _is_illumina(found: re.Match[str]) -> bool:
    head, tail = found.string[: found.start()], found.string[found.end() :]
    return bool(re.search(r"_(S\d+|L\d{3})\Z", head, re.I) and re.match(rf"_\d{{3}}{_END}", tail))


def _bare_kind(found: re.Match[str], fastq: bool) -> Kind | None:
    head, tail = found.string[: found.start()], found.string[found.end() :]
    last = found["before"] in ("_", ".") and bool(_PROCESSED.fullmatch(tail))
    if last and _ACCESSION.fullmatch(head):
        return Kind.CERTAIN
    if not fastq and not last:
        return None
    if _COUNTED.search(head):
        return Kind.COUNTER
    return Kind.NUMBER if fastq and last else Kind.POSSIBLE
