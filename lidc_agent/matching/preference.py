"""The order of preference among the clusters that match."""

import random
from dataclasses import dataclass

from lidc_agent.classad import Ad, as_rank, parse
from lidc_agent.errors import UsageError
from lidc_agent.protocol.identity import Principal

# RTTs this close to the nearest are a tie: the difference is noise beside a job's run time.
TIE_MS, TIE_FACTOR = 2.0, 1.25
# Expected finishes this close are a tie too: an estimate is no better than that.
TIE_S, TIE_PART = 1.0, 0.1
ONLY_MATCH, ONLY_WITH_ROOM = "the only cluster that matches", "the only match with room now"


def just_sooner(finish_s: float) -> float:
    return finish_s - max(TIE_S, TIE_PART * finish_s)


def is_sooner(finish_s: float, than_s: float) -> bool:
    return finish_s < just_sooner(than_s)


def rank_of(expression: str, my: Ad, target: Ad) -> float:
    try:
        return as_rank(parse(expression).evaluate(my, target)) if expression else 0.0
    except UsageError:
        return 0.0


@dataclass(frozen=True)
class Candidate:
    """A cluster that matches the job, with what is known about running it there."""

    cluster: Principal
    free: bool
    rank: float
    rtt_ms: float | None
    own: bool = False
    # The expected wait, if it has a place in its own queue.
    queue_wait_s: int | None = None
    # Which of the job's sizes.
    option: int = 0
    in_our_group: bool = False
    # From its start there: the transfer of the inputs that it lacks, and the run.
    takes_s: float = 0.0

    @property
    def finish_s(self) -> float:
        return self.takes_s + (0 if self.free else self.queue_wait_s or 0)


def best(candidates: list[Candidate], rng: random.Random) -> tuple[Candidate, str]:
    """Choose one that can start the job now or else queue it, then by rank, by the order of its sizes, by the
    expected finish, and by nearness; and say why.
    """
    free = [c for c in candidates if c.free]
    left = free or [c for c in candidates if c.queue_wait_s is not None] or candidates
    why = ONLY_WITH_ROOM if free else "the only match with a place in its queue"
    if len({c.cluster for c in candidates}) == 1:
        why = ONLY_MATCH
    top = max(c.rank for c in left)
    if any(c.rank != top for c in left):
        left, why = [c for c in left if c.rank == top], f"the best by the job's rank ({top:g})"
    first = min(c.option for c in left)
    left = [c for c in left if c.option == first]
    earliest = min(c.finish_s for c in left)
    if any(is_sooner(earliest, c.finish_s) for c in left):
        left, why = [c for c in left if not is_sooner(earliest, c.finish_s)], "the earliest expected finish"
    if len(left) > 1:
        left = [c for c in left if c.own or c.in_our_group] or left
        nearest = min((c.rtt_ms for c in left if c.rtt_ms is not None), default=None)
        if own := [c for c in left if c.own]:
            left = own
        elif nearest is not None:
            left = [c for c in left if c.rtt_ms is not None and c.rtt_ms <= nearest * TIE_FACTOR + TIE_MS]
        why = "the nearest match" if len(left) == 1 else f"one of {len(left)} equally near matches"
    return rng.choice(left), why
