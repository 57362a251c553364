"""Finds a read that is paired with another sample's, as after one column of a sheet was sorted.

Two mates need not have matching names. They are refused only when the file that is named as the mate of one of
them is used elsewhere in the batch, or when one file is the mate of two others.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, permutations, product

from lidc_agent.client.samples.mate_params import mate_params
from lidc_agent.client.samples.read_marks import SAYS_READ, Mark, is_fastq, read_marks
from lidc_agent.client.samples.sample import Sample, refuse
from lidc_agent.protocol.offer import Offer


@dataclass(frozen=True)
class _Read:
    """A file that a sample uses as one read of a pair."""

    path: str
    marks: list[Mark]
    place: str
    key: str

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    def is_named_like(self, other: "_Read") -> bool:
        numbers = {mark.template: mark.number for mark in other.marks}
        return any(numbers.get(mark.template, mark.number) != mark.number for mark in self.marks)


_Pair = tuple[_Read, _Read]
# Index the reads that have a mark by folder, template and number. A folder of None matches any folder.
_Index = dict[tuple[str | None, str, int], _Read]


def check_crossed_mates(samples: Sequence[Sample], offer: Offer) -> None:
    reads = list[_Read]()
    pairs = list[_Pair]()
    for sample in samples:
        by_key = _reads(sample, offer)
        reads += chain.from_iterable(by_key.values())
        pairs += _pairs(by_key, offer)
    named_alike = [pair for pair in pairs if pair[0].is_named_like(pair[1])]
    matched = {read.path: mate for pair in named_alike for read, mate in (pair, pair[::-1])}
    index: _Index = {}
    for read in reads:
        for mark in read.marks:
            index[read.folder, mark.template, mark.number] = read
            if read.path not in matched:
                index[None, mark.template, mark.number] = read
    crossed = [problem for pair in pairs if (problem := _crossed_problem(pair, index, matched))]
    refuse(crossed or list(_shared_problems(pairs, offer)))


def _reads(sample: Sample, offer: Offer) -> dict[str, list[_Read]]:
    return {
        key: [_Read(path, read_marks(path), sample.place, key) for path in paths]
        for key, paths in sample.params.items()
        if offer.params[key].type in ("file", "files")
    }


def _pairs(by_key: dict[str, list[_Read]], offer: Offer) -> Iterator[_Pair]:
    """The files that one job would take for mates."""
    left = dict(by_key)
    for first, second in permutations(by_key, 2):
        if (first, second) in mate_params(offer, [read.path for read in (*by_key[first], *by_key[second])]):
            yield from zip(by_key[first], by_key[second], strict=False)
            left[first] = left[second] = []
    for reads in left.values():
        yield from _pairs_in_list([read for read in reads if read.marks and is_fastq(read.path)])


def _pairs_in_list(reads: list[_Read]) -> list[_Pair]:
    """In one parameter, mates alternate, or all the first reads come before all the second."""
    half = len(reads) // 2
    for ones, twos in ((reads[::2], reads[1::2]), (reads[:half], reads[half:])):
        if len(ones) == len(twos) and all(map(_Read.is_named_like, ones, twos)):
            return list(zip(ones, twos, strict=True))
    # Which mark is the read's is not known, so try the last of each name and then the first.
    for end in (-1, 0):
        ones, twos = ([read for read in reads if read.marks[end].number == number] for number in (1, 2))
        if ones and len(ones) == len(twos):
            return list(zip(ones, twos, strict=True))
    return []


def _crossed_problem(pair: _Pair, index: _Index, matched: dict[str, _Read]) -> str | None:
    """Say why this pair looks crossed. `matched` maps each file to its mate, for the pairs whose names do match."""
    alike = pair[0].is_named_like(pair[1])
    if alike and pair[0].folder == pair[1].folder:
        return None
    for read, partner in (pair, pair[::-1]):
        # With a folder for each sample, a/R1.fq and b/R2.fq are named alike, and only a/R2.fq shows the mistake.
        for folder, mark in product([read.folder] if alike else [read.folder, None], read.marks):
            mate = index.get((folder, mark.template, 3 - mark.number))
            if folder is None:
                mate = matched.get(read.path, mate)
            # Bare numbers down one column count samples.
            if mate and (mark.kind in SAYS_READ or mate.key == partner.key):
                return (
                    f"{read.place}: {read.path} is paired with {partner.path}, but its mate by name is "
                    f"{mate.path}, in {mate.place}; give each file its own mate, or rename the files if "
                    "their names mislead"
                )
    return None


def _shared_problems(pairs: list[_Pair], offer: Offer) -> Iterator[str]:
    # Parameters such as `in1` and `in2` may be a sample and the control that all samples share.
    mate_keys = set(chain.from_iterable(mate_params(offer, [])))
    partners: dict[str, _Read] = {}
    for pair in pairs:
        for read, partner in (pair, pair[::-1]) if {pair[0].key, pair[1].key} <= mate_keys else ():
            earlier = partners.setdefault(read.path, partner)
            if earlier.path != partner.path and not all(map(read.is_named_like, (earlier, partner))):
                yield (
                    f"{read.place}: {read.path} is the mate of {partner.path}, and also of {earlier.path} in "
                    f"{earlier.place}; give each file its own mate"
                )
