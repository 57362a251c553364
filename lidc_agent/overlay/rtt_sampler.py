"""Measures this agent's RTTs to landmarks and neighbours, and announces its position whenever that changes."""

import asyncio
from itertools import count

from lidc_agent.grouping.hierarchy import WITHIN_MS
from lidc_agent.grouping.survey import BUDGET, LANDMARKS, Place, survey, tag_of
from lidc_agent.host.clock import Host, monotonic
from lidc_agent.overlay.gossip import Gossip
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.links import Links
from lidc_agent.overlay.prober import Prober
from lidc_agent.overlay.rate_meter import RateMeter
from lidc_agent.overlay.view import View
from lidc_agent.protocol.gossip import MAX_RATES, Position

# Each step checks one RTT. A whole round must fit well within the time that an idle link stays open.
STEP_S, ROUND, LANDMARKS_IN_ROUND = 2.0, 12, 3
# An announced RTT is replaced only when a new one differs by both of these, so that jitter changes nothing.
CHANGE_MS, CHANGE_PART = 2.0, 0.3
SAMPLES = 3
# Probes that leave together queue on this machine and measure too long, which a later check would take for a change.
# So they are sent this far apart, except in an agent's first survey.
APART_S = 0.01
FULL_SURVEY_EVERY_S = 3600.0
# An unchanged position is announced again this often, to show that the cluster still exists.
RENEW_EVERY_S = 86400
# An announced rate is replaced only when a new one differs by this factor.
RATE_CHANGE = 1.5


def has_changed(old_ms: float, new_ms: float) -> bool:
    return abs(new_ms - old_ms) > max(CHANGE_MS, CHANGE_PART * min(old_ms, new_ms))


class RttSampler:
    def __init__(
        self, view: View, links: Links, gossip: Gossip, prober: Prober, rate_meter: RateMeter, host: Host
    ) -> None:
        self._view = view
        self._links = links
        self._gossip = gossip
        self._prober = prober
        self._rate_meter = rate_meter
        self._me = view.me
        self._host = host
        self._tried: set[str] = set()
        # The RTTs that peers announce to us, where they differ from ours and we have already measured again.
        self._looked_into: dict[str, float] = {}

    async def run(self) -> None:
        surveyed_at = monotonic() - self._host.random.uniform(0, FULL_SURVEY_EVERY_S / 2)
        await asyncio.sleep(STEP_S / 4)
        for turn in count(self._host.random.randrange(ROUND)):
            self._renew()
            place, due = self._view.clusters[self._me].place, monotonic() - surveyed_at > FULL_SURVEY_EVERY_S
            if place is None or due or self._is_lacking(place) or await self._has_moved(place, turn):
                await self._survey(place, keep_silent=not due)
                surveyed_at = monotonic()
            await asyncio.sleep(STEP_S)

    def _renew(self) -> None:
        old = self._view.clusters[self._me].position
        if old is None:
            return
        # A date in the future is from a time when our clock was wrong.
        is_due = abs(self._host.now() - old.announced_at) > RENEW_EVERY_S
        if is_due or self._rates(old) != old.rates_mbps:
            self._announce(Place(old.landmarks, old.others))

    def _rates(self, old: Position) -> dict[str, float]:
        rates = dict(old.rates_mbps)
        for peer, mbps in self._rate_meter.rates_mbps.items():
            before = rates.pop(tag(peer), 0)
            is_alike = before / RATE_CHANGE <= mbps <= before * RATE_CHANGE
            if peer != self._me:
                rates[tag(peer)] = before if is_alike else float(f"{min(mbps, 1e9):.2g}")
        return dict(list(rates.items())[-MAX_RATES:])

    def _announce(self, place: Place) -> None:
        rates = self._rates(self._view.clusters[self._me].position or Position())
        self._gossip.announce(
            Position(dict(place.landmarks), dict(place.others), rates, int(self._host.now()))
        )

    def _is_lacking(self, place: Place) -> bool:
        """Whether landmarks have left, aged or been outranked or, in a small overlay, a peer is still unmeasured."""
        layout, me = self._view.layout, tag(self._me)
        if any(key not in layout.by_tag or layout.by_tag[key] in layout.aged for key in place.landmarks):
            return True
        if len(layout.dialable) <= BUDGET:
            unmeasured = (key for key in layout.dialable if key != me and place.rtt_ms(key) is None)
            return any(key not in self._tried and self._is_alive(key) for key in unmeasured)
        return len(set(layout.dialable[:LANDMARKS]) - {*place.landmarks, *self._tried}) > 2

    def _is_alive(self, key: str) -> bool:
        cluster = self._view.clusters.get(self._view.layout.by_tag[key])
        return cluster is not None and cluster.liveness.state == "alive"

    async def _has_moved(self, place: Place, turn: int) -> bool:
        me = tag(self._me)
        times = {key: ms for key, ms in {**place.landmarks, **place.others}.items() if key != me}
        marks = sorted(times.keys() & place.landmarks.keys(), key=lambda key: tag_of(me + key))[
            :LANDMARKS_IN_ROUND
        ]
        checked = list(dict.fromkeys([*marks, *sorted(times, key=times.__getitem__)]))[:ROUND]
        if not checked:
            return False
        for key in (*self._disputed(times), checked[turn % len(checked)]):
            if await self._confirmed(key, times[key], await self._measure(key, 1)) is not None:
                return True
        return False

    def _disputed(self, times: dict[str, float]) -> list[str]:
        """Pick at most one peer to measure again, because it now announces a shorter RTT to us than we do to it.

        Grouping uses the longer of the two, and our rounds skip far peers. So if the peer has moved closer, our old
        figure would keep it out of our group.
        """
        places, me = self._view.layout.places, tag(self._me)
        theirs = {key: places[key].rtt_ms(me) for key in times if key in places}
        nearer = {
            key: ms
            for key, ms in theirs.items()
            if ms is not None and ms < times[key] and has_changed(ms, times[key])
        }
        fresh = [key for key, ms in nearer.items() if self._looked_into.get(key) != ms]
        self._looked_into = {key: ms for key, ms in nearer.items() if key not in fresh[1:]}
        return fresh[:1]

    async def _survey(self, old: Place | None, keep_silent: bool) -> None:
        layout = self._view.layout
        plan, self._tried = survey(tag(self._me), layout.dialable, layout.places, WITHIN_MS), set()
        try:
            batch = next(plan)
            while True:
                found = await asyncio.gather(
                    *(self._settled(key, old, keep_silent, turn) for turn, key in enumerate(batch))
                )
                self._tried.update(key for key in batch if key in layout.by_tag and self._was_tried(key))
                batch = plan.send({key: ms for key, ms in zip(batch, found, strict=True) if ms is not None})
        except StopIteration as done:
            place: Place = done.value
        if old is None or self._differs(old, place):
            self._announce(place)

    def _was_tried(self, key: str) -> bool:
        """In a small overlay, one that is down is measured when it is back."""
        return not self._view.layout.flat or (key in self._view.layout.by_tag and self._is_alive(key))

    def _differs(self, old: Place, new: Place) -> bool:
        """An announcement goes to everyone, so another choice among far hosts is not worth one."""
        news = {key: ms for key, ms in new.others.items() if old.rtt_ms(key) != ms}
        told = (key in old.others or ms <= WITHIN_MS or self._view.layout.flat for key, ms in news.items())
        return old.landmarks != new.landmarks or any(told)

    async def _settled(self, key: str, old: Place | None, keep_silent: bool, turn: int) -> float | None:
        """A landmark that is only down keeps its time for a while, or each restart would have everyone announce."""
        if old:
            await asyncio.sleep(turn * APART_S)
        before, times = old.rtt_ms(key) if old else None, await self._measure(key, SAMPLES)
        if not times:
            return before if keep_silent else None
        if before is None:
            return round(min(times), 1)
        return await self._confirmed(key, before, times) or before

    async def _confirmed(self, key: str, before: float, times: list[float]) -> float | None:
        """The new time, if it has changed. Jitter only ever adds, so a rise must also stand out from that."""
        for _ in range(2 * SAMPLES):
            if not (times and has_changed(before, min(times))):
                return None
            if not (more := await self._measure(key, 1)):
                break
            times = times + more
        times = sorted(times)
        jitter_ms = 2 * (times[len(times) // 2] - times[0])
        if len(times) <= SAMPLES or not has_changed(
            before, times[0] if times[0] < before else max(before, times[0] - jitter_ms)
        ):
            return None
        if cluster := self._view.clusters.get(self._view.layout.by_tag.get(key, self._me)):
            cluster.liveness.rerouted(times[0])
        return max(round(times[0], 1), 0.1)

    async def _measure(self, key: str, samples: int) -> list[float]:
        peer, times = self._view.layout.by_tag.get(key), list[float]()
        if peer and self._view.is_usable(peer):
            await self._links.reach(peer)
        while peer and len(times) < samples and self._links.is_direct(peer) and peer in self._view.clusters:
            if (ms := await self._prober.ping(self._view.clusters[peer])) is None:
                break
            times.append(ms)
        return times
