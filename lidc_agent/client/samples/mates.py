"""Decides which files are the reads of one pair, from their names alone.

A mark's *family* is the files of one folder whose names differ only in that mark. A family numbered 1 and 2
may be a pair, and one that goes on to other numbers counts samples or replicates. When a file is in two
families that may be pairs, or in one that we cannot trust, we do not choose. We raise `Ambiguous`, and the
user says where the mark is by putting braces round it in her pattern.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lidc_agent.client.samples.read_marks import SAYS_READ, Kind, Mark, find_marks
from lidc_agent.client.samples.sample import refuse, stem
from lidc_agent.errors import UsageError

# A run gives at most four reads of one fragment.
MAX_READS = 4


@dataclass(frozen=True)
class Reading:
    """One way to read a file's name: its mark, and the files that would then go together."""

    mark: Mark
    family: Mapping[str, Mark]

    @property
    def numbers(self) -> set[int]:
        return {mark.number for mark in self.family.values()}

    @property
    def is_pair(self) -> bool:
        return self.numbers == {1, 2}

    @property
    def counts_samples(self) -> bool:
        most = MAX_READS if self.mark.kind in SAYS_READ else 2
        # The length comes first, so that a family of thousands is not walked once for each of its files.
        return len(self.family) > 4 * MAX_READS or not all(1 <= number <= most for number in self.numbers)

    def agrees_with(self, stated: Mapping[str, int]) -> bool:
        return all(stated.get(path) == mark.number for path, mark in self.family.items())


class Ambiguous(Exception):
    """The file names can be paired in more than one way, so the user must choose."""

    def __init__(self, readings: dict[str, list[Reading]]) -> None:
        # For each file in doubt, the ways in which it could have mates, from the end of its name.
        self.readings = readings


def find_mates(paths: Sequence[str], stated: Mapping[str, int]) -> dict[str, Mark]:
    """Return the mark of each file that is a read of a sample, and refuse a read that lacks its mate.

    `stated` has the read's number for the files whose pattern gives it, as `*_{1,2}.fq` does. It only settles
    doubts, because braces also pick samples: `wt_{1,2}_R?.fq`.
    """
    marks = {path: find_marks(path) for path in paths}
    readings = _readings(marks)
    templates = {(os.path.dirname(path), one.mark.template) for path in paths for one in readings[path]}
    indexes = {
        path: mark
        for path in paths
        for mark in marks[path]
        if mark.kind is Kind.INDEX and (os.path.dirname(path), mark.template) in templates
    }
    chosen = _choose({path: readings[path] for path in paths if path not in indexes}, stated)
    mates = _checked(chosen)
    used = {(os.path.dirname(path), mark.template) for path, mark in mates.items()}
    return mates | {path: m for path, m in indexes.items() if (os.path.dirname(path), m.template) in used}


def look_paired(paths: Sequence[str]) -> bool:
    readings = _readings({path: find_marks(path) for path in paths})
    return any(_is_trusted(one) and one.is_pair for ways in readings.values() for one in ways)


def find_partners(paths: Sequence[str], others: Sequence[str]) -> dict[str, Mark]:
    """For a pattern such as `r1=*_R1.fq`: the mark by which each file differs from one of another pattern.

    It must be the same read in all of them. Otherwise the numbers belong to the samples' names.
    """
    theirs = defaultdict(set)
    stems = set(map(stem, others))
    for other in others:
        for mark in find_marks(other):
            theirs[mark.template].add((mark.kind is Kind.INDEX, mark.number))
    partnered = {}
    for path in paths:
        marks = [] if stem(path) in stems else find_marks(path)
        if marks := [mark for mark in marks if mark.number <= MAX_READS and mark.template in theirs]:
            partnered[path] = [mark for mark in marks if not mark.echoed] or marks
    mine = {mark.template for marks in partnered.values() for mark in marks}
    numbers = {mark.number for marks in partnered.values() for mark in marks}
    shared = any(mark.template in mine for path in paths if stem(path) in stems for mark in find_marks(path))
    if shared or len(numbers) != 1 or any(len(marks) > 1 for marks in partnered.values()):
        return {}
    return {path: marks[0] for path, marks in partnered.items()}


def are_mates(first: str, second: str) -> bool:
    """Whether the two names differ only in a mark."""
    numbers = {mark.template: mark.number for mark in find_marks(second)}
    return any(numbers.get(mark.template, mark.number) != mark.number for mark in find_marks(first))


def _readings(marks: dict[str, list[Mark]]) -> dict[str, list[Reading]]:
    families = defaultdict[tuple[str, str], dict[str, Mark]](dict)
    readings: dict[str, list[Reading]] = {path: [] for path in marks}
    for path, found in marks.items():
        for mark in found:
            if mark.kind is not Kind.INDEX:
                family = families[os.path.dirname(path), mark.template]
                family[path] = mark
                readings[path].append(Reading(mark, family))
    return readings


def _choose(readings: dict[str, list[Reading]], stated: Mapping[str, int]) -> dict[str, Reading]:
    plausible = {path: _plausible(ways) for path, ways in readings.items()}
    # Beside wt_1, wt_2 and wt_3, the files ko_1 and ko_2 may well be two replicates too.
    counting = {
        one.mark.kind
        for path, ways in readings.items()
        if not plausible[path]
        for one in ways
        if one.mark.number <= 3
    }
    chosen, doubts = {}, {}
    for path, ways in plausible.items():
        paired = [one for one in reversed(ways) if len(one.numbers) > 1]
        if not paired:
            if trusted := [one for one in ways if _is_trusted(one) and one.mark.kind not in counting]:
                chosen[path] = max(reversed(trusted), key=lambda one: one.mark.kind in SAYS_READ)
        elif len(ways) == 1 and _is_clear(ways[0], counting):
            chosen[path] = ways[0]
        else:
            doubts[path] = paired
    if doubts:
        for path, ways in plausible.items():
            agreed = [one for one in doubts.get(path, ways) if one.agrees_with(stated)]
            if len(agreed) == 1 and (path in doubts or path not in chosen):
                chosen[path] = agreed[0]
                doubts.pop(path, None)
    if doubts:
        raise Ambiguous(doubts)
    return chosen


def _plausible(ways: list[Reading]) -> list[Reading]:
    """Drop the marks in a name that clearly are not read numbers."""
    ways = [one for one in ways if not one.counts_samples]
    if ways and ways[0].mark.echoed:
        # In s_1_val_1, beside s_1_val_2, the first number is a part of the sample's name.
        return ways[-1:] if ways[-1].is_pair else ways[:1]
    if certain := [one for one in ways if one.mark.kind is Kind.CERTAIN]:
        return certain[-1:]
    if not ways:
        return []
    *earlier, last = ways
    if last.mark.kind is Kind.READ:
        # In wt_1_R2, the bare number is a part of the sample's name.
        earlier = [one for one in earlier if one.mark.kind is Kind.READ and len(one.numbers) > 1]
    if _is_trusted(last) and last.is_pair:
        # In wt_R3_1, beside wt_R1_1 and wt_R2_1, the R counts replicates.
        earlier = [one for one in earlier if max(one.numbers) <= 2]
    ways = [*earlier, last]
    if any(_is_trusted(one) and one.is_pair for one in ways):
        ways = [one for one in ways if one.mark.kind is not Kind.COUNTER]
    return [one for one in ways if _is_trusted(one) or len(one.numbers) > 1 or len(ways) == 1]


def _is_trusted(reading: Reading) -> bool:
    return reading.mark.kind in (*SAYS_READ, Kind.NUMBER) and not reading.counts_samples


def _is_clear(reading: Reading, counting: set[Kind]) -> bool:
    kind = reading.mark.kind
    return kind is Kind.CERTAIN or (_is_trusted(reading) and reading.is_pair and kind not in counting)


def _checked(chosen: dict[str, Reading]) -> dict[str, Mark]:
    """Refuse pairs that lack a read. If there are no pairs, keep the marks of single-end reads."""
    if any(len(one.numbers) > 1 for one in chosen.values()):
        refuse([problem for path, one in chosen.items() if (problem := _pair_problem(path, one, chosen))])
        marks = {path: one.mark for path, one in chosen.items()}
    else:
        _check_single_end(chosen)
        marks = {path: one.mark for path, one in chosen.items() if one.mark.kind in SAYS_READ}
    by_read = defaultdict(list)
    for path, mark in marks.items():
        by_read[os.path.dirname(path), mark.pair, mark.number].append(path)
    refuse(
        [
            f"{' and '.join(paths)} are named as the same read of one sample; narrow the pattern"
            for paths in by_read.values()
            if len(paths) > 1
        ]
    )
    return marks


def _check_single_end(chosen: dict[str, Reading]) -> None:
    """The reads of a single-end run all have one number, unless it is a bare one that tells samples apart."""
    first: dict[str, str] = {}
    for path, one in chosen.items():
        alike = "" if one.mark.kind in SAYS_READ else stem(path).lower().replace("2", "1")
        if chosen[other := first.setdefault(alike, path)].mark.number != one.mark.number:
            raise UsageError(
                f"{other} and {path} are marked as different reads, but neither has a mate of its own name in "
                "its folder; add the mates, narrow the pattern, or list the files in a sheet"
            )


def _pair_problem(path: str, reading: Reading, chosen: dict[str, Reading]) -> str | None:
    if len(reading.numbers) == 1:
        return f"{path} has no mate, though other samples are paired; add it, or narrow the pattern"
    if any(other not in chosen or chosen[other].family is not reading.family for other in reading.family):
        return f"{path} is named like a mate of files that are paired another way; list the files in a sheet"
    return None
