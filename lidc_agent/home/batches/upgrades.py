"""Finds which of a command's earlier results were made by a program that has since been replaced.

Only the results of cached apps say which installation made them. A command that is run again must not reuse
those that the result cache would not.
"""

import asyncio
from collections.abc import Iterable

from cachetools import LRUCache

from lidc_agent.home.installations import Installations
from lidc_agent.home.store.batches import BatchStore
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.view import View
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal

# By installation digest: the batches that have a result of it.
Outdated = dict[bytes, set[str]]
REMEMBERED_RUNS = 256


class Upgrades:
    def __init__(self, view: View, installations: Installations, batches: BatchStore, jobs: JobStore) -> None:
        self._view = view
        self._installations = installations
        self._batches = batches
        self._jobs = jobs
        self._tasks = Tasks()
        self._found: LRUCache[object, Outdated] = LRUCache(REMEMBERED_RUNS)

    async def close(self) -> None:
        await self._tasks.close()

    async def outdated(self, run: object, edition: str, batch_ids: list[str]) -> Outdated | None:
        """The clusters are asked once for each `run` of a command. None while one of them has yet to answer."""
        offers = (offer for cluster in self._view.clusters.values() for offer in cluster.profile.apps)
        if not (batch_ids and any(offer.cache and offer.edition == edition for offer in offers)):
            return {}
        if run not in self._found:
            self._tasks.start(self._find(run, bytes.fromhex(edition), batch_ids), run)
            await self._tasks.join(run, HOLD_S)
        return self._found.get(run)

    async def _find(self, run: object, app_digest: bytes, batch_ids: Iterable[str]) -> None:
        made: dict[tuple[Principal, bytes], set[str]] = {}
        for batch_id in batch_ids:
            for number, job in enumerate(map(self._jobs.get, self._batches.jobs(batch_id, "Completed")), 1):
                if job and job.cluster and job.installation:
                    made.setdefault((job.cluster, job.installation), set()).add(batch_id)
                if not number % 200:
                    await asyncio.sleep(0)
        # The results of a cluster that cannot say what it has now are as good as they were.
        makers = list({maker for maker, _ in made if self._view.is_usable(maker)})
        answers = await asyncio.gather(*(self._installations.ask(maker, app_digest) for maker in makers))
        present = {maker: answer.installation for maker, answer in zip(makers, answers, strict=True)}
        self._found[run] = {
            then: ids for (maker, then), ids in made.items() if present.get(maker) not in (None, then)
        }
