"""Bringing an attempt's log and outputs home, and learning from how it went."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from typing import Literal

from lidc_agent.home.events import Ended
from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.host.storage import Database
from lidc_agent.lake.contents import Content
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account
from lidc_agent.lake.steps import unseen
from lidc_agent.matching.usage import Usage
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.data import JOBS, RESULTS, Listing
from lidc_agent.protocol.jobs import MAX_OUTPUT_NAMES
from lidc_agent.protocol.placement import MAX_LOG_BYTES, MAX_OUTPUT_BYTES, Collect, Ending
from lidc_agent.rpc.pipeline import Span
from lidc_agent.trust.keys import Untrusted

Part = Literal["outputs", "log"]


class Collector:
    def __init__(
        self,
        node: Node,
        database: Database,
        records: JobStore,
        lake: Lake,
        results: ResultCache,
        estimator: Estimator,
    ) -> None:
        self._node = node
        self._jobs = records
        self._lake = lake
        self._results = results
        self._estimator = estimator
        self._usage = Usage(database, node.host)

    async def collect(
        self, job: JobRecord, attempt: Attempt, ending: Ending, progress: Callable[[int], None]
    ) -> Ended:
        """Ends the attempt in the job's record. Raises LidcError if it is worth another try."""
        number, folder = attempt.id.number, f"{JOBS}/{job.id}/{attempt.id.number}"
        outputs = ending.outputs if ending.outcome == "succeeded" and not job.final else None
        log, result = f"{folder}.log", f"{folder}/{RESULTS}"
        parts: dict[str, tuple[Part, Listing | None]] = {
            log: ("log", ending.log),
            result: ("outputs", outputs),
        }
        came: dict[str, Content] = {}
        with ExitStack() as held:
            try:
                _check(outputs, ending.log)
                for path, (part, listing) in parts.items():
                    if listing and (listing.entries or listing.empty_folders):
                        came[path] = await self._receive(
                            job,
                            attempt,
                            part,
                            listing,
                            *((b"", progress) if path == result else (ending.log_text, unseen)),
                        )
                        held.enter_context(self._lake.cache.using(came[path].id))
            except Untrusted as error:
                ended, came = Ended(number, "lost", f"its results were damaged: {error}"), {}
            else:
                names = tuple(entry.path for entry in outputs.entries[:MAX_OUTPUT_NAMES]) if outputs else ()
                ended = Ended(
                    number,
                    ending.outcome,
                    ending.reason,
                    ending.exit_code,
                    result=result if result in came else None,
                    outputs=names,
                    log=log if log in came else None,
                    note=ending.note,
                    app_version=ending.app_version,
                    app_digest=ending.app,
                    installation=ending.installation or b"",
                )
            # Another attempt may have been first meanwhile. Only the one that ends the job gets a result's name.
            job = self._jobs.get(job.id) or job
            if job.final:
                came.pop(result, None)

            def keep() -> None:
                for path, content in came.items():
                    self._lake.catalog.record(path, job.owner, content, job.inherited)
                self._learn(job, attempt, ending, ended)

            self._jobs.apply(job.id, ended, keep)
        return ended

    async def _receive(
        self,
        job: JobRecord,
        attempt: Attempt,
        part: Part,
        listing: Listing,
        whole: bytes,
        progress: Callable[[int], None],
    ) -> Content:
        async def pull(spans: Sequence[Span]) -> AsyncGenerator[bytes, None]:
            if whole and spans == [(0, len(whole))]:
                yield whole
                return
            ticket = await self._node.rpc.call(attempt.runner, placement.COLLECT, Collect(attempt.id, part))
            async with aclosing(self._node.rpc.fetch(attempt.runner, ticket, spans)) as pieces:
                async for piece in pieces:
                    yield piece

        # A runner that only knew the hashes of one of the owner's files must not get it into a result.
        return await self._lake.contents.receive(Account.of(job.owner), listing, pull, progress, reuse=False)

    def _learn(self, job: JobRecord, attempt: Attempt, ending: Ending, ended: Ended) -> None:
        now = self._node.host.now()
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
        if ended.outcome == "succeeded" and job.request.is_plain and not job.final:
            self._estimator.ran(job, attempt, ran_s)
            self._results.remember(job, attempt.runner, ending.app, ending.installation)
            if ending.cached and ending.outputs:
                self._lake.holders.note(self._node.me, ending.outputs.digest, attempt.runner)


def _check(outputs: Listing | None, log: Listing | None) -> None:
    if (outputs and not outputs.folder) or (log and log.folder):
        raise Untrusted("it listed them wrongly")
    if (outputs and outputs.size_bytes > MAX_OUTPUT_BYTES) or (log and log.size_bytes > MAX_LOG_BYTES):
        raise Untrusted("they are larger than a runner may send")
