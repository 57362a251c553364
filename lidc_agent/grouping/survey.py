"""Chooses which hosts a newcomer probes, and estimates the RTT of a pair that nobody has probed.

A host is known by its tag, a hash of its name. Tags in ascending order are the order of rank: the first are the
landmarks, so every host picks the same ones with no election.
"""

import heapq
import math
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice

LANDMARKS = 7
BUDGET = 40
_ROUNDS = 4
# Hosts that crashed for good keep their rank. Trying more than this many would leave no probes for neighbours.
_CANDIDATES = 4 * LANDMARKS


def tag_of(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Place:
    """All that a host has measured, in milliseconds."""

    landmarks: Mapping[str, float]
    others: Mapping[str, float]

    def rtt_ms(self, tag: str) -> float | None:
        return self.others.get(tag, self.landmarks.get(tag))


def landmark_gaps(one: Place, other: Place) -> list[float]:
    """How much their times differ to each landmark that they share, the least first."""
    return sorted(
        abs(ms - other.landmarks[tag]) for tag, ms in one.landmarks.items() if tag in other.landmarks
    )


def apart(one: Place, other: Place) -> float:
    """How unlike their coordinates are. The worst landmark is left out, since one detour is common."""
    gaps = landmark_gaps(one, other)
    gaps = gaps[:-1] if len(gaps) > 3 else gaps
    return sum(gaps) / len(gaps) if gaps else math.inf


def estimate(tags: tuple[str, str], one: Place, other: Place) -> float | None:
    """The RTT that either host measured, or else an estimate from the triangle inequality over shared peers."""
    if measured := [ms for ms in (one.rtt_ms(tags[1]), other.rtt_ms(tags[0])) if ms is not None]:
        return max(measured)
    pairs = [
        (ms, theirs)
        for mine in (one.landmarks, one.others)
        for tag, ms in mine.items()
        if (theirs := other.rtt_ms(tag)) is not None
    ]
    if not pairs:
        return None
    gaps = sorted(abs(a - b) for a, b in pairs)
    least, most = gaps[-2 if len(gaps) > 3 else -1], min(a + b for a, b in pairs)
    return min(most, 1.5 * least + 1)


def survey(
    me: str, ranked: Iterable[str], places: Mapping[str, Place], within_ms: float
) -> Generator[list[str], Mapping[str, float], Place]:
    """Yields hosts to probe, and is sent the times of those that answered. At most BUDGET are asked.

    It probes the landmarks first, then the hosts whose RTTs to the landmarks are most like its own, and then the
    neighbours that the nearest of those have measured.
    """
    order = list(ranked)
    asked = {me}
    landmarks: dict[str, float] = {}
    candidates = iter(order[:_CANDIDATES])
    while batch := list(islice(candidates, LANDMARKS - len(landmarks))):
        asked.update(batch)
        if me in batch:
            landmarks[me] = 0.0
        landmarks |= yield [tag for tag in batch if tag != me]
    others: dict[str, float] = {}
    found = Place(landmarks, others)
    likeness = {tag: apart(found, places[tag]) if tag in places else math.inf for tag in order}
    for rounds_left in range(_ROUNDS, 0, -1):
        guesses = {tag: 2 * gap for tag, gap in likeness.items() if tag not in asked}
        near = {tag: ms for tag, ms in {**found.landmarks, **others}.items() if ms <= 2 * within_ms}
        ways = [
            (tag, near[middle] + places[tag].others[middle])
            for tag in guesses.keys() & places.keys()
            for middle in near.keys() & places[tag].others.keys()
        ]
        ways += [
            (tag, near[m] + onward)
            for m in near.keys() & places.keys()
            for tag, onward in places[m].others.items()
        ]
        for tag, ms in ways:
            if tag in guesses:
                guesses[tag] = min(guesses[tag], 0.7 * ms)
        batch = heapq.nsmallest(
            -(-(BUDGET + 1 - len(asked)) // rounds_left), guesses, key=lambda t: (guesses[t], t)
        )
        if batch:
            asked.update(batch)
            others |= yield batch
    return found
