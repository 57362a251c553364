"""Asks partners how much more our org may hold there.

A cluster announces its free room to everyone alike. Only it knows what is left of a quota, since that also counts
the jobs of our org's other agents, and the hours already used.
"""

import asyncio
from collections.abc import Iterable

from cachetools import TTLCache

from lidc_agent.errors import LidcError
from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.host.clock import monotonic
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import Cluster
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.terms import ALLOWANCE, Allowance, OfUser, Quota

TIMEOUT_S = 1.0
# A partner that did not answer is left alone for this long, so that it does not slow every overview.
AFTER_FAILURE_S = 10.0
# Meanwhile its last answer stands, up to this age. Otherwise one late answer would show a used-up quota as room.
ANSWER_STANDS_S = 60.0


class Allowances:
    def __init__(self, rpc: Rpc, terms: TermsCache) -> None:
        self._rpc = rpc
        self._terms = terms
        self._failed: TTLCache[Principal, None] = TTLCache(4096, AFTER_FAILURE_S, monotonic)
        self._last: TTLCache[tuple[Principal, str], Allowance] = TTLCache(4096, ANSWER_STANDS_S, monotonic)

    async def of(self, clusters: Iterable[Cluster], user: Principal) -> dict[Principal, Allowance]:
        """For those of the clusters that set us a ceiling, and answer."""
        found = await asyncio.gather(*(self._ask(cluster, user) for cluster in clusters))
        return dict(filter(None, found))

    async def _ask(self, cluster: Cluster, user: Principal) -> tuple[Principal, Allowance] | None:
        peer, seen = cluster.principal, self._terms.of(cluster)
        if isinstance(seen, str) or not cluster.capacity:
            return None
        whole = sum((shape.size * shape.nodes for shape in cluster.capacity.shapes), Resources())
        shows_less = any(shown.total and not whole.fits(shown.total) for shown in seen.terms.alternatives)
        if not (seen.quotas or shows_less):
            return None
        # As with a reservation, the cluster learns the user's name only if it has a quota for each user.
        question = OfUser("" if seen.terms.user_quota == Quota() else user.name)
        key = peer, question.user
        if peer not in self._failed:
            try:
                self._last[key] = await self._rpc.call(peer, ALLOWANCE, question, timeout_s=TIMEOUT_S)
            except LidcError:
                self._failed[peer] = None
        answer = self._last.get(key)
        return None if answer is None else (peer, answer)
