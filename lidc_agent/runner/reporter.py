"""Tells homes how their attempts are doing. Every report that this runner sends is sent from here."""

import asyncio
import logging
from contextlib import suppress

from lidc_agent.errors import LidcError
from lidc_agent.host.batcher import Batcher
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import placement
from lidc_agent.protocol.codec import encode
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import BATCH_BYTES, MAX_BATCH, AttemptId, Report, Reports
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.events import FilesLost, NewsHeard, Reported
from lidc_agent.runner.store import AttemptStore
from lidc_agent.runner.workspace import still_there

log = logging.getLogger(__name__)

# News is held back this long, so that a shorter job has its start and its end in one report.
NEWS_AFTER_S = 0.05
# How long results wait for a home that does not answer. Meanwhile their owner can fetch them from here.
KEEP_RESULTS_S = 30 * 86400


class _NotDone(LidcError):
    """The home has answered, but it needs another report."""


class Reporter:
    def __init__(self, rpc: Rpc, view: View, attempts: AttemptStore) -> None:
        self._rpc = rpc
        self._view = view
        self._attempts = attempts
        self._tasks = Tasks()
        self._batcher = Batcher(self._send_batch, MAX_BATCH, BATCH_BYTES)

    async def close(self) -> None:
        await self._tasks.close()
        await self._batcher.close()

    def send_news(self, attempt: Attempt) -> None:
        """Report until the home has heard the latest news."""
        self._tasks.start(self._send_news(attempt.id), ("news", attempt.id))

    def send_ending(self, attempt: Attempt) -> None:
        """Report until the home has collected the results."""
        self._tasks.cancel(("news", attempt.id))
        self._tasks.start(self._send_ending(attempt.id), ("ending", attempt.id))

    async def _send_news(self, key: AttemptId) -> None:
        await asyncio.sleep(NEWS_AFTER_S)
        await self._keep_reporting(key)

    async def _send_ending(self, key: AttemptId) -> None:
        await self._keep_reporting(key)
        self._attempts.apply(key, Reported())

    async def _keep_reporting(self, key: AttemptId) -> None:
        """Also returns once the home has left the overlay, or has been silent for too long."""
        first_home, heard_at = self._attempts.live[key].home, monotonic()
        is_repeat = False

        async def send() -> None:
            nonlocal heard_at, is_repeat
            if is_repeat:
                await self._check_files(self._attempts.live[key])
            is_repeat = True
            home = self._view.successions.granter(first_home)
            if self._view.has_gone(home):
                return
            report = self._attempts.live[key].report
            is_unwanted = await self._batcher.submit(home, report, len(encode(report)))
            heard_at = monotonic()
            if not await self._is_done(report, is_unwanted):
                raise _NotDone("the home needs another report")

        with suppress(LidcError):
            await self._rpc.keep_trying(
                first_home, send, give_up=lambda: monotonic() - heard_at > KEEP_RESULTS_S
            )

    async def _send_batch(self, home: Principal, reports: list[Report]) -> tuple[bool, ...]:
        try:
            acks = await self._rpc.call(home, placement.REPORT, Reports(tuple(reports)))
        except LidcError as error:
            log.debug("could not report to %s: %s", home, error)
            raise
        if len(acks.done) != len(reports):
            raise LidcError("the home did not answer every report")
        return acks.done

    async def _is_done(self, report: Report, is_unwanted: bool) -> bool:
        if report.ending:
            return is_unwanted
        self._attempts.apply(report.attempt, NewsHeard(report))
        if is_unwanted:  # The home has no more use for the attempt.
            await self._attempts.stop(report.attempt)
        return is_unwanted or not self._attempts.live[report.attempt].has_news

    async def _check_files(self, attempt: Attempt) -> None:
        """A home would ask for ever for files that are gone, as when a scratch disk has been purged."""
        if attempt.ending:
            left = await asyncio.to_thread(still_there, attempt.workspace, attempt.ending)
            if left != attempt.ending:
                await self._attempts.record(attempt.id, FilesLost(left))
