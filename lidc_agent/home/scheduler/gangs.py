"""Getting a gang a reservation at each cluster of a set, and granting them all at once.

While it waits for its turn at one cluster, a gang holds room only at those that come before it in the order of tags.
That order is the same at every home, so gangs never wait for each other in a circle. Room that is held is idle, so a
gang that has held it in vain does without for a while, and holds it for longer the next time.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from lidc_agent.errors import LidcError
from lidc_agent.home.events import GangGranted, Granted
from lidc_agent.home.job import Estimate, JobRecord
from lidc_agent.home.scheduler.queue import Queue
from lidc_agent.home.scheduler.reserving import ASK_AGAIN_S, RESERVE_TIMEOUT_S, Reserver
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.clock import monotonic
from lidc_agent.matching.preference import Candidate
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import Note
from lidc_agent.protocol.placement import LONGEST_HOLD_S, PROLONG, RESERVATION_S, Reservation
from lidc_agent.protocol.request import job_id
from lidc_agent.protocol.sets import Part
from lidc_agent.trust.chain import Identity

PROLONG_EVERY_S = RESERVATION_S / 3
FIRST_HOLD_S, RESTS_TIMES = 60.0, 4
# Counted, not timed, so that a simulation repeats. It comes to some tenths of a second.
SEARCH_TURNS = 100


@dataclass
class _Muster:
    members: list[Principal] = field(default_factory=list)
    held: dict[Principal, Reservation] = field(default_factory=dict)
    prolonged_at: float = 0.0
    # Where it waits for its turn.
    blocked: Principal | None = None
    held_since: float = 0.0
    hold_s: float = FIRST_HOLD_S
    rests_until: float = 0.0
    # By whether it was of the clusters with room: the last pool, and the set found in it or why there is none.
    searches: dict[bool, tuple[object, list[Principal] | str]] = field(default_factory=dict)


class Gatherer:
    def __init__(
        self,
        node: Node,
        records: JobStore,
        reserver: Reserver,
        suits: Callable[[Queue, JobRecord, Principal, int], Awaitable[bool]],
    ) -> None:
        self._node = node
        self._jobs = records
        self._reserver = reserver
        self._suits = suits
        self._musters: dict[Queue, _Muster] = {}

    def let_go(self, line: Queue) -> None:
        self._keep(self._musters.pop(line, _Muster()), ())

    def passes(self, line: Queue, peer: Principal) -> bool:
        """Whether it is a gang's line that would make no use of its turn there."""
        return line in self._musters and self._musters[line].blocked != peer

    async def gather(self, line: Queue, job: JobRecord, candidates: list[Candidate]) -> tuple[float, str]:
        """One step. Returns how long to wait before the next, and why."""
        muster, called = self._musters.setdefault(line, _Muster()), line.called_to and line.called_to[0]
        if muster.held and monotonic() - muster.held_since >= muster.hold_s:
            muster.rests_until = monotonic() + RESTS_TIMES * muster.hold_s
            muster.hold_s = min(2 * muster.hold_s, LONGEST_HOLD_S - RESERVATION_S)
            self._keep(muster, ())
        await self._prolong(muster)
        busy = line.busy_clusters()
        pool = {peer for peer, _ in line.fits if (peer, 0) not in line.refusals or peer in busy}
        # Nothing is announced of the room in other zones.
        hopeful = (
            c for c in candidates if c.free or c.cluster == called or not self._node.view.is_near(c.cluster)
        )
        roomy = {candidate.cluster for candidate in hopeful} | (muster.held.keys() & pool)
        found = await self._search(line, job, muster, roomy, True)
        if isinstance(found, str):
            stands = muster.members and pool.issuperset(muster.members)
            found = muster.members if stands else await self._search(line, job, muster, pool, False)
        muster.members, line.called_to = [] if isinstance(found, str) else found, None
        order = sorted(muster.members, key=tag)
        blocked = next((peer for peer in order if peer in busy and peer not in muster.held), None)
        # While it rests, it asks only if all may have room, or where it has left no demand.
        full = [peer for peer in order if peer not in roomy] if monotonic() < muster.rests_until else []
        muster.blocked = blocked
        before = order[: order.index(blocked)] if blocked else order
        if monotonic() < muster.rests_until and (blocked or full):
            before = [] if blocked else full[:1]
        self._keep(muster, before)
        if isinstance(found, str) and line.shunned:  # There is no set without those that have failed it.
            line.shuns_until = -math.inf
            return 0, ""
        if isinstance(found, str):
            return ASK_AGAIN_S, found
        if wanted := [peer for peer in before if peer not in muster.held]:
            await asyncio.gather(*(self._reserve(line, muster, peer) for peer in wanted))
            return 0, ""
        if blocked:
            told = f"waiting for room at {blocked}, one of the {len(order)} clusters of its set"
            return PROLONG_EVERY_S if muster.held else ASK_AGAIN_S, told
        if all([await self._suits(line, job, peer, 0) for peer in order]) and job.id in line.jobs:
            self._grant(job, muster)
        return 0, ""

    async def _reserve(self, line: Queue, muster: _Muster, peer: Principal) -> None:
        with self._reserver.asking(peer):
            if reserved := await self._reserver.reserve(line, (peer, 0), forward=False):
                if not muster.held:
                    muster.prolonged_at = muster.held_since = monotonic()
                muster.held[peer] = reserved[1]

    def _keep(self, muster: _Muster, kept: Sequence[Principal]) -> None:
        for peer in [peer for peer in muster.held if peer not in kept]:
            self._reserver.release(peer, muster.held.pop(peer))

    async def _prolong(self, muster: _Muster) -> None:
        async def prolong(peer: Principal) -> None:
            try:
                await self._node.rpc.call(peer, PROLONG, muster.held[peer], (), RESERVE_TIMEOUT_S)
            except LidcError:
                self._reserver.release(peer, muster.held.pop(peer))

        if monotonic() - muster.prolonged_at >= PROLONG_EVERY_S:
            muster.prolonged_at = monotonic()
            await asyncio.gather(*map(prolong, list(muster.held)))

    async def _search(
        self, line: Queue, job: JobRecord, muster: _Muster, peers: set[Principal], roomy: bool
    ) -> list[Principal] | str:
        assert job.request.gang
        query, clusters, pool = job.request.gang.query, self._node.view.clusters, sorted(peers, key=str)
        if len(pool) < query.least:
            return f"waiting for {query.least} clusters that will take it; {len(pool)} would, see `lidc why`"
        ads, places = [line.fits[peer, 0][1].ad for peer in pool], [clusters[peer].place for peer in pool]
        basis = pool, [line.fits[peer, 0][0].terms for peer in pool], query.is_spatial and places

        def search() -> list[Principal] | str:
            from lidc_agent.sets.choosing import choose
            from lidc_agent.sets.pairs import estimates

            turns, rtts_ms = count(), estimates(list(map(tag, pool)), places)[0] if query.is_spatial else None
            choice = choose(query, ads, rtts_ms, lambda: next(turns) < SEARCH_TURNS + 2 * query.most)
            none = "there is none" if choice.verdict == "impossible" else "none has been found"
            told = f"waiting for a set that meets its conditions; among {len(pool)} clusters, {none}"
            return [pool[place] for place in choice.members] or "; ".join(filter(None, (told, choice.note)))

        if muster.searches.get(roomy, (None,))[0] != basis:
            muster.searches[roomy] = basis, await asyncio.to_thread(search)
        return muster.searches[roomy][1]

    def _grant(self, job: JobRecord, muster: _Muster) -> None:
        node, names, now = self._node, tuple(map(str, muster.members)), self._node.host.now()
        home = node.view.successions.home_of(job.id, node.me.org) or node.me
        key = Identity.claimed(job.proof.certs).key
        parts = []
        for index, peer in enumerate(muster.members):
            part = Part(job.id, job.base + job.grants + 1, index, names)
            record = JobRecord(
                job_id(home, key.der, part.request_id),
                job.owner,
                job.request,
                job.proof,
                job.sizes,
                job.inputs,
                now,
                history=(Note(now, f"part {index} of the gang {job.id}"),),
                part=part,
            )
            parts.append(
                (record, Granted(peer, muster.held[peer], job.sizes[0], "one of its set", Estimate()))
            )
        self._jobs.assemble(
            job.id, GangGranted(tuple(record.id for record, _ in parts), ", ".join(names)), parts
        )
        muster.members, muster.held = [], {}
