"""Which files are paired reads, by their names."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass

from lidc_agent.client.sample import refuse, stem

_MARKS = (
    re.compile(r"(?P<head>.*)(?P<mark>(?:^|[._-])[Rr])(?P<number>[0-9]+)(?P<tail>(?:[._-].*)?)"),
    re.compile(r"(?P<head>.+)(?P<mark>[._])(?P<number>[0-9]+)(?P<tail>(?:\.[A-Za-z].*)?)"),
)
# Without a lane or a chunk number, `_S1` is more likely the user's own than Illumina's.
_ILLUMINA = re.compile(r"(_S\d+)?_L\d{3}(_\d{3})?(?![^._-])|(_S\d+)_\d{3}(?![^._-])")


@dataclass(frozen=True)
class Mate:
    folder: str
    # The name less the mark, which only its partner shares.
    pair: str
    mark: str
    number: str

    @property
    def sample(self) -> str:
        return _ILLUMINA.sub("", self.pair)

    @property
    def lanes(self) -> tuple[str, str]:
        """What the lanes of one sample share. Two samples of one name differ in their `_S` numbers."""
        return self.folder, _ILLUMINA.sub(r"\1\3", self.pair)


def find_mates(paths: list[str]) -> dict[str, Mate]:
    """The files marked 1 or 2. A mark that goes on to other numbers counts samples, and not mates."""
    marked, numbers = {}, defaultdict(set)
    for path in paths:
        if found := _MARKS[0].fullmatch(stem(path)) or _MARKS[1].fullmatch(stem(path)):
            pair = found["head"] + found["tail"]
            mate = marked[path] = Mate(os.path.dirname(path), pair, found["mark"], found["number"])
            numbers[mate.folder, pair, mate.mark].add(mate.number)
    counting = {mark for (*_, mark), seen in numbers.items() if seen & {"1", "2"} and seen - {"1", "2"}}
    return {path: m for path, m in marked.items() if m.number in ("1", "2") and m.mark not in counting}


def are_paired(mates: dict[str, Mate]) -> bool:
    return len({(m.folder, m.pair, m.number) for m in mates.values()}) > len(
        {(m.folder, m.pair) for m in mates.values()}
    )


def check_partners(mates: dict[str, Mate]) -> None:
    pairs = defaultdict(list)
    for path, mate in mates.items():
        pairs[mate.folder, mate.pair].append(path)
    refuse(
        [
            f"{paths[0]} has no mate, though other samples are paired; add it, or narrow the pattern"
            if len(paths) == 1
            else f"{' and '.join(paths)} are not one first mate and one second; narrow the pattern"
            for paths in pairs.values()
            if sorted(mates[path].number for path in paths) != ["1", "2"]
        ]
    )
