"""Finds the attempts whose leases their home has stopped renewing, and reports them to that home.

A home cannot always tell a runner that it has given up on an attempt: the runner may be retired or blocked, or a
restore may have lost the attempt's record. If the home answers that the attempt is unwanted, the runner stops it.
"""

import asyncio
from collections.abc import Iterable

from lidc_agent.overlay.view import View
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.runner.events import LeaseUnrenewed
from lidc_agent.runner.store import AttemptStore

# A home renews each lease at least once a minute.
PATIENCE_S = 120.0


class LeaseWatch:
    def __init__(self, view: View, attempts: AttemptStore) -> None:
        self._view = view
        self._attempts = attempts
        self._unrenewed: set[AttemptId] = set()

    def renewed(self, keys: Iterable[AttemptId]) -> None:
        self._unrenewed.difference_update(keys)

    async def run(self) -> None:
        live, view = self._attempts.live, self._view
        while True:
            self._unrenewed = set(live)
            await asyncio.sleep(PATIENCE_S)
            for key in [key for key in live if key in self._unrenewed]:
                if view.is_usable(view.successions.granter(live[key].home)):
                    self._attempts.apply(key, LeaseUnrenewed())
