"""Handles braces around a read number, as in `*_{1,2}.fq`: reads them in a pattern, and suggests them in errors."""

import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from lidc_agent.client.samples.globs import BRACES, Globs
from lidc_agent.client.samples.mates import Reading
from lidc_agent.client.samples.read_marks import Mark, word_number
from lidc_agent.client.samples.sample import base_name, stem

MAX_PROPOSED = 8


def stated_reads(patterns: Sequence[str], globs: Globs) -> dict[str, int]:
    """Return each file's read number, where its pattern gives it: `*_{1,2}.fq`, `*_[12].fq`, or two patterns."""
    numbers = defaultdict(set)
    for number, pattern in _by_read(patterns):
        for path in globs.find(pattern):
            numbers[path].add(number)
    return {path: min(found) for path, found in numbers.items() if len(found) == 1}


def _by_read(patterns: Sequence[str]) -> Iterator[tuple[int, str]]:
    if len(patterns) == 2 and len(patterns[0]) == len(patterns[1]):
        differences = [one + two for one, two in zip(*patterns, strict=True) if one != two]
        if differences in (["12"], ["21"]):
            yield from zip(map(int, differences[0]), patterns, strict=True)
            return
    for pattern in patterns:
        pattern = re.sub(r"\[1-?2\]", "{1,2}", pattern)
        groups = [found for found in BRACES.finditer(pattern) if all(map(_number, found[1].split(",")))]
        if len(groups) == 1:
            for choice in groups[0][1].split(","):
                yield _number(choice), pattern[: groups[0].start()] + choice + pattern[groups[0].end() :]


def _number(choice: str) -> int:
    found = re.fullmatch(r"[^0-9]*0*([1-4])[^0-9]*", choice)
    return int(found[1]) if found else word_number(choice)


def explain(
    readings: dict[str, list[Reading]],
    key: str,
    patterns: Sequence[str],
    globs: Globs,
    works: Callable[[list[str]], bool],
) -> list[str]:
    """Return the lines of an error about ambiguous mates. It suggests only patterns that pass `works`."""
    matched = {path for pattern in patterns for path in globs.find(pattern)}
    example = max(readings, key=lambda path: len(readings[path]))
    proposals = {}
    for index, reading in enumerate(readings[example]):
        picked = {path: ways[min(index, len(ways) - 1)] for path, ways in readings.items()}
        # With R1, R2 and R3, she may want the pair alone, or all three.
        for most in sorted({2, max(reading.numbers)}):
            family = [base_name(path) for path, mark in reading.family.items() if mark.number <= most]
            for braced in _candidates(picked, most, patterns, globs) if len(family) > 1 else ():
                found = {path for pattern in braced for path in globs.find(pattern)}
                wanted = {path for path, one in picked.items() if one.mark.number <= most}
                # Her own patterns stay if there are files that only they match.
                whole = [*patterns, *braced] if matched - found - readings.keys() else braced
                if len(braced) <= MAX_PROPOSED and wanted <= found <= matched and works(whole):
                    words = (shlex.quote(f"{key}={one}" if key else one) for one in whole)
                    proposals[" and ".join(family)] = " ".join(f"--each {word}" for word in words)
                    break
    return [
        f"the name of {example} can be read in more than one way, so it is not clear which files are mates",
        *(f"if {family} go together, write {words}" for family, words in proposals.items()),
        sheet_advice(key, patterns),
    ]


def sheet_advice(key: str, patterns: Sequence[str]) -> str:
    if key and all(re.fullmatch(r"[\w./*?{},\[\]-]+", one) and "**" not in one for one in patterns):
        listing = f"printf '%s\\n' {key} {' '.join(patterns)} > files.csv"
        return f"if each file is a sample by itself, run `{listing}` and write --each files.csv"
    return "otherwise list the files in a sheet, with a row for each sample"


def pair_ending(path: str, mark: Mark) -> str:
    """A pattern for both mates of pairs that are named like this file."""
    name = base_name(path)
    return f"*{name[_label_start(mark) : mark.start]}{{1,2}}{_escape(name[mark.end :])}"


def _candidates(
    picked: dict[str, Reading], most: int, patterns: Sequence[str], globs: Globs
) -> Iterator[list[str]]:
    """Sets of patterns with braces round the picked marks, from the shortest to the most exact."""
    folders = {}
    for pattern in patterns:
        folders.update(dict.fromkeys(globs.find(pattern), os.path.dirname(pattern)))
    heads = [base_name(path)[: _label_start(one.mark)] for path, one in picked.items()]
    shared = "".join(
        same[0] for same in takewhile(lambda some: len(set(some)) == 1, zip(*heads, strict=False))
    )
    # Each candidate has a prefix before the mark (None: each file's own), and the rest is literal or a wildcard.
    for start, spelt in (("*", False), ("*", True), (f"{_escape(shared)}*", True), (None, True)):
        braced = {
            os.path.join(folders[path], (start or _escape(head)) + _from_mark(path, reading, most, spelt))
            for (path, reading), head in zip(picked.items(), heads, strict=True)
            if sum(number <= most for number in reading.numbers) > 1
        }
        yield sorted(braced)


def _from_mark(path: str, reading: Reading, most: int, spelt: bool) -> str:
    """The end of a pattern for `wt_R1_1.fq`: `_R{1,2}_*.fq`, or `_R{1,2}_?.fq` if it is spelt out."""
    name = base_name(path)
    mark = reading.mark
    values = {one.number: base_name(other)[one.start : one.end] for other, one in reading.family.items()}
    choices = ",".join(value for number, value in sorted(values.items()) if number <= most)
    rest, extension = name[mark.end : len(stem(path))], name[len(stem(path)) :]
    tail = re.sub("[0-9]", "?", _escape(rest)) if spelt or not rest else f"{rest[0]}*"
    return f"{name[_label_start(mark) : mark.start]}{{{choices}}}{tail}{_escape(extension)}"


def _label_start(mark: Mark) -> int:
    """Where the `_R` of `a_R1` starts."""
    return mark.template.index("\0")


def _escape(text: str) -> str:
    return re.sub("[{}]", "?", glob.escape(text))
