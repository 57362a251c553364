"""Gets a gang a reservation at each cluster of a set, so that all its parts can be granted at once. No I/O.

Two gangs that each hold room which the other needs would wait for ever. So all homes put clusters in the same
order, by their tags, and a gang that waits at one cluster holds room only at those that come before it.

Room that is held stays idle. A gang that has held room in vain therefore backs off for a while, and may hold it for
longer the next time.
"""

from collections.abc import Collection, Iterator
from itertools import count
from typing import NamedTuple

from lidc_agent.home.events import Granted
from lidc_agent.home.job import Estimate, JobRecord
from lidc_agent.home.scheduler.actions import (
    ASK_AGAIN_S,
    Action,
    ChooseSet,
    GrantGang,
    Prolong,
    Release,
    Reserve,
)
from lidc_agent.home.scheduler.queue import Queue, Target
from lidc_agent.matching.preference import Candidate
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Note
from lidc_agent.protocol.placement import LONGEST_HOLD_S, RESERVATION_S, Slot
from lidc_agent.protocol.request import job_id
from lidc_agent.protocol.sets import Part
from lidc_agent.trust.chain import Identity

PROLONG_EVERY_S = RESERVATION_S / 3
FIRST_HOLD_S = 60.0
# A gang backs off for this many times as long as it held room in vain.
BACK_OFF_FACTOR = 4
# A search is counted and not timed, so that a simulation repeats. This many steps take some tenths of a second.
SEARCH_STEPS = 100
# One search among the clusters with room, and one among all that match.
_SEARCHES_KEPT = 2


class Wait(NamedTuple):
    pause_s: float
    reason: str
    # No set of the matching clusters meets the gang's conditions.
    has_no_set: bool = False


class GangScheduler:
    """For the one job of a gang's queue."""

    def __init__(self, queue: Queue, view: View) -> None:
        # The cluster at which the gang waits for its turn.
        self.waits_at: Principal | None = None
        self._queue = queue
        self._view = view
        self._members: list[Principal] = []
        self._held: dict[Principal, Slot] = {}
        self._held_since = self._prolonged_at = self._backs_off_until = 0.0
        self._hold_s = FIRST_HOLD_S
        self._searches: list[tuple[object, list[Principal] | str]] = []

    def is_asking(self, peer: Principal) -> bool:
        """While the queue has a request out: whether that may be for a reservation there."""
        return peer in self._members and peer not in self._held

    def reserved(self, runner: Principal, slot: Slot, now: float) -> None:
        if not self._held:
            self._held_since = self._prolonged_at = now
        self._held[runner] = slot
        if runner == self.waits_at:
            self.waits_at = None

    def lapsed(self, runner: Principal) -> Release:
        return Release(runner, [self._held.pop(runner)])

    def set_chosen(self, search: object, found: list[Principal] | str) -> None:
        self._searches = [*self._searches, (search, found)][-_SEARCHES_KEPT:]

    def release_all(self, but: Collection[Principal] = ()) -> list[Action]:
        return [self.lapsed(peer) for peer in list(self._held) if peer not in but]

    def step(self, job: JobRecord, candidates: list[Candidate], now: float) -> Iterator[Action | Wait]:
        """Ends with requests, or with a Wait."""
        queue = self._queue
        if self._held and now - self._held_since >= self._hold_s:
            self._backs_off_until = now + BACK_OFF_FACTOR * self._hold_s
            self._hold_s = min(2 * self._hold_s, LONGEST_HOLD_S - RESERVATION_S)
            yield from self.release_all()
        if self._held and now - self._prolonged_at >= PROLONG_EVERY_S:
            self._prolonged_at = now
            yield from [Prolong(queue, peer, slot) for peer, slot in self._held.items()]
            return

        matching = {target.cluster for target in queue.matches.fits if queue.refusals.is_hopeful(target)}
        # Clusters in other zones do not announce their room to us, so they may have some.
        with_room = {c.cluster for c in candidates if c.free or not self._view.is_near(c.cluster)}
        with_room |= self._held.keys() & matching
        found = self._find_set(job, with_room)
        if isinstance(found, str):
            is_still_possible = self._members and matching.issuperset(self._members)
            found = self._members if is_still_possible else self._find_set(job, matching)
        if isinstance(found, ChooseSet):
            yield found
        elif isinstance(found, str):
            self._members, self.waits_at = [], None
            yield from self.release_all()
            yield Wait(ASK_AGAIN_S, found, has_no_set=True)
        else:
            self._members = found
            yield from self._reserve_set(job, with_room, now)

    def _reserve_set(self, job: JobRecord, with_room: set[Principal], now: float) -> Iterator[Action | Wait]:
        order, busy = sorted(self._members, key=tag), self._queue.refusals.busy_clusters()
        self.waits_at = next((peer for peer in order if peer in busy and peer not in self._held), None)
        wanted = order[: order.index(self.waits_at)] if self.waits_at else order
        if now < self._backs_off_until:
            # It asks only if the whole set may have room, or to join the wait list of one full cluster.
            full = [peer for peer in order if peer not in with_room]
            wanted = [] if self.waits_at else full[:1] or order
        yield from self.release_all(but=wanted)
        if missing := [peer for peer in wanted if peer not in self._held]:
            yield from [Reserve(self._queue, Target(peer, 0), forward=False, jobs=1) for peer in missing]
        elif self.waits_at:
            reason = f"waiting for room at {self.waits_at}, one of the {len(order)} clusters of its set"
            yield Wait(PROLONG_EVERY_S if self._held else ASK_AGAIN_S, reason)
        else:
            slots = {peer: self._held[peer] for peer in self._members}
            self._members, self._held = [], {}
            yield GrantGang(self._queue, job, slots)

    def _find_set(self, job: JobRecord, peers: set[Principal]) -> list[Principal] | str | ChooseSet:
        """Return a set among `peers`, the reason why there is none, or the search that will tell."""
        assert job.request.gang
        query, pool = job.request.gang.query, sorted(peers, key=str)
        if len(pool) < query.least:
            return f"waiting for {query.least} clusters that will take it; {len(pool)} would, see `lidc why`"
        fits = [self._queue.matches.fits[Target(peer, 0)] for peer in pool]
        places = [self._view.clusters[peer].place for peer in pool]
        search = pool, [fit.description.terms for fit in fits], query.is_spatial and places
        for index, (earlier, found) in enumerate(self._searches):
            if earlier == search:
                self._searches.append(self._searches.pop(index))
                return found

        def run() -> list[Principal] | str:
            from lidc_agent.sets.choosing import choose
            from lidc_agent.sets.pairs import estimates

            steps, ads = count(), [fit.node.ad for fit in fits]
            rtts_ms = estimates(list(map(tag, pool)), places)[0] if query.is_spatial else None
            choice = choose(query, ads, rtts_ms, lambda: next(steps) < SEARCH_STEPS + 2 * query.most)
            if choice.members:
                return [pool[index] for index in choice.members]
            none = "there is none" if choice.verdict == "impossible" else "none has been found"
            reason = f"waiting for a set that meets its conditions; among {len(pool)} clusters, {none}"
            return f"{reason}; {choice.note}" if choice.note else reason

        return ChooseSet(self._queue, search, run)


def parts_of(
    gang: JobRecord, home: Principal, slots: dict[Principal, Slot], now: float
) -> list[tuple[JobRecord, Granted]]:
    """The new record of each part, with its grant. `home` is the agent that first took the gang."""
    clusters, user_key = tuple(map(str, slots)), Identity.claimed(gang.proof.certs).key
    parts = []
    for index, (peer, slot) in enumerate(slots.items()):
        part = Part(gang.id, gang.base + gang.grants + 1, index, clusters)
        record = JobRecord(
            job_id(home, user_key.der, part.request_id),
            gang.owner,
            gang.request,
            gang.proof,
            gang.sizes,
            gang.inputs,
            now,
            history=(Note(now, f"part {index} of the gang {gang.id}"),),
            part=part,
        )
        parts.append((record, Granted(peer, slot, gang.sizes[0], "one of its set", Estimate())))
    return parts
