"""Bringing an attempt's log and outputs home, and learning from how it went."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Literal

from lidc_agent.channel.pipeline import Span
from lidc_agent.home.job import Job
from lidc_agent.home.lifecycle import Ended
from lidc_agent.home.outlook import Outlook
from lidc_agent.home.results import Results
from lidc_agent.host.storage import Database
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account
from lidc_agent.matching.usage import Usage
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.data import JOBS, RESULTS, Listing
from lidc_agent.protocol.jobs import MAX_OUTPUT_NAMES
from lidc_agent.protocol.placement import Collect, Ending, Report
from lidc_agent.trust.keys import Untrusted


class Collector:
    def __init__(
        self, node: Node, database: Database, lake: Lake, results: Results, outlook: Outlook
    ) -> None:
        self._node = node
        self._database = database
        self._lake = lake
        self._results = results
        self._outlook = outlook
        self._usage = Usage(database, node.host)

    async def collect(self, job: Job, report: Report, progress: Callable[[int], None]) -> Ended:
        """Raises LidcError if it is worth another try."""
        assert job.attempt and report.ending
        ending, number = report.ending, job.attempt.id.number
        folder = f"{JOBS}/{job.id}/{number}"
        outputs = ending.outputs if ending.outcome == "succeeded" and not job.final else None
        try:
            if (outputs and not outputs.folder) or (ending.log and ending.log.folder):
                raise Untrusted("it listed them wrongly")
            log = await self._store(job, "log", ending.log, f"{folder}.log", lambda size: None)
            result = await self._store(job, "outputs", outputs, f"{folder}/{RESULTS}", progress)
        except Untrusted as error:
            ended = Ended(number, "lost", f"its results were damaged: {error}")
        else:
            names = tuple(entry.path for entry in outputs.entries[:MAX_OUTPUT_NAMES]) if outputs else ()
            ended = Ended(number, ending.outcome, ending.reason, ending.exit_code, result, names, log)
        with self._database.transaction():
            self._learn(job, ending, ended)
        return ended

    async def _store(
        self,
        job: Job,
        part: Literal["outputs", "log"],
        listing: Listing | None,
        path: str,
        progress: Callable[[int], None],
    ) -> str | None:
        async def pull(spans: Sequence[Span]) -> AsyncGenerator[bytes, None]:
            assert job.attempt
            ticket = await self._node.call(
                job.attempt.runner, placement.COLLECT, Collect(job.attempt.id, part)
            )
            async with aclosing(self._node.fetch(job.attempt.runner, ticket, spans)) as pieces:
                async for piece in pieces:
                    yield piece

        if listing is None or not listing.entries:
            return None
        if not ((stored := self._lake.store.version(path)) and stored.manifest.digest == listing.digest):
            # A runner that only knew the hashes of one of the owner's files must not get it into a result.
            content = await self._lake.contents.receive(
                Account.of(job.owner), listing, pull, progress, reuse=False
            )
            self._lake.store.record(path, job.owner, content, job.inherited)
        return path

    def _learn(self, job: Job, ending: Ending, ended: Ended) -> None:
        assert job.attempt
        attempt, now = job.attempt, self._node.host.now()
        if ran_s := min(ending.ran_s, max(0, now - job.submitted_at)):
            self._usage.add(
                "received",
                attempt.id,
                attempt.runner,
                job.owner,
                job.request.app,
                attempt.size.resources,
                ran_s,
            )
        if ended.outcome == "succeeded" and not job.final:
            self._outlook.ran(job, ran_s)
            self._results.remember(job, attempt.runner, ending.app)
            if ending.cached and ending.outputs:
                self._lake.holders.note(self._node.me, ending.outputs.digest, attempt.runner)
