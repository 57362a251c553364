"""Finds the two parameters of an app that take the reads of a pair, and checks the files given to them."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import permutations

from lidc_agent.client.samples.globs import identity
from lidc_agent.client.samples.mates import are_mates
from lidc_agent.client.samples.read_marks import SAYS_READ, find_marks, is_fastq, read_marks
from lidc_agent.protocol.offer import Offer

_COUNTERPARTS = {"1": "2", "forward": "reverse", "fwd": "rev", "left": "right", "first": "second"}
_READ_WORDS = re.compile(r"r|reads?|mates?|fq|fastq|pair|pe|end|forward|fwd")


def mate_params(offer: Offer, paths: Sequence[str]) -> list[tuple[str, str]]:
    """Each pair of parameters for a first and a second mate, such as `r1` and `r2`, or `fwd` and `rev`.

    Names such as `in1` and `in2` do not say that they take reads, so they count only if the files are FASTQ.
    """
    keys = tuple(key for key, param in offer.params.items() if param.type in ("file", "files"))
    return [
        (first, second)
        for first, second in _counterparts(keys)
        if any(map(_READ_WORDS.fullmatch, _words(first))) or (paths and all(map(is_fastq, paths)))
    ]


def mate_problem(offer: Offer, params: Mapping[str, Sequence[str]]) -> str | None:
    """Say why the files of one job cannot be right: a file is its own mate, or the mates are out of step."""
    files = {
        key: {identity(path): path for path in paths}
        for key, paths in params.items()
        if offer.params[key].type in ("file", "files")
    }
    for key, distinct in files.items():
        if len(distinct) < len(params[key]):
            seen: dict[object, int] = {}
            for index, path in enumerate(params[key]):
                if (earlier := seen.setdefault(identity(path), index)) != index:
                    return f"{key!r} has {_twice(params[key][earlier], path)}; correct one of them"
    for first, second in permutations(files, 2):
        paired = (first, second) in mate_params(offer, [*params[first], *params[second]])
        for file, path in files[first].items():
            # One file may rightly be both the query and the reference, but not when it is half of a pair.
            if file in files[second] and (paired or _is_marked_read(path)):
                return (
                    f"{first!r} and {second!r} have {_twice(path, files[second][file])}, "
                    "and a file cannot be its own mate; correct one of them"
                )
        if paired and (problem := step_problem(params[first], params[second])):
            return problem
        for one, two in zip(params[first], params[second], strict=True) if paired else ():
            if _are_swapped(one, two):
                return (
                    f"{first!r} has the second read, {one}, and {second!r} has the first, {two}; "
                    "swap them, or rename the files if their names mislead"
                )
    return None


def step_problem(firsts: Sequence[str], seconds: Sequence[str]) -> str | None:
    """Say why the first reads of several lanes do not line up with the second reads."""
    if len(firsts) != len(seconds):
        return (
            f"there are {len(firsts)} files of first reads and {len(seconds)} of second reads, "
            "so the mates would be out of step; give each file its mate"
        )
    # If the names of some lanes show that they are mates, those of the other lanes must too.
    strays = [(one, two) for one, two in zip(firsts, seconds, strict=True) if not are_mates(one, two)]
    if strays and any(are_mates(one, two) for one in firsts for two in (seconds[0], strays[0][1])):
        return (
            f"{' and '.join(strays[0])} would be mates, but their names differ; give each file its own mate"
        )
    return None


@cache
def _counterparts(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    pairs = []
    for first, second in permutations(keys, 2):
        ones, twos = _words(first), _words(second)
        differences = [(one, two) for one, two in zip(ones, twos, strict=False) if one != two]
        opposite = (
            len(ones) == len(twos) and len(differences) == 1 and differences[0] in _COUNTERPARTS.items()
        )
        if opposite or twos == [*ones, "2"] or (ones, twos) in ((["reads"], ["mates"]), (["read"], ["mate"])):
            pairs.append((first, second))
    return pairs


def _words(key: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", key)]


def _are_swapped(first: str, second: str) -> bool:
    ones = {mark.template for mark in read_marks(second) if mark.number == 1}
    return any(mark.number == 2 and mark.template in ones for mark in read_marks(first))


def _is_marked_read(path: str) -> bool:
    return is_fastq(path) and any(mark.kind in SAYS_READ for mark in find_marks(path))


def _twice(path: str, other: str) -> str:
    return f"the same file, {path}" if path == other else f"the same file under two names, {path} and {other}"
